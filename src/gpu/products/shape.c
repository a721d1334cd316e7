/* The choice among the product kernels, and their grids. */
#include "gpu/products/plan.h"

enum {
    /* A term costs the direct kernel about as many instructions as this many cost in a tile. */
    DIRECT_COST = 12,
    /* Up to this many rows, reading the weight once for every few beats a mostly empty tile. */
    MAX_FEW_ROWS = 16,
    /* Below this k most of a block of the rows kernels would have nothing to load. */
    MIN_ROW_LENGTH = 32,
    /* From this k, sharing it out among threads beats tiles that leave multiprocessors idle. */
    LONG_ROW = 512,
    /* Measured best for reading the weight. The shared memory fits OpenCL's smallest, 32 KiB. */
    ROWS_THREADS = 128,
    DIRECT_THREADS = 256,
};

static int64_t tile_size(nf_body body)
{
    return body == NF_BODY_big_tiles ? NF_BIG_TILE : NF_SMALL_TILE;
}

static int64_t tile_threads(nf_body body)
{
    return tile_size(body) / NF_STRIP * (tile_size(body) / NF_STRIP);
}

static int64_t rows_in_block(nf_body body)
{
    return body == NF_BODY_one_row ? 1 : NF_FEW_ROWS;
}

static int64_t outputs_in_phase(const nf_launch_axis *axis)
{
    return nf_ceil_div(axis->outputs, axis->stride.value);
}

static int64_t pixels_in_phase(const nf_product_launch *argument)
{
    return outputs_in_phase(&argument->height) * outputs_in_phase(&argument->width);
}

/* The tiles that have the same pixels, each of its own phase. */
static int64_t tiles_across(const nf_product_launch *argument, int64_t size)
{
    return nf_ceil_div(argument->out_channels.value, size) * argument->groups.value *
           argument->height.phases.value * argument->width.phases.value;
}

static double count_tiles(const nf_product_launch *argument, int64_t samples, int64_t size)
{
    return (double)nf_ceil_div(samples * pixels_in_phase(argument), size) *
           (double)tiles_across(argument, size);
}

/* What tiles compute, over what the product needs. */
static double tile_waste(const nf_product_launch *argument, int64_t samples, int64_t size)
{
    const int64_t pixels = samples * pixels_in_phase(argument), in = argument->in_channels,
                  out = argument->out_channels.value;
    return (double)nf_round_up(pixels, size) / (double)pixels * (double)nf_round_up(out, size) /
           (double)out * (double)nf_round_up(in, NF_TILE_DEPTH(size)) / (double)in;
}

static nf_body choose_body(const nf_gpu_device *device, const nf_product *product,
                           const nf_product_launch *argument)
{
    const int64_t samples = nf_product_samples(product);
    const double units = device->base.info.compute_units;
    const double waste = tile_waste(argument, samples, NF_SMALL_TILE);
    if (product->kind == NF_PRODUCT_LINEAR && product->linear.k >= MIN_ROW_LENGTH) {
        const bool idle = count_tiles(argument, samples, NF_SMALL_TILE) < units;
        if (samples <= MAX_FEW_ROWS ||
            (product->linear.k >= LONG_ROW && (idle || product->linear.n <= MAX_FEW_ROWS)))
            return samples == 1 ? NF_BODY_one_row : NF_BODY_few_rows;
    }
    if (waste > DIRECT_COST)
        return NF_BODY_direct_product;
    const bool fills = count_tiles(argument, samples, NF_BIG_TILE) >= units &&
                       4 * tile_waste(argument, samples, NF_BIG_TILE) <= 5 * waste;
    return fills ? NF_BODY_big_tiles : NF_BODY_small_tiles;
}

