/* The interpreter: one step applied to a tile in registers.
 *
 * Registers can't be indexed at run time, so each case is written out for the whole tile. To keep
 * the kernels small only the common steps get that. The others share a loop that works on the
 * tile's first quarter and then rotates the tile.
 */

enum {
    NF_VECTORS = NF_VECTORS_PER_TILE(NF_VEC),
    NF_TILE = NF_VECTORS * NF_VEC,
    NF_QUARTER = NF_TILE / 4
};

/* A tile's vectors in one tensor. */
typedef struct nf_cursor {
    nf_pointer base;
    nf_i64 delta, stride; /* bytes between vectors, and between the values of one */
    int valid;
} nf_cursor;

NF_FN nf_cursor cursor_of(const nf_launch *launch, const nf_buffers *buffers, int tensor,
                          const nf_place *place)
{
    nf_cursor cursor;
    cursor.base = address_of(launch, buffers, tensor, place);
    cursor.delta = launch->tensors[tensor].delta;
    cursor.stride = launch->tensors[tensor].stride[NF_AT_R1] / NF_VEC;
    cursor.valid = place->valid;
    return cursor;
}

NF_FN bool is_broadcast(int access)
{
    return access == NF_ACCESS_SCALAR || access == NF_ACCESS_UNIFORM;
}

/* The operands of vector j. */
NF_FN void fetch(int access, int type, nf_cursor from, int j, float *t)
{
    const nf_pointer start = from.base + j * from.delta;
    const bool inside = j < from.valid;
    if (NF_VEC > 1 && access == NF_ACCESS_STRIDED) {
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            t[i] = inside ? load_value(type, start + i * from.stride) : 0.0f;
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
    } else {
        store_vector(type, start, j < to.valid, v);
    }
}

/* A step written out for the whole tile. The first three arguments must be constants. */
NF_FN void whole_tile(int op, int access, int type, nf_cursor cursor, float a, float b, float *v)
{
    const bool once = access == NF_ACCESS_REPEATED || access == NF_ACCESS_UNIFORM;
    float t[NF_VEC];
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++)
        t[i] = b;
    NF_UNROLL
    for (int j = 0; j < NF_VECTORS; j++) {
        if (op == NF_OP_STORE)
            put(access, type, cursor, j, v + j * NF_VEC);
        else if (access != NF_ACCESS_NONE && (j == 0 || !once))
            fetch(access, type, cursor, j, t);
        compute(op, NF_VEC, v + j * NF_VEC, a, t);
    }
}

/* Any step at all, a quarter of the tile at a time. */
NF_FN void by_quarters(int op, int access, int type, nf_cursor cursor, float a, float b, float *v)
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
            if (op == NF_OP_STORE)
                put(NF_ACCESS_STRIDED, type, cursor, first + j, head + j * NF_VEC);
            else if (access != NF_ACCESS_NONE)
                fetch(access, type, cursor, first + j, t + j * NF_VEC);
        }
        compute(op, NF_QUARTER, head, a, t);
        NF_UNROLL
        for (int i = 0; i < NF_TILE - NF_QUARTER; i++)
            v[i] = v[i + NF_QUARTER];
        NF_UNROLL
        for (int i = 0; i < NF_QUARTER; i++)
            v[NF_TILE - NF_QUARTER + i] = head[i];
    }
}

NF_FN void whole_tile_of_any_type(int op, int access, int type, nf_cursor cursor, float a, float *v)
{
    if (type == NF_TYPE_BF16)
        whole_tile(op, access, NF_TYPE_BF16, cursor, a, 0.0f, v);
    else if (type == NF_TYPE_F32)
        whole_tile(op, access, NF_TYPE_F32, cursor, a, 0.0f, v);
    else
        whole_tile(op, access, NF_TYPE_F16, cursor, a, 0.0f, v);
}

