/* The text of each thread's last error. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "runtime.h"

static _Thread_local char text[1024];

const char *tk_last_error(void) { return text; }

tk_status tk_fail(tk_status status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    return status;
}

void tk_add_to_error(const char *format, ...) {
    size_t length = strlen(text);
    va_list values;
    va_start(values, format);
    vsnprintf(text + length, sizeof text - length, format, values);
    va_end(values);
}

void tk_add_shape_to_error(int rank, const int64_t *shape) {
    tk_add_to_error("[");
    for (int axis = 0; axis < rank; axis++) {
        tk_add_to_error("%s", axis ? ", " : "");
        if (shape[axis] == -1)
            tk_add_to_error("*");
        else
            tk_add_to_error("%" PRId64, shape[axis]);
    }
    tk_add_to_error("]");
}

tk_status tk_out_of_memory(void) { return tk_fail(TK_OUT_OF_MEMORY, "There is not enough memory."); }

/* `message` names the two values as {0} and {1}. */
tk_status tk_failed_check(const char *message, int64_t first, int64_t second) {
    tk_fail(TK_CHECK_FAILED, "A run-time check failed: ");
    for (; *message; message++) {
        if (!strncmp(message, "{0}", 3) || !strncmp(message, "{1}", 3)) {
            tk_add_to_error("%" PRId64, message[1] == '0' ? first : second);
            message += 2;
        } else {
            tk_add_to_error("%c", *message);
        }
    }
    tk_add_to_error(".");
    return TK_CHECK_FAILED;
}
