/* Short rows. A band of neighbouring groups is summarized as one panel and finished while it is
 * in cache. Steps before the statistic run once: their results are held until then. */
#include "backend_cpu/forward/job.h"
#include "backend_cpu/scalar.h"

/* Opens a walk of x at a group, and says whether sweeps can read x where it lies: its dense runs
 * are whole groups, and don't make the bands much smaller. */
static bool open_in_place(const nf_cpu_job *job, const nf_cpu_box *box, int64_t group,
                          nf_cpu_walk *x)
{
    const int64_t length = nf_pass_group_length(job->pass);
    nf_cpu_walk_open(x, &job->pass->x, box);
    walk_seek(x, group * length);
    return walk_is_dense(x) && x->size[0] % length == 0 &&
           (x->rank == 1 || 4 * x->size[0] >= job->plan.band * length);
}

static bool is_dense(const nf_pass *pass, const nf_view *view)
{
    int64_t stride = 1;
    for (int axis = NF_R1; axis >= 0; axis--) {
        if (view->stride[axis] != stride && pass->size[axis] > 1)
            return false;
        stride *= pass->size[axis];
    }
    return true;
}

/* In a dense view. */
static char *value_at(const nf_view *view, int64_t position)
{
    return (char *)view->data + (view->offset + position * element_bytes(view->dtype));
}

static bool can_hold(const nf_cpu_job *job, const nf_view *output)
{
    return output->dtype == NF_F32 && is_dense(job->pass, output) &&
           !nf_cpu_is_streamed(job, output);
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
    const bool aligned =
        nf_pass_applies(pass) && (uintptr_t)value_at(&pass->y, 0) % NF_CPU_LINE == 0;
    return aligned && can_hold(job, &pass->y) && !is_read_after(pass, &pass->y) ? &pass->y : NULL;
}

/* The residual that the sweep can add by itself, or NULL. That saves a loop over the row, but only
 * RMS has a single sweep to do it in. */
static const nf_view *find_addend(const nf_pass *pass, const nf_view *holder)
{
    const int steps = holder && holder != &pass->y ? 2 : 1; /* the store is the holding */
    const nf_pass_step *first = &pass->steps[0];
    if (pass->statistic != NF_STAT_RMS || pass->steps_before != steps || first->op != NF_OP_ADD ||
        first->operand == NF_NO_OPERAND || nf_pass_group_length(pass) <= NF_CPU_LONG_ROW)
        return NULL;
    const nf_view *addend = &pass->operands[first->operand];
    const bool alike =
        addend->dtype == pass->x.dtype && (addend->dtype == NF_F32 || addend->dtype == NF_BF16);
    return alike && is_dense(pass, &pass->x) && is_dense(pass, addend) ? addend : NULL;
}

/* How a band's values reach the sweeps. */
typedef struct route {
    bool in_place, holds;
    nf_cpu_walk x;         /* if in place */
    const nf_view *holder; /* NULL if they are held in the workspace, or not at all */
    const nf_view *addend; /* unless NULL, the sweep does the work of `before` */
} route;

static void choose_route(const nf_cpu_job *job, const nf_cpu_box *box, int64_t group, route *r)
{
    const nf_pass *pass = job->pass;
    r->in_place = job->plan.side_by_side ||
                  (pass->steps_before == 0 && open_in_place(job, box, group, &r->x));
    r->holds = !r->in_place && !pass->records_given;
    r->holder = r->holds && !pass->inner_count ? find_holder(job) : NULL;
    r->addend = r->holds && nf_pass_applies(pass) ? find_addend(pass, r->holder) : NULL;
}

static void open_chains(const nf_cpu_job *job, nf_cpu_workspace *workspace, const nf_cpu_box *box,
                        const route *r)
{
    const nf_pass *pass = job->pass;
    if (r->holder && !r->addend)
        nf_cpu_open_before_into(job, workspace, box, r->holder);
    else if (r->holds && !r->addend)
        nf_cpu_open_before(job, workspace, box, true);
    if (job->plan.uniform_steps)
        nf_cpu_open_uniform(job, workspace, box);

    if (pass->y.data && pass->statistic == NF_STAT_SOFTMAX && !pass->records_given)
        nf_cpu_open_after(job, workspace, box, NF_CPU_FROM_EXPONENTIALS);
    else if (r->holder && nf_pass_applies(pass) && !pass->spreads)
        nf_cpu_open_after_from(job, workspace, box, r->holder);
    else if (pass->y.data)
        nf_cpu_open_after(job, workspace, box, r->holds ? NF_CPU_FROM_HELD : NF_CPU_FROM_X);
}

/* Memory stays busy if the next band arrives during all the work on this one. Says whether the
 * sweeps are to ask for x. */
