/* Each statistic: its summary from sweeps, the merge of two summaries, and its coefficients.
 * Summaries are doubles, so merging any number of them costs no accuracy. The loops run across
 * groups and are left for the compiler to vectorize, which changes no bits. */
#include "backend_cpu/kernels/entries.h"
#include "backend_cpu/kernels/formulas.h"

enum {
    /* Values whose mean is the first guess at a group's. For most data it is close enough. */
    ROW_SAMPLE = 64,
    COLUMN_SAMPLE = 8
};

static int groups_of(const nf_cpu_panel *panel)
{
    return panel->by_column ? panel->width : panel->rows;
}

static int length_of(const nf_cpu_panel *panel)
{
    return panel->by_column ? panel->rows : panel->width;
}

static double value_in(const nf_cpu_panel *panel, int group, int index)
{
    const int64_t row = panel->by_column ? index : group, column = panel->by_column ? group : index;
    const int64_t step = panel->step ? panel->step : element_bytes(panel->dtype);
    return read_element(panel->data + row * panel->pitch + column * step, panel->dtype);
}

/* For a group whose sweep has overflowed. A panel's count of equal values adds up exactly. */
static double sum_in_double(const nf_cpu_panel *panel, int group)
{
    double sum = 0;
    for (int i = 0, length = length_of(panel); i < length; i++)
        sum += value_in(panel, group, i);
    return sum;
}

static __attribute__((cold)) void moments_in_double(const nf_cpu_panel *panel, int group,
                                                    double *mean, double *m2)
{
    const int length = length_of(panel);
    *mean = sum_in_double(panel, group) / length;
    *m2 = 0;
    for (int i = 0; i < length; i++) {
        const double deviation = value_in(panel, group, i) - *mean;
        *m2 += deviation * deviation;
    }
}

static void guess_means(const nf_cpu_panel *panel, sweep_arrays *a)
{
    nf_cpu_panel sample = *panel;
    sample.ahead = 0;
    if (sample.by_column)
        sample.rows = (int)min_i64(sample.rows, COLUMN_SAMPLE);
    else
        sample.width = (int)min_i64(sample.width, ROW_SAMPLE);
    KERNEL(sweep)(SWEEP_SUM, &sample, a);
    const float share = 1.0F / (float)length_of(&sample);
    for (int i = 0, groups = groups_of(panel); i < groups; i++)
        a->center[i] = a->first[i] * share;
}

/* Moves each center that proved far from its mean onto it, and says whether any did. Far means
 * that taking the offset out of the squares would cancel more than two bits. */
static bool correct_means(int groups, float share, sweep_arrays *a)
{
    int moved = 0;
    for (int i = 0; i < groups; i++) {
        const float offset = a->second[i] * share;
        const int far = (offset * a->second[i] > 0.75F * a->first[i]) | !(a->first[i] <= FLT_MAX);
        a->center[i] += far ? offset : 0;
        moved |= far;
    }
    return moved;
}

/* One sweep about a guessed mean, and a second if a guess was poor. Groups whose guess stays get
 * the same bits again, so none depends on its neighbours. */
static void summarize_moments(const nf_cpu_panel *panel, sweep_arrays *a, double *restrict mean,
                              double *restrict m2)
{
    const int groups = groups_of(panel);
    const double share = 1.0 / length_of(panel);
    guess_means(panel, a);
    KERNEL(sweep)(SWEEP_DEVIATIONS, panel, a);
    const bool repeats = correct_means(groups, (float)share, a);
    if (repeats)
        KERNEL(sweep)(SWEEP_DEVIATIONS, panel, a);
    for (int i = 0; i < groups; i++) {
        const double offset = a->second[i] * share, squares = a->first[i] - offset * a->second[i];
        mean[i] = a->center[i] + offset;
        m2[i] = squares < 0 ? 0 : squares;
    }
    for (int i = 0; repeats && i < groups; i++) {
        if (!isfinite(a->first[i]))
            moments_in_double(panel, i, &mean[i], &m2[i]);
    }
}

/* The maximum is kept finite. Then values of -inf add 0, +inf makes the total infinite and NaN
 * makes it NaN, and merging needs no special cases. */
static void summarize_exponentials(const nf_cpu_panel *panel, sweep_arrays *a,
                                   double *restrict maximum, double *restrict total)
{
    const int groups = groups_of(panel);
    nf_cpu_panel first_look = *panel;
    first_look.ahead = 0; /* the slower sweep has more time to prefetch in */
    KERNEL(sweep)(SWEEP_PEAK, &first_look, a);
    for (int i = 0; i < groups; i++) {
        const float capped = a->first[i] < FLT_MAX ? a->first[i] : FLT_MAX;
        a->center[i] = capped > -FLT_MAX ? capped : -FLT_MAX;
    }
    KERNEL(sweep)(SWEEP_EXP, panel, a);
    for (int i = 0; i < groups; i++) {
        maximum[i] = a->center[i];
        total[i] = a->first[i];
    }
}

