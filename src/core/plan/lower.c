/* Lowers a checked chain's steps into drafts, and starts a new draft wherever one pass can't go on:
 * at a second statistic, when it is full, or when the value's shape changes under it. */
#include "core/expand/expansion.h"
#include "core/plan/lowering.h"
#include "core/plan/sections.h"
#include "core/tensor/axes.h"

#include <math.h>

/* Pointwise steps ------------------------------------------------------------------------------ */

nf_pass_step nf_power_step(float exponent)
{
    static const struct {
        float exponent;
        nf_pass_step step;
    } cheaper[] = {
        {0, {.op = NF_OP_FILL, .a = 1}}, {1, {.op = NF_OP_MUL, .b = 1}},
        {2, {.op = NF_OP_SQUARE}},       {3, {.op = NF_OP_CUBE}},
        {0.5F, {.op = NF_OP_SQRT}},      {-0.5F, {.op = NF_OP_RSQRT}},
        {-1, {.op = NF_OP_RECIPROCAL}},
    };
    for (size_t i = 0; i < sizeof cheaper / sizeof *cheaper; i++) {
        if (cheaper[i].exponent == exponent)
            return cheaper[i].step;
    }
    return (nf_pass_step){.op = NF_OP_POW, .a = exponent, .b = powf(-1, exponent)};
}

static nf_status add_scalar_step(nf_lowering *state, int kind, const nf_step *step)
{
    if (kind == NF_STEP_POW)
        return nf_add_step(state, nf_power_step(step->scalars[NF_SCALAR_A]));
    const nf_pass_step lowered = {.op = (enum nf_op)nf_step_kinds[kind].lowers_to,
                                  .a = step->scalars[NF_SCALAR_A],
                                  .b = step->scalars[NF_SCALAR_B],
                                  .strict = kind == NF_STEP_HARDTANH};
    return nf_add_step(state, lowered);
}

/* In a fused section a smaller value is repeated over the draft's size, which only grows. */
static void widen_to(nf_lowering *state, const nf_shape *shape)
{
    state->shape = shape;
    for (int axis = 0; axis < shape->rank; axis++) {
        state->place[axis] = NF_MAX_RANK - shape->rank + axis;
        if (shape->size[axis] > 1)
            state->draft.size[state->place[axis]] = shape->size[axis];
    }
}

static nf_status broadcast_to(nf_lowering *state, const nf_shape *shape)
{
    if (state->is_fused && !state->is_reduced) {
        widen_to(state, shape);
        return NF_OK;
    }
    const nf_shape *old = state->shape;
    const int added = shape->rank - old->rank;
    bool grows = false;
    for (int axis = 0; axis < shape->rank; axis++)
        grows = grows || shape->size[axis] != (axis < added ? 1 : old->size[axis - added]);

    if (grows) {
        if (state->draft.statistic != NF_STAT_NONE || state->has_store || state->is_fill ||
            state->has_product)
            NF_TRY(nf_spill(state));
        nf_place_in_order(state, shape);
    } else if (state->draft.statistic == NF_STAT_NONE) {
        nf_place_in_order(state, shape);
    } else {
        /* New axes of size 1 need no place; the spare one has that size until the draft ends. */
        for (int axis = shape->rank - 1; axis >= 0; axis--)
            state->place[axis] = axis < added ? NF_SPLIT_AXIS : state->place[axis - added];
        state->shape = shape;
    }
    return NF_OK;
}

static nf_status lower_round(nf_lowering *state, nf_dtype dtype)
{
    if (dtype == NF_F32)
        return NF_OK;
    return nf_add_step(state,
                       (nf_pass_step){.op = dtype == NF_F16 ? NF_OP_ROUND_F16 : NF_OP_ROUND_BF16});
}

static nf_status lower_operand(nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    NF_TRY(broadcast_to(state, &chain->shapes[index + 1]));
    NF_TRY(nf_add_operand(state, (enum nf_op)nf_kind_of(step)->lowers_to,
                          step->scalars[NF_SCALAR_A], step->tensors[NF_OPERAND], NF_ALL_AXES));
    if (step->kind == NF_STEP_LOOKUP)
        state->draft.steps[state->draft.step_count - 1].pitch = step->integers[NF_PITCH];
    return NF_OK;
}

