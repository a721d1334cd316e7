/* Cutting a chain into *sections*, runs of steps that pass their value on through scratch.
 *
 * Programs are planned so, and so is every backward call. Most sections are *fused*: they are one
 * pass, whose size is that of their largest value. A value that is kept in one section and taken in
 * another *crosses*: it lies in scratch, where it is an operand like any other. */
#ifndef NF_CORE_PLAN_SECTIONS_H
#define NF_CORE_PLAN_SECTIONS_H

#include "core/plan/plan.h"

/* A chain being cut. It is large, and `tensors` is set only for some steps. */
typedef struct nf_cutter {
    nf_plan *plan;
    const nf_chain *chain;
    uint64_t live; /* the steps that count; a section skips the others */

    bool is_backward;
    uint8_t gradients[NF_MAX_STEPS]; /* how many each step writes, or a store is given */

    nf_pieces *pieces;               /* for values that cross */
    nf_tensor tensors[NF_MAX_STEPS]; /* such a value by the step that keeps it; or a late store's */
} nf_cutter;

typedef struct nf_section {
    int first, end;
    bool is_fused;
    bool spreads; /* its last statistic, if that is a reduction */
} nf_section;

/* sections.c: the longest section that starts at step `first`. */
nf_section nf_cut_section(const nf_cutter *cutter, int first);

/* Backward, a ReLU before a max pooling belongs to that: it only takes the gradient from the
 * windows that have no positive value. */
bool nf_rectifies_pooling(const nf_cutter *cutter, int index);

static inline uint64_t nf_live_steps(const nf_cutter *cutter, int first, int end)
{
    return cutter->live & nf_step_range(first, end);
}

/* Whether a live step from `first` up to `end` takes the value that step `keeper` keeps. */
static inline bool nf_is_taken(const nf_cutter *cutter, int keeper, int first, int end)
{
    return (cutter->chain->users[keeper] & nf_live_steps(cutter, first, end)) != 0;
}

/* The section's first live step if that is a load, whose source is then its x; or else -1. */
static inline int nf_leading_load(const nf_cutter *cutter, int first, int end)
{
    const uint64_t live = nf_live_steps(cutter, first, end);
    const int index = live ? __builtin_ctzll(live) : -1;
    return index >= 0 && cutter->chain->steps[index].kind == NF_STEP_LOAD ? index : -1;
}

/* programs.c ----------------------------------------------------------------------------------- */

/* A section as a chain of its own. */
typedef struct nf_excerpt {
    const nf_tensor *x;
    int count;
    nf_step steps[NF_MAX_STEPS];
    int last_keep; /* the step whose crossing value is the result itself, or -1 */
} nf_excerpt;

/* The tensor in a step's role: the caller's, a value that has crossed into the section from step
 * `first` on, or a kept value of that section. */
const nf_tensor *nf_tensor_in(const nf_cutter *cutter, int first, int index, int role);

/* The step as backward computes it again: it writes nothing, and uses the records that it saved,
 * unless it is a reduction. */
nf_step nf_without_effects(nf_step step);

/* The narrowest floating dtype that holds a chain's result exactly. */
nf_dtype nf_exact_dtype_after(const nf_tensor *x, const nf_step *steps, int count);

/* The step as the section has it. */
nf_step nf_step_in(const nf_cutter *cutter, int first, int index);

/* `input` is the value before the section. This finds scratch for the values that cross. */
nf_status nf_take_excerpt(nf_cutter *cutter, const nf_section *section, const nf_tensor *input,
                          nf_excerpt *excerpt);

/* Finds scratch for the result of a section that isn't the last, in `pieces` unless it crosses.
 * *runs is false if the result is the excerpt's x as it lies. */
nf_status nf_place_result(nf_cutter *cutter, const nf_section *section, const nf_excerpt *excerpt,
                          nf_pieces *pieces, nf_tensor *result, bool *runs);

/* Visits the passes of the plan's chain, which is a program, but for its late stores. */
nf_status nf_walk_program(nf_plan *plan);

#endif
