/* The gradient of a norm of stacked columns (plan/draft.h). One pass adds up each run's S0 and S1,
 * those are summed, and another pass takes the gradient through the statistic. */
#include "core/backward/call.h"
#include "core/tensor/axes.h"

enum { SUM_FLOATS = sizeof(nf_gradient_sums) / sizeof(float) };

/* The mask of x's gradient and those of the operands before the statistic. */
static unsigned views_before_statistic(const nf_draft *draft)
{
    unsigned views = 1U << NF_VIEW_DX;
    for (const nf_pass_step *step = draft->steps; step < draft->steps + draft->steps_before; step++)
        views |= step->operand == NF_NO_OPERAND ? 0 : 1U << (NF_VIEW_GRADIENTS + step->operand);
    return views;
}

static void drop_views(nf_draft *draft, unsigned views)
{
    draft->present &= ~views;
    draft->accumulating &= ~views;
}

/* Runs `runs` with constant records, and leaves the groups' sums in `whole`'s view of them. */
static nf_status find_sums(nf_backward_call *call, const nf_draft *whole, unsigned outer,
                           nf_draft *runs)
{
    nf_draft_view parts;
    NF_TRY(nf_group_piece(&call->plan, &call->temporary, whole, outer, SUM_FLOATS, &parts));
    *nf_draft_add_view(runs, NF_VIEW_SUMS) = parts;
    runs->reduced &= ~outer;
    runs->sums_source = NF_SUMS_ZERO;
    NF_TRY(nf_emit_backward(call, runs));

    nf_draft sum;
    nf_begin_merging(whole, outer, &parts, &sum);
    sum.statistic = NF_STAT_SUM;
    *nf_draft_add_view(&sum, NF_VIEW_Y) = whole->views[NF_VIEW_SUMS];
    sum.views[NF_VIEW_Y].dtype = NF_F32;
    NF_TRY(nf_emit(&call->plan, &sum));
    sum.views[NF_VIEW_X].offset += (int64_t)sizeof(float);
    sum.views[NF_VIEW_Y].offset += (int64_t)sizeof(float);
    return nf_emit(&call->plan, &sum);
}

nf_status nf_emit_stacked_backward(nf_backward_call *call, nf_draft *draft, unsigned outer)
{
    NF_TRY(nf_measure_draft(&call->plan, &call->temporary, draft));
    nf_draft runs = *draft;
    if (draft->sums_source == NF_SUMS_ZERO && nf_has_axis(draft->present, NF_VIEW_SUMS))
        return find_sums(call, draft, outer, &runs);

    const unsigned before = views_before_statistic(draft);
    if (draft->sums_source == NF_SUMS_OWN && (draft->present & before)) {
        NF_TRY(nf_group_piece(&call->plan, &call->temporary, draft, 0, SUM_FLOATS,
                              nf_draft_add_view(draft, NF_VIEW_SUMS)));
        drop_views(&runs, before);
        NF_TRY(find_sums(call, draft, outer, &runs));
        drop_views(draft, ~before & ~nf_first_axes(NF_VIEW_DX));
        draft->sums_source = NF_SUMS_GIVEN;
    }
    draft->reduced &= ~outer;
    return nf_emit_backward(call, draft);
}
