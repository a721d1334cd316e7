/* What a kernel knows of its chain. The interpreter knows nothing until run time. A kernel that is
 * compiled for a key (gpu/key.h) has the constants NF_MODE, NF_STATISTIC, NF_STEPS_BEFORE,
 * NF_CODE_COUNT and NF_KEY(i), which is step i's code, or 0 past the last.
 *
 * Its steps are spelled out with NF_EACH_CODE and not in loops: a compiler drops what a step
 * doesn't need before it optimizes only if it sees the step's code at once. */

#define NF_OR_SLOT(i) || NF_CODE_ACCESS(NF_KEY(i)) == NF_ACCESS_SLOT
#define NF_OR_SECOND_SLOT(i)                                                                       \
    || (NF_CODE_ACCESS(NF_KEY(i)) == NF_ACCESS_SLOT && NF_CODE_NUMBER(NF_KEY(i)) > 0)
#define NF_OR_F32(i) || (NF_HAS_TENSOR(NF_KEY(i)) && NF_CODE_TYPE(NF_KEY(i)) == NF_TYPE_F32)
#define NF_PLUS_OPERAND(i)                                                                         \
    +(NF_CODE_ACCESS(NF_KEY(i)) == NF_ACCESS_REPEATED || (NF_KEY(i) & NF_CODE_STREAMS))

enum {
    NF_COMPILED = NF_KEY(0) != 0,
    NF_HAS_SLOTS = false NF_EACH_CODE(NF_OR_SLOT),
    NF_HAS_SECOND_SLOT = false NF_EACH_CODE(NF_OR_SECOND_SLOT),
    NF_HAS_F32 = false NF_EACH_CODE(NF_OR_F32),
    NF_HAS_TAIL = (NF_MODE & NF_MODE_WITH_TAIL) != 0,
    /* In columns a thread then needs more registers than a third block would leave it. */
    NF_HAS_MANY_OPERANDS = (0 NF_EACH_CODE(NF_PLUS_OPERAND)) > 2,
    NF_X_TYPE = NF_CODE_TYPE(NF_KEY(0)),
    /* Registers for vectors that are read once and held. Further ones are read where they are used.
     */
    NF_HELD_VALUES = 16
};

NF_FN int mode_of(const nf_launch *launch)
{
    return NF_COMPILED ? NF_MODE & ~NF_MODE_WITH_TAIL : (int)launch->mode;
}

NF_FN int statistic_of(const nf_launch *launch)
{
    return NF_COMPILED ? NF_STATISTIC : (int)launch->statistic;
}

NF_FN bool measures(const nf_launch *launch)
{
    return mode_of(launch) != NF_MODE_POINTWISE && mode_of(launch) != NF_MODE_GIVEN;
}

NF_FN int type_of_x(const nf_launch *launch)
{
    return NF_COMPILED ? (int)NF_X_TYPE : NF_CODE_TYPE(launch->steps[0].code);
}

/* Whether the statistic is of 16-bit values, just as they were read. */
NF_FN bool is_coarse(const nf_launch *launch)
{
    const int type = type_of_x(launch);
    return (NF_COMPILED ? (int)NF_STEPS_BEFORE : launch->steps_before) == 1 &&
           (type == NF_TYPE_F16 || type == NF_TYPE_BF16);
}

NF_FN bool counts_ties(const nf_launch *launch)
{
    return !NF_HAS_TAIL && (launch->flags & NF_FLAG_COUNTS_TIES);
}

/* Whether the steps after the statistic run on whole tiles in this launch. */
NF_FN bool applies(const nf_launch *launch)
{
    if (mode_of(launch) == NF_MODE_PARTIAL)
        return false;
    return NF_COMPILED ? NF_CODE_COUNT > NF_STEPS_BEFORE : (launch->flags & NF_FLAG_APPLIES) != 0;
}

/* Whether the write of y is left to write_staged(). */
NF_FN bool is_staged(const nf_launch *launch)
{
    return NF_PTX && NF_VEC == 1 && mode_of(launch) == NF_MODE_RESIDENT &&
           (launch->flags & NF_FLAG_STAGED);
}

NF_FN int type_of_y(const nf_launch *launch)
{
    return NF_CODE_TYPE(NF_COMPILED ? NF_KEY(NF_CODE_COUNT - 1)
                                    : launch->steps[launch->step_count - 1].code);
}

/* The tensor of a compiled step: the number of steps before it that have one. */
NF_FN int tensor_of_step(int index)
{
#define NF_COUNT(i) +(NF_HAS_TENSOR(NF_KEY(i)) && (i) < index)
    return 0 NF_EACH_CODE(NF_COUNT);
#undef NF_COUNT
}

NF_FN int tensor_at(const nf_launch *launch, int index)
{
    return NF_COMPILED ? tensor_of_step(index) : launch->steps[index].tensor;
}

NF_FN int tensor_of_y(const nf_launch *launch)
{
    return NF_COMPILED ? tensor_of_step(NF_CODE_COUNT - 1)
                       : launch->steps[launch->step_count - 1].tensor;
}

/* Whether a compiled step's operand is read by hold_operands(). */
NF_FN bool is_held(int index, nf_u32 code)
{
#define NF_COUNT(i)                                                                                \
    +(NF_CODE_ACCESS(NF_KEY(i)) == NF_ACCESS_REPEATED && (i) >= NF_STEPS_BEFORE && (i) <= index)
    const int vectors = 0 NF_EACH_CODE(NF_COUNT);
#undef NF_COUNT
    return index >= NF_STEPS_BEFORE &&
           (NF_CODE_ACCESS(code) == NF_ACCESS_UNIFORM ||
            (NF_CODE_ACCESS(code) == NF_ACCESS_REPEATED && vectors * NF_VEC <= NF_HELD_VALUES));
}

