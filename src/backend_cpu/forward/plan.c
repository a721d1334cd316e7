#include "backend_cpu/forward/plan.h"

#include "backend_cpu/boxes.h"
#include "backend_cpu/rotation.h"

enum {
    VALUES_PER_THREAD = 16384, /* a few microseconds, which is what waking a thread costs */

    BAND_BYTES = 24576,    /* half of L1 or a little more */
    LONGEST_BAND = 32768,  /* a held row of f32 and its weights still fit in L2 */
    ROW_PIECE = 16384,     /* so that the last piece, up to twice this, can be held too */
    NARROWEST_STRIP = 64,  /* columns that fill the accumulators of a sweep */
    FOLDED_MIN_ROWS = 256, /* fewer don't pay for merging the folded columns */

    /* Running sums beat a sweep of x itself on up to this many rows. */
    FEW_ROWS = 16,

    TINY_UNIT = 192, /* values that take as long to gather and scatter as a unit to set up */

    /* Segments go as columns if there are enough to pay for merging those, and two fit a panel. */
    MANY_SEGMENTS = 32,
    SHORT_SEGMENT = NF_CPU_PANEL_GROUPS / 2,

    /* A piece of columns has enough rows to pay for merging each group's columns, enough values
     * to pay for its setup, and enough of each group to keep scratch under 1% of x. The last gives
     * way to having a few pieces, since threads read whole rows twice as fast as strips of them. */
    PIECE_MIN_ROWS = 512,
    PIECE_MIN_VALUES = 32768,
    PIECE_MIN_GROUP_VALUES = 2048,
    FEW_PIECES = 4,
    SMALL_SCRATCH = 512 << 10
};

_Static_assert(2 * LONGEST_BAND <= NF_CPU_HELD_VALUES && 2 * ROW_PIECE <= NF_CPU_HELD_VALUES,
               "rows and their pieces can be held");
_Static_assert(NARROWEST_STRIP *NF_CPU_WIDEST_VECTOR <= NF_CPU_PANEL_GROUPS,
               "folded rows fit a panel");

static int64_t round_up(int64_t value, int64_t multiple)
{
    return divide_up(value, multiple) * multiple;
}

int nf_cpu_useful_threads(int threads, int64_t values)
{
    return (int)max_i64(1, min_i64(threads, values / VALUES_PER_THREAD));
}

/* In floating point, since broadcast sizes may multiply to anything. */
static double view_bytes(const nf_pass *pass, const nf_view *view, enum nf_pass_axis first_axis)
{
    double bytes = nf_is_generated(view->dtype) ? 0 : (double)element_bytes(view->dtype);
    for (int axis = first_axis; axis < NF_PASS_AXES; axis++)
        bytes *= view->stride[axis] ? (double)pass->size[axis] : 1;
    return bytes;
}

/* Of x and the operands, over the axes from `first_axis` on. */
static double input_bytes(const nf_pass *pass, enum nf_pass_axis first_axis)
{
    double bytes = view_bytes(pass, &pass->x, first_axis);
    for (int i = 0; i < pass->operand_count; i++)
        bytes += view_bytes(pass, &pass->operands[i], first_axis);
    return bytes;
}

/* Of the operands that vary along a row, and are the same for every row. */
static double shared_row_bytes(const nf_pass *pass)
{
    double bytes = 0;
    for (int i = 0; i < pass->operand_count && pass->size[NF_K2] > 1; i++) {
        const nf_view *view = &pass->operands[i];
        if (view->stride[NF_K2] == 0 && view->stride[NF_R1] != 0)
            bytes += view_bytes(pass, view, NF_R0);
    }
    return bytes;
}

static enum nf_geometry geometry_of(const nf_pass *pass)
{
    const int64_t rows = pass->size[NF_R0], width = pass->size[NF_R1];
    if (pass->statistic == NF_STAT_NONE)
        return NF_GEOMETRY_ROWS;
    /* Gathering a few values is cheaper than setting up a unit for them. */
    if (pass->geometry == NF_GEOMETRY_COLUMNS)
        return rows * pass->size[NF_K2] * width <= TINY_UNIT ? NF_GEOMETRY_ROWS
                                                             : NF_GEOMETRY_COLUMNS;
    /* Many short segments would each cost a miss in the cache and the TLB. Taken as wide grouped
     * columns, several neighbours are read together. */
    const bool apart = pass->x.stride[NF_R1] == 1 && pass->x.stride[NF_R0] >= 2 * width;
    const bool fit = rows >= MANY_SEGMENTS && width >= NARROWEST_STRIP && width <= SHORT_SEGMENT;
    return apart && fit ? NF_GEOMETRY_COLUMNS : NF_GEOMETRY_ROWS;
}

