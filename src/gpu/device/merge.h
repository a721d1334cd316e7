/* Merges each group's records in a fixed order: a few in sequence in each thread of a team, then a
 * tree. The records are the launch's first tensor, with the parts along R0. */

/* Rounding errors grow with the length of a running sum, so long ones are cut into runs. */
enum { NF_MERGE_RUN = 32, NF_MERGE_LOADS = 4 };

NF_FN nf_record merge_own_parts(const nf_launch *launch, int family, nf_pointer records,
                                nf_u32 lane)
{
    const nf_i64 stride = launch->tensors[0].stride[NF_AT_R0];
    const nf_u32 parts = launch->shape.rows.items, width = launch->shape.rows.team;
    nf_record total = empty_record(family);
    for (nf_u32 part = lane; part < parts;) {
        nf_record run = empty_record(family);
        for (int taken = 0; taken < NF_MERGE_RUN && part < parts; taken += NF_MERGE_LOADS) {
            nf_record next[NF_MERGE_LOADS];
            bool arrived = false;
            NF_NO_UNROLL
            for (nf_u32 polls = 0; !arrived && polls < NF_MAX_POLLS; polls++) {
                arrived = true;
                NF_UNROLL
                for (nf_u32 i = 0, at = part; i < NF_MERGE_LOADS; i++, at += width)
                    next[i] =
                        at < parts ? load_record(records + at * stride) : empty_record(family);
                NF_UNROLL
                for (int i = 0; i < NF_MERGE_LOADS; i++)
                    arrived &= has_arrived(next[i]);
            }
            if (!arrived) {
                NF_UNROLL
                for (nf_u32 i = 0, at = part; i < NF_MERGE_LOADS; i++, at += width)
                    give_up_on_record(records + at * stride, next[i]);
            }
            part += NF_MERGE_LOADS * width;
            NF_UNROLL
            for (int i = 0; i < NF_MERGE_LOADS; i++)
                run = merge_records(family, run, next[i]);
        }
        total = merge_records(family, total, run);
    }
    return total;
}

/* Gives the first of `width` threads, a power of two, the merge of all their records. The loop runs
 * at least once, so that no path skips its barrier: see NF_COMPACT. */
NF_FN nf_record merge_across_team(int family, nf_u32 width, nf_u32 lane, nf_record own,
                                  NF_SHARED float *shared)
{
    NF_SHARED nf_record *cell = (NF_SHARED nf_record *)shared + thread_index();
    *cell = own;
    block_barrier();
    do {
        width /= 2;
        if (lane < width)
            *cell = merge_records(family, cell[0], cell[width]);
        block_barrier();
    } while (width > 1);
    return *cell;
}

/* Gives the first thread of the group's team its record. */
NF_FN nf_record merge_group(const nf_launch *launch, const nf_buffers *buffers, int family,
                            const nf_place *place, bool inside, nf_u32 lane,
                            NF_SHARED float *shared)
{
    nf_record own = empty_record(family);
    if (inside)
        own = merge_own_parts(launch, family, address_of(launch, buffers, 0, place), lane);
    return merge_across_team(family, launch->shape.rows.team, lane, own, shared);
}

NF_FN void merge(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared)
{
    const int family = family_of(launch->statistic);
    nf_u32 group = block_index() * block_size() + thread_index();
    const nf_u32 lane = take(&group, launch->shape.rows.lanes);
    const bool inside = group < launch->shape.rows.groups.value;
    const nf_place place = place_of_group(launch, group);

    let_next_launch_start();
    wait_for_last_launch();
    const nf_record record = merge_group(launch, buffers, family, &place, inside, lane, shared);
    if (inside && lane == 0)
        write_group_outputs(launch, buffers, launch->statistic, &place, record);
}
