/* The pointwise operations of core/ops.h, one value at a time. After each unary one comes its
 * derivative, which makes v's gradient from g, the result's. */

/* For a long formula that few chains have. CUDA's forward interpreters call one copy of it. */
#ifndef NF_UNCOMMON
#define NF_UNCOMMON NF_FN
#endif

#define NF_LOG2_E 1.44269504f
#define NF_LN_2 0.693147181f

/* Below this, exp(v) - 1 cancels too much and a short series is exact enough. */
#define NF_SERIES_LIMIT 0.125f

/* Every subnormal times 2^NF_LIFT is a normal number, which the fast functions don't flush. Hot
 * loops work on values so lifted, since gradual_exp2 takes three more instructions. */
#define NF_LIFT 24.0f
#define NF_UNLIFT 0x1p-24f

/* For terms that are added to 1 or more. */
NF_FN float fast_exp(float v)
{
    return fast_exp2(v * NF_LOG2_E);
}

NF_FN float gradual_exp(float v)
{
    return gradual_exp2(v * NF_LOG2_E);
}

/* 1 / (1 + 2^(v * factor)) */
NF_FN float logistic(float v, float factor)
{
    return fast_reciprocal(NF_UNLIFT + fast_exp2(fma(v, factor, -NF_LIFT))) * NF_UNLIFT;
}

NF_FN bool is_positive_and_finite(float v)
{
    return bits_of_float(v) - 1u < 0x7f7fffffu;
}

/* log(v) is *exponent * log(2) plus the result, for a positive, finite v. Its mantissa m is taken
 * from sqrt(1/2) to sqrt(2), so that nothing cancels near 1, and log(m) is the series of
 * 2 atanh((m - 1) / (m + 1)). */
NF_FN float split_log(float v, float *exponent)
{
    const nf_u32 least = 0x3f3504f3u;
    const bool subnormal = v < 0x1p-126f;
    const nf_u32 bits = bits_of_float(subnormal ? v * 0x1p23f : v) + (0x3f800000u - least);
    *exponent = (float)((int)(bits >> 23) - (subnormal ? 150 : 127));
    const float m = float_of_bits((bits & 0x7fffffu) + least);
    const float s = (m - 1.0f) * fast_reciprocal(m + 1.0f), q = s * s;
    return s * fma(q, fma(q, fma(q, fma(q, 2.0f / 9, 2.0f / 7), 2.0f / 5), 2.0f / 3), 2.0f);
}

NF_FN float op_relu(float v, float a, float b)
{
    return max_or_nan(v, 0.0f);
}

NF_FN float back_relu(float g, float v, float a, float b)
{
    return v <= 0.0f ? 0.0f : g;
}

NF_FN float op_clamp(float v, float a, float b)
{
    const float raised = v < a ? a : v;
    return raised > b ? b : raised;
}

NF_FN float back_clamp(float g, float v, float a, float b)
{
    return a <= v && v <= b ? g : 0.0f;
}

NF_FN float back_strict_clamp(float g, float v, float a, float b)
{
    return a < v && v < b ? g : 0.0f;
}

NF_UNCOMMON float op_elu(float v, float a, float b)
{
    const float series =
        v * fma(v, fma(v, fma(v, fma(v, 1.0f / 120, 1.0f / 24), 1.0f / 6), 0.5f), 1.0f);
    const float far = fast_exp(v) - 1.0f, below = v > -NF_SERIES_LIMIT ? series : far;
    return (v > 0.0f ? b : a) * (v > 0.0f ? v : below);
}

NF_FN float back_elu(float g, float v, float a, float b)
{
    const float below = a * gradual_exp(v);
    return g * (v > 0.0f ? b : below);
}

NF_FN float op_sigmoid(float v, float a, float b)
{
    return logistic(v, -NF_LOG2_E);
}

NF_FN float back_sigmoid(float g, float v, float a, float b)
{
    const float s = op_sigmoid(-fabs(v), a, b);
    return g * fma(-s, s, s);
}

/* exp(-abs(v)), whose square may be subnormal. */
NF_FN float tanh_decay(float v)
{
    return fast_exp2(fabs(v) * -NF_LOG2_E);
}

