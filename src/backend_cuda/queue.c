/* CUDA streams: transfers, waiting and timing. */
#include "backend_cuda/device.h"

#include <stdlib.h>

typedef struct cuda_queue {
    nf_queue base;
    bool owned;
    CUevent events[2]; /* the timer's, made at its first use */
} cuda_queue;

static CUdeviceptr pointer_of(nf_address address)
{
    return (CUdeviceptr)(uintptr_t)address.data + (CUdeviceptr)address.offset;
}

static nf_status create_stream(const nf_device *device, void **native)
{
    bool pushed = false;
    CUstream stream = NULL;
    NF_TRY(nf_cuda_enter(device, &pushed));
    /* A blocking stream stays in order with the caller's plain cudaMemcpy calls. */
    const CUresult result = nf_cuda.cuStreamCreate(&stream, CU_STREAM_DEFAULT);
    *native = stream;
    return nf_cuda_leave(pushed, result, "creating a stream");
}

static nf_status check_stream(const nf_device *device, CUstream stream)
{
    bool pushed = false;
    CUcontext owner = NULL;
    NF_TRY(nf_cuda_enter(device, &pushed));
    NF_TRY(nf_cuda_leave(pushed, nf_cuda.cuStreamGetCtx(stream, &owner), "examining the stream"));
    if (owner != ((const nf_cuda_device *)device)->context)
        return nf_fail(NF_ERROR_INVALID,
                       "the stream is not in the primary context of CUDA device %d",
                       device->info.index);
    return NF_OK;
}

nf_status nf_cuda_open_queue(nf_device *device, const nf_queue_request *request, nf_queue **queue)
{
    cuda_queue *opened = calloc(1, sizeof *opened);
    if (opened == NULL)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for a stream");
    opened->base = (nf_queue){device, request->native};
    opened->owned = !request->wrap;
    const nf_status status = opened->owned ? create_stream(device, &opened->base.native)
                                           : check_stream(device, request->native);
    if (status != NF_OK) {
        free(opened);
        return status;
    }
    *queue = &opened->base;
    return NF_OK;
}

void nf_cuda_close_queue(nf_queue *queue)
{
    cuda_queue *closing = (cuda_queue *)queue;
    bool pushed = false;
    if (nf_cuda_enter(queue->device, &pushed) == NF_OK) {
        (void)nf_cuda.cuStreamSynchronize(queue->native);
        for (int i = 0; i < 2; i++) {
            if (closing->events[i] != NULL)
                (void)nf_cuda.cuEventDestroy_v2(closing->events[i]);
        }
        if (closing->owned)
            (void)nf_cuda.cuStreamDestroy_v2(queue->native);
        (void)nf_cuda_leave(pushed, CUDA_SUCCESS, "closing a stream");
    }
    free(closing);
}

nf_status nf_cuda_wait(nf_queue *queue)
{
    bool pushed = false;
    NF_TRY(nf_cuda_enter(queue->device, &pushed));
    return nf_cuda_leave(pushed, nf_cuda.cuStreamSynchronize(queue->native), "the stream's work");
}

nf_status nf_cuda_upload(nf_queue *queue, nf_address to, const void *host, size_t bytes)
{
    bool pushed = false;
    NF_TRY(nf_cuda_enter(queue->device, &pushed));
    const CUresult result =
        nf_cuda.cuMemcpyHtoDAsync_v2(pointer_of(to), host, bytes, queue->native);
    NF_TRY(nf_cuda_leave(pushed, result, "the upload"));
    return nf_cuda_wait(queue);
}

nf_status nf_cuda_download(nf_queue *queue, nf_address from, void *host, size_t bytes)
{
    bool pushed = false;
    NF_TRY(nf_cuda_enter(queue->device, &pushed));
    const CUresult result =
        nf_cuda.cuMemcpyDtoHAsync_v2(host, pointer_of(from), bytes, queue->native);
    NF_TRY(nf_cuda_leave(pushed, result, "the download"));
    return nf_cuda_wait(queue);
}

nf_status nf_cuda_is_capturing(nf_queue *queue, bool *capturing)
{
    bool pushed = false;
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    NF_TRY(nf_cuda_enter(queue->device, &pushed));
    const CUresult result = nf_cuda.cuStreamIsCapturing(queue->native, &capture);
    *capturing = capture != CU_STREAM_CAPTURE_STATUS_NONE;
    return nf_cuda_leave(pushed, result, "examining the stream");
}

nf_status nf_cuda_copy(nf_queue *queue, nf_address to, nf_address from, size_t bytes)
{
    bool pushed = false;
    NF_TRY(nf_cuda_enter(queue->device, &pushed));
    const CUresult result =
        nf_cuda.cuMemcpyDtoDAsync_v2(pointer_of(to), pointer_of(from), bytes, queue->native);
    return nf_cuda_leave(pushed, result, "the copy");
}

nf_status nf_cuda_start_timer(nf_queue *queue)
{
    CUevent *events = ((cuda_queue *)queue)->events;
    bool pushed = false;
    NF_TRY(nf_cuda_enter(queue->device, &pushed));
    CUresult result = CUDA_SUCCESS;
    for (int i = 0; i < 2 && result == CUDA_SUCCESS; i++) {
        if (events[i] == NULL)
            result = nf_cuda.cuEventCreate(&events[i], CU_EVENT_DEFAULT);
    }
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuEventRecord(events[0], queue->native);
    return nf_cuda_leave(pushed, result, "starting the timer");
}

nf_status nf_cuda_stop_timer(nf_queue *queue, double *seconds)
{
    CUevent *events = ((cuda_queue *)queue)->events;
    bool pushed = false;
    float milliseconds = 0.0f;
    NF_TRY(nf_cuda_enter(queue->device, &pushed));
    CUresult result = nf_cuda.cuEventRecord(events[1], queue->native);
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuEventSynchronize(events[1]);
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuEventElapsedTime(&milliseconds, events[0], events[1]);
    *seconds = 1e-3 * milliseconds;
    return nf_cuda_leave(pushed, result, "the timed work");
}
