/* The backward interpreter. A block of values goes out through the steps in registers, leaving on
 * tapes the inputs that their derivatives need. The gradient comes back in the same registers. */
#include "backend_cpu/backward/blocks.h"

enum { BLOCK_VECTORS = 8, TAIL_VECTORS = 2 }; /* as in the forward interpreter */

_Static_assert((BLOCK_VECTORS * LANES) <= NF_CPU_TAPE_LENGTH, "a tape holds a block");

NF_INLINE source source_of(const nf_cpu_port *port, int kind, slice b)
{
    if (kind == NF_CPU_SCALAR)
        return (source){.kind = kind, .scalar = vec_splat(*(const float *)port->data)};
    char *data = port->data + (kind == NF_CPU_SPREAD ? (b.at >> LANE_BITS) * (int64_t)sizeof(float)
                                                     : b.at * port->advance);
    __asm__("" : "+r"(data)); /* opaque, or GCC computes each vector's address for every kind */
    return (source){.data = data, .kind = kind, .count = b.count};
}

NF_INLINE void store(const nf_cpu_order *in, source t, slice b, const vec *r)
{
    if (b.vectors == BLOCK_VECTORS && streams_to(in->t))
        put(t, b, r, true);
    else
        put(t, b, r, false);
}

NF_INLINE void normalize(const nf_cpu_order *in, source shift, slice b, vec *r)
{
    const source scale = source_of(in->t + 1, shift.kind, b);
    const source offset = source_of(in->t + 2, shift.kind, b);
    EACH_J r[j] = vec_fma(r[j] - at(shift, j), at(scale, j), at(offset, j));
}

NF_INLINE void sum(const nf_cpu_order *in, source t, slice b, const vec *r, const vec *factor,
                   total *totals)
{
    if (t.kind != NF_CPU_SCALAR && in->t->is_fresh)
        put_terms(t, b, r, factor);
    else
        add_terms(t, &totals[in->t->total], b, r, factor);
}

NF_INLINE void sum_product(const nf_cpu_order *in, source t, slice b, const vec *r, total *totals)
{
    const source v = source_of(in->v, NF_F32, b);
    vec factor[BLOCK_VECTORS];
    EACH_J factor[j] = at(v, j);
    sum(in, t, b, r, factor, totals);
}

NF_INLINE void keep(const nf_cpu_order *in, slice b, const vec *r)
{
    put((source){in->t->data, .kind = NF_F32}, (slice){0, b.vectors, b.vectors * LANES}, r, false);
}

/* The case of an operation with one kind of port, which the statement sees as the source t. It has
 * no code unless programs can have it. */
#define CASE_IF(occurs, op, k, statement)                                                          \
    case NF_CPU_CODE(op, k):                                                                       \
        if (occurs) {                                                                              \
            const source t = source_of(in->t, k, b);                                               \
            statement;                                                                             \
        }                                                                                          \
        break;
#define CASE(op, k, statement) CASE_IF(true, op, k, statement)
#define F32_CASES(occurs, op, statement)                                                           \
    CASE_IF(occurs, op, NF_CPU_SCALAR, statement) CASE_IF(occurs, op, NF_F32, statement)
#define SPREAD_CASES(op, statement)                                                                \
    F32_CASES(true, op, statement) CASE(op, NF_CPU_SPREAD, statement)
#define BARE_CASE(op, statement)                                                                   \
    case NF_CPU_CODE(op, 0): {                                                                     \
        statement;                                                                                 \
    } break;

#define SCALARS ((scalars){in->a, in->b})
#define WITH_INPUT(statement)                                                                      \
    const source v = source_of(in->v, NF_F32, b);                                                  \
    statement

#define IN_LOOP(op)                                                                                \
    (IS_LONG(op) || (op) == NF_OP_ELU || (op) == NF_OP_MISH || (op) == NF_OP_SOFTPLUS)
