/* Planning a backward call.
 *
 * The chain is cut into sections (plan/sections.h). For a fused one, one backward pass recomputes
 * its steps and takes the gradient back through them. A Linear, a pooling, and an amax, amin or
 * logsumexp that doesn't spread, is a section of its own, whose gradients are forward chains. The
 * call first computes each section's input, and then goes through the sections from the last to the
 * first.
 *
 * Steps whose results reach neither y nor a store with a given gradient are skipped. Otherwise
 * their gradient of 0 could meet an infinite slope, and make NaN. A section is not computed either
 * if no gradient depends on its results; later passes then get whatever their scratch holds. */
#ifndef NF_CORE_BACKWARD_CALL_H
#define NF_CORE_BACKWARD_CALL_H

#include "core/backward/gradients.h"
#include "core/check/access.h"
#include "core/plan/sections.h"

/* A place in the chain whose tensor has a gradient. */
typedef struct nf_link {
    const nf_gradient *gradient;
    int16_t step, role; /* as in nf_use */
    /* Its share goes to scratch, to be added to the others' in f32 and rounded once. */
    bool is_staged;
    nf_address staged;
} nf_link;

/* Where a gradient goes. */
typedef struct nf_target {
    bool wanted, accumulates;
    nf_tensor tensor;
} nf_target;

/* A fused section as the chain that its backward pass recomputes. */
typedef struct nf_retrace {
    int count;
    nf_step steps[NF_PASS_MAX_STEPS + NF_PASS_MAX_STATISTICS];
    nf_step twins[NF_PASS_MAX_STEPS + NF_PASS_MAX_STATISTICS]; /* with gradients for tensors */

    int operand_count;
    nf_target targets[NF_PASS_MAX_OPERANDS], sums;
    unsigned wanted, accumulating; /* masks of a draft's views */
    nf_sums_source sums_source;
} nf_retrace;

/* The gradients of values that cross sections, by the step that keeps each. */
typedef struct nf_crossing_gradients {
    uint64_t begun; /* those that a later section has written */
    uint64_t busy;  /* those that the present one writes */
    nf_tensor tensors[NF_MAX_STEPS];

    /* One pass can't write a tensor twice, so further shares are added after it. */
    int share_count;
    struct nf_share {
        int keeper;
        nf_tensor tensor;
    } shares[NF_PASS_MAX_OPERANDS];
} nf_crossing_gradients;

/* It is large, and its arrays are only ever set as far as their counts. */
typedef struct nf_backward_call {
    nf_plan plan;   /* first, for the walker; its chain is whichever is being lowered */
    nf_chain chain; /* the caller's, with dy as y; in a walk, with its composite steps expanded */
    nf_chain given; /* the caller's, if it has such steps */
    bool is_expanded;
    const nf_gradient *gradients;
    size_t gradient_count;

    int link_count;
    nf_link links[NF_MAX_STEPS * 3 + 1]; /* those of one gradient are adjacent */
    int first_wanted;                    /* the earliest step with a gradient to write; -1 for x */
    /* The steps whose results depend on a tensor with a gradient to write, and those on whose
     * results such a gradient depends. */
    uint64_t varying, read;

    nf_cutter cutter;
    int section_count;
    nf_section sections[NF_MAX_STEPS];
    nf_tensor inputs[NF_MAX_STEPS]; /* the value before each */
    nf_tensor converted;            /* the present one's, as f32, if it isn't floating */
    nf_tensor winners;              /* of the max pooling that is step `winners_of` */
    int winners_of;
    nf_crossing_gradients crossing;
    nf_pieces lasting, temporary;
    union {
        nf_excerpt excerpt;
        nf_retrace retrace;
    };
} nf_backward_call;

/* A section with the tensors on both sides. Its steps before `start` only lead to x. */
typedef struct nf_passage {
    int first, start, end;
    const nf_tensor *x, *dy;
    const nf_target *dx;
    int source_of_dy; /* the keep or store whose gradient dy is, where a load follows; or -1 */
} nf_passage;

/* check.c: checks everything, and fills the call but for its plan. `scratch` may be NULL. */
nf_status nf_check_backward(const nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                            size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                            size_t gradient_count, const nf_tensor *scratch,
                            nf_backward_call *call);

/* check.c: finds the places of the call's gradients in its chain. */
nf_status nf_link_gradients(nf_backward_call *call);

/* sections.c: the walker of the plan in an nf_backward_call. */
nf_status nf_walk_backward(nf_plan *plan, nf_visitor *visit);

/* needs.c: fills in the cutter's `live`, and the call's `varying` and `read`. */
void nf_find_needs(nf_backward_call *call);

/* needs.c: whether the gradients of a step are the same whatever its input holds. */
bool nf_ignores_input(const nf_backward_call *call, int index);

/* fused.c */
nf_status nf_emit_fused(nf_backward_call *call, const nf_passage *passage);
/* x's gradient through one step without a statistic, whose operand needs none. */
nf_status nf_emit_step_gradient(nf_backward_call *call, const nf_tensor *x, nf_step step,
                                const nf_tensor *dy, const nf_tensor *dx);

/* unfused.c: a single step that is a product, pooling, amax, amin or logsumexp, or has no values.
 * A max pooling comes with a ReLU that is right before it. */
nf_status nf_emit_unfused(nf_backward_call *call, const nf_passage *passage);

/* unfused.c: finds the winners of such a max pooling without records, whose input is the result of
 * `before`. */
nf_status nf_find_winners(nf_backward_call *call, const nf_section *pooling, nf_excerpt *before,
                          nf_pieces *pieces);

/* emit.c: visits the passes that compute a backward draft, which it changes. */
nf_status nf_emit_backward(nf_backward_call *call, nf_draft *draft);

/* stacked.c: the same for a draft with these nf_stacked_axes(). */
nf_status nf_emit_stacked_backward(nf_backward_call *call, nf_draft *draft, unsigned outer);

/* tensors.c ------------------------------------------------------------------------------------ */

const nf_link *nf_find_link(const nf_backward_call *call, int step, int role);        /* or NULL */
const nf_tensor *nf_given_gradient(const nf_backward_call *call, int step, int role); /* or NULL */
void nf_link_target(const nf_link *link, nf_target *target); /* `link` may be NULL */

/* Where the section from step `first` on puts the gradient of a step's tensor. Ask only once. */
nf_status nf_find_target(nf_backward_call *call, int first, int step, int role, nf_target *target);

/* Ends a section's work on the gradients of crossing values. */
nf_status nf_add_crossing_shares(nf_backward_call *call);

/* What joins the value's gradient at a keep or a store, or NULL. */
const nf_tensor *nf_joining_gradient(const nf_backward_call *call, int step);

/* The result of step `index`, a reduction, as if it had kept its axes. */
nf_tensor nf_with_kept_axes(const nf_chain *chain, int index, const nf_tensor *result);

/* These visit the passes of a forward chain of the core's own. y may be the identical view of x or
 * an operand, and `steps` has room for one more in the second. */
nf_status nf_emit_chain(nf_backward_call *call, const nf_tensor *x, const nf_step *steps, int count,
                        const nf_tensor *y);
nf_status nf_emit_into(nf_backward_call *call, const nf_tensor *x, nf_step *steps, int count,
                       const nf_target *target);
nf_status nf_emit_zeros(nf_backward_call *call, const nf_target *target);

#endif
