/* The kinds of step, and what the fields of an nf_step mean. */
#ifndef NF_CORE_CHECK_STEP_TABLE_H
#define NF_CORE_CHECK_STEP_TABLE_H

#include "core/ops.h"

#include <normfuse/normfuse.h>

#include <string.h>

/* Steps of one category are checked and lowered alike. */
typedef enum nf_category {
    NF_CATEGORY_ACTIVATION, /* one operation with the step's scalars; a gate may use it */
    NF_CATEGORY_SCALAR,     /* likewise, but no gate may */
    NF_CATEGORY_OPERAND,    /* one operation with a tensor that broadcasts */
    NF_CATEGORY_MODULATE,
    NF_CATEGORY_PRELU,
    NF_CATEGORY_ROUND,
    NF_CATEGORY_STORE,
    NF_CATEGORY_KEEP,
    NF_CATEGORY_LOAD,
    NF_CATEGORY_GATE,
    NF_CATEGORY_AXIS_NORM, /* a statistic over the step's axes, then weight and bias */
    NF_CATEGORY_GROUP_NORM,
    NF_CATEGORY_INSTANCE_NORM,
    NF_CATEGORY_BATCH_NORM,
    NF_CATEGORY_ROTATION,
    NF_CATEGORY_FROZEN_NORM, /* pointwise, from running statistics */
    NF_CATEGORY_REDUCTION,
    NF_CATEGORY_MERGE,
    NF_CATEGORY_PRODUCT,
    NF_CATEGORY_POOL,
    NF_CATEGORY_DROP,

    /* The composite steps, which core/expand/ spells in the others. */
    NF_CATEGORY_WHERE,
    NF_CATEGORY_CAUSAL_MASK,
    NF_CATEGORY_DROPOUT,
    NF_CATEGORY_EXTREME, /* its position, or the value there */
    NF_CATEGORY_CROSS_ENTROPY,
    NF_CATEGORY_QUANTIZE
} nf_category;

/* X(ID, name, parameters, category, its tensors' roles in step_table.c, the nf_op or nf_statistic
 * that it lowers to). New rows go last, so that a kind keeps its number.
 *
 * The constructor nf_<name> and the Python extension's call of it follow from `parameters`:
 *
 *     NOTHING     ()
 *     A, B, A_B   (a), (b) or (a, b): the scalars of the formula in ops.h
 *     TENSOR      (tensor)
 *     AXES        (axes)
 *     AXES_EPS    (axes, eps)
 *     AXES_KEEP   (axes, keep_axes)
 *     AXES_A_KEEP (axes, a, keep_axes)
 *     CUSTOM      anything else, written out in steps.c and in python/extension/steps.c */
