/* Splits f32 lines on their way to the tensor cores. The loading warpgroup splits the weight's in
 * their stage, and each multiplying warp its own rows of x in registers.
 *
 * Chunks c and c + 4 of a line become chunk c of its high parts and chunk c of its low ones. A word
 * of parts is made from the same word of both. That reorders k, alike in both factors, so that no
 * value passes between threads.
 */

enum { PART_CHUNKS = NF_TILE_LINE_BYTES / CHUNK_BYTES / 2, CHUNK_WORDS = CHUNK_BYTES / 4 };

/* The inverse of a row's unit. A row past the end reads as the last one. */
NF_FN float scale_of(const nf_rows &rows, int row)
{
    const float unit = __ldg(&global<nf_row_note>(rows.notes)[min(row, rows.count - 1)].unit);
    return float_of_bits(2 * bits_of_float(1.0f) - bits_of_float(unit));
}

/* Splits one row's line, TOGETHER chunks of parts at a time. `line` is where its chunk 0 lies. */
template <int TOGETHER> NF_FN void split_in_place(nf_u32 line, float scale)
{
    NF_UNROLL
    for (int first = 0; first < PART_CHUNKS; first += TOGETHER) {
        float v[TOGETHER][2][CHUNK_WORDS];
        NF_UNROLL
        for (int c = 0; c < TOGETHER; c++) {
            load_chunk(line ^ (first + c) * CHUNK_BYTES, v[c][0]);
            load_chunk(line ^ (first + c + PART_CHUNKS) * CHUNK_BYTES, v[c][1]);
        }
        NF_UNROLL
        for (int c = 0; c < TOGETHER; c++) {
            nf_u32 high[CHUNK_WORDS], low[CHUNK_WORDS];
            NF_UNROLL
            for (int i = 0; i < CHUNK_WORDS; i++)
                split_pair(v[c][0][i], v[c][1][i], scale, &high[i], &low[i]);
            store_chunk(line ^ (first + c) * CHUNK_BYTES, high);
            store_chunk(line ^ (first + c + PART_CHUNKS) * CHUNK_BYTES, low);
        }
    }
}

/* For rows that the copy engine can't take: a warp starts to copy its share of a tile's `count`. */
NF_FN void gather_lines(nf_u32 to, const nf_rows &rows, int k, int line, int top, int count,
                        int warp)
{
    const int lane = threadIdx.x % NF_WARP, position = line * NF_LINE_SPLIT + lane;
    const int share = count / GROUP_WARPS, first = top + warp * share;
    const int present = position < k ? rows.count - first : 0;
    nf_u64 from = rows.address + first * rows.row_bytes + position * sizeof(float);
    to += chunk_offset(warp * share, lane / CHUNK_WORDS) + lane % CHUNK_WORDS * sizeof(float);
    NF_NO_UNROLL
    for (int row = 0; row < share; row += SWIZZLE_ROWS, to += NF_SWIZZLE_BYTES) {
        NF_UNROLL
        for (int i = 0; i < SWIZZLE_ROWS; i++, from += rows.row_bytes)
            copy_word(to ^ chunk_offset(i, 0), from, row + i < present);
    }
}

/* The loading warpgroup. If it GATHERS, at least one factor is not mapped. */
template <int ROWS, bool GATHERS> struct splitting_loader {
    using ring = ring_of<ROWS>;

    /* Lines on their way, beside the one being split and the one being multiplied. */
    static constexpr int AHEAD = ring::STAGES - 2;

    /* The next line to fetch, which is negative after the last tile. */
    ring next;
    int tile, row, column, line;

    __device__ void enter(const nf_multiply_arguments &a, int index)
    {
        tile = index;
        line = find_tile<ROWS>(a, tile, &row, &column) ? a.first_line : -1;
    }

    /* Starting a copy holds a warp up, so they take turns at it. */
    __device__ void fetch(const nf_multiply_arguments &a, int warp)
    {
        if (line >= 0) {
            const bool maps_x = !GATHERS || a.x.is_mapped;
            const bool maps_weight = !GATHERS || a.weight.is_mapped;
            const bool leads = line % GROUP_WARPS == warp;
            if (GATHERS || leads)
                next.await(EMPTY);
            if (leads && is_elected())
                next.fill(a, line, row, column, maps_x, maps_weight);
            if (!maps_x)
                gather_lines(next.x_lines(), a.x, a.k, line, row, ROWS, warp);
            if (!maps_weight)
                gather_lines(next.weight_lines(), a.weight, a.k, line, column, NF_TILE_COLUMNS,
                             warp);
            next.advance();
            if (++line == a.end_line)
                enter(a, tile + gridDim.x);
        }
        if (GATHERS)
            end_word_group();
    }

    /* A thread splits one row of the weight, which its own warp has gathered if any has. */
    NF_FN void run(const nf_multiply_arguments &a, ring r, int warp)
    {
        splitting_loader ahead = {r};
        ahead.enter(a, blockIdx.x);
        NF_NO_UNROLL
        for (int i = 0; i < AHEAD; i++)
            ahead.fetch(a, warp);

        const int own = threadIdx.x % WARPGROUP;
        int top, left;
        for (int index = blockIdx.x; find_tile<ROWS>(a, index, &top, &left); index += gridDim.x) {
            const float scale = scale_of(a.weight, left + own);
            for (int i = a.first_line; i < a.end_line; i++, r.advance()) {
                if (GATHERS)
                    await_word_groups_but<AHEAD - 1>();
                r.await(FULL);
                __syncwarp();
                split_in_place<ROWS == WARPGROUP ? PART_CHUNKS : 2>(
                    r.weight_lines() + chunk_offset(own, 0), scale);
                publish_stores();
                __syncwarp();
                r.arrive(SPLIT);
                ahead.fetch(a, warp);
            }
        }
    }
};

