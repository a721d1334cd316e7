/* The box is cut into *blocks* that fit L1. Each is read along one view's innermost axis,
 * transposed in registers, and written along the other's. */
#include "backend_cpu/transpose.h"

#include "backend_cpu/boxes.h"
#include "backend_cpu/windows/kernels.h"

#include <stdlib.h>

enum { FROM, TO, SIDES };

enum {
    BLOCK_VALUES = 4096,
    READ_RUN = 64,
    RANDOM_RUN = 256 /* so that no counters are drawn in vain */
};

typedef struct shared_axis {
    int64_t size, stride[SIDES]; /* bytes */
} shared_axis;

/* Lists the box's axes, merged where both views allow it, and gives their count. */
static int list_axes(const nf_view *const views[SIDES], const nf_cpu_box *box, shared_axis *axes)
{
    int count = 0;
    NF_CPU_EACH_AXIS(box->geometry, NF_CPU_ALL_AXES)
    {
        shared_axis next = {.size = box->size[axis]};
        bool continues = count > 0;
        for (int side = FROM; side < SIDES; side++) {
            next.stride[side] = views[side]->stride[axis] * element_bytes(views[side]->dtype);
            continues = continues &&
                        next.stride[side] == axes[count - 1].size * axes[count - 1].stride[side];
        }
        if (continues)
            axes[count - 1].size *= next.size;
        else if (next.size > 1)
            axes[count++] = next;
    }
    return count;
}

/* Takes one side's innermost axis off the list, or gives one of size 1. */
static shared_axis take_innermost(shared_axis *axes, int *count, int side)
{
    int best = -1;
    for (int i = 0; i < *count; i++) {
        const int64_t stride = llabs(axes[i].stride[side]);
        if (stride != 0 && (best < 0 || stride < llabs(axes[best].stride[side])))
            best = i;
    }
    if (best < 0)
        return (shared_axis){1, {1, 1}};
    const shared_axis taken = axes[best];
    memmove(axes + best, axes + best + 1, (size_t)(--*count - best) * sizeof *axes);
    return taken;
}

/* A walk of one side of a block, from where `corner` stands and `offset` bytes on. */
static nf_cpu_walk walk_block(const nf_cpu_walk *corner, int64_t offset, int side,
                              shared_axis along, shared_axis across)
{
    return (nf_cpu_walk){corner->origin,
                         corner->first,
                         corner->dtype,
                         .rank = 2,
                         .offset = corner->offset + offset,
                         .size = {along.size, across.size},
                         .stride = {along.stride[side], across.stride[side]}};
}

static int64_t padded(int64_t count)
{
    return divide_up(count, NF_CPU_PIXEL_GRAIN) * NF_CPU_PIXEL_GRAIN;
}

static void copy_block(const nf_cpu_kernels *kernels, nf_cpu_walk *from, nf_cpu_walk *to,
                       float *room)
{
    const int64_t width = from->size[0], rows = from->size[1], pitch = padded(rows);
    float *turned = room + BLOCK_VALUES + NF_CPU_SLACK;
    nf_cpu_panel panel = {(const char *)room, NF_F32, (int)rows, (int)width,
                          .pitch = width * (int64_t)sizeof(float)};
    if (walk_is_dense(from)) {
        panel.data = from->origin + from->offset;
        panel.dtype = from->dtype;
        panel.pitch = from->stride[1];
        panel.ahead = rows * panel.pitch;
    } else {
        kernels->gather(from, room, rows * width);
    }
    kernels->windows->transpose(&panel, turned, pitch);
    if (pitch == rows) {
        kernels->scatter(to, turned, rows * width);
        return;
    }
    for (int64_t column = 0; column < width; column++)
        kernels->scatter(to, turned + column * pitch, rows);
}

/* `read` and `written` are the axes along which the two sides' runs go. */
static void copy_plane(const nf_cpu_kernels *kernels, const nf_cpu_walk corners[SIDES],
                       shared_axis read, shared_axis written, float *room)
{
    const int64_t longest = corners[FROM].dtype == NF_RANDOM ? RANDOM_RUN : READ_RUN;
    const int64_t width = min_i64(read.size, max_i64(longest, BLOCK_VALUES / padded(written.size)));
    const int64_t rows = BLOCK_VALUES / padded(width) / NF_CPU_PIXEL_GRAIN * NF_CPU_PIXEL_GRAIN;
    for (int64_t column = 0; column < read.size; column += width) {
        for (int64_t row = 0; row < written.size; row += rows) {
            shared_axis a = read, b = written;
            a.size = min_i64(width, read.size - column);
            b.size = min_i64(rows, written.size - row);
            nf_cpu_walk walks[SIDES];
            for (int side = FROM; side < SIDES; side++) {
                const int64_t offset = column * a.stride[side] + row * b.stride[side];
                walks[side] = walk_block(&corners[side], offset, side, side == FROM ? a : b,
                                         side == FROM ? b : a);
            }
            copy_block(kernels, &walks[FROM], &walks[TO], room);
        }
    }
}

void nf_cpu_transpose(const nf_cpu_kernels *kernels, const nf_view *from, const nf_view *to,
                      const nf_cpu_box *box, float *room)
{
    const nf_view *const views[SIDES] = {from, to};
    shared_axis axes[NF_PASS_AXES];
    int count = list_axes(views, box, axes);
    const shared_axis written = take_innermost(axes, &count, TO);
    const shared_axis read = take_innermost(axes, &count, FROM);

    nf_cpu_walk corners[SIDES];
    int64_t planes = 1;
    for (int side = FROM; side < SIDES; side++) {
        nf_cpu_walk_open(&corners[side], views[side], box);
        corners[side].rank = count;
        for (int i = 0; i < count; i++) {
            corners[side].size[i] = axes[i].size;
            corners[side].stride[i] = axes[i].stride[side];
            corners[side].index[i] = 0;
            planes *= side == FROM ? axes[i].size : 1;
        }
    }
    for (; planes > 0; planes--) {
        copy_plane(kernels, corners, read, written, room);
        walk_advance(&corners[FROM], 0, 1);
        walk_advance(&corners[TO], 0, 1);
    }
}
