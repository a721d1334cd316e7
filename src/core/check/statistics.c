/* Checks norms and reductions. */
#include "core/check/step_check.h"
#include "core/tensor/axes.h"

#include <inttypes.h>
#include <math.h>

static nf_status check_groups(const nf_step_check *check)
{
    const int groups = check->step->integers[NF_GROUPS];
    const int64_t channels = check->value->size[NF_CHANNEL_AXIS];
    if (groups < 1 || channels % groups != 0)
        return nf_fail(NF_ERROR_INVALID,
                       "groups is %d; it must be positive and divide the %" PRId64 " channels",
                       groups, channels);
    return NF_OK;
}

/* Records make the value one part of a larger whole, and a part may be a single value. */
static nf_status require_several_values(const nf_step_check *check)
{
    nf_shape group;
    nf_select_sizes(check->value, check->axes, &group);
    if (nf_multiply_sizes(group.rank, group.size) == 1 &&
        !(check->step->flags & (NF_USE_STATS | NF_ONLY_STATS)))
        return nf_fail(NF_ERROR_INVALID,
                       "the value has shape %s, a single value per channel; it needs more than one",
                       nf_shape_text(check->value).text);
    return NF_OK;
}

static nf_status check_running(const nf_step_check *check)
{
    const nf_step *step = check->step;
    if (!isfinite(step->scalars[NF_MOMENTUM]))
        return nf_fail(NF_ERROR_INVALID, "momentum is %g; it must be finite",
                       step->scalars[NF_MOMENTUM]);
    if (check->kind->category == NF_CATEGORY_FROZEN_NORM || step->tensors[NF_RUNNING_MEAN] ||
        step->tensors[NF_RUNNING_VAR]) {
        NF_TRY(nf_require_tensor(check, NF_RUNNING_MEAN));
        NF_TRY(nf_require_tensor(check, NF_RUNNING_VAR));
    }
    return NF_OK;
}

static nf_status resolve_channel_norm(nf_step_check *check)
{
    const nf_category category = check->kind->category;
    const int least_rank = category == NF_CATEGORY_INSTANCE_NORM ? 3 : 2;
    if (check->value->rank < least_rank)
        return nf_fail(NF_ERROR_INVALID, "the value has shape %s; its rank must be at least %d",
                       nf_shape_text(check->value).text, least_rank);

    check->weight_axes = 1U << NF_CHANNEL_AXIS;
    check->axes = nf_first_axes(check->value->rank) & ~nf_first_axes(2);
    if (category == NF_CATEGORY_GROUP_NORM)
        return check_groups(check);
    if (category != NF_CATEGORY_INSTANCE_NORM) {
        check->axes |= 1U;
        NF_TRY(check_running(check));
    }
    return category == NF_CATEGORY_FROZEN_NORM ? NF_OK : require_several_values(check);
}

nf_status nf_check_records(const nf_step_check *check)
{
    nf_shape records = {0};
    nf_select_sizes(check->value, ~check->axes, &records);
    if (check->kind->category == NF_CATEGORY_GROUP_NORM)
        records.size[NF_CHANNEL_AXIS] = check->step->integers[NF_GROUPS];
    if (records.rank == NF_MAX_RANK)
        return nf_fail(NF_ERROR_UNSUPPORTED, "its records would have rank %d; the limit is %d",
                       NF_MAX_RANK + 1, NF_MAX_RANK);
    records.size[records.rank++] = NF_RECORD_FLOATS;

    if (check->step->flags & NF_ONLY_STATS) {
        *check->value = records;
        return nf_named("the result", nf_check_sizes(records.rank, records.size));
    }
    NF_TRY(nf_require_tensor(check, NF_RECORDS));
    return nf_require_shape(check, NF_RECORDS, &records, "four floats for each group");
}

nf_status nf_check_norm(nf_step_check *check)
{
    const float eps = check->step->scalars[NF_EPS];
    if (!isfinite(eps) || eps < 0)
        return nf_fail(NF_ERROR_INVALID, "eps is %g; it must be finite and not negative", eps);

    const bool by_axes = check->kind->category == NF_CATEGORY_AXIS_NORM;
    NF_TRY(by_axes ? nf_resolve_step_axes(check) : resolve_channel_norm(check));
    if (by_axes)
        check->weight_axes = check->axes;

    nf_shape sizes;
    nf_select_sizes(check->value, check->weight_axes, &sizes);
    const char *rule = by_axes ? "the sizes of the normalized axes" : "the channels";
    for (int role = NF_WEIGHT; role <= NF_RUNNING_VAR; role++)
        NF_TRY(nf_require_shape(check, role, &sizes, rule));
    return check->step->flags & NF_STATS_FLAGS ? nf_check_records(check) : NF_OK;
}

static void reduce_shape(const nf_step_check *check)
{
    for (int axis = 0; axis < check->value->rank; axis++) {
        if (nf_has_axis(check->axes, axis))
            check->value->size[axis] = 1;
    }
    if (!(check->step->flags & NF_KEEP_AXES))
        nf_select_sizes(check->value, ~check->axes, check->value);
}

nf_status nf_check_reduction(nf_step_check *check)
{
    const float a = check->step->scalars[NF_SCALAR_A];
    if (check->kind->lowers_to == NF_STAT_VARIANCE && !isfinite(a))
        return nf_fail(NF_ERROR_INVALID, "correction is %g; it must be finite", a);
    if (check->step->kind == NF_STEP_VECTOR_NORM && !isfinite(1 / a))
        return nf_fail(NF_ERROR_INVALID, "order is %g; it must be a number other than 0", a);

    NF_TRY(nf_resolve_step_axes(check));
    if (check->step->flags & NF_STATS_FLAGS)
        NF_TRY(nf_check_records(check));
    reduce_shape(check);
    return NF_OK;
}

nf_status nf_check_extreme(nf_step_check *check)
{
    NF_TRY(nf_resolve_step_axes(check));
    nf_shape axis;
    nf_select_sizes(check->value, check->axes, &axis);
    if (axis.rank != 1 || axis.size[0] < 1 || axis.size[0] > NF_MAX_INDEXED)
        return nf_fail(axis.rank == 1 && axis.size[0] > 0 ? NF_ERROR_UNSUPPORTED : NF_ERROR_INVALID,
                       "it reduces the sizes %s; it needs one axis of 1 to 2^24 values",
                       nf_shape_text(&axis).text);
    reduce_shape(check);
    return nf_require_shape(check, NF_OPERAND, check->value, "the result's");
}

nf_status nf_check_merge(const nf_step_check *check)
{
    nf_shape *value = check->value;
    if (value->rank < 2 || value->size[value->rank - 1] != NF_RECORD_FLOATS)
        return nf_fail(NF_ERROR_INVALID, "x has shape %s; it must be records, (parts, ..., 4)",
                       nf_shape_text(value).text);
    nf_select_sizes(value, ~1U, value);
    return NF_OK;
}
