/* The table of what a pass can compute. Host code, CUDA and OpenCL C all include it. */
#ifndef NF_CORE_OPS_H
#define NF_CORE_OPS_H

/* For the functions of such headers. */
#ifdef __CUDACC__
#define NF_EVERYWHERE __device__ __forceinline__ static
#else
#define NF_EVERYWHERE static inline
#endif

/* Pointwise operations, as X(ID, name, formula, derivative). v is the value, and a and b are the
 * step's scalars. The derivative makes v's gradient from g, the result's; at a kink it is
 * PyTorch's. Each kernel language has one function per formula and derivative, named after it. */
#define NF_UNARY_OPS(X)                                                                            \
    X(RELU, relu, "v < 0 ? 0 : v", "v <= 0 ? 0 : g")                                               \
    X(CLAMP, clamp, "min(max(v, a), b), NaN for NaN",                                              \
      "a <= v && v <= b ? g : 0; if the step is strict, a < v && v < b")                           \
    X(ELU, elu, "v > 0 ? b * v : a * (exp(v) - 1)", "v > 0 ? g * b : g * a * exp(v)")              \
    X(SIGMOID, sigmoid, "1 / (1 + exp(-v))", "g * (s - s^2), with s = sigmoid(v)")                 \
    X(TANH, tanh, "tanh(v)", "g * (1 - tanh(v)^2)")                                                \
    X(GELU, gelu, "v * (1 + erf(v / sqrt(2))) / 2",                                                \
      "g * (1 / 2 + erf(v / sqrt(2)) / 2 + v * exp(-v^2 / 2) / sqrt(2 * pi))")                     \
    X(GELU_TANH, gelu_tanh, "v * (1 + tanh(sqrt(2 / pi) * (v + 0.044715 * v^3))) / 2",             \
      "g * (1 + h + v * (1 - h^2) * sqrt(2 / pi) * (1 + 0.134145 * v^2)) / 2, h being that tanh")  \
    X(SILU, silu, "v / (1 + exp(-v))", "g * (s + v * s - v * s^2), with s = sigmoid(v)")           \
    X(MISH, mish, "v * tanh(log(1 + exp(v)))",                                                     \
      "g * (h + v * sigmoid(v) * (1 - h^2)), h being that tanh")                                   \
    X(SOFTPLUS, softplus, "a * v > b ? v : log(1 + exp(a * v)) / a",                               \
      "a * v > b ? g : g * sigmoid(a * v)")                                                        \
    X(SOFTSIGN, softsign, "v / (1 + abs(v))", "g / (1 + abs(v))^2")                                \
    X(HARDSIGMOID, hardsigmoid, "min(max(v + 3, 0), 6) / 6", "-3 < v && v < 3 ? g / 6 : 0")        \
    X(HARDSWISH, hardswish, "v * min(max(v + 3, 0), 6) / 6",                                       \
      "v <= -3 ? 0 : v < 3 ? g * (v / 3 + 1 / 2) : g")                                             \
    X(EXP, exp, "exp(v)", "g * exp(v)")                                                            \
    X(ABS, abs, "abs(v)", "g * sign(v), where the sign of 0 and of NaN is 0")                      \
    X(SQUARE, square, "v^2", "g * (2 * v)")                                                        \
    X(CUBE, cube, "v^3", "g * (3 * v^2)")                                                          \
    X(SQRT, sqrt, "sqrt(v)", "g / (2 * sqrt(v))")                                                  \
    X(RSQRT, rsqrt, "1 / sqrt(v)", "g * (-r^3 / 2), with r = 1 / sqrt(v)")                         \
    X(RECIPROCAL, reciprocal, "1 / v", "-g * r^2, with r = 1 / v")                                 \
    X(POW, pow, "v^a, for a finite a that is not 0 or 1; b is (-1)^a, which may be NaN",           \
      "g * (a * v^(a - 1))")                                                                       \
    X(LOG, log, "log(v)", "g / v")                                                                 \
    X(LOG1P, log1p, "log(1 + v)", "g / (1 + v)")                                                   \
    X(ERF, erf, "erf(v)", "g * 2 / sqrt(pi) * exp(-v^2)")                                          \
    X(SIN, sin, "sin(v + a * pi / 2), for an a of 0 or 1", "g * sin(v + (a + 1) * pi / 2)")        \
    X(ROUND_F16, round_f16, "v rounded to f16", "g")                                               \
    X(ROUND_BF16, round_bf16, "v rounded to bf16", "g")                                            \
    X(FILL, fill, "a", "0")

/* Here t is the element of the step's tensor or slot, or else b. The derivative has
 * two parts: v's gradient, and t's. */
