/* Statistics of tiles: across a team of threads for rows, and down each thread's own columns. */

NF_FN float pairwise_sum(const float *t, int count)
{
    if (count == 1)
        return t[0];
    const float four = (t[0] + t[1]) + (t[2] + t[3]);
    return count == 4 ? four : four + ((t[4] + t[5]) + (t[6] + t[7]));
}

/* One vector's share of a sum, a sum of magnitudes or a sum of squares. */
NF_FN float vector_sum(int statistic, const float *v)
{
    float sum = 0.0f;
    if (statistic == NF_STAT_RMS || statistic == NF_STAT_L2) {
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            sum = fma(v[i], v[i], sum);
    } else if (statistic == NF_STAT_L1) {
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            sum += fabs(v[i]);
    } else {
        sum = pairwise_sum(v, NF_VEC);
    }
    return sum;
}

/* In what follows a thread works on `rows` rows: 1, or one for each of its vectors. */

NF_BETWEEN_BARRIERS void thread_maxima(int rows, float sign, const float *v, int valid,
                                       float *maxima)
{
    NF_UNROLL
    for (int r = 0; r < rows; r++)
        maxima[r] = -INFINITY;
    NF_UNROLL
    for (int j = 0; j < NF_VECTORS; j++) {
        if (ends_before(j, valid))
            break;
        float maximum = maxima[j % rows];
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            maximum = max_or_nan(maximum, sign * v[j * NF_VEC + i]);
        maxima[j % rows] = j < valid ? maximum : maxima[j % rows];
    }
}

/* exp(v - shift) * 2^NF_LIFT */
NF_FN float lifted_exp(float v, float shift)
{
    return fast_exp2(fma(v - shift, NF_LOG2_E, NF_LIFT));
}

/* Sums what the statistic sums: for extremes, the ties; for moments, the deviations from `centers`
 * times NF_SHRINK, since a center that is an outlier counts once for each value. */
NF_FN void sum_terms(int rows, int statistic, const float *centers, const float *v, int valid,
                     float *sums)
{
    NF_UNROLL
    for (int r = 0; r < rows; r++)
        sums[r] = 0.0f;
    NF_UNROLL
    for (int j = 0; j < NF_VECTORS; j++) {
        if (ends_before(j, valid))
            break;
        const float *vector = v + j * NF_VEC;
        float terms[NF_VEC], sum;
        if (statistic == NF_STAT_MOMENTS) {
            NF_UNROLL
            for (int i = 0; i < NF_VEC; i++)
                terms[i] = fma(vector[i], NF_SHRINK, centers[j % rows] * -NF_SHRINK);
            sum = pairwise_sum(terms, NF_VEC);
        } else if (family_of(statistic) == NF_FAMILY_EXP) {
            NF_UNROLL
            for (int i = 0; i < NF_VEC; i++)
                terms[i] = lifted_exp(vector[i], exp_shift(centers[j % rows]));
            sum = pairwise_sum(terms, NF_VEC);
        } else if (family_of(statistic) == NF_FAMILY_MAX) {
            NF_UNROLL
            for (int i = 0; i < NF_VEC; i++)
                terms[i] = vector[i] == centers[j % rows] ? 1.0f : 0.0f;
            sum = pairwise_sum(terms, NF_VEC);
        } else {
            sum = vector_sum(statistic, vector);
        }
        if (j < valid)
            sums[j % rows] += sum;
    }
}

/* Chooses once for the tile, and not for each vector. */
NF_BETWEEN_BARRIERS void thread_sums(int rows, int statistic, const float *centers, const float *v,
                                     int valid, float *sums)
{
    if (family_of(statistic) == NF_FAMILY_MOMENTS)
        sum_terms(rows, NF_STAT_MOMENTS, centers, v, valid, sums);
    else if (statistic == NF_STAT_RMS || statistic == NF_STAT_L2)
        sum_terms(rows, NF_STAT_RMS, centers, v, valid, sums);
    else if (family_of(statistic) == NF_FAMILY_EXP)
        sum_terms(rows, NF_STAT_SOFTMAX, centers, v, valid, sums);
    else if (statistic == NF_STAT_L1)
        sum_terms(rows, NF_STAT_L1, centers, v, valid, sums);
    else
        sum_terms(rows, NF_STAT_SUM, centers, v, valid, sums);
}

