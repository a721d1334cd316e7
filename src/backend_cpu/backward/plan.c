#include "backend_cpu/backward/plan.h"

#include "backend_cpu/backward/workspace.h"

#include <stddef.h>

enum {
    /* A tile of several runs stages its small operands, and the stages must fit L1 together. */
    SHORTEST_STAGED_TILE = 512,
    LONGEST_STAGED_TILE = NF_CPU_PANEL_GROUPS,
    /* Rows that are not whole vectors would stage their tables value by value, which costs more
       than a tail. */
    LONG_ODD_RUN = NF_CPU_TAPE_LENGTH,
    NARROW_STRIP = 256, /* columns, where too few rows leave only strips to share among threads */
    ENOUGH_STRIPS = 8,

    BAND_VALUES = 16384,           /* a band that fits L1 loses more by its setup than it gains */
    CACHED_BAND_BYTES = 384 << 10, /* two bands and what is held of one fit L2 */
    PIECE_VALUES = 16384,
    PIECE_ROWS = 512, /* of columns: added in sequence, and enough to keep scratch near 1% of x */

    /* Terms that a task adds into each partial sum. More spare scratch; fewer make more tasks. */
    FEWEST_TERMS = 32,
    MOST_TERMS = 128,
    ENOUGH_TASKS = 32
};

_Static_assert(BAND_VALUES / 4 <= NF_CPU_LONGEST_TILE,
               "a stage has a float for each vector of a band");

/* Multiplies the extents of `axes`, innermost first, until they span about `values`. */
static void grow(const nf_cpu_box *whole, int64_t *extent, unsigned axes, int64_t values)
{
    NF_CPU_EACH_AXIS(whole->geometry, axes)
    {
        const int64_t factor = max_i64(1, values / values_along(extent, axes));
        extent[axis] = min_i64(whole->size[axis], extent[axis] * factor);
        if (extent[axis] < whole->size[axis])
            return;
    }
}

/* The least multiple of `unit` that cuts `size` in no more parts than `extent` does. */
static int64_t evened(int64_t extent, int64_t size, int64_t unit)
{
    return min_i64(extent, divide_up(divide_up(size, divide_up(size, extent)), unit) * unit);
}

/* How many runs to lay end to end: if possible, so many that they leave no tail. */
static int64_t runs_in_tile(int64_t length)
{
    int64_t runs = 1;
    while (runs * length % NF_CPU_TAPE_LENGTH != 0)
        runs *= 2;
    runs *= divide_up(SHORTEST_STAGED_TILE, runs * length);
    return min_i64(runs, LONGEST_STAGED_TILE / length);
}

/* A tile is cut along one axis only, so a shorter one is the beginning of a full one. */
static void cut_row_tiles(const nf_cpu_box *whole, int64_t long_run, int64_t *tile)
{
    int64_t length = 1;
    NF_CPU_EACH_AXIS(whole->geometry, NF_CPU_ALL_AXES)
    {
        tile[axis] =
            min_i64(whole->size[axis],
                    length == 1 && axis == NF_R1 ? NF_CPU_LONGEST_TILE : runs_in_tile(length));
        length *= tile[axis];
        if (length >= long_run || tile[axis] < whole->size[axis])
            return;
    }
}

/* Whether a tensor runs down the columns. No batch changes that, unless the groups span it. */
static bool has_upright_view(const nf_backward_pass *pass)
{
    const nf_pass *forward = &pass->forward;
    bool found = forward->y.stride[NF_R0] == 1 || pass->dx.view.stride[NF_R0] == 1;
    for (int i = 0; i < forward->operand_count; i++) {
        found |= forward->operands[i].stride[NF_R0] == 1 && forward->operands[i].stride[NF_K2] != 0;
    }
    return found;
}

/* Where a tensor is transposed, strips are narrow so that their slabs fit the cache. */
static void cut_column_tiles(const nf_cpu_box *whole, bool narrows, int64_t *tile)
{
    const int64_t rows = whole->size[NF_R0], groups = whole->size[NF_K2];
    const int64_t width = whole->size[NF_R1];
    const int64_t shared = groups * width / ENOUGH_STRIPS / NARROW_STRIP * NARROW_STRIP;
    const bool leaves_tail = NARROW_STRIP % width != 0; /* which a narrow strip would feel */
    const int64_t wanted = rows > 2 * PIECE_ROWS || leaves_tail ? LONGEST_STAGED_TILE : shared;
    const int64_t widest =
        narrows ? NARROW_STRIP : min_i64(max_i64(wanted, NARROW_STRIP), LONGEST_STAGED_TILE);
    tile[NF_R1] = width;
    if (groups * width <= max_i64(widest, SHORTEST_STAGED_TILE)) {
        tile[NF_K2] = groups;
        tile[NF_R0] = min_i64(rows, runs_in_tile(groups * width));
    } else {
        tile[NF_K2] = min_i64(groups, max_i64(1, widest / width));
        tile[NF_K2] = evened(tile[NF_K2], groups, divide_up(NF_CPU_TAPE_LENGTH, width & -width));
    }
}

