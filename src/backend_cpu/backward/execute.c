/* The backward interpreter. A block of values goes out through the steps in registers, leaving on
 * tapes the inputs that their derivatives need. The gradient comes back in the same registers. */
#include "backend_cpu/backward/derivatives.h"
#include "backend_cpu/backward/entries.h"

enum { BLOCK_VECTORS = 8, TAIL_VECTORS = 2 }; /* as in the forward interpreter */

_Static_assert((BLOCK_VECTORS * LANES) <= NF_CPU_TAPE_LENGTH, "a tape holds a block");

/* `count` values from the tile's value `at` on, in `vectors` registers. */
typedef struct slice {
    int64_t at;
    int vectors, count;
} slice;

/* A port as one block sees it. A constant `kind` selects the code that reads it. */
typedef struct source {
    char *data;
    int kind, count;
    vec scalar;
} source;

#define EACH_J NF_UNROLLED for (int j = 0; j < b.vectors; j++)

NF_INLINE source source_of(const nf_cpu_port *port, int kind, slice b)
{
    if (kind == NF_CPU_SCALAR)
        return (source){.kind = kind, .scalar = vec_splat(port->value)};
    return (source){.data = port->data + b.at * port->advance, .kind = kind, .count = b.count};
}

NF_INLINE vec at(source s, int j)
{
    if (s.kind == NF_CPU_SCALAR)
        return s.scalar;
    return vec_load(s.data, s.kind, j * LANES, s.count - j * LANES);
}

/* Each makes an instance of the statement for each kind of port, which it sees as the source t. */
#define WITH_KIND(k, statement)                                                                    \
    {                                                                                              \
        const source t = source_of(in->t, k, b);                                                   \
        statement;                                                                                 \
    }
#define WITH_F32(statement)                                                                        \
    if (in->t->kind == NF_CPU_SCALAR)                                                              \
        WITH_KIND(NF_CPU_SCALAR, statement)                                                        \
    else                                                                                           \
        WITH_KIND(NF_F32, statement)
#define WITH_ARRAY(statement)                                                                      \
    if (in->t->kind == NF_F32)                                                                     \
        WITH_KIND(NF_F32, statement)                                                               \
    else if (in->t->kind == NF_BF16)                                                               \
        WITH_KIND(NF_BF16, statement)                                                              \
    else                                                                                           \
        WITH_KIND(NF_F16, statement)
#define WITH_ANY(statement)                                                                        \
    if (in->t->kind == NF_CPU_SCALAR)                                                              \
        WITH_KIND(NF_CPU_SCALAR, statement)                                                        \
    else                                                                                           \
        WITH_ARRAY(statement)

NF_INLINE void put(source to, slice b, const vec *r, bool stream)
{
    NF_UNROLLED
    for (int j = 0; j < b.vectors; j += 2)
        vec_store_pair(to.data, to.kind, j * LANES, r[j], r[j + 1], b.count - j * LANES, stream);
}

NF_INLINE void store(const nf_cpu_order *in, slice b, const vec *r)
{
    if (b.vectors == BLOCK_VECTORS && in->t->streams) {
        WITH_ARRAY(put(t, b, r, true))
    } else {
        WITH_ARRAY(put(t, b, r, false))
    }
}

NF_INLINE void normalize(const nf_cpu_order *in, source shift, slice b, vec *r)
{
    const source scale = source_of(in->t + 1, shift.kind, b);
    const source offset = source_of(in->t + 2, shift.kind, b);
    EACH_J r[j] = vec_fma(r[j] - at(shift, j), at(scale, j), at(offset, j));
}

NF_INLINE vec plus_term(vec sum, vec r, bool product, source v, int j)
{
    return product ? vec_fma(r, at(v, j), sum) : sum + r;
}

NF_INLINE void sum(const nf_cpu_order *in, bool product, slice b, const vec *r, vec *totals)
{
    const source v = product ? source_of(in->v, NF_F32, b) : (source){0};
    if (in->t->kind != NF_CPU_SCALAR) {
        const source t = source_of(in->t, NF_F32, b);
        NF_UNROLLED
        for (int j = 0; j < b.vectors; j += 2) {
            vec_store_pair(t.data, NF_F32, j * LANES, plus_term(at(t, j), r[j], product, v, j),
                           plus_term(at(t, j + 1), r[j + 1], product, v, j + 1),
                           b.count - j * LANES, false);
        }
        return;
    }
    vec ways[2] = {vec_splat(-0.0F), vec_splat(-0.0F)};
    EACH_J
    {
        const vec next = plus_term(ways[j % 2], r[j], product, v, j);
        const int left = b.count - j * LANES;
        ways[j % 2] = left >= LANES ? next : vec_first(left, next, ways[j % 2]);
    }
    totals[in->total] += ways[0] + ways[1];
}

#define SCALARS ((scalars){in->a, in->b})
#define INPUT source_of(in->v, NF_F32, b)

#define UNARY_CASES(ID, name, formula, derivative)                                                 \
    case NF_OP_##ID:                                                                               \
        EACH_J r[j] = op_##name(r[j], SCALARS);                                                    \
        break;                                                                                     \
    case NF_CPU_OP_BACK + NF_OP_##ID:                                                              \
        EACH_J r[j] = back_##name(r[j], at(INPUT, j), SCALARS);                                    \
        break;

