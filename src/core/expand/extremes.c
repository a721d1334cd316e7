/* The positions of extremes, and the values there. */
#include "core/expand/expansion.h"

/* Up to this length a GPU holds a row on chip, so that one pass finds the position. */
enum { LONGEST_HELD_ROW = 16384 };

static int axis_of(const nf_expansion *e, int index)
{
    return __builtin_ctz(e->given.axes[index]);
}

static nf_step extreme_of(const nf_expansion *e, int index, int axis, bool keep_axis)
{
    const bool is_max = nf_kind_of(&e->given.steps[index])->lowers_to == NF_STAT_MAX;
    return (is_max ? nf_amax : nf_amin)(nf_axis(axis), keep_axis);
}

static const nf_tensor *positions_of(nf_expansion *e, int index)
{
    return nf_positions_along(e, &e->given.shapes[index], axis_of(e, index));
}

/* The least position of a value that is the extreme. That stays under spare number 1. */
static void find_position(nf_expansion *e, int index, const nf_tensor *positions, bool keep_axis,
                          nf_step_list *list)
{
    const int values = nf_spare_number(e, 0), axis = axis_of(e, index);
    NF_PUT(list, nf_keep(values), extreme_of(e, index, axis, true), nf_keep(nf_spare_number(e, 1)),
           nf_own_step(NF_STEP_MISS, nf_kept(values), 0), nf_add(positions),
           nf_amin(nf_axis(axis), keep_axis));
}

/* The main chain begins again after the chunks, so no later step may need anything from before. */
static bool takes_chunks(const nf_expansion *e, int index)
{
    const nf_chain *chain = &e->given;
    bool takes = chain->shapes[index].size[axis_of(e, index)] > LONGEST_HELD_ROW &&
                 nf_suits_chunks(e, index) && !chain->late_stores;
    for (int i = 0; takes && i < index; i++)
        takes = !(chain->keeps >> i & 1 && chain->users[i] >> index);
    return takes;
}

/* The value becomes the extreme of each chunk, and *positions theirs. */
static nf_status reduce_chunks(nf_expansion *e, int index, const nf_tensor **positions)
{
    const nf_chunking chunking = nf_chunking_of(&e->given.shapes[index]);
    const nf_tensor *extremes, *of_values = *positions;
    const int values = nf_spare_number(e, 0);
    if (!nf_can_repeat_in_chunks(e, index))
        NF_TRY(nf_restart_main(e, index));
    NF_TRY(nf_side_tensor(e, &chunking.results, &extremes));
    NF_TRY(nf_side_tensor(e, &chunking.results, positions));
    for (const nf_chunks *run = chunking.runs; run < chunking.runs + chunking.count; run++) {
        nf_step_list *list = nf_repeat_main(e);
        nf_split_list(e, list, *run);
        NF_PUT(list, nf_keep(values), extreme_of(e, index, -1, true),
               nf_store(nf_results_of(e, extremes, *run)),
               nf_own_step(NF_STEP_MISS, nf_kept(values), 0),
               nf_add(nf_split_tensor(e, of_values, *run)), nf_amin(nf_axis(-1), true));
        NF_TRY(nf_emit_list(e, list, nf_results_of(e, *positions, *run)));
    }
    nf_begin_main(e, extremes);
    return NF_OK;
}

static nf_status append_position(nf_expansion *e, int index, bool keep_axis)
{
    const nf_tensor *positions = positions_of(e, index);
    if (takes_chunks(e, index))
        NF_TRY(reduce_chunks(e, index, &positions));
    find_position(e, index, positions, keep_axis, &e->main);
    return NF_OK;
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
        find_position(e, index, positions_of(e, index), true, nf_repeat_main(e));
        NF_TRY(nf_emit_list(e, &e->side, indices));
    }
    NF_PUT(&e->main, nf_keep(values), nf_load(positions_of(e, index)), nf_sub(indices),
           nf_keep(distance), nf_load(nf_kept(values)), nf_masked_fill(nf_kept(distance), -0.0F),
           nf_sum(nf_axis(axis), keep_axis));
    return NF_OK;
}

nf_status nf_expand_extreme(nf_expansion *e, int index)
{
    const nf_step *step = &e->given.steps[index];
    const bool keep_axis = step->flags & NF_KEEP_AXES;
    const int axis = axis_of(e, index);
    if (step->kind == NF_STEP_ARGMAX || step->kind == NF_STEP_ARGMIN)
        return append_position(e, index, keep_axis);

    const nf_tensor *indices = step->tensors[NF_OPERAND];
    indices = indices && !keep_axis ? nf_with_axis(e, indices, axis) : indices;
    if (e->is_backward)
        return select_for_backward(e, index, indices, keep_axis);
    if (!indices) {
        NF_PUT(&e->main, extreme_of(e, index, axis, keep_axis));
        return NF_OK;
    }
    NF_TRY(append_position(e, index, true));
    NF_PUT(&e->main, nf_store(indices), nf_load(nf_kept(nf_spare_number(e, 1))));
    if (!keep_axis && index == e->given.count - 1)
        e->y = nf_with_axis(e, e->y, axis);
    else if (!keep_axis)
        NF_PUT(&e->main, extreme_of(e, index, axis, false));
    return NF_OK;
}
