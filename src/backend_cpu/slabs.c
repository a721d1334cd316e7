#include "backend_cpu/slabs.h"

#include "backend_cpu/boxes.h"
#include "backend_cpu/forward/job.h"
#include "backend_cpu/transpose.h"

#include <stdlib.h>

enum {
    SHORTEST_SIDE = 8, /* of what is transposed; so few streams are better gathered */
    /* Along a transposed tensor's innermost axis. A slab is narrowed to a cache line of it to fit
       L2, and further only to fit the buffers. */
    WIDEST = 128,
    LINE_WIDE = 32,
    NARROWEST = 4,
    CACHED_BYTES = 512 << 10,
    SLAB_VALUES = 1 << 16 /* that pay for opening the programs again */
};

/* Runs the statement after it with `index` as each view of the mask. */
#define EACH_VIEW(mask)                                                                            \
    for (uint32_t rest_ = (mask), index; rest_ && (index = __builtin_ctz(rest_), true);            \
         rest_ &= rest_ - 1)

static const nf_view *view_at(const nf_pass *pass, uint32_t index)
{
    const nf_backward_pass *backward = (const nf_backward_pass *)pass;
    if (index >= NF_CPU_VIEW_GRADIENTS)
        return &backward->gradients[index - NF_CPU_VIEW_GRADIENTS].view;
    if (index >= NF_CPU_VIEW_OPERANDS)
        return &pass->operands[index - NF_CPU_VIEW_OPERANDS];
    return index == NF_CPU_VIEW_DX  ? &backward->dx.view
           : index == NF_CPU_VIEW_Y ? &pass->y
                                    : &pass->x;
}

static nf_dtype buffered_as(const nf_view *view)
{
    return nf_is_floating(view->dtype) ? view->dtype : NF_F32;
}

/* Planning ------------------------------------------------------------------------------------- */

/* Of the axes along which the view moves. */
static int innermost_axis(const nf_view *view, const nf_cpu_box *whole)
{
    int innermost = NF_R1;
    int64_t least = INT64_MAX;
    for (int axis = 0; axis < NF_PASS_AXES; axis++) {
        const int64_t stride = llabs(view->stride[axis]);
        if (whole->size[axis] > 1 && stride != 0 && stride <= least) {
            least = stride;
            innermost = axis;
        }
    }
    return innermost;
}

static bool is_transposed(const nf_view *view, const nf_cpu_box *whole)
{
    nf_cpu_walk walk;
    nf_cpu_walk_open(&walk, view, whole);
    bool has_inner_axis = false;
    for (int axis = 1; axis < walk.rank; axis++) {
        has_inner_axis |= walk.stride[axis] != 0 && walk.size[axis] >= NARROWEST &&
                          llabs(walk.stride[axis]) < llabs(walk.stride[0]);
    }
    return has_inner_axis && walk.size[0] >= SHORTEST_SIDE && view->dtype != NF_POSITION &&
           llabs(walk.stride[0]) >= SHORTEST_SIDE * element_bytes(view->dtype);
}

void nf_cpu_find_transposed(const nf_pass *pass, const nf_cpu_box *whole, nf_cpu_slabs *slabs)
{
    const int64_t first[NF_PASS_AXES] = {1, 1, 1, 1, 1};
    const int visited = axis_of_travel(whole->geometry, whole->size, first, NF_CPU_ALL_AXES);
    uint32_t found = 0;
    EACH_VIEW(slabs->read | slabs->written)
    {
        const nf_view *view = view_at(pass, index);
        if (llabs(view->stride[visited]) > 1 && is_transposed(view, whole) &&
            !(slabs->written >> index & 1 && nf_summed_axes(pass, view)))
            found |= 1U << index;
    }
    slabs->read &= found;
    slabs->written &= found;
}

void nf_cpu_list_operands(const nf_pass *pass, int end, nf_cpu_slabs *slabs)
{
    for (const nf_pass_step *step = pass->steps; step < pass->steps + end; step++) {
        if (step->operand != NF_NO_OPERAND && step->op <= NF_OP_STORE)
            *(step->op == NF_OP_STORE ? &slabs->written : &slabs->read) |=
                1U << (NF_CPU_VIEW_OPERANDS + step->operand);
    }
}

