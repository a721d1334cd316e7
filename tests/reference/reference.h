/* The float64 reference that the tests and the benchmark check results against.
 *
 * It shares nothing with the library but the public header, and keeps beside each value the bound
 * that the accuracy promise gives it. To check a chain, call ref_apply for each step on a copy of
 * x, then ref_compare. For its gradients, keep each step's input, and take dy back through
 * ref_pull_back. Arguments are trusted, and running out of memory ends the program.
 */
#ifndef NF_REFERENCE_H
#define NF_REFERENCE_H

#include <normfuse/normfuse.h>

/* Arrays --------------------------------------------------------------------------------------- */

typedef struct ref_shape {
    int rank;
    int64_t size[NF_MAX_RANK];
} ref_shape;

/* Dense and row-major. A right result lies within bound[i] of value[i]. */
typedef struct ref_array {
    ref_shape shape;
    double *value;
    double *bound;
} ref_array;

int64_t ref_count(const ref_shape *shape);
ref_shape ref_broadcast_shape(const ref_shape *a, const ref_shape *b);
void *ref_alloc(int64_t count, size_t size); /* zeroed and never NULL; release with free */
ref_array ref_zeros(ref_shape shape);
ref_array ref_copy(const ref_array *array);
void ref_free(ref_array *array); /* a zeroed struct is fine */

/* Visits a strided shape in row-major order, and starts over after the last position. */
typedef struct ref_cursor {
    ref_shape shape;
    int64_t stride[NF_MAX_RANK];
    int64_t index[NF_MAX_RANK];
    int64_t offset;
} ref_cursor;

static inline void ref_advance(ref_cursor *cursor)
{
    for (int axis = cursor->shape.rank - 1; axis >= 0; axis--) {
        cursor->offset += cursor->stride[axis];
        if (++cursor->index[axis] < cursor->shape.size[axis])
            return;
        cursor->offset -= cursor->stride[axis] * cursor->index[axis];
        cursor->index[axis] = 0;
    }
}

/* Dtypes --------------------------------------------------------------------------------------- */

#define REF_IS_FLOATING(dtype) ((dtype) <= NF_BF16)

/* To nearest, ties to even. The floating dtypes overflow to infinity, and the others saturate. */
double ref_round(double value, nf_dtype dtype);

/* Element `index` of a host array. Writing rounds. */
double ref_read(const void *host, nf_dtype dtype, int64_t index);
void ref_write(void *host, nf_dtype dtype, int64_t index, double value);

/* An array of a host array's values, with bounds of 0. */
ref_array ref_from_host(const void *host, nf_dtype dtype, ref_shape shape);

/* Seeded data, the same on every platform ------------------------------------------------------ */

uint64_t ref_random(uint64_t *state);
double ref_uniform(uint64_t *state); /* in [0, 1) */
double ref_normal(uint64_t *state);  /* bell-shaped in (-3.5, 3.5), with mean 0 and variance 1 */

/* Steps ---------------------------------------------------------------------------------------- */

/* As X(ID, name), in families whose order the REF_IS_ macros rely on. A function of one value is
 * UNARY(ID, name, its constructor's field in step.c); the activations are the last of those. */
