/* The interpreter. A block of values stays in registers from its load to its store, and each
 * instruction costs one jump for the whole block. */
#include "backend_cpu/kernels/entries.h"
#include "backend_cpu/kernels/formulas.h"

enum {
    /* Enough independent vectors to hide the latency of a polynomial, and to pay for the jump. */
    BLOCK_VECTORS = 8,
    /* What is left over goes through the same formulas, in the fewest vectors a store takes. */
    TAIL_VECTORS = 2
};

/* `count` values from element `at` on, in `vectors` registers. */
typedef struct block {
    int64_t at;
    int vectors, count;
} block;

#define EACH_VECTOR(j) NF_UNROLLED for (int j = 0; (j) < b.vectors; (j)++)

NF_INLINE vec operand(const nf_cpu_instruction *in, int kind, block b, int j)
{
    if (kind == NF_CPU_SCALAR)
        return vec_splat(in->b);
    return vec_load(in->data, (nf_dtype)kind, b.at + (int64_t)j * LANES, b.count - j * LANES);
}

NF_INLINE void store(char *data, nf_dtype dtype, block b, const vec *v, bool stream)
{
    NF_UNROLLED
    for (int j = 0; j < b.vectors; j += 2) {
        vec_store_pair(data, dtype, b.at + (int64_t)j * LANES, v[j], v[j + 1], b.count - j * LANES,
                       stream);
    }
}

NF_INLINE void prefetch_block(const nf_cpu_instruction *in, nf_dtype dtype, block b)
{
    const int64_t size = element_bytes(dtype);
    NF_UNROLLED
    for (int64_t line = 0; line < size * b.vectors * LANES; line += NF_CPU_LINE)
        prefetch(in->data, in->ahead + b.at * size + line);
}

#define CASE(op, kind, statement)                                                                  \
    case NF_CPU_CODE(op, kind): {                                                                  \
        const int k = kind;                                                                        \
        (void)k;                                                                                   \
        statement;                                                                                 \
        break;                                                                                     \
    }

/* The statement sees the operand's kind as the constant `k`. */
#define ARRAY_CASES(op, statement)                                                                 \
    CASE(op, NF_F32, statement) CASE(op, NF_F16, statement) CASE(op, NF_BF16, statement)
#define OPERAND_CASES(op, statement) CASE(op, NF_CPU_SCALAR, statement) ARRAY_CASES(op, statement)

#define UNARY_CASE(ID, name, formula)                                                              \
    CASE(NF_OP_##ID, NF_CPU_SCALAR, EACH_VECTOR(j) v[j] = op_##name(v[j], (scalars){in->a, in->b}))
#define BINARY_CASES(ID, name, formula)                                                            \
    OPERAND_CASES(NF_OP_##ID, EACH_VECTOR(j) v[j] =                                                \
                                  op_##name(v[j], operand(in, k, b, j), (scalars){in->a, in->b}))

/* NOLINTNEXTLINE(readability-function-cognitive-complexity, readability-function-size): a table */
NF_INLINE void run_block(const nf_cpu_instruction *in, block b, bool stream)
{
    vec v[BLOCK_VECTORS];
    switch (in->code) {
        OPERAND_CASES(NF_CPU_OP_LOAD, EACH_VECTOR(j) v[j] = operand(in, k, b, j))
    default:
        __builtin_unreachable();
    }
    for (;;) {
        switch ((++in)->code) {
            NF_UNARY_OPS(UNARY_CASE)
            NF_BINARY_OPS(BINARY_CASES)
            ARRAY_CASES(NF_OP_STORE, store(in->data, k, b, v, false))
            ARRAY_CASES(NF_CPU_OP_STREAM, store(in->data, k, b, v, stream))
            ARRAY_CASES(NF_CPU_OP_PREFETCH, prefetch_block(in, k, b))
        case NF_CPU_CODE(NF_CPU_OP_END, NF_CPU_SCALAR):
            return;
        default:
            __builtin_unreachable();
        }
    }
}

static __attribute__((noinline)) void run_tail(const nf_cpu_instruction *program, int64_t at,
                                               int64_t end, bool stream)
{
    enum { LENGTH = TAIL_VECTORS * LANES };
    for (; at < end; at += LENGTH)
        run_block(program, (block){at, TAIL_VECTORS, (int)min_i64(LENGTH, end - at)}, stream);
}

void KERNEL(execute)(const nf_cpu_instruction *program, int64_t begin, int64_t end, bool stream)
{
    enum { LENGTH = BLOCK_VECTORS * LANES };
    int64_t at = begin;
    for (; at + LENGTH <= end; at += LENGTH)
        run_block(program, (block){at, BLOCK_VECTORS, LENGTH}, stream);
    if (at < end)
        run_tail(program, at, end, stream);
}
