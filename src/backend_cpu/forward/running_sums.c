/* Sums down short, wide columns, as over experts or tokens. Each row goes through the steps and is
 * added to the sums in the same loop, so its values are never held. */
#include "backend_cpu/forward/job.h"

/* Rows that are added in sequence. The sums of such runs are added in turn. */
enum { RUN = 32 };

static void add_to(float *restrict to, const float *restrict from, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        to[i] += from[i];
}

/* The sums of `count` columns from `position` on, which end in `held`. */
static void sum_strip(const nf_pass *pass, nf_cpu_workspace *workspace, int64_t position,
                      int64_t count)
{
    const int64_t rows = pass->size[NF_R0];
    const size_t bytes = (size_t)count * sizeof(float);
    float *sums = workspace->held, *earlier = sums + NF_CPU_HELD_VALUES / 2;
    for (int64_t first = 0; first < rows; first += RUN) {
        if (first > 0)
            memcpy(earlier, sums, bytes);
        memset(sums, 0, bytes);
        for (int64_t row = first; row < min_i64(first + RUN, rows); row++)
            nf_cpu_chain_run(&workspace->before, position + row * pass->size[NF_K2], count);
        if (first > 0)
            add_to(sums, earlier, count);
    }
}

static void run_strips(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                       int64_t end)
{
    const nf_cpu_box whole = nf_cpu_whole_box(job);
    const int64_t columns = whole.size[NF_K2];
    nf_cpu_open_summing(job, workspace, &whole);
    nf_cpu_prefetch_onward(job, &workspace->before);
    for (int64_t index = begin; index < end; index++) {
        const int64_t first = index / job->plan.strips * columns;
        const int64_t column = index % job->plan.strips * job->plan.strip;
        const int64_t count = min_i64(job->plan.strip, columns - column);
        sum_strip(job->pass, workspace, first * whole.size[NF_R0] + column, count);
        nf_cpu_chain_run(&workspace->after, first + column, count);
    }
}

void nf_cpu_run_running_sums(const nf_cpu_job *job)
{
    nf_cpu_share_out(job, job->plan.units, run_strips);
}
