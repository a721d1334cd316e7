/* What a thread holds for its chain. */

/* What the kernel has room for. The interpreter holds nothing of a step's tensors between trips. */
enum {
    NF_IS_SHORT = !NF_COMPILED && !(NF_MODE & NF_MODE_LONG),
    NF_HELD_STEPS =
        NF_CODE_COUNT > (int)NF_BACK_FIRST_STEP ? NF_CODE_COUNT - NF_BACK_FIRST_STEP : 1,
    NF_INPUTS = NF_COMPILED   ? (int)NF_HELD_STEPS
                : NF_IS_SHORT ? (int)NF_SHORT_INPUTS
                              : (int)NF_BACK_STEPS,
    NF_SUMS = NF_IS_SHORT ? NF_KEPT_GRADIENTS + NF_SHORT_GRADIENTS : (int)NF_MERGE_JOBS,
    NF_EARLY_WORDS = NF_VEC > 1 ? 2 * NF_DEPTH : 1,
    NF_SLOTS = NF_IS_SHORT ? (int)NF_SHORT_SLOTS : (int)NF_PASS_MAX_SLOTS,
    NF_STATISTICS = NF_COMPILED || !NF_ACROSS ? NF_INNER_COUNT + 1
                    : NF_IS_SHORT             ? (int)NF_SHORT_STATISTICS
                                              : (int)NF_PASS_MAX_STATISTICS
};

/* The interpreter indexes these at run time, so there they lie on the stack. In a compiled kernel
 * they are registers, and those that no step needs cost nothing. */
typedef struct nf_tape {
    float inputs[NF_INPUTS][NF_VALUES]; /* by step; in the interpreter, a stack of `depth` */
    float operands[NF_HELD_STEPS][NF_VALUES];
    float kept[NF_SUMS][NF_WIDTH];
    float slots[NF_SLOTS][NF_VALUES], slot_gradients[NF_SLOTS][NF_VALUES];
    float normalized[NF_STATISTICS][NF_VALUES], unnormalized[NF_STATISTICS][NF_VALUES];
    /* By the key's codes: the words of this trip's early tiles, and of the next one's. */
    nf_u32 early[NF_BACK_FIRST_STEP + NF_HELD_STEPS][2][NF_EARLY_WORDS];
    int depth;
    nf_ring_place arrived; /* it has this trip's tiles */
    int to_other_place;
    NF_SHARED char *stage;
    nf_track x, dy, dx, records;
    nf_track operand_tracks[NF_HELD_STEPS], gradient_tracks[NF_HELD_STEPS];
} nf_tape;

/* With NF_EACH_CODE, these go over a compiled kernel's steps. They aren't loops, for the reason in
 * the forward chain.h. */
#define NF_STEP_CODE(i) NF_KEY(NF_BACK_FIRST_STEP + (i))
#define NF_IF_STEP(i) NF_IF_KEY (NF_STEP_CODE(i) != 0)

NF_FN void copy_tile(const float *from, float *to)
{
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        to[i] = from[i];
}

/* Whether a compiled kernel sums the gradient of this step's operand along the walk. */
NF_FN bool keeps_sum(nf_u32 code)
{
    return (NF_CODE_GRADIENT(code) & NF_FORMAT_KEPT) != 0;
}

/* The number of the sum that is kept for a step's gradient, if one is. */
NF_FN int sum_of_step(const nf_back_launch *launch, int index)
{
    if (!NF_COMPILED)
        return NF_KEPT_GRADIENTS + launch->steps[index].gradient - launch->first_gradient;
#define NF_COUNT(i) +(NF_CODE_GRADIENT(NF_STEP_CODE(i)) != 0 && (i) < index)
    return NF_KEPT_GRADIENTS NF_EACH_CODE(NF_COUNT);
#undef NF_COUNT
}

/* The index of the step's slot, or -1. */
NF_FN int slot_of(nf_back_step step, nf_u32 code)
{
    if (NF_COMPILED)
        return NF_CODE_ACCESS(code) == NF_ACCESS_SLOT ? NF_CODE_NUMBER(code) : -1;
    return step.flags & NF_STEP_SLOT ? step.operand : -1;
}

