/* Quantization, up to the rounding of y. */
#include "reference/internal.h"

static double limit_of(const ref_step *step)
{
    return ref_round(INFINITY, step->dtype);
}

/* A value that surely saturates has no bound. */
static void divide(const ref_step *step, ref_number x, ref_number scale, ref_array *out, int64_t i)
{
    const double limit = limit_of(step), r = x.value / scale.value;
    const double bound = isfinite(r) && isfinite(scale.value)
                             ? ref_rounded(ref_weighted(x, ref_inverse(scale))).bound
                             : 0;
    const double value = ref_min(ref_max(r, -limit), limit);
    const double low = ref_min(ref_max(r - bound, -limit), limit);
    const double high = ref_min(ref_max(r + bound, -limit), limit);
    ref_set(out, i, value, ref_max(value - low, high - value));
}

static void divide_by_own_scales(const ref_step *step, ref_array *scales, const ref_array *v,
                                 ref_array *out)
{
    const int64_t size = step->group ? step->group : v->shape.size[v->shape.rank - 1];
    const double least = fmax(step->eps, step->scales_dtype == NF_F16 ? 0x1p-24 : FLT_MIN);
    ref_array magnitudes = ref_zeros((ref_shape){1, {size}});
    for (int64_t k = 0, count = ref_count(&scales->shape); k < count; k++) {
        for (int64_t j = 0; j < size; j++)
            ref_set(&magnitudes, j, fabs(v->value[k * size + j]), v->bound[k * size + j]);
        ref_number scale = ref_rounded(ref_scaled(ref_extreme(&magnitudes, 1), 1 / limit_of(step)));
        if (size == 0 || scale.value + scale.bound < least)
            scale = (ref_number){least, 0};
        scale.value = ref_max(scale.value, least);
        ref_put(scales, k, scale);
        scale = ref_stored(scale, step->scales_dtype);
        for (int64_t i = k * size; i < (k + 1) * size; i++)
            divide(step, ref_at(v, i), scale, out, i);
    }
    ref_free(&magnitudes);
}

void ref_apply_quantizer(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                         const ref_array *v, ref_array *out)
{
    ref_array *scales = arrays[REF_OPERAND];
    if (step->op == REF_QUANTIZE_DYNAMIC) {
        divide_by_own_scales(step, scales, v, out);
        return;
    }
    ref_cursor at = ref_broadcast_cursor(&scales->shape, &v->shape);
    for (int64_t i = 0, count = ref_count(&v->shape); i < count; i++, ref_advance(&at))
        divide(step, ref_at(v, i), ref_at(scales, at.offset), out, i);
}
