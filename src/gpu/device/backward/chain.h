/* A tile's way through the steps and back, interpreted or compiled in from the same functions. */

/* The step's operand if it is `needed`, or else its b. The interpreter reads it again each time. */
NF_FN void operand_of(const nf_walker *w, int index, nf_u32 code, bool needed, nf_trip trip,
                      nf_tape *m, float *t)
{
    const nf_back_step step = w->launch->steps[index];
    if (slot_of(step, code) >= 0) {
        copy_tile(m->slots[slot_of(step, code)], t);
    } else if (is_read_once(NF_CODE_ACCESS(code)) || (code & NF_CODE_STREAMS)) {
        copy_tile(m->operands[index], t);
    } else if (needed && (NF_COMPILED ? NF_CODE_ACCESS(code) : step.operand) != 0) {
        const nf_track track = operand_track(w, index, m);
        NF_IF_KEY (!NF_COMPILED) {
            if (NF_IS_RARE(track.format)) {
                read_rare_operand(w, index, track, trip, m->operands[0]);
                copy_tile(m->operands[0], t);
                return;
            }
        }
        read_tile(track, code, trip, t);
    } else {
        NF_UNROLL
        for (int i = 0; i < NF_VALUES; i++)
            t[i] = step.b;
    }
}

NF_FN void add_to_tile(const float *from, float *to)
{
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        to[i] += from[i];
}

/* A compiled kernel keeps tanh's slope in place of its input: the compiler would not share their
 * exponential across a barrier. */
NF_FN bool tapes_sech(int op)
{
    return NF_COMPILED && op == NF_OP_TANH;
}

NF_FN void step_forward(const nf_walker *w, int index, nf_u32 code, nf_trip trip, nf_tape *m,
                        float *v)
{
    const nf_back_step step = w->launch->steps[index];
    const int op = NF_COMPILED ? NF_CODE_OP(code) : step.op;
    if (op == NF_OP_ARGUMENT)
        return;
    if (op == NF_OP_KEEP) {
        float zeros[NF_VALUES]; /* negative ones, which a compiler need not add */
        NF_UNROLL
        for (int i = 0; i < NF_VALUES; i++)
            zeros[i] = -0.0f;
        copy_tile(v, m->slots[slot_of(step, code)]);
        copy_tile(zeros, m->slot_gradients[slot_of(step, code)]);
        return;
    }
    if (NF_COMPILED || (step.flags & NF_STEP_KEEPS))
        copy_tile(v, m->inputs[NF_COMPILED ? index : m->depth++]);
    if (tapes_sech(op)) {
        NF_UNROLL
        for (int i = 0; i < NF_VALUES; i++)
            m->inputs[index][i] = sech_of(v[i]);
    }
    if (NF_COMPILED || (step.flags & NF_STEP_COMPUTES)) {
        float t[NF_VALUES];
        operand_of(w, index, code, true, trip, m, t);
        const int formula = op == NF_OP_STRICT_CLAMP ? NF_OP_CLAMP : op;
        NF_IF_KEY (NF_COMPILED || NF_COMPACT)
            compute(formula, NF_VALUES, v, step.a, t);
        else
            compute_tile(formula, v, step.a, t);
    }
}

#if NF_PTX
NF_FN void write_sum_of_squad(const nf_walker *w, nf_track track, nf_u32 format, nf_trip trip,
                              const float *t)
{
    float sum = 0.0f;
    NF_UNROLL
    for (int j = 0; j < NF_DEPTH; j++)
        sum += j < trip.valid ? pairwise_sum(t + j * NF_VEC, NF_VEC) : 0.0f;
    const nf_u32 shift = log2_of_squad(w->launch->reducers);
    squad_reduce(NF_REDUCE_SUM, 1u << shift, 1, &sum);
    if (w->item % (1u << shift) == 0 && trip.valid > 0)
        store_value(NF_CODE_TYPE(format),
                    tile_of(track, trip).base + (w->item >> shift) * sizeof sum, sum);
}
#endif

