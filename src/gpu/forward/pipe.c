/* Planning a pipe. It gives the bits of the three launches, so the choice may depend on anything.
 */
#include "gpu/forward/plan.h"

#include <string.h>

/* Sizes in percent of L2. Data that every multiprocessor may read fills an H100's at about half. */
enum {
    /* Less of x stays in L2 for the third launch anyway, and of a larger unit too little stays. */
    MIN_X = 33,
    MAX_UNIT = 200,
    /* In columns L2 has no room for a longer lag than this, however fast memory is. */
    COLUMNS_LAG = 25,
    MIN_COLUMNS_LAG = 15,
    /* A larger unit doesn't fit. Only its end is kept, and applied first. Its merge takes longer.
     */
    WHOLE_UNIT = 28,
    KEPT = 64,
    LONG_LAG = 32,

    RECORDS_CLEARED_BY_BLOCK = 1024,
};

/* In halves of the bytes in flight: blocks apply this far behind those that measure, or they would
 * wait for the records. A unit takes room from that. */
enum { LAG = 15, MIN_LAG = 9 };

enum { MEASURE, MERGE, APPLY };

static int64_t of_cache(const nf_gpu_device *device, int percent)
{
    return device->pipe_cache * percent / 100;
}

int64_t nf_largest_piped_unit(const nf_gpu_device *device)
{
    return of_cache(device, MAX_UNIT);
}

static bool is_columns(const nf_gpu_launch *launch)
{
    return nf_kernels[launch->kernel].body == NF_BODY_columns;
}

/* Blocks that apply run the steps before the statistic without waiting, so a store there might
 * overwrite what another block has yet to measure. Scattered values would not stay in L2. */
static bool suits_pipe(const nf_key *key)
{
    for (int i = 0; i < key->count; i++) {
        if (NF_CODE_ACCESS(key->codes[i]) == NF_ACCESS_STRIDED ||
            (NF_CODE_OP(key->codes[i]) == NF_OP_STORE && i < key->steps_before))
            return false;
    }
    return true;
}

/* The bytes at each position that both measuring and applying read from memory. */
static int64_t bytes_read_twice(const nf_pass *pass)
{
    int64_t bytes = nf_element_bytes(pass->x.dtype);
    for (int i = 0; i < pass->steps_before; i++) {
        if (pass->steps[i].operand == NF_NO_OPERAND)
            continue;
        const nf_view *view = &pass->operands[pass->steps[i].operand];
        bool is_full = !nf_is_generated(view->dtype);
        for (int axis = 0; axis < NF_PASS_AXES; axis++)
            is_full = is_full && (pass->size[axis] == 1 || view->stride[axis] != 0);
        bytes += is_full ? nf_element_bytes(view->dtype) : 0;
    }
    return bytes;
}

/* Makes the key of the pipe for a split pass, if there can be one. Its blocks that measure take
 * their steps from the key of those that apply. */
static bool find_pipe_key(const nf_gpu_launch *launches, nf_key *key)
{
    nf_key measure;
    nf_forward_key(&launches[MEASURE], &measure);
    nf_forward_key(&launches[APPLY], key);
    const bool in_columns = is_columns(&launches[MEASURE]);
    if (key->body != (in_columns ? NF_BODY_columns : NF_BODY_long_rows) ||
        key->vector != measure.vector ||
        memcmp(key->codes, measure.codes, measure.count * sizeof *key->codes) != 0)
        return false;
    if (key->traits != measure.traits)
        key->traits = NF_UNIT_AXES(key->traits & measure.traits);
    key->body = in_columns ? NF_BODY_pipe_columns : NF_BODY_pipe_rows;
    return suits_pipe(key);
}

/* Whether each unit has its own run of blocks in a launch. */
static bool goes_by_units(const nf_gpu_launch *launch)
{
    const nf_columns_shape *columns = &launch->argument.shape.columns;
    return launch->threads == NF_PIPE_THREADS && !(launch->argument.flags & NF_FLAG_ACROSS) &&
           (is_columns(launch) ? columns->all_groups == columns->groups
                               : launch->argument.shape.rows.lanes.value % NF_PIPE_THREADS == 0);
}