static void plan_bands(const nf_pass *pass, nf_cpu_plan *plan)
{
    const bool keeps_floats = pass->steps_before > 0 || pass->statistic == NF_STAT_SOFTMAX;
    const int64_t values = BAND_BYTES / element_bytes(keeps_floats ? NF_F32 : pass->x.dtype);
    const int64_t band = min_i64(values / nf_pass_group_length(pass), NF_CPU_PANEL_GROUPS);
    plan->method = NF_CPU_BANDS;
    plan->band =
        band > NF_CPU_WIDEST_VECTOR ? band - band % NF_CPU_WIDEST_VECTOR : max_i64(band, 1);
    plan->threads = (int)min_i64(plan->threads, nf_pass_groups(pass));
    if (pass->slot_count || pass->spreads)
        nf_cpu_place_slots(pass, plan);
}

/* Transposing would take longer than all the rest of a pass that only reads x once. */
static bool sweeps_across(const nf_pass *pass, const nf_cpu_plan *plan)
{
    return plan->method == NF_CPU_BANDS && plan->slabs.read & 1U << NF_CPU_VIEW_X &&
           nf_pass_reduces(pass) && pass->steps_before == 0 && nf_is_floating(pass->x.dtype) &&
           pass->x.stride[NF_K2] == 1 && pass->size[NF_R0] == 1 &&
           pass->size[NF_K2] >= NARROWEST_STRIP;
}

static nf_cpu_box box_of(const nf_pass *pass, const nf_cpu_plan *plan)
{
    nf_cpu_box whole = {.geometry = plan->geometry};
    memcpy(whole.size, pass->size, sizeof whole.size);
    return whole;
}

static void cut_rows(const nf_pass *pass, nf_cpu_plan *plan)
{
    plan->length = nf_pass_group_length(pass);
    plan->piece_length = ROW_PIECE;
    plan->pieces = plan->length / ROW_PIECE;
    plan->strip = 1;
    nf_cpu_count_units(pass, plan);
    if (nf_cpu_has_slabs(&plan->slabs)) {
        const nf_cpu_range last = nf_cpu_piece_at(plan, plan->pieces - 1);
        const int64_t least[NF_PASS_AXES] = {1, 1, 1, 1, last.end - last.begin};
        nf_cpu_box rows = {.geometry = NF_GEOMETRY_ROWS};
        for (int axis = 0; axis < NF_PASS_AXES; axis++)
            rows.size[axis] = axis < NF_R0 ? pass->size[axis] : least[axis];
        nf_cpu_cut_slabs(pass, &rows, least, 1, &plan->slabs);
    }
}

static void cut_columns(const nf_pass *pass, int64_t most_columns, nf_cpu_plan *plan)
{
    const int64_t groups = pass->size[NF_K2], width = pass->size[NF_R1], columns = groups * width;
    plan->length = pass->size[NF_R0];
    plan->fold =
        columns < NARROWEST_STRIP && plan->length >= FOLDED_MIN_ROWS ? NF_CPU_WIDEST_VECTOR : 1;
    const int64_t multiple = NF_CPU_COLUMN_LENGTH * plan->fold;
    const int64_t share = plan->length / FEW_PIECES / multiple * multiple;
    const int64_t rows = max_i64(max_i64(PIECE_MIN_ROWS, PIECE_MIN_VALUES / columns),
                                 min_i64(divide_up(PIECE_MIN_GROUP_VALUES, width), share));
    plan->piece_length = round_up(rows, multiple);
    plan->pieces = max_i64(1, plan->length / plan->piece_length);

    /* Wide strips read memory in long runs. They are narrowed to give each thread one. */
    const int64_t widest = max_i64(most_columns / width, 1);
    const int64_t tasks = pass->size[NF_K0] * pass->size[NF_K1] * plan->pieces;
    int64_t strips = divide_up(groups, widest);
    if (tasks < plan->threads)
        strips = round_up(strips, divide_up(plan->threads, tasks));
    const int64_t strip = round_up(divide_up(groups, strips), divide_up(NARROWEST_STRIP, width));
    plan->strip = min_i64(groups, min_i64(strip, widest));
    nf_cpu_count_units(pass, plan);
}

