/* nf_backward and its relatives. */
#include "core/backward/call.h"
#include "core/options.h"

static nf_status plan_call(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                           size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                           size_t gradient_count, const nf_tensor *scratch, nf_backward_call *call)
{
    NF_TRY(nf_check_stream(stream));
    NF_TRY(nf_check_backward(stream->context, x, steps, count, dy, gradients, gradient_count,
                             scratch, call));
    return nf_measure_plan(&call->plan, stream, nf_walk_backward);
}

nf_status nf_backward(nf_stream *stream, const nf_tensor *x, const nf_step *steps, size_t count,
                      const nf_tensor *dy, const nf_gradient *gradients, size_t gradient_count)
{
    return nf_backward_with(stream, x, steps, count, dy, gradients, gradient_count, NULL);
}

nf_status nf_backward_with(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                           size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                           size_t gradient_count, const nf_run_options *options)
{
    nf_run_options settings;
    NF_TRY(nf_read_options(options, &settings, sizeof settings));
    nf_backward_call call;
    NF_TRY(
        plan_call(stream, x, steps, count, dy, gradients, gradient_count, settings.scratch, &call));
    return nf_run_plan(&call.plan, settings.scratch);
}

nf_status nf_backward_scratch_size(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                                   size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                                   size_t gradient_count, size_t *bytes)
{
    if (!bytes)
        return nf_fail(NF_ERROR_INVALID, "bytes is NULL");
    nf_backward_call call;
    NF_TRY(plan_call(stream, x, steps, count, dy, gradients, gradient_count, NULL, &call));
    *bytes = nf_plan_scratch_bytes(&call.plan);
    return NF_OK;
}

nf_status nf_backward_prepare(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                              size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                              size_t gradient_count)
{
    nf_backward_call call;
    NF_TRY(plan_call(stream, x, steps, count, dy, gradients, gradient_count, NULL, &call));
    return nf_prepare_plan(&call.plan);
}

nf_status nf_backward_explain(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                              size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                              size_t gradient_count, char *text, size_t capacity, size_t *length)
{
    nf_backward_call call;
    NF_TRY(plan_call(stream, x, steps, count, dy, gradients, gradient_count, NULL, &call));
    return nf_explain_plan(&call.plan, text, capacity, length);
}
