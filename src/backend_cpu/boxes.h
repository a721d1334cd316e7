/* Cutting a box into parts of one extent along each axis. The last along an axis may be shorter. */
#ifndef NF_CPU_BOXES_H
#define NF_CPU_BOXES_H

#include "backend_cpu/chain.h"
#include "backend_cpu/scalar.h"

/* Masks of axes. */
enum {
    NF_CPU_KEPT = 1 << NF_K0 | 1 << NF_K1 | 1 << NF_K2,
    NF_CPU_REDUCED = 1 << NF_R0 | 1 << NF_R1,
    NF_CPU_ALL_AXES = NF_CPU_KEPT | NF_CPU_REDUCED
};

/* Runs the statement after it with `axis` as each axis of the mask, innermost first. */
#define NF_CPU_EACH_AXIS(geometry, mask)                                                           \
    for (int at_ = 0, axis; at_ < NF_PASS_AXES; at_++)                                             \
        if (axis = (int)nf_cpu_innermost_first[geometry][at_], (mask) >> axis & 1)

static inline int64_t values_along(const int64_t *size, unsigned axes)
{
    int64_t values = 1;
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        values *= axes >> axis & 1 ? size[axis] : 1;
    return values;
}

static inline int64_t elements_to(const int64_t *start, const int64_t *stride)
{
    int64_t elements = 0;
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        elements += start[axis] * stride[axis];
    return elements;
}

static inline int64_t parts_along(const nf_cpu_box *whole, const int64_t *extent, unsigned axes)
{
    int64_t parts = 1;
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        parts *= axes >> axis & 1 ? divide_up(whole->size[axis], extent[axis]) : 1;
    return parts;
}

/* The part of this number, when the box is cut along `axes` only. */
static inline nf_cpu_box part_at(const nf_cpu_box *whole, const int64_t *extent, unsigned axes,
                                 int64_t index)
{
    nf_cpu_box part = *whole;
    NF_CPU_EACH_AXIS(whole->geometry, axes)
    {
        int64_t skipped = 0;
        if (index > 0 && extent[axis] < whole->size[axis]) {
            const int64_t parts = divide_up(whole->size[axis], extent[axis]);
            skipped = index % parts * extent[axis];
            index /= parts;
        }
        part.start[axis] += skipped;
        part.size[axis] = min_i64(extent[axis], whole->size[axis] - skipped);
    }
    return part;
}

/* The number of the part in which `inside` starts. */
static inline int64_t part_index(const nf_cpu_box *whole, const int64_t *extent, unsigned axes,
                                 const nf_cpu_box *inside)
{
    int64_t index = 0, parts = 1;
    NF_CPU_EACH_AXIS(whole->geometry, axes)
    {
        if (extent[axis] < whole->size[axis]) {
            index += (inside->start[axis] - whole->start[axis]) / extent[axis] * parts;
            parts *= divide_up(whole->size[axis], extent[axis]);
        }
    }
    return index;
}

/* Moves to the next part, and says whether there was one. */
static inline bool next_part(nf_cpu_box *part, const nf_cpu_box *whole, const int64_t *extent,
                             unsigned axes)
{
    NF_CPU_EACH_AXIS(whole->geometry, axes)
    {
        const int64_t end = whole->start[axis] + whole->size[axis];
        const bool wraps = part->start[axis] + extent[axis] >= end;
        part->start[axis] = wraps ? whole->start[axis] : part->start[axis] + extent[axis];
        part->size[axis] = min_i64(extent[axis], end - part->start[axis]);
        if (!wraps)
            return true;
    }
    return false;
}

/* The innermost of `axes` along which one part follows another, or R1 if there is none. */
static inline int axis_of_travel(enum nf_geometry geometry, const int64_t *size,
                                 const int64_t *extent, unsigned axes)
{
    NF_CPU_EACH_AXIS(geometry, axes)
    {
        if (extent[axis] < size[axis])
            return axis;
    }
    return NF_R1;
}

/* The box with its first value only along all axes but these. */
static inline nf_cpu_box box_along(nf_cpu_box box, unsigned axes)
{
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        box.size[axis] = axes >> axis & 1 ? box.size[axis] : 1;
    return box;
}

/* An f32 array as a view that is dense over `axes` of the box, and repeats along the others. */
static inline nf_view dense_view(float *array, const nf_cpu_box *box, unsigned axes)
{
    nf_view view = {.data = array, .dtype = NF_F32};
    int64_t stride = 1;
    NF_CPU_EACH_AXIS(box->geometry, axes)
    {
        view.stride[axis] = stride;
        view.offset -= box->start[axis] * stride * (int64_t)sizeof(float);
        stride *= box->size[axis];
    }
    return view;
}

#endif
