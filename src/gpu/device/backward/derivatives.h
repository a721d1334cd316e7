/* The derivatives of core/ops.h's binary operations and statistics, one value at a time. Each takes
 * the result's gradient g and the step's input v, gives v's gradient, and replaces the operand *t
 * by its gradient. */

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
    *t = -g * gradual_divide(gradual_divide(v, divisor), divisor);
    return gradual_divide(g, divisor);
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

NF_FN float back_load(float g, float v, float a, float *t)
{
    *t = g;
    return -0.0f; /* which a compiler need not add to the next gradient */
}

/* Masks are linear in v, and get no gradient themselves. */
#define NF_MASK(name, gradient)                                                                    \
    NF_FN float back_##name(float g, float v, float a, float *t)                                   \
    {                                                                                              \
        const float passed = gradient;                                                             \
        *t = 0.0f;                                                                                 \
        return passed;                                                                             \
    }
NF_MASK(fill_where, op_fill_where(g, 0.0f, *t))
NF_MASK(fill_unless, op_fill_unless(g, 0.0f, *t))
NF_MASK(fill_negative, op_fill_negative(g, 0.0f, *t))
NF_MASK(drop, op_drop(g, a, *t))
NF_MASK(miss, 0.0f)
#undef NF_MASK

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

NF_FN bool is_extreme(int statistic)
{
    return family_of(statistic) == NF_FAMILY_MAX;
}

/* A reduction's gradient is each value's weight times a factor of the group's. */
NF_FN float weight_in_reduction(int statistic, nf_affine by, float v)
{
    if (is_extreme(statistic))
        return v == by.offset ? 1.0f : 0.0f;
    if (statistic == NF_STAT_LOGSUMEXP)
        return gradual_exp(v - by.shift);
    return statistic == NF_STAT_VARIANCE ? (v - by.shift) - by.scale : 1.0f;
}

/* An extreme's s1 is the sum of the weights. */
NF_FN float factor_of_reduction(int statistic, nf_record record, float count, float correction,
                                float s0, float s1)
{
    const float divisor = is_extreme(statistic)            ? s1
                          : statistic == NF_STAT_LOGSUMEXP ? record.sum
                          : statistic == NF_STAT_VARIANCE  ? 0.5f * fmax(count - correction, 0.0f)
                          : statistic == NF_STAT_MEAN      ? count
                                                           : 1.0f;
    return divide(s0, divisor);
}

NF_FN void weigh_sums(int statistic, nf_record record, float count, float eps, float s0, float s1,
                      nf_norm *norm)
{
    const bool averages = statistic == NF_STAT_MOMENTS || statistic == NF_STAT_RMS;
    const float share = averages ? fast_reciprocal(count) : 1.0f;
    const bool floored = statistic == NF_STAT_L1   ? record.sum < eps
                         : statistic == NF_STAT_L2 ? sqrt(record.sum) < eps
                                                   : false;
    norm->c0 = statistic == NF_STAT_MOMENTS || statistic == NF_STAT_LOG_SOFTMAX ? s0 * share : 0.0f;
    if (NF_STAT_REDUCES(statistic))
        norm->c0 = factor_of_reduction(statistic, record, count, eps, s0, s1);
    norm->c1 = floored ? 0.0f : s1 * share;
}
