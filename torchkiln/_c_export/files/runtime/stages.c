/* Calls generated code, by either of its two conventions. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

/* The words of a frame, as in TorchKiln's backend/runtime/frame.py. */
enum {
    STATUS = 0,
    THREADS = 3,
    LAUNCHER = 4,
    THREAD_NUMBER = 5,
    TEAM_SIZE = 6,
    CONSTANTS = 7,
    WORKSPACE = 8,
    WORKSPACE_BYTES = 9,
    END_KERNEL = 12,
    COUNTERS = 18,
    COUNTER_STRIDE = 19,
    COUNTER_BYTES = 20,
    SLEEPS = 21,
    ARGUMENTS = 40,
};

/* MLIR's descriptor of a tensor: these words, then its sizes, then its strides. */
enum { ALLOCATION, START, OFFSET, SIZES, DESCRIPTOR_WORDS = SIZES + 2 * TK_MAX_RANK };

/* A status is 0, or the failed check's number, and is followed by the two values that it names. */
static tk_status check_status(const tk_stage *stage, int64_t *status) {
    int64_t number = status[0];
    status[0] = 0;
    return number ? tk_failed_check(stage->messages.at[number - 1], status[1], status[2]) : TK_OK;
}

static size_t whole_lines(size_t words) {
    size_t line = CACHE_LINE / sizeof(int64_t);
    return (words + line - 1) / line * line;
}

/* The frame's words, followed by each thread's counters. */
static int64_t *new_words(const tk_instance *instance, int number) {
    const tk_stage *stage = &instance->variant->stages.at[number];
    size_t own = whole_lines(stage->words), stride = whole_lines(stage->kernels);
    size_t bytes = (own + stride * instance->threads) * sizeof(int64_t);
    int64_t *words = aligned_alloc(CACHE_LINE, bytes);
    if (!words)
        return NULL;
    memset(words, 0, bytes);
    words[THREADS] = instance->threads;
    words[SLEEPS] = instance->sleeps;
    words[LAUNCHER] = (intptr_t)tk_launch;
    words[THREAD_NUMBER] = (intptr_t)tk_thread_number;
    words[TEAM_SIZE] = (intptr_t)tk_team_size;
    words[CONSTANTS] = (intptr_t)instance->weights[number][0].data;
    words[END_KERNEL] = stage->kernels;
    words[COUNTERS] = (intptr_t)(words + own);
    words[COUNTER_STRIDE] = stride;
    words[COUNTER_BYTES] = bytes - own * sizeof(int64_t);
    return words;
}

/* Checks the sizes, finds the results' shapes and makes room, unless the sizes are those of the last time. */
static tk_status plan(tk_context *context, const tk_step *step, const tk_stage *stage, tk_frame *frame) {
    int64_t *words = frame->words;
    for (size_t n = 0; n < step->sizes.count; n++) {
        int64_t size = context->registers[step->sizes.at[n]].size;
        frame->is_planned &= words[stage->first_size + n] == size;
        words[stage->first_size + n] = size;
    }
    if (frame->is_planned)
        return TK_OK;
    stage->plan(words);
    TRY(check_status(stage, words + STATUS));
    if (!context->workspace.data || (size_t)words[WORKSPACE_BYTES] > context->workspace.bytes)
        TRY(tk_map_pages(&context->workspace, words[WORKSPACE_BYTES], 0));
    frame->is_planned = true;
    return TK_OK;
}

static bool contains(tk_numbers numbers, int64_t wanted) {
    for (size_t n = 0; n < numbers.count; n++)
        if (numbers.at[n] == wanted)
            return true;
    return false;
}