/* Lengthens tasks until each broadcast gradient's partial sums are few next to their terms. */
static void lengthen_for_sums(const nf_pass *pass, nf_cpu_backward_plan *plan)
{
    unsigned inside = 0;
    NF_CPU_EACH_AXIS(plan->whole.geometry, NF_CPU_ALL_AXES)
    {
        inside |= 1U << axis;
        const int64_t size = plan->whole.size[axis];
        const int64_t wanted = max_i64(FEWEST_TERMS, min_i64(size / ENOUGH_TASKS, MOST_TERMS));
        for (int i = 0; i < pass->operand_count; i++) {
            const unsigned axes = plan->partials[i].axes;
            const int64_t terms = values_along(plan->task, axes & inside);
            if (axes >> axis & 1)
                plan->task[axis] = min_i64(size, plan->task[axis] * divide_up(wanted, terms));
        }
    }
}

/* Slabs are read faster if they are square. Without sums the tiles are free to suit them. */
static void shorten_tiles(const nf_pass *pass, nf_cpu_backward_plan *plan)
{
    bool is_free = pass->statistic == NF_STAT_NONE && plan->tile[NF_R1] > SHORTEST_STAGED_TILE;
    for (int i = 0; i < pass->step_count; i++)
        is_free &= pass->steps[i].op != NF_CPU_OP_ROTATE;
    for (int i = 0; i < pass->operand_count; i++)
        is_free &= !plan->partials[i].axes;
    if (!is_free)
        return;
    plan->tile[NF_R1] = SHORTEST_STAGED_TILE;
    memcpy(plan->task, plan->tile, sizeof plan->task);
    plan->task[NF_R0] = min_i64(pass->size[NF_R0], PIECE_VALUES / SHORTEST_STAGED_TILE);
    memcpy(plan->band, plan->task, sizeof plan->band);
    plan->blocks = parts_along(&plan->whole, plan->task, NF_CPU_KEPT);
    plan->pieces = parts_along(&plan->whole, plan->task, NF_CPU_REDUCED);
}

static void cut(const nf_backward_pass *backward, nf_cpu_backward_plan *plan)
{
    const nf_pass *pass = &backward->forward;
    const nf_cpu_box *whole = &plan->whole;
    const bool columns = whole->geometry == NF_GEOMETRY_COLUMNS;
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        plan->tile[axis] = 1;
    plan->long_run =
        !columns && whole->size[NF_R1] % NF_CPU_WIDEST_VECTOR ? LONG_ODD_RUN : NF_CPU_LONG_RUN;
    if (columns)
        cut_column_tiles(whole, has_upright_view(backward), plan->tile);
    else
        cut_row_tiles(whole, plan->long_run, plan->tile);

    memcpy(plan->task, plan->tile, sizeof plan->task);
    if (pass->statistic == NF_STAT_NONE) {
        grow(whole, plan->task, NF_CPU_ALL_AXES, PIECE_VALUES);
    } else if (columns) {
        const int64_t width = plan->tile[NF_K2] * plan->tile[NF_R1];
        const int64_t rows = max_i64(PIECE_ROWS / plan->tile[NF_R1], PIECE_VALUES / width);
        grow(whole, plan->task, 1U << NF_R0, max_i64(rows, MOST_TERMS));
    } else {
        const int64_t groups = BAND_VALUES / nf_pass_group_length(pass);
        grow(whole, plan->task, NF_CPU_REDUCED, PIECE_VALUES);
        grow(whole, plan->task, NF_CPU_KEPT, min_i64(groups, NF_CPU_PANEL_GROUPS));
    }
    memcpy(plan->band, plan->task, sizeof plan->band);
    lengthen_for_sums(pass, plan);
    for (int axis = NF_R0; axis <= NF_R1 && pass->statistic != NF_STAT_NONE; axis++)
        plan->task[axis] = evened(plan->task[axis], whole->size[axis], plan->tile[axis]);
    plan->blocks = parts_along(whole, plan->task, NF_CPU_KEPT);
    plan->pieces = parts_along(whole, plan->task, NF_CPU_REDUCED);
}