/* How many values equal each row's extreme. The centers of a minimum are negated. */
NF_BETWEEN_BARRIERS void thread_ties(int rows, int statistic, const float *centers, const float *v,
                                     int valid, float *sums)
{
    float extremes[NF_VECTORS] = {0};
    NF_UNROLL
    for (int r = 0; r < rows; r++)
        extremes[r] = statistic == NF_STAT_MIN ? -centers[r] : centers[r];
    sum_terms(rows, NF_STAT_MAX, extremes, v, valid, sums);
}

/* Sums the values times `factor`. */
NF_BETWEEN_BARRIERS void thread_scaled_sums(int rows, float factor, const float *v, int valid,
                                            float *sums)
{
    NF_UNROLL
    for (int r = 0; r < rows; r++)
        sums[r] = 0.0f;
    NF_UNROLL
    for (int j = 0; j < NF_VECTORS; j++) {
        if (ends_before(j, valid))
            break;
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++) {
            if (j < valid)
                sums[j % rows] = fma(v[j * NF_VEC + i], factor, sums[j % rows]);
        }
    }
}

/* Each row's sum, and after those the same sums times NF_SHRINK, which never overflow. */
NF_BETWEEN_BARRIERS void thread_mean_sums(int rows, const float *v, int valid, float *sums)
{
    float shrunk[NF_VECTORS] = {0};
    bool overflowed = false;
    sum_terms(rows, NF_STAT_SUM, shrunk, v, valid, sums);
    NF_UNROLL
    for (int r = 0; r < rows; r++)
        overflowed |= !isfinite(sums[r]);
    if (overflowed)
        thread_scaled_sums(rows, NF_SHRINK, v, valid, shrunk);
    NF_UNROLL
    for (int r = 0; r < rows; r++)
        sums[rows + r] = isfinite(sums[r]) ? sums[r] * NF_SHRINK : shrunk[r];
}

/* Each row's sum of deviations from its center, and after those the sums of their squares. */
NF_BETWEEN_BARRIERS void thread_deviations(int rows, const float *centers, const float *v,
                                           int valid, float *sums)
{
    NF_UNROLL
    for (int r = 0; r < 2 * rows; r++)
        sums[r] = 0.0f;
    NF_UNROLL
    for (int j = 0; j < NF_VECTORS; j++) {
        if (ends_before(j, valid))
            break;
        float d[NF_VEC];
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            d[i] = v[j * NF_VEC + i] - centers[j % rows];
        const float sum = sums[j % rows] + pairwise_sum(d, NF_VEC), before = sums[rows + j % rows];
        const float squares =
            NF_VEC == 1 ? fma(d[0], d[0], before) : before + vector_sum(NF_STAT_RMS, d);
        sums[j % rows] = j < valid ? sum : sums[j % rows];
        sums[rows + j % rows] = j < valid ? squares : before;
    }
}

NF_FN float round_to_11_bits(float v)
{
    return float_of_bits((bits_of_float(v) + 0x1000u) & ~0x1fffu);
}

/* The record of the `count` values that the team holds of each row. Every thread gets it.
 * Without a team it is the record of the thread's own values.
 *
 * There are up to three rounds: a center (the maximum, or the first value), a sum, and for moments
 * a correction. Their first mean is taken around the first value, so a constant row gives it
 * exactly; the last round measures from that mean, and its plain sum is the mean's low part.
 * Values that are `coarse`, of 11 bits or fewer, lie too far apart to need the first round: their
 * first mean, rounded to as many bits, is exact for a constant row. A mean takes only the last
 * round, which has room for both of its sums. */
