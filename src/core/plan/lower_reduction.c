/* Lowers reductions. Standard deviations and vector norms are made of simpler ones. */
#include "core/plan/lowering.h"
#include "core/tensor/axes.h"

#include <math.h>

static void add(nf_recipe *recipe, nf_pass_step step)
{
    recipe->steps[recipe->count++] = step;
}

/* A power below 1 has an infinite slope at 0, where PyTorch gives no gradient. A ReLU before it
 * sees to that, and changes no value. */
static void add_power(nf_recipe *recipe, float exponent)
{
    if (exponent < 1)
        add(recipe, (nf_pass_step){.op = NF_OP_RELU});
    if (exponent != 1)
        add(recipe, nf_power_step(exponent));
}

static nf_recipe recipe_of_norm(float order)
{
    nf_recipe recipe = {.statistic = NF_STAT_SUM};
    if (order != 2)
        add(&recipe, (nf_pass_step){.op = NF_OP_ABS});
    if (isinf(order))
        recipe.statistic = order > 0 ? NF_STAT_MAX : NF_STAT_MIN;
    else
        add_power(&recipe, order);
    recipe.before = recipe.count;
    if (!isinf(order))
        add_power(&recipe, 1 / order);
    return recipe;
}

nf_recipe nf_recipe_of(const nf_step *reduction)
{
    if (reduction->kind == NF_STEP_VECTOR_NORM)
        return recipe_of_norm(reduction->scalars[NF_SCALAR_A]);
    nf_recipe recipe = {.statistic = (enum nf_statistic)nf_kind_of(reduction)->lowers_to};
    if (reduction->kind == NF_STEP_STD)
        add_power(&recipe, 0.5F);
    return recipe;
}

static float reduction_of_nothing(const nf_step *step)
{
    switch (step->kind) {
    case NF_STEP_SUM:
        return 0;
    case NF_STEP_VECTOR_NORM:
        return step->scalars[NF_SCALAR_A] > 0 ? 0 : INFINITY;
    case NF_STEP_AMIN:
        return INFINITY;
    case NF_STEP_AMAX:
    case NF_STEP_LOGSUMEXP:
        return -INFINITY;
    default:
        return NAN;
    }
}

static nf_status add_steps(nf_lowering *state, const nf_recipe *recipe, int first, int end)
{
    for (int i = first; i < end; i++)
        NF_TRY(nf_add_step(state, recipe->steps[i]));
    return NF_OK;
}

static bool is_last_statistic(const nf_chain *chain, int index)
{
    for (int i = index + 1; i < chain->count; i++) {
        if (nf_has_statistic(&chain->steps[i]))
            return false;
    }
    return true;
}

bool nf_fills_records(const nf_plan *plan, const nf_chain *chain, int index)
{
    const nf_shape *shape = &chain->shapes[index];
    return chain->steps[index].tensors[NF_RECORDS] &&
           plan->stream->context->table->records_reductions && !nf_is_empty(shape) &&
           nf_count_along(shape, chain->axes[index]) > 1;
}

nf_status nf_lower_reduction(nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    if (state->shape == &chain->shapes[index + 1])
        return NF_OK; /* the convolution before it has done it */
    if (nf_is_empty(state->shape)) {
        /* The draft so far is empty too, so dropping it loses no output. */
        nf_begin_fill(state, &chain->shapes[index + 1], reduction_of_nothing(step));
        return NF_OK;
    }

    const nf_recipe recipe = nf_recipe_of(step);
    const bool is_variance = recipe.statistic == NF_STAT_VARIANCE;
    NF_TRY(add_steps(state, &recipe, 0, recipe.before));
    /* Reducing single values changes none, which is not worth a pass of its own. */
    if (state->draft.statistic == NF_STAT_NONE || state->is_fused || is_variance ||
        nf_count_along(state->shape, chain->axes[index]) > 1)
        NF_TRY(nf_add_statistic(state, recipe.statistic,
                                is_variance ? step->scalars[NF_SCALAR_A] : 0, chain->axes[index]));
    if (nf_fills_records(state->plan, chain, index)) {
        nf_attach(state, NF_VIEW_RECORDS, step->tensors[NF_RECORDS], ~chain->axes[index]);
        state->draft.records_given = step->flags & NF_USE_STATS;
    }
    for (int axis = 0, kept = 0; axis < state->shape->rank; axis++) {
        if (step->flags & NF_KEEP_AXES || !nf_has_axis(chain->axes[index], axis))
            state->place[kept++] = state->place[axis];
    }
    state->shape = &chain->shapes[index + 1];
    state->is_reduced = state->is_fused && !state->spreads && is_last_statistic(chain, index);
    return add_steps(state, &recipe, recipe.before, recipe.count);
}
