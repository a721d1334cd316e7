/* Rows, segments and pointwise passes. A thread holds one tile from start to end.
 *
 * In the long kernel the tile is part of one group. In the short kernel each of its vectors is
 * part of another group, so that a row of a few vectors is still read by adjacent threads.
 */

/* `value` if tiles step along `axis`, else 0. A mask, because compilers turn a chain of comparisons
 * into an index, and an indexed array lives in memory. */
NF_FN nf_u32 if_stepping(const nf_launch *launch, int axis, nf_u32 value)
{
    return value & (0u - (launch->step_axes >> axis & 1));
}

/* This block's number in the order of groups, and within each of its parts. */
NF_FN nf_u32 block_in_rows(const nf_launch *launch, int rows)
{
    nf_u32 block = ordered_block(launch, block_index());
    if (rows == 1 && (launch->flags & NF_FLAG_ACROSS)) {
        const nf_u32 group = take(&block, launch->outer);
        block += group * launch->parts.value;
    }
    return block;
}

/* Groups that stay in registers are too short to be cut into chunks. */
NF_FN bool may_have_chunks(const nf_launch *launch)
{
    return !NF_COMPILED ||
           (mode_of(launch) != NF_MODE_RESIDENT && mode_of(launch) != NF_MODE_CLUSTER);
}

/* The place of tile number `item` of a group, which may be past the last group or tile. */
NF_FN nf_place place_in_rows(const nf_launch *launch, int rows, nf_u32 group, nf_u32 item)
{
    const bool inside = group < launch->groups && item < launch->items;
    nf_place place = place_of_group(launch, group);
    place.at[NF_AT_R1] = take(&item, launch->inner);
    place.at[NF_AT_R0] = item;
    nf_u32 start = 0;
    NF_UNROLL
    for (int axis = 0; axis < NF_AT_COUNT; axis++) {
        if ((axis <= NF_AT_K2) == (rows > 1))
            start |= if_stepping(launch, axis, place.at[axis]);
    }
    place.valid = launch->full + (start < launch->rest);
    if (rows == 1 && may_have_chunks(launch) && (launch->flags & NF_FLAG_CHUNKS)) {
        const nf_u32 lane = start % NF_CHUNK_TILES;
        const bool is_last = start + NF_CHUNK_TILES >= launch->inner.value;
        place.at[NF_AT_R1] = (start - lane) * NF_VECTORS + lane;
        place.valid = is_last ? launch->full + (lane < launch->rest) : NF_VECTORS;
    }
    place.valid = inside ? place.valid : 0;
    return place;
}

/* The group of the thread's row r. */
NF_FN nf_place place_of_row(const nf_launch *launch, const nf_place *place, nf_u32 r)
{
    nf_place row = *place;
    NF_UNROLL
    for (int axis = 0; axis <= NF_AT_K2; axis++)
        row.at[axis] += if_stepping(launch, axis, r * launch->step);
    return row;
}

/* Asks L2 for the same tile of a group that a later block takes. Memory then stays busy while a
 * multiprocessor's blocks compute or wait. The interpreter has no instructions to spare in 16 bits.
 */
NF_FN void prefetch_later_group(const nf_launch *launch, const nf_buffers *buffers, nf_place place)
{
    place.at[NF_AT_K2] += launch->ahead;
    if (NF_PTX && (NF_COMPILED || NF_VEC == 4) && place.at[NF_AT_K2] < launch->k2.value) {
        prefetch_tensor(launch, buffers, 0, &place);
        prefetch_operands(launch, buffers, &place, 0, NF_STEPS_BEFORE);
    }
}

NF_FN void read_given_rows(const nf_launch *launch, const nf_buffers *buffers, int rows,
                           const nf_place *place, nf_record *records)
{
    NF_UNROLL
    for (int r = 0; r < rows; r++) {
        const nf_place row = place_of_row(launch, place, r);
        records[r] = empty_record(NF_FAMILY_MOMENTS);
        if (r < place->valid)
            records[r] = await_record(record_address(launch, buffers, &row, 0));
    }
}

NF_FN void write_rows_outputs(const nf_launch *launch, const nf_buffers *buffers, int rows,
                              const nf_place *place, const nf_record *records)
{
    NF_NO_UNROLL
    for (int r = 0; r < min(rows, place->valid); r++) {
        const nf_place row = place_of_row(launch, place, r);
        nf_record record = records[0];
        NF_UNROLL
        for (int other = 1; other < rows; other++)
            record = pick_record(other == r, records[other], record);
        write_group_outputs(launch, buffers, statistic_of(launch), &row, record);
    }
}

