/* Back ends, contexts and streams. Include <normfuse/normfuse.h>. */
#ifndef NORMFUSE_CONTEXT_H
#define NORMFUSE_CONTEXT_H

#include <normfuse/status.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct nf_context nf_context; /* one device, and the kernels loaded on it */
typedef struct nf_stream nf_stream;   /* an ordered queue of work, and its scratch */

typedef enum nf_backend {
    NF_BACKEND_CPU = 1,
    NF_BACKEND_CUDA = 2,
    NF_BACKEND_OPENCL = 3
} nf_backend;

/* "cpu", "cuda" or "opencl"; "unknown" for any other value. */
NF_API const char *nf_backend_name(nf_backend backend);

typedef struct nf_device_info {
    size_t size;
    int32_t backend;       /* an nf_backend */
    int32_t index;         /* as in "cuda:1"; OpenCL numbers its GPUs before its other devices */
    int32_t is_gpu;        /* 0 or 1 */
    int32_t compute_units; /* multiprocessors; on the CPU, the default thread count */
    uint64_t memory_bytes;
    char name[128];
    char features[64]; /* "sm_90", "OpenCL 3.0 CUDA"; on the CPU, the instruction set in use */
} nf_device_info;

/* Counts a back end's devices. With none, sets *count to 0 and returns NF_ERROR_UNAVAILABLE, and
 * nf_last_error() says why. */
NF_API nf_status nf_device_count(nf_backend backend, int *count);

/* Describes a device without opening it. Set info->size first. */
NF_API nf_status nf_device_query(nf_backend backend, int index, nf_device_info *info);

typedef struct nf_context_options {
    size_t size;
    /* "auto", "cuda", "opencl" or "cpu", with an optional device index ("cuda:1"), or an order of
     * preference ("opencl,cpu"). Case and surrounding spaces don't matter; empty means "auto":
     * CUDA, else an OpenCL GPU, else the CPU. NULL reads NORMFUSE_BACKEND. */
    const char *backend;
    /* The highest instruction set the CPU may use: "portable", "avx2", "avx512" or "neon". NULL
     * reads NORMFUSE_CPU_ISA. */
    const char *cpu_isa;
    /* An in-order cl_command_queue. The context then uses its cl_context and device, and the
     * default stream wraps it. `backend` must be NULL or "opencl". */
    void *opencl_queue;
    /* The thread count of CPU streams that set none. The default follows OMP_NUM_THREADS, the
     * affinity mask and the container's CPU quota. Where the cores are shared with other work,
     * start the program with OMP_WAIT_POLICY=passive, so that idle threads don't spin. */
    int64_t cpu_threads;
    /* "auto" lets matrix products use cuBLASLt, CLBlast or a CBLAS where one is installed, except
     * on devices whose built-in kernels are always faster. "library" opens it there too, and
     * "builtin" opens none. Empty means "auto". NULL reads NORMFUSE_BLAS. */
    const char *blas;
    /* "auto" lets CUDA run some long groups as one launch whose blocks wait for each other. "off"
     * keeps to separate launches, which give the same bits more slowly. Empty means "auto". NULL
     * reads NORMFUSE_PIPES. */
    const char *pipes;
    /* When a GPU gets a kernel compiled for a chain that has none built in. Under "auto" no CUDA
     * call waits for the compiler, except nf_prepare and a call in a graph capture: the chain is
     * interpreted until a background thread has compiled it. "always" waits at the first use, and
     * "never" keeps to the interpreter. On OpenCL "auto" is "always". The bits are the same. Case
     * and surrounding spaces don't matter; empty means "auto". NULL reads NORMFUSE_COMPILE. */
    const char *compile;
    /* Folders in which to look for NVRTC before the system's library path, separated as in PATH.
     * NULL reads NORMFUSE_NVRTC_PATH. */
    const char *nvrtc_path;
    /* "speed" lets an f32 Linear on CUDA take scratch as large as its x and weight together.
     * "memory" does without that where both have dense rows, and takes somewhat longer. Case and
     * surrounding spaces don't matter; empty means "speed". NULL reads NORMFUSE_PREFER. */
    const char *prefer;
} nf_context_options;

/* Opens a device. A back end that was named and is not there is NF_ERROR_UNAVAILABLE, with the
 * reason. On failure *context is NULL. On CUDA it uses the device's primary context, and no call
 * changes the caller's current one. After fork() an inherited CPU context runs on one thread and
 * an inherited GPU context returns NF_ERROR_UNAVAILABLE. */
NF_API nf_status nf_context_create(const nf_context_options *options, nf_context **context);

/* Waits for the context's work and frees it, with the streams and tensors it still owns. No other
 * thread may be using it, and no CUDA graph may be being captured. NULL is ignored. */
NF_API void nf_context_destroy(nf_context *context);

/* Describes the context's device. Set info->size first. */
NF_API nf_status nf_context_device(const nf_context *context, nf_device_info *info);

/* Why the context does not use `backend`, or NULL if it does. Lives as long as the context. */
NF_API const char *nf_context_passed_over(const nf_context *context, nf_backend backend);

/* The outside library that the context's matrix products may use, or "built-in". The library is
 * opened at the first product or the first call of this. The text lives as long as the context;
 * it is NULL for a context that is NULL or unusable. */
NF_API const char *nf_context_blas(nf_context *context);

/* The stream that the context owns; NULL for a NULL context. */
NF_API nf_stream *nf_default_stream(nf_context *context);

typedef struct nf_stream_options {
    size_t size;
    /* CPU only. A count of 1 never enters OpenMP, so it suits calls from a pool of your own. */
    int64_t cpu_threads;
} nf_stream_options;

/* Makes a stream with a queue of its own. On failure *stream is NULL. */
NF_API nf_status nf_stream_create(nf_context *context, const nf_stream_options *options,
                                  nf_stream **stream);

/* Makes a stream on your CUstream (a cudaStream_t; NULL is CUDA's default stream) or your in-order
 * cl_command_queue. It must belong to the context's device and outlive the stream.
 *
 * A CUstream may be of the primary context or of a green context. As in CUDA's own calls, a default
 * stream is that of the context that is current at each call, so wait before you change contexts.
 */
NF_API nf_status nf_stream_wrap(nf_context *context, void *native, nf_stream **stream);

/* Waits for the stream's work and frees it. NULL and the default stream are ignored. */
NF_API void nf_stream_destroy(nf_stream *stream);

/* Waits for the stream's work, and reports a failure that happened on the device. */
NF_API nf_status nf_stream_wait(nf_stream *stream);

/* The stream's CUstream or cl_command_queue, borrowed; NULL on the CPU. */
NF_API void *nf_stream_native(const nf_stream *stream);

#ifdef __cplusplus
}
#endif

#endif
