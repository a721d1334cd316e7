/* Prefetching. A core has only so many lines in flight, and stores that bypass the cache take their
 * share. So it pays most in the loops that compute a lot and move little. */
#include "backend_cpu/boxes.h"
#include "backend_cpu/forward/job.h"

enum { FEWEST_EVICTED = 1 << 16 }; /* values of an operand that x pushes out of L2 between uses */

static bool comes_from_afar(const nf_pass *pass, const nf_view *view, enum nf_pass_axis axis)
{
    const unsigned repeated = nf_summed_axes(pass, view);
    return !repeated || (axis == NF_K2 && values_along(pass->size, ~repeated) >= FEWEST_EVICTED);
}

static void prefetch_view(const nf_pass *pass, nf_cpu_chain *chain, const nf_view *view,
                          enum nf_pass_axis axis, int64_t count)
{
    if (!comes_from_afar(pass, view, axis))
        return;
    const int64_t *size = chain->box.size;
    int64_t elements = view->stride[axis] * count;
    if (axis == NF_R1 && size[NF_R0] > 1 && size[NF_R1] <= count) /* rows may have gaps */
        elements = view->stride[NF_R0] * (count / size[NF_R1]);
    nf_cpu_chain_add_prefetch(chain, view, elements * element_bytes(view->dtype));
}

void nf_cpu_prefetch_operands(const nf_cpu_job *job, nf_cpu_chain *chain, int begin, int end,
                              enum nf_pass_axis axis, int64_t count)
{
    const nf_pass *pass = job->pass;
    for (const nf_pass_step *step = pass->steps + begin; step < pass->steps + end; step++) {
        if (job->plan.prefetches && step->operand != NF_NO_OPERAND && step->op < NF_OP_STORE)
            prefetch_view(pass, chain, &pass->operands[step->operand], axis, count);
    }
}

void nf_cpu_prefetch_along(const nf_cpu_job *job, nf_cpu_chain *chain, enum nf_pass_axis axis,
                           int64_t count)
{
    const nf_pass *pass = job->pass;
    if (!job->plan.prefetches)
        return;
    prefetch_view(pass, chain, &pass->x, axis, count);
    nf_cpu_prefetch_operands(
        job, chain, 0, nf_pass_applies(pass) ? pass->step_count : pass->steps_before, axis, count);
}

void nf_cpu_prefetch_onward(const nf_cpu_job *job, nf_cpu_chain *chain)
{
    const nf_cpu_box *box = &chain->box;
    const int64_t values = NF_CPU_PREFETCH_BYTES / element_bytes(job->pass->x.dtype);
    if (box->geometry == NF_GEOMETRY_COLUMNS)
        nf_cpu_prefetch_along(job, chain, NF_R0,
                              divide_up(values, box->size[NF_K2] * box->size[NF_R1]));
    else if (box->geometry == NF_CPU_JOINED_COLUMNS)
        nf_cpu_prefetch_along(job, chain, NF_R0, 1);
    else
        nf_cpu_prefetch_along(job, chain, NF_R1, values);
}

void nf_cpu_prefetch_in_sweep(const nf_pass *pass, int64_t first, int64_t band, nf_cpu_panel *panel)
{
    const nf_view *x = &pass->x;
    const int64_t size = element_bytes(x->dtype);
    if (!nf_is_floating(x->dtype) || x->stride[NF_R1] != 1 || x->stride[NF_K2] != panel->width)
        return;
    const int64_t slab = first / pass->size[NF_K2];
    const int64_t start[NF_PASS_AXES] = {slab / pass->size[NF_K1], slab % pass->size[NF_K1],
                                         first % pass->size[NF_K2] + band};
    const uintptr_t next = (uintptr_t)x->data + x->offset + elements_to(start, x->stride) * size;
    panel->halves = size < element_bytes(panel->dtype);
    panel->ahead = (int64_t)(next - ((uintptr_t)panel->data >> panel->halves));
}
