/* Lowers RoPE and rotate_half to a statistic, whose tables are the arguments before it. */
#include "core/plan/lowering.h"

/* With positions, the view is that of the table's first row. */
static nf_status add_table(nf_lowering *state, const nf_tensor *table, bool is_indexed)
{
    nf_tensor view = *table;
    view.shape[0] = is_indexed ? 1 : view.shape[0];
    const float rows = is_indexed ? (float)table->shape[0] : 0;
    NF_TRY(nf_add_operand(state, NF_OP_ARGUMENT, rows, &view, NF_ALL_AXES));
    state->draft.steps[state->draft.step_count - 1].pitch =
        rows > 1 ? (int32_t)table->strides[0] : 0;
    return NF_OK;
}

nf_status nf_lower_rotation(nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    const nf_tensor *cos = step->tensors[NF_COS], *positions = step->tensors[NF_INDICES];
    const nf_shape *shape = &chain->shapes[index];
    const int tensors = !cos ? 0 : positions ? 3 : 2;
    if (state->has_product || (state->draft.statistic != NF_STAT_NONE && !state->is_fused))
        NF_TRY(nf_spill(state));
    NF_TRY(nf_make_room(state, tensors, tensors));

    NF_TRY(nf_add_operand(state, NF_OP_ARGUMENT, 0, positions, ~(unsigned)chain->axes[index]));
    for (int role = NF_COS; cos && role <= NF_SIN; role++)
        NF_TRY(add_table(state, step->tensors[role], positions));
    const int64_t pairs = cos ? cos->shape[cos->rank - 1] : shape->size[shape->rank - 1] / 2;
    return nf_add_statistic(state,
                            step->integers[NF_PAIRING] == NF_HALVES ? NF_STAT_ROTATE_HALVES
                                                                    : NF_STAT_ROTATE_PAIRS,
                            (float)pairs, chain->axes[index]);
}
