/* The launch of a pooling. */
#include "core/tensor/tensor.h"
#include "gpu/forward/plan.h"

#include <string.h>

enum { BLOCK_THREADS = 128, AXIS_N = NF_K0, AXIS_W = NF_R0, AXIS_C = NF_R1 };

/* From (N, C, D, H, W) to (N, D, H, W, C). */
static void move_channels_last(int64_t *axes)
{
    const int64_t channels = axes[NF_K1];
    for (int axis = NF_K1; axis < AXIS_C; axis++)
        axes[axis] = axes[axis + 1];
    axes[AXIS_C] = channels;
}

/* The pass as the kernel sees it: its sizes cover both sides of the windows, and a step stores the
 * winners. */
static void view_windows(const nf_pass *pass, nf_pass *seen)
{
    *seen = *pass;
    move_channels_last(seen->size);
    move_channels_last(seen->x.stride);
    move_channels_last(seen->y.stride);
    for (int i = 0; i < pass->operand_count; i++)
        move_channels_last(seen->operands[i].stride);
    for (int i = 0; i < NF_POOLED_AXES; i++)
        seen->size[NF_K1 + i] = nf_larger(pass->pool.axes[i].length, pass->pool.axes[i].count);
    if (pass->pool.pooling == NF_POOL_MAX_AND_WINNER)
        seen->steps[pass->steps_before].op = NF_OP_STORE;
}

/* The side with a value for each tap moves the most bytes. */
static bool lies_in_planes(const nf_pass *seen)
{
    const int64_t *stride = seen->pool.is_transposed ? seen->y.stride : seen->x.stride;
    return stride[AXIS_C] != 1;
}

/* Samples make the better tiles where they fill one, since adjacent threads then lie together. */
static int tile_axis(const int64_t *positions, int64_t vectors)
{
    const int64_t by_samples = nf_ceil_div(positions[AXIS_N], vectors) * positions[AXIS_C];
    const int64_t by_channels = nf_ceil_div(positions[AXIS_C], vectors) * positions[AXIS_N];
    return 4 * by_samples <= 5 * by_channels ? AXIS_N : AXIS_C;
}

/* The taps of a whole tile would crowd each other out of the cache. A gradient reads little, and
 * takes whole tiles if they are full, since it spends most on finding its windows. */
static int64_t depth_of_singles(const nf_pool *pool, const int64_t *positions)
{
    const int64_t length = positions[tile_axis(positions, NF_POOLED_SINGLES)];
    const bool fills = length / nf_ceil_div(length, NF_POOLED_SINGLES) + 1 >= NF_POOLED_SINGLES;
    return NF_POOLED_SINGLES / (pool->is_transposed && fills ? 1 : 2);
}

/* As traits, those of D and H. */
static nf_u32 unpooled_axes(const nf_pool *pool)
{
    nf_u32 traits = 0;
    for (int i = 0; i + 1 < NF_POOLED_AXES; i++) {
        const nf_windows *axis = &pool->axes[i];
        const bool is_single = axis->length == 1 && axis->count == 1 && axis->size <= 1;
        traits |= is_single && axis->padding == 0 ? NF_TRAIT_UNIT(NF_K1 + i) : 0;
    }
    return traits;
}

static nf_u32 trait_of_windows(const nf_pool *pool)
{
    enum { MOST_SIZE = 7, MOST_STRIDE = 8 };
    const nf_windows *last = &pool->axes[NF_POOLED_AXES - 1];
    bool is_known = last->size > 0 && last->size <= MOST_SIZE && last->stride <= MOST_STRIDE;
    for (int i = 0; i < NF_POOLED_AXES; i++) {
        const nf_windows *axis = &pool->axes[i];
        const bool overhangs = (axis->count - 1) * axis->stride + axis->size > axis->length;
        is_known &= (unpooled_axes(pool) & NF_TRAIT_UNIT(NF_K1 + i)) ||
                    (axis->size == last->size && axis->stride == last->stride &&
                     axis->padding == last->padding && axis->dilation == 1 &&
                     (axis->padding > 0 || !overhangs));
    }
    return is_known ? NF_TRAIT_WINDOWS(last->size, last->stride, last->padding) : 0;
}

