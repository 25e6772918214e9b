/* Opens, describes and closes models, and keeps them usable across a fork. */
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "runtime.h"

#define MOST_THREADS 1024

static pthread_mutex_t models_lock = PTHREAD_MUTEX_INITIALIZER;
static tk_model *open_models;

/* A child has only the thread that forked, so no other may hold a lock at that moment. */
static void lock_all(void) {
    pthread_mutex_lock(&models_lock);
    for (tk_model *model = open_models; model; model = model->next) {
        pthread_mutex_lock(&model->buffer_lock);
        pthread_mutex_lock(&model->idle_lock);
    }
}

static void unlock_all(void) {
    for (tk_model *model = open_models; model; model = model->next) {
        pthread_mutex_unlock(&model->idle_lock);
        pthread_mutex_unlock(&model->buffer_lock);
    }
    pthread_mutex_unlock(&models_lock);
}

static void start_child(void) {
    for (tk_model *model = open_models; model; model = model->next)
        for (size_t n = 0; n < model->program->versions.count; n++)
            for (tk_context *context = model->instances[n].idle; context; context = context->next)
                tk_forget_threads(context->team);
    unlock_all();
}

static void follow_forks(void) { pthread_atfork(lock_all, unlock_all, start_child); }

static tk_status choose_target(const tk_program *program, size_t *target) {
    static const char *const extensions[] = {"avxvnni", "avx512vnni", "avx512bf16"};
    int host = tk_host_level(), missing = program->extensions & ~tk_host_extensions();
    if (missing)
        return tk_fail(TK_UNSUPPORTED_CPU, "This code needs %s, which this processor lacks.",
                       extensions[__builtin_ctz(missing)]);
    for (*target = 0; *target < program->levels.count; ++*target)
        if (program->levels.at[*target] <= host)
            return TK_OK;
    return tk_fail(TK_UNSUPPORTED_CPU, "This code needs x86-64-v%d, which this processor lacks.",
                   (int)program->levels.at[program->levels.count - 1]);
}

/* Here and below, arrays are one longer than is needed, since calloc may give NULL for none. */
static tk_status load_weights(tk_file *file, tk_instance *instance) {
    const tk_variant *variant = instance->variant;
    if (!(instance->weights = calloc(variant->stages.count + 1, sizeof *instance->weights)))
        return tk_out_of_memory();
    for (size_t s = 0; s < variant->stages.count; s++) {
        const tk_stage *stage = &variant->stages.at[s];
        if (!(instance->weights[s] = calloc(stage->weights.count + 1, sizeof **instance->weights)))
            return tk_out_of_memory();
        for (size_t w = 0; w < stage->weights.count; w++)
            TRY(tk_map_stored(file, &stage->weights.at[w], &instance->weights[s][w]));
    }
    return TK_OK;
}

static tk_status load(tk_model *model, const char *weights, int threads) {
    const tk_program *program = model->program;
    size_t target = 0;
    TRY(tk_open_file(&model->file, program, weights));
    TRY(choose_target(program, &target));
    model->instances = calloc(program->versions.count, sizeof *model->instances);
    model->buffers = calloc(program->buffers.count + 1, sizeof *model->buffers);
    if (!model->instances || !model->buffers)
        return tk_out_of_memory();
    bool sleeps = threads > tk_available_cores();
    for (size_t n = 0; n < program->versions.count; n++) {
        const tk_variant *variant = &program->versions.at[n].variants.at[target];
        model->instances[n] = (tk_instance){.variant = variant, .threads = threads, .sleeps = sleeps};
        TRY(load_weights(&model->file, &model->instances[n]));
    }
    for (size_t n = 0; n < program->buffers.count; n++) {
        if (!(model->buffers[n] = malloc(tk_stored_bytes(&program->buffers.at[n]) + 1)))
            return tk_out_of_memory();
        TRY(tk_read_stored(&model->file, &program->buffers.at[n], model->buffers[n]));
    }
    return tk_verify_file(&model->file);
}

static void free_instance(tk_instance *instance) {
    for (tk_context *context; (context = instance->idle);) {
        instance->idle = context->next;
        tk_free_context(context);
    }
    for (size_t s = 0; instance->weights && instance->weights[s]; s++) {
        for (size_t w = 0; w < instance->variant->stages.at[s].weights.count; w++)
            tk_unmap_pages(&instance->weights[s][w]);
        free(instance->weights[s]);
    }
    free(instance->weights);
}

static void free_model(tk_model *model) {
    for (size_t n = 0; model->instances && n < model->program->versions.count; n++)
        free_instance(&model->instances[n]);
    for (size_t n = 0; model->buffers && n < model->program->buffers.count; n++)
        free(model->buffers[n]);
    tk_close_file(&model->file);
    free(model->instances);
    free(model->buffers);
    free(model);
}

tk_status tk_open(const tk_program *program, const char *weights, int threads, tk_model **opened) {
    if (opened)
        *opened = NULL;
    if (!program || !weights || !opened)
        return tk_fail(TK_BAD_INPUT, "An argument of tk_open is NULL.");
    if (threads < 0 || threads > MOST_THREADS)
        return tk_fail(TK_BAD_INPUT, "Expected from 0 to %d threads, got %d.", MOST_THREADS, threads);
    tk_model *model = malloc(sizeof *model);
    if (!model)
        return tk_out_of_memory();
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    *model = (tk_model){
        .program = program,
        .seed = (uint64_t)getpid() << 40 ^ (uint64_t)now.tv_sec << 30 ^ now.tv_nsec,
        .idle_lock = PTHREAD_MUTEX_INITIALIZER,
        .buffer_lock = PTHREAD_MUTEX_INITIALIZER,
    };
    tk_status status = load(model, weights, threads ? threads : tk_default_threads());
    if (status != TK_OK) {
        free_model(model);
        return status;
    }
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, follow_forks);
    pthread_mutex_lock(&models_lock);
    model->next = open_models;
    *opened = open_models = model;
    pthread_mutex_unlock(&models_lock);
    return TK_OK;
}

void tk_close(tk_model *model) {
    if (!model)
        return;
    pthread_mutex_lock(&models_lock);
    tk_model **link = &open_models;
    while (*link != model)
        link = &(*link)->next;
    *link = model->next;
    pthread_mutex_unlock(&models_lock);
    free_model(model);
}

const char *tk_precision(const tk_model *model) { return model ? model->program->precision : NULL; }

size_t tk_input_count(const tk_model *model) { return model ? model->program->inputs.count : 0; }

size_t tk_output_count(const tk_model *model) { return model ? model->program->outputs.count : 0; }

const tk_info *tk_input(const tk_model *model, size_t index) {
    return index < tk_input_count(model) ? &model->program->inputs.at[index] : NULL;
}

const tk_info *tk_output(const tk_model *model, size_t index) {
    return index < tk_output_count(model) ? &model->program->outputs.at[index] : NULL;
}
