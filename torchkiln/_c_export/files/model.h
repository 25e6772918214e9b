/* The compiled model, for tk_open. */
#include "torchkiln.h"

#ifdef __cplusplus
extern "C" {
#endif

extern const tk_program tk_program_NAME;

#ifdef __cplusplus
}
#endif
