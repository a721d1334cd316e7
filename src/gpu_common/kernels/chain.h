/* What a kernel knows of its chain: nothing until run time, or, in a compiled instance (see
 * gpu_common/instances.h), the constants NF_MODE, NF_STATISTIC, NF_BEFORE and NF_AFTER. */

NF_FN bool is_compiled(void)
{
    return NF_BEFORE != 0;
}

NF_FN int mode_of(const nf_launch *launch)
{
    return is_compiled() ? NF_MODE : (int)launch->mode;
}

NF_FN int statistic_of(const nf_launch *launch)
{
    return is_compiled() ? NF_STATISTIC : (int)launch->statistic;
}

NF_FN bool measures(const nf_launch *launch)
{
    return mode_of(launch) != NF_MODE_POINTWISE && mode_of(launch) != NF_MODE_GIVEN;
}

/* Whether the steps after the statistic run on whole tiles in this launch. */
NF_FN bool applies(const nf_launch *launch)
{
    if (mode_of(launch) == NF_MODE_PARTIAL)
        return false;
    return is_compiled() || (launch->flags & NF_FLAG_APPLIES);
}

/* How far a thread has come in the steps and their tensors. */
typedef struct nf_progress {
    int step, tensor;
} nf_progress;

/* Runs the steps before the statistic, or those `after` it. The final store is always one of the
 * latter. A compiled chain has up to five steps on each side, and that store. */
NF_FN void run_steps(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                     bool after, bool dry, nf_progress *done, float *v)
{
    if (!is_compiled()) {
        const int end = after ? launch->step_count : launch->steps_before;
        interpret(launch, buffers, place, done->step, end, &done->tensor, dry, v);
        done->step = end;
        return;
    }
#define NF_RUN(code) compiled_step(launch, buffers, place, code, &done->step, &done->tensor, dry, v)
#define NF_RUN_ALL(codes)                                                                          \
    NF_RUN(NF_CODE_AT(codes, 0)), NF_RUN(NF_CODE_AT(codes, 1)), NF_RUN(NF_CODE_AT(codes, 2)),      \
        NF_RUN(NF_CODE_AT(codes, 3)), NF_RUN(NF_CODE_AT(codes, 4))
    if (after) {
        NF_RUN_ALL(NF_AFTER);
        /* y has the dtype of x, which the first step loads. */
        NF_RUN(NF_CODE(NF_OP_STORE, NF_ACCESS_VECTOR, NF_CODE_TYPE(NF_CODE_AT(NF_BEFORE, 0))));
    } else {
        NF_RUN_ALL(NF_BEFORE);
    }
#undef NF_RUN_ALL
#undef NF_RUN
}

NF_FN nf_u32 ordered_block(const nf_launch *launch)
{
    return launch->flags & NF_FLAG_REVERSE ? block_count() - 1 - block_index() : block_index();
}
