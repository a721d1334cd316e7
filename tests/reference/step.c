/* Turns the plain description of a step into the library's, or into its float64 results. */
#include "reference/internal.h"

#define REF_NAME(ID, name) #name,
#define REF_UNARY_NAME(ID, name, field) #name,

const char *ref_op_name(ref_op op)
{
    static const char *const names[] = {"end", REF_OPS(REF_NAME, REF_UNARY_NAME)};
    return names[op];
}

static bool is_composite(const ref_step *step)
{
    return step->op == REF_STD || step->op == REF_VECTOR_NORM;
}

void ref_apply(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v)
{
    if (is_composite(step))
        ref_apply_composite(step, v);
    else if (step->op <= REF_MERGE_STATS)
        ref_apply_to_groups(step, arrays, v);
    else if (REF_IS_PRODUCT(step->op))
        ref_apply_product(step, arrays, v);
    else if (REF_IS_SPECIAL(step->op))
        ref_apply_special(step, arrays, v);
    else
        ref_apply_pointwise(step, arrays, v);
}

ref_array ref_gradient_terms(const ref_array *given)
{
    ref_array terms = ref_zeros(given->shape);
    for (int64_t i = 0, count = ref_count(&given->shape); i < count; i++)
        ref_set(&terms, i, given->value[i], REF_GRADIENT_ALLOWANCE * fabs(given->value[i]));
    return terms;
}

void ref_pull_back(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                   ref_array *const gradients[REF_SLOTS], const ref_array *v, ref_array *g)
{
    if (is_composite(step)) {
        ref_pull_composite(step, v, g);
        return;
    }
    ref_array dv = ref_zeros(v->shape);
    if (step->op <= REF_LAST_REDUCTION)
        ref_pull_groups(step, arrays, gradients, v, g, &dv);
    else if (step->op == REF_LINEAR)
        ref_pull_linear(step, arrays, gradients, v, g, &dv);
    else if (REF_IS_SPECIAL(step->op))
        ref_pull_special(step, arrays, gradients, v, g, &dv);
    else
        ref_pull_pointwise(step, arrays, gradients, v, g, &dv);
    ref_free(g);
    *g = dv;
}

void ref_accumulate(ref_array *sum, const ref_array *terms)
{
    for (int64_t i = 0, count = ref_count(&sum->shape); i < count; i++)
        ref_add_to(sum, i, ref_at(terms, i));
}

static nf_axes make_axes(unsigned set)
{
    int axes[2 * NF_MAX_RANK] = {0}, count = 0;
    for (int axis = -NF_MAX_RANK; axis < NF_MAX_RANK; axis++)
        if (set & REF_AXIS(axis))
            axes[count++] = axis;
    return nf_axis_list(count, axes);
}

static nf_step make_norm(const ref_step *step, const nf_tensor *const tensors[REF_SLOTS])
{
    const nf_tensor *weight = tensors[REF_OPERAND], *bias = tensors[REF_BIAS];
    const nf_tensor *mean = tensors[REF_RUNNING_MEAN], *var = tensors[REF_RUNNING_VAR];
    switch (step->op) {
    case REF_LAYER_NORM:
        return nf_layer_norm(make_axes(step->axes), weight, bias, step->eps);
    case REF_RMS_NORM:
        return nf_rms_norm(make_axes(step->axes), weight, step->eps);
    case REF_GROUP_NORM:
        return nf_group_norm(step->groups, weight, bias, step->eps);
    case REF_INSTANCE_NORM:
        return nf_instance_norm(weight, bias, step->eps);
    case REF_BATCH_NORM:
        return nf_batch_norm(mean, var, weight, bias, step->eps);
    default:
        return nf_batch_norm_training(mean, var, weight, bias, step->momentum, step->eps);
    }
}

#define NO_ROW(ID, name)
#define UNARY_ROW(ID, name, field) [REF_##ID] = {.field = nf_##name},

