/* Broadcast gradients. Tasks that add to the same elements do so in separate f32 copies of the
 * gradient, and these are added up in order, in double precision. */
#include "backend_cpu/backward/job.h"

enum { CHUNK = 256 }; /* elements merged at a time: a few lines of each copy */

static float *first_part(const nf_cpu_backward_job *job, int operand)
{
    return (float *)((char *)job->base.scratch + job->plan.partials[operand].offset);
}

nf_view nf_cpu_partials_at(const nf_cpu_backward_job *job, int operand, const nf_cpu_box *box)
{
    const nf_cpu_backward_plan *plan = &job->plan;
    const nf_cpu_partials *partials = &plan->partials[operand];
    const int64_t part = part_index(&plan->whole, plan->task, partials->axes, box);
    return dense_view(first_part(job, operand) + part * partials->elements, &plan->whole,
                      ~partials->axes);
}

void nf_cpu_use_partials(nf_cpu_visitor *visitor, const nf_cpu_box *box)
{
    for (uint32_t rest = visitor->bound >> NF_CPU_GRADIENTS; rest; rest &= rest - 1) {
        const int operand = __builtin_ctz(rest);
        if (visitor->job->plan.partials[operand].axes)
            visitor->bindings[NF_CPU_GRADIENTS + operand].view =
                nf_cpu_partials_at(visitor->job, operand, box);
    }
}

void nf_cpu_clear_partials(nf_cpu_visitor *visitor, const nf_cpu_box *task)
{
    nf_cpu_use_partials(visitor, task);
    for (uint32_t rest = visitor->bound >> NF_CPU_GRADIENTS; rest; rest &= rest - 1) {
        const int operand = __builtin_ctz(rest);
        const unsigned summed = visitor->job->plan.partials[operand].axes;
        if (!summed)
            continue;
        const nf_cpu_box box = box_along(*task, ~summed);
        nf_cpu_walk walk;
        nf_cpu_walk_open(&walk, &visitor->bindings[NF_CPU_GRADIENTS + operand].view, &box);
        const int64_t run = walk.stride[0] == sizeof(float) ? walk.size[0] : 1;
        for (int64_t left = values_along(box.size, NF_CPU_ALL_AXES); left > 0; left -= run) {
            memset(walk.origin + walk.offset, 0, (size_t)run * sizeof(float));
            walk_advance(&walk, 0, run);
        }
    }
}

static void merge_chunk(const nf_cpu_backward_job *job, int operand, int64_t first)
{
    const nf_cpu_kernels *kernels = job->base.kernels;
    const nf_cpu_partials *partials = &job->plan.partials[operand];
    const nf_gradient_view *gradient = &job->pass->gradients[operand];
    const int64_t count = min_i64(CHUNK, partials->elements - first);
    const nf_cpu_box box = box_along(job->plan.whole, ~partials->axes);
    nf_cpu_walk walk;
    nf_cpu_walk_open(&walk, &gradient->view, &box);
    walk_seek(&walk, first);

    double totals[CHUNK] = {0};
    float values[CHUNK + NF_CPU_SLACK] = {0};
    kernels->backward->add_up(totals, first_part(job, operand) + first, partials->parts,
                              partials->elements, count);
    if (gradient->accumulates) {
        nf_cpu_walk old = walk;
        kernels->gather(&old, values, count);
    }
    for (int64_t i = 0; i < count; i++)
        values[i] += (float)totals[i];
    kernels->scatter(&walk, values, count);
}

/* The tasks are the chunks of one gradient after those of another. */
static void merge_chunks(const nf_cpu_job *base, nf_cpu_workspace *workspace, int64_t begin,
                         int64_t end)
{
    (void)workspace;
    const nf_cpu_backward_job *job = (const nf_cpu_backward_job *)base;
    for (int operand = 0; operand < NF_PASS_MAX_OPERANDS; operand++) {
        const int64_t chunks = divide_up(job->plan.partials[operand].elements, CHUNK);
        for (int64_t chunk = max_i64(begin, 0); chunk < min_i64(end, chunks); chunk++)
            merge_chunk(job, operand, chunk * CHUNK);
        begin -= chunks;
        end -= chunks;
    }
}

void nf_cpu_merge_partials(const nf_cpu_backward_job *job)
{
    int64_t chunks = 0, terms = 0;
    for (int operand = 0; operand < NF_PASS_MAX_OPERANDS; operand++) {
        const nf_cpu_partials *partials = &job->plan.partials[operand];
        chunks += divide_up(partials->elements, CHUNK);
        terms += partials->parts * partials->elements;
    }
    if (chunks > 0)
        nf_cpu_parallel(&job->base, nf_cpu_useful_team(job->plan.threads, terms), chunks,
                        merge_chunks);
}
