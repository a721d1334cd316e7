/* Lowers a checked chain's steps into drafts, and starts a new draft wherever one pass can't go on:
 * at a second statistic, when it is full, or when the value's shape changes under it. */
#include "core/axes.h"
#include "core/plan.h"

#include <math.h>

enum { NO_BUFFER = -1, ALL_AXES = (1 << NF_MAX_RANK) - 1 };

typedef struct lowering {
    nf_plan *plan;
    nf_draft draft;

    const nf_shape *shape;  /* the value's, after the steps so far */
    int place[NF_MAX_RANK]; /* the draft's axis for each of the value's */

    int source; /* the buffer that the draft's x is in, or NO_BUFFER */
    int groups; /* unless 0, the draft's axis `channels` is to be split into so many */
    int channels;
    bool has_store; /* so the value must not be broadcast, which would repeat the store */
    bool is_halved; /* x is one half of its buffer */
    bool is_fill;   /* the draft has no x and takes no more steps */
} lowering;

/* Drafts --------------------------------------------------------------------------------------- */

static void place_in_order(lowering *state, const nf_shape *shape)
{
    state->shape = shape;
    for (int axis = 0; axis < shape->rank; axis++) {
        state->place[axis] = NF_MAX_RANK - shape->rank + axis;
        state->draft.size[state->place[axis]] = shape->size[axis];
    }
}

static void begin(lowering *state, const nf_shape *shape)
{
    nf_draft_clear(&state->draft);
    place_in_order(state, shape);
    state->source = NO_BUFFER;
    state->groups = 0;
    state->has_store = state->is_halved = state->is_fill = false;
}

/* Lays the tensor's first `rank` axes along the value's `axes`, the last on the last. */
static void lay_axes(const lowering *state, const nf_tensor *tensor, int rank, unsigned axes,
                     nf_draft_view *view)
{
    *view = (nf_draft_view){tensor->data, (int64_t)tensor->offset, tensor->dtype, {0}};
    for (int axis = state->shape->rank; axis-- > 0 && rank > 0;) {
        if (nf_has_axis(axes, axis) && tensor->shape[--rank] > 1)
            view->stride[state->place[axis]] = tensor->strides[rank];
    }
}

static void attach(lowering *state, int view, const nf_tensor *tensor, unsigned axes)
{
    const int rank = view == NF_VIEW_RECORDS ? tensor->rank - 1 : tensor->rank;
    lay_axes(state, tensor, rank, axes, nf_draft_add_view(&state->draft, view));
}

static void split_channels(nf_draft *draft, int channels, int groups)
{
    const int64_t channels_per_group = draft->size[channels] / groups;
    draft->size[channels] = groups;
    draft->size[NF_SPLIT_AXIS] = channels_per_group;
    draft->reduced |= 1U << NF_SPLIT_AXIS;

    /* Records already count groups along that axis. */
    for (unsigned rest = draft->present & ~(1U << NF_VIEW_RECORDS); rest; rest &= rest - 1) {
        int64_t *stride = draft->views[__builtin_ctz(rest)].stride;
        stride[NF_SPLIT_AXIS] = stride[channels];
        stride[channels] *= channels_per_group;
    }
}

static nf_status finish(lowering *state)
{
    nf_draft *draft = &state->draft;
    if (state->is_fill)
        *nf_draft_add_view(draft, NF_VIEW_X) = draft->views[NF_VIEW_Y];
    if (state->groups && draft->size[state->channels] > 0)
        split_channels(draft, state->channels, state->groups);
    return nf_emit(state->plan, draft);
}

/* Chooses where the value goes between passes: over its source if they lie alike. */
static nf_status choose_buffer(lowering *state, int *buffer, nf_draft_view *y)
{
    const nf_draft *draft = &state->draft;
    const unsigned gone = NF_STAT_REDUCES(draft->statistic) ? draft->reduced : 0;
    nf_axis_order order;
    nf_order_axes(draft, state->shape->rank ? state->place[0] : NF_NO_AXIS, &order);

    bool in_place = state->source != NO_BUFFER && !state->is_halved && !gone;
    int64_t stride = 1;
    for (int i = order.count - 1; in_place && i >= 0; i--) {
        in_place = draft->views[NF_VIEW_X].stride[order.axes[i]] == stride;
        stride *= draft->size[order.axes[i]];
    }
    *buffer = in_place ? state->source : NF_BUFFER_VALUE + (state->source == NF_BUFFER_VALUE);
    return nf_dense_view(state->plan, *buffer, draft, &order, gone, y);
}

