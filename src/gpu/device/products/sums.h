/* What every product kernel does: load pieces of the factors, keep long sums accurate, and finish
 * sums with the epilogue. */

/* Starts loading `count` pieces, the ith at from[i]. Each has `left` values inside the tensor,
 * which may be none or more than a piece; the others read as 0. Nothing waits for the loads until
 * unpack_pieces. */
NF_FN void fetch_pieces(const nf_launch_factor *factor, int count, const nf_pointer *from,
                        const int *left, nf_u32 *words)
{
    NF_UNROLL
    for (int i = 0; i < count * NF_PIECE; i++)
        words[i] = 0;
    if (factor->vectors && factor->type == NF_TYPE_F32) {
        NF_UNROLL
        for (int i = 0; i < count; i++) {
            if (left[i] > 0)
                load_words(from[i], NF_PIECE, words + i * NF_PIECE);
        }
    } else if (factor->vectors) {
        NF_UNROLL
        for (int i = 0; i < count; i++) {
            if (left[i] > 0)
                load_words(from[i], NF_PIECE / 2, words + i * NF_PIECE);
        }
    } else if (factor->type == NF_TYPE_F32) {
        NF_UNROLL
        for (int i = 0; i < count * NF_PIECE; i++) {
            const nf_pointer at = from[i / NF_PIECE] + i % NF_PIECE * factor->depth;
            if (i % NF_PIECE < left[i / NF_PIECE])
                words[i] = *(NF_GLOBAL const nf_u32 *)at;
        }
    } else {
        NF_UNROLL
        for (int i = 0; i < count * NF_PIECE; i++) {
            const nf_pointer at = from[i / NF_PIECE] + i % NF_PIECE * factor->depth;
            if (i % NF_PIECE < left[i / NF_PIECE])
                words[i] = *(NF_GLOBAL const unsigned short *)at;
        }
    }
}

/* Goes from last to first, so that no word is replaced before both its halves are read. */
NF_FN void widen_pieces(int type, bool packed, int count, nf_u32 *words)
{
    NF_UNROLL
    for (int i = count * NF_PIECE - 1; i >= 0; i--) {
        const int at = i % NF_PIECE;
        words[i] = bits_of_float(packed ? unpack(type, words[i - at + at / 2], at % 2)
                                        : unpack(type, words[i], 0));
    }
}

/* Turns fetched words into the bits of f32 values. */
NF_FN void unpack_pieces(const nf_launch_factor *factor, int count, nf_u32 *words)
{
    if (factor->type == NF_TYPE_F32)
        return;
    if (factor->type == NF_TYPE_BF16 && factor->vectors)
        widen_pieces(NF_TYPE_BF16, true, count, words);
    else if (factor->type == NF_TYPE_BF16)
        widen_pieces(NF_TYPE_BF16, false, count, words);
    else if (factor->vectors)
        widen_pieces(NF_TYPE_F16, true, count, words);
    else
        widen_pieces(NF_TYPE_F16, false, count, words);
}

/* Moves running sums into their totals. What the addition rounds off starts the next run, so the
 * error doesn't grow with the number of runs. */
NF_FN void end_run(int count, float *totals, float *sums)
{
    NF_UNROLL
    for (int i = 0; i < count; i++) {
        const float before = totals[i], after = before + sums[i];
        totals[i] = after;
        sums[i] = isfinite(after) ? sums[i] - (after - before) : 0.0f;
    }
}

/* Outputs of one pixel: `valid` channels, `step` apart. */
typedef struct nf_strip {
    nf_u32 at[NF_OUT_AXES];
    nf_u32 step;
    int valid;
} nf_strip;

/* Writes v to the strip, or reads the strip into t. */
NF_FN void move_strip(bool store, int type, nf_pointer at, nf_i64 delta, int valid, int count,
                      const float *v, float *t)
{
    NF_UNROLL
    for (int i = 0; i < count; i++, at += delta) {
        if (i < valid && store)
            store_value(type, at, v[i]);
        else if (i < valid)
            t[i] = load_value(type, at);
    }
}

NF_FN void move_strip_of_any_type(bool store, int type, nf_pointer at, nf_i64 delta, int valid,
                                  int count, const float *v, float *t)
{
    if (type == NF_TYPE_F32)
        move_strip(store, NF_TYPE_F32, at, delta, valid, count, v, t);
    else if (type == NF_TYPE_BF16)
        move_strip(store, NF_TYPE_BF16, at, delta, valid, count, v, t);
    else
        move_strip(store, NF_TYPE_F16, at, delta, valid, count, v, t);
}

/* Runs the epilogue, whose last step writes y, on a strip of `count` sums. */
NF_FN void finish(const nf_product_launch *launch, const nf_buffers *buffers, const nf_strip *strip,
                  int count, float *v)
{
    int tensor = 0;
    NF_NO_UNROLL
    for (nf_u32 index = 0;; index++) {
        const nf_launch_step step = launch->steps[index];
        int op = NF_CODE_OP(step.code);
        float t[NF_STRIP];
        NF_UNROLL
        for (int i = 0; i < count; i++)
            t[i] = step.b;
        if (NF_CODE_ACCESS(step.code) != NF_ACCESS_NONE) {
            const int type = (int)launch->tensors[tensor].type;
            nf_i64 offset = launch->tensors[tensor].offset;
            NF_UNROLL
            for (int axis = 0; axis < NF_OUT_AXES; axis++)
                offset += strip->at[axis] * launch->tensors[tensor].stride[axis];
            const nf_i64 delta = strip->step * launch->tensors[tensor].stride[NF_OUT_CHANNEL];
            const nf_pointer at = buffer_at(buffers, tensor++, offset);
            if (op == NF_OP_STORE) {
                move_strip_of_any_type(true, type, at, delta, strip->valid, count, v, t);
                op = rounding_of(type);
            } else {
                move_strip_of_any_type(false, type, at, delta, strip->valid, count, v, t);
            }
        }
        if (index + 1 == launch->step_count)
            return;
        compute(op, count, v, step.a, t);
    }
}
