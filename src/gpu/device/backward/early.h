/* A tile that has one value for each vector, or for all, is too small for the ring: a row's label,
 * say, or a group's share of dy. Where it changes from trip to trip it comes *early*, into
 * registers, a trip before its use. */

#define NF_HAS_FEW_VALUES(code)                                                                    \
    ((code)&NF_CODE_EVEN ? NF_ACROSS                                                               \
                         : NF_VEC > 1 && NF_CODE_ACCESS(code) == NF_ACCESS_SCALAR &&               \
                               NF_CODE_TYPE(code) <= NF_TYPE_I64)

/* Of the key's tensor number `index`. */
#define NF_COMES_EARLY(index, code)                                                                \
    (((index) == NF_BACK_DY || ((index) >= NF_BACK_FIRST_STEP && ((code)&NF_CODE_STREAMS))) &&     \
     NF_HAS_FEW_VALUES(code))

/* The words stay as they are, since to convert them would wait for them. */
NF_FN void turn_early_tile(int index, nf_u32 code, nf_track track, nf_trip trip, nf_tape *m)
{
    const int type = NF_CODE_TYPE(code), vectors = code & NF_CODE_EVEN ? 1 : NF_DEPTH;
    const nf_cursor from = readable_tile(track, trip);
    nf_u32 *words = m->early[index][1];
    NF_UNROLL
    for (int i = 0; i < NF_EARLY_WORDS; i++)
        m->early[index][0][i] = words[i];
    NF_UNROLL
    for (int j = 0; j < vectors; j++) {
        const nf_pointer at = from.base + j * from.delta;
        if (j < from.valid && type == NF_TYPE_I64)
            load_words(at, 2, words + 2 * j);
        else if (j < from.valid)
            words[2 * j] = load_single(type == NF_TYPE_I32 ? NF_TYPE_F32 : type, at);
    }
}

/* Sends for those of the trip after `done` others. */
NF_FN void turn_early_tiles(const nf_walker *w, nf_u32 done, nf_tape *m)
{
    const nf_trip trip = trip_after(w, done);
    NF_IF_KEY (NF_COMES_EARLY(NF_BACK_DY, NF_KEY(NF_BACK_DY)))
        turn_early_tile(NF_BACK_DY, NF_KEY(NF_BACK_DY), m->dy, trip, m);
#define NF_TURN(i)                                                                                 \
    NF_IF_KEY (NF_COMES_EARLY(NF_BACK_FIRST_STEP, NF_STEP_CODE(i)))                                \
        turn_early_tile(NF_BACK_FIRST_STEP + (i) % NF_HELD_STEPS, NF_STEP_CODE(i),                 \
                        operand_track(w, i, m), trip, m);
    NF_EACH_CODE(NF_TURN)
#undef NF_TURN
}

NF_FN void start_early_tiles(const nf_walker *w, nf_tape *m)
{
    NF_UNROLL
    for (int n = 0; NF_COMPILED && n < (NF_BACK_FIRST_STEP + NF_HELD_STEPS) * NF_EARLY_WORDS; n++)
        m->early[n / NF_EARLY_WORDS][1][n % NF_EARLY_WORDS] = 0;
    turn_early_tiles(w, 0, m);
}

NF_FN float value_of_words(int type, const nf_u32 *words)
{
    if (type == NF_TYPE_I64)
        return (float)(nf_i64)((nf_u64)words[1] << 32 | words[0]);
    if (type == NF_TYPE_I32)
        return (float)(int)words[0];
    return type == NF_TYPE_F32 ? float_of_bits(words[0]) : unpack(type, words[0], 0);
}

NF_FN void receive_early_tile(int index, nf_u32 code, const nf_tape *m, float *t)
{
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        t[i] = value_of_words(NF_CODE_TYPE(code),
                              m->early[index][0] + (code & NF_CODE_EVEN ? 0 : i / NF_VEC * 2));
}