#define NF_STEP_KINDS(X)                                                                           \
    X(LAYER_NORM, layer_norm, CUSTOM, AXIS_NORM, affine, NF_STAT_MOMENTS)                          \
    X(RMS_NORM, rms_norm, CUSTOM, AXIS_NORM, weighted, NF_STAT_RMS)                                \
    X(GROUP_NORM, group_norm, CUSTOM, GROUP_NORM, affine, NF_STAT_MOMENTS)                         \
    X(INSTANCE_NORM, instance_norm, CUSTOM, INSTANCE_NORM, affine, NF_STAT_MOMENTS)                \
    X(BATCH_NORM, batch_norm, CUSTOM, FROZEN_NORM, frozen, 0)                                      \
    X(BATCH_NORM_TRAINING, batch_norm_training, CUSTOM, BATCH_NORM, running, NF_STAT_MOMENTS)      \
    X(L1_NORMALIZE, l1_normalize, AXES_EPS, AXIS_NORM, none, NF_STAT_L1)                           \
    X(L2_NORMALIZE, l2_normalize, AXES_EPS, AXIS_NORM, none, NF_STAT_L2)                           \
    X(SOFTMAX, softmax, AXES, AXIS_NORM, recorded, NF_STAT_SOFTMAX)                                \
    X(LOG_SOFTMAX, log_softmax, AXES, AXIS_NORM, recorded, NF_STAT_LOG_SOFTMAX)                    \
    X(MERGE_STATS, merge_stats, NOTHING, MERGE, none, NF_STAT_MERGE)                               \
    X(SUM, sum, AXES_KEEP, REDUCTION, none, NF_STAT_SUM)                                           \
    X(MEAN, mean, AXES_KEEP, REDUCTION, none, NF_STAT_MEAN)                                        \
    X(AMAX, amax, AXES_KEEP, REDUCTION, recorded, NF_STAT_MAX)                                     \
    X(AMIN, amin, AXES_KEEP, REDUCTION, recorded, NF_STAT_MIN)                                     \
    X(LOGSUMEXP, logsumexp, AXES_KEEP, REDUCTION, recorded, NF_STAT_LOGSUMEXP)                     \
    X(ADD, add, TENSOR, OPERAND, operand, NF_OP_ADD)                                               \
    X(SUB, sub, TENSOR, OPERAND, operand, NF_OP_SUB)                                               \
    X(MUL, mul, TENSOR, OPERAND, operand, NF_OP_MUL)                                               \
    X(DIV, div, TENSOR, OPERAND, operand, NF_OP_DIV)                                               \
    X(MINIMUM, minimum, TENSOR, OPERAND, operand, NF_OP_MINIMUM)                                   \
    X(MAXIMUM, maximum, TENSOR, OPERAND, operand, NF_OP_MAXIMUM)                                   \
    X(ADD_SCALAR, add_scalar, B, SCALAR, none, NF_OP_ADD)                                          \
    X(SUB_SCALAR, sub_scalar, B, SCALAR, none, NF_OP_SUB)                                          \
    X(MUL_SCALAR, mul_scalar, B, SCALAR, none, NF_OP_MUL)                                          \
    X(DIV_SCALAR, div_scalar, B, SCALAR, none, NF_OP_DIV)                                          \
    X(MINIMUM_SCALAR, minimum_scalar, B, SCALAR, none, NF_OP_MINIMUM)                              \
    X(MAXIMUM_SCALAR, maximum_scalar, B, SCALAR, none, NF_OP_MAXIMUM)                              \
    X(NEG, neg, CUSTOM, SCALAR, none, NF_OP_MUL)                                                   \
    X(EXP, exp, NOTHING, SCALAR, none, NF_OP_EXP)                                                  \
    X(MUL_OFFSET, mul_offset, CUSTOM, OPERAND, weight, NF_OP_MUL_OFFSET)                           \
    X(MODULATE, modulate, CUSTOM, MODULATE, modulation, 0)                                         \
    X(ROUND, round, CUSTOM, ROUND, none, 0)                                                        \
    X(STORE, store, TENSOR, STORE, target, NF_OP_STORE)                                            \
    X(RELU, relu, NOTHING, ACTIVATION, none, NF_OP_RELU)                                           \
    X(LEAKY_RELU, leaky_relu, B, ACTIVATION, none, NF_OP_PRELU)                                    \
    X(PRELU, prelu, TENSOR, PRELU, weight, NF_OP_PRELU)                                            \
    X(CLAMP, clamp, A_B, ACTIVATION, none, NF_OP_CLAMP)                                            \
    X(ELU, elu, CUSTOM, ACTIVATION, none, NF_OP_ELU)                                               \
    X(SELU, selu, CUSTOM, ACTIVATION, none, NF_OP_ELU)                                             \
    X(SIGMOID, sigmoid, NOTHING, ACTIVATION, none, NF_OP_SIGMOID)                                  \
    X(TANH, tanh, NOTHING, ACTIVATION, none, NF_OP_TANH)                                           \
    X(GELU, gelu, NOTHING, ACTIVATION, none, NF_OP_GELU)                                           \
    X(GELU_TANH, gelu_tanh, NOTHING, ACTIVATION, none, NF_OP_GELU_TANH)                            \
    X(SILU, silu, NOTHING, ACTIVATION, none, NF_OP_SILU)                                           \
    X(MISH, mish, NOTHING, ACTIVATION, none, NF_OP_MISH)                                           \
    X(SOFTPLUS, softplus, A_B, ACTIVATION, none, NF_OP_SOFTPLUS)                                   \
    X(SOFTSIGN, softsign, NOTHING, ACTIVATION, none, NF_OP_SOFTSIGN)                               \
    X(HARDSIGMOID, hardsigmoid, NOTHING, ACTIVATION, none, NF_OP_HARDSIGMOID)                      \
    X(HARDSWISH, hardswish, NOTHING, ACTIVATION, none, NF_OP_HARDSWISH)                            \
    X(GATE, gate, CUSTOM, GATE, none, 0)                                                           \
    X(GLU, glu, CUSTOM, GATE, none, 0)                                                             \
    X(SWIGLU, swiglu, CUSTOM, GATE, none, 0)                                                       \
    X(GEGLU, geglu, CUSTOM, GATE, none, 0)                                                         \
    X(REGLU, reglu, CUSTOM, GATE, none, 0)                                                         \
    X(LINEAR, linear, CUSTOM, PRODUCT, factors, 0)                                                 \
    X(CONV_TRANSPOSE2D, conv_transpose2d, CUSTOM, PRODUCT, factors, 0)                             \
    X(HARDTANH, hardtanh, A_B, ACTIVATION, none, NF_OP_CLAMP)                                      \
    X(ABS, abs, NOTHING, SCALAR, none, NF_OP_ABS)                                                  \
    X(SQUARE, square, NOTHING, SCALAR, none, NF_OP_SQUARE)                                         \
    X(SQRT, sqrt, NOTHING, SCALAR, none, NF_OP_SQRT)                                               \
    X(RSQRT, rsqrt, NOTHING, SCALAR, none, NF_OP_RSQRT)                                            \
    X(RECIPROCAL, reciprocal, NOTHING, SCALAR, none, NF_OP_RECIPROCAL)                             \
    X(LOG, log, NOTHING, SCALAR, none, NF_OP_LOG)                                                  \
    X(LOG1P, log1p, NOTHING, SCALAR, none, NF_OP_LOG1P)                                            \
    X(ERF, erf, NOTHING, SCALAR, none, NF_OP_ERF)                                                  \
    X(POW, pow, A, SCALAR, none, NF_OP_POW)                                                        \
    X(VAR, var, AXES_A_KEEP, REDUCTION, recorded, NF_STAT_VARIANCE)                                \
    X(STD, std, AXES_A_KEEP, REDUCTION, recorded, NF_STAT_VARIANCE)                                \
    X(VECTOR_NORM, vector_norm, AXES_A_KEEP, REDUCTION, recorded, NF_STAT_SUM)                     \
    X(KEEP, keep, CUSTOM, KEEP, none, NF_OP_KEEP)                                                  \
    X(LOAD, load, TENSOR, LOAD, source, NF_OP_LOAD)                                                \
    X(SAFE_SOFTMAX, safe_softmax, CUSTOM, AXIS_NORM, none, NF_STAT_SOFTMAX)                        \
    X(MASKED_FILL, masked_fill, CUSTOM, OPERAND, mask, NF_OP_FILL_WHERE)                           \
    X(WHERE, where, CUSTOM, WHERE, choice, 0)                                                      \
    X(WHERE_SCALAR, where_scalar, CUSTOM, OPERAND, condition, NF_OP_FILL_UNLESS)                   \
    X(CAUSAL_MASK, causal_mask, CUSTOM, CAUSAL_MASK, none, 0)                                      \
    X(DROPOUT, dropout, CUSTOM, DROPOUT, seed, 0)                                                  \
    X(ROPE, rope, CUSTOM, ROTATION, tables, 0)                                                     \
    X(ROTATE_HALF, rotate_half, CUSTOM, ROTATION, none, 0)                                         \
    X(ARGMAX, argmax, CUSTOM, EXTREME, none, NF_STAT_MAX)                                          \
    X(ARGMIN, argmin, CUSTOM, EXTREME, none, NF_STAT_MIN)                                          \
    X(MAX, max, CUSTOM, EXTREME, indices, NF_STAT_MAX)                                             \
    X(MIN, min, CUSTOM, EXTREME, indices, NF_STAT_MIN)                                             \
    X(MAX_POOL, max_pool, CUSTOM, POOL, winners, NF_STAT_MAX)                                      \
    X(AVG_POOL, avg_pool, CUSTOM, POOL, none, NF_STAT_MEAN)                                        \
    X(ADAPTIVE_MAX_POOL, adaptive_max_pool, CUSTOM, POOL, winners, NF_STAT_MAX)                    \
    X(ADAPTIVE_AVG_POOL, adaptive_avg_pool, CUSTOM, POOL, none, NF_STAT_MEAN)                      \
    X(CROSS_ENTROPY, cross_entropy, CUSTOM, CROSS_ENTROPY, labelled, 0)                            \
    X(QUANTIZE, quantize, CUSTOM, QUANTIZE, scale, 0)                                              \
    X(QUANTIZE_DYNAMIC, quantize_dynamic, CUSTOM, QUANTIZE, scales, 0)                             \
    X(SIN, sin, NOTHING, SCALAR, none, NF_OP_SIN)                                                  \
    X(COS, cos, CUSTOM, SCALAR, none, NF_OP_SIN)

