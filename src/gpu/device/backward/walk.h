/* The backward kernel: a walk, on each trip of which a tile goes forward and comes back. */

/* What a thread knows of its tile's groups, for each statistic. */
typedef struct nf_groups {
    nf_team team;
    NF_SHARED float *shared;
    nf_record records[NF_STATISTICS]; /* where the tile lies across the walk */
    nf_norm norms[NF_STATISTICS][NF_GROUPS];
} nf_groups;

/* Frees shared memory for the next statistic. */
NF_FN void end_statistic(const nf_back_launch *launch)
{
    if (NF_ACROSS && ((NF_COMPACT && !NF_COMPILED) || inner_count(launch) > 0))
        team_barrier(has_interleaved_teams(launch) ? block_size() : launch->reducers);
}

/* Whether anything depends on the result of statistic `number`. */
NF_FN bool is_result_needed(int number)
{
    return number < NF_INNER_COUNT || !(NF_KEY(NF_BACK_X) & NF_CODE_IDLE_STATISTIC);
}

/* Rotates if that is the statistic, and gives whether nothing else is to be done for it. A compact
 * interpreter meets the barriers of both kinds. */
NF_FN bool rotate_instead(const nf_walker *w, int number, float sign, nf_trip trip,
                          const nf_groups *groups, const nf_tape *m, float *v)
{
    const bool rotates = NF_ACROSS && NF_STAT_ROTATES(kind_of(w->launch, number));
    const bool takes_all_paths = NF_ACROSS && NF_COMPACT && !NF_COMPILED;
    if ((rotates && (sign < 0.0f || is_result_needed(number))) || takes_all_paths)
        rotate_in_team(w, groups->shared, number, sign, trip, m, v);
    return rotates && !takes_all_paths;
}

/* Between the steps before a statistic and those after it. */
NF_FN void reach_statistic(const nf_walker *w, int number, nf_trip trip, nf_groups *groups,
                           nf_tape *m, float *v)
{
    const nf_back_launch *launch = w->launch;
    const int statistic = kind_of(launch, number);
    NF_IF_KEY (NF_MAY_ROTATE) {
        if (rotate_instead(w, number, 1.0f, trip, groups, m, v))
            return;
    }
    if (NF_ACROSS && NF_COMPILED && statistic == NF_STAT_SOFTMAX &&
        does(launch, NF_WORK_MEASURES)) {
        groups->records[number] =
            softmax_in_team(w, &groups->team, eps_of(launch, number), trip, v);
        copy_tile(v, m->normalized[number]);
        end_statistic(launch);
        return;
    }
    if (NF_ACROSS) {
        const bool measures = does(launch, NF_WORK_MEASURES) && is_result_needed(number);
        if (measures || NF_COMPACT)
            groups->records[number] = pick_record(
                measures, measure_group(w, &groups->team, statistic, trip, v), groups->records[0]);
        groups->norms[number][0].affine =
            affine_of(statistic, groups->records[number], eps_of(launch, number));
    }
    end_statistic(launch);
    if (statistic != NF_STAT_NONE && !NF_STAT_ROTATES(statistic))
        normalize_values(statistic, number, groups->norms[number], m, v);
}

/* The same place on the way back. */
NF_FN void leave_statistic(const nf_walker *w, int number, nf_trip trip, nf_groups *groups,
                           nf_tape *m, float *g)
{
    const nf_back_launch *launch = w->launch;
    nf_norm *norms = groups->norms[number];
    NF_IF_KEY (NF_MAY_ROTATE) {
        if (rotate_instead(w, number, -1.0f, trip, groups, m, g))
            return;
    }
    if (NF_ACROSS && (does(launch, NF_WORK_SUMS) || NF_COMPACT))
        sum_group(w, &groups->team, number, trip, groups->records[number], m, g, norms);
    end_statistic(launch);
    if (NF_ACROSS && trip.valid > 0 && statistic_of(launch) != NF_STAT_NONE)
        find_sums(w, trip, 0, groups->records[number], norms);
    if (!NF_ACROSS && does(launch, NF_WORK_SUMS))
        sum_along(statistic_of(launch), g, trip.valid, m);
    if (does(launch, NF_WORK_PASSES) && statistic_of(launch) != NF_STAT_NONE &&
        !NF_STAT_ROTATES(kind_of(launch, number)))
        pass_statistic(launch, number, norms, m, g);
}

