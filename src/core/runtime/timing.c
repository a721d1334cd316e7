#include "core/runtime/timing.h"

#include "core/tensor/tensor.h"

#include <time.h>

double nf_host_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static nf_status check_run_of_bytes(const nf_stream *stream, const nf_tensor *tensor, size_t bytes)
{
    nf_extent extent;
    NF_TRY(nf_check_tensor(stream, tensor, &extent));
    bool forwards = true;
    for (int axis = 0; axis < tensor->rank; axis++)
        forwards = forwards && tensor->strides[axis] >= 0;
    if (!forwards || extent.end - extent.first < bytes)
        return nf_fail(NF_ERROR_INVALID, "does not span %zu bytes from its start", bytes);
    return NF_OK;
}

nf_status nf_timing_copy(nf_stream *stream, const nf_tensor *to, const nf_tensor *from,
                         size_t bytes)
{
    NF_TRY(nf_check_stream(stream));
    NF_TRY(nf_named("to", check_run_of_bytes(stream, to, bytes)));
    NF_TRY(nf_named("from", check_run_of_bytes(stream, from, bytes)));
    if (bytes == 0)
        return NF_OK;
    return stream->context->table->copy(stream->queue, nf_tensor_address(to),
                                        nf_tensor_address(from), bytes);
}

nf_status nf_timing_start(nf_stream *stream)
{
    NF_TRY(nf_check_stream(stream));
    return stream->context->table->start_timer(stream->queue);
}

nf_status nf_timing_stop(nf_stream *stream, double *seconds)
{
    NF_TRY(nf_check_stream(stream));
    if (!seconds)
        return nf_fail(NF_ERROR_INVALID, "seconds is NULL");
    return stream->context->table->stop_timer(stream->queue, seconds);
}
