/* The constructors of steps. They check nothing: chain.c does, where it can report. */
#include "core/check/step_table.h"
#include "core/runtime/options.h"
#include "core/tensor/tensor.h"
#include "core/windows.h"

#include <math.h>
#include <string.h>

#define SELU_ALPHA 1.6732632423543772
#define SELU_SCALE 1.0507009873554805

static nf_step with_scalars(int kind, float a, float b)
{
    return (nf_step){.kind = kind, .scalars = {[NF_SCALAR_A] = a, [NF_SCALAR_B] = b}};
}

static nf_step plain(int kind)
{
    return (nf_step){.kind = kind};
}

static nf_step with_operand(int kind, const nf_tensor *operand)
{
    return (nf_step){.kind = kind, .tensors[NF_OPERAND] = operand};
}

static nf_step affine_norm(int kind, const nf_tensor *weight, const nf_tensor *bias, float eps)
{
    return (nf_step){
        .kind = kind, .scalars[NF_EPS] = eps, .tensors = {[NF_WEIGHT] = weight, [NF_BIAS] = bias}};
}

static nf_step over_axes(nf_step step, nf_axes axes)
{
    memcpy(&step.integers[NF_AXES_CODE], &axes, sizeof axes);
    return step;
}

static nf_step with_running(nf_step step, const nf_tensor *mean, const nf_tensor *var)
{
    step.tensors[NF_RUNNING_MEAN] = mean;
    step.tensors[NF_RUNNING_VAR] = var;
    return step;
}

static nf_step with_records(nf_step step, uint32_t flag, const nf_tensor *records)
{
    step.flags |= step.flags & NF_STATS_FLAGS ? NF_STATS_TWICE : flag;
    step.tensors[NF_RECORDS] = records;
    return step;
}

static nf_step reduction(int kind, nf_axes axes, float a, bool keep_axes)
{
    nf_step step = over_axes(with_scalars(kind, a, 0), axes);
    step.flags = keep_axes ? NF_KEEP_AXES : 0;
    return step;
}

static nf_step gate(int kind, nf_step activation, int axis, nf_half activated)
{
    nf_step step =
        with_scalars(kind, activation.scalars[NF_SCALAR_A], activation.scalars[NF_SCALAR_B]);
    step.flags = activation.flags;
    step.integers[NF_GATE_AXIS] = axis;
    step.integers[NF_GATE_HALF] = (int32_t)activated;
    step.integers[NF_GATE_ACTIVATION] = activation.kind;
    return step;
}

/* Constructors that follow from the table ------------------------------------------------------ */

#define DEFINE(name, parameters, step)                                                             \
    nf_step name parameters                                                                        \
    {                                                                                              \
        return step;                                                                               \
    }
#define DEFINE_NOTHING(name, kind) DEFINE(name, (void), plain(kind))
#define DEFINE_A(name, kind) DEFINE(name, (float a), with_scalars(kind, a, 0))
#define DEFINE_B(name, kind) DEFINE(name, (float b), with_scalars(kind, 0, b))
#define DEFINE_A_B(name, kind) DEFINE(name, (float a, float b), with_scalars(kind, a, b))
#define DEFINE_TENSOR(name, kind) DEFINE(name, (const nf_tensor *t), with_operand(kind, t))
#define DEFINE_AXES(name, kind) DEFINE(name, (nf_axes axes), over_axes(plain(kind), axes))
#define DEFINE_AXES_EPS(name, kind)                                                                \
    DEFINE(name, (nf_axes axes, float eps), over_axes(affine_norm(kind, NULL, NULL, eps), axes))
#define DEFINE_AXES_KEEP(name, kind)                                                               \
    DEFINE(name, (nf_axes axes, bool keep_axes), reduction(kind, axes, 0, keep_axes))
#define DEFINE_AXES_A_KEEP(name, kind)                                                             \
    DEFINE(name, (nf_axes axes, float a, bool keep_axes), reduction(kind, axes, a, keep_axes))
#define DEFINE_CUSTOM(name, kind)

#define CONSTRUCTOR(ID, name, parameters, category, tensors, lowers_to)                            \
    DEFINE_##parameters(nf_##name, NF_STEP_##ID)

NF_STEP_KINDS(CONSTRUCTOR)

/* Norms ---------------------------------------------------------------------------------------- */

