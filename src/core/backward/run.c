/* nf_backward and its relatives. */
#include "core/backward/call.h"
#include "core/runtime/options.h"

_Static_assert(sizeof(nf_backward_call) <= sizeof(((nf_stream *)0)->backward_call),
               "a stream has room for a backward call");

/* The plan lies in the stream, and lasts until the stream's next backward call. */
static nf_status plan_call(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                           size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                           size_t gradient_count, const nf_tensor *scratch, nf_plan **plan)
{
    NF_TRY(nf_check_stream(stream));
    nf_backward_call *call = (nf_backward_call *)stream->backward_call;
    *plan = &call->plan;
    NF_TRY(
        nf_check_backward(stream, x, steps, count, dy, gradients, gradient_count, scratch, call));
    call->plan.free_y = NULL;
    return nf_measure_plan(*plan, stream, nf_walk_backward);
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
    nf_plan *plan;
    NF_TRY(
        plan_call(stream, x, steps, count, dy, gradients, gradient_count, settings.scratch, &plan));
    const nf_backward_call *call = (const nf_backward_call *)plan;
    NF_TRY(nf_check_indices(call->is_expanded ? &call->given : &call->chain));
    return nf_run_plan(plan, settings.scratch);
}

nf_status nf_backward_scratch_size(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                                   size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                                   size_t gradient_count, size_t *bytes)
{
    if (!bytes)
        return nf_fail(NF_ERROR_INVALID, "bytes is NULL");
    nf_plan *plan;
    NF_TRY(plan_call(stream, x, steps, count, dy, gradients, gradient_count, NULL, &plan));
    *bytes = nf_plan_scratch_bytes(plan);
    return NF_OK;
}

nf_status nf_backward_prepare(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                              size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                              size_t gradient_count)
{
    nf_plan *plan;
    NF_TRY(plan_call(stream, x, steps, count, dy, gradients, gradient_count, NULL, &plan));
    return nf_prepare_plan(plan);
}

nf_status nf_backward_explain(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                              size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                              size_t gradient_count, char *text, size_t capacity, size_t *length)
{
    nf_plan *plan;
    NF_TRY(plan_call(stream, x, steps, count, dy, gradients, gradient_count, NULL, &plan));
    return nf_explain_plan(plan, text, capacity, length);
}
