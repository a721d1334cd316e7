#include "backend_cpu/windows/plan.h"

#include <stdlib.h>

enum {
    PLANES = 32,        /* at a time: they fill the kernel's vectors, and are few streams to read */
    WIDEST_PIXEL = 128, /* channels, which are a long enough run of memory */
    SMALL_TILE = 8192   /* values that don't yet pay for a tile's setup */
};

bool nf_cpu_lies_in_pixels(const nf_pass *pass, const nf_view *view)
{
    const int64_t stride = llabs(view->stride[NF_CPU_CHANNELS]);
    bool innermost = pass->size[NF_CPU_CHANNELS] > 1 && stride != 0;
    for (int axis = NF_CPU_FIRST_POOLED; axis < NF_PASS_AXES; axis++)
        innermost &= view->stride[axis] == 0 || llabs(view->stride[axis]) > stride;
    return innermost;
}

/* The most inputs that so many neighbouring outputs reach over. */
static int64_t reach_of(const nf_pool *pool, int axis, int64_t outputs)
{
    const nf_windows w = pool->axes[axis - NF_CPU_FIRST_POOLED];
    const int64_t overhang = (int64_t)(w.size - 1) * w.dilation;
    if (pool->is_transposed)
        return min_i64(w.count, w.size ? (outputs - 1 + overhang) / w.stride + 1
                                       : divide_up(outputs * w.count, w.length) + 1);
    return min_i64(w.length, w.size ? (outputs - 1) * w.stride + overhang + 1
                                    : divide_up(outputs * w.length, w.count) + 1);
}

static int64_t pitch_of(const int64_t *tile)
{
    return nf_cpu_padded(tile[NF_CPU_SAMPLES] * tile[NF_CPU_CHANNELS]);
}

/* Whether a tile's outputs, and all its inputs, each fit in so many values. */
static bool fits(const nf_pool *pool, const int64_t *tile, int64_t values)
{
    const int64_t most = values / pitch_of(tile) / NF_CPU_PIXEL_GRAIN * NF_CPU_PIXEL_GRAIN;
    int64_t inputs = 1;
    for (int axis = NF_CPU_FIRST_POOLED; axis < NF_PASS_AXES; axis++) {
        inputs *= reach_of(pool, axis, tile[axis]);
        if (inputs > most || tile[axis] * reach_of(pool, axis, 1) > NF_CPU_MAX_TERMS)
            return false;
    }
    return values_along(tile, NF_CPU_POOLED) <= most;
}

static void cut_tiles(const nf_pass *pass, int64_t *tile)
{
    const int64_t channels = pass->size[NF_CPU_CHANNELS];
    const bool in_pixels = nf_cpu_lies_in_pixels(pass, &pass->x);
    const bool in_planes = !in_pixels && !nf_cpu_lies_in_pixels(pass, &pass->y);
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        tile[axis] = 1;
    tile[NF_CPU_CHANNELS] = min_i64(channels, in_pixels ? WIDEST_PIXEL : PLANES);
    if (in_planes && channels < PLANES) /* then other samples' planes fill the vectors */
        tile[NF_CPU_SAMPLES] = min_i64(pass->size[NF_CPU_SAMPLES], PLANES / channels);

    for (int axis = NF_R1; axis >= NF_CPU_FIRST_POOLED; axis--) {
        tile[axis] = pass->size[axis];
        for (int64_t parts = 2; tile[axis] > 1 && !fits(&pass->pool, tile, NF_CPU_POOLED_VALUES);
             parts += divide_up(parts, 4))
            tile[axis] = divide_up(pass->size[axis], parts);
    }
    while (tile[NF_CPU_CHANNELS] < channels && fits(&pass->pool, tile, SMALL_TILE))
        tile[NF_CPU_CHANNELS] = min_i64(channels, 2 * tile[NF_CPU_CHANNELS]);
}

/* A piece is cut along one axis only, and has one value along those outside it. */
static void cut_pieces(const nf_pool *pool, const int64_t *tile, int64_t *piece)
{
    int64_t room = NF_CPU_POOLED_VALUES / pitch_of(tile) / NF_CPU_PIXEL_GRAIN * NF_CPU_PIXEL_GRAIN;
    memcpy(piece, tile, NF_PASS_AXES * sizeof *piece);
    for (int axis = NF_R1; axis >= NF_CPU_FIRST_POOLED; axis--) {
        piece[axis] = min_i64(room, reach_of(pool, axis, tile[axis]));
        room /= piece[axis];
    }
}

void nf_cpu_cut_windows(const nf_pass *pass, nf_cpu_window_plan *plan)
{
    nf_cpu_box whole = {.geometry = NF_GEOMETRY_ROWS};
    memcpy(whole.size, pass->size, sizeof whole.size);
    cut_tiles(pass, plan->tile);
    cut_pieces(&pass->pool, plan->tile, plan->piece);
    plan->tiles = parts_along(&whole, plan->tile, NF_CPU_ALL_AXES);
}
