/* Columns and grouped columns. A block takes a strip of whole groups, and a range of its rows.
 *
 * A thread keeps one vector of columns and walks down it a tile at a time, so what it knows of each
 * column stays in registers. A resident block walks twice; the second time the cache answers.
 */

typedef struct nf_strip {
    nf_place place;      /* the thread's first tile */
    nf_u32 end;          /* the row after the block's last; 0 for an idle thread */
    nf_u32 part;         /* which range of rows this is */
    nf_u32 first_group;  /* along K2 */
    nf_u32 groups;       /* how many the strip has */
    nf_u32 lane, height; /* the thread's position in the block */
} nf_strip;

NF_FN nf_strip strip_of(const nf_launch *launch)
{
    nf_strip strip;
    nf_u32 block = ordered_block(launch);
    const nf_u32 index = take(&block, launch->outer);
    strip.part = take(&block, launch->parts);
    strip.height = thread_index();
    strip.lane = take(&strip.height, launch->lanes);

    strip.first_group = index * launch->k2.value;
    strip.groups = min(launch->k2.value, launch->groups - strip.first_group);

    const nf_u32 first_row = strip.part * launch->full;
    strip.place.at[NF_AT_K1] = take(&block, launch->k1);
    strip.place.at[NF_AT_K0] = block;
    strip.place.at[NF_AT_K2] = 0;
    strip.place.at[NF_AT_R0] = first_row + strip.height;
    strip.place.at[NF_AT_R1] = index * launch->lanes.value + strip.lane;
    const bool busy = strip.height < launch->step && strip.place.at[NF_AT_R1] < launch->inner.value;
    strip.end = busy ? min(first_row + launch->full, launch->items) : 0;
    strip.place.valid = strip.place.at[NF_AT_R0] < strip.end;
    return strip;
}

/* Asks for the tile of x that starts at `row`, so that it arrives while another is worked on. */
NF_FN void prefetch_tile(const nf_launch *launch, const nf_buffers *buffers, const nf_strip *strip,
                         nf_u32 row)
{
    nf_place place = strip->place;
    place.at[NF_AT_R0] = row;
    const nf_cursor x = cursor_of(launch, buffers, 0, &place);
    NF_UNROLL
    for (nf_u32 j = 0; j < NF_VECTORS; j++) {
        if (row + j * launch->step < strip->end)
            prefetch_line(x.base + j * x.delta);
    }
}

/* The place of the tile that starts at `row`. */
NF_FN nf_place tile_at(const nf_launch *launch, const nf_strip *strip, nf_u32 row)
{
    nf_place place = strip->place;
    place.at[NF_AT_R0] = row;
    place.valid = 1;
    NF_UNROLL
    for (nf_u32 j = 1; j < NF_VECTORS; j++)
        place.valid += row + j * launch->step < strip->end;
    return place;
}

/* Fills the table: a line for each line of threads, with a record for each column. */
NF_FN void measure_columns(const nf_launch *launch, const nf_buffers *buffers,
                           const nf_strip *strip, NF_SHARED nf_record *table)
{
    const int statistic = statistic_of(launch), family = family_of(statistic);
    const nf_u32 advance = NF_VECTORS * launch->step;
    nf_tally tally;
    start_tally(family, &tally);
    NF_NO_UNROLL
    for (nf_u32 row = strip->place.at[NF_AT_R0]; row < strip->end; row += advance) {
        const nf_place place = tile_at(launch, strip, row);
        float v[NF_TILE] = {0};
        prefetch_tile(launch, buffers, strip, row + advance);
        run_steps(launch, buffers, &place, false, 0, launch->flags & NF_FLAG_APPLIES, v);
        add_to_tally(statistic, &tally, v, place.valid);
    }
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++)
        table[thread_index() * NF_VEC + i] = record_of_tally(family, &tally, i);
}

/* Folds the table's lower half onto its upper half until one of its `lines` is left. The loop runs
 * at least once, as in the merge. */
