/* Lowers a pooling. Its pass has no other statistic, and no store before the windows, which may
 * take a value many times or never. */
#include "core/plan/lowering.h"

void nf_add_pool(nf_lowering *state, const nf_pool *pool, int dimensions, const nf_shape *result)
{
    nf_draft *draft = &state->draft;
    draft->statistic = NF_STAT_POOL;
    draft->steps_before = draft->step_count;
    draft->pool = *pool;
    draft->pooled_dimensions = dimensions;
    nf_place_in_order(state, result);
    state->is_reduced = state->is_fused;
}

/* Rounding keeps the order of values, so a last maximum can take them in y's dtype. */
static nf_dtype dtype_before(const nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const bool may_round =
        index == chain->count - 1 && nf_is_floating(chain->y->dtype) &&
        nf_pool_of(&chain->steps[index], &chain->shapes[index]).pooling == NF_POOL_MAX;
    return may_round && chain->y->dtype != NF_F32 ? (nf_dtype)chain->y->dtype
                                                  : nf_exact_dtype(state);
}

nf_status nf_lower_pool(nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    NF_TRY(nf_unfold_norm(state));
    if (state->draft.statistic != NF_STAT_NONE || state->has_store || state->has_product ||
        state->is_fill)
        NF_TRY(nf_spill_as(state, dtype_before(state, index), NF_LIKE_INPUT));

    const nf_pool pool = nf_pool_of(step, &chain->shapes[index]);
    nf_add_pool(state, &pool, nf_pooled_dimensions(step), &chain->shapes[index + 1]);
    if (pool.pooling != NF_POOL_SUM)
        return NF_OK;
    return nf_add_step(state, (nf_pass_step){.op = NF_OP_DIV, .b = step->scalars[NF_POOL_DIVISOR]});
}
