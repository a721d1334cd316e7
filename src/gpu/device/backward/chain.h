/* A tile's way through the steps and back, interpreted or compiled in from the same functions. */

/* The interpreter holds nothing of a step's tensors from trip to trip. */
enum { NF_HELD_STEPS = NF_COMPILED ? NF_BACK_STEPS : 1 };

/* The interpreter indexes these at run time, so there they lie on the stack. In a compiled kernel
 * they are registers, and those that no step needs cost nothing. */
typedef struct nf_memory {
    float inputs[NF_BACK_STEPS][NF_VALUES];
    float operands[NF_HELD_STEPS][NF_VALUES];
    float kept[NF_KEPT_COUNT][NF_WIDTH];
    float normalized[NF_VALUES], unnormalized[NF_VALUES];
    nf_track x, dy, dx, records;
    nf_track operand_tracks[NF_HELD_STEPS], gradient_tracks[NF_HELD_STEPS];
} nf_memory;

/* These call F(index, code) for a compiled kernel's steps, last to first if `back`. They aren't
 * loops, for the reason in the forward chain.h. */
#define NF_STEP_CODE(i) NF_KEY(NF_BACK_FIRST_STEP + (i))
#define NF_IF_STEP(F, i, first, end)                                                               \
    (NF_STEP_CODE(i) != 0 && (i) >= (first) && (i) < (end) ? (void)(F(i, NF_STEP_CODE(i)))         \
                                                           : (void)0)
#define NF_NTH_STEP(F, n, back, first, end)                                                        \
    NF_IF_STEP(F, ((back) ? NF_BACK_STEPS - 1 - (n) : (n)), first, end)
#define NF_STEPS(F, back, first, end)                                                              \
    NF_NTH_STEP(F, 0, back, first, end), NF_NTH_STEP(F, 1, back, first, end),                      \
        NF_NTH_STEP(F, 2, back, first, end), NF_NTH_STEP(F, 3, back, first, end),                  \
        NF_NTH_STEP(F, 4, back, first, end), NF_NTH_STEP(F, 5, back, first, end),                  \
        NF_NTH_STEP(F, 6, back, first, end), NF_NTH_STEP(F, 7, back, first, end)
#define NF_EACH_BEFORE(F, back) NF_STEPS(F, back, 0, NF_STEPS_BEFORE)
#define NF_EACH_AFTER(F, back) NF_STEPS(F, back, NF_STEPS_BEFORE, NF_BACK_STEPS)
#define NF_EACH_STEP(F) NF_STEPS(F, 0, 0, NF_BACK_STEPS)

NF_FN void copy_tile(const float *from, float *to)
{
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        to[i] = from[i];
}

/* Whether a compiled kernel sums the gradient of this step's operand along the walk. */
NF_FN bool keeps_sum(nf_u32 code)
{
    return (NF_CODE_GRADIENT(code) & NF_FORM_KEPT) != 0;
}

NF_FN void hold_operand(const nf_walker *w, int index, nf_u32 code, nf_memory *m)
{
    if (!is_read_once(NF_CODE_ACCESS(code)))
        return;
    const int tensor = w->launch->steps[index].operand, form = w->launch->forms[tensor];
    const nf_cursor from = cursor_at(w, tensor, 0, w->vectors);
    float t[NF_WIDTH];
    if (NF_CODE_ACCESS(code) == NF_ACCESS_UNIFORM)
        fetch_any_type(NF_ACCESS_SCALAR, NF_CODE_TYPE(form), from, NF_WIDTH / NF_VEC, t);
    else
        fetch_any(form, from, NF_WIDTH / NF_VEC, t);
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        m->operands[index][i] = t[i % NF_WIDTH];
}

/* Field by field, or NVIDIA's OpenCL compiler leaves all of nf_memory on the stack. */
NF_FN void copy_track(const nf_track *from, nf_track *to)
{
    to->first.base = from->first.base;
    to->first.delta = from->first.delta;
    to->first.stride = from->first.stride;
    to->first.valid = from->first.valid;
    to->advance = from->advance;
    to->form = from->form;
}

NF_FN void find_step_tracks(const nf_walker *w, int index, nf_u32 code, nf_memory *m)
{
    if (NF_CODE_ACCESS(code) != NF_ACCESS_NONE && !is_read_once(NF_CODE_ACCESS(code))) {
        const nf_track operand = track_in(w, w->launch->steps[index].operand);
        copy_track(&operand, &m->operand_tracks[index]);
    }
    if (NF_CODE_GRADIENT(code) != 0 && !keeps_sum(code)) {
        const nf_track gradient = track_in(w, w->launch->steps[index].gradient);
        copy_track(&gradient, &m->gradient_tracks[index]);
    }
}

/* It touches no tensor, so it need not wait for the launch before. */
NF_BETWEEN_BARRIERS void find_tracks(const nf_walker *w, nf_memory *m)
{
    m->x = track_in(w, NF_BACK_X);
    m->dy = track_in(w, NF_BACK_DY);
    m->dx = track_in(w, NF_BACK_DX);
    m->records = track_in(w, NF_BACK_RECORDS);
#define NF_FIND(index, code) find_step_tracks(w, index, code, m)
    if (NF_COMPILED)
        NF_EACH_STEP(NF_FIND);
#undef NF_FIND
}

