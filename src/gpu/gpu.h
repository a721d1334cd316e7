/* What the CUDA and OpenCL back ends share: from a pass or a product to its kernel launches. A back
 * end supplies an nf_gpu_driver, and puts the functions at the end of this file in its table. */
#ifndef NF_GPU_GPU_H
#define NF_GPU_GPU_H

#include "core/backend.h"
#include "gpu/disk_cache.h"
#include "gpu/forward/pipe.h"
#include "gpu/general.h"
#include "gpu/products/launch.h"
#include "gpu/provider.h"

/* The kernels of general.h. */
#define NF_KERNEL_ID(name, ...) NF_KERNEL_##name,
typedef enum nf_kernel { NF_GENERAL_KERNELS(NF_KERNEL_ID) NF_KERNEL_COUNT } nf_kernel;
#undef NF_KERNEL_ID

typedef struct nf_kernel_info {
    const char *symbol;
    nf_body body;
    int vector;
    nf_u32 mode;
} nf_kernel_info;

extern const nf_kernel_info nf_kernels[NF_KERNEL_COUNT];

enum {
    /* A block above this has a multiprocessor to itself, and memory idles while it computes. So a
     * cluster's blocks are no larger. */
    NF_SHARING_THREADS = 512
};

typedef struct nf_gpu_launch {
    nf_kernel kernel;             /* the general one, which runs unless there is a keyed one */
    const nf_keyed_kernel *keyed; /* compiled for this launch's chain */
    const char *why_interpreted;  /* NULL if the keyed kernel may yet come */
    nf_u32 blocks, threads;
    nf_u32 cluster; /* blocks in a cluster; 0 for none */
    bool overlaps;  /* it may start before the launch before it has ended */
    nf_u32 shared_bytes;
    nf_u32 traits;                  /* of a forward launch's shape */
    const nf_pipe_launch *pipe;     /* the argument of a pipe, which is too large for the union */
    void *buffers[NF_BACK_TENSORS]; /* what the argument's offsets count from */
    union {
        nf_launch argument;
        nf_product_launch product; /* the argument of a product kernel */
        nf_back_launch backward;
        nf_merge_launch merge;
        nf_clear_launch clear;
    };
} nf_gpu_launch;

typedef struct nf_gpu_device nf_gpu_device;

typedef struct nf_gpu_driver {
    /* Loads the kernel unless it is loaded, and gives its largest block. Any thread may call it. */
    nf_status (*load_kernel)(nf_gpu_device *device, nf_kernel kernel, nf_u32 *max_threads);
    /* Where that may put off an interpreter, which seldom runs: loads it after all. Else NULL. */
    nf_status (*load_interpreter)(nf_gpu_device *device, nf_kernel kernel);
    /* Loads a kernel of built_in.h, or clears its `is_built_in`. NULL where none ships, and those
     * too are compiled. */
    nf_status (*load_built_in)(nf_gpu_device *device, nf_keyed_kernel *kernel);
    /* Brings a pending kernel on. With NF_EFFORT_WAIT it is then ready, or has failed. */
    nf_kernel_state (*compile)(nf_gpu_device *device, nf_keyed_kernel *kernel, nf_effort effort);
    /* Frees what those two made, in any state. */
    void (*release_keyed)(nf_gpu_device *device, nf_keyed_kernel *kernel);
    /* Where kernels compile in the background; without these every compilation is waited for. The
     * first fails with the reason if there is no compiler. */
    nf_status (*find_compiler)(const nf_gpu_device *device);
    nf_status (*is_capturing)(nf_queue *queue, bool *capturing);
    /* Queues a loaded kernel. */
    nf_status (*launch)(nf_queue *queue, const nf_gpu_launch *launch);
    /* Where there are clusters. These give what fits the multiprocessors that the queue may use:
     * the blocks of a cluster, from 1, and those of the loaded grid kernel that run at once. */
    nf_status (*cluster_limit)(const nf_queue *queue, nf_u32 *blocks);
    nf_status (*grid_limit)(const nf_queue *queue, nf_u32 *blocks);
} nf_gpu_driver;

struct nf_gpu_device {
    nf_device base;
    const nf_gpu_driver *driver;
    nf_compile compile;
    nf_disk_cache cache;
    /* Threads that reduce without shared memory. With 0, the largest block of each kernel is a
     * power of two, and no other size is used. */
    nf_u32 warp;
    bool has_clusters;
    nf_u32 grid_blocks; /* that the grid kernel is planned for, even with pipes off; or 0 */
    int64_t pipe_cache; /* bytes of L2; 0 without pipes */
    /* The shared memory of a block and of a multiprocessor, where it takes asynchronous copies. */
    nf_u32 ring_block_bytes, ring_unit_bytes;
    int64_t bytes_per_second; /* of memory, at its peak; 0 if it is not known */
    bool has_pointers;        /* memory is addresses, which go into the offsets, and not buffers */
    nf_provider provider;
};

/* What memory delivers in the half microsecond that a load takes. */
static inline int64_t nf_bytes_in_flight(const nf_gpu_device *device)
{
    enum { LOADS_PER_SECOND = 2000000, USUAL_BYTES_PER_UNIT = 12 << 10 };
    return device->bytes_per_second
               ? device->bytes_per_second / LOADS_PER_SECOND
               : (int64_t)device->base.info.compute_units * USUAL_BYTES_PER_UNIT;
}

/* Whether all of a launch's blocks can start at once, and so take about as long as one. */
static inline bool nf_is_small_launch(const nf_gpu_device *device, const nf_gpu_launch *launch)
{
    return (int64_t)launch->blocks * launch->threads <=
           (int64_t)device->base.info.compute_units * NF_SHARING_THREADS;
}

static inline nf_gpu_device *nf_gpu_device_of(const nf_queue *queue)
{
    return (nf_gpu_device *)queue->device;
}

nf_status nf_gpu_measure_pass(nf_queue *queue, const nf_pass *pass, size_t *scratch_bytes);
nf_status nf_gpu_holds_pass(nf_queue *queue, const nf_pass *pass, bool *holds);
nf_status nf_gpu_load_pass(nf_queue *queue, const nf_pass *pass);
nf_status nf_gpu_run_pass(nf_queue *queue, const nf_pass *pass, nf_address scratch);
void nf_gpu_describe_pass(nf_queue *queue, const nf_pass *pass, nf_text *text);

nf_status nf_gpu_unreducible(nf_queue *queue, const nf_backward_pass *pass, unsigned *operands);
nf_status nf_gpu_measure_backward(nf_queue *queue, const nf_backward_pass *pass,
                                  size_t *scratch_bytes);
nf_status nf_gpu_holds_backward(nf_queue *queue, const nf_backward_pass *pass, bool *holds);
nf_status nf_gpu_load_backward(nf_queue *queue, const nf_backward_pass *pass);
nf_status nf_gpu_run_backward(nf_queue *queue, const nf_backward_pass *pass, nf_address scratch);
void nf_gpu_describe_backward(nf_queue *queue, const nf_backward_pass *pass, nf_text *text);

/* The built-in products, which take any shape, strides and dtypes. */
nf_status nf_gpu_measure_product(nf_queue *queue, const nf_product *product, size_t *scratch_bytes);
nf_status nf_gpu_load_product(nf_queue *queue, const nf_product *product);
nf_status nf_gpu_run_product(nf_queue *queue, const nf_product *product, nf_address scratch);
void nf_gpu_describe_product(nf_queue *queue, const nf_product *product, nf_text *text);

/* Stands for scratch in a pass that is only loaded or described: aligned, and not NULL. */
nf_address nf_gpu_planned_scratch(void);

#endif