/* Ends the draft in scratch, and begins the next from there. */
static nf_status spill(lowering *state)
{
    int buffer;
    nf_draft_view y;
    NF_TRY(choose_buffer(state, &buffer, &y));
    *nf_draft_add_view(&state->draft, NF_VIEW_Y) = y;
    NF_TRY(finish(state));

    const nf_shape *shape = state->shape;
    nf_draft_view x = {y.data, y.offset, y.dtype, {0}};
    for (int axis = 0; axis < shape->rank; axis++)
        x.stride[NF_MAX_RANK - shape->rank + axis] = y.stride[state->place[axis]];
    begin(state, shape);
    *nf_draft_add_view(&state->draft, NF_VIEW_X) = x;
    state->source = buffer;
    return NF_OK;
}

/* Pointwise steps ------------------------------------------------------------------------------ */

static nf_status add_step(lowering *state, nf_pass_step step, const nf_tensor *operand,
                          unsigned axes)
{
    nf_draft *draft = &state->draft;
    if (state->is_fill || draft->step_count == NF_PASS_MAX_STEPS ||
        (operand && draft->operand_count == NF_PASS_MAX_OPERANDS))
        NF_TRY(spill(state));

    nf_draft_view view;
    if (operand)
        lay_axes(state, operand, operand->rank, axes, &view);
    nf_draft_add_step(draft, step, operand ? &view : NULL);
    return NF_OK;
}

/* An absent operand adds no step. */
static nf_status add_operand(lowering *state, enum nf_op op, float a, const nf_tensor *operand,
                             unsigned axes)
{
    return operand ? add_step(state, (nf_pass_step){.op = op, .a = a}, operand, axes) : NF_OK;
}

static nf_status add_scalar_step(lowering *state, int kind, const nf_step *step)
{
    const nf_pass_step lowered = {.op = (enum nf_op)nf_step_kinds[kind].lowers_to,
                                  .a = step->scalars[NF_SCALAR_A],
                                  .b = step->scalars[NF_SCALAR_B]};
    return add_step(state, lowered, NULL, 0);
}

static nf_status broadcast_to(lowering *state, const nf_shape *shape)
{
    const nf_shape *old = state->shape;
    const int added = shape->rank - old->rank;
    bool grows = false;
    for (int axis = 0; axis < shape->rank; axis++)
        grows = grows || shape->size[axis] != (axis < added ? 1 : old->size[axis - added]);

    if (grows) {
        if (state->draft.statistic != NF_STAT_NONE || state->has_store || state->is_fill)
            NF_TRY(spill(state));
        place_in_order(state, shape);
    } else if (state->draft.statistic == NF_STAT_NONE) {
        place_in_order(state, shape);
    } else {
        /* New axes of size 1 need no place; the spare one has that size until the draft ends. */
        for (int axis = shape->rank - 1; axis >= 0; axis--)
            state->place[axis] = axis < added ? NF_SPLIT_AXIS : state->place[axis - added];
        state->shape = shape;
    }
    return NF_OK;
}

static nf_status lower_round(lowering *state, nf_dtype dtype)
{
    if (dtype == NF_F32)
        return NF_OK;
    const nf_pass_step step = {.op = dtype == NF_F16 ? NF_OP_ROUND_F16 : NF_OP_ROUND_BF16};
    return add_step(state, step, NULL, 0);
}

/* The tensor in scratch that holds what step `index` stores until all reads are done. */
static nf_status late_store_tensor(nf_plan *plan, int index, nf_tensor *held)
{
    const uint64_t earlier = plan->chain.late_stores & ((UINT64_C(1) << index) - 1);
    *held = *plan->chain.steps[index].tensors[NF_OPERAND];
    nf_make_strides_dense(held);

    nf_address address;
    NF_TRY(nf_use_buffer(plan, NF_BUFFER_LATE_STORES + __builtin_popcountll(earlier),
                         nf_elements(held) * nf_element_bytes(held->dtype), &address));
    held->data = address.data;
    held->offset = (uint64_t)address.offset;
    return NF_OK;
}

