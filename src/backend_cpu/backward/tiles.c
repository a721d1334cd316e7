/* Leads the views of a program to its ports, one tile after another. */
#include "backend_cpu/backward/job.h"

void nf_cpu_bind(nf_cpu_visitor *visitor, int role, const nf_view *view, unsigned use)
{
    if (visitor->bound >> role & 1)
        return;
    visitor->bound |= 1U << role;
    nf_cpu_binding *binding = &visitor->bindings[role];
    binding->view = *view;
    binding->use = use;
    binding->stage = NULL;
    binding->staged = NULL;

    const nf_cpu_backward_plan *plan = &visitor->job->plan;
    const nf_cpu_box tile = part_at(&plan->whole, plan->tile, NF_CPU_ALL_AXES, 0);
    const int64_t count = values_along(tile.size, NF_CPU_ALL_AXES);
    const int size = (int)element_bytes(view->dtype);
    nf_cpu_walk walk;
    nf_cpu_walk_open(&walk, view, &tile);

    /* In a larger batch, a short tile would hold several sums. Its order must be that one's. */
    const bool may_be_scalar = !(use & NF_CPU_ADDS) || count >= NF_CPU_LONG_RUN;
    const bool may_be_direct = view->dtype == NF_F32 || use & NF_CPU_ANY_DTYPE;
    nf_cpu_port *port = &visitor->ports[role];
    if (walk.rank == 1 && walk.stride[0] == 0 && may_be_scalar) {
        *port = (nf_cpu_port){.kind = NF_CPU_SCALAR};
    } else if (walk.rank == 1 && walk.stride[0] == size && may_be_direct) {
        *port = (nf_cpu_port){.kind = (int)view->dtype, .advance = size};
    } else {
        binding->stage = visitor->workspace->backward.stages[visitor->stage_count++];
        *port = (nf_cpu_port){(char *)binding->stage, NF_F32, .advance = sizeof(float)};
        if (use & NF_CPU_ADDS)
            memset(binding->stage, 0, (size_t)count * sizeof(float));
    }
}

static void fold_terms(const nf_cpu_kernels *kernels, nf_cpu_binding *binding)
{
    if (binding->staged)
        kernels->backward->fold(&binding->terms, binding->stage);
    binding->staged = NULL;
}

/* While tiles fall on the same elements, as they do for a weight, a stage stays as it is: values
 * are gathered once, and terms pile up in it. */
static void restage(const nf_cpu_kernels *kernels, nf_cpu_binding *binding, const char *start,
                    const nf_cpu_box *tile, int count)
{
    if (start == binding->staged && count <= binding->staged_count)
        return;
    if (binding->use & NF_CPU_ADDS) {
        fold_terms(kernels, binding);
        nf_cpu_walk_open(&binding->terms, &binding->view, tile);
    } else if (binding->use & NF_CPU_READS) {
        nf_cpu_walk walk;
        nf_cpu_walk_open(&walk, &binding->view, tile);
        kernels->gather(&walk, binding->stage, count);
    }
    binding->staged = start;
    binding->staged_count = count;
}

static void visit_tile(nf_cpu_visitor *visitor, const nf_cpu_visit *visit, const nf_cpu_box *tile)
{
    const nf_cpu_kernels *kernels = visitor->job->base.kernels;
    const int count = (int)values_along(tile->size, NF_CPU_ALL_AXES);
    uint32_t scattered = 0;
    for (uint32_t rest = visit->roles; rest; rest &= rest - 1) {
        const int role = __builtin_ctz(rest);
        nf_cpu_binding *binding = &visitor->bindings[role];
        const nf_view *view = &binding->view;
        const int64_t bytes = elements_to(tile->start, view->stride) * element_bytes(view->dtype);
        char *start = (char *)view->data + (view->offset + bytes);
        if (binding->stage) {
            restage(kernels, binding, start, tile, count);
            scattered |= binding->use & NF_CPU_WRITES ? 1U << role : 0;
            continue;
        }
        nf_cpu_port *port = &visitor->ports[role];
        port->data = start;
        if (port->kind == NF_CPU_SCALAR)
            port->value = read_element(start, view->dtype);
        port->streams = binding->use & NF_CPU_STREAMS && (uintptr_t)start % NF_CPU_LINE == 0;
    }
    kernels->backward->execute(&visit->program, count);
    for (; scattered; scattered &= scattered - 1) {
        const nf_cpu_binding *binding = &visitor->bindings[__builtin_ctz(scattered)];
        nf_cpu_walk walk;
        nf_cpu_walk_open(&walk, &binding->view, tile);
        kernels->scatter(&walk, binding->stage, count);
    }
}

void nf_cpu_visit_box(nf_cpu_visitor *visitor, const nf_cpu_visit *visit, const nf_cpu_box *box)
{
    const nf_cpu_backward_job *job = visitor->job;
    for (uint32_t rest = visit->roles >> NF_CPU_GRADIENTS; rest; rest &= rest - 1) {
        const int operand = __builtin_ctz(rest);
        if (job->plan.partials[operand].axes)
            visitor->bindings[NF_CPU_GRADIENTS + operand].view =
                nf_cpu_partials_at(job, operand, box);
    }
    nf_cpu_box tile = part_at(box, job->plan.tile, NF_CPU_ALL_AXES, 0);
    do
        visit_tile(visitor, visit, &tile);
    while (next_part(&tile, box, job->plan.tile, NF_CPU_ALL_AXES));
    for (uint32_t rest = visit->roles; rest; rest &= rest - 1) {
        nf_cpu_binding *binding = &visitor->bindings[__builtin_ctz(rest)];
        if (binding->use & NF_CPU_ADDS)
            fold_terms(job->base.kernels, binding);
    }
}