#define REF_OPS(X, UNARY)                                                                          \
    X(LAYER_NORM, layer_norm)                                                                      \
    X(RMS_NORM, rms_norm)                                                                          \
    X(GROUP_NORM, group_norm)                                                                      \
    X(INSTANCE_NORM, instance_norm)                                                                \
    X(BATCH_NORM_TRAINING, batch_norm_training)                                                    \
    X(BATCH_NORM, batch_norm)                                                                      \
    X(L1_NORMALIZE, l1_normalize)                                                                  \
    X(L2_NORMALIZE, l2_normalize)                                                                  \
    X(SOFTMAX, softmax)                                                                            \
    X(LOG_SOFTMAX, log_softmax)                                                                    \
    X(SUM, sum)                                                                                    \
    X(MEAN, mean)                                                                                  \
    X(AMAX, amax)                                                                                  \
    X(AMIN, amin)                                                                                  \
    X(LOGSUMEXP, logsumexp)                                                                        \
    X(VAR, var)                                                                                    \
    X(STD, std)                                                                                    \
    X(VECTOR_NORM, vector_norm)                                                                    \
    X(MERGE_STATS, merge_stats)                                                                    \
    X(ADD, add)                                                                                    \
    X(SUB, sub)                                                                                    \
    X(MUL, mul)                                                                                    \
    X(DIV, div)                                                                                    \
    X(MINIMUM, minimum)                                                                            \
    X(MAXIMUM, maximum)                                                                            \
    X(MUL_OFFSET, mul_offset)                                                                      \
    X(MODULATE, modulate)                                                                          \
    X(PRELU, prelu)                                                                                \
    X(NEG, neg)                                                                                    \
    X(ROUND, round)                                                                                \
    X(STORE, store)                                                                                \
    X(KEEP, keep)                                                                                  \
    X(LOAD, load)                                                                                  \
    UNARY(EXP, exp, plain)                                                                         \
    UNARY(ABS, abs, plain)                                                                         \
    UNARY(SQUARE, square, plain)                                                                   \
    UNARY(SQRT, sqrt, plain)                                                                       \
    UNARY(RSQRT, rsqrt, plain)                                                                     \
    UNARY(RECIPROCAL, reciprocal, plain)                                                           \
    UNARY(LOG, log, plain)                                                                         \
    UNARY(LOG1P, log1p, plain)                                                                     \
    UNARY(ERF, erf, plain)                                                                         \
    UNARY(SIN, sin, plain)                                                                         \
    UNARY(COS, cos, plain)                                                                         \
    UNARY(POW, pow, scalar)                                                                        \
    UNARY(RELU, relu, plain)                                                                       \
    UNARY(LEAKY_RELU, leaky_relu, scalar)                                                          \
    UNARY(CLAMP, clamp, two_scalars)                                                               \
    UNARY(HARDTANH, hardtanh, two_scalars)                                                         \
    UNARY(ELU, elu, scalar)                                                                        \
    UNARY(SELU, selu, plain)                                                                       \
    UNARY(SIGMOID, sigmoid, plain)                                                                 \
    UNARY(TANH, tanh, plain)                                                                       \
    UNARY(GELU, gelu, plain)                                                                       \
    UNARY(GELU_TANH, gelu_tanh, plain)                                                             \
    UNARY(SILU, silu, plain)                                                                       \
    UNARY(MISH, mish, plain)                                                                       \
    UNARY(SOFTPLUS, softplus, two_scalars)                                                         \
    UNARY(SOFTSIGN, softsign, plain)                                                               \
    UNARY(HARDSIGMOID, hardsigmoid, plain)                                                         \
    UNARY(HARDSWISH, hardswish, plain)                                                             \
    X(LINEAR, linear)                                                                              \
    X(CONV_TRANSPOSE2D, conv_transpose2d)                                                          \
    X(MASKED_FILL, masked_fill)                                                                    \
    X(WHERE, where)                                                                                \
    X(CAUSAL_MASK, causal_mask)                                                                    \
    X(DROPOUT, dropout)                                                                            \
    X(ROPE, rope)                                                                                  \
    X(ROTATE_HALF, rotate_half)                                                                    \
    X(MAX_POOL, max_pool)                                                                          \
    X(AVG_POOL, avg_pool)                                                                          \
    X(ADAPTIVE_MAX_POOL, adaptive_max_pool)                                                        \
    X(ADAPTIVE_AVG_POOL, adaptive_avg_pool)                                                        \
    X(MAX, max)                                                                                    \
    X(MIN, min)                                                                                    \
    X(ARGMAX, argmax)                                                                              \
    X(ARGMIN, argmin)                                                                              \
    X(CROSS_ENTROPY, cross_entropy)                                                                \
    X(QUANTIZE, quantize)                                                                          \
    X(QUANTIZE_DYNAMIC, quantize_dynamic)

