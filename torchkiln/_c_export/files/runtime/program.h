/* The tables in model.c, which describe a compiled model. */
#ifndef TK_PROGRAM_H
#define TK_PROGRAM_H

#include <math.h>
#include <stdbool.h>

#include "../torchkiln.h"

#define TK_LIST(type) struct { size_t count; const type *at; }

typedef TK_LIST(int64_t) tk_numbers;

/* A part of the weights file. */
typedef struct {
    int64_t offset, bytes;
} tk_extent;

/* A tensor whose elements are these parts of the file, end to end. */
typedef struct {
    tk_numbers shape;
    TK_LIST(tk_extent) extents;
} tk_stored;

/* A condition on the inputs' sizes, as a tree. Operators mean what they do in Python. */
typedef struct tk_formula {
    enum {
        TK_NUMBER, TK_SIZE, TK_FUNCTION, TK_AND, TK_OR, TK_CHOOSE,
        TK_ADD, TK_SUBTRACT, TK_MULTIPLY, TK_DIVIDE, TK_FLOOR_DIVIDE, TK_MODULO, TK_POWER, TK_MIN, TK_MAX,
        TK_EQUAL, TK_UNEQUAL, TK_LESS, TK_AT_MOST,
    } kind;
    double number;
    int input, axis;
    double (*function)(double);
    TK_LIST(struct tk_formula) operands;
} tk_formula;

typedef struct {
    const char *text;
    tk_formula formula;
} tk_rule;

typedef struct {
    int item_bytes, rank;
} tk_result;

/* Straight-line code. Tuned code has `plan` and `run`, which take a frame of words; the rest has `loops`. */
typedef struct {
    void (*plan)(int64_t *frame), (*run)(int64_t *frame), (*loops)(void **arguments);
    int kernels;
    int first_result, first_size, first_result_size, words; /* places in the frame, and its length */
    TK_LIST(tk_result) results;
    TK_LIST(char *const) messages; /* of its checks */
    TK_LIST(tk_stored) weights;
} tk_stage;

typedef struct tk_step tk_step;
typedef TK_LIST(tk_step) tk_steps;

/* Values pass between steps in numbered registers, each of which holds a tensor or a size. */
struct tk_step {
    enum {
        TK_RUN,           /* `stage`, on `inputs` and `sizes`; the `targets` in `kept` are changed in place */
        TK_MEASURE,       /* `target` is the extent of `source` along `axis` */
        TK_READ_SIZE,     /* `target` is the integer that `source` holds */
        TK_MOVE,          /* `inputs` to `targets`, all at once */
        TK_MAKE_WRITABLE, /* `target` is `source`, or a copy if the caller or one of `kept` holds that */
        TK_RELEASE,       /* `targets` are not used again */
        TK_IF,            /* `body` if `source` holds, else `otherwise` */
        TK_WHILE,         /* `body` while `source` holds */
        TK_FOR,           /* `body` as often as `source` says, counted in `target` */
    } kind;
    int stage, source, target, axis;
    tk_numbers inputs, sizes, targets, kept;
    tk_steps body, otherwise;
};

/* The code for one target. The first registers get the inputs, the buffers and the seed. */
typedef struct {
    TK_LIST(tk_stage) stages;
    tk_steps steps;
    int registers;
    tk_numbers results; /* their registers */
} tk_variant;

/* Where an output comes from. */
typedef struct {
    enum { TK_FROM_RESULT, TK_FROM_INPUT, TK_FROM_CONSTANT } kind;
    int index;
    tk_dtype dtype;
    int64_t bits; /* of a constant */
} tk_source;

/* A result that is the new value of an input, or of a buffer. */
typedef struct {
    int index, result;
} tk_change;

/* The code for one kind of call, with a variant for each of the program's levels. */
typedef struct {
    TK_LIST(tk_info) inputs;
    TK_LIST(tk_rule) rules;
    TK_LIST(tk_source) outputs;
    TK_LIST(tk_change) changed_inputs, buffers;
    bool is_random;
    TK_LIST(tk_variant) variants;
} tk_version;

struct tk_program {
    int64_t file_bytes;
    uint32_t file_crc;
    tk_numbers levels; /* of x86-64, best first */
    int extensions;    /* that the code needs beyond its level, as tk_host_extensions gives them */
    const char *precision;
    TK_LIST(tk_info) inputs, outputs;
    TK_LIST(tk_stored) buffers;
    TK_LIST(tk_version) versions;
};

#endif
