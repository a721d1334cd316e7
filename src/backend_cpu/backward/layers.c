/* Compiled loops for the programs that nf_cpu_layer describes. Their instructions are so cheap that
 * interpreting them would take most of the time. */
#include "backend_cpu/backward/blocks.h"

/* As many vectors at a time as leave registers for the scalars and the totals. */
enum { VECTORS = LANES == 16 ? 4 : 2, LENGTH = VECTORS * LANES };

/* The constants that select an instance. */
typedef struct form {
    nf_dtype dtype;
    int tables, weights; /* their kinds */
    int activation;
    bool has_g;
    bool mixes; /* dy is f32 and x bf16, or the reverse */
} form;

NF_INLINE nf_dtype dtype_of_dy(form f)
{
    return !f.mixes ? f.dtype : f.dtype == NF_F32 ? NF_BF16 : NF_F32;
}

/* A port's contents, out of reach of the loop's stores. */
NF_INLINE source open_required(const nf_cpu_port *port, int kind)
{
    source s = {.data = port->data, .kind = kind, .count = LENGTH};
    if (kind == NF_CPU_SCALAR)
        s.scalar = vec_splat(*(const float *)port->data);
    return s;
}

/* `data` is NULL if there is no port. */
NF_INLINE source open_port(const nf_cpu_port *port, int kind, float otherwise)
{
    return port ? open_required(port, kind)
                : (source){.kind = kind, .count = LENGTH, .scalar = vec_splat(otherwise)};
}

/* A scalar always is, since one that is missing has a value that changes nothing. */
NF_INLINE bool is_there(source s)
{
    return s.kind == NF_CPU_SCALAR || s.data;
}

NF_INLINE source in(source s, slice b)
{
    if (s.kind == NF_CPU_SPREAD)
        s.data += (b.at >> LANE_BITS) * (int64_t)sizeof(float);
    else if (s.kind != NF_CPU_SCALAR)
        s.data += b.at * element_bytes(s.kind);
    return s;
}

/* What both loops read. */
typedef struct inputs {
    source x, dy, shift, scale, offset, weight, bias, residual, mask;
    bool offsets_weight;
    vec weight_offset;
    source wide_mask; /* in f32, where x is not */
    /* What is prefetched, unless NULL. dy is the real one, even where `dy` is held. */
    const char *next_x, *next_dy, *next_other, *next_output;
} inputs;

NF_INLINE inputs open_inputs(form f, const nf_cpu_backward_program *program)
{
    const nf_cpu_layer *layer = &program->layer;
    const bool is_wide = f.dtype != NF_F32 && layer->mask && layer->mask->kind == NF_F32;
    inputs i = {.x = open_required(layer->x, f.dtype),
                .dy = open_required(layer->dy, f.has_g ? NF_F32 : dtype_of_dy(f)),
                .shift = open_port(layer->shift, f.tables, 0),
                .scale = open_required(layer->scale, f.tables),
                .offset = open_port(layer->offset, f.tables, -0.0F),
                .weight = open_port(layer->weight, f.weights, 1),
                .bias = open_port(layer->bias, f.weights, -0.0F),
                .residual = open_port(layer->residual, f.dtype, 0),
                .mask = open_port(is_wide ? NULL : layer->mask, f.dtype, 0),
                .wide_mask = open_port(is_wide ? layer->mask : NULL, NF_F32, 0)};
    i.offsets_weight = f.activation == NF_OP_COUNT && layer->weight_offset;
    i.weight_offset = vec_splat(i.offsets_weight ? *layer->weight_offset : 0);
    for (int k = 0; k < program->lookout_count; k++) {
        const nf_cpu_lookout *lookout = &program->lookouts[k];
        const bool is_like_x = lookout->port->kind == (int)f.dtype;
        const char *next = displaced(lookout->port->data, lookout->ahead);
        if (lookout->port == layer->x)
            i.next_x = next;
        else if (lookout->is_output)
            i.next_output = is_like_x ? next : NULL;
        else if (lookout->port == layer->residual || lookout->port == layer->mask ||
                 lookout->port == layer->dx_addend)
            i.next_other = is_like_x ? next : NULL;
        else if (lookout->port->kind == (int)dtype_of_dy(f))
            i.next_dy = next;
    }
    return i;
}

