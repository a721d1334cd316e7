/* The interpreter: one step applied to a tile in registers.
 *
 * Registers can't be indexed at run time, so each case is written out for the whole tile. To keep
 * the kernels small only the common steps get that. The others share a loop that works on the
 * tile's first quarter and then rotates the tile.
 */

enum {
    NF_VECTORS = NF_VECTORS_PER_TILE(NF_VEC),
    NF_TILE = NF_VECTORS * NF_VEC,
    NF_QUARTER = NF_TILE / 4,
    NF_KNOWS_DEPTH = NF_LEAST_DEPTH(NF_TRAITS) != 0
};

/* The interpreter indexes these at run time, so there they lie on the stack. The last is for its
 * rare steps. */
typedef struct nf_slots {
    float tiles[NF_PASS_MAX_SLOTS + 1][NF_TILE];
    NF_SHARED float *stage; /* for a compiled store with NF_CODE_STAGED */
} nf_slots;

/* A tile's vectors in one tensor. */
typedef struct nf_cursor {
    nf_pointer base;
    nf_i64 delta, stride; /* bytes between vectors, and between the values of one */
    nf_i64 jump;          /* bytes more from value number `split` of each vector on */
    int split, valid;
} nf_cursor;

/* Field by field, or NVIDIA's OpenCL compiler leaves all that holds a cursor on the stack. */
NF_FN void copy_cursor(const nf_cursor *from, nf_cursor *to)
{
    to->base = from->base;
    to->delta = from->delta;
    to->stride = from->stride;
    to->jump = from->jump;
    to->split = from->split;
    to->valid = from->valid;
}

/* Bytes from the start of a vector to its value number i. */
NF_FN nf_i64 offset_in_vector(const nf_cursor *cursor, int i)
{
    return i * cursor->stride + (i < cursor->split ? 0 : cursor->jump);
}

NF_FN nf_cursor cursor_of(const nf_launch *launch, const nf_buffers *buffers, int tensor,
                          const nf_place *place)
{
    nf_cursor cursor;
    cursor.base = address_of(launch, buffers, tensor, place);
    cursor.delta = launch->tensors[tensor].delta;
    cursor.stride = launch->tensors[tensor].stride[NF_AT_R1] / NF_VEC;
    cursor.jump = 0;
    cursor.split = NF_VEC;
    cursor.valid = place->valid;
    return cursor;
}

/* A count of valid vectors, in a form whose bounds a compiler sees. */
NF_FN int within_depth(int valid)
{
    const int least = NF_LEAST_DEPTH(NF_TRAITS);
    return NF_KNOWS_DEPTH ? least + ((valid - least) & NF_DEPTH_SPREAD(NF_TRAITS)) : valid;
}

/* Whether a loop over a tile can stop before vector j. Short rows fill few of a tile's 32 single
 * values. There is one such branch, since loads after it wait for any use of those before it. */
NF_FN bool ends_before(int j, int valid)
{
    return NF_VEC == 1 && !NF_KNOWS_DEPTH && j == NF_VECTORS / 2 && valid <= j;
}

NF_FN bool is_broadcast(int access)
{
    return access == NF_ACCESS_SCALAR || access == NF_ACCESS_UNIFORM;
}

NF_FN bool is_read_once(int access)
{
    return access == NF_ACCESS_REPEATED || access == NF_ACCESS_UNIFORM;
}

/* The operands of vector j. */
NF_FN void fetch(int access, int type, nf_cursor from, int j, float *t)
{
    const nf_pointer start = from.base + j * from.delta;
    const bool inside = j < from.valid;
    if (NF_VEC > 1 && access == NF_ACCESS_STRIDED) {
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            t[i] = inside ? load_value(type, start + offset_in_vector(&from, i)) : 0.0f;
    } else if (NF_VEC > 1 && access == NF_ACCESS_STRADDLED) {
        const float first = inside ? load_value(type, start) : 0.0f;
        const float second = inside ? load_value(type, start + from.jump) : 0.0f;
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            t[i] = i < from.split ? first : second;
    } else if (NF_VEC > 1 && is_broadcast(access)) {
        const float value = inside ? load_value(type, start) : 0.0f;
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            t[i] = value;
    } else {
        load_vector(type, start, inside, t);
    }
}

NF_FN void put(int access, int type, nf_cursor to, int j, const float *v)
{
    const nf_pointer start = to.base + j * to.delta;
    if (NF_VEC > 1 && access == NF_ACCESS_STRIDED) {
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++) {
            if (j < to.valid)
                store_value(type, start + i * to.stride, v[i]);
        }
    } else if (NF_VEC > 1 && is_broadcast(access)) { /* all of a group write the same value */
        if (j < to.valid)
            store_value(type, start, v[0]);
    } else {
        store_vector(type, start, j < to.valid, v);
    }
}

