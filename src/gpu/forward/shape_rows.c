/* Launch shapes of the rows kernels and the merge, which both give each group a team of threads. */
#include "gpu/forward/plan.h"

#include <limits.h>

enum {
    /* Up to this many vectors, the long kernel's threads would read a row in scattered pieces. */
    SHORT_ROW_VECTORS = 16,
    /* Except for so many: four threads then read whole sectors, where a quarter of 16 would idle.
     */
    FEWEST_FOR_FOUR = 9,
    MOST_FOR_FOUR = 12,
    /* A block holds a group of this many values even in vectors of 4. */
    NARROW_GROUP_VALUES = 4096,
    /* Vectors in a 128-byte line: steps of a multiple keep a warp's accesses in whole lines. */
    LINE_VECTORS = 8,
    /* From this many tiles along R1, a warp's accesses are contiguous when it steps along R1. */
    LONG_RUN_TILES = 32,
    /* Operands that all groups share stay in L2 by themselves below this many values. */
    CACHED_OPERAND = 1 << 19,
    /* Records that each thread of a merge loads at once. */
    MERGE_LOADS = 4,
    /* Threads in a block of several teams, and in one that takes a part of a group. Small blocks
     * leave a multiprocessor others to run while one waits at a barrier. */
    PACKED_THREADS = 128,
    PART_THREADS = 256,
    /* In a block that only streams vectors. Memory is 3% faster under blocks of 4 KiB than of 16.
     */
    STREAMING_THREADS = 64,
    /* Tiles of 16-bit values that a thread takes of a part, to spread the cost of merging the
       block's records. */
    PART_TILES = 2,
    LOGIT_TILES = 8,
    /* From this many chunks, the idle threads of the last one cost little. */
    MIN_CHUNKS = 8,
    /* Fewer threads to a row of single values scatter each of a warp's stores over many sectors,
     * unless they are staged. */
    MIN_ODD_TEAM = 4,
    /* Where there are several such rows, so many threads lie along each if that leaves them enough
     * values. */
    SECTOR_LANES = 8,
    FEWEST_SINGLES = 8,
    /* Larger teams fill sectors well enough without staging. */
    MAX_STAGED_TEAM = 16,
};

/* How a group, or the kept axes, are cut into tiles. */
typedef struct tiling {
    int64_t size[NF_PASS_AXES]; /* with R1 in vectors */
    int axis;                   /* along which tiles step */
    int64_t step;
    int64_t chunks; /* along R1; 0 if it is not cut */
    int64_t chunk_tiles;
    int64_t team;      /* threads that reduce together */
    int64_t lanes;     /* threads of a group */
    int64_t own_tiles; /* that a thread takes of a part */
    int64_t threads;
    enum nf_mode mode;
    bool has_singles, is_joined, is_turned, is_interleaved;
} tiling;

static int64_t positions(const tiling *t, int axis)
{
    return axis == t->axis ? t->step : t->size[axis];
}

static int64_t tiles_in_group(const tiling *t)
{
    return positions(t, NF_R0) * positions(t, NF_R1);
}

static bool is_transposed(const nf_pass *pass)
{
    return pass->statistic == NF_STAT_NONE && pass->geometry == NF_GEOMETRY_COLUMNS;
}

/* Without a statistic no sum has an order to keep, so misaligned tensors take one value a time. */
static int vector_for(const nf_gpu_device *device, const nf_pass *pass)
{
    if (is_transposed(pass))
        return 1;
    const bool suits_y = pass->statistic == NF_STAT_NONE || pass->records_given ||
                         nf_pass_group_length(pass) <= NARROW_GROUP_VALUES;
    const int vector =
        (suits_y ? nf_streaming_vector_length : nf_vector_length)(pass, pass->size[NF_R1]);
    /* The interpreter's tile of single values is twice that of four 16-bit ones. It is only their
     * stores that are slow. */
    if (vector == 4 && nf_element_bytes(pass->x.dtype) <= 2 && nf_pass_reduces(pass) &&
        nf_pass_group_length(pass) > SHORT_ROW_VECTORS * vector)
        return 1;
    if (pass->statistic != NF_STAT_NONE)
        return vector;
    bool strided = nf_access_of(device, pass, &pass->x, vector) == NF_ACCESS_STRIDED ||
                   nf_access_of(device, pass, &pass->y, vector) == NF_ACCESS_STRIDED;
    for (int i = 0; i < pass->operand_count; i++)
        strided |= !nf_is_generated(pass->operands[i].dtype) &&
                   nf_access_of(device, pass, &pass->operands[i], vector) == NF_ACCESS_STRIDED;
    return strided ? 1 : vector;
}

