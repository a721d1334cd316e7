/* Short rows. A band of neighbouring groups is summarized as one panel and finished while it is
 * in cache. Steps before the statistic run once: their results are held in the workspace. */
#include "backend_cpu/job.h"
#include "backend_cpu/scalar.h"

/* Whether sweeps can read x where it lies: its dense runs are whole groups, and don't make the
 * bands much smaller. */
static bool reads_in_place(const nf_cpu_job *job, const nf_cpu_walk *x)
{
    const int64_t length = nf_pass_group_length(job->pass);
    return job->pass->steps_before == 0 && x->stride[0] == element_bytes(x->dtype) &&
           x->size[0] % length == 0 && (x->rank == 1 || 4 * x->size[0] >= job->plan.band * length);
}

static void run_share(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                      int64_t end)
{
    const nf_pass *pass = job->pass;
    const nf_cpu_box box = nf_cpu_whole_box(job);
    const nf_cpu_summaries summaries = nf_cpu_summary_table(workspace, 0);
    const nf_cpu_coefficients coefficients = nf_cpu_coefficient_table(workspace);
    const int64_t length = nf_pass_group_length(pass);
    const int64_t outputs = NF_STAT_REDUCES(pass->statistic) ? 1 : length;

    nf_cpu_walk x;
    nf_cpu_walk_open(&x, &pass->x, &box);
    walk_seek(&x, begin * length);
    const bool in_place = reads_in_place(job, &x), holds = !in_place && !pass->records_given;

    nf_cpu_panel panel = {.data = (const char *)workspace->held, .width = (int)length};
    panel.dtype = in_place ? x.dtype : NF_F32;
    panel.pitch = length * element_bytes(panel.dtype);
    enum nf_cpu_source source = holds ? NF_CPU_FROM_HELD : NF_CPU_FROM_X;
    if (pass->statistic == NF_STAT_SOFTMAX) {
        panel.exponentials = nf_cpu_exponentials(workspace);
        source = NF_CPU_FROM_EXPONENTIALS;
    }
    if (holds)
        nf_cpu_open_before(job, workspace, &box, true);
    if (pass->y.data)
        nf_cpu_open_after(job, workspace, &box, source);

    /* Memory stays busy if the next band arrives during all the work on this one. */
    if (in_place && job->plan.prefetches)
        panel.ahead = max_i64(job->plan.band * panel.pitch, NF_CPU_PREFETCH_BYTES);
    if (nf_cpu_normalizes(pass))
        nf_cpu_prefetch_along(job, &workspace->after, NF_K2, job->plan.band);
    else if (holds)
        nf_cpu_prefetch_onward(job, &workspace->before);

    for (int64_t first = begin; first < end; first += panel.rows) {
        panel.rows = (int)min_i64(job->plan.band, end - first);
        if (in_place) {
            if (walk_left(&x, 0) < panel.rows * length)
                panel.rows = (int)(walk_left(&x, 0) / length);
            panel.data = x.origin + x.offset;
            walk_advance(&x, 0, panel.rows * length);
        } else if (holds) {
            nf_cpu_chain_run(&workspace->before, first * length, panel.rows * length);
        }
        if (!pass->records_given)
            job->kernels->summarize(pass->statistic, &panel, &summaries);
        nf_cpu_conclude(job, &summaries, first, panel.rows, &coefficients);
        if (pass->y.data)
            nf_cpu_chain_run(&workspace->after, first * outputs, panel.rows * outputs);
    }
}

void nf_cpu_run_bands(const nf_cpu_job *job)
{
    nf_cpu_share_out(job, nf_pass_groups(job->pass), run_share);
}