static void cut_to_statistic(const nf_pass *pass, nf_pass *statistic)
{
    *statistic = *pass;
    statistic->y = (nf_view){0};
    statistic->step_count = 0;
    for (int i = 0; i < pass->steps_before; i++) {
        if (pass->steps[i].op != NF_OP_STORE)
            statistic->steps[statistic->step_count++] = pass->steps[i];
    }
    statistic->steps_before = statistic->step_count;
}

/* Of one value, in the tensors that have an element for each. */
static double value_bytes(const nf_backward_pass *pass)
{
    const nf_pass *forward = &pass->forward;
    const nf_view *views[2 * NF_PASS_MAX_OPERANDS + 3] = {&forward->x, &forward->y, &pass->dx.view};
    int count = 3;
    for (int i = 0; i < forward->operand_count; i++) {
        views[count++] = &forward->operands[i];
        views[count++] = &pass->gradients[i].view;
    }
    int64_t bytes = 0;
    for (int i = 0; i < count; i++) {
        if (views[i]->data && !nf_summed_axes(forward, views[i]))
            bytes += element_bytes(views[i]->dtype);
    }
    return (double)bytes;
}

/* Both methods add the same terms in the same order, so the choice changes no bits. */
static void choose_method(const nf_backward_pass *pass, int64_t cache_bytes,
                          nf_cpu_backward_plan *plan)
{
    const nf_pass *forward = &pass->forward;
    const double group_bytes = value_bytes(pass) * (double)nf_pass_group_length(forward);
    const double band_bytes = group_bytes * (double)values_along(plan->band, NF_CPU_KEPT);
    const double bytes = group_bytes * (double)nf_pass_groups(forward);
    plan->threads = (int)min_i64(plan->statistic_plan.threads, plan->blocks * plan->pieces);
    plan->prefetches = bytes > (double)NF_CPU_CORE_CACHE_BYTES * plan->threads;
    plan->streams = bytes > (double)cache_bytes;

    plan->band_fits_core = band_bytes <= CACHED_BAND_BYTES;

    /* A quarter more time is accepted from an uneven share of blocks. */
    const int64_t idle = divide_up(plan->blocks, plan->threads) * plan->threads - plan->blocks;
    const bool fits = band_bytes * plan->threads <= (double)cache_bytes;
    const bool revisits = plan->twice || !forward->records_given;
    plan->split =
        plan->pieces > 1 && !forward->inner_count &&
        (idle > plan->blocks / 4 || !fits || !revisits || forward->statistic == NF_STAT_NONE);
}

static void list_gradient(const nf_gradient_view *gradient, int index, nf_cpu_slabs *slabs)
{
    slabs->written |= (uint32_t)(gradient->view.data != NULL) << index;
    slabs->read |= (uint32_t)(gradient->view.data && gradient->accumulates) << index;
}

static void plan_slabs(const nf_backward_pass *pass, nf_cpu_backward_plan *plan)
{
    const nf_pass *forward = &pass->forward;
    nf_cpu_slabs found = {.read = 1U << NF_CPU_VIEW_X | 1U << NF_CPU_VIEW_Y};
    nf_cpu_list_operands(forward, forward->step_count, &found);
    found.read |= found.written; /* a store's operand is a gradient that is given */
    found.written = 0;
    list_gradient(&pass->dx, NF_CPU_VIEW_DX, &found);
    for (int i = 0; i < forward->operand_count; i++)
        list_gradient(&pass->gradients[i], NF_CPU_VIEW_GRADIENTS + i, &found);
    nf_cpu_find_transposed(forward, &plan->whole, &found);
    if (!nf_cpu_has_slabs(&found))
        return;

    shorten_tiles(forward, plan);
    plan->split = plan->pieces > 1 && !forward->inner_count; /* which makes for smaller slabs */
    int64_t least[NF_PASS_AXES];
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        least[axis] = axis < NF_R0 || plan->split ? plan->task[axis] : forward->size[axis];
    nf_cpu_cut_slabs(forward, &plan->whole, least, plan->threads, &found);
    plan->slabs = found;
}

static size_t reserve(nf_cpu_backward_plan *plan, int64_t floats)
{
    const size_t offset = plan->scratch_bytes;
    plan->scratch_bytes += (size_t)divide_up(floats * 4, NF_CPU_LINE) * NF_CPU_LINE;
    return offset;
}

