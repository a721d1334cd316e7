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
    /* Of single values, whole warps: one that reads two rows touches twice the partial sectors. */
    SINGLE_LANES = 64,
    /* From this many vectors in a row, half as many lanes let a block take whole columns. */
    WIDE_ROW = 128,
    /* Along a run, the threads of a position read at least a cache line together. */
    LINE_BYTES = 128,
    ODD_RUN_THREADS = 8,
    /* An axis of this many vectors is as good to walk along as any longer one. */
    LONG_AXIS = 64,

    /* Threads in a block of several teams, and the squads that teams of over a warp are made of. */
    PACKED_THREADS = 256,
    SQUAD = 16,
    /* Interleaved teams in a block: a warp's, or for long groups enough for a sector. */
    USUAL_SPACING = 32,
    LEAST_SPACING = 16,
    MOST_SPACING = 128,
    /* Groups that a team takes in turn if that saves only reading the operands again. */
    TEAM_TRIPS = 8,
    /* Fewer than this many stops don't pay for folding a thread's sums, even on an idle device. */
    FEWEST_STOPS = 4,
};

static int64_t clamp(int64_t n, int64_t low, int64_t high)
{
    return nf_smaller(nf_larger(n, low), high);
}

/* Candidates ----------------------------------------------------------------------------------- */

/* The threads that share a position of a walk along R1, if it is long enough for them. */
static int64_t threads_of_line(const nf_back_pass *back)
{
    const int64_t line = LINE_BYTES / (back->vector * nf_element_bytes(back->pass.forward.x.dtype));
    return clamp(nf_vectors_along(back, NF_R1) / NF_BACK_VECTORS(back->vector), 1, line);
}

/* A long chain takes half tiles, since whole ones would spill registers. The limits were measured
 * on an H200. Along a walk, most operands and sums take only a vector. */
static int depth_of_tiles(const nf_back_pass *back, bool across)
{
    const nf_pass *pass = &back->pass.forward;
    const int most = across ? (back->vector == 8 ? 6 : 5) : (back->vector == 4 ? 6 : 8);
    const bool halves = nf_live_tiles(pass) > most &&
                        !nf_has_rotation(pass->statistic, pass->steps, pass->steps_before);
    return NF_BACK_VECTORS(back->vector) / (halves ? 2 : 1);
}

/* Tiles of single values across one run have room for just the depth that their trait allows, so
 * there are sizes between a half and a whole. This is the largest that doesn't spill. */
static int depth_of_singles(const nf_pass *pass)
{
    enum { WHOLE = NF_BACK_VECTORS(1), LIVE_VALUES = 5 * WHOLE, GRADE = 3 };
    const int fitting = LIVE_VALUES / (int)nf_larger(nf_live_tiles(pass), 1);
    return (int)clamp(WHOLE - nf_round_up(nf_larger(WHOLE - fitting, 0), GRADE), WHOLE / 2, WHOLE);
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
    walk.depth = depth_of_tiles(back, false);
    walk.team = nf_walk_items(&walk);
    return walk;
}