static bool writes_pairs(const nf_gpu_device *device, const nf_pass *seen, nf_u32 traits)
{
    const nf_view *y = &seen->y;
    const int64_t bytes = nf_element_bytes(y->dtype);
    int64_t starts = nf_offset_of(device, y) | seen->size[AXIS_W] * bytes;
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        starts |= axis != AXIS_W && seen->size[axis] > 1 ? y->stride[axis] * bytes : 0;
    return seen->pool.is_transposed && seen->step_count == seen->steps_before &&
           trait_of_windows(&seen->pool) == NF_TRAIT_WINDOWS(2, 2, 0) && NF_LEAST_DEPTH(traits) &&
           nf_is_floating(y->dtype) && y->stride[AXIS_W] == 1 && starts % (2 * bytes) == 0;
}

static nf_status shape_windows(nf_gpu_device *device, const nf_pass *pass, const nf_pass *seen,
                               nf_gpu_launch *launch)
{
    const bool in_planes = lies_in_planes(seen);
    const int vector = in_planes ? 1 : nf_streaming_vector_length(seen, seen->size[AXIS_C]);
    int64_t positions[NF_PASS_AXES], max_threads = 0;
    memcpy(positions, pass->size, sizeof positions);
    move_channels_last(positions);
    positions[AXIS_C] /= vector;
    const int64_t vectors =
        vector == 1 ? depth_of_singles(&pass->pool, positions) : NF_VECTORS_PER_TILE(vector);
    const int axis = tile_axis(positions, vectors);
    const int64_t length = positions[axis];
    positions[axis] = nf_ceil_div(length, vectors);

    NF_TRY(nf_use_general_kernel(device, NF_BODY_windows, vector, launch, &max_threads));
    const int64_t threads = nf_multiply_sizes(NF_PASS_AXES, positions);
    if (threads >= NF_GPU_INDEX_LIMIT - max_threads)
        return nf_fail(NF_ERROR_UNSUPPORTED,
                       "a pooling needs %lld threads, more than the 2^31 that a GPU pass may have",
                       (long long)threads);
    launch->threads = (nf_u32)(device->warp ? BLOCK_THREADS : max_threads);
    launch->blocks = (nf_u32)nf_ceil_div(threads, launch->threads);
    launch->shared_bytes = sizeof(float); /* OpenCL takes no empty argument */

    const nf_u32 full = (nf_u32)(length / positions[axis]),
                 rest = (nf_u32)(length % positions[axis]);
    launch->traits =
        unpooled_axes(&pass->pool) | trait_of_windows(&pass->pool) |
        (full + 1 >= vectors && full > 0 ? NF_TRAIT_DEPTH(full, (nf_u32)vectors - full) : 0);
    if (in_planes && launch->threads % 2 == 0 && writes_pairs(device, seen, launch->traits))
        launch->traits |= NF_TRAIT_PAIRS;

    nf_launch *argument = &launch->argument;
    argument->flags = in_planes ? NF_FLAG_PLANES : 0;
    argument->k1 = nf_divisor_of(positions[NF_K1]);
    argument->k2 = nf_divisor_of(positions[NF_K2]);
    argument->step_axes = 1U << axis;
    argument->step = (nf_u32)positions[axis];
    argument->shape.windows =
        (nf_windows_shape){nf_divisor_of(positions[AXIS_W]), nf_divisor_of(positions[AXIS_C]),
                           (nf_u32)threads, full, rest};
    memcpy(argument->of.windows, pass->pool.axes, sizeof pass->pool.axes);
    return NF_OK;
}

nf_status nf_plan_windows(nf_gpu_device *device, const nf_pass *pass, nf_gpu_launch *launch)
{
    nf_pass seen;
    view_windows(pass, &seen);
    NF_TRY(shape_windows(device, pass, &seen, launch));
    nf_bind_pass(device, &seen, &seen.records, launch);
    launch->argument.statistic = NF_POOL_STATISTIC(pass->pool.pooling, pass->pool.is_transposed);
    return NF_OK;
}
