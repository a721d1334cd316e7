/* Planning a backward call.
 *
 * The chain is cut into *segments*. Most are fused: one backward pass recomputes their steps and
 * takes the gradient back through them. A Linear, and a reduction other than a sum or mean, is a
 * segment of its own, whose gradients are forward chains. The call first computes each segment's
 * input, and then goes through the segments from the last to the first. */
#ifndef NF_CORE_BACKWARD_CALL_H
#define NF_CORE_BACKWARD_CALL_H

#include "core/backward/gradients.h"
#include "core/check/access.h"
#include "core/plan/plan.h"

/* A place in the chain whose tensor has a gradient. */
typedef struct nf_link {
    const nf_gradient *gradient;
    int16_t step, slot; /* as in nf_use */
    /* Its share goes to scratch, to be added to the others' in f32 and rounded once. */
    bool is_staged;
    nf_address staged;
} nf_link;

/* Only the first `count` entries of its arrays are ever set. */
typedef struct nf_segment_list {
    int count;
    int first[NF_MAX_STEPS + 1]; /* and the chain's end after the last */
    nf_tensor inputs[NF_MAX_STEPS];
} nf_segment_list;

/* It is large, and only the first `link_count` links are ever set. */
typedef struct nf_backward_call {
    nf_plan plan;   /* first, for the walker; its chain is whichever is being lowered */
    nf_chain chain; /* the caller's, with dy as y */

    int link_count;
    nf_link links[NF_MAX_STEPS * 3 + 1]; /* those of one gradient are adjacent */
    int first_wanted;                    /* the earliest step with a gradient to write; -1 for x */

    nf_segment_list segments;
    nf_pieces kept, temporary;
} nf_backward_call;

/* Where a gradient goes. */
typedef struct nf_target {
    bool wanted, accumulates;
    nf_tensor tensor;
} nf_target;

/* The steps from `first` up to `end`, with the tensors on both sides. */
typedef struct nf_segment {
    int first, end;
    const nf_tensor *x, *dy;
    const nf_target *dx;
} nf_segment;

/* check.c: checks everything, and fills the call but for its plan. `scratch` may be NULL. */
nf_status nf_check_backward(const nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                            size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                            size_t gradient_count, const nf_tensor *scratch,
                            nf_backward_call *call);

/* segments.c: the walker of the plan in an nf_backward_call. */
nf_status nf_walk_backward(nf_plan *plan, nf_visitor *visit);

/* fused.c */
int nf_fused_end(const nf_backward_call *call, int first); /* of the longest segment from there */
nf_status nf_emit_fused(nf_backward_call *call, const nf_segment *segment);
/* x's gradient through one step without a statistic, whose operand needs none. */
nf_status nf_emit_step_gradient(nf_backward_call *call, const nf_tensor *x, nf_step step,
                                const nf_tensor *dy, const nf_tensor *dx);
/* The step as backward computes it again, writing nothing. */
nf_step nf_step_to_repeat(const nf_step *step);

/* unfused.c */
bool nf_is_unfused(const nf_step *step);
nf_status nf_emit_unfused(nf_backward_call *call, const nf_segment *segment);

/* emit.c: visits the passes that compute a backward draft, which it changes. */
nf_status nf_emit_backward(nf_backward_call *call, nf_draft *draft);

/* tensors.c ------------------------------------------------------------------------------------ */

const nf_link *nf_find_link(const nf_backward_call *call, int step, int slot);        /* or NULL */
const nf_tensor *nf_given_gradient(const nf_backward_call *call, int step, int slot); /* or NULL */
void nf_link_target(const nf_link *link, nf_target *target); /* `link` may be NULL */

/* A dense tensor in scratch. Its axes lie in the order of `like`'s, but with the first outermost;
 * they are row-major if `like` is NULL or has another rank. */
nf_status nf_scratch_tensor(nf_plan *plan, nf_pieces *pieces, nf_dtype dtype, const nf_shape *shape,
                            const nf_tensor *like, nf_tensor *tensor);

/* The result of step `index`, a reduction, as if it had kept its axes. */
nf_tensor nf_with_kept_axes(const nf_chain *chain, int index, const nf_tensor *result);

/* These visit the passes of a forward chain of the core's own. y may be the identical view of x or
 * an operand, and `steps` has room for one more in the second. */
nf_status nf_emit_chain(nf_backward_call *call, const nf_tensor *x, const nf_step *steps, int count,
                        const nf_tensor *y);
nf_status nf_emit_into(nf_backward_call *call, const nf_tensor *x, nf_step *steps, int count,
                       const nf_target *target);
nf_status nf_emit_zeros(nf_backward_call *call, const nf_target *target);

static inline nf_shape nf_shape_of(const nf_tensor *tensor)
{
    nf_shape shape = {.rank = tensor->rank};
    for (int axis = 0; axis < tensor->rank; axis++)
        shape.size[axis] = tensor->shape[axis];
    return shape;
}

#endif