/* The values in one block's part of a group: its tiles with `full` vectors, and among them those
 * with one more. Tiles run along R1 first. */
NF_FN float values_in_part(const nf_launch *launch, nf_u32 part)
{
    nf_u32 ends[2] = {part * block_size(), min((part + 1) * block_size(), launch->items)};
    const nf_u32 tiles = ends[1] - ends[0];
    NF_UNROLL
    for (int i = 0; i < 2; i++) {
        if (launch->step_axes == 1 << NF_AT_R1) {
            const nf_u32 along = take(&ends[i], launch->inner);
            ends[i] = ends[i] * launch->rest + min(along, launch->rest);
        } else {
            ends[i] = min(ends[i], launch->rest * launch->inner.value);
        }
    }
    return (float)((tiles * launch->full + ends[1] - ends[0]) * NF_VEC);
}

NF_FN void measure_rows(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared,
                        int rows, const nf_place *place, nf_u32 part, const float *v,
                        nf_record *records)
{
    const int mode = mode_of(launch), statistic = statistic_of(launch);
    const bool whole = rows > 1 || mode == NF_MODE_RESIDENT;
    nf_u32 thread = thread_index();
    const nf_u32 lane = whole ? take(&thread, launch->lanes) : measures(launch) ? thread : 0;
    const nf_team team = team_of(launch->width, lane, shared);
    const float count = whole ? launch->length : values_in_part(launch, part);
    team_records(&team, rows, statistic, is_coarse(launch), v, place->valid, count, records);
#ifdef NF_HAS_CLUSTERS
    if (!whole && mode == NF_MODE_CLUSTER)
        records[0] = cluster_record(family_of(statistic), part, launch->parts.value, records[0]);
#endif
    if (team.lane == 0 && measures(launch) && (whole || part == 0) &&
        has_group_outputs(launch, statistic))
        write_rows_outputs(launch, buffers, rows, place, records);
}

NF_FN void rows_statistic(const nf_launch *launch, const nf_buffers *buffers,
                          NF_SHARED float *shared, int rows, const nf_place *place, nf_u32 part,
                          float *v)
{
    nf_record records[NF_VECTORS];
    if (measures(launch) || NF_COMPACT)
        measure_rows(launch, buffers, shared, rows, place, part, v, records);
    if (mode_of(launch) == NF_MODE_GIVEN)
        read_given_rows(launch, buffers, rows, place, records);
    if (mode_of(launch) == NF_MODE_POINTWISE || !applies(launch))
        return;
    nf_affine affines[NF_VECTORS];
    NF_UNROLL
    for (int r = 0; r < rows; r++)
        affines[r] = affine_of(statistic_of(launch), records[r], launch->eps);
    normalize_tile(statistic_of(launch), affines, rows, 1, v);
}

NF_FN void run_rows(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared,
                    int rows)
{
#ifdef NF_HAS_CLUSTERS
    if (rows == 1 && mode_of(launch) == NF_MODE_CLUSTER)
        cluster_start(launch->parts.value);
#endif
    nf_u32 block = block_in_rows(launch, rows), group = block * block_size() + thread_index();
    const nf_u32 item = take(&group, launch->lanes), part = take(&block, launch->parts);
    const nf_place place = place_in_rows(launch, rows, group, turned(launch, group, item));
    nf_held held[NF_CODE_COUNT];
    float v[NF_TILE] = {0};
    if (mode_of(launch) == NF_MODE_GIVEN)
        wait_for_last_launch();
    if (rows == 1 && measures(launch))
        prefetch_later_group(launch, buffers, place);

    if (NF_COMPILED || NF_COMPACT) {
        prefetch_operands(launch, buffers, &place, NF_STEPS_BEFORE, NF_CODE_COUNT);
        run_steps(launch, buffers, &place, false, held, false, v);
        hold_operands(launch, buffers, &place, held);
        rows_statistic(launch, buffers, shared, rows, &place, part, v);
        if (applies(launch))
            run_steps(launch, buffers, &place, true, held, false, v);
    } else {
        /* The same as a loop, so that the kernel holds the interpreter once. */
        NF_NO_UNROLL
        for (int after = 0; after <= (int)applies(launch); after++) {
            run_steps(launch, buffers, &place, after, held, false, v);
            if (!after)
                rows_statistic(launch, buffers, shared, rows, &place, part, v);
        }
    }
    if (is_staged(launch))
        write_staged(launch, buffers, shared, place.valid, v);
}

NF_FN void long_rows(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared)
{
    run_rows(launch, buffers, shared, 1);
}

NF_FN void short_rows(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared)
{
    run_rows(launch, buffers, shared, NF_VECTORS);
}
