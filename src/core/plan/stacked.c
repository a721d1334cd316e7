/* A norm of stacked columns (draft.h). As one pass it would gather single values. So each run is
 * measured as a group of its own, their records are merged, and a last pass applies those. */
#include "core/plan/plan.h"
#include "core/tensor/axes.h"

enum {
    RECORD_FLOATS = sizeof(nf_stats) / sizeof(float),
    RUNNING_VIEWS = 1U << NF_VIEW_RUNNING_MEAN | 1U << NF_VIEW_RUNNING_VAR
};

nf_status nf_group_piece(nf_plan *plan, nf_pieces *pieces, const nf_draft *draft, unsigned outer,
                         int64_t floats, nf_draft_view *view)
{
    *view = (nf_draft_view){.dtype = NF_F32};
    const unsigned inside_out[] = {outer, ~draft->reduced};
    for (int i = 0; i < 2; i++) {
        for (int axis = NF_LAST_AXIS; axis >= 0; axis--) {
            if (nf_has_axis(inside_out[i], axis) && draft->size[axis] > 1) {
                view->stride[axis] = floats;
                floats *= draft->size[axis];
            }
        }
    }
    nf_address address;
    NF_TRY(nf_take_piece(plan, pieces, floats * (int64_t)sizeof(float), &address));
    view->data = address.data;
    view->offset = address.offset;
    return NF_OK;
}

void nf_begin_merging(const nf_draft *draft, unsigned outer, const nf_draft_view *parts,
                      nf_draft *merging)
{
    nf_draft_clear(merging);
    for (int axis = 0; axis < NF_DRAFT_AXES; axis++)
        merging->size[axis] = nf_has_axis(draft->reduced & ~outer, axis) ? 1 : draft->size[axis];
    merging->reduced = outer;
    merging->batch_axis = draft->batch_axis;
    *nf_draft_add_view(merging, NF_VIEW_X) = *parts;
}

/* For a draft that only measures. */
static nf_status measure_runs(nf_plan *plan, const nf_draft *draft, unsigned outer)
{
    nf_draft_view parts;
    NF_TRY(nf_group_piece(plan, &(nf_pieces){NF_BUFFER_GATHERED, 0}, draft, outer, RECORD_FLOATS,
                          &parts));
    nf_draft each = *draft; /* the runs and then their merge, since a draft takes much stack */
    *nf_draft_add_view(&each, NF_VIEW_RECORDS) = parts;
    each.reduced &= ~outer;
    each.present &= ~(unsigned)RUNNING_VIEWS;
    NF_TRY(nf_emit(plan, &each));

    nf_begin_merging(draft, outer, &parts, &each);
    each.statistic = NF_STAT_MERGE;
    each.momentum = draft->momentum;
    for (int view = NF_VIEW_RECORDS; view <= NF_VIEW_RUNNING_VAR; view++) {
        if (nf_has_axis(draft->present, view))
            *nf_draft_add_view(&each, view) = draft->views[view];
    }
    return nf_emit(plan, &each);
}

/* The draft as far as its statistic. Forward its stores only round, and backward they go. */
static void cut_at_statistic(const nf_draft *whole, nf_draft *part)
{
    *part = *whole;
    part->present &= nf_first_axes(NF_VIEW_OPERANDS) & ~(1U << NF_VIEW_Y);
    part->operand_count = part->step_count = 0;
    part->is_backward = false;
    for (const nf_pass_step *step = whole->steps; step < whole->steps + whole->steps_before;
         step++) {
        const nf_draft_view *operand =
            step->operand == NF_NO_OPERAND ? NULL : &whole->views[NF_VIEW_OPERANDS + step->operand];
        if (operand == NULL || step->op != NF_OP_STORE) {
            nf_draft_add_step(part, *step, operand);
        } else if (!whole->is_backward && (operand->dtype == NF_F16 || operand->dtype == NF_BF16)) {
            const enum nf_op op = operand->dtype == NF_F16 ? NF_OP_ROUND_F16 : NF_OP_ROUND_BF16;
            nf_draft_add_step(part, (nf_pass_step){.op = op}, NULL);
        }
    }
    part->steps_before = part->step_count;
}

nf_status nf_measure_draft(nf_plan *plan, nf_pieces *pieces, nf_draft *draft)
{
    if (draft->records_given)
        return NF_OK;
    if (!nf_has_axis(draft->present, NF_VIEW_RECORDS))
        NF_TRY(nf_group_piece(plan, pieces, draft, 0, RECORD_FLOATS,
                              nf_draft_add_view(draft, NF_VIEW_RECORDS)));
    nf_draft measuring;
    cut_at_statistic(draft, &measuring);
    draft->records_given = true;
    draft->present &= ~(unsigned)RUNNING_VIEWS;
    return nf_emit(plan, &measuring);
}

nf_status nf_emit_stacked(nf_plan *plan, const nf_draft *draft, unsigned outer)
{
    if (!nf_has_axis(draft->present, NF_VIEW_Y))
        return measure_runs(plan, draft, outer);
    nf_draft applying = *draft;
    NF_TRY(nf_measure_draft(plan, &(nf_pieces){NF_BUFFER_REDUCED, 0}, &applying));
    applying.reduced &= ~outer;
    return nf_emit(plan, &applying);
}
