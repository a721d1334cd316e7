/* A backward pass, a back end's unit of work for gradients. For each element it recomputes a
 * forward pass from x, and then takes g from dy back through the steps to dx, by the derivatives
 * of ops.h.
 *
 * At the statistic, let v be its input, n its output and g the gradient of n. With the group's
 * sums S0 = sum(g) and S1 = sum(g * n) over its N values, the gradient of v is:
 *
 *     MOMENTS       rstd * (g - S0 / N - n * S1 / N)
 *     RMS           rstd * (g - n * S1 / N)
 *     L1            norm < eps ? g / eps : (g - sign(v) * S1) / norm, where sign(0) is 0
 *     L2            norm < eps ? g / eps : (g - n * S1) / norm
 *     SOFTMAX       n * (g - S1)
 *     LOG_SOFTMAX   g - exp(n) * S0
 *
 * A reduction always spreads. With r as its result, the gradient of v is:
 *
 *     SUM, MEAN     S0, and S0 / N
 *     MAX, MIN      v == r ? S0 / (the count of such values) : 0, and NaN if r is
 *     LOGSUMEXP     S0 * softmax(v)
 *     VARIANCE      S0 * 2 * (v - mean) / max(N - eps, 0)
 *
 * A rotation's gradient is g rotated the other way. There is no backward pass in windows. x, dy and
 * all gradients are floating.
 *
 * The gradient of a slot is the sum over the steps that take it, from the last to the first. It
 * joins g at the KEEP.
 *
 * The core has checked everything. No size is 0, and at least one gradient or the sums are wanted.
 * All that is written is disjoint from all else, except that dx may be the identical view of dy or
 * of a STORE's operand, or without a statistic and other gradients of x: so it is written only when
 * those have been read for the last time.
 *
 * Every run gives the same bits, at any thread count or alignment. Gradients that are not summed
 * over samples have the same bits in any batch, as y has. */
#ifndef NF_CORE_BACKWARD_PASS_H
#define NF_CORE_BACKWARD_PASS_H

#include "core/pass.h"

/* The limits of a small pass (pass.h). Its tensors are operands and their gradients together. */
enum { NF_SMALL_BACKWARD_STEPS = 8, NF_SMALL_BACKWARD_TENSORS = 8 };

/* Any dtype and any strides. Along an axis longer than 1 where its stride is 0 it is *broadcast*:
 * it takes the sum along that axis, in f32, in a fixed order, with one rounding at the end. */
typedef struct nf_gradient_view {
    nf_view view;       /* `data` is NULL if it is not wanted */
    bool accumulates;   /* its old value is added in f32 before that rounding */
    bool spans_samples; /* it is summed over several, so its bits may depend on the batch */
} nf_gradient_view;

/* Where S0 and S1 come from. The last two occur only with given records. */
typedef enum nf_sums_source {
    NF_SUMS_OWN,   /* from the group */
    NF_SUMS_GIVEN, /* from `sums`, and N is the record's count */
    NF_SUMS_ZERO   /* the records are constants; if there is a `sums`, the group's go there */
} nf_sums_source;

typedef struct nf_backward_pass {
    /* The forward pass, with these differences:
     * - y is dy. It is read, and may be broadcast.
     * - A STORE leaves the value alone. Its operand is read, and added to g on the way back.
     * - `records` are always given. Without them the back end computes the statistic again.
     *   A pass with inner statistics has none.
     * - There are no running statistics.
     * - Without a statistic the axes are in x's order in memory. */
    nf_pass forward;

    nf_gradient_view dx;                              /* never broadcast */
    nf_gradient_view gradients[NF_PASS_MAX_OPERANDS]; /* by operand; no STORE's or DIV_STD's */

    /* Each group's nf_gradient_sums. The view points at the first, its strides are in floats, and
     * it may be aligned to only 4 bytes. */
    nf_sums_source sums_source;
    nf_view sums;

    bool groups_span_samples; /* then the bits of every gradient may depend on the batch */
} nf_backward_pass;

/* The mask of the pass's axes along which a wanted gradient is summed. */
static inline unsigned nf_summed_axes(const nf_pass *pass, const nf_view *gradient)
{
    unsigned axes = 0;
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        axes |= (unsigned)(pass->size[axis] > 1 && gradient->stride[axis] == 0) << axis;
    return axes;
}

/* Whether anything is wanted from before the statistic. If not, the pass can stop there. */
static inline bool nf_passes_statistic(const nf_backward_pass *pass)
{
    bool wanted = pass->dx.view.data != NULL;
    for (int i = 0; i < pass->forward.steps_before; i++) {
        const int operand = pass->forward.steps[i].operand;
        wanted = wanted || (operand != NF_NO_OPERAND && pass->gradients[operand].view.data);
    }
    return wanted;
}

#endif
