/* What a band's groups need: their statistic, their sums, and the factors made of those. */
#include "backend_cpu/backward/job.h"
#include "backend_cpu/simplify.h"

/* Tables of the workspace. The second is free once a statistic is known. */
enum { SUMMARIES = 3, SUMS = 0 };

static void open_groups(nf_cpu_walk *walk, const nf_view *view, const nf_cpu_box *band)
{
    const nf_cpu_box groups = box_along(*band, NF_CPU_KEPT);
    nf_cpu_walk_open(walk, view, &groups);
}

static nf_cpu_summaries read_records(nf_cpu_visitor *visitor, const nf_cpu_box *band,
                                     int64_t groups)
{
    const nf_cpu_summaries summaries = nf_cpu_summary_table(visitor->workspace, SUMMARIES);
    nf_cpu_walk walk;
    open_groups(&walk, &visitor->job->records, band);
    for (int64_t i = 0; i < groups; i++, walk_advance(&walk, 0, 1))
        nf_cpu_read_record(walk.origin + walk.offset, &summaries, i);
    return summaries;
}

static nf_cpu_summaries summarize_rows(nf_cpu_visitor *visitor, const nf_cpu_box *band,
                                       int64_t groups)
{
    const nf_cpu_job *job = &visitor->job->base;
    const nf_cpu_box *whole = &visitor->job->plan.whole;
    nf_cpu_workspace *workspace = visitor->workspace;
    const int64_t length = nf_pass_group_length(job->pass);
    nf_cpu_walk x;
    nf_cpu_walk_open(&x, &job->pass->x, band);
    nf_cpu_panel panel = {x.origin, x.dtype, (int)groups, .width = (int)length};
    if (job->pass->steps_before > 0 || x.rank > 1 || !walk_is_dense(&x)) {
        const int64_t first = nf_cpu_first_group(whole, band);
        if (job->pass->inner_count) {
            nf_cpu_run_inner_statistics(job, workspace, whole, first, groups, false);
        } else {
            if (!visitor->before_is_open)
                nf_cpu_open_before(job, workspace, whole, false);
            visitor->before_is_open = true;
            nf_cpu_chain_run(&workspace->before, first * length, groups * length);
        }
        panel.data = (const char *)workspace->held;
        panel.dtype = NF_F32;
    }
    panel.pitch = length * element_bytes(panel.dtype);
    if (visitor->job->plan.prefetches && visitor->job->plan.band_fits_core)
        nf_cpu_prefetch_in_sweep(job->pass, nf_cpu_first_group(whole, band), groups, &panel);
    if (visitor->job->plan.has_exponentials)
        panel.kept = workspace->backward.held[0];
    const nf_cpu_summaries summaries = nf_cpu_summary_table(workspace, SUMMARIES);
    job->kernels->summarize(job->pass->statistic, &panel, &summaries);
    return summaries;
}

static nf_cpu_summaries summarize(nf_cpu_visitor *visitor, const nf_cpu_box *band, int64_t groups)
{
    const nf_cpu_job *job = &visitor->job->base;
    const nf_cpu_summaries summaries = job->plan.method == NF_CPU_BANDS
                                           ? summarize_rows(visitor, band, groups)
                                           : nf_cpu_summarize_box(job, visitor->workspace, band);
    /* As a record holds them, which is how the split method gets them. */
    for (int64_t i = 0; i < groups; i++) {
        summaries.count[i] = (float)summaries.count[i];
        summaries.total[i] = (float)summaries.total[i];
    }
    return summaries;
}

/* All that the factors of a sum or a mean need. */
static nf_cpu_summaries only_count(nf_cpu_visitor *visitor, int64_t groups)
{
    const nf_cpu_summaries summaries = nf_cpu_summary_table(visitor->workspace, SUMMARIES);
    const double length = (float)nf_pass_group_length(visitor->job->base.pass);
    for (int64_t i = 0; i < groups; i++) {
        summaries.count[i] = length;
        summaries.total[i] = 0;
    }
    return summaries;
}

/* The root of a float has a normal reciprocal. `shift` makes n, which is 0 where the norm is. */
static void invert_norms(const nf_cpu_coefficients *c, int64_t groups)
{
    for (int64_t i = 0; i < groups; i++) {
        const float norm = c->scale[i];
        c->scale[i] = 1 / norm;
        c->shift[i] = norm == 0 ? 0 : c->scale[i];
    }
}

