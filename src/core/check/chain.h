/* The arguments of a call, and what checking them found out. */
#ifndef NF_CORE_CHECK_CHAIN_H
#define NF_CORE_CHECK_CHAIN_H

#include "core/check/step_table.h"
#include "core/tensor/tensor.h"
#include "core/windows.h"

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

    /* Masks have a bit for each step. */
    uint64_t keeps, takers;       /* the steps that keep a value, and that take one */
    uint64_t users[NF_MAX_STEPS]; /* for a step that keeps: those that take its value */
    int8_t keepers[NF_MAX_STEPS][NF_BIAS + 1]; /* for a taker: the steps that kept its tensors */
    uint64_t composites;                       /* the steps that core/expand/ spells in others */
    uint64_t indexed;                          /* those with labels or positions */
    /* It keeps or loads, or one pass might hold two statistics or broadcast a reduction back. */
    bool is_program;

    /* From nf_check_access. */
    uint64_t late_stores;      /* bit i: step i stores to a tensor that a later step reads */
    bool overwrites_x;         /* in a program, any input; in backward, x's gradient is in place */
    int64_t least_overwritten; /* the elements of the smallest tensor that is used in place */
    bool is_y_free;            /* nothing is in place, and y may be read back */
    bool writes_nothing;
} nf_chain;

/* chain.c: checks the steps' arguments and the shapes of all tensors but y. It reads no field of
 * a tensor but its rank and shape. */
nf_status nf_check_chain(const nf_tensor *x, const nf_step *steps, size_t count, nf_chain *chain);

/* The same for a chain that the core has made, which may have the core's own kinds. */
nf_status nf_check_own_chain(const nf_tensor *x, const nf_step *steps, int count, nf_chain *chain);

/* indexed.c: checks the labels and positions that lie in host memory, once that has passed. */
nf_status nf_check_indices(const nf_chain *chain);

/* pooling.c: a checked pooling's windows over a value, and whether one window is all of it. */
nf_pool nf_pool_of(const nf_step *step, const nf_shape *value);
bool nf_pools_all(const nf_step *step, const nf_shape *value);
/* The narrowest that holds them. It fails if none does. */
nf_status nf_dtype_of_winners(const nf_pool *pool, nf_dtype *dtype);

static inline int nf_pooled_dimensions(const nf_step *step)
{
    return (int)step->scalars[NF_POOL_DIMENSIONS];
}

/* Adds y, or dy, to a checked chain. */
nf_status nf_check_output(nf_chain *chain, const char *name, const nf_tensor *y);

/* product_shapes.c: checks a product's arguments, and changes `value` to the result's shape. */
nf_status nf_check_product(const nf_step *step, nf_shape *value, unsigned *bias_axes);

/* A convolution's options, with the defaults filled in. */
nf_conv_options nf_conv_options_of(const nf_step *step);

/* access.c: checks every tensor's memory, and how they overlap. `scratch` may be NULL. */
nf_status nf_check_access(const nf_stream *stream, nf_chain *chain, const nf_tensor *scratch);

static inline uint64_t nf_step_bit(int index)
{
    return UINT64_C(1) << index;
}

/* The mask of the steps from `first` up to `end`. */
static inline uint64_t nf_step_range(int first, int end)
{
    return first == end ? 0 : UINT64_MAX >> (64 - (end - first)) << first;
}

/* The step that kept what step `index` has in that role, or -1 unless that is a kept value. */
static inline int nf_keeper_of(const nf_chain *chain, int index, int role)
{
    return nf_is_kept(chain->steps[index].tensors[role]) ? chain->keepers[index][role] : -1;
}

/* Broadcasts `shape` against these sizes, and says whether they fit. */
bool nf_broadcast_shape(nf_shape *shape, int rank, const int64_t *sizes);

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

static inline bool nf_has_running_statistics(const nf_step *step)
{
    return step->kind == NF_STEP_BATCH_NORM_TRAINING && step->tensors[NF_RUNNING_MEAN];
}

static inline bool nf_can_be_one_of_several(const nf_step *statistic)
{
    return statistic->kind != NF_STEP_GROUP_NORM && !(statistic->flags & NF_STATS_FLAGS) &&
           !nf_has_running_statistics(statistic);
}

/* Whether one pass can take the statistics of both steps. */
static inline bool nf_can_share_pass(const nf_chain *chain, int first, int second)
{
    return chain->axes[first] == chain->axes[second] &&
           nf_can_be_one_of_several(&chain->steps[first]) &&
           nf_can_be_one_of_several(&chain->steps[second]);
}

#endif
