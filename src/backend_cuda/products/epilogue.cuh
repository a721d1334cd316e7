/* The common pointwise steps, applied to sums in registers. A thread has a *quad* of adjacent
 * columns in each of ROWS rows. */

enum { QUAD = NF_VEC };

/* Where a thread's quads start, and how many rows and columns are left from there. */
struct quad_place {
    int row, column, rows, columns;
};

NF_FN char *address_in(nf_matrix matrix, int row, int column)
{
    return global<char>(matrix.address) + row * matrix.row_stride + column * matrix.stride;
}

/* Loads or stores the quads of a matrix whose type is a constant. */
template <int ROWS, bool STORE, int TYPE>
NF_FN void move_typed(nf_matrix matrix, quad_place at, float *v)
{
    char *row = address_in(matrix, at.row, at.column);
    if (matrix.vectors && at.columns >= QUAD) {
        NF_UNROLL
        for (int i = 0; i < ROWS; i++, row += matrix.row_stride) {
            if (STORE)
                store_vector(TYPE, row, i < at.rows, v + i * QUAD);
            else
                load_vector(TYPE, row, i < at.rows, v + i * QUAD);
        }
        return;
    }
    /* Registers can't be indexed at run time, so the columns rotate through the first. */
    NF_NO_UNROLL
    for (int j = 0; j < QUAD; j++) {
        NF_UNROLL
        for (int i = 0; i < ROWS; i++) {
            float *quad = v + i * QUAD, first = quad[0];
            char *value = row + i * matrix.row_stride + j * matrix.stride;
            const bool inside = i < at.rows && j < at.columns;
            if (inside && STORE)
                store_value(TYPE, value, first);
            else if (inside)
                first = load_value(TYPE, value);
            quad[0] = quad[1], quad[1] = quad[2], quad[2] = quad[3], quad[3] = first;
        }
    }
}

template <int ROWS, bool STORE> NF_FN void move_quads(nf_matrix matrix, quad_place at, float *v)
{
    if (matrix.type == NF_TYPE_F32)
        move_typed<ROWS, STORE, NF_TYPE_F32>(matrix, at, v);
    else if (matrix.type == NF_TYPE_BF16)
        move_typed<ROWS, STORE, NF_TYPE_BF16>(matrix, at, v);
    else
        move_typed<ROWS, STORE, NF_TYPE_F16>(matrix, at, v);
}

/* Applies the steps and writes y. */
template <int ROWS> NF_FN void finish(const nf_fused_epilogue &epilogue, quad_place at, float *v)
{
#define NF_CASE(ID, name)                                                                          \
    case NF_OP_##ID:                                                                               \
        NF_UNROLL                                                                                  \
        for (int i = 0; i < ROWS * QUAD; i++)                                                      \
            v[i] = op_##name(v[i], step.a, t[i]);                                                  \
        break;

    NF_NO_UNROLL
    for (int index = 0; index < epilogue.step_count; index++) {
        const nf_fused_step step = epilogue.steps[index];
        float t[ROWS * QUAD];
        NF_UNROLL
        for (int i = 0; i < ROWS * QUAD; i++)
            t[i] = step.b;
        if (step.operand.address != 0)
            move_quads<ROWS, false>(step.operand, at, t);
        switch (step.op) {
            NF_FUSED_OPS(NF_CASE)
        }
    }
#undef NF_CASE
    move_quads<ROWS, true>(epilogue.y, at, v);
}