NF_UNCOMMON float op_tanh(float v, float a, float b)
{
    const float square = v * v;
    const float series = v * fma(square, fma(square, 2.0f / 15, -1.0f / 3), 1.0f);
    const float d = tanh_decay(v);
    const float ratio = copysign(fma(-d, d, 1.0f) * fast_reciprocal(fma(d, d, 1.0f)), v);
    return fabs(v) < NF_SERIES_LIMIT ? series : ratio;
}

NF_FN float sech_of(float v)
{
    const float d = tanh_decay(v);
    return 2.0f * d * fast_reciprocal(fma(d, d, 1.0f));
}

NF_FN float back_tanh(float g, float v, float a, float b)
{
    const float sech = sech_of(v);
    return g * sech * sech;
}

/* The polynomial is log2 of the normal distribution's tail, fitted to use at most 42% of an
 * activation's allowance. It keeps falling, so it needs no clamp. */
NF_FN float normal_tail(float x)
{
    float p = fma(x, -4.789829005e-4f, 7.145550545e-3f);
    p = fma(x, p, -5.205158810e-2f);
    p = fma(x, p, -4.596466828e-1f);
    p = fma(x, p, -1.151000917f);
    return fast_exp2(fma(x, p, -1.0f));
}

NF_FN float op_gelu(float v, float a, float b)
{
    const float tail = normal_tail(fabs(v));
    return v * (v < 0.0f ? tail : 1.0f - tail);
}

NF_FN float back_gelu(float g, float v, float a, float b)
{
    const float tail = normal_tail(fabs(v));
    const float bell = gradual_exp2(v * v * (-0.5f * NF_LOG2_E));
    return g * fma(0.398942280f * v, bell, v < 0.0f ? tail : 1.0f - tail);
}

/* (1 + tanh(u)) / 2 is sigmoid(2 u). */
NF_FN float op_gelu_tanh(float v, float a, float b)
{
    const float slope = -2.0f * 0.797884561f * NF_LOG2_E;
    return v * logistic(v, fma(v * v, slope * 0.044715f, slope));
}

/* Beyond this GELU's tanh is 1 or -1, and powers of v would only overflow. */
#define NF_GELU_TANH_LIMIT 16.0f

/* As in op_gelu_tanh, this is v * sigmoid(2 u). */
NF_FN float back_gelu_tanh(float g, float v, float a, float b)
{
    const float slope = 2.0f * 0.797884561f;
    const float w = op_clamp(v, -NF_GELU_TANH_LIMIT, NF_GELU_TANH_LIMIT), square = w * w;
    const float s = op_sigmoid(w * fma(square, slope * 0.044715f, slope), a, b);
    return g * fma(v, fma(square, slope * 0.134145f, slope) * fma(-s, s, s), s);
}

NF_FN float op_silu(float v, float a, float b)
{
    return v * op_sigmoid(v, a, b);
}

NF_FN float back_silu(float g, float v, float a, float b)
{
    const float s = op_sigmoid(v, a, b);
    return g * fma(v, fma(-s, s, s), s);
}

/* tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), and rounds to 1 long before n overflows. */
NF_UNCOMMON float op_mish(float v, float a, float b)
{
    const float e = gradual_exp(v);
    const float n = e * (e + 2.0f);
    return v > 20.0f ? v : v * (n * fast_reciprocal(n + 2.0f));
}

/* With op_mish's e and n, sigmoid(v) * (1 - h^2) is 4 e (e + 1) / (n + 2)^2. From 11 on the slope
 * rounds to 1, which the approximate reciprocal might exceed. */
NF_FN float back_mish(float g, float v, float a, float b)
{
    const float e = gradual_exp(v), n = e * (e + 2.0f), r = fast_reciprocal(n + 2.0f);
    /* NaN at infinity, as in PyTorch. Mesa takes any product with 0 for 0. */
#ifdef NF_RUSTICL
    const float saturated = isinf(v) ? NAN : 1.0f;
#else
    const float saturated = fma(v, 0.0f, 1.0f);
#endif
    return g * (v > 11.0f ? saturated : r * fma(4.0f * r * fma(e, e, e), v, n));
}