static int64_t lag_of_whole_units(const nf_gpu_device *device, bool in_columns, int64_t unit_bytes)
{
    if (in_columns)
        return nf_larger(of_cache(device, COLUMNS_LAG) - unit_bytes / 2,
                         of_cache(device, MIN_COLUMNS_LAG));
    const int64_t in_flight = nf_bytes_in_flight(device);
    return nf_larger(LAG * in_flight - unit_bytes, MIN_LAG * in_flight) / 2;
}

/* Returns the number of blocks, or 0 if the launches can't be ordered by units. */
static int64_t lay_out_periods(const nf_gpu_device *device, const nf_gpu_launch *launches,
                               int64_t unit_bytes, nf_pipe_launch *pipe)
{
    if (!goes_by_units(&launches[MEASURE]) || !goes_by_units(&launches[APPLY]))
        return 0;
    const int64_t measures = launches[MEASURE].blocks / pipe->units;
    const int64_t applies = launches[APPLY].blocks / pipe->units;
    const int64_t merges = nf_ceil_div(
        (int64_t)pipe->groups * launches[MERGE].argument.shape.rows.team, NF_PIPE_THREADS);
    const int64_t in_cell = nf_ceil_div(applies, measures), slots = measures * in_cell;
    const int64_t period = merges + measures + slots;

    const bool fits = unit_bytes <= of_cache(device, WHOLE_UNIT);
    const int64_t lag_bytes =
        fits ? lag_of_whole_units(device, is_columns(&launches[MEASURE]), unit_bytes)
             : of_cache(device, LONG_LAG);
    const int64_t lag = slots + nf_ceil_div(lag_bytes * slots, unit_bytes);
    const int64_t kept = of_cache(device, KEPT) * measures / unit_bytes;

    pipe->period = nf_divisor_of(period);
    pipe->cell = nf_divisor_of(1 + in_cell);
    pipe->slots = nf_divisor_of(slots);
    pipe->measures = (nf_u32)measures;
    pipe->merges = (nf_u32)merges;
    pipe->applies = (nf_u32)applies;
    pipe->lag = (nf_u32)lag;
    pipe->first_kept = (nf_u32)nf_larger(measures - kept, 0);
    pipe->reverses = !fits;
    const int64_t end = lag + pipe->units * slots;
    return end / slots * period + merges + nf_ceil_div(end % slots, in_cell) * (1 + in_cell);
}

/* With fewer rounds a group shares L2 with its weight and bias. */
int64_t nf_tiles_in_grid(const nf_gpu_device *device, const nf_pass *pass, int64_t rounds)
{
    const int64_t blocks = device->grid_blocks;
    const bool fits = pass->x.dtype == NF_F32 && pass->size[NF_R0] == 1 && rounds > 2 * blocks &&
                      rounds <= NF_GRID_TILES * blocks;
    return fits ? nf_ceil_div(rounds, blocks) : 0;
}

/* Turns a pipe's key into the grid kernel's, if it has the chain that that is written for. */
static bool find_grid_key(nf_key *key)
{
    nf_key grid = *key;
    grid.body = NF_BODY_grid;
    grid.traits = 0;
    if (key->body != NF_BODY_pipe_rows || nf_built_in_name(&grid) == NULL)
        return false;
    *key = grid;
    return true;
}

/* Returns the number of blocks, or 0 unless the groups fit and all have the same operands. */
static int64_t lay_out_grid(const nf_gpu_device *device, const nf_pass *pass,
                            const nf_launch *measure)
{
    for (int axis = NF_K0; axis <= NF_K2; axis++) {
        for (int i = 0; i < pass->operand_count; i++) {
            if (pass->size[axis] > 1 && pass->operands[i].stride[axis] != 0)
                return 0;
        }
    }
    const bool fits =
        nf_tiles_in_grid(device, pass, nf_ceil_div(measure->shape.rows.items, NF_PIPE_THREADS));
    return fits && measure->step_axes == 1U << NF_R1 ? measure->parts.value : 0;
}