static bool plan_prefetches(const nf_cpu_job *job, nf_cpu_workspace *workspace, const route *r)
{
    const nf_pass *pass = job->pass;
    const int64_t band = job->plan.band;
    const bool has_before = r->holds && !r->addend && !pass->inner_count;
    if (!job->plan.prefetches)
        return false;
    if (!nf_pass_applies(pass)) {
        if (has_before)
            nf_cpu_prefetch_onward(job, &workspace->before);
        return !has_before;
    }
    if (has_before && nf_has_dear_steps(pass->steps, 0, pass->steps_before)) {
        nf_cpu_prefetch_along(job, &workspace->before, NF_K2, band);
        return false;
    }
    const bool is_dear = nf_has_dear_steps(pass->steps, pass->steps_before, pass->step_count);
    if (has_before && !is_dear)
        nf_cpu_prefetch_operands(job, &workspace->before, 0, pass->steps_before, NF_K2, band);
    nf_cpu_prefetch_along(job, &workspace->after, NF_K2, band);
    return !is_dear && !r->addend;
}

/* Points the panel at the band that starts at group `first`. It may get fewer rows. */
static void fetch_band(const nf_cpu_job *job, nf_cpu_workspace *workspace, route *r,
                       const nf_cpu_box *box, int64_t first, nf_cpu_panel *panel)
{
    const nf_pass *pass = job->pass;
    const int64_t length = panel->width, position = first * length;
    float *held = r->holder ? (float *)value_at(r->holder, position) : workspace->held;
    if (job->plan.side_by_side) {
        nf_cpu_walk_open(&r->x, &pass->x, box);
        walk_seek(&r->x, position);
        panel->rows = (int)min_i64(panel->rows, walk_left(&r->x, 1));
        panel->data = r->x.origin + r->x.offset;
        panel->step = r->x.stride[0];
        panel->pitch = r->x.stride[1];
        panel->kept = held;
    } else if (r->in_place) {
        if (walk_left(&r->x, 0) < panel->rows * length)
            panel->rows = (int)(walk_left(&r->x, 0) / length);
        panel->data = r->x.origin + r->x.offset;
        walk_advance(&r->x, 0, panel->rows * length);
    } else if (r->addend) {
        panel->data = value_at(&pass->x, position);
        panel->addend = value_at(r->addend, position);
        panel->kept = held;
    } else if (pass->inner_count) {
        nf_cpu_run_inner_statistics(job, workspace, box, first, panel->rows, true);
        panel->data = (const char *)held;
    } else if (r->holds) {
        nf_cpu_chain_run(&workspace->before, position, panel->rows * length);
        panel->data = (const char *)held;
    }
}

static void run_share(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                      int64_t end)
{
    const nf_pass *pass = job->pass;
    const nf_cpu_box box = nf_cpu_whole_box(job);
    const nf_cpu_summaries summaries = nf_cpu_summary_table(workspace, 0);
    const nf_cpu_coefficients coefficients = nf_cpu_coefficient_table(workspace, 0);
    const int64_t length = nf_pass_group_length(pass);
    const int64_t outputs = nf_pass_reduces(pass) ? 1 : length;

    route r;
    choose_route(job, &box, begin, &r);
    open_chains(job, workspace, &box, &r);

    nf_cpu_panel panel = {.width = (int)length};
    panel.dtype = r.in_place || r.addend ? pass->x.dtype : NF_F32;
    panel.pitch = length * element_bytes(panel.dtype);
    if (pass->statistic == NF_STAT_SOFTMAX)
        panel.kept = nf_cpu_exponentials(workspace);
    const bool sweeps_prefetch = plan_prefetches(job, workspace, &r);
    if (r.in_place && sweeps_prefetch)
        panel.ahead = max_i64(job->plan.band * panel.pitch, NF_CPU_PREFETCH_BYTES);

    for (int64_t first = begin; first < end; first += panel.rows) {
        panel.rows = (int)min_i64(job->plan.band, end - first);
        fetch_band(job, workspace, &r, &box, first, &panel);
        if (!r.in_place && sweeps_prefetch)
            nf_cpu_prefetch_in_sweep(pass, first, job->plan.band, &panel);
        if (!pass->records_given)
            job->kernels->summarize(pass->statistic, &panel, &summaries);
        nf_cpu_conclude(job, &summaries, first, panel.rows, &coefficients);
        if (job->plan.uniform_steps)
            nf_cpu_chain_run(&workspace->uniform, first, panel.rows);
        if (pass->y.data)
            nf_cpu_chain_run(&workspace->after, first * outputs, panel.rows * outputs);
    }
}

void nf_cpu_run_bands(const nf_cpu_job *job)
{
    nf_cpu_share_out(job, nf_pass_groups(job->pass), run_share);
}
