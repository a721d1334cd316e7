/* A norm before a pooling or another statistic would write all its values, only for the next pass
 * to read them. Instead it is *unfolded*: one pass measures it, a small one turns the records into
 * factors, and the draft goes on with
 *
 *     (v - mean) * scale + offset
 *
 * in the statistic's place. The last two take in the norm's weight and bias where they can, so a
 * GroupNorm has factors for each channel. */
#include "core/plan/lowering.h"
#include "core/tensor/axes.h"

#include <string.h>

/* Or the function's draft would be on the stack while the norm is measured. */
#define OWN_FRAME __attribute__((noinline))

enum { MEAN, SCALE, OFFSET, FACTORS };

/* Fewer values than this for each factor would not pay for writing and reading those. */
enum { FEWEST_VALUES = 32 };

static bool can_unfold(const nf_lowering *state)
{
    const nf_draft *draft = &state->draft;
    int64_t values = 1;
    for (unsigned rest = draft->reduced; rest; rest &= rest - 1)
        values *= draft->size[__builtin_ctz(rest)];
    bool can = draft->statistic == NF_STAT_MOMENTS && draft->inner_count == 0 &&
               !state->has_store && values >= FEWEST_VALUES && !nf_is_empty(state->shape) &&
               nf_has_room(state, FACTORS + 1, FACTORS);
    for (int axis = 0; axis < state->shape->rank; axis++)
        can = can && state->place[axis] == NF_MAX_RANK - state->shape->rank + axis;
    return can;
}

/* Whether a step is this operation with an operand that is as constant as the factors. */
static bool can_take_in(const nf_lowering *state, int index, enum nf_op op)
{
    const nf_draft *draft = &state->draft;
    const nf_pass_step *step = &draft->steps[index];
    if (index >= draft->step_count || step->op != op || step->operand == NF_NO_OPERAND)
        return false;
    const nf_draft_view *operand = &draft->views[NF_VIEW_OPERANDS + step->operand];
    bool can = nf_is_floating(operand->dtype);
    for (unsigned rest = draft->reduced; rest; rest &= rest - 1)
        can = can && operand->stride[__builtin_ctz(rest)] == 0;
    return can;
}

static nf_draft_view field_of(nf_draft_view records, size_t offset)
{
    records.offset += (int64_t)offset;
    return records;
}

static void add_step(nf_draft *draft, enum nf_op op, nf_draft_view operand)
{
    nf_draft_add_step(draft, (nf_pass_step){.op = op}, &operand);
}

/* The operands that a norm's factors take in, and the axes along which those are constant. */
typedef struct unfolding {
    const nf_draft_view *weight, *bias;
    unsigned constant;
    nf_draft_view factors[FACTORS];
} unfolding;

OWN_FRAME static nf_status emit_factors(nf_lowering *state, unfolding *u)
{
    const nf_draft *norm = &state->draft;
    const nf_draft_view records = norm->views[NF_VIEW_RECORDS];
    nf_draft draft;
    nf_draft_clear(&draft);
    nf_axis_order order = {0};
    for (int axis = 0; axis < NF_DRAFT_AXES; axis++) {
        draft.size[axis] = nf_has_axis(u->constant, axis) ? 1 : norm->size[axis];
        /* A group's channels follow each other, so that the two axes can be one again. */
        if (axis != NF_SPLIT_AXIS)
            order.axes[order.count++] = axis;
        if (state->groups && axis == state->channels)
            order.axes[order.count++] = NF_SPLIT_AXIS;
    }
    for (nf_draft_view *factor = u->factors; factor < u->factors + FACTORS; factor++) {
        NF_TRY(nf_dense_piece(state->plan, &state->factors, NF_F32, &draft, &order, 0, factor));
        for (int axis = 0; axis < NF_DRAFT_AXES; axis++)
            factor->stride[axis] *= draft.size[axis] > 1;
    }

    *nf_draft_add_view(&draft, NF_VIEW_X) = field_of(records, offsetof(nf_stats, mean));
    *nf_draft_add_view(&draft, NF_VIEW_Y) = u->factors[OFFSET];
    add_step(&draft, NF_OP_STORE, u->factors[MEAN]);
    add_step(&draft, NF_OP_LOAD, field_of(records, offsetof(nf_stats, m2)));
    add_step(&draft, NF_OP_DIV, field_of(records, offsetof(nf_stats, count)));
    nf_draft_add_step(&draft, (nf_pass_step){.op = NF_OP_ADD, .b = norm->eps}, NULL);
    nf_draft_add_step(&draft, (nf_pass_step){.op = NF_OP_RSQRT}, NULL);
    if (u->weight)
        add_step(&draft, NF_OP_MUL, *u->weight);
    add_step(&draft, NF_OP_STORE, u->factors[SCALE]);
    add_step(&draft, NF_OP_MUL, field_of(records, offsetof(nf_stats, mean_low)));
    nf_draft_add_step(&draft, (nf_pass_step){.op = NF_OP_MUL, .b = -1}, NULL);
    if (u->bias)
        add_step(&draft, NF_OP_ADD, *u->bias);
    return nf_emit(state->plan, &draft);
}

