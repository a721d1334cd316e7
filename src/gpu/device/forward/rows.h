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
        const nf_u32 group = take(&block, launch->shape.rows.groups);
        block += group * launch->parts.value;
    }
    return block;
}

NF_FN bool has_interleaved_teams(const nf_launch *launch)
{
    return interleaves(launch->flags & NF_FLAG_INTERLEAVED);
}

NF_FN nf_u32 teams_in_block(const nf_launch *launch)
{
    return quotient(block_size(), launch->shape.rows.lanes);
}

NF_FN nf_u32 thread_in_rows(const nf_launch *launch)
{
    return has_interleaved_teams(launch) ? deinterleaved(thread_index(), teams_in_block(launch))
                                         : thread_index();
}

/* Single values are not cut into chunks, and groups that stay in registers are too short. */
NF_FN bool may_have_chunks(const nf_launch *launch)
{
    return NF_VEC > 1 && (!NF_COMPILED || (mode_of(launch) != NF_MODE_RESIDENT &&
                                           mode_of(launch) != NF_MODE_CLUSTER));
}

NF_FN bool has_tile(const nf_launch *launch, nf_u32 group, nf_u32 item)
{
    return group < launch->shape.rows.groups.value && item < launch->shape.rows.items;
}

/* Where the depth is known, threads without a tile are gone, and no guard is needed for them. Only
 * NVIDIA's barriers and shuffles let some of a block's threads leave. */
enum { NF_SHEDS_THREADS = NF_PTX && NF_KNOWS_DEPTH };

/* The place of tile number `item` of a group, which may be past the last group or tile. */
NF_FN nf_place place_in_rows(const nf_launch *launch, int rows, nf_u32 group, nf_u32 item)
{
    nf_place place = place_of_group(launch, group);
    locate_item(item, launch->shape.rows.inner, place.at);
    nf_u32 start = 0;
    NF_UNROLL
    for (int axis = 0; axis < NF_AT_COUNT; axis++) {
        if ((axis <= NF_AT_K2) == (rows > 1))
            start |= if_stepping(launch, axis, place.at[axis]);
    }
    place.valid = launch->shape.rows.full + (start < launch->shape.rows.rest);
    if (rows == 1 && may_have_chunks(launch) && (launch->flags & NF_FLAG_CHUNKS)) {
        const nf_u32 lane = start & (launch->step - 1);
        const bool is_last = start + launch->step >= launch->shape.rows.inner.value;
        place.at[NF_AT_R1] = (start - lane) * NF_VECTORS + lane;
        place.valid =
            is_last ? launch->shape.rows.full + (lane < launch->shape.rows.rest) : NF_VECTORS;
    }
    if (NF_VEC == 1 && mode_of(launch) == NF_MODE_POINTWISE && (launch->flags & NF_FLAG_RUNS)) {
        const bool is_last = item + launch->shape.rows.inner.value >= launch->shape.rows.items;
        place.at[NF_AT_R0] *= NF_VECTORS;
        place.valid = is_last ? launch->shape.rows.full : NF_VECTORS;
    }
    place.valid = NF_SHEDS_THREADS || has_tile(launch, group, item) ? within_depth(place.valid) : 0;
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
    place.at[NF_AT_K2] += launch->shape.rows.groups_ahead;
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
    nf_u32 ends[2] = {part * block_size(),
                      min((part + 1) * block_size(), launch->shape.rows.items)};
    const nf_u32 tiles = ends[1] - ends[0];
    NF_UNROLL
    for (int i = 0; i < 2; i++) {
        if (launch->step_axes == 1 << NF_AT_R1) {
            const nf_u32 along = take(&ends[i], launch->shape.rows.inner);
            ends[i] = ends[i] * launch->shape.rows.rest + min(along, launch->shape.rows.rest);
        } else {
            ends[i] = min(ends[i], launch->shape.rows.rest * launch->shape.rows.inner.value);
        }
    }
    return (float)((tiles * launch->shape.rows.full + ends[1] - ends[0]) * NF_VEC);
}

/* One of a pass's statistics. */
typedef struct nf_stage {
    int statistic;
    float eps;
    bool is_inner;
    int end;                    /* of the steps before it */
    nf_u32 positions, cos, sin; /* the codes of the last three of those */
} nf_stage;

/* The statistic that follows the steps before `end`, where that step's code is `code`. */
NF_FN nf_stage stage_at(const nf_launch *launch, int end, nf_u32 code, bool is_inner,
                        nf_u32 positions, nf_u32 cos, nf_u32 sin)
{
    const nf_stage stage = {is_inner ? NF_CODE_NUMBER(code) : statistic_of(launch),
                            is_inner ? launch->steps[end].a : launch->eps,
                            is_inner,
                            end,
                            positions,
                            cos,
                            sin};
    return stage;
}

#define NF_COMPILED_STAGE(end, is_inner)                                                           \
    stage_at(launch, (end) % NF_LAUNCH_STEPS, NF_KEY(end), is_inner, NF_CODE_BEFORE(end, 3),       \
             NF_CODE_BEFORE(end, 2), NF_CODE_BEFORE(end, 1))

