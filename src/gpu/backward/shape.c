/* The shapes of backward launches: along which axis threads walk, and how blocks share the work. */
#include "gpu/backward/plan.h"

#include <math.h>

enum {
    /* A partial sum of this many values costs too little traffic to prefer another walk for. */
    PLENTY = 32,
    /* A thread's running sum takes no more terms, for accuracy. */
    MAX_STOPS = 256,

    /* Values for each thread of a walk: enough to pay for its folds, and in groups its records. */
    WALK_VALUES = 128,
    GROUP_WALK_VALUES = 256,
    /* A long walk is cut into this many parts before its threads take more, and more again when
     * they have the most. With a batch of 8, that is two rounds of blocks on an H100. */
    WALK_PARTS = 64,
    MAX_WALK_VALUES = 512,
    /* Values for each thread of a walk that sums nothing. Short blocks end evenly. */
    STREAMED_VALUES = 64,
    /* With this many operands a thread is slow to start, and takes more values. */
    MANY_OPERANDS = 4,
    /* From this many rounds of blocks, a short last one costs little. */
    MANY_ROUNDS = 6,
    /* Threads side by side, where the walk goes down rows. */
    STRIP_LANES = 32,
    /* Along a run, the threads of a position read at least a cache line together. */
    LINE_BYTES = 128,
    /* An axis of this many vectors is as good to walk along as any longer one. */
    LONG_AXIS = 64,

    /* Threads in a block of several teams, and the squads that teams of over a warp are made of. */
    PACKED_THREADS = 256,
    SQUAD = 16,
    /* Groups that a team takes in turn if that saves only reading the operands again. */
    TEAM_TRIPS = 8,
};

static int64_t floor_power_of_two(int64_t n)
{
    int64_t power = 1;
    while (2 * power <= n)
        power *= 2;
    return power;
}

static int64_t clamp(int64_t n, int64_t low, int64_t high)
{
    return nf_smaller(nf_larger(n, low), high);
}

/* Columns -------------------------------------------------------------------------------------- */

enum { MAX_VIEWS = 3 + 2 * NF_PASS_MAX_OPERANDS };

/* The views that tiles touch. */
static int list_views(nf_backward_pass *pass, nf_view **views)
{
    int count = 0;
    views[count++] = &pass->forward.x;
    views[count++] = &pass->forward.y;
    if (pass->dx.view.data)
        views[count++] = &pass->dx.view;
    for (int i = 0; i < pass->forward.operand_count; i++) {
        views[count++] = &pass->forward.operands[i];
        if (pass->gradients[i].view.data)
            views[count++] = &pass->gradients[i].view;
    }
    return count;
}

/* Makes K2 and R1 one run along R1, if they are one in every view. */
static bool flatten_columns(nf_backward_pass *pass)
{
    int64_t *size = pass->forward.size;
    nf_view *views[MAX_VIEWS];
    const int count = list_views(pass, views);
    bool flat = size[NF_K2] * size[NF_R1] < NF_GPU_INDEX_LIMIT;
    for (int i = 0; i < count; i++)
        flat = flat && nf_is_one_run(&pass->forward, views[i]);
    if (!flat)
        return false;
    for (int i = 0; i < count; i++) {
        if (size[NF_R1] == 1)
            views[i]->stride[NF_R1] = views[i]->stride[NF_K2];
        views[i]->stride[NF_K2] = 0;
    }
    size[NF_R1] *= size[NF_K2];
    size[NF_K2] = 1;
    return true;
}

/* Short columns do better as rows of single values, which a few threads hold and read once. A warp
 * then still has whole sectors. The gradient of an operand for each group they could not sum. */
static bool has_short_columns(const nf_pass *pass)
{
    enum { WARP_VALUES = 32 * NF_BACK_VECTORS(1), SECTOR_BYTES = 32 };
    bool is_short = pass->size[NF_R1] == 1 && pass->size[NF_R0] * SECTOR_BYTES <=
                                                  WARP_VALUES * nf_element_bytes(pass->x.dtype);
    for (int i = 0; i < pass->operand_count; i++)
        is_short = is_short &&
                   (pass->operands[i].stride[NF_R0] != 0 || pass->operands[i].stride[NF_K2] == 0);
    return is_short;
}

/* As nf_writes_words() tells of a forward pass. A gradient that is summed in a batch is written
 * whole for one sample, so operands count only where no sum's order depends on the answer. */
static bool writes_words(const nf_backward_pass *pass)
{
    bool writes = false, sums = pass->forward.statistic != NF_STAT_NONE;
    for (int i = 0; i < pass->forward.operand_count; i++) {
        const nf_view *view = &pass->gradients[i].view;
        writes |= view->data && view->dtype == NF_F32;
        sums |= view->data && nf_summed_axes(&pass->forward, view);
    }
    return (pass->dx.view.data && pass->dx.view.dtype == NF_F32) || (writes && !sums);
}