nf_step nf_layer_norm(nf_axes axes, const nf_tensor *weight, const nf_tensor *bias, float eps)
{
    return over_axes(affine_norm(NF_STEP_LAYER_NORM, weight, bias, eps), axes);
}

nf_step nf_rms_norm(nf_axes axes, const nf_tensor *weight, float eps)
{
    return over_axes(affine_norm(NF_STEP_RMS_NORM, weight, NULL, eps), axes);
}

nf_step nf_group_norm(int groups, const nf_tensor *weight, const nf_tensor *bias, float eps)
{
    nf_step step = affine_norm(NF_STEP_GROUP_NORM, weight, bias, eps);
    step.integers[NF_GROUPS] = groups;
    return step;
}

nf_step nf_instance_norm(const nf_tensor *weight, const nf_tensor *bias, float eps)
{
    return affine_norm(NF_STEP_INSTANCE_NORM, weight, bias, eps);
}

nf_step nf_batch_norm(const nf_tensor *running_mean, const nf_tensor *running_var,
                      const nf_tensor *weight, const nf_tensor *bias, float eps)
{
    return with_running(affine_norm(NF_STEP_BATCH_NORM, weight, bias, eps), running_mean,
                        running_var);
}

nf_step nf_batch_norm_training(const nf_tensor *running_mean, const nf_tensor *running_var,
                               const nf_tensor *weight, const nf_tensor *bias, float momentum,
                               float eps)
{
    nf_step step = affine_norm(NF_STEP_BATCH_NORM_TRAINING, weight, bias, eps);
    step.scalars[NF_MOMENTUM] = momentum;
    return with_running(step, running_mean, running_var);
}

/* Statistics records --------------------------------------------------------------------------- */

nf_step nf_save_stats(nf_step norm, const nf_tensor *records)
{
    return with_records(norm, NF_SAVE_STATS, records);
}

nf_step nf_use_stats(nf_step norm, const nf_tensor *records)
{
    return with_records(norm, NF_USE_STATS, records);
}

nf_step nf_compute_stats(nf_step norm)
{
    return with_records(norm, NF_ONLY_STATS, NULL);
}

/* Products ------------------------------------------------------------------------------------- */

nf_step nf_linear(const nf_tensor *weight, const nf_tensor *bias)
{
    return (nf_step){.kind = NF_STEP_LINEAR, .tensors = {[NF_WEIGHT] = weight, [NF_BIAS] = bias}};
}

nf_step nf_conv_transpose2d(const nf_tensor *weight, const nf_tensor *bias,
                            const nf_conv_options *options)
{
    nf_step step = {.kind = NF_STEP_CONV_TRANSPOSE2D,
                    .tensors = {[NF_WEIGHT] = weight, [NF_BIAS] = bias}};
    nf_conv_options read;
    _Static_assert(sizeof read <= sizeof step.integers, "a step holds its options");
    if (!nf_try_read_options(options, &read, sizeof read))
        return step;

    read.size = sizeof read;
    read.groups = read.groups ? read.groups : 1;
    for (int axis = 0; axis < 2; axis++) {
        read.stride[axis] = read.stride[axis] ? read.stride[axis] : 1;
        read.dilation[axis] = read.dilation[axis] ? read.dilation[axis] : 1;
    }
    memcpy(&step.integers[NF_CONV_OPTIONS], &read, sizeof read);
    return step;
}

nf_step nf_allow_tf32(nf_step product)
{
    product.flags |= NF_ALLOW_TF32;
    return product;
}

/* Arithmetic ----------------------------------------------------------------------------------- */

nf_step nf_neg(void)
{
    return with_scalars(NF_STEP_NEG, 0, -1);
}

nf_step nf_cos(void)
{
    return with_scalars(NF_STEP_COS, 1, 0);
}

nf_step nf_mul_offset(float offset, const nf_tensor *weight)
{
    nf_step step = with_operand(NF_STEP_MUL_OFFSET, weight);
    step.scalars[NF_SCALAR_A] = offset;
    return step;
}

nf_step nf_modulate(const nf_tensor *scale, const nf_tensor *shift)
{
    return (nf_step){.kind = NF_STEP_MODULATE, .tensors = {[NF_WEIGHT] = scale, [NF_BIAS] = shift}};
}

nf_step nf_round(nf_dtype dtype)
{
    return (nf_step){.kind = NF_STEP_ROUND, .integers[NF_ROUND_DTYPE] = (int32_t)dtype};
}

