/* Kernels that are compiled at run time: from the text of a translation unit to a loaded function,
 * through the disk cache or NVRTC.
 *
 * The text may include any header under src/gpu or src/backend_cuda by its path from src/,
 * the project's headers that those include, and <math.h>, <stdbool.h>, <stddef.h> and <stdint.h>.
 * It must define an `extern "C"` kernel of the given name.
 *
 * Any thread may call these, and for different kernels at once. Calls for one kernel must not
 * overlap. Whether to compile at all (nf_gpu_device.compile) is the caller's decision. */
#ifndef NF_BACKEND_CUDA_COMPILER_H
#define NF_BACKEND_CUDA_COMPILER_H

#include "backend_cuda/device.h"

/* How far to go for a kernel. Each looks in the disk cache first, and loads what it finds. */
typedef enum nf_cuda_effort {
    NF_CUDA_CACHE_ONLY,
    NF_CUDA_IN_BACKGROUND,
    NF_CUDA_WAIT,
} nf_cuda_effort;

typedef enum nf_cuda_kernel_state {
    NF_CUDA_KERNEL_ABSENT, /* not asked for, not in the cache, or the queue was full: ask again */
    NF_CUDA_KERNEL_QUEUED, /* not yet: poll it */
    NF_CUDA_KERNEL_LOADED,
    NF_CUDA_KERNEL_FAILED, /* until it is released */
} nf_cuda_kernel_state;

enum { NF_CUDA_REASON_BYTES = 256 };

/* The caller owns it, and may move it. It starts as zeros. */
typedef struct nf_cuda_kernel {
    nf_cuda_kernel_state state;
    CUfunction function;               /* if loaded */
    bool is_from_cache;                /* if loaded */
    char reason[NF_CUDA_REASON_BYTES]; /* if failed: one line, for nf_explain */

    CUmodule module;
    struct nf_compile_job *job;
} nf_cuda_kernel;

/* Gives the kernel's new state, which under NF_CUDA_WAIT is loaded or failed. A queued kernel is
 * polled, and a loaded or failed one left as it is. `name` and `text` are copied. */
nf_cuda_kernel_state nf_cuda_request_kernel(const nf_cuda_device *device, nf_cuda_kernel *kernel,
                                            const char *name, const char *text,
                                            nf_cuda_effort effort);

/* Loads a queued kernel whose compilation has ended. Until then it costs one atomic load, unless it
 * is to `wait`. Modules are loaded only by this call and the one above, never in the background. */
nf_cuda_kernel_state nf_cuda_poll_kernel(const nf_cuda_device *device, nf_cuda_kernel *kernel,
                                         bool wait);

/* Makes a kernel of any state absent, and must precede the device's closing. It never waits for the
 * compiler: a compilation that has begun still goes into the disk cache. The driver lets queued
 * launches finish before it unloads a module, but no thread may be about to launch the function,
 * and no graph that captured it may be launched again. */
void nf_cuda_release_kernel(const nf_cuda_device *device, nf_cuda_kernel *kernel);

/* Fills the device's `compiler`. It opens neither NVRTC nor the cache. */
nf_status nf_cuda_open_compiler(nf_cuda_device *device, const char *nvrtc_path);

/* Appends "NVRTC 13.0", or why there is none. It opens NVRTC. */
void nf_cuda_describe_compiler(const nf_device *device, nf_text *text);

#endif
