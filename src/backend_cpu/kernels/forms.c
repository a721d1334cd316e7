/* Compiled forms of the commonest programs. The interpreter spends as long on choosing a cheap
 * instruction as on running it, and reloads its scalars and constants for each block. A form runs
 * the same functions in the same order, so it changes no bits. */
#include "backend_cpu/kernels/block.h"

/* A form is the instructions between a load and a store, as I(operation, kind of operand). T is
 * the dtype of x and y; a weight that was staged is f32, and one that is broadcast is a scalar. */
#define SCALAR NF_CPU_SCALAR
#define AFFINE(I, kind) I(MUL, mul, kind) I(ADD, add, kind)
#define NORM(I, statistics, weights) I(NORMALIZE, normalize, statistics) AFFINE(I, weights)
#define THEN_RELU(I) I(RELU, relu, SCALAR)
#define THEN_SILU(I) I(SILU, silu, SCALAR)

#define LAYER_NORM(I, T) NORM(I, SCALAR, T)
#define PLANE_NORM(I, T) NORM(I, SCALAR, SCALAR)
#define PLANE_NORM_RELU(I, T) PLANE_NORM(I, T) THEN_RELU(I)
#define PLANE_NORM_SILU(I, T) PLANE_NORM(I, T) THEN_SILU(I)
#define COLUMN_NORM(I, T) NORM(I, NF_F32, NF_F32)
#define COLUMN_NORM_RELU(I, T) COLUMN_NORM(I, T) THEN_RELU(I)
#define COLUMN_NORM_SILU(I, T) COLUMN_NORM(I, T) THEN_SILU(I)
#define FROZEN_NORM(I, T) I(SUB, sub, NF_F32) I(MUL, mul, NF_F32) AFFINE(I, NF_F32)
#define FROZEN_NORM_RELU(I, T) FROZEN_NORM(I, T) THEN_RELU(I)
#define FROZEN_NORM_SILU(I, T) FROZEN_NORM(I, T) THEN_SILU(I)
#define FROZEN_PLANE(I, T) I(SUB, sub, SCALAR) I(DIV_STD, div_std, SCALAR) AFFINE(I, SCALAR)
#define FROZEN_PLANE_RELU(I, T) FROZEN_PLANE(I, T) THEN_RELU(I)
#define FROZEN_PLANE_SILU(I, T) FROZEN_PLANE(I, T) THEN_SILU(I)
#define GATED_NORM(I, T) NORM(I, NF_F32, T) THEN_SILU(I) I(MUL, mul, T) THEN_SILU(I)
#define SCALE(I, T) I(MUL, mul, SCALAR)
#define RMS_NORM(I, T) SCALE(I, T) I(MUL, mul, T)
#define ROUNDED_RMS_NORM(I, T) SCALE(I, T) I(ROUND_BF16, round_bf16, SCALAR) I(MUL, mul, T)
#define SHORT_LAYER_NORM(I, T) NORM(I, NF_CPU_SPREAD, NF_F32)
#define SHORT_RMS_NORM(I, T) I(MUL, mul, NF_CPU_SPREAD) I(MUL, mul, NF_F32)
#define SHORT_ROUNDED_RMS_NORM(I, T)                                                               \
    I(MUL, mul, NF_CPU_SPREAD) I(ROUND_BF16, round_bf16, SCALAR) I(MUL, mul, NF_F32)
#define SOFTMAX(I, kind) I(SUB, sub, kind) I(LOW_EXP, low_exp, SCALAR) I(MUL, mul, kind)
#define LONG_SOFTMAX(I, T) SOFTMAX(I, SCALAR)
#define COLUMN_SOFTMAX(I, T) SOFTMAX(I, NF_F32)
#define RESIDUAL(I, T) I(ADD, add, T)
#define WEIGHTED_SUM(I, T) SCALE(I, T) I(ADD, add, NF_F32)
#define PLAIN_GELU(I, T) I(GELU, gelu, SCALAR)
#define SWIGLU(I, T) THEN_SILU(I) I(MUL, mul, T)