NF_FN bool writes(int op)
{
    return op == NF_OP_STORE || op == NF_OP_WRITE;
}

/* What a step does to the value. */
NF_FN int arithmetic_of(int op, int type)
{
    return op == NF_OP_STORE ? rounding_of(type) : op;
}

/* A step's tensor, or for a step without one a cursor that is never followed. In a `dry` run
 * stores only round. */
NF_FN nf_cursor cursor_for(const nf_launch *launch, const nf_buffers *buffers, int op, int tensor,
                           const nf_place *place, bool dry)
{
    nf_cursor cursor = cursor_of(launch, buffers, tensor, place);
    cursor.valid = op == NF_OP_STORE && dry ? 0 : cursor.valid;
    return cursor;
}

/* In joined rows, a tensor that is strided or straddled may jump at the end of each. */
NF_FN void follow_jumps(const nf_launch *launch, int access, int tensor, const nf_place *place,
                        nf_cursor *cursor)
{
    const bool may_jump = access == NF_ACCESS_STRIDED || access == NF_ACCESS_STRADDLED;
    if (NF_VEC == 1 || !may_jump || !(launch->flags & NF_FLAG_JOINED))
        return;
    const nf_i64 jump = launch->tensors[tensor].stride[NF_AT_K0];
    nf_u32 row = place->at[NF_AT_R1] * NF_VEC;
    cursor->split = (int)(launch->of.row_length.value - take(&row, launch->of.row_length));
    cursor->jump = cursor->split < NF_VEC ? jump : 0;
    cursor->base += row * jump;
}

/* Or NVIDIA's compiler would keep the guard of each of 32 values in a register for its next use. */
NF_FN int afresh(int valid)
{
#if NF_PTX
    __asm__ volatile("" : "+r"(valid));
#endif
    return valid;
}

/* Single values would spend more instructions on addresses and guards than on anything else. So
 * they step in 32 bits, and past the tile's end they read its last value again. */
NF_FN nf_pointer single_at(nf_cursor cursor, int j)
{
#if NF_PTX
    nf_i64 at;
    /* ptxas joins these into one instruction, and splits a mad.wide into three. */
    __asm__("{ .reg .s32 l, h; mov.b64 {l, h}, %3; mad.lo.cc.s32 l, %1, %2, l; "
            "madc.hi.s32 h, %1, %2, h; mov.b64 %0, {l, h}; }"
            : "=l"(at)
            : "r"(j), "r"((int)cursor.delta), "l"(as_address(cursor.base)));
    return as_pointer(at);
#else
    return cursor.base + j * cursor.delta;
#endif
}

/* Value j of a tile of single positions. Far ones keep only their sign, which is all that counts.
 */
#define NF_HAS_NEAR_POSITIONS(code)                                                                \
    (NF_VEC == 1 && NF_CODE_TYPE(code) == NF_TYPE_POSITION &&                                      \
     NF_CODE_ACCESS(code) != NF_ACCESS_STRIDED)
NF_FN float near_position(nf_cursor cursor, int j)
{
    const nf_i64 far = 1 << 30, first = position_at(cursor.base);
    return (float)((int)(first < -far ? -far : first > far ? far : first) + j * (int)cursor.delta);
}

/* Reads a tile of single values, all of them before the first is used. */
NF_FN void load_singles(int type, nf_cursor cursor, float *v)
{
    nf_u32 words[NF_VECTORS][NF_VEC] = {{0}};
    NF_UNROLL
    for (int j = 0; j < NF_VECTORS; j++) {
        if (ends_before(j, cursor.valid))
            break;
        load_packed(type, single_at(cursor, min(j, cursor.valid - 1)), true, words[j]);
    }
    NF_UNROLL
    for (int j = 0; j < NF_VECTORS; j++)
        unpack_vector(type, words[j], v + j * NF_VEC);
}

