/* The elementary functions on vectors, for every instruction set. */
#ifndef NF_CPU_KERNELS_ELEMENTARY_H
#define NF_CPU_KERNELS_ELEMENTARY_H

#include "backend_cpu/kernels/vector.h"
#include "core/sine.h"

#include <float.h>

#define LOG2_E 1.44269504F
#define LN_2 0.693147181F

/* Horner's rule, from the highest power down. */
NF_INLINE vec polynomial(vec v, const float *coefficients, int count)
{
    vec sum = vec_splat(coefficients[0]);
    NF_UNROLLED
    for (int i = 1; i < count; i++)
        sum = vec_fma(sum, v, vec_splat(coefficients[i]));
    return sum;
}

/* Powers ---------------------------------------------------------------------------------------
 *
 * Float's powers of two, with the subnormal ones, are more than an exponent field can hold. So each
 * use chooses its window by a *bias*, which is added to the exponent. */

/* 2^(v * factor) is scale * 2^(fraction + 127 - bias), with abs(fraction) <= 1/2. */
typedef struct power {
    vec scale, fraction;
} power;

/* Adding this plus the bias rounds to an integer, and leaves the exponent field in the low bits. */
#define SHIFTER 0x1.8p23F

enum {
    HIGH_BIAS = 126, /* up to the largest float */
    LOW_BIAS = 151   /* down to the smallest subnormal */
};

/* v * factor + bias must round to a number from 0 to 255. At those ends the scale is exactly 0 and
 * infinite, so a masked value costs no underflow, which is slow on some processors. */
NF_INLINE power split_power(vec v, float factor, vec shifter)
{
    const vec scale = vec_splat(factor);
    const vec shifted = factor == 1 ? v + shifter : vec_fma(v, scale, shifter);
    const vec minus_n = shifter - shifted;
    const vec fraction = factor == 1 ? v + minus_n : vec_fma(v, scale, minus_n);
    return (power){(vec)((vec_bits)shifted << 23), fraction};
}

/* A minimax fit of unit * (2^f - 1) / f for abs(f) <= 1/2, with a relative error of 4.4e-7. */
NF_INLINE vec power_slope(vec f, float unit)
{
    const float fit[] = {unit * 0.0013333551F, unit * 0.00966625181F, unit * 0.0555050021F,
                         unit * 0.240223513F, unit * 0.693147143F};
    return polynomial(f, fit, 5);
}

/* unit * 2^f */
NF_INLINE vec power_mantissa(vec f, float unit)
{
    return vec_fma(f, power_slope(f, unit), vec_splat(unit));
}

/* 2^(v * factor), where v * factor lies within -151.4 and 104.4. */
NF_INLINE vec vec_low_power(vec v, float factor)
{
    const power p = split_power(v, factor, vec_splat(SHIFTER + LOW_BIAS));
    return p.scale * power_mantissa(p.fraction, 0x1p-24F);
}

NF_INLINE vec vec_minus_abs(vec v)
{
    return (vec)((vec_bits)v | 0x80000000);
}

NF_INLINE vec vec_with_sign(vec size, vec v)
{
    return (vec)((vec_bits)vec_abs(size) | ((vec_bits)v & 0x80000000));
}

NF_INLINE vec vec_clamp(vec v, float low, float high)
{
    return vec_min(vec_splat(high), vec_max(vec_splat(low), v));
}

/* Arguments beyond these make exp 0 and infinite. */
#define EXP_LOW (-104.6F)
#define EXP_HIGH 88.9F

NF_INLINE vec vec_exp(vec v)
{
    const vec zero = vec_splat(0);
    const vec shifter =
        vec_if_less(v, zero, vec_splat(SHIFTER + LOW_BIAS), vec_splat(SHIFTER + HIGH_BIAS));
    const vec unit = vec_if_less(v, zero, vec_splat(0x1p-24F), vec_splat(2));
    const power p = split_power(vec_clamp(v, EXP_LOW, EXP_HIGH), LOG2_E, shifter);
    return p.scale * (power_mantissa(p.fraction, 1) * unit);
}

