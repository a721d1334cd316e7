/* The steps of a chain. Include <normfuse/normfuse.h>.
 *
 * Each step changes the running value v, in f32, and means what it means in PyTorch. Constructors
 * only fill in a struct: they keep the pointers they are given, and nf_run reports bad arguments.
 * A step may be used again while those nf_tensor structs live, and sees them as they are then.
 */
#ifndef NORMFUSE_STEPS_H
#define NORMFUSE_STEPS_H

#include <normfuse/tensor.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NF_MAX_STEPS 64
#define NF_MAX_KEPT 16

/* Copy it freely, but make it only with the functions below: the fields' meaning is private. */
typedef struct nf_step {
    int32_t kind;
    uint32_t flags;
    int32_t integers[12];
    float scalars[4];
    const nf_tensor *tensors[8];
    uint64_t reserved[3];
} nf_step;

/* Axes -----------------------------------------------------------------------------------------
 * A set of the value's axes. Negative axes count from the last; no axis may be named twice. */

typedef struct nf_axes {
    uint64_t code; /* private */
} nf_axes;

NF_API nf_axes nf_axis(int axis);
NF_API nf_axes nf_axis_range(int first, int last);       /* both included: (2, -1) is H and W */
NF_API nf_axes nf_axis_list(int count, const int *axes); /* with none, each value stands alone */
NF_API nf_axes nf_all_axes(void);

/* Norms ----------------------------------------------------------------------------------------
 * (v - mean) / sqrt(variance + eps) * weight + bias, with the biased variance. Any weight or bias
 * may be NULL. eps must be finite and not negative. */

/* Over `axes`. Weight and bias have the sizes of those axes. */
NF_API nf_step nf_layer_norm(nf_axes axes, const nf_tensor *weight, const nf_tensor *bias,
                             float eps);

/* v / sqrt(mean(v * v) + eps) * weight, over `axes`. The weight has the sizes of those axes. */
NF_API nf_step nf_rms_norm(nf_axes axes, const nf_tensor *weight, float eps);

/* Over each sample's `groups` runs of channels in (N, C, ...). Weight and bias are (C). */
NF_API nf_step nf_group_norm(int groups, const nf_tensor *weight, const nf_tensor *bias, float eps);

/* Over each plane of (N, C, L, ...), which must not be a single value. Weight and bias are (C). */
NF_API nf_step nf_instance_norm(const nf_tensor *weight, const nf_tensor *bias, float eps);

/* BatchNorm for inference on (N, C, ...), from running statistics. Every tensor is (C). */
NF_API nf_step nf_batch_norm(const nf_tensor *running_mean, const nf_tensor *running_var,
                             const nf_tensor *weight, const nf_tensor *bias, float eps);

/* BatchNorm for training, over each channel of (N, C, ...), which must not be a single value.
 * Unless both are NULL, the running statistics move in place to (1 - momentum) * old + momentum *
 * new, with the unbiased variance. An empty batch leaves them alone. Every tensor is (C). */
NF_API nf_step nf_batch_norm_training(const nf_tensor *running_mean, const nf_tensor *running_var,
                                      const nf_tensor *weight, const nf_tensor *bias,
                                      float momentum, float eps);

NF_API nf_step nf_l1_normalize(nf_axes axes, float eps); /* v / max(sum(abs(v)), eps) */
NF_API nf_step nf_l2_normalize(nf_axes axes, float eps); /* v / max(sqrt(sum(v * v)), eps) */
NF_API nf_step nf_softmax(nf_axes axes);
NF_API nf_step nf_log_softmax(nf_axes axes);

/* nf_softmax, but a group that is all -inf gives zeros, and no gradient, in place of NaN. */
NF_API nf_step nf_safe_softmax(nf_axes axes);