/* Kept values ---------------------------------------------------------------------------------- */

nf_step nf_keep(int number)
{
    return (nf_step){.kind = NF_STEP_KEEP, .integers[NF_KEPT_NUMBER] = number};
}

const nf_tensor *nf_kept(int number)
{
#define ONE(n)                                                                                     \
    {                                                                                              \
        .rank = NF_RANK_OF_KEPT, .offset = (n)                                                     \
    }
#define FOUR(n) ONE(n), ONE((n) + 1), ONE((n) + 2), ONE((n) + 3)
    /* The last one stands for every number that is out of range. */
    static const nf_tensor kept[] = {FOUR(0), FOUR(4), FOUR(8), FOUR(12), ONE(NF_MAX_KEPT)};
#undef FOUR
#undef ONE
    _Static_assert(sizeof kept / sizeof *kept == NF_MAX_KEPT + 1, "each number has its tensor");
    return &kept[number >= 0 && number < NF_MAX_KEPT ? number : NF_MAX_KEPT];
}

/* Activations ---------------------------------------------------------------------------------- */

nf_step nf_elu(float alpha)
{
    return with_scalars(NF_STEP_ELU, alpha, 1);
}

nf_step nf_selu(void)
{
    return with_scalars(NF_STEP_SELU, (float)(SELU_SCALE * SELU_ALPHA), (float)SELU_SCALE);
}

/* Gates ---------------------------------------------------------------------------------------- */

nf_step nf_gate(nf_step activation, int axis, nf_half activated)
{
    return gate(NF_STEP_GATE, activation, axis, activated);
}

nf_step nf_glu(int axis)
{
    return gate(NF_STEP_GLU, nf_sigmoid(), axis, NF_SECOND_HALF);
}

nf_step nf_swiglu(int axis)
{
    return gate(NF_STEP_SWIGLU, nf_silu(), axis, NF_FIRST_HALF);
}

nf_step nf_geglu(int axis)
{
    return gate(NF_STEP_GEGLU, nf_gelu(), axis, NF_FIRST_HALF);
}

nf_step nf_reglu(int axis)
{
    return gate(NF_STEP_REGLU, nf_relu(), axis, NF_FIRST_HALF);
}

/* Selections ----------------------------------------------------------------------------------- */

static nf_step with_operand_and_a(int kind, const nf_tensor *operand, float a)
{
    return (nf_step){.kind = kind, .scalars[NF_SCALAR_A] = a, .tensors[NF_OPERAND] = operand};
}

nf_step nf_safe_softmax(nf_axes axes)
{
    return over_axes(affine_norm(NF_STEP_SAFE_SOFTMAX, NULL, NULL, 1), axes);
}

nf_step nf_masked_fill(const nf_tensor *mask, float value)
{
    return with_operand_and_a(NF_STEP_MASKED_FILL, mask, value);
}

nf_step nf_where(const nf_tensor *condition, const nf_tensor *other)
{
    return (nf_step){.kind = NF_STEP_WHERE,
                     .tensors = {[NF_OPERAND] = condition, [NF_OTHER] = other}};
}

nf_step nf_where_scalar(const nf_tensor *condition, float other)
{
    return with_operand_and_a(NF_STEP_WHERE_SCALAR, condition, other);
}

nf_step nf_causal_mask(int64_t offset, int64_t window, float value)
{
    nf_step step = with_scalars(NF_STEP_CAUSAL_MASK, value, 0);
    memcpy(&step.integers[NF_CAUSAL_OFFSET], &offset, sizeof offset);
    memcpy(&step.integers[NF_CAUSAL_WINDOW], &window, sizeof window);
    return step;
}

nf_step nf_dropout(float p, const nf_tensor *seed)
{
    return with_operand_and_a(NF_STEP_DROPOUT, seed, p);
}

static nf_step extreme(int kind, int axis, bool keep_axis, const nf_tensor *indices)
{
    nf_step step = reduction(kind, nf_axis(axis), 0, keep_axis);
    step.tensors[NF_OPERAND] = indices;
    return step;
}

nf_step nf_argmax(int axis, bool keep_axis)
{
    return extreme(NF_STEP_ARGMAX, axis, keep_axis, NULL);
}

nf_step nf_argmin(int axis, bool keep_axis)
{
    return extreme(NF_STEP_ARGMIN, axis, keep_axis, NULL);
}