/* A lane's share of one line of a warp's 16 rows of x. */
struct held_line {
    float v[PART_CHUNKS][4];
    nf_u32 high[2 * PART_CHUNKS], low[2 * PART_CHUNKS];

    /* What a lane adds to the address of the warp's first row. */
    NF_FN nf_u32 lane_offset()
    {
        const int lane = threadIdx.x % NF_WARP;
        return chunk_offset(lane % 16, lane / 16 * PART_CHUNKS);
    }

    __device__ void load(nf_u32 from)
    {
        NF_UNROLL
        for (int c = 0; c < PART_CHUNKS; c++)
            load_across_lanes(from ^ c * CHUNK_BYTES, v[c]);
    }

    __device__ void split(const float (&scales)[2])
    {
        NF_UNROLL
        for (int i = 0; i < 2 * PART_CHUNKS; i++) {
            split_pair(v[i / 2][i % 2], v[i / 2][i % 2 + 2], scales[i % 2], &high[i], &low[i]);
            asm volatile("" : "+r"(high[i]), "+r"(low[i])::"memory");
        }
    }

    /* The same products as `start_line` has for parts. */
    __device__ void start(float (&d)[MMA_SUMS], nf_u32 weight) const
    {
        mma_begin();
        NF_UNROLL
        for (int i = 0; i < 4; i++)
            mma_held(d, (i < 2 ? high : low) + i % 2 * 4, describe_slice(weight, i ^ 2), i > 0);
        NF_UNROLL
        for (int i = 0; i < 2; i++)
            mma_held(d, high + i * 4, describe_slice(weight, i), true);
        mma_commit();
    }
};

/* A multiplying warp, whose rows start at `inside` in the tile that starts at `top`. It adds a
 * slab's sums while it waits for the next slab of x. */
template <int ROWS, int SLABS>
NF_FN void sum_f32_lines(const nf_multiply_arguments &a, int group, int top, int inside,
                         ring_of<ROWS> &r, float (&total)[SLABS][MMA_SUMS])
{
    float d[MMA_SUMS] = {}, scales[SLABS][2];
    NF_UNROLL
    for (int i = 0; i < 2 * SLABS; i++) {
        const int row = i / 2 * MMA_ROWS + i % 2 * NF_STRIP_ROWS + threadIdx.x % NF_WARP / 4;
        scales[i / 2][i % 2] = scale_of(a.x, top + inside + row);
    }
    const nf_u32 offset = inside * NF_TILE_LINE_BYTES + held_line::lane_offset();
    for (int line = a.first_line; line < a.end_line; line++, r.advance()) {
        r.await(SPLIT);
        NF_UNROLL
        for (int slab = 0; slab < SLABS; slab++) {
            held_line x;
            x.load(r.x_lines() + offset + slab * MMA_ROWS * NF_TILE_LINE_BYTES);
            add_sums(total[(slab + SLABS - 1) % SLABS], d);
            x.split(scales[slab]);
            await_turn(group);
            x.start(d, r.weight_lines());
            pass_turn(group);
            mma_wait(d);
            if (slab == SLABS - 1)
                r.arrive(EMPTY);
        }
    }
    add_sums(total[SLABS - 1], d);
}