/* Each row holds the one constructor whose arguments fit, or two for arithmetic. */
static const struct constructor {
    nf_step (*plain)(void);
    nf_step (*scalar)(float);
    nf_step (*two_scalars)(float, float);
    nf_step (*tensor)(const nf_tensor *);
    nf_step (*over_axes)(nf_axes);
    nf_step (*with_eps)(nf_axes, float);
    nf_step (*reduction)(nf_axes, bool);
    nf_step (*reduction_with)(nf_axes, float, bool);
} constructors[] = {[REF_L1_NORMALIZE] = {.with_eps = nf_l1_normalize},
                    [REF_L2_NORMALIZE] = {.with_eps = nf_l2_normalize},
                    [REF_SOFTMAX] = {.over_axes = nf_softmax},
                    [REF_LOG_SOFTMAX] = {.over_axes = nf_log_softmax},
                    [REF_SUM] = {.reduction = nf_sum},
                    [REF_MEAN] = {.reduction = nf_mean},
                    [REF_AMAX] = {.reduction = nf_amax},
                    [REF_AMIN] = {.reduction = nf_amin},
                    [REF_LOGSUMEXP] = {.reduction = nf_logsumexp},
                    [REF_VAR] = {.reduction_with = nf_var},
                    [REF_STD] = {.reduction_with = nf_std},
                    [REF_VECTOR_NORM] = {.reduction_with = nf_vector_norm},
                    [REF_MERGE_STATS] = {.plain = nf_merge_stats},
                    [REF_ADD] = {.tensor = nf_add, .scalar = nf_add_scalar},
                    [REF_SUB] = {.tensor = nf_sub, .scalar = nf_sub_scalar},
                    [REF_MUL] = {.tensor = nf_mul, .scalar = nf_mul_scalar},
                    [REF_DIV] = {.tensor = nf_div, .scalar = nf_div_scalar},
                    [REF_MINIMUM] = {.tensor = nf_minimum, .scalar = nf_minimum_scalar},
                    [REF_MAXIMUM] = {.tensor = nf_maximum, .scalar = nf_maximum_scalar},
                    [REF_PRELU] = {.tensor = nf_prelu},
                    [REF_NEG] = {.plain = nf_neg},
                    [REF_STORE] = {.tensor = nf_store},
                    [REF_LOAD] = {.tensor = nf_load},
                    REF_OPS(NO_ROW, UNARY_ROW)};

static nf_step make_bare_step(const ref_step *step, const nf_tensor *const tensors[REF_SLOTS])
{
    const struct constructor *make = &constructors[step->op];
    const nf_tensor *operand = tensors[REF_OPERAND];
    if (REF_IS_NORM(step->op))
        return make_norm(step, tensors);
    if (step->op == REF_SOFTMAX && step->is_safe)
        return nf_safe_softmax(make_axes(step->axes));
    if (step->op == REF_MUL_OFFSET)
        return nf_mul_offset(step->a, operand);
    if (step->op == REF_MODULATE)
        return nf_modulate(operand, tensors[REF_BIAS]);
    if (step->op == REF_KEEP)
        return nf_keep(step->kept[REF_OPERAND] - 1);
    if (step->op == REF_ROUND)
        return nf_round(step->dtype);
    if (make->tensor && (operand || !make->scalar))
        return make->tensor(operand);
    if (make->scalar)
        return make->scalar(step->a);
    if (make->two_scalars)
        return make->two_scalars(step->a, step->b);
    if (make->over_axes)
        return make->over_axes(make_axes(step->axes));
    if (make->with_eps)
        return make->with_eps(make_axes(step->axes), step->eps);
    if (make->reduction)
        return make->reduction(make_axes(step->axes), step->keep_axes);
    if (make->reduction_with)
        return make->reduction_with(make_axes(step->axes), step->a, step->keep_axes);
    return make->plain();
}

nf_step ref_make_step(const ref_step *step, const nf_tensor *const given[REF_SLOTS])
{
    const nf_tensor *tensors[REF_SLOTS];
    for (int slot = 0; slot < REF_SLOTS; slot++)
        tensors[slot] =
            slot <= REF_BIAS && step->kept[slot] ? nf_kept(step->kept[slot] - 1) : given[slot];
    nf_step bare = REF_IS_PRODUCT(step->op)   ? ref_make_product(step, tensors)
                   : REF_IS_SPECIAL(step->op) ? ref_make_special(step, tensors)
                                              : make_bare_step(step, tensors);
    switch (step->stats) {
    case REF_SAVE_STATS:
        return nf_save_stats(bare, tensors[REF_RECORDS]);
    case REF_USE_STATS:
        return nf_use_stats(bare, tensors[REF_RECORDS]);
    case REF_COMPUTE_STATS:
        return nf_compute_stats(bare);
    default:
        return step->gate ? nf_gate(bare, step->gate_axis, step->gate) : bare;
    }
}
