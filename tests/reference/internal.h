/* What the reference's own files share. */
#ifndef NF_TESTS_REFERENCE_INTERNAL_H
#define NF_TESTS_REFERENCE_INTERNAL_H

#include "reference/reference.h"

#include <float.h>
#include <math.h>

/* Part of every step's allowance: it lets a device flush subnormal numbers. */
#define REF_FLOOR 1e-37

#define REF_ARITHMETIC_ALLOWANCE 0x1p-23

/* Sets a step's result, which is an f32: beyond that range it is infinite. */
static inline void ref_set(ref_array *array, int64_t i, double value, double bound)
{
    if (fabs(value) - bound > FLT_MAX)
        value *= INFINITY;
    array->value[i] = value;
    array->bound[i] = isfinite(value) ? bound + REF_FLOOR : 0;
}

/* Unlike fmin and fmax, these keep NaN. */
static inline double ref_min(double a, double b)
{
    return a < b || isnan(a) ? a : b;
}

static inline double ref_max(double a, double b)
{
    return a > b || isnan(a) ? a : b;
}

/* Numbers with bounds ---------------------------------------------------------------------------
 * Arithmetic on them carries the bounds, and adds no allowance. */

#define REF_GRADIENT_ALLOWANCE 1e-4

typedef struct ref_number {
    double value, bound;
} ref_number;

static inline ref_number ref_at(const ref_array *array, int64_t i)
{
    return (ref_number){array->value[i], array->bound[i]};
}

static inline ref_number ref_at_or(const ref_array *array, int64_t i, double otherwise)
{
    return array ? ref_at(array, i) : (ref_number){otherwise, 0};
}

static inline void ref_put(ref_array *array, int64_t i, ref_number x)
{
    ref_set(array, i, x.value, x.bound);
}

static inline ref_number ref_plus(ref_number a, ref_number b)
{
    return (ref_number){a.value + b.value, a.bound + b.bound};
}

static inline ref_number ref_minus(ref_number a, ref_number b)
{
    return (ref_number){a.value - b.value, a.bound + b.bound};
}

static inline ref_number ref_times(ref_number a, ref_number b)
{
    return (ref_number){a.value * b.value,
                        a.bound * (fabs(b.value) + b.bound) + fabs(a.value) * b.bound};
}

static inline ref_number ref_scaled(ref_number a, double factor)
{
    return (ref_number){a.value * factor, a.bound * fabs(factor)};
}

/* As ref_times, but an exact factor adds no bound even to a value that is not finite. */
static inline ref_number ref_weighted(ref_number a, ref_number factor)
{
    return factor.bound == 0 ? ref_scaled(a, factor.value) : ref_times(a, factor);
}

static inline ref_number ref_inverse(ref_number a)
{
    const double size = fabs(a.value);
    return (ref_number){1 / a.value,
                        a.bound == 0 ? 0 : a.bound / (size * ref_max(size - a.bound, 0))};
}

/* Does nothing without an array. */
static inline void ref_add_to(ref_array *sum, int64_t i, ref_number term)
{
    if (sum)
        ref_put(sum, i, ref_plus(ref_at(sum, i), term));
}

static inline ref_number ref_rounded(ref_number x)
{
    return (ref_number){x.value, x.bound + REF_ARITHMETIC_ALLOWANCE * fabs(x.value)};
}

/* A term of a sum, and the finished sum, with their shares of a reduction's allowance. */
static inline ref_number ref_term(ref_number x)
{
    return (ref_number){x.value, x.bound + 1e-6 * fabs(x.value)};
}

static inline ref_number ref_total(ref_number x)
{
    return (ref_number){x.value, x.bound + 1e-5 * fabs(x.value)};
}

/* Pointwise steps ------------------------------------------------------------------------------ */

#define REF_SELU_SCALE 1.0507009873554805
#define REF_SELU_ALPHA 1.6732632423543772

static inline double ref_sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

static inline double ref_log1p_exp(double x)
{
    return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x));
}

/* Whether the function and its slope have only a relative allowance, at subnormal inputs too. */
static inline bool ref_is_relative(ref_op op)
{
    return op >= REF_ABS && op <= REF_POW;
}

static inline bool ref_is_periodic(ref_op op)
{
    return op == REF_SIN || op == REF_COS;
}

/* How far a sine or cosine can move from `value` when its argument moves by `reach`. The ends of
 * the reach would not show that: they may lie a period apart. */
static inline double ref_periodic_drift(double value, double reach)
{
    const double drift = reach * (sqrt(1 - value * value) + reach / 2);
    return isfinite(reach) ? ref_min(drift, 2) : INFINITY;
}

ref_number ref_activate(ref_op op, double a, double b, ref_number v);

/* What a store to that dtype passes on. */
ref_number ref_stored(ref_number x, nf_dtype dtype);

typedef struct ref_slope {
    double value;
    double terms; /* the sum of their magnitudes, where the formula has several */
    bool blocks;  /* the gradient is 0 even if the result's is not finite */
} ref_slope;

static inline ref_slope ref_passing_if(bool passes, double value)
{
    return (ref_slope){.value = passes ? value : 0, .blocks = !passes};
}