static nf_status lower_store(lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_tensor *target = chain->steps[index].tensors[NF_OPERAND];
    nf_tensor held;
    if (chain->late_stores >> index & 1) {
        NF_TRY(late_store_tensor(state->plan, index, &held));
        target = &held;
    }
    NF_TRY(add_operand(state, NF_OP_STORE, 0, target, ALL_AXES));
    state->has_store = true;
    return NF_OK;
}

static nf_status copy_late_store(lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    nf_tensor held;
    NF_TRY(late_store_tensor(state->plan, index, &held));
    begin(state, &chain->shapes[index]);
    attach(state, NF_VIEW_X, &held, ALL_AXES);
    attach(state, NF_VIEW_Y, chain->steps[index].tensors[NF_OPERAND], ALL_AXES);
    return finish(state);
}

/* The halves are views of the draft's x, so nothing may have been done to it yet. */
static nf_status lower_gate(lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    nf_draft *draft = &state->draft;
    if (draft->step_count > 0 || draft->statistic != NF_STAT_NONE)
        NF_TRY(spill(state));

    place_in_order(state, &chain->shapes[index + 1]);
    state->is_halved = true;
    const int axis = state->place[__builtin_ctz(chain->axes[index])];
    nf_draft_view *x = &draft->views[NF_VIEW_X];
    const int64_t half_bytes = draft->size[axis] * x->stride[axis] * nf_element_bytes(x->dtype);
    if (draft->size[axis] == 1)
        x->stride[axis] = 0;

    nf_draft_view other = *x;
    (step->integers[NF_GATE_HALF] == NF_FIRST_HALF ? &other : x)->offset += half_bytes;
    NF_TRY(add_scalar_step(state, step->integers[NF_GATE_ACTIVATION], step));
    nf_draft_add_step(draft, (nf_pass_step){.op = NF_OP_MUL}, &other);
    return NF_OK;
}

/* Statistics ----------------------------------------------------------------------------------- */

static nf_status add_statistic(lowering *state, const nf_step *step, unsigned axes)
{
    nf_draft *draft = &state->draft;
    if (draft->statistic != NF_STAT_NONE || state->is_fill)
        NF_TRY(spill(state));

    draft->statistic = (enum nf_statistic)nf_kind_of(step)->lowers_to;
    draft->steps_before = draft->step_count;
    draft->eps = step->scalars[NF_EPS];
    for (int axis = 0; axis < state->shape->rank; axis++)
        draft->reduced |= (unsigned)nf_has_axis(axes, axis) << state->place[axis];
    if (state->shape->rank > 0 && !nf_has_axis(axes, 0))
        draft->batch_axis = state->place[0];
    return NF_OK;
}

static bool is_empty(const nf_shape *shape)
{
    return nf_multiply_sizes(shape->rank, shape->size) == 0;
}

static nf_status lower_records(lowering *state, const nf_step *step, unsigned axes)
{
    const nf_tensor *records =
        step->flags & NF_ONLY_STATS ? state->plan->chain.y : step->tensors[NF_RECORDS];
    attach(state, NF_VIEW_RECORDS, records, ~axes);
    state->draft.records_given = step->flags & NF_USE_STATS;
    if (!state->draft.records_given && is_empty(state->shape))
        return nf_emit_empty_records(state->plan, records);
    return NF_OK;
}

static nf_status lower_running(lowering *state, const nf_step *step)
{
    if (step->flags & NF_USE_STATS)
        return nf_emit_running_update(state->plan, step);
    attach(state, NF_VIEW_RUNNING_MEAN, step->tensors[NF_RUNNING_MEAN], 1U << NF_CHANNEL_AXIS);
    attach(state, NF_VIEW_RUNNING_VAR, step->tensors[NF_RUNNING_VAR], 1U << NF_CHANNEL_AXIS);
    state->draft.momentum = step->scalars[NF_MOMENTUM];
    return NF_OK;
}

static nf_status lower_affine(lowering *state, const nf_step *step, unsigned axes)
{
    NF_TRY(add_operand(state, NF_OP_MUL, 0, step->tensors[NF_WEIGHT], axes));
    return add_operand(state, NF_OP_ADD, 0, step->tensors[NF_BIAS], axes);
}

