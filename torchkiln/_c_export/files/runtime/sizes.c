/* Checks a call's dtypes, sizes and memory. */
#include "runtime.h"

/* Above this, a double does not hold every integer. */
#define LARGEST_EXACT 0x1p53

static const struct {
    const char *name;
    int bytes, alignment;
} dtypes[] = {
    [TK_FLOAT32] = {"float32", 4, 4},     [TK_FLOAT64] = {"float64", 8, 8},
    [TK_FLOAT16] = {"float16", 2, 2},     [TK_BFLOAT16] = {"bfloat16", 2, 2},
    [TK_INT64] = {"int64", 8, 8},         [TK_INT32] = {"int32", 4, 4},
    [TK_INT16] = {"int16", 2, 2},         [TK_INT8] = {"int8", 1, 1},
    [TK_UINT8] = {"uint8", 1, 1},         [TK_BOOL] = {"bool", 1, 1},
    [TK_COMPLEX64] = {"complex64", 8, 4}, [TK_COMPLEX128] = {"complex128", 16, 8},
};

static bool is_dtype(tk_dtype dtype) { return (size_t)dtype < sizeof dtypes / sizeof *dtypes; }

const char *tk_dtype_name(tk_dtype dtype) { return is_dtype(dtype) ? dtypes[dtype].name : "an unknown dtype"; }

/* -1 if a size is negative, or if the sizes other than 0 are too large together. */
int64_t tk_shape_bytes(int item_bytes, int rank, const int64_t *shape) {
    int64_t bytes = item_bytes;
    bool is_empty = false;
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] == 0)
            is_empty = true;
        else if (shape[axis] < 0 || __builtin_mul_overflow(bytes, shape[axis], &bytes) || bytes > LARGEST_SIZE)
            return -1;
    }
    return is_empty ? 0 : bytes;
}

int64_t tk_bytes(const tk_tensor *tensor) {
    if (!tensor || !is_dtype(tensor->dtype) || tensor->rank < 0 || tensor->rank > TK_MAX_RANK)
        return -1;
    return tk_shape_bytes(dtypes[tensor->dtype].bytes, tensor->rank, tensor->shape);
}

static double modulo(double a, double b) {
    double rest = fabs(a) < LARGEST_EXACT ? fmod(a, b) : NAN;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

static double combine(const tk_formula *formula, double a, double b) {
    if (isnan(a) || isnan(b))
        return NAN;
    switch (formula->kind) {
    case TK_ADD: return a + b;
    case TK_SUBTRACT: return a - b;
    case TK_MULTIPLY: return a * b;
    case TK_DIVIDE: return b == 0 ? NAN : a / b;
    case TK_FLOOR_DIVIDE: return nearbyint((a - modulo(a, b)) / b);
    case TK_MODULO: return modulo(a, b);
    case TK_POWER: return a == 0 && b < 0 ? NAN : pow(a, b);
    case TK_MIN: return fmin(a, b);
    case TK_MAX: return fmax(a, b);
    case TK_EQUAL: return a == b;
    case TK_UNEQUAL: return a != b;
    case TK_LESS: return a < b;
    case TK_AT_MOST: return a <= b;
    default: return NAN;
    }
}

/* NaN where Python would raise, as on a division by zero. */
static double evaluate(const tk_formula *formula, const tk_tensor *inputs) {
    if (formula->kind == TK_NUMBER)
        return formula->number;
    if (formula->kind == TK_SIZE)
        return inputs[formula->input].shape[formula->axis];
    const tk_formula *operands = formula->operands.at;
    double value = evaluate(operands, inputs);
    if (formula->kind == TK_FUNCTION)
        return formula->function(value);
    if (formula->kind == TK_CHOOSE)
        return isnan(value) ? value : evaluate(&operands[value != 0 ? 1 : 2], inputs);
    for (size_t n = 1; n < formula->operands.count && !isnan(value); n++) {
        if (formula->kind != TK_AND && formula->kind != TK_OR)
            value = combine(formula, value, evaluate(&operands[n], inputs));
        else if ((value != 0) == (formula->kind == TK_AND))
            value = evaluate(&operands[n], inputs);
    }
    return value;
}

static tk_status check_input(const tk_info *info, const tk_tensor *input) {
    if (input->dtype != info->dtype)
        return tk_fail(TK_BAD_INPUT, "Expected '%s' to be %s, got %s.", info->name, tk_dtype_name(info->dtype),
                       tk_dtype_name(input->dtype));
    if (input->rank != info->rank)
        return tk_fail(TK_BAD_INPUT, "Expected '%s' to have rank %d, got %d.", info->name, info->rank,
                       input->rank);
    int64_t bytes = tk_bytes(input);
    if (bytes < 0)
        return tk_fail(TK_BAD_INPUT, "The sizes of '%s' are negative, or too large for any memory.", info->name);
    for (int axis = 0; axis < info->rank; axis++) {
        if (info->shape[axis] >= 0 && info->shape[axis] != input->shape[axis]) {
            tk_fail(TK_BAD_INPUT, "Expected '%s' to have shape ", info->name);
            tk_add_shape_to_error(info->rank, info->shape);
            tk_add_to_error(", got ");
            tk_add_shape_to_error(input->rank, input->shape);
            tk_add_to_error(".");
            return TK_BAD_INPUT;
        }
    }
    if (bytes && (!input->data || (uintptr_t)input->data % dtypes[input->dtype].alignment))
        return tk_fail(TK_BAD_INPUT, "The data of '%s' is NULL, or not aligned for its dtype.", info->name);
    return TK_OK;
}

static tk_status check_rule(const tk_rule *rule, const tk_version *version, const tk_tensor *inputs) {
    double holds = evaluate(&rule->formula, inputs);
    if (holds != 0 && !isnan(holds))
        return TK_OK;
    tk_fail(TK_BAD_INPUT, "Expected sizes for which %s", rule->text);
    for (size_t i = 0; i < version->inputs.count; i++) {
        tk_add_to_error("%s '%s' of shape ", i ? " and" : ", got", version->inputs.at[i].name);
        tk_add_shape_to_error(inputs[i].rank, inputs[i].shape);
    }
    tk_add_to_error(".");
    return TK_BAD_INPUT;
}

static bool overlap(const tk_tensor *first, const tk_tensor *second) {
    uintptr_t a = (uintptr_t)first->data, b = (uintptr_t)second->data;
    uintptr_t a_end = a + tk_bytes(first), b_end = b + tk_bytes(second);
    return (a > b ? a : b) < (a_end < b_end ? a_end : b_end);
}

tk_status tk_check_inputs(const tk_version *version, const tk_tensor *inputs) {
    const tk_info *infos = version->inputs.at;
    for (size_t i = 0; i < version->inputs.count; i++)
        TRY(check_input(&infos[i], &inputs[i]));
    for (size_t n = 0; n < version->rules.count; n++)
        TRY(check_rule(&version->rules.at[n], version, inputs));
    for (size_t n = 0; n < version->changed_inputs.count; n++) {
        size_t changed = version->changed_inputs.at[n].index;
        for (size_t i = 0; i < version->inputs.count; i++)
            if (i != changed && overlap(&inputs[changed], &inputs[i]))
                return tk_fail(TK_BAD_INPUT, "The model changes '%s' in place, and '%s' shares its memory.",
                               infos[changed].name, infos[i].name);
    }
    return TK_OK;
}
