/* An interpreter's operation on a whole tile, or its derivative. To stay small it has only
 * the common ones written out. The others share a loop that works on the tile's first values, and
 * then rotates the tile. */

#define NF_COMMON_OPS(X) X(ADD) X(MUL) X(ROUND_BF16) X(RELU) X(STORE)

enum { NF_AT_ONCE = 4 };

NF_FN void rotate_values(float *v)
{
    float head[NF_AT_ONCE];
    NF_UNROLL
    for (int i = 0; i < NF_AT_ONCE; i++)
        head[i] = v[i];
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        v[i] = i + NF_AT_ONCE < NF_VALUES ? v[i + NF_AT_ONCE] : head[i % NF_AT_ONCE];
}

NF_FN void compute_tile(int op, float *v, float a, float *t)
{
#define NF_CASE(ID)                                                                                \
    case NF_OP_##ID:                                                                               \
        compute(NF_OP_##ID, NF_VALUES, v, a, t);                                                   \
        return;
    switch (op) {
        NF_COMMON_OPS(NF_CASE)
    default:
        break;
    }
#undef NF_CASE
    NF_NO_UNROLL
    for (int done = 0; done < NF_VALUES; done += NF_AT_ONCE) {
        compute(op, NF_AT_ONCE, v, a, t);
        rotate_values(v);
        rotate_values(t);
    }
}

NF_FN void derive_tile(int op, float *g, float *v, float a, float *t)
{
#define NF_CASE(ID)                                                                                \
    case NF_OP_##ID:                                                                               \
        derive(NF_OP_##ID, NF_VALUES, g, v, a, t);                                                 \
        return;
    switch (op) {
        NF_COMMON_OPS(NF_CASE)
    default:
        break;
    }
#undef NF_CASE
    NF_NO_UNROLL
    for (int done = 0; done < NF_VALUES; done += NF_AT_ONCE) {
        derive(op, NF_AT_ONCE, g, v, a, t);
        rotate_values(g);
        rotate_values(v);
        rotate_values(t);
    }
}
