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

/* The norm, with its groups split, and the operands that its factors take in. */
typedef struct unfolding {
    nf_draft norm;
    const nf_draft_view *weight, *bias;
    nf_draft_view factors[FACTORS];
} unfolding;

static nf_status emit_factors(nf_lowering *state, unfolding *u)
{
    const nf_draft_view records = u->norm.views[NF_VIEW_RECORDS];
    nf_draft draft;
    nf_draft_clear(&draft);
    nf_axis_order order = {0};
    for (int axis = 0; axis < NF_DRAFT_AXES; axis++) {
        draft.size[axis] = nf_has_axis(state->draft.reduced, axis) ? 1 : u->norm.size[axis];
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
    nf_draft_add_step(&draft, (nf_pass_step){.op = NF_OP_ADD, .b = u->norm.eps}, NULL);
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

/* Leaves the draft as it is. *end is the first step that the factors don't stand for. */
static nf_status find_factors(nf_lowering *state, unfolding *u, int *end)
{
    const nf_draft *draft = &state->draft;
    u->norm = *draft;
    nf_split_channels(&u->norm, state->channels, state->groups);
    const nf_draft_view *operands = &u->norm.views[NF_VIEW_OPERANDS];
    *end = draft->steps_before;
    u->weight =
        can_take_in(state, *end, NF_OP_MUL) ? &operands[draft->steps[(*end)++].operand] : NULL;
    u->bias =
        can_take_in(state, *end, NF_OP_ADD) ? &operands[draft->steps[(*end)++].operand] : NULL;
    NF_TRY(nf_measure_draft(state->plan, &state->factors, &u->norm));
    return emit_factors(state, u);
}

static nf_draft_view with_whole_channels(const nf_lowering *state, nf_draft_view factor)
{
    if (factor.stride[NF_SPLIT_AXIS] != 0)
        factor.stride[state->channels] = factor.stride[NF_SPLIT_AXIS];
    factor.stride[NF_SPLIT_AXIS] = 0;
    return factor;
}

static void copy_steps(const nf_draft *from, int first, int end, nf_draft *to)
{
    for (const nf_pass_step *step = from->steps + first; step < from->steps + end; step++)
        nf_draft_add_step(
            to, *step,
            step->operand == NF_NO_OPERAND ? NULL : &from->views[NF_VIEW_OPERANDS + step->operand]);
}

nf_status nf_unfold_norm(nf_lowering *state)
{
    static const enum nf_op applies[FACTORS] = {NF_OP_SUB, NF_OP_MUL, NF_OP_ADD};
    if (!can_unfold(state))
        return NF_OK;
    unfolding u;
    int end;
    NF_TRY(find_factors(state, &u, &end));

    nf_draft *draft = &state->draft;
    const nf_draft *old = memcpy(&u.norm, draft, sizeof *draft);
    nf_draft_clear(draft);
    memcpy(draft->size, old->size, sizeof draft->size);
    draft->slot_count = old->slot_count;
    *nf_draft_add_view(draft, NF_VIEW_X) = old->views[NF_VIEW_X];
    copy_steps(old, 0, old->steps_before, draft);
    for (int i = 0; i < FACTORS; i++)
        add_step(draft, applies[i], with_whole_channels(state, u.factors[i]));
    copy_steps(old, end, old->step_count, draft);
    state->groups = 0;
    return NF_OK;
}
