/* The two methods. They visit the same pieces of the same bands, and differ only in which thread
 * takes a piece, and when. */
#include "backend_cpu/backward/job.h"

static const nf_cpu_backward_job *job_of(const nf_cpu_job *base)
{
    return (const nf_cpu_backward_job *)base;
}

static void sum_by_group(nf_cpu_visitor *visitor, const nf_cpu_box *piece, int64_t groups)
{
    const nf_cpu_kernels *kernels = visitor->job->base.kernels;
    const nf_cpu_box firsts = box_along(*piece, NF_CPU_KEPT);
    const float length = (float)values_along(piece->size, NF_CPU_REDUCED);
    float *sums = visitor->workspace->backward.piece_sums[0];
    nf_cpu_walk dy;
    nf_cpu_walk_open(&dy, &visitor->job->pass->forward.y, &firsts);
    kernels->gather(&dy, sums, groups);
    kernels->backward->execute(&visitor->visits[0].program, 0, (int)groups);
    for (int64_t i = 0; i < groups; i++)
        sums[i] *= length;
}

/* Leaves the piece's S0 and S1 in the workspace, if the visit finds any. */
static void visit_piece(nf_cpu_visitor *visitor, int visit, const nf_cpu_box *piece, int64_t groups)
{
    for (int which = 0; which < 2 && groups > 0; which++)
        memset(visitor->workspace->backward.piece_sums[which], 0, (size_t)groups * sizeof(float));
    if (visit == 0 && visitor->job->plan.sums_by_group)
        sum_by_group(visitor, piece, groups);
    else
        nf_cpu_visit_box(visitor, &visitor->visits[visit], piece);
}

/* Readies the tables for a band, with the factors too if its sums are known. */
static nf_cpu_summaries enter(nf_cpu_visitor *visitor, const nf_cpu_box *band, int64_t groups)
{
    const nf_cpu_backward_job *job = visitor->job;
    if (job->pass->forward.statistic == NF_STAT_NONE)
        return (nf_cpu_summaries){0};
    const nf_cpu_summaries summaries = nf_cpu_enter_band(visitor, band);
    if (job->sums.data) {
        const nf_cpu_group_sums sums = nf_cpu_empty_sums(visitor->workspace, groups);
        nf_cpu_read_sums(&job->sums, band, sums);
        nf_cpu_set_factors(visitor, 0, &summaries, sums, groups);
    }
    return summaries;
}

/* Resident ------------------------------------------------------------------------------------- */

/* Gives the sums of so many groups: all of the band's, or 0 if the visit finds none. */
static nf_cpu_group_sums visit_band(nf_cpu_visitor *visitor, int visit, const nf_cpu_box *band,
                                    int64_t groups)
{
    const nf_cpu_backward_job *job = visitor->job;
    const nf_cpu_backward_plan *plan = &job->plan;
    const nf_cpu_group_sums sums = nf_cpu_empty_sums(visitor->workspace, groups);
    nf_cpu_box piece = part_at(band, plan->task, NF_CPU_REDUCED, 0);
    do {
        if (plan->pieces > 1)
            nf_cpu_use_partials(visitor, &piece);
        visit_piece(visitor, visit, &piece, groups);
        for (int which = 0; which < 2 && groups > 0; which++) {
            job->base.kernels->backward->add_up(
                sums.of[which], visitor->workspace->backward.piece_sums[which], 1, 0, groups);
        }
    } while (next_part(&piece, band, plan->task, NF_CPU_REDUCED));
    return sums;
}

