/* Steps that treat each value alone: activations, arithmetic, rounding and gates. */
#include "reference/internal.h"

static void activate(ref_op op, double a, double b, ref_array *v, int64_t i)
{
    ref_put(v, i, ref_activate(op, a, b, ref_at(v, i)));
}

static void set_arithmetic(ref_array *v, int64_t i, double r, double carried)
{
    ref_set(v, i, r, carried + REF_ARITHMETIC_ALLOWANCE * fabs(r));
}

static void multiply(ref_array *v, int64_t i, double t, double t_bound)
{
    double x = v->value[i];
    set_arithmetic(v, i, x * t, v->bound[i] * (fabs(t) + t_bound) + fabs(x) * t_bound);
}

/* The bound of max(x, t). One that surely loses has no part in it. */
static double bound_of_greater(ref_number x, ref_number t)
{
    if (x.value + x.bound < t.value - t.bound)
        return t.bound;
    return t.value + t.bound < x.value - x.bound ? x.bound : ref_max(x.bound, t.bound);
}

static void combine(ref_op op, double offset, ref_array *v, int64_t i, ref_number operand)
{
    const ref_number before = ref_at(v, i);
    const double x = before.value, bound = before.bound, t = operand.value;
    switch (op) {
    case REF_ADD:
        set_arithmetic(v, i, x + t, bound + operand.bound);
        break;
    case REF_SUB:
        set_arithmetic(v, i, x - t, bound + operand.bound);
        break;
    case REF_MUL:
        multiply(v, i, t, operand.bound);
        break;
    case REF_DIV:
        set_arithmetic(v, i, x / t, ref_weighted(before, ref_inverse(operand)).bound);
        break;
    case REF_MINIMUM:
        ref_set(v, i, ref_min(x, t),
                bound_of_greater(ref_scaled(before, -1), ref_scaled(operand, -1)));
        break;
    case REF_MAXIMUM:
        ref_set(v, i, ref_max(x, t), bound_of_greater(before, operand));
        break;
    case REF_MUL_OFFSET:
        multiply(v, i, offset + t, operand.bound + REF_ARITHMETIC_ALLOWANCE * fabs(offset + t));
        break;
    default:
        activate(REF_LEAKY_RELU, t, 0, v, i);
        if (operand.bound > 0 && x < bound)
            ref_set(v, i, v->value[i], v->bound[i] + (bound - x) * operand.bound);
    }
}

/* Grows v to the shape that it and `other` broadcast to. */
static void broadcast(ref_array *v, const ref_shape *other)
{
    ref_shape shape = ref_broadcast_shape(&v->shape, other);
    int64_t count = ref_count(&shape);
    if (count != ref_count(&v->shape)) {
        ref_array grown = ref_zeros(shape);
        ref_cursor from = ref_broadcast_cursor(&v->shape, &shape);
        for (int64_t i = 0; i < count; i++, ref_advance(&from)) {
            grown.value[i] = v->value[from.offset];
            grown.bound[i] = v->bound[from.offset];
        }
        ref_free(v);
        *v = grown;
    }
    v->shape = shape;
}

ref_shape ref_operand_shape(ref_op op, const ref_array *operand, const ref_shape *value)
{
    ref_shape shape = operand ? operand->shape : (ref_shape){0};
    if (op == REF_PRELU && shape.rank == 1) {
        shape.rank = value->rank > 1 ? value->rank - 1 : value->rank;
        for (int axis = 1; axis < shape.rank; axis++)
            shape.size[axis] = 1;
    }
    return shape;
}

/* `a` is the operand if there is no array, and otherwise mul_offset's offset. */
static void apply_binary(ref_op op, double a, const ref_array *operand, ref_array *v)
{
    ref_shape shape = ref_operand_shape(op, operand, &v->shape);
    broadcast(v, &shape);
    ref_cursor at = ref_broadcast_cursor(&shape, &v->shape);
    for (int64_t i = 0, count = ref_count(&v->shape); i < count; i++, ref_advance(&at))
        combine(op, a, v, i, ref_at_or(operand, at.offset, a));
}

/* Rounding is monotonic, so the ends of the bound give all that it can become. That is usually
 * one number, which is how a missing or a truncating conversion shows. */
ref_number ref_stored(ref_number x, nf_dtype dtype)
{
    if (dtype != NF_F16 && dtype != NF_BF16)
        return x;
    const double r = ref_round(x.value, dtype);
    const double low = ref_round(x.value - x.bound, dtype),
                 high = ref_round(x.value + x.bound, dtype);
    return (ref_number){r, low == high ? 0 : ref_max(r - low, high - r)};
}

static void apply_round(nf_dtype dtype, ref_array *target, ref_array *v)
{
    for (int64_t i = 0, count = ref_count(&v->shape); i < count; i++) {
        if (target) {
            target->value[i] = v->value[i];
            target->bound[i] = v->bound[i];
        }
        if (dtype == NF_F16 || dtype == NF_BF16)
            ref_put(v, i, ref_stored(ref_at(v, i), dtype));
    }
}

int64_t ref_gate_run(const ref_step *step, const ref_shape *result)
{
    int64_t run = 1;
    for (int axis = (step->gate_axis + result->rank) % result->rank; axis < result->rank; axis++)
        run *= result->size[axis];
    return run;
}

ref_halves ref_gate_inputs(const ref_step *step, int64_t run, int64_t i)
{
    int64_t first = i + i / run * run, second = first + run;
    return step->gate == NF_FIRST_HALF ? (ref_halves){first, second} : (ref_halves){second, first};
}

static void apply_gate(const ref_step *step, ref_array *v)
{
    ref_array gated = ref_zeros(ref_result_shape(step, &v->shape));
    int64_t run = ref_gate_run(step, &gated.shape);
    for (int64_t i = 0, count = ref_count(&gated.shape); i < count; i++) {
        ref_halves at = ref_gate_inputs(step, run, i);
        ref_put(&gated, i, ref_activate(step->op, step->a, step->b, ref_at(v, at.active)));
        multiply(&gated, i, v->value[at.other], v->bound[at.other]);
    }
    ref_free(v);
    *v = gated;
}

void ref_apply_pointwise(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v)
{
    if (step->op == REF_MODULATE) {
        if (arrays[REF_OPERAND])
            apply_binary(REF_MUL_OFFSET, 1, arrays[REF_OPERAND], v);
        if (arrays[REF_BIAS])
            apply_binary(REF_ADD, 0, arrays[REF_BIAS], v);
    } else if (step->op <= REF_PRELU) {
        apply_binary(step->op, step->a, arrays[REF_OPERAND], v);
    } else if (step->op == REF_NEG) {
        for (int64_t i = 0, count = ref_count(&v->shape); i < count; i++)
            ref_set(v, i, -v->value[i], v->bound[i]);
    } else if (step->op == REF_ROUND || step->op == REF_STORE) {
        apply_round(step->dtype, arrays[REF_OPERAND], v);
    } else if (step->gate) {
        apply_gate(step, v);
    } else {
        for (int64_t i = 0, count = ref_count(&v->shape); i < count; i++)
            activate(step->op, step->a, step->b, v, i);
    }
}
