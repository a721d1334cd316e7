/* The function table that each back end fills. A function that fails returns nf_fail(...). */
#ifndef NF_CORE_BACKEND_H
#define NF_CORE_BACKEND_H

#include "core/backward_pass.h"
#include "core/product.h"
#include "core/runtime/message.h"

/* A back end's own device and queue structs begin with these. */
typedef struct nf_device {
    nf_device_info info;
    bool takes_small_passes; /* and no others; see pass.h */
} nf_device;

typedef struct nf_replay nf_replay;

typedef struct nf_queue {
    nf_device *device;
    void *native;         /* the CUstream or cl_command_queue */
    bool is_preparing;    /* it is loading for nf_prepare, which waits for any compiler */
    nf_replay *recording; /* of the present call, or NULL; see runtime/replay.h */
    /* For the passes that a GPU makes of a given one, which would crowd a small thread's stack. */
    nf_backward_pass backward_room;
    nf_pass forward_room, copy_room, transposed_room;
} nf_queue;

/* Whether to open an outside library for matrix products. */
typedef enum nf_blas {
    NF_BLAS_AUTO, /* unless the device's built-in kernels are always faster */
    NF_BLAS_LIBRARY,
    NF_BLAS_BUILTIN
} nf_blas;

static inline bool nf_wants_blas(nf_blas choice, bool builtin_is_faster)
{
    return choice == NF_BLAS_LIBRARY || (choice == NF_BLAS_AUTO && !builtin_is_faster);
}

/* When a GPU back end compiles a kernel for a chain that has none built in. */
typedef enum nf_compile {
    NF_COMPILE_AUTO,   /* on CUDA in the background, while the interpreter runs */
    NF_COMPILE_ALWAYS, /* at its first use, which waits */
    NF_COMPILE_NEVER
} nf_compile;

enum { NF_NVRTC_PATH_BYTES = 2048 };

typedef struct nf_device_request {
    int index;
    const char *cpu_isa; /* NULL reads NORMFUSE_CPU_ISA */
    void *native_queue;  /* unless NULL, open this queue's device instead of `index` */
    nf_blas blas;
    nf_compile compile;
    const char *nvrtc_path; /* folders to look in first, or NULL; fits NF_NVRTC_PATH_BYTES */
    bool without_pipes;
    bool saves_scratch;
    bool is_optional; /* another device would do, so make sure that this one can run kernels */
} nf_device_request;

typedef struct nf_queue_request {
    bool wrap; /* use `native`, which may be NULL on CUDA, and leave it alive */
    void *native;
    int threads;    /* 0 for the device's default */
    bool rehearses; /* its work makes the driver compile, and touches no tensor and no scratch */
} nf_queue_request;

/* Bytes on a device, from `offset` after a pointer or the start of a cl_mem. */
typedef struct nf_address {
    void *data;
    int64_t offset;
} nf_address;

/* A tensor's memory in terms that can be compared: bytes overlap only within one `space`. */
typedef struct nf_location {
    const void *space;
    uint64_t start;  /* where the tensor's `data` lies in the space */
    uint64_t bytes;  /* of its allocation from there on; UINT64_MAX if the allocation is unknown */
    uint64_t before; /* of its allocation up to there */
    bool read_only;  /* kernels may not write it */
    bool write_only; /* or not read it */
} nf_location;

