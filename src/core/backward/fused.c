/* Fused segments: how far one reaches, and its backward draft.
 *
 * A gradient has its tensor's shape. So the forward lowering, given the gradients in their tensors'
 * places, yields their views too: broadcast, halved by a gate or split into groups. */
#include "core/backward/call.h"
#include "core/plan/lowering.h"

/* The order in which the lowering makes operands of a step's tensors. */
static const int operand_slots[] = {NF_RUNNING_MEAN, NF_RUNNING_VAR, NF_WEIGHT, NF_BIAS};
enum { OPERAND_SLOTS = sizeof operand_slots / sizeof *operand_slots };

nf_step nf_step_to_repeat(const nf_step *step)
{
    const nf_form form = nf_kind_of(step)->form;
    if (form == NF_FORM_STORE)
        return nf_round((nf_dtype)step->tensors[NF_OPERAND]->dtype);

    nf_step again = *step;
    if (form == NF_FORM_BATCH_NORM)
        again.tensors[NF_RUNNING_MEAN] = again.tensors[NF_RUNNING_VAR] = NULL;
    if (step->flags & NF_SAVE_STATS)
        again.flags ^= NF_SAVE_STATS | NF_USE_STATS;
    return again;
}

/* Reach ---------------------------------------------------------------------------------------- */

typedef struct load {
    int steps, operands, gradients, statistics;
} load;

static bool has_statistic(nf_form form)
{
    return form == NF_FORM_AXIS_NORM || form == NF_FORM_GROUP_NORM ||
           form == NF_FORM_INSTANCE_NORM || form == NF_FORM_BATCH_NORM;
}

static void add_load(const nf_backward_call *call, int index, load *total)
{
    const nf_step *step = &call->chain.steps[index];
    const nf_form form = nf_kind_of(step)->form;
    int operands = 0;
    if (form == NF_FORM_GATE) {
        operands = 1;
        total->gradients++;
    } else if (form == NF_FORM_STORE) {
        operands = nf_given_gradient(call, index, NF_OPERAND) != NULL;
    } else {
        const int slots = form == NF_FORM_FROZEN_NORM ? NF_RUNNING_VAR + 1 : NF_BIAS + 1;
        for (int slot = 0; slot < slots; slot++) {
            operands += step->tensors[slot] != NULL;
            total->gradients += nf_find_link(call, index, slot) != NULL;
        }
    }
    total->operands += operands;
    total->steps += operands + (operands == 0 || form == NF_FORM_GATE || form == NF_FORM_STORE);
    total->statistics += has_statistic(form);
}

static bool fits(const load *total)
{
    return total->steps <= NF_BACKWARD_MAX_STEPS && total->operands <= NF_PASS_MAX_OPERANDS &&
           total->operands + total->gradients <= NF_BACKWARD_MAX_TENSORS && total->statistics <= 1;
}

/* A gate or a broadcast may only come first, and a sum or mean only last, so that all steps between
 * see the same positions. */
int nf_fused_end(const nf_backward_call *call, int first)
{
    const nf_chain *chain = &call->chain;
    load total = {0};
    int end = first;
    while (end < chain->count) {
        const nf_step *step = &chain->steps[end];
        const nf_form form = nf_kind_of(step)->form;
        const bool resizes = nf_count_along(&chain->shapes[end], NF_ALL_AXES) !=
                             nf_count_along(&chain->shapes[end + 1], NF_ALL_AXES);
        add_load(call, end, &total);
        if (nf_is_unfused(step) || !fits(&total) ||
            (end > first && resizes && form != NF_FORM_REDUCTION))
            break;
        end++;
        if (form == NF_FORM_REDUCTION)
            break;
    }
    return end;
}

/* The draft ------------------------------------------------------------------------------------ */

typedef struct fusion {
    int count;
    nf_step steps[2 * NF_BACKWARD_MAX_STEPS];
    nf_step twins[2 * NF_BACKWARD_MAX_STEPS]; /* with gradients in place of tensors */

    int operand_count;
    nf_target targets[NF_PASS_MAX_OPERANDS], sums;
    unsigned wanted, accumulating; /* masks of a draft's views */
    nf_sums_source sums_source;
} fusion;

static void begin_fusion(fusion *fused)
{
    fused->count = fused->operand_count = 0;
    fused->wanted = fused->accumulating = 0;
    fused->sums_source = NF_SUMS_OWN;
}

static void want(fusion *fused, int view, const nf_target *target)
{
    fused->wanted |= (unsigned)target->wanted << view;
    fused->accumulating |= (unsigned)target->accumulates << view;
}

/* Gives the step's twin. */
static nf_step *append(fusion *fused, nf_step step)
{
    fused->steps[fused->count] = fused->twins[fused->count] = step;
    return &fused->twins[fused->count++];
}

