/* The formula of each pointwise operation in core/ops.h, and the derivative of each unary one, for
 * every instruction set. */
#ifndef NF_CPU_KERNELS_FORMULAS_H
#define NF_CPU_KERNELS_FORMULAS_H

#include "backend_cpu/kernels/elementary.h"
#include "core/ops.h"

/* `then` in the lanes where a comparison of vectors holds, and 0 in the others. */
#define WHERE(comparison, then) ((vec)((vec_bits)(comparison) & (vec_bits)(then)))
#define UNLESS(comparison, then) WHERE(~(comparison), then)

NF_INLINE vec vec_sign(vec v)
{
    return WHERE(v > 0.0F, vec_splat(1)) - WHERE(v < 0.0F, vec_splat(1));
}

/* The sigmoid's slope. It is even, and from the negative side nothing cancels. */
NF_INLINE vec sigmoid_slope(vec v)
{
    const vec e = vec_low_exp(vec_minus_abs(v)), sum = 1.0F + e;
    return e / (sum * sum);
}

/* The slope of v * sigmoid(u), given the slope of u. */
NF_INLINE vec gated_slope(vec v, vec u, vec slope)
{
    const vec gate = vec_sigmoid(u);
    return vec_fma(v * gate, (1.0F - gate) * slope, gate);
}

/* Unary operations ----------------------------------------------------------------------------- */

/* A step's scalars. */
typedef struct scalars {
    float a, b;
} scalars;

/* Long and rare formulas go over a block in a loop through memory, to save code. */
#define IS_LONG(op)                                                                                \
    ((op) == NF_OP_POW || (op) == NF_OP_LOG || (op) == NF_OP_LOG1P || (op) == NF_OP_ERF ||         \
     (op) == NF_OP_SIN)

/* Sets each of `count` vectors r[j] to the expression, which sees the old one as `old`. */
#define MAP_VECTORS(in_loop, r, count, expression)                                                 \
    if (in_loop) {                                                                                 \
        vec spilled[8];                                                                            \
        NF_UNROLLED for (int j = 0; j < (count); j++) spilled[j] = (r)[j];                         \
        NF_ROLLED for (int j = 0; j < (count); j++)                                                \
        {                                                                                          \
            const vec old = spilled[j];                                                            \
            spilled[j] = expression;                                                               \
        }                                                                                          \
        NF_UNROLLED for (int j = 0; j < (count); j++)(r)[j] = spilled[j];                          \
    } else {                                                                                       \
        NF_UNROLLED for (int j = 0; j < (count); j++)                                              \
        {                                                                                          \
            const vec old = (r)[j];                                                                \
            (r)[j] = expression;                                                                   \
        }                                                                                          \
    }

#define UNUSED __attribute__((unused))
#define UNARY(name) NF_INLINE vec op_##name(vec v, UNUSED scalars s)
#define BACK(name) NF_INLINE vec back_##name(UNUSED vec g, UNUSED vec v, UNUSED scalars s)

UNARY(relu)
{
    return vec_max(vec_splat(0), v);
}

BACK(relu)
{
    return UNLESS(v <= 0.0F, g);
}

UNARY(clamp)
{
    return vec_clamp(v, s.a, s.b);
}

/* A strict step comes with its limits moved inwards by one float. */
BACK(clamp)
{
    return WHERE(v >= s.a, WHERE(v <= s.b, g));
}

UNARY(elu)
{
    const vec below = vec_power_minus_one(vec_clamp(v, -87.3F, 0), LOG2_E);
    return vec_if_less(vec_splat(0), v, v * s.b, below * s.a);
}

BACK(elu)
{
    return g * vec_if_less(vec_splat(0), v, vec_splat(s.b), vec_low_exp(v) * s.a);
}

UNARY(sigmoid)
{
    return vec_sigmoid(v);
}

BACK(sigmoid)
{
    return g * sigmoid_slope(v);
}

UNARY(tanh)
{
    const vec e = vec_power_minus_one(vec_clamp(v, -10, 10), 2 * LOG2_E);
    return e / (e + 2.0F);
}

BACK(tanh)
{
    return g * (4.0F * sigmoid_slope(v + v));
}

/* The standard normal distribution's share below a negative u is 2^(u * ratio - 1). This minimax
 * fit uses 42% of GELU's allowance, and the share keeps falling outside the fitted range. */
NF_INLINE vec normal_tail_ratio(vec u)
{
    static const float fit[] = {0.0004789829F, 0.00714555054F, 0.0520515881F, -0.459646683F,
                                1.15100092F};
    return polynomial(u, fit, 5);
}

/* The standard normal distribution's share below v. */
NF_INLINE vec vec_normal_share(vec v)
{
    const vec u = vec_minus_abs(v), log_tail = vec_fma(u, normal_tail_ratio(u), vec_splat(-1));
    const vec tail = vec_low_power(vec_max(vec_splat(-LOW_BIAS), log_tail), 1);
    return vec_if_less(v, vec_splat(0), tail, 1.0F - tail);
}

