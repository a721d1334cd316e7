/* Columns and grouped columns. A block takes a strip of whole groups, and a range of its rows.
 *
 * A thread keeps one vector of columns and walks down it a tile at a time, so what it knows of each
 * column stays in registers. A resident block walks twice; the second time the cache answers.
 */

/* Guards would double the work on single values, so whole tiles may have code of their own. */
enum { NF_PARTS_WHOLE_TILES = NF_KNOWS_DEPTH && !NF_COMPACT };

/* So may half tiles, where a reduction has so few rows that the rest would be much of its work. */
enum { NF_PARTS_HALF_TILES = NF_HAS_TAIL && !NF_COMPACT && NF_VEC > 1 && NF_TRAITS != 0 };

NF_FN nf_place as_whole(nf_place place)
{
    place.valid = NF_VECTORS;
    return place;
}

NF_FN void measure_columns(const nf_launch *launch, const nf_buffers *buffers,
                           const nf_strip *strip, nf_tally *tally)
{
    const int statistic = statistic_of(launch), family = family_of(statistic);
    const nf_u32 advance = NF_VECTORS * launch->step;
    const bool dry = launch->flags & NF_FLAG_APPLIES;
    nf_packed packed;
    start_tally(family, tally);
    if (NF_READS_EARLY)
        start_tile(launch, buffers, strip, strip->place.at[NF_AT_R0], &packed);
    NF_NO_UNROLL
    for (nf_u32 row = strip->place.at[NF_AT_R0]; row < strip->end; row += advance) {
        const nf_place place = tile_at(launch, strip, row);
        float v[NF_TILE] = {0};
        nf_slots slots;
        prefetch_tile(launch, buffers, strip, row + advance, !NF_READS_EARLY, NF_STEPS_BEFORE);
        if (NF_READS_EARLY) {
            unpack_tile(&packed, v);
            start_tile(launch, buffers, strip, row + advance, &packed);
            run_compiled(launch, buffers, &place, 1, NF_STEPS_BEFORE, 0, dry, &slots, v);
        } else if (NF_PARTS_WHOLE_TILES && place.valid == NF_VECTORS) {
            const nf_place whole = as_whole(place);
            run_steps(launch, buffers, &whole, false, 0, dry, &slots, v);
            add_to_tally(statistic, counts_ties(launch), tally, v, NF_VECTORS);
            continue;
        } else if (NF_PARTS_HALF_TILES && place.valid <= NF_VECTORS / 2) {
            nf_place halved = place;
            halved.valid = 1 + (place.valid > 1);
            run_steps(launch, buffers, &halved, false, 0, dry, &slots, v);
            add_to_tally(statistic, counts_ties(launch), tally, v, halved.valid);
            continue;
        } else {
            run_steps(launch, buffers, &place, false, 0, dry, &slots, v);
        }
        add_to_tally(statistic, counts_ties(launch), tally, v, place.valid);
    }
}

NF_FN void apply_to_tile(const nf_launch *launch, const nf_buffers *buffers, nf_place place,
                         const nf_held *held, const nf_affine *affines, const nf_packed *packed)
{
    float v[NF_TILE] = {0};
    nf_slots slots;
    if (NF_READS_EARLY) {
        unpack_tile(packed, v);
        run_compiled(launch, buffers, &place, 1, NF_STEPS_BEFORE, held, false, &slots, v);
    } else {
        run_steps(launch, buffers, &place, false, held, false, &slots, v);
    }
    normalize_tile(statistic_of(launch), affines, 1, NF_VEC, v);
    run_steps(launch, buffers, &place, true, held, false, &slots, v);
}

NF_FN void apply_columns(const nf_launch *launch, const nf_buffers *buffers, const nf_strip *strip,
                         const nf_held *held, const nf_affine *affines, nf_packed *packed)
{
    const nf_u32 advance = NF_VECTORS * launch->step;
    NF_NO_UNROLL
    for (nf_u32 row = strip->place.at[NF_AT_R0]; row < strip->end; row += advance) {
        const nf_place place = tile_at(launch, strip, row);
        prefetch_tile(launch, buffers, strip, row + advance, true, NF_CODE_COUNT);
        if (NF_PARTS_WHOLE_TILES && place.valid == NF_VECTORS)
            apply_to_tile(launch, buffers, as_whole(place), held, affines, packed);
        else
            apply_to_tile(launch, buffers, place, held, affines, packed);
        if (NF_READS_EARLY && row + advance < strip->end)
            start_tile(launch, buffers, strip, row + advance, packed);
    }
}

