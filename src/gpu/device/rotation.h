/* Rotations (core/pass.h), forward and backward. A block holds whole rows, and the two values of a
 * pair meet in shared memory, which has room for every thread's tile. */

/* An argument of a rotation. `code` is 0 if it is absent. */
typedef struct nf_table {
    nf_u32 code;
    nf_cursor cursor;
    float rows, pitch;
} nf_table;

typedef struct nf_rotation {
    bool in_halves;
    int pairs;
    float sign; /* of the angle */
    int valid;
    int position, position_step; /* in its row, of the first vector and from each to the next */
    int row, row_step;           /* likewise, where the vector's row lies in shared memory */
    nf_table positions, cos, sin;
} nf_rotation;

NF_FN bool is_argument(nf_u32 code)
{
    return NF_CODE_OP(code) == NF_OP_ARGUMENT;
}

/* The tables' row for vector j, or -1 if its position is out of range. */
NF_FN float table_row(const nf_rotation *r, int j)
{
    if (r->positions.code == 0)
        return 0.0f;
    const nf_pointer at = r->positions.cursor.base + j * r->positions.cursor.delta;
    const nf_i64 row = NF_CODE_TYPE(r->positions.code) == NF_TYPE_I32
                           ? *(NF_GLOBAL const int *)at
                           : *(NF_GLOBAL const nf_i64 *)at;
    return row >= 0 && row < (int)r->cos.rows ? (float)(int)row : -1.0f;
}

/* The cursor has gone along the table as far as vector j has along its row. */
NF_FN nf_pointer entry_at(const nf_rotation *r, nf_table table, int j, float row, int pair)
{
    const nf_cursor from = table.cursor;
    const nf_pointer first =
        from.base + j * from.delta + (pair - r->position - j * r->position_step) * from.stride;
    return r->positions.code ? element_at(NF_CODE_TYPE(table.code), first, row, table.pitch)
                             : first;
}

/* Both values of a pair take this, with opposite signs. */
NF_FN float turn(bool has_tables, float own, float partner, float cosine, float signed_sine)
{
    return has_tables ? fma(own, cosine, partner * signed_sine) : partner * signed_sine;
}

NF_BETWEEN_BARRIERS void share_tile(const nf_rotation *r, int vectors, const float *v,
                                    NF_SHARED float *shared)
{
    NF_UNROLL
    for (int j = 0; j < vectors; j++) {
        NF_SHARED float *own = shared + r->row + r->position + j * (r->row_step + r->position_step);
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i += 4) {
            const float *from = v + j * NF_VEC + i;
#if NF_VEC > 1
            const float4 four = {from[0], from[1], from[2], from[3]};
            if (j < r->valid)
                *(NF_SHARED float4 *)(own + i) = four;
#else
            if (j < r->valid)
                *own = *from;
#endif
        }
    }
}

NF_FN void read_shared_vector(NF_SHARED const float *from, float *v)
{
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i += 4) {
#if NF_VEC > 1
        const float4 four = *(NF_SHARED const float4 *)(from + i);
        v[i] = four.x, v[i + 1] = four.y, v[i + 2] = four.z, v[i + 3] = four.w;
#else
        *v = *from;
#endif
    }
}

/* Any rotation ----------------------------------------------------------------------------------
 * The thread that has a pair's first value turns both in shared memory. */

NF_BETWEEN_BARRIERS void turn_shared_pairs(const nf_rotation *r, NF_SHARED float *shared)
{
    NF_NO_UNROLL
    for (int n = 0; n < r->valid * NF_VEC; n++) {
        const int j = n / NF_VEC, position = r->position + j * r->position_step + n % NF_VEC;
        const int pair = r->in_halves ? position : position / 2;
        if (pair >= r->pairs || (!r->in_halves && position % 2))
            continue;
        float cosine = 0.0f, sine = 1.0f;
        if (r->cos.code) {
            const float row = table_row(r, j);
            cosine = row < 0.0f
                         ? NAN
                         : load_value(NF_CODE_TYPE(r->cos.code), entry_at(r, r->cos, j, row, pair));
            sine = row < 0.0f
                       ? NAN
                       : load_value(NF_CODE_TYPE(r->sin.code), entry_at(r, r->sin, j, row, pair));
        }
        NF_SHARED float *first = shared + r->row + j * r->row_step + position;
        NF_SHARED float *second = first + (r->in_halves ? r->pairs : 1);
        const float a = *first, b = *second;
        *first = turn(r->cos.code, a, b, cosine, -r->sign * sine);
        *second = turn(r->cos.code, b, a, cosine, r->sign * sine);
    }
}

