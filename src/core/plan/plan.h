/* Planning: from a checked chain to its passes.
 *
 * No list of passes is kept, so that planning needs no heap however long the chain. The planner
 * hands each pass to a visitor, and a call with several passes plans once to measure them and
 * again to run them. A call with one runs the pass that the first walk left behind. */
#ifndef NF_CORE_PLAN_PLAN_H
#define NF_CORE_PLAN_PLAN_H

#include "core/check/chain.h"
#include "core/plan/draft.h"

/* The core's buffers in scratch. */
enum {
    NF_BUFFER_VALUE,        /* two, for the value between passes */
    NF_BUFFER_GATHERED = 2, /* a statistic's input, if its axes don't collapse; or runs' records */
    NF_BUFFER_REDUCED,      /* and a reduction's result there, or the merged records */
    NF_BUFFER_GRADIENT,     /* backward: two, for the gradient between sections */
    NF_BUFFER_LASTING = 6,  /* backward: pieces that last for the call */
    NF_BUFFER_TEMPORARY,    /* backward: pieces that last for a section */
    NF_BUFFER_SECTION,      /* two, for the value between a program's sections */
    NF_BUFFER_KEPT = 10,    /* pieces for the values that a program keeps across sections */
    NF_BUFFER_EXPANSION,    /* pieces for what composite steps compute on the side */
    NF_BUFFER_FACTORS,      /* pieces for unfolded norms */
    NF_BUFFER_LATE_STORES,  /* one for each store that must wait for a later read */
    NF_MAX_BUFFERS = NF_BUFFER_LATE_STORES + NF_MAX_STEPS
};

/* How much a pass of a program may hold. Only a finished pass shows whether the back end can take
 * it. If not, the walk ends with NF_FUSE_LESS, and the call is planned again at the next level. */
typedef enum nf_fusion {
    NF_FUSE_ALL,
    NF_FUSE_ONE_STATISTIC,  /* and every output has an element for each value */
    NF_FUSE_PLAIN_STATISTIC /* and a pass with a statistic neither has slots nor spreads */
} nf_fusion;

#define NF_FUSE_LESS ((nf_status)0x7f) /* it never reaches a caller */

typedef struct nf_plan nf_plan;
typedef nf_status nf_visitor(nf_plan *plan);
typedef nf_status nf_traversal(nf_plan *plan, nf_visitor *visit);

struct nf_plan {
    nf_stream *stream;
    nf_traversal *walk; /* visits each of the call's passes in order, and stops at a failure */
    nf_chain chain;
    nf_planned_launch launch; /* the pass being visited */
    nf_visitor *visit;
    const nf_tensor *free_y; /* a forward call's y, if a value may wait in it; otherwise NULL */
    nf_text *text;           /* for nf_explain's visitor; otherwise NULL */

    /* Scratch is the core's buffers and then the back end's part. Until a run has its scratch,
     * this is a stand-in that must not be followed. */
    nf_address scratch;
    int buffer_count;
    int64_t buffer_bytes[NF_MAX_BUFFERS];

    /* From the first walk. */
    nf_fusion fusion;
    int pass_count;
    size_t core_bytes, backend_bytes;
};

/* run.c: checks a call and measures its passes. `scratch` is the caller's, or NULL. */
nf_status nf_plan_call(nf_stream *stream, const nf_tensor *x, const nf_step *steps, size_t count,
                       const nf_tensor *y, const nf_tensor *scratch, nf_plan *plan);

/* run.c and explain.c: a call's first walk, and what can follow it. */
nf_status nf_measure_plan(nf_plan *plan, nf_stream *stream, nf_traversal *walk);
nf_status nf_prepare_plan(nf_plan *plan);
nf_status nf_run_plan(nf_plan *plan, const nf_tensor *scratch);
nf_status nf_explain_plan(nf_plan *plan, char *text, size_t capacity, size_t *length);

static inline size_t nf_plan_scratch_bytes(const nf_plan *plan)
{
    return plan->core_bytes + plan->backend_bytes;
}

/* lower.c: the walker of a forward call. */
nf_status nf_walk_passes(nf_plan *plan, nf_visitor *visit);

/* records.c: each visits one pass, apart from the draft that the chain is building. */
nf_status nf_emit_empty_records(nf_plan *plan, const nf_tensor *records);
nf_status nf_emit_merge(nf_plan *plan);
nf_status nf_emit_running_update(nf_plan *plan, const nf_step *step); /* by its given records */

/* emit.c: visits the passes that compute a finished draft; none if it is empty. */
nf_status nf_emit(nf_plan *plan, const nf_draft *draft);

/* Fails with NF_FUSE_LESS if the plan's launch, which is this draft's, needs the back end to hold
 * whole groups, and it doesn't. */
nf_status nf_check_held(const nf_plan *plan, const nf_draft *draft);

/* Where a buffer lies; it grows to `bytes`. Addresses are final once a walk has seen all sizes. */
nf_status nf_use_buffer(nf_plan *plan, int buffer, int64_t bytes, nf_address *address);

/* A view of a buffer, dense in `order`, leaving out the axes of the mask `skipped`. */
nf_status nf_dense_view(nf_plan *plan, int buffer, nf_dtype dtype, const nf_draft *draft,
                        const nf_axis_order *order, unsigned skipped, nf_draft_view *view);

/* A buffer that is handed out piece by piece. */
typedef struct nf_pieces {
    int buffer;
    int64_t taken; /* bytes */
} nf_pieces;

nf_status nf_take_piece(nf_plan *plan, nf_pieces *pieces, int64_t bytes, nf_address *address);
nf_status nf_dense_piece(nf_plan *plan, nf_pieces *pieces, nf_dtype dtype, const nf_draft *draft,
                         const nf_axis_order *order, unsigned skipped, nf_draft_view *view);

/* A dense tensor in scratch. Its axes lie in the order of `like`'s, but with the first outermost;
 * they are row-major if `like` is NULL or has another rank. */
nf_status nf_scratch_tensor(nf_plan *plan, nf_pieces *pieces, nf_dtype dtype, const nf_shape *shape,
                            const nf_tensor *like, nf_tensor *tensor);

/* stacked.c: nf_emit() for a draft with these nf_stacked_axes(). */
nf_status nf_emit_stacked(nf_plan *plan, const nf_draft *draft, unsigned outer);

/* Gives a norm's draft its records, by passes of their own, unless it has been given them. */
nf_status nf_measure_draft(nf_plan *plan, nf_pieces *pieces, nf_draft *draft);

/* So many floats for each group, or with `outer` for each of its runs, which then lie together. */
nf_status nf_group_piece(nf_plan *plan, nf_pieces *pieces, const nf_draft *draft, unsigned outer,
                         int64_t floats, nf_draft_view *view);

/* Starts a draft that reduces those runs' floats to each group's. */
void nf_begin_merging(const nf_draft *draft, unsigned outer, const nf_draft_view *parts,
                      nf_draft *merging);

/* An order in which a dense copy of the draft's input is sure to collapse. */
void nf_order_for_gathering(const nf_draft *draft, nf_axis_order *order);

/* Starts a draft with every size 1, no views and no steps. */
void nf_draft_clear(nf_draft *draft);

static inline nf_draft_view *nf_draft_add_view(nf_draft *draft, int view)
{
    draft->present |= 1U << view;
    return &draft->views[view];
}

/* The draft must have room. `operand` may be NULL. */
void nf_draft_add_step(nf_draft *draft, nf_pass_step step, const nf_draft_view *operand);

#endif
