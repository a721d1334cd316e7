/* The backward draft of a fused section.
 *
 * A gradient has its tensor's shape. So the forward lowering, given the gradients in their tensors'
 * places, yields their views too: broadcast, halved by a gate or split into groups. */
#include "core/backward/call.h"
#include "core/plan/lowering.h"
#include "core/tensor/axes.h"

/* The order in which the lowering makes operands of a step's tensors. */
static const int operand_roles[] = {NF_RUNNING_MEAN, NF_RUNNING_VAR, NF_WEIGHT, NF_BIAS};
enum { OPERAND_ROLES = sizeof operand_roles / sizeof *operand_roles };

static nf_retrace *begin_retrace(nf_backward_call *call)
{
    nf_retrace *retrace = &call->retrace;
    retrace->count = retrace->operand_count = 0;
    retrace->wanted = retrace->accumulating = 0;
    retrace->sums_source = NF_SUMS_OWN;
    return retrace;
}

static void want(nf_retrace *retrace, int view, const nf_target *target)
{
    retrace->wanted |= (unsigned)target->wanted << view;
    retrace->accumulating |= (unsigned)target->accumulates << view;
}

/* Gives the step's twin. */
static nf_step *append(nf_retrace *retrace, nf_step step)
{
    retrace->steps[retrace->count] = retrace->twins[retrace->count] = step;
    return &retrace->twins[retrace->count++];
}

static void link_sums(const nf_backward_call *call, int index, nf_step *twin, nf_retrace *retrace)
{
    const nf_tensor *given = nf_given_gradient(call, index, NF_RECORDS);
    nf_link_target(nf_find_link(call, index, NF_RECORDS), &retrace->sums);
    retrace->sums_source = given ? NF_SUMS_GIVEN : NF_SUMS_ZERO;
    if (given || retrace->sums.wanted) {
        twin->tensors[NF_RECORDS] = given ? given : &retrace->sums.tensor;
        retrace->wanted |= 1U << NF_VIEW_SUMS;
    }
}

static void append_joining(const nf_backward_call *call, const nf_passage *passage, int index,
                           nf_retrace *retrace)
{
    const nf_tensor *joining = nf_joining_gradient(call, index);
    if (joining && index != passage->source_of_dy) {
        append(retrace, nf_store(joining));
        retrace->operand_count++;
    }
}

static nf_status append_step(nf_backward_call *call, const nf_passage *passage, int index,
                             nf_retrace *retrace)
{
    const nf_step *step = &call->chain.steps[index];
    const nf_category category = nf_kind_of(step)->category;
    if (category == NF_CATEGORY_KEEP || category == NF_CATEGORY_STORE) {
        if (category == NF_CATEGORY_STORE || nf_is_taken(&call->cutter, index, index, passage->end))
            append(retrace, nf_step_in(&call->cutter, passage->first, index));
        append_joining(call, passage, index, retrace);
        return NF_OK;
    }

    nf_step *twin = append(retrace, nf_step_in(&call->cutter, passage->first, index));
    for (int i = 0; i < OPERAND_ROLES; i++) {
        const int role = operand_roles[i];
        if (!twin->tensors[role] || nf_is_kept(twin->tensors[role]))
            continue;
        nf_target *target = &retrace->targets[retrace->operand_count];
        NF_TRY(nf_find_target(call, passage->first, index, role, target));
        want(retrace, NF_VIEW_GRADIENTS + retrace->operand_count++, target);
        if (target->wanted)
            twin->tensors[role] = &target->tensor;
    }
    if (category == NF_CATEGORY_GATE)
        want(retrace, NF_VIEW_GRADIENTS + retrace->operand_count++, passage->dx);
    if (step->flags & NF_USE_STATS)
        link_sums(call, index, twin, retrace);
    return NF_OK;
}

/* An extreme's gradient goes to the values that equal it, so they must come out with the bits that
 * they had forward. Sums do not, since backward adds in another order. */
static bool can_read_records(const nf_backward_call *call, int index)
{
    const nf_chain *chain = &call->chain;
    const enum nf_statistic statistic = nf_recipe_of(&chain->steps[index]).statistic;
    bool can = nf_fills_records(&call->plan, chain, index);
    for (int i = 0; (statistic == NF_STAT_MAX || statistic == NF_STAT_MIN) && i < index; i++) {
        const nf_category category = nf_kind_of(&chain->steps[i])->category;
        can = can && !nf_has_statistic(&chain->steps[i]) && category != NF_CATEGORY_PRODUCT &&
              category != NF_CATEGORY_POOL;
    }
    return can;
}