NF_FN void hold_operand(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                        int index, nf_u32 code, nf_held *held)
{
    if (is_held(index, code))
        fetch(NF_CODE_ACCESS(code), type_of_step(launch, index, code),
              cursor_of(launch, buffers, tensor_of_step(index), place), 0, held[index].t);
}

/* A compiled chain reads its small operands after the statistic, such as a channel's weight, at the
 * start: the wait for them then overlaps the wait for x. `held` has a place for each code. */
NF_FN void hold_operands(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                         nf_held *held)
{
#define NF_HOLD(i)                                                                                 \
    if (NF_KEY(i) != 0 && NF_MODE != NF_MODE_PARTIAL)                                              \
        hold_operand(launch, buffers, place, i, NF_KEY(i), held);
    NF_EACH_CODE(NF_HOLD)
#undef NF_HOLD
}

/* The barrier frees the stage for the next. */
NF_FN void staged_store(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                        int tensor, int type, const nf_slots *slots, float *v)
{
    const float unused[NF_TILE] = {0};
    write_staged(launch, buffers, tensor, type, slots->stage, place, v);
    block_barrier();
    compute(rounding_of(type), NF_TILE, v, 0.0f, unused);
}

/* Runs the steps [first, end) of a compiled chain. Both must be constants. */
#define NF_RUN_STEP(i)                                                                             \
    NF_IF_KEY (NF_KEY(i) != 0 && NF_CODE_OP(NF_KEY(i)) != NF_OP_ARGUMENT) {                        \
        if ((i) >= first && (i) < end) {                                                           \
            NF_IF_KEY (NF_IS_RARE_STEP(NF_KEY(i)))                                                 \
                rare_step_at(launch, buffers, place, i, NF_KEY(i), tensor_of_step(i), dry, v);     \
            else NF_IF_KEY ((NF_KEY(i) & NF_CODE_STAGED) != 0)                                     \
                staged_store(launch, buffers, place, tensor_of_step(i), NF_CODE_TYPE(NF_KEY(i)),   \
                             slots, v);                                                            \
            else                                                                                   \
                compiled_step(launch, buffers, place, i, NF_KEY(i), tensor_of_step(i),             \
                              is_held(i, NF_KEY(i)) ? held + (i) : 0, dry, slots, v);              \
        }                                                                                          \
    }
NF_FN void run_compiled(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                        int first, int end, const nf_held *held, bool dry, nf_slots *slots,
                        float *v)
{
    NF_EACH_CODE(NF_RUN_STEP)
}
#undef NF_RUN_STEP

/* Runs the steps before the statistic, or those `after` it, which end with the write of y
 * unless that is staged. */
NF_FN void run_steps(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                     bool after, const nf_held *held, bool dry, nf_slots *slots, float *v)
{
    NF_IF_KEY (!NF_COMPILED) {
        interpret(launch, buffers, place, after ? launch->steps_before : 0,
                  after ? launch->step_count - is_staged(launch) : launch->steps_before, dry, true,
                  slots, v);
    } else if (!after) {
        run_compiled(launch, buffers, place, 0, NF_STEPS_BEFORE, held, dry, slots, v);
    } else {
        run_compiled(launch, buffers, place, NF_STEPS_BEFORE, NF_CODE_COUNT - 1, held, dry, slots,
                     v);
        if (!is_staged(launch))
            run_compiled(launch, buffers, place, NF_CODE_COUNT - 1, NF_CODE_COUNT, held, dry, slots,
                         v);
    }
}

/* The steps after a reduction, on the first `vectors` of a tile of results. */
NF_FN void run_tail(const nf_launch *launch, const nf_buffers *buffers, nf_place place, int vectors,
                    const nf_held *held, float *v)
{
    nf_slots slots;
    place.valid = vectors;
    run_compiled(launch, buffers, &place, NF_STEPS_BEFORE, NF_CODE_COUNT, held, false, &slots, v);
}

/* The place in the order of work of the block with this number. */
NF_FN nf_u32 ordered_block(const nf_launch *launch, nf_u32 block)
{
    return launch->flags & NF_FLAG_REVERSE ? block_count() - 1 - block : block;
}

/* Asks L2 for a tile. Adjacent threads ask for single values together, each for another. */
NF_FN void prefetch_tensor(const nf_launch *launch, const nf_buffers *buffers, int tensor,
                           const nf_place *place)
{
    const nf_cursor from = cursor_of(launch, buffers, tensor, place);
    if (tensor == 0 && type_of_x(launch) >= NF_TYPE_POSITION)
        return;
    NF_UNROLL
    for (int i = 0; i < (NF_VEC == 1 ? 1 : NF_VECTORS); i++) {
        const int j = NF_VEC == 1 ? (int)(thread_index() % NF_VECTORS) : i;
        if (j < from.valid)
            prefetch_line(from.base + j * from.delta);
    }
}

/* The same for each operand that streams among the compiled steps [first, end). */
NF_FN void prefetch_operands(const nf_launch *launch, const nf_buffers *buffers,
                             const nf_place *place, int first, int end)
{
#define NF_ASK(i)                                                                                  \
    if ((NF_KEY(i) & NF_CODE_STREAMS) && (i) >= first && (i) < end)                                \
        prefetch_tensor(launch, buffers, tensor_of_step(i), place);
    NF_EACH_CODE(NF_ASK)
#undef NF_ASK
}
