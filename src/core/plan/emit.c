/* From a finished draft to passes, and the buffers that hold values between passes. */
#include "core/plan/plan.h"
#include "core/tensor/axes.h"

#include <inttypes.h>

/* Each buffer starts as aligned as the scratch itself, for any vector or memory transaction. */
enum { BUFFER_ALIGNMENT = 256 };

void nf_draft_clear(nf_draft *draft)
{
    for (int axis = 0; axis < NF_DRAFT_AXES; axis++)
        draft->size[axis] = 1;
    draft->reduced = 0;
    draft->batch_axis = NF_NO_AXIS;
    draft->reduces_batch = false;
    draft->present = 0;
    draft->operand_count = draft->step_count = draft->steps_before = 0;
    draft->slot_count = draft->inner_count = 0;
    draft->statistic = NF_STAT_NONE;
    draft->eps = draft->momentum = 0;
    draft->records_given = draft->spreads = draft->is_backward = false;
    draft->accumulating = draft->spanning_samples = 0;
    draft->sums_source = NF_SUMS_OWN;
}

void nf_draft_add_step(nf_draft *draft, nf_pass_step step, const nf_draft_view *operand)
{
    step.operand = operand ? draft->operand_count++ : NF_NO_OPERAND;
    if (operand)
        *nf_draft_add_view(draft, NF_VIEW_OPERANDS + step.operand) = *operand;
    draft->steps[draft->step_count++] = step;
}

static int64_t aligned_size(int64_t bytes)
{
    return (bytes + BUFFER_ALIGNMENT - 1) / BUFFER_ALIGNMENT * BUFFER_ALIGNMENT;
}

nf_status nf_use_buffer(nf_plan *plan, int buffer, int64_t bytes, nf_address *address)
{
    while (plan->buffer_count <= buffer)
        plan->buffer_bytes[plan->buffer_count++] = 0;

    const int64_t padded = aligned_size(bytes);
    if (padded > plan->buffer_bytes[buffer]) {
        const int64_t total = (int64_t)plan->core_bytes + padded - plan->buffer_bytes[buffer];
        if (total > NF_MAX_EXTENT || (uint64_t)total > SIZE_MAX)
            return nf_fail(NF_ERROR_OUT_OF_MEMORY, "the chain's scratch overflows any memory");
        plan->core_bytes = (size_t)total;
        plan->buffer_bytes[buffer] = padded;
    }

    *address = plan->scratch;
    for (int earlier = 0; earlier < buffer; earlier++)
        address->offset += plan->buffer_bytes[earlier];
    return NF_OK;
}

nf_status nf_take_piece(nf_plan *plan, nf_pieces *pieces, int64_t bytes, nf_address *address)
{
    NF_TRY(nf_use_buffer(plan, pieces->buffer, pieces->taken + bytes, address));
    address->offset += pieces->taken;
    pieces->taken += aligned_size(bytes);
    return NF_OK;
}

nf_status nf_dense_piece(nf_plan *plan, nf_pieces *pieces, nf_dtype dtype, const nf_draft *draft,
                         const nf_axis_order *order, unsigned skipped, nf_draft_view *view)
{
    *view = (nf_draft_view){.dtype = dtype};
    int64_t elements = 1;
    for (int i = order->count - 1; i >= 0; i--) {
        const int axis = order->axes[i];
        if (!nf_has_axis(skipped, axis)) {
            view->stride[axis] = elements;
            elements *= draft->size[axis];
        }
    }
    if (nf_multiply_sizes(NF_DRAFT_AXES, draft->size) == 0)
        elements = 0;

    nf_address address;
    NF_TRY(nf_take_piece(plan, pieces, elements * nf_element_bytes(dtype), &address));
    view->data = address.data;
    view->offset = address.offset;
    return NF_OK;
}

nf_status nf_dense_view(nf_plan *plan, int buffer, nf_dtype dtype, const nf_draft *draft,
                        const nf_axis_order *order, unsigned skipped, nf_draft_view *view)
{
    return nf_dense_piece(plan, &(nf_pieces){buffer, 0}, dtype, draft, order, skipped, view);
}

nf_status nf_scratch_tensor(nf_plan *plan, nf_pieces *pieces, nf_dtype dtype, const nf_shape *shape,
                            const nf_tensor *like, nf_tensor *tensor)
{
    NF_TRY(nf_describe_tensor(dtype, shape->rank, shape->size, tensor));
    if (like && like->rank == shape->rank) {
        /* A sample lies the same way in any batch. */
        tensor->strides[0] = INT64_MAX;
        for (int axis = 1; axis < shape->rank; axis++)
            tensor->strides[axis] = like->shape[axis] > 1 ? like->strides[axis] : 0;
        nf_make_strides_dense(tensor);
    }

    nf_address address;
    NF_TRY(nf_take_piece(plan, pieces, nf_elements(tensor) * nf_element_bytes(dtype), &address));
    tensor->data = address.data;
    tensor->offset = (uint64_t)address.offset;
    return NF_OK;
}

/* Memory's order spares the copy a transposition, so it stays if it has at most two runs of
 * reduced axes. Otherwise all of those go last. */
void nf_order_for_gathering(const nf_draft *draft, nf_axis_order *order)
{
    nf_order_axes(draft, draft->batch_axis, order);
    int runs = 0;
    bool in_run = false;
    for (int i = 0; i < order->count; i++) {
        const bool reduced = nf_has_axis(draft->reduced, order->axes[i]);
        runs += reduced && !in_run;
        in_run = reduced;
    }
    if (runs <= 2)
        return;

    const nf_axis_order in_memory = *order;
    order->count = 0;
    for (int reduced = 0; reduced <= 1; reduced++) {
        for (int i = 0; i < in_memory.count; i++) {
            if (nf_has_axis(draft->reduced, in_memory.axes[i]) == reduced)
                order->axes[order->count++] = in_memory.axes[i];
        }
    }
}

