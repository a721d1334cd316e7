/* The backward kernel: a walk, on each trip of which a tile goes forward and comes back. */

/* What a thread knows of its tile's groups. */
typedef struct nf_groups {
    nf_team team;
    nf_record record; /* where the tile lies across the walk */
    nf_norm norms[NF_GROUPS];
} nf_groups;

/* Between the steps before the statistic and those after it. */
NF_FN void reach_statistic(const nf_walker *w, nf_trip trip, nf_groups *groups, nf_memory *m,
                           float *v)
{
    const nf_back_launch *launch = w->launch;
    if (NF_ACROSS) {
        const bool measures = does(launch, NF_WORK_MEASURES);
        if (measures || NF_COMPACT)
            groups->record =
                pick_record(measures, measure_group(w, &groups->team, trip, v), groups->record);
        groups->norms[0].affine = affine_of(statistic_of(launch), groups->record, launch->eps);
    }
    if (statistic_of(launch) != NF_STAT_NONE)
        normalize_values(statistic_of(launch), groups->norms, m, v);
}

/* The same place on the way back. */
NF_FN void leave_statistic(const nf_walker *w, nf_trip trip, nf_groups *groups, nf_memory *m,
                           float *g)
{
    const nf_back_launch *launch = w->launch;
    if (NF_ACROSS && (does(launch, NF_WORK_SUMS) || NF_COMPACT))
        sum_group(w, &groups->team, trip, groups->record, m, g, groups->norms);
    if (NF_ACROSS && reads_sums(launch) && trip.valid > 0)
        read_sums(w, trip, 0, groups->record, groups->norms);
    if (!NF_ACROSS && does(launch, NF_WORK_SUMS))
        sum_along(g, trip.valid, m);
    if (does(launch, NF_WORK_PASSES) && statistic_of(launch) != NF_STAT_NONE)
        pass_statistic(launch, groups->norms, m, g);
}

NF_FN void take_trip(const nf_walker *w, nf_trip trip, nf_groups *groups, nf_memory *m)
{
    const nf_back_launch *launch = w->launch;
    const bool passes = does(launch, NF_WORK_PASSES);
    float v[NF_VALUES], g[NF_VALUES];
    groups->record = empty_record(NF_FAMILY_MOMENTS);
    if (NF_ACROSS && !does(launch, NF_WORK_MEASURES) && trip.valid > 0)
        groups->record = load_record(tile_of(m->records, trip).base);
    start_trip(trip, m, v, g);

    if (NF_COMPILED || NF_COMPACT) {
        run_forward(w, false, trip, m, v);
        reach_statistic(w, trip, groups, m, v);
        run_forward(w, true, trip, m, v);
        run_back(w, true, trip, m, g);
        leave_statistic(w, trip, groups, m, g);
        if (passes)
            run_back(w, false, trip, m, g);
    } else {
        /* The same as loops, so that the kernel holds each interpreter once. */
        NF_NO_UNROLL
        for (int after = 0; after <= 1; after++) {
            run_forward(w, after, trip, m, v);
            if (!after)
                reach_statistic(w, trip, groups, m, v);
        }
        NF_NO_UNROLL
        for (int after = 1; after >= (int)!passes; after--) {
            run_back(w, after, trip, m, g);
            if (after)
                leave_statistic(w, trip, groups, m, g);
        }
    }
    if (passes && NF_CODE_ACCESS(NF_COMPILED ? NF_KEY(NF_BACK_DX) : m->dx.form) != NF_ACCESS_NONE)
        write_tile(m->dx, NF_KEY(NF_BACK_DX), trip, g);
}

/* Where no barrier is on the way, a thread takes only the trips that are its own. */
NF_BETWEEN_BARRIERS void walk_alone(const nf_walker *w, nf_groups *groups, nf_memory *m)
{
    if (statistic_of(w->launch) != NF_STAT_NONE)
        hold_norms(w, groups->norms);
    NF_NO_UNROLL
    for (nf_u32 done = 0; done < w->trips; done++) {
        const nf_trip trip = trip_after(w, done);
        prefetch_trip(w, trip_after(w, done + NF_TRIPS_AHEAD), m);
        if (trip.valid > 0)
            take_trip(w, trip, groups, m);
    }
}

/* Every thread takes all of the block's trips, of which there is at least one. */
NF_FN void walk_in_teams(const nf_walker *w, NF_SHARED float *shared, nf_groups *groups,
                         nf_memory *m)
{
    const nf_u32 reducers = w->launch->reducers;
    groups->team = team_of(reducers, reducers > 1 ? w->item : 0, shared);
    nf_u32 done = 0;
    NF_NO_UNROLL_DO
    do {
        prefetch_trip(w, trip_after(w, done + NF_TRIPS_AHEAD), m);
        take_trip(w, trip_after(w, done), groups, m);
    } while (++done < w->trips);
}

NF_FN void backward(const nf_back_launch *launch, const nf_buffers *buffers,
                    NF_SHARED float *shared)
{
    const nf_walker w = walker_of(launch, buffers, thread_index());
    nf_groups groups;
    nf_memory m;
    NF_UNROLL
    for (int i = 0; i < NF_GROUPS; i++)
        groups.norms[i].c0 = groups.norms[i].c1 = 0.0f;
    find_tracks(&w, &m);
    NF_UNROLL
    for (int ahead = 0; ahead < NF_TRIPS_AHEAD; ahead++)
        prefetch_trip(&w, trip_after(&w, ahead), &m);
    wait_for_last_launch();

    start_chain(&w, &m);
    if (NF_ACROSS)
        walk_in_teams(&w, shared, &groups, &m);
    else if (w.stops > 0)
        walk_alone(&w, &groups, &m);

    /* Found again, so that it takes no registers during the walk. */
    const nf_walker place = walker_of(launch, buffers, (nf_u32)settled(thread_index()));
    save_sums(&place, &m, shared);
}