/* As X(form, dtype loaded, T, dtype stored). Values held between a band's chains are f32. */
#define EACH_DTYPE(X, form) X(form, F32, F32, F32) X(form, BF16, BF16, BF16)
#if defined(__AVX2__)
#define FORMS(X)                                                                                   \
    EACH_DTYPE(X, LAYER_NORM)                                                                      \
    EACH_DTYPE(X, PLANE_NORM)                                                                      \
    EACH_DTYPE(X, PLANE_NORM_RELU)                                                                 \
    EACH_DTYPE(X, PLANE_NORM_SILU)                                                                 \
    EACH_DTYPE(X, COLUMN_NORM)                                                                     \
    EACH_DTYPE(X, COLUMN_NORM_RELU)                                                                \
    EACH_DTYPE(X, COLUMN_NORM_SILU)                                                                \
    EACH_DTYPE(X, FROZEN_NORM)                                                                     \
    EACH_DTYPE(X, FROZEN_NORM_RELU)                                                                \
    EACH_DTYPE(X, FROZEN_NORM_SILU)                                                                \
    EACH_DTYPE(X, FROZEN_PLANE)                                                                    \
    EACH_DTYPE(X, FROZEN_PLANE_RELU)                                                               \
    EACH_DTYPE(X, FROZEN_PLANE_SILU)                                                               \
    EACH_DTYPE(X, GATED_NORM)                                                                      \
    EACH_DTYPE(X, RMS_NORM)                                                                        \
    EACH_DTYPE(X, LONG_SOFTMAX)                                                                    \
    EACH_DTYPE(X, COLUMN_SOFTMAX)                                                                  \
    EACH_DTYPE(X, PLAIN_GELU)                                                                      \
    EACH_DTYPE(X, SWIGLU)                                                                          \
    EACH_DTYPE(X, SHORT_LAYER_NORM)                                                                \
    EACH_DTYPE(X, SHORT_RMS_NORM)                                                                  \
    X(SHORT_ROUNDED_RMS_NORM, BF16, BF16, BF16)                                                    \
    X(ROUNDED_RMS_NORM, BF16, BF16, BF16)                                                          \
    X(ROUNDED_RMS_NORM, F32, BF16, BF16)                                                           \
    X(RMS_NORM, F32, BF16, BF16)                                                                   \
    X(SCALE, F32, F32, F32)                                                                        \
    X(SCALE, F32, BF16, BF16)                                                                      \
    X(WEIGHTED_SUM, F32, F32, F32)                                                                 \
    X(WEIGHTED_SUM, BF16, BF16, F32)                                                               \
    X(RESIDUAL, F32, F32, F32)                                                                     \
    X(RESIDUAL, BF16, BF16, F32)
#else
/* The gain has been measured only on x86, and each form costs time to compile. */
#define FORMS(X) X(LAYER_NORM, F32, F32, F32)
#endif

enum {
    FORM_VECTORS = LANES == 16 ? 8 : 4, /* a quarter of the registers hold values */
    FORM_BLOCK = FORM_VECTORS * LANES,
    FORM_PREFETCHES = 2, /* x and one more tensor, which are taken to have dtype T */
    NF_OP_NORMALIZE = NF_CPU_OP_NORMALIZE,
    NF_OP_LOW_EXP = NF_CPU_OP_LOW_EXP
};

#define PLACES(ID) (NF_OP_##ID == (int)NF_CPU_OP_NORMALIZE ? 3 : 1)

/* Such a loop has time for jumps, so the straight path goes to data in cache. */
#define WAITS_FOR_MEMORY(condition) __builtin_expect(condition, false)

NF_INLINE void prefetch_inputs(const nf_cpu_prefetch *inputs, int count, nf_dtype dtype, block b)
{
    NF_UNROLLED
    for (int i = 0; i < FORM_PREFETCHES; i++) {
        if (WAITS_FOR_MEMORY(i < count))
            prefetch_block(&inputs[i], dtype, b);
    }
}

