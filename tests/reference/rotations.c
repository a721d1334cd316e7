/* RoPE and rotate_half. The gradient of a rotation is the opposite rotation. */
#include "reference/internal.h"

/* Where a row's angles start in the tables, or -1 for a position out of range. */
static int64_t first_angle(const ref_array *positions, int64_t rows, int64_t at, int64_t pairs)
{
    if (!positions)
        return at * pairs;
    const double position = positions->value[at];
    const bool is_known = position >= 0 && position < (double)rows;
    return is_known ? (int64_t)position * pairs : -1;
}

static ref_number mix(ref_number a, double c, ref_number b, double s)
{
    return ref_plus(ref_rounded(ref_scaled(a, c)), ref_rounded(ref_scaled(b, s)));
}

static void rotate(const ref_step *step, ref_array *const arrays[REF_SLOTS], double direction,
                   const ref_array *v, ref_array *out)
{
    const ref_array *cos = arrays[REF_OPERAND], *sin = arrays[REF_BIAS];
    ref_shape rows = v->shape, tables = cos ? cos->shape : v->shape;
    const int64_t width = rows.size[--rows.rank];
    const int64_t pairs = tables.size[--tables.rank] / (cos ? 1 : 2);
    ref_cursor at =
        ref_broadcast_cursor(arrays[REF_INDICES] ? &arrays[REF_INDICES]->shape : &tables, &rows);
    for (int64_t row = 0, count = ref_count(&v->shape); row < count; row += width) {
        const int64_t angles = first_angle(arrays[REF_INDICES], tables.size[0], at.offset, pairs);
        for (int64_t i = 0; i < pairs; i++) {
            const int64_t first = row + (step->interleaved ? 2 * i : i);
            const int64_t second = first + (step->interleaved ? 1 : pairs);
            const ref_number a = ref_at(v, first), b = ref_at(v, second);
            const double c = cos && angles >= 0 ? cos->value[angles + i] : NAN;
            const double s = direction * (cos && angles >= 0 ? sin->value[angles + i] : NAN);
            ref_put(out, first, cos ? mix(a, c, b, -s) : ref_scaled(b, -direction));
            ref_put(out, second, cos ? mix(b, c, a, s) : ref_scaled(a, direction));
        }
        for (int64_t i = row + 2 * pairs; i < row + width; i++)
            ref_put(out, i, ref_at(v, i));
        ref_advance(&at);
    }
}

void ref_apply_rotation(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                        const ref_array *v, ref_array *out)
{
    rotate(step, arrays, 1, v, out);
}

void ref_pull_rotation(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                       ref_array *const gradients[REF_SLOTS], const ref_array *v,
                       const ref_array *g, ref_array *dv)
{
    (void)gradients, (void)v;
    rotate(step, arrays, -1, g, dv);
}
