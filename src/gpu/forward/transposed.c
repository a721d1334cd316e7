/* A pointwise pass that changes the layout, as from NHWC to NCHW. Adjacent threads lie along the
 * inner axis of one side. Each one's tile is a run along that of the other side, where it moves 16
 * bytes at a time. Following y alone would read a whole sector for each value of x.
 *
 * A pointwise pass of short odd runs has its axes changed too. */
#include "gpu/forward/plan.h"

enum {
    /* With shorter axes, or values that lie closer, a warp's accesses share their sectors anyway.
     */
    SHORTEST_AXIS = 8,
    PACKET_BYTES = 16
};

bool nf_is_scattered(const nf_view *view, int axis, int64_t length)
{
    return length >= SHORTEST_AXIS && nf_is_floating(view->dtype) &&
           view->stride[axis] * nf_element_bytes(view->dtype) >= NF_SECTOR_BYTES;
}

int nf_axis_of_runs(const nf_pass *pass, const nf_view *view)
{
    int axis = NF_K0;
    while (axis < NF_PASS_AXES && (view->stride[axis] != 1 || pass->size[axis] < SHORTEST_AXIS))
        axis++;
    return axis;
}

/* The same for a view that is scattered along R1; any other has none. */
static int other_axis_of_runs(const nf_pass *pass, const nf_view *view)
{
    return nf_is_scattered(view, NF_R1, pass->size[NF_R1]) ? nf_axis_of_runs(pass, view)
                                                           : NF_PASS_AXES;
}

bool nf_lies_in_packets(const nf_gpu_device *device, const nf_pass *pass, const nf_view *view,
                        int axis)
{
    const int64_t bytes = nf_element_bytes(view->dtype);
    int64_t starts = nf_offset_of(device, view) | pass->size[axis] * bytes;
    for (int other = 0; other < NF_PASS_AXES; other++)
        starts |= other != axis && pass->size[other] > 1 ? view->stride[other] * bytes : 0;
    return nf_is_floating(view->dtype) && view->stride[axis] == 1 && starts % PACKET_BYTES == 0;
}

static void swap(int64_t *values, int a, int b)
{
    const int64_t first = values[a];
    values[a] = values[b];
    values[b] = first;
}

static void swap_axes(nf_pass *pass, int a, int b)
{
    swap(pass->size, a, b);
    swap(pass->x.stride, a, b);
    swap(pass->y.stride, a, b);
    for (int i = 0; i < pass->operand_count; i++)
        swap(pass->operands[i].stride, a, b);
}

/* Tiles of single values go down short runs, along R0. That should be an axis which fills them, and
 * along which most operands stay the same: in small planes the samples, and not the channels. */
static bool view_short_runs(const nf_pass *pass, nf_pass *seen)
{
    enum { TILE = NF_VECTORS_PER_TILE(1), LONGEST_RUN = 31 * TILE };
    if (pass->size[NF_R1] > LONGEST_RUN || nf_vector_length(pass, pass->size[NF_R1]) > 1)
        return false;
    int best = NF_R0;
    for (int axis = NF_K2; axis >= NF_K0; axis--) {
        const bool fills = 5 * pass->size[axis] >= 4 * nf_round_up(pass->size[axis], TILE);
        if (fills && nf_operands_shared_along(pass, axis) > nf_operands_shared_along(pass, best))
            best = axis;
    }
    if (best != NF_R0) {
        *seen = *pass;
        swap_axes(seen, best, NF_R0);
    }
    return best != NF_R0;
}

bool nf_view_transposed(const nf_gpu_device *device, const nf_pass *pass, nf_pass *seen)
{
    if (pass->statistic != NF_STAT_NONE)
        return false;
    const nf_view *other_side = &pass->x;
    int axis = other_axis_of_runs(pass, other_side);
    for (int i = 0; i < pass->operand_count && axis == NF_PASS_AXES; i++)
        axis = other_axis_of_runs(pass, other_side = &pass->operands[i]);
    if (axis == NF_PASS_AXES)
        return view_short_runs(pass, seen);
    if (nf_larger(pass->size[axis], pass->size[NF_R1]) >= NF_GPU_INDEX_LIMIT)
        return false;

    *seen = *pass;
    seen->geometry = NF_GEOMETRY_COLUMNS;
    swap_axes(seen, axis, NF_R0);
    /* Packets are better read than written, since each is only half of a sector. */
    if (!nf_lies_in_packets(device, pass, other_side, axis) &&
        nf_lies_in_packets(device, pass, &pass->y, NF_R1))
        swap_axes(seen, NF_R0, NF_R1);
    return true;
}
