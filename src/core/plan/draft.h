/* A draft is a pass before its axes are collapsed into the five that a back end sees. */
#ifndef NF_CORE_PLAN_DRAFT_H
#define NF_CORE_PLAN_DRAFT_H

#include "core/backward_pass.h"
#include "core/product.h"

/* A value's axes take the last of the first NF_MAX_RANK places, so that broadcasting to a higher
 * rank moves none. The place after them is for GroupNorm's channels within a group. */
enum { NF_LAST_AXIS = NF_MAX_RANK - 1, NF_SPLIT_AXIS, NF_DRAFT_AXES, NF_NO_AXIS = -1 };

enum {
    NF_VIEW_X,
    NF_VIEW_Y,
    NF_VIEW_RECORDS,
    NF_VIEW_RUNNING_MEAN,
    NF_VIEW_RUNNING_VAR,
    NF_VIEW_OPERANDS,
    NF_FORWARD_VIEWS = NF_VIEW_OPERANDS + NF_PASS_MAX_OPERANDS,
    NF_VIEW_SUMS = NF_FORWARD_VIEWS,
    NF_VIEW_DX,
    NF_VIEW_GRADIENTS, /* by operand */
    NF_MAX_VIEWS = NF_VIEW_GRADIENTS + NF_PASS_MAX_OPERANDS
};

typedef struct nf_draft_view {
    void *data;
    int64_t offset;
    nf_dtype dtype;
    int64_t stride[NF_DRAFT_AXES]; /* 0 along an axis of size 1 */
} nf_draft_view;

/* What has no comment here is as in nf_pass and nf_backward_pass. */
typedef struct nf_draft {
    int64_t size[NF_DRAFT_AXES];
    unsigned reduced;   /* a mask of axes */
    int batch_axis;     /* the value's first axis if the statistic keeps it, else NF_NO_AXIS */
    bool reduces_batch; /* a step's statistic is over that axis */

    unsigned present; /* a mask of views; the others are not initialized */
    nf_draft_view views[NF_MAX_VIEWS];
    int operand_count;

    nf_pass_step steps[NF_PASS_MAX_STEPS];
    int step_count, steps_before, slot_count, inner_count;

    enum nf_statistic statistic;
    float eps, momentum;
    bool records_given, spreads;

    nf_pool pool;
    int pooled_dimensions; /* the last so many axes; the sizes are those of the result */

    bool is_backward;
    unsigned accumulating, spanning_samples; /* masks of views; in the latter, SUMS is the groups */
    nf_sums_source sums_source;
} nf_draft;

/* Whether the draft goes on from its statistic with one value for each group. */
static inline bool nf_draft_reduces(const nf_draft *draft)
{
    return NF_STAT_REDUCES(draft->statistic) && !draft->spreads;
}

/* A pass, to be run once for each position along the kept axes that it had no room for. */
typedef struct nf_planned_launch {
    enum { NF_LAUNCH_PASS, NF_LAUNCH_BACKWARD, NF_LAUNCH_PRODUCT /* which runs once */ } kind;
    union {
        nf_pass pass;
        nf_backward_pass backward; /* which begins with `pass` */
        nf_product product;
    };
    int loop_count;
    struct nf_loop {
        int64_t size;
        int64_t bytes[NF_MAX_VIEWS]; /* from one position to the next */
    } loops[NF_DRAFT_AXES - 3];
} nf_planned_launch;

/* Axes longer than 1, outermost first. */
typedef struct nf_axis_order {
    int count;
    int axes[NF_DRAFT_AXES];
    const int64_t *stride; /* what they were sorted by */
} nf_axis_order;

/* The order in which the draft's input lies in memory, but with `outermost` first unless that is
 * NF_NO_AXIS. The size of `outermost` has no effect on the order of the rest. */
void nf_order_axes(const nf_draft *draft, int outermost, nf_axis_order *order);

/* Fails if more than two reduced axes remain. No size may be 0. */
bool nf_collapse(const nf_draft *draft, nf_planned_launch *launch);

/* Columns are *stacked* where some view breaks their rows into several runs, as an operand for each
 * sample does in a channels-last BatchNorm. This gives the reduced axes outside the innermost of
 * those runs, or 0. */
unsigned nf_stacked_axes(const nf_draft *draft);

/* If all views walk the axes before NF_LAST_AXIS as the rows of one matrix, the axis that has the
 * rows' strides; else NF_NO_AXIS. */
int nf_row_axis(const nf_draft *draft);

/* Makes a draft without x or a statistic the product's epilogue. A Linear's must have a row axis.
 */
void nf_collapse_product(const nf_draft *draft, const nf_product *product,
                         nf_planned_launch *launch);

/* Moves the launch's pass to its next position. After the last it moves it back to the first and
 * returns false. `position` has an entry for each loop, and starts zeroed. */
bool nf_launch_advance(nf_planned_launch *launch, int64_t *position);

#endif
