/* Masks, dropout, and the positions of extremes. */
#include "core/expand/expansion.h"
#include "core/philox.h"

#include <math.h>

/* Adding -0 changes no value, not even a zero. */
void nf_expand_where(nf_expansion *e, int index)
{
    const nf_step *step = &e->given.steps[index];
    const nf_tensor *condition = step->tensors[NF_OPERAND];
    const int chosen = nf_spare_number(e, 0);
    NF_PUT(&e->main, nf_where_scalar(condition, -0.0F), nf_keep(chosen),
           nf_load(step->tensors[NF_OTHER]), nf_masked_fill(condition, -0.0F),
           nf_add(nf_kept(chosen)));
}

/* Masks where sign * (query - key) + origin is negative. */
static void mask_one_side(nf_expansion *e, int index, int sign, int64_t origin)
{
    const nf_shape *shape = &e->given.shapes[index];
    nf_tensor *distance =
        nf_generated(e, NF_POSITION,
                     &(nf_shape){2, {shape->size[shape->rank - 2], shape->size[shape->rank - 1]}});
    distance->offset = (uint64_t)origin;
    distance->strides[0] = sign;
    distance->strides[1] = -sign;
    NF_PUT(&e->main, nf_own_step(NF_STEP_FILL_NEGATIVE, distance,
                                 e->given.steps[index].scalars[NF_SCALAR_A]));
}

void nf_expand_causal_mask(nf_expansion *e, int index)
{
    const int64_t offset = nf_long_integer(&e->given.steps[index], NF_CAUSAL_OFFSET);
    const int64_t window = nf_long_integer(&e->given.steps[index], NF_CAUSAL_WINDOW);
    mask_one_side(e, index, 1, offset);
    if (window > 0)
        mask_one_side(e, index, -1, window - 1 - offset);
}

void nf_expand_dropout(nf_expansion *e, int index)
{
    const nf_step *step = &e->given.steps[index];
    const double p = step->scalars[NF_SCALAR_A];
    if (p == 0)
        return;
    nf_tensor *seed = nf_copy_view(e, step->tensors[NF_OPERAND]);
    seed->rank = 0;
    nf_step drop = nf_own_step(NF_STEP_DROP, seed, (float)(0x1p23 + rint(p * NF_RANDOM_LEVELS)));
    drop.tensors[NF_DRAWN] = nf_generated(e, NF_RANDOM, &e->given.shapes[index]);
    NF_PUT(&e->main, drop, nf_mul_scalar(p < 1 ? (float)(1 / (1 - p)) : 0));
}

/* Extremes ------------------------------------------------------------------------------------- */

static int axis_of(const nf_expansion *e, int index)
{
    return __builtin_ctz(e->given.axes[index]);
}

static nf_step extreme_of(const nf_expansion *e, int index, bool keep_axis)
{
    const bool is_max = nf_kind_of(&e->given.steps[index])->lowers_to == NF_STAT_MAX;
    return (is_max ? nf_amax : nf_amin)(nf_axis(axis_of(e, index)), keep_axis);
}

/* The least position of a value that is the extreme. That stays under spare number 1. */
static void find_position(nf_expansion *e, int index, bool keep_axis, nf_step_list *list)
{
    const int values = nf_spare_number(e, 0), axis = axis_of(e, index);
    NF_PUT(list, nf_keep(values), extreme_of(e, index, true), nf_keep(nf_spare_number(e, 1)),
           nf_own_step(NF_STEP_MISS, nf_kept(values), 0),
           nf_add(nf_positions_along(e, &e->given.shapes[index], axis)),
           nf_amin(nf_axis(axis), keep_axis));
}

/* The value at a known position is the sum of all, with the others masked. */
static nf_status select_for_backward(nf_expansion *e, int index, const nf_tensor *indices,
                                     bool keep_axis)
{
    const int values = nf_spare_number(e, 0), distance = nf_spare_number(e, 1),
              axis = axis_of(e, index);
    if (!indices) {
        nf_shape groups = e->given.shapes[index];
        groups.size[axis] = 1;
        NF_TRY(nf_side_tensor(e, &groups, &indices));
        find_position(e, index, true, nf_repeat_main(e));
        NF_TRY(nf_emit_list(e, &e->side, indices));
    }
    NF_PUT(&e->main, nf_keep(values), nf_load(nf_positions_along(e, &e->given.shapes[index], axis)),
           nf_sub(indices), nf_keep(distance), nf_load(nf_kept(values)),
           nf_masked_fill(nf_kept(distance), -0.0F), nf_sum(nf_axis(axis), keep_axis));
    return NF_OK;
}

nf_status nf_expand_extreme(nf_expansion *e, int index)
{
    const nf_step *step = &e->given.steps[index];
    const bool keep_axis = step->flags & NF_KEEP_AXES;
    const int axis = axis_of(e, index);
    if (step->kind == NF_STEP_ARGMAX || step->kind == NF_STEP_ARGMIN) {
        find_position(e, index, keep_axis, &e->main);
        return NF_OK;
    }

    const nf_tensor *indices = step->tensors[NF_OPERAND];
    indices = indices && !keep_axis ? nf_with_axis(e, indices, axis) : indices;
    if (e->is_backward)
        return select_for_backward(e, index, indices, keep_axis);
    if (!indices) {
        NF_PUT(&e->main, extreme_of(e, index, keep_axis));
        return NF_OK;
    }
    find_position(e, index, true, &e->main);
    NF_PUT(&e->main, nf_store(indices), nf_load(nf_kept(nf_spare_number(e, 1))));
    if (!keep_axis && index == e->given.count - 1)
        e->y = nf_with_axis(e, e->y, axis);
    else if (!keep_axis)
        NF_PUT(&e->main, extreme_of(e, index, false));
    return NF_OK;
}