NF_FN nf_stage interpreted_stage(const nf_launch *launch, int end, bool is_inner)
{
    return stage_at(launch, end, is_inner ? launch->steps[end].code : 0, is_inner,
                    launch->steps[max(end - 3, 0)].code, launch->steps[max(end - 2, 0)].code,
                    launch->steps[end - 1].code);
}

NF_FN void find_table(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                      int index, nf_u32 code, nf_table *table)
{
    index = max(index, 0);
    table->code = code;
    table->cursor = cursor_of(launch, buffers, tensor_at(launch, index), place);
    table->rows = launch->steps[index].a;
    table->pitch = launch->steps[index].b;
}

/* For a barrier, it is enough to know that a short row's team lies within a warp. */
NF_FN nf_u32 team_of_rows(const nf_launch *launch, int rows)
{
    return rows > 1 ? 1 : has_interleaved_teams(launch) ? block_size() : launch->shape.rows.team;
}

/* In shared memory a long row lies where its team's tiles would, and short rows vector by vector.
 */
NF_FN void rotate_rows(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared,
                       int rows, const nf_place *place, nf_stage stage, float *v)
{
    const bool has_tables = is_argument(stage.sin);
    const int first_thread =
        (int)(quotient(thread_index(), launch->shape.rows.lanes) * launch->shape.rows.lanes.value);
    nf_rotation r;
    r.in_halves = stage.statistic == NF_STAT_ROTATE_HALVES;
    r.pairs = (int)stage.eps;
    r.sign = 1.0f;
    r.valid = place->valid;
    r.position = (int)place->at[NF_AT_R1] * NF_VEC;
    r.position_step = rows > 1 ? 0 : (int)launch->step * NF_VEC;
    r.row = first_thread * (rows > 1 ? NF_VEC : (int)NF_TILE);
    r.row_step = rows > 1 ? (int)block_size() * NF_VEC : 0;
    find_table(launch, buffers, place, stage.end - 3,
               has_tables && is_argument(stage.positions) ? stage.positions : 0, &r.positions);
    find_table(launch, buffers, place, stage.end - 2, has_tables ? stage.cos : 0, &r.cos);
    find_table(launch, buffers, place, stage.end - 1, has_tables ? stage.sin : 0, &r.sin);
    rotate_tile(&r, stage.statistic, NF_COMPILED && turns_in_vectors(stage.cos, stage.sin),
                team_of_rows(launch, rows), NF_VECTORS, shared, v);
}

NF_FN void measure_rows(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared,
                        int rows, nf_u32 part, const nf_place *place, nf_stage stage,
                        const float *v, nf_record *records)
{
    const int mode = mode_of(launch), statistic = stage.statistic;
    const bool whole = rows > 1 || mode == NF_MODE_RESIDENT;
    nf_u32 thread = thread_in_rows(launch);
    const nf_u32 lane = whole              ? take(&thread, launch->shape.rows.lanes)
                        : measures(launch) ? thread
                                           : 0;
    nf_team team = team_of(launch->shape.rows.team, lane, shared);
    if (has_interleaved_teams(launch))
        interleave_team(teams_in_block(launch), &team);
    const float count = whole ? launch->length : values_in_part(launch, part);
    team_records(&team, rows, statistic, is_coarse(launch), counts_ties(launch) && !stage.is_inner,
                 v, place->valid, count, records);
#ifdef NF_HAS_CLUSTERS
    if (!whole && mode == NF_MODE_CLUSTER)
        records[0] = cluster_record(family_of(statistic), part, launch->parts.value, records[0]);
#endif
    if (team.lane == 0 && measures(launch) && (whole || part == 0) && !stage.is_inner &&
        !NF_HAS_TAIL && has_group_outputs(launch, statistic))
        write_rows_outputs(launch, buffers, rows, place, records);
}

/* The barrier frees shared memory for the next statistic. */
NF_FN void rows_statistic(const nf_launch *launch, const nf_buffers *buffers,
                          NF_SHARED float *shared, int rows, nf_u32 part, const nf_place *place,
                          nf_stage stage, float *v)
{
    nf_record records[NF_VECTORS];
    const bool rotates = NF_STAT_ROTATES(stage.statistic),
               takes_all_paths = NF_COMPACT && !NF_COMPILED;
    NF_IF_KEY (NF_MAY_ROTATE) {
        if (rotates || takes_all_paths)
            rotate_rows(launch, buffers, shared, rows, place, stage, v);
    }
    if (takes_all_paths)
        block_barrier();
    if (((measures(launch) || NF_COMPACT) && !rotates) || takes_all_paths)
        measure_rows(launch, buffers, shared, rows, part, place, stage, v, records);
    if (stage.is_inner || takes_all_paths)
        team_barrier(team_of_rows(launch, rows));
    if (rotates)
        return;
    if (mode_of(launch) == NF_MODE_GIVEN)
        read_given_rows(launch, buffers, rows, place, records);
    if (mode_of(launch) == NF_MODE_POINTWISE || !(applies(launch) || stage.is_inner))
        return;
    nf_affine affines[NF_VECTORS];
    NF_UNROLL
    for (int r = 0; r < rows; r++)
        affines[r] = affine_of(stage.statistic, records[r], stage.eps);
    normalize_tile(stage.statistic, affines, rows, 1, v);
}