/* Statistics records ---------------------------------------------------------------------------
 * A tensor of records is f32 and contiguous, and its last axis of 4 holds an nf_stats. The axes
 * before it are the groups': those not normalized for LayerNorm and RMSNorm, (N, groups) for
 * GroupNorm, (N, C) for InstanceNorm, (C) for training BatchNorm. `norm` is one of those five.
 *
 * nf_save_stats also takes nf_softmax and nf_log_softmax. A record's `mean` is then the group's
 * largest value, and its `m2` the sum of exp(v - that). And it takes a max pooling, whose records
 * say where each window's maximum lies. They have the result's shape and any strides, and are f32,
 * or bf16 if a window has at most 256 values.
 *
 * It takes any reduction but nf_sum and nf_mean too, whose records have the axes that are not
 * reduced. They spare a GPU's nf_backward a read of x, and mean nothing outside the back end that
 * ran the chain: the CPU leaves them as they are. */

typedef struct nf_stats {
    float count;    /* values in the group; an empty group's record is all zero */
    float mean;     /* the mean is mean + mean_low; RMSNorm writes 0 to both */
    float mean_low; /* what `mean` lost in rounding */
    float m2;       /* the sum of squared deviations from the mean */
} nf_stats;

/* The norm, which also writes its records. nf_backward reads them. */
NF_API nf_step nf_save_stats(nf_step norm, const nf_tensor *records);

/* The norm, by these records instead of the value's own statistics. Training BatchNorm moves its
 * running statistics by them too, in each channel whose count is at least 2. */
NF_API nf_step nf_use_stats(nf_step norm, const nf_tensor *records);

/* The norm's records alone. It is the chain's last step, and y is the tensor of records. Running
 * statistics stay as they are. */
NF_API nf_step nf_compute_stats(nf_step norm);

/* Merges records along the first axis: x is (parts, ..., 4) and y is (..., 4), the records of all
 * parts' values together. It is the chain's only step. */
NF_API nf_step nf_merge_stats(void);

/* Reductions -----------------------------------------------------------------------------------
 * The axes are dropped, or stay with size 1. Over no values the sum is 0, the mean NaN, the
 * minimum +inf, and the maximum and logsumexp -inf. A result that keeps its axes broadcasts back
 * over its group: nf_keep(0), nf_amax(last, true), nf_reciprocal(), nf_mul(nf_kept(0)). */

NF_API nf_step nf_sum(nf_axes axes, bool keep_axes);
NF_API nf_step nf_mean(nf_axes axes, bool keep_axes);
NF_API nf_step nf_amax(nf_axes axes, bool keep_axes);
NF_API nf_step nf_amin(nf_axes axes, bool keep_axes);
NF_API nf_step nf_logsumexp(nf_axes axes, bool keep_axes);

/* sum((v - mean)^2) / max(count - correction, 0), and its square root. The correction is finite;
 * PyTorch's default is 1. Over no values both are NaN. */
NF_API nf_step nf_var(nf_axes axes, float correction, bool keep_axes);
NF_API nf_step nf_std(nf_axes axes, float correction, bool keep_axes);

/* sum(abs(v)^order)^(1 / order), for any order but 0 and NaN. INFINITY gives the largest magnitude,
 * or 0 over no values, and -INFINITY the smallest. */
NF_API nf_step nf_vector_norm(nf_axes axes, float order, bool keep_axes);

/* The position of the first extreme along `axis`, or of the first NaN. The axis has 1 to 2^24
 * values, so that f32 holds the result exactly. They have no backward. */
NF_API nf_step nf_argmax(int axis, bool keep_axis);
NF_API nf_step nf_argmin(int axis, bool keep_axis);

/* The value at that position, which alone gets the gradient. The position is written to `indices`,
 * which is NF_I32 or NF_I64 and has the result's shape, or is NULL. nf_backward reads it. */
NF_API nf_step nf_max(int axis, bool keep_axis, const nf_tensor *indices);
NF_API nf_step nf_min(int axis, bool keep_axis, const nf_tensor *indices);

/* Pooling --------------------------------------------------------------------------------------
 * Over the last 1, 2 or 3 `dimensions` of a value that has at most two axes before them. No output
 * may overlap a tensor that is read up to this step. */

