/* The gradients of steps that treat each value alone. */
#include "reference/internal.h"

/* A slope is made of activations, and so has their absolute allowance. */
#define SLOPE_FLOOR 1e-6

/* Beyond this every curve is straight in f32. Terms that cancel there count no larger than here,
 * or their size would excuse any result. */
#define SATURATED 20

typedef struct slope {
    double value;
    double terms; /* the sum of their magnitudes, where the formula has several */
    bool blocks;  /* the gradient is 0 even if the result's is not finite */
} slope;

static slope passing_if(bool passes, double value)
{
    return (slope){.value = passes ? value : 0, .blocks = !passes};
}

static slope gelu_slope(double x)
{
    double bell = x * exp(-x * x / 2) / sqrt(2 * M_PI), tail = erfc(-x / sqrt(2)) / 2;
    return (slope){tail + bell, 0.5 + fabs(tail - 0.5) + fabs(bell), false};
}

static slope gelu_tanh_slope(double x, double size)
{
    double root = sqrt(2 / M_PI), h = tanh(root * (x + 0.044715 * x * x * x));
    return (slope){(1 + h + x * (1 - h * h) * root * (1 + 0.134145 * x * x)) / 2,
                   (1 + fabs(h) + size * (1 + h * h) * root * (1 + 0.134145 * size * size)) / 2,
                   false};
}

static slope sigmoid_slope(ref_op op, double x, double size)
{
    double s = ref_sigmoid(x);
    if (op == REF_SIGMOID)
        return (slope){s * (1 - s), s * (1 + s), false};
    if (op == REF_SILU)
        return (slope){s + x * s * (1 - s), s + size * s * (1 + s), false};
    double h = tanh(ref_log1p_exp(x));
    return (slope){h + x * s * (1 - h * h), h + size * s * (1 + h * h), false};
}

static slope activation_slope(ref_op op, double a, double b, double x)
{
    double size = ref_min(fabs(x), SATURATED);
    switch (op) {
    case REF_EXP:
        return (slope){.value = exp(x) > FLT_MAX ? INFINITY : exp(x)};
    case REF_RELU:
        return passing_if(!(x <= 0), 1);
    case REF_LEAKY_RELU:
        return (slope){.value = x > 0 ? 1 : a};
    case REF_CLAMP:
        return passing_if(a <= x && x <= b, 1);
    case REF_HARDTANH:
        return passing_if(a < x && x < b, 1);
    case REF_ELU:
        return (slope){.value = x > 0 ? 1 : a * exp(x)};
    case REF_SELU:
        return (slope){.value = REF_SELU_SCALE * (x > 0 ? 1 : REF_SELU_ALPHA * exp(x))};
    case REF_TANH:
        return (slope){1 - tanh(x) * tanh(x), 1 + tanh(x) * tanh(x), false};
    case REF_GELU:
        return gelu_slope(x);
    case REF_GELU_TANH:
        return gelu_tanh_slope(x, size);
    case REF_SOFTPLUS:
        return (slope){.value = ref_round(a * x, NF_F32) > b ? 1 : ref_sigmoid(a * x)};
    case REF_SOFTSIGN:
        return (slope){.value = 1 / ((1 + fabs(x)) * (1 + fabs(x)))};
    case REF_HARDSIGMOID:
        return passing_if(-3 < x && x < 3, 1.0 / 6);
    case REF_HARDSWISH:
        return -3 < x && x < 3 ? (slope){x / 3 + 0.5, size / 3 + 0.5, false}
                               : passing_if(!(x <= -3), 1);
    default:
        return sigmoid_slope(op, x, size);
    }
}

/* The share of a minimum's or a maximum's gradient that x gets, where the other operand is `a`. */
static slope share_of(ref_op op, double a, double x)
{
    return passing_if(op == REF_MINIMUM ? !(x > a) : !(x < a), x == a ? 0.5 : 1);
}

static slope slope_of(ref_op op, double a, double b, double x)
{
    return op <= REF_MAXIMUM ? share_of(op, a, x) : activation_slope(op, a, b, x);
}

/* g times the slope at v. The slopes at the ends of v's bound stay right across a kink. */
static ref_number through(ref_op op, double a, double b, ref_number v, ref_number g)
{
    slope at = slope_of(op, a, b, v.value);
    double reach = v.value != 0 && fabs(v.value) < FLT_MIN ? v.bound + REF_FLOOR : v.bound;
    double drift = reach == 0 ? 0
                              : ref_max(fabs(slope_of(op, a, b, v.value - reach).value - at.value),
                                        fabs(slope_of(op, a, b, v.value + reach).value - at.value));
    if (at.blocks && drift == 0)
        return (ref_number){0, 0};
    double cancelled = ref_max(at.terms - fabs(at.value), 0);
    return ref_times(
        g, (ref_number){at.value, drift + REF_GRADIENT_ALLOWANCE * cancelled + SLOPE_FLOOR});
}

typedef struct gradient_pair {
    ref_number value, operand;
} gradient_pair;

static gradient_pair pull_pair(ref_op op, double offset, ref_number v, double t, ref_number g)
{
    switch (op) {
    case REF_ADD:
        return (gradient_pair){g, g};
    case REF_SUB:
        return (gradient_pair){g, ref_scaled(g, -1)};
    case REF_MUL:
        return (gradient_pair){ref_scaled(g, t), ref_times(g, v)};
    case REF_MUL_OFFSET:
        return (gradient_pair){ref_scaled(g, offset + t), ref_times(g, v)};
    case REF_DIV:
        return (gradient_pair){ref_scaled(g, 1 / t), ref_scaled(ref_times(g, v), -1 / (t * t))};
    case REF_MINIMUM:
    case REF_MAXIMUM:
        return (gradient_pair){through(op, t, 0, v, g),
                               through(op == REF_MINIMUM ? REF_MAXIMUM : REF_MINIMUM, t, 0, v, g)};
    default: /* PReLU */
        return (gradient_pair){through(REF_LEAKY_RELU, t, 0, v, g),
                               v.value > v.bound
                                   ? (ref_number){0, 0}
                                   : ref_times(g, (ref_number){ref_min(v.value, 0), v.bound})};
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
                                       ref_value_or(operand, at.offset, a), ref_at(g, i));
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
