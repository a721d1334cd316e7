/* A tile at the statistic: on the way there, its sums S0 and S1, and on the way back. Value i goes
 * by norms[i % NF_GROUPS]. */

/* team_reduce's bins. The first four are team_records', and the sums take the others in turns, so
 * that a trip needs no barrier but theirs. */
enum { NF_BIN_OF_SUMS = 4 };

/* A group's record or sums. Along a walk in columns, K2 is part of the position along R1. */
NF_FN NF_GLOBAL float *of_group(const nf_walker *w, int index, nf_trip trip, int column)
{
    const nf_back_launch *launch = w->launch;
    nf_pointer at = tile_of(track_in(w, index), trip).base;
    if ((NF_MODE & NF_WORK_COLUMNS) && (NF_COMPILED || does(launch, NF_WORK_COLUMNS)))
        at += quotient(w->at[NF_AT_R1] * NF_VEC + column, launch->width) *
              launch->tensors[index].stride[NF_AT_K2];
    return (NF_GLOBAL float *)at;
}

/* S0 and S1 where the launch doesn't add them up itself. A reduction whose g is constant has S0 for
 * a g of 1, and an extreme's ties in its record. */
NF_FN void find_sums(const nf_walker *w, nf_trip trip, int column, nf_record record, nf_norm *norm)
{
    const nf_back_launch *launch = w->launch;
    const bool is_constant = does(launch, NF_WORK_CONSTANT);
    if (!does(launch, NF_WORK_PASSES) || does(launch, NF_WORK_SUMS) ||
        (is_constant && !NF_STAT_REDUCES(statistic_of(launch))))
        return;
    NF_GLOBAL const float *at = of_group(w, NF_BACK_SUMS, trip, column);
    float2 sums;
    if (is_constant)
        sums.x = launch->length, sums.y = record.sum;
    else if (NF_TRAITS & NF_TRAIT_ALIGNED_RECORDS)
        sums = *(NF_GLOBAL const float2 *)at;
    else
        sums.x = at[0], sums.y = at[1];
    weigh_sums(statistic_of(launch), record,
               does(launch, NF_WORK_GIVEN_SUMS) ? record.count : launch->length, launch->eps,
               sums.x, sums.y, norm);
}

/* Before a walk that stays in its groups. */
NF_BETWEEN_BARRIERS void hold_norms(const nf_walker *w, nf_norm *norms)
{
    const nf_trip first = {0, 1, 1};
    NF_UNROLL
    for (int i = 0; i < NF_GROUPS; i++) {
        const nf_record record = load_record((nf_pointer)of_group(w, NF_BACK_RECORDS, first, i));
        norms[i].affine = affine_of(statistic_of(w->launch), record, w->launch->eps);
        find_sums(w, first, i, record, norms + i);
    }
}

/* Unlike min, this shows NVIDIA's compiler that a tile's padding needs no code. */
NF_FN int valid_in_padded(nf_trip trip)
{
    if (NF_KNOWS_DEPTH)
        return trip.readable;
    return trip.valid < NF_DEPTH ? trip.valid & (NF_DEPTH - 1) : NF_DEPTH;
}

/* The record of the group that the team holds. */
NF_FN nf_record measure_group(const nf_walker *w, const nf_team *team, int statistic, nf_trip trip,
                              const float *v)
{
    float padded[NF_TILE] = {0};
    nf_record NF_INDEXABLE(record);
    copy_tile(v, padded);
    team_records(team, 1, statistic, false, false, padded, valid_in_padded(trip), w->launch->length,
                 &NF_VALUE_OF(record));
    return NF_VALUE_OF(record);
}

/* Measures and applies a softmax with the same bits, but takes each exponential only once. */
NF_FN nf_record softmax_in_team(const nf_walker *w, const nf_team *team, float eps, nf_trip trip,
                                float *v)
{
    float padded[NF_TILE] = {0};
    const int valid = valid_in_padded(trip);
    nf_record record = {w->launch->length, 0.0f, 0.0f, 0.0f};
    copy_tile(v, padded);
    thread_maxima(1, 1.0f, padded, valid, &record.center);
    team_reduce(team, NF_REDUCE_MAX, 0, 1, &record.center);
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        padded[i] = lifted_exp(v[i], exp_shift(record.center));
    sum_terms(1, NF_STAT_SUM, 0, padded, valid, &record.sum);
    team_reduce(team, NF_REDUCE_SUM, 1, 1, &record.sum);
    record.sum *= NF_UNLIFT;
    const float scale = affine_of(NF_STAT_SOFTMAX, record, eps).scale;
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        v[i] = padded[i] * scale;
    return record;
}

/* In a reduction, what counts as normalized is each value's weight. */
NF_BETWEEN_BARRIERS void normalize_values(int statistic, int number, const nf_norm *norms,
                                          nf_tape *m, float *v)
{
    nf_affine affines[NF_GROUPS];
    float padded[NF_TILE] = {0};
    NF_UNROLL
    for (int i = 0; i < NF_GROUPS; i++)
        affines[i] = norms[i].affine;
    if (statistic == NF_STAT_L1)
        copy_tile(v, m->unnormalized[number]);
    copy_tile(v, padded);
    normalize_tile(statistic, affines, 1, NF_GROUPS, padded);
    if (NF_STAT_REDUCES(statistic)) {
        NF_UNROLL
        for (int i = 0; i < NF_VALUES; i++)
            m->normalized[number][i] = weight_in_reduction(statistic, affines[i % NF_GROUPS], v[i]);
    } else {
        copy_tile(padded, m->normalized[number]);
    }
    copy_tile(padded, v);
}

