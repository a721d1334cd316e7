/* The kinds of step, and what the fields of an nf_step mean. */
#ifndef NF_CORE_STEP_TABLE_H
#define NF_CORE_STEP_TABLE_H

#include "core/ops.h"

#include <normfuse/normfuse.h>

/* Steps of one form are checked and lowered alike. */
typedef enum nf_form {
    NF_FORM_ACTIVATION, /* one operation with the step's scalars; a gate may use it */
    NF_FORM_SCALAR,     /* likewise, but no gate may */
    NF_FORM_OPERAND,    /* one operation with a tensor that broadcasts */
    NF_FORM_MODULATE,
    NF_FORM_PRELU,
    NF_FORM_ROUND,
    NF_FORM_STORE,
    NF_FORM_GATE,
    NF_FORM_AXIS_NORM, /* a statistic over the step's axes, then weight and bias */
    NF_FORM_GROUP_NORM,
    NF_FORM_INSTANCE_NORM,
    NF_FORM_BATCH_NORM,
    NF_FORM_FROZEN_NORM, /* pointwise, from running statistics */
    NF_FORM_REDUCTION,
    NF_FORM_MERGE,
    NF_FORM_PRODUCT
} nf_form;

/* X(ID, name, form, its tensors' names in step_table.c, the nf_op or nf_statistic it lowers to).
 * New rows go last, so that a kind keeps its number. */
#define NF_STEP_KINDS(X)                                                                           \
    X(LAYER_NORM, layer_norm, AXIS_NORM, affine, NF_STAT_MOMENTS)                                  \
    X(RMS_NORM, rms_norm, AXIS_NORM, weighted, NF_STAT_RMS)                                        \
    X(GROUP_NORM, group_norm, GROUP_NORM, affine, NF_STAT_MOMENTS)                                 \
    X(INSTANCE_NORM, instance_norm, INSTANCE_NORM, affine, NF_STAT_MOMENTS)                        \
    X(BATCH_NORM, batch_norm, FROZEN_NORM, frozen, 0)                                              \
    X(BATCH_NORM_TRAINING, batch_norm_training, BATCH_NORM, running, NF_STAT_MOMENTS)              \
    X(L1_NORMALIZE, l1_normalize, AXIS_NORM, none, NF_STAT_L1)                                     \
    X(L2_NORMALIZE, l2_normalize, AXIS_NORM, none, NF_STAT_L2)                                     \
    X(SOFTMAX, softmax, AXIS_NORM, none, NF_STAT_SOFTMAX)                                          \
    X(LOG_SOFTMAX, log_softmax, AXIS_NORM, none, NF_STAT_LOG_SOFTMAX)                              \
    X(MERGE_STATS, merge_stats, MERGE, none, NF_STAT_MERGE)                                        \
    X(SUM, sum, REDUCTION, none, NF_STAT_SUM)                                                      \
    X(MEAN, mean, REDUCTION, none, NF_STAT_MEAN)                                                   \
    X(AMAX, amax, REDUCTION, none, NF_STAT_MAX)                                                    \
    X(AMIN, amin, REDUCTION, none, NF_STAT_MIN)                                                    \
    X(LOGSUMEXP, logsumexp, REDUCTION, none, NF_STAT_LOGSUMEXP)                                    \
    X(ADD, add, OPERAND, operand, NF_OP_ADD)                                                       \
    X(SUB, sub, OPERAND, operand, NF_OP_SUB)                                                       \
    X(MUL, mul, OPERAND, operand, NF_OP_MUL)                                                       \
    X(DIV, div, OPERAND, operand, NF_OP_DIV)                                                       \
    X(MINIMUM, minimum, OPERAND, operand, NF_OP_MINIMUM)                                           \
    X(MAXIMUM, maximum, OPERAND, operand, NF_OP_MAXIMUM)                                           \
    X(ADD_SCALAR, add_scalar, SCALAR, none, NF_OP_ADD)                                             \
    X(SUB_SCALAR, sub_scalar, SCALAR, none, NF_OP_SUB)                                             \
    X(MUL_SCALAR, mul_scalar, SCALAR, none, NF_OP_MUL)                                             \
    X(DIV_SCALAR, div_scalar, SCALAR, none, NF_OP_DIV)                                             \
    X(MINIMUM_SCALAR, minimum_scalar, SCALAR, none, NF_OP_MINIMUM)                                 \
    X(MAXIMUM_SCALAR, maximum_scalar, SCALAR, none, NF_OP_MAXIMUM)                                 \
    X(NEG, neg, SCALAR, none, NF_OP_MUL)                                                           \
    X(EXP, exp, SCALAR, none, NF_OP_EXP)                                                           \
    X(MUL_OFFSET, mul_offset, OPERAND, weight, NF_OP_MUL_OFFSET)                                   \
    X(MODULATE, modulate, MODULATE, modulation, 0)                                                 \
    X(ROUND, round, ROUND, none, 0)                                                                \
    X(STORE, store, STORE, target, NF_OP_STORE)                                                    \
    X(RELU, relu, ACTIVATION, none, NF_OP_RELU)                                                    \
    X(LEAKY_RELU, leaky_relu, ACTIVATION, none, NF_OP_PRELU)                                       \
    X(PRELU, prelu, PRELU, weight, NF_OP_PRELU)                                                    \
    X(CLAMP, clamp, ACTIVATION, none, NF_OP_CLAMP)                                                 \
    X(ELU, elu, ACTIVATION, none, NF_OP_ELU)                                                       \
    X(SELU, selu, ACTIVATION, none, NF_OP_ELU)                                                     \
    X(SIGMOID, sigmoid, ACTIVATION, none, NF_OP_SIGMOID)                                           \
    X(TANH, tanh, ACTIVATION, none, NF_OP_TANH)                                                    \
    X(GELU, gelu, ACTIVATION, none, NF_OP_GELU)                                                    \
    X(GELU_TANH, gelu_tanh, ACTIVATION, none, NF_OP_GELU_TANH)                                     \
    X(SILU, silu, ACTIVATION, none, NF_OP_SILU)                                                    \
    X(MISH, mish, ACTIVATION, none, NF_OP_MISH)                                                    \
    X(SOFTPLUS, softplus, ACTIVATION, none, NF_OP_SOFTPLUS)                                        \
    X(SOFTSIGN, softsign, ACTIVATION, none, NF_OP_SOFTSIGN)                                        \
    X(HARDSIGMOID, hardsigmoid, ACTIVATION, none, NF_OP_HARDSIGMOID)                               \
    X(HARDSWISH, hardswish, ACTIVATION, none, NF_OP_HARDSWISH)                                     \
    X(GATE, gate, GATE, none, 0)                                                                   \
    X(GLU, glu, GATE, none, 0)                                                                     \
    X(SWIGLU, swiglu, GATE, none, 0)                                                               \
    X(GEGLU, geglu, GATE, none, 0)                                                                 \
    X(REGLU, reglu, GATE, none, 0)                                                                 \
    X(LINEAR, linear, PRODUCT, factors, 0)                                                         \
    X(CONV_TRANSPOSE2D, conv_transpose2d, PRODUCT, factors, 0)                                     \
    X(HARDTANH, hardtanh, ACTIVATION, none, NF_OP_CLAMP)