#define UNARY_CASES(ID, name, formula, derivative)                                                 \
    BARE_CASE(NF_OP_##ID, MAP_VECTORS(IN_LOOP(NF_OP_##ID), r, b.vectors, op_##name(old, SCALARS))) \
    BARE_CASE(NF_CPU_OP_BACK + NF_OP_##ID,                                                         \
              WITH_INPUT(MAP_VECTORS(IN_LOOP(NF_OP_##ID), r, b.vectors,                            \
                                     back_##name(old, at(v, j), SCALARS))))

#define APPLY(name) EACH_J r[j] = op_##name(r[j], at(t, j), SCALARS)
#define BINARY_CASES(ID, name, formula, derivative)                                                \
    F32_CASES(true, NF_OP_##ID, APPLY(name))                                                       \
    CASE_IF(NF_CPU_TAKES_SPREAD(NF_OP_##ID), NF_OP_##ID, NF_CPU_SPREAD, APPLY(name))               \
    CASE_IF(nf_cpu_takes_halves(NF_OP_##ID), NF_OP_##ID, NF_F16, APPLY(name))                      \
    CASE_IF(nf_cpu_takes_halves(NF_OP_##ID), NF_OP_##ID, NF_BF16, APPLY(name))                     \
    F32_CASES(nf_cpu_has_derivative(NF_OP_##ID), NF_CPU_OP_BACK + NF_OP_##ID,                      \
              WITH_INPUT(EACH_J r[j] = back_##name(r[j], at(v, j), at(t, j), SCALARS)))            \
    F32_CASES(nf_cpu_has_operand_derivative(NF_OP_##ID), NF_CPU_OP_BACK_TO_OPERAND + NF_OP_##ID,   \
              WITH_INPUT(EACH_J r[j] = back_to_operand_##name(r[j], at(v, j), at(t, j))))

/* One jump chooses both the operation and the kind of its port. */
/* NOLINTNEXTLINE(readability-function-size): all cases must share it */
NF_INLINE void run_block(const nf_cpu_order *in, slice b, total *totals)
{
    vec r[BLOCK_VECTORS] = {0};
    for (;; in++) {
        switch (in->code) {
            NF_UNARY_OPS(UNARY_CASES)
            NF_BINARY_OPS(BINARY_CASES) /* NOLINT(bugprone-branch-clone) */
            BARE_CASE(NF_CPU_OP_LOW_EXP, EACH_J r[j] = vec_low_exp(r[j]))
            BARE_CASE(NF_CPU_OP_SIGN, EACH_J r[j] = vec_sign(r[j]))
            SPREAD_CASES(NF_CPU_OP_NORMALIZE, normalize(in, t, b, r))
            SPREAD_CASES(NF_CPU_OP_SUB_PRODUCT,
                         WITH_INPUT(EACH_J r[j] = vec_fma(-at(t, j), at(v, j), r[j])))
            F32_CASES(true, NF_CPU_OP_SUM, sum(in, t, b, r, NULL, totals))
            F32_CASES(true, NF_CPU_OP_SUM_PRODUCT, sum_product(in, t, b, r, totals))
            CASE(NF_OP_STORE, NF_F32, store(in, t, b, r))
            CASE(NF_OP_STORE, NF_F16, store(in, t, b, r))
            CASE(NF_OP_STORE, NF_BF16, store(in, t, b, r))
        case NF_CPU_CODE(NF_OP_KEEP, NF_F32):
            keep(in, b, r);
            break;
        default:
            return;
        }
    }
}

NF_INLINE void look_out(const nf_cpu_backward_program *program, int first, slice b)
{
    for (int i = 0; first == 0 && i < program->lookout_count; i++) {
        const nf_cpu_lookout *lookout = &program->lookouts[i];
        if (lookout->port->kind == NF_F32)
            prefetch_block(lookout->port->data, lookout->ahead, NF_F32, b);
        else
            prefetch_block(lookout->port->data, lookout->ahead, NF_BF16, b);
    }
}

static __attribute__((noinline)) void run_tail(const nf_cpu_backward_program *program, int first,
                                               int at, int end, total *totals)
{
    enum { LENGTH = TAIL_VECTORS * LANES };
    for (; at < end; at += LENGTH) {
        const slice b = {at, TAIL_VECTORS, (int)min_i64(LENGTH, end - at)};
        look_out(program, first, b);
        run_block(program->orders + first, b, totals);
    }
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
    const nf_cpu_order *orders = program->orders + first;
    slice b = {0, BLOCK_VECTORS, LENGTH};
    for (; b.at + LENGTH <= count; b.at += LENGTH) {
        look_out(program, first, b);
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
    const bool is_layer = program->layer.sums || program->layer.crosses;
    int done = is_layer ? KERNEL(run_layer)(program, count, totals) : 0;
    if (done == 0)
        done = run_blocks(program, first, count, totals);
    if (done < count)
        run_tail(program, first, done, count, totals);
    for (int i = 0; i < program->total_count; i++)
        *(float *)program->totals[i]->data += sum_of_lanes(totals[i].ways[0] + totals[i].ways[1]);
}

const nf_cpu_backward_kernels KERNEL(backward_kernels) = {
    .execute = execute,
    .fold = KERNEL(fold),
    .add_up = KERNEL(add_up),
};
