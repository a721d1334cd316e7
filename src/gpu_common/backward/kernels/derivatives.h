/* The derivatives of core/ops.h, one value at a time. Each takes the result's gradient g and the
 * step's input v, and gives v's gradient. */

/* Beyond this GELU's tanh is 1 or -1, and powers of v would only overflow. */
#define NF_GELU_TANH_LIMIT 16.0f

NF_FN float back_relu(float g, float v, float a, float b)
{
    return v <= 0.0f ? 0.0f : g;
}

NF_FN float back_clamp(float g, float v, float a, float b)
{
    return a <= v && v <= b ? g : 0.0f;
}

NF_FN float back_strict_clamp(float g, float v, float a, float b)
{
    return a < v && v < b ? g : 0.0f;
}

NF_FN float back_elu(float g, float v, float a, float b)
{
    return g * (v > 0.0f ? b : a * gradual_exp(v));
}

NF_FN float back_sigmoid(float g, float v, float a, float b)
{
    const float s = op_sigmoid(-fabs(v), a, b);
    return g * fma(-s, s, s);
}

NF_FN float back_tanh(float g, float v, float a, float b)
{
    return 4.0f * back_sigmoid(g, 2.0f * v, a, b);
}

NF_FN float back_gelu(float g, float v, float a, float b)
{
    const float tail = normal_tail(fabs(v));
    const float bell = gradual_exp2(v * v * (-0.5f * NF_LOG2_E));
    return g * fma(0.398942280f * v, bell, v < 0.0f ? tail : 1.0f - tail);
}

/* As in op_gelu_tanh, this is v * sigmoid(2 u). */
NF_FN float back_gelu_tanh(float g, float v, float a, float b)
{
    const float slope = 2.0f * 0.797884561f;
    const float w = op_clamp(v, -NF_GELU_TANH_LIMIT, NF_GELU_TANH_LIMIT), square = w * w;
    const float s = op_sigmoid(w * fma(square, slope * 0.044715f, slope), a, b);
    return g * fma(v, fma(square, slope * 0.134145f, slope) * fma(-s, s, s), s);
}

NF_FN float back_silu(float g, float v, float a, float b)
{
    const float s = op_sigmoid(v, a, b);
    return g * fma(v, fma(-s, s, s), s);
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

NF_FN float back_softplus(float g, float v, float a, float b)
{
    return a * v > b ? g : g * op_sigmoid(a * v, a, b);
}

NF_FN float back_softsign(float g, float v, float a, float b)
{
    const float r = fast_reciprocal(1.0f + fabs(v));
    return g * r * r;
}

NF_FN float back_hardsigmoid(float g, float v, float a, float b)
{
    return back_strict_clamp(g * (1.0f / 6), v, -3.0f, 3.0f);
}

NF_FN float back_hardswish(float g, float v, float a, float b)
{
    return v <= -3.0f ? 0.0f : v < 3.0f ? g * fma(v, 1.0f / 3, 0.5f) : g;
}

NF_FN float back_exp(float g, float v, float a, float b)
{
    return g * gradual_exp(v);
}

NF_FN float back_round_f16(float g, float v, float a, float b)
{
    return g;
}

NF_FN float back_round_bf16(float g, float v, float a, float b)
{
    return g;
}

NF_FN float back_fill(float g, float v, float a, float b)
{
    return 0.0f;
}

/* These also replace the operand *t by its gradient. */

NF_FN float back_add(float g, float v, float a, float *t)
{
    *t = g;
    return g;
}

NF_FN float back_sub(float g, float v, float a, float *t)
{
    *t = -g;
    return g;
}

NF_FN float back_mul(float g, float v, float a, float *t)
{
    const float factor = *t;
    *t = g * v;
    return g * factor;
}

NF_FN float back_mul_offset(float g, float v, float a, float *t)
{
    *t += a;
    return back_mul(g, v, a, t);
}

NF_FN float back_div(float g, float v, float a, float *t)
{
    const float divisor = *t;
    *t = -g * (v / divisor / divisor);
    return g / divisor;
}

NF_FN float back_div_std(float g, float v, float a, float *t)
{
    return op_div_std(g, a, *t);
}

NF_FN float back_minimum(float g, float v, float a, float *t)
{
    const float other = *t, share = v == other ? 0.5f * g : g;
    *t = v < other ? 0.0f : share;
    return v > other ? 0.0f : share;
}

NF_FN float back_maximum(float g, float v, float a, float *t)
{
    *t = -*t;
    return back_minimum(g, -v, a, t);
}

NF_FN float back_prelu(float g, float v, float a, float *t)
{
    const float slope = *t;
    *t = v > 0.0f ? 0.0f : g * v;
    return v > 0.0f ? g : g * slope;
}

/* As in PyTorch the slope is 0 once the sigmoid rounds to 1, so no huge factors overflow there. */
NF_FN float back_glu(float g, float v, float a, float *t)
{
    const float other = *t, s = op_sigmoid(v, a, 0.0f);
    *t = g * s;
    return (g * fma(-s, s, s)) * other;
}

NF_FN float back_store(float g, float v, float a, float *t)
{
    return g + *t;
}

/* Takes `count` gradients back through `op`. t holds each one's operand, or the step's b. */
NF_BETWEEN_BARRIERS void derive(int op, int count, float *g, const float *v, float a, float *t)
{
#define NF_CASE(ID, function, operand)                                                             \
    case NF_OP_##ID:                                                                               \
        NF_UNROLL                                                                                  \
        for (int i = 0; i < count; i++)                                                            \
            g[i] = function(g[i], v[i], a, operand);                                               \
        break;
#define NF_UNARY_CASE(ID, name, formula, derivative) NF_CASE(ID, back_##name, t[i])
#define NF_BINARY_CASE(ID, name, formula, derivative) NF_CASE(ID, back_##name, t + i)

    switch (op) {
        NF_UNARY_OPS(NF_UNARY_CASE)
        NF_BINARY_OPS(NF_BINARY_CASE)
        NF_CASE(STRICT_CLAMP, back_strict_clamp, t[i])
        NF_CASE(STORE, back_store, t + i)
    default:
        break;
    }
#undef NF_BINARY_CASE
#undef NF_UNARY_CASE
#undef NF_CASE
}

#ifdef NF_LLVMPIPE /* see compute_singly */
NF_FN void derive_singly(int op, int count, float *g, const float *v, float a, float *t)
{
    NF_UNROLL
    for (int i = 0; i < count; i++) {
        float gradient[1] = {g[i]}, value[1] = {v[i]}, operand[1] = {t[i]};
        derive(op, 1, gradient, value, a, operand);
        g[i] = gradient[0];
        t[i] = operand[0];
    }
}
#define derive derive_singly
#endif

/* A group's statistic in both directions: c0 and c1 are S0 and S1 as its derivative uses them. */
typedef struct nf_norm {
    nf_affine affine;
    float c0, c1;
} nf_norm;

NF_FN void weigh_sums(int statistic, nf_record record, float count, float eps, float s0, float s1,
                      nf_norm *norm)
{
    const bool averages = statistic == NF_STAT_MOMENTS || statistic == NF_STAT_RMS;
    const float share = averages ? fast_reciprocal(count) : 1.0f;
    const bool floored = statistic == NF_STAT_L1   ? record.sum < eps
                         : statistic == NF_STAT_L2 ? sqrt(record.sum) < eps
                                                   : false;
    norm->c0 = statistic == NF_STAT_MOMENTS || statistic == NF_STAT_LOG_SOFTMAX ? s0 * share : 0.0f;
    norm->c1 = floored ? 0.0f : s1 * share;
}