static nf_status lower_norm(lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    NF_TRY(add_statistic(state, step, chain->axes[index]));
    if (nf_kind_of(step)->form == NF_FORM_GROUP_NORM) {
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

static nf_status lower_frozen_norm(lowering *state, const nf_step *step, unsigned axes)
{
    const float eps = step->scalars[NF_EPS];
    NF_TRY(add_operand(state, NF_OP_SUB, 0, step->tensors[NF_RUNNING_MEAN], axes));
    NF_TRY(add_operand(state, NF_OP_DIV_STD, eps, step->tensors[NF_RUNNING_VAR], axes));
    return lower_affine(state, step, axes);
}

static float reduction_of_nothing(int statistic)
{
    switch (statistic) {
    case NF_STAT_SUM:
        return 0;
    case NF_STAT_MEAN:
        return NAN;
    case NF_STAT_MIN:
        return INFINITY;
    default:
        return -INFINITY;
    }
}

static nf_status lower_reduction(lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    if (is_empty(state->shape)) {
        /* The draft so far is empty too, so dropping it loses no output. */
        const float result = reduction_of_nothing(nf_kind_of(step)->lowers_to);
        begin(state, &chain->shapes[index + 1]);
        nf_draft_add_step(&state->draft, (nf_pass_step){.op = NF_OP_FILL, .a = result}, NULL);
        state->is_fill = true;
        return NF_OK;
    }

    NF_TRY(add_statistic(state, step, chain->axes[index]));
    for (int axis = 0, kept = 0; axis < state->shape->rank; axis++) {
        if (step->flags & NF_KEEP_AXES || !nf_has_axis(chain->axes[index], axis))
            state->place[kept++] = state->place[axis];
    }
    state->shape = &chain->shapes[index + 1];
    return NF_OK;
}

/* The chain ------------------------------------------------------------------------------------ */

static nf_status lower_step(lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    const nf_step_kind *kind = nf_kind_of(step);
    const nf_tensor *operand = step->tensors[NF_OPERAND];
    switch (kind->form) {
    case NF_FORM_ACTIVATION:
    case NF_FORM_SCALAR:
        return add_scalar_step(state, step->kind, step);
    case NF_FORM_OPERAND:
        NF_TRY(broadcast_to(state, &chain->shapes[index + 1]));
        return add_operand(state, (enum nf_op)kind->lowers_to, step->scalars[NF_SCALAR_A], operand,
                           ALL_AXES);
    case NF_FORM_MODULATE:
        NF_TRY(broadcast_to(state, &chain->shapes[index + 1]));
        NF_TRY(add_operand(state, NF_OP_MUL_OFFSET, 1, step->tensors[NF_WEIGHT], ALL_AXES));
        return add_operand(state, NF_OP_ADD, 0, step->tensors[NF_BIAS], ALL_AXES);
    case NF_FORM_PRELU:
        return add_operand(state, NF_OP_PRELU, 0, operand, chain->weight_axes[index]);
    case NF_FORM_ROUND:
        return lower_round(state, (nf_dtype)step->integers[NF_ROUND_DTYPE]);
    case NF_FORM_STORE:
        return lower_store(state, index);
    case NF_FORM_GATE:
        return lower_gate(state, index);
    case NF_FORM_FROZEN_NORM:
        return lower_frozen_norm(state, step, chain->weight_axes[index]);
    case NF_FORM_REDUCTION:
        return lower_reduction(state, index);
    default:
        return lower_norm(state, index);
    }
}

nf_status nf_walk_passes(nf_plan *plan, nf_visitor *visit)
{
    const nf_chain *chain = &plan->chain;
    plan->visit = visit;
    if (chain->writes_nothing)
        return NF_OK;
    if (nf_chain_merges(chain))
        return nf_emit_merge(plan);

    lowering state;
    state.plan = plan;
    begin(&state, &chain->shapes[0]);
    attach(&state, NF_VIEW_X, chain->x, ALL_AXES);
    for (int i = 0; i < chain->count; i++)
        NF_TRY(lower_step(&state, i));
    if (!nf_chain_computes_stats(chain))
        attach(&state, NF_VIEW_Y, chain->y, ALL_AXES);
    NF_TRY(finish(&state));

    for (uint64_t rest = chain->late_stores; rest; rest &= rest - 1)
        NF_TRY(copy_late_store(&state, __builtin_ctzll(rest)));
    return NF_OK;
}