/* Slabs are of whole strips, which are narrowed until they fit. Where they are too long or too few,
 * the narrowest remain, whose spans are square enough to be transposed as they are gathered. */
static void cut_columns_in_slabs(const nf_pass *pass, nf_cpu_plan *plan)
{
    const nf_cpu_box whole = box_of(pass, plan);
    const nf_cpu_slabs found = plan->slabs;
    for (int64_t columns = 4L * NARROWEST_STRIP; columns >= NARROWEST_STRIP; columns /= 2) {
        cut_columns(pass, columns, plan);
        const int64_t least[] = {1, 1, plan->strip, pass->size[NF_R0], pass->size[NF_R1]};
        plan->slabs = found;
        nf_cpu_cut_slabs(pass, &whole, least, plan->threads, &plan->slabs);
        if (nf_cpu_has_slabs(&plan->slabs) &&
            parts_along(&whole, plan->slabs.extent, NF_CPU_KEPT) >= plan->threads)
            return;
    }
    plan->slabs.read = plan->slabs.written = 0;
}

/* Both methods merge the same pieces in the same order, so the choice changes no bits. */
static void plan_units(const nf_pass *pass, int64_t cache_bytes, nf_cpu_plan *plan)
{
    const bool columns = plan->geometry == NF_GEOMETRY_COLUMNS;
    if (!columns)
        cut_rows(pass, plan);
    else if (nf_cpu_has_slabs(&plan->slabs))
        cut_columns_in_slabs(pass, plan);
    else
        cut_columns(pass, NF_CPU_PANEL_GROUPS, plan);

    /* Each thread has the unit it is on and the next in cache. A quarter more time is accepted
     * from an uneven share of units. */
    const double unit_bytes = input_bytes(pass, NF_R0) * (double)plan->strip;
    const bool fits = 2 * unit_bytes * plan->threads <= (double)cache_bytes;
    const bool even = round_up(plan->units, plan->threads) - plan->units <= plan->units / 4;
    /* A server's last cache is large and slow: to read the weights from it for every row costs more
     * than a second read of x. */
    const double shared = columns ? 0 : shared_row_bytes(pass);
    const bool rereads = shared > NF_CPU_CORE_CACHE_BYTES && pass->size[NF_K2] > plan->threads;
    plan->across = shared > 0;
    const bool stays = nf_cpu_has_slabs(&plan->slabs) ? columns : fits && even && !rereads;
    const size_t per_group = 3 * (plan->pieces * sizeof(double) + sizeof(float));
    const double scratch = (double)per_group * (double)nf_pass_groups(pass);
    const double x_bytes = (double)nf_pass_groups(pass) * (double)nf_pass_group_length(pass) *
                           (double)element_bytes(pass->x.dtype);
    const bool is_costly = scratch > x_bytes / 100 + SMALL_SCRATCH;
    plan->method = plan->pieces == 1 || stays || is_costly ? NF_CPU_RESIDENT : NF_CPU_SPLIT;
    if (plan->method == NF_CPU_SPLIT)
        plan->scratch_bytes = per_group * nf_pass_groups(pass);
    plan->threads = (int)min_i64(plan->threads, plan->units * plan->pieces);
}

bool nf_cpu_may_add_rows(const nf_pass *pass)
{
    bool is_mean = pass->statistic == NF_STAT_MEAN;
    for (int i = 0; is_mean && i < pass->steps_before; i++)
        is_mean = pass->steps[i].op != NF_OP_STORE;
    return is_mean || pass->statistic == NF_STAT_SUM;
}

/* Whether narrow, short columns go on in memory along K1, from which only an operand parts them.
 * K1 may be the batch, so they are no longer than running sums add in the order of a sweep. */
static bool joins_columns(const nf_pass *pass)
{
    const int64_t *size = pass->size, *stride = pass->x.stride;
    return size[NF_K2] < NF_CPU_WIDE_ROW && size[NF_K1] * size[NF_K2] >= NF_CPU_WIDE_ROW &&
           size[NF_R0] <= NF_CPU_RUNNING_ROWS && stride[NF_K1] == size[NF_K2] * stride[NF_K2];
}