/* Leaves the draft's groups split. *end is the first step that the factors don't stand for. */
static nf_status find_factors(nf_lowering *state, unfolding *u, int *end)
{
    nf_draft *draft = &state->draft;
    const nf_draft_view *operands = &draft->views[NF_VIEW_OPERANDS];
    *end = draft->steps_before;
    u->weight =
        can_take_in(state, *end, NF_OP_MUL) ? &operands[draft->steps[(*end)++].operand] : NULL;
    u->bias =
        can_take_in(state, *end, NF_OP_ADD) ? &operands[draft->steps[(*end)++].operand] : NULL;
    u->constant = draft->reduced;
    nf_split_channels(draft, state->channels, state->groups);
    NF_TRY(nf_measure_draft(state->plan, &state->factors, draft));
    return emit_factors(state, u);
}

static nf_draft_view with_whole_channels(const nf_lowering *state, nf_draft_view view)
{
    if (state->groups && view.stride[NF_SPLIT_AXIS] != 0)
        view.stride[state->channels] = view.stride[NF_SPLIT_AXIS];
    view.stride[NF_SPLIT_AXIS] = 0;
    return view;
}

static void copy_steps(nf_lowering *state, const nf_draft *from, int first, int end)
{
    for (const nf_pass_step *step = from->steps + first; step < from->steps + end; step++) {
        const bool has_operand = step->operand != NF_NO_OPERAND;
        nf_draft_view operand = {0};
        if (has_operand)
            operand = with_whole_channels(state, from->views[NF_VIEW_OPERANDS + step->operand]);
        nf_draft_add_step(&state->draft, *step, has_operand ? &operand : NULL);
    }
}

OWN_FRAME static void apply_factors(nf_lowering *state, const unfolding *u, int end)
{
    static const enum nf_op applies[FACTORS] = {NF_OP_SUB, NF_OP_MUL, NF_OP_ADD};
    nf_draft *draft = &state->draft;
    const nf_draft norm = *draft;
    nf_draft_clear(draft);
    memcpy(draft->size, norm.size, sizeof draft->size);
    if (state->groups) {
        draft->size[state->channels] *= norm.size[NF_SPLIT_AXIS];
        draft->size[NF_SPLIT_AXIS] = 1;
    }
    draft->slot_count = norm.slot_count;
    *nf_draft_add_view(draft, NF_VIEW_X) = with_whole_channels(state, norm.views[NF_VIEW_X]);
    copy_steps(state, &norm, 0, norm.steps_before);
    for (int i = 0; i < FACTORS; i++)
        add_step(draft, applies[i], with_whole_channels(state, u->factors[i]));
    copy_steps(state, &norm, end, norm.step_count);
    state->groups = 0;
}

nf_status nf_unfold_norm(nf_lowering *state)
{
    if (!can_unfold(state))
        return NF_OK;
    unfolding u;
    int end;
    NF_TRY(find_factors(state, &u, &end));
    apply_factors(state, &u, end);
    return NF_OK;
}
