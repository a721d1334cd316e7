#include "backend_cuda/driver.h"

#include "gpu/library.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

nf_cuda_functions nf_cuda;

static char failure[256]; /* empty if the driver loaded */

nf_status nf_cuda_check(CUresult result, const char *doing)
{
    if (result == CUDA_SUCCESS)
        return NF_OK;
    /* The toolkit's stub library fails this call too. */
    const char *reason = NULL;
    if (nf_cuda.cuGetErrorString(result, &reason) != CUDA_SUCCESS || reason == NULL)
        reason = result == CUDA_ERROR_STUB_LIBRARY ? "libcuda.so.1 is the toolkit's stub"
                                                   : "unknown error";
    return nf_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? NF_ERROR_OUT_OF_MEMORY : NF_ERROR_DEVICE,
                   "%s failed: %s (CUDA error %d)", doing, reason, (int)result);
}

static void load_once(void)
{
#define NF_SYMBOL(name) {#name, offsetof(nf_cuda_functions, name)},
    static const nf_symbol symbols[] = {NF_CUDA_FUNCTIONS(NF_SYMBOL)};
    static const char file[] = "libcuda.so.1";
    if (nf_open_library(file, symbols, sizeof symbols / sizeof *symbols, &nf_cuda) != NF_OK ||
        nf_cuda_check(nf_cuda.cuInit(0), "starting the driver") != NF_OK) {
        (void)snprintf(failure, sizeof failure, "%s", nf_last_error());
        return;
    }
    void *function = nf_optional_symbol(file, "cuStreamGetGreenCtx");
    memcpy(&nf_cuda.cuStreamGetGreenCtx, &function, sizeof function);
}

nf_status nf_cuda_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return failure[0] ? nf_fail(NF_ERROR_UNAVAILABLE, "%s", failure) : NF_OK;
}
