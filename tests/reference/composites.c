/* Standard deviations and vector norms, which have the allowances of the steps that define them. */
#include "reference/internal.h"

enum { MAX_PARTS = 4 };

/* A bound below this is made of floors alone. */
#define NEGLIGIBLE 1e-30

static int parts_of(const ref_step *step, ref_step parts[MAX_PARTS])
{
    ref_step reduction = *step;
    if (step->op == REF_STD) {
        reduction.op = REF_VAR;
        parts[0] = reduction;
        parts[1] = (ref_step){.op = REF_POW, .a = 0.5f};
        return 2;
    }
    const float order = step->a;
    int count = 0;
    reduction.op = !isinf(order) ? REF_SUM : order > 0 ? REF_AMAX : REF_AMIN;
    parts[count++] = (ref_step){.op = REF_ABS};
    if (isinf(order) || order == 1) {
        parts[count++] = reduction;
        return count;
    }
    parts[count++] = (ref_step){.op = REF_POW, .a = order};
    parts[count++] = reduction;
    parts[count++] = (ref_step){.op = REF_POW, .a = 1 / order};
    return count;
}

/* No part's input is negative, however large its bound. */
static void apply_part(const ref_step *part, ref_array *v)
{
    if (part->op != REF_POW) {
        ref_apply(part, (ref_array *[REF_SLOTS]){0}, v);
        return;
    }
    for (int64_t i = 0, count = ref_count(&v->shape); i < count; i++) {
        const ref_number x = ref_at(v, i);
        ref_number r = ref_activate(REF_POW, part->a, 0, (ref_number){x.value, 0});
        r.bound += ref_max(fabs(pow(x.value + x.bound, part->a) - r.value),
                           fabs(pow(ref_max(x.value - x.bound, 0), part->a) - r.value));
        ref_put(v, i, r);
    }
}

void ref_apply_composite(const ref_step *step, ref_array *v)
{
    ref_step parts[MAX_PARTS];
    for (int i = 0, count = parts_of(step, parts); i < count; i++)
        apply_part(&parts[i], v);
}

/* Where a power's slope is infinite, at 0, it passes no gradient. */
static void block_zeros(const ref_array *v, ref_array *g)
{
    for (int64_t i = 0, count = ref_count(&v->shape); i < count; i++) {
        if (v->value[i] == 0)
            ref_set(g, i, 0, v->bound[i] < NEGLIGIBLE ? 0 : INFINITY);
    }
}

void ref_pull_composite(const ref_step *step, const ref_array *v, ref_array *g)
{
    ref_step parts[MAX_PARTS];
    ref_array inputs[MAX_PARTS], *none[REF_SLOTS] = {0};
    const int count = parts_of(step, parts);
    inputs[0] = ref_copy(v);
    for (int i = 1; i < count; i++) {
        inputs[i] = ref_copy(&inputs[i - 1]);
        apply_part(&parts[i - 1], &inputs[i]);
    }
    for (int i = count; i-- > 0;) {
        ref_pull_back(&parts[i], none, none, &inputs[i], g);
        if (parts[i].op == REF_POW && parts[i].a < 1)
            block_zeros(&inputs[i], g);
        ref_free(&inputs[i]);
    }
}