static nf_status lower_drop(nf_lowering *state, const nf_step *step)
{
    NF_TRY(state->has_product ? nf_spill(state) : nf_make_room(state, 2, 2));
    NF_TRY(nf_add_operand(state, NF_OP_ARGUMENT, 0, step->tensors[NF_OPERAND], NF_ALL_AXES));
    return nf_add_operand(state, NF_OP_DROP, step->scalars[NF_SCALAR_A], step->tensors[NF_DRAWN],
                          NF_ALL_AXES);
}

nf_status nf_late_store_tensor(nf_plan *plan, const nf_chain *chain, int index, nf_tensor *held)
{
    const uint64_t earlier = chain->late_stores & nf_step_range(0, index);
    *held = *chain->steps[index].tensors[NF_OPERAND];
    nf_make_strides_dense(held);

    nf_address address;
    NF_TRY(nf_use_buffer(plan, NF_BUFFER_LATE_STORES + __builtin_popcountll(earlier),
                         nf_elements(held) * nf_element_bytes(held->dtype), &address));
    held->data = address.data;
    held->offset = (uint64_t)address.offset;
    return NF_OK;
}

static nf_status lower_store(nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_tensor *target = chain->steps[index].tensors[NF_OPERAND];
    nf_tensor held;
    if (chain->late_stores >> index & 1) {
        NF_TRY(nf_late_store_tensor(state->plan, chain, index, &held));
        target = &held;
    }
    NF_TRY(nf_add_operand(state, NF_OP_STORE, 0, target, NF_ALL_AXES));
    state->has_store = true;
    return NF_OK;
}

/* A plain copy of integers or 8-bit numbers moves bytes, which f32 holds exactly. */
static void copy_exactly(nf_draft *draft)
{
    const nf_dtype dtype = draft->views[NF_VIEW_X].dtype;
    if (nf_is_floating(dtype) || draft->views[NF_VIEW_Y].dtype != dtype)
        return;
    draft->size[NF_SPLIT_AXIS] = nf_element_bytes(dtype);
    for (nf_draft_view *view = &draft->views[NF_VIEW_X]; view <= &draft->views[NF_VIEW_Y]; view++) {
        for (int axis = 0; axis < NF_SPLIT_AXIS; axis++)
            view->stride[axis] *= nf_element_bytes(dtype);
        view->stride[NF_SPLIT_AXIS] = nf_element_bytes(dtype) > 1;
        view->dtype = NF_I8;
    }
}

static nf_status copy_late_store(nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    nf_tensor held;
    NF_TRY(nf_late_store_tensor(state->plan, chain, index, &held));
    nf_begin_draft(state, &chain->shapes[index]);
    nf_attach(state, NF_VIEW_X, &held, NF_ALL_AXES);
    nf_attach(state, NF_VIEW_Y, chain->steps[index].tensors[NF_OPERAND], NF_ALL_AXES);
    copy_exactly(&state->draft);
    return nf_finish_draft(state);
}

static nf_status lower_keep(nf_lowering *state, const nf_step *step)
{
    const uint8_t slot = (uint8_t)++state->draft.slot_count;
    state->slots[step->integers[NF_KEPT_NUMBER]] = slot;
    return nf_add_step(state, (nf_pass_step){.op = NF_OP_KEEP, .slot = slot});
}

/* The halves are views of the draft's x, so nothing may have been done to it yet. */
static nf_status lower_gate(nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    nf_draft *draft = &state->draft;
    if (!nf_draft_is_plain(state))
        NF_TRY(nf_spill(state));

    nf_place_in_order(state, &chain->shapes[index + 1]);
    state->is_halved = true;
    const int axis = state->place[__builtin_ctz(chain->axes[index])];
    nf_draft_view *x = &draft->views[NF_VIEW_X];
    const int64_t half_bytes = draft->size[axis] * x->stride[axis] * nf_element_bytes(x->dtype);
    if (draft->size[axis] == 1)
        x->stride[axis] = 0;

    nf_draft_view other = *x;
    (step->integers[NF_GATE_HALF] == NF_FIRST_HALF ? &other : x)->offset += half_bytes;

    /* As two operations, GLU's gradient would form dy times the other half, which can overflow
     * before the sigmoid's slope brings it back. PyTorch's other gates are two operations too. */
    const bool is_glu = step->integers[NF_GATE_ACTIVATION] == NF_STEP_SIGMOID;
    if (!is_glu)
        NF_TRY(add_scalar_step(state, step->integers[NF_GATE_ACTIVATION], step));
    nf_draft_add_step(draft, (nf_pass_step){.op = is_glu ? NF_OP_GLU : NF_OP_MUL}, &other);
    return NF_OK;
}