typedef struct nf_backend_table {
    nf_backend backend;
    nf_memory memory;
    bool
        needs_rehearsal; /* a first run may compile, so nf_prepare runs on a queue that rehearses */

    /* Devices. These may be called from any thread. With no device, count_devices fails. */
    nf_status (*count_devices)(int *count);
    nf_status (*query_device)(int index, nf_device_info *info);
    nf_status (*open_device)(const nf_device_request *request, nf_device **device);
    void (*close_device)(nf_device *device);

    /* Memory, aligned to at least 64 bytes. `release` lets queued work finish with it first. */
    nf_status (*allocate)(nf_device *device, size_t bytes, void **data);
    void (*release)(nf_device *device, void *data);
    /* Fails if the queue can't use `data`. The message reads on after the tensor's name, as in
     * "is not CUDA memory". NULL where memory is plain addresses that can't be checked. */
    nf_status (*locate)(nf_queue *queue, void *data, nf_location *location);

    /* Queues. `close_queue` waits first; `upload` and `download` block. */
    nf_status (*open_queue)(nf_device *device, const nf_queue_request *request, nf_queue **queue);
    void (*close_queue)(nf_queue *queue);
    nf_status (*wait)(nf_queue *queue);
    nf_status (*upload)(nf_queue *queue, nf_address to, const void *host, size_t bytes);
    nf_status (*download)(nf_queue *queue, nf_address from, void *host, size_t bytes);
    nf_status (*is_capturing)(nf_queue *queue,
                              bool *capturing); /* NULL where there are no graphs */

    /* Passes. `measure_pass` and `describe_pass` never follow a view's `data`, and the scratch
     * size doesn't depend on it. `load_pass`, NULL where there is nothing to load, does whatever
     * `run_pass` might allocate, compile or wait for. Scratch is aligned to 16 bytes. */
    nf_status (*measure_pass)(nf_queue *queue, const nf_pass *pass, size_t *scratch_bytes);
    nf_status (*load_pass)(nf_queue *queue, const nf_pass *pass);
    nf_status (*run_pass)(nf_queue *queue, const nf_pass *pass, nf_address scratch);
    /* Appends one line, without its end, that names the kernels: "resident, avx512". */
    void (*describe_pass)(nf_queue *queue, const nf_pass *pass, nf_text *text);

    /* Backward passes, by the same rules. `unreducible` gives a mask of the operands whose
     * broadcast gradients the back end can't sum within the pass; the core then asks for those at
     * full size and sums them itself. It is NULL where all can be summed. */
    nf_status (*unreducible)(nf_queue *queue, const nf_backward_pass *pass, unsigned *operands);
    bool records_reductions; /* its passes write a reduction's records, for its backward to read */
    nf_status (*measure_backward)(nf_queue *queue, const nf_backward_pass *pass,
                                  size_t *scratch_bytes);
    nf_status (*load_backward)(nf_queue *queue, const nf_backward_pass *pass);
    nf_status (*run_backward)(nf_queue *queue, const nf_backward_pass *pass, nf_address scratch);
    void (*describe_backward)(nf_queue *queue, const nf_backward_pass *pass, nf_text *text);

    /* Whether a pass's groups stay on chip, as inner statistics and rotations need. Its answer
     * depends only on what fixes the order of sums. */
    nf_status (*holds_pass)(nf_queue *queue, const nf_pass *pass, bool *holds);
    nf_status (*holds_backward)(nf_queue *queue, const nf_backward_pass *pass, bool *holds);

    /* Replays; NULL where a launch can't be kept. Plans are the same on all queues that have the
     * whole device. */
    nf_status (*relaunch)(nf_queue *queue, const void *launch);
    bool (*has_whole_device)(const nf_queue *queue);

    /* Products, by the same rules as passes. */
    nf_status (*measure_product)(nf_queue *queue, const nf_product *product, size_t *scratch_bytes);
    nf_status (*load_product)(nf_queue *queue, const nf_product *product);
    nf_status (*run_product)(nf_queue *queue, const nf_product *product, nf_address scratch);
    void (*describe_product)(nf_queue *queue, const nf_product *product, nf_text *text);
    /* The outside library that products use, such as "cuBLASLt 13.0", or NULL for none. It is
     * opened at the first product or the first call of this, not with the device. */
    const char *(*blas_name)(nf_device *device);

    /* These append the compiler of kernels at run time, and its cache. NULL where there is none. */
    void (*describe_compiler)(const nf_device *device, nf_text *text);
    void (*describe_cache)(const nf_device *device, nf_text *text);

    /* For benchmarks: the device's fastest plain copy, and its clock around queued work. */
    nf_status (*copy)(nf_queue *queue, nf_address to, nf_address from, size_t bytes);
    nf_status (*start_timer)(nf_queue *queue);
    nf_status (*stop_timer)(nf_queue *queue, double *seconds); /* waits for the work */
} nf_backend_table;

/* Each exists only where the build defines NF_HAVE_CPU, NF_HAVE_CUDA or NF_HAVE_OPENCL. */
extern const nf_backend_table nf_cpu_backend, nf_cuda_backend, nf_opencl_backend;

/* Whether this process was forked from one that had already loaded the library. */
bool nf_process_is_forked(void);

#endif
