/* A pass, the only unit of work that a back end sees:
 *
 *     load x, steps, at most one main statistic, steps, store y
 *
 * Steps are pointwise. They may keep the value in a *slot*, which is written once and which later
 * steps take as their operand. Where the back end holds whole groups, the steps before the main
 * statistic may include *inner* ones over the same groups, which have no records.
 *
 * A *rotation* is a statistic, main or inner, that needs its groups held. They are rows along R1.
 * Directly before it come no ARGUMENT steps, or those of cos and sin, or those of positions, cos
 * and sin. Without tables a pair (a, b) becomes (-b, a). With them, pair i becomes (fma(a, c, -(b *
 * s)), fma(b, c, a * s)), where c and s lie at i along the tables' R1. A position p moves each
 * table by p times its step's `pitch`; unless 0 <= p < its step's a, c and s are NaN.
 *
 * x, y and the operands may have any dtype, and those that are read may be generated (dtypes.h).
 *
 * The core has checked everything. No size is 0. A tensor that is written is disjoint from all
 * others, or is the identical view of one that is read *earlier* in the pass. A back end that goes
 * over a group twice therefore only rounds at a store the first time, and writes the second time,
 * or else resumes from what it stored.
 */
#ifndef NF_CORE_PASS_H
#define NF_CORE_PASS_H

#include "core/ops.h"
#include "core/tensor/dtypes.h"
#include "core/windows.h"

#include <normfuse/normfuse.h>

enum { NF_PASS_MAX_STEPS = 40, NF_PASS_MAX_OPERANDS = 12 };

/* A *small* pass fits OpenCL's smallest limit on kernel arguments, 1024 bytes. A product's epilogue
 * is always small. */
enum { NF_SMALL_PASS_STEPS = 16, NF_SMALL_PASS_OPERANDS = 7 };

/* Every pass has three kept and two reduced axes; unused ones have size 1 and stride 0. A group is
 * the R0 * R1 values at one (K0, K1, K2). The kept axes in use are the last ones, K2 innermost. A
 * pass without a statistic uses all five alike, in y's order in memory, R1 innermost. */
enum nf_pass_axis { NF_K0, NF_K1, NF_K2, NF_R0, NF_R1, NF_PASS_AXES };

/* How x lies in memory, or in a pass that transposes short rows, y. This only says which loop order
 * is fast: in either geometry every tensor may have any strides. Like R0 and R1, and K2 in columns,
 * it never depends on the batch size. */
enum nf_geometry {
    /* R1 is innermost. Rows are [K][R0][R1], mostly with R0 of 1; segments are [R0][K][R1]. */
    NF_GEOMETRY_ROWS,
    /* [K0][K1][R0][K2][R1], where K2 * R1 is one run of x. R1 is 1 in plain columns, and in
     * grouped columns at most NF_MAX_GROUP_WIDTH. */
    NF_GEOMETRY_COLUMNS,
    /* A pooling, whose axes are (N, C, D, H, W) in any order in memory. The sizes are y's. x and
     * the operands before the statistic lie on the windows' other side, and none of those is
     * written. There are no inner statistics, and no slot is kept across the statistic. */
    NF_GEOMETRY_WINDOWS
};

/* A group that is wider than this fills whole cache lines, so it runs well as segments. */
enum { NF_MAX_GROUP_WIDTH = 64 };

typedef struct nf_view {
    void *data;     /* a pointer or a cl_mem; NULL in a view that the pass doesn't have */
    int64_t offset; /* bytes from `data` to element 0 */
    nf_dtype dtype;
    int64_t stride[NF_PASS_AXES]; /* in elements; 0 broadcasts; may be negative */
} nf_view;

enum { NF_NO_OPERAND = -1 };