/* The mean of finite values is finite, even if their sum in f32 is not. */
static void redo_overflowed_sums(const nf_cpu_panel *panel, const float *sums, double *total)
{
    const int groups = groups_of(panel);
    int overflowed = 0;
    for (int i = 0; i < groups; i++)
        overflowed |= !(fabsf(sums[i]) <= FLT_MAX);
    for (int i = 0; overflowed && i < groups; i++) {
        if (!isfinite(sums[i]))
            total[i] = sum_in_double(panel, i);
    }
}

static bool has_moments(enum nf_statistic statistic)
{
    return statistic == NF_STAT_MOMENTS || statistic == NF_STAT_VARIANCE;
}

static bool is_exponential(enum nf_statistic statistic)
{
    return statistic == NF_STAT_SOFTMAX || statistic == NF_STAT_LOG_SOFTMAX ||
           statistic == NF_STAT_LOGSUMEXP;
}

static sweep_kind only_sweep_of(enum nf_statistic statistic)
{
    switch (statistic) {
    case NF_STAT_RMS:
    case NF_STAT_L2:
        return SWEEP_SQUARES;
    case NF_STAT_L1:
        return SWEEP_MAGNITUDES;
    case NF_STAT_MAX:
        return SWEEP_MAX;
    case NF_STAT_MIN:
        return SWEEP_MIN;
    default:
        return SWEEP_SUM;
    }
}

void KERNEL(summarize)(enum nf_statistic statistic, const nf_cpu_panel *panel,
                       const nf_cpu_summaries *summaries)
{
    const int groups = groups_of(panel), length = length_of(panel);
    double *restrict count = summaries->count, *restrict center = summaries->center;
    double *restrict total = summaries->total;
    sweep_arrays a;
    if (panel->by_column || panel->step) /* for lanes past the last group */
        memset(a.center + groups, 0, NF_CPU_SLACK * sizeof(float));
    for (int i = 0; i < groups; i++)
        count[i] = length;
    if (has_moments(statistic)) {
        summarize_moments(panel, &a, center, total);
    } else if (is_exponential(statistic)) {
        summarize_exponentials(panel, &a, center, total);
    } else {
        KERNEL(sweep)(panel->addend ? SWEEP_ADDED_SQUARES : only_sweep_of(statistic), panel, &a);
        for (int i = 0; i < groups; i++) {
            center[i] = 0;
            total[i] = a.first[i];
        }
        if (statistic == NF_STAT_MEAN)
            redo_overflowed_sums(panel, a.first, total);
    }
}

/* Merging -------------------------------------------------------------------------------------- */

typedef struct summary {
    double count, center, total;
} summary;

static inline summary merge_moments(summary a, summary b)
{
    const double count = a.count + b.count, gap = b.center - a.center;
    const double move = gap * (b.count / count);
    return (summary){count, a.center + move, a.total + b.total + gap * move * a.count};
}

static inline summary merge_exponentials(summary a, summary b)
{
    const summary high = a.center < b.center ? b : a, low = a.center < b.center ? a : b;
    const double rescaled = low.total * exp(low.center - high.center);
    return (summary){a.count + b.count, high.center, high.total + rescaled};
}

static inline summary merge_max(summary a, summary b)
{
    return (summary){a.count + b.count, 0, a.total > b.total || isnan(a.total) ? a.total : b.total};
}

static inline summary merge_min(summary a, summary b)
{
    return (summary){a.count + b.count, 0, a.total < b.total || isnan(a.total) ? a.total : b.total};
}

static inline summary merge_sums(summary a, summary b)
{
    return (summary){a.count + b.count, 0, a.total + b.total};
}

static inline void merge_each(summary (*merge)(summary, summary), double *restrict count,
                              double *restrict center, double *restrict total,
                              nf_cpu_summaries from, int64_t stride, int64_t groups)
{
    for (int64_t i = 0, j = 0; i < groups; i++, j += stride) {
        const summary merged = merge((summary){count[i], center[i], total[i]},
                                     (summary){from.count[j], from.center[j], from.total[j]});
        count[i] = merged.count;
        center[i] = merged.center;
        total[i] = merged.total;
    }
}