/* Kinds that only the core's own chains have. Their tensors are not checked. */
#define NF_OWN_STEP_KINDS(X)                                                                       \
    X(FILL_NEGATIVE, fill_negative, CUSTOM, OPERAND, operand, NF_OP_FILL_NEGATIVE)                 \
    X(MISS, miss, CUSTOM, OPERAND, operand, NF_OP_MISS)                                            \
    X(LOOKUP, lookup, CUSTOM, OPERAND, operand, NF_OP_LOOKUP)                                      \
    X(DROP, drop, CUSTOM, DROP, drawn, NF_OP_DROP)                                                 \
    X(MEASURE_LOGITS, measure_logits, CUSTOM, AXIS_NORM, weighted, NF_STAT_LOG_SOFTMAX)

#define NF_STEP_ENUMERATOR(ID, name, parameters, category, tensors, lowers_to) NF_STEP_##ID,
enum { NF_STEP_ZEROED, NF_STEP_KINDS(NF_STEP_ENUMERATOR) NF_STEP_KIND_COUNT };
enum {
    NF_LAST_PUBLIC_KIND = NF_STEP_KIND_COUNT - 1,
    NF_OWN_STEP_KINDS(NF_STEP_ENUMERATOR) NF_ALL_KINDS
};

/* nf_step.tensors. A step's only tensor is the first. */
enum {
    NF_OPERAND = 0,
    NF_WEIGHT = 0,
    NF_BIAS,
    NF_RUNNING_MEAN,
    NF_RUNNING_VAR,
    NF_RECORDS,
    NF_STEP_TENSORS,
    NF_COS = 0,
    NF_SIN = 1,
    NF_OTHER = 1,  /* of a where */
    NF_DRAWN = 1,  /* what a drop compares, after its seed */
    NF_INDICES = 2 /* positions or labels */
};

