/* Interprets a program's steps. It passes on addresses and sizes, and computes no data. */
#include <stdlib.h>

#include "runtime.h"

tk_context *tk_new_context(const tk_instance *instance) {
    const tk_variant *variant = instance->variant;
    tk_context *context = calloc(1, sizeof *context);
    if (!context)
        return NULL;
    context->instance = instance;
    /* One more than is needed, since calloc may give NULL for none. */
    context->registers = calloc(variant->registers + 1, sizeof *context->registers);
    context->moved = calloc(variant->registers + 1, sizeof *context->moved);
    context->frames = calloc(variant->stages.count + 1, sizeof *context->frames);
    context->team = tk_new_team(instance->threads, instance->sleeps);
    if (context->registers && context->moved && context->frames && context->team)
        return context;
    tk_free_context(context);
    return NULL;
}

void tk_free_context(tk_context *context) {
    for (size_t n = 0; context->frames && n < context->instance->variant->stages.count; n++)
        free(context->frames[n].words);
    tk_free_team(context->team);
    tk_free_spares(&context->spares);
    tk_unmap_pages(&context->workspace);
    free(context->frames);
    free(context->moved);
    free(context->registers);
    free(context);
}

static void clear(tk_context *context, int64_t number) {
    tk_release(&context->spares, context->registers[number].tensor);
    context->registers[number].tensor = NULL;
}

void tk_clear_registers(tk_context *context) {
    for (int number = 0; number < context->instance->variant->registers; number++)
        clear(context, number);
}

/* `block` is NULL if there was no memory for it. */
tk_status tk_assign(tk_context *context, int64_t target, tk_block *block) {
    if (!block)
        return tk_out_of_memory();
    block->users++;
    clear(context, target);
    context->registers[target].tensor = block;
    return TK_OK;
}

static void move(tk_context *context, const tk_step *step) {
    for (size_t n = 0; n < step->inputs.count; n++) {
        context->moved[n] = context->registers[step->inputs.at[n]];
        if (context->moved[n].tensor)
            context->moved[n].tensor->users++;
    }
    for (size_t n = 0; n < step->targets.count; n++) {
        clear(context, step->targets.at[n]);
        context->registers[step->targets.at[n]] = context->moved[n];
    }
}

static tk_status make_writable(tk_context *context, const tk_step *step) {
    tk_block *block = context->registers[step->source].tensor;
    bool is_shared = block->is_borrowed;
    for (size_t n = 0; n < step->kept.count; n++)
        is_shared |= context->registers[step->kept.at[n]].tensor == block;
    return tk_assign(context, step->target, is_shared ? tk_copy_block(&context->spares, block) : block);
}

static bool flag_in(const tk_register *source) { return *source->tensor->data; }

static int64_t integer_in(const tk_register *source) { return *(const int64_t *)source->tensor->data; }

static tk_status run_step(tk_context *context, const tk_step *step) {
    tk_register *source = &context->registers[step->source], *target = &context->registers[step->target];
    switch (step->kind) {
    case TK_RUN:
        return tk_run_stage(context, step);
    case TK_MEASURE:
        target->size = source->tensor->shape[step->axis];
        break;
    case TK_READ_SIZE:
        target->size = integer_in(source);
        if (target->size < 0 || target->size > LARGEST_SIZE)
            return tk_failed_check("a size or position would be {0}", target->size, 0);
        break;
    case TK_MOVE:
        move(context, step);
        break;
    case TK_MAKE_WRITABLE:
        return make_writable(context, step);
    case TK_RELEASE:
        for (size_t n = 0; n < step->targets.count; n++)
            clear(context, step->targets.at[n]);
        break;
    case TK_IF:
        return tk_run_steps(context, flag_in(source) ? step->body : step->otherwise);
    case TK_WHILE:
        while (flag_in(source))
            TRY(tk_run_steps(context, step->body));
        break;
    case TK_FOR:
        for (int64_t count = 0, stop = integer_in(source); count < stop; count++) {
            target->size = count;
            TRY(tk_run_steps(context, step->body));
        }
        break;
    }
    return TK_OK;
}

tk_status tk_run_steps(tk_context *context, tk_steps steps) {
    for (size_t n = 0; n < steps.count; n++)
        TRY(run_step(context, &steps.at[n]));
    return TK_OK;
}
