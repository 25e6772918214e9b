/* example IN... OUT...
 * Reads each input from a file of raw row-major elements, at the example's sizes, and writes each output so. */
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "model.h"

static bool report(const char *subject, const char *problem) {
    fprintf(stderr, "error: %s: %s\n", subject, problem);
    return false;
}

static void describe(FILE *stream, const char *name, tk_dtype dtype, int rank, const int64_t *shape) {
    fprintf(stream, "%s: %s [", name, tk_dtype_name(dtype));
    for (int axis = 0; axis < rank; axis++)
        fprintf(stream, "%s%" PRId64, axis ? ", " : "", shape[axis]);
    fprintf(stream, "]\n");
}

static bool show_usage(const tk_model *model) {
    fprintf(stderr, "usage: example IN... OUT..., with a file for each of:\n");
    const tk_info *info;
    for (size_t i = 0; (info = tk_input(model, i)); i++)
        describe(stderr, info->name, info->dtype, info->rank, info->example_shape);
    for (size_t i = 0; (info = tk_output(model, i)); i++)
        describe(stderr, info->name, info->dtype, info->rank, info->shape);
    return false;
}

static bool read_input(const char *path, const tk_info *info, tk_tensor *input) {
    *input = (tk_tensor){.dtype = info->dtype, .rank = info->rank};
    memcpy(input->shape, info->example_shape, sizeof input->shape);
    size_t bytes = tk_bytes(input);
    input->data = malloc(bytes + 1);
    FILE *file = input->data ? fopen(path, "rb") : NULL;
    if (!file)
        return report(path, strerror(errno));
    bool fits = fread(input->data, 1, bytes + 1, file) == bytes;
    fclose(file);
    if (!fits) {
        fprintf(stderr, "error: %s: expected %zu bytes, for ", path, bytes);
        describe(stderr, info->name, input->dtype, input->rank, input->shape);
    }
    return fits;
}

static bool write_output(const char *path, const tk_info *info, const tk_tensor *output) {
    describe(stdout, info->name, output->dtype, output->rank, output->shape);
    FILE *file = fopen(path, "wb");
    if (!file)
        return report(path, strerror(errno));
    size_t bytes = tk_bytes(output);
    bool is_whole = fwrite(output->data, 1, bytes, file) == bytes;
    return (fclose(file) == 0 && is_whole) || report(path, strerror(errno));
}

static bool run(tk_model *model, size_t count, char **paths) {
    size_t inputs = tk_input_count(model), outputs = tk_output_count(model);
    if (count != inputs + outputs)
        return show_usage(model);
    tk_tensor *tensors = calloc(count, sizeof *tensors);
    if (!tensors)
        return report("the tensors", strerror(errno));

    bool ok = true;
    for (size_t i = 0; ok && i < inputs; i++)
        ok = read_input(paths[i], tk_input(model, i), &tensors[i]);
    if (ok && tk_run(model, tensors, inputs, tensors + inputs, outputs) != TK_OK)
        ok = report("tk_run", tk_last_error());
    for (size_t i = inputs; ok && i < count; i++)
        ok = write_output(paths[i], tk_output(model, i - inputs), &tensors[i]);

    for (size_t i = 0; i < count; i++)
        free(tensors[i].data);
    free(tensors);
    return ok;
}

int main(int argc, char **argv) {
    /* The weights lie beside this program. */
    char weights[PATH_MAX + sizeof "model.kiln"] = "";
    char *slash = readlink("/proc/self/exe", weights, PATH_MAX) > 0 ? strrchr(weights, '/') : NULL;
    strcpy(slash ? slash + 1 : weights, "model.kiln");

    tk_model *model;
    bool ok = tk_open(&tk_program_NAME, weights, 0, &model) == TK_OK ? run(model, argc - 1, argv + 1)
                                                                     : report("tk_open", tk_last_error());
    tk_close(model);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
