/* Checks the arguments of Linear and ConvTranspose2d, and works out the shapes that they give. */
#include "core/check/chain.h"

#include <inttypes.h>
#include <string.h>

static nf_short_text shape_text(const nf_tensor *tensor)
{
    return nf_sizes_text(tensor->rank, tensor->shape);
}

static nf_status check_linear(const nf_tensor *weight, nf_shape *value)
{
    if (value->rank == 0)
        return nf_fail(NF_ERROR_INVALID, "the value has shape (); its rank must be at least 1");
    int64_t *features = &value->size[value->rank - 1];
    if (weight->rank != 2 || weight->shape[1] != *features)
        return nf_fail(NF_ERROR_INVALID,
                       "weight has shape %s; it must be (out, %" PRId64 "), for the value's %s",
                       shape_text(weight).text, *features,
                       nf_sizes_text(value->rank, value->size).text);
    *features = weight->shape[0];
    return NF_OK;
}

nf_conv_options nf_conv_options_of(const nf_step *step)
{
    nf_conv_options options;
    memcpy(&options, &step->integers[NF_CONV_OPTIONS], sizeof options);
    return options;
}

static nf_status check_pair(const char *name, const int32_t *pair, int least)
{
    if (pair[0] < least || pair[1] < least)
        return nf_fail(NF_ERROR_INVALID, "%s is (%d, %d); neither may be negative", name, pair[0],
                       pair[1]);
    return NF_OK;
}

static nf_status check_options(const nf_conv_options *options)
{
    if (options->size != sizeof *options)
        return nf_fail(NF_ERROR_INVALID,
                       "options->size must be the struct's sizeof, and any bytes after the %zu "
                       "that normfuse %s knows must be zero",
                       sizeof *options, nf_version());
    NF_TRY(check_pair("stride", options->stride, 1));
    NF_TRY(check_pair("padding", options->padding, 0));
    NF_TRY(check_pair("output_padding", options->output_padding, 0));
    NF_TRY(check_pair("dilation", options->dilation, 1));

    const int32_t *extra = options->output_padding;
    for (int axis = 0; axis < 2; axis++) {
        if (extra[axis] >= options->stride[axis] && extra[axis] >= options->dilation[axis])
            return nf_fail(NF_ERROR_INVALID,
                           "output_padding is (%d, %d); it must be less than the stride (%d, %d) "
                           "or the dilation (%d, %d)",
                           extra[0], extra[1], options->stride[0], options->stride[1],
                           options->dilation[0], options->dilation[1]);
    }
    return NF_OK;
}

/* Changes the input's height or width to the output's. */
static nf_status spread(const nf_conv_options *options, int axis, int64_t taps, int64_t *size)
{
    const char *name = axis == 0 ? "height" : "width";
    if (*size == 0 || taps == 0)
        return nf_fail(NF_ERROR_INVALID, "the %s's %s is 0; it must be at least 1",
                       taps ? "value" : "weight", name);
    if (*size > NF_MAX_EXTENT / options->stride[axis] ||
        taps > NF_MAX_EXTENT / options->dilation[axis])
        return nf_fail(NF_ERROR_INVALID, "the result's %s overflows 2^60", name);

    *size = (*size - 1) * options->stride[axis] + (taps - 1) * options->dilation[axis] + 1 +
            options->output_padding[axis] - 2 * (int64_t)options->padding[axis];
    if (*size < 1)
        return nf_fail(NF_ERROR_INVALID,
                       "padding %d leaves the result a %s of %" PRId64 "; it must be at least 1",
                       options->padding[axis], name, *size);
    return NF_OK;
}

static nf_status check_convolution(const nf_step *step, nf_shape *value)
{
    const nf_tensor *weight = step->tensors[NF_WEIGHT];
    const nf_conv_options options = nf_conv_options_of(step);
    NF_TRY(check_options(&options));
    if (value->rank != 3 && value->rank != 4)
        return nf_fail(NF_ERROR_INVALID,
                       "the value has shape %s; it must be (N, C, H, W) or (C, H, W)",
                       nf_sizes_text(value->rank, value->size).text);

    int64_t *image = &value->size[value->rank - 3];
    if (weight->rank != 4 || weight->shape[0] != image[0])
        return nf_fail(NF_ERROR_INVALID,
                       "weight has shape %s; it must be (%" PRId64
                       ", out / groups, kh, kw), for the value's %s",
                       shape_text(weight).text, image[0],
                       nf_sizes_text(value->rank, value->size).text);
    if (options.groups < 1 || image[0] % options.groups != 0)
        return nf_fail(NF_ERROR_INVALID,
                       "groups is %" PRId64 "; it must be positive and divide the %" PRId64
                       " channels",
                       options.groups, image[0]);
    if (__builtin_mul_overflow(weight->shape[1], options.groups, &image[0]))
        return nf_fail(NF_ERROR_INVALID, "the result's channels overflow 2^60");
    NF_TRY(spread(&options, 0, weight->shape[2], &image[1]));
    return spread(&options, 1, weight->shape[3], &image[2]);
}

nf_status nf_check_product(const nf_step *step, nf_shape *value, unsigned *bias_axes)
{
    const bool is_linear = step->kind == NF_STEP_LINEAR;
    NF_TRY(is_linear ? check_linear(step->tensors[NF_WEIGHT], value)
                     : check_convolution(step, value));

    const nf_tensor *bias = step->tensors[NF_BIAS];
    const int axis = value->rank - (is_linear ? 1 : 3);
    const int64_t outputs = value->size[axis];
    *bias_axes = 1U << axis;
    if (bias && (bias->rank != 1 || bias->shape[0] != outputs))
        return nf_fail(NF_ERROR_INVALID, "bias has shape %s; it must be (%" PRId64 "), the %s",
                       shape_text(bias).text, outputs,
                       is_linear ? "output features" : "output channels");
    return nf_named("the result", nf_check_sizes(value->rank, value->size));
}