NF_BETWEEN_BARRIERS void take_tile_back(const nf_rotation *r, int vectors,
                                        NF_SHARED const float *shared, float *v)
{
    NF_UNROLL
    for (int j = 0; j < vectors; j++) {
        if (j < r->valid)
            read_shared_vector(shared + r->row + r->position + j * (r->row_step + r->position_step),
                               v + j * NF_VEC);
    }
}

/* Whole vectors ---------------------------------------------------------------------------------
 * Tables whose access is VECTOR have a whole number of vectors. */

/* The entries for vector j, which is at `position`. */
NF_FN void load_entries(const nf_rotation *r, nf_table table, int j, int position, float row,
                        bool inside, float *t)
{
    const int pair = r->in_halves ? position - (position < r->pairs ? 0 : r->pairs) : position / 2;
    float entries[NF_VEC];
    load_vector(NF_CODE_TYPE(table.code), entry_at(r, table, j, row, pair & -NF_VEC),
                inside && row >= 0.0f, entries);
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++)
        t[i] = r->in_halves    ? entries[i]
               : pair % NF_VEC ? entries[(i + NF_VEC) / 2]
                               : entries[i / 2];
}

NF_FN void find_partners(const nf_rotation *r, int j, int position, NF_SHARED const float *shared,
                         const float *v, float *partners)
{
    NF_SHARED const float *row = shared + r->row + j * r->row_step;
    if (!r->in_halves) {
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            partners[i] = i % 2 ? v[i ^ (NF_VEC > 1)] : -v[i ^ (NF_VEC > 1)];
    } else if (r->cos.code || r->pairs % NF_VEC == 0) {
        const bool is_first = position < r->pairs;
        read_shared_vector(row + position + (is_first ? r->pairs : -r->pairs), partners);
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            partners[i] *= is_first ? -1.0f : 1.0f;
    } else {
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            partners[i] = position + i < r->pairs ? -row[position + i + r->pairs]
                                                  : row[position + i - r->pairs];
    }
}

NF_BETWEEN_BARRIERS void turn_vectors(const nf_rotation *r, int vectors,
                                      NF_SHARED const float *shared, float *v)
{
    float cosines[NF_VECTORS][NF_VEC] = {{0}}, sines[NF_VECTORS][NF_VEC] = {{0}};
    bool is_lost[NF_VECTORS] = {false};
    NF_UNROLL
    for (int j = 0; j < vectors && r->cos.code; j++) {
        const int position = r->position + j * r->position_step;
        const bool inside = j < r->valid && position < 2 * r->pairs;
        const float row = inside ? table_row(r, j) : 0.0f;
        load_entries(r, r->cos, j, position, row, inside, cosines[j]);
        load_entries(r, r->sin, j, position, row, inside, sines[j]);
        is_lost[j] = row < 0.0f;
    }
    NF_UNROLL
    for (int j = 0; j < vectors; j++) {
        const int position = r->position + j * r->position_step;
        if (j >= r->valid || position >= 2 * r->pairs)
            continue;
        float partners[NF_VEC];
        find_partners(r, j, position, shared, v + j * NF_VEC, partners);
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++) {
            const float sine = r->cos.code ? sines[j][i] : 1.0f;
            v[j * NF_VEC + i] = turn(r->cos.code, v[j * NF_VEC + i], partners[i],
                                     is_lost[j] ? NAN : cosines[j][i], r->sign * sine);
        }
    }
}

/* Whether a compiled rotation after steps with these codes can go by whole vectors. */
NF_FN bool turns_in_vectors(nf_u32 cosines, nf_u32 sines)
{
    return NF_VEC > 1 && (!is_argument(sines) || (NF_CODE_ACCESS(cosines) == NF_ACCESS_VECTOR &&
                                                  NF_CODE_ACCESS(sines) == NF_ACCESS_VECTOR));
}

/* Shared memory must be free, and is so again after one more barrier. For a statistic that is no
 * rotation this only meets the barriers. */
NF_FN void rotate_tile(const nf_rotation *r, int statistic, bool in_vectors, int vectors,
                       NF_SHARED float *shared, float *v)
{
    const bool rotates = NF_STAT_ROTATES(statistic);
    if (!in_vectors || statistic == NF_STAT_ROTATE_HALVES) {
        if (rotates)
            share_tile(r, vectors, v, shared);
        block_barrier();
    }
    if (in_vectors) {
        turn_vectors(r, vectors, shared, v);
        return;
    }
    if (rotates)
        turn_shared_pairs(r, shared);
    block_barrier();
    if (rotates)
        take_tile_back(r, vectors, shared, v);
}
