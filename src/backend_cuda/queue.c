/* CUDA streams: transfers, waiting and timing. */
#include "backend_cuda/device.h"

#include <stdlib.h>

static CUdeviceptr pointer_of(nf_address address)
{
    return (CUdeviceptr)(uintptr_t)address.data + (CUdeviceptr)address.offset;
}

static nf_status create_stream(const nf_device *device, void **native)
{
    nf_cuda_scope scope;
    CUstream stream = NULL;
    NF_TRY(nf_cuda_enter(device, &scope));
    /* A blocking stream stays in order with the caller's plain cudaMemcpy calls. */
    const CUresult result = nf_cuda.cuStreamCreate(&stream, CU_STREAM_DEFAULT);
    *native = stream;
    return nf_cuda_leave(&scope, result, "creating a stream");
}

static nf_status device_of_context(CUcontext context, CUdevice *handle)
{
    NF_TRY(nf_cuda_check(nf_cuda.cuCtxPushCurrent_v2(context), "entering the stream's context"));
    const nf_cuda_scope scope = {.pushed = true};
    return nf_cuda_leave(&scope, nf_cuda.cuCtxGetDevice(handle), "examining the stream");
}

static nf_status check_stream(const nf_queue *queue)
{
    const nf_cuda_device *device = (const nf_cuda_device *)queue->device;
    nf_cuda_scope scope;
    CUcontext owner = NULL, green = NULL;
    NF_TRY(nf_cuda_enter(queue->device, &scope));
    NF_TRY(nf_cuda_leave(&scope, nf_cuda.cuStreamGetCtx(queue->native, &owner),
                         "examining the stream"));
    if (owner == device->context)
        return NF_OK;

    CUdevice handle = 0;
    NF_TRY(nf_cuda_green_context(queue, &green));
    if (green != NULL)
        NF_TRY(device_of_context(green, &handle));
    if (green == NULL || handle != device->handle)
        return nf_fail(NF_ERROR_INVALID,
                       "the stream is not in the primary context of CUDA device %d, or in a green "
                       "context of it",
                       queue->device->info.index);
    return NF_OK;
}

nf_status nf_cuda_open_queue(nf_device *device, const nf_queue_request *request, nf_queue **queue)
{
    nf_cuda_queue *opened = calloc(1, sizeof *opened);
    if (opened == NULL)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for a stream");
    opened->base = (nf_queue){.device = device, .native = request->native};
    opened->owned = !request->wrap;
    const nf_status status =
        opened->owned ? create_stream(device, &opened->base.native) : check_stream(&opened->base);
    if (status != NF_OK) {
        free(opened);
        return status;
    }
    *queue = &opened->base;
    return NF_OK;
}

void nf_cuda_close_queue(nf_queue *queue)
{
    nf_cuda_queue *closing = (nf_cuda_queue *)queue;
    nf_cuda_scope scope;
    (void)nf_cuda_wait(queue);
    if (nf_cuda_enter(queue->device, &scope) == NF_OK) {
        for (int i = 0; i < 2; i++) {
            if (closing->events[i] != NULL)
                (void)nf_cuda.cuEventDestroy_v2(closing->events[i]);
        }
        if (closing->owned)
            (void)nf_cuda.cuStreamDestroy_v2(queue->native);
        (void)nf_cuda_leave(&scope, CUDA_SUCCESS, "closing a stream");
    }
    free(closing);
}

nf_status nf_cuda_wait(nf_queue *queue)
{
    nf_cuda_scope scope;
    NF_TRY(nf_cuda_enter_queue(queue, &scope));
    return nf_cuda_leave(&scope, nf_cuda.cuStreamSynchronize(queue->native), "the stream's work");
}

nf_status nf_cuda_upload(nf_queue *queue, nf_address to, const void *host, size_t bytes)
{
    nf_cuda_scope scope;
    NF_TRY(nf_cuda_enter_queue(queue, &scope));
    const CUresult result =
        nf_cuda.cuMemcpyHtoDAsync_v2(pointer_of(to), host, bytes, queue->native);
    NF_TRY(nf_cuda_leave(&scope, result, "the upload"));
    return nf_cuda_wait(queue);
}

nf_status nf_cuda_download(nf_queue *queue, nf_address from, void *host, size_t bytes)
{
    nf_cuda_scope scope;
    NF_TRY(nf_cuda_enter_queue(queue, &scope));
    const CUresult result =
        nf_cuda.cuMemcpyDtoHAsync_v2(host, pointer_of(from), bytes, queue->native);
    NF_TRY(nf_cuda_leave(&scope, result, "the download"));
    return nf_cuda_wait(queue);
}

nf_status nf_cuda_is_capturing(nf_queue *queue, bool *capturing)
{
    nf_cuda_scope scope;
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    NF_TRY(nf_cuda_enter_queue(queue, &scope));
    const CUresult result = nf_cuda.cuStreamIsCapturing(queue->native, &capture);
    *capturing = capture != CU_STREAM_CAPTURE_STATUS_NONE;
    return nf_cuda_leave(&scope, result, "examining the stream");
}

nf_status nf_cuda_copy(nf_queue *queue, nf_address to, nf_address from, size_t bytes)
{
    nf_cuda_scope scope;
    NF_TRY(nf_cuda_enter_queue(queue, &scope));
    const CUresult result =
        nf_cuda.cuMemcpyDtoDAsync_v2(pointer_of(to), pointer_of(from), bytes, queue->native);
    return nf_cuda_leave(&scope, result, "the copy");
}

nf_status nf_cuda_start_timer(nf_queue *queue)
{
    CUevent *events = ((nf_cuda_queue *)queue)->events;
    nf_cuda_scope scope;
    NF_TRY(nf_cuda_enter_queue(queue, &scope));
    CUresult result = CUDA_SUCCESS;
    for (int i = 0; i < 2 && result == CUDA_SUCCESS; i++) {
        if (events[i] == NULL)
            result = nf_cuda.cuEventCreate(&events[i], CU_EVENT_DEFAULT);
    }
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuEventRecord(events[0], queue->native);
    return nf_cuda_leave(&scope, result, "starting the timer");
}

nf_status nf_cuda_stop_timer(nf_queue *queue, double *seconds)
{
    CUevent *events = ((nf_cuda_queue *)queue)->events;
    nf_cuda_scope scope;
    float milliseconds = 0.0f;
    NF_TRY(nf_cuda_enter_queue(queue, &scope));
    CUresult result = nf_cuda.cuEventRecord(events[1], queue->native);
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuEventSynchronize(events[1]);
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuEventElapsedTime(&milliseconds, events[0], events[1]);
    *seconds = 1e-3 * milliseconds;
    return nf_cuda_leave(&scope, result, "the timed work");
}
