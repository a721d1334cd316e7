/* The first launch of split rows: each block writes the record of one part of a group.
 *
 * A thread takes several tiles in turn and keeps one record of them, so the block's threads meet
 * only once, at the end.
 */

NF_BETWEEN_BARRIERS nf_record record_of_own_tiles(const nf_launch *launch,
                                                  const nf_buffers *buffers, nf_u32 group,
                                                  nf_u32 part)
{
    const int statistic = statistic_of(launch), family = family_of(statistic);
    const nf_u32 first = part * launch->shape.rows.own_tiles * block_size();
    const nf_u32 end =
        min(first + launch->shape.rows.own_tiles * block_size(), launch->shape.rows.items);
    nf_record total = empty_record(family);
    NF_NO_UNROLL
    for (nf_u32 item = first + thread_index(); item < end; item += block_size()) {
        const nf_place place = place_in_rows(launch, 1, group, item);
        if (place.valid == 0)
            continue;
        float v[NF_TILE] = {0};
        nf_slots slots;
        nf_record NF_INDEXABLE(record);
        run_steps(launch, buffers, &place, false, 0, launch->flags & NF_FLAG_APPLIES, &slots, v);
        team_records(0, 1, statistic, is_coarse(launch), counts_ties(launch), v, place.valid,
                     (float)(place.valid * NF_VEC), &NF_VALUE_OF(record));
        total = merge_records(family, total, NF_VALUE_OF(record));
    }
    return total;
}

NF_FN void row_parts(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared)
{
    nf_u32 group = block_in_rows(launch, 1);
    const nf_u32 part = take(&group, launch->parts);
    const nf_record own = record_of_own_tiles(launch, buffers, group, part);
    const nf_record record = merge_across_team(family_of(statistic_of(launch)), block_size(),
                                               thread_index(), own, shared);
    const nf_place place = place_of_group(launch, group);
    if (thread_index() == 0)
        store_record(record_address(launch, buffers, &place, part), record);
}