nf_step nf_max(int axis, bool keep_axis, const nf_tensor *indices)
{
    return extreme(NF_STEP_MAX, axis, keep_axis, indices);
}

nf_step nf_min(int axis, bool keep_axis, const nf_tensor *indices)
{
    return extreme(NF_STEP_MIN, axis, keep_axis, indices);
}

/* Pooling -------------------------------------------------------------------------------------- */

static nf_step pool(int kind, int dimensions, const nf_pool_options *options)
{
    nf_pool_options read;
    if (!options || !nf_try_read_options(options, &read, sizeof read) || read.reserved)
        return with_scalars(kind, 0, NAN);

    nf_step step = with_scalars(kind, (float)read.divisor, (float)dimensions);
    step.flags =
        (read.ceil_mode ? NF_CEIL_MODE : 0) | (read.exclude_padding ? NF_EXCLUDE_PADDING : 0);
    for (int i = 0; i < NF_POOLED_AXES; i++) {
        step.integers[NF_POOL_KERNEL + i] = read.kernel[i];
        step.integers[NF_POOL_STRIDE + i] = read.stride[i] ? read.stride[i] : read.kernel[i];
        step.integers[NF_POOL_PADDING + i] = read.padding[i];
        step.integers[NF_POOL_DILATION + i] = read.dilation[i] ? read.dilation[i] : 1;
    }
    return step;
}

static nf_step adaptive_pool(int kind, int dimensions, const int32_t *sizes)
{
    nf_step step = with_scalars(kind, 0, sizes ? (float)dimensions : NAN);
    for (int i = 0; sizes && dimensions <= NF_POOLED_AXES && i < dimensions; i++)
        step.integers[NF_POOL_KERNEL + i] = sizes[i];
    return step;
}

nf_step nf_max_pool(int dimensions, const nf_pool_options *options)
{
    return pool(NF_STEP_MAX_POOL, dimensions, options);
}

nf_step nf_avg_pool(int dimensions, const nf_pool_options *options)
{
    return pool(NF_STEP_AVG_POOL, dimensions, options);
}

nf_step nf_adaptive_max_pool(int dimensions, const int32_t *sizes)
{
    return adaptive_pool(NF_STEP_ADAPTIVE_MAX_POOL, dimensions, sizes);
}

nf_step nf_adaptive_avg_pool(int dimensions, const int32_t *sizes)
{
    return adaptive_pool(NF_STEP_ADAPTIVE_AVG_POOL, dimensions, sizes);
}

/* Rotary embeddings, cross entropy and quantization -------------------------------------------- */

nf_step nf_rope(const nf_tensor *cos, const nf_tensor *sin, const nf_tensor *positions,
                nf_pairing pairing)
{
    return (nf_step){.kind = NF_STEP_ROPE,
                     .integers[NF_PAIRING] = (int32_t)pairing,
                     .tensors = {[NF_COS] = cos, [NF_SIN] = sin, [NF_INDICES] = positions}};
}

nf_step nf_rotate_half(nf_pairing pairing)
{
    return (nf_step){.kind = NF_STEP_ROTATE_HALF, .integers[NF_PAIRING] = (int32_t)pairing};
}

nf_step nf_cross_entropy(int axis, const nf_tensor *labels, const nf_tensor *weight,
                         nf_reduction reduction, int64_t ignore_index, float label_smoothing)
{
    nf_step step = over_axes(with_operand_and_a(NF_STEP_CROSS_ENTROPY, weight, label_smoothing),
                             nf_axis(axis));
    step.tensors[NF_INDICES] = labels;
    step.integers[NF_LOSS_REDUCTION] = (int32_t)reduction;
    memcpy(&step.integers[NF_IGNORE_INDEX], &ignore_index, sizeof ignore_index);
    return step;
}

nf_step nf_quantize(nf_dtype dtype, const nf_tensor *scale)
{
    nf_step step = with_operand(NF_STEP_QUANTIZE, scale);
    step.integers[NF_QUANTIZED_DTYPE] = (int32_t)dtype;
    return step;
}

nf_step nf_quantize_dynamic(nf_dtype dtype, int group, float floor, const nf_tensor *scales)
{
    nf_step step = with_operand_and_a(NF_STEP_QUANTIZE_DYNAMIC, scales, floor);
    step.integers[NF_QUANTIZED_DTYPE] = (int32_t)dtype;
    step.integers[NF_QUANTIZED_GROUP] = group;
    return step;
}