/* v * vec_normal_share(v) in fewer steps: max(v, 0) - abs(v) * tail, with the power written out. */
UNARY(gelu)
{
    /* As power_slope's, with a term less. That takes another 22% of the allowance. */
    static const float slope[] = {2 * 0.00958285481F, 2 * 0.0559064262F, 2 * 0.240240991F,
                                  2 * 0.693124175F};
    /* Here the tail becomes exactly 0. Only -inf still reaches it as a factor, and gives NaN. */
    const float reach = 11.5145F;
    const vec minus_abs = vec_minus_abs(vec_min(vec_splat(reach), v));
    const vec u = vec_max(vec_splat(-reach), minus_abs), ratio = normal_tail_ratio(u);
    const vec shifter = vec_splat(SHIFTER + 125), shifted = vec_fma(u, ratio, shifter);
    const vec fraction = vec_fma(u, ratio, shifter - shifted);
    const vec mantissa = vec_fma(fraction, polynomial(fraction, slope, 4), vec_splat(2));
    return vec_fma(minus_abs * (vec)((vec_bits)shifted << 23), mantissa, vec_max(vec_splat(0), v));
}

BACK(gelu)
{
    const vec bell = vec_low_power(vec_min(vec_splat(-2 * EXP_LOW), v * v), -LOG2_E / 2);
    return g * vec_fma(v * 0.398942280F, bell, vec_normal_share(v));
}

UNARY(gelu_tanh)
{
    /* (1 + tanh(u)) / 2 is the sigmoid of 2u. */
    const float c = 1.59576912F;
    const vec twice_u = v * vec_fma(v * v, vec_splat(c * 0.044715F), vec_splat(c));
    return v * vec_sigmoid(twice_u);
}

BACK(gelu_tanh)
{
    const float c = 1.59576912F; /* as in the formula, whose sigmoid is of 2u */
    const vec square = vec_min(vec_splat(256), v * v); /* beyond this the gate is 0 or 1 */
    return g * gated_slope(v, v * vec_fma(square, vec_splat(c * 0.044715F), vec_splat(c)),
                           vec_fma(square, vec_splat(c * 0.134145F), vec_splat(c)));
}

UNARY(silu)
{
    return v * vec_sigmoid(v);
}

BACK(silu)
{
    return g * gated_slope(v, v, vec_splat(1));
}

UNARY(mish)
{
    /* tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), and rounds to 1 well below v = 20. */
    const vec e = vec_low_power(vec_clamp(v, EXP_LOW, 20), LOG2_E), n = e * (e + 2.0F);
    return v * (n / (n + 2.0F));
}

BACK(mish)
{
    /* With the formula's n, h is n / (n + 2), and sigmoid(v) (1 - h^2) is 4 e (e + 1) / (n + 2)^2.
     * That must vanish where e is clamped. */
    const vec e = vec_low_power(vec_clamp(v, EXP_LOW, 20), LOG2_E), n = e * (e + 2.0F);
    const vec share = 1.0F / (n + 2.0F), bend = (4.0F * e * share) * ((e + 1.0F) * share);
    return g * vec_fma(v, UNLESS(v > 20.0F, bend), n * share);
}

UNARY(softplus)
{
    const vec z = v * s.a;
    const vec smooth = vec_max(vec_splat(0), z) + vec_small_log1p(vec_low_exp(vec_minus_abs(z)));
    return vec_if_less(vec_splat(s.b), z, v, smooth / s.a);
}

BACK(softplus)
{
    const vec z = v * s.a;
    return vec_if_less(vec_splat(s.b), z, g, g * vec_sigmoid(z));
}

UNARY(softsign)
{
    return v / (1.0F + vec_abs(v));
}

BACK(softsign)
{
    const vec sum = 1.0F + vec_abs(v);
    return g / (sum * sum);
}

UNARY(hardsigmoid)
{
    return vec_clamp(v + 3.0F, 0, 6) * (1.0F / 6);
}

BACK(hardsigmoid)
{
    return WHERE(vec_abs(v) < 3.0F, g * (1.0F / 6));
}

UNARY(hardswish)
{
    return v * op_hardsigmoid(v, s);
}

BACK(hardswish)
{
    const vec slope = vec_fma(v, vec_splat(1.0F / 3), vec_splat(0.5F));
    return UNLESS(v <= -3.0F, vec_if_less(v, vec_splat(3), g * slope, g));
}

UNARY(exp)
{
    return vec_exp(v);
}

BACK(exp)
{
    return g * vec_exp(v);
}

UNARY(abs)
{
    return vec_abs(v);
}

BACK(abs)
{
    return g * vec_sign(v);
}

UNARY(square)
{
    return v * v;
}

BACK(square)
{
    return g * (v + v);
}

UNARY(cube)
{
    return v * v * v;
}

BACK(cube)
{
    return g * (3.0F * (v * v));
}

