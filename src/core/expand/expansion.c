/* Goes through a chain with composite steps, and has the lists and tensors that they expand into.
 */
#include "core/expand/expansion.h"

#include "core/plan/sections.h"

_Static_assert(sizeof(nf_expansion) <= sizeof(((nf_stream *)0)->expansion),
               "a stream has room for an expansion");

/* Lists ---------------------------------------------------------------------------------------- */

void nf_put_steps(nf_step_list *list, int count, const nf_step *steps)
{
    for (int i = 0; i < count; i++, list->count++) {
        if (list->count < NF_MAX_STEPS)
            list->steps[list->count] = steps[i];
    }
}

static nf_step_list *begin_list(nf_step_list *list, const nf_tensor *x)
{
    list->x = x;
    list->count = 0;
    list->late_stores = 0;
    return list;
}

nf_step_list *nf_begin_side(nf_expansion *e, const nf_tensor *x)
{
    return begin_list(&e->side, x);
}

void nf_begin_main(nf_expansion *e, const nf_tensor *x)
{
    begin_list(&e->main, x);
}

nf_step_list *nf_repeat_main(nf_expansion *e)
{
    nf_step_list *side = nf_begin_side(e, e->main.x);
    for (int i = 0; i < e->main.count; i++)
        NF_PUT(side, nf_without_effects(e->main.steps[i]));
    return side;
}

static nf_status check_room(const nf_expansion *e, const nf_step_list *list)
{
    if (list->count <= NF_MAX_STEPS && !e->is_exhausted)
        return NF_OK;
    const int last = 63 - __builtin_clzll(e->given.composites);
    return nf_fail(NF_ERROR_UNSUPPORTED,
                   "step %d (%s): it counts as several steps and kept values, and the chain is "
                   "then over the limit of %d or %d",
                   last, nf_kind_of(&e->given.steps[last])->name, NF_MAX_STEPS, NF_MAX_KEPT);
}

static nf_status check_list(const nf_expansion *e, const nf_step_list *list, const nf_tensor *y,
                            nf_chain *chain)
{
    NF_TRY(check_room(e, list));
    NF_TRY(nf_check_own_chain(list->x, list->steps, list->count, chain));
    chain->y = y;
    chain->composites = 0; /* a pooling that is still there stays one */
    chain->late_stores = list->late_stores;
    chain->overwrites_x = e->given.overwrites_x;
    chain->least_overwritten = e->given.least_overwritten;
    chain->writes_nothing = false;
    return NF_OK;
}

nf_status nf_emit_list(nf_expansion *e, const nf_step_list *list, const nf_tensor *y)
{
    NF_TRY(check_list(e, list, y, &e->plan->chain));
    return nf_walk_passes(e->plan, e->plan->visit);
}

nf_status nf_restart_main(nf_expansion *e, int index)
{
    nf_tensor *value = nf_copy_view(e, e->main.x);
    NF_TRY(nf_scratch_tensor(e->plan, &e->pieces,
                             nf_exact_dtype_after(e->main.x, e->main.steps, e->main.count),
                             &e->given.shapes[index], e->main.x, value));
    NF_TRY(nf_emit_list(e, &e->main, value));
    nf_begin_main(e, value);
    return NF_OK;
}

void nf_reserve_numbers(nf_expansion *e, const nf_step *steps, int count)
{
    for (const nf_step *step = steps; step < steps + count; step++) {
        if (step->kind == NF_STEP_KEEP)
            e->spare_numbers &= ~(1U << step->integers[NF_KEPT_NUMBER]);
    }
}

int nf_spare_number(nf_expansion *e, int n)
{
    unsigned spare = e->spare_numbers;
    while (n-- > 0)
        spare &= spare - 1;
    e->is_exhausted |= spare == 0;
    return spare ? __builtin_ctz(spare) : 0;
}

/* Tensors -------------------------------------------------------------------------------------- */

nf_tensor *nf_copy_view(nf_expansion *e, const nf_tensor *tensor)
{
    e->is_exhausted |= e->tensor_count == NF_EXPANSION_TENSORS;
    e->tensor_count += !e->is_exhausted;
    nf_tensor *view = &e->tensors[e->tensor_count > 0 ? e->tensor_count - 1 : 0];
    *view = *tensor;
    return view;
}