static void lay_out_scratch(const nf_pass *pass, nf_cpu_backward_plan *plan)
{
    const int64_t groups = nf_pass_groups(pass);
    if (plan->split && pass->statistic != NF_STAT_NONE && !pass->records_given) {
        reserve(plan, divide_up((int64_t)plan->statistic_plan.scratch_bytes, 4));
        plan->records_offset = reserve(plan, 4 * groups);
    }
    if (plan->split && plan->sums) {
        plan->piece_sums_offset = reserve(plan, 2 * groups * plan->pieces);
        plan->sums_offset = reserve(plan, 2 * groups);
    }
    for (nf_cpu_partials *p = plan->partials; p < plan->partials + pass->operand_count; p++) {
        if (!p->axes)
            continue;
        p->parts = parts_along(&plan->whole, plan->task, p->axes);
        p->elements = values_along(pass->size, ~p->axes);
        p->offset = reserve(plan, p->parts * p->elements);
    }
}

/* Whether the pass is a reduction whose result alone goes on to y. An extreme's first visit also
 * counts ties. */
static bool has_uniform_gradient(const nf_pass *pass)
{
    bool is_uniform = NF_STAT_REDUCES(pass->statistic) && pass->statistic != NF_STAT_MAX &&
                      pass->statistic != NF_STAT_MIN && !pass->inner_count;
    for (int axis = NF_R0; axis <= NF_R1; axis++)
        is_uniform &= pass->size[axis] == 1 || pass->y.stride[axis] == 0;
    for (int i = pass->steps_before; i < pass->step_count; i++) {
        const nf_pass_step *step = &pass->steps[i];
        is_uniform &= step->op < NF_OP_STORE && step->operand == NF_NO_OPERAND && !step->slot;
    }
    return is_uniform;
}

void nf_cpu_plan_backward(const nf_backward_pass *pass, int threads, int64_t cache_bytes,
                          nf_cpu_backward_plan *plan)
{
    const nf_pass *forward = &pass->forward;
    memset(plan, 0, offsetof(nf_cpu_backward_plan, statistic));
    cut_to_statistic(forward, &plan->statistic);
    nf_cpu_plan_pass(&plan->statistic, threads, cache_bytes, &plan->statistic_plan);
    plan->whole.geometry = plan->statistic_plan.geometry;
    memcpy(plan->whole.size, forward->size, sizeof plan->whole.size);

    if (forward->statistic != NF_STAT_NONE) {
        plan->twice = pass->sums_source == NF_SUMS_OWN && nf_passes_statistic(pass);
        plan->sums_by_group = plan->twice && has_uniform_gradient(forward);
        plan->sums = plan->twice || (pass->sums_source == NF_SUMS_ZERO && pass->sums.data);
    }
    for (int i = 0; i < forward->operand_count; i++) {
        if (pass->gradients[i].view.data)
            plan->partials[i].axes = nf_summed_axes(forward, &pass->gradients[i].view);
    }
    cut(pass, plan);
    choose_method(pass, cache_bytes, plan);
    if (plan->statistic_plan.values >= NF_CPU_FEWEST_IN_SLABS)
        plan_slabs(pass, plan);
    const int64_t band = values_along(plan->band, NF_CPU_KEPT) * nf_pass_group_length(forward);
    plan->holds = plan->twice && !plan->sums_by_group && !plan->split && !forward->inner_count &&
                  band <= NF_CPU_HELD_BAND;
    plan->holds_all = plan->holds && band <= NF_CPU_SMALL_BAND;
    plan->has_exponentials = plan->holds && forward->statistic == NF_STAT_SOFTMAX &&
                             plan->statistic_plan.method == NF_CPU_BANDS && !forward->records.data;
    lay_out_scratch(forward, plan);
}

void nf_cpu_describe_backward(const nf_cpu_backward_plan *plan, nf_text *text)
{
    if (plan->statistic.statistic == NF_STAT_NONE)
        nf_text_append(text, "pointwise");
    else if (plan->pieces > 1)
        nf_text_append(text, "%s in %lld pieces", plan->split ? "split" : "resident",
                       (long long)plan->pieces);
    else
        nf_text_append(text, "resident in bands of %lld",
                       (long long)values_along(plan->band, NF_CPU_KEPT));
    if (nf_cpu_has_slabs(&plan->slabs))
        nf_text_append(text, ", transposed in slabs");
    nf_text_append(text, ", %d thread%s", plan->threads, plan->threads == 1 ? "" : "s");
    if (plan->streams)
        nf_text_append(text, ", streaming stores");
}