/* Blocks that apply wait for the merged records in scratch, which follow the parts'. */
static void bind_stages(const nf_gpu_launch *launches, int64_t groups, nf_pipe_launch *pipe)
{
    pipe->measure = launches[MEASURE].argument;
    if (is_columns(&launches[MEASURE]))
        pipe->measure.shape.columns.blocks_ahead = 0;
    else
        pipe->measure.shape.rows.groups_ahead = 0;
    memcpy(pipe->merge, &launches[MERGE].argument, sizeof pipe->merge);
    pipe->apply = launches[APPLY].argument;
    pipe->apply.flags &= ~(nf_u32)NF_FLAG_REVERSE;
    const int64_t parts = pipe->measure.parts.value;
    pipe->apply.of.groups.records_offset =
        pipe->measure.of.groups.records_offset + groups * parts * (int64_t)sizeof(nf_stats);
    for (int axis = 0; axis <= NF_K2; axis++)
        pipe->apply.of.groups.records_stride[axis] =
            pipe->measure.of.groups.records_stride[axis] / parts;
}

/* The first launch clears the records, and the second is `piped`, which has its kernel. */
static void replace_launches(const nf_gpu_launch *piped, int64_t groups, nf_gpu_launch *launches)
{
    const nf_launch *measure = &piped->pipe->measure;
    const int64_t records = groups * (measure->parts.value + 1);
    launches[0] = (nf_gpu_launch){.kernel = NF_KERNEL_clear_records,
                                  .blocks = (nf_u32)nf_ceil_div(records, RECORDS_CLEARED_BY_BLOCK),
                                  .threads = NF_PIPE_THREADS,
                                  .clear = {measure->of.groups.records_offset, records}};
    launches[1] = *piped;
}

nf_status nf_use_pipe(nf_queue *queue, const nf_pass *pass, nf_purpose purpose,
                      nf_gpu_launch *launches, int *count, nf_pipe_launch *pipe)
{
    nf_gpu_device *device = nf_gpu_device_of(queue);
    const int64_t groups = nf_pass_groups(pass);
    const int64_t in_unit = is_columns(&launches[MEASURE]) ? pass->size[NF_K2] : 1;
    const int64_t group_bytes = nf_pass_group_length(pass) * bytes_read_twice(pass);
    nf_key key;
    if (groups == in_unit ||
        nf_kernels[launches[MEASURE].kernel].vector != nf_kernels[launches[APPLY].kernel].vector ||
        groups * group_bytes < of_cache(device, MIN_X) ||
        in_unit * group_bytes > nf_largest_piped_unit(device) || !find_pipe_key(launches, &key))
        return NF_OK;

    *pipe = (nf_pipe_launch){.units = (nf_u32)(groups / in_unit), .groups = (nf_u32)in_unit};
    int64_t blocks = lay_out_grid(device, pass, &launches[MEASURE].argument);
    const bool is_grid = blocks != 0 && find_grid_key(&key);
    if (!is_grid)
        blocks = lay_out_periods(device, launches, in_unit * group_bytes, pipe);
    if (blocks == 0 || blocks >= NF_GPU_INDEX_LIMIT)
        return NF_OK;
    nf_gpu_launch piped = {.kernel = launches[APPLY].kernel,
                           .blocks = (nf_u32)blocks,
                           .threads = NF_PIPE_THREADS,
                           .overlaps = true,
                           .shared_bytes = is_grid ? NF_GRID_SHARED_BYTES : 0,
                           .pipe = pipe};
    for (int i = MEASURE; i <= APPLY; i++)
        piped.shared_bytes = (nf_u32)nf_larger(piped.shared_bytes, launches[i].shared_bytes);
    NF_TRY(nf_provide_kernel(queue, &key, purpose, &piped));
    nf_u32 at_once = piped.blocks, max_threads = 0;
    if (piped.keyed && is_grid)
        NF_TRY(device->driver->grid_limit(queue, &at_once));
    if (!piped.keyed || piped.blocks > at_once)
        return NF_OK;
    NF_TRY(device->driver->load_kernel(device, NF_KERNEL_clear_records, &max_threads));
    bind_stages(launches, groups, pipe);
    replace_launches(&piped, groups, launches);
    *count = 2;
    return NF_OK;
}
