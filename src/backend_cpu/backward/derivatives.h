/* The derivative of each pointwise operation in core/ops.h, for every instruction set. */
#ifndef NF_CPU_BACKWARD_DERIVATIVES_H
#define NF_CPU_BACKWARD_DERIVATIVES_H

#include "backend_cpu/kernels/formulas.h"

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

#define UNUSED __attribute__((unused))
#define BACK(name) NF_INLINE vec back_##name(UNUSED vec g, UNUSED vec v, UNUSED scalars s)

BACK(relu)
{
    return UNLESS(v <= 0.0F, g);
}

/* A strict step comes with its limits moved inwards by one float. */
BACK(clamp)
{
    return WHERE(v >= s.a, WHERE(v <= s.b, g));
}

BACK(elu)
{
    return g * vec_if_less(vec_splat(0), v, vec_splat(s.b), vec_low_exp(v) * s.a);
}

BACK(sigmoid)
{
    return g * sigmoid_slope(v);
}

BACK(tanh)
{
    return g * (4.0F * sigmoid_slope(v + v));
}

BACK(gelu)
{
    const vec bell = vec_low_power(vec_min(vec_splat(-2 * EXP_LOW), v * v), -LOG2_E / 2);
    return g * vec_fma(v * 0.398942280F, bell, vec_normal_share(v));
}

BACK(gelu_tanh)
{
    const float c = 1.59576912F; /* as in the formula, whose sigmoid is of 2u */
    const vec square = vec_min(vec_splat(256), v * v); /* beyond this the gate is 0 or 1 */
    return g * gated_slope(v, v * vec_fma(square, vec_splat(c * 0.044715F), vec_splat(c)),
                           vec_fma(square, vec_splat(c * 0.134145F), vec_splat(c)));
}

BACK(silu)
{
    return g * gated_slope(v, v, vec_splat(1));
}

BACK(mish)
{
    /* With the formula's n, h is n / (n + 2), and sigmoid(v) (1 - h^2) is 4 e (e + 1) / (n + 2)^2.
     * That must vanish where e is clamped. */
    const vec e = vec_low_power(vec_clamp(v, EXP_LOW, 20), LOG2_E), n = e * (e + 2.0F);
    const vec share = 1.0F / (n + 2.0F), bend = (4.0F * e * share) * ((e + 1.0F) * share);
    return g * vec_fma(v, UNLESS(v > 20.0F, bend), n * share);
}

BACK(softplus)
{
    const vec z = v * s.a;
    return vec_if_less(vec_splat(s.b), z, g, g * vec_sigmoid(z));
}

BACK(softsign)
{
    const vec sum = 1.0F + vec_abs(v);
    return g / (sum * sum);
}

BACK(hardsigmoid)
{
    return WHERE(vec_abs(v) < 3.0F, g * (1.0F / 6));
}

BACK(hardswish)
{
    const vec slope = vec_fma(v, vec_splat(1.0F / 3), vec_splat(0.5F));
    return UNLESS(v <= -3.0F, vec_if_less(v, vec_splat(3), g * slope, g));
}

BACK(exp)
{
    return g * vec_exp(v);
}

BACK(round_f16)
{
    return g;
}

BACK(round_bf16)
{
    return g;
}

BACK(fill)
{
    return vec_splat(0);
}

/* Binary operations ---------------------------------------------------------------------------- */

/* Defines an operation's two derivatives: towards its input, and towards its operand. */
#define BACK_TO_BOTH(name, to_input, to_operand)                                                   \
    NF_INLINE vec back_##name(vec g, UNUSED vec v, UNUSED vec t, UNUSED scalars s)                 \
    {                                                                                              \
        return to_input;                                                                           \
    }                                                                                              \
    NF_INLINE vec back_to_operand_##name(UNUSED vec g, UNUSED vec v, UNUSED vec t)                 \
    {                                                                                              \
        return to_operand;                                                                         \
    }

/* a's share of the gradient of min(a, b). */
NF_INLINE vec share_of_lesser(vec g, vec a, vec b)
{
    return UNLESS(a > b, g * (1.0F - WHERE(a == b, vec_splat(0.5F))));
}

/* As in PyTorch it is 0 once the sigmoid rounds to 1, so that no huge factors overflow there. */
NF_INLINE vec glu_slope(vec sigmoid)
{
    return (1.0F - sigmoid) * sigmoid;
}

BACK_TO_BOTH(add, g, g)
BACK_TO_BOTH(sub, g, -g)
BACK_TO_BOTH(mul, (g * t), (g * v))
BACK_TO_BOTH(mul_offset, op_mul_offset(g, t, s), (g * v))
BACK_TO_BOTH(div, g / t, (-g * (v / t / t)))
BACK_TO_BOTH(div_std, op_div_std(g, t, s), vec_splat(0))
BACK_TO_BOTH(minimum, share_of_lesser(g, v, t), share_of_lesser(g, t, v))
BACK_TO_BOTH(maximum, share_of_lesser(g, t, v), share_of_lesser(g, v, t))
BACK_TO_BOTH(prelu, vec_if_less(vec_splat(0), v, g, (g * t)), UNLESS(v > 0.0F, (g * v)))
BACK_TO_BOTH(glu, (g * glu_slope(vec_sigmoid(v))) * t, (g * vec_sigmoid(v)))

#endif