static void run_band(nf_cpu_visitor *visitor, const nf_cpu_box *band)
{
    const nf_cpu_backward_job *job = visitor->job;
    const int64_t groups = values_along(band->size, NF_CPU_KEPT);
    const nf_cpu_summaries of_main = enter(visitor, band, groups);
    const int last = nf_cpu_visit_count(job) - 1;
    for (int visit = 0; visit < last; visit++) {
        const int number = nf_cpu_statistic_of_visit(&job->pass->forward, visit);
        const nf_cpu_summaries summaries =
            number ? nf_cpu_inner_summaries(visitor->workspace, number) : of_main;
        nf_cpu_set_factors(visitor, number, &summaries, visit_band(visitor, visit, band, groups),
                           groups);
    }
    const bool writes_sums = job->plan.sums && !job->plan.twice;
    const nf_cpu_group_sums sums = visit_band(visitor, last, band, writes_sums ? groups : 0);
    if (writes_sums)
        nf_cpu_write_sums(&job->pass->sums, band, sums);
}

static void run_block(nf_cpu_visitor *visitor, const nf_cpu_box *block)
{
    const nf_cpu_backward_plan *plan = &visitor->job->plan;
    nf_cpu_box task = part_at(block, plan->task, NF_CPU_REDUCED, 0);
    do
        nf_cpu_clear_partials(visitor, &task);
    while (next_part(&task, block, plan->task, NF_CPU_REDUCED));
    nf_cpu_box band = part_at(block, plan->band, NF_CPU_KEPT, 0);
    do
        run_band(visitor, &band);
    while (next_part(&band, block, plan->band, NF_CPU_KEPT));
}

static void run_blocks(const nf_cpu_job *base, nf_cpu_workspace *workspace, int64_t begin,
                       int64_t end)
{
    const nf_cpu_backward_job *job = job_of(base);
    const nf_cpu_round round = {0, nf_cpu_visit_count(job), NF_CPU_KEPT, run_block};
    nf_cpu_run_round(job, workspace, &round, begin, end);
}

/* Split ---------------------------------------------------------------------------------------- */

static float *in_scratch(const nf_cpu_backward_job *job, size_t offset)
{
    return (float *)((char *)job->base.scratch + offset);
}

/* Scratch as a view with `floats` for each group. */
static nf_view per_group(const nf_cpu_backward_job *job, size_t offset, int floats)
{
    nf_view view = dense_view(in_scratch(job, offset), &job->plan.whole, NF_CPU_KEPT);
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        view.stride[axis] *= floats;
    return view;
}

/* S0 or S1 of a band's first piece, in an array [which][piece][group]. */
static float *piece_sums(const nf_cpu_backward_job *job, int which, const nf_cpu_box *band)
{
    const int64_t all = nf_pass_groups(job->base.pass);
    return in_scratch(job, job->plan.piece_sums_offset) + which * job->plan.pieces * all +
           nf_cpu_first_group(&job->plan.whole, band);
}

static void run_task(nf_cpu_visitor *visitor, const nf_cpu_box *task, bool first)
{
    const nf_cpu_backward_job *job = visitor->job;
    const nf_cpu_backward_plan *plan = &job->plan;
    const int64_t skipped =
        part_index(&plan->whole, plan->task, NF_CPU_REDUCED, task) * nf_pass_groups(job->base.pass);
    nf_cpu_clear_partials(visitor, task);
    nf_cpu_box piece = part_at(task, plan->band, NF_CPU_KEPT, 0);
    do {
        const int64_t groups = values_along(piece.size, NF_CPU_KEPT);
        enter(visitor, &piece, groups);
        const bool sums = first && plan->sums;
        visit_piece(visitor, first ? 0 : 1, &piece, sums ? groups : 0);
        for (int which = 0; which < 2 && sums; which++) {
            memcpy(piece_sums(job, which, &piece) + skipped,
                   visitor->workspace->backward.piece_sums[which], (size_t)groups * sizeof(float));
        }
    } while (next_part(&piece, task, plan->band, NF_CPU_KEPT));
}

static void visit_task_first(nf_cpu_visitor *visitor, const nf_cpu_box *task)
{
    run_task(visitor, task, true);
}

static void visit_task_again(nf_cpu_visitor *visitor, const nf_cpu_box *task)
{
    run_task(visitor, task, false);
}

