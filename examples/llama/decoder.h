/* Runs a model over one sequence, and keeps its keys and values. Activations are f32. */
#ifndef LLAMA_DECODER_H
#define LLAMA_DECODER_H

#include "model.h"

/* The most tokens that go through the model together. It bounds the memory of a long prompt. */
enum { MAX_CHUNK = 64 };

/* Its tensors are freed with the context. */
typedef struct decoder {
    const model *model;
    nf_stream *stream;
    int64_t start, count; /* the positions of the tokens that were fed last */

    nf_tensor cos, sin;     /* (positions, 1, head_width / 2) */
    nf_tensor keys, values; /* (layers, positions, kv_heads, head_width) */

    /* Each has a row for each token of a chunk. */
    nf_tensor residual, normed;  /* width */
    nf_tensor queries, attended; /* (heads, head_width) */
    nf_tensor new_keys;          /* (kv_heads, head_width), before RoPE */
    nf_tensor gate_up;           /* 2 * mlp_width */
    nf_tensor logits;            /* vocabulary */

    nf_tensor token; /* one NF_I32 */
} decoder;

/* For a sequence of up to `positions` tokens. */
decoder decoder_create(nf_context *context, const model *m, int64_t positions);

/* Appends 1 to MAX_CHUNK tokens to the sequence. */
void decoder_feed(decoder *d, const int32_t *tokens, int64_t count);

/* The logits after each of the last `count` of those tokens, valid until the next call. */
nf_tensor decoder_logits(const decoder *d, int64_t count);

/* The likeliest token by the last row of `logits`. It waits for the device. */
int32_t decoder_choose(const decoder *d, const nf_tensor *logits);

#endif