/* Makes n, and the gradient g of the activation's input. */
NF_INLINE void go_out_and_back(form f, const inputs *i, slice b, vec *n, vec *g)
{
    if (i->next_x)
        prefetch_block(i->next_x, 0, f.dtype, b);
    if (i->next_dy)
        prefetch_block(i->next_dy, 0, dtype_of_dy(f), b);
    if (i->next_other)
        prefetch_block(i->next_other, 0, f.dtype, b);
    if (i->next_output)
        prefetch_block(i->next_output, 0, f.dtype, b);
    EACH_J n[j] = at(in(i->x, b), j);
    if (is_there(i->shift) && is_there(i->offset)) {
        EACH_J n[j] =
            vec_fma(n[j] - at(in(i->shift, b), j), at(in(i->scale, b), j), at(in(i->offset, b), j));
    } else {
        EACH_J n[j] *= at(in(i->scale, b), j);
    }
    EACH_J g[j] = at(in(i->dy, b), j);
    if (f.activation == NF_OP_COUNT)
        return;

    if (f.activation == NF_OP_RELU && is_there(i->mask)) {
        EACH_J g[j] = op_fill_unless(g[j], at(in(i->mask, b), j), (scalars){0});
        return;
    }
    if (f.activation == NF_OP_RELU && is_there(i->wide_mask)) {
        EACH_J g[j] = op_fill_unless(g[j], at(in(i->wide_mask, b), j), (scalars){0});
        return;
    }
    vec v[VECTORS];
    EACH_J v[j] = n[j];
    if (is_there(i->weight)) {
        EACH_J v[j] *= at(in(i->weight, b), j);
    }
    if (is_there(i->bias)) {
        EACH_J v[j] += at(in(i->bias, b), j);
    }
    if (is_there(i->residual)) {
        EACH_J v[j] += at(in(i->residual, b), j);
    }
    EACH_J g[j] = (f.activation == NF_OP_RELU ? back_relu : back_silu)(g[j], v[j], (scalars){0});
}

NF_INLINE void weigh(const inputs *i, slice b, vec *g)
{
    if (i->offsets_weight) {
        EACH_J g[j] *= at(in(i->weight, b), j) + i->weight_offset;
    } else if (is_there(i->weight)) {
        EACH_J g[j] *= at(in(i->weight, b), j);
    }
}

NF_INLINE void sum_loop(form f, const nf_cpu_backward_program *program, int count, total *totals)
{
    enum { D_BIAS, D_WEIGHT, S0, S1, SUMS };
    const nf_cpu_layer *layer = &program->layer;
    const nf_cpu_port *const ports[SUMS] = {layer->d_bias, layer->d_weight, layer->s0, layer->s1};
    const inputs i = open_inputs(f, program);
    const source held = open_port(layer->held_g, NF_F32, 0);
    const source d_residual = open_port(layer->d_residual, f.dtype, 0);
    const bool rounds = f.dtype == NF_BF16 && f.activation == NF_OP_COUNT && layer->rounds;
    const bool spreads = f.tables == NF_CPU_SPREAD;
    source to[SUMS];
    total sums[SUMS];
    NF_UNROLLED
    for (int k = 0; k < SUMS; k++) {
        to[k] = open_port(ports[k], k < S0 ? f.weights : spreads ? NF_F32 : f.tables, 0);
        sums[k] = (total){{vec_splat(0), vec_splat(0)}};
    }
    for (slice b = {0, VECTORS, LENGTH}; b.at < count; b.at += LENGTH) {
        vec n[VECTORS], g[VECTORS];
        go_out_and_back(f, &i, b, n, g);
        if (is_there(d_residual))
            put(in(d_residual, b), b, g, false);
        NF_UNROLLED
        for (int k = 0; k < SUMS; k++) {
            if (k == S0)
                weigh(&i, b, g);
            if (!is_there(to[k]))
                continue;
            if (k == D_WEIGHT && rounds) {
                vec rounded[VECTORS];
                EACH_J rounded[j] = op_round_bf16(n[j], (scalars){0});
                add_terms(in(to[k], b), &sums[k], b, g, rounded);
            } else if (k >= S0 && spreads) {
                put_terms(in(to[k], b), b, g, k == S1 ? n : NULL);
            } else {
                add_terms(in(to[k], b), &sums[k], b, g, k == D_WEIGHT || k == S1 ? n : NULL);
            }
        }
        if (f.activation == NF_OP_SILU && held.data)
            put(in(held, b), b, g, false);
    }
    NF_UNROLLED
    for (int k = 0; k < SUMS; k++) {
        if (to[k].kind == NF_CPU_SCALAR && ports[k])
            totals[ports[k]->total] = sums[k];
    }
}