nf_status nf_side_tensor(nf_expansion *e, const nf_shape *shape, const nf_tensor **tensor)
{
    nf_tensor made;
    NF_TRY(nf_scratch_tensor(e->plan, &e->pieces, NF_F32, shape, NULL, &made));
    *tensor = nf_copy_view(e, &made);
    return NF_OK;
}

nf_tensor *nf_generated(nf_expansion *e, nf_dtype dtype, const nf_shape *shape)
{
    nf_tensor tensor = {.dtype = dtype, .rank = shape->rank};
    memcpy(tensor.shape, shape->size, sizeof tensor.shape);
    nf_set_row_major_strides(&tensor);
    return nf_copy_view(e, &tensor);
}

const nf_tensor *nf_positions_along(nf_expansion *e, const nf_shape *shape, int axis)
{
    nf_shape line = *shape;
    for (int other = 0; other < line.rank; other++)
        line.size[other] = other == axis ? line.size[other] : 1;
    return nf_generated(e, NF_POSITION, &line);
}

nf_tensor *nf_with_axis(nf_expansion *e, const nf_tensor *tensor, int axis)
{
    nf_tensor *view = nf_copy_view(e, tensor);
    for (int at = view->rank++; at > axis; at--) {
        view->shape[at] = view->shape[at - 1];
        view->strides[at] = view->strides[at - 1];
    }
    view->shape[axis] = 1;
    view->strides[axis] = 0;
    return view;
}

/* The chain ------------------------------------------------------------------------------------ */

/* A reduction shares a large window among many threads. But amax would share a gradient among ties.
 */
static void expand_pool(nf_expansion *e, const nf_step *step)
{
    const nf_axes axes = nf_axis_range(-nf_pooled_dimensions(step), -1);
    if (nf_kind_of(step)->lowers_to == NF_STAT_MEAN)
        NF_PUT(&e->main, nf_mean(axes, true));
    else
        NF_PUT(&e->main, e->is_backward ? *step : nf_amax(axes, true));
}

static nf_status expand_step(nf_expansion *e, int index)
{
    const nf_step *step = &e->given.steps[index];
    if (!(e->given.composites >> index & 1)) {
        e->main.late_stores |= (e->given.late_stores >> index & 1) << e->main.count % NF_MAX_STEPS;
        NF_PUT(&e->main, *step);
        return NF_OK;
    }
    switch (nf_kind_of(step)->category) {
    case NF_CATEGORY_EXTREME:
        return nf_expand_extreme(e, index);
    case NF_CATEGORY_CROSS_ENTROPY:
        return nf_expand_cross_entropy(e, index);
    case NF_CATEGORY_QUANTIZE:
        return nf_expand_quantize(e, index);
    case NF_CATEGORY_WHERE:
        nf_expand_where(e, index);
        break;
    case NF_CATEGORY_CAUSAL_MASK:
        nf_expand_causal_mask(e, index);
        break;
    case NF_CATEGORY_DROPOUT:
        nf_expand_dropout(e, index);
        break;
    default:
        expand_pool(e, step);
    }
    return NF_OK;
}

static nf_status expand(nf_expansion *e, nf_plan *plan, const nf_chain *given, bool is_backward)
{
    e->plan = plan;
    e->given = *given;
    e->is_backward = is_backward;
    e->y = given->y;
    e->pieces = (nf_pieces){NF_BUFFER_EXPANSION, 0};
    e->tensor_count = 0;
    e->is_exhausted = false;
    e->spare_numbers = (1U << NF_MAX_KEPT) - 1;
    nf_reserve_numbers(e, given->steps, given->count);
    nf_begin_main(e, given->x);
    for (int i = 0; i < e->given.count; i++) {
        NF_TRY(expand_step(e, i));
        NF_TRY(check_room(e, &e->main));
    }
    return NF_OK;
}

nf_status nf_walk_composite(nf_plan *plan)
{
    nf_expansion *e = (nf_expansion *)plan->stream->expansion;
    nf_status status = expand(e, plan, &plan->chain, false);
    if (status == NF_OK)
        status = nf_emit_list(e, &e->main, e->y);
    plan->chain = e->given;
    return status;
}

nf_status nf_expand_backward(nf_plan *plan, const nf_chain *given, nf_chain *main)
{
    nf_expansion *e = (nf_expansion *)plan->stream->expansion;
    NF_TRY(expand(e, plan, given, true));
    return check_list(e, &e->main, e->y, main);
}
