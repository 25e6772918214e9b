/* What the runtime's files share. */
#ifndef TK_RUNTIME_H
#define TK_RUNTIME_H

#include <pthread.h>
#include <stdatomic.h>

#include "program.h"

#pragma GCC visibility push(hidden)

#define CACHE_LINE 64
#define HUGE_PAGE (2 << 20)
#define LARGEST_SIZE (INT64_C(1) << 48) /* no memory is this large, and sums of such sizes cannot overflow */
#define SPARE_BLOCKS 16

#define TRY(call)                    \
    do {                             \
        tk_status status_ = (call);  \
        if (status_ != TK_OK)        \
            return status_;          \
    } while (0)

/* errors.c */
tk_status tk_fail(tk_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
void tk_add_to_error(const char *format, ...) __attribute__((format(printf, 1, 2)));
void tk_add_shape_to_error(int rank, const int64_t *shape);
tk_status tk_out_of_memory(void);
tk_status tk_failed_check(const char *message, int64_t first, int64_t second);

/* host.c */
int tk_host_level(void);
int tk_host_extensions(void);
int tk_available_cores(void);
int tk_default_threads(void);

/* memory.c */
typedef struct {
    char *data;
    size_t bytes;
    void *mapping;
    size_t mapped_bytes;
} tk_pages;

/* A tensor in one or more registers. */
typedef struct {
    char *data;
    int64_t bytes;
    int users, rank;
    bool is_borrowed;
    int64_t shape[TK_MAX_RANK];
} tk_block;

typedef struct {
    size_t count;
    tk_block *at[SPARE_BLOCKS];
} tk_spares;

tk_status tk_map_pages(tk_pages *pages, int64_t bytes, size_t shift);
void tk_unmap_pages(tk_pages *pages);
void *tk_copy(const void *data, size_t bytes);
tk_block *tk_new_block(tk_spares *spares, int item_bytes, int rank, const int64_t *shape);
tk_block *tk_borrow(void *data, int64_t bytes, int rank, const int64_t *shape);
tk_block *tk_copy_block(tk_spares *spares, const tk_block *block);
void *tk_take_data(tk_block *block);
void tk_release(tk_spares *spares, tk_block *block);
void tk_free_spares(tk_spares *spares);

/* sizes.c */
int64_t tk_shape_bytes(int item_bytes, int rank, const int64_t *shape);
tk_status tk_check_inputs(const tk_version *version, const tk_tensor *inputs);

/* threads.c */
typedef struct tk_team tk_team;
tk_team *tk_new_team(int threads, bool sleeps);
void tk_use_team(tk_team *team);
void tk_forget_threads(tk_team *team);
void tk_free_team(tk_team *team);
void tk_launch(void (*body)(void *), void *frame, unsigned threads, unsigned flags);
int tk_thread_number(void);
int tk_team_size(void);

/* weights.c */
typedef struct {
    const tk_program *program;
    char *path;
    int descriptor;
    bool is_mapped;
    _Atomic int64_t verified_at; /* its time of modification, when its checksum was last right */
} tk_file;

tk_status tk_open_file(tk_file *file, const tk_program *program, const char *path);
tk_status tk_verify_file(tk_file *file);
int64_t tk_stored_bytes(const tk_stored *stored);
tk_status tk_read_stored(const tk_file *file, const tk_stored *stored, char *memory);
tk_status tk_map_stored(tk_file *file, const tk_stored *stored, tk_pages *pages);
void tk_close_file(tk_file *file);

/* A version's code for this processor, with each stage's weights. */
typedef struct tk_context tk_context;
typedef struct {
    const tk_variant *variant;
    tk_pages **weights;
    int threads;
    bool sleeps; /* whether threads outnumber cores, so that one that waits must not spin */
    tk_context *idle;
} tk_instance;

typedef struct {
    tk_block *tensor;
    int64_t size;
} tk_register;

typedef struct {
    int64_t *words;
    bool is_planned;
} tk_frame;

/* What one call at a time needs. */
struct tk_context {
    const tk_instance *instance;
    tk_register *registers, *moved;
    tk_frame *frames;
    tk_pages workspace;
    tk_spares spares;
    tk_team *team;
    tk_context *next;
};

struct tk_model {
    const tk_program *program;
    tk_file file;
    tk_instance *instances; /* one for each version */
    void **buffers;
    _Atomic uint64_t seed;
    pthread_mutex_t idle_lock, buffer_lock;
    tk_model *next;
};

/* steps.c */
tk_context *tk_new_context(const tk_instance *instance);
void tk_free_context(tk_context *context);
tk_status tk_assign(tk_context *context, int64_t target, tk_block *block);
tk_status tk_run_steps(tk_context *context, tk_steps steps);
void tk_clear_registers(tk_context *context);

/* stages.c */
tk_status tk_run_stage(tk_context *context, const tk_step *step);

#pragma GCC visibility pop
#endif