/* The tile's share of S0 and S1, where it lies in one group. */
NF_BETWEEN_BARRIERS void sum_across(int statistic, const float *g, const float *n, int valid,
                                    float *sums)
{
    sums[0] = sums[1] = 0.0f;
    NF_UNROLL
    for (int j = 0; j < NF_DEPTH; j++) {
        float products = 0.0f;
        NF_UNROLL
        for (int i = j * NF_VEC; i < (j + 1) * NF_VEC; i++)
            products = fma(is_extreme(statistic) ? 1.0f : g[i], n[i], products);
        sums[0] += j < valid ? pairwise_sum(g + j * NF_VEC, NF_VEC) : 0.0f;
        sums[1] += j < valid ? products : 0.0f;
    }
}

/* The same where it lies along the walk. */
NF_BETWEEN_BARRIERS void sum_along(int statistic, const float *g, int valid, nf_tape *m)
{
    add_tile(g, valid, m->kept[NF_KEPT_S0]);
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++) {
        float *sum = &m->kept[NF_KEPT_S1][i % NF_WIDTH];
        if (i / NF_VEC < valid && statistic != NF_STAT_LOG_SOFTMAX)
            *sum = fma(is_extreme(statistic) ? 1.0f : g[i], m->normalized[0][i], *sum);
    }
}

NF_FN bool ignores_s0(int statistic)
{
    return statistic >= NF_STAT_RMS && statistic <= NF_STAT_SOFTMAX;
}

/* A team that holds a group has its sums at once. They go to the caller if the records are
 * constants. */
NF_FN void sum_group(const nf_walker *w, const nf_team *team, int number, nf_trip trip,
                     nf_record record, const nf_tape *m, const float *g, nf_norm *norm)
{
    const nf_back_launch *launch = w->launch;
    float sums[2];
    sum_across(kind_of(launch, number), g, m->normalized[number], trip.readable, sums);
    const int first =
        NF_COMPILED && !does(launch, NF_WORK_CONSTANT) && ignores_s0(kind_of(launch, number));
    team_reduce(team, NF_REDUCE_SUM, NF_BIN_OF_SUMS + 2 * (trip.index & 1), 2 - first,
                sums + first);
#ifdef NF_HAS_CLUSTERS
    if (is_clustered(launch))
        sum_over_cluster(team->shared, trip.index, sums);
#endif
    if (!does(launch, NF_WORK_SUMS))
        return;
    weigh_sums(kind_of(launch, number), record, launch->length, eps_of(launch, number), sums[0],
               sums[1], norm);
    if (does(launch, NF_WORK_CONSTANT) && w->item == 0 && trip.valid > 0) {
        NF_GLOBAL float *to = of_group(w, NF_BACK_SUMS, trip, 0);
        to[0] = sums[0];
        to[1] = sums[1];
    }
}

/* The formulas of core/backward_pass.h. `statistic` must be a constant; NONE stands for records
 * that are constants, and MOMENTS also for RMS and L2, whose c0 is 0. SUM stands for all
 * reductions, whose g is 1 unless it is constant. */
NF_FN void through(int statistic, int number, const nf_norm *norms, const nf_tape *m, float *g)
{
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++) {
        const nf_norm by = norms[i % NF_GROUPS];
        if (statistic == NF_STAT_NONE) {
            g[i] *= by.affine.scale;
        } else if (statistic == NF_STAT_SUM) {
            g[i] = g[i] * by.c0 * m->normalized[number][i];
        } else if (statistic == NF_STAT_SOFTMAX) {
            g[i] = m->normalized[number][i] * (g[i] - by.c1);
        } else if (statistic == NF_STAT_LOG_SOFTMAX) {
            g[i] = fma(-gradual_exp(m->normalized[number][i]), by.c0, g[i]);
        } else if (statistic == NF_STAT_L1) {
            const float v = m->unnormalized[number][i], sign = v > 0.0f   ? 1.0f
                                                               : v < 0.0f ? -1.0f
                                                                          : 0.0f;
            g[i] = by.affine.scale * fma(-sign, by.c1, g[i]);
        } else {
            g[i] = by.affine.scale * fma(-m->normalized[number][i], by.c1, g[i] - by.c0);
        }
    }
}

NF_BETWEEN_BARRIERS void pass_statistic(const nf_back_launch *launch, int number,
                                        const nf_norm *norms, const nf_tape *m, float *g)
{
    const int statistic = kind_of(launch, number);
    if (NF_STAT_REDUCES(statistic) && !does(launch, NF_WORK_CONSTANT)) {
        NF_UNROLL
        for (int i = 0; i < NF_VALUES; i++)
            g[i] = 1.0f;
    }
    if (NF_STAT_REDUCES(statistic))
        through(NF_STAT_SUM, number, norms, m, g);
    else if (statistic == NF_STAT_SOFTMAX)
        through(NF_STAT_SOFTMAX, number, norms, m, g);
    else if (statistic == NF_STAT_LOG_SOFTMAX)
        through(NF_STAT_LOG_SOFTMAX, number, norms, m, g);
    else if (statistic == NF_STAT_L1)
        through(NF_STAT_L1, number, norms, m, g);
    else if (does(launch, NF_WORK_CONSTANT))
        through(NF_STAT_NONE, number, norms, m, g);
    else
        through(NF_STAT_MOMENTS, number, norms, m, g);
}