void nf_view_backward(nf_gpu_device *device, const nf_backward_pass *pass, nf_back_pass *back)
{
    const nf_pass *forward = &pass->forward;
    back->pass = *pass;
    back->device = device;
    const bool columns = forward->geometry == NF_GEOMETRY_COLUMNS &&
                         forward->statistic != NF_STAT_NONE && !has_short_columns(forward) &&
                         flatten_columns(&back->pass);
    back->width = columns ? forward->size[NF_R1] : 0;
    back->vector = nf_vector_length(forward, back->pass.forward.size[NF_R1]);
    if (back->vector == 8 && writes_words(pass))
        back->vector = 4;
}

/* Candidates ----------------------------------------------------------------------------------- */

/* The threads that share a position of a walk along R1, if it is long enough for them. */
static int64_t threads_of_line(const nf_back_pass *back)
{
    const int64_t line = LINE_BYTES / (back->vector * nf_element_bytes(back->pass.forward.x.dtype));
    return clamp(nf_vectors_along(back, NF_R1) / NF_BACK_VECTORS(back->vector), 1, line);
}

/* An `axis` of NF_PASS_AXES is none. */
static nf_walk walk_along(const nf_back_pass *back, int axis)
{
    nf_walk walk = {.axis = axis % NF_PASS_AXES, .length = 1};
    for (int other = 0; other < NF_PASS_AXES; other++)
        walk.positions[other] = other == axis ? 1 : nf_vectors_along(back, other);
    if (axis != NF_PASS_AXES)
        walk.length = nf_vectors_along(back, axis);
    walk.tile_axis = walk.axis;
    walk.team = nf_walk_items(&walk);
    return walk;
}

/* Tiles step along R1, unless that leaves many more vectors idle than R0 does. */
static nf_walk walk_across(const nf_back_pass *back, int axis, int64_t max_team)
{
    nf_walk walk = walk_along(back, axis);
    int64_t *positions = walk.positions;
    const int64_t depth = NF_BACK_VECTORS(back->vector);
    const int64_t down = nf_ceil_div(positions[NF_R0], depth) * positions[NF_R1];
    const int64_t along = nf_ceil_div(positions[NF_R1], depth) * positions[NF_R0];
    walk.across = true;
    walk.tile_axis = 5 * down < 4 * along ? NF_R0 : NF_R1;
    positions[walk.tile_axis] = nf_ceil_div(positions[walk.tile_axis], depth);

    /* See nf_team for the widths that can reduce. */
    const int64_t items = nf_walk_items(&walk), warp = back->device->warp;
    const int64_t team = !warp || items <= warp
                             ? nf_ceil_power_of_two(items)
                             : nf_round_up(items, items <= 4 * warp ? SQUAD : warp);
    walk.resident = team <= max_team;
    walk.team = walk.resident ? team : items;
    if (walk.resident && items == positions[walk.tile_axis])
        positions[walk.tile_axis] = nf_smaller(team, nf_vectors_along(back, walk.tile_axis));
    return walk;
}

int64_t nf_values_in_partial(const nf_back_pass *back, const nf_walk *walk, unsigned summed)
{
    const int64_t vector = summed >> NF_R1 & 1 ? back->vector : 1;
    if (!nf_walk_keeps(walk, summed))
        return vector;
    const bool along_run = walk->resident && (summed >> NF_R1 & 1);
    return nf_smaller(along_run ? back->pass.forward.size[NF_R1] : walk->length * vector, PLENTY);
}

typedef struct choice {
    const nf_back_pass *back;
    unsigned operands;
    double cost;
    nf_walk *best;
} choice;

/* The cost is the partial sums for each value. The earlier of two equal walks stays. */
static void consider(choice *c, nf_walk walk)
{
    if (nf_walk_positions(&walk) >= NF_GPU_INDEX_LIMIT - NF_ROWS_THREADS)
        return;
    double cost = 0.0;
    for (unsigned rest = c->operands; rest; rest &= rest - 1) {
        const unsigned summed = nf_operand_sum(c->back, __builtin_ctz(rest));
        cost += summed ? 1.0 / (double)nf_values_in_partial(c->back, &walk, summed) : 0.0;
    }
    if (cost < c->cost) {
        c->cost = cost;
        *c->best = walk;
    }
}

/* The values that a thread could take along an axis, up to as many as it needs. Along a run it
 * shares them with others. */