static bool has_short_rows(const tiling *t)
{
    const int64_t vectors = t->size[NF_R0] * t->size[NF_R1];
    return vectors <= SHORT_ROW_VECTORS &&
           (t->size[NF_R0] > 1 || vectors < FEWEST_FOR_FOUR || vectors > MOST_FOR_FOUR);
}

static int64_t packed_threads(const nf_gpu_device *device, int64_t max_threads)
{
    return device->warp ? PACKED_THREADS : max_threads;
}

/* Steps along a kept axis that leaves few vectors idle: the one along which most operands stay the
 * same, or else the outermost. */
static void tile_short_rows(const nf_gpu_device *device, const nf_pass *pass, int64_t vectors,
                            int64_t max_threads, tiling *t)
{
    double best = 0.0;
    for (int axis = NF_K0; axis <= NF_K2; axis++) {
        const double filled = (double)t->size[axis] / (double)nf_round_up(t->size[axis], vectors);
        if (filled > 1.1 * best ||
            (1.1 * filled > best &&
             nf_operands_shared_along(pass, axis) > nf_operands_shared_along(pass, t->axis))) {
            best = filled;
            t->axis = axis;
        }
    }
    t->step = nf_ceil_div(t->size[t->axis], vectors);
    t->lanes = t->team = nf_ceil_power_of_two(tiles_in_group(t));
    t->threads = packed_threads(device, max_threads);
    t->mode = pass->records_given ? NF_MODE_GIVEN : NF_MODE_RESIDENT;
}

static void choose_step(int64_t vectors, bool may_stage, tiling *t)
{
    const int64_t down = nf_ceil_div(t->size[NF_R0], vectors);
    int64_t along = nf_ceil_div(t->size[NF_R1], vectors);
    if (t->has_singles && t->size[NF_R0] > 1 && !may_stage)
        along =
            nf_larger(along, nf_smaller(SECTOR_LANES, nf_ceil_div(t->size[NF_R1], FEWEST_SINGLES)));
    const bool steps_down =
        t->is_joined || (along < LONG_RUN_TILES && t->size[NF_R0] > 1 &&
                         4 * down * t->size[NF_R1] <= 5 * along * t->size[NF_R0]);
    t->axis = steps_down ? NF_R0 : NF_R1;
    t->step = steps_down ? down : along;
    if (t->has_singles && t->size[NF_R0] == 1 && along < MIN_ODD_TEAM && !may_stage)
        t->step = nf_smaller(MIN_ODD_TEAM, nf_ceil_div(t->size[NF_R1], vectors / 2));
    if (t->axis == NF_R1 && along >= 2 * LONG_RUN_TILES)
        t->step = nf_round_up(along, LINE_VECTORS);
}

/* The records of a loss need no value again, so nothing is gained by holding long groups. Threads
 * that each take several tiles spend less on meeting. */
static bool only_measures_logits(const nf_pass *pass)
{
    return pass->statistic == NF_STAT_LOG_SOFTMAX && pass->y.data == NULL;
}

/* Tiles of half the usual bytes keep too little in flight for the largest blocks. */
static int64_t most_in_cluster(const nf_pass *pass)
{
    const bool is_thin = nf_element_bytes(pass->x.dtype) <= 2 && pass->size[NF_R1] % 8 == 4;
    return (int64_t)NF_PORTABLE_CLUSTER * (is_thin ? PART_THREADS : NF_SHARING_THREADS);
}

static void interleave_teams(const nf_gpu_device *device, int64_t max_threads, tiling *t)
{
    const int64_t tiles = tiles_in_group(t);
    t->mode = NF_MODE_RESIDENT;
    t->lanes = t->team = device->warp ? tiles : nf_ceil_power_of_two(tiles);
    const int64_t teams = nf_larger(packed_threads(device, max_threads) / t->team, device->warp);
    t->threads = t->team * nf_floor_power_of_two(nf_smaller(teams, max_threads / t->team));
    t->is_interleaved = t->team > 1;
}

