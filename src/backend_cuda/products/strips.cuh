/* From a warp's sums to y, a strip at a time. They pass through shared memory, so that a lane gets
 * a quad of each row and the warp writes whole rows. */

enum { STRIP_VALUES = NF_STRIP_ROWS * QUAD }; /* of a lane */

/* Where a sum lies in a warp's staging area. The rows of half a warp go to different banks. */
NF_FN int staged_index(int row, int column)
{
    return row * NF_TILE_COLUMNS + (column ^ row % 4 * 8);
}

/* Stages the first or second strip of a warp's sums, which lie as `mma` leaves them. */
NF_FN void stage_strip(const float (&d)[MMA_SUMS], int h, float *staging)
{
    const int lane = threadIdx.x % NF_WARP;
    NF_UNROLL
    for (int j = 0; j < NF_TILE_COLUMNS / 8; j++)
        *(float2 *)&staging[staged_index(lane / 4, 8 * j + lane % 4 * 2)] =
            make_float2(d[4 * j + 2 * h], d[4 * j + 2 * h + 1]);
}

/* A row past the end reads as the last one. */
template <int COUNT> NF_FN void read_notes(const nf_rows &rows, int first, nf_row_note *notes)
{
    NF_UNROLL
    for (int i = 0; i < COUNT; i++) {
        const float4 note = __ldg(global<float4>(rows.notes) + min(first + i, rows.count - 1));
        notes[i] = {note.x, note.y, note.z, note.w};
    }
}

NF_FN bool is_trusted(float sum, nf_row_note x, nf_row_note weight)
{
    const float need = x.need + weight.need;
    return (need <= (x.surplus + weight.surplus) * x.solid * weight.solid * COVER) |
           (need * x.unit * weight.unit <= fabsf(sum));
}

/* Records which patches of the strip are in doubt, and says whether this lane's is. */
NF_FN bool judge(const nf_multiply_arguments &a, quad_place at, const float *v,
                 const nf_row_note *x, const nf_row_note *weight)
{
    bool doubted = false;
    NF_UNROLL
    for (int i = 0; i < STRIP_VALUES; i++)
        doubted |= (i / QUAD < at.rows) & (i % QUAD < at.columns) &
                   !is_trusted(v[i], x[i / QUAD], weight[i % QUAD]);
    doubted |= __shfl_xor_sync(whole_warp, doubted, 1);
    const nf_u32 doubts = __ballot_sync(whole_warp, doubted);
    const int across = (a.weight.count + NF_TILE_COLUMNS - 1) / NF_TILE_COLUMNS;
    const int strip = at.row / NF_STRIP_ROWS * across + at.column / NF_TILE_COLUMNS;
    if (threadIdx.x % NF_WARP == 0)
        global<nf_u32>(a.doubts)[strip] = doubts;
    return doubted;
}

/* A patch in doubt stays unwritten: y may be an operand that its repair will read. */
template <bool SCALED>
NF_FN void write_strip(const nf_multiply_arguments &a, int top, int left, const float *staging)
{
    const int inside = threadIdx.x % NF_WARP * QUAD;
    quad_place at = {top, left + inside, a.x.count - top, a.weight.count - left - inside};
    float v[STRIP_VALUES];
    NF_UNROLL
    for (int i = 0; i < NF_STRIP_ROWS; i++)
        load_vector(NF_TYPE_F32, (char *)&staging[staged_index(i, inside)], true, v + i * QUAD);

    nf_row_note x[NF_STRIP_ROWS], weight[QUAD];
    if (SCALED) {
        read_notes<NF_STRIP_ROWS>(a.x, at.row, x);
        read_notes<QUAD>(a.weight, at.column, weight);
        NF_UNROLL
        for (int i = 0; i < STRIP_VALUES; i++)
            v[i] = v[i] * x[i / QUAD].unit * weight[i % QUAD].unit;
    }
    if (a.first_line > 0) {
        float earlier[STRIP_VALUES] = {};
        move_typed<NF_STRIP_ROWS, false, NF_TYPE_F32>(a.earlier, at, earlier);
        NF_UNROLL
        for (int i = 0; i < STRIP_VALUES; i++)
            v[i] += earlier[i];
    }
    if (SCALED && a.doubts != 0 && judge(a, at, v, x, weight))
        at.rows = 0;
    finish<NF_STRIP_ROWS>(a.epilogue, at, v);
}