static int64_t reach_along(const nf_back_pass *back, int axis)
{
    const nf_pass *pass = &back->pass.forward;
    if (pass->statistic == NF_STAT_NONE || axis <= NF_K2)
        return nf_smaller(nf_vectors_along(back, axis), LONG_AXIS);
    const int64_t sharing = axis == NF_R1 ? threads_of_line(back) : 1;
    return nf_smaller(nf_vectors_along(back, axis) * back->vector / sharing, GROUP_WALK_VALUES);
}

/* The axes from `first` to `last`: the longer ones first, and among long ones the inner. */
static void consider_axes(choice *c, int first, int last, bool across, int64_t max_team)
{
    for (unsigned left = (2U << last) - (1U << first); left;) {
        int axis = first;
        while (!(left >> axis & 1))
            axis++;
        for (int other = axis + 1; other <= last; other++) {
            if ((left >> other & 1) && reach_along(c->back, other) >= reach_along(c->back, axis))
                axis = other;
        }
        left &= ~(1U << axis);
        consider(c, across ? walk_across(c->back, axis, max_team) : walk_along(c->back, axis));
    }
}

/* Blocks --------------------------------------------------------------------------------------- */

/* Whether any of the operands' gradients is summed, and varies along all axes in `kept`. */
static bool sums_any(const nf_back_pass *back, unsigned operands, unsigned kept)
{
    for (; operands; operands &= operands - 1) {
        const unsigned summed = nf_operand_sum(back, __builtin_ctz(operands));
        if (summed && !(summed & kept))
            return true;
    }
    return false;
}

static int64_t fewest_values(const nf_back_pass *back, bool streams)
{
    const nf_pass *pass = &back->pass.forward;
    if (streams)
        return pass->operand_count < MANY_OPERANDS && back->vector > 1 ? STREAMED_VALUES
                                                                       : MAX_WALK_VALUES / 2;
    /* Single values and plain columns gain more from having many threads side by side. */
    const bool needs_threads = back->vector == 1 || back->width == 1;
    return pass->statistic == NF_STAT_NONE || needs_threads ? WALK_VALUES : GROUP_WALK_VALUES;
}

/* Where a few rounds of blocks take the whole walk, the last would leave much of the device idle.
 * Only the strips along R1 are counted, since the other axes may be the batch. */
static void fill_rounds(const nf_back_pass *back, int64_t stops, nf_walk *walk)
{
    const int64_t round =
        back->device->base.info.compute_units * (NF_BACK_OCCUPANCY / walk->threads);
    const int64_t strips = nf_ceil_div(walk->positions[NF_R1], walk->span);
    const int64_t blocks = strips * walk->parts;
    if (2 * blocks > round && blocks < MANY_ROUNDS * round)
        walk->parts = nf_smaller(nf_round_up(blocks, round) / strips, stops);
}

static void lay_out_along(const nf_back_pass *back, unsigned operands, int64_t threads,
                          nf_walk *walk)
{
    const nf_pass *pass = &back->pass.forward;
    const int64_t vector = back->vector, length = walk->length;
    const bool streams = pass->statistic == NF_STAT_NONE && !sums_any(back, operands, 0);
    const int64_t fewest = fewest_values(back, streams) / vector;
    const int64_t most = streams ? fewest : nf_smaller(MAX_WALK_VALUES / vector, MAX_STOPS);
    if (walk->axis == NF_R1) {
        const int64_t busy = threads_of_line(back);
        walk->lanes = 1;
        walk->height = nf_smaller(
            floor_power_of_two(nf_larger(length / (vector == 1 ? STREAMED_VALUES : fewest), busy)),
            threads);
    } else {
        const int64_t row = walk->positions[NF_R1];
        walk->lanes = nf_smaller(nf_ceil_div(row, nf_larger(row / STRIP_LANES, 1)), threads);
        /* The height divides the block's, so that no line of threads is left over. */
        const int64_t lines = threads / walk->lanes;
        walk->height = lines / nf_larger(lines / nf_ceil_div(length, fewest), 1);
    }
    const int64_t stops = nf_ceil_div(length, walk->height);
    walk->threads = threads;
    walk->span = threads / (walk->lanes * walk->height) * walk->lanes;
    walk->parts = nf_ceil_div(stops, clamp(nf_ceil_div(stops, WALK_PARTS), fewest, most));
    fill_rounds(back, stops, walk);
}