#define NF_STEP_ENUMERATOR(ID, name, form, tensors, lowers_to) NF_STEP_##ID,
enum { NF_STEP_ZEROED, NF_STEP_KINDS(NF_STEP_ENUMERATOR) NF_STEP_KIND_COUNT };

/* nf_step.tensors. A step's only tensor is the first. */
enum {
    NF_OPERAND = 0,
    NF_WEIGHT = 0,
    NF_BIAS,
    NF_RUNNING_MEAN,
    NF_RUNNING_VAR,
    NF_RECORDS,
    NF_STEP_TENSORS
};

/* nf_step.scalars: those of ops.h's formulas, or a norm's. */
enum { NF_SCALAR_A = 0, NF_SCALAR_B = 1, NF_EPS = 0, NF_MOMENTUM = 1 };

/* nf_step.integers */
enum {
    NF_AXES_CODE = 0, /* and 1 */
    NF_GROUPS = 2,
    NF_ROUND_DTYPE = 0,
    NF_GATE_AXIS = 0,
    NF_GATE_HALF = 1,
    NF_GATE_ACTIVATION = 2, /* a kind, whose scalars the gate has */
    NF_CONV_OPTIONS = 0     /* an nf_conv_options, whose size is 0 if the caller's can't be read */
};

/* nf_step.flags */
enum {
    NF_KEEP_AXES = 1,
    NF_SAVE_STATS = 2,
    NF_USE_STATS = 4,
    NF_ONLY_STATS = 8,
    NF_STATS_TWICE = 16, /* more than one of those three was applied */
    NF_STATS_FLAGS = NF_SAVE_STATS | NF_USE_STATS | NF_ONLY_STATS | NF_STATS_TWICE,
    NF_ALLOW_TF32 = 32
};

typedef struct nf_step_kind {
    const char *name;
    const char *const *tensor_names; /* NF_STEP_TENSORS of them; NULL for one it doesn't take */
    nf_form form;
    int lowers_to;
} nf_step_kind;

extern const nf_step_kind nf_step_kinds[NF_STEP_KIND_COUNT];

static inline bool nf_is_step_kind(int32_t kind)
{
    return kind > NF_STEP_ZEROED && kind < NF_STEP_KIND_COUNT;
}

static inline const nf_step_kind *nf_kind_of(const nf_step *step)
{
    return &nf_step_kinds[step->kind];
}

#endif