NF_INLINE void store_block(const nf_cpu_instruction *in, nf_dtype dtype, block b, const vec *v,
                           bool stream)
{
    if (WAITS_FOR_MEMORY(stream))
        store_as(in, dtype, b, v, true);
    else
        store_as(in, dtype, b, v, false);
}

#define RUN(ID, name, kind)                                                                        \
    name##_as(in, kind, b, v);                                                                     \
    in += PLACES(ID);
#define COUNT(ID, name, kind) +PLACES(ID) /* NOLINT(bugprone-macro-parentheses) */

/* The instructions are copied so that stores can't alias them, and they stay in registers. */
#define DEFINE(form, FROM, T, TO)                                                                  \
    static void run_##form##_##FROM##_##TO(const nf_cpu_program *program, int64_t at, int64_t end, \
                                           bool stream)                                            \
    {                                                                                              \
        enum { LENGTH = 2 form(COUNT, NF_##T) };                                                   \
        nf_cpu_instruction own[LENGTH];                                                            \
        NF_UNROLLED                                                                                \
        for (int i = 0; i < LENGTH; i++)                                                           \
            own[i] = program->instructions[i];                                                     \
        const int prefetches = program->prefetch_count;                                            \
        const nf_cpu_prefetch inputs[] = {program->prefetches[0], program->prefetches[1]};         \
        const bool streams = stream && own[LENGTH - 1].op == NF_CPU_OP_STREAM;                     \
        for (const int64_t stop = end - FORM_BLOCK; at <= stop; at += FORM_BLOCK) {                \
            const block b = {at, FORM_VECTORS, FORM_BLOCK};                                        \
            const nf_cpu_instruction *in = own;                                                    \
            vec v[FORM_VECTORS];                                                                   \
            prefetch_inputs(inputs, prefetches, NF_##T, b);                                        \
            fetch_as(in++, NF_##FROM, b, v);                                                       \
            form(RUN, NF_##T) store_block(in, NF_##TO, b, v, streams);                             \
        }                                                                                          \
        if (at < end)                                                                              \
            KERNEL(execute)(program, at, end, stream);                                             \
    }
FORMS(DEFINE)

/* Choosing ------------------------------------------------------------------------------------- */

/* A program's *signature* has a byte for each instruction, the last in the lowest. The three of a
 * NORMALIZE share one. No form has f16, whose code goes to spread operands. */
#define CODE(op, kind) (uint64_t)((op) << 2 | ((int)(kind) == NF_CPU_SPREAD ? NF_F16 : (kind)))
_Static_assert(NF_CPU_OP_STREAM < 64 && NF_BF16 < 4, "an instruction's code fits a byte");

/* A constant by Horner's rule: each instruction opens one parenthesis, and later closes it. */
#define OPEN(ID, name, kind) (
#define SIGN(ID, name, kind) << 8 | CODE(NF_OP_##ID, kind))
#define CASE(form, FROM, T, TO)                                                                    \
    case form(OPEN, T) CODE(NF_OP_LOAD, NF_##FROM) form(SIGN, NF_##T) << 8 |                       \
        CODE(NF_OP_STORE, NF_##TO):                                                                \
        return run_##form##_##FROM##_##TO;

nf_cpu_executor *KERNEL(choose)(const nf_cpu_program *program)
{
    if (program->prefetch_count > FORM_PREFETCHES)
        return KERNEL(execute);
    const nf_cpu_instruction *in = program->instructions, *last = in + program->length - 1;
    uint64_t signature = 0;
    for (; in < last; in += in->op == NF_CPU_OP_NORMALIZE ? 3 : 1) {
        signature = (signature | CODE(in->op, in->kind)) << 8;
        if (in->kind == NF_F16 || (signature >> 56 && in + 1 < last)) /* or longer than any form */
            return KERNEL(execute);
    }
    /* Every program ends with a store. */
    switch (signature | CODE(NF_OP_STORE, last->kind)) {
        FORMS(CASE)
    default:
        return KERNEL(execute);
    }
}