/* Statistics ----------------------------------------------------------------------------------- */

static nf_status add_statistic(nf_lowering *state, const nf_step *step, unsigned axes)
{
    return nf_add_statistic(state, (enum nf_statistic)nf_kind_of(step)->lowers_to,
                            step->scalars[NF_EPS], axes);
}

static nf_status lower_records(nf_lowering *state, const nf_step *step, unsigned axes)
{
    const nf_tensor *records =
        step->flags & NF_ONLY_STATS ? state->plan->chain.y : step->tensors[NF_RECORDS];
    nf_attach(state, NF_VIEW_RECORDS, records, ~axes);
    state->draft.records_given = step->flags & NF_USE_STATS;
    if (!state->draft.records_given && nf_is_empty(state->shape))
        return nf_emit_empty_records(state->plan, records);
    return NF_OK;
}

static nf_status lower_running(nf_lowering *state, const nf_step *step)
{
    if (step->flags & NF_USE_STATS)
        return nf_emit_running_update(state->plan, step);
    nf_attach(state, NF_VIEW_RUNNING_MEAN, step->tensors[NF_RUNNING_MEAN], 1U << NF_CHANNEL_AXIS);
    nf_attach(state, NF_VIEW_RUNNING_VAR, step->tensors[NF_RUNNING_VAR], 1U << NF_CHANNEL_AXIS);
    state->draft.momentum = step->scalars[NF_MOMENTUM];
    return NF_OK;
}

static nf_status lower_affine(nf_lowering *state, const nf_step *step, unsigned axes)
{
    NF_TRY(nf_add_operand(state, NF_OP_MUL, 0, step->tensors[NF_WEIGHT], axes));
    return nf_add_operand(state, NF_OP_ADD, 0, step->tensors[NF_BIAS], axes);
}

/* Whether the steps from this one on could run in place in y, which nothing else uses. */
static bool can_end_in_y(const nf_plan *plan, int index)
{
    const nf_chain *chain = &plan->chain;
    const nf_tensor *y = chain->y;
    if (y != plan->free_y || y->dtype != NF_F32 || nf_chain_computes_stats(chain))
        return false;
    for (int i = index; i < chain->count; i++) {
        const int category = nf_kind_of(&chain->steps[i])->category;
        if (category == NF_CATEGORY_PRODUCT || category == NF_CATEGORY_POOL ||
            !nf_has_shape(&chain->shapes[i], y->rank, y->shape))
            return false;
    }
    return true;
}

static nf_status lower_norm(nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    if (state->has_product && !state->is_fused && can_end_in_y(state->plan, index))
        NF_TRY(nf_detach_product_into(state, chain->y));
    NF_TRY(add_statistic(state, step, chain->axes[index]));
    if (nf_kind_of(step)->category == NF_CATEGORY_GROUP_NORM) {
        state->groups = step->integers[NF_GROUPS];
        state->channels = state->place[NF_CHANNEL_AXIS];
    }

    if (step->flags & NF_STATS_FLAGS)
        NF_TRY(lower_records(state, step, chain->axes[index]));
    if (step->flags & NF_ONLY_STATS)
        return NF_OK;
    if (step->tensors[NF_RUNNING_MEAN])
        NF_TRY(lower_running(state, step));
    return lower_affine(state, step, chain->weight_axes[index]);
}

static nf_status lower_frozen_norm(nf_lowering *state, const nf_step *step, unsigned axes)
{
    const float eps = step->scalars[NF_EPS];
    NF_TRY(nf_add_operand(state, NF_OP_SUB, 0, step->tensors[NF_RUNNING_MEAN], axes));
    NF_TRY(nf_add_operand(state, NF_OP_DIV_STD, eps, step->tensors[NF_RUNNING_VAR], axes));
    return lower_affine(state, step, axes);
}