#define NF_BINARY_OPS(X)                                                                           \
    X(ADD, add, "v + t", "g; g")                                                                   \
    X(SUB, sub, "v - t", "g; -g")                                                                  \
    X(MUL, mul, "v * t", "g * t; g * v")                                                           \
    X(MUL_OFFSET, mul_offset, "v * (a + t)", "g * (a + t); g * v")                                 \
    X(DIV, div, "v / t", "g / t; -g * (v / t / t)")                                                \
    X(DIV_STD, div_std, "v / sqrt(t + a)", "g / sqrt(t + a); none")                                \
    X(MINIMUM, minimum, "min(v, t), NaN if either is",                                             \
      "v == t ? g / 2 : v > t ? 0 : g; v == t ? g / 2 : v < t ? 0 : g")                            \
    X(MAXIMUM, maximum, "max(v, t), NaN if either is",                                             \
      "v == t ? g / 2 : v < t ? 0 : g; v == t ? g / 2 : v > t ? 0 : g")                            \
    X(PRELU, prelu, "v > 0 ? v : t * v", "v > 0 ? g : g * t; v > 0 ? 0 : g * v")                   \
    X(GLU, glu, "s * t, with s = sigmoid(v)", "(g * (s - s^2)) * t; g * s")                        \
    X(LOAD, load, "t", "0; g")                                                                     \
    X(FILL_WHERE, fill_where, "t != 0 ? a : v", "t != 0 ? 0 : g; 0")                               \
    X(FILL_UNLESS, fill_unless, "t == 0 ? a : v", "t == 0 ? 0 : g; 0")                             \
    X(FILL_NEGATIVE, fill_negative, "t < 0 ? a : v", "t < 0 ? 0 : g; 0")                           \
    X(DROP, drop, "v * (t < a ? 0 : 1)", "g * (t < a ? 0 : 1); 0")                                 \
    X(MISS, miss, "t == v || t is NaN ? 0 : inf", "0; 0")

#define NF_OP_ENUMERATOR(ID, name, formula, derivative) NF_OP_##ID,
enum nf_op {
    NF_UNARY_OPS(NF_OP_ENUMERATOR) NF_BINARY_OPS(NF_OP_ENUMERATOR)
    /* Writes v to the step's tensor, and passes on v rounded to that tensor's dtype if that is
       floating. */
    NF_OP_STORE,
    NF_OP_KEEP,      /* copies v to the step's slot */
    NF_OP_STATISTIC, /* an inner statistic, whose eps is a */
    /* Does nothing. Its tensor is for what comes next: the seed of an NF_RANDOM operand, the tables
     * of a rotation, or a pooling's winners. */
    NF_OP_ARGUMENT,
    /* Only forward. If 0 <= v < a, the element that lies v times the step's `pitch` elements after
     * its tensor's own; else NaN. */
    NF_OP_LOOKUP,
    NF_OP_COUNT,
    NF_OP_FIRST_BINARY = NF_OP_ADD
};

/* What a pass computes over each group of n values. */
enum nf_statistic {
    NF_STAT_NONE,

    /* These give a value for each value. */
    NF_STAT_MOMENTS, /* (v - mean) / sqrt(m2 / n + eps) */
    NF_STAT_RMS,     /* v / sqrt(m2 / n + mean^2 + eps); its own records have mean 0 */
    NF_STAT_L1,      /* v / max(sum(abs(v)), eps), NaN if the sum is */
    NF_STAT_L2,      /* v / max(sqrt(sum(v^2)), eps), NaN if the sum is */
    /* These are all NaN if the group holds NaN or +inf, or is all -inf. But in that last case a
     * softmax whose eps is not 0 is all 0. */
    NF_STAT_SOFTMAX,
    NF_STAT_LOG_SOFTMAX,

    /* The reductions give one value for each group, NaN if the group holds one. */
    NF_STAT_SUM,
    NF_STAT_MEAN, /* finite if the values are, even where their sum is not */
    NF_STAT_MAX,
    NF_STAT_MIN,
    NF_STAT_LOGSUMEXP, /* -inf if all are -inf, +inf if one is +inf */
    NF_STAT_VARIANCE,  /* m2 / max(n - eps, 0) */

    /* Each "value" of x is a record of four floats, and the group's records are merged. */
    NF_STAT_MERGE,

    /* The rotations turn the group's first eps pairs (a, b), and leave its other values: see
     * pass.h. Pair i is the values i and i + eps, or 2 * i and 2 * i + 1. */
    NF_STAT_ROTATE_HALVES,
    NF_STAT_ROTATE_PAIRS,

    NF_STAT_POOL /* in NF_GEOMETRY_WINDOWS */
};

#define NF_STAT_ROTATES(statistic)                                                                 \
    ((statistic) == NF_STAT_ROTATE_HALVES || (statistic) == NF_STAT_ROTATE_PAIRS)
#define NF_STAT_REDUCES(statistic) ((statistic) >= NF_STAT_SUM && (statistic) <= NF_STAT_VARIANCE)

/* What one pass can have. */
enum { NF_PASS_MAX_SLOTS = 8, NF_PASS_MAX_STATISTICS = 4 };

#endif
