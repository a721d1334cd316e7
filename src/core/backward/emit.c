/* From a backward draft to passes: one where the back end can take it, and slower ways otherwise.
 */
#include "core/backward/call.h"
#include "core/tensor/axes.h"

/* Broadcast gradients that a pass writes to scratch at full size, for a forward pass to sum. */
typedef struct expansion {
    unsigned views, accumulating; /* masks */
    nf_draft_view targets[NF_MAX_VIEWS];
} expansion;

static unsigned broadcast_axes(const nf_draft *draft, const nf_draft_view *view)
{
    unsigned axes = 0;
    for (int axis = 0; axis < NF_DRAFT_AXES; axis++)
        axes |= (unsigned)(draft->size[axis] > 1 && view->stride[axis] == 0) << axis;
    return axes;
}

static unsigned gradient_views(const nf_draft *draft)
{
    return draft->present & ~nf_first_axes(NF_VIEW_DX);
}

static unsigned broadcast_gradients(const nf_draft *draft)
{
    unsigned views = 0;
    for (unsigned rest = gradient_views(draft); rest; rest &= rest - 1) {
        const int view = __builtin_ctz(rest);
        views |= (unsigned)(broadcast_axes(draft, &draft->views[view]) != 0) << view;
    }
    return views;
}

static nf_status expand(nf_backward_call *call, nf_draft *draft, unsigned views,
                        expansion *expanded)
{
    expanded->views |= views;
    expanded->accumulating |= draft->accumulating & views;
    draft->accumulating &= ~views;
    for (unsigned rest = views; rest; rest &= rest - 1) {
        const int view = __builtin_ctz(rest);
        nf_axis_order order;
        nf_order_axes(draft, draft->batch_axis, &order);
        expanded->targets[view] = draft->views[view];
        NF_TRY(nf_dense_piece(&call->plan, &call->temporary, NF_F32, draft, &order, 0,
                              &draft->views[view]));
    }
    return NF_OK;
}

/* The views that the plan's launch can't sum. A loop of launches would round at each. */
static nf_status find_unreducible(const nf_plan *plan, const nf_draft *draft, unsigned *views)
{
    const nf_backend_table *table = plan->stream->context->table;
    *views = broadcast_gradients(draft);
    if (*views == 0 || plan->launch.loop_count > 0)
        return NF_OK;
    unsigned operands = 0;
    if (table->unreducible)
        NF_TRY(table->unreducible(plan->stream->queue, &plan->launch.backward, &operands));
    *views &= operands << NF_VIEW_GRADIENTS;
    return NF_OK;
}

/* Collapses the draft into the plan's launch, if it can be, expanding what must be. */
static nf_status settle(nf_backward_call *call, nf_draft *draft, expansion *expanded,
                        bool *collapsed)
{
    expanded->views = expanded->accumulating = 0;
    unsigned views = broadcast_gradients(draft) & 1U << NF_VIEW_DX;
    do {
        NF_TRY(expand(call, draft, views, expanded));
        *collapsed = nf_collapse(draft, &call->plan.launch);
        if (!*collapsed)
            break;
        NF_TRY(find_unreducible(&call->plan, draft, &views));
    } while (views);
    return NF_OK;
}

/* A forward draft of the same size, from x to y, with no steps. */
static void begin_like(const nf_draft *whole, const nf_draft_view *x, const nf_draft_view *y,
                       nf_draft *part)
{
    nf_draft_clear(part);
    for (int axis = 0; axis < NF_DRAFT_AXES; axis++)
        part->size[axis] = whole->size[axis];
    *nf_draft_add_view(part, NF_VIEW_X) = *x;
    *nf_draft_add_view(part, NF_VIEW_Y) = *y;
}

static nf_status sum_expanded(nf_plan *plan, const nf_draft *draft, const expansion *expanded)
{
    for (unsigned rest = expanded->views; rest; rest &= rest - 1) {
        const int view = __builtin_ctz(rest);
        const nf_draft_view *target = &expanded->targets[view];
        nf_draft sum;
        begin_like(draft, &draft->views[view], target, &sum);
        sum.statistic = NF_STAT_SUM;
        sum.reduced = broadcast_axes(draft, target);
        if (draft->batch_axis != NF_NO_AXIS && !nf_has_axis(sum.reduced, draft->batch_axis))
            sum.batch_axis = draft->batch_axis;
        if (nf_has_axis(expanded->accumulating, view))
            nf_draft_add_step(&sum, (nf_pass_step){.op = NF_OP_ADD}, target);
        NF_TRY(nf_emit(plan, &sum));
    }
    return NF_OK;
}

/* Where the axes don't collapse ---------------------------------------------------------------- */

