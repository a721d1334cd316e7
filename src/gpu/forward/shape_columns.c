/* The launch shape of the columns kernel. */
#include "gpu/forward/plan.h"

enum {
    /* Each part of a group spans at least this many bytes of x, which keeps its records, with the
     * merged one, under 1% of x. */
    MIN_PART_BYTES = 2560,
    /* Tiles that a thread should have to itself before more threads go down the columns. */
    MIN_TILES = 2,
    /* Strips are wide, for long runs in memory. Those that measure are less so, since a part must
     * be tall, and the taller the narrower its groups: blocks would be too large and too few. */
    APPLIED_STRIP_BYTES = 512,
    MEASURED_STRIP_BYTES = 256,
    NARROW_STRIP_BYTES = 128,
    NARROW_GROUP = 4,
    TALL_ROWS = 1024,
    /* A block of 512 threads holds so many rows of a warp's columns. */
    INTERLEAVED_ROWS = 512,
    /* Tiles for each thread of a block that measures, to pay for its table. Blocks that apply take
     * one, so those that run together cover a short stretch of x. */
    MEASURED_TILES = 3,
    RESIDENT_TILES = 8, /* a group is split only from twice this many */
    /* Blocks that measure on a multiprocessor at once. */
    MEASURING_BLOCKS = 3,
};

/* Whether K2 and R1 are one run in each tensor that tiles touch. */
static bool has_flat_columns(const nf_pass *pass)
{
    const bool applies = nf_pass_applies(pass);
    for (int i = 0; i < (applies ? pass->step_count : pass->steps_before); i++) {
        const int operand = pass->steps[i].operand;
        if (operand != NF_NO_OPERAND && !nf_is_one_run(pass, &pass->operands[operand]))
            return false;
    }
    return nf_is_one_run(pass, &pass->x) && (!applies || nf_is_one_run(pass, &pass->y));
}

/* The fewest vectors that end where a group ends. */
static int64_t vectors_of_whole_groups(int64_t width, int vector)
{
    return width / nf_smaller(width & -width, vector);
}

static int64_t lanes_of_strips(int64_t row_vectors, int64_t strips, int64_t unit, int64_t threads)
{
    return nf_smaller(nf_round_up(nf_ceil_div(row_vectors, strips), unit), threads / unit * unit);
}

/* The share of the blocks' threads that have a vector. */
static double busy_share(int64_t row_vectors, int64_t lanes, int64_t max_height, int64_t threads)
{
    const int64_t height = nf_smaller(threads / lanes, max_height),
                  strips = nf_ceil_div(row_vectors, lanes);
    return (double)(row_vectors * height) / (double)(strips * threads);
}

/* Threads side by side: a multiple of `unit` near `wanted` that cuts the row into even strips. They
 * are a little wider than that, unless it leaves many of a block's threads idle. */
static int64_t strip_lanes(int64_t row_vectors, int64_t wanted, int64_t unit, int64_t max_height,
                           int64_t threads)
{
    const int64_t strips = nf_larger(row_vectors / wanted, 1);
    const int64_t wide = lanes_of_strips(row_vectors, strips, unit, threads),
                  narrow = lanes_of_strips(row_vectors, strips + 1, unit, threads);
    const double gain = busy_share(row_vectors, narrow, max_height, threads) /
                        busy_share(row_vectors, wide, max_height, threads);
    return gain > 1.15 ? narrow : wide;
}

/* How blocks cover the columns. */
typedef struct layout {
    int64_t row_vectors, lanes, height;
    int64_t block_rows;
    int64_t slices; /* the positions along K0 and K1 that lie end to end in the strips */
} layout;