/* Every value that a last sum takes in gets the sum's gradient. Any other reduction spreads, and
 * each value has an equal share of the result's gradient. */
static void append_last_reduction(const nf_backward_call *call, int index, nf_retrace *retrace)
{
    const nf_chain *chain = &call->chain;
    nf_step step = nf_without_effects(chain->steps[index]);
    if (can_read_records(call, index)) {
        step.flags |= NF_USE_STATS;
        step.tensors[NF_RECORDS] = chain->steps[index].tensors[NF_RECORDS];
    }
    step.flags |= NF_KEEP_AXES;
    if (step.kind == NF_STEP_SUM)
        return;
    if (step.kind != NF_STEP_MEAN)
        append(retrace, step);
    const int64_t values = nf_count_along(&chain->shapes[index], chain->axes[index]);
    append(retrace, nf_mul_scalar((float)(1 / (double)values)));
}

static int forward_view_of(int view)
{
    if (view == NF_VIEW_SUMS)
        return NF_VIEW_RECORDS;
    return view == NF_VIEW_DX ? NF_VIEW_X : view - NF_VIEW_GRADIENTS + NF_VIEW_OPERANDS;
}

static unsigned views_that_span(const nf_draft *draft, int batch_axis)
{
    unsigned views = (unsigned)nf_has_axis(draft->reduced, batch_axis) << NF_VIEW_SUMS;
    for (int view = NF_VIEW_GRADIENTS; view < NF_VIEW_GRADIENTS + draft->operand_count; view++) {
        if (nf_has_axis(draft->present, view) && draft->size[batch_axis] > 1 &&
            draft->views[view].stride[batch_axis] == 0)
            views |= 1U << view;
    }
    return views;
}

static nf_status emit_retrace(nf_backward_call *call, nf_retrace *retrace, const nf_tensor *x,
                              const nf_tensor *dy, const nf_target *dx)
{
    nf_plan *plan = &call->plan;
    want(retrace, NF_VIEW_DX, dx);
    if (!retrace->wanted)
        return NF_OK;
    NF_TRY(nf_check_own_chain(x, retrace->steps, retrace->count, &plan->chain));
    plan->chain.y = dy;
    plan->chain.late_stores = 0;

    nf_lowering forward;
    NF_TRY(nf_lower_chain(plan, true, true, &forward));
    nf_split_channels(&forward.draft, forward.channels, forward.groups);

    nf_lowering twin;
    plan->chain.x = dx->wanted ? &dx->tensor : x;
    plan->chain.steps = retrace->twins;
    NF_TRY(nf_lower_chain(plan, true, true, &twin));
    nf_split_channels(&twin.draft, twin.channels, twin.groups);

    nf_draft *draft = &forward.draft;
    for (unsigned rest = retrace->wanted; rest; rest &= rest - 1) {
        const int view = __builtin_ctz(rest);
        *nf_draft_add_view(draft, view) = twin.draft.views[forward_view_of(view)];
    }
    draft->is_backward = true;
    draft->accumulating = retrace->accumulating;
    draft->spanning_samples = dy->rank > 0 ? views_that_span(draft, forward.place[0]) : 0;
    draft->sums_source = retrace->sums_source;
    return nf_emit_backward(call, draft);
}

nf_status nf_emit_fused(nf_backward_call *call, const nf_passage *passage)
{
    const nf_chain *chain = &call->chain;
    nf_retrace *retrace = begin_retrace(call);
    nf_tensor dy = *passage->dy;
    for (uint64_t rest = nf_live_steps(&call->cutter, passage->start, passage->end); rest;) {
        const int i = __builtin_ctzll(rest);
        rest &= rest - 1;
        if (!rest && nf_kind_of(&chain->steps[i])->category == NF_CATEGORY_REDUCTION) {
            dy = nf_with_kept_axes(chain, i, passage->dy);
            append_last_reduction(call, i, retrace);
        } else {
            NF_TRY(append_step(call, passage, i, retrace));
        }
    }
    return emit_retrace(call, retrace, passage->x, &dy, passage->dx);
}

nf_status nf_emit_step_gradient(nf_backward_call *call, const nf_tensor *x, nf_step step,
                                const nf_tensor *dy, const nf_tensor *dx)
{
    nf_retrace *retrace = begin_retrace(call);
    append(retrace, step);
    return emit_retrace(call, retrace, x, dy, &(nf_target){.wanted = true, .tensor = *dx});
}
