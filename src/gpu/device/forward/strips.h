/* Where a block of the columns kernel works, and how it asks for its tiles. */

typedef struct nf_strip {
    nf_place place; /* the thread's first tile */
    nf_u32 end;     /* the row after the block's last; 0 for an idle thread */
    nf_u32 part;    /* which range of rows this is */
    nf_u32 slice;   /* the position along K0 and K1 from which it counts */
    nf_u32 first_group;
    nf_u32 groups;       /* how many the strip has */
    nf_u32 lane, height; /* the thread's position in the block */
} nf_strip;

NF_FN void locate_slice(const nf_launch *launch, nf_u32 slice, nf_u32 *at)
{
    at[NF_AT_K1] = take_along(NF_AT_K1, is_unit(NF_AT_K0), &slice, launch->k1);
    at[NF_AT_K0] = is_unit(NF_AT_K0) ? 0 : slice;
}

NF_FN nf_strip strip_of(const nf_launch *launch, nf_u32 number)
{
    nf_strip strip;
    nf_u32 block = ordered_block(launch, number);
    const nf_u32 index = take(&block, launch->shape.columns.strips);
    strip.part = take(&block, launch->parts);
    strip.height = thread_index();
    strip.lane = take(&strip.height, launch->shape.columns.lanes);

    strip.first_group = index * launch->shape.columns.strip_groups;
    strip.groups = min(launch->shape.columns.strip_groups,
                       launch->shape.columns.all_groups - strip.first_group);

    const nf_u32 first_row = strip.part * launch->shape.columns.block_rows;
    nf_u32 vector = index * launch->shape.columns.lanes.value + strip.lane;
    const bool busy = strip.height < launch->step && vector < launch->shape.columns.all_vectors;
    strip.slice = block;
    strip.place.at[NF_AT_R1] = take(&vector, launch->k2);
    locate_slice(launch, block + vector, strip.place.at);
    strip.place.at[NF_AT_K2] = 0;
    strip.place.at[NF_AT_R0] = first_row + strip.height;
    strip.end =
        busy ? min(first_row + launch->shape.columns.block_rows, launch->shape.columns.rows) : 0;
    strip.place.valid = strip.place.at[NF_AT_R0] < strip.end;
    return strip;
}

/* The start of the strip's group with this index. */
NF_FN nf_place place_of_column_group(const nf_launch *launch, const nf_strip *strip, nf_u32 index)
{
    const nf_u32 group = strip->first_group + index;
    const nf_u32 slices = quotient(group * launch->shape.columns.group_width / NF_VEC, launch->k2);
    nf_place place = {{0, 0, group - slices * launch->shape.columns.groups, 0, 0}, 1};
    locate_slice(launch, strip->slice + slices, place.at);
    return place;
}

/* The place of the tile that starts at `row`, which is before the strip's end. */
NF_FN nf_place tile_at(const nf_launch *launch, const nf_strip *strip, nf_u32 row)
{
    nf_place place = strip->place;
    place.at[NF_AT_R0] = row;
    place.valid = 1;
    if (NF_VEC == 1) {
        const nf_u32 later = strip->end - row - 1;
        place.valid +=
            later >= (NF_VECTORS - 1) * launch->step ? NF_VECTORS - 1 : later / launch->step;
    } else {
        NF_UNROLL
        for (nf_u32 j = 1; j < NF_VECTORS; j++)
            place.valid += row + j * launch->step < strip->end;
    }
    return place;
}

/* Asks for the tile that starts at `row`, so that it arrives while another is worked on: that of x
 * if it is wanted, and those of the operands that stream among the first `steps`. */
NF_FN void prefetch_tile(const nf_launch *launch, const nf_buffers *buffers, const nf_strip *strip,
                         nf_u32 row, bool with_x, int steps)
{
    if (row < strip->end) {
        const nf_place place = tile_at(launch, strip, row);
        if (with_x)
            prefetch_tensor(launch, buffers, 0, &place);
        prefetch_operands(launch, buffers, &place, 0, steps);
    }
}

/* Blocks end together, and memory would idle while they fold their tables. So each asks for the
 * first tile of a block that will take its place. */
NF_FN void prefetch_successor(const nf_launch *launch, const nf_buffers *buffers)
{
    if (!NF_PTX || launch->shape.columns.blocks_ahead == 0 ||
        block_index() + launch->shape.columns.blocks_ahead >= block_count())
        return;
    const nf_strip later = strip_of(launch, block_index() + launch->shape.columns.blocks_ahead);
    prefetch_tile(launch, buffers, &later, later.place.at[NF_AT_R0], true, NF_STEPS_BEFORE);
}

/* A compiled kernel starts to read x early, and leaves the tile packed until it needs it. Single
 * values don't pack, and would take too many registers. A reduction that walks only once does
 * better to spend them on its operands, or on more threads. */
enum {
    NF_ONLY_REDUCES = NF_STAT_REDUCES(NF_STATISTIC) && (NF_HAS_TAIL || NF_MODE == NF_MODE_PARTIAL),
    NF_READS_EARLY = NF_VEC > 1 && NF_CODE_ACCESS(NF_KEY(0)) == NF_ACCESS_VECTOR &&
                     !NF_IS_RARE(NF_KEY(0)) && !NF_ONLY_REDUCES
};

typedef struct nf_packed {
    nf_u32 words[NF_VECTORS][NF_VEC];
} nf_packed;

NF_FN void start_tile(const nf_launch *launch, const nf_buffers *buffers, const nf_strip *strip,
                      nf_u32 row, nf_packed *packed)
{
    nf_place place = strip->place;
    place.at[NF_AT_R0] = row;
    const nf_cursor x = cursor_of(launch, buffers, 0, &place);
    NF_UNROLL
    for (nf_u32 j = 0; j < NF_VECTORS; j++)
        load_packed(NF_X_TYPE, x.base + j * x.delta, row + j * launch->step < strip->end,
                    packed->words[j]);
}

NF_FN void unpack_tile(const nf_packed *packed, float *v)
{
    NF_UNROLL
    for (int j = 0; j < NF_VECTORS; j++)
        unpack_vector(NF_X_TYPE, packed->words[j], v + j * NF_VEC);
}