/* A transposed operand is better read in slabs. */
static bool takes_running_sums(const nf_pass *pass, enum nf_geometry geometry)
{
    bool takes = nf_cpu_may_add_rows(pass) && geometry == NF_GEOMETRY_COLUMNS &&
                 nf_pass_reduces(pass) && pass->y.data && pass->size[NF_R1] == 1 &&
                 (pass->size[NF_K2] >= NF_CPU_WIDE_ROW || joins_columns(pass)) &&
                 pass->size[NF_R0] <= (pass->steps_before ? PIECE_MIN_ROWS : FEW_ROWS);
    for (const nf_view *view = pass->operands; takes && view < pass->operands + pass->operand_count;
         view++)
        takes = view->stride[NF_K2] == 0 || view->stride[NF_K2] == 1;
    return takes;
}

static void plan_running_sums(const nf_pass *pass, nf_cpu_plan *plan)
{
    plan->method = NF_CPU_RUNNING_SUMS;
    plan->slabs.read = plan->slabs.written = 0;
    cut_columns(pass, BAND_BYTES / sizeof(float), plan);
    if (joins_columns(pass)) {
        const int64_t rows = divide_up(pass->size[NF_K1], plan->threads);
        plan->geometry = NF_CPU_JOINED_COLUMNS;
        plan->strip =
            min_i64(rows, BAND_BYTES / sizeof(float) / pass->size[NF_K2]) * pass->size[NF_K2];
        plan->strips = divide_up(pass->size[NF_K1] * pass->size[NF_K2], plan->strip);
        plan->units = pass->size[NF_K0] * plan->strips;
    }
    plan->threads = (int)min_i64(plan->threads, plan->units);
}

static bool has_units(const nf_pass *pass, enum nf_geometry geometry)
{
    return pass->statistic != NF_STAT_NONE && pass->statistic != NF_STAT_MERGE &&
           (geometry == NF_GEOMETRY_COLUMNS || nf_pass_group_length(pass) > LONGEST_BAND);
}

static void plan_traffic(const nf_pass *pass, int64_t values, int64_t cache_bytes,
                         nf_cpu_plan *plan)
{
    /* A small call has no time to count what can't come near either limit. */
    const int64_t most_per_value = (NF_PASS_MAX_OPERANDS + 2) * sizeof(float);
    if (values <= min_i64(NF_CPU_CORE_CACHE_BYTES, cache_bytes) / most_per_value)
        return;
    const double bytes = input_bytes(pass, NF_K0) + view_bytes(pass, &pass->y, NF_K0);
    plan->prefetches = bytes > (double)NF_CPU_CORE_CACHE_BYTES * plan->threads;
    plan->streams = bytes > (double)cache_bytes;
}

static void plan_windows(const nf_pass *pass, int threads, int64_t cache_bytes, nf_cpu_plan *plan)
{
    const double outputs = (double)(nf_pass_groups(pass) * nf_pass_group_length(pass));
    double inputs = (double)(pass->size[NF_K0] * pass->size[NF_K1]);
    for (const nf_windows *w = pass->pool.axes; w < pass->pool.axes + NF_POOLED_AXES; w++)
        inputs *= pass->pool.is_transposed ? w->count : w->length;
    const double bytes = inputs * (double)element_bytes(pass->x.dtype) +
                         outputs * (double)element_bytes(pass->y.dtype);
    *plan = (nf_cpu_plan){.method = NF_CPU_WINDOWS, .geometry = NF_GEOMETRY_ROWS};
    plan->values = (int64_t)fmin(inputs + outputs, INT32_MAX);
    plan->threads = nf_cpu_useful_threads(threads, plan->values);
    plan->prefetches = bytes > (double)NF_CPU_CORE_CACHE_BYTES * plan->threads;
    plan->streams = bytes > (double)cache_bytes;
}

static void find_transposed(const nf_pass *pass, nf_cpu_plan *plan)
{
    const nf_cpu_box whole = box_of(pass, plan);
    plan->slabs.read = 1U << NF_CPU_VIEW_X;
    plan->slabs.written = (uint32_t)nf_pass_applies(pass) << NF_CPU_VIEW_Y;
    nf_cpu_list_operands(pass, pass->step_count, &plan->slabs);
    nf_cpu_find_transposed(pass, &whole, &plan->slabs);
}