/* Each array starts with the first pooled axis. A stride of 0 is the kernel's size, and a dilation
 * of 0 is 1. Padding is at most half of the kernel's size. */
typedef struct nf_pool_options {
    size_t size;
    int32_t kernel[3], stride[3], padding[3];
    int32_t dilation[3];     /* only for the maximum */
    int32_t ceil_mode;       /* a last window may overhang the padding */
    int32_t exclude_padding; /* from an average's count */
    int32_t divisor;         /* unless 0, in place of that count */
    int32_t reserved;
} nf_pool_options;

/* `options` and `sizes`, the result's, are read here and not kept. */
NF_API nf_step nf_max_pool(int dimensions, const nf_pool_options *options);
NF_API nf_step nf_avg_pool(int dimensions, const nf_pool_options *options);
NF_API nf_step nf_adaptive_max_pool(int dimensions, const int32_t *sizes);
NF_API nf_step nf_adaptive_avg_pool(int dimensions, const int32_t *sizes);

/* Products -------------------------------------------------------------------------------------
 * The sums are f32 whatever the dtypes. The bias may be NULL. No output of the call may overlap
 * the weight. Unlike the other steps, a product's bits may depend on the batch's size. */

/* v times the transposed weight, plus the bias: (..., in) gives (..., out). The weight is
 * (out, in) and the bias (out). */
NF_API nf_step nf_linear(const nf_tensor *weight, const nf_tensor *bias);

/* Each pair is (height, width). Zero means the default: 1 for stride, dilation and groups. */
typedef struct nf_conv_options {
    size_t size;
    int32_t stride[2], padding[2], output_padding[2], dilation[2];
    int64_t groups;
} nf_conv_options;

/* The transposed convolution of (N, in, H, W) or (in, H, W). The weight is (in, out / groups, kh,
 * kw) and the bias (out). `options` may be NULL, and is read here and not kept.
 *
 * If there is no padding and the next step is a sum or mean that takes in H and W, the convolution
 * is never computed: the result comes from the sum of each input plane. */
NF_API nf_step nf_conv_transpose2d(const nf_tensor *weight, const nf_tensor *bias,
                                   const nf_conv_options *options);

/* The product, free to round its f32 factors to 11 significant bits where that is faster. */
NF_API nf_step nf_allow_tf32(nf_step product);

/* Arithmetic -----------------------------------------------------------------------------------
 * The value and the operand broadcast against each other by NumPy's rules. */

NF_API nf_step nf_add(const nf_tensor *operand);
NF_API nf_step nf_sub(const nf_tensor *operand); /* v - operand */
NF_API nf_step nf_mul(const nf_tensor *operand);
NF_API nf_step nf_div(const nf_tensor *operand);     /* v / operand */
NF_API nf_step nf_minimum(const nf_tensor *operand); /* NaN if either is */
NF_API nf_step nf_maximum(const nf_tensor *operand); /* NaN if either is */
NF_API nf_step nf_add_scalar(float operand);
NF_API nf_step nf_sub_scalar(float operand);
NF_API nf_step nf_mul_scalar(float operand);
NF_API nf_step nf_div_scalar(float operand);
NF_API nf_step nf_minimum_scalar(float operand);
NF_API nf_step nf_maximum_scalar(float operand);
NF_API nf_step nf_neg(void);
NF_API nf_step nf_exp(void);
NF_API nf_step nf_abs(void);
NF_API nf_step nf_square(void);
NF_API nf_step nf_sqrt(void);
NF_API nf_step nf_rsqrt(void); /* 1 / sqrt(v) */
NF_API nf_step nf_reciprocal(void);
NF_API nf_step nf_log(void);
NF_API nf_step nf_log1p(void); /* log(1 + v), accurate near 0 */
NF_API nf_step nf_erf(void);
NF_API nf_step nf_sin(void); /* in radians, accurate for any size */
NF_API nf_step nf_cos(void);

/* v to a finite power. A negative v gives NaN unless the exponent is an integer. */
NF_API nf_step nf_pow(float exponent);

