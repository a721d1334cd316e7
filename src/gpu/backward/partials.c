/* Partial sums: how they lie in scratch, and the launch that merges them. */
#include "gpu/backward/plan.h"

enum {
    /* Up to this many threads share an output of a merge, which leaves a block's lanes 64 bytes
     * of a line. More do only where each would take over LONG_SUM terms. */
    MERGE_HEIGHT = 16,
    LONG_SUM = 64,
};

static bool is_summed_by_squads(const nf_walk *walk, unsigned format, int axis)
{
    return (format & (NF_FORMAT_KEPT | NF_FORMAT_ALONG_RUN)) == NF_FORMAT_ALONG_RUN &&
           (walk->team_axes >> axis & 1);
}

static int64_t extent_along(const nf_back_pass *back, const nf_walk *walk, unsigned format,
                            int axis)
{
    if (is_summed_by_squads(walk, format, axis)) {
        const int64_t squad = nf_smaller(walk->team & -walk->team, back->device->warp);
        return axis == NF_R1 ? nf_ceil_div(nf_walk_items(walk), squad) : 1;
    }
    if ((format & NF_FORMAT_KEPT) && axis == walk->axis && walk->length > 1)
        return walk->parts * (format & NF_FORMAT_ALONG_RUN ? walk->height : 1);
    if (axis != NF_R1 || NF_CODE_ACCESS(format) != NF_ACCESS_SCALAR)
        return back->pass.forward.size[axis];
    return format & NF_FORMAT_ALONG_RUN ? 1 : nf_vectors_along(back, axis);
}

/* R1 is innermost, then come the other axes that stay, and then the other summed ones. */
nf_partials nf_place_partials(const nf_back_pass *back, const nf_walk *walk, unsigned summed,
                              int64_t *scratch_bytes)
{
    const bool collapses = summed >> NF_R1 & 1;
    nf_partials partials = {.tensor.offset = *scratch_bytes, .summed = summed};
    partials.format = NF_FORMAT(collapses ? NF_ACCESS_SCALAR : NF_ACCESS_VECTOR, NF_TYPE_F32);
    if (nf_teams_sum(walk, summed))
        partials.format |= NF_FORMAT_ALONG_RUN;
    else if (nf_walk_keeps(walk, summed))
        partials.format |=
            NF_FORMAT_KEPT | (collapses && nf_folds_rows(walk) ? NF_FORMAT_ALONG_RUN : 0);

    int64_t bytes = sizeof(float), *stride = partials.tensor.stride;
    for (unsigned outer = 0; outer <= 1; outer++) {
        for (int axis = NF_R1; axis >= 0; axis--) {
            if ((axis != NF_R1 && (summed >> axis & 1)) != outer)
                continue;
            partials.extent[axis] = extent_along(back, walk, partials.format, axis);
            stride[axis] = is_summed_by_squads(walk, partials.format, axis) ? 0 : bytes;
            bytes *= partials.extent[axis];
        }
    }
    stride[NF_R1] *= partials.format & NF_FORMAT_ALONG_RUN ? 0 : collapses ? 1 : back->vector;
    nf_reserve_scratch(scratch_bytes, bytes);
    return partials;
}

bool nf_bind_whole_sum(const nf_back_pass *back, const nf_walk *walk, int operand, int tensor,
                       nf_gpu_launch *launch)
{
    const nf_gradient_view *gradient = &back->pass.gradients[operand];
    int64_t unused = 0;
    const nf_partials partials =
        nf_place_partials(back, walk, nf_operand_sum(back, operand), &unused);
    bool is_whole = (partials.format & (NF_FORMAT_KEPT | NF_FORMAT_ALONG_RUN)) &&
                    !gradient->accumulates && !((back->by_row | back->by_position) >> operand & 1);
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        is_whole = is_whole && (!(partials.summed >> axis & 1) || partials.extent[axis] == 1);
    if (!is_whole)
        return false;
    nf_bind_gradient(back, gradient, tensor, launch);
    unsigned short *format = &launch->backward.formats[tensor];
    const unsigned access =
        NF_CODE_ACCESS(partials.summed >> NF_R1 & 1 ? partials.format : *format);
    *format = (unsigned short)(NF_FORMAT(access, gradient->view.dtype) |
                               (partials.format & (NF_FORMAT_KEPT | NF_FORMAT_ALONG_RUN)));
    return true;
}