/* A step written out for the whole tile. `op` and `access` must be constants. */
NF_BETWEEN_BARRIERS void whole_tile(int op, int access, int type, nf_cursor cursor, float a,
                                    float b, float *v)
{
    const bool reads = access != NF_ACCESS_NONE && !writes(op);
    const bool singles = NF_VEC == 1 && access != NF_ACCESS_STRIDED;
    if (NF_VEC == 1 && reads && cursor.valid <= 0)
        return;
    if (NF_VEC == 1 && !NF_KNOWS_DEPTH)
        cursor.valid = afresh(cursor.valid);
    if (singles && op == NF_OP_LOAD) {
        load_singles(type, cursor, v);
        return;
    }
    float t[NF_VEC];
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++)
        t[i] = b;
    NF_UNROLL
    for (int j = 0; j < NF_VECTORS; j++) {
        if (access != NF_ACCESS_NONE && op != NF_OP_STORE && ends_before(j, cursor.valid))
            break;
        if (writes(op) && singles)
            store_vector(type, single_at(cursor, j), j < cursor.valid, v + j);
        else if (writes(op))
            put(access, type, cursor, j, v + j * NF_VEC);
        else if (reads && singles && !is_read_once(access))
            load_vector(type, single_at(cursor, min(j, cursor.valid - 1)), true, t);
        else if (reads && (j == 0 || !is_read_once(access)))
            fetch(access, type, cursor, j, t);
        compute(arithmetic_of(op, type), NF_VEC, v + j * NF_VEC, a, t);
    }
}

/* Keeps `count` values in a slot, or reads them into t. */
NF_FN void use_slot(int op, int count, float *slot, const float *v, float *t)
{
    NF_UNROLL
    for (int i = 0; i < count; i++) {
        if (op == NF_OP_KEEP)
            slot[i] = v[i];
        else
            t[i] = slot[i];
    }
}

/* Any step at all, a quarter of the tile at a time. */
NF_FN void by_quarters(int op, int access, int type, nf_cursor cursor, float a, float b,
                       float *slot, float *v)
{
    NF_NO_UNROLL
    for (int first = 0; first < NF_VECTORS; first += NF_VECTORS / 4) {
        float t[NF_QUARTER], head[NF_QUARTER];
        NF_UNROLL
        for (int i = 0; i < NF_QUARTER; i++) {
            t[i] = b;
            head[i] = v[i];
        }
        NF_UNROLL
        for (int j = 0; j < NF_VECTORS / 4; j++) {
            if (writes(op))
                put(NF_ACCESS_STRIDED, type, cursor, first + j, head + j * NF_VEC);
            else if (access != NF_ACCESS_NONE && access != NF_ACCESS_SLOT)
                fetch(access, type, cursor, first + j, t + j * NF_VEC);
        }
        if (access == NF_ACCESS_SLOT)
            use_slot(op, NF_QUARTER, slot + first * NF_VEC, head, t);
        compute(arithmetic_of(op, type), NF_QUARTER, head, a, t);
        NF_UNROLL
        for (int i = 0; i < NF_TILE - NF_QUARTER; i++)
            v[i] = v[i + NF_QUARTER];
        NF_UNROLL
        for (int i = 0; i < NF_QUARTER; i++)
            v[NF_TILE - NF_QUARTER + i] = head[i];
    }
}

/* Whether a step goes through access_rare(). */
#define NF_IS_RARE_STEP(code) (NF_IS_RARE(code) || NF_CODE_OP(code) == NF_OP_LOOKUP)

/* What such a step then does with its operand. */
NF_FN int arithmetic_of_rare(int op)
{
    return op == NF_OP_LOOKUP ? NF_OP_LOAD : op;
}

/* A random operand's seed is the tensor before it. */
NF_FN nf_pointer seed_before(const nf_launch *launch, const nf_buffers *buffers, int tensor)
{
    const int before = max(tensor - 1, 0);
    return seed_in(buffers, before, launch->tensors[before].offset);
}

/* Writes a tile that lies on the stack, or replaces it by the step's operands. */
NF_BETWEEN_BARRIERS void access_rare_tile(int op, int type, nf_cursor cursor, nf_pointer seed,
                                          float a, float b, float *tile)
{
    NF_NO_UNROLL
    for (int n = 0; n < cursor.valid * NF_VEC; n++) {
        const nf_pointer at = cursor.base + n / NF_VEC * cursor.delta + n % NF_VEC * cursor.stride;
        tile[n] = access_rare(op, type, at, seed, a, b, tile[n]);
    }
}

