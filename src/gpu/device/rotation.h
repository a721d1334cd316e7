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
NF_FN int table_row(const nf_rotation *r, int j)
{
    if (r->positions.code == 0)
        return 0;
    const nf_pointer at = r->positions.cursor.base + j * r->positions.cursor.delta;
    const nf_i64 row = NF_CODE_TYPE(r->positions.code) == NF_TYPE_I32
                           ? *(NF_GLOBAL const int *)at
                           : *(NF_GLOBAL const nf_i64 *)at;
    return row >= 0 && row < (int)r->cos.rows ? (int)row : -1;
}

/* The cursor has gone along the table as far as vector j has along its row. */
NF_FN nf_pointer entry_at(const nf_rotation *r, nf_table table, int j, int row, int pair)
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
            const int row = table_row(r, j);
            cosine = row < 0
                         ? NAN
                         : load_value(NF_CODE_TYPE(r->cos.code), entry_at(r, r->cos, j, row, pair));
            sine = row < 0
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
 * The pairs are a whole number of vectors. */

/* The entries for vector j, which is at `position`. */
NF_FN void load_entries(const nf_rotation *r, nf_table table, int j, int position, int row,
                        bool inside, float *t)
{
    const int pair = r->in_halves ? position - (position < r->pairs ? 0 : r->pairs) : position / 2;
    float entries[NF_VEC];
    load_vector(NF_CODE_TYPE(table.code), entry_at(r, table, j, row, pair & -NF_VEC),
                inside && row >= 0, entries);
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++)
        t[i] = r->in_halves    ? entries[i]
               : pair % NF_VEC ? entries[(i + NF_VEC) / 2]
                               : entries[i / 2];
}

/* The sign that value i of the vector at `position` gives its partner. */
NF_FN float sign_at(const nf_rotation *r, int position, int i)
{
    return (r->in_halves ? position < r->pairs : i % 2 == 0) ? -r->sign : r->sign;
}

NF_FN void find_partners(const nf_rotation *r, int j, int position, NF_SHARED const float *shared,
                         const float *v, float *partners)
{
    if (r->in_halves) {
        read_shared_vector(shared + r->row + j * r->row_step + position +
                               (position < r->pairs ? r->pairs : -r->pairs),
                           partners);
        return;
    }
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++)
        partners[i] = v[i ^ (NF_VEC > 1)];
}

/* Whether all of a tile's vectors have the same entries, as those of several heads do. */
NF_FN bool shares_entries(const nf_rotation *r)
{
    return is_read_once(NF_CODE_ACCESS(r->cos.code)) && is_read_once(NF_CODE_ACCESS(r->sin.code)) &&
           (r->positions.code == 0 || is_read_once(NF_CODE_ACCESS(r->positions.code)));
}

NF_BETWEEN_BARRIERS void turn_vectors(const nf_rotation *r, int vectors,
                                      NF_SHARED const float *shared, float *v)
{
    float cosines[NF_VECTORS][NF_VEC] = {{0}}, sines[NF_VECTORS][NF_VEC] = {{0}};
    NF_UNROLL
    for (int j = 0; j < vectors; j++) {
        const int position = r->position + j * r->position_step;
        const bool inside = j < r->valid && position < 2 * r->pairs;
        if (r->cos.code && (j == 0 || !shares_entries(r))) {
            const int row = inside ? table_row(r, j) : 0;
            load_entries(r, r->cos, j, position, row, inside, cosines[j]);
            load_entries(r, r->sin, j, position, row, inside, sines[j]);
            NF_UNROLL
            for (int i = 0; i < NF_VEC; i++)
                sines[j][i] *= row < 0 ? NAN : sign_at(r, position, i);
        }
    }
    NF_UNROLL
    for (int j = 0; j < vectors; j++) {
        const int position = r->position + j * r->position_step, from = shares_entries(r) ? 0 : j;
        if (j >= r->valid || position >= 2 * r->pairs)
            continue;
        float partners[NF_VEC], *own = v + j * NF_VEC;
        find_partners(r, j, position, shared, own, partners);
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            own[i] = turn(r->cos.code, own[i], partners[i], cosines[from][i],
                          r->cos.code ? sines[from][i] : sign_at(r, position, i));
    }
}

/* Whether a compiled rotation after steps with these codes can go by whole vectors. */
NF_FN bool turns_in_vectors(nf_u32 cosines, nf_u32 sines)
{
    const bool are_whole = NF_CODE_ACCESS(cosines) <= NF_ACCESS_REPEATED &&
                           NF_CODE_ACCESS(sines) <= NF_ACCESS_REPEATED;
    return NF_VEC > 1 && (!is_argument(sines) || are_whole);
}

/* Shared memory must be free, and is so again after one more barrier. For a statistic that is no
 * rotation this only meets the barriers. */
NF_FN void rotate_tile(const nf_rotation *r, int statistic, bool in_vectors, nf_u32 team,
                       int vectors, NF_SHARED float *shared, float *v)
{
    const bool rotates = NF_STAT_ROTATES(statistic);
    if (!in_vectors || statistic == NF_STAT_ROTATE_HALVES) {
        if (rotates)
            share_tile(r, vectors, v, shared);
        team_barrier(team);
    }
    if (in_vectors) {
        turn_vectors(r, vectors, shared, v);
        return;
    }
    if (rotates)
        turn_shared_pairs(r, shared);
    team_barrier(team);
    if (rotates)
        take_tile_back(r, vectors, shared, v);
}
