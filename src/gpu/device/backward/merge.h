/* Merges partial sums in a fixed order, and rounds each total once. */

/* Takes every `height`-th term from `term` on, in runs as the forward merge does. */
NF_BETWEEN_BARRIERS float sum_own_terms(const nf_merge_job *job, const nf_buffers *buffers,
                                        nf_u32 output, nf_u32 term, nf_u32 height)
{
    NF_GLOBAL const float *first =
        (NF_GLOBAL const float *)buffer_at(buffers, 0, job->from) + (nf_u64)output * job->run.value;
    const nf_u64 plane = (nf_u64)job->outputs * job->run.value;
    float total = 0.0f;
    while (term < job->terms) {
        float run = 0.0f;
        NF_NO_UNROLL
        for (int round = 0; round < NF_MERGE_RUN && term < job->terms; round++) {
            float next[NF_TERMS_AT_ONCE];
            NF_UNROLL
            for (int i = 0; i < NF_TERMS_AT_ONCE; i++, term += height) {
                nf_u32 outer = term;
                const nf_u32 inner = take(&outer, job->run);
                next[i] = term < job->terms ? first[outer * plane + inner] : 0.0f;
            }
            run += pairwise_sum(next, NF_TERMS_AT_ONCE);
        }
        total += run;
    }
    return total;
}

NF_BETWEEN_BARRIERS void write_total(const nf_merge_job *job, const nf_buffers *buffers, int buffer,
                                     nf_u32 output, const nf_line *line)
{
    nf_i64 offset = job->to;
    NF_UNROLL
    for (int axis = NF_MERGE_AXES - 1; axis > 0; axis--)
        offset += take(&output, job->size[axis - 1]) * job->stride[axis];
    const nf_pointer to = buffer_at(buffers, buffer, offset + output * job->stride[0]);
    const int type = NF_CODE_TYPE(job->format);
    float total;
    add_heads(line, 0, 1, &total);
    if (job->format & NF_FORMAT_ACCUMULATES)
        total += load_value(type, to);
    store_value(type, to, total);
}

NF_FN void merge_sums(const nf_merge_launch *launch, const nf_buffers *buffers,
                      NF_SHARED float *shared)
{
    int index = 0;
    NF_UNROLL
    for (nf_u32 next = 1; next < NF_MERGE_JOBS; next++)
        index += next < launch->job_count && block_index() >= launch->jobs[next].first_block;
    const nf_merge_job *job = &launch->jobs[index];
    const nf_u32 shift = job->lanes_log2, lanes = 1u << shift;
    const nf_u32 output =
        (block_index() - job->first_block) * lanes + (thread_index() & (lanes - 1));
    const nf_line line = {shared + thread_index(), thread_index() >> shift, block_size() >> shift,
                          lanes, block_size()};
    const bool inside = output < job->outputs;

    let_next_launch_start();
    wait_for_last_launch();
    *line.cell = inside ? sum_own_terms(job, buffers, output, line.rank, line.count) : 0.0f;
    block_barrier();
    fold_onto_heads(&line, 1);
    block_barrier();
    if (inside && line.rank == 0)
        write_total(job, buffers, index + 1, output, &line);
}
