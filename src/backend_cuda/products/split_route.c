/* The split route: any factors as two f16 parts, which are made in scratch or in flight. */
#include "backend_cuda/products/tensor_cores.h"

#include <math.h>
#include <stdlib.h>

enum { WARP = 32, MAX_PANELS = 32 };

/* Measured on Hopper: the launches of one product, the rate at which splitting moves memory, and
 * how much longer a line takes when it is gathered. */
static const double launch_seconds = 17e-6, bytes_per_second = 2.7e12, gather_cost = 1.6;

/* A product may take this much longer, by those figures, to need less scratch for its parts. */
static const double panel_slack = 1.02;

/* With parts in scratch, of a product that is taken a *panel* of rows of each factor at a time. */
static double seconds_in_panels(const nf_cuda_device *device, nf_linear_shape shape,
                                nf_linear_shape panel)
{
    const int64_t down = nf_cuda_pieces(shape.m, panel.m),
                  across = nf_cuda_pieces(shape.n, panel.n);
    const double lines = (double)nf_cuda_pieces(shape.k, NF_LINE_SPLIT);
    const double split_rows = (double)shape.m * (double)(down > 1 ? across : 1) + (double)shape.n;
    const double each =
        launch_seconds + lines * nf_cuda_line_seconds(device, panel, NF_FACTORS_PARTS);
    return 2.0 * split_rows * lines * NF_TILE_LINE_BYTES / bytes_per_second +
           (double)(down * across) * each;
}

static double seconds_in_flight(const nf_cuda_device *device, const nf_cuda_gemm *gemm)
{
    const nf_linear_shape shape = gemm->shape;
    const bool gathers = !nf_cuda_has_aligned_rows(&gemm->x, shape.k) ||
                         !nf_cuda_has_aligned_rows(&gemm->weight, shape.k);
    const double noting = (double)(shape.m + shape.n) * NF_TILE_LINE_BYTES / bytes_per_second;
    const double multiplying =
        nf_cuda_line_seconds(device, shape, NF_FACTORS_F32) * (gathers ? gather_cost : 1);
    return launch_seconds + (double)nf_cuda_pieces(shape.k, NF_LINE_SPLIT) * (noting + multiplying);
}

static bool splits_in_flight(const nf_cuda_device *device, const nf_cuda_gemm *gemm)
{
    const nf_linear_shape shape = gemm->shape;
    if (gemm->x.dtype != NF_F32 || !nf_cuda_has_dense_rows(&gemm->x, shape.k) ||
        gemm->weight.dtype != NF_F32 || !nf_cuda_has_dense_rows(&gemm->weight, shape.k))
        return false;
    return device->products->saves_scratch ||
           seconds_in_flight(device, gemm) < seconds_in_panels(device, shape, shape);
}

double nf_cuda_split_seconds(const nf_cuda_device *device, const nf_cuda_gemm *gemm)
{
    return splits_in_flight(device, gemm) ? seconds_in_flight(device, gemm)
                                          : seconds_in_panels(device, gemm->shape, gemm->shape);
}

/* Whole tiles, so that a sum and its patch are the same in any panel. */
static int64_t share_of(int64_t rows, int64_t panels, int tile)
{
    return nf_cuda_least(rows, nf_cuda_pieces(rows, panels * tile) * tile);
}

/* The one with the least scratch among those that are about as fast as the whole. */
static nf_linear_shape choose_panel(const nf_cuda_device *device, nf_linear_shape shape)
{
    const double whole = seconds_in_panels(device, shape, shape), allowed = panel_slack * whole;
    const int most = (int)fmin((allowed - whole) / launch_seconds + 1, MAX_PANELS);
    nf_linear_shape best = shape, panel = shape;
    for (int down = 1; down <= most; down++) {
        for (int across = 1; down * across <= most; across++) {
            panel.m = share_of(shape.m, down, NF_TALL_TILE);
            panel.n = share_of(shape.n, across, NF_TILE_COLUMNS);
            if (panel.m + panel.n < best.m + best.n &&
                seconds_in_panels(device, shape, panel) <= allowed)
                best = panel;
        }
    }
    return best;
}

/* Where one panel of a factor has its parts, or 0 if they are made in flight, and its notes. */
typedef struct split_place {
    uint64_t parts, notes;
} split_place;

typedef struct split_layout {
    enum nf_factors factors;
    nf_linear_shape panel;
    split_place x, weight;
    uint64_t doubts, end;
} split_layout;

static split_layout lay_out(const nf_cuda_device *device, const nf_cuda_gemm *gemm)
{
    const bool in_flight = splits_in_flight(device, gemm);
    const nf_linear_shape panel = in_flight ? gemm->shape : choose_panel(device, gemm->shape);
    const int64_t lines = nf_cuda_pieces(panel.k, NF_LINE_SPLIT);
    split_layout at = {.factors = in_flight ? NF_FACTORS_F32 : NF_FACTORS_PARTS, .panel = panel};
    at.x.notes = gemm->scratch + (uint64_t)nf_cuda_earlier_bytes(gemm, panel, lines);
    if (!in_flight) {
        at.x.parts = at.x.notes;
        at.weight.parts = at.x.parts + (uint64_t)(panel.m * lines * NF_TILE_LINE_BYTES);
        at.x.notes = at.weight.parts + (uint64_t)(panel.n * lines * NF_TILE_LINE_BYTES);
    }
    at.weight.notes = at.x.notes + (uint64_t)panel.m * sizeof(nf_row_note);
    at.doubts = at.weight.notes + (uint64_t)panel.n * sizeof(nf_row_note);
    at.end = at.doubts + (uint64_t)nf_cuda_count_tiles(panel, NF_STRIP_ROWS) * sizeof(uint32_t);
    return at;
}