/* Runs the step if it is one of the common ones with a tensor. */
NF_FN bool common_tensor_step(int op, int access, int type, nf_cursor cursor, float a, float *v)
{
    const bool vectors = NF_VEC == 1 || access == NF_ACCESS_VECTOR || access == NF_ACCESS_REPEATED;
    const bool scalars = NF_VEC > 1 && is_broadcast(access);
    if (vectors && op == NF_OP_LOAD)
        whole_tile_of_any_type(NF_OP_LOAD, NF_ACCESS_VECTOR, type, cursor, a, v);
    else if (vectors && op == NF_OP_STORE)
        whole_tile_of_any_type(NF_OP_STORE, NF_ACCESS_VECTOR, type, cursor, a, v);
    else if (vectors && op == NF_OP_MUL)
        whole_tile_of_any_type(NF_OP_MUL, NF_ACCESS_VECTOR, type, cursor, a, v);
    else if (vectors && op == NF_OP_ADD)
        whole_tile_of_any_type(NF_OP_ADD, NF_ACCESS_VECTOR, type, cursor, a, v);
    else if (vectors && op == NF_OP_MUL_OFFSET)
        whole_tile_of_any_type(NF_OP_MUL_OFFSET, NF_ACCESS_VECTOR, type, cursor, a, v);
    else if (scalars && op == NF_OP_MUL)
        whole_tile_of_any_type(NF_OP_MUL, NF_ACCESS_SCALAR, type, cursor, a, v);
    else if (scalars && op == NF_OP_ADD)
        whole_tile_of_any_type(NF_OP_ADD, NF_ACCESS_SCALAR, type, cursor, a, v);
    else
        return false;
    return true;
}

/* Runs the step if it is one of the common ones without a tensor. */
NF_FN bool common_plain_step(int op, nf_cursor none, float a, float b, float *v)
{
#define NF_CASE(ID)                                                                                \
    case NF_OP_##ID:                                                                               \
        whole_tile(NF_OP_##ID, NF_ACCESS_NONE, NF_TYPE_F32, none, a, b, v);                        \
        return true;

    switch (op) {
        NF_CASE(RELU)
        NF_CASE(SILU)
        NF_CASE(GELU)
        NF_CASE(ADD)
        NF_CASE(MUL)
        NF_CASE(ROUND_BF16)
        NF_CASE(ROUND_F16)
    default:
        return op == NF_OP_STORE; /* the rounding of an f32 store, which is nothing */
    }
#undef NF_CASE
}

/* Runs steps [first, end), whose first tensor is *tensor. In a `dry` run stores only round. */
NF_FN void interpret(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                     int first, int end, int *tensor, bool dry, float *v)
{
    bool stored = false; /* a store takes two turns: it writes, and then it rounds */
    NF_NO_UNROLL
    for (int index = first; index < end;) {
        const nf_launch_step step = launch->steps[index];
        const int type = NF_CODE_TYPE(step.code);
        int op = NF_CODE_OP(step.code), access = NF_CODE_ACCESS(step.code);
        if (op == NF_OP_STORE && (stored || dry)) {
            op = rounding_of(type);
            access = NF_ACCESS_NONE;
            ++*tensor;
        }
        stored =
            op == NF_OP_STORE && access != NF_ACCESS_NONE && index + 1 < (int)launch->step_count;

        nf_cursor cursor = {0};
        bool done;
        if (access != NF_ACCESS_NONE) {
            cursor = cursor_of(launch, buffers, *tensor, place);
            done = !NF_COMPACT && common_tensor_step(op, access, type, cursor, step.a, v);
            *tensor += !stored;
        } else {
            done =
                NF_COMPACT ? op == NF_OP_STORE : common_plain_step(op, cursor, step.a, step.b, v);
        }
        if (!done)
            by_quarters(op, access, type, cursor, step.a, step.b, v);
        index += !stored;
    }
}

/* One step of a compiled chain, whose `code` is a constant; 0 is no step. */
NF_FN void compiled_step(const nf_launch *launch, const nf_buffers *buffers, const nf_place *place,
                         nf_u32 code, int *index, int *tensor, bool dry, float *v)
{
    if (code == 0)
        return;
    const int op = NF_CODE_OP(code), access = NF_CODE_ACCESS(code), type = NF_CODE_TYPE(code);
    const float a = launch->steps[*index].a, b = launch->steps[*index].b;
    const nf_cursor cursor = cursor_of(launch, buffers, *tensor, place);
    if (op != NF_OP_STORE || !dry)
        whole_tile(op, access, type, cursor, a, b, v);
    if (op == NF_OP_STORE)
        whole_tile(rounding_of(type), NF_ACCESS_NONE, type, cursor, a, b, v);
    ++*index;
    *tensor += access != NF_ACCESS_NONE;
}