/* For drafts that are sure to collapse. */
static nf_status visit_simple(nf_plan *plan, const nf_draft *draft)
{
    nf_collapse(draft, &plan->launch);
    return plan->visit(plan);
}

/* The steps of `whole` before its statistic, or those after it, as a pointwise pass. */
static nf_status visit_steps(nf_plan *plan, const nf_draft *whole, bool after,
                             const nf_draft_view *x, const nf_draft_view *y)
{
    const unsigned gone = after && NF_STAT_REDUCES(whole->statistic) ? whole->reduced : 0;
    nf_draft part;
    nf_draft_clear(&part);
    for (int axis = 0; axis < NF_DRAFT_AXES; axis++)
        part.size[axis] = nf_has_axis(gone, axis) ? 1 : whole->size[axis];
    *nf_draft_add_view(&part, NF_VIEW_X) = *x;
    *nf_draft_add_view(&part, NF_VIEW_Y) = *y;

    const int end = after ? whole->step_count : whole->steps_before;
    for (int i = after ? whole->steps_before : 0; i < end; i++) {
        const int operand = whole->steps[i].operand;
        nf_draft_add_step(&part, whole->steps[i],
                          operand == NF_NO_OPERAND ? NULL
                                                   : &whole->views[NF_VIEW_OPERANDS + operand]);
    }
    return visit_simple(plan, &part);
}

static nf_status visit_bare_statistic(nf_plan *plan, const nf_draft *whole, const nf_draft_view *x,
                                      const nf_draft_view *y)
{
    nf_draft bare = *whole;
    bare.present &= nf_first_axes(NF_VIEW_OPERANDS);
    bare.operand_count = bare.step_count = bare.steps_before = 0;
    bare.views[NF_VIEW_X] = *x;
    bare.views[NF_VIEW_Y] = *y;
    return visit_simple(plan, &bare);
}

/* The slow path: the statistic runs alone on a dense copy of its input. */
static nf_status emit_gathered(nf_plan *plan, const nf_draft *draft)
{
    nf_axis_order order;
    nf_draft_view gathered;
    nf_order_for_gathering(draft, &order);
    NF_TRY(nf_dense_view(plan, NF_BUFFER_GATHERED, NF_F32, draft, &order, 0, &gathered));
    nf_draft_view result = gathered;
    if (NF_STAT_REDUCES(draft->statistic))
        NF_TRY(
            nf_dense_view(plan, NF_BUFFER_REDUCED, NF_F32, draft, &order, draft->reduced, &result));

    NF_TRY(visit_steps(plan, draft, false, &draft->views[NF_VIEW_X], &gathered));
    NF_TRY(visit_bare_statistic(plan, draft, &gathered, &result));
    if (!nf_has_axis(draft->present, NF_VIEW_Y))
        return NF_OK;
    return visit_steps(plan, draft, true, &result, &draft->views[NF_VIEW_Y]);
}

static bool repeats_in_groups(const nf_draft *draft, int view)
{
    for (unsigned rest = draft->reduced; rest; rest &= rest - 1) {
        const int axis = __builtin_ctz(rest);
        if (draft->size[axis] > 1 && draft->views[view].stride[axis] == 0)
            return true;
    }
    return false;
}

static bool needs_whole_groups(const nf_draft *draft)
{
    if (draft->inner_count > 0 || NF_STAT_ROTATES(draft->statistic))
        return true;
    if (!draft->spreads || draft->is_backward)
        return false;
    for (const nf_pass_step *step = draft->steps; step < draft->steps + draft->step_count; step++) {
        if (step->op == NF_OP_STORE && repeats_in_groups(draft, NF_VIEW_OPERANDS + step->operand))
            return true;
    }
    return repeats_in_groups(draft, NF_VIEW_Y);
}

nf_status nf_check_held(const nf_plan *plan, const nf_draft *draft)
{
    if (!needs_whole_groups(draft))
        return NF_OK;
    const nf_backend_table *table = plan->stream->context->table;
    nf_queue *queue = plan->stream->queue;
    bool holds = false;
    NF_TRY(draft->is_backward ? table->holds_backward(queue, &plan->launch.backward, &holds)
                              : table->holds_pass(queue, &plan->launch.pass, &holds));
    if (!holds && plan->fusion == NF_FUSE_PLAIN_STATISTIC)
        return nf_fail(
            NF_ERROR_UNSUPPORTED,
            "rope and rotate_half need a row on chip, and this device can't hold one of %" PRId64
            " values",
            nf_pass_group_length(&plan->launch.pass));
    return holds ? NF_OK : NF_FUSE_LESS;
}

nf_status nf_emit(nf_plan *plan, const nf_draft *draft)
{
    if (nf_multiply_sizes(NF_DRAFT_AXES, draft->size) == 0)
        return NF_OK;
    const unsigned stacked = nf_stacked_axes(draft);
    if (stacked)
        return nf_emit_stacked(plan, draft, stacked);
    if (!nf_collapse(draft, &plan->launch))
        return draft->slot_count || draft->inner_count || draft->spreads
                   ? NF_FUSE_LESS
                   : emit_gathered(plan, draft);
    NF_TRY(nf_check_held(plan, draft));
    return plan->visit(plan);
}