#define REF_ENUMERATOR(ID, ...) REF_##ID,
typedef enum ref_op {
    REF_END /* of a chain in a table */,
    REF_OPS(REF_ENUMERATOR, REF_ENUMERATOR)
} ref_op;

#define REF_IS_NORM(op) ((op) >= REF_LAYER_NORM && (op) <= REF_BATCH_NORM)
#define REF_LAST_REDUCTION REF_VECTOR_NORM
#define REF_IS_REDUCTION(op) ((op) >= REF_SUM && (op) <= REF_LAST_REDUCTION)
#define REF_FIRST_UNARY REF_EXP
#define REF_LAST_UNARY (REF_LINEAR - 1)
#define REF_IS_ACTIVATION(op) ((op) >= REF_RELU && (op) <= REF_LAST_UNARY)
#define REF_IS_PRODUCT(op) ((op) == REF_LINEAR || (op) == REF_CONV_TRANSPOSE2D)

/* The *special* steps have tensors, shapes and rules of their own. */
#define REF_FIRST_SPECIAL REF_MASKED_FILL
#define REF_LAST_SPECIAL REF_QUANTIZE_DYNAMIC
#define REF_IS_SPECIAL(op) ((op) >= REF_FIRST_SPECIAL)
#define REF_IS_MASK(op) ((op) == REF_MASKED_FILL || (op) == REF_WHERE)
#define REF_IS_POOL(op) ((op) >= REF_MAX_POOL && (op) <= REF_ADAPTIVE_AVG_POOL)
#define REF_IS_EXTREME(op) ((op) >= REF_MAX && (op) <= REF_ARGMIN)
#define REF_IS_QUANTIZER(op) ((op) >= REF_QUANTIZE)
#define REF_HAS_BACKWARD(op) ((op) < REF_ARGMAX || (op) == REF_CROSS_ENTROPY)

/* Sets of axes are unions of these. Negative axes count from the last. */
#define REF_AXIS(axis) (1U << ((axis) + NF_MAX_RANK))

typedef enum ref_stats {
    REF_OWN_STATS,
    REF_SAVE_STATS,
    REF_USE_STATS,
    REF_COMPUTE_STATS
} ref_stats;

typedef struct ref_step {
    ref_op op;
    unsigned axes;
    bool keep_axes;
    int groups;
    float eps, momentum;
    float a, b;     /* the constructor's other floats in order, or the operand if it's no tensor */
    nf_dtype dtype; /* to round or quantize to, or of a store's target */
    ref_stats stats;
    bool sums_given; /* with REF_USE_STATS: backward reads the records' gradient */
    nf_half gate;    /* if not 0, the activation is a gate along `gate_axis` */
    int gate_axis;

    /* Unless 0, the operand and the bias are the kept values of these numbers plus 1. A keep has
     * its own number in the first. */
    int kept[2];

    /* Products. A stride, dilation or `groups` of 0 means 1. */
    int64_t outputs; /* features or channels */
    int taps[2], stride[2], padding[2], output_padding[2], dilation[2];
    bool tf32;

    bool is_safe;           /* a softmax */
    int64_t offset, window; /* of a causal mask */
    bool interleaved;       /* the pairs of a rotation */
    int dimensions;         /* of a pooling */
    nf_pool_options pool;   /* without its `size`; an adaptive result's sizes are its kernel */
    nf_reduction reduction; /* of a loss, whose smoothing is `a` and whose axis is `axes` */
    int64_t ignore_index;
    int group; /* of quantized values, whose floor is `eps` */
    nf_dtype scales_dtype;
} ref_step;

/* A step's tensors are passed as an array with these indices, NULL where there is none. */
enum ref_slot {
    REF_OPERAND, /* also a weight, a scale, a store's target, a mask, a seed or cos */
    REF_BIAS,    /* also a modulation's shift, a where's other value or sin */
    REF_RUNNING_MEAN,
    REF_RUNNING_VAR,
    REF_RECORDS,
    REF_INDICES, /* labels or positions */
    REF_SLOTS
};

const char *ref_op_name(ref_op op);

