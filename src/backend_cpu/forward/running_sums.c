/* Sums and means down short, wide columns, as over experts or tokens. Each row goes through the
 * steps and is added to the sums in the same loop, so its values are never held. */
#include "backend_cpu/forward/job.h"

enum { RUN = NF_CPU_RUNNING_ROWS };

static int64_t columns_of(const nf_cpu_job *job)
{
    const int64_t *size = job->pass->size;
    return size[NF_K2] * (job->plan.geometry == NF_CPU_JOINED_COLUMNS ? size[NF_K1] : 1);
}

static void add_to(float *restrict to, const float *restrict from, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        to[i] += from[i];
}

void nf_cpu_add_rows(nf_cpu_workspace *workspace, nf_cpu_rows rows)
{
    memset(workspace->held, 0, (size_t)rows.width * sizeof(float));
    for (int64_t row = 0; row < rows.count; row++)
        nf_cpu_chain_run(&workspace->before, rows.position + row * rows.pitch, rows.width);
}

void nf_cpu_redo_overflowed_rows(nf_cpu_workspace *workspace, nf_cpu_rows rows, double *totals)
{
    bool overflowed[NF_CPU_PANEL_GROUPS];
    for (int64_t i = 0; i < rows.width; i++) {
        overflowed[i] = !isfinite(totals[i]);
        totals[i] = overflowed[i] ? 0 : totals[i];
    }
    for (int64_t row = 0; row < rows.count; row++) {
        nf_cpu_add_rows(workspace,
                        (nf_cpu_rows){rows.position + row * rows.pitch, 0, 1, rows.width});
        for (int64_t i = 0; i < rows.width; i++)
            totals[i] = overflowed[i] ? totals[i] + workspace->held[i] : totals[i];
    }
}

bool nf_cpu_are_sums_finite(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t width)
{
    double count, center, total;
    const nf_cpu_panel sums = {(const char *)workspace->held, NF_F32, 1, .width = (int)width};
    job->kernels->summarize(NF_STAT_SUM, &sums, &(nf_cpu_summaries){&count, &center, &total});
    return isfinite(total);
}

/* Turns the sums in `held` into means. */
static void mend_means(nf_cpu_workspace *workspace, nf_cpu_rows rows)
{
    float *means = workspace->held + NF_CPU_HELD_VALUES / 2;
    double *totals = nf_cpu_summary_table(workspace, 0).total;
    memcpy(means, workspace->held, (size_t)rows.width * sizeof(float));
    for (int64_t at = 0; at < rows.width; at += NF_CPU_PANEL_GROUPS) {
        nf_cpu_rows part = rows;
        part.position += at;
        part.width = min_i64(NF_CPU_PANEL_GROUPS, rows.width - at);
        for (int64_t i = 0; i < part.width; i++)
            totals[i] = means[at + i];
        nf_cpu_redo_overflowed_rows(workspace, part, totals);
        for (int64_t i = 0; i < part.width; i++)
            means[at + i] = (float)(totals[i] / (double)rows.count);
    }
    memcpy(workspace->held, means, (size_t)rows.width * sizeof(float));
}

/* The sums of `count` columns from `position` on, which end in `held`, and a mean's divisor. */
static void sum_strip(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t position,
                      int64_t count)
{
    const nf_cpu_rows all = {position, columns_of(job), job->pass->size[NF_R0], count};
    float *sums = workspace->held, *earlier = sums + NF_CPU_HELD_VALUES / 2;
    for (int64_t first = 0; first < all.count; first += RUN) {
        if (first > 0)
            memcpy(earlier, sums, (size_t)count * sizeof(float));
        nf_cpu_add_rows(workspace, (nf_cpu_rows){position + first * all.pitch, all.pitch,
                                                 min_i64(RUN, all.count - first), count});
        if (first > 0)
            add_to(sums, earlier, count);
    }
    /* Joined columns must give the bits of the other methods. */
    const bool is_mean = job->pass->statistic == NF_STAT_MEAN;
    const bool mends = (is_mean || job->plan.geometry == NF_CPU_JOINED_COLUMNS) &&
                       !nf_cpu_are_sums_finite(job, workspace, count);
    if (mends && is_mean)
        mend_means(workspace, all);
    for (int64_t i = 0; mends && i < count; i++)
        sums[i] = with_plain_nan(sums[i]);
    *nf_cpu_coefficient_table(workspace, 0).scale = mends ? 1 : (float)all.count;
}

static void run_strips(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                       int64_t end)
{
    const nf_cpu_box whole = nf_cpu_whole_box(job);
    const int64_t columns = columns_of(job);
    nf_cpu_open_summing(job, workspace, &whole);
    nf_cpu_prefetch_onward(job, &workspace->before);
    for (int64_t index = begin; index < end; index++) {
        const int64_t first = index / job->plan.strips * columns;
        const int64_t column = index % job->plan.strips * job->plan.strip;
        const int64_t count = min_i64(job->plan.strip, columns - column);
        sum_strip(job, workspace, first * whole.size[NF_R0] + column, count);
        nf_cpu_chain_run(&workspace->after, first + column, count);
    }
}

void nf_cpu_run_running_sums(const nf_cpu_job *job)
{
    nf_cpu_share_out(job, job->plan.units, run_strips);
}