NF_FN void go_compiled(const nf_walker *w, nf_trip trip, nf_groups *groups, nf_tape *m, float *v,
                       float *g)
{
    const bool passes = does(w->launch, NF_WORK_PASSES);
#define NF_OUT(number)                                                                             \
    if ((number) <= NF_INNER_COUNT) {                                                              \
        run_forward(w, number, trip, m, v);                                                        \
        reach_statistic(w, number, trip, groups, m, v);                                            \
    }
#define NF_RETURN(number)                                                                          \
    if ((number) == NF_INNER_COUNT || ((number) < NF_INNER_COUNT && passes)) {                     \
        leave_statistic(w, number, trip, groups, m, g);                                            \
        if (passes)                                                                                \
            run_back(w, number, trip, m, g);                                                       \
    }
    NF_OUT(0) NF_OUT(1) NF_OUT(2) NF_OUT(3) run_forward(w, NF_INNER_COUNT + 1, trip, m, v);
    run_back(w, NF_INNER_COUNT + 1, trip, m, g);
    NF_RETURN(3) NF_RETURN(2) NF_RETURN(1) NF_RETURN(0)
#undef NF_RETURN
#undef NF_OUT
}

/* Loops, so that the kernel holds each interpreter once. */
NF_FN void go_interpreted(const nf_walker *w, nf_trip trip, nf_groups *groups, nf_tape *m, float *v,
                          float *g)
{
    const int last = inner_count(w->launch);
    NF_NO_UNROLL
    for (int number = 0; number <= last + 1; number++) {
        run_forward(w, number, trip, m, v);
        if (number <= last)
            reach_statistic(w, NF_ACROSS ? number : 0, trip, groups, m, v);
    }
    NF_NO_UNROLL
    for (int number = last + 1; number >= (does(w->launch, NF_WORK_PASSES) ? 0 : last + 1);
         number--) {
        run_back(w, number, trip, m, g);
        if (number > 0)
            leave_statistic(w, NF_ACROSS ? number - 1 : 0, trip, groups, m, g);
    }
}

/* The same with barriers on every path. */
NF_FN void go_compact(const nf_walker *w, nf_trip trip, nf_groups *groups, nf_tape *m, float *v,
                      float *g)
{
    const int last = inner_count(w->launch);
    int number = 0;
    NF_NO_UNROLL_DO
    do {
        run_forward(w, number, trip, m, v);
        reach_statistic(w, number, trip, groups, m, v);
    } while (++number <= last);
    run_forward(w, number, trip, m, v);
    run_back(w, number, trip, m, g);
    NF_NO_UNROLL_DO
    do {
        leave_statistic(w, --number, trip, groups, m, g);
        if (does(w->launch, NF_WORK_PASSES))
            run_back(w, number, trip, m, g);
    } while (number > 0);
}

NF_FN void take_trip(const nf_walker *w, nf_trip trip, nf_groups *groups, nf_tape *m)
{
    const nf_back_launch *launch = w->launch;
    const bool passes = does(launch, NF_WORK_PASSES);
    float v[NF_VALUES], g[NF_VALUES];
    groups->records[0] = take_record(w, trip, m);
    start_trip(w, trip, m, v, g);
    NF_IF_KEY (NF_COMPILED)
        go_compiled(w, trip, groups, m, v, g);
    else if (NF_COMPACT)
        go_compact(w, trip, groups, m, v, g);
    else
        go_interpreted(w, trip, groups, m, v, g);
    if (passes && NF_CODE_ACCESS(NF_COMPILED ? NF_KEY(NF_BACK_DX) : m->dx.format) != NF_ACCESS_NONE)
        give_tile(m->dx, NF_KEY(NF_BACK_DX), trip, m, g);
}