static void visit_tasks_first(const nf_cpu_job *base, nf_cpu_workspace *workspace, int64_t begin,
                              int64_t end)
{
    const nf_cpu_round round = {0, 1, NF_CPU_ALL_AXES, visit_task_first};
    nf_cpu_run_round(job_of(base), workspace, &round, begin, end);
}

static void visit_tasks_again(const nf_cpu_job *base, nf_cpu_workspace *workspace, int64_t begin,
                              int64_t end)
{
    const nf_cpu_round round = {1, 2, NF_CPU_ALL_AXES, visit_task_again};
    nf_cpu_run_round(job_of(base), workspace, &round, begin, end);
}

static void add_up_pieces(const nf_cpu_job *base, nf_cpu_workspace *workspace, int64_t begin,
                          int64_t end)
{
    const nf_cpu_backward_job *job = job_of(base);
    const nf_cpu_backward_plan *plan = &job->plan;
    for (int64_t index = begin; index < end; index++) {
        const nf_cpu_box band = part_at(&plan->whole, plan->band, NF_CPU_KEPT, index);
        const int64_t groups = values_along(band.size, NF_CPU_KEPT);
        const nf_cpu_group_sums sums = nf_cpu_empty_sums(workspace, groups);
        for (int which = 0; which < 2; which++) {
            base->kernels->backward->add_up(sums.of[which], piece_sums(job, which, &band),
                                            plan->pieces, nf_pass_groups(base->pass), groups);
        }
        nf_cpu_write_sums(plan->twice ? &job->sums : &job->pass->sums, &band, sums);
    }
}

/* The forward pass writes the records, which can hold any statistic's summaries. */
static void compute_records(nf_cpu_backward_job *job)
{
    nf_pass statistic = job->plan.statistic;
    statistic.records = job->records = per_group(job, job->plan.records_offset, 4);
    nf_cpu_job forward = job->base;
    forward.pass = &statistic;
    nf_cpu_run_job(&forward);
}

static void run_split(nf_cpu_backward_job *job)
{
    const nf_cpu_backward_plan *plan = &job->plan;
    if (plan->statistic.statistic != NF_STAT_NONE && !job->records.data)
        compute_records(job);
    nf_cpu_share_round(job, visit_tasks_first);
    if (plan->twice)
        job->sums = per_group(job, plan->sums_offset, 2);
    if (plan->sums) {
        const int64_t terms = plan->pieces * nf_pass_groups(job->base.pass);
        nf_cpu_parallel(&job->base, nf_cpu_useful_team(plan->threads, terms),
                        parts_along(&plan->whole, plan->band, NF_CPU_KEPT), add_up_pieces);
    }
    if (plan->twice)
        nf_cpu_share_round(job, visit_tasks_again);
}

/* The gradient of a lone rotation is dy, turned the other way. */
static bool only_turns_back(const nf_cpu_backward_job *job)
{
    const nf_backward_pass *pass = job->pass;
    bool only = job->plan.rotates && pass->dx.view.data && !pass->dx.accumulates &&
                nf_cpu_is_lone_rotation(&pass->forward, &pass->forward.y, &pass->dx.view);
    for (int i = 0; only && i < pass->forward.operand_count; i++)
        only = !pass->gradients[i].view.data;
    return only;
}

void nf_cpu_run_backward(nf_cpu_backward_job *job)
{
    const nf_backward_pass *pass = job->pass;
    job->base.pass = &job->plan.statistic;
    job->base.plan = job->plan.statistic_plan;
    job->base.plan.streams = job->plan.streams;
    if (only_turns_back(job)) {
        job->plan.statistic.x = pass->forward.y;
        job->plan.statistic.y = pass->dx.view;
        job->base.plan.turns_back = true;
        nf_cpu_run_pointwise(&job->base);
        return;
    }
    job->records = pass->forward.records;
    job->sums = pass->sums_source == NF_SUMS_GIVEN ? pass->sums : (nf_view){0};
    if (job->plan.split)
        run_split(job);
    else
        nf_cpu_share_round(job, run_blocks);
    nf_cpu_merge_partials(job);
}
