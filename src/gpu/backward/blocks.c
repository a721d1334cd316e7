/* How blocks share the work of a walk. */
#include "gpu/backward/plan.h"

#include <math.h>

enum {
    /* A thread's running sum takes no more terms, for accuracy. */
    MAX_STOPS = 256,

    /* Values for each thread of a walk that has no groups: enough to pay for its folds. */
    WALK_VALUES = 128,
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
    /* Threads that share a position of a walk along single values, if the run fills their tiles. */
    ODD_RUN_THREADS = 8,
    /* A stage pays for the teams that write the smallest pieces, and for rows that one warp takes
     * in several trips. */
    WIDEST_STAGED_TEAM = 4,
    LONGEST_STAGED_ROW = 4096,

    /* Threads in a block of several teams, and the most teams that are interleaved. */
    PACKED_THREADS = 256,
    MOST_SPACING = 128,
    /* Groups that a team takes in turn if that saves only reading the operands again. */
    TEAM_TRIPS = 8,
    /* Fewer than this many stops don't pay for folding a thread's sums, even on an idle device. */
    FEWEST_STOPS = 4,
};

/* Such a device has all that a stage takes. */
static bool can_stage(const nf_back_pass *back)
{
    return back->vector == 1 && back->device->ring_block_bytes > 0;
}

int64_t nf_threads_of_line(const nf_back_pass *back)
{
    enum { LINE_BYTES = 128 };
    const int64_t line = LINE_BYTES / (back->vector * nf_element_bytes(back->pass.forward.x.dtype));
    return nf_within(nf_vectors_along(back, NF_R1) / NF_BACK_VECTORS(back->vector), 1, line);
}

/* Whether any of the operands' gradients is summed by more than a team, and varies along all axes
 * in `kept`. */
