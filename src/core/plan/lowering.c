/* The life of a draft: it begins, takes steps, and ends in y or in scratch. */
#include "core/plan/lowering.h"

#include "core/tensor/axes.h"

#include <string.h>

void nf_place_in_order(nf_lowering *state, const nf_shape *shape)
{
    state->shape = shape;
    for (int axis = 0; axis < shape->rank; axis++) {
        state->place[axis] = NF_MAX_RANK - shape->rank + axis;
        state->draft.size[state->place[axis]] = shape->size[axis];
    }
}

void nf_begin_draft(nf_lowering *state, const nf_shape *shape)
{
    nf_draft_clear(&state->draft);
    nf_place_in_order(state, shape);
    state->source = NF_NO_BUFFER;
    state->groups = state->channels = 0;
    state->has_store = state->is_halved = state->is_fill = state->has_product = false;
}

void nf_begin_fill(nf_lowering *state, const nf_shape *shape, float value)
{
    nf_begin_draft(state, shape);
    nf_draft_add_step(&state->draft, (nf_pass_step){.op = NF_OP_FILL, .a = value}, NULL);
    state->is_fill = true;
}

void nf_attach(nf_lowering *state, int index, const nf_tensor *tensor, unsigned axes)
{
    nf_draft_view *view = nf_draft_add_view(&state->draft, index);
    view->data = tensor->data;
    view->offset = (int64_t)tensor->offset;
    view->dtype = tensor->dtype;
    memset(view->stride, 0, sizeof view->stride);

    int rank = index == NF_VIEW_RECORDS ? tensor->rank - 1 : tensor->rank;
    for (int axis = state->shape->rank; axis-- > 0 && rank > 0;) {
        if (nf_has_axis(axes, axis) && tensor->shape[--rank] > 1)
            view->stride[state->place[axis]] = tensor->strides[rank];
    }
}

static void order_by_layout(const nf_lowering *state, nf_layout layout, nf_axis_order *order)
{
    const nf_shape *shape = state->shape;
    if (layout == NF_LIKE_INPUT && !state->has_product) {
        nf_order_axes(&state->draft, shape->rank ? state->place[0] : NF_NO_AXIS, order);
        return;
    }

    const nf_layout chosen = layout == NF_LIKE_INPUT ? state->product_layout : layout;
    const int channels = chosen == NF_CHANNELS_LAST ? shape->rank - 3 : NF_NO_AXIS;
    order->count = 0;
    for (int axis = 0; axis < shape->rank; axis++) {
        if (axis != channels && shape->size[axis] > 1)
            order->axes[order->count++] = state->place[axis];
    }
    if (channels >= 0 && shape->size[channels] > 1)
        order->axes[order->count++] = state->place[channels];
}

static bool is_dense_in(const nf_draft *draft, const nf_draft_view *view,
                        const nf_axis_order *order)
{
    int64_t stride = 1;
    for (int i = order->count - 1; i >= 0; i--) {
        if (view->stride[order->axes[i]] != stride)
            return false;
        stride *= draft->size[order->axes[i]];
    }
    return true;
}

/* Products ------------------------------------------------------------------------------------- */

static nf_status emit_product(nf_lowering *state, const nf_draft *epilogue)
{
    nf_collapse_product(epilogue, &state->product, &state->plan->launch);
    return state->plan->visit(state->plan);
}

/* The product writes its bare sums, and the draft becomes a pass that reads them. */
static nf_status detach_product_to(nf_lowering *state, const nf_draft_view *sums)
{
    nf_draft bare;
    nf_draft_clear(&bare);
    for (int axis = 0; axis < NF_DRAFT_AXES; axis++)
        bare.size[axis] = state->draft.size[axis];
    *nf_draft_add_view(&bare, NF_VIEW_Y) = *nf_draft_add_view(&state->draft, NF_VIEW_X) = *sums;
    state->has_product = false;
    return emit_product(state, &bare);
}

static nf_status detach_product(nf_lowering *state)
{
    nf_axis_order order;
    nf_draft_view sums;
    order_by_layout(state, NF_LIKE_INPUT, &order);
    state->source = nf_other_buffer(state->source);
    NF_TRY(nf_dense_view(state->plan, state->source, NF_F32, &state->draft, &order, 0, &sums));
    return detach_product_to(state, &sums);
}