static void link_sums(const nf_backward_call *call, int index, nf_step *twin, fusion *fused)
{
    const nf_tensor *given = nf_given_gradient(call, index, NF_RECORDS);
    nf_link_target(nf_find_link(call, index, NF_RECORDS), &fused->sums);
    fused->sums_source = given ? NF_SUMS_GIVEN : NF_SUMS_ZERO;
    if (given || fused->sums.wanted) {
        twin->tensors[NF_RECORDS] = given ? given : &fused->sums.tensor;
        fused->wanted |= 1U << NF_VIEW_SUMS;
    }
}

static void append_step(const nf_backward_call *call, int index, const nf_target *dx, fusion *fused)
{
    const nf_step *step = &call->chain.steps[index];
    nf_step *twin = append(fused, nf_step_to_repeat(step));
    for (int i = 0; i < OPERAND_SLOTS; i++) {
        const int slot = operand_slots[i];
        if (!twin->tensors[slot])
            continue;
        nf_target *target = &fused->targets[fused->operand_count];
        nf_link_target(nf_find_link(call, index, slot), target);
        want(fused, NF_VIEW_GRADIENTS + fused->operand_count++, target);
        if (target->wanted)
            twin->tensors[slot] = &target->tensor;
    }

    const nf_form form = nf_kind_of(step)->form;
    const nf_tensor *given = nf_given_gradient(call, index, NF_OPERAND);
    if (form == NF_FORM_GATE)
        want(fused, NF_VIEW_GRADIENTS + fused->operand_count++, dx);
    if (form == NF_FORM_STORE && given) {
        append(fused, nf_store(given));
        fused->operand_count++;
    }
    if (step->flags & NF_USE_STATS)
        link_sums(call, index, twin, fused);
}

static int forward_view_of(int view)
{
    if (view == NF_VIEW_SUMS)
        return NF_VIEW_RECORDS;
    return view == NF_VIEW_DX ? NF_VIEW_X : view - NF_VIEW_GRADIENTS + NF_VIEW_OPERANDS;
}

static nf_status emit_fusion(nf_backward_call *call, fusion *fused, const nf_tensor *x,
                             const nf_tensor *dy, const nf_target *dx)
{
    nf_plan *plan = &call->plan;
    NF_TRY(nf_check_chain(x, fused->steps, (size_t)fused->count, &plan->chain));
    plan->chain.y = dy;
    plan->chain.late_stores = 0;

    nf_lowering forward;
    NF_TRY(nf_lower_chain(plan, &forward));
    nf_split_groups(&forward);

    nf_lowering twin;
    plan->chain.x = dx->wanted ? &dx->tensor : x;
    plan->chain.steps = fused->twins;
    NF_TRY(nf_lower_chain(plan, &twin));
    nf_split_groups(&twin);

    nf_draft *draft = &forward.draft;
    want(fused, NF_VIEW_DX, dx);
    for (unsigned rest = fused->wanted; rest; rest &= rest - 1) {
        const int view = __builtin_ctz(rest);
        *nf_draft_add_view(draft, view) = twin.draft.views[forward_view_of(view)];
    }
    draft->is_backward = true;
    draft->accumulating = fused->accumulating;
    draft->sums_source = fused->sums_source;
    return nf_emit_backward(call, draft);
}

/* Every gradient is a sum of nothing. */
static nf_status emit_empty(nf_backward_call *call, const nf_segment *segment)
{
    for (const nf_link *link = call->links; link < &call->links[call->link_count]; link++) {
        if (link->step >= segment->first && link->step < segment->end) {
            nf_target target;
            nf_link_target(link, &target);
            NF_TRY(nf_emit_zeros(call, &target));
        }
    }
    return nf_emit_zeros(call, segment->dx);
}

nf_status nf_emit_fused(nf_backward_call *call, const nf_segment *segment)
{
    const nf_chain *chain = &call->chain;
    for (int i = segment->first; i <= segment->end; i++) {
        if (nf_is_empty(&chain->shapes[i]))
            return emit_empty(call, segment);
    }

    fusion fused;
    begin_fusion(&fused);
    nf_tensor dy = *segment->dy;
    for (int i = segment->first; i < segment->end; i++) {
        if (nf_kind_of(&chain->steps[i])->form != NF_FORM_REDUCTION) {
            append_step(call, i, segment->dx, &fused);
            continue;
        }
        /* Every value that a sum takes in gets the sum's gradient. */
        dy = nf_with_kept_axes(chain, i, segment->dy);
        const int64_t values = nf_count_along(&chain->shapes[i], chain->axes[i]);
        if (chain->steps[i].kind == NF_STEP_MEAN)
            append(&fused, nf_mul_scalar((float)(1 / (double)values)));
    }
    return emit_fusion(call, &fused, segment->x, &dy, segment->dx);
}

nf_status nf_emit_step_gradient(nf_backward_call *call, const nf_tensor *x, nf_step step,
                                const nf_tensor *dy, const nf_tensor *dx)
{
    fusion fused;
    begin_fusion(&fused);
    append(&fused, step);
    return emit_fusion(call, &fused, x, dy, &(nf_target){.wanted = true, .tensor = *dx});
}