ref_slope ref_unary_slope(ref_op op, double a, double b, double x);

/* The shape by which an operand, or a scalar if it is NULL, broadcasts against the value. */
ref_shape ref_operand_shape(ref_op op, const ref_array *operand, const ref_shape *value);

/* Where a gate's result `i` has its two inputs. `run` is from ref_gate_run. */
typedef struct ref_halves {
    int64_t active, other;
} ref_halves;

int64_t ref_gate_run(const ref_step *step, const ref_shape *result);
ref_halves ref_gate_inputs(const ref_step *step, int64_t run, int64_t i);

/* Groups --------------------------------------------------------------------------------------- */

/* Element j of group k lies at groups.offset + members.offset. */
typedef struct ref_partition {
    ref_cursor groups, members;
} ref_partition;

ref_partition ref_partition_of(const ref_step *step, ref_shape shape);
void ref_gather(const ref_array *v, ref_partition *parts, ref_array *group);

/* The index in a norm's weight and bias of the value's element `i`, which is its group's `j`. */
static inline int64_t ref_weight_index(ref_op op, const ref_shape *value, int64_t i, int64_t j)
{
    if (!REF_IS_NORM(op) || op <= REF_RMS_NORM)
        return j;
    int64_t plane = 1;
    for (int axis = 2; axis < value->rank; axis++)
        plane *= value->size[axis];
    return i / plane % value->size[1];
}

/* What a norm divided a group by. */
typedef struct ref_scale {
    ref_number inverse;
    ref_number above_eps; /* L1 and L2: 1 if the length is at least eps, else 0 */
    double count;
} ref_scale;

/* Group k's norm before its weight and bias, or its softmax. */
ref_scale ref_normalize(const ref_step *step, ref_array *const arrays[REF_SLOTS], int64_t k,
                        ref_array *group);

/* The maximum, or with a sign of -1 the minimum. */
ref_number ref_extreme(const ref_array *group, double sign);
void ref_record_logits(ref_array *records, int64_t row, const ref_array *logits);

/* The variance's divisor, and each value's distance from the mean. */
double ref_degrees_of_freedom(const ref_step *step, const ref_array *group);
void ref_centre(ref_array *group);

/* Steps by family ------------------------------------------------------------------------------ */

/* Walks `over` with the offsets of a dense array of shape `of`, which broadcasts to it. */
ref_cursor ref_broadcast_cursor(const ref_shape *of, const ref_shape *over);

void ref_apply_pointwise(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v);
void ref_apply_to_groups(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v);
void ref_apply_product(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v);

void ref_apply_composite(const ref_step *step, ref_array *v);

void ref_pull_composite(const ref_step *step, const ref_array *v, ref_array *g);
void ref_pull_pointwise(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                        ref_array *const gradients[REF_SLOTS], const ref_array *v,
                        const ref_array *g, ref_array *dv);
void ref_pull_groups(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                     ref_array *const gradients[REF_SLOTS], const ref_array *v, const ref_array *g,
                     ref_array *dv);
void ref_pull_linear(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                     ref_array *const gradients[REF_SLOTS], const ref_array *v, const ref_array *g,
                     ref_array *dv);

ref_shape ref_product_result_shape(const ref_step *step, const ref_shape *value);
nf_step ref_make_product(const ref_step *step, const nf_tensor *const tensors[REF_SLOTS]);

/* Special steps --------------------------------------------------------------------------------
 * A family fills in `out` or `dv`, which are zeros of the right shape. */

typedef void ref_forward(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                         const ref_array *v, ref_array *out);
typedef void ref_backward(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                          ref_array *const gradients[REF_SLOTS], const ref_array *v,
                          const ref_array *g, ref_array *dv);

ref_forward ref_apply_mask, ref_apply_dropout, ref_apply_rotation, ref_apply_pool,
    ref_apply_extreme, ref_apply_loss, ref_apply_quantizer;
ref_backward ref_pull_mask, ref_pull_dropout, ref_pull_rotation, ref_pull_pool, ref_pull_extreme,
    ref_pull_loss;

void ref_apply_special(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v);
ref_backward ref_pull_special;
ref_shape ref_special_result_shape(const ref_step *step, const ref_shape *value);
ref_shape ref_pooled_shape(const ref_step *step, const ref_shape *value);
nf_step ref_make_special(const ref_step *step, const nf_tensor *const tensors[REF_SLOTS]);

/* The index of the group's first extreme. Of several NaNs, the first wins or the last. -1 if the
 * group is empty. */
int64_t ref_winner(const ref_array *group, double sign, bool last_nan_wins);

/* Replaces each value by its share of the winner's gradient: 1 or 0, with a bound of 1 for all
 * that could win if the bounds leave a doubt. */
void ref_share_by_winner(ref_array *group, double sign, int64_t winner);

/* g, 0, or anything between. */
static inline ref_number ref_selected(ref_number g, ref_number share)
{
    return share.value == 0 && share.bound == 0 ? (ref_number){0, 0} : ref_weighted(g, share);
}

#endif