NF_FN void compiled_rows(const nf_launch *launch, const nf_buffers *buffers,
                         NF_SHARED float *shared, int rows, nf_u32 part, const nf_place *place,
                         float *v)
{
    nf_held held[NF_CODE_COUNT];
    nf_slots slots;
    slots.stage = shared;
    prefetch_operands(launch, buffers, place, NF_STEPS_BEFORE, NF_CODE_COUNT);
#define NF_UP_TO(first, end)                                                                       \
    if ((int)(end) < (int)NF_KEY_CODES) {                                                          \
        run_compiled(launch, buffers, place, first, end, held, false, &slots, v);                  \
        rows_statistic(launch, buffers, shared, rows, part, place, NF_COMPILED_STAGE(end, true),   \
                       v);                                                                         \
    }
    NF_UP_TO(0, NF_INNER_0)
    NF_UP_TO(NF_INNER_0 + 1, NF_INNER_1)
    NF_UP_TO(NF_INNER_1 + 1, NF_INNER_2)
#undef NF_UP_TO
    run_compiled(launch, buffers, place, NF_LAST_INNER + 1, NF_STEPS_BEFORE, held, false, &slots,
                 v);
    hold_operands(launch, buffers, place, held);
    rows_statistic(launch, buffers, shared, rows, part, place,
                   NF_COMPILED_STAGE(NF_STEPS_BEFORE, false), v);
    NF_IF_KEY (NF_HAS_TAIL) {
        if (place->valid > 0 && place->at[NF_AT_R0] == 0 && place->at[NF_AT_R1] == 0)
            run_tail(launch, buffers, *place, rows > 1 ? place->valid : 1, held, v);
    } else if (applies(launch)) {
        run_steps(launch, buffers, place, true, held, false, &slots, v);
    }
}

/* A loop, so that the kernel holds the interpreter once. A compact one can't leave it before the
 * barriers. */
NF_FN void interpreted_rows(const nf_launch *launch, const nf_buffers *buffers,
                            NF_SHARED float *shared, int rows, nf_u32 part, const nf_place *place,
                            float *v)
{
    const int inner = launch->inner_count, last = inner + (!NF_COMPACT && applies(launch));
    nf_slots slots;
    int number = 0, first = 0;
    NF_NO_UNROLL_DO
    do {
        const int end =
            number <= inner ? launch->ends[number] : launch->step_count - is_staged(launch);
        interpret(launch, buffers, place, first, end, false, true, &slots, v);
        const bool is_inner = number < inner;
        if (NF_COMPACT || number <= inner)
            rows_statistic(launch, buffers, shared, rows, part, place,
                           interpreted_stage(launch, end, is_inner), v);
        first = end + is_inner;
    } while (++number <= last);
    if (NF_COMPACT && applies(launch))
        run_steps(launch, buffers, place, true, 0, false, &slots, v);
}

NF_FN void run_rows(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared,
                    int rows)
{
#ifdef NF_HAS_CLUSTERS
    if (rows == 1 && mode_of(launch) == NF_MODE_CLUSTER)
        cluster_start(launch->parts.value);
#endif
    nf_u32 block = block_in_rows(launch, rows),
           group = block * block_size() + thread_in_rows(launch);
    const nf_u32 item = take(&group, launch->shape.rows.lanes), part = take(&block, launch->parts);
    if (NF_SHEDS_THREADS && is_staged(launch))
        group = min(group, launch->shape.rows.groups.value - 1);
    if (NF_SHEDS_THREADS && !has_tile(launch, group, item))
        return;
    const nf_place place = place_in_rows(launch, rows, group, turned(launch, group, item));
    float v[NF_TILE] = {0};
    wait_for_last_launch();
    if (launch->flags & NF_FLAG_BRIEF)
        let_next_launch_start();
    if (rows == 1 && measures(launch))
        prefetch_later_group(launch, buffers, place);
    /* Short rows prefetch only where registers leave room for few blocks. */
    if (NF_PTX && NF_COMPILED && (NF_HAS_SLOTS || NF_INNER_COUNT > 0 || NF_MAY_ROTATE) &&
        rows > 1 && has_tile(launch, group + launch->shape.rows.groups_ahead, item)) {
        const nf_place later =
            place_in_rows(launch, rows, group + launch->shape.rows.groups_ahead, item);
        prefetch_tensor(launch, buffers, 0, &later);
    }

    NF_IF_KEY (NF_COMPILED)
        compiled_rows(launch, buffers, shared, rows, part, &place, v);
    else
        interpreted_rows(launch, buffers, shared, rows, part, &place, v);
    if (is_staged(launch))
        write_staged(launch, buffers, tensor_of_y(launch), type_of_y(launch), shared, &place, v);
}

NF_FN void long_rows(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared)
{
    run_rows(launch, buffers, shared, 1);
}

NF_FN void short_rows(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared)
{
    run_rows(launch, buffers, shared, NF_VECTORS);
}