static bool sums_any(const nf_back_pass *back, const nf_walk *walk, unsigned operands,
                     unsigned kept)
{
    for (; operands; operands &= operands - 1) {
        const unsigned summed = nf_operand_sum(back, __builtin_ctz(operands));
        if (summed && !(summed & kept) && !nf_teams_sum(walk, summed))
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
    return pass->statistic == NF_STAT_NONE || needs_threads ? WALK_VALUES : NF_GROUP_WALK_VALUES;
}

/* A cluster's blocks must lie in one part of the chip, and so leave multiprocessors unused: up to
 * an eighth of them, or for an awkward number of blocks a quarter. */
static int64_t blocks_in_round(const nf_back_pass *back, const nf_walk *walk)
{
    const int64_t units = back->device->base.info.compute_units, blocks = walk->cluster;
    const int64_t unused =
        blocks == 0 ? 0 : units / (blocks <= 4 || blocks == NF_PORTABLE_CLUSTER ? 8 : 4);
    return (units - unused) * (NF_BACK_OCCUPANCY / walk->threads);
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
    const bool streams = pass->statistic == NF_STAT_NONE && !sums_any(back, walk, operands, 0);
    const int64_t fewest = fewest_values(back, streams) / vector;
    const int64_t most = streams ? fewest : nf_smaller(MAX_WALK_VALUES / vector, MAX_STOPS);
    if (walk->axis == NF_R1) {
        /* Too few threads to a run of single values would write small pieces of many sectors. */
        const int64_t one_tile_each = nf_ceil_power_of_two(nf_ceil_div(length, walk->depth));
        const int64_t busy = nf_larger(
            nf_threads_of_line(back), vector == 1 ? nf_smaller(one_tile_each, ODD_RUN_THREADS) : 1);
        walk->lanes = 1;
        walk->height = nf_smaller(nf_floor_power_of_two(nf_larger(
                                      length / (vector == 1 ? STREAMED_VALUES : fewest), busy)),
                                  threads);
        walk->is_staged = can_stage(back) && length > back->device->warp * walk->depth &&
                          length <= LONGEST_STAGED_ROW;
        if (walk->is_staged)
            walk->height = back->device->warp;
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
    walk->parts = 1;
    if (walk->is_staged)
        return;
    walk->parts = nf_ceil_div(stops, nf_within(nf_ceil_div(stops, WALK_PARTS), fewest, most));
    (is_any_order ? fill_device : fill_rounds)(back, stops, walk);
}

/* Teams of whole warps wait for each other at barriers. That pays only where they fold sums for
 * each position of a row together. */
static bool is_better_alone(const nf_back_pass *back, const nf_walk *walk)
{
    const nf_pass *pass = &back->pass.forward;
    const int64_t warp = back->device->warp;
    bool is_better = warp && walk->team > warp && walk->team % warp == 0;
    for (const nf_view *view = pass->operands; view < pass->operands + pass->operand_count; view++)
        is_better = is_better && (view->stride[NF_R1] == 0 || view->stride[walk->axis] != 0);
    return is_better;
}

/* Teams stand side by side until they fill a strip, if the walk passes over an inner kept axis. So
 * many stand above each other as leave each several trips. */
static void stack_teams(const nf_back_pass *back, int64_t max_threads, nf_walk *walk)
{
    const nf_pass *pass = &back->pass.forward;
    const int64_t packed = nf_smaller(PACKED_THREADS, max_threads);
    const int64_t teams =
        is_better_alone(back, walk) ? 1 : nf_floor_power_of_two(packed / walk->team);
    int64_t inner = 1;
    for (int axis = walk->axis + 1; axis <= NF_K2; axis++)
        inner *= pass->size[axis];
    const int64_t abreast =
        nf_floor_power_of_two(nf_smaller(nf_smaller(inner, teams), STRIP_LANES / walk->team));
    walk->threads = teams * walk->team;
    walk->lanes = abreast * walk->team;
    const int64_t useful = nf_larger(walk->length / TEAM_TRIPS, STRIP_LANES / walk->lanes);
    walk->height =
        nf_floor_power_of_two(nf_smaller(nf_smaller(teams / abreast, useful), walk->length));
    walk->is_staged = can_stage(back) && walk->team <= WIDEST_STAGED_TEAM &&
                      !nf_has_rotation(pass->statistic, pass->steps, pass->steps_before);
    /* A stage needs a run without gaps, so a short inner axis is not cut. */
    if (walk->is_staged && inner > abreast && inner * walk->team <= 2 * STRIP_LANES) {
        walk->lanes = inner * walk->team;
        walk->height = nf_smaller(teams / inner, walk->length);
    }
}

/* Adjacent teams have adjacent groups: they stand above each other if the walk goes along K2, and
 * else side by side. Of a group that is not resident, a block has a few tiles. */
static void interleave_teams(int64_t max_threads, nf_walk *walk)
{
    const int64_t packed = nf_smaller(PACKED_THREADS, max_threads);
    const int64_t team = walk->resident ? walk->team : nf_larger(packed / NF_USUAL_SPACING, 1);
    const int64_t wanted = nf_within(packed / team, NF_USUAL_SPACING, MOST_SPACING);
    const int64_t teams = nf_floor_power_of_two(nf_smaller(wanted, max_threads / team));
    const int64_t adjacent = nf_smaller(teams, NF_USUAL_SPACING);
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
    } else if (walk->cluster) {
        walk->lanes = walk->threads = walk->team / walk->cluster;
        walk->height = 1;
    } else if (walk->resident) {
        stack_teams(back, max_threads, walk);
    } else {
        walk->lanes = walk->threads = nf_smaller(PACKED_THREADS, max_threads);
        walk->height = 1;
    }
    walk->span = walk->threads / (walk->lanes * walk->height) * walk->lanes;

    const int64_t blocks = blocks_in_round(back, walk);
    const int64_t filling = nf_larger(blocks / nf_ceil_div(walk->team, walk->span), 1);
    const int64_t stops = nf_ceil_div(walk->length, walk->height);
    int64_t trips = nf_ceil_div(stops, filling);
    if (!sums_any(back, walk, operands, 0)) {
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
    } else if (sums_any(back, walk, operands, 1U << NF_R1)) {
        const int64_t groups = nf_smaller((int64_t)sqrt((double)walk->length), NF_PLENTY);
        /* A block of interleaved teams has a multiprocessor to itself, which idles while it folds.
         */
        const int64_t fewest = back->interleaves ? TEAM_TRIPS * 3 / 2 : TEAM_TRIPS;
        trips = nf_within(trips, nf_larger(nf_ceil_div(groups, walk->height), fewest), MAX_STOPS);
    } else {
        trips = nf_within(trips, FEWEST_STOPS, TEAM_TRIPS);
    }
    walk->parts = nf_ceil_div(stops, trips);
}

void nf_lay_out_walk(const nf_back_pass *back, unsigned operands, int64_t max_threads,
                     nf_walk *walk)
{
    (walk->across ? lay_out_across : lay_out_along)(back, operands & ~NF_GROUP_SUMS,
                                                    nf_is_any_order_allowed(&back->pass, operands),
                                                    max_threads, walk);
}
