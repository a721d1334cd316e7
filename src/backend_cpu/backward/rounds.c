/* One thread's part of a round, on the tensors where they lie or in slabs. */
#include "backend_cpu/backward/job.h"

void nf_cpu_share_round(const nf_cpu_backward_job *job, nf_cpu_share *share)
{
    const nf_cpu_backward_plan *plan = &job->plan;
    const int64_t parts = nf_cpu_has_slabs(&plan->slabs)
                              ? parts_along(&plan->whole, plan->slabs.extent, NF_CPU_ALL_AXES)
                              : plan->blocks * (plan->split ? plan->pieces : 1);
    /* The split method's second round wants the tasks that the same thread had in the first. */
    (plan->prefetches && !plan->split ? nf_cpu_parallel_balanced : nf_cpu_parallel)(
        &job->base, (nf_cpu_team){plan->threads, job->base.plan.values}, parts, share);
}

/* The gradients that the visitor's programs write. */
static uint32_t views_written(const nf_cpu_visitor *visitor)
{
    return (uint32_t)(visitor->bound >> NF_CPU_DX & 1) << NF_CPU_VIEW_DX |
           (uint32_t)(visitor->bound >> NF_CPU_GRADIENTS) << NF_CPU_VIEW_GRADIENTS;
}

/* Out of line, for the job that it has on the stack. */
static __attribute__((noinline)) void run_slabs(const nf_cpu_backward_job *job,
                                                nf_cpu_workspace *workspace,
                                                const nf_cpu_round *round, int64_t begin,
                                                int64_t end)
{
    const nf_cpu_backward_plan *plan = &job->plan;
    const nf_pass *forward = &job->pass->forward;
    nf_cpu_visitor *visitor = &workspace->backward.visitor;
    nf_backward_pass *pass = &workspace->slabs.pass;
    nf_cpu_backward_job own = *job;
    *pass = *job->pass;
    own.pass = pass;
    own.base.pass = &own.plan.statistic;
    own.base.plan.prefetches = false;
    for (int64_t index = begin; index < end; index++) {
        const nf_cpu_box slab = part_at(&plan->whole, plan->slabs.extent, NF_CPU_ALL_AXES, index);
        nf_cpu_enter_slab(workspace, &plan->slabs, slab.geometry, slab.start, NULL);
        own.plan.statistic.x = pass->forward.x;
        memcpy(own.plan.statistic.operands, pass->forward.operands,
               (size_t)forward->operand_count * sizeof(nf_view));
        nf_cpu_fetch_slab(job->base.kernels, workspace, forward, plan->slabs.read, &slab);
        nf_cpu_open_visitor(visitor, &own, workspace, round->first_visit, round->end_visit);
        nf_cpu_box box = part_at(&slab, plan->task, round->axes, 0);
        do
            round->run(visitor, &box);
        while (next_part(&box, &slab, plan->task, round->axes));
        nf_cpu_deliver_slab(job->base.kernels, workspace, forward,
                            plan->slabs.written & views_written(visitor), &slab);
    }
    visitor->job = job;
}

void nf_cpu_run_round(const nf_cpu_backward_job *job, nf_cpu_workspace *workspace,
                      const nf_cpu_round *round, int64_t begin, int64_t end)
{
    const nf_cpu_backward_plan *plan = &job->plan;
    if (nf_cpu_has_slabs(&plan->slabs)) {
        run_slabs(job, workspace, round, begin, end);
        return;
    }
    nf_cpu_visitor *visitor = &workspace->backward.visitor;
    nf_cpu_open_visitor(visitor, job, workspace, round->first_visit, round->end_visit);
    /* A second round goes backwards, since this thread's last tasks may still be in cache. */
    for (int64_t i = 0; i < end - begin; i++) {
        const int64_t index = round->first_visit == 0 ? begin + i : end - 1 - i;
        const nf_cpu_box box = part_at(&plan->whole, plan->task, round->axes, index);
        round->run(visitor, &box);
    }
}