NF_FN void team_records(const nf_team *team, int rows, int statistic, bool coarse, bool counts_ties,
                        const float *v, int valid, float count, nf_record *records)
{
    const int family = family_of(statistic);
    const bool moments = family == NF_FAMILY_MOMENTS, averages = statistic == NF_STAT_MEAN;
    const bool has_sum_round = family == NF_FAMILY_MAX ? counts_ties : !averages;
    float centers[NF_VECTORS] = {0}, sums[2 * NF_VECTORS] = {0};

    if (moments) {
        NF_UNROLL
        for (int r = 0; r < rows; r++)
            centers[r] = coarse ? 0.0f : v[r * NF_VEC];
    } else if (family != NF_FAMILY_SUM) {
        thread_maxima(rows, statistic == NF_STAT_MIN ? -1.0f : 1.0f, v, valid, centers);
    }
    if (team && ((moments ? !coarse : family != NF_FAMILY_SUM) || NF_COMPACT))
        team_reduce(team, moments ? NF_REDUCE_FIRST : NF_REDUCE_MAX, 0, rows, centers);

    if (moments && coarse)
        thread_scaled_sums(rows, fast_reciprocal(count), v, valid, sums);
    else if (family == NF_FAMILY_MAX && counts_ties)
        thread_ties(rows, statistic, centers, v, valid, sums);
    else if (has_sum_round)
        thread_sums(rows, statistic, centers, v, valid, sums);
    if (team && (has_sum_round || NF_COMPACT))
        team_reduce(team, NF_REDUCE_SUM, rows, rows, sums);
    NF_UNROLL
    for (int r = 0; r < rows; r++) {
        const nf_record record = {count, centers[r], 0.0f,
                                  family == NF_FAMILY_EXP ? sums[r] * NF_UNLIFT : sums[r]};
        records[r] = record;
    }

    if (moments) {
        NF_UNROLL
        for (int r = 0; r < rows; r++)
            centers[r] = coarse ? round_to_11_bits(sums[r])
                                : fma(sums[r], fast_reciprocal(count * NF_SHRINK), centers[r]);
        thread_deviations(rows, centers, v, valid, sums);
    } else if (averages) {
        thread_mean_sums(rows, v, valid, sums);
    }
    if (team && (moments || averages || NF_COMPACT))
        team_reduce(team, NF_REDUCE_SUM, 2 * rows, 2 * rows, sums);
    NF_UNROLL
    for (int r = 0; r < rows; r++) {
        if (moments) {
            records[r] = moments_record(count, centers[r], sums[r], sums[rows + r]);
        } else if (averages) {
            records[r].sum = sums[r];
            records[r].low = sums[rows + r];
        }
    }
}

/* Value i of vector j goes by affines[j % rows + i % columns]; one of the two counts is 1. */
NF_BETWEEN_BARRIERS void normalize_tile(int statistic, const nf_affine *affines, int rows,
                                        int columns, float *v)
{
    if (NF_STAT_REDUCES(statistic)) {
        NF_UNROLL
        for (int n = 0; n < NF_TILE; n++)
            v[n] = affines[n / NF_VEC % rows + n % columns].offset;
    } else if (statistic == NF_STAT_SOFTMAX) {
        NF_UNROLL
        for (int n = 0; n < NF_TILE; n++) {
            const nf_affine by = affines[n / NF_VEC % rows + n % columns];
            v[n] = lifted_exp(v[n], by.shift) * by.scale;
        }
    } else if (family_of(statistic) == NF_FAMILY_SUM) {
        NF_UNROLL
        for (int n = 0; n < NF_TILE; n++)
            v[n] *= affines[n / NF_VEC % rows + n % columns].scale;
    } else {
        NF_UNROLL
        for (int n = 0; n < NF_TILE; n++) {
            const nf_affine by = affines[n / NF_VEC % rows + n % columns];
            v[n] = fma(v[n] - by.shift, by.scale, by.offset);
        }
    }
}

/* Deviations from a tile's first value, and their squares, can add up to NF_VECTORS times what
 * they do about its mean. Values that are scaled by this overflow no sooner than the latter. */
#define NF_TALLY_SCALE (1.0f / NF_VECTORS)

/* What a thread has seen of its columns. For moments, `sum` and `squares` add up the deviations
 * from `center`, of values times NF_TALLY_SCALE. A mean keeps its record's `low` in `squares`. */
typedef struct nf_tally {
    float count;
    float center[NF_VEC], sum[NF_VEC], squares[NF_VEC];
} nf_tally;

NF_FN void start_tally(int family, nf_tally *tally)
{
    tally->count = 0.0f;
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++) {
        tally->center[i] = empty_record(family).center;
        tally->sum[i] = tally->squares[i] = 0.0f;
    }
}

/* After every tile the center moves to the mean so far, so the deviations stay small whatever the
 * first value was. The move is exact: `sum` keeps what the new center lost in rounding. */
NF_FN void tally_moments(nf_tally *tally, const float *v, int valid)
{
    const bool first = tally->count == 0.0f;
    tally->count += (float)valid;
    const float share = fast_reciprocal(tally->count);
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++) {
        const float center = first ? NF_TALLY_SCALE * v[i] : tally->center[i];
        float sum = tally->sum[i], squares = 0.0f;
        NF_UNROLL
        for (int j = 0; j < NF_VECTORS; j++) {
            /* The negated deviation: this way round NVIDIA's compiler spills no registers. */
            const float d = fma(v[j * NF_VEC + i], -NF_TALLY_SCALE, center);
            if (j < valid) {
                sum -= d;
                squares = fma(d, d, squares);
            }
        }
        tally->center[i] = fma(sum, share, center);
        const float move = tally->center[i] - center;
        tally->sum[i] = fma(-move, tally->count, sum);
        tally->squares[i] += fma(-move, sum + tally->sum[i], squares);
    }
}

