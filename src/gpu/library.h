/* A driver's shared library, opened at run time into a struct of function pointers. */
#ifndef NF_GPU_LIBRARY_H
#define NF_GPU_LIBRARY_H

#include "core/runtime/message.h"

typedef struct nf_symbol {
    const char *name;
    size_t offset; /* of its pointer in the struct */
} nf_symbol;

/* Opens `file`, which then stays loaded, and finds every symbol. Fails with NF_ERROR_UNAVAILABLE.
 */
nf_status nf_open_library(const char *file, const nf_symbol *symbols, size_t count,
                          void *functions);

/* A function that only later versions of an open library have, or NULL. */
void *nf_optional_symbol(const char *file, const char *name);

#endif
