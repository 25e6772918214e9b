/* driver PROGRAM WEIGHTS CALLERS < calls > results
 *
 * A tensor is its tk_tensor, then the number of its bytes, then those. For each call's inputs it writes the
 * status, and then the error's text or the outputs, and then the inputs again. With CALLERS above 0, that many
 * threads and a forked child repeat each call, and must get the same bits. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "programs.h"

#define MOST 16

static tk_model *model;
static tk_tensor inputs[MOST], outputs[MOST];
static int64_t input_bytes[MOST];

static int read_input(size_t n) {
    if (!fread(&inputs[n], sizeof *inputs, 1, stdin))
        return 0;
    assert(fread(&input_bytes[n], sizeof *input_bytes, 1, stdin));
    inputs[n].data = malloc(input_bytes[n]);
    return fread(inputs[n].data, 1, input_bytes[n], stdin) == (size_t)input_bytes[n];
}

static void write_and_free(tk_tensor *tensor, int64_t bytes) {
    fwrite(tensor, sizeof *tensor, 1, stdout);
    fwrite(&bytes, sizeof bytes, 1, stdout);
    fwrite(tensor->data, 1, bytes, stdout);
    free(tensor->data);
}

static tk_status write_status(tk_status status) {
    printf("%d %s\n", status, status == TK_OK ? "" : tk_last_error());
    return status;
}

static void *repeat(void *unused) {
    for (int turn = 0; turn < 5; turn++) {
        tk_tensor own[MOST];
        assert(tk_run(model, inputs, tk_input_count(model), own, tk_output_count(model)) == TK_OK);
        for (size_t n = 0; n < tk_output_count(model); n++) {
            assert(!memcmp(own[n].data, outputs[n].data, tk_bytes(&outputs[n])));
            free(own[n].data);
        }
    }
    return unused;
}

static void repeat_elsewhere(int callers) {
    /* Before other callers start, since the sanitizer's own locks are not safe across a fork. */
    if (!fork()) {
        alarm(60);
        repeat(NULL);
        _exit(0);
    }
    int status;
    assert(wait(&status) > 0 && status == 0);
    pthread_t threads[MOST];
    for (int n = 0; n < callers; n++)
        assert(!pthread_create(&threads[n], NULL, repeat, NULL));
    for (int n = 0; n < callers; n++)
        pthread_join(threads[n], NULL);
}

int main(int argc, char **argv) {
    assert(argc == 4);
    if (write_status(tk_open(programs[atoi(argv[1])], argv[2], 3, &model)) != TK_OK)
        return 0;
    size_t count = tk_input_count(model), output_count = tk_output_count(model);
    printf("%zu\n", output_count);
    assert(tk_run(model, inputs, count + 1, outputs, output_count) == TK_BAD_INPUT);
    assert(tk_run(model, NULL, count, outputs, output_count) == TK_BAD_INPUT);
    assert(!tk_input(model, count) && !strcmp(tk_output(model, 0)->name, "output_0"));
    assert(!strcmp(tk_precision(model), "exact"));
    tk_seed(model, 1);
    while (read_input(0)) {
        for (size_t n = 1; n < count; n++)
            assert(read_input(n));
        if (write_status(tk_run(model, inputs, count, outputs, output_count)) == TK_OK) {
            if (atoi(argv[3]))
                repeat_elsewhere(atoi(argv[3]));
            for (size_t n = 0; n < output_count; n++)
                write_and_free(&outputs[n], tk_bytes(&outputs[n]));
        }
        for (size_t n = 0; n < count; n++)
            write_and_free(&inputs[n], input_bytes[n]);
    }
    tk_close(model);
    return 0;
}