/* v * (offset + weight), as in Gemma's RMSNorm. */
NF_API nf_step nf_mul_offset(float offset, const nf_tensor *weight);

/* v * (1 + scale) + shift, as in adaLN. Either may be NULL. */
NF_API nf_step nf_modulate(const nf_tensor *scale, const nf_tensor *shift);

/* Rounds the value to the nearest number of a floating `dtype`, ties to even. */
NF_API nf_step nf_round(nf_dtype dtype);

/* Writes the value to `target`, which has its shape, and passes on what was stored: the value
 * rounded to the target's dtype, if that is a floating one. A later step that reads `target` gets
 * what it held before the call. To use the stored value again, keep it. */
NF_API nf_step nf_store(const nf_tensor *target);

/* Kept values ----------------------------------------------------------------------------------
 * With these a chain can say any graph. x * sigmoid(1.702 * x) is:
 *
 *     nf_keep(0), nf_mul_scalar(1.702f), nf_sigmoid(), nf_mul(nf_kept(0))
 */

/* Remembers the value, in f32, under a number below NF_MAX_KEPT, in place of any earlier one. */
NF_API nf_step nf_keep(int number);

/* Stands for the value that was last kept under `number`, before the step that takes it. It can be
 * any operand, weight or bias but a product's, and nothing else. The pointer is valid for ever. */
NF_API const nf_tensor *nf_kept(int number);

/* Drops the value, and goes on from `source`: a tensor of any shape, or a kept value. */
NF_API nf_step nf_load(const nf_tensor *source);

/* Activations ---------------------------------------------------------------------------------- */

NF_API nf_step nf_relu(void);
NF_API nf_step nf_leaky_relu(float negative_slope); /* PyTorch's default is 0.01 */
/* A weight of rank 1 is (1), or (C) along axis 1. Any other broadcasts to the value's shape. */
NF_API nf_step nf_prelu(const nf_tensor *weight);
NF_API nf_step nf_clamp(float min, float max); /* infinite for no limit; not NaN */
/* nf_clamp, but with no gradient at the limits themselves, and min must not exceed max. ReLU6 is
 * nf_hardtanh(0, 6). */
NF_API nf_step nf_hardtanh(float min, float max);
NF_API nf_step nf_elu(float alpha); /* PyTorch's default is 1 */
NF_API nf_step nf_selu(void);
NF_API nf_step nf_sigmoid(void);
NF_API nf_step nf_tanh(void);
NF_API nf_step nf_gelu(void);      /* by erf */
NF_API nf_step nf_gelu_tanh(void); /* the tanh approximation */
NF_API nf_step nf_silu(void);
NF_API nf_step nf_mish(void);
NF_API nf_step nf_softplus(float beta, float threshold); /* PyTorch's are 1 and 20; beta not 0 */
NF_API nf_step nf_softsign(void);
NF_API nf_step nf_hardsigmoid(void);
NF_API nf_step nf_hardswish(void);

/* Gates ----------------------------------------------------------------------------------------
 * These cut the value into halves a and b along `axis`, whose size must be even, and give one
 * half's shape. A gate of two tensors is the activation followed by nf_mul. */

typedef enum nf_half { NF_FIRST_HALF = 1, NF_SECOND_HALF = 2 } nf_half;

/* activation(the `activated` half) * the other half, for any activation above but PReLU. */
NF_API nf_step nf_gate(nf_step activation, int axis, nf_half activated);

NF_API nf_step nf_glu(int axis);    /* a * sigmoid(b), as in PyTorch */
NF_API nf_step nf_swiglu(int axis); /* silu(a) * b, as in Llama's fused gate and up projection */
NF_API nf_step nf_geglu(int axis);  /* gelu(a) * b */
NF_API nf_step nf_reglu(int axis);  /* relu(a) * b */

/* Masks ----------------------------------------------------------------------------------------
 * These select, so a NaN that is masked has no effect. A mask or condition is NF_BOOL, or a kept
 * value that is true where it is not 0. It broadcasts as an operand does. */

