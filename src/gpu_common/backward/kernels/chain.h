/* A tile's way through the steps and back, interpreted or compiled in from the same functions. */

/* The interpreter indexes these at run time, so there they lie on the stack. In an instance they
 * are registers, and those that no step needs cost nothing. */
typedef struct nf_memory {
    float inputs[NF_BACK_STEPS][NF_VALUES];
    float operands[NF_COMPILED ? NF_BACK_STEPS : 1][NF_VALUES];
    float kept[NF_KEPT_COUNT][NF_WIDTH];
    float normalized[NF_VALUES], unnormalized[NF_VALUES];
} nf_memory;

#define NF_BEFORE_CODE(i) NF_CODE_AT(NF_BEFORE, (i) + 1)
enum {
    NF_X_TYPE = NF_CODE_TYPE(NF_CODE_AT(NF_BEFORE, 0)),
    NF_STEPS_BEFORE = (NF_BEFORE_CODE(0) != 0) + (NF_BEFORE_CODE(1) != 0) +
                      (NF_BEFORE_CODE(2) != 0) + (NF_BEFORE_CODE(3) != 0)
};

/* These call F(index, code) for an instance's steps, last to first if `back`; a code of 0 is no
 * step. They aren't loops, for the reason in the forward run_steps. */
#define NF_STEP_BEFORE(F, i) F(i, NF_BEFORE_CODE(i))
#define NF_STEP_AFTER(F, i) F(NF_STEPS_BEFORE + (i), NF_CODE_AT(NF_AFTER, i))
#define NF_EACH_BEFORE(F, back)                                                                    \
    NF_STEP_BEFORE(F, (back) ? 3 : 0), NF_STEP_BEFORE(F, (back) ? 2 : 1),                          \
        NF_STEP_BEFORE(F, (back) ? 1 : 2), NF_STEP_BEFORE(F, (back) ? 0 : 3)
#define NF_EACH_AFTER(F, back)                                                                     \
    NF_STEP_AFTER(F, (back) ? 4 : 0), NF_STEP_AFTER(F, (back) ? 3 : 1), NF_STEP_AFTER(F, 2),       \
        NF_STEP_AFTER(F, (back) ? 1 : 3), NF_STEP_AFTER(F, (back) ? 0 : 4)
#define NF_EACH_STEP(F) NF_EACH_BEFORE(F, 0), NF_EACH_AFTER(F, 0)

NF_FN void copy_tile(const float *from, float *to)
{
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        to[i] = from[i];
}

/* Whether an instance sums the gradient of this step's operand. Of a split norm's two launches the
 * first does that for the steps after the statistic, and the second for those before. */
NF_FN bool keeps_sum(int index, nf_u32 code)
{
    const int launch = index < NF_STEPS_BEFORE ? NF_WORK_PASSES : NF_WORK_SUMS;
    return is_read_once(NF_CODE_ACCESS(code)) && (NF_MODE & (NF_WORK_ACROSS | launch));
}

NF_FN void hold_operand(const nf_walker *w, int index, nf_u32 code, nf_memory *m)
{
    if (!is_read_once(NF_CODE_ACCESS(code)))
        return;
    const int tensor = w->launch->steps[index].operand, form = w->launch->forms[tensor];
    const nf_cursor from = cursor_at(w, tensor, 0, w->vectors);
    float t[NF_WIDTH];
    if (NF_CODE_ACCESS(code) == NF_ACCESS_UNIFORM)
        fetch_vectors(NF_ACCESS_SCALAR, NF_CODE_TYPE(form), from, NF_WIDTH / NF_VEC, t);
    else
        fetch_any(form, from, NF_WIDTH / NF_VEC, t);
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        m->operands[index][i] = t[i % NF_WIDTH];
}

/* Before the walk: clears the sums, and an instance reads the operands that it holds. */
NF_BETWEEN_BARRIERS void start_chain(const nf_walker *w, nf_memory *m)
{
    NF_UNROLL
    for (int sum = 0; sum < NF_KEPT_COUNT; sum++) {
        if (NF_COMPILED || NF_COMPACT || (w->launch->kept >> sum & 1)) {
            NF_UNROLL
            for (int i = 0; i < NF_WIDTH; i++)
                m->kept[sum][i] = 0.0f;
        }
    }
#define NF_HOLD(index, code) hold_operand(w, index, code, m)
    if (NF_COMPILED)
        NF_EACH_STEP(NF_HOLD);
#undef NF_HOLD
}

NF_FN void prefetch_operand(const nf_walker *w, int index, bool streams, nf_trip trip)
{
    if (streams)
        prefetch_vectors(tile_in(w, w->launch->steps[index].operand, trip), NF_DEPTH);
}

NF_FN void prefetch_trip(const nf_walker *w, nf_trip trip)
{
    const nf_back_launch *launch = w->launch;
    if (NF_COMPACT)
        return;
    prefetch_vectors(tile_in(w, NF_BACK_X, trip), NF_DEPTH);
    prefetch_vectors(tile_in(w, NF_BACK_DY, trip), NF_DEPTH);
    if (NF_ACROSS && !does(launch, NF_WORK_MEASURES))
        prefetch_vectors(tile_in(w, NF_BACK_RECORDS, trip), 1);
#define NF_ASK(index, code)                                                                        \
    prefetch_operand(w, index, NF_CODE_ACCESS(code) == NF_ACCESS_VECTOR, trip)
    if (NF_COMPILED) {
        NF_EACH_STEP(NF_ASK);
    } else {
        NF_NO_UNROLL
        for (int index = 0; index < launch->step_count; index++)
            prefetch_operand(w, index, launch->steps[index].flags & NF_STEP_STREAMS, trip);
    }
#undef NF_ASK
}