/* Where no barrier is on the way, a thread takes only the trips that are its own, or with a
 * stage its warp's. */
NF_BETWEEN_BARRIERS void walk_alone(const nf_walker *w, nf_groups *groups, nf_tape *m)
{
    if (statistic_of(w->launch) != NF_STAT_NONE && w->stops > 0)
        hold_norms(w, groups->norms[0]);
    NF_NO_UNROLL
    for (nf_u32 done = 0; done < w->trips; done++) {
        const nf_trip trip = trip_after(w, done);
        prefetch_trip(w, trip_after(w, done + NF_TRIPS_AHEAD), m);
        turn_early_tiles(w, done + 1, m);
        turn_ring(w, done + 1, m);
        /* Guards would double the work on single values, so whole tiles have code of their own. */
        const nf_trip whole = {trip.index, NF_DEPTH, NF_DEPTH};
        NF_IF_KEY (NF_VEC == 1 && NF_TRAITS != 0 && !NF_COMPACT) {
            if (holds_together(trip.valid == NF_DEPTH)) {
                take_trip(w, whole, groups, m);
                continue;
            }
        }
        if (!holds_together(trip.valid <= 0))
            take_trip(w, trip, groups, m);
    }
}

/* Every thread takes all of the block's trips, of which there is at least one. */
NF_FN void walk_in_teams(const nf_walker *w, NF_SHARED float *shared, nf_groups *groups, nf_tape *m)
{
    const nf_u32 reducers = w->launch->reducers;
    groups->shared = shared;
    const nf_u32 lane = is_clustered(w->launch) ? thread_index() : reducers > 1 ? w->item : 0;
    groups->team = team_of(reducers, lane, shared);
    if (has_interleaved_teams(w->launch) && (reducers > 1 || (NF_COMPILED && !NF_COMPACT)))
        interleave_team(w->launch->spacing, &groups->team);
#ifdef NF_HAS_CLUSTERS
    if (is_clustered(w->launch))
        open_sums_mailbox(shared);
#endif
    nf_u32 done = 0;
    NF_NO_UNROLL_DO
    do {
        prefetch_trip(w, trip_after(w, done + NF_TRIPS_AHEAD), m);
        turn_early_tiles(w, done + 1, m);
        turn_ring(w, done + 1, m);
        take_trip(w, trip_after(w, done), groups, m);
    } while (++done < w->trips);
#ifdef NF_HAS_CLUSTERS
    if (is_clustered(w->launch))
        close_sums_mailbox(shared);
#endif
}

NF_FN void backward(const nf_back_launch *launch, const nf_buffers *buffers,
                    NF_SHARED float *shared)
{
    const nf_walker w = walker_of(launch, buffers, thread_index());
    nf_groups groups;
    nf_tape m;
    NF_UNROLL
    for (int i = 0; i < NF_GROUPS; i++)
        groups.norms[0][i].c0 = groups.norms[0][i].c1 = 0.0f;
    find_tracks(&w, &m);
    NF_UNROLL
    for (int ahead = 0; ahead < NF_TRIPS_AHEAD; ahead++)
        prefetch_trip(&w, trip_after(&w, ahead), &m);
    wait_for_last_launch();

    start_ring(&w, shared, &m);
    start_early_tiles(&w, &m);
#if NF_TRAITS & NF_TRAIT_STAGED
    m.stage = stage_of_warp(shared);
#endif
    start_chain(&w, &m);
    NF_IF_KEY (NF_ACROSS)
        walk_in_teams(&w, shared, &groups, &m);
    else if (w.stops > 0 || NF_STAGES)
        walk_alone(&w, &groups, &m);

    /* Found again, so that it takes no registers during the walk. */
    const nf_walker place = walker_of(launch, buffers, (nf_u32)settled(thread_index()));
    save_sums(&place, &m, shared);
}