/* For drafts that are sure to collapse. */
static nf_status emit_simple(nf_backward_call *call, nf_draft *draft)
{
    expansion expanded;
    bool collapsed;
    draft->is_backward = true;
    NF_TRY(settle(call, draft, &expanded, &collapsed));
    NF_TRY(call->plan.visit(&call->plan));
    return sum_expanded(&call->plan, draft, &expanded);
}

static void copy_view(const nf_draft *whole, int from, nf_draft *part, int to)
{
    if (nf_has_axis(whole->present, from))
        *nf_draft_add_view(part, to) = whole->views[from];
    part->accumulating |= (unsigned)nf_has_axis(whole->accumulating, from) << to;
}

/* A forward part leaves out the gradients, and the stores, which stand for given ones. */
static void copy_steps(const nf_draft *whole, int first, int end, bool backward, nf_draft *part)
{
    for (const nf_pass_step *step = &whole->steps[first]; step < &whole->steps[end]; step++) {
        if (step->operand == NF_NO_OPERAND) {
            nf_draft_add_step(part, *step, NULL);
        } else if (backward || step->op != NF_OP_STORE) {
            if (backward)
                copy_view(whole, NF_VIEW_GRADIENTS + step->operand, part,
                          NF_VIEW_GRADIENTS + part->operand_count);
            nf_draft_add_step(part, *step, &whole->views[NF_VIEW_OPERANDS + step->operand]);
        }
    }
}

static void copy_statistic(const nf_draft *whole, nf_draft *part)
{
    part->statistic = whole->statistic;
    part->spreads = whole->spreads;
    part->eps = whole->eps;
    part->reduced = whole->reduced;
    part->batch_axis = whole->batch_axis;
    part->records_given = whole->records_given;
    copy_view(whole, NF_VIEW_RECORDS, part, NF_VIEW_RECORDS);
}

/* The statistic runs alone, on a dense copy of its input. Its output and then their gradients take
 * one more piece of scratch each. */
static nf_status emit_gathered(nf_backward_call *call, const nf_draft *whole)
{
    nf_plan *plan = &call->plan;
    nf_axis_order order;
    nf_draft_view input;
    nf_draft_view output;
    nf_draft_view gradient;
    nf_order_for_gathering(whole, &order);
    NF_TRY(nf_dense_piece(plan, &call->temporary, NF_F32, whole, &order, 0, &input));
    NF_TRY(nf_dense_piece(plan, &call->temporary, NF_F32, whole, &order, 0, &output));
    NF_TRY(nf_dense_piece(plan, &call->temporary, NF_F32, whole, &order, 0, &gradient));

    nf_draft part;
    begin_like(whole, &whole->views[NF_VIEW_X], &input, &part);
    copy_steps(whole, 0, whole->steps_before, false, &part);
    NF_TRY(nf_emit(plan, &part));

    begin_like(whole, &input, &output, &part);
    copy_statistic(whole, &part);
    NF_TRY(nf_emit(plan, &part));

    begin_like(whole, &output, &whole->views[NF_VIEW_Y], &part);
    copy_steps(whole, whole->steps_before, whole->step_count, true, &part);
    *nf_draft_add_view(&part, NF_VIEW_DX) = gradient;
    NF_TRY(emit_simple(call, &part));

    begin_like(whole, &input, &gradient, &part);
    copy_statistic(whole, &part);
    copy_view(whole, NF_VIEW_SUMS, &part, NF_VIEW_SUMS);
    part.sums_source = whole->sums_source;
    *nf_draft_add_view(&part, NF_VIEW_DX) = gradient;
    NF_TRY(emit_simple(call, &part));

    begin_like(whole, &whole->views[NF_VIEW_X], &gradient, &part);
    copy_steps(whole, 0, whole->steps_before, true, &part);
    copy_view(whole, NF_VIEW_DX, &part, NF_VIEW_DX);
    return gradient_views(&part) ? emit_simple(call, &part) : NF_OK;
}

nf_status nf_emit_backward(nf_backward_call *call, nf_draft *draft)
{
    const unsigned stacked = nf_stacked_axes(draft);
    if (stacked)
        return nf_emit_stacked_backward(call, draft, stacked);
    expansion expanded;
    bool collapsed;
    NF_TRY(settle(call, draft, &expanded, &collapsed));
    if (collapsed)
        NF_TRY(nf_check_held(&call->plan, draft));
    else if (draft->slot_count || draft->inner_count)
        return NF_FUSE_LESS;
    NF_TRY(collapsed ? call->plan.visit(&call->plan) : emit_gathered(call, draft));
    return sum_expanded(&call->plan, draft, &expanded);
}
