/* Short rows. A band of neighbouring groups is summarized as one panel and finished while it is
 * in cache. Steps before the statistic run once: their results are held until then. */
#include "backend_cpu/job.h"
#include "backend_cpu/scalar.h"

/* Opens a walk of x at a group, and says whether sweeps can read x where it lies: its dense runs
 * are whole groups, and don't make the bands much smaller. */
static bool open_in_place(const nf_cpu_job *job, const nf_cpu_box *box, int64_t group,
                          nf_cpu_walk *x)
{
    const int64_t length = nf_pass_group_length(job->pass);
    nf_cpu_walk_open(x, &job->pass->x, box);
    walk_seek(x, group * length);
    return x->stride[0] == element_bytes(x->dtype) && x->size[0] % length == 0 &&
           (x->rank == 1 || 4 * x->size[0] >= job->plan.band * length);
}

static bool can_hold(const nf_cpu_job *job, const nf_view *output)
{
    int64_t stride = 1;
    for (int axis = NF_R1; axis >= 0; axis--) {
        if (job->pass->size[axis] > 1 && output->stride[axis] != stride)
            return false;
        stride *= job->pass->size[axis];
    }
    return output->dtype == NF_F32 && !nf_cpu_is_streamed(job, output);
}

static bool is_read_after(const nf_pass *pass, const nf_view *output)
{
    for (int i = pass->steps_before; i < pass->step_count; i++) {
        const int operand = pass->steps[i].operand;
        if (operand != NF_NO_OPERAND && nf_cpu_same_start(&pass->operands[operand], output))
            return true;
    }
    return false;
}

/* An output that can hold the values, or NULL. It must come into L1 anyway, while the workspace
 * would be one more array to move there and back. */
static const nf_view *find_holder(const nf_cpu_job *job)
{
    const nf_pass *pass = job->pass;
    if (pass->steps_before > 0 && pass->steps[pass->steps_before - 1].op == NF_OP_STORE) {
        const nf_view *stored = &pass->operands[pass->steps[pass->steps_before - 1].operand];
        if (can_hold(job, stored))
            return stored;
    }
    /* Vectors that straddle lines would cost more than that saves. */
    const bool aligned = ((uintptr_t)pass->y.data + (uintptr_t)pass->y.offset) % NF_CPU_LINE == 0;
    const bool suits = nf_cpu_normalizes(pass) && aligned && can_hold(job, &pass->y);
    return suits && !is_read_after(pass, &pass->y) ? &pass->y : NULL;
}

static void open_chains(const nf_cpu_job *job, nf_cpu_workspace *workspace, const nf_cpu_box *box,
                        bool holds, const nf_view *holder)
{
    const nf_pass *pass = job->pass;
    if (holder)
        nf_cpu_open_before_into(job, workspace, box, holder);
    else if (holds)
        nf_cpu_open_before(job, workspace, box, true);

    if (pass->y.data && pass->statistic == NF_STAT_SOFTMAX)
        nf_cpu_open_after(job, workspace, box, NF_CPU_FROM_EXPONENTIALS);
    else if (holder && nf_cpu_normalizes(pass))
        nf_cpu_open_after_from(job, workspace, box, holder);
    else if (pass->y.data)
        nf_cpu_open_after(job, workspace, box, holds ? NF_CPU_FROM_HELD : NF_CPU_FROM_X);

    if (nf_cpu_normalizes(pass))
        nf_cpu_prefetch_along(job, &workspace->after, NF_K2, job->plan.band);
    else if (holds)
        nf_cpu_prefetch_onward(job, &workspace->before);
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
    const bool in_place = pass->steps_before == 0 && open_in_place(job, &box, begin, &x);
    const bool holds = !in_place && !pass->records_given;
    const nf_view *holder = holds ? find_holder(job) : NULL;
    open_chains(job, workspace, &box, holds, holder);

    nf_cpu_panel panel = {.data = (const char *)workspace->held, .width = (int)length};
    panel.dtype = in_place ? pass->x.dtype : NF_F32;
    panel.pitch = length * element_bytes(panel.dtype);
    if (pass->statistic == NF_STAT_SOFTMAX)
        panel.exponentials = nf_cpu_exponentials(workspace);
    /* Memory stays busy if the next band arrives during all the work on this one. */
    if (in_place && job->plan.prefetches)
        panel.ahead = max_i64(job->plan.band * panel.pitch, NF_CPU_PREFETCH_BYTES);

    for (int64_t first = begin; first < end; first += panel.rows) {
        panel.rows = (int)min_i64(job->plan.band, end - first);
        if (in_place) {
            if (walk_left(&x, 0) < panel.rows * length)
                panel.rows = (int)(walk_left(&x, 0) / length);
            panel.data = x.origin + x.offset;
            walk_advance(&x, 0, panel.rows * length);
        } else if (holds) {
            nf_cpu_chain_run(&workspace->before, first * length, panel.rows * length);
            if (holder)
                panel.data = (const char *)holder->data + (holder->offset + first * panel.pitch);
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
