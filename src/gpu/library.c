#include "gpu/library.h"

#include "core/runtime/platform.h"

#include <string.h>

nf_status nf_open_library(const char *file, const nf_symbol *symbols, size_t count, void *functions)
{
    void *library = nf_library_open(file);
    if (library == NULL)
        return nf_fail(NF_ERROR_UNAVAILABLE, "%s", nf_library_error());
    for (size_t i = 0; i < count; i++) {
        void *function = nf_library_symbol(library, symbols[i].name);
        if (function == NULL) {
            nf_library_close(library);
            return nf_fail(NF_ERROR_UNAVAILABLE, "%s is too old: it has no %s", file,
                           symbols[i].name);
        }
        memcpy((char *)functions + symbols[i].offset, &function, sizeof function);
    }
    return NF_OK;
}

void *nf_optional_symbol(const char *file, const char *name)
{
    void *library = nf_library_open(file);
    if (library == NULL)
        return NULL;
    void *function = nf_library_symbol(library, name);
    nf_library_close(library);
    return function;
}