/* Leaves `threads` 0 if the device can't run the kernel in a block as large as it needs. */
static nf_status try_body(nf_gpu_device *device, nf_body body, nf_gpu_launch *launch)
{
    int64_t limit = 0, threads = 0, floats = 0;
    NF_TRY(nf_use_general_kernel(device, body, NF_PIECE, launch, &limit));
    if (body == NF_BODY_direct_product) {
        threads = nf_smaller(DIRECT_THREADS, limit);
        floats = 1; /* OpenCL allows no empty argument */
    } else if (body == NF_BODY_one_row || body == NF_BODY_few_rows) {
        const int64_t sums = rows_in_block(body) * NF_STRIP;
        threads = nf_smaller(ROWS_THREADS, limit);
        if (device->warp != 0) {
            const int64_t pieces = nf_ceil_div(launch->product.in_channels, NF_PIECE);
            threads = nf_smaller(threads, nf_round_up(pieces, device->warp));
        }
        threads = threads >= sums ? threads : 0;
        floats = threads * (sums + 1);
    } else {
        threads = tile_threads(body) <= limit ? tile_threads(body) : 0;
        floats =
            tile_size(body) * NF_TILE_DEPTH(tile_size(body)) * 4; /* two stages of both factors */
    }
    launch->threads = launch->product.threads = (nf_u32)threads;
    launch->shared_bytes = (nf_u32)(floats * (int64_t)sizeof(float));
    return NF_OK;
}

nf_status nf_choose_product_kernel(nf_gpu_device *device, const nf_product *product,
                                   nf_gpu_launch *launch)
{
    const nf_body body = choose_body(device, product, &launch->product);
    NF_TRY(try_body(device, body, launch));
    if (launch->threads == 0 && body == NF_BODY_big_tiles)
        NF_TRY(try_body(device, NF_BODY_small_tiles, launch));
    return launch->threads ? NF_OK : try_body(device, NF_BODY_direct_product, launch);
}

/* Takes as many samples as keep an index that grows by `each` for every one within its 31 bits. */
static nf_status take_samples(int64_t samples, int64_t each, nf_gpu_launch *launch)
{
    const int64_t most = (NF_GPU_INDEX_LIMIT - launch->threads) / each;
    if (most == 0)
        return nf_fail(NF_ERROR_UNSUPPORTED,
                       "one sample needs %lld positions, and a product on a GPU has under 2^31",
                       (long long)each);
    launch->product.samples = (nf_u32)nf_smaller(samples, most);
    return NF_OK;
}

static nf_status shape_tiles(int64_t samples, int64_t size, nf_gpu_launch *launch)
{
    nf_product_launch *argument = &launch->product;
    const int64_t pixels = pixels_in_phase(argument), across = tiles_across(argument, size);
    NF_TRY(take_samples(samples, nf_larger(pixels, nf_ceil_div(pixels, size) * across), launch));
    argument->height.pixels = nf_divisor_of(outputs_in_phase(&argument->height));
    argument->width.pixels = nf_divisor_of(outputs_in_phase(&argument->width));
    argument->pixels = (nf_u32)(argument->samples * pixels);
    argument->parts = nf_divisor_of(nf_ceil_div(argument->out_channels.value, size));
    launch->blocks = (nf_u32)(nf_ceil_div(argument->pixels, size) * across);
    return NF_OK;
}

static nf_status shape_rows(int64_t samples, int64_t rows, nf_gpu_launch *launch)
{
    nf_product_launch *argument = &launch->product;
    const int64_t strips = nf_ceil_div(argument->channels, NF_STRIP);
    NF_TRY(take_samples(samples, strips, launch));
    argument->parts = nf_divisor_of(nf_ceil_div(argument->samples, rows));
    launch->blocks = (nf_u32)(argument->parts.value * strips);
    return NF_OK;
}

static nf_status shape_direct(int64_t samples, nf_gpu_launch *launch)
{
    nf_product_launch *argument = &launch->product;
    const int64_t strips = nf_ceil_div(argument->channels, NF_STRIP);
    const int64_t each = strips * argument->height.outputs * argument->width.outputs;
    NF_TRY(take_samples(samples, each, launch));
    argument->height.pixels = nf_divisor_of(argument->height.outputs);
    argument->width.pixels = nf_divisor_of(argument->width.outputs);
    argument->parts = nf_divisor_of(strips);
    launch->blocks = (nf_u32)nf_ceil_div(argument->samples * each, launch->threads);
    return NF_OK;
}

nf_status nf_shape_product(int64_t samples, nf_gpu_launch *launch)
{
    const nf_body body = nf_kernels[launch->kernel].body;
    if (body == NF_BODY_direct_product)
        return shape_direct(samples, launch);
    if (body == NF_BODY_one_row || body == NF_BODY_few_rows)
        return shape_rows(samples, rows_in_block(body), launch);
    return shape_tiles(samples, tile_size(body), launch);
}
