/* Passes without a statistic: one chain over all values. */
#include "backend_cpu/forward/job.h"
#include "backend_cpu/rotation.h"

/* Threads part at multiples of this many values, so that they seldom share a line of y. */
enum { GRAIN = NF_CPU_LONGEST_ROTATION };

static int64_t value_count(const nf_pass *pass)
{
    return nf_pass_groups(pass) * nf_pass_group_length(pass);
}

/* A rotation takes whole rows. */
static int64_t grain_of(const nf_cpu_job *job)
{
    return job->plan.rotates ? GRAIN - GRAIN % job->pass->size[NF_R1] : GRAIN;
}

static void run_share(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                      int64_t end)
{
    const nf_cpu_box box = nf_cpu_whole_box(job);
    const int64_t grain = grain_of(job);
    const int64_t first = begin * grain, last = min_i64(end * grain, value_count(job->pass));
    if (job->plan.rotates && nf_cpu_is_lone_rotation(job->pass, &job->pass->x, &job->pass->y)) {
        const int64_t width = box.size[NF_R1];
        nf_cpu_rotate_alone(job->kernels, job->pass, &box, first / width, (last - first) / width,
                            job->plan.turns_back, job->plan.prefetches);
        return;
    }
    nf_cpu_open_after(job, workspace, &box, NF_CPU_FROM_X);
    nf_cpu_prefetch_onward(job, &workspace->after);
    nf_cpu_chain_run(&workspace->after, first, last - first);
}

void nf_cpu_run_pointwise(const nf_cpu_job *job)
{
    nf_cpu_share_out(job, divide_up(value_count(job->pass), grain_of(job)), run_share);
}
