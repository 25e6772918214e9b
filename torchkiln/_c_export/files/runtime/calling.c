/* One call: from the caller's tensors into registers, and back. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

/* To generated code, a complex tensor is a real one with a last axis of 2. */
static bool is_complex(tk_dtype dtype) { return dtype == TK_COMPLEX64 || dtype == TK_COMPLEX128; }

void tk_seed(tk_model *model, uint64_t seed) {
    if (model)
        model->seed = seed;
}

/* The top 62 bits of SplitMix64. */
static int64_t next_seed(tk_model *model) {
    uint64_t bits = model->seed += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (bits ^ bits >> 31) >> 2;
}

static tk_status pass_arguments(tk_model *model, const tk_version *version, tk_context *context,
                                const tk_tensor *inputs) {
    int64_t next = 0;
    for (size_t n = 0; n < version->inputs.count; n++) {
        const tk_tensor *input = &inputs[n];
        tk_block *block = tk_borrow(input->data, tk_bytes(input), input->rank, input->shape);
        TRY(tk_assign(context, next++, block));
        if (is_complex(input->dtype))
            block->shape[block->rank++] = 2;
    }
    for (size_t n = 0; n < version->buffers.count; n++) {
        int index = version->buffers.at[n].index;
        const tk_stored *stored = &model->program->buffers.at[index];
        tk_numbers shape = stored->shape;
        TRY(tk_assign(context, next++,
                      tk_borrow(model->buffers[index], tk_stored_bytes(stored), shape.count, shape.at)));
    }
    if (version->is_random) {
        tk_block *seed = tk_new_block(&context->spares, sizeof(int64_t), 0, NULL);
        TRY(tk_assign(context, next, seed));
        *(int64_t *)seed->data = next_seed(model);
    }
    return TK_OK;
}

static tk_block *result(const tk_context *context, int number) {
    return context->registers[context->instance->variant->results.at[number]].tensor;
}

static tk_status give_output(const tk_context *context, const tk_source *source, const tk_tensor *inputs,
                             tk_tensor *output) {
    if (source->kind == TK_FROM_INPUT) {
        *output = inputs[source->index];
        output->data = tk_copy(output->data, tk_bytes(output));
    } else if (source->kind == TK_FROM_CONSTANT) {
        *output = (tk_tensor){.data = tk_copy(&source->bits, sizeof source->bits), .dtype = source->dtype};
    } else {
        tk_block *block = result(context, source->index);
        int rank = block->rank - is_complex(source->dtype);
        *output = (tk_tensor){.data = tk_take_data(block), .dtype = source->dtype, .rank = rank};
        memcpy(output->shape, block->shape, rank * sizeof *block->shape);
    }
    return output->data ? TK_OK : tk_out_of_memory();
}

/* Gives each new value memory of its own: it may be an output too, or an input that is about to change. */
static tk_status detach(tk_context *context, const tk_change *changes, size_t count) {
    for (size_t n = 0; n < count; n++) {
        tk_block *block = result(context, changes[n].result);
        int64_t target = context->instance->variant->results.at[changes[n].result];
        if (block->is_borrowed)
            TRY(tk_assign(context, target, tk_copy_block(&context->spares, block)));
    }
    return TK_OK;
}

/* This cannot fail, so a call changes everything or nothing. */
static void apply_changes(tk_model *model, const tk_version *version, const tk_context *context,
                          const tk_tensor *inputs) {
    for (size_t n = 0; n < version->changed_inputs.count; n++) {
        tk_change change = version->changed_inputs.at[n];
        const tk_block *block = result(context, change.result);
        if (block->bytes)
            memcpy(inputs[change.index].data, block->data, block->bytes);
    }
    for (size_t n = 0; n < version->buffers.count; n++) {
        tk_change change = version->buffers.at[n];
        tk_block *block = result(context, change.result);
        if (block->is_borrowed) { /* by an earlier buffer, which has the same new value */
            memcpy(model->buffers[change.index], block->data, block->bytes);
        } else {
            free(model->buffers[change.index]);
            model->buffers[change.index] = tk_take_data(block);
        }
    }
}

static tk_status verify_weights(tk_model *model) {
    return model->file.is_mapped ? tk_verify_file(&model->file) : TK_OK;
}

static tk_status call(tk_model *model, const tk_version *version, tk_context *context, const tk_tensor *inputs,
                      tk_tensor *outputs) {
    TRY(verify_weights(model));
    TRY(pass_arguments(model, version, context, inputs));
    tk_use_team(context->team);
    TRY(tk_run_steps(context, context->instance->variant->steps));
    TRY(verify_weights(model));
    for (size_t n = 0; n < version->outputs.count; n++)
        TRY(give_output(context, &version->outputs.at[n], inputs, &outputs[n]));
    TRY(detach(context, version->changed_inputs.at, version->changed_inputs.count));
    TRY(detach(context, version->buffers.at, version->buffers.count));
    apply_changes(model, version, context, inputs);
    return TK_OK;
}

/* Calls a version in a context that no other thread is using. */
static tk_status call_version(tk_model *model, size_t number, const tk_tensor *inputs, tk_tensor *outputs) {
    const tk_version *version = &model->program->versions.at[number];
    tk_instance *instance = &model->instances[number];
    pthread_mutex_lock(&model->idle_lock);
    tk_context *context = instance->idle;
    if (context)
        instance->idle = context->next;
    pthread_mutex_unlock(&model->idle_lock);
    if (!context && !(context = tk_new_context(instance)))
        return tk_out_of_memory();

    tk_status status = call(model, version, context, inputs, outputs);
    tk_clear_registers(context);

    pthread_mutex_lock(&model->idle_lock);
    context->next = instance->idle;
    instance->idle = context;
    pthread_mutex_unlock(&model->idle_lock);
    return status;
}

/* The first version that accepts the inputs. If none does, the error is the first one's. */
static tk_status choose_version(const tk_program *program, const tk_tensor *inputs, size_t *number) {
    for (*number = 0; *number < program->versions.count; ++*number)
        if (tk_check_inputs(&program->versions.at[*number], inputs) == TK_OK)
            return TK_OK;
    return tk_check_inputs(program->versions.at, inputs);
}

tk_status tk_run(tk_model *model, const tk_tensor *inputs, size_t input_count, tk_tensor *outputs,
                 size_t output_count) {
    for (size_t n = 0; outputs && n < output_count; n++)
        outputs[n].data = NULL;
    if (!model || (input_count && !inputs) || (output_count && !outputs))
        return tk_fail(TK_BAD_INPUT, "An argument of tk_run is NULL.");
    if (input_count != tk_input_count(model) || output_count != tk_output_count(model))
        return tk_fail(TK_BAD_INPUT, "Expected %zu input(s) and %zu output(s), got %zu and %zu.",
                       tk_input_count(model), tk_output_count(model), input_count, output_count);
    size_t version;
    TRY(choose_version(model->program, inputs, &version));

    bool has_buffers = model->program->buffers.count;
    if (has_buffers)
        pthread_mutex_lock(&model->buffer_lock);
    tk_status status = call_version(model, version, inputs, outputs);
    if (has_buffers)
        pthread_mutex_unlock(&model->buffer_lock);

    for (size_t n = 0; status != TK_OK && n < output_count; n++) {
        free(outputs[n].data);
        outputs[n].data = NULL;
    }
    return status;
}
