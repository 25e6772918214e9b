/* Pages for weights and workspaces, and blocks for tensors. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "runtime.h"

/* Kernels read whole vectors, which may run past the last buffer. */
#define SLACK 4096
/* Beside work on a larger block, allocating it again costs nothing. */
#define LARGEST_SPARE (64 << 10)

/* Zeroed memory. If large, it starts `shift` bytes into a huge page. */
tk_status tk_map_pages(tk_pages *pages, int64_t bytes, size_t shift) {
    if (bytes < 0 || bytes > LARGEST_SIZE)
        return tk_out_of_memory();
    bool is_large = bytes >= HUGE_PAGE / 8;
    size_t length = bytes + SLACK + (is_large ? 2 * HUGE_PAGE : 0);
    char *mapping = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return tk_out_of_memory();
    tk_unmap_pages(pages);
    *pages = (tk_pages){mapping, bytes, mapping, length};
    if (is_large) {
        madvise(mapping, length, MADV_HUGEPAGE);
        pages->data += (shift - (uintptr_t)mapping) % HUGE_PAGE;
    }
    return TK_OK;
}

void tk_unmap_pages(tk_pages *pages) {
    if (pages->mapping)
        munmap(pages->mapping, pages->mapped_bytes);
    *pages = (tk_pages){0};
}

static void *allocate(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, CACHE_LINE, bytes ? bytes : 1) ? NULL : memory;
}

void *tk_copy(const void *data, size_t bytes) {
    void *copy = allocate(bytes);
    return copy && bytes ? memcpy(copy, data, bytes) : copy;
}

static tk_block *shaped(tk_block *block, int rank, const int64_t *shape) {
    block->users = 0;
    block->rank = rank;
    for (int axis = 0; axis < rank; axis++)
        block->shape[axis] = shape[axis];
    return block;
}

/* A block of memory that is someone else's. Here and below, NULL means that there is no memory. */
tk_block *tk_borrow(void *data, int64_t bytes, int rank, const int64_t *shape) {
    tk_block *block = malloc(sizeof *block);
    if (!block)
        return NULL;
    block->data = data;
    block->bytes = bytes;
    block->is_borrowed = true;
    return shaped(block, rank, shape);
}

static tk_block *owned_block(tk_spares *spares, int64_t bytes, int rank, const int64_t *shape) {
    for (size_t n = spares->count; n--;) {
        tk_block *spare = spares->at[n];
        if (spare->bytes == bytes) {
            spares->at[n] = spares->at[--spares->count];
            return shaped(spare, rank, shape);
        }
    }
    void *data = bytes < 0 ? NULL : allocate(bytes);
    tk_block *block = data ? tk_borrow(data, bytes, rank, shape) : NULL;
    if (block)
        block->is_borrowed = false;
    else
        free(data);
    return block;
}

tk_block *tk_new_block(tk_spares *spares, int item_bytes, int rank, const int64_t *shape) {
    return owned_block(spares, tk_shape_bytes(item_bytes, rank, shape), rank, shape);
}

tk_block *tk_copy_block(tk_spares *spares, const tk_block *block) {
    tk_block *copy = owned_block(spares, block->bytes, block->rank, block->shape);
    if (copy && block->bytes)
        memcpy(copy->data, block->data, block->bytes);
    return copy;
}

/* The block's elements, for the taker to free: its own memory if it can give that away, else a copy. */
void *tk_take_data(tk_block *block) {
    if (block->is_borrowed)
        return tk_copy(block->data, block->bytes);
    block->is_borrowed = true;
    return block->data;
}

static void free_block(tk_block *block) {
    if (!block->is_borrowed)
        free(block->data);
    free(block);
}

void tk_release(tk_spares *spares, tk_block *block) {
    if (!block || --block->users)
        return;
    if (block->is_borrowed || block->bytes > LARGEST_SPARE) {
        free_block(block);
        return;
    }
    if (spares->count == SPARE_BLOCKS)
        tk_free_spares(spares);
    spares->at[spares->count++] = block;
}

void tk_free_spares(tk_spares *spares) {
    while (spares->count)
        free_block(spares->at[--spares->count]);
}