#define BINARY_CASES(ID, name, formula, derivative)                                                \
    case NF_OP_##ID:                                                                               \
        WITH_F32(EACH_J r[j] = op_##name(r[j], at(t, j), SCALARS))                                 \
        break;                                                                                     \
    case NF_CPU_OP_BACK + NF_OP_##ID:                                                              \
        WITH_F32(EACH_J r[j] = back_##name(r[j], at(INPUT, j), at(t, j), SCALARS))                 \
        break;                                                                                     \
    case NF_CPU_OP_BACK_TO_OPERAND + NF_OP_##ID:                                                   \
        WITH_F32(EACH_J r[j] = back_to_operand_##name(r[j], at(INPUT, j), at(t, j)))               \
        break;

NF_INLINE void dispatch(const nf_cpu_order *in, slice b, vec *r)
{
    switch (in->op) {
        NF_UNARY_OPS(UNARY_CASES)
        NF_BINARY_OPS(BINARY_CASES) /* NOLINT(bugprone-branch-clone) */
    default:
        EACH_J r[j] = vec_sign(r[j]);
    }
}

/* An indirect jump takes longer than a cheap instruction does. So those are tested for in the
 * order in which programs mostly have them, and only the others go through the switch. */
NF_INLINE void run_block(const nf_cpu_order *in, slice b, vec *totals)
{
    vec r[BLOCK_VECTORS] = {0};
    for (;;) {
        const nf_cpu_order *const first = in;
        if (in->op == NF_CPU_OP_LOAD) {
            WITH_ANY(EACH_J r[j] = at(t, j))
            in++;
        }
        if (in->op == NF_CPU_OP_NORMALIZE) {
            WITH_F32(normalize(in, t, b, r))
            in++;
        }
        if (in->op == NF_CPU_OP_KEEP) {
            EACH_J vec_write(in->t->data + j * VECTOR_BYTES, r[j]);
            in++;
        }
        if (in->op == NF_CPU_OP_SUM)
            sum(in++, false, b, r, totals);
        if (in->op == NF_CPU_OP_SUM_PRODUCT)
            sum(in++, true, b, r, totals);
        if (in->op == NF_OP_MUL) {
            WITH_ANY(EACH_J r[j] *= at(t, j))
            in++;
        }
        if (in->op == NF_OP_ADD) {
            WITH_ANY(EACH_J r[j] += at(t, j))
            in++;
        }
        if (in->op == NF_CPU_OP_SUB_PRODUCT) {
            const source v = INPUT;
            WITH_F32(EACH_J r[j] = vec_fma(-at(t, j), at(v, j), r[j]))
            in++;
        }
        if (in->op == NF_OP_STORE)
            store(in++, b, r);
        if (in->op == NF_CPU_OP_END)
            return;
        if (in == first)
            dispatch(in++, b, r);
    }
}

static __attribute__((noinline)) void run_tail(const nf_cpu_order *orders, int first, int end,
                                               vec *totals)
{
    enum { LENGTH = TAIL_VECTORS * LANES };
    for (; first < end; first += LENGTH)
        run_block(orders, (slice){first, TAIL_VECTORS, (int)min_i64(LENGTH, end - first)}, totals);
}

NF_INLINE void prefetch_block(const nf_cpu_port *port, int64_t first)
{
    enum { HALVES_BYTES = BLOCK_VECTORS * LANES * 2 };
    const int64_t offset = first * port->advance + port->ahead;
    NF_UNROLLED
    for (int line = 0; line < HALVES_BYTES; line += NF_CPU_LINE)
        prefetch(port->data, offset + line);
    if (port->kind != NF_F32)
        return;
    NF_UNROLLED
    for (int line = 0; line < HALVES_BYTES; line += NF_CPU_LINE)
        prefetch(port->data, offset + HALVES_BYTES + line);
}

NF_INLINE float sum_of_lanes(vec v)
{
    NF_UNROLLED
    for (int level = 0; level < LANE_BITS; level++)
        v = vec_unzip(v, v, level, false) + vec_unzip(v, v, level, true);
    return v[0];
}

static void execute(const nf_cpu_backward_program *program, int count)
{
    enum { LENGTH = BLOCK_VECTORS * LANES };
    vec totals[NF_CPU_MAX_SUMS];
    NF_UNROLLED
    for (int i = 0; i < NF_CPU_MAX_SUMS; i++)
        totals[i] = vec_splat(0);
    int first = 0;
    for (; first + LENGTH <= count; first += LENGTH) {
        for (int i = 0; i < program->prefetch_count; i++)
            prefetch_block(program->prefetches[i], first);
        run_block(program->orders, (slice){first, BLOCK_VECTORS, LENGTH}, totals);
    }
    if (first < count)
        run_tail(program->orders, first, count, totals);
    for (int i = 0; i < program->total_count; i++)
        *(float *)program->totals[i]->data += sum_of_lanes(totals[i]);
}

const nf_cpu_backward_kernels KERNEL(backward_kernels) = {
    .execute = execute,
    .fold = KERNEL(fold),
    .add_up = KERNEL(add_up),
};
