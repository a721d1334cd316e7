/* The draft that a chain's steps are being lowered into, and how one draft leads to the next. */
#ifndef NF_CORE_PLAN_LOWERING_H
#define NF_CORE_PLAN_LOWERING_H

#include "core/plan/plan.h"

enum { NF_NO_BUFFER = -1, NF_ALL_AXES = (1 << NF_MAX_RANK) - 1 };

/* The places of (N, C, H, W) in a draft without a statistic. */
enum { NF_PLACE_N = NF_LAST_AXIS - 3, NF_PLACE_C, NF_PLACE_H, NF_PLACE_W };

/* How the value lies in scratch. */
typedef enum nf_layout { NF_LIKE_INPUT, NF_ROW_MAJOR, NF_CHANNELS_LAST } nf_layout;

typedef struct nf_lowering {
    nf_plan *plan;
    nf_draft draft;

    const nf_shape *shape;  /* the value's, after the steps so far */
    int place[NF_MAX_RANK]; /* the draft's axis for each of the value's */

    int source; /* the buffer that the draft's or the product's x is in, or NF_NO_BUFFER */
    int groups; /* unless 0, the draft's axis `channels` is to be split into so many */
    int channels;
    bool has_store; /* so the value must not be broadcast, which would repeat the store */
    bool is_halved; /* x is one half of its buffer */
    bool is_fill;   /* the draft has no x and takes no more steps */

    bool has_product; /* the draft has no x: its steps are the epilogue of `product` */
    nf_layout product_layout;
    nf_product product;

    /* The chain is a fused section (sections.h), so the draft takes all of it, at the size of its
     * largest value. Unless it `spreads`, its last reduction leaves a value for each group. */
    bool is_fused, spreads;
    bool is_reduced;            /* that reduction has been lowered */
    uint8_t slots[NF_MAX_KEPT]; /* by the kept value's number */

    nf_pieces factors;
    nf_shape pooled; /* a pooled convolution's result, with H and W of 1 */
} nf_lowering;

/* lowering.c */
void nf_begin_draft(nf_lowering *state, const nf_shape *shape);
void nf_begin_fill(nf_lowering *state, const nf_shape *shape, float value);
void nf_place_in_order(nf_lowering *state, const nf_shape *shape);
nf_status nf_finish_draft(nf_lowering *state);

/* Cuts a GroupNorm's channel axis in two, in every view, unless `groups` is 0. Finishing a draft
 * does it. */
void nf_split_channels(nf_draft *draft, int channels, int groups);

/* Lays the tensor along the value's `axes`, the last on the last, as one of the draft's views. */
void nf_attach(nf_lowering *state, int index, const nf_tensor *tensor, unsigned axes);

/* These end the draft in scratch, and begin the next from there. */
nf_status nf_spill(nf_lowering *state);
nf_status nf_spill_as(nf_lowering *state, nf_dtype dtype, nf_layout layout);

/* The product's bare sums go to y if that lies as they would in scratch, and else to scratch. The
 * draft becomes a pass that reads them. */
nf_status nf_detach_product_into(nf_lowering *state, const nf_tensor *y);

/* The narrowest floating dtype that holds the value exactly, so that a 16-bit product stays one. */
nf_dtype nf_exact_dtype(const nf_lowering *state);

bool nf_has_room(const nf_lowering *state, int steps, int operands);

/* These spill first where the draft has no room. An absent operand adds no step. */
nf_status nf_make_room(nf_lowering *state, int steps, int operands);
nf_status nf_add_step(nf_lowering *state, nf_pass_step step);
nf_status nf_add_operand(nf_lowering *state, enum nf_op op, float a, const nf_tensor *operand,
                         unsigned axes);
nf_status nf_add_statistic(nf_lowering *state, enum nf_statistic statistic, float eps,
                           unsigned axes);

/* lower.c: lowers the plan's chain, and leaves its last draft unfinished in `state`. */
nf_status nf_lower_chain(nf_plan *plan, bool is_fused, bool spreads, nf_lowering *state);

/* lower.c: the tensor in scratch that holds what step `index` stores until all reads are done. */
nf_status nf_late_store_tensor(nf_plan *plan, const nf_chain *chain, int index, nf_tensor *held);

/* lower_reduction.c: a reduction is a statistic, with operations before and after it. */
typedef struct nf_recipe {
    enum nf_statistic statistic;
    int before, count;
    nf_pass_step steps[5];
} nf_recipe;

nf_recipe nf_recipe_of(const nf_step *reduction);

/* Whether the records that a reduction has are written. */
bool nf_fills_records(const nf_plan *plan, const nf_chain *chain, int index);

nf_status nf_lower_reduction(nf_lowering *state, int index);

/* lower.c: the operation that raises the value to a finite power. */
nf_pass_step nf_power_step(float exponent);

/* lower_windows.c. The draft takes the pooling of the value's last `dimensions` axes. */
nf_status nf_lower_pool(nf_lowering *state, int index);
void nf_add_pool(nf_lowering *state, const nf_pool *pool, int dimensions, const nf_shape *result);

/* unfold.c: if the draft's statistic is a norm that can become pointwise steps, makes it so. */
nf_status nf_unfold_norm(nf_lowering *state);

/* lower_rotation.c */
nf_status nf_lower_rotation(nf_lowering *state, int index);

/* lower_product.c */
nf_status nf_lower_product(nf_lowering *state, int index);

/* lower_pooled.c: a convolution that the sum or mean after it makes redundant. The state is left
 * after that reduction, or before it if it takes in more than H and W. */
bool nf_is_pooled_convolution(const nf_chain *chain, int index);
nf_status nf_lower_pooled_convolution(nf_lowering *state, int index);

/* Whether the value is just the draft's x. */
static inline bool nf_draft_is_plain(const nf_lowering *state)
{
    return state->draft.step_count == 0 && state->draft.statistic == NF_STAT_NONE &&
           !state->has_product;
}

/* The buffer for a value that is computed from one in `source`. */
static inline int nf_other_buffer(int source)
{
    return NF_BUFFER_VALUE + (source == NF_BUFFER_VALUE);
}

static inline int64_t nf_count_along(const nf_shape *shape, unsigned axes)
{
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        count *= axes >> axis & 1 ? shape->size[axis] : 1;
    return count;
}

static inline bool nf_is_empty(const nf_shape *shape)
{
    return nf_count_along(shape, NF_ALL_AXES) == 0;
}

#endif
