#include "decoder.h"

#include "fail.h"

#define SHAPE(...) (int)COUNT(((int64_t[]){__VA_ARGS__})), ((int64_t[]){__VA_ARGS__})
#define STEPS(...) ((nf_step[]){__VA_ARGS__}), COUNT(((nf_step[]){__VA_ARGS__}))

/* Views by value, so that they nest. None of them copies an element. */

static nf_tensor slice(nf_tensor tensor, int axis, int64_t start, int64_t length)
{
    check(nf_tensor_slice(&tensor, axis, start, length, &tensor));
    return tensor;
}

static nf_tensor pick(nf_tensor tensor, int axis, int64_t index)
{
    check(nf_tensor_select(&tensor, axis, index, &tensor));
    return tensor;
}

/* Swaps the first two of up to three axes. */
static nf_tensor transpose(nf_tensor tensor)
{
    check(nf_tensor_permute(&tensor, (int[]){1, 0, 2}, &tensor));
    return tensor;
}

static nf_tensor merge_heads(nf_tensor tensor)
{
    check(nf_tensor_reshape(&tensor, SHAPE(tensor.shape[0], -1), &tensor));
    return tensor;
}

/* The part of a buffer that the present chunk uses. */
static nf_tensor rows(const decoder *d, nf_tensor buffer)
{
    return slice(buffer, 0, 0, d->count);
}

/* The present chunk's part of a tensor that has a row for each position. */
static nf_tensor at_positions(const decoder *d, nf_tensor tensor)
{
    return slice(tensor, 0, d->start, d->count);
}

static void run(const decoder *d, nf_tensor x, const nf_step *steps, size_t count, nf_tensor y)
{
    check(nf_run(d->stream, &x, steps, count, &y));
}

static nf_step rms_norm(const decoder *d, const nf_tensor *weight)
{
    return nf_rms_norm(nf_axis(-1), weight, d->model->config.norm_eps);
}

/* Makes the chunk's queries, and appends its keys and values to the layer's cache. */
static void project(const decoder *d, const layer *l, nf_tensor keys, nf_tensor values)
{
    const nf_tensor normed = rows(d, d->normed);
    const nf_tensor queries = rows(d, d->queries), new_keys = rows(d, d->new_keys);
    run(d, rows(d, d->residual), STEPS(rms_norm(d, &l->attention_norm)), normed);
    run(d, normed, STEPS(nf_linear(&l->query, NULL)), merge_heads(queries));
    run(d, normed, STEPS(nf_linear(&l->key, NULL)), merge_heads(new_keys));
    run(d, normed, STEPS(nf_linear(&l->value, NULL)), merge_heads(at_positions(d, values)));

    const nf_tensor cos = at_positions(d, d->cos), sin = at_positions(d, d->sin);
    const nf_step rope = nf_rope(&cos, &sin, NULL, NF_HALVES);
    run(d, queries, &rope, 1, queries);
    run(d, new_keys, &rope, 1, at_positions(d, keys));
}

/* One head's cached keys are the weight of a Linear that gives the scores, and its transposed
 * values that of a Linear that sums by them. The query heads that share it are the batch. */
static void attend(const decoder *d, nf_tensor keys, nf_tensor values)
{
    const config *c = &d->model->config;
    const int64_t group = c->heads / c->kv_heads, seen = d->start + d->count;
    const nf_tensor queries = transpose(rows(d, d->queries)); /* (heads, tokens, head_width) */
    const nf_tensor attended = transpose(rows(d, d->attended));
    for (int64_t head = 0; head < c->kv_heads; head++) {
        const nf_tensor k = pick(slice(keys, 0, 0, seen), 1, head);
        const nf_tensor v = transpose(pick(slice(values, 0, 0, seen), 1, head));
        const nf_step steps[] = {
            nf_linear(&k, NULL),
            nf_mul_scalar(1 / sqrtf((float)c->head_width)),
            nf_causal_mask(d->start, 0, -INFINITY),
            nf_softmax(nf_axis(-1)),
            nf_linear(&v, NULL),
        };
        run(d, slice(queries, 0, head * group, group), steps, COUNT(steps),
            slice(attended, 0, head * group, group));
    }
}

static void add_attention(const decoder *d, const layer *l, nf_tensor keys, nf_tensor values)
{
    const nf_tensor residual = rows(d, d->residual);
    project(d, l, keys, values);
    attend(d, keys, values);
    run(d, merge_heads(rows(d, d->attended)), STEPS(nf_linear(&l->output, NULL), nf_add(&residual)),
        residual);
}

