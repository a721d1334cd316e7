/* A key as a translation unit for the compiler. */
#include "backend_cuda/compiler.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static void write_source(const nf_keyed_kernel *kernel, nf_text *text)
{
    const nf_key *key = &kernel->key;
    nf_text_append(text, "#define NF_TRAITS 0x%x\n", key->traits);
    if (nf_is_pipe_body(key->body))
        nf_text_append(text, "#include \"backend_cuda/pipes.cuh\"\n");
    else
        nf_text_append(text, "#define NF_VEC %d\n#include \"backend_cuda/%s.cuh\"\n", key->vector,
                       nf_is_backward_body(key->body) ? "backward" : "forward");
    /* The macro puts the prefix back. */
    nf_text_append(text, "NF_DEFINE_KERNEL(%s, ", kernel->name + sizeof "nf_" - 1);
    nf_append_key(key, text);
    nf_text_append(text, ")\n");
}

static nf_cuda_kernel_state request(const nf_cuda_device *device, const nf_keyed_kernel *kernel,
                                    nf_effort effort)
{
    static const nf_cuda_effort efforts[] = {[NF_EFFORT_CACHE] = NF_CUDA_CACHE_ONLY,
                                             [NF_EFFORT_BACKGROUND] = NF_CUDA_IN_BACKGROUND,
                                             [NF_EFFORT_WAIT] = NF_CUDA_WAIT};
    nf_cuda_kernel *compiled = kernel->compilation;
    if (compiled->state == NF_CUDA_KERNEL_QUEUED)
        return nf_cuda_poll_kernel(device, compiled, effort == NF_EFFORT_WAIT);
    char source[NF_KEY_TEXT_BYTES];
    write_source(kernel, &(nf_text){.data = source, .capacity = sizeof source});
    if (effort != NF_EFFORT_CACHE)
        nf_log_line("asking for the kernel of\n%s", source);
    return nf_cuda_request_kernel(device, compiled, kernel->name, source, efforts[effort]);
}

/* A kernel gets more than 48 KiB of shared memory only if it asks. */
static nf_status allow_rings(const nf_gpu_device *gpu, const nf_key *key, CUfunction function)
{
    if (NF_RING_TILE_BYTES(key->traits) == 0)
        return NF_OK;
    nf_cuda_scope scope;
    NF_TRY(nf_cuda_enter(&gpu->base, &scope));
    const CUresult result = nf_cuda.cuFuncSetAttribute(
        function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)gpu->ring_block_bytes);
    return nf_cuda_leave(&scope, result, "giving a kernel its shared memory");
}

static nf_kernel_state give_up(nf_keyed_kernel *kernel, const char *reason)
{
    (void)snprintf(kernel->reason, sizeof kernel->reason, "%s", reason);
    return NF_KERNEL_FAILED;
}

nf_kernel_state nf_cuda_compile_keyed(nf_gpu_device *gpu, nf_keyed_kernel *kernel, nf_effort effort)
{
    if (kernel->compilation == NULL)
        kernel->compilation = calloc(1, sizeof(nf_cuda_kernel));
    const nf_cuda_kernel *compiled = kernel->compilation;
    if (compiled == NULL)
        return NF_KERNEL_PENDING;
    switch (request((const nf_cuda_device *)gpu, kernel, effort)) {
    case NF_CUDA_KERNEL_LOADED:
        if (allow_rings(gpu, &kernel->key, compiled->function) != NF_OK)
            return give_up(kernel, nf_last_error());
        kernel->function = compiled->function;
        kernel->max_threads = UINT_MAX; /* no launch is shaped beyond its bounds */
        return NF_KERNEL_READY;
    case NF_CUDA_KERNEL_FAILED:
        return give_up(kernel, compiled->reason);
    default:
        return NF_KERNEL_PENDING;
    }
}

void nf_cuda_release_keyed(nf_gpu_device *gpu, nf_keyed_kernel *kernel)
{
    if (kernel->compilation != NULL)
        nf_cuda_release_kernel((const nf_cuda_device *)gpu, kernel->compilation);
    free(kernel->compilation);
}

nf_status nf_cuda_find_compiler(const nf_gpu_device *gpu)
{
    return nf_nvrtc_find(&((const nf_cuda_device *)gpu)->compiler);
}