/* One block holds the group if it can, else a cluster, else each block takes a part. */
static nf_status choose_teams(const nf_queue *queue, const nf_pass *pass, int64_t max_threads,
                              tiling *t)
{
    const nf_gpu_device *device = nf_gpu_device_of(queue);
    const int64_t tiles = tiles_in_group(t), warp = device->warp;
    if (nf_holds_columns_in_teams(pass) && tiles * nf_larger(device->warp, 1) <= max_threads) {
        interleave_teams(device, max_threads, t);
        return NF_OK;
    }
    if (tiles <= (device->has_clusters ? NF_SHARING_THREADS : max_threads)) {
        t->mode = NF_MODE_RESIDENT;
        if (warp && tiles > warp / 2) {
            /* Teams of part of a warp more share a block, so that few lanes are idle. */
            const int64_t parts = tiles <= 2 * warp ? 4 : tiles <= 4 * warp ? 2 : 1;
            t->team = nf_round_up(tiles, nf_ceil_div(warp, parts));
            t->threads = t->team == warp ? PACKED_THREADS
                                         : t->team * warp / nf_smaller(t->team & -t->team, warp);
        } else {
            t->team = nf_ceil_power_of_two(tiles);
            t->threads = packed_threads(device, max_threads);
        }
        t->lanes = t->team;
        if (t->axis == NF_R1 && (t->size[NF_R0] == 1 || t->has_singles))
            t->step = nf_smaller(t->team / t->size[NF_R0], t->size[NF_R1]);
        return NF_OK;
    }
    nf_u32 max_cluster = 0;
    if (device->has_clusters && !only_measures_logits(pass) && tiles <= most_in_cluster(pass))
        NF_TRY(device->driver->cluster_limit(queue, &max_cluster));
    if (max_cluster && warp && tiles <= (int64_t)max_cluster * NF_SHARING_THREADS) {
        const int64_t blocks = nf_smaller(nf_ceil_div(tiles, PART_THREADS), max_cluster);
        t->mode = NF_MODE_CLUSTER;
        t->threads = nf_round_up(nf_ceil_div(tiles, blocks), warp);
        t->team = t->threads;
        t->lanes = nf_round_up(tiles, t->threads);
        if (t->axis == NF_R1 && t->size[NF_R0] == 1)
            t->step = t->lanes;
        return NF_OK;
    }
    t->mode = NF_MODE_PARTIAL;
    return NF_OK;
}

/* Cuts a group into even parts. */
static nf_status tile_parts(nf_gpu_device *device, const nf_pass *pass, int vector, tiling *t,
                            nf_gpu_launch *launch)
{
    NF_TRY(nf_use_general_kernel(device, NF_BODY_row_parts, vector, launch, &t->threads));
    const int64_t rounds = nf_ceil_div(tiles_in_group(t), t->threads);
    const bool is_wide = nf_element_bytes(pass->x.dtype) > 2;
    const int64_t held = nf_tiles_in_grid(device, pass, rounds);
    t->own_tiles =
        held ? held
             : nf_ceil_div(rounds, nf_ceil_div(rounds, only_measures_logits(pass) ? LOGIT_TILES
                                                       : is_wide                  ? 1
                                                                                  : PART_TILES));
    t->lanes = nf_ceil_div(rounds, t->own_tiles) * t->threads;
    return NF_OK;
}

/* In a long run, a block's tiles then lie together. Single values gain more from even tiles. */
static void cut_into_chunks(int64_t vectors, int64_t tiles, tiling *t)
{
    if (vectors == NF_VECTORS_PER_TILE(1) || t->axis != NF_R1 || t->step < MIN_CHUNKS * tiles)
        return;
    t->chunk_tiles = tiles;
    t->chunks = nf_ceil_div(t->step, tiles);
    t->step = t->chunks * tiles;
}

/* A pipe's blocks are all alike. */
static int64_t streaming_threads(const nf_gpu_device *device, const nf_pass *pass, int64_t vectors)
{
    const bool may_pipe = pass->statistic != NF_STAT_NONE && !pass->records_given &&
                          nf_pass_group_length(pass) * nf_element_bytes(pass->x.dtype) <=
                              nf_largest_piped_unit(device);
    return device->warp && vectors != NF_VECTORS_PER_TILE(1) && !may_pipe ? STREAMING_THREADS
                                                                          : PART_THREADS;
}