NF_FN void stream_operand(const nf_walker *w, int index, nf_u32 code, nf_trip trip, nf_memory *m)
{
    if (NF_CODE_ACCESS(code) == NF_ACCESS_VECTOR)
        read_tile(w, w->launch->steps[index].operand, NF_CODE_TYPE(code), trip, m->operands[index]);
}

/* Reads x and dy, and in an instance all else that the trip needs. */
NF_BETWEEN_BARRIERS void start_trip(const nf_walker *w, nf_trip trip, nf_memory *m, float *v,
                                    float *g)
{
    read_tile(w, NF_BACK_X, NF_X_TYPE, trip, v);
    read_tile(w, NF_BACK_DY, NF_X_TYPE, trip, g);
#define NF_STREAM(index, code) stream_operand(w, index, code, trip, m)
    if (NF_COMPILED)
        NF_EACH_STEP(NF_STREAM);
#undef NF_STREAM
}

/* The step's operand if it is `needed`, or else its b. The interpreter reads it again each time. */
NF_FN void operand_of(const nf_walker *w, int index, nf_u32 code, bool needed, nf_trip trip,
                      const nf_memory *m, float *t)
{
    const nf_back_step step = w->launch->steps[index];
    if (NF_COMPILED && NF_CODE_ACCESS(code) != NF_ACCESS_NONE) {
        copy_tile(m->operands[index], t);
    } else if (!NF_COMPILED && needed && step.operand != 0) {
        read_tile(w, step.operand, NF_TYPE_ANY, trip, t);
    } else {
        NF_UNROLL
        for (int i = 0; i < NF_VALUES; i++)
            t[i] = step.b;
    }
}

NF_FN void step_forward(const nf_walker *w, int index, nf_u32 code, nf_trip trip, nf_memory *m,
                        float *v)
{
    if (NF_COMPILED && code == 0)
        return;
    const nf_back_step step = w->launch->steps[index];
    const int op = NF_COMPILED ? NF_CODE_OP(code) : step.op;
    if (NF_COMPILED || (step.flags & NF_STEP_KEEPS))
        copy_tile(v, m->inputs[index]);
    if (NF_COMPILED || (step.flags & NF_STEP_COMPUTES)) {
        float t[NF_VALUES];
        operand_of(w, index, code, true, trip, m, t);
        compute(op == NF_OP_STRICT_CLAMP ? NF_OP_CLAMP : op, NF_VALUES, v, step.a, t);
    }
}

NF_FN void step_back(const nf_walker *w, int index, nf_u32 code, nf_trip trip, nf_memory *m,
                     float *g)
{
    if (NF_COMPILED && code == 0)
        return;
    const nf_back_step step = w->launch->steps[index];
    const int op = NF_COMPILED ? NF_CODE_OP(code) : step.op;
    float v[NF_VALUES] = {0}, t[NF_VALUES];
    if (NF_COMPILED || (step.flags & NF_STEP_KEEPS))
        copy_tile(m->inputs[index], v);
    operand_of(w, index, code, op != NF_OP_ADD && op != NF_OP_SUB, trip, m, t);
    derive(op, NF_VALUES, g, v, step.a, t);

    const bool may_write = !NF_COMPILED || (NF_CODE_ACCESS(code) == NF_ACCESS_VECTOR &&
                                            op != NF_OP_STORE && !(NF_MODE & NF_WORK_SUMS));
    if (NF_COMPILED ? keeps_sum(index, code) : w->launch->kept >> index & 1)
        add_tile(t, trip.valid, m->kept[index]);
    else if (may_write && step.gradient != 0)
        write_tile(w, step.gradient, NF_CODE_TYPE(code), trip, t);
}

/* Takes v through the steps before the statistic, or those `after` it. */
NF_BETWEEN_BARRIERS void run_forward(const nf_walker *w, bool after, nf_trip trip, nf_memory *m,
                                     float *v)
{
#define NF_RUN(index, code) step_forward(w, index, code, trip, m, v)
    if (NF_COMPILED && after) {
        NF_EACH_AFTER(NF_RUN, 0);
    } else if (NF_COMPILED) {
        NF_EACH_BEFORE(NF_RUN, 0);
    } else {
        const int end = after ? w->launch->step_count : w->launch->steps_before;
        NF_NO_UNROLL
        for (int index = after ? w->launch->steps_before : 0; index < end; index++)
            NF_RUN(index, 0);
    }
#undef NF_RUN
}

/* Takes g back through them. */
NF_BETWEEN_BARRIERS void run_back(const nf_walker *w, bool after, nf_trip trip, nf_memory *m,
                                  float *g)
{
#define NF_RUN(index, code) step_back(w, index, code, trip, m, g)
    if (NF_COMPILED && after) {
        NF_EACH_AFTER(NF_RUN, 1);
    } else if (NF_COMPILED) {
        NF_EACH_BEFORE(NF_RUN, 1);
    } else {
        const int first = after ? w->launch->steps_before : 0;
        NF_NO_UNROLL
        for (int end = after ? w->launch->step_count : w->launch->steps_before; end > first; end--)
            NF_RUN(end - 1, 0);
    }
#undef NF_RUN
}
