/* The steps whose gradients are forward chains: Linear, pooling, logsumexp, amax and amin. Also any
 * step without values. */
#include "core/backward/call.h"
#include "core/plan/lowering.h"

#include <string.h>

/* Linear --------------------------------------------------------------------------------------- */

static nf_tensor transposed(const nf_tensor *matrix)
{
    nf_tensor view = *matrix;
    for (int axis = 0; axis < 2; axis++) {
        view.shape[axis] = matrix->shape[1 - axis];
        view.strides[axis] = matrix->strides[1 - axis];
    }
    return view;
}

/* Views (..., columns) as (rows, columns), if its leading axes are one run. */
static bool view_as_matrix(const nf_tensor *tensor, nf_tensor *matrix)
{
    const int last = tensor->rank - 1;
    int64_t rows = 1;
    int64_t row_stride = 0;
    bool is_run = true;
    for (int axis = last - 1; axis >= 0; axis--) {
        if (rows == 1)
            row_stride = tensor->strides[axis];
        else if (tensor->shape[axis] > 1 && nf_elements(tensor) > 0)
            is_run = is_run && tensor->strides[axis] == rows * row_stride;
        rows *= tensor->shape[axis];
    }
    *matrix = *tensor;
    matrix->rank = 2;
    matrix->shape[0] = rows;
    matrix->shape[1] = tensor->shape[last];
    matrix->strides[0] = row_stride;
    matrix->strides[1] = tensor->strides[last];
    return is_run;
}

static nf_status as_matrix(nf_backward_call *call, const nf_tensor *tensor, nf_tensor *matrix)
{
    if (view_as_matrix(tensor, matrix))
        return NF_OK;

    const nf_shape shape = nf_shape_of(tensor);
    nf_tensor copy;
    NF_TRY(nf_scratch_tensor(&call->plan, &call->temporary, (nf_dtype)tensor->dtype, &shape, NULL,
                             &copy));
    view_as_matrix(&copy, matrix);
    return nf_emit_chain(call, tensor, NULL, 0, &copy);
}

/* `left` times the transposed `right`, with the freedom that the forward step has. */
static nf_status emit_product(nf_backward_call *call, const nf_step *forward, const nf_tensor *left,
                              const nf_tensor *right, const nf_target *target)
{
    nf_step steps[2] = {nf_linear(right, NULL)};
    steps[0].flags = forward->flags & NF_ALLOW_TF32;
    return nf_emit_into(call, left, steps, 1, target);
}