/* log(1 + e) is 2 atanh(e / (2 + e)), whose series stays accurate for tiny e. */
NF_UNCOMMON float op_softplus(float v, float a, float b)
{
    const float z = a * v;
    const float e = gradual_exp(-fabs(z));
    const float share = fast_reciprocal(2.0f + e), s = e * share;
    const float q = s * s;
    const float p =
        fma(q, fma(q, fma(q, fma(q, 2.0f / 11, 2.0f / 9), 2.0f / 7), 2.0f / 5), 2.0f / 3);
    const float logarithm = e * (share * fma(q, p, 2.0f));
    return z > b ? v : fma(logarithm, fast_reciprocal(a), z > 0.0f ? v : 0.0f);
}

NF_FN float back_softplus(float g, float v, float a, float b)
{
    const float slope = op_sigmoid(a * v, a, b);
    return g * (a * v > b ? 1.0f : slope);
}

/* Both sides are quartered to keep the reciprocal of the largest floats a normal number. */
NF_FN float op_softsign(float v, float a, float b)
{
    return 0.25f * v * fast_reciprocal(fma(fabs(v), 0.25f, 0.25f));
}

NF_FN float back_softsign(float g, float v, float a, float b)
{
    const float r = fast_reciprocal(1.0f + fabs(v));
    return g * r * r;
}

NF_FN float op_hardsigmoid(float v, float a, float b)
{
    return op_clamp(v + 3.0f, 0.0f, 6.0f) * (1.0f / 6);
}

NF_FN float back_hardsigmoid(float g, float v, float a, float b)
{
    return back_strict_clamp(g * (1.0f / 6), v, -3.0f, 3.0f);
}

NF_FN float op_hardswish(float v, float a, float b)
{
    return v * op_hardsigmoid(v, a, b);
}

NF_FN float back_hardswish(float g, float v, float a, float b)
{
    return v <= -3.0f ? 0.0f : v < 3.0f ? g * fma(v, 1.0f / 3, 0.5f) : g;
}

NF_FN float op_exp(float v, float a, float b)
{
    return gradual_exp(v);
}

NF_FN float back_exp(float g, float v, float a, float b)
{
    return g * gradual_exp(v);
}

NF_FN float op_abs(float v, float a, float b)
{
    return fabs(v);
}

NF_FN float back_abs(float g, float v, float a, float b)
{
    return g * (v > 0.0f ? 1.0f : v < 0.0f ? -1.0f : 0.0f);
}

NF_FN float op_square(float v, float a, float b)
{
    return v * v;
}

NF_FN float back_square(float g, float v, float a, float b)
{
    return g * (v + v);
}

NF_FN float op_cube(float v, float a, float b)
{
    return v * v * v;
}

NF_FN float back_cube(float g, float v, float a, float b)
{
    return g * (3.0f * (v * v));
}

NF_FN float op_sqrt(float v, float a, float b)
{
    return gradual_sqrt(v);
}

NF_FN float back_sqrt(float g, float v, float a, float b)
{
    return g * (0.5f * rsqrt(v));
}

NF_FN float op_rsqrt(float v, float a, float b)
{
    return rsqrt(v);
}

NF_FN float back_rsqrt(float g, float v, float a, float b)
{
    const float r = rsqrt(v);
    return g * (-0.5f * r * r * r);
}

NF_FN float op_reciprocal(float v, float a, float b)
{
    return gradual_divide(1.0f, v);
}

NF_FN float back_reciprocal(float g, float v, float a, float b)
{
    const float r = fast_reciprocal(v);
    return -g * (r * r);
}

/* One float would hold a * log2(v) only to 1e-5, so its larger part is exact: 12 bits of a times
 * v's exponent. The result is scaled in two halves, to reach both the subnormals and infinity. */
NF_UNCOMMON float op_pow(float v, float a, float b)
{
    const float size = fabs(v), high = float_of_bits(bits_of_float(a) & 0xfffff000u);
    float exponent;
    const float rest = split_log(size, &exponent);
    const float head = high * exponent, tail = fma(a - high, exponent, rest * NF_LOG2_E * a);
    const float whole = rint(fmin(fmax(head + tail, -200.0f), 200.0f));
    const nf_u32 both = (nf_u32)((int)whole + 2 * 127), first = both >> 1;
    const float scaled = fast_exp2(head - whole + tail) * float_of_bits(first << 23) *
                         float_of_bits((both - first) << 23);

    /* The powers of 0 and infinity are those two. As in C, they take a sign but no NaN from b. */
    const bool ordinary = is_positive_and_finite(size);
    const float result = ordinary ? scaled : a > 0.0f ? size : fast_reciprocal(size);
    return bits_of_float(v) >> 31 && (ordinary || !isnan(b)) ? result * b : result;
}