/* The library's step, made by its public constructors. */
nf_step ref_make_step(const ref_step *step, const nf_tensor *const given[REF_SLOTS]);

/* The shape that a norm's tensor must have for a value of shape `value`. */
ref_shape ref_norm_shape(const ref_step *norm, enum ref_slot slot, const ref_shape *value);

/* Likewise for a product's weight or bias. */
ref_shape ref_product_operand_shape(const ref_step *step, enum ref_slot slot,
                                    const ref_shape *value);

/* Likewise for a special step's tensor. False for one that broadcasts, or is a rotation's. */
bool ref_special_shape(const ref_step *step, enum ref_slot slot, const ref_shape *value,
                       ref_shape *shape);

typedef struct ref_role {
    nf_dtype dtype;   /* the usual one, or 0 for a floating one */
    bool is_constant; /* it has no gradient */
    bool is_output;   /* forward writes it without reading it */
} ref_role;

ref_role ref_role_of(const ref_step *step, enum ref_slot slot);

/* The axis, from 0, of a step that has one in `axes`. */
int ref_axis_of(const ref_step *step, int rank);

/* Philox-4x32-10: replaces the counter by its random words. */
void ref_philox(uint32_t counter[4], uint64_t key);

/* The shape that the step makes of `value`, before any operand broadcasts it. */
ref_shape ref_result_shape(const ref_step *step, const ref_shape *value);

/* Replaces *v by the step's result. Arrays that the step writes have their shape already, and
 * receive what to expect; a store's target may be NULL. Keeps and loads need a ref_program. */
void ref_apply(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v);

/* Gradients ------------------------------------------------------------------------------------
 * A gradient's bound is 1e-4 of the sum of its terms' magnitudes, plus what the bounds of the
 * forward values carry into it. Within its bound of a kink or a tie, a value may take either side.
 */

/* A copy of a gradient that backward reads, with each value's allowance as a term: dy, a given
 * gradient, or one that is accumulated into. */
ref_array ref_gradient_terms(const ref_array *given);

/* Replaces *g, the gradient of the step's result, by that of its input `v`. Adds to each of
 * `gradients` that is not NULL, but reads a store's and given sums. Writes none of `arrays`.
 * A convolution and the steps that give records, positions or 8 bits have no gradient here. */
void ref_pull_back(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                   ref_array *const gradients[REF_SLOTS], const ref_array *v, ref_array *g);

/* Adds `terms` to `sum`, which has as many values. */
void ref_accumulate(ref_array *sum, const ref_array *terms);

/* Kept values ----------------------------------------------------------------------------------
 * A program starts zeroed. It takes all steps in order, and then perhaps all in reverse. */

typedef struct ref_program {
    int position;
    int keepers[NF_MAX_KEPT];         /* the last step that kept each number */
    int sources[NF_MAX_STEPS + 1][2]; /* the keepers of each step's operand and bias */
    ref_array values[NF_MAX_STEPS + 1], gradients[NF_MAX_STEPS + 1]; /* by keeper */
    bool is_dropped; /* on the way back: no gradient reaches the value */
} ref_program;

void ref_program_apply(ref_program *program, const ref_step *step,
                       ref_array *const arrays[REF_SLOTS], ref_array *v);
void ref_program_pull_back(ref_program *program, const ref_step *step,
                           ref_array *const arrays[REF_SLOTS],
                           ref_array *const gradients[REF_SLOTS], const ref_array *v, ref_array *g);
void ref_program_free(ref_program *program);

/* Comparing ------------------------------------------------------------------------------------ */

typedef struct ref_verdict {
    int64_t wrong; /* how many values miss their bound; the rest describes the first */
    int64_t index;
    double got, want, bound;
} ref_verdict;

/* A value is right if it is the rounding to `dtype` of one within the bound. NaN and infinities
 * must match in place. A bound that is not finite would prove nothing, so it counts as wrong. */
ref_verdict ref_compare(const ref_array *want, const void *got, nf_dtype dtype);

/* The same for records, whose two parts of the mean are compared as their sum. */
ref_verdict ref_compare_records(const ref_array *want, const void *got);

#endif
