/* What the reference's own files share. */
#ifndef NF_REFERENCE_INTERNAL_H
#define NF_REFERENCE_INTERNAL_H

#include "reference/reference.h"

#include <float.h>
#include <math.h>

/* Part of every step's allowance: it lets a device flush subnormal numbers. */
#define REF_FLOOR 1e-37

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

static inline double ref_value_or(const ref_array *array, int64_t i, double otherwise)
{
    return array ? array->value[i] : otherwise;
}

/* Walks `over` with the offsets of a dense array of shape `of`, which broadcasts to it. */
ref_cursor ref_broadcast_cursor(const ref_shape *of, const ref_shape *over);

void ref_apply_pointwise(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v);
void ref_apply_to_groups(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v);
void ref_apply_product(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v);

ref_shape ref_product_result_shape(const ref_step *step, const ref_shape *value);
nf_step ref_make_product(const ref_step *step, const nf_tensor *const tensors[REF_SLOTS]);

#endif