NF_FN float back_pow(float g, float v, float a, float b)
{
    return g * (a * op_pow(v, a - 1.0f, -b));
}

/* log(v), where `excess` is v - 1. Near 1 the fast logarithm has too few bits of so small a result,
 * which is then the series of 2 atanh(excess / (2 + excess)). */
NF_FN float log_of(float v, float excess)
{
    const float t = excess * fast_reciprocal(fma(0.5f, excess, 1.0f)), q = t * t;
    const float series =
        t * fma(q, fma(q, fma(q, fma(q, 1.0f / 2304, 1.0f / 448), 1.0f / 80), 1.0f / 12), 1.0f);
    const float far = NF_LN_2 * gradual_log2(v);
    return fabs(excess) < 0.4f ? series : far;
}

NF_UNCOMMON float op_log(float v, float a, float b)
{
    return log_of(v, v - 1.0f);
}

NF_FN float back_log(float g, float v, float a, float b)
{
    return gradual_divide(g, v);
}

NF_UNCOMMON float op_log1p(float v, float a, float b)
{
    return log_of(1.0f + v, v);
}

NF_FN float back_log1p(float g, float v, float a, float b)
{
    return gradual_divide(g, 1.0f + v);
}

/* Taylor's series below 1/2. From there on, a minimax fit of log2(1 - erf(x)) / x leaves a relative
 * error of 4e-7. It keeps falling, so it needs no clamp. */
NF_UNCOMMON float op_erf(float v, float a, float b)
{
    const float x = fabs(v), q = v * v;
    float series = fma(q, 0.00522397763f, -0.0268661706f);
    series = fma(q, fma(q, fma(q, series, 0.112837917f), -0.376126389f), 1.12837917f);
    float fit = fma(x, -0.00279075365f, 0.0288612079f);
    fit = fma(x, fma(x, fma(x, fit, -0.14745593f), -0.919335917f), -1.62769388f);
    const float far = copysign(1.0f - fast_exp2(x * fit), v);
    return x < 0.5f ? v * series : far;
}

NF_FN float back_erf(float g, float v, float a, float b)
{
    return g * (1.12837917f * gradual_exp(-v * v));
}

/* sin(v + quarters * pi/2) up to NF_HUGE_ANGLE. Three floats hold pi/2, whose nearest multiple is
 * subtracted. Then comes Taylor's series of the sine or the cosine. */
NF_FN float ordinary_sine(float v, float quarters)
{
    const float n = rint(v * 0.636619772f) + 0.0f; /* not -0, so that v's zero keeps its sign */
    const float r = fma(n, -0x1.846988p-48f, fma(n, -0x1.4442dp-24f, fma(n, -0x1.921fb4p0f, v))),
                q = r * r;
    const nf_u32 quadrant = bits_of_float(n + (0x1.8p23f + quarters));
    const float sine = fma(q, fma(q, fma(q, 1.0f / 362880, -1.0f / 5040), 1.0f / 120), -1.0f / 6);
    const float cosine = fma(q, fma(q, fma(q, 1.0f / 40320, -1.0f / 720), 1.0f / 24), -0.5f);
    const float size = (quadrant & 1 ? 1.0f : r) * fma(q, quadrant & 1 ? cosine : sine, 1.0f);
    return quadrant & 2 ? -size : size;
}

NF_SELDOM float huge_sine(float v, float quarters)
{
    return ordinary_sine(nf_fold_angle(bits_of_float(v), (nf_u32)quarters), 0.0f);
}

NF_UNCOMMON float op_sin(float v, float a, float b)
{
    const float ordinary = ordinary_sine(v, a);
    return fabs(v) > NF_HUGE_ANGLE ? huge_sine(v, a) : ordinary;
}

NF_FN float back_sin(float g, float v, float a, float b)
{
    return g * op_sin(v, a + 1.0f, b);
}

NF_FN float op_round_f16(float v, float a, float b)
{
    return unpack(NF_TYPE_F16, pack(NF_TYPE_F16, v, 0.0f), 0);
}

NF_FN float back_round_f16(float g, float v, float a, float b)
{
    return g;
}