nf_cpu_summaries nf_cpu_enter_band(nf_cpu_visitor *visitor, const nf_cpu_box *band)
{
    const nf_cpu_job *job = &visitor->job->base;
    const uint64_t of_band = (UINT64_C(1) << NF_CPU_OPERANDS) - (UINT64_C(1) << NF_CPU_SHIFT);
    for (uint64_t rest = visitor->bound & of_band; rest; rest &= rest - 1) {
        nf_cpu_binding *binding = &visitor->bindings[__builtin_ctzll(rest)];
        binding->view.offset = -elements_to(band->start, binding->view.stride) * 4;
        binding->staged_count = 0;
    }
    const int64_t groups = values_along(band->size, NF_CPU_KEPT);
    if (visitor->skips_statistic)
        return only_count(visitor, groups);
    const nf_cpu_summaries summaries = visitor->job->records.data
                                           ? read_records(visitor, band, groups)
                                           : summarize(visitor, band, groups);
    const nf_cpu_coefficients coefficients = nf_cpu_coefficient_table(visitor->workspace, 0);
    job->kernels->finish(job->pass->statistic, job->pass->eps, &summaries, groups, &coefficients);
    if (nf_cpu_has_bare_norm(job->pass))
        invert_norms(&coefficients, groups);
    for (int number = 0; number <= job->pass->inner_count; number++)
        nf_cpu_spread_tables(visitor, NF_CPU_SHIFT + NF_CPU_TABLES * number, 3, groups);
    return summaries;
}

nf_cpu_group_sums nf_cpu_empty_sums(nf_cpu_workspace *workspace, int64_t groups)
{
    const nf_cpu_summaries table = nf_cpu_summary_table(workspace, SUMS);
    const nf_cpu_group_sums sums = {{table.center, table.total}};
    for (int which = 0; which < 2; which++)
        memset(sums.of[which], 0, (size_t)groups * sizeof(double));
    return sums;
}

void nf_cpu_read_sums(const nf_view *view, const nf_cpu_box *band, nf_cpu_group_sums sums)
{
    const int64_t groups = values_along(band->size, NF_CPU_KEPT);
    nf_cpu_walk walk;
    open_groups(&walk, view, band);
    for (int64_t i = 0; i < groups; i++, walk_advance(&walk, 0, 1)) {
        const float *pair = (const float *)(walk.origin + walk.offset);
        sums.of[0][i] = pair[0];
        sums.of[1][i] = pair[1];
    }
}

void nf_cpu_write_sums(const nf_view *view, const nf_cpu_box *band, nf_cpu_group_sums sums)
{
    const int64_t groups = values_along(band->size, NF_CPU_KEPT);
    nf_cpu_walk walk;
    open_groups(&walk, view, band);
    for (int64_t i = 0; i < groups; i++, walk_advance(&walk, 0, 1)) {
        float *pair = (float *)(walk.origin + walk.offset);
        pair[0] = (float)sums.of[0][i];
        pair[1] = (float)sums.of[1][i];
    }
}

/* What multiplies each value's weight, which statistics.c describes. */
static double factor_of_reduction(enum nf_statistic statistic, float correction, double count,
                                  double total, double s0, double s1)
{
    switch (statistic) {
    case NF_STAT_SUM:
        return s0;
    case NF_STAT_MEAN:
        return s0 / count;
    case NF_STAT_VARIANCE:
        return 2 * s0 / (count > correction ? count - correction : 0);
    case NF_STAT_LOGSUMEXP:
        return isfinite(total) ? s0 / total : NAN;
    default:
        return isnan(total) ? NAN : s0 / s1;
    }
}

/* A norm's gradient is g + f0 - f1 * term, and then scaled. A reduction's is f0 times a weight. */
void nf_cpu_set_factors(nf_cpu_visitor *visitor, int number, const nf_cpu_summaries *summaries,
                        nf_cpu_group_sums sums, int64_t groups)
{
    const nf_pass *pass = &visitor->job->pass->forward;
    float eps;
    const enum nf_statistic statistic = nf_cpu_kind_of_statistic(pass, number, &eps);
    float *f0 = visitor->workspace->backward.factors[number][0],
          *f1 = visitor->workspace->backward.factors[number][1];
    const double *s0 = sums.of[0], *s1 = sums.of[1];
    if (NF_STAT_REDUCES(statistic)) {
        for (int64_t i = 0; i < groups; i++)
            f0[i] = (float)factor_of_reduction(statistic, eps, summaries->count[i],
                                               summaries->total[i], (float)s0[i], (float)s1[i]);
    } else if (statistic == NF_STAT_MOMENTS || statistic == NF_STAT_RMS) {
        for (int64_t i = 0; i < groups; i++) {
            f0[i] = -(float)s0[i] / (float)summaries->count[i];
            f1[i] = (float)s1[i] / (float)summaries->count[i];
        }
    } else if (statistic == NF_STAT_L1 || statistic == NF_STAT_L2) {
        for (int64_t i = 0; i < groups; i++) {
            const double total = summaries->total[i];
            const float norm = (float)(statistic == NF_STAT_L1 ? total : sqrt(total));
            f1[i] = norm < eps || (norm == 0 && nf_cpu_has_bare_norm(pass)) ? 0 : (float)s1[i];
        }
    } else {
        for (int64_t i = 0; i < groups; i++) {
            f0[i] = -(float)s1[i]; /* for softmax */
            f1[i] = (float)s0[i];  /* for log_softmax */
        }
    }
    nf_cpu_spread_tables(visitor, NF_CPU_FACTOR_0 + NF_CPU_TABLES * number, 2, groups);
}