/* Whether each thread has whole groups to itself, as with a few channels. */
NF_FN bool needs_no_table(const nf_launch *launch)
{
    return !NF_COMPACT && mode_of(launch) == NF_MODE_RESIDENT && launch->step == 1 &&
           launch->shape.columns.group_width == 1 &&
           (NF_HAS_TAIL || !has_group_outputs(launch, statistic_of(launch)));
}

NF_FN void walk_twice(const nf_launch *launch, const nf_buffers *buffers, const nf_strip *strip,
                      NF_SHARED nf_record *table)
{
    const int statistic = statistic_of(launch), family = family_of(statistic);
    nf_held held[NF_CODE_COUNT];
    nf_packed packed;
    nf_tally tally;
    nf_affine affines[NF_VEC];
    if (mode_of(launch) != NF_MODE_GIVEN) {
        measure_columns(launch, buffers, strip, &tally);
        prefetch_successor(launch, buffers);
    }
    if (NF_READS_EARLY && applies(launch) && !NF_HAS_TAIL)
        start_tile(launch, buffers, strip, strip->place.at[NF_AT_R0], &packed);
    if (NF_COMPILED && applies(launch) && !NF_HAS_TAIL)
        prefetch_tile(launch, buffers, strip, strip->place.at[NF_AT_R0], false, NF_CODE_COUNT);
    hold_operands(launch, buffers, &strip->place, held);
    if (needs_no_table(launch)) {
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            affines[i] = affine_of(statistic, record_of_tally(family, &tally, i), launch->eps);
    } else {
        if (mode_of(launch) != NF_MODE_GIVEN)
            fill_table(launch, strip, &tally, table);
        settle_table(launch, buffers, strip, table);
        if (!applies(launch) || strip->end == 0)
            return;
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            affines[i] = affine_in_table(strip, table, i);
    }
    NF_IF_KEY (NF_HAS_TAIL) {
        float v[NF_TILE] = {0};
        normalize_tile(statistic, affines, 1, NF_VEC, v);
        if (strip->height == 0 && strip->end != 0)
            run_tail(launch, buffers, strip->place, 1, held, v);
    } else {
        apply_columns(launch, buffers, strip, held, affines, &packed);
    }
}

/* The same as loops, so that the kernel holds the interpreter once. In the second walk the tally's
 * registers hold the affines. */
NF_FN void interpret_twice(const nf_launch *launch, const nf_buffers *buffers,
                           const nf_strip *strip, NF_SHARED nf_record *table)
{
    const int statistic = statistic_of(launch);
    const nf_u32 first = strip->place.at[NF_AT_R0], advance = NF_VECTORS * launch->step;
    nf_tally tally;
    start_tally(family_of(statistic), &tally);
    prefetch_tile(launch, buffers, strip, first, true, 0);
    NF_NO_UNROLL
    for (int second = mode_of(launch) == NF_MODE_GIVEN; second <= 1; second++) {
        if (second) {
            settle_table(launch, buffers, strip, table);
            if (!applies(launch) || strip->end == 0)
                return;
            NF_UNROLL
            for (int i = 0; i < NF_VEC; i++)
                hold_affine(affine_in_table(strip, table, i), &tally, i);
        }
        NF_NO_UNROLL
        for (nf_u32 row = first; row < strip->end; row += advance) {
            const nf_place place = tile_at(launch, strip, row);
            const bool dry = !second && (launch->flags & NF_FLAG_APPLIES);
            float v[NF_TILE] = {0};
            nf_slots slots;
            prefetch_tile(launch, buffers, strip, row + advance, true, 0);
            NF_NO_UNROLL
            for (int after = 0; after <= second; after++) {
                run_steps(launch, buffers, &place, after, 0, dry, &slots, v);
                if (!second)
                    add_to_tally(statistic, counts_ties(launch), &tally, v, place.valid);
                else if (!after)
                    normalize_by_held(statistic, &tally, v);
            }
        }
        if (!second) {
            prefetch_successor(launch, buffers);
            fill_table(launch, strip, &tally, table);
        }
    }
}

NF_FN void columns(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared)
{
    const nf_strip strip = strip_of(launch, block_index());
    NF_IF_KEY (NF_COMPILED || NF_COMPACT)
        walk_twice(launch, buffers, &strip, (NF_SHARED nf_record *)shared);
    else
        interpret_twice(launch, buffers, &strip, (NF_SHARED nf_record *)shared);
}