NF_FN float op_round_bf16(float v, float a, float b)
{
    return float_of_bits(pack(NF_TYPE_BF16, 0.0f, v));
}

NF_FN float back_round_bf16(float g, float v, float a, float b)
{
    return g;
}

NF_FN float op_fill(float v, float a, float b)
{
    return a;
}

NF_FN float back_fill(float g, float v, float a, float b)
{
    return 0.0f;
}

NF_FN float op_add(float v, float a, float t)
{
    return v + t;
}

NF_FN float op_sub(float v, float a, float t)
{
    return v - t;
}

NF_FN float op_mul(float v, float a, float t)
{
    return v * t;
}

NF_FN float op_mul_offset(float v, float a, float t)
{
    return v * (a + t);
}

/* NVIDIA's own division branches for each value, and calls a subroutine for a mere 0. This one
 * rounds about one quotient in a million the wrong way, and none that is a float. Near the
 * subnormals the remainder is lost, and it is within 2 units in the last place. */
NF_UNCOMMON float op_div(float v, float a, float t)
{
#if NF_PTX
    const float scale = fabs(t) > 0x1p126f ? 0.25f : fabs(t) < 0x1p-126f ? 1.0f / NF_UNLIFT : 1.0f;
    const float dividend = v * scale, divisor = t * scale, reciprocal = fast_reciprocal(divisor);
    const float rough = dividend * reciprocal;
    const float refined = fma(fma(-rough, divisor, dividend), reciprocal, rough);
    return isfinite(refined) ? copysign(refined, rough) : rough;
#else
    return divide(v, t);
#endif
}

NF_FN float op_div_std(float v, float a, float t)
{
    return v * rsqrt(t + a);
}

NF_FN float op_minimum(float v, float a, float t)
{
    return -max_or_nan(-v, -t);
}

NF_FN float op_maximum(float v, float a, float t)
{
    return max_or_nan(v, t);
}

NF_FN float op_prelu(float v, float a, float t)
{
    return v > 0.0f ? v : t * v;
}

NF_FN float op_glu(float v, float a, float t)
{
    return logistic(v, -NF_LOG2_E) * t;
}

NF_FN float op_load(float v, float a, float t)
{
    return t;
}

NF_FN float op_fill_where(float v, float a, float t)
{
    return t != 0.0f ? a : v;
}

NF_FN float op_fill_unless(float v, float a, float t)
{
    return t == 0.0f ? a : v;
}

NF_FN float op_fill_negative(float v, float a, float t)
{
    return t < 0.0f ? a : v;
}

NF_FN float op_drop(float v, float a, float t)
{
    return v * (t < a ? 0.0f : 1.0f);
}

NF_FN float op_miss(float v, float a, float t)
{
    return t == v || isnan(t) ? 0.0f : INFINITY;
}

/* Applies `op` to `count` values. t holds each one's operand, or the step's b. A store does
 * nothing here. */
NF_BETWEEN_BARRIERS void compute(int op, int count, float *v, float a, const float *t)
{
#define NF_CASE(ID, name, formula, derivative)                                                     \
    case NF_OP_##ID:                                                                               \
        NF_UNROLL                                                                                  \
        for (int i = 0; i < count; i++)                                                            \
            v[i] = op_##name(v[i], a, t[i]);                                                       \
        break;

    switch (op) {
        NF_UNARY_OPS(NF_CASE)
        NF_BINARY_OPS(NF_CASE)
    default:
        break;
    }
#undef NF_CASE
}

/* Mesa's llvmpipe keeps tiles in memory, and makes a loop of each access. Its compile time grows
 * with the square of their number, so there all cases share one read and one write of a value. */
#ifdef NF_LLVMPIPE
NF_FN void compute_singly(int op, int count, float *v, float a, const float *t)
{
    NF_UNROLL
    for (int i = 0; i < count; i++) {
        float value[1] = {v[i]}, operand[1] = {t[i]};
        compute(op, 1, value, a, operand);
        v[i] = value[0];
    }
}
#define compute compute_singly
#endif

/* What a store to a tensor of this type does to the value that it passes on. */
NF_FN int rounding_of(int type)
{
    return type == NF_TYPE_F16    ? NF_OP_ROUND_F16
           : type == NF_TYPE_BF16 ? NF_OP_ROUND_BF16
                                  : NF_OP_STORE;
}