typedef struct nf_pass_step {
    enum nf_op op;
    int operand; /* index into `operands`, or NF_NO_OPERAND; the steps use 0, 1, 2... once each */
    float a, b;
    int32_t pitch;     /* of a LOOKUP, or of a table that positions index */
    bool strict;       /* a CLAMP that passes no gradient at its limits */
    uint8_t slot;      /* that it keeps the value in or takes as its operand, from 1; or 0 */
    uint8_t statistic; /* of NF_OP_STATISTIC; an inner reduction always spreads */
} nf_pass_step;

typedef struct nf_pass {
    enum nf_geometry geometry;
    int64_t size[NF_PASS_AXES];

    /* Without y the pass ends at its statistic. After a reduction that doesn't spread, y and the
     * operands have stride 0 along R0 and R1, and no step has a slot. Where the back end holds
     * whole groups, other outputs may have those strides too, if a group's values are all equal
     * there. */
    nf_view x, y;
    nf_view operands[NF_PASS_MAX_OPERANDS];
    int operand_count;

    /* A norm's weight and bias are the MUL and ADD that follow the statistic. */
    nf_pass_step steps[NF_PASS_MAX_STEPS + 1]; /* with a spare, to make a main rotation a step */
    int step_count;                            /* the rest are not initialized */
    int steps_before; /* those before the statistic; all of them if there is none */
    int slot_count, inner_count;

    enum nf_statistic statistic;
    float eps;
    bool spreads;       /* it is a reduction, and each value of the group becomes the result */
    bool reduces_batch; /* then its bits may depend on every size */

    /* MOMENTS, RMS and MERGE: each group's nf_stats, to write or, if given, to normalize by. The
     * view points at `count`, its strides are in floats, and it may be aligned to only 4 bytes.
     * SOFTMAX and LOG_SOFTMAX have them too, with the maximum as `mean` and the sum of
     * exp(v - maximum), which is 0 if all are -inf, as `m2`.
     * So has a reduction, in the back end's own form, where its table has `records_reductions`.
     * In MERGE, x is such a view too, with the parts along R0, and there are no steps and no y. */
    nf_view records;
    bool records_given;

    /* MOMENTS without given records, and MERGE: moved by `momentum` towards the mean and the
     * unbiased variance of each group whose count is at least 2. K2 is then the only kept axis. */
    nf_view running_mean, running_var;
    float momentum;

    nf_pool pool; /* in NF_GEOMETRY_WINDOWS */
} nf_pass;

/* Whether the main statistic, or an inner one among the steps before it, is a rotation. */
static inline bool nf_has_rotation(enum nf_statistic main, const nf_pass_step *steps, int count)
{
    bool rotates = NF_STAT_ROTATES(main);
    for (int i = 0; i < count; i++)
        rotates = rotates || NF_STAT_ROTATES(steps[i].statistic);
    return rotates;
}

/* Whether these steps take longer than to fetch their values from memory. */
static inline bool nf_has_dear_steps(const nf_pass_step *steps, int begin, int end)
{
    bool found = false;
    for (int i = begin; i < end; i++) {
        const enum nf_op op = steps[i].op;
        found |= (op >= NF_OP_ELU && op <= NF_OP_SOFTPLUS) || op == NF_OP_EXP || op == NF_OP_GLU ||
                 (op >= NF_OP_POW && op <= NF_OP_SIN);
    }
    return found;
}

static inline int64_t nf_pass_groups(const nf_pass *pass)
{
    return pass->size[NF_K0] * pass->size[NF_K1] * pass->size[NF_K2];
}

static inline int64_t nf_pass_group_length(const nf_pass *pass)
{
    return pass->size[NF_R0] * pass->size[NF_R1];
}

/* Whether the pass goes on from its statistic with one value for each group. */
static inline bool nf_pass_reduces(const nf_pass *pass)
{
    return NF_STAT_REDUCES(pass->statistic) && !pass->spreads;
}

/* Whether it goes on to y with all values. */
static inline bool nf_pass_applies(const nf_pass *pass)
{
    return pass->y.data != NULL && !nf_pass_reduces(pass);
}

#endif
