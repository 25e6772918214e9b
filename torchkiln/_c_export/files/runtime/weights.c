/* Checks the weights file, and maps it. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime.h"

#define READ_BYTES (256 << 10)
/* Copying less than this costs less than watching the file. */
#define LEAST_MAPPED_BYTES (256 << 10)
#define CRC_POLYNOMIAL 0xedb88320 /* zlib's */

static uint32_t crc_tables[8][256];

static void fill_crc_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 64; bit++) {
            crc = crc >> 1 ^ (crc & 1 ? CRC_POLYNOMIAL : 0);
            crc_tables[bit / 8][byte] = crc;
        }
    }
}

/* CRC-32, eight bytes at a time. The file's length is a multiple of eight. */
static uint32_t add_to_crc(uint32_t crc, const uint64_t *words, size_t count) {
    for (size_t n = 0; n < count; n++) {
        uint64_t word = words[n] ^ crc;
        crc = 0;
#pragma GCC unroll 8
        for (int byte = 0; byte < 8; byte++)
            crc ^= crc_tables[7 - byte][word >> 8 * byte & 0xff];
    }
    return crc;
}

static tk_status unreadable(const tk_file *file) {
    return tk_fail(TK_MISSING_FILE, "The weights %s cannot be read: %m.", file->path);
}

static tk_status damaged(const tk_file *file) {
    return tk_fail(TK_BAD_ARTIFACT, "The weights %s are damaged, or were not written with this code.", file->path);
}

static tk_status read_exactly(const tk_file *file, char *memory, int64_t offset, int64_t bytes) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t count = pread(file->descriptor, memory + done, bytes - done, offset + done);
        if (count == 0)
            return damaged(file);
        if (count < 0 && errno != EINTR)
            return unreadable(file);
        done += count > 0 ? count : 0;
    }
    return TK_OK;
}

static tk_status check_crc(const tk_file *file, uint64_t *buffer) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_crc_tables);
    uint32_t crc = UINT32_MAX;
    for (int64_t offset = 0, end = file->program->file_bytes; offset < end; offset += READ_BYTES) {
        int64_t bytes = end - offset < READ_BYTES ? end - offset : READ_BYTES;
        TRY(read_exactly(file, (char *)buffer, offset, bytes));
        crc = add_to_crc(crc, buffer, bytes / 8);
    }
    return ~crc == file->program->file_crc ? TK_OK : damaged(file);
}

/* Reads the file only if it has changed since the last time. A write would show through the mapped pages. */
tk_status tk_verify_file(tk_file *file) {
    struct stat facts;
    if (fstat(file->descriptor, &facts))
        return unreadable(file);
    if (facts.st_size != file->program->file_bytes)
        return tk_fail(TK_BAD_ARTIFACT, "The weights %s have %" PRId64 " bytes, not %" PRId64 ".", file->path,
                       (int64_t)facts.st_size, file->program->file_bytes);
    int64_t modified = facts.st_mtim.tv_sec * UINT64_C(1000000000) + facts.st_mtim.tv_nsec;
    if (modified == file->verified_at)
        return TK_OK;
    uint64_t *buffer = malloc(READ_BYTES);
    tk_status status = buffer ? check_crc(file, buffer) : tk_out_of_memory();
    free(buffer);
    if (status == TK_OK)
        file->verified_at = modified;
    return status;
}

tk_status tk_open_file(tk_file *file, const tk_program *program, const char *path) {
    *file = (tk_file){.program = program, .path = strdup(path), .descriptor = -1, .verified_at = INT64_MIN};
    if (!file->path)
        return tk_out_of_memory();
    file->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    return file->descriptor < 0 ? unreadable(file) : tk_verify_file(file);
}

int64_t tk_stored_bytes(const tk_stored *stored) {
    int64_t bytes = 0;
    for (size_t n = 0; n < stored->extents.count; n++)
        bytes += stored->extents.at[n].bytes;
    return bytes;
}

tk_status tk_read_stored(const tk_file *file, const tk_stored *stored, char *memory) {
    for (size_t n = 0; n < stored->extents.count; n++) {
        tk_extent extent = stored->extents.at[n];
        TRY(read_exactly(file, memory, extent.offset, extent.bytes));
        memory += extent.bytes;
    }
    return TK_OK;
}

static bool map_extents(const tk_file *file, const tk_stored *stored, char *memory) {
    for (size_t n = 0; n < stored->extents.count; n++) {
        tk_extent extent = stored->extents.at[n];
        if (mmap(memory, extent.bytes, PROT_READ, MAP_PRIVATE | MAP_FIXED, file->descriptor, extent.offset) != memory)
            return false;
        madvise(memory, extent.bytes, MADV_HUGEPAGE);
        memory += extent.bytes;
    }
    return true;
}

/* The file's own pages if that is possible and worth while, else a copy. */
tk_status tk_map_stored(tk_file *file, const tk_stored *stored, tk_pages *pages) {
    int64_t bytes = tk_stored_bytes(stored);
    if (bytes >= LEAST_MAPPED_BYTES) {
        /* A huge page can be used only where the address and the offset are aligned alike. */
        TRY(tk_map_pages(pages, bytes, stored->extents.at[0].offset % HUGE_PAGE));
        if (map_extents(file, stored, pages->data)) {
            file->is_mapped = true;
            return TK_OK;
        }
    }
    TRY(tk_map_pages(pages, bytes, 0));
    return tk_read_stored(file, stored, pages->data);
}

void tk_close_file(tk_file *file) {
    if (file->descriptor >= 0)
        close(file->descriptor);
    free(file->path);
}