NF_INLINE void cross_loop(form f, const nf_cpu_backward_program *program, int count)
{
    const nf_cpu_layer *layer = &program->layer;
    const inputs i = open_inputs(f, program);
    const source f0 = open_port(layer->f0, f.tables, -0.0F),
                 f1 = open_required(layer->f1, f.tables);
    const source dx = open_required(layer->dx, f.dtype);
    const source addend = open_port(layer->dx_addend, f.dtype, 0);
    const bool streams = streams_to(layer->dx);
    for (slice b = {0, VECTORS, LENGTH}; b.at < count; b.at += LENGTH) {
        vec n[VECTORS], g[VECTORS];
        go_out_and_back(f, &i, b, n, g);
        if (!f.has_g)
            weigh(&i, b, g);
        if (is_there(f0)) {
            EACH_J g[j] += at(in(f0, b), j);
        }
        EACH_J g[j] = vec_fma(-at(in(f1, b), j), n[j], g[j]) * at(in(i.scale, b), j);
        if (is_there(addend)) {
            EACH_J g[j] += at(in(addend, b), j);
        }
        if (streams)
            put(in(dx, b), b, g, true);
        else
            put(in(dx, b), b, g, false);
    }
}

/* Instances ------------------------------------------------------------------------------------ */

NF_INLINE void run_loops(form f, const nf_cpu_backward_program *program, int count, total *totals)
{
    if (!f.has_g && program->layer.sums)
        sum_loop(f, program, count, totals);
    if (program->layer.crosses)
        cross_loop(f, program, count);
}

NF_INLINE form with_activation(form f, int activation)
{
    f.activation = activation;
    return f;
}

NF_INLINE void run_by_activation(form f, const nf_cpu_backward_program *program, int count,
                                 total *totals)
{
    const nf_cpu_layer *layer = &program->layer;
    const bool activates = f.tables != NF_CPU_SPREAD;
    if (activates && !f.mixes && layer->has_g)
        run_loops((form){f.dtype, f.tables, f.tables, NF_OP_COUNT, true, false}, program, count,
                  totals);
    else if (activates && layer->activation == NF_OP_RELU)
        run_loops(with_activation(f, NF_OP_RELU), program, count, totals);
    else if (activates && !f.mixes && layer->activation == NF_OP_SILU)
        run_loops(with_activation(f, NF_OP_SILU), program, count, totals);
    else
        run_loops(with_activation(f, NF_OP_COUNT), program, count, totals);
}

#define INSTANCE(name, DTYPE, TABLES, ...)                                                         \
    static __attribute__((noinline)) void name(const nf_cpu_backward_program *program, int count,  \
                                               total *totals)                                      \
    {                                                                                              \
        run_by_activation((form){DTYPE, TABLES, .weights = __VA_ARGS__}, program, count, totals);  \
    }

#define INSTANCES(DTYPE)                                                                           \
    INSTANCE(planes_##DTYPE, DTYPE, NF_CPU_SCALAR, NF_CPU_SCALAR)                                  \
    INSTANCE(rows_##DTYPE, DTYPE, NF_CPU_SCALAR, NF_F32)                                           \
    INSTANCE(columns_##DTYPE, DTYPE, NF_F32, NF_F32)                                               \
    INSTANCE(short_rows_##DTYPE, DTYPE, NF_CPU_SPREAD, NF_F32)

INSTANCES(NF_F32)
INSTANCES(NF_BF16)

/* Mixed precision has f32 rows with a bf16 dy, and a pooling leaves an f32 dy for bf16 images. */
INSTANCE(mixed_rows, NF_F32, NF_CPU_SCALAR, NF_F32, .mixes = true)
INSTANCE(mixed_columns, NF_BF16, NF_F32, NF_F32, .mixes = true)

/* Without instructions for f16, converting it takes far longer than interpreting. */
#if defined(__F16C__) || defined(__aarch64__)
INSTANCES(NF_F16)
#define F16_ENTRIES ENTRIES(NF_F16)
#else
#define F16_ENTRIES
#endif

#define ENTRIES(DTYPE) [DTYPE] = {planes_##DTYPE, rows_##DTYPE, columns_##DTYPE, short_rows_##DTYPE}

int KERNEL(run_layer)(const nf_cpu_backward_program *program, int count, total *totals)
{
    static void (*const instances[NF_CPU_KINDS][4])(const nf_cpu_backward_program *, int,
                                                    total *) = {ENTRIES(NF_F32), ENTRIES(NF_BF16),
                                                                F16_ENTRIES};
    const nf_cpu_layer *layer = &program->layer;
    const int tables = layer->scale->kind;
    const int arrays = tables == NF_CPU_SPREAD ? 3 : tables == NF_F32 ? 2 : !layer->scalar_weights;
    if (!instances[layer->x->kind][arrays])
        return 0;
    count -= count % LENGTH;
    if (layer->has_g || layer->dy->kind == layer->x->kind)
        instances[layer->x->kind][arrays](program, count, totals);
    else
        (layer->x->kind == NF_F32 ? mixed_rows : mixed_columns)(program, count, totals);
    return count;
}