/* exp in fewer steps, for v up to 71. Above that it is infinite too soon. */
NF_INLINE vec vec_low_exp(vec v)
{
    return vec_low_power(vec_clamp(v, EXP_LOW, 72.1F), LOG2_E);
}

/* 2^(v * factor) - 1, without cancellation near 0. v * factor must lie within -126.4 and 128.4. */
NF_INLINE vec vec_power_minus_one(vec v, float factor)
{
    const power p = split_power(v, factor, vec_splat(SHIFTER + HIGH_BIAS));
    const vec rest = vec_fma(p.scale, vec_splat(2), vec_splat(-1));
    return vec_fma(p.scale, p.fraction * power_slope(p.fraction, 2), rest);
}

/* 1 / (1 + exp(-v)). A division is due anyway, so 2^f is the ratio of f^2 + k f + a to f^2 - k f +
 * a, a minimax fit with a relative error of 4.4e-7. Both sides of the division are scaled by 2^-32,
 * so that exp(-v) overflows only after the result has passed the smallest subnormal. */
NF_INLINE vec vec_sigmoid(vec v)
{
    enum { BIAS = 127 - 32 };
    const float k = 8.67783928F, a = 25.0391083F, unit = 0x1p-32F;
    const float below_fit[] = {unit, unit * -k, unit * a};
    const power p = split_power(vec_clamp(v, -110.9F, 65.8F), -LOG2_E, vec_splat(SHIFTER + BIAS));
    const vec above = vec_fma(p.fraction, p.fraction + k, vec_splat(a));
    const vec below = polynomial(p.fraction, below_fit, 3);
    return below / vec_fma(p.scale, above, below);
}

/* Logarithms ----------------------------------------------------------------------------------- */

/* log(1 + v) for v from 0 to 1, as the series of 2 atanh(v / (2 + v)). */
NF_INLINE vec vec_small_log1p(vec v)
{
    static const float series[] = {2.0F / 11, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2};
    const vec share = 1.0F / (v + 2.0F);
    const vec s = vec_max(vec_splat(0x1p-20F), v) * share; /* or its square might be denormal */
    return v * (share * polynomial(s * s, series, 6));
}

/* log(v) is exponent * log(2) + rest, with abs(rest) <= log(2) / 2. */
typedef struct logarithm {
    vec exponent, rest;
} logarithm;

/* For a positive, finite v. Its mantissa m is taken from sqrt(1/2) to sqrt(2), so that nothing
 * cancels near 1, and log(m) is the series of 2 atanh((m - 1) / (m + 1)). */
NF_INLINE logarithm split_log(vec v)
{
    static const float series[] = {2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2};
    const uint32_t least = float_bits(0.707106781F);
    const vec smallest = vec_splat(FLT_MIN);
    const vec normal = v * vec_if_less(v, smallest, vec_splat(0x1p23F), vec_splat(1));
    const vec bias = vec_if_less(v, smallest, vec_splat(0x1p23F + 150), vec_splat(0x1p23F + 127));
    const vec_bits bits = (vec_bits)normal + (float_bits(1) - least);
    const vec m = (vec)((bits & 0x7fffff) + least), s = (m - 1.0F) / (m + 1.0F);
    return (logarithm){(vec)(bits >> 23 | float_bits(0x1p23F)) - bias,
                       s * polynomial(s * s, series, 5)};
}

/* `then` where v is positive and finite. */
NF_INLINE vec vec_if_ordinary(vec v, vec then, vec otherwise)
{
    return vec_if_less(vec_splat(0), v, vec_if_less(v, vec_splat(INFINITY), then, otherwise),
                       otherwise);
}

NF_INLINE vec vec_log(vec v)
{
    const logarithm l = split_log(v);
    const vec unless_negative = vec_if_less(v, vec_splat(1), vec_splat(-INFINITY), v);
    return vec_if_ordinary(v, vec_fma(l.exponent, vec_splat(LN_2), l.rest),
                           vec_if_less(v, vec_splat(0), vec_splat(NAN), unless_negative));
}