static tk_status run_tuned(tk_context *context, const tk_step *step, const tk_stage *stage) {
    tk_frame *frame = &context->frames[step->stage];
    if (!frame->words && !(frame->words = new_words(context->instance, step->stage)))
        return tk_out_of_memory();
    TRY(plan(context, step, stage, frame));
    int64_t *words = frame->words;
    for (size_t n = 0; n < step->inputs.count; n++)
        words[ARGUMENTS + n] = (intptr_t)context->registers[step->inputs.at[n]].tensor->data;
    const int64_t *shape = words + stage->first_result_size;
    for (size_t n = 0; n < step->targets.count; n++) {
        tk_result result = stage->results.at[n];
        int64_t target = step->targets.at[n];
        if (!contains(step->kept, target))
            TRY(tk_assign(context, target, tk_new_block(&context->spares, result.item_bytes, result.rank, shape)));
        words[stage->first_result + n] = (intptr_t)context->registers[target].tensor->data;
        shape += result.rank;
    }
    words[WORKSPACE] = (intptr_t)context->workspace.data;
    stage->run(words);
    return check_status(stage, words + STATUS);
}

/* An argument of code in plain loops. The code takes a table of the addresses of these `pointer`s. */
typedef struct {
    int64_t *pointer, descriptor[DESCRIPTOR_WORDS];
} argument;

static void describe(argument *made, void *data, size_t rank, const int64_t *shape) {
    int64_t *words = made->pointer = made->descriptor, stride = 1;
    words[ALLOCATION] = words[START] = (intptr_t)data;
    for (size_t axis = rank; axis--; stride *= shape[axis]) {
        words[SIZES + axis] = shape[axis];
        words[SIZES + rank + axis] = stride;
    }
}

/* Copies the results that the code allocated into their registers, and frees them. They may share memory. */
static tk_status take_results(tk_context *context, const tk_step *step, const tk_stage *stage, int64_t *first) {
    tk_status status = TK_OK;
    int64_t *words = first;
    for (size_t n = 0; n < stage->results.count; n++) {
        tk_result result = stage->results.at[n];
        tk_block *block = tk_new_block(&context->spares, result.item_bytes, result.rank, words + SIZES);
        if (tk_assign(context, step->targets.at[n], block) != TK_OK)
            status = TK_OUT_OF_MEMORY;
        else if (block->bytes)
            memcpy(block->data, (char *)words[START] + words[OFFSET] * result.item_bytes, block->bytes);
        first[n] = words[ALLOCATION]; /* over words that have been read */
        words += SIZES + 2 * result.rank;
    }
    for (size_t n = 0; n < stage->results.count; n++)
        if (!contains((tk_numbers){n, first}, first[n]))
            free((void *)first[n]);
    return status;
}

/* The arguments are where to put the results if there are any, the weights, the inputs and the status. */
static tk_status run_loops(tk_context *context, const tk_step *step, const tk_stage *stage) {
    size_t count = 2 + stage->weights.count + step->inputs.count;
    argument *arguments = calloc(count, sizeof *arguments), *next = arguments;
    void **table = calloc(count, sizeof *table);
    int64_t *returned = calloc(stage->results.count + 1, DESCRIPTOR_WORDS * sizeof *returned);
    tk_status status = arguments && table && returned ? TK_OK : tk_out_of_memory();
    if (status == TK_OK) {
        if (stage->results.count)
            next++->pointer = returned;
        for (size_t n = 0; n < stage->weights.count; n++) {
            tk_numbers shape = stage->weights.at[n].shape;
            describe(next++, context->instance->weights[step->stage][n].data, shape.count, shape.at);
        }
        for (size_t n = 0; n < step->inputs.count; n++) {
            const tk_block *input = context->registers[step->inputs.at[n]].tensor;
            describe(next++, input->data, input->rank, input->shape);
        }
        int64_t outcome[3] = {0};
        describe(next, outcome, 1, &(int64_t){3});
        for (size_t n = 0; n < count; n++)
            table[n] = &arguments[n].pointer;
        stage->loops(table);
        status = outcome[0] ? check_status(stage, outcome) : take_results(context, step, stage, returned);
    }
    free(returned);
    free(table);
    free(arguments);
    return status;
}

tk_status tk_run_stage(tk_context *context, const tk_step *step) {
    const tk_stage *stage = &context->instance->variant->stages.at[step->stage];
    return stage->loops ? run_loops(context, step, stage) : run_tuned(context, step, stage);
}
