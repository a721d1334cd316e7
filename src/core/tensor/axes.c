/* An nf_axes is made before the rank is known and can't report a mistake, so it carries one. */
#include "core/tensor/axes.h"

#include <string.h>

enum category { LIST = 1, RANGE, ALL, OUT_OF_RANGE, REPEATED, BAD_COUNT, NULL_LIST };

typedef struct axis_set {
    uint16_t category;
    union {
        uint16_t listed; /* bit NF_MAX_RANK + axis */
        int16_t first;
    };
    int32_t value; /* a range's last axis, or the bad number */
} axis_set;

_Static_assert(sizeof(axis_set) == sizeof(nf_axes), "an axis_set fills an nf_axes");

static nf_axes pack(axis_set set)
{
    nf_axes axes;
    memcpy(&axes, &set, sizeof axes);
    return axes;
}

static bool within(int axis, int rank)
{
    return axis >= -rank && axis < rank;
}

nf_axes nf_axis(int axis)
{
    return nf_axis_list(1, &axis);
}

nf_axes nf_axis_range(int first, int last)
{
    if (!within(first, NF_MAX_RANK))
        return pack((axis_set){.category = OUT_OF_RANGE, .value = first});
    return pack((axis_set){.category = RANGE, .first = (int16_t)first, .value = last});
}

nf_axes nf_axis_list(int count, const int *axes)
{
    if (count < 0 || count > NF_MAX_RANK)
        return pack((axis_set){.category = BAD_COUNT, .value = count});
    if (count > 0 && !axes)
        return pack((axis_set){.category = NULL_LIST, .value = count});

    unsigned listed = 0;
    for (int i = 0; i < count; i++) {
        if (!within(axes[i], NF_MAX_RANK))
            return pack((axis_set){.category = OUT_OF_RANGE, .value = axes[i]});
        if (nf_has_axis(listed, NF_MAX_RANK + axes[i]))
            return pack((axis_set){.category = REPEATED, .value = axes[i]});
        listed |= 1U << (NF_MAX_RANK + axes[i]);
    }
    return pack((axis_set){.category = LIST, .listed = (uint16_t)listed});
}

nf_axes nf_all_axes(void)
{
    return pack((axis_set){.category = ALL});
}

static nf_status out_of_range(int axis, int rank)
{
    return nf_fail(NF_ERROR_INVALID, "axis %d is out of range for rank %d", axis, rank);
}

static nf_status repeated(int axis)
{
    return nf_fail(NF_ERROR_INVALID, "axis %d is named twice", axis);
}

nf_status nf_resolve_axis(int axis, int rank, int *resolved)
{
    if (!within(axis, rank))
        return out_of_range(axis, rank);
    *resolved = axis < 0 ? axis + rank : axis;
    return NF_OK;
}

/* As in PyTorch, a value of rank 0 answers to axes 0 and -1. */
static nf_status resolve_member(int axis, int rank, int *resolved)
{
    return nf_resolve_axis(axis, rank == 0 && within(axis, 1) ? 1 : rank, resolved);
}

static nf_status resolve_list(unsigned listed, int rank, unsigned *mask)
{
    for (unsigned rest = listed; rest; rest &= rest - 1) {
        int axis;
        NF_TRY(resolve_member(__builtin_ctz(rest) - NF_MAX_RANK, rank, &axis));
        if (nf_has_axis(*mask, axis))
            return repeated(axis);
        *mask |= 1U << axis;
    }
    *mask &= nf_first_axes(rank);
    return NF_OK;
}

static nf_status resolve_range(int first, int last, int rank, unsigned *mask)
{
    int from;
    int to;
    NF_TRY(resolve_member(first, rank, &from));
    NF_TRY(resolve_member(last, rank, &to));
    if (from > to)
        return nf_fail(NF_ERROR_INVALID, "the axis range from %d to %d runs backwards at rank %d",
                       first, last, rank);
    *mask = nf_first_axes(to + 1) & ~nf_first_axes(from) & nf_first_axes(rank);
    return NF_OK;
}

nf_status nf_resolve_axes(nf_axes axes, int rank, unsigned *mask)
{
    axis_set set;
    memcpy(&set, &axes, sizeof set);
    *mask = 0;
    switch (set.category) {
    case LIST:
        return resolve_list(set.listed, rank, mask);
    case RANGE:
        return resolve_range(set.first, set.value, rank, mask);
    case ALL:
        *mask = nf_first_axes(rank);
        return NF_OK;
    case OUT_OF_RANGE:
        return out_of_range(set.value, rank);
    case REPEATED:
        return repeated(set.value);
    case BAD_COUNT:
        return nf_fail(NF_ERROR_INVALID, "the axis list has count %d; it must be 0 to %d",
                       set.value, NF_MAX_RANK);
    case NULL_LIST:
        return nf_fail(NF_ERROR_INVALID, "the axis list is NULL, but has count %d", set.value);
    default:
        return nf_fail(NF_ERROR_INVALID, "axes must come from nf_axis, nf_axis_range, "
                                         "nf_axis_list or nf_all_axes");
    }
}
