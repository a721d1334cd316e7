/* Each instruction on a block of values in registers, for the interpreter and the compiled forms.
 * `kind` is the operand's, as a constant. */
#ifndef NF_CPU_KERNELS_BLOCK_H
#define NF_CPU_KERNELS_BLOCK_H

#include "backend_cpu/kernels/entries.h"
#include "backend_cpu/kernels/formulas.h"

/* `count` values from element `at` on, in `vectors` registers. */
typedef struct block {
    int64_t at;
    int vectors, count;
} block;

#define EACH_VECTOR_J NF_UNROLLED for (int j = 0; j < b.vectors; j++)

NF_INLINE char *start_of(const nf_cpu_instruction *in, int kind, block b)
{
    char *start = in->data + (kind == NF_CPU_SPREAD ? (b.at >> LANE_BITS) * (int64_t)sizeof(float)
                                                    : b.at * element_bytes(kind));
    /* Opaque, or GCC computes each vector's offset from `data` ahead of time and spills them. */
    __asm__("" : "+r"(start));
    return start;
}

NF_INLINE vec operand(const nf_cpu_instruction *in, int kind, block b, int j)
{
    if (kind == NF_CPU_SCALAR)
        return vec_splat(in->b);
    if (kind == NF_CPU_SPREAD)
        return vec_splat(((const float *)start_of(in, kind, b))[j]);
    return vec_load(start_of(in, kind, b), kind, j * LANES, b.count - j * LANES);
}

NF_INLINE void store_as(const nf_cpu_instruction *in, nf_dtype dtype, block b, const vec *v,
                        bool stream)
{
    char *to = start_of(in, dtype, b);
    NF_UNROLLED
    for (int j = 0; j < b.vectors; j += 2) {
        vec_store_pair(to, dtype, j * LANES, v[j], v[j + 1], b.count - j * LANES, stream);
    }
}

NF_INLINE void fetch_as(const nf_cpu_instruction *in, int kind, block b, vec *v)
{
    EACH_VECTOR_J
    v[j] = operand(in, kind, b, j);
}

/* Both factors are negated, because x86 can load only a subtraction's second operand within it. */
NF_INLINE void normalize_as(const nf_cpu_instruction *in, int kind, block b, vec *v)
{
    EACH_VECTOR_J
    v[j] = vec_fma(operand(in, kind, b, j) - v[j], -operand(in + 1, kind, b, j),
                   operand(in + 2, kind, b, j));
}

NF_INLINE void low_exp_as(const nf_cpu_instruction *in, int kind, block b, vec *v)
{
    (void)in, (void)kind;
    EACH_VECTOR_J
    v[j] = vec_low_exp(v[j]);
}

NF_INLINE void prefetch_block(const nf_cpu_prefetch *p, nf_dtype dtype, block b)
{
    const int64_t size = element_bytes(dtype);
    NF_UNROLLED
    for (int64_t line = 0; line < size * b.vectors * LANES; line += NF_CPU_LINE)
        prefetch(start_of(&p->array, dtype, b), p->ahead + line);
}

#define UNARY_AS(ID, name, formula, derivative)                                                    \
    NF_INLINE void name##_as(const nf_cpu_instruction *in, int kind, block b, vec *v)              \
    {                                                                                              \
        (void)kind;                                                                                \
        MAP_VECTORS(IS_LONG(NF_OP_##ID), v, b.vectors, op_##name(old, (scalars){in->a, in->b}))    \
    }
NF_UNARY_OPS(UNARY_AS)

#define BINARY_AS(ID, name, formula, derivative)                                                   \
    NF_INLINE void name##_as(const nf_cpu_instruction *in, int kind, block b, vec *v)              \
    {                                                                                              \
        EACH_VECTOR_J v[j] = op_##name(v[j], operand(in, kind, b, j), (scalars){in->a, in->b});    \
    }
NF_BINARY_OPS(BINARY_AS)

#endif