static nf_status tile_long_rows(const nf_queue *queue, const nf_pass *pass, bool given,
                                int64_t vectors, int64_t max_threads, tiling *t)
{
    const bool measures = pass->statistic != NF_STAT_NONE && !given;
    choose_step(vectors, measures && nf_gpu_device_of(queue)->warp, t);
    if (measures) {
        NF_TRY(choose_teams(queue, pass, max_threads, t));
        if (t->mode == NF_MODE_PARTIAL)
            cut_into_chunks(vectors, NF_CHUNK_TILES, t);
        return NF_OK;
    }
    if (is_transposed(pass)) {
        t->axis = NF_R0;
        t->step = nf_ceil_div(t->size[NF_R0], vectors);
    }
    t->is_turned = vectors == NF_VECTORS_PER_TILE(1) && t->axis == NF_R1 &&
                   t->step >= 2 * LONG_RUN_TILES && pass->y.stride[NF_R1] == 1 &&
                   nf_is_floating(pass->y.dtype);
    if (t->is_turned)
        t->step = nf_round_up(t->step, NF_SECTOR_VALUES);
    const int64_t threads = streaming_threads(nf_gpu_device_of(queue), pass, vectors);
    cut_into_chunks(vectors, threads, t);
    t->mode = given ? NF_MODE_GIVEN : NF_MODE_POINTWISE;
    t->team = 1;
    t->threads = nf_smaller(threads, max_threads);
    t->lanes = tiles_in_group(t);
    if (t->lanes > 8 * t->threads)
        t->lanes = nf_round_up(t->lanes, t->threads);
    return NF_OK;
}

static bool groups_share_big_operand(const nf_pass *pass)
{
    for (int i = 0; i < pass->operand_count; i++) {
        const int64_t *stride = pass->operands[i].stride;
        const int64_t values =
            (stride[NF_R0] ? pass->size[NF_R0] : 1) * (stride[NF_R1] ? pass->size[NF_R1] : 1);
        if (!nf_is_generated(pass->operands[i].dtype) && stride[NF_K2] == 0 &&
            pass->size[NF_K2] > 1 && values >= CACHED_OPERAND)
            return true;
    }
    return false;
}

/* L2 is asked for about what memory delivers while a block starts. Much more would be evicted
 * before it is used. */
static unsigned short groups_ahead(const nf_gpu_device *device, const nf_pass *pass,
                                   enum nf_mode mode)
{
    const int64_t bytes = nf_bytes_in_flight(device) * (mode == NF_MODE_CLUSTER ? 2 : 1);
    const int64_t group = nf_pass_group_length(pass) * nf_element_bytes(pass->x.dtype);
    return (unsigned short)nf_smaller(nf_ceil_div(bytes, group), USHRT_MAX);
}

/* Whether y's rows lie end to end. */
static bool has_dense_y(const nf_pass *pass)
{
    int64_t stride = nf_pass_group_length(pass);
    for (int axis = NF_K2; axis >= NF_K0; axis--) {
        if (pass->size[axis] > 1 && pass->y.stride[axis] != stride)
            return false;
        stride *= pass->size[axis];
    }
    return true;
}

/* Teams of single values that fill no sector write through shared memory. */
static void stage_small_teams(const nf_gpu_device *device, const nf_pass *pass, const tiling *t,
                              nf_gpu_launch *launch)
{
    if (!device->warp || t->mode != NF_MODE_RESIDENT || t->team > MAX_STAGED_TEAM ||
        !nf_pass_applies(pass) || t->axis != NF_R1 || pass->y.stride[NF_R1] != 1 ||
        (pass->size[NF_R0] > 1 && pass->y.stride[NF_R0] != pass->size[NF_R1]) ||
        !nf_is_floating(pass->y.dtype))
        return;
    const int64_t values = t->threads / t->team * nf_pass_group_length(pass);
    launch->argument.flags |= NF_FLAG_STAGED | (has_dense_y(pass) ? NF_FLAG_DENSE : 0);
    launch->shared_bytes = (nf_u32)(values * (int64_t)sizeof(float));
}