static size_t split_scratch_bytes(const nf_cuda_device *device, const nf_cuda_gemm *gemm)
{
    return lay_out(device, gemm).end - gemm->scratch;
}

/* Gives the rows to multiply. */
static nf_status split(nf_queue *queue, const nf_factor *factor, int64_t count, int64_t k,
                       split_place place, nf_rows *rows)
{
    const nf_matrix from = nf_cuda_matrix_of(*factor);
    const bool transposed = from.row_stride != 0 && llabs(from.row_stride) < llabs(from.stride);
    const int64_t lines = nf_cuda_pieces(k, NF_LINE_SPLIT);
    nf_split_arguments arguments = {
        .from = from,
        .parts = place.parts,
        .notes = place.notes,
        .rows = (int32_t)count,
        .k = (int32_t)k,
        .lines = (int32_t)lines,
        .across = transposed ? NF_SPLIT_ACROSS : 1,
    };
    const nf_factor parts = {NULL, (int64_t)place.parts, NF_F16, {lines * NF_LINE_HALVES, 1}};
    *rows = nf_cuda_rows_of(place.parts ? &parts : factor, count);
    rows->notes = place.notes;

    const int64_t warps = nf_cuda_pieces(nf_cuda_pieces(k, NF_SPLIT_HELD) * arguments.across, WARP);
    return nf_cuda_launch_tensor_kernel(queue, NF_SPLIT_KERNEL,
                                        nf_cuda_pieces(count, arguments.across),
                                        nf_cuda_least(warps * WARP, NF_SPLIT_THREADS), &arguments);
}

static nf_status load_split(nf_cuda_device *device, const nf_cuda_gemm *gemm, bool *usable)
{
    (void)gemm;
    *usable = true;
    return nf_cuda_load_tensor_cores(device);
}

/* Of a panel whose rows have their notes. */
static nf_status multiply_and_repair(nf_queue *queue, const nf_cuda_gemm *gemm,
                                     const split_layout *at, nf_rows x, nf_rows weight)
{
    const nf_linear_shape shape = gemm->shape;
    const int64_t length = at->factors == NF_FACTORS_F32
                               ? 2 * shape.k
                               : nf_cuda_pieces(shape.k, NF_LINE_SPLIT) * NF_LINE_HALVES;
    nf_multiply_arguments arguments = {.x = x, .weight = weight, .doubts = at->doubts};
    NF_TRY(nf_cuda_multiply(queue, gemm, at->factors, length, &arguments));

    const int64_t strips = nf_cuda_count_tiles(shape, NF_STRIP_ROWS);
    nf_repair_arguments repair = {.x = nf_cuda_matrix_of(gemm->x),
                                  .weight = nf_cuda_matrix_of(gemm->weight),
                                  .m = (int32_t)shape.m,
                                  .n = (int32_t)shape.n,
                                  .k = (int32_t)shape.k,
                                  .strips = (int32_t)strips,
                                  .doubts = at->doubts,
                                  .epilogue = arguments.epilogue};
    const int64_t needed = nf_cuda_pieces(strips, NF_REPAIR_STRIPS);
    const int64_t wanted = nf_cuda_least(strips, queue->device->info.compute_units);
    return nf_cuda_launch_tensor_kernel(queue, NF_REPAIR_KERNEL, needed > wanted ? needed : wanted,
                                        NF_REPAIR_THREADS, &repair);
}

static nf_factor from_row(nf_factor factor, int64_t row)
{
    factor.offset += row * factor.stride[0] * (int64_t)nf_dtype_size(factor.dtype);
    return factor;
}

static nf_status run_split(nf_queue *queue, const nf_cuda_gemm *gemm)
{
    const nf_linear_shape shape = gemm->shape;
    const split_layout at = lay_out((const nf_cuda_device *)queue->device, gemm);
    nf_cuda_gemm part = *gemm;
    nf_rows x = {0}, weight = {0};
    for (part.left = 0; part.left < shape.n; part.left += at.panel.n) {
        part.shape.n = nf_cuda_least(at.panel.n, shape.n - part.left);
        part.weight = from_row(gemm->weight, part.left);
        NF_TRY(split(queue, &part.weight, part.shape.n, shape.k, at.weight, &weight));
        for (part.top = 0; part.top < shape.m; part.top += at.panel.m) {
            part.shape.m = nf_cuda_least(at.panel.m, shape.m - part.top);
            part.x = from_row(gemm->x, part.top);
            if (part.left == 0 || at.panel.m < shape.m)
                NF_TRY(split(queue, &part.x, part.shape.m, shape.k, at.x, &x));
            NF_TRY(multiply_and_repair(queue, &part, &at, x, weight));
        }
    }
    return NF_OK;
}

static void describe_split(nf_cuda_device *device, const nf_cuda_gemm *gemm, nf_text *text)
{
    const split_layout at = lay_out(device, gemm);
    nf_text_append(text, "tensor cores on two f16 parts, nf_split, %s, nf_repair",
                   nf_cuda_multiply_name(device, at.panel, at.factors));
    if (at.panel.m < gemm->shape.m || at.panel.n < gemm->shape.n)
        nf_text_append(text, ", in panels of %d by %d", (int)at.panel.m, (int)at.panel.n);
}

const nf_cuda_route nf_cuda_split_route = {nf_cuda_kernels_finish, split_scratch_bytes, load_split,
                                           run_split, describe_split};
