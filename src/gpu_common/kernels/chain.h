/* What a kernel knows of its chain: nothing until run time, or, in a compiled instance (see
 * gpu_common/instances.h), the constants NF_MODE, NF_STATISTIC, NF_BEFORE and NF_AFTER. */

/* A constant, so that compilers drop the other kind of code before they optimize it. */
enum { NF_COMPILED = NF_BEFORE != 0 };

NF_FN int mode_of(const nf_launch *launch)
{
    return NF_COMPILED ? NF_MODE : (int)launch->mode;
}

NF_FN int statistic_of(const nf_launch *launch)
{
    return NF_COMPILED ? NF_STATISTIC : (int)launch->statistic;
}

NF_FN bool measures(const nf_launch *launch)
{
    return mode_of(launch) != NF_MODE_POINTWISE && mode_of(launch) != NF_MODE_GIVEN;
}

/* Whether the statistic is of 16-bit values, just as they were read. */
NF_FN bool is_coarse(const nf_launch *launch)
{
    if (NF_COMPILED)
        return NF_CODE_AT(NF_BEFORE, 1) == 0 &&
               NF_CODE_TYPE(NF_CODE_AT(NF_BEFORE, 0)) != NF_TYPE_F32;
    return launch->steps_before == 1 && NF_CODE_TYPE(launch->steps[0].code) != NF_TYPE_F32;
}

/* Whether the steps after the statistic run on whole tiles in this launch. */
NF_FN bool applies(const nf_launch *launch)
{
    if (mode_of(launch) == NF_MODE_PARTIAL)
        return false;
    return NF_COMPILED || (launch->flags & NF_FLAG_APPLIES);
}

/* Whether the write of y is left to write_staged(). */
NF_FN bool is_staged(const nf_launch *launch)
{
    return NF_PTX && NF_VEC == 1 && mode_of(launch) == NF_MODE_RESIDENT &&
           (launch->flags & NF_FLAG_STAGED);
}

/* How many of a compiled chain's first `count` codes are steps, or steps with a tensor. */
NF_FN int count_steps(nf_u64 codes, int count, bool with_tensor)
{
    int steps = 0;
    NF_UNROLL
    for (int i = 0; i < count; i++)
        steps += (with_tensor ? NF_CODE_ACCESS(NF_CODE_AT(codes, i)) : NF_CODE_AT(codes, i)) != 0;
    return steps;
}

/* In an instance y has the dtype of x, which the first step loads. */
NF_FN int type_of_y(const nf_launch *launch)
{
    return NF_CODE_TYPE(NF_COMPILED ? NF_CODE_AT(NF_BEFORE, 0)
                                    : launch->steps[launch->step_count - 1].code);
}

NF_FN int tensor_of_y(const nf_launch *launch)
{
    if (!NF_COMPILED)
        return launch->steps[launch->step_count - 1].tensor;
    return count_steps(NF_BEFORE, NF_PACKED_CODES, true) +
           count_steps(NF_AFTER, NF_PACKED_CODES, true);
}

/* A compiled chain reads its small operands after the statistic, such as a channel's weight, at the
 * start: the wait for them then overlaps the wait for x. */
NF_FN void hold_operands(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                         nf_held *held)
{
    NF_UNROLL
    for (int i = 0; i < NF_PACKED_CODES; i++) {
        const nf_u32 code = NF_CODE_AT(NF_AFTER, i);
        const int tensor =
            count_steps(NF_BEFORE, NF_PACKED_CODES, true) + count_steps(NF_AFTER, i, true);
        const nf_u32 given = launch->steps[count_steps(NF_BEFORE, NF_PACKED_CODES, false) + i].code;
        if (is_read_once(NF_CODE_ACCESS(code)))
            fetch(NF_CODE_ACCESS(code), NF_CODE_TYPE(NF_CODE_TYPE(code) ? code : given),
                  cursor_of(launch, buffers, tensor, place), 0, held[i].t);
    }
}

/* Runs the steps before the statistic, or those `after` it, which end with the write of y
 * unless that is staged. */
NF_FN void run_steps(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                     bool after, const nf_held *held, bool dry, float *v)
{
    if (!NF_COMPILED) {
        interpret(launch, buffers, place, after ? launch->steps_before : 0,
                  after ? launch->step_count - is_staged(launch) : launch->steps_before, dry, v);
        return;
    }
    int step = after ? count_steps(NF_BEFORE, NF_PACKED_CODES, false) : 0;
    int tensor = after ? count_steps(NF_BEFORE, NF_PACKED_CODES, true) : 0;
    /* Not a loop: the compiler drops what a step doesn't need only if it sees each code at once. */
#define NF_RUN(code, operand)                                                                      \
    compiled_step(launch, buffers, place, code, &step, &tensor, operand, dry, v)
#define NF_RUN_BEFORE(i) NF_RUN(NF_CODE_AT(NF_BEFORE, i), 0)
#define NF_RUN_AFTER(i) NF_RUN(NF_CODE_AT(NF_AFTER, i), held + i)
    if (after) {
        NF_RUN_AFTER(0), NF_RUN_AFTER(1), NF_RUN_AFTER(2), NF_RUN_AFTER(3), NF_RUN_AFTER(4);
        if (!is_staged(launch))
            NF_RUN(NF_CODE(NF_OP_WRITE, NF_ACCESS_VECTOR, type_of_y(launch)), 0);
    } else {
        NF_RUN_BEFORE(0), NF_RUN_BEFORE(1), NF_RUN_BEFORE(2), NF_RUN_BEFORE(3), NF_RUN_BEFORE(4);
    }
#undef NF_RUN_AFTER
#undef NF_RUN_BEFORE
#undef NF_RUN
}

/* The place in the order of work of the block with this number. */
NF_FN nf_u32 ordered_block(const nf_launch *launch, nf_u32 block)
{
    return launch->flags & NF_FLAG_REVERSE ? block_count() - 1 - block : block;
}

/* Asks L2 for a tile of x. Adjacent threads ask for single values together, each for another. */
NF_FN void prefetch_x(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place)
{
    const nf_cursor x = cursor_of(launch, buffers, 0, place);
    NF_UNROLL
    for (int i = 0; i < (NF_VEC == 1 ? 1 : NF_VECTORS); i++) {
        const int j = NF_VEC == 1 ? (int)(thread_index() % NF_VECTORS) : i;
        if (j < x.valid)
            prefetch_line(x.base + j * x.delta);
    }
}