/* Lays the teams of all groups end to end over the grid. */
static nf_status lay_out_teams(const tiling *t, nf_gpu_launch *launch)
{
    const int64_t groups = positions(t, NF_K0) * positions(t, NF_K1) * positions(t, NF_K2);
    const int64_t tiles = nf_larger(t->lanes, tiles_in_group(t));
    if (groups > (NF_GPU_INDEX_LIMIT - t->threads) / tiles)
        return nf_fail(
            NF_ERROR_UNSUPPORTED,
            "%lld groups of %lld threads are more than the 2^31 threads that a GPU pass may have",
            (long long)groups, (long long)tiles);
    nf_launch *argument = &launch->argument;
    launch->threads = (nf_u32)t->threads;
    launch->blocks = (nf_u32)nf_ceil_div(groups * t->lanes, t->threads);
    argument->shape.rows.groups.value = (nf_u32)groups;
    argument->k1 = nf_divisor_of(positions(t, NF_K1));
    argument->k2 = nf_divisor_of(positions(t, NF_K2));
    argument->shape.rows.team = (nf_u32)t->team;
    argument->shape.rows.own_tiles = (unsigned short)t->own_tiles;
    argument->shape.rows.lanes = nf_divisor_of(t->lanes);
    argument->parts = nf_divisor_of(nf_ceil_div(t->lanes, t->threads));
    return NF_OK;
}

static void bind_tiles(const nf_pass *pass, const tiling *t, int64_t vectors, nf_launch *argument)
{
    int64_t length = t->size[t->axis], step = t->step;
    if (t->chunks) {
        argument->flags |= NF_FLAG_CHUNKS;
        length -= (t->chunks - 1) * t->chunk_tiles * vectors;
        step = t->chunk_tiles;
    } else if (is_transposed(pass)) {
        argument->flags |= NF_FLAG_RUNS;
        length -= (step - 1) * vectors;
        step = 1;
    }
    argument->step_axes = 1u << t->axis;
    argument->step = (nf_u32)step;
    argument->shape.rows.full = (nf_u32)(length / step);
    argument->shape.rows.rest = (nf_u32)(length % step);
}

/* Whether threads that work on no tile can leave, or in a staged block repeat its last row. */
static bool can_do_without_idle_threads(const nf_pass *pass, const tiling *t,
                                        const nf_launch *argument)
{
    if (t->mode != NF_MODE_RESIDENT && t->mode != NF_MODE_CLUSTER)
        return true;
    bool updates = pass->running_mean.data != NULL;
    for (const nf_pass_step *step = pass->steps; step < pass->steps + pass->step_count; step++)
        updates |=
            step->op == NF_OP_STORE && !nf_can_stage_store(pass, &pass->operands[step->operand]);
    return t->lanes == tiles_in_group(t) && !(updates && (argument->flags & NF_FLAG_STAGED));
}

static nf_u32 traits_of(const nf_pass *pass, const tiling *t, int vector, const nf_launch *argument)
{
    const int64_t starts[] = {positions(t, NF_K0), positions(t, NF_K1), 0, positions(t, NF_R0)};
    const nf_u32 vectors = NF_VECTORS_PER_TILE(vector), fewest = argument->shape.rows.full;
    const nf_u32 most = t->chunks || (is_transposed(pass) && t->step > 1)
                            ? vectors
                            : fewest + (argument->shape.rows.rest > 0);
    return nf_unit_traits(starts, NF_R0) | (t->is_interleaved ? NF_TRAIT_INTERLEAVED : 0) |
           (can_do_without_idle_threads(pass, t, argument)
                ? nf_depth_trait(vector, vectors, fewest, most)
                : 0);
}

/* Tiles along R1 hold at least 16 values, and no tiling takes twice as many as those. */
bool nf_is_surely_whole(const nf_queue *queue, const nf_pass *pass)
{
    const nf_gpu_device *device = nf_gpu_device_of(queue);
    const int64_t tiles = 2 * pass->size[NF_R0] * nf_ceil_div(pass->size[NF_R1], 16);
    nf_u32 blocks = 0;
    if (!device->has_clusters || only_measures_logits(pass) || nf_pass_groups(pass) > USHRT_MAX)
        return false;
    return tiles <= NF_SHARING_THREADS ||
           (device->driver->cluster_limit(queue, &blocks) == NF_OK &&
            tiles <= nf_smaller((int64_t)blocks * NF_SHARING_THREADS, most_in_cluster(pass)));
}