static void add_mlp(const decoder *d, const layer *l)
{
    const int64_t half = d->model->config.mlp_width;
    const nf_tensor residual = rows(d, d->residual), normed = rows(d, d->normed);
    const nf_tensor gate_up = rows(d, d->gate_up);
    run(d, residual, STEPS(rms_norm(d, &l->mlp_norm)), normed);
    run(d, normed, STEPS(nf_linear(&l->gate, NULL)), slice(gate_up, 1, 0, half));
    run(d, normed, STEPS(nf_linear(&l->up, NULL)), slice(gate_up, 1, half, half));
    run(d, gate_up, STEPS(nf_swiglu(-1), nf_linear(&l->down, NULL), nf_add(&residual)), residual);
}

void decoder_feed(decoder *d, const int32_t *tokens, int64_t count)
{
    const model *m = d->model;
    d->start += d->count;
    d->count = count;
    for (int64_t i = 0; i < count; i++)
        run(d, pick(m->embedding, 0, tokens[i]), NULL, 0, pick(d->residual, 0, i));
    for (int64_t i = 0; i < m->config.layers; i++) {
        add_attention(d, &m->layers[i], pick(d->keys, 0, i), pick(d->values, 0, i));
        add_mlp(d, &m->layers[i]);
    }
}

nf_tensor decoder_logits(const decoder *d, int64_t count)
{
    const model *m = d->model;
    const nf_tensor logits = slice(d->logits, 0, 0, count);
    run(d, slice(d->residual, 0, d->count - count, count),
        STEPS(rms_norm(d, &m->final_norm), nf_linear(&m->output, NULL)), logits);
    return logits;
}

int32_t decoder_choose(const decoder *d, const nf_tensor *logits)
{
    int32_t token;
    run(d, pick(*logits, 0, logits->shape[0] - 1), STEPS(nf_argmax(0, false)), d->token);
    check(nf_download(d->stream, &d->token, &token, sizeof token));
    return token;
}

static nf_tensor make(nf_context *context, int rank, const int64_t *shape)
{
    nf_tensor tensor;
    check(nf_tensor_alloc(context, NF_F32, rank, shape, &tensor));
    return tensor;
}

/* At each position, pair i of a head turns by position / theta^(2 i / head_width). */
static nf_tensor make_rope_table(nf_context *context, const config *c, int64_t positions,
                                 double (*function)(double))
{
    const int64_t pairs = c->head_width / 2;
    const nf_tensor table = make(context, SHAPE(positions, 1, pairs));
    float *host = allocate(positions * pairs, sizeof *host);
    for (int64_t i = 0; i < pairs; i++) {
        const double frequency = pow(c->rope_theta, -(double)i / (double)pairs);
        for (int64_t position = 0; position < positions; position++)
            host[position * pairs + i] = (float)function((double)position * frequency);
    }
    check(nf_upload(nf_default_stream(context), &table, host, nf_tensor_bytes(&table)));
    free(host);
    return table;
}

decoder decoder_create(nf_context *context, const model *m, int64_t positions)
{
    const config *c = &m->config;
    decoder d = {
        .model = m,
        .stream = nf_default_stream(context),
        .cos = make_rope_table(context, c, positions, cos),
        .sin = make_rope_table(context, c, positions, sin),
        .keys = make(context, SHAPE(c->layers, positions, c->kv_heads, c->head_width)),
        .values = make(context, SHAPE(c->layers, positions, c->kv_heads, c->head_width)),
        .residual = make(context, SHAPE(MAX_CHUNK, c->width)),
        .normed = make(context, SHAPE(MAX_CHUNK, c->width)),
        .queries = make(context, SHAPE(MAX_CHUNK, c->heads, c->head_width)),
        .attended = make(context, SHAPE(MAX_CHUNK, c->heads, c->head_width)),
        .new_keys = make(context, SHAPE(MAX_CHUNK, c->kv_heads, c->head_width)),
        .gate_up = make(context, SHAPE(MAX_CHUNK, 2 * c->mlp_width)),
        .logits = make(context, SHAPE(MAX_CHUNK, c->vocabulary)),
    };
    check(nf_tensor_alloc(context, NF_I32, 0, NULL, &d.token));
    return d;
}