NF_FN nf_track held_track(const nf_track *held)
{
    nf_track track;
    copy_track(held, &track);
    return track;
}

NF_FN nf_track operand_track(const nf_walker *w, int index, const nf_memory *m)
{
    if (NF_COMPILED)
        return held_track(&m->operand_tracks[index]);
    return track_in(w, w->launch->steps[index].operand);
}

NF_FN nf_track gradient_track(const nf_walker *w, int index, const nf_memory *m)
{
    if (NF_COMPILED)
        return held_track(&m->gradient_tracks[index]);
    return track_in(w, w->launch->steps[index].gradient);
}

/* Before the walk: clears the sums, and a compiled kernel reads the operands that it holds. */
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

NF_FN void prefetch_operand(const nf_walker *w, int index, bool streams, nf_trip trip,
                            const nf_memory *m)
{
    if (streams)
        prefetch_vectors(tile_of(operand_track(w, index, m), trip), NF_DEPTH);
}

NF_FN void prefetch_trip(const nf_walker *w, nf_trip trip, const nf_memory *m)
{
    const nf_back_launch *launch = w->launch;
    if (NF_COMPACT)
        return;
    prefetch_vectors(tile_of(m->x, trip), NF_DEPTH);
    prefetch_vectors(tile_of(m->dy, trip), NF_DEPTH);
    if (NF_ACROSS && !does(launch, NF_WORK_MEASURES))
        prefetch_vectors(tile_of(m->records, trip), 1);
#define NF_ASK(index, code) prefetch_operand(w, index, ((code)&NF_CODE_STREAMS) != 0, trip, m)
    if (NF_COMPILED) {
        NF_EACH_STEP(NF_ASK);
    } else {
        NF_NO_UNROLL
        for (int index = 0; index < launch->step_count; index++)
            prefetch_operand(w, index, launch->steps[index].flags & NF_STEP_STREAMS, trip, m);
    }
#undef NF_ASK
}

NF_FN void stream_operand(int index, nf_u32 code, nf_trip trip, nf_memory *m)
{
    if (code & NF_CODE_STREAMS)
        read_tile(held_track(&m->operand_tracks[index]), code, trip, m->operands[index]);
}

/* Reads x and dy, and in a compiled kernel the operands that stream. */
NF_BETWEEN_BARRIERS void start_trip(nf_trip trip, nf_memory *m, float *v, float *g)
{
    read_tile(m->x, NF_KEY(NF_BACK_X), trip, v);
    read_tile(m->dy, NF_KEY(NF_BACK_DY), trip, g);
#define NF_STREAM(index, code) stream_operand(index, code, trip, m)
    if (NF_COMPILED)
        NF_EACH_STEP(NF_STREAM);
#undef NF_STREAM
}

/* The step's operand if it is `needed`, or else its b. The interpreter reads it again each time. */
NF_FN void operand_of(const nf_walker *w, int index, nf_u32 code, bool needed, nf_trip trip,
                      const nf_memory *m, float *t)
{
    const nf_back_step step = w->launch->steps[index];
    if (is_read_once(NF_CODE_ACCESS(code)) || (code & NF_CODE_STREAMS)) {
        copy_tile(m->operands[index], t);
    } else if (needed && (NF_COMPILED ? NF_CODE_ACCESS(code) : step.operand) != 0) {
        read_tile(operand_track(w, index, m), code, trip, t);
    } else {
        NF_UNROLL
        for (int i = 0; i < NF_VALUES; i++)
            t[i] = step.b;
    }
}

NF_FN void step_forward(const nf_walker *w, int index, nf_u32 code, nf_trip trip, nf_memory *m,
                        float *v)
{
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
    const nf_back_step step = w->launch->steps[index];
    const int op = NF_COMPILED ? NF_CODE_OP(code) : step.op;
    float v[NF_VALUES] = {0}, t[NF_VALUES];
    if (NF_COMPILED || (step.flags & NF_STEP_KEEPS))
        copy_tile(m->inputs[index], v);
    operand_of(w, index, code, op != NF_OP_ADD && op != NF_OP_SUB, trip, m, t);
    derive(op, NF_VALUES, g, v, step.a, t);

    const nf_u32 form = NF_COMPILED ? NF_CODE_GRADIENT(code) : w->launch->forms[step.gradient];
    const bool kept = NF_COMPILED ? keeps_sum(code) : w->launch->kept >> index & 1;
    if (kept && NF_VEC > 1 && is_broadcast(NF_CODE_ACCESS(form)))
        add_collapsed_tile(t, trip.valid, m->kept[index]);
    else if (kept)
        add_tile(t, trip.valid, m->kept[index]);
    else if ((NF_COMPILED ? form : step.gradient) != 0)
        write_tile(gradient_track(w, index, m), form, trip, t);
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
