/* The passes that work on statistics records alone. */
#include "core/plan/plan.h"

/* Records are contiguous, so all their axes are one. */
enum { PARTS_AXIS, RECORDS_AXIS };

static void attach_flat(nf_draft *draft, int view, const nf_tensor *tensor, int64_t stride)
{
    *nf_draft_add_view(draft, view) = (nf_draft_view){
        tensor->data, (int64_t)tensor->offset, tensor->dtype, {[RECORDS_AXIS] = stride}};
}

nf_status nf_emit_empty_records(nf_plan *plan, const nf_tensor *records)
{
    nf_draft draft;
    nf_draft_clear(&draft);
    draft.size[RECORDS_AXIS] = nf_elements(records);
    attach_flat(&draft, NF_VIEW_X, records, 1);
    attach_flat(&draft, NF_VIEW_Y, records, 1);
    nf_draft_add_step(&draft, (nf_pass_step){.op = NF_OP_FILL, .a = 0}, NULL);
    return nf_emit(plan, &draft);
}

static void begin_merge(nf_draft *draft, const nf_tensor *records, int64_t parts)
{
    const int64_t part_floats = nf_elements(records) / parts;
    nf_draft_clear(draft);
    draft->statistic = NF_STAT_MERGE;
    draft->reduced = 1U << PARTS_AXIS;
    draft->size[PARTS_AXIS] = parts;
    draft->size[RECORDS_AXIS] = part_floats / NF_RECORD_FLOATS;
    attach_flat(draft, NF_VIEW_X, records, NF_RECORD_FLOATS);
    draft->views[NF_VIEW_X].stride[PARTS_AXIS] = part_floats;
}

nf_status nf_emit_merge(nf_plan *plan)
{
    const nf_chain *chain = &plan->chain;
    if (chain->x->shape[0] == 0)
        return nf_emit_empty_records(plan, chain->y);
    nf_draft draft;
    begin_merge(&draft, chain->x, chain->x->shape[0]);
    attach_flat(&draft, NF_VIEW_RECORDS, chain->y, NF_RECORD_FLOATS);
    return nf_emit(plan, &draft);
}

nf_status nf_emit_running_update(nf_plan *plan, const nf_step *step)
{
    const nf_tensor *mean = step->tensors[NF_RUNNING_MEAN];
    const nf_tensor *var = step->tensors[NF_RUNNING_VAR];
    nf_draft draft;
    begin_merge(&draft, step->tensors[NF_RECORDS], 1);
    attach_flat(&draft, NF_VIEW_RUNNING_MEAN, mean, mean->strides[0]);
    attach_flat(&draft, NF_VIEW_RUNNING_VAR, var, var->strides[0]);
    draft.momentum = step->scalars[NF_MOMENTUM];
    return nf_emit(plan, &draft);
}