nf_status nf_detach_product_into(nf_lowering *state, const nf_tensor *y)
{
    nf_axis_order order;
    order_by_layout(state, NF_LIKE_INPUT, &order);
    nf_attach(state, NF_VIEW_X, y, NF_ALL_AXES);
    const nf_draft_view sums = state->draft.views[NF_VIEW_X];
    if (!is_dense_in(&state->draft, &sums, &order))
        return detach_product(state);
    state->source = NF_NO_BUFFER;
    return detach_product_to(state, &sums);
}

/* An epilogue can't write over the product's x, and a Linear's sees only a matrix. */
static nf_status settle_product(nf_lowering *state)
{
    if (!state->has_product)
        return NF_OK;
    const bool writes_outside = state->has_store || nf_has_axis(state->draft.present, NF_VIEW_Y);
    const bool in_place =
        writes_outside && state->source == NF_NO_BUFFER && state->plan->chain.overwrites_x;
    const bool fits =
        state->product.kind != NF_PRODUCT_LINEAR || nf_row_axis(&state->draft) != NF_NO_AXIS;
    const bool converts = nf_has_axis(state->draft.present, NF_VIEW_Y) &&
                          !nf_is_floating(state->draft.views[NF_VIEW_Y].dtype);
    return in_place || !fits || converts ? detach_product(state) : NF_OK;
}

/* Endings -------------------------------------------------------------------------------------- */