static nf_status emit_linear(nf_backward_call *call, const nf_passage *passage)
{
    const nf_step *step = &call->chain.steps[passage->start];
    nf_target weight;
    nf_target bias;
    nf_link_target(nf_find_link(call, passage->start, NF_WEIGHT), &weight);
    nf_link_target(nf_find_link(call, passage->start, NF_BIAS), &bias);

    if (bias.wanted) {
        static const int leading[NF_MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
        nf_step steps[2] = {nf_sum(nf_axis_list(passage->dy->rank - 1, leading), false)};
        NF_TRY(nf_emit_into(call, passage->dy, steps, 1, &bias));
    }
    if (weight.wanted) {
        nf_tensor x;
        nf_tensor dy;
        NF_TRY(as_matrix(call, passage->x, &x));
        NF_TRY(as_matrix(call, passage->dy, &dy));
        x = transposed(&x);
        dy = transposed(&dy);
        NF_TRY(emit_product(call, step, &dy, &x, &weight));
    }
    /* Last, because dx may be dy. */
    const nf_tensor factor = transposed(step->tensors[NF_WEIGHT]);
    return emit_product(call, step, passage->dy, &factor, passage->dx);
}

/* Pooling -------------------------------------------------------------------------------------- */

nf_status nf_find_winners(nf_backward_call *call, const nf_section *pooling, nf_excerpt *before,
                          nf_pieces *pieces)
{
    const int index = pooling->end - 1;
    nf_step step = call->chain.steps[index];
    const nf_shape *shapes = &call->chain.shapes[index];
    const nf_pool pool = nf_pool_of(&step, &shapes[0]);
    nf_dtype dtype;
    NF_TRY(nf_dtype_of_winners(&pool, &dtype));
    NF_TRY(nf_scratch_tensor(&call->plan, pieces, dtype, &shapes[1], before->x, &call->winners));
    step.flags |= NF_WINNERS;
    before->steps[before->count++] = step;
    call->winners_of = index;
    return nf_emit_chain(call, before->x, before->steps, before->count, &call->winners);
}

static nf_status emit_pool(nf_backward_call *call, const nf_passage *passage)
{
    if (!passage->dx->wanted)
        return NF_OK;
    const nf_step *step = &call->chain.steps[passage->end - 1];
    const nf_shape *shapes = &call->chain.shapes[passage->end - 1];
    nf_pool pool = nf_pool_of(step, &shapes[0]);
    const nf_tensor *winners = nf_winners_of(step) ? nf_winners_of(step) : &call->winners;
    if (pool.pooling == NF_POOL_MAX && !nf_winners_of(step) &&
        call->winners_of != passage->end - 1) {
        call->excerpt.x = passage->x;
        call->excerpt.count = 0;
        NF_TRY(nf_find_winners(call, &(nf_section){.first = passage->start, .end = passage->end},
                               &call->excerpt, &call->temporary));
    }

    nf_lowering state;
    state.plan = &call->plan;
    state.is_fused = state.spreads = false;
    nf_begin_draft(&state, &shapes[1]);
    nf_attach(&state, NF_VIEW_X, passage->dy, NF_ALL_AXES);
    pool.is_transposed = true;
    if (pool.pooling == NF_POOL_MAX)
        NF_TRY(nf_add_operand(&state, NF_OP_ARGUMENT, 0, winners, NF_ALL_AXES));
    if (nf_live_steps(&call->cutter, passage->start, passage->end - 1))
        pool.pooling = NF_POOL_RECTIFIED_MAX;
    nf_add_pool(&state, &pool, nf_pooled_dimensions(step), &shapes[0]);
    if (pool.pooling == NF_POOL_SUM)
        NF_TRY(nf_add_step(&state,
                           (nf_pass_step){.op = NF_OP_DIV, .b = step->scalars[NF_POOL_DIVISOR]}));
    if (passage->dx->accumulates)
        NF_TRY(nf_add_operand(&state, NF_OP_ADD, 0, &passage->dx->tensor, NF_ALL_AXES));
    nf_attach(&state, NF_VIEW_Y, &passage->dx->tensor, NF_ALL_AXES);
    return nf_finish_draft(&state);
}

/* Reductions ----------------------------------------------------------------------------------- */

/* Equal numbers where x is its group's extreme and 0 elsewhere; NaN in a group that holds one. That
 * is the gradient of maximum(x, the extreme), for a dy that is 1 or else the extreme's NaN. */
static nf_status mark_extremes(nf_backward_call *call, const nf_passage *passage,
                               const nf_tensor *kept, nf_tensor *marks)
{
    const nf_tensor *x = passage->x;
    const nf_shape groups = nf_shape_of(kept);
    const nf_shape values = nf_shape_of(x);
    nf_tensor extremes;
    nf_tensor ones;
    NF_TRY(nf_scratch_tensor(&call->plan, &call->temporary, NF_F32, &groups, x, &extremes));
    NF_TRY(nf_scratch_tensor(&call->plan, &call->temporary, NF_F32, &groups, x, &ones));
    NF_TRY(nf_scratch_tensor(&call->plan, &call->temporary, NF_F32, &values, x, marks));

    nf_step steps[] = {nf_without_effects(call->chain.steps[passage->start]), nf_store(&extremes),
                       nf_clamp(1, 1)};
    steps[0].flags |= NF_KEEP_AXES;
    NF_TRY(nf_emit_chain(call, x, steps, 3, &ones));
    const nf_step tie =
        steps[0].kind == NF_STEP_AMAX ? nf_maximum(&extremes) : nf_minimum(&extremes);
    return nf_emit_step_gradient(call, x, tie, &ones, marks);
}

/* dy times each value's share in its group's result. */
static nf_status emit_reduction(nf_backward_call *call, const nf_passage *passage)
{
    if (!passage->dx->wanted)
        return NF_OK;

    const nf_step *step = &call->chain.steps[passage->start];
    const nf_tensor dy = nf_with_kept_axes(&call->chain, passage->start, passage->dy);
    nf_axes axes;
    memcpy(&axes, &step->integers[NF_AXES_CODE], sizeof axes);
    nf_step steps[3] = {nf_softmax(axes), nf_mul(&dy)};
    if (step->kind == NF_STEP_LOGSUMEXP)
        return nf_emit_into(call, passage->x, steps, 2, passage->dx);

    nf_tensor marks;
    NF_TRY(mark_extremes(call, passage, &dy, &marks));
    steps[0] = nf_l1_normalize(axes, 0);
    return nf_emit_into(call, &marks, steps, 2, passage->dx);
}

/* Every gradient is a sum of nothing. */
static nf_status emit_empty(nf_backward_call *call, const nf_passage *passage)
{
    for (int role = 0; passage->start < passage->end && role < NF_STEP_TENSORS; role++) {
        nf_target target;
        NF_TRY(nf_find_target(call, passage->first, passage->start, role, &target));
        NF_TRY(nf_emit_zeros(call, &target));
    }
    return nf_emit_zeros(call, passage->dx);
}

nf_status nf_emit_unfused(nf_backward_call *call, const nf_passage *passage)
{
    const nf_chain *chain = &call->chain;
    if (passage->start < passage->end && chain->steps[passage->start].kind == NF_STEP_LINEAR)
        return emit_linear(call, passage);
    if (nf_is_empty(&chain->shapes[passage->start]) || nf_is_empty(&chain->shapes[passage->end]))
        return emit_empty(call, passage);
    if (nf_kind_of(&chain->steps[passage->end - 1])->category == NF_CATEGORY_POOL)
        return emit_pool(call, passage);
    return emit_reduction(call, passage);
}