NF_FN void any_step(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                    nf_launch_step step, bool dry, nf_slots *slots, float *v)
{
    const int op = NF_CODE_OP(step.code), type = NF_CODE_TYPE(step.code);
    nf_cursor cursor = cursor_for(launch, buffers, op, step.tensor, place, dry);
    follow_jumps(launch, NF_CODE_ACCESS(step.code), step.tensor, place, &cursor);
    const bool is_rare = NF_IS_RARE_STEP(step.code);
    float *slot =
        slots->tiles[is_rare ? NF_PASS_MAX_SLOTS : NF_CODE_NUMBER(step.code) % NF_PASS_MAX_SLOTS];
    if (op == NF_OP_ARGUMENT)
        return;
    if (is_rare) {
        use_slot(NF_OP_KEEP, NF_TILE, slot, v, 0);
        access_rare_tile(op, type, cursor, seed_before(launch, buffers, step.tensor), step.a,
                         step.b, slot);
    }
    if (!is_rare || !writes(op))
        by_quarters(arithmetic_of_rare(op), is_rare ? NF_ACCESS_SLOT : NF_CODE_ACCESS(step.code),
                    type, cursor, step.a, step.b, slot, v);
}

/* Runs the steps [first, end), with the handlers of the common ones if it `has_handlers`. Single
 * values are never broadcast, and need none for that. */
