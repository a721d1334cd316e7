/* The positions of extremes, and the values there. */
#include "reference/internal.h"

int64_t ref_winner(const ref_array *group, double sign, bool last_nan_wins)
{
    int64_t winner = group->shape.size[0] > 0 ? 0 : -1;
    for (int64_t j = 1; j < group->shape.size[0]; j++) {
        const double x = sign * group->value[j], best = sign * group->value[winner];
        if (x > best || (isnan(x) && (last_nan_wins || !isnan(best))))
            winner = j;
    }
    return winner;
}

void ref_share_by_winner(ref_array *group, double sign, int64_t winner)
{
    if (winner < 0)
        return;
    const double least = sign * group->value[winner] - group->bound[winner];
    bool in_doubt = false;
    for (int64_t j = 0; j < group->shape.size[0]; j++) {
        const double most = sign * group->value[j] + group->bound[j];
        const bool is_rival = j != winner && (most > least || (most == least && j < winner));
        in_doubt |= is_rival;
        group->value[j] = j == winner;
        group->bound[j] = is_rival;
    }
    group->bound[winner] = in_doubt;
}

static double sign_of(const ref_step *step)
{
    return step->op == REF_MAX || step->op == REF_ARGMAX ? 1 : -1;
}

/* Its bound reaches each value that could win. */
static ref_number position_of_winner(ref_array *group, double sign)
{
    const int64_t winner = ref_winner(group, sign, false);
    ref_number position = {(double)winner, 0};
    ref_share_by_winner(group, sign, winner);
    for (int64_t j = 0; j < group->shape.size[0]; j++)
        position.bound = ref_max(position.bound, group->bound[j] * fabs((double)(j - winner)));
    return position;
}

void ref_apply_extreme(const ref_step *step, ref_array *const arrays[REF_SLOTS], const ref_array *v,
                       ref_array *out)
{
    ref_partition parts = ref_partition_of(step, v->shape);
    ref_array group = ref_zeros((ref_shape){1, {ref_count(&parts.members.shape)}});
    ref_array *positions = step->op >= REF_ARGMAX ? out : arrays[REF_INDICES];
    for (int64_t k = 0, count = ref_count(&out->shape); k < count; k++) {
        ref_gather(v, &parts, &group);
        ref_put(out, k, ref_extreme(&group, sign_of(step)));
        if (positions)
            ref_put(positions, k, position_of_winner(&group, sign_of(step)));
        ref_advance(&parts.groups);
    }
    ref_free(&group);
}

void ref_pull_extreme(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                      ref_array *const gradients[REF_SLOTS], const ref_array *v, const ref_array *g,
                      ref_array *dv)
{
    (void)arrays, (void)gradients;
    ref_partition parts = ref_partition_of(step, v->shape);
    ref_array group = ref_zeros((ref_shape){1, {ref_count(&parts.members.shape)}});
    for (int64_t k = 0, count = ref_count(&g->shape); k < count; k++) {
        ref_gather(v, &parts, &group);
        ref_share_by_winner(&group, sign_of(step), ref_winner(&group, sign_of(step), false));
        for (int64_t j = 0; j < group.shape.size[0]; j++, ref_advance(&parts.members))
            ref_put(dv, parts.groups.offset + parts.members.offset,
                    ref_selected(ref_at(g, k), ref_at(&group, j)));
        ref_advance(&parts.groups);
    }
    ref_free(&group);
}
