/* The gradients of steps that treat each value alone. */
#include "reference/internal.h"

/* A slope is made of activations, and so has their absolute allowance. */
#define SLOPE_FLOOR 1e-6

/* The share of a minimum's or a maximum's gradient that x gets, where the other operand is `a`. */
static ref_slope share_of(ref_op op, double a, double x)
{
    return ref_passing_if(op == REF_MINIMUM ? !(x > a) : !(x < a), x == a ? 0.5 : 1);
}

static ref_slope slope_of(ref_op op, double a, double b, double x)
{
    return op <= REF_MAXIMUM ? share_of(op, a, x) : ref_unary_slope(op, a, b, x);
}

/* g times the slope at v. The slopes at the ends of v's bound stay right across a kink. */
static ref_number through(ref_op op, double a, double b, ref_number v, ref_number g)
{
    ref_slope at = slope_of(op, a, b, v.value);
    bool may_flush = v.value != 0 && fabs(v.value) < FLT_MIN && !ref_is_relative(op);
    double reach = may_flush ? v.bound + REF_FLOOR : v.bound;
    double drift = reach == 0 ? 0
                              : ref_max(fabs(slope_of(op, a, b, v.value - reach).value - at.value),
                                        fabs(slope_of(op, a, b, v.value + reach).value - at.value));
    if (ref_is_periodic(op))
        drift = ref_periodic_drift(at.value, reach);
    if (at.blocks && drift == 0)
        return (ref_number){0, 0};
    double least = ref_is_relative(op) ? REF_FLOOR : SLOPE_FLOOR;
    double cancelled = ref_max(at.terms - fabs(at.value), 0);
    return ref_times(g, (ref_number){at.value, drift + REF_GRADIENT_ALLOWANCE * cancelled + least});
}

typedef struct gradient_pair {
    ref_number value, operand;
} gradient_pair;

static gradient_pair pull_prelu(ref_number v, ref_number t, ref_number g)
{
    gradient_pair pair = {.value = through(REF_LEAKY_RELU, t.value, 0, v, g)};
    if (v.value > v.bound)
        return pair;
    if (t.bound > 0)
        pair.value.bound += (fabs(g.value) + g.bound) * t.bound;
    pair.operand = ref_times(g, (ref_number){ref_min(v.value, 0), v.bound});
    return pair;
}

static gradient_pair pull_pair(ref_op op, double offset, ref_number v, ref_number t, ref_number g)
{
    const ref_number inverse = ref_inverse(t);
    switch (op) {
    case REF_ADD:
        return (gradient_pair){g, g};
    case REF_SUB:
        return (gradient_pair){g, ref_scaled(g, -1)};
    case REF_MUL:
        return (gradient_pair){ref_weighted(g, t), ref_times(g, v)};
    case REF_MUL_OFFSET:
        t.value += offset;
        return (gradient_pair){ref_weighted(g, t), ref_times(g, v)};
    case REF_DIV:
        return (gradient_pair){
            ref_weighted(g, inverse),
            ref_weighted(ref_times(g, v), ref_scaled(ref_weighted(inverse, inverse), -1))};
    case REF_MINIMUM:
    case REF_MAXIMUM:
        v.bound += t.bound;
        return (gradient_pair){
            through(op, t.value, 0, v, g),
            through(op == REF_MINIMUM ? REF_MAXIMUM : REF_MINIMUM, t.value, 0, v, g)};
    default:
        return pull_prelu(v, t, g);
    }
}

/* `a` is the operand if there is no array, and otherwise mul_offset's offset. */
static void pull_binary(ref_op op, double a, const ref_array *operand, ref_array *gradient,
                        const ref_array *v, const ref_array *g, ref_array *dv)
{
    ref_shape shape = ref_operand_shape(op, operand, &v->shape);
    ref_cursor at = ref_broadcast_cursor(&shape, &g->shape);
    ref_cursor from = ref_broadcast_cursor(&v->shape, &g->shape);
    for (int64_t i = 0, count = ref_count(&g->shape); i < count; i++) {
        gradient_pair pair = pull_pair(op, a, ref_at(v, from.offset),
                                       ref_at_or(operand, at.offset, a), ref_at(g, i));
        ref_add_to(dv, from.offset, pair.value);
        ref_add_to(gradient, at.offset, pair.operand);
        ref_advance(&at);
        ref_advance(&from);
    }
}

static void pull_gate(const ref_step *step, const ref_array *v, const ref_array *g, ref_array *dv)
{
    int64_t run = ref_gate_run(step, &g->shape);
    for (int64_t i = 0, count = ref_count(&g->shape); i < count; i++) {
        ref_halves at = ref_gate_inputs(step, run, i);
        ref_number active = ref_at(v, at.active),
                   gated = ref_times(ref_at(g, i), ref_at(v, at.other));
        ref_put(dv, at.active, through(step->op, step->a, step->b, active, gated));
        ref_put(dv, at.other,
                ref_times(ref_at(g, i), ref_activate(step->op, step->a, step->b, active)));
    }
}

void ref_pull_pointwise(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                        ref_array *const gradients[REF_SLOTS], const ref_array *v,
                        const ref_array *g, ref_array *dv)
{
    const ref_array *operand = arrays[REF_OPERAND];
    if (step->op == REF_MODULATE) {
        /* The shift's gradient is g wherever the scale has taken the value. */
        ref_array unused = ref_zeros(v->shape);
        pull_binary(REF_ADD, 0, arrays[REF_BIAS], gradients[REF_BIAS], v, g, &unused);
        ref_free(&unused);
        pull_binary(operand ? REF_MUL_OFFSET : REF_MUL, 1, operand, gradients[REF_OPERAND], v, g,
                    dv);
    } else if (step->op <= REF_PRELU) {
        pull_binary(step->op, step->a, operand, gradients[REF_OPERAND], v, g, dv);
    } else if (step->op <= REF_STORE) {
        pull_binary(REF_MUL, step->op == REF_NEG ? -1 : 1, NULL, NULL, v, g, dv);
        if (gradients[REF_OPERAND])
            ref_accumulate(dv, gradients[REF_OPERAND]);
    } else if (step->gate) {
        pull_gate(step, v, g, dv);
    } else {
        for (int64_t i = 0, count = ref_count(&v->shape); i < count; i++)
            ref_put(dv, i, through(step->op, step->a, step->b, ref_at(v, i), ref_at(g, i)));
    }
}