static int64_t buffer_bytes(const nf_view *view, const int64_t *extent)
{
    /* Another line keeps the buffers from falling on the same sets of the cache. */
    const int64_t bytes = values_along(extent, NF_CPU_ALL_AXES) * element_bytes(buffered_as(view));
    return (divide_up(bytes, NF_CPU_LINE) + 1) * NF_CPU_LINE;
}

static void widen(const nf_cpu_box *whole, int axis, int64_t factor, int64_t *extent)
{
    extent[axis] = min_i64(whole->size[axis], extent[axis] * max_i64(factor, 1));
}

/* Gives the bytes of the buffers. */
static int64_t cut_to_width(const nf_pass *pass, const nf_cpu_box *whole, int64_t width,
                            nf_cpu_slabs *slabs)
{
    int64_t *extent = slabs->extent, bytes = 0;
    EACH_VIEW(slabs->read | slabs->written)
    {
        const int axis = innermost_axis(view_at(pass, index), whole);
        widen(whole, axis, divide_up(width, extent[axis]), extent);
    }
    NF_CPU_EACH_AXIS(whole->geometry, NF_CPU_ALL_AXES)
    {
        widen(whole, axis, SLAB_VALUES / values_along(extent, NF_CPU_ALL_AXES), extent);
    }
    EACH_VIEW(slabs->read | slabs->written)
    {
        bytes += buffer_bytes(view_at(pass, index), extent);
    }
    return bytes;
}

void nf_cpu_cut_slabs(const nf_pass *pass, const nf_cpu_box *whole, const int64_t *least,
                      int threads, nf_cpu_slabs *slabs)
{
    for (int64_t width = WIDEST; width >= NARROWEST; width /= 2) {
        memcpy(slabs->extent, least, sizeof slabs->extent);
        const int64_t bytes = cut_to_width(pass, whole, width, slabs);
        const bool is_shared = parts_along(whole, slabs->extent, NF_CPU_ALL_AXES) >= threads;
        if (width > LINE_WIDE ? bytes <= CACHED_BYTES && is_shared : bytes <= NF_CPU_SLAB_BYTES)
            return;
    }
    slabs->read = slabs->written = 0;
}

/* Running -------------------------------------------------------------------------------------- */

void nf_cpu_enter_slab(nf_cpu_workspace *workspace, const nf_cpu_slabs *slabs,
                       enum nf_geometry geometry, const int64_t *start, const int64_t *stride)
{
    nf_cpu_box full = {.geometry = geometry};
    memcpy(full.size, slabs->extent, sizeof full.size);
    nf_view layout = dense_view(NULL, &full, NF_CPU_ALL_AXES);
    if (stride)
        memcpy(layout.stride, stride, sizeof layout.stride);
    char *next = workspace->slabs.buffers;
    EACH_VIEW(slabs->read | slabs->written)
    {
        nf_view *view = (nf_view *)view_at(&workspace->slabs.pass.forward, index);
        layout.data = next;
        layout.dtype = buffered_as(view);
        layout.offset = -elements_to(start, layout.stride) * element_bytes(layout.dtype);
        *view = layout;
        next += buffer_bytes(view, slabs->extent);
    }
}

static nf_view source_at(const nf_pass *pass, uint32_t index)
{
    nf_view view = *view_at(pass, index);
    for (int i = 0; view.dtype == NF_RANDOM && i < pass->step_count; i++) {
        if (pass->steps[i].operand == (int)index - NF_CPU_VIEW_OPERANDS)
            return *nf_cpu_operand(pass, &pass->steps[i], &view);
    }
    return view;
}

void nf_cpu_fetch_slab(const nf_cpu_kernels *kernels, nf_cpu_workspace *workspace,
                       const nf_pass *pass, uint32_t views, const nf_cpu_box *box)
{
    EACH_VIEW(views)
    {
        const nf_view source = source_at(pass, index);
        nf_cpu_transpose(kernels, &source, view_at(&workspace->slabs.pass.forward, index), box,
                         workspace->held);
    }
}

void nf_cpu_deliver_slab(const nf_cpu_kernels *kernels, nf_cpu_workspace *workspace,
                         const nf_pass *pass, uint32_t views, const nf_cpu_box *box)
{
    EACH_VIEW(views)
    {
        nf_cpu_transpose(kernels, view_at(&workspace->slabs.pass.forward, index),
                         view_at(pass, index), box, workspace->held);
    }
}