nf_status nf_shape_rows(const nf_queue *queue, const nf_pass *pass, bool given,
                        nf_gpu_launch *launch)
{
    nf_gpu_device *device = nf_gpu_device_of(queue);
    const bool is_joined = launch->argument.flags & NF_FLAG_JOINED;
    const int vector =
        is_joined ? nf_streaming_vector_length(pass, pass->size[NF_R1]) : vector_for(device, pass);
    const int64_t vectors = NF_VECTORS_PER_TILE(vector);
    tiling t = {.has_singles = vector == 1, .is_joined = is_joined};
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        t.size[axis] = axis == NF_R1 ? pass->size[axis] / vector : pass->size[axis];

    const bool is_short = vector > 1 && pass->statistic != NF_STAT_NONE && has_short_rows(&t);
    int64_t max_threads = 0;
    NF_TRY(nf_use_general_kernel(device, is_short ? NF_BODY_short_rows : NF_BODY_long_rows, vector,
                                 launch, &max_threads));
    if (pass->slot_count > 0)
        max_threads = nf_smaller(max_threads, NF_THREADS_WITH_SLOTS);
    if (is_short)
        tile_short_rows(device, pass, vectors, max_threads, &t);
    else
        NF_TRY(tile_long_rows(queue, pass, given, vectors, max_threads, &t));
    if (t.mode == NF_MODE_PARTIAL)
        NF_TRY(tile_parts(device, pass, vector, &t, launch));
    NF_TRY(lay_out_teams(&t, launch));

    nf_launch *argument = &launch->argument;
    argument->mode = t.mode;
    argument->shape.rows.inner = nf_divisor_of(positions(&t, NF_R1));
    argument->shape.rows.items = (nf_u32)tiles_in_group(&t);
    bind_tiles(pass, &t, vectors, argument);
    argument->flags |=
        (t.is_turned ? NF_FLAG_TURNED : 0) | (t.is_interleaved ? NF_FLAG_INTERLEAVED : 0);
    argument->shape.rows.groups_ahead =
        (unsigned short)(groups_ahead(device, pass, t.mode) / (is_short ? vectors : 1));
    if (t.mode == NF_MODE_CLUSTER) {
        launch->cluster = argument->parts.value;
    } else if (t.lanes % t.threads == 0 && groups_share_big_operand(pass)) {
        argument->flags |= NF_FLAG_ACROSS;
        argument->shape.rows.groups = nf_divisor_of(argument->shape.rows.groups.value);
    }
    const bool in_squads = device->warp && t.mode != NF_MODE_PARTIAL && !t.is_interleaved;
    const int64_t line = in_squads ? device->warp : t.threads * (is_short ? vectors : 1);
    launch->shared_bytes = (nf_u32)(NF_SHARED_PER_ROW * line * (int64_t)sizeof(float));
    if (nf_has_rotation(pass->statistic, pass->steps, pass->steps_before))
        launch->shared_bytes = (nf_u32)(t.threads * vectors * vector * (int64_t)sizeof(float));
    else if (vector == 1)
        stage_small_teams(device, pass, &t, launch);
    launch->traits = traits_of(pass, &t, vector, argument);
    return NF_OK;
}

nf_status nf_shape_merge(nf_gpu_device *device, const nf_pass *pass, int64_t parts,
                         nf_gpu_launch *launch)
{
    if (parts >= NF_GPU_INDEX_LIMIT)
        return nf_fail(NF_ERROR_UNSUPPORTED, "a GPU merges fewer than 2^31 parts, not %lld",
                       (long long)parts);
    tiling t = {.size = {pass->size[NF_K0], pass->size[NF_K1], pass->size[NF_K2]}, .axis = NF_R0};
    NF_TRY(nf_use_general_kernel(device, NF_BODY_merge, 1, launch, &t.threads));
    t.lanes = t.team = nf_smaller(nf_ceil_power_of_two(nf_ceil_div(parts, MERGE_LOADS)), t.threads);
    launch->argument.shape.rows.items = (nf_u32)parts;
    launch->shared_bytes = (nf_u32)(t.threads * (int64_t)sizeof(nf_stats));
    return lay_out_teams(&t, launch);
}