void KERNEL(merge)(enum nf_statistic statistic, const nf_cpu_summaries *into,
                   const nf_cpu_summaries *from, int64_t stride, int64_t groups)
{
    double *count = into->count, *center = into->center, *total = into->total;
    if (has_moments(statistic) && stride == 1)
        merge_each(merge_moments, count, center, total, *from, 1, groups);
    else if (has_moments(statistic))
        merge_each(merge_moments, count, center, total, *from, stride, groups);
    else if (is_exponential(statistic))
        merge_each(merge_exponentials, count, center, total, *from, stride, groups);
    else if (statistic == NF_STAT_MAX)
        merge_each(merge_max, count, center, total, *from, stride, groups);
    else if (statistic == NF_STAT_MIN)
        merge_each(merge_min, count, center, total, *from, stride, groups);
    else
        merge_each(merge_sums, count, center, total, *from, stride, groups);
}

/* Coefficients --------------------------------------------------------------------------------- */

static void finish_norm(enum nf_statistic statistic, float eps, nf_cpu_summaries s, int64_t groups,
                        float *restrict shift, float *restrict scale, float *restrict offset)
{
    if (statistic == NF_STAT_MOMENTS) {
        for (int64_t i = 0; i < groups; i++) {
            shift[i] = (float)s.center[i];
            scale[i] = 1 / sqrtf((float)s.total[i] / (float)s.count[i] + eps);
            offset[i] = (float)(shift[i] - s.center[i]) * scale[i]; /* the mean's low part */
        }
    } else if (statistic == NF_STAT_RMS) {
        for (int64_t i = 0; i < groups; i++)
            scale[i] =
                1 / sqrtf((float)(s.total[i] / s.count[i] + s.center[i] * s.center[i]) + eps);
    } else {
        for (int64_t i = 0; i < groups; i++) {
            const float norm = (float)(statistic == NF_STAT_L1 ? s.total[i] : sqrt(s.total[i]));
            scale[i] = norm < eps ? eps : norm;
        }
    }
}

static void take_logarithms(float *values, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        const int left = (int)(count - i);
        vec_put(values + i, vec_log(vec_load(values, NF_F32, i, left)), left * 4, false);
    }
}

static void finish_exponentials(enum nf_statistic statistic, float eps, nf_cpu_summaries s,
                                int64_t groups, float *restrict shift, float *restrict scale,
                                float *restrict offset)
{
    /* An infinite value makes logsumexp infinite, but all of a softmax NaN. */
    const float overflow = statistic == NF_STAT_LOGSUMEXP ? INFINITY : NAN;
    for (int64_t i = 0; i < groups; i++) {
        shift[i] = (float)s.center[i];
        offset[i] = s.total[i] == INFINITY ? overflow : (float)s.total[i];
    }
    if (statistic != NF_STAT_SOFTMAX)
        take_logarithms(offset, groups);
    for (int64_t i = 0; i < groups; i++)
        scale[i] = statistic == NF_STAT_SOFTMAX ? 1 / offset[i] : shift[i] + offset[i];
    for (int64_t i = 0; statistic == NF_STAT_SOFTMAX && eps != 0 && i < groups; i++)
        scale[i] = offset[i] == 0 ? 0 : scale[i];
}

static void finish_reduction(enum nf_statistic statistic, nf_cpu_summaries s, int64_t groups,
                             float *restrict result)
{
    for (int64_t i = 0; i < groups; i++) {
        result[i] = (float)(statistic == NF_STAT_MEAN ? s.total[i] / s.count[i] : s.total[i]);
        result[i] = with_plain_nan(result[i]);
    }
}

static void finish_variance(float correction, nf_cpu_summaries s, int64_t groups,
                            float *restrict shift, float *restrict result, float *restrict offset)
{
    for (int64_t i = 0; i < groups; i++) {
        shift[i] = (float)s.center[i];
        offset[i] = (float)(s.center[i] - shift[i]);
        result[i] = (float)(s.total[i] / (s.count[i] > correction ? s.count[i] - correction : 0));
    }
}

void KERNEL(finish)(enum nf_statistic statistic, float eps, const nf_cpu_summaries *summaries,
                    int64_t groups, const nf_cpu_coefficients *coefficients)
{
    const nf_cpu_coefficients c = *coefficients;
    if (is_exponential(statistic))
        finish_exponentials(statistic, eps, *summaries, groups, c.shift, c.scale, c.offset);
    else if (statistic == NF_STAT_VARIANCE)
        finish_variance(eps, *summaries, groups, c.shift, c.scale, c.offset);
    else if (NF_STAT_REDUCES(statistic))
        finish_reduction(statistic, *summaries, groups, c.scale);
    else
        finish_norm(statistic, eps, *summaries, groups, c.shift, c.scale, c.offset);
}
