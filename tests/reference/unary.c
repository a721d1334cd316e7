/* The functions of one value, with their slopes. */
#include "reference/internal.h"

/* MinGW's own sine and cosine know only the x87's 66 bits of pi, so these are the C runtime's. */
#ifdef __MINGW32__
extern double (*__imp_sin)(double), (*__imp_cos)(double);
#define sin(x) __imp_sin(x)
#define cos(x) __imp_cos(x)
#endif

static double clamp(double x, double min, double max)
{
    return ref_min(ref_max(x, min), max);
}

/* PyTorch takes square roots as such, and they differ from C's pow at -0 and -inf. */
static double power(double x, double exponent)
{
    return exponent == 0.5 ? sqrt(x) : exponent == -0.5 ? 1 / sqrt(x) : pow(x, exponent);
}

static double evaluate(ref_op op, double a, double b, double x)
{
    switch (op) {
    case REF_EXP:
        return exp(x);
    case REF_ABS:
        return fabs(x);
    case REF_SQUARE:
        return x * x;
    case REF_SQRT:
        return sqrt(x);
    case REF_RSQRT:
        return 1 / sqrt(x);
    case REF_RECIPROCAL:
        return 1 / x;
    case REF_LOG:
        return log(x);
    case REF_LOG1P:
        return log1p(x);
    case REF_ERF:
        return erf(x);
    case REF_SIN:
        return sin(x);
    case REF_COS:
        return cos(x);
    case REF_POW:
        return power(x, a);
    case REF_RELU:
        return ref_max(x, 0);
    case REF_LEAKY_RELU:
        return x > 0 ? x : a * x;
    case REF_CLAMP:
    case REF_HARDTANH:
        return clamp(x, a, b);
    case REF_ELU:
        return x > 0 ? x : a * expm1(x);
    case REF_SELU:
        return REF_SELU_SCALE * (x > 0 ? x : REF_SELU_ALPHA * expm1(x));
    case REF_SIGMOID:
        return ref_sigmoid(x);
    case REF_TANH:
        return tanh(x);
    case REF_GELU:
        return x * erfc(-x / sqrt(2)) / 2;
    case REF_GELU_TANH:
        return x * ref_sigmoid(2 * sqrt(2 / M_PI) * (x + 0.044715 * x * x * x));
    case REF_SILU:
        return x * ref_sigmoid(x);
    case REF_MISH:
        return x * tanh(ref_log1p_exp(x));
    case REF_SOFTPLUS: /* It jumps at the threshold, so the side is chosen in f32. */
        return ref_round(a * x, NF_F32) > b ? x : ref_log1p_exp(a * x) / a;
    case REF_SOFTSIGN:
        return x / (1 + fabs(x));
    case REF_HARDSIGMOID:
        return clamp(x + 3, 0, 6) / 6;
    case REF_HARDSWISH:
        return x * clamp(x + 3, 0, 6) / 6;
    default:
        return NAN;
    }
}

static double allowance(ref_op op, double a, double x, double r)
{
    if (op == REF_ABS)
        return 0;
    if (op == REF_SQUARE)
        return 0x1p-23 * r;
    if (op == REF_POW && fabs(a) > 32)
        return 5e-5 * fabs(r);
    return 1e-5 * fabs(r) + (ref_is_relative(op) ? 0 : 1e-6 * ref_min(1, fabs(x)));
}

/* Differences across a pole say nothing of the values between. */
static bool spans_a_pole(ref_op op, double a, ref_number v)
{
    return fabs(v.value) < v.bound && (op == REF_RECIPROCAL || (op == REF_POW && a < 0));
}

ref_number ref_activate(ref_op op, double a, double b, ref_number v)
{
    double x = v.value, bound = v.bound;
    double r = evaluate(op, a, b, x);
    if (ref_is_periodic(op))
        return (ref_number){r, ref_periodic_drift(r, bound) + allowance(op, a, x, r)};
    /* Differences in place of a derivative stay right across a kink. */
    double carried = bound == 0 ? 0
                                : ref_max(fabs(evaluate(op, a, b, x - bound) - r),
                                          fabs(evaluate(op, a, b, x + bound) - r));
    return (ref_number){r, spans_a_pole(op, a, v) ? INFINITY : carried + allowance(op, a, x, r)};
}

/* Slopes --------------------------------------------------------------------------------------- */

/* Beyond this every curve is straight in f32. Terms that cancel there count no larger than here,
 * or their size would excuse any result. */
#define SATURATED 20

