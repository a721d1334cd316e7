/* The CUDA back end's device, and the parts of its function table. */
#ifndef NF_BACKEND_CUDA_DEVICE_H
#define NF_BACKEND_CUDA_DEVICE_H

#include "backend_cuda/driver.h"
#include "gpu_common/gpu.h"

#include <pthread.h>
#include <stdatomic.h>

enum { NF_CUDA_MODULES = 8 }; /* one for each vector length and direction, pipes and products */

typedef struct nf_cuda_device {
    nf_gpu_device gpu;
    CUdevice handle;
    CUcontext context; /* the primary one */

    pthread_mutex_t loading;
    CUmodule modules[NF_CUDA_MODULES];
    CUfunction functions[NF_KERNEL_COUNT];
    atomic_uint max_threads[NF_KERNEL_COUNT]; /* 0 until the function is loaded */

    struct nf_cuda_products *products;
} nf_cuda_device;

/* Makes the device's context current until the matching nf_cuda_leave. */
static inline nf_status nf_cuda_enter(const nf_device *device, bool *pushed)
{
    CUcontext wanted = ((const nf_cuda_device *)device)->context, current = NULL;
    *pushed = nf_cuda.cuCtxGetCurrent(&current) != CUDA_SUCCESS || current != wanted;
    return *pushed ? nf_cuda_check(nf_cuda.cuCtxPushCurrent_v2(wanted), "entering the CUDA context")
                   : NF_OK;
}

/* Restores the caller's context, and checks the result of what was done in ours. */
static inline nf_status nf_cuda_leave(bool pushed, CUresult result, const char *doing)
{
    CUcontext ours = NULL;
    if (pushed)
        (void)nf_cuda.cuCtxPopCurrent_v2(&ours);
    return nf_cuda_check(result, doing);
}

/* kernels.c */
nf_status nf_cuda_open_kernels(nf_cuda_device *device);
void nf_cuda_close_kernels(nf_cuda_device *device);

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