/* nf_step.scalars: those of ops.h's formulas, or a norm's. */
enum {
    NF_SCALAR_A = 0,
    NF_SCALAR_B = 1,
    NF_EPS = 0,
    NF_MOMENTUM = 1,
    /* A pooling's integers are full. Its dimensions are NaN if its options could not be read. */
    NF_POOL_DIVISOR = 0,
    NF_POOL_DIMENSIONS = 1
};

/* nf_step.integers */
enum {
    NF_AXES_CODE = 0, /* and 1 */
    NF_GROUPS = 2,
    NF_ROUND_DTYPE = 0,
    NF_KEPT_NUMBER = 0,
    NF_GATE_AXIS = 0,
    NF_GATE_HALF = 1,
    NF_GATE_ACTIVATION = 2, /* a kind, whose scalars the gate has */
    NF_PAIRING = 0,
    NF_PITCH = 0, /* of a lookup */
    NF_CAUSAL_OFFSET = 0,
    NF_CAUSAL_WINDOW = 2,
    NF_IGNORE_INDEX = 2, /* these take two each */
    NF_LOSS_REDUCTION = 4,
    NF_QUANTIZED_DTYPE = 0,
    NF_QUANTIZED_GROUP = 1,
    NF_POOL_KERNEL = 0, /* or an adaptive result's size; these take three each */
    NF_POOL_STRIDE = 3,
    NF_POOL_PADDING = 6,
    NF_POOL_DILATION = 9,
    NF_CONV_OPTIONS = 0 /* an nf_conv_options, whose size is 0 if the caller's can't be read */
};

/* nf_step.flags */
enum {
    NF_KEEP_AXES = 1,
    NF_SAVE_STATS = 2,
    NF_USE_STATS = 4,
    NF_ONLY_STATS = 8,
    NF_STATS_TWICE = 16, /* more than one of those three was applied */
    NF_STATS_FLAGS = NF_SAVE_STATS | NF_USE_STATS | NF_ONLY_STATS | NF_STATS_TWICE,
    NF_ALLOW_TF32 = 32,
    NF_CEIL_MODE = 64,
    NF_EXCLUDE_PADDING = 128,
    NF_WINNERS = 256 /* only in the core's own chains: a max pooling gives NF_POOL_WINNER */
};

/* How a step uses one of its tensors. */
typedef struct nf_role {
    const char *name;      /* NULL for a tensor that the step doesn't take */
    unsigned short dtypes; /* the mask of those that it may have */
    bool is_constant;      /* it is no kept value, has no gradient, and no output may overlap it */
    bool is_written;       /* it is an output, with another shape than the value */
} nf_role;

typedef struct nf_step_kind {
    const char *name;
    const nf_role *roles; /* NF_STEP_TENSORS of them */
    nf_category category;
    int lowers_to;
} nf_step_kind;

extern const nf_step_kind nf_step_kinds[NF_ALL_KINDS];

static inline bool nf_is_step_kind(int32_t kind)
{
    return kind > NF_STEP_ZEROED && kind < NF_STEP_KIND_COUNT;
}

static inline const nf_step_kind *nf_kind_of(const nf_step *step)
{
    return &nf_step_kinds[step->kind];
}

static inline int64_t nf_long_integer(const nf_step *step, int index)
{
    int64_t value;
    memcpy(&value, &step->integers[index], sizeof value);
    return value;
}

/* A max pooling's records, or NULL. They are its winners, in any layout. */
static inline const nf_tensor *nf_winners_of(const nf_step *step)
{
    return nf_kind_of(step)->category == NF_CATEGORY_POOL ? step->tensors[NF_RECORDS] : NULL;
}

static inline bool nf_has_statistic(const nf_step *step)
{
    const nf_category category = nf_kind_of(step)->category;
    return category >= NF_CATEGORY_AXIS_NORM && category <= NF_CATEGORY_REDUCTION &&
           category != NF_CATEGORY_FROZEN_NORM;
}

#endif
