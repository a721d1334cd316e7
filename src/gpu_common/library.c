#include "gpu_common/library.h"

#include <dlfcn.h>
#include <string.h>

nf_status nf_open_library(const char *file, const nf_symbol *symbols, size_t count, void *functions)
{
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (library == NULL)
        return nf_fail(NF_ERROR_UNAVAILABLE, "%s", dlerror());
    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(library, symbols[i].name);
        if (function == NULL) {
            dlclose(library);
            return nf_fail(NF_ERROR_UNAVAILABLE, "%s is too old: it has no %s", file,
                           symbols[i].name);
        }
        memcpy((char *)functions + symbols[i].offset, &function, sizeof function);
    }
    return NF_OK;
}