/* It depends on the terms alone, since it fixes their order. */
static int64_t merge_height(int64_t terms, int64_t threads)
{
    const int64_t height = nf_larger(nf_smaller(nf_ceil_div(terms, NF_TERMS_AT_ONCE), MERGE_HEIGHT),
                                     nf_ceil_div(terms, LONG_SUM));
    return nf_smaller(nf_ceil_power_of_two(height), threads);
}

/* Lists the axes that stay, and returns the number of outputs. */
static int64_t bind_outputs(const nf_partials *partials, int64_t run, const nf_view *target,
                            nf_merge_job *job)
{
    int64_t outputs = 1;
    int next = NF_MERGE_AXES - 1;
    for (int i = 0; i < NF_MERGE_AXES - 1; i++)
        job->size[i] = nf_divisor_of(1);
    for (int axis = NF_R1; axis >= 0; axis--) {
        const int64_t size = partials->extent[axis] / (axis == NF_R1 ? run : 1);
        if ((partials->summed >> axis & 1) || size == 1)
            continue;
        if (next > 0)
            job->size[next - 1] = nf_divisor_of(nf_smaller(size, NF_GPU_INDEX_LIMIT));
        job->stride[next--] = target->stride[axis] * nf_element_bytes(target->dtype);
        outputs *= size;
    }
    return outputs;
}

nf_status nf_add_merge_job(nf_gpu_device *device, const nf_partials *partials, int64_t group,
                           nf_address scratch, const nf_gradient_view *target, nf_gpu_launch *merge)
{
    nf_u32 threads = 0;
    NF_TRY(device->driver->load_kernel(device, NF_KERNEL_back_merge, &threads));
    nf_merge_job *job = &merge->merge.jobs[merge->merge.job_count++];
    const int64_t run = partials->summed >> NF_R1 & 1 ? partials->extent[NF_R1] : group;
    const int64_t outputs = bind_outputs(partials, run, &target->view, job);
    int64_t terms = run;
    for (int axis = 0; axis < NF_R1; axis++)
        terms *= partials->summed >> axis & 1 ? partials->extent[axis] : 1;
    const int64_t lanes = threads / merge_height(terms, threads);
    const int64_t blocks = merge->blocks + nf_ceil_div(outputs, lanes);
    if (nf_larger(nf_larger(outputs, terms), blocks) >= NF_GPU_INDEX_LIMIT)
        return nf_fail(
            NF_ERROR_UNSUPPORTED,
            "a GPU merges fewer than 2^31 sums of fewer than 2^31 parts, not %lld of %lld",
            (long long)outputs, (long long)terms);

    job->from = nf_offset_of(device, &(nf_view){.data = scratch.data, .offset = scratch.offset}) +
                partials->tensor.offset;
    job->to = nf_offset_of(device, &target->view);
    job->run = nf_divisor_of(run);
    job->outputs = (nf_u32)outputs;
    job->terms = (nf_u32)terms;
    job->first_block = merge->blocks;
    job->lanes_log2 = (nf_u32)nf_ceil_log2(lanes);
    job->format = (nf_u32)target->view.dtype | (target->accumulates ? NF_FORMAT_ACCUMULATES : 0);

    merge->kernel = NF_KERNEL_back_merge;
    merge->blocks = (nf_u32)blocks;
    merge->threads = threads;
    merge->shared_bytes = threads * (nf_u32)sizeof(float);
    merge->buffers[0] = scratch.data;
    merge->buffers[merge->merge.job_count] = target->view.data;
    return NF_OK;
}
