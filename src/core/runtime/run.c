/* nf_run and its relatives: check, measure, find scratch, load, and only then write. */
#include "core/plan/plan.h"
#include "core/runtime/options.h"
#include "core/runtime/replay.h"

static nf_status at_each_position(nf_plan *plan, nf_visitor *act)
{
    int64_t position[NF_DRAFT_AXES] = {0};
    do
        NF_TRY(act(plan));
    while (plan->launch.loop_count && nf_launch_advance(&plan->launch, position));
    return NF_OK;
}

static nf_status load_once(nf_plan *plan)
{
    const nf_backend_table *table = plan->stream->context->table;
    nf_queue *queue = plan->stream->queue;
    if (plan->launch.kind == NF_LAUNCH_BACKWARD)
        return table->load_backward ? table->load_backward(queue, &plan->launch.backward) : NF_OK;
    if (plan->launch.kind == NF_LAUNCH_PRODUCT)
        return table->load_product ? table->load_product(queue, &plan->launch.product) : NF_OK;
    return table->load_pass ? table->load_pass(queue, &plan->launch.pass) : NF_OK;
}

static nf_status run_once(nf_plan *plan)
{
    const nf_backend_table *table = plan->stream->context->table;
    nf_queue *queue = plan->stream->queue;
    const nf_address scratch = {plan->scratch.data,
                                plan->scratch.offset + (int64_t)plan->core_bytes};
    if (plan->launch.kind == NF_LAUNCH_BACKWARD)
        return table->run_backward(queue, &plan->launch.backward, scratch);
    if (plan->launch.kind == NF_LAUNCH_PASS)
        return table->run_pass(queue, &plan->launch.pass, scratch);
    nf_abandon_recording(queue); /* a product may be a call of another library */
    return table->run_product(queue, &plan->launch.product, scratch);
}

static nf_status measure_once(nf_plan *plan, size_t *bytes)
{
    const nf_backend_table *table = plan->stream->context->table;
    nf_queue *queue = plan->stream->queue;
    if (plan->launch.kind == NF_LAUNCH_BACKWARD)
        return table->measure_backward(queue, &plan->launch.backward, bytes);
    if (plan->launch.kind == NF_LAUNCH_PRODUCT)
        return table->measure_product(queue, &plan->launch.product, bytes);
    return table->measure_pass(queue, &plan->launch.pass, bytes);
}

/* Where a view starts has no effect on scratch, so one position speaks for all. */
static nf_status measure_launch(nf_plan *plan)
{
    size_t bytes = 0;
    NF_TRY(measure_once(plan, &bytes));
    if (bytes > plan->backend_bytes)
        plan->backend_bytes = bytes;
    plan->pass_count++;
    return NF_OK;
}

static nf_status load_launch(nf_plan *plan)
{
    return at_each_position(plan, load_once);
}

static nf_status run_launch(nf_plan *plan)
{
    return at_each_position(plan, run_once);
}

nf_status nf_plan_call(nf_stream *stream, const nf_tensor *x, const nf_step *steps, size_t count,
                       const nf_tensor *y, const nf_tensor *scratch, nf_plan *plan)
{
    NF_TRY(nf_check_stream(stream));
    NF_TRY(nf_check_chain(x, steps, count, &plan->chain));
    NF_TRY(nf_check_output(&plan->chain, "y", y));
    NF_TRY(nf_check_access(stream, &plan->chain, scratch));
    plan->free_y = plan->chain.is_y_free && !plan->chain.composites ? y : NULL;
    return nf_measure_plan(plan, stream, nf_walk_passes);
}

nf_status nf_measure_plan(nf_plan *plan, nf_stream *stream, nf_traversal *walk)
{
    static _Alignas(64) char stand_in;
    plan->walk = walk;
    plan->stream = stream;
    plan->text = NULL;
    plan->scratch = (nf_address){&stand_in, 0};
    for (plan->fusion = NF_FUSE_ALL;; plan->fusion++) {
        plan->buffer_count = plan->pass_count = 0;
        plan->core_bytes = plan->backend_bytes = 0;
        const nf_status status = walk(plan, measure_launch);
        if (status == NF_OK)
            break;
        if (status != NF_FUSE_LESS)
            return status;
    }
    if (plan->backend_bytes > SIZE_MAX - plan->core_bytes)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "the chain's scratch overflows any memory");
    return NF_OK;
}

