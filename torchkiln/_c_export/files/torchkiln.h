/* Runs a model that TorchKiln compiled. No function aborts or prints. */
#ifndef TORCHKILN_H
#define TORCHKILN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TK_MAX_RANK 16

typedef enum {
    TK_OK,
    TK_BAD_INPUT,       /* an argument, dtype or size is wrong */
    TK_CHECK_FAILED,    /* an index is out of range, or another run-time check fails */
    TK_OUT_OF_MEMORY,
    TK_MISSING_FILE,    /* the weights cannot be read */
    TK_BAD_ARTIFACT,    /* the weights are damaged, or belong to other code */
    TK_UNSUPPORTED_CPU, /* the processor runs none of the targets */
} tk_status;

typedef enum {
    TK_FLOAT32,
    TK_FLOAT64,
    TK_FLOAT16,
    TK_BFLOAT16,
    TK_INT64,
    TK_INT32,
    TK_INT16,
    TK_INT8,
    TK_UINT8,
    TK_BOOL,       /* a byte, 0 or 1 */
    TK_COMPLEX64,  /* two floats, the real part first */
    TK_COMPLEX128, /* two doubles */
} tk_dtype;

/* Dense elements, row-major. A number has rank 0. */
typedef struct {
    void *data;
    tk_dtype dtype;
    int rank;
    int64_t shape[TK_MAX_RANK];
} tk_tensor;

/* An input or an output, as the model declares it. */
typedef struct {
    const char *name;
    tk_dtype dtype;
    int rank;
    int64_t shape[TK_MAX_RANK];         /* -1 where the size may vary */
    int64_t example_shape[TK_MAX_RANK]; /* of an input: the sizes that it was built with */
    int is_changed;                     /* of an input: whether tk_run writes to it */
} tk_info;

typedef struct tk_program tk_program; /* compiled code, which model.h declares */
typedef struct tk_model tk_model;     /* that code with its weights, buffers and threads */

/* `weights` is the path of the model.kiln that was written with the program.
 * With `threads` 0, a call uses OMP_NUM_THREADS or every core, within the container's quota. */
tk_status tk_open(const tk_program *program, const char *weights, int threads, tk_model **model);

/* No call may be running. NULL is allowed. */
void tk_close(tk_model *model);

/* The precision that it was built with, such as "exact" or "int8". */
const char *tk_precision(const tk_model *model);

size_t tk_input_count(const tk_model *model);
size_t tk_output_count(const tk_model *model);

/* NULL if there is no such input or output. */
const tk_info *tk_input(const tk_model *model, size_t index);
const tk_info *tk_output(const tk_model *model, size_t index);

/* Fills in `outputs`. Each one's `data` is new memory, which the caller passes to free().
 * On failure every `data` is NULL, and the inputs and the model's buffers are as they were.
 * Any number of threads may call one model at once. If it changes its buffers, they take turns. */
tk_status tk_run(tk_model *model, const tk_tensor *inputs, size_t input_count, tk_tensor *outputs,
                 size_t output_count);

/* Makes the random numbers of the calls that follow repeatable. Without it, they differ in each process. */
void tk_seed(tk_model *model, uint64_t seed);

/* What this thread's last failure was, in a sentence. It is valid until the thread's next one. */
const char *tk_last_error(void);

/* The bytes of a tensor's elements, or -1 if its dtype, rank or sizes are impossible. */
int64_t tk_bytes(const tk_tensor *tensor);

/* Such as "float32". */
const char *tk_dtype_name(tk_dtype dtype);

#ifdef __cplusplus
}
#endif
#endif