/* The chain ------------------------------------------------------------------------------------ */

static nf_status lower_step(nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    const nf_step_kind *kind = nf_kind_of(step);
    const nf_tensor *operand = step->tensors[NF_OPERAND];
    switch (kind->category) {
    case NF_CATEGORY_ACTIVATION:
    case NF_CATEGORY_SCALAR:
        return add_scalar_step(state, step->kind, step);
    case NF_CATEGORY_KEEP:
        return lower_keep(state, step);
    case NF_CATEGORY_LOAD:
    case NF_CATEGORY_OPERAND:
        return lower_operand(state, index);
    case NF_CATEGORY_DROP:
        return lower_drop(state, step);
    case NF_CATEGORY_ROTATION:
        return nf_lower_rotation(state, index);
    case NF_CATEGORY_POOL:
        return nf_lower_pool(state, index);
    case NF_CATEGORY_MODULATE:
        NF_TRY(broadcast_to(state, &chain->shapes[index + 1]));
        NF_TRY(nf_add_operand(state, NF_OP_MUL_OFFSET, 1, step->tensors[NF_WEIGHT], NF_ALL_AXES));
        return nf_add_operand(state, NF_OP_ADD, 0, step->tensors[NF_BIAS], NF_ALL_AXES);
    case NF_CATEGORY_PRELU:
        return nf_add_operand(state, NF_OP_PRELU, 0, operand, chain->weight_axes[index]);
    case NF_CATEGORY_ROUND:
        return lower_round(state, (nf_dtype)step->integers[NF_ROUND_DTYPE]);
    case NF_CATEGORY_STORE:
        return lower_store(state, index);
    case NF_CATEGORY_GATE:
        return lower_gate(state, index);
    case NF_CATEGORY_FROZEN_NORM:
        return lower_frozen_norm(state, step, chain->weight_axes[index]);
    case NF_CATEGORY_REDUCTION:
        return nf_lower_reduction(state, index);
    case NF_CATEGORY_PRODUCT:
        if (nf_draft_is_plain(state) && !nf_is_floating(state->draft.views[NF_VIEW_X].dtype))
            NF_TRY(nf_spill(state));
        return nf_is_pooled_convolution(chain, index) ? nf_lower_pooled_convolution(state, index)
                                                      : nf_lower_product(state, index);
    default:
        return lower_norm(state, index);
    }
}

nf_status nf_lower_chain(nf_plan *plan, bool is_fused, bool spreads, nf_lowering *state)
{
    const nf_chain *chain = &plan->chain;
    state->plan = plan;
    state->is_fused = is_fused;
    state->spreads = spreads;
    state->is_reduced = false;
    state->factors = (nf_pieces){NF_BUFFER_FACTORS, 0};
    nf_begin_draft(state, &chain->shapes[0]);
    nf_attach(state, NF_VIEW_X, chain->x, NF_ALL_AXES);
    for (int i = 0; i < chain->count; i++)
        NF_TRY(lower_step(state, i));
    if (!nf_chain_computes_stats(chain))
        nf_attach(state, NF_VIEW_Y, chain->y, NF_ALL_AXES);
    return NF_OK;
}

nf_status nf_walk_passes(nf_plan *plan, nf_visitor *visit)
{
    const nf_chain *chain = &plan->chain;
    plan->visit = visit;
    if (chain->writes_nothing)
        return NF_OK;
    if (chain->composites)
        return nf_walk_composite(plan);
    if (nf_chain_merges(chain))
        return nf_emit_merge(plan);

    nf_lowering state;
    if (chain->is_program) {
        state.plan = plan;
        NF_TRY(nf_walk_program(plan));
    } else {
        NF_TRY(nf_lower_chain(plan, false, false, &state));
        if (chain->count == 0)
            copy_exactly(&state.draft);
        NF_TRY(nf_finish_draft(&state));
    }

    for (uint64_t rest = chain->late_stores; rest; rest &= rest - 1)
        NF_TRY(copy_late_store(&state, __builtin_ctzll(rest)));
    return NF_OK;
}
