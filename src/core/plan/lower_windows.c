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

/* Rounding keeps the order of values, so a last maximum can take them in y's dtype. But it makes
 * ties, which would change the winners. */
static nf_dtype dtype_before(const nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const bool may_round =
        index == chain->count - 1 && nf_is_floating(chain->y->dtype) &&
        !(chain->steps[index].flags & NF_SAVE_STATS) &&
        nf_pool_of(&chain->steps[index], &chain->shapes[index]).pooling == NF_POOL_MAX;
    return may_round && chain->y->dtype != NF_F32 ? (nf_dtype)chain->y->dtype
                                                  : nf_exact_dtype(state);
}

/* A GPU takes a value through the steps once for each window that has it. Dear ones then cost more
 * than a pass through scratch, if that is in 16 bits or the windows read single values. */
static bool is_worth_unfolding(const nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_draft *draft = &state->draft;
    if (!state->plan->stream->queue->device->info.is_gpu || draft->statistic == NF_STAT_NONE ||
        !nf_has_dear_steps(draft->steps, 0, draft->step_count))
        return true;
    const nf_pool pool = nf_pool_of(&chain->steps[index], &chain->shapes[index]);
    double repeats = 1;
    for (const nf_windows *axis = pool.axes; axis < pool.axes + NF_POOLED_AXES; axis++)
        repeats *= axis->size ? (double)axis->size / axis->stride : 1;
    return repeats < 2 || (draft->views[NF_VIEW_X].stride[NF_LAST_AXIS] != 1 &&
                           dtype_before(state, index) == NF_F32);
}

nf_status nf_lower_pool(nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    const bool saves = step->flags & NF_SAVE_STATS;
    if (is_worth_unfolding(state, index))
        NF_TRY(nf_unfold_norm(state));
    if (state->draft.statistic != NF_STAT_NONE || state->has_store || state->has_product ||
        state->is_fill || (saves && !nf_has_room(state, 1, 1)))
        NF_TRY(nf_spill_as(state, dtype_before(state, index), NF_LIKE_INPUT));

    nf_pool pool = nf_pool_of(step, &chain->shapes[index]);
    pool.pooling = saves ? NF_POOL_MAX_AND_WINNER : pool.pooling;
    nf_add_pool(state, &pool, nf_pooled_dimensions(step), &chain->shapes[index + 1]);
    if (saves)
        return nf_add_operand(state, NF_OP_ARGUMENT, 0, nf_winners_of(step), NF_ALL_AXES);
    if (pool.pooling != NF_POOL_SUM)
        return NF_OK;
    return nf_add_step(state, (nf_pass_step){.op = NF_OP_DIV, .b = step->scalars[NF_POOL_DIVISOR]});
}
