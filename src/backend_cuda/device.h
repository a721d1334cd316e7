/* The CUDA back end's device, and the parts of its function table. */
#ifndef NF_BACKEND_CUDA_DEVICE_H
#define NF_BACKEND_CUDA_DEVICE_H

#include "backend_cuda/driver.h"
#include "backend_cuda/nvrtc.h"
#include "gpu/gpu.h"

#include <pthread.h>
#include <stdatomic.h>

enum { NF_CUDA_MODULES = 13 }; /* listed in kernels.c */

enum { NF_CUDA_RING_CAPABILITY = 80 }; /* the first that can copy into a ring */

typedef struct nf_cuda_device {
    nf_gpu_device gpu;
    CUdevice handle;
    CUcontext context; /* the primary one */
    nf_nvrtc_target compiler;

    pthread_mutex_t loading;
    CUmodule modules[NF_CUDA_MODULES];
    CUfunction functions[NF_KERNEL_COUNT];
    atomic_uint max_threads[NF_KERNEL_COUNT]; /* 0 until the function is loaded */

    nf_u32 max_cluster; /* blocks, in the primary context */
    int grid_occupancy; /* blocks of the grid kernel on a multiprocessor, once it is loaded */

    struct nf_cuda_products *products;
} nf_cuda_device;

typedef struct nf_cuda_queue {
    nf_queue base;
    bool owned;
    CUevent events[2]; /* the timer's, made at its first use */
} nf_cuda_queue;

/* scope.c: driver calls go between one of the three ways in and nf_cuda_leave. */
typedef struct nf_cuda_scope {
    bool pushed, relaxed;
    CUstreamCaptureMode callers_mode;
    CUcontext bridged; /* the caller's context, if its default stream is to wait for `stream` */
    CUstream stream, callers_stream;
} nf_cuda_scope;

/* For what belongs to the whole device: memory, modules and new streams. */
nf_status nf_cuda_enter(const nf_device *device, nf_cuda_scope *scope);
/* For work on the queue, which then follows the caller's. */
nf_status nf_cuda_enter_queue(const nf_queue *queue, nf_cuda_scope *scope);
/* The same, at less cost, for work that neither allocates nor waits. */
nf_status nf_cuda_enter_to_launch(const nf_queue *queue, nf_cuda_scope *scope);
/* Restores the thread's state, and checks the result of what was done in the scope. */
nf_status nf_cuda_leave(const nf_cuda_scope *scope, CUresult result, const char *doing);

/* The green context of this device in which the queue's work would run now, or NULL. */
nf_status nf_cuda_green_context(const nf_queue *queue, CUcontext *green);

/* recording.c */
void nf_cuda_record_launch(nf_queue *queue, const nf_gpu_launch *launch);
nf_status nf_cuda_relaunch(nf_queue *queue, const void *launch);
bool nf_cuda_has_whole_device(const nf_queue *queue);
/* Whether the handle stands for a default stream of whichever context is current. */
bool nf_cuda_is_default_stream(CUstream stream);

/* kernels.c */
nf_status nf_cuda_open_kernels(nf_cuda_device *device, bool without_pipes);
void nf_cuda_close_kernels(nf_cuda_device *device);

/* keyed.c: entries of nf_gpu_driver. */
nf_kernel_state nf_cuda_compile_keyed(nf_gpu_device *gpu, nf_keyed_kernel *kernel,
                                      nf_effort effort);
void nf_cuda_release_keyed(nf_gpu_device *gpu, nf_keyed_kernel *kernel);
nf_status nf_cuda_find_compiler(const nf_gpu_device *gpu);

/* queue.c */
nf_status nf_cuda_open_queue(nf_device *device, const nf_queue_request *request, nf_queue **queue);
void nf_cuda_close_queue(nf_queue *queue);
nf_status nf_cuda_wait(nf_queue *queue);
nf_status nf_cuda_upload(nf_queue *queue, nf_address to, const void *host, size_t bytes);
nf_status nf_cuda_download(nf_queue *queue, nf_address from, void *host, size_t bytes);
nf_status nf_cuda_is_capturing(nf_queue *queue, bool *capturing);
nf_status nf_cuda_copy(nf_queue *queue, nf_address to, nf_address from, size_t bytes);
nf_status nf_cuda_start_timer(nf_queue *queue);
nf_status nf_cuda_stop_timer(nf_queue *queue, double *seconds);

#endif