static nf_status find_scratch(nf_plan *plan, const nf_tensor *given)
{
    const size_t bytes = nf_plan_scratch_bytes(plan);
    if (!given)
        return nf_stream_scratch(plan->stream, bytes, &plan->scratch);
    if (nf_tensor_bytes(given) < bytes)
        return nf_fail(NF_ERROR_INVALID, "scratch has %zu bytes; the call needs %zu",
                       nf_tensor_bytes(given), bytes);
    plan->scratch = nf_tensor_address(given);
    return NF_OK;
}

static nf_status load_all(nf_plan *plan)
{
    const nf_backend_table *table = plan->stream->context->table;
    const bool loads = table->load_pass || table->load_product || table->load_backward;
    return loads ? plan->walk(plan, load_launch) : NF_OK;
}

/* The queue is its own, so that this waits for none of the caller's work. */
static nf_status rehearse(nf_plan *plan)
{
    nf_stream *const stream = plan->stream;
    const nf_context *context = stream->context;
    nf_queue *const queue = stream->queue, *rehearsal = NULL;
    NF_TRY(context->table->open_queue(context->device, &(nf_queue_request){.rehearses = true},
                                      &rehearsal));
    stream->queue = rehearsal;
    const nf_status status = plan->walk(plan, run_launch);
    stream->queue = queue;
    context->table->close_queue(rehearsal);
    return status;
}

nf_status nf_prepare_plan(nf_plan *plan)
{
    NF_TRY(find_scratch(plan, NULL));
    plan->stream->queue->is_preparing = true;
    const nf_status status = load_all(plan);
    plan->stream->queue->is_preparing = false;
    NF_TRY(status);
    return plan->stream->context->table->needs_rehearsal ? rehearse(plan) : NF_OK;
}

nf_status nf_run_plan(nf_plan *plan, const nf_tensor *scratch)
{
    NF_TRY(find_scratch(plan, scratch));
    if (plan->pass_count == 1 && plan->core_bytes == 0 && plan->launch.loop_count == 0)
        return run_once(plan);

    /* A kernel that fails to load must do so before an earlier pass has written. */
    NF_TRY(load_all(plan));
    return plan->walk(plan, run_launch);
}

static nf_status run_chain(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                           size_t count, const nf_tensor *y, const nf_tensor *scratch)
{
    nf_plan plan;
    NF_TRY(nf_plan_call(stream, x, steps, count, y, scratch, &plan));
    NF_TRY(nf_check_indices(&plan.chain));
    return nf_run_plan(&plan, scratch);
}

nf_status nf_run(nf_stream *stream, const nf_tensor *x, const nf_step *steps, size_t count,
                 const nf_tensor *y)
{
    return run_chain(stream, x, steps, count, y, NULL);
}

nf_status nf_run_with(nf_stream *stream, const nf_tensor *x, const nf_step *steps, size_t count,
                      const nf_tensor *y, const nf_run_options *options)
{
    nf_run_options settings;
    NF_TRY(nf_read_options(options, &settings, sizeof settings));
    return run_chain(stream, x, steps, count, y, settings.scratch);
}

nf_status nf_scratch_size(nf_stream *stream, const nf_tensor *x, const nf_step *steps, size_t count,
                          const nf_tensor *y, size_t *bytes)
{
    if (!bytes)
        return nf_fail(NF_ERROR_INVALID, "bytes is NULL");
    nf_plan plan;
    NF_TRY(nf_plan_call(stream, x, steps, count, y, NULL, &plan));
    *bytes = nf_plan_scratch_bytes(&plan);
    return NF_OK;
}

nf_status nf_prepare(nf_stream *stream, const nf_tensor *x, const nf_step *steps, size_t count,
                     const nf_tensor *y)
{
    nf_plan plan;
    NF_TRY(nf_plan_call(stream, x, steps, count, y, NULL, &plan));
    return nf_prepare_plan(&plan);
}
