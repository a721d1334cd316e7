/* How a ConvTranspose2d is cut into tiles, and a tile's terms into stages. */
#include "backend_cpu/products/job.h"

enum {
    /* A tile's sums take a quarter of an L2 of 1 MiB, and leave room for its input and weight. */
    TILE_FLOATS = 64 * 1024,
    STAGED_FLOATS = 8 * TILE_FLOATS, /* padding and dilation can make the input far larger */
    TILE_PIXELS = 2048,
    TILE_COLUMNS = 64,
    /* Narrow tiles are tall, and read fewer rows twice. But planes are best written in whole rows.
     */
    CHANNELS_LAST_WIDTH = 64,
    FEWEST_PIXELS = 48, /* that pay for packing the weight */
    DEPTH = 64,
    PACKED_TAPS = 32,
    /* Taps that are packed together lie within this many pixels of one another. */
    REACH = 32,
    NARROW_GROUP = 4 /* output channels that leave most of a vector idle */
};

static int64_t count_tiles(const nf_convolution_shape *shape, const nf_cpu_convolution_plan *plan)
{
    return plan->slices * divide_up(plan->lanes, plan->columns) *
           divide_up(shape->batch, plan->images) * divide_up(shape->out_size[0], plan->size[0]) *
           divide_up(shape->out_size[1], plan->size[1]);
}

/* The most input pixels along `axis` that a stage can have. */
static int64_t staged_size(const nf_convolution_shape *shape, const nf_cpu_convolution_plan *plan,
                           int axis)
{
    const int64_t span = plan->size[axis] + (plan->taps[axis] - 1) * shape->dilation[axis];
    return min_i64(shape->in_size[axis], (span - 1) / shape->stride[axis] + 1);
}

static int64_t left_pitch(const nf_cpu_product_job *job)
{
    const nf_cpu_convolution_plan *plan = &job->convolution;
    return plan->lanes_are_groups ? plan->columns : pad_to(plan->depth, job->kernels->lanes);
}

/* With a line to spare, or the taps would compete for the same sets of the cache. */
static int64_t tap_pitch(const nf_cpu_product_job *job)
{
    const nf_cpu_convolution_plan *plan = &job->convolution;
    return plan->depth * pad_to(plan->columns, job->kernels->panel_columns) + LINE_FLOATS;
}

static int64_t tile_pixels(const nf_cpu_convolution_plan *plan)
{
    return plan->images * plan->size[0] * plan->size[1];
}

static int64_t staged_floats(const nf_cpu_product_job *job)
{
    const nf_convolution_shape *shape = &job->product->convolution;
    const nf_cpu_convolution_plan *plan = &job->convolution;
    return plan->images * staged_size(shape, plan, 0) * staged_size(shape, plan, 1) *
           left_pitch(job);
}

/* Takes the largest tiles that give the threads about equal shares. */
static void cut_tiles(nf_cpu_product_job *job)
{
    const nf_convolution_shape *shape = &job->product->convolution;
    nf_cpu_convolution_plan *plan = &job->convolution;
    const int64_t lanes = job->kernels->lanes;
    plan->columns = pad_to(even_part(plan->lanes, TILE_COLUMNS), lanes);
    for (int64_t pixels = min_i64(TILE_FLOATS / plan->columns, TILE_PIXELS);; pixels /= 2) {
        const int64_t widest = plan->channels_last ? max_i64(min_i64(CHANNELS_LAST_WIDTH, pixels),
                                                             pixels / shape->out_size[0])
                                                   : pixels;
        plan->size[1] = even_part(shape->out_size[1], widest);
        plan->size[0] = even_part(shape->out_size[0], pixels / plan->size[1]);
        plan->images = even_part(shape->batch, pixels / (plan->size[0] * plan->size[1]));
        job->tiles = count_tiles(shape, plan);
        const int64_t idle = pad_to(job->tiles, job->base.plan.threads) - job->tiles;
        const bool fits = staged_floats(job) <= STAGED_FLOATS;
        if ((fits && idle <= job->tiles / 8) || pixels < 2 * FEWEST_PIXELS)
            return;
    }
}

static bool is_channels_last(const nf_pass *epilogue)
{
    const int64_t *stride = epilogue->y.stride;
    return epilogue->size[NF_K2] > 1 && (stride[NF_K2] == 1 || stride[NF_K2] == -1);
}

void nf_cpu_plan_convolution(nf_cpu_product_job *job)
{
    const nf_convolution_shape *shape = &job->product->convolution;
    nf_cpu_convolution_plan *plan = &job->convolution;
    plan->lanes_are_groups =
        shape->out_channels <= NARROW_GROUP && shape->groups > 2 * shape->out_channels;
    plan->slices = plan->lanes_are_groups ? shape->out_channels : shape->groups;
    plan->lanes = plan->lanes_are_groups ? shape->groups : shape->out_channels;
    plan->channels_last = is_channels_last(&job->product->epilogue);
    plan->depth = plan->lanes_are_groups ? 1 : even_part(shape->in_channels, DEPTH);
    for (int64_t axis = 1, room = PACKED_TAPS; axis >= 0; room /= plan->taps[axis--])
        plan->taps[axis] =
            even_part(shape->taps[axis], min_i64(room, REACH / shape->dilation[axis] + 1));
    cut_tiles(job);
    plan->left_pitch = left_pitch(job);
    plan->tap_pitch = tap_pitch(job);
    /* A tap is a chain that is short by NF_CPU_CHAIN - DEPTH, which leaves room for more taps. */
    plan->fold_stages = (NF_CPU_CHAINS + NF_CPU_CHAIN - DEPTH) / (plan->taps[0] * plan->taps[1]);

    job->floats[NF_CPU_LEFT] = staged_floats(job);
    job->floats[NF_CPU_RIGHT] = plan->taps[0] * plan->taps[1] * plan->tap_pitch;
    job->floats[NF_CPU_ROWS] = tile_pixels(plan) * (int64_t)(sizeof(nf_cpu_row) / sizeof(float));
    job->floats[NF_CPU_SUMS] = job->floats[NF_CPU_TOTALS] = tile_pixels(plan) * plan->columns;
    job->floats[NF_CPU_TURNED] = LINE_FLOATS * (tile_pixels(plan) + 2 * LINE_FLOATS);
}