/* Teams stand side by side until they fill a strip, if the walk passes over an inner kept axis. */
static void stack_teams(const nf_back_pass *back, int64_t max_threads, nf_walk *walk)
{
    const int64_t packed = nf_smaller(PACKED_THREADS, max_threads);
    const int64_t teams = floor_power_of_two(packed / walk->team);
    int64_t inner = 1;
    for (int axis = walk->axis + 1; axis <= NF_K2; axis++)
        inner *= back->pass.forward.size[axis];
    const int64_t abreast =
        floor_power_of_two(nf_smaller(nf_smaller(inner, teams), STRIP_LANES / walk->team));
    walk->threads = teams * walk->team;
    walk->lanes = abreast * walk->team;
    walk->height = floor_power_of_two(nf_smaller(teams / abreast, walk->length));
}

/* Where every position has sums of its own, as under LayerNorm, a part's are as large as a few
 * groups. So there are only the parts that fill the device, and fewer if the walk is short. */
static void lay_out_across(const nf_back_pass *back, unsigned operands, int64_t max_threads,
                           nf_walk *walk)
{
    if (walk->resident) {
        stack_teams(back, max_threads, walk);
    } else {
        walk->lanes = walk->threads = nf_smaller(PACKED_THREADS, max_threads);
        walk->height = 1;
    }
    walk->span = walk->threads / walk->height;

    const int64_t blocks =
        back->device->base.info.compute_units * (NF_BACK_OCCUPANCY / walk->threads);
    const int64_t filling = nf_larger(blocks / nf_ceil_div(walk->team, walk->threads), 1);
    const int64_t stops = nf_ceil_div(walk->length, walk->height);
    int64_t trips = nf_ceil_div(stops, filling);
    if (sums_any(back, operands, 1U << NF_R1)) {
        const int64_t groups = nf_smaller((int64_t)sqrt((double)walk->length), PLENTY);
        trips = clamp(trips, nf_ceil_div(groups, walk->height), MAX_STOPS);
    } else {
        /* Without sums there is no order to keep, so the other axes can fill the device. */
        if (!sums_any(back, operands, 0))
            trips = nf_ceil_div(stops * nf_ceil_div(nf_walk_positions(walk), walk->span), blocks);
        trips = nf_smaller(trips, TEAM_TRIPS);
    }
    walk->parts = nf_ceil_div(stops, trips);
}

static nf_status load_general(const nf_back_pass *back, bool across, nf_kernel *kernel,
                              int64_t *max_threads)
{
    const nf_u32 mode =
        (across ? NF_MODE_ROWS : NF_MODE_WALK) | (nf_is_long(&back->pass) ? NF_MODE_LONG : 0);
    nf_kernel found = NF_KERNEL_back_merge;
    while (nf_kernels[found].vector != back->vector || nf_kernels[found].mode != mode)
        found++;
    nf_u32 limit = 0;
    NF_TRY(back->device->driver->load_kernel(back->device, found, &limit));
    *kernel = found;
    *max_threads = limit;
    return NF_OK;
}

static nf_status consider_walks(choice *c)
{
    const nf_back_pass *back = c->back;
    if (back->pass.forward.statistic == NF_STAT_NONE) {
        consider_axes(c, NF_K0, NF_R1, false, 0);
        return NF_OK;
    }
    if (back->width) {
        consider_axes(c, NF_R0, NF_R0, false, 0);
        return NF_OK;
    }
    nf_kernel kernel = 0;
    int64_t max_team = 0;
    if (walk_across(back, NF_PASS_AXES, NF_ROWS_THREADS).resident)
        NF_TRY(load_general(back, true, &kernel, &max_team));
    const nf_walk staying = walk_across(back, NF_PASS_AXES, max_team);
    if (!staying.resident)
        consider_axes(c, NF_R0, NF_R1, false, 0);
    if (staying.resident || c->operands) {
        consider_axes(c, NF_K0, NF_K2, true, max_team);
        consider(c, staying);
    }
    return NF_OK;
}

nf_status nf_choose_walk(const nf_back_pass *back, unsigned operands, nf_walk *walk)
{
    choice c = {back, operands, INFINITY, walk};
    NF_TRY(consider_walks(&c));
    if (c.cost < INFINITY) {
        int64_t threads = 0;
        NF_TRY(load_general(back, walk->across, &walk->kernel, &threads));
        (walk->across ? lay_out_across : lay_out_along)(back, operands, threads, walk);
        const int64_t strips = nf_ceil_div(nf_walk_positions(walk), walk->span);
        if (walk->parts * nf_larger(strips, walk->height) < NF_GPU_INDEX_LIMIT)
            return NF_OK;
    }
    return nf_fail(NF_ERROR_UNSUPPORTED,
                   "%lld groups of %lld values need more than the 2^31 positions or blocks that a "
                   "GPU's backward pass may have",
                   (long long)nf_pass_groups(&back->pass.forward),
                   (long long)nf_pass_group_length(&back->pass.forward));
}
