/* The tensors of a backward call, and the forward chains that it runs between them. */
#include "core/backward/call.h"
#include "core/plan/lowering.h"
#include "core/tensor/axes.h"

const nf_link *nf_find_link(const nf_backward_call *call, int step, int role)
{
    for (int i = 0; i < call->link_count; i++) {
        if (call->links[i].step == step && call->links[i].role == role)
            return &call->links[i];
    }
    return NULL;
}

const nf_tensor *nf_given_gradient(const nf_backward_call *call, int step, int role)
{
    const nf_link *link = nf_find_link(call, step, role);
    const bool given = link && link->gradient->mode == NF_GRADIENT_GIVEN;
    return given ? link->gradient->tensors[NF_GRADIENT_TENSOR] : NULL;
}

static void move_to(nf_tensor *tensor, nf_address address)
{
    tensor->data = address.data;
    tensor->offset = (uint64_t)address.offset;
}

void nf_link_target(const nf_link *link, nf_target *target)
{
    target->wanted = link && link->gradient->mode != NF_GRADIENT_GIVEN;
    target->accumulates =
        target->wanted && !link->is_staged && link->gradient->mode == NF_GRADIENT_ACCUMULATED;
    if (!target->wanted)
        return;

    target->tensor = *link->gradient->tensors[NF_GRADIENT_TENSOR];
    if (link->is_staged) {
        target->tensor.dtype = NF_F32;
        nf_make_strides_dense(&target->tensor);
        move_to(&target->tensor, link->staged);
    }
}

nf_status nf_find_target(nf_backward_call *call, int first, int step, int role, nf_target *target)
{
    const int keeper = nf_keeper_of(&call->chain, step, role);
    nf_link_target(nf_find_link(call, step, role), target);
    if (keeper < 0 || keeper >= first || keeper <= call->first_wanted)
        return NF_OK;

    nf_crossing_gradients *crossing = &call->crossing;
    const nf_shape *shape = &call->chain.shapes[keeper];
    const nf_tensor *value = &call->cutter.tensors[keeper];
    nf_tensor *tensor = &crossing->tensors[keeper];
    if (crossing->busy >> keeper & 1) {
        struct nf_share *share = &crossing->shares[crossing->share_count++];
        share->keeper = keeper;
        tensor = &share->tensor;
        NF_TRY(nf_scratch_tensor(&call->plan, &call->temporary, NF_F32, shape, value, tensor));
    } else if (crossing->begun >> keeper & 1) {
        target->accumulates = true;
    } else {
        NF_TRY(nf_scratch_tensor(&call->plan, &call->lasting, NF_F32, shape, value, tensor));
    }
    crossing->busy |= nf_step_bit(keeper);
    target->wanted = true;
    target->tensor = *tensor;
    return NF_OK;
}

nf_status nf_add_crossing_shares(nf_backward_call *call)
{
    nf_crossing_gradients *crossing = &call->crossing;
    for (int i = 0; i < crossing->share_count; i++) {
        const struct nf_share *share = &crossing->shares[i];
        nf_step room;
        NF_TRY(nf_emit_into(call, &share->tensor, &room, 0,
                            &(nf_target){true, true, crossing->tensors[share->keeper]}));
    }
    crossing->begun |= crossing->busy;
    crossing->busy = 0;
    crossing->share_count = 0;
    return NF_OK;
}

const nf_tensor *nf_joining_gradient(const nf_backward_call *call, int step)
{
    if (call->chain.steps[step].kind == NF_STEP_STORE)
        return nf_given_gradient(call, step, NF_OPERAND);
    return call->crossing.begun >> step & 1 ? &call->crossing.tensors[step] : NULL;
}

nf_tensor nf_with_kept_axes(const nf_chain *chain, int index, const nf_tensor *result)
{
    nf_tensor kept = *result;
    if (chain->steps[index].flags & NF_KEEP_AXES)
        return kept;

    kept.rank = chain->shapes[index].rank;
    for (int axis = 0, from = 0; axis < kept.rank; axis++) {
        const bool reduced = nf_has_axis(chain->axes[index], axis);
        kept.shape[axis] = reduced ? 1 : result->shape[from];
        kept.strides[axis] = reduced ? 0 : result->strides[from++];
    }
    return kept;
}

nf_status nf_emit_chain(nf_backward_call *call, const nf_tensor *x, const nf_step *steps, int count,
                        const nf_tensor *y)
{
    nf_plan *plan = &call->plan;
    NF_TRY(nf_check_own_chain(x, steps, count, &plan->chain));
    plan->chain.y = y;
    plan->chain.composites = plan->chain.late_stores = 0;
    plan->chain.overwrites_x = call->chain.overwrites_x;
    plan->chain.least_overwritten = call->chain.least_overwritten;
    plan->chain.writes_nothing = nf_elements(y) == 0;
    return nf_walk_passes(plan, plan->visit);
}

nf_status nf_emit_into(nf_backward_call *call, const nf_tensor *x, nf_step *steps, int count,
                       const nf_target *target)
{
    if (!target->wanted)
        return NF_OK;
    if (target->accumulates)
        steps[count++] = nf_add(&target->tensor);
    return nf_emit_chain(call, x, steps, count, &target->tensor);
}

nf_status nf_emit_zeros(nf_backward_call *call, const nf_target *target)
{
    if (!target->wanted || target->accumulates)
        return NF_OK;

    const nf_shape shape = nf_shape_of(&target->tensor);
    nf_lowering state;
    state.plan = &call->plan;
    nf_begin_fill(&state, &shape, 0);
    nf_attach(&state, NF_VIEW_Y, &target->tensor, NF_ALL_AXES);
    return nf_finish_draft(&state);
}