/* v^p for a v that is not negative, and a finite p that is not 0. One float would hold
 * p * log2(v) only to 1e-5, so its larger part is exact: 12 bits of p times v's exponent. The
 * result is scaled in two halves, to reach both the subnormals and infinity. */
NF_INLINE vec vec_positive_pow(vec v, float p)
{
    const logarithm l = split_log(v);
    const vec high = (vec)((vec_bits)vec_splat(p) & 0xfffff000), head = high * l.exponent;
    const vec tail = vec_fma(p - high, l.exponent, l.rest * LOG2_E * p);
    const vec shifted = vec_clamp(head + tail, -200, 200) + (SHIFTER + 2 * 127);
    const vec fraction = vec_clamp(head - (shifted - (SHIFTER + 2 * 127)) + tail, -1, 1);
    const vec_bits both = (vec_bits)shifted & 0x1ff, half = both >> 1;
    const vec result = power_mantissa(fraction, 1) * (vec)(half << 23) * (vec)((both - half) << 23);
    return vec_if_ordinary(v, result, vec_max(vec_splat(0), (v - 1.0F) * (p * INFINITY)));
}

/* `sign` is (-1)^p. Where that is NaN, -0 and -inf count as positive, as in C's pow. */
NF_INLINE vec vec_pow(vec v, float p, float sign)
{
    const vec size = vec_abs(v), result = vec_positive_pow(size, p);
    const vec factor = vec_splat(sign), one = vec_splat(1);
    const vec if_negative = vec_if_ordinary(size, factor, vec_if_nan(factor, one, factor));
    return result * vec_if_less(vec_with_sign(one, v), one, if_negative, one);
}

/* Sines ---------------------------------------------------------------------------------------- */

/* Folds the huge lanes. It makes no call, around which the interpreter would spill its block. */
NF_INLINE vec fold_huge_angles(vec v, float quarters)
{
    float lanes[LANES];
    vec_write(lanes, v);
    _Pragma("GCC unroll 1") for (int i = 0; i < LANES; i++)
    {
        if (fabsf(lanes[i]) > NF_HUGE_ANGLE)
            lanes[i] = nf_fold_angle(float_bits(lanes[i]), (unsigned)quarters);
    }
    return vec_read(lanes);
}

/* sin(v + quarters * pi/2), by Taylor's series around the nearest multiple of pi/2. */
NF_INLINE vec vec_sine(vec v, float quarters)
{
    /* Parts of 8 bits, whose products with n are exact even where vec_fma rounds twice. */
    static const float half_pi[] = {0x1.92p0F,  0x1.fap-12F, 0x1.54p-20F,
                                    0x1.1p-30F, 0x1.68p-39F, 0x1.846988p-48F};
    static const float sine[] = {1.0F / 362880, -1.0F / 5040, 1.0F / 120, -1.0F / 6, 1};
    static const float cosine[] = {1.0F / 40320, -1.0F / 720, 1.0F / 24, -0.5F, 1};
    const vec size = vec_abs(v), huge = vec_splat(NF_HUGE_ANGLE);
    vec shifter = vec_splat(SHIFTER + quarters);
    if (__builtin_expect(vec_any_less(huge, size), false)) {
        v = fold_huge_angles(v, quarters);
        shifter = vec_if_less(huge, size, vec_splat(SHIFTER), shifter);
    }
    const vec shifted = vec_fma(v, vec_splat(0.636619772F), shifter), n = shifted - shifter;
    NF_UNROLLED
    for (int i = 0; i < 6; i++)
        v = vec_fma(n, vec_splat(-half_pi[i]), v);
    const vec square = vec_fma(v, v, vec_splat(0x1p-40F)); /* or it might be denormal */
    const vec_bits quadrant = (vec_bits)shifted, is_odd = -(quadrant & 1);
    const vec_bits result = ((vec_bits)polynomial(square, cosine, 5) & is_odd) |
                            ((vec_bits)(v * polynomial(square, sine, 5)) & ~is_odd);
    return (vec)(result ^ (quadrant & 2) << 30);
}

#endif