/* Tiles step along R1, unless that leaves many more vectors idle than R0 does. */
static nf_walk tile_groups(const nf_back_pass *back, nf_walk walk, int depth, int64_t max_team)
{
    int64_t *positions = walk.positions;
    walk.depth = depth;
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

/* Whole tiles are better than a second walk, even if they spill. */
static nf_walk walk_across(const nf_back_pass *back, int axis, int64_t max_team)
{
    const nf_walk walk = walk_along(back, axis);
    const nf_pass *pass = &back->pass.forward;
    nf_walk usual = tile_groups(back, walk, depth_of_tiles(back, true), max_team);
    /* A team of over a warp needs barriers. */
    if (back->vector == 1 && (pass->size[NF_R0] == 1 || pass->size[NF_R1] == 1) &&
        (back->interleaves || usual.team > back->device->warp))
        usual =
            tile_groups(back, walk, (int)nf_larger(depth_of_singles(pass), usual.depth), max_team);
    const nf_walk whole = tile_groups(back, walk, NF_BACK_VECTORS(back->vector), max_team);
    return whole.resident && !usual.resident ? whole : usual;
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
    if (back->interleaves && axis == NF_K2)
        return nf_smaller(pass->size[axis] / USUAL_SPACING, LONG_AXIS);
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

/* As in a norm over the channels of planes: each value of a row has a group of its own. */
static bool has_wide_rows_of_groups(const nf_back_pass *back)
{
    return back->width == 1 && back->vector > 1 && !back->pass.groups_span_samples &&
           nf_vectors_along(back, NF_R1) >= WIDE_ROW;
}

static int64_t fewest_values(const nf_back_pass *back, bool streams)
{
    const nf_pass *pass = &back->pass.forward;
    if (streams)
        return pass->operand_count < MANY_OPERANDS && back->vector > 1 ? STREAMED_VALUES
                                                                       : MAX_WALK_VALUES / 2;
    /* Single values and plain columns gain more from having many threads side by side. */
    const bool needs_threads =
        back->vector == 1 || (back->width == 1 && !has_wide_rows_of_groups(back));
    return pass->statistic == NF_STAT_NONE || needs_threads ? WALK_VALUES : GROUP_WALK_VALUES;
}

static int64_t blocks_in_round(const nf_back_pass *back, const nf_walk *walk)
{
    return back->device->base.info.compute_units * (NF_BACK_OCCUPANCY / walk->threads);
}

/* The positions along the axis on which adjacent threads lie, where the walk goes down rows. */
static int64_t row_positions(const nf_back_pass *back, const nf_walk *walk)
{
    return walk->positions[back->interleaves ? NF_K2 : NF_R1];
}

/* Where a few rounds of blocks take the whole walk, the last would leave much of the device idle.
 * Only the strips of a row are counted, since the other axes may be the batch. */
static void fill_rounds(const nf_back_pass *back, int64_t stops, nf_walk *walk)
{
    const int64_t round = blocks_in_round(back, walk);
    const int64_t strips = nf_ceil_div(row_positions(back, walk), walk->span);
    const int64_t blocks = strips * walk->parts;
    if (2 * blocks > round && blocks < MANY_ROUNDS * round)
        walk->parts = nf_smaller(nf_round_up(blocks, round) / strips, stops);
}

/* The same for a walk that may depend on the batch: it takes the fewest further parts that leave
 * less than a tenth of the device idle, or else the number that leaves least. */
static void fill_device(const nf_back_pass *back, int64_t stops, nf_walk *walk)
{
    const int64_t round = blocks_in_round(back, walk), fewest = walk->parts;
    const int64_t strips = nf_ceil_div(nf_walk_positions(walk), walk->span);
    double best = 0.0;
    for (int64_t rounds = nf_ceil_div(strips * fewest, round); rounds <= MANY_ROUNDS && best < 0.9;
         rounds++) {
        const int64_t parts =
            nf_larger(nf_smaller(rounds * round / strips, stops / FEWEST_STOPS), fewest);
        const double busy = (double)(strips * parts) / (double)nf_round_up(strips * parts, round);
        walk->parts = busy > best ? parts : walk->parts;
        best = fmax(busy, best);
    }
}

static void lay_out_along(const nf_back_pass *back, unsigned operands, bool is_any_order,
                          int64_t threads, nf_walk *walk)
{
    const nf_pass *pass = &back->pass.forward;
    const int64_t vector = back->vector, length = walk->length;
    const bool streams = pass->statistic == NF_STAT_NONE && !sums_any(back, operands, 0);
    const int64_t fewest = fewest_values(back, streams) / vector;
    const int64_t most = streams ? fewest : nf_smaller(MAX_WALK_VALUES / vector, MAX_STOPS);
    if (walk->axis == NF_R1) {
        /* Too few threads to a run of single values would write small pieces of many sectors. */
        const int64_t one_tile_each = nf_ceil_power_of_two(nf_ceil_div(length, walk->depth));
        const int64_t busy = nf_larger(
            threads_of_line(back), vector == 1 ? nf_smaller(one_tile_each, ODD_RUN_THREADS) : 1);
        walk->lanes = 1;
        walk->height = nf_smaller(nf_floor_power_of_two(nf_larger(
                                      length / (vector == 1 ? STREAMED_VALUES : fewest), busy)),
                                  threads);
    } else {
        const int64_t row = row_positions(back, walk);
        const int64_t lanes = STRIP_LANES / (has_wide_rows_of_groups(back) ? 2 : 1);
        walk->lanes = nf_smaller(nf_ceil_div(row, nf_larger(row / lanes, 1)), threads);
        if (vector == 1 && row >= 2 * SINGLE_LANES)
            walk->lanes = nf_smaller(SINGLE_LANES, threads);
        /* The height divides the block's, so that no line of threads is left over. */
        const int64_t lines = threads / walk->lanes;
        walk->height = lines / nf_larger(lines / nf_ceil_div(length, fewest), 1);
    }
    const int64_t stops = nf_ceil_div(length, walk->height);
    walk->threads = threads;
    walk->span = threads / (walk->lanes * walk->height) * walk->lanes;
    walk->parts = nf_ceil_div(stops, clamp(nf_ceil_div(stops, WALK_PARTS), fewest, most));
    (is_any_order ? fill_device : fill_rounds)(back, stops, walk);
}

/* Teams stand side by side until they fill a strip, if the walk passes over an inner kept axis. So
 * many stand above each other as leave each several trips. */
static void stack_teams(const nf_back_pass *back, int64_t max_threads, nf_walk *walk)
{
    const int64_t packed = nf_smaller(PACKED_THREADS, max_threads);
    const int64_t teams = nf_floor_power_of_two(packed / walk->team);
    int64_t inner = 1;
    for (int axis = walk->axis + 1; axis <= NF_K2; axis++)
        inner *= back->pass.forward.size[axis];
    const int64_t abreast =
        nf_floor_power_of_two(nf_smaller(nf_smaller(inner, teams), STRIP_LANES / walk->team));
    walk->threads = teams * walk->team;
    walk->lanes = abreast * walk->team;
    const int64_t useful = nf_larger(walk->length / TEAM_TRIPS, STRIP_LANES / walk->lanes);
    walk->height =
        nf_floor_power_of_two(nf_smaller(nf_smaller(teams / abreast, useful), walk->length));
}

/* Adjacent teams have adjacent groups: they stand above each other if the walk goes along K2, and
 * else side by side. Of a group that is not resident, a block has a few tiles. */
static void interleave_teams(int64_t max_threads, nf_walk *walk)
{
    const int64_t packed = nf_smaller(PACKED_THREADS, max_threads);
    const int64_t team = walk->resident ? walk->team : nf_larger(packed / USUAL_SPACING, 1);
    const int64_t wanted = clamp(packed / team, USUAL_SPACING, MOST_SPACING);
    const int64_t teams = nf_floor_power_of_two(nf_smaller(wanted, max_threads / team));
    const int64_t adjacent = nf_smaller(teams, USUAL_SPACING);
    const bool goes_along = walk->axis == NF_K2 && walk->length > 1;
    walk->threads = teams * team;
    walk->spacing = team > 1 ? teams : 0;
    walk->lanes = goes_along ? team : adjacent * team;
    const int64_t stacked = nf_floor_power_of_two(
        nf_smaller(teams / adjacent, walk->length / (goes_along ? adjacent : 1) / TEAM_TRIPS));
    walk->height = goes_along ? adjacent * stacked : stacked;
}

/* Where every position has sums of its own, as under LayerNorm, a part's are as large as a few
 * groups. So there are only the parts that fill the device, and fewer if the walk is short. */
static void lay_out_across(const nf_back_pass *back, unsigned operands, bool is_any_order,
                           int64_t max_threads, nf_walk *walk)
{
    if (back->interleaves) {
        interleave_teams(max_threads, walk);
    } else if (walk->resident) {
        stack_teams(back, max_threads, walk);
    } else {
        walk->lanes = walk->threads = nf_smaller(PACKED_THREADS, max_threads);
        walk->height = 1;
    }
    walk->span = walk->threads / walk->height;

    const int64_t blocks = blocks_in_round(back, walk);
    const int64_t filling = nf_larger(blocks / nf_ceil_div(walk->team, walk->span), 1);
    const int64_t stops = nf_ceil_div(walk->length, walk->height);
    int64_t trips = nf_ceil_div(stops, filling);
    if (!sums_any(back, operands, 0)) {
        trips = nf_ceil_div(stops * nf_ceil_div(nf_walk_positions(walk), walk->span), blocks);
        if (trips > TEAM_TRIPS) {
            walk->parts = nf_ceil_div(stops, TEAM_TRIPS);
            fill_device(back, stops, walk);
            return;
        }
    } else if (is_any_order) {
        walk->parts = nf_ceil_div(stops, MAX_STOPS);
        fill_device(back, stops, walk);
        trips = nf_ceil_div(stops, walk->parts);
    } else if (sums_any(back, operands, 1U << NF_R1)) {
        const int64_t groups = nf_smaller((int64_t)sqrt((double)walk->length), PLENTY);
        /* A block of interleaved teams has a multiprocessor to itself, which idles while it folds.
         */
        const int64_t fewest = back->interleaves ? TEAM_TRIPS * 3 / 2 : TEAM_TRIPS;
        trips = clamp(trips, nf_larger(nf_ceil_div(groups, walk->height), fewest), MAX_STOPS);
    } else {
        trips = clamp(trips, FEWEST_STOPS, TEAM_TRIPS);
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
        consider_axes(c, NF_K0, back->width ? NF_R0 : NF_R1, false, 0);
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
    if (back->interleaves)
        max_team /= LEAST_SPACING;
    const nf_walk staying = walk_across(back, NF_PASS_AXES, max_team);
    if (!staying.resident)
        consider_axes(c, NF_R0, NF_R1, false, 0);
    if (back->interleaves && !staying.resident) {
        consider_axes(c, NF_K2, NF_K2, true, max_team);
    } else if (staying.resident || c->operands) {
        consider_axes(c, NF_K0, NF_K2, true, max_team);
        consider(c, staying);
    }
    return NF_OK;
}

nf_status nf_choose_walk(const nf_back_pass *back, unsigned operands, nf_walk *walk)
{
    choice c = {back, operands & ~NF_GROUP_SUMS, INFINITY, walk};
    NF_TRY(consider_walks(&c));
    if (c.cost < INFINITY) {
        int64_t threads = 0;
        NF_TRY(load_general(back, walk->across, &walk->kernel, &threads));
        (walk->across ? lay_out_across : lay_out_along)(
            back, c.operands, nf_is_any_order_allowed(&back->pass, operands), threads, walk);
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