NF_FN void hold_operand(const nf_walker *w, int index, nf_u32 code, nf_tape *m)
{
    if (!is_read_once(NF_CODE_ACCESS(code)))
        return;
    const int tensor = w->launch->steps[index].operand, format = w->launch->formats[tensor];
    const nf_cursor from = cursor_at(w, tensor, 0, w->vectors);
    float t[NF_WIDTH];
    if (NF_IS_RARE(code)) {
        NF_IF_KEY (NF_HAS_RARE) {
            NF_UNROLL
            for (int j = 0; j < NF_WIDTH / NF_VEC; j++)
                load_rare_vector(NF_ACCESS_SCALAR, NF_CODE_TYPE(code), from.base + j * from.delta,
                                 0, j < from.valid, from.base, t + j * NF_VEC);
        }
    } else if (NF_CODE_ACCESS(code) == NF_ACCESS_UNIFORM) {
        fetch_any_type(NF_ACCESS_SCALAR, NF_CODE_TYPE(format), from, NF_WIDTH / NF_VEC, t);
    } else {
        fetch_any(format, from, NF_WIDTH / NF_VEC, t);
    }
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        m->operands[index][i] = t[i % NF_WIDTH];
}

NF_FN void copy_track(const nf_track *from, nf_track *to)
{
    copy_cursor(&from->first, &to->first);
    to->advance = from->advance;
    to->format = from->format;
}

NF_FN void find_step_tracks(const nf_walker *w, int index, nf_u32 code, nf_tape *m)
{
    if (NF_HAS_TENSOR(code) && !is_read_once(NF_CODE_ACCESS(code))) {
        const nf_track operand = track_in(w, w->launch->steps[index].operand);
        copy_track(&operand, &m->operand_tracks[index]);
    }
    if (NF_CODE_GRADIENT(code) != 0 && !keeps_sum(code)) {
        const nf_track gradient = track_in(w, w->launch->steps[index].gradient);
        copy_track(&gradient, &m->gradient_tracks[index]);
    }
}

/* It touches no tensor, so it need not wait for the launch before. */
NF_BETWEEN_BARRIERS void find_tracks(const nf_walker *w, nf_tape *m)
{
    m->x = track_in(w, NF_BACK_X);
    m->dy = track_in(w, NF_BACK_DY);
    m->dx = track_in(w, NF_BACK_DX);
    m->records = track_in(w, NF_BACK_RECORDS);
#define NF_FIND(i) NF_IF_STEP(i) find_step_tracks(w, i, NF_STEP_CODE(i), m);
    NF_EACH_CODE(NF_FIND)
#undef NF_FIND
}

NF_FN nf_track held_track(const nf_track *held)
{
    nf_track track;
    copy_track(held, &track);
    return track;
}

NF_FN nf_track operand_track(const nf_walker *w, int index, const nf_tape *m)
{
    if (NF_COMPILED)
        return held_track(&m->operand_tracks[index]);
    return track_in(w, w->launch->steps[index].operand);
}

NF_FN nf_track gradient_track(const nf_walker *w, int index, const nf_tape *m)
{
    if (NF_COMPILED)
        return held_track(&m->gradient_tracks[index]);
    return track_in(w, w->launch->steps[index].gradient);
}

/* Before the walk: clears the sums, and a compiled kernel reads the operands that it holds. */
NF_BETWEEN_BARRIERS void start_chain(const nf_walker *w, nf_tape *m)
{
    NF_UNROLL
    for (int sum = 0; sum < NF_SUMS; sum++) {
        if (NF_COMPILED || NF_COMPACT || (w->launch->kept >> sum & 1)) {
            NF_UNROLL
            for (int i = 0; i < NF_WIDTH; i++)
                m->kept[sum][i] = 0.0f;
        }
    }
#define NF_HOLD(i) NF_IF_STEP(i) hold_operand(w, i, NF_STEP_CODE(i), m);
    NF_EACH_CODE(NF_HOLD)
#undef NF_HOLD
}
