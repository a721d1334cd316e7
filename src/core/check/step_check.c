/* What the checks of several categories share. */
#include "core/check/step_check.h"

#include "core/tensor/axes.h"

void nf_select_sizes(const nf_shape *shape, unsigned axes, nf_shape *chosen)
{
    int rank = 0;
    for (int axis = 0; axis < shape->rank; axis++) {
        if (nf_has_axis(axes, axis))
            chosen->size[rank++] = shape->size[axis];
    }
    chosen->rank = rank;
}

nf_status nf_require_tensor(const nf_step_check *check, int role)
{
    if (!check->step->tensors[role])
        return nf_fail(NF_ERROR_INVALID, "%s is NULL", check->kind->roles[role].name);
    return NF_OK;
}

nf_status nf_require_shape(const nf_step_check *check, int role, const nf_shape *shape,
                           const char *rule)
{
    const nf_tensor *tensor = check->step->tensors[role];
    if (tensor && !nf_has_shape(shape, tensor->rank, tensor->shape))
        return nf_fail(
            NF_ERROR_INVALID, "%s has shape %s; it must be %s, %s", check->kind->roles[role].name,
            nf_sizes_text(tensor->rank, tensor->shape).text, nf_shape_text(shape).text, rule);
    return NF_OK;
}

nf_status nf_resolve_step_axes(nf_step_check *check)
{
    nf_axes axes;
    memcpy(&axes, &check->step->integers[NF_AXES_CODE], sizeof axes);
    return nf_resolve_axes(axes, check->value->rank, &check->axes);
}

bool nf_broadcast_shape(nf_shape *shape, int rank, const int64_t *sizes)
{
    nf_shape both = {.rank = rank > shape->rank ? rank : shape->rank};
    bool fits = true;
    for (int back = 1; back <= both.rank; back++) {
        const int64_t ours = back <= shape->rank ? shape->size[shape->rank - back] : 1;
        const int64_t theirs = back <= rank ? sizes[rank - back] : 1;
        fits = fits && (ours == theirs || ours == 1 || theirs == 1);
        both.size[both.rank - back] = ours == 1 ? theirs : ours;
    }
    *shape = both;
    return fits;
}

nf_status nf_check_broadcast(const nf_step_check *check, int role, bool may_grow)
{
    const nf_tensor *operand = check->step->tensors[role];
    nf_shape *value = check->value;
    if (!operand || nf_has_shape(value, operand->rank, operand->shape))
        return NF_OK;

    nf_shape both = *value;
    const bool fits = nf_broadcast_shape(&both, operand->rank, operand->shape);
    if (!fits || (!may_grow && !nf_has_shape(value, both.rank, both.size)))
        return nf_fail(
            NF_ERROR_INVALID, "%s has shape %s, which does not broadcast %s the value's %s",
            check->kind->roles[role].name, nf_sizes_text(operand->rank, operand->shape).text,
            may_grow ? "with" : "to", nf_shape_text(value).text);
    *value = both;
    return nf_named("the broadcast value", nf_check_sizes(both.rank, both.size));
}