NF_FN void tally_maxima(int statistic, bool counts_ties, nf_tally *tally, const float *v, int valid)
{
    const float sign = statistic == NF_STAT_MIN ? -1.0f : 1.0f;
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++) {
        float column[NF_VECTORS], maximum = tally->center[i];
        NF_UNROLL
        for (int j = 0; j < NF_VECTORS; j++) {
            column[j] = j < valid ? sign * v[j * NF_VEC + i] : -INFINITY;
            maximum = max_or_nan(maximum, column[j]);
        }
        if (family_of(statistic) == NF_FAMILY_EXP) {
            const float shift = exp_shift(maximum);
            float sum = 0.0f;
            NF_UNROLL
            for (int j = 0; j < NF_VECTORS; j++)
                sum += fast_exp(column[j] - shift);
            tally->sum[i] = fma(tally->sum[i], fast_exp(tally->center[i] - shift), sum);
        } else if (counts_ties) {
            tally->sum[i] = tally->center[i] == maximum ? tally->sum[i] : 0.0f;
            NF_UNROLL
            for (int j = 0; j < NF_VECTORS; j++)
                tally->sum[i] += j < valid && column[j] == maximum ? 1.0f : 0.0f;
        }
        tally->center[i] = maximum;
    }
}

NF_FN void tally_sums(int statistic, nf_tally *tally, const float *v, int valid)
{
    const bool squared = statistic == NF_STAT_RMS || statistic == NF_STAT_L2;
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++) {
        float sum = 0.0f;
        NF_UNROLL
        for (int j = 0; j < NF_VECTORS; j++) {
            const float value = j < valid ? v[j * NF_VEC + i] : 0.0f;
            sum = fma(statistic == NF_STAT_L1 ? fabs(value) : value, squared ? value : 1.0f, sum);
        }
        tally->sum[i] += sum;
    }
}

NF_FN void tally_shrunk_sums(nf_tally *tally, const float *v, int valid)
{
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++) {
        float sum = 0.0f;
        NF_UNROLL
        for (int j = 0; j < NF_VECTORS; j++)
            sum = j < valid ? fma(v[j * NF_VEC + i], NF_SHRINK, sum) : sum;
        tally->squares[i] += sum;
    }
}

/* Adds a tile, which has at least one valid vector. */
NF_BETWEEN_BARRIERS void add_to_tally(int statistic, bool counts_ties, nf_tally *tally,
                                      const float *v, int valid)
{
    const int family = family_of(statistic);
    if (family == NF_FAMILY_MOMENTS) {
        tally_moments(tally, v, valid);
        return;
    }
    tally->count += (float)valid;
    if (statistic == NF_STAT_MEAN)
        tally_shrunk_sums(tally, v, valid);
    if (family == NF_FAMILY_SUM)
        tally_sums(statistic, tally, v, valid);
    else
        tally_maxima(statistic, counts_ties, tally, v, valid);
}

NF_FN nf_record record_of_tally(int family, const nf_tally *tally, int i)
{
    const float unit = 1.0f / NF_TALLY_SCALE;
    nf_record record = {0.0f, tally->center[i], tally->squares[i], tally->sum[i]};
    if (family == NF_FAMILY_MOMENTS)
        record = moments_record(fmax(tally->count, 1.0f), unit * tally->center[i],
                                unit * tally->sum[i], unit * unit * tally->squares[i]);
    record.count = tally->count;
    return record;
}

NF_FN void hold_affine(nf_affine affine, nf_tally *tally, int i)
{
    tally->center[i] = affine.shift;
    tally->squares[i] = affine.scale;
    tally->sum[i] = affine.offset;
}

NF_FN void normalize_by_held(int statistic, const nf_tally *tally, float *v)
{
    nf_affine affines[NF_VEC];
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++) {
        const nf_affine affine = {tally->center[i], tally->squares[i], tally->sum[i]};
        affines[i] = affine;
    }
    normalize_tile(statistic, affines, 1, NF_VEC, v);
}