void nf_split_channels(nf_draft *draft, int channels, int groups)
{
    if (!groups || draft->size[channels] == 0)
        return;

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

static nf_status emit_draft(nf_lowering *state)
{
    nf_draft *draft = &state->draft;
    if (state->has_product)
        return emit_product(state, draft);
    if (state->is_fill)
        *nf_draft_add_view(draft, NF_VIEW_X) = draft->views[NF_VIEW_Y];
    nf_split_channels(draft, state->channels, state->groups);
    return nf_emit(state->plan, draft);
}

nf_status nf_finish_draft(nf_lowering *state)
{
    NF_TRY(settle_product(state));
    return emit_draft(state);
}

/* Chooses where the value goes between passes: over its source if they lie alike. */
static nf_status choose_buffer(nf_lowering *state, nf_dtype dtype, nf_layout layout, int *buffer,
                               nf_draft_view *y)
{
    const nf_draft *draft = &state->draft;
    const unsigned gone = NF_STAT_REDUCES(draft->statistic) ? draft->reduced : 0;
    nf_axis_order order;
    order_by_layout(state, layout, &order);

    const nf_draft_view *x = &draft->views[NF_VIEW_X];
    const bool in_place = state->source != NF_NO_BUFFER && !state->is_halved &&
                          !state->has_product && !gone && draft->statistic != NF_STAT_POOL &&
                          x->dtype == dtype && is_dense_in(draft, x, &order);
    *buffer = in_place ? state->source : nf_other_buffer(state->source);
    return nf_dense_view(state->plan, *buffer, dtype, draft, &order, gone, y);
}

nf_status nf_spill_as(nf_lowering *state, nf_dtype dtype, nf_layout layout)
{
    int buffer;
    nf_draft_view y;
    NF_TRY(settle_product(state));
    NF_TRY(choose_buffer(state, dtype, layout, &buffer, &y));
    *nf_draft_add_view(&state->draft, NF_VIEW_Y) = y;
    NF_TRY(emit_draft(state));

    const nf_shape *shape = state->shape;
    nf_draft_view x = {y.data, y.offset, y.dtype, {0}};
    for (int axis = 0; axis < shape->rank; axis++)
        x.stride[NF_MAX_RANK - shape->rank + axis] = y.stride[state->place[axis]];
    nf_begin_draft(state, shape);
    *nf_draft_add_view(&state->draft, NF_VIEW_X) = x;
    state->source = buffer;
    return NF_OK;
}

nf_dtype nf_exact_dtype(const nf_lowering *state)
{
    const nf_draft *draft = &state->draft;
    nf_dtype dtype = nf_draft_is_plain(state) ? draft->views[NF_VIEW_X].dtype : NF_F32;
    if (draft->step_count > draft->steps_before) {
        const nf_pass_step *last = &draft->steps[draft->step_count - 1];
        if (last->op == NF_OP_STORE)
            dtype = draft->views[NF_VIEW_OPERANDS + last->operand].dtype;
        else if (last->op == NF_OP_ROUND_F16 || last->op == NF_OP_ROUND_BF16)
            dtype = last->op == NF_OP_ROUND_F16 ? NF_F16 : NF_BF16;
    }
    return nf_is_floating(dtype) ? dtype : NF_F32;
}

nf_status nf_spill(nf_lowering *state)
{
    return nf_spill_as(state, NF_F32, NF_LIKE_INPUT);
}

/* Steps ---------------------------------------------------------------------------------------- */

bool nf_has_room(const nf_lowering *state, int steps, int operands)
{
    const nf_draft *draft = &state->draft;
    const bool small = state->has_product || state->plan->stream->queue->device->takes_small_passes;
    return !state->is_fill &&
           draft->step_count + steps <= (small ? NF_SMALL_PASS_STEPS : NF_PASS_MAX_STEPS) &&
           draft->operand_count + operands <=
               (small ? NF_SMALL_PASS_OPERANDS : NF_PASS_MAX_OPERANDS);
}

nf_status nf_make_room(nf_lowering *state, int steps, int operands)
{
    return nf_has_room(state, steps, operands) ? NF_OK : nf_spill(state);
}

nf_status nf_add_step(nf_lowering *state, nf_pass_step step)
{
    NF_TRY(nf_make_room(state, 1, 0));
    nf_draft_add_step(&state->draft, step, NULL);
    return NF_OK;
}

nf_status nf_add_operand(nf_lowering *state, enum nf_op op, float a, const nf_tensor *operand,
                         unsigned axes)
{
    if (!operand)
        return NF_OK;
    if (nf_is_kept(operand))
        return nf_add_step(state,
                           (nf_pass_step){.op = op, .a = a, .slot = state->slots[operand->offset]});
    if (state->has_product && !nf_is_floating(operand->dtype))
        NF_TRY(nf_spill(state));
    NF_TRY(nf_make_room(state, 1, 1));
    nf_draft *draft = &state->draft;
    const int index = draft->operand_count++;
    draft->steps[draft->step_count++] = (nf_pass_step){.op = op, .operand = index, .a = a};
    nf_attach(state, NF_VIEW_OPERANDS + index, operand, axes);
    return NF_OK;
}

/* The draft's statistic becomes an inner one, which is a step. */
static void make_inner(nf_draft *draft)
{
    nf_pass_step *step = &draft->steps[draft->steps_before];
    memmove(step + 1, step, (size_t)(draft->step_count++ - draft->steps_before) * sizeof *step);
    *step = (nf_pass_step){.op = NF_OP_STATISTIC,
                           .operand = NF_NO_OPERAND,
                           .a = draft->eps,
                           .statistic = (uint8_t)draft->statistic};
    draft->inner_count++;
}

nf_status nf_add_statistic(nf_lowering *state, enum nf_statistic statistic, float eps,
                           unsigned axes)
{
    nf_draft *draft = &state->draft;
    if (state->has_product)
        NF_TRY(detach_product(state));
    if (!state->is_fused)
        NF_TRY(nf_unfold_norm(state));
    if (draft->statistic != NF_STAT_NONE && state->is_fused)
        make_inner(draft);
    else if (draft->statistic != NF_STAT_NONE || state->is_fill)
        NF_TRY(nf_spill(state));

    draft->statistic = statistic;
    draft->spreads = NF_STAT_REDUCES(statistic) && state->spreads;
    draft->steps_before = draft->step_count;
    draft->eps = eps;
    for (int axis = 0; axis < state->shape->rank; axis++)
        draft->reduced |= (unsigned)nf_has_axis(axes, axis) << state->place[axis];
    draft->reduces_batch = nf_has_axis(axes, 0);
    if (state->shape->rank > 0 && !draft->reduces_batch)
        draft->batch_axis = state->place[0];
    return NF_OK;
}
