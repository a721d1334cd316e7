/* The thread's CUDA state while the library calls the driver.
 *
 * Calls run in the device's primary context, with two exceptions for a caller who has another
 * context of the same device current:
 *
 * - A green context shares the primary one's memory and kernels. Work for its default stream stays
 *   in it, and so on its multiprocessors.
 * - Otherwise a default stream, or one of our own, would know nothing of the caller's work. Events
 *   then *bridge* it to the caller's default stream, in both directions.
 *
 * The capture mode is relaxed, or an allocation or a wait here would fail, and spoil the graph,
 * whenever another thread is capturing one. */
#include "backend_cuda/device.h"

bool nf_cuda_is_default_stream(CUstream stream)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): cuda.h makes these of small numbers */
    return stream == NULL || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

static const nf_cuda_device *device_of(const nf_queue *queue)
{
    return (const nf_cuda_device *)queue->device;
}

static CUresult ask_if_green(CUstream stream, bool *is_green)
{
    struct CUgreenCtx_st *green = NULL;
    const CUresult result =
        nf_cuda.cuStreamGetGreenCtx ? nf_cuda.cuStreamGetGreenCtx(stream, &green) : CUDA_SUCCESS;
    *is_green = green != NULL;
    return result;
}

/* The context that is current, and how it stands to a device. */
typedef struct caller {
    CUcontext context;
    bool is_sibling; /* of that device, and not its primary context */
    bool is_green;   /* and a green one */
} caller;

static nf_status find_caller(const nf_cuda_device *device, caller *found)
{
    *found = (caller){0};
    CUresult result = nf_cuda.cuCtxGetCurrent(&found->context);
    if (result == CUDA_SUCCESS && found->context != NULL && found->context != device->context) {
        /* This fails for a context that has been destroyed, which has no work to follow. */
        CUdevice handle = 0;
        found->is_sibling =
            nf_cuda.cuCtxGetDevice(&handle) == CUDA_SUCCESS && handle == device->handle;
        if (found->is_sibling)
            result = ask_if_green(NULL, &found->is_green);
    }
    return nf_cuda_check(result, "examining the current CUDA context");
}

static nf_status push(CUcontext context, nf_cuda_scope *scope)
{
    NF_TRY(nf_cuda_check(nf_cuda.cuCtxPushCurrent_v2(context), "entering the CUDA context"));
    scope->pushed = true;
    return NF_OK;
}

static void relax(nf_cuda_scope *scope)
{
    scope->callers_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    scope->relaxed =
        nf_cuda.cuThreadExchangeStreamCaptureMode(&scope->callers_mode) == CUDA_SUCCESS;
}

static nf_status enter_primary(const nf_device *device, nf_cuda_scope *scope)
{
    CUcontext primary = ((const nf_cuda_device *)device)->context, current = NULL;
    *scope = (nf_cuda_scope){0};
    const bool is_current = nf_cuda.cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == primary;
    return is_current ? NF_OK : push(primary, scope);
}

nf_status nf_cuda_enter(const nf_device *device, nf_cuda_scope *scope)
{
    NF_TRY(enter_primary(device, scope));
    relax(scope);
    return NF_OK;
}

/* Makes a stream of another context wait for one of the current context. */
static CUresult order_streams(CUstream first, CUcontext other, CUstream second)
{
    CUevent event = NULL;
    CUresult result = nf_cuda.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
    if (result != CUDA_SUCCESS)
        return result;
    result = nf_cuda.cuEventRecord(event, first);
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuCtxPushCurrent_v2(other);
    if (result == CUDA_SUCCESS) {
        result = nf_cuda.cuStreamWaitEvent(second, event, 0);
        (void)nf_cuda.cuCtxPopCurrent_v2(&other);
    }
    (void)nf_cuda.cuEventDestroy_v2(event);
    return result;
}

/* Asking about a default stream fails while a stream that it synchronizes with is captured. */
static bool is_outside_captures(CUstream stream)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    return nf_cuda.cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
           status == CU_STREAM_CAPTURE_STATUS_NONE;
}

/* A capture runs nothing, and must not be tied to a stream outside it. */
static nf_status enter_by_bridge(const nf_queue *queue, CUcontext callers, nf_cuda_scope *scope)
{
    CUcontext primary = device_of(queue)->context;
    scope->stream = queue->native;
    scope->callers_stream = nf_cuda_is_default_stream(queue->native) ? queue->native : NULL;
    const bool is_callers_free = is_outside_captures(scope->callers_stream);
    NF_TRY(push(primary, scope));
    if (!is_callers_free || !is_outside_captures(scope->stream))
        return NF_OK;
    CUresult result = nf_cuda.cuCtxPushCurrent_v2(callers);
    if (result == CUDA_SUCCESS) {
        result = order_streams(scope->callers_stream, primary, scope->stream);
        (void)nf_cuda.cuCtxPopCurrent_v2(&callers);
    }
    if (result != CUDA_SUCCESS)
        return nf_cuda_leave(scope, result, "following the current CUDA context's work");
    scope->bridged = callers;
    return NF_OK;
}

nf_status nf_cuda_enter_to_launch(const nf_queue *queue, nf_cuda_scope *scope)
{
    const bool is_default = nf_cuda_is_default_stream(queue->native);
    if (!is_default && !((const nf_cuda_queue *)queue)->owned)
        return enter_primary(queue->device, scope);

    caller current;
    *scope = (nf_cuda_scope){0};
    NF_TRY(find_caller(device_of(queue), &current));
    const bool stays =
        current.context == device_of(queue)->context || (current.is_green && is_default);
    if (!stays && current.is_sibling)
        return enter_by_bridge(queue, current.context, scope);
    return stays ? NF_OK : push(device_of(queue)->context, scope);
}

nf_status nf_cuda_enter_queue(const nf_queue *queue, nf_cuda_scope *scope)
{
    NF_TRY(nf_cuda_enter_to_launch(queue, scope));
    relax(scope);
    return NF_OK;
}

nf_status nf_cuda_leave(const nf_cuda_scope *scope, CUresult result, const char *doing)
{
    CUcontext ours = NULL;
    CUstreamCaptureMode mode = scope->callers_mode;
    if (scope->bridged != NULL && result == CUDA_SUCCESS)
        result = order_streams(scope->stream, scope->bridged, scope->callers_stream);
    if (scope->relaxed)
        (void)nf_cuda.cuThreadExchangeStreamCaptureMode(&mode);
    if (scope->pushed)
        (void)nf_cuda.cuCtxPopCurrent_v2(&ours);
    return nf_cuda_check(result, doing);
}

/* Nothing is remembered: a stream's handle may be reused in another context. */
nf_status nf_cuda_green_context(const nf_queue *queue, CUcontext *green)
{
    *green = NULL;
    if (((const nf_cuda_queue *)queue)->owned)
        return NF_OK;
    if (nf_cuda_is_default_stream(queue->native)) {
        caller current;
        NF_TRY(find_caller(device_of(queue), &current));
        *green = current.is_green ? current.context : NULL;
        return NF_OK;
    }
    nf_cuda_scope scope;
    bool is_green = false;
    NF_TRY(enter_primary(queue->device, &scope));
    CUresult result = ask_if_green(queue->native, &is_green);
    if (result == CUDA_SUCCESS && is_green)
        result = nf_cuda.cuStreamGetCtx(queue->native, green);
    return nf_cuda_leave(&scope, result, "examining the stream");
}
