/* The backward interpreter. A block of values goes out through the steps in registers, leaving on
 * tapes the inputs that their derivatives need. The gradient comes back in the same registers. */
#include "backend_cpu/backward/blocks.h"

enum { BLOCK_VECTORS = 8, TAIL_VECTORS = 2 }; /* as in the forward interpreter */

_Static_assert((BLOCK_VECTORS * LANES) <= NF_CPU_TAPE_LENGTH, "a tape holds a block");

NF_INLINE source source_of(const nf_cpu_port *port, int kind, slice b)
{
    if (kind == NF_CPU_SCALAR)
        return (source){.kind = kind, .scalar = vec_splat(*(const float *)port->data)};
    char *data = port->data + b.at * port->advance;
    __asm__("" : "+r"(data)); /* opaque, or GCC computes each vector's address for every kind */
    return (source){.data = data, .kind = kind, .count = b.count};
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

NF_INLINE void store(const nf_cpu_order *in, slice b, const vec *r)
{
    if (b.vectors == BLOCK_VECTORS && streams_to(in->t)) {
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

NF_INLINE void sum(const nf_cpu_order *in, slice b, const vec *r, const vec *factor, total *totals)
{
    WITH_F32(add_terms(t, &totals[in->t->total], b, r, factor))
}

#define SCALARS ((scalars){in->a, in->b})
#define WITH_INPUT(statement)                                                                      \
    {                                                                                              \
        const source v = source_of(in->v, NF_F32, b);                                              \
        statement;                                                                                 \
    }

#define UNARY_CASES(ID, name, formula, derivative)                                                 \
    case NF_OP_##ID:                                                                               \
        EACH_J r[j] = op_##name(r[j], SCALARS);                                                    \
        break;                                                                                     \
    case NF_CPU_OP_BACK + NF_OP_##ID:                                                              \
        WITH_INPUT(EACH_J r[j] = back_##name(r[j], at(v, j), SCALARS))                             \
        break;

#define BINARY_CASES(ID, name, formula, derivative)                                                \
    case NF_OP_##ID:                                                                               \
        WITH_F32(EACH_J r[j] = op_##name(r[j], at(t, j), SCALARS))                                 \
        break;                                                                                     \
    case NF_CPU_OP_BACK + NF_OP_##ID:                                                              \
        WITH_INPUT(WITH_F32(EACH_J r[j] = back_##name(r[j], at(v, j), at(t, j), SCALARS)))         \
        break;                                                                                     \
    case NF_CPU_OP_BACK_TO_OPERAND + NF_OP_##ID:                                                   \
        WITH_INPUT(WITH_F32(EACH_J r[j] = back_to_operand_##name(r[j], at(v, j), at(t, j))))       \
        break;

/* NOLINTNEXTLINE(readability-function-size): the tables' cases must share one jump */
NF_INLINE void dispatch(const nf_cpu_order *in, slice b, vec *r)
{
    switch (in->op) {
        NF_UNARY_OPS(UNARY_CASES)
        NF_BINARY_OPS(BINARY_CASES) /* NOLINT(bugprone-branch-clone) */
    case NF_CPU_OP_LOW_EXP:
        EACH_J r[j] = vec_low_exp(r[j]);
        break;
    default:
        EACH_J r[j] = vec_sign(r[j]);
    }
}

/* An indirect jump takes longer than a cheap instruction does. So those are tested for in the
 * order in which programs mostly have them, and only the others go through the switch. */
NF_INLINE void run_block(const nf_cpu_order *in, slice b, total *totals)
{
    vec r[BLOCK_VECTORS] = {0};
    for (;;) {
        const nf_cpu_order *const first = in;
        if (in->op == NF_OP_LOAD) {
            WITH_ANY(EACH_J r[j] = at(t, j))
            in++;
        }
        if (in->op == NF_CPU_OP_NORMALIZE) {
            WITH_F32(normalize(in, t, b, r))
            in++;
        }
        if (in->op == NF_OP_KEEP) {
            put((source){in->t->data, .kind = NF_F32}, (slice){0, b.vectors, b.vectors * LANES}, r,
                false);
            in++;
        }
        if (in->op == NF_CPU_OP_SUM)
            sum(in++, b, r, NULL, totals);
        if (in->op == NF_CPU_OP_SUM_PRODUCT) {
            vec factor[BLOCK_VECTORS];
            WITH_INPUT(EACH_J factor[j] = at(v, j))
            sum(in++, b, r, factor, totals);
        }
        if (in->op == NF_OP_MUL) {
            WITH_ANY(EACH_J r[j] *= at(t, j))
            in++;
        }
        if (in->op == NF_OP_ADD) {
            WITH_ANY(EACH_J r[j] += at(t, j))
            in++;
        }
        if (in->op == NF_CPU_OP_SUB_PRODUCT) {
            WITH_INPUT(WITH_F32(EACH_J r[j] = vec_fma(-at(t, j), at(v, j), r[j])))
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
                                               total *totals)
{
    enum { LENGTH = TAIL_VECTORS * LANES };
    for (; first < end; first += LENGTH)
        run_block(orders, (slice){first, TAIL_VECTORS, (int)min_i64(LENGTH, end - first)}, totals);
}

NF_INLINE float sum_of_lanes(vec v)
{
    NF_UNROLLED
    for (int level = 0; level < LANE_BITS; level++)
        v = vec_unzip(v, v, level, false) + vec_unzip(v, v, level, true);
    return v[0];
}

static __attribute__((noinline)) int run_blocks(const nf_cpu_backward_program *program, int first,
                                                int count, total *totals)
{
    enum { LENGTH = BLOCK_VECTORS * LANES };
    const int lookouts = first == 0 ? program->lookout_count : 0;
    const nf_cpu_order *orders = program->orders + first;
    slice b = {0, BLOCK_VECTORS, LENGTH};
    for (; b.at + LENGTH <= count; b.at += LENGTH) {
        for (int i = 0; i < lookouts; i++) {
            const nf_cpu_lookout *lookout = &program->lookouts[i];
            if (lookout->port->kind == NF_F32)
                prefetch_block(lookout->port->data, lookout->ahead, NF_F32, b);
            else
                prefetch_block(lookout->port->data, lookout->ahead, NF_BF16, b);
        }
        run_block(orders, b, totals);
    }
    return (int)b.at;
}

static void execute(const nf_cpu_backward_program *program, int first, int count)
{
    total totals[NF_CPU_MAX_SUMS];
    NF_UNROLLED
    for (int i = 0; i < NF_CPU_MAX_SUMS; i++) {
        if (i < program->total_count)
            totals[i] = (total){{vec_splat(0), vec_splat(0)}};
    }
    const bool compiled = program->layer.sums || program->layer.crosses;
    const int done = compiled ? KERNEL(run_layer)(program, count, totals)
                              : run_blocks(program, first, count, totals);
    if (done < count)
        run_tail(program->orders + first, done, count, totals);
    for (int i = 0; i < program->total_count; i++)
        *(float *)program->totals[i]->data += sum_of_lanes(totals[i].ways[0] + totals[i].ways[1]);
}

const nf_cpu_backward_kernels KERNEL(backward_kernels) = {
    .execute = execute,
    .fold = KERNEL(fold),
    .add_up = KERNEL(add_up),
};
