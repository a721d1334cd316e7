/* Composite steps, spelled in simpler ones.
 *
 * The caller's chain becomes the *main* chain, whose steps keep the caller's tensors. So it is cut,
 * fused and taken backward like any other. What can't be part of it runs before it, as *side*
 * chains whose results lie in scratch. Each walk of a plan expands the chain again. */
#ifndef NF_CORE_EXPAND_EXPANSION_H
#define NF_CORE_EXPAND_EXPANSION_H

#include "core/plan/plan.h"

enum { NF_EXPANSION_TENSORS = 2 * NF_MAX_STEPS };

typedef struct nf_step_list {
    const nf_tensor *x;
    int count; /* past NF_MAX_STEPS, further steps are only counted */
    nf_step steps[NF_MAX_STEPS];
    uint64_t late_stores;
} nf_step_list;

typedef struct nf_expansion {
    nf_plan *plan;
    nf_chain given;
    bool is_backward;
    nf_step_list main, side;
    const nf_tensor *y; /* of the main chain; backward, its dy */

    nf_pieces pieces;
    unsigned spare_numbers; /* the mask of those that the caller keeps nothing under */
    int tensor_count;
    nf_tensor tensors[NF_EXPANSION_TENSORS];
    bool is_exhausted; /* it has run out of numbers or tensors */
} nf_expansion;

/* expansion.c ---------------------------------------------------------------------------------- */

/* Visits the passes of the plan's chain, which has composite steps. */
nf_status nf_walk_composite(nf_plan *plan);

/* Visits the side chains of a backward call, and gives its main chain, which lies in the stream. */
nf_status nf_expand_backward(nf_plan *plan, const nf_chain *given, nf_chain *main);

void nf_put_steps(nf_step_list *list, int count, const nf_step *steps);

/* The block lets a function's arrays share their room on the stack. */
#define NF_PUT(list, ...)                                                                          \
    do {                                                                                           \
        const nf_step put[] = {__VA_ARGS__};                                                       \
        nf_put_steps(list, sizeof put / sizeof *put, put);                                         \
    } while (0)

/* Begins the side chain from x, or as the main chain so far, without its effects. */
nf_step_list *nf_begin_side(nf_expansion *e, const nf_tensor *x);
nf_step_list *nf_repeat_main(nf_expansion *e);
nf_status nf_emit_list(nf_expansion *e, const nf_step_list *list, const nf_tensor *y);

/* Drops the main chain so far, and begins it again from x. */
void nf_begin_main(nf_expansion *e, const nf_tensor *x);

/* Runs the main chain so far, up to the caller's step `index`, and begins it again from scratch. */
nf_status nf_restart_main(nf_expansion *e, int index);

/* The numbers that these steps keep values under are no longer spare. */
void nf_reserve_numbers(nf_expansion *e, const nf_step *steps, int count);

/* The n-th number that the caller's chain leaves free. */
int nf_spare_number(nf_expansion *e, int n);

/* Tensors that last for the walk. */
nf_tensor *nf_copy_view(nf_expansion *e, const nf_tensor *tensor);
nf_status nf_side_tensor(nf_expansion *e, const nf_shape *shape,
                         const nf_tensor **tensor);                              /* f32 */
nf_tensor *nf_generated(nf_expansion *e, nf_dtype dtype, const nf_shape *shape); /* row-major */
const nf_tensor *nf_positions_along(nf_expansion *e, const nf_shape *shape, int axis);
nf_tensor *nf_with_axis(nf_expansion *e, const nf_tensor *tensor,
                        int axis); /* a new one, of size 1 */

static inline nf_step nf_own_step(int kind, const nf_tensor *operand, float a)
{
    return (nf_step){.kind = kind, .scalars[NF_SCALAR_A] = a, .tensors[NF_OPERAND] = operand};
}

/* chunks.c ------------------------------------------------------------------------------------- */

/* Equal chunks of the last axis: `count` from chunk `first` on, which begins at value `start`. */
typedef struct nf_chunks {
    int64_t first, start, count, size; /* a count of 0 is all that a tensor has */
} nf_chunks;

/* A row's whole chunks, and perhaps a shorter last one. */
typedef struct nf_chunking {
    int count;
    nf_chunks runs[2];
    nf_shape results; /* one for each chunk */
} nf_chunking;

nf_chunking nf_chunking_of(const nf_shape *value);

/* Whether step `index` goes along rows that can be taken in chunks, and whether the main chain so
 * far can be too. */
bool nf_suits_chunks(const nf_expansion *e, int index);
bool nf_can_repeat_in_chunks(const nf_expansion *e, int index);

/* These view the last axis as chunks and their values. */
const nf_tensor *nf_split_tensor(nf_expansion *e, const nf_tensor *tensor, nf_chunks chunks);
void nf_split_list(nf_expansion *e, nf_step_list *list, nf_chunks chunks);

/* Those chunks' part of f32 results, with an axis of size 1 for their values. */
const nf_tensor *nf_results_of(nf_expansion *e, const nf_tensor *results, nf_chunks chunks);

/* Each of these appends the caller's step `index` to the main chain. ----------------------------
 */

/* selections.c */
void nf_expand_where(nf_expansion *e, int index);
void nf_expand_causal_mask(nf_expansion *e, int index);
void nf_expand_dropout(nf_expansion *e, int index);

nf_status nf_expand_extreme(nf_expansion *e, int index);
nf_status nf_expand_quantize(nf_expansion *e, int index);
nf_status nf_expand_cross_entropy(nf_expansion *e, int index);

#endif
