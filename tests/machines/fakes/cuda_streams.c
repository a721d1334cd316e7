/* The fake libcuda: streams and events, and the order that they put work in. */
#include "machines/fakes/libcuda.h"

struct CUevent_st {
    CUcontext context;
    bool is_recorded, is_timed;
    long seen;
};

latest_work fake_latest_work;

#if CUDA_VERSION < 12040
CUresult cuStreamGetGreenCtx(CUstream stream, struct CUgreenCtx_st **green);
#endif

CUstream resolve_stream(CUstream stream)
{
    if (stream)
        return stream;
    current_context()->default_stream.context = current_context();
    return &current_context()->default_stream;
}

bool expect_stream(CUstream stream)
{
    return !stream || (expect_object("stream", stream) &&
                       RULE(owner_of(stream->context) == owner_of(current_context()),
                            "a stream of another context"));
}

void queue_work(CUstream stream)
{
    CUstream queue = resolve_stream(stream);
    fake_latest_work = (latest_work){fake_latest_work.number + 1, queue->seen, queue->context};
    queue->seen = fake_latest_work.number;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    BEGIN_IN_CONTEXT;
    *stream = make_object("stream", sizeof **stream);
    (*stream)->context = current_context();
    return valid_if(flags <= CU_STREAM_NON_BLOCKING);
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
    drop_object("stream", stream);
    return result_of(__func__);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context)
{
    BEGIN_IN_CONTEXT;
    *context = stream && expect_object("stream", stream) ? stream->context : current_context();
    return CUDA_SUCCESS;
}

CUresult cuStreamGetGreenCtx(CUstream stream, struct CUgreenCtx_st **green)
{
    BEGIN_IN_CONTEXT;
    CUcontext context = resolve_stream(stream)->context;
    *green = context->primary ? (struct CUgreenCtx_st *)context : NULL;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    BEGIN_IN_CONTEXT;
    require(expect_object("event", event) && expect_stream(stream) && flags == 0);
    CUstream queue = resolve_stream(stream);
    if (event->seen > queue->seen)
        queue->seen = event->seen;
    return valid_if(RULE(!machine.capturing, "a capture waits for work outside it"));
}

CUresult cuStreamSynchronize(CUstream stream)
{
    BEGIN_IN_CONTEXT;
    return valid_if(expect_stream(stream) && expect_no_capture(__func__));
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    BEGIN_IN_CONTEXT;
    *status = machine.capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return valid_if(expect_stream(stream));
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    BEGIN_IN_CONTEXT;
    *event = make_object("event", sizeof **event);
    (*event)->context = current_context();
    (*event)->is_timed = !(flags & CU_EVENT_DISABLE_TIMING);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event)
{
    drop_object("event", event);
    return result_of(__func__);
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    BEGIN_IN_CONTEXT;
    require(expect_object("event", event));
    event->is_recorded = true;
    event->seen = resolve_stream(stream)->seen;
    return valid_if(expect_stream(stream) && RULE(event->context == resolve_stream(stream)->context,
                                                  "an event of another context"));
}

CUresult cuEventSynchronize(CUevent event)
{
    BEGIN;
    return valid_if(expect_object("event", event));
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end)
{
    BEGIN;
    *milliseconds = 1;
    require(start->is_timed && end->is_timed);
    return valid_if(RULE(start->is_recorded && end->is_recorded, "an event was not recorded"));
}