/* t is the gradient of the step's tensor, which may not be wanted. */
NF_FN void deliver(const nf_walker *w, int index, nf_u32 code, nf_trip trip, nf_tape *m, float *t)
{
    const int tensor = w->launch->steps[index].gradient, sum = sum_of_step(w->launch, index);
    const nf_u32 format = NF_COMPILED ? NF_CODE_GRADIENT(code) : w->launch->formats[tensor];
    if ((NF_COMPILED ? (int)format : tensor) == 0)
        return;
#if NF_PTX
    if (NF_ACROSS && (format & (NF_FORMAT_KEPT | NF_FORMAT_ALONG_RUN)) == NF_FORMAT_ALONG_RUN) {
        write_sum_of_squad(w, gradient_track(w, index, m), format, trip, t);
        return;
    }
#endif
    if (!(format & NF_FORMAT_KEPT))
        give_tile(gradient_track(w, index, m), format, trip, m, t);
    else if (NF_VEC > 1 && is_broadcast(NF_CODE_ACCESS(format)))
        add_collapsed_tile(t, trip.valid, m->kept[sum]);
    else
        add_tile(t, trip.valid, m->kept[sum]);
}

NF_FN void step_back(const nf_walker *w, int index, nf_u32 code, nf_trip trip, nf_tape *m, float *g)
{
    const nf_back_step step = w->launch->steps[index];
    const int op = NF_COMPILED ? NF_CODE_OP(code) : step.op, slot = slot_of(step, code);
    if (op == NF_OP_ARGUMENT)
        return;
    if (op == NF_OP_KEEP) {
        add_to_tile(m->slot_gradients[slot], g);
        return;
    }
    float v[NF_VALUES] = {0}, t[NF_VALUES];
    if (NF_COMPILED || (step.flags & NF_STEP_KEEPS))
        copy_tile(m->inputs[NF_COMPILED ? index : --m->depth], v);
    if (tapes_sech(op)) {
        NF_UNROLL
        for (int i = 0; i < NF_VALUES; i++)
            g[i] = g[i] * v[i] * v[i];
        return;
    }
    operand_of(w, index, code, op != NF_OP_ADD && op != NF_OP_SUB && op != NF_OP_LOAD, trip, m, t);
    NF_IF_KEY (NF_COMPILED || NF_COMPACT)
        derive(op, NF_VALUES, g, v, step.a, t);
    else
        derive_tile(op, g, v, step.a, t);
    if (slot >= 0)
        add_to_tile(t, m->slot_gradients[slot]);
    else
        deliver(w, index, code, trip, m, t);
}

/* Takes v through the steps before statistic `number`, or through those after the last. */
NF_BETWEEN_BARRIERS void run_forward(const nf_walker *w, int number, nf_trip trip, nf_tape *m,
                                     float *v)
{
    const int first = start_of_steps(w->launch, number), end = end_of_steps(w->launch, number);
#define NF_RUN(i)                                                                                  \
    if (NF_STEP_CODE(i) != 0 && (i) >= first && (i) < end)                                         \
        step_forward(w, i, NF_STEP_CODE(i), trip, m, v);
    NF_EACH_CODE(NF_RUN)
#undef NF_RUN
    if (!NF_COMPILED) {
        NF_NO_UNROLL
        for (int index = first; index < end; index++)
            step_forward(w, index, 0, trip, m, v);
    }
}

/* Takes g back through them. */
NF_BETWEEN_BARRIERS void run_back(const nf_walker *w, int number, nf_trip trip, nf_tape *m,
                                  float *g)
{
    const int first = start_of_steps(w->launch, number), end = end_of_steps(w->launch, number);
#define NF_RUN(i)                                                                                  \
    if (NF_STEP_CODE(i) != 0 && (i) >= first && (i) < end)                                         \
        step_back(w, i, NF_STEP_CODE(i), trip, m, g);
#define NF_RUN_FROM_END(n) NF_RUN(NF_KEY_CODES - 1 - (n))
    NF_EACH_CODE(NF_RUN_FROM_END)
#undef NF_RUN_FROM_END
#undef NF_RUN
    if (!NF_COMPILED) {
        NF_NO_UNROLL
        for (int index = end - 1; index >= first; index--)
            step_back(w, index, 0, trip, m, g);
    }
}
