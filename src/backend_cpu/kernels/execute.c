/* The interpreter. A block of values stays in registers from its load to its store, and each
 * instruction costs one jump for the whole block. */
#include "backend_cpu/kernels/block.h"

enum {
    /* Enough independent vectors to hide the latency of a polynomial, and to pay for the jump. */
    BLOCK_VECTORS = 8,
    /* What is left over goes through the same formulas: half a block, and then this many vectors at
       a time, the fewest that a store takes. */
    TAIL_VECTORS = 2
};

/* Makes an instance of the statement for each kind of operand, which it sees as the constant k. */
#define AS_KIND(kind, statement)                                                                   \
    {                                                                                              \
        const int k = kind;                                                                        \
        statement;                                                                                 \
    }
#define FOR_DTYPE(kind, statement)                                                                 \
    if ((kind) == NF_F32)                                                                          \
        AS_KIND(NF_F32, statement)                                                                 \
    else if ((kind) == NF_BF16)                                                                    \
        AS_KIND(NF_BF16, statement)                                                                \
    else                                                                                           \
        AS_KIND(NF_F16, statement)
#define FOR_KIND(kind, statement)                                                                  \
    if ((kind) == NF_CPU_SCALAR)                                                                   \
        AS_KIND(NF_CPU_SCALAR, statement)                                                          \
    else                                                                                           \
        FOR_DTYPE(kind, statement)
#define FOR_KIND_OR_SPREAD(kind, statement)                                                        \
    if ((kind) == NF_CPU_SCALAR)                                                                   \
        AS_KIND(NF_CPU_SCALAR, statement)                                                          \
    else if ((kind) == NF_F32)                                                                     \
        AS_KIND(NF_F32, statement)                                                                 \
    else if ((kind) == NF_BF16)                                                                    \
        AS_KIND(NF_BF16, statement)                                                                \
    else if ((kind) == NF_F16)                                                                     \
        AS_KIND(NF_F16, statement)                                                                 \
    else                                                                                           \
        AS_KIND(NF_CPU_SPREAD, statement)

NF_INLINE void load(const nf_cpu_instruction *in, block b, vec *v)
{
    FOR_KIND_OR_SPREAD(in->kind, fetch_as(in, k, b, v));
}

NF_INLINE void store(const nf_cpu_instruction *in, block b, const vec *v, bool stream)
{
    if (stream && in->op == NF_CPU_OP_STREAM) {
        FOR_DTYPE(in->kind, store_as(in, k, b, v, true))
    } else {
        FOR_DTYPE(in->kind, store_as(in, k, b, v, false))
    }
}

NF_INLINE void normalize(const nf_cpu_instruction *in, block b, vec *v)
{
    if (in->kind == NF_CPU_SCALAR)
        normalize_as(in, NF_CPU_SCALAR, b, v);
    else if (in->kind == NF_F32)
        normalize_as(in, NF_F32, b, v);
    else
        normalize_as(in, NF_CPU_SPREAD, b, v);
}

#define RUN_UNARY(ID, name, formula, derivative)                                                   \
    NF_INLINE void run_##name(const nf_cpu_instruction *in, block b, vec *v)                       \
    {                                                                                              \
        name##_as(in, NF_CPU_SCALAR, b, v);                                                        \
    }
NF_UNARY_OPS(RUN_UNARY)

#define RUN_BINARY(ID, name, formula, derivative)                                                  \
    NF_INLINE void run_##name(const nf_cpu_instruction *in, block b, vec *v)                       \
    {                                                                                              \
        if (NF_CPU_TAKES_ONLY_F32(NF_OP_##ID) && in->kind != NF_CPU_SCALAR)                        \
            name##_as(in, NF_F32, b, v);                                                           \
        else if (NF_CPU_TAKES_SPREAD(NF_OP_##ID))                                                  \
            FOR_KIND_OR_SPREAD(in->kind, name##_as(in, k, b, v))                                   \
        else                                                                                       \
            FOR_KIND(in->kind, name##_as(in, k, b, v))                                             \
    }
NF_BINARY_OPS(RUN_BINARY)

#define CASE(ID, name, formula, derivative)                                                        \
    case NF_OP_##ID:                                                                               \
        run_##name(in, b, v);                                                                      \
        break;

NF_INLINE void dispatch(const nf_cpu_instruction *in, block b, vec *v, bool stream)
{
    switch (in->op) {
        NF_UNARY_OPS(CASE)
        NF_BINARY_OPS(CASE)
    case NF_CPU_OP_LOW_EXP:
        low_exp_as(in, NF_CPU_SCALAR, b, v);
        break;
    default:
        store(in, b, v, stream);
    }
}

NF_INLINE void run_block(const nf_cpu_program *program, block b, bool stream)
{
    for (int i = 0; i < program->prefetch_count; i++) {
        if (program->prefetches[i].array.kind == NF_F32)
            prefetch_block(&program->prefetches[i], NF_F32, b);
        else
            prefetch_block(&program->prefetches[i], NF_BF16, b);
    }
    const nf_cpu_instruction *in = program->instructions, *last = in + program->length - 1;
    vec v[BLOCK_VECTORS];
    load(in++, b, v);
    for (;;) {
        /* An indirect jump takes longer than these steps do, so a norm with its weight and bias
         * runs straight through without one. */
        if (in->op == NF_CPU_OP_NORMALIZE) {
            normalize(in, b, v);
            in += 3;
        }
        while (in->op == NF_OP_MUL)
            run_mul(in++, b, v);
        if (in->op == NF_OP_ADD)
            run_add(in++, b, v);
        if (in == last)
            break;
        if (in->op != NF_CPU_OP_NORMALIZE)
            dispatch(in++, b, v, stream);
    }
    store(last, b, v, stream);
}

static __attribute__((noinline)) void run_tail(const nf_cpu_program *program, int64_t at,
                                               int64_t end, bool stream)
{
    enum { HALF = BLOCK_VECTORS / 2 * LANES, LENGTH = TAIL_VECTORS * LANES };
    if (LANES > 4 && at + HALF <= end) { /* which narrow vectors can do without */
        run_block(program, (block){at, BLOCK_VECTORS / 2, HALF}, stream);
        at += HALF;
    }
    for (; at < end; at += LENGTH)
        run_block(program, (block){at, TAIL_VECTORS, (int)min_i64(LENGTH, end - at)}, stream);
}

void KERNEL(execute)(const nf_cpu_program *program, int64_t begin, int64_t end, bool stream)
{
    enum { LENGTH = BLOCK_VECTORS * LANES };
    int64_t at = begin;
    for (; at + LENGTH <= end; at += LENGTH)
        run_block(program, (block){at, BLOCK_VECTORS, LENGTH}, stream);
    if (at < end)
        run_tail(program, at, end, stream);
}