static layout lay_out(const nf_pass *pass, bool given, int vector, int64_t threads)
{
    const int64_t rows = pass->size[NF_R0], width = pass->size[NF_R1];
    const int64_t vectors = NF_VECTORS_PER_TILE(vector),
                  unit = vectors_of_whole_groups(width, vector);
    const int64_t useful_height = nf_larger(rows / (MIN_TILES * vectors), 1);
    layout l = {.row_vectors = pass->size[NF_K2] * width / vector, .slices = 1};
    if (2 * l.row_vectors * useful_height <= threads) {
        const int64_t slices = pass->size[NF_K0] * pass->size[NF_K1];
        l.lanes = threads / useful_height / unit * unit;
        l.height = useful_height;
        l.block_rows = rows;
        l.slices = slices * l.row_vectors * vector < NF_GPU_INDEX_LIMIT / 2 ? slices : 1;
        return l;
    }

    const int64_t bytes = nf_element_bytes(pass->x.dtype);
    const bool is_tall = rows >= TALL_ROWS;
    const int64_t strip_bytes = given                             ? APPLIED_STRIP_BYTES
                                : width < NARROW_GROUP && is_tall ? NARROW_STRIP_BYTES
                                                                  : MEASURED_STRIP_BYTES;
    const int64_t wanted = nf_larger(strip_bytes / (vector * bytes), threads / useful_height);
    const int64_t max_height = nf_ceil_div(rows, vectors);
    l.lanes = strip_lanes(l.row_vectors, wanted, unit, max_height, threads);
    l.height = nf_smaller(threads / l.lanes, max_height);

    const int64_t sweep =
        l.height * vectors; /* rows that the block covers with one tile a thread */
    const int64_t tiles = given                               ? 1
                          : rows < 2 * sweep * RESIDENT_TILES ? RESIDENT_TILES
                                                              : MEASURED_TILES;
    const int64_t part_rows =
        nf_larger(sweep * tiles, given ? 1 : nf_ceil_div(MIN_PART_BYTES, width * bytes));
    l.block_rows = nf_round_up(nf_ceil_div(rows, nf_larger(rows / part_rows, 1)), sweep);
    return l;
}

/* Groups that span the samples have no batch to fill the device with, nor to multiply their
 * records. So where a few rounds of blocks measure them, there are as many parts as make the last
 * one whole. */
static void fill_rounds(const nf_gpu_device *device, const nf_pass *pass, int vector, layout *l)
{
    /* Whole rounds of either two or three blocks on each multiprocessor. */
    enum { ROUND_BLOCKS = 6, MANY_ROUNDS = 4, SPARE_BYTES = 512 << 10 };
    const int64_t rows = pass->size[NF_R0], sweep = l->height * NF_VECTORS_PER_TILE(vector);
    const int64_t round = (int64_t)ROUND_BLOCKS * device->base.info.compute_units;
    const int64_t slices = pass->size[NF_K0] * pass->size[NF_K1];
    const int64_t strips = slices * nf_ceil_div(l->row_vectors, l->lanes);
    const int64_t parts = nf_ceil_div(rows, l->block_rows);
    if (parts == 1 || parts * strips >= MANY_ROUNDS * round)
        return;
    const int64_t most =
        nf_smaller(parts + SPARE_BYTES / (nf_pass_groups(pass) * (int64_t)sizeof(nf_stats)),
                   rows / (MIN_TILES * sweep));
    const int64_t wanted = nf_smaller(nf_round_up(parts * strips, round) / strips, most);
    if (wanted > parts)
        l->block_rows = nf_round_up(nf_ceil_div(rows, wanted), sweep);
}

/* Where y lies in planes, each thread takes runs of one column, and writes them in packets. */
static layout lay_out_runs(const nf_pass *pass, int64_t threads)
{
    const int64_t width = pass->size[NF_R1], columns = pass->size[NF_K2] * width;
    const int64_t strips = nf_ceil_div(columns, threads / width * width);
    return (layout){.row_vectors = columns,
                    .lanes = lanes_of_strips(columns, strips, width, threads),
                    .height = 1,
                    .block_rows = (int64_t)MIN_TILES * NF_VECTORS_PER_TILE(1),
                    .slices = 1};
}

/* A second walk is dear, even from the cache, where it has single values, or few rows for which it
 * takes each exponential again. */