static ref_slope gelu_slope(double x)
{
    double bell = x * exp(-x * x / 2) / sqrt(2 * M_PI), tail = erfc(-x / sqrt(2)) / 2;
    return (ref_slope){tail + bell, 0.5 + fabs(tail - 0.5) + fabs(bell), false};
}

static ref_slope gelu_tanh_slope(double x, double size)
{
    double root = sqrt(2 / M_PI), h = tanh(root * (x + 0.044715 * x * x * x));
    return (ref_slope){(1 + h + x * (1 - h * h) * root * (1 + 0.134145 * x * x)) / 2,
                       (1 + fabs(h) + size * (1 + h * h) * root * (1 + 0.134145 * size * size)) / 2,
                       false};
}

static ref_slope sigmoid_slope(ref_op op, double x, double size)
{
    double s = ref_sigmoid(x);
    if (op == REF_SIGMOID)
        return (ref_slope){s * (1 - s), s * (1 + s), false};
    if (op == REF_SILU)
        return (ref_slope){s + x * s * (1 - s), s + size * s * (1 + s), false};
    double h = tanh(ref_log1p_exp(x));
    return (ref_slope){h + x * s * (1 - h * h), h + size * s * (1 + h * h), false};
}

/* A factor that is formed in f32 before it meets the gradient. */
static double in_f32_range(double factor)
{
    return isinf(ref_round(factor, NF_F32)) ? factor * INFINITY : factor;
}

static ref_slope power_slope(double x, double exponent)
{
    if (exponent == 0)
        return ref_passing_if(false, 0);
    if (exponent == 0.5)
        return (ref_slope){.value = 0.5 / sqrt(x)};
    if (exponent == -0.5)
        return (ref_slope){.value = in_f32_range(-0.5 * pow(sqrt(x), -3))};
    return (ref_slope){.value = in_f32_range(exponent * in_f32_range(pow(x, exponent - 1)))};
}

ref_slope ref_unary_slope(ref_op op, double a, double b, double x)
{
    double size = ref_min(fabs(x), SATURATED);
    switch (op) {
    case REF_EXP:
        return (ref_slope){.value = exp(x) > FLT_MAX ? INFINITY : exp(x)};
    case REF_ABS:
        return (ref_slope){.value = (x > 0) - (x < 0)};
    case REF_SQUARE:
        return power_slope(x, 2);
    case REF_SQRT:
        return power_slope(x, 0.5);
    case REF_RSQRT:
        return power_slope(x, -0.5);
    case REF_RECIPROCAL:
        return power_slope(x, -1);
    case REF_LOG:
        return (ref_slope){.value = 1 / x};
    case REF_LOG1P:
        return (ref_slope){.value = 1 / (1 + x)};
    case REF_ERF:
        return (ref_slope){.value = 2 / sqrt(M_PI) * exp(-x * x)};
    case REF_SIN:
        return (ref_slope){.value = cos(x)};
    case REF_COS:
        return (ref_slope){.value = -sin(x)};
    case REF_POW:
        return power_slope(x, a);
    case REF_RELU:
        return ref_passing_if(!(x <= 0), 1);
    case REF_LEAKY_RELU:
        return (ref_slope){.value = x > 0 ? 1 : a};
    case REF_CLAMP:
        return ref_passing_if(a <= x && x <= b, 1);
    case REF_HARDTANH:
        return ref_passing_if(a < x && x < b, 1);
    case REF_ELU:
        return (ref_slope){.value = x > 0 ? 1 : a * exp(x)};
    case REF_SELU:
        return (ref_slope){.value = REF_SELU_SCALE * (x > 0 ? 1 : REF_SELU_ALPHA * exp(x))};
    case REF_TANH:
        return (ref_slope){1 - tanh(x) * tanh(x), 1 + tanh(x) * tanh(x), false};
    case REF_GELU:
        return gelu_slope(x);
    case REF_GELU_TANH:
        return gelu_tanh_slope(x, size);
    case REF_SOFTPLUS:
        return (ref_slope){.value = ref_round(a * x, NF_F32) > b ? 1 : ref_sigmoid(a * x)};
    case REF_SOFTSIGN:
        return (ref_slope){.value = 1 / ((1 + fabs(x)) * (1 + fabs(x)))};
    case REF_HARDSIGMOID:
        return ref_passing_if(-3 < x && x < 3, 1.0 / 6);
    case REF_HARDSWISH:
        return -3 < x && x < 3 ? (ref_slope){x / 3 + 0.5, size / 3 + 0.5, false}
                               : ref_passing_if(!(x <= -3), 1);
    default:
        return sigmoid_slope(op, x, size);
    }
}