NF_API nf_step nf_masked_fill(const nf_tensor *mask, float value);           /* mask ? value : v */
NF_API nf_step nf_where(const nf_tensor *condition, const nf_tensor *other); /* v if true */
NF_API nf_step nf_where_scalar(const nf_tensor *condition, float other);

/* On (..., queries, keys): query i sees the keys up to i + offset, and all others become `value`.
 * Unless `window` is 0, it sees only the last so many of those. */
NF_API nf_step nf_causal_mask(int64_t offset, int64_t window, float value);

/* Multiplies a share p of the values by 0, and the others by 1 / (1 - p). `seed` is one NF_I64,
 * which is read on the device. With it, a value's row-major position alone decides, in any layout
 * and on any back end: see docs/operators.md. Give each dropout a seed of its own, and nf_backward
 * the same one. */
NF_API nf_step nf_dropout(float p, const nf_tensor *seed);

/* Rotary embeddings ----------------------------------------------------------------------------
 * These turn pairs (a, b) along the last axis. The axis may have 1024 values, and on a GPU often
 * more. */

typedef enum nf_pairing {
    NF_HALVES = 1,     /* value i and value i + half of the rotated width, as in Llama */
    NF_INTERLEAVED = 2 /* neighbours, as in GPT-J */
} nf_pairing;

/* Pair i becomes (a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]). The tables have one shape,
 * whose last axis is half the rotated width; values past that width stay as they are. Their other
 * axes broadcast to the value's. Or else they are (rows, half), and `positions`, which is NF_I32 or
 * NF_I64 and broadcasts to the value's shape without its last axis, chooses the rows. A position
 * out of range is an error on the CPU, and gives NaN elsewhere. The tables get no gradient. */
NF_API nf_step nf_rope(const nf_tensor *cos, const nf_tensor *sin, const nf_tensor *positions,
                       nf_pairing pairing);

/* Every pair becomes (-b, a). The last axis is even. */
NF_API nf_step nf_rotate_half(nf_pairing pairing);

/* Cross entropy -------------------------------------------------------------------------------- */

typedef enum nf_reduction { NF_NO_REDUCTION = 1, NF_MEAN = 2, NF_SUM = 3 } nf_reduction;

/* The chain's last step. The value is the logits, with at most 2^24 classes along `axis`. `labels`
 * is NF_I32 or NF_I64, and has the other axes. `weight` is (classes) or NULL, and gets no gradient.
 * PyTorch's defaults are NF_MEAN, -100 and 0. Any other label out of range is an error on the CPU,
 * and gives NaN elsewhere.
 *
 * With nf_save_stats, whose records have the labels' axes, nf_backward reads the logits only once.
 * A record's `mean` is then the largest logit, and its `m2` the sum of exp(logit - that). If x's is
 * the only gradient and the steps before are activations or scalar steps, it may be x itself. */
NF_API nf_step nf_cross_entropy(int axis, const nf_tensor *labels, const nf_tensor *weight,
                                nf_reduction reduction, int64_t ignore_index,
                                float label_smoothing);

/* Quantization ---------------------------------------------------------------------------------
 * The chain's last step, without a backward. y has `dtype`, whose limit qmax is 127 for NF_I8, 448
 * for NF_F8_E4M3 and 57344 for NF_F8_E5M2. It gets v / scale within -qmax and qmax, with ties to
 * even. A NaN stays one, or in NF_I8 becomes -128. */

NF_API nf_step nf_quantize(nf_dtype dtype, const nf_tensor *scale); /* which broadcasts to v */

/* Each `group` values along the last axis, or for 0 all of them, have the scale
 * max(amax(abs(v)) / qmax, floor), which is NaN if one of them is. It is written to `scales`, whose
 * shape is the value's with the count of groups last. `floor` is positive and finite, and is raised
 * to what the scales' dtype holds. */
NF_API nf_step nf_quantize_dynamic(nf_dtype dtype, int group, float floor, const nf_tensor *scales);

#ifdef __cplusplus
}
#endif

#endif