NF_FN void fold_lines(const nf_launch *launch, nf_u32 lines, NF_SHARED nf_record *table)
{
    const nf_u32 columns = launch->lanes.value * NF_VEC;
    block_barrier();
    do {
        const nf_u32 folded = lines / 2 * columns, distance = lines * columns - folded;
        NF_NO_UNROLL
        for (nf_u32 i = thread_index(); i < folded; i += block_size())
            table[i] =
                merge_records(family_of(statistic_of(launch)), table[i], table[i + distance]);
        lines -= lines / 2;
        block_barrier();
    } while (lines > 1);
}

/* Settles each group of the strip, a thread for each. Where the block goes on to apply, every
 * column's entry in the table then holds its nf_affine. */
NF_FN void settle_groups(const nf_launch *launch, const nf_buffers *buffers, const nf_strip *strip,
                         NF_SHARED nf_record *table)
{
    const int mode = mode_of(launch), statistic = statistic_of(launch);
    NF_NO_UNROLL
    for (nf_u32 group = thread_index(); group < strip->groups; group += block_size()) {
        NF_SHARED nf_record *columns = table + group * launch->width;
        nf_place place = strip->place;
        place.at[NF_AT_K2] = strip->first_group + group;
        nf_record record;
        if (mode == NF_MODE_GIVEN) {
            record = load_record(record_address(launch, buffers, &place, 0));
        } else {
            record = columns[0];
            NF_NO_UNROLL
            for (nf_u32 i = 1; i < launch->width; i++)
                record = merge_records(family_of(statistic), record, columns[i]);
        }
        if (mode == NF_MODE_PARTIAL)
            store_record(record_address(launch, buffers, &place, strip->part), record);
        else if (mode == NF_MODE_RESIDENT)
            write_group_outputs(launch, buffers, statistic, &place, record);
        if (applies(launch)) {
            const nf_affine affine = affine_of(statistic, record, launch->eps);
            const nf_record entry = {affine.shift, affine.scale, affine.offset, 0.0f};
            NF_NO_UNROLL
            for (nf_u32 i = 0; i < launch->width; i++)
                columns[i] = entry;
        }
    }
}

NF_FN void apply_columns(const nf_launch *launch, const nf_buffers *buffers, const nf_strip *strip,
                         const nf_held *held, NF_SHARED const nf_record *table)
{
    nf_affine affines[NF_VEC];
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++) {
        const nf_record entry = table[strip->lane * NF_VEC + i];
        const nf_affine affine = {entry.count, entry.center, entry.low};
        affines[i] = affine;
    }
    const nf_u32 advance = NF_VECTORS * launch->step;
    NF_NO_UNROLL
    for (nf_u32 row = strip->place.at[NF_AT_R0]; row < strip->end; row += advance) {
        const nf_place place = tile_at(launch, strip, row);
        float v[NF_TILE] = {0};
        prefetch_tile(launch, buffers, strip, row + advance);
        if (NF_COMPILED) {
            run_steps(launch, buffers, &place, false, held, false, v);
            normalize_tile(statistic_of(launch), affines, 1, NF_VEC, v);
            run_steps(launch, buffers, &place, true, held, false, v);
        } else {
            /* The same as a loop, so that this holds the interpreter once. */
            NF_NO_UNROLL
            for (int after = 0; after <= 1; after++) {
                run_steps(launch, buffers, &place, after, held, false, v);
                if (!after)
                    normalize_tile(statistic_of(launch), affines, 1, NF_VEC, v);
            }
        }
    }
}

NF_FN void columns(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared)
{
    NF_SHARED nf_record *table = (NF_SHARED nf_record *)shared;
    const nf_strip strip = strip_of(launch);
    nf_held held[NF_PACKED_CODES];
    hold_operands(launch, buffers, &strip.place, held);
    if (mode_of(launch) == NF_MODE_GIVEN) {
        prefetch_tile(launch, buffers, &strip, strip.place.at[NF_AT_R0]);
        wait_for_last_launch();
    } else {
        measure_columns(launch, buffers, &strip, table);
    }
    if (mode_of(launch) != NF_MODE_GIVEN || NF_COMPACT)
        fold_lines(launch, mode_of(launch) == NF_MODE_GIVEN ? 1 : launch->step, table);
    settle_groups(launch, buffers, &strip, table);
    block_barrier();
    if (applies(launch) && strip.end > 0)
        apply_columns(launch, buffers, &strip, held, table);
}