bool nf_holds_columns_in_teams(const nf_pass *pass)
{
    enum { TILE = NF_VECTORS_PER_TILE(1) };
    const int64_t rows = pass->size[NF_R0];
    if (!nf_can_interleave(pass) || !nf_pass_applies(pass) || pass->records_given ||
        rows > INTERLEAVED_ROWS)
        return false;
    return nf_vector_length(pass, pass->size[NF_K2]) == 1 || !has_flat_columns(pass) ||
           (pass->statistic == NF_STAT_SOFTMAX && 2 * rows >= TILE && rows <= TILE);
}

nf_status nf_shape_columns(nf_gpu_device *device, const nf_pass *pass, bool given,
                           nf_gpu_launch *launch)
{
    const int64_t rows = pass->size[NF_R0], width = pass->size[NF_R1];
    const int64_t columns = pass->size[NF_K2] * width;
    if (!has_flat_columns(pass) || nf_holds_columns_in_teams(pass) ||
        nf_larger(rows, columns) >= NF_GPU_INDEX_LIMIT / 2)
        return NF_OK;
    const bool writes_runs = given && nf_lies_in_packets(device, pass, &pass->y, NF_R0);
    const int vector =
        writes_runs ? 1 : (given ? nf_streaming_vector_length : nf_vector_length)(pass, columns);
    int64_t threads = 0;
    NF_TRY(nf_use_general_kernel(device, NF_BODY_columns, vector, launch, &threads));
    if (vectors_of_whole_groups(width, vector) > threads)
        return NF_OK;

    layout l = writes_runs ? lay_out_runs(pass, threads) : lay_out(pass, given, vector, threads);
    if (!given && pass->reduces_batch)
        fill_rounds(device, pass, vector, &l);
    if (writes_runs && device->warp)
        threads = nf_round_up(l.lanes, device->warp);
    const int64_t parts = nf_ceil_div(rows, l.block_rows),
                  strips = nf_ceil_div(l.slices * l.row_vectors, l.lanes);
    const int64_t blocks = pass->size[NF_K0] * pass->size[NF_K1] / l.slices * parts * strips;
    if (blocks >= NF_GPU_INDEX_LIMIT)
        return NF_OK;

    launch->blocks = (nf_u32)blocks;
    launch->threads = (nf_u32)threads;
    launch->shared_bytes =
        (nf_u32)((given ? l.lanes : threads) * vector * (int64_t)sizeof(nf_stats));
    const bool has_whole_singles = vector == 1 && rows >= l.height * NF_VECTORS_PER_TILE(1);
    launch->traits =
        nf_unit_traits(pass->size, NF_K1) | (has_whole_singles ? NF_TRAIT_DEPTH(1, 0) : 0);
    nf_launch *argument = &launch->argument;
    /* Strips of single values begin and end within sectors. The few blocks that hold tall ones
     * would write so slowly that a launch of wide strips is worth a second read from memory. */
    const bool applies_apart = vector == 1 && rows >= TALL_ROWS && nf_pass_applies(pass);
    argument->mode = given                        ? NF_MODE_GIVEN
                     : parts > 1 || applies_apart ? NF_MODE_PARTIAL
                                                  : NF_MODE_RESIDENT;
    argument->flags = writes_runs ? NF_FLAG_RUNS : 0;
    argument->k1 = nf_divisor_of(pass->size[NF_K1]);
    argument->k2 = nf_divisor_of(l.row_vectors);
    argument->parts = nf_divisor_of(parts);
    argument->step_axes = 1u << NF_R0;
    argument->step = (nf_u32)l.height;
    argument->shape.columns = (nf_columns_shape){
        .lanes = nf_divisor_of(l.lanes),
        .strips = nf_divisor_of(strips),
        .all_vectors = (nf_u32)(l.slices * l.row_vectors),
        .all_groups = (nf_u32)(l.slices * pass->size[NF_K2]),
        .groups = (nf_u32)pass->size[NF_K2],
        .strip_groups = (nf_u32)(l.lanes * vector / width),
        .group_width = (nf_u32)width,
        .rows = (nf_u32)rows,
        .block_rows = (nf_u32)l.block_rows,
        .blocks_ahead = (nf_u32)(MEASURING_BLOCKS * device->base.info.compute_units)};
    return NF_OK;
}
