/* The special steps' tensors, shapes and constructors, and the family that computes each. */
#include "reference/internal.h"

ref_role ref_role_of(const ref_step *step, enum ref_slot slot)
{
    const ref_op op = step->op;
    if (slot == REF_INDICES)
        return (ref_role){NF_I64, .is_constant = true, .is_output = REF_IS_EXTREME(op)};
    if (slot == REF_RECORDS)
        return (ref_role){NF_F32, .is_output = step->stats == REF_SAVE_STATS};
    if (op == REF_QUANTIZE_DYNAMIC)
        return (ref_role){NF_F32, .is_constant = true, .is_output = true};
    if (op == REF_DROPOUT || (REF_IS_MASK(op) && slot == REF_OPERAND))
        return (ref_role){op == REF_DROPOUT ? NF_I64 : NF_BOOL, .is_constant = true};
    return (ref_role){.is_constant = slot > REF_BIAS || (REF_IS_SPECIAL(op) && op != REF_WHERE),
                      .is_output = op == REF_STORE};
}

static int given_axis(const ref_step *step)
{
    return __builtin_ctz(step->axes) - NF_MAX_RANK;
}

int ref_axis_of(const ref_step *step, int rank)
{
    return given_axis(step) + (given_axis(step) < 0 ? rank : 0);
}

static ref_shape reduced_shape(const ref_step *step, const ref_shape *value, bool keep_axes)
{
    return ref_result_shape(&(ref_step){REF_SUM, step->axes, .keep_axes = keep_axes}, value);
}

ref_shape ref_special_result_shape(const ref_step *step, const ref_shape *value)
{
    if (REF_IS_POOL(step->op))
        return ref_pooled_shape(step, value);
    if (REF_IS_EXTREME(step->op))
        return reduced_shape(step, value, step->keep_axes);
    if (step->op != REF_CROSS_ENTROPY)
        return *value;
    return step->reduction == NF_NO_REDUCTION ? reduced_shape(step, value, false) : (ref_shape){0};
}

bool ref_special_shape(const ref_step *step, enum ref_slot slot, const ref_shape *value,
                       ref_shape *shape)
{
    *shape = *value;
    if (step->op == REF_DROPOUT) {
        *shape = (ref_shape){0};
    } else if (REF_IS_EXTREME(step->op)) {
        *shape = reduced_shape(step, value, step->keep_axes);
    } else if (step->op == REF_CROSS_ENTROPY) {
        *shape = slot == REF_INDICES ? reduced_shape(step, value, false)
                 : slot == REF_RECORDS
                     ? ref_norm_shape(step, slot, value)
                     : (ref_shape){1, {value->size[ref_axis_of(step, value->rank)]}};
    } else if (step->op == REF_QUANTIZE_DYNAMIC) {
        int64_t *last = &shape->size[shape->rank - 1];
        *last = step->group ? *last / step->group : 1;
    } else {
        return false;
    }
    return true;
}

static nf_step make_pool(const ref_step *step)
{
    nf_pool_options options = step->pool;
    options.size = sizeof options;
    if (step->op <= REF_AVG_POOL)
        return (step->op == REF_MAX_POOL ? nf_max_pool : nf_avg_pool)(step->dimensions, &options);
    return (step->op == REF_ADAPTIVE_MAX_POOL ? nf_adaptive_max_pool : nf_adaptive_avg_pool)(
        step->dimensions, options.kernel);
}

nf_step ref_make_special(const ref_step *step, const nf_tensor *const tensors[REF_SLOTS])
{
    const nf_tensor *first = tensors[REF_OPERAND], *second = tensors[REF_BIAS];
    const nf_tensor *indices = tensors[REF_INDICES];
    const nf_pairing pairing = step->interleaved ? NF_INTERLEAVED : NF_HALVES;
    switch (step->op) {
    case REF_MASKED_FILL:
        return nf_masked_fill(first, step->a);
    case REF_WHERE:
        return second ? nf_where(first, second) : nf_where_scalar(first, step->a);
    case REF_CAUSAL_MASK:
        return nf_causal_mask(step->offset, step->window, step->a);
    case REF_DROPOUT:
        return nf_dropout(step->a, first);
    case REF_ROPE:
        return nf_rope(first, second, indices, pairing);
    case REF_ROTATE_HALF:
        return nf_rotate_half(pairing);
    case REF_MAX:
    case REF_MIN:
        return (step->op == REF_MAX ? nf_max : nf_min)(given_axis(step), step->keep_axes, indices);
    case REF_ARGMAX:
    case REF_ARGMIN:
        return (step->op == REF_ARGMAX ? nf_argmax : nf_argmin)(given_axis(step), step->keep_axes);
    case REF_CROSS_ENTROPY:
        return nf_cross_entropy(given_axis(step), indices, first, step->reduction,
                                step->ignore_index, step->a);
    case REF_QUANTIZE:
        return nf_quantize(step->dtype, first);
    case REF_QUANTIZE_DYNAMIC:
        return nf_quantize_dynamic(step->dtype, step->group, step->eps, first);
    default:
        return make_pool(step);
    }
}

static const struct family {
    ref_op last;
    ref_forward *apply;
    ref_backward *pull;
} families[] = {
    {REF_CAUSAL_MASK, ref_apply_mask, ref_pull_mask},
    {REF_DROPOUT, ref_apply_dropout, ref_pull_dropout},
    {REF_ROTATE_HALF, ref_apply_rotation, ref_pull_rotation},
    {REF_ADAPTIVE_AVG_POOL, ref_apply_pool, ref_pull_pool},
    {REF_ARGMIN, ref_apply_extreme, ref_pull_extreme},
    {REF_CROSS_ENTROPY, ref_apply_loss, ref_pull_loss},
    {REF_QUANTIZE_DYNAMIC, ref_apply_quantizer, NULL},
};

static const struct family *family_of(ref_op op)
{
    const struct family *family = families;
    while (op > family->last)
        family++;
    return family;
}

void ref_apply_special(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v)
{
    ref_shape shape = ref_special_result_shape(step, &v->shape);
    for (int slot = 0; slot <= REF_BIAS && REF_IS_MASK(step->op); slot++) {
        if (arrays[slot])
            shape = ref_broadcast_shape(&shape, &arrays[slot]->shape);
    }
    ref_array out = ref_zeros(shape);
    family_of(step->op)->apply(step, arrays, v, &out);
    ref_free(v);
    *v = out;
}

void ref_pull_special(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                      ref_array *const gradients[REF_SLOTS], const ref_array *v, const ref_array *g,
                      ref_array *dv)
{
    family_of(step->op)->pull(step, arrays, gradients, v, g, dv);
}