UNARY(sqrt)
{
    return vec_sqrt(v);
}

BACK(sqrt)
{
    return g / (2.0F * vec_sqrt(v));
}

UNARY(rsqrt)
{
    return 1.0F / vec_sqrt(v);
}

BACK(rsqrt)
{
    const vec r = op_rsqrt(v, s);
    return g * (-0.5F * r * r * r);
}

UNARY(reciprocal)
{
    return 1.0F / v;
}

BACK(reciprocal)
{
    const vec r = 1.0F / v;
    return -g * (r * r);
}

UNARY(pow)
{
    return vec_pow(v, s.a, s.b);
}

BACK(pow)
{
    return g * (s.a * vec_pow(v, s.a - 1, -s.b));
}

UNARY(log)
{
    return vec_log(v);
}

BACK(log)
{
    return g / v;
}

UNARY(log1p)
{
    /* What the sum loses in rounding comes back times the logarithm's slope. */
    const vec sum = 1.0F + v, lost = (v - (sum - 1.0F)) / sum;
    return vec_with_sign(vec_log(sum) + vec_if_ordinary(sum, lost, vec_splat(0)), v);
}

BACK(log1p)
{
    return g / (1.0F + v);
}

UNARY(erf)
{
    /* Taylor's series below 1/2. From there to 4, where erf rounds to 1, a minimax fit of
     * log2(1 - erf(x)) / x leaves a relative error of 4e-7. */
    static const float series[] = {0.00522397763F, -0.0268661706F, 0.112837917F, -0.376126389F,
                                   1.12837917F};
    static const float fit[] = {-0.00279075365F, 0.0288612079F, -0.14745593F, -0.919335917F,
                                -1.62769388F};
    const vec x = vec_min(vec_splat(4), vec_abs(v));
    const vec raised = vec_max(vec_splat(0x1p-20F), x); /* or its square might be denormal */
    const vec small = x * polynomial(raised * raised, series, 5);
    const vec large = 1.0F - vec_low_power(raised * polynomial(raised, fit, 5), 1);
    return vec_with_sign(vec_if_less(x, vec_splat(0.5F), small, large), v);
}

BACK(erf)
{
    return g * (1.12837917F * vec_low_exp(-v * v));
}

UNARY(sin)
{
    return vec_sine(v, s.a);
}

BACK(sin)
{
    return g * vec_sine(v, s.a + 1);
}

UNARY(round_f16)
{
    return vec_widen_f16(vec_pack_f16(v, v));
}

BACK(round_f16)
{
    return g;
}

UNARY(round_bf16)
{
    const vec_bits bits = (vec_bits)v;
    return vec_if_nan(v, v, (vec)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000));
}

BACK(round_bf16)
{
    return g;
}

UNARY(fill)
{
    (void)v;
    return vec_splat(s.a);
}

BACK(fill)
{
    return vec_splat(0);
}

/* Binary operations ---------------------------------------------------------------------------- */

NF_INLINE vec vec_minimum(vec a, vec b)
{
    return vec_if_nan(a, a, vec_min(a, b));
}

NF_INLINE vec vec_maximum(vec a, vec b)
{
    return vec_if_nan(a, a, vec_max(a, b));
}

#define BINARY(name) NF_INLINE vec op_##name(vec v, vec t, UNUSED scalars s)

BINARY(add)
{
    return v + t;
}

BINARY(sub)
{
    return v - t;
}

BINARY(mul)
{
    return v * t;
}

BINARY(mul_offset)
{
    return v * (t + s.a);
}

BINARY(div)
{
    return v / t;
}

BINARY(div_std)
{
    return v * (1.0F / vec_sqrt(t + s.a)); /* so that a scalar t costs one division a block */
}

BINARY(minimum)
{
    return vec_minimum(v, t);
}

BINARY(maximum)
{
    return vec_maximum(v, t);
}

BINARY(prelu)
{
    return vec_if_less(vec_splat(0), v, v, t * v);
}

BINARY(glu)
{
    return vec_sigmoid(v) * t;
}

NF_INLINE vec vec_if_zero(vec t, vec then, vec otherwise)
{
    const vec_ints is_zero = t == 0.0F;
    return (vec)(((vec_ints)then & is_zero) | ((vec_ints)otherwise & ~is_zero));
}

BINARY(fill_where)
{
    return vec_if_zero(t, v, vec_splat(s.a));
}

BINARY(fill_unless)
{
    return vec_if_zero(t, vec_splat(s.a), v);
}

BINARY(fill_negative)
{
    return vec_if_less(t, vec_splat(0), vec_splat(s.a), v);
}

BINARY(drop)
{
    return v * vec_if_less(t, vec_splat(s.a), vec_splat(0), vec_splat(1));
}

BINARY(miss)
{
    return vec_if_nan(t, vec_splat(0), UNLESS(t == v, vec_splat(INFINITY)));
}

BINARY(load)
{
    (void)v;
    return t;
}

#endif
