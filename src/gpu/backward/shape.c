/* The shapes of backward launches: along which axis threads walk, and what their tiles are. */
#include "gpu/backward/plan.h"

#include <math.h>

enum {
    /* The squads that teams of over a warp are made of. */
    SQUAD = 16,
    /* Fewer threads to a row of vectors would move pieces of under 64 bytes, which is slow. */
    NARROWEST_TEAM = 4,
    /* Interleaved teams in a block, for long groups: enough for a sector. */
    LEAST_SPACING = 16,
    /* The most in each block of a cluster. Two such share a multiprocessor, as the blocks do that
     * its limit is found for, and one works while the other waits for its sums. */
    CLUSTER_THREADS = 256,
    /* An axis of this many vectors is as good to walk along as any longer one. */
    LONG_AXIS = 64
};

/* Candidates ----------------------------------------------------------------------------------- */

/* A long chain takes half tiles, since whole ones would spill registers. The limits were measured
 * on an H200. Along a walk, most operands and sums take only a vector. */
static int depth_of_tiles(const nf_back_pass *back, bool across)
{
    enum { MOST_IN_HALVES = 14 }; /* of single values across a walk, which can take quarters */
    const nf_pass *pass = &back->pass.forward;
    const int most = across ? (back->vector == 8 ? 6 : 5) : (back->vector == 4 ? 6 : 8);
    const int live = nf_live_tiles(pass), whole = NF_BACK_VECTORS(back->vector);
    if (live <= most || nf_has_rotation(pass->statistic, pass->steps, pass->steps_before))
        return whole;
    return whole / (across && back->vector == 1 && live > MOST_IN_HALVES ? 4 : 2);
}

/* Tiles of single values across one run have room for just the depth that their trait allows, so
 * there are sizes between a half and a whole. This is the largest that doesn't spill. */
static int depth_of_singles(const nf_pass *pass)
{
    enum { WHOLE = NF_BACK_VECTORS(1), LIVE_VALUES = 5 * WHOLE, GRADE = 3 };
    const int fitting = LIVE_VALUES / (int)nf_larger(nf_live_tiles(pass), 1);
    return (int)nf_within(WHOLE - nf_round_up(nf_larger(WHOLE - fitting, 0), GRADE), WHOLE / 4,
                          WHOLE);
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
    int64_t team = !warp || items <= warp ? nf_ceil_power_of_two(items)
                                          : nf_round_up(items, items <= 4 * warp ? SQUAD : warp);
    if (warp && team > max_team && items <= (int64_t)back->max_cluster * CLUSTER_THREADS) {
        walk.cluster = nf_ceil_div(items, CLUSTER_THREADS);
        team = nf_round_up(items, walk.cluster * warp);
    }
    walk.resident = team <= max_team || walk.cluster;
    walk.team = walk.resident ? team : items;
    const int64_t *size = back->pass.forward.size;
    const unsigned along_r0 = size[NF_R0] > 1 && walk.axis != NF_R0, along_r1 = size[NF_R1] > 1;
    if (warp && walk.resident && !back->interleaves)
        walk.team_axes = along_r0 << NF_R0 | along_r1 << NF_R1;
    if (walk.resident && items == positions[walk.tile_axis])
        positions[walk.tile_axis] = nf_smaller(team, nf_vectors_along(back, walk.tile_axis));
    return walk;
}

/* Larger tiles are better than a second walk, even if they spill. */
static nf_walk walk_across(const nf_back_pass *back, int axis, int64_t max_team)
{
    const nf_walk walk = walk_along(back, axis);
    const nf_pass *pass = &back->pass.forward;
    nf_walk usual = tile_groups(back, walk, depth_of_tiles(back, true), max_team);
    while (back->vector > 1 && usual.team < NARROWEST_TEAM && usual.depth > 1 &&
           usual.team < nf_vectors_along(back, NF_R1) &&
           !nf_has_rotation(pass->statistic, pass->steps, pass->steps_before))
        usual = tile_groups(back, walk, usual.depth / 2, max_team);
    /* A team of over a warp needs barriers. */
    if (back->vector == 1 && (walk.positions[NF_R0] == 1 || pass->size[NF_R1] == 1) &&
        (back->interleaves || usual.team > back->device->warp))
        usual =
            tile_groups(back, walk, (int)nf_larger(depth_of_singles(pass), usual.depth), max_team);
    for (int depth = (int)nf_ceil_power_of_two(usual.depth + 1);
         !usual.resident && depth <= NF_BACK_VECTORS(back->vector); depth *= 2) {
        const nf_walk deeper = tile_groups(back, walk, depth, max_team);
        usual = deeper.resident ? deeper : usual;
    }
    return usual;
}

int64_t nf_values_in_partial(const nf_back_pass *back, const nf_walk *walk, unsigned summed)
{
    const int64_t vector = summed >> NF_R1 & 1 ? back->vector : 1;
    /* A walk that keeps a wider sum must stay the better one, or the batch would choose between
     * them. */
    if (nf_teams_sum(walk, summed))
        return summed == walk->team_axes ? NF_PLENTY : nf_larger(vector, 2);
    if (!nf_walk_keeps(walk, summed))
        return vector;
    const bool along_run = nf_folds_rows(walk) && (summed >> NF_R1 & 1);
    return nf_smaller(along_run ? back->pass.forward.size[NF_R1] : walk->length * vector,
                      NF_PLENTY);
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
        return nf_smaller(pass->size[axis] / NF_USUAL_SPACING, LONG_AXIS);
    if (pass->statistic == NF_STAT_NONE || axis <= NF_K2)
        return nf_smaller(nf_vectors_along(back, axis), LONG_AXIS);
    const int64_t sharing = axis == NF_R1 ? nf_threads_of_line(back) : 1;
    return nf_smaller(nf_vectors_along(back, axis) * back->vector / sharing, NF_GROUP_WALK_VALUES);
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

/* The choice ----------------------------------------------------------------------------------- */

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

/* Whether a gradient has the sum of each row, and a warp can hold one. Along such a row a thread
 * would take too little to pay for its start and its fold. With a gradient for each position in a
 * row, the answer could depend on the batch. */
static bool sums_short_rows(const choice *c)
{
    const nf_back_pass *back = c->back;
    bool sums = false;
    for (unsigned rest = c->operands; rest; rest &= rest - 1) {
        const unsigned summed = nf_operand_sum(back, __builtin_ctz(rest));
        if (summed && !(summed >> NF_R1 & 1))
            return false;
        sums |= summed == 1U << NF_R1;
    }
    return sums && !back->width && walk_across(back, NF_R0, back->device->warp).team_axes;
}

static nf_status consider_walks(choice *c)
{
    const nf_back_pass *back = c->back;
    if (back->pass.forward.statistic == NF_STAT_NONE && sums_short_rows(c)) {
        consider(c, walk_across(back, NF_R0, back->device->warp));
        return NF_OK;
    }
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
        nf_lay_out_walk(back, operands, threads, walk);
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