NF_BETWEEN_BARRIERS void interpret(const nf_launch *launch, const nf_buffers *buffers,
                                   const nf_place *place, int first, int end, bool dry,
                                   bool has_handlers, nf_slots *slots, float *v)
{
#define NF_CASE(op, access, known)                                                                 \
    case NF_HANDLER(op, access, known):                                                            \
        if (NF_VEC > 1 || !is_broadcast(NF_ACCESS_##access))                                       \
            whole_tile(NF_OP_##op, NF_ACCESS_##access, NF_TYPE_##known ? NF_TYPE_##known : type,   \
                       cursor_for(launch, buffers, NF_OP_##op, step.tensor, place, dry), step.a,   \
                       step.b, v);                                                                 \
        break;

    NF_NO_UNROLL
    for (int index = first; index < end; index++) {
        const nf_launch_step step = launch->steps[index];
        const int type = NF_CODE_TYPE(step.code);
        switch (NF_COMPACT || !has_handlers ? NF_HANDLER_OF_ANY_STEP : step.handler) {
            NF_HANDLERS(NF_CASE)
        default:
            any_step(launch, buffers, place, step, dry, slots, v);
        }
    }
#undef NF_CASE
}

/* An operand that one read serves for the whole tile. */
typedef struct nf_held {
    float t[NF_VEC];
} nf_held;

/* The dtype of a compiled step's tensor. A key may leave it to the launch. */
NF_FN int type_of_step(const nf_launch *launch, int index, nf_u32 code)
{
    return NF_CODE_TYPE(NF_CODE_TYPE(code) ? code : launch->steps[index].code);
}

/* Past the tile's end it reads the last vector again, so that no load needs a branch. */
NF_BETWEEN_BARRIERS void compiled_rare_step(nf_u32 code, nf_cursor cursor, nf_pointer seed, float a,
                                            float b, float *v)
{
    const int op = NF_CODE_OP(code), access = NF_CODE_ACCESS(code), type = NF_CODE_TYPE(code);
    if (cursor.valid <= 0 || (op == NF_OP_LOOKUP && a == 0.0f)) {
        NF_UNROLL
        for (int i = 0; op == NF_OP_LOOKUP && i < NF_TILE; i++)
            v[i] = NAN;
        return;
    }
    NF_UNROLL
    for (int j = 0; j < NF_VECTORS; j++) {
        if (ends_before(j, cursor.valid))
            break;
        const nf_pointer at =
            cursor.base + (NF_IS_GENERATED(code) ? j : min(j, cursor.valid - 1)) * cursor.delta;
        float t[NF_VEC] = {0}, *vector = v + j * NF_VEC;
        if (op == NF_OP_LOOKUP) {
            NF_UNROLL
            for (int i = 0; i < NF_VEC; i++)
                t[i] = access_rare(op, type, at + i * cursor.stride, seed, a, b, vector[i]);
        } else if (NF_HAS_NEAR_POSITIONS(code)) {
            t[0] = near_position(cursor, j);
        } else if (!writes(op)) {
            load_rare_vector(access, type, at, cursor.stride, true, seed, t);
        } else if (j < cursor.valid) {
            store_rare_vector(access, type, at, cursor.stride, vector);
        }
        compute(arithmetic_of_rare(op), NF_VEC, vector, a, t);
    }
}

NF_FN void rare_step_at(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                        int index, nf_u32 code, int tensor, bool dry, float *v)
{
    compiled_rare_step(code, cursor_for(launch, buffers, NF_CODE_OP(code), tensor, place, dry),
                       seed_before(launch, buffers, tensor), launch->steps[index].a,
                       launch->steps[index].b, v);
}

#if NF_PTX
/* A packet is half a sector. So each `count` adjacent threads trade their `count` packets, and
 * write one thread's whole tile at a time. */
NF_FN void write_traded_packets(int count, nf_cursor to, nf_u32 *words)
{
    const nf_u32 lane = thread_index() % NF_WARP, rank = lane % count;
    NF_UNROLL
    for (int distance = 1; distance < count; distance *= 2) {
        const bool is_upper = lane & distance;
        NF_UNROLL
        for (int low = 0; low < 4 * count; low++) {
            const int high = low | 4 * distance;
            if (low == high)
                continue;
            const nf_u32 other = word_of_lane(is_upper ? words[low] : words[high], lane ^ distance);
            words[low] = is_upper ? other : words[low];
            words[high] = is_upper ? words[high] : other;
        }
    }
    NF_UNROLL
    for (int i = 0; i < count; i++) {
        const nf_i64 start = address_of_lane(to.base, lane - rank + i);
        if ((int)rank * (NF_TILE / count) < (int)word_of_lane(to.valid, lane - rank + i))
            store_words(as_pointer(start + 16 * rank), 4, words + 4 * i);
    }
}
#endif

/* A step on a tile of NF_ACCESS_PACKETS. All that it reads is in flight together. */
NF_BETWEEN_BARRIERS void packets_step(int op, int type, nf_cursor cursor, float a, float *v)
{
    const int per_word = type == NF_TYPE_F32 ? 1 : 2;
    nf_u32 words[NF_TILE] = {0};
    float t[NF_TILE] = {0};
    NF_UNROLL
    for (int i = 0; writes(op) && i < NF_TILE / per_word; i++)
        words[i] = per_word == 1 ? bits_of_float(v[i]) : pack(type, v[2 * i], v[2 * i + 1]);
#if NF_PTX
    if (writes(op) && is_warp_together()) {
        write_traded_packets(NF_TILE / per_word / 4, cursor, words);
        cursor.valid = 0;
    }
#endif
    NF_UNROLL
    for (int i = 0; i < NF_TILE / per_word; i += 4) {
        if (i * per_word < cursor.valid && writes(op))
            store_words(cursor.base + 4 * i, 4, words + i);
        else if (i * per_word < cursor.valid)
            load_words(cursor.base + 4 * i, 4, words + i);
    }
    NF_UNROLL
    for (int i = 0; !writes(op) && i < NF_TILE; i++)
        t[i] = per_word == 1 ? float_of_bits(words[i]) : unpack(type, words[i / 2], i % 2);
    compute(arithmetic_of(op, type), NF_TILE, v, a, t);
}

NF_FN void repeated_step(int op, int access, int type, nf_cursor cursor, float a, float *v)
{
    float t[NF_VEC];
    fetch(access, type, cursor, 0, t);
    NF_UNROLL
    for (int j = 0; j < NF_VECTORS; j++)
        compute(op, NF_VEC, v + j * NF_VEC, a, t);
}

/* Any other step number `index` of a compiled chain, whose `code` is a constant. Unless `held` is
 * null, the operand has been read into it. */
NF_FN void compiled_step(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                         int index, nf_u32 code, int tensor, const nf_held *held, bool dry,
                         nf_slots *slots, float *v)
{
    const int op = NF_CODE_OP(code);
    const float a = launch->steps[index].a, b = launch->steps[index].b;
    if (NF_CODE_ACCESS(code) == NF_ACCESS_SLOT) {
        float t[NF_TILE] = {0};
        use_slot(op, NF_TILE, slots->tiles[NF_CODE_NUMBER(code)], v, t);
        compute(op, NF_TILE, v, a, t);
    } else if (NF_VEC == 1 && NF_CODE_ACCESS(code) == NF_ACCESS_PACKETS) {
        packets_step(op, NF_CODE_TYPE(code), cursor_for(launch, buffers, op, tensor, place, dry), a,
                     v);
    } else if (held) {
        NF_UNROLL
        for (int j = 0; j < NF_VECTORS; j++)
            compute(op, NF_VEC, v + j * NF_VEC, a, held->t);
    } else {
        nf_cursor cursor = cursor_for(launch, buffers, op, tensor, place, dry);
        follow_jumps(launch, NF_CODE_ACCESS(code), tensor, place, &cursor);
        if (code & NF_CODE_REPEATS)
            repeated_step(op, NF_CODE_ACCESS(code), NF_CODE_TYPE(code), cursor, a, v);
        else
            whole_tile(op, NF_CODE_ACCESS(code), type_of_step(launch, index, code), cursor, a, b,
                       v);
    }
}
