/* The arguments of a call, and what checking them found out. */
#ifndef NF_CORE_CHECK_CHAIN_H
#define NF_CORE_CHECK_CHAIN_H

#include "core/check/step_table.h"
#include "core/tensor/tensor.h"

enum { NF_CHANNEL_AXIS = 1, NF_RECORD_FLOATS = sizeof(nf_stats) / sizeof(float) };

/* It is large, and only the first `count` entries of its arrays are ever set. */
typedef struct nf_chain {
    const nf_tensor *x, *y;
    const nf_step *steps;
    int count;

    /* From nf_check_chain. */
    nf_shape shapes[NF_MAX_STEPS + 1]; /* the value's before each step, and after the last */
    uint8_t axes[NF_MAX_STEPS];        /* those that a step reduces or halves */
    uint8_t
        weight_axes[NF_MAX_STEPS]; /* those of a norm's or PReLU's weight, or a product's bias */

    /* From nf_check_access. */
    uint64_t late_stores; /* bit i: step i stores to a tensor that a later step reads */
    bool overwrites_x;    /* in backward: x's gradient is in place */
    bool writes_nothing;
} nf_chain;

/* chain.c: checks the steps' arguments and the shapes of all tensors but y. It reads no field of
 * a tensor but its rank and shape. */
nf_status nf_check_chain(const nf_tensor *x, const nf_step *steps, size_t count, nf_chain *chain);

/* Adds y, or dy, to a checked chain. */
nf_status nf_check_output(nf_chain *chain, const char *name, const nf_tensor *y);

/* product_shapes.c: checks a product's arguments, and changes `value` to the result's shape. */
nf_status nf_check_product(const nf_step *step, nf_shape *value, unsigned *bias_axes);

/* A convolution's options, with the defaults filled in. */
nf_conv_options nf_conv_options_of(const nf_step *step);

/* access.c: checks every tensor's memory, and how they overlap. `scratch` may be NULL. */
nf_status nf_check_access(const nf_stream *stream, nf_chain *chain, const nf_tensor *scratch);

/* Whether the chain is nf_merge_stats. */
static inline bool nf_chain_merges(const nf_chain *chain)
{
    return chain->count == 1 && chain->steps[0].kind == NF_STEP_MERGE_STATS;
}

/* Whether it ends in nf_compute_stats. */
static inline bool nf_chain_computes_stats(const nf_chain *chain)
{
    return chain->count > 0 && chain->steps[chain->count - 1].flags & NF_ONLY_STATS;
}

static inline bool nf_has_shape(const nf_shape *shape, int rank, const int64_t *sizes)
{
    bool same = shape->rank == rank;
    for (int axis = 0; same && axis < rank; axis++)
        same = shape->size[axis] == sizes[axis];
    return same;
}

#endif
