/* Masks that select, and dropout. */
#include "reference/internal.h"

/* Goes over the result of a selection. */
typedef struct selection {
    const ref_step *step;
    const ref_array *mask;
    ref_cursor value, condition, other;
} selection;

static ref_cursor cursor_over(const ref_array *array, const ref_shape *result)
{
    return ref_broadcast_cursor(array ? &array->shape : &(ref_shape){0}, result);
}

static selection begin(const ref_step *step, ref_array *const arrays[REF_SLOTS], const ref_array *v,
                       const ref_shape *result)
{
    return (selection){step, arrays[REF_OPERAND], cursor_over(v, result),
                       cursor_over(arrays[REF_OPERAND], result),
                       cursor_over(arrays[REF_BIAS], result)};
}

static void advance(selection *s)
{
    ref_advance(&s->value);
    ref_advance(&s->condition);
    ref_advance(&s->other);
}

/* 1 where the value stays. A computed condition within its bound of 0 may go either way. */
static ref_number stays(const selection *s)
{
    if (s->step->op == REF_CAUSAL_MASK) {
        const int64_t *key = &s->value.index[s->value.shape.rank - 1];
        const int64_t newest = key[-1] + s->step->offset, window = s->step->window;
        return (ref_number){*key <= newest && (window == 0 || *key > newest - window), 0};
    }
    const ref_number condition = ref_at(s->mask, s->condition.offset);
    return (ref_number){(condition.value != 0) == (s->step->op == REF_WHERE),
                        condition.bound > 0 && fabs(condition.value) <= condition.bound};
}

void ref_apply_mask(const ref_step *step, ref_array *const arrays[REF_SLOTS], const ref_array *v,
                    ref_array *out)
{
    selection s = begin(step, arrays, v, &out->shape);
    for (int64_t i = 0, count = ref_count(&out->shape); i < count; i++, advance(&s)) {
        const ref_number share = stays(&s), own = ref_at(v, s.value.offset);
        const ref_number other = ref_at_or(arrays[REF_BIAS], s.other.offset, step->a);
        const ref_number r = share.value != 0 ? own : other;
        const double both = fabs(own.value - other.value) + own.bound + other.bound;
        out->value[i] = r.value;
        out->bound[i] = share.bound == 0 ? r.bound : isfinite(both) ? both : INFINITY;
    }
}

void ref_pull_mask(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                   ref_array *const gradients[REF_SLOTS], const ref_array *v, const ref_array *g,
                   ref_array *dv)
{
    selection s = begin(step, arrays, v, &g->shape);
    for (int64_t i = 0, count = ref_count(&g->shape); i < count; i++, advance(&s)) {
        const ref_number share = stays(&s), rest = {1 - share.value, share.bound};
        ref_add_to(dv, s.value.offset, ref_selected(ref_at(g, i), share));
        ref_add_to(gradients[REF_BIAS], s.other.offset, ref_selected(ref_at(g, i), rest));
    }
}

/* Dropout, as docs/operators.md defines it ------------------------------------------------------
 */

void ref_philox(uint32_t counter[4], uint64_t key)
{
    uint32_t low = (uint32_t)key, high = (uint32_t)(key >> 32);
    for (int round = 0; round < 10; round++, low += 0x9E3779B9, high += 0xBB67AE85) {
        const uint64_t first = UINT64_C(0xD2511F53) * counter[0];
        const uint64_t second = UINT64_C(0xCD9E8D57) * counter[2];
        counter[0] = (uint32_t)(second >> 32) ^ counter[1] ^ low;
        counter[1] = (uint32_t)second;
        counter[2] = (uint32_t)(first >> 32) ^ counter[3] ^ high;
        counter[3] = (uint32_t)first;
    }
}

void ref_apply_dropout(const ref_step *step, ref_array *const arrays[REF_SLOTS], const ref_array *v,
                       ref_array *out)
{
    const double given = arrays[REF_OPERAND]->value[0]; /* the largest I64 is 2^63 as a double */
    const uint64_t seed = (uint64_t)(given < 0x1p63 ? (int64_t)given : INT64_MAX);
    const double p = step->a, threshold = rint(p * 65536);
    uint32_t words[4] = {0};
    for (int64_t i = 0, count = ref_count(&v->shape); i < count; i++) {
        if (i % 8 == 0) {
            words[0] = (uint32_t)(i / 8);
            words[1] = (uint32_t)(i / 8 >> 32);
            words[2] = words[3] = 0;
            ref_philox(words, seed);
        }
        const uint32_t drawn = words[i % 8 / 2] >> (i % 2 * 16) & 0xffff;
        ref_put(out, i, ref_rounded(ref_scaled(ref_at(v, i), drawn < threshold ? 0 : 1 / (1 - p))));
    }
}

void ref_pull_dropout(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                      ref_array *const gradients[REF_SLOTS], const ref_array *v, const ref_array *g,
                      ref_array *dv)
{
    (void)gradients, (void)v;
    ref_apply_dropout(step, arrays, g, dv);
}
