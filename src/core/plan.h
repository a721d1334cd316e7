/* Planning: from a checked chain to its passes.
 *
 * No list of passes is kept, so that planning needs no heap however long the chain. The planner
 * hands each pass to a visitor, and a call with several passes plans once to measure them and
 * again to run them. A call with one runs the pass that the first walk left behind. */
#ifndef NF_CORE_PLAN_H
#define NF_CORE_PLAN_H

#include "core/chain.h"
#include "core/draft.h"

/* The core's buffers in scratch. */
enum {
    NF_BUFFER_VALUE,        /* two, for the value between passes */
    NF_BUFFER_GATHERED = 2, /* a statistic's input, where its axes don't collapse */
    NF_BUFFER_REDUCED,      /* and a reduction's result there */
    NF_BUFFER_LATE_STORES,  /* one for each store that must wait for a later read */
    NF_MAX_BUFFERS = NF_BUFFER_LATE_STORES + NF_MAX_STEPS
};

typedef struct nf_plan nf_plan;
typedef nf_status nf_visitor(nf_plan *plan);

struct nf_plan {
    nf_stream *stream;
    nf_chain chain;
    nf_launch launch; /* the pass being visited */
    nf_visitor *visit;
    nf_text *text; /* for nf_explain's visitor; otherwise NULL */

    /* Scratch is the core's buffers and then the back end's part. Until a run has its scratch,
     * this is a stand-in that must not be followed. */
    nf_address scratch;
    int buffer_count;
    int64_t buffer_bytes[NF_MAX_BUFFERS];

    /* From the first walk. */
    int pass_count;
    size_t core_bytes, backend_bytes;
};

/* run.c: checks a call and measures its passes. `scratch` is the caller's, or NULL. */
nf_status nf_plan_call(nf_stream *stream, const nf_tensor *x, const nf_step *steps, size_t count,
                       const nf_tensor *y, const nf_tensor *scratch, nf_plan *plan);

/* lower.c: visits each pass of the chain in order, and stops at a failure. */
nf_status nf_walk_passes(nf_plan *plan, nf_visitor *visit);

/* records.c: each visits one pass, apart from the draft that the chain is building. */
nf_status nf_emit_empty_records(nf_plan *plan, const nf_tensor *records);
nf_status nf_emit_merge(nf_plan *plan);
nf_status nf_emit_running_update(nf_plan *plan, const nf_step *step); /* by its given records */

/* emit.c: visits the passes that compute a finished draft; none if it is empty. */
nf_status nf_emit(nf_plan *plan, const nf_draft *draft);

/* Where a buffer lies; it grows to `bytes`. Addresses are final once a walk has seen all sizes. */
nf_status nf_use_buffer(nf_plan *plan, int buffer, int64_t bytes, nf_address *address);

/* A view of a buffer, dense in `order`, leaving out the axes of the mask `skipped`. */
nf_status nf_dense_view(nf_plan *plan, int buffer, nf_dtype dtype, const nf_draft *draft,
                        const nf_axis_order *order, unsigned skipped, nf_draft_view *view);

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