/* For a pointwise pass or bands. Groups stay whole, and so do the rows that a step rotates. */
static void cut_slabs(const nf_pass *pass, nf_cpu_plan *plan)
{
    const nf_cpu_box whole = box_of(pass, plan);
    bool has_groups = pass->statistic != NF_STAT_NONE;
    for (int i = 0; i < pass->step_count; i++)
        has_groups |= pass->steps[i].op == NF_CPU_OP_ROTATE;
    const nf_cpu_box least = box_along(whole, has_groups ? NF_CPU_REDUCED : 0);
    nf_cpu_cut_slabs(pass, &whole, least.size, plan->threads, &plan->slabs);
}

void nf_cpu_plan_pass(const nf_pass *pass, int threads, int64_t cache_bytes, nf_cpu_plan *plan)
{
    if (pass->geometry == NF_GEOMETRY_WINDOWS) {
        plan_windows(pass, threads, cache_bytes, plan);
        return;
    }
    const int64_t values = nf_pass_groups(pass) * nf_pass_group_length(pass);
    static const nf_cpu_plan blank = {.fold = 1};
    const nf_cpu_plan *from = &blank;
    __asm__("" : "+r"(from)); /* or GCC clears it by a string instruction, which is slow to start */
    *plan = *from;
    plan->geometry = geometry_of(pass);
    plan->values = values;
    plan->threads = nf_cpu_useful_threads(threads, values);
    plan_traffic(pass, values, cache_bytes, plan);
    if (values >= NF_CPU_FEWEST_IN_SLABS && pass->statistic != NF_STAT_MERGE)
        find_transposed(pass, plan);

    if (takes_running_sums(pass, plan->geometry))
        plan_running_sums(pass, plan);
    else if (has_units(pass, plan->geometry))
        plan_units(pass, cache_bytes, plan);
    else if (pass->statistic == NF_STAT_NONE)
        plan->method = NF_CPU_POINTWISE;
    else if (pass->statistic == NF_STAT_MERGE)
        plan->method = NF_CPU_MERGE;
    else
        plan_bands(pass, plan);
    if (sweeps_across(pass, plan)) {
        plan->side_by_side = true;
        plan->band = NF_CPU_PANEL_GROUPS;
        plan->slabs.read = plan->slabs.written = 0;
    } else if (nf_cpu_has_slabs(&plan->slabs) && plan->method <= NF_CPU_BANDS) {
        cut_slabs(pass, plan);
    }
}

size_t nf_cpu_pass_scratch(const nf_pass *pass, int threads, int64_t cache_bytes)
{
    if (pass->geometry == NF_GEOMETRY_WINDOWS || !has_units(pass, geometry_of(pass)))
        return 0;
    nf_cpu_plan plan;
    nf_cpu_plan_pass(pass, threads, cache_bytes, &plan);
    return plan.scratch_bytes;
}

void nf_cpu_describe_plan(const nf_pass *pass, const nf_cpu_plan *plan, nf_text *text)
{
    static const char *const names[] = {[NF_CPU_POINTWISE] = "pointwise",
                                        [NF_CPU_BANDS] = "resident",
                                        [NF_CPU_RESIDENT] = "resident",
                                        [NF_CPU_SPLIT] = "split",
                                        [NF_CPU_MERGE] = "merge",
                                        [NF_CPU_WINDOWS] = "tiles",
                                        [NF_CPU_RUNNING_SUMS] = "running sums"};
    nf_text_append(text, "%s", names[plan->method]);
    if (plan->method == NF_CPU_BANDS)
        nf_text_append(text, " in bands of %lld", (long long)plan->band);
    if (plan->pieces > 1)
        nf_text_append(text, " in %lld pieces", (long long)plan->pieces);
    if (plan->units && plan->geometry == NF_GEOMETRY_COLUMNS)
        nf_text_append(text, ", strips of %lld", (long long)plan->strip);
    if (nf_cpu_has_slabs(&plan->slabs))
        nf_text_append(text, ", transposed in slabs");
    nf_text_append(text, ", %d thread%s", plan->threads, plan->threads == 1 ? "" : "s");
    if (plan->streams && nf_pass_applies(pass))
        nf_text_append(text, ", streaming stores");
}
