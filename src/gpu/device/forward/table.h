/* The table in shared memory where the threads of the columns kernel meet. */

/* Where a column lies in a line of the table. Each thread's entries are turned, or adjacent threads
 * would all meet in one bank. */
NF_FN nf_u32 entry_of(nf_u32 column)
{
    return column ^ (column / 8 % NF_VEC);
}

/* The table has a line for each line of threads, with a record for each column. */
NF_FN void fill_table(const nf_launch *launch, const nf_strip *strip, const nf_tally *tally,
                      NF_SHARED nf_record *table)
{
    NF_SHARED nf_record *line = table + (thread_index() - strip->lane) * NF_VEC;
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++)
        line[entry_of(strip->lane * NF_VEC + i)] =
            record_of_tally(family_of(statistic_of(launch)), tally, i);
}

/* Merges the table's entries from `first` to `end`, which are `turned` if they lie along a line.
 * Moments take two rounds, as values do, which is cheaper than a merge for each. */
NF_BETWEEN_BARRIERS nf_record merge_entries(int family, NF_SHARED const nf_record *table,
                                            nf_u32 first, nf_u32 end, nf_u32 stride, bool turned)
{
    nf_record total = table[turned ? entry_of(first) : first];
    if (family != NF_FAMILY_MOMENTS || total.count == 0.0f || first + stride >= end) {
        NF_NO_UNROLL
        for (nf_u32 i = first + stride; i < end; i += stride)
            total = merge_records(family, total, table[turned ? entry_of(i) : i]);
        return total;
    }
    float count = total.count, sum = 0.0f, squares = 0.0f;
    for (nf_u32 i = first + stride; i < end; i += stride) {
        const nf_record entry = table[turned ? entry_of(i) : i];
        count += entry.count;
        sum = fma(entry.count * NF_SHRINK, entry.center - total.center, sum);
    }
    const float center = fma(sum, fast_reciprocal(count * NF_SHRINK), total.center);
    sum = 0.0f;
    for (nf_u32 i = first; i < end; i += stride) {
        const nf_record entry = table[turned ? entry_of(i) : i];
        const float gap = (entry.center - center) + entry.low, deviations = entry.count * gap;
        sum += deviations;
        squares += fma(deviations, gap, entry.sum);
    }
    return moments_record(count, center, sum, squares);
}

/* Folds the table until one of its `lines` is left. The loop runs at least once, as in the merge.
 */
NF_FN void fold_lines(const nf_launch *launch, nf_u32 lines, NF_SHARED nf_record *table)
{
    enum { LINES_AT_ONCE = 16 };
    const nf_u32 columns = launch->shape.columns.lanes.value * NF_VEC;
    block_barrier();
    do {
        const nf_u32 end = lines * columns;
        lines = (lines + LINES_AT_ONCE - 1) / LINES_AT_ONCE;
        NF_NO_UNROLL
        for (nf_u32 i = thread_index(); i < lines * columns; i += block_size())
            table[i] = merge_entries(family_of(statistic_of(launch)), table, i, end,
                                     lines * columns, false);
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
        const nf_u32 first = group * launch->shape.columns.group_width;
        const nf_place place = place_of_column_group(launch, strip, group);
        nf_record record;
        if (mode == NF_MODE_GIVEN)
            record = await_record(record_address(launch, buffers, &place, 0));
        else
            record = merge_entries(family_of(statistic), table, first,
                                   first + launch->shape.columns.group_width, 1, true);
        if (mode == NF_MODE_PARTIAL)
            store_record(record_address(launch, buffers, &place, strip->part), record);
        else if (mode == NF_MODE_RESIDENT && !NF_HAS_TAIL)
            write_group_outputs(launch, buffers, statistic, &place, record);
        if (applies(launch)) {
            const nf_affine affine = affine_of(statistic, record, launch->eps);
            const nf_record entry = {affine.shift, affine.scale, affine.offset, 0.0f};
            NF_NO_UNROLL
            for (nf_u32 i = 0; i < launch->shape.columns.group_width; i++)
                table[entry_of(first + i)] = entry;
        }
    }
}

/* Between the two walks. */
NF_FN void settle_table(const nf_launch *launch, const nf_buffers *buffers, const nf_strip *strip,
                        NF_SHARED nf_record *table)
{
    if (mode_of(launch) == NF_MODE_GIVEN)
        wait_for_last_launch();
    if (mode_of(launch) != NF_MODE_GIVEN || NF_COMPACT)
        fold_lines(launch, mode_of(launch) == NF_MODE_GIVEN ? 1 : launch->step, table);
    settle_groups(launch, buffers, strip, table);
    block_barrier();
}

NF_FN nf_affine affine_in_table(const nf_strip *strip, NF_SHARED const nf_record *table, int i)
{
    const nf_record entry = table[entry_of(strip->lane * NF_VEC + i)];
    const nf_affine affine = {entry.count, entry.center, entry.low};
    return affine;
}
