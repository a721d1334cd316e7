/* Lowers Linear and ConvTranspose2d: puts the value where a product can read it, and begins a
 * draft whose steps are the product's epilogue. */
#include "core/plan/lowering.h"

static nf_factor weight_factor(const nf_tensor *weight)
{
    nf_factor factor = {weight->data, (int64_t)weight->offset, weight->dtype, {0}};
    for (int axis = 0; axis < weight->rank; axis++)
        factor.stride[axis] = weight->shape[axis] > 1 ? weight->strides[axis] : 0;
    return factor;
}

static nf_status describe_linear(nf_lowering *state, const nf_tensor *weight, nf_product *product)
{
    if (!nf_draft_is_plain(state) || nf_row_axis(&state->draft) == NF_NO_AXIS)
        NF_TRY(nf_spill_as(state, nf_exact_dtype(state), NF_ROW_MAJOR));

    const nf_draft_view *x = &state->draft.views[NF_VIEW_X];
    const int64_t row_stride = x->stride[nf_row_axis(&state->draft)];
    *product = (nf_product){
        .kind = NF_PRODUCT_LINEAR,
        .linear = {.m = nf_multiply_sizes(NF_LAST_AXIS, state->draft.size),
                   .n = weight->shape[0],
                   .k = weight->shape[1]},
        .x = {x->data, x->offset, x->dtype, {row_stride, x->stride[NF_LAST_AXIS]}},
    };
    state->product_layout = NF_ROW_MAJOR;
    return NF_OK;
}

static bool is_channels_last(const nf_draft_view *x)
{
    const int64_t channel = nf_magnitude(x->stride[NF_PLACE_C]);
    const int64_t pixel = x->stride[NF_PLACE_W] ? x->stride[NF_PLACE_W] : x->stride[NF_PLACE_H];
    return channel != 0 && channel < nf_magnitude(pixel);
}

static nf_status describe_convolution(nf_lowering *state, const nf_step *step,
                                      const nf_shape *result, nf_product *product)
{
    if (!nf_draft_is_plain(state))
        NF_TRY(nf_spill_as(state, nf_exact_dtype(state), NF_LIKE_INPUT));

    const nf_tensor *weight = step->tensors[NF_WEIGHT];
    const nf_conv_options options = nf_conv_options_of(step);
    const nf_draft_view *x = &state->draft.views[NF_VIEW_X];
    *product = (nf_product){
        .kind = NF_PRODUCT_CONV_TRANSPOSE,
        .convolution = {.batch = state->draft.size[NF_PLACE_N],
                        .groups = options.groups,
                        .in_channels = weight->shape[0] / options.groups,
                        .out_channels = weight->shape[1]},
        .x = {x->data, x->offset, x->dtype, {0}},
    };
    for (int axis = 0; axis < 4; axis++)
        product->x.stride[axis] = x->stride[NF_PLACE_N + axis];

    nf_convolution_shape *shape = &product->convolution;
    for (int axis = 0; axis < 2; axis++) {
        shape->in_size[axis] = state->draft.size[NF_PLACE_H + axis];
        shape->out_size[axis] = result->size[result->rank - 2 + axis];
        shape->taps[axis] = weight->shape[2 + axis];
        shape->padding[axis] = options.padding[axis];
        /* One that has no effect may be huge, and would only cost a back end work. */
        shape->stride[axis] = shape->in_size[axis] > 1 ? options.stride[axis] : 1;
        shape->dilation[axis] = shape->taps[axis] > 1 ? options.dilation[axis] : 1;
    }
    state->product_layout = is_channels_last(x) ? NF_CHANNELS_LAST : NF_ROW_MAJOR;
    return NF_OK;
}

static nf_status begin_product(nf_lowering *state, const nf_step *step, const nf_shape *result)
{
    /* Until the value is spilled, the state may still hold the product before this one. */
    nf_product product;
    NF_TRY(step->kind == NF_STEP_LINEAR ? describe_linear(state, step->tensors[NF_WEIGHT], &product)
                                        : describe_convolution(state, step, result, &product));
    product.weight = weight_factor(step->tensors[NF_WEIGHT]);
    product.allow_tf32 = step->flags & NF_ALLOW_TF32;

    const int source = state->source;
    nf_begin_draft(state, result);
    state->source = source;
    state->product = product;
    state->has_product = true;
    return NF_OK;
}

nf_status nf_lower_product(nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    const nf_shape *result = &chain->shapes[index + 1];
    if (nf_is_empty(state->shape) || nf_is_empty(result)) {
        if (!nf_draft_is_plain(state))
            NF_TRY(nf_spill(state)); /* it may have outputs of its own */
        nf_begin_fill(state, result, 0);
    } else {
        NF_TRY(begin_product(state, step, result));
    }
    return nf_add_operand(state, NF_OP_ADD, 0, step->tensors[NF_BIAS], chain->weight_axes[index]);
}
