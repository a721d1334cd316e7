/* The tiles that a block takes, and the ring of stages in which their lines wait. */

enum {
    MULTIPLIERS = NF_MULTIPLY_WARPS * NF_WARP / WARPGROUP,
    GROUP_WARPS = WARPGROUP / NF_WARP,
    BAND_ROWS = 2048, /* tiles go down a band first, so that those in flight share lines in L2 */
    BARRIERS_AT = NF_STAGED_BYTES + NF_MULTIPLY_WARPS * NF_STRIP_BYTES,
};

/* A stage has a barrier for each. Only f32 lines become SPLIT. */
enum stage_state { FULL, SPLIT, EMPTY, STAGE_STATES };

/* Gives the first row and column of a tile, or false after the last. */
template <int ROWS>
NF_FN bool find_tile(const nf_multiply_arguments &a, int tile, int *row, int *column)
{
    const int down = (a.x.count + ROWS - 1) / ROWS, band = BAND_ROWS / ROWS;
    const int across = (a.weight.count + NF_TILE_COLUMNS - 1) / NF_TILE_COLUMNS;
    if (tile >= down * across)
        return false;
    const int top = tile / (band * across) * band, inside = tile % (band * across);
    const int height = min(band, down - top);
    *row = (top + inside % height) * ROWS;
    *column = inside / height * NF_TILE_COLUMNS;
    return true;
}

/* A thread's position in the ring. */
template <int ROWS> struct ring_of {
    static constexpr int STAGE_BYTES = (ROWS + NF_TILE_COLUMNS) * NF_TILE_LINE_BYTES;
    static constexpr int STAGES = NF_STAGED_BYTES / STAGE_BYTES;
    static_assert(STAGE_STATES * STAGES * sizeof(nf_u64) <= NF_BARRIER_BYTES);

    nf_u32 start, stage, parity;

    __device__ nf_u32 barrier(stage_state state) const
    {
        return start + BARRIERS_AT + (state * STAGES + stage) * sizeof(nf_u64);
    }
    __device__ void await(stage_state state) const
    {
        barrier_wait(barrier(state), parity ^ (state == EMPTY));
    }
    /* For the whole warp. */
    __device__ void arrive(stage_state state) const
    {
        if (is_elected())
            barrier_arrive(barrier(state));
    }
    __device__ nf_u32 x_lines() const
    {
        return start + stage * STAGE_BYTES;
    }
    __device__ nf_u32 weight_lines() const
    {
        return x_lines() + ROWS * NF_TILE_LINE_BYTES;
    }
    __device__ void advance()
    {
        stage = stage + 1 == STAGES ? 0 : stage + 1;
        parity ^= stage == 0;
    }

    /* One thread has the copy engine fill the stage with a line of either factor, or both. */
    __device__ void fill(const nf_multiply_arguments &a, int line, int row, int column,
                         bool has_x = true, bool has_weight = true) const
    {
        const int rows = has_x * ROWS + has_weight * NF_TILE_COLUMNS;
        barrier_expect(barrier(FULL), rows * NF_TILE_LINE_BYTES);
        if (has_x)
            copy_lines(x_lines(), &a.x_map, line, row, barrier(FULL));
        if (has_weight)
            copy_lines(weight_lines(), &a.weight_map, line, column, barrier(FULL));
    }
};
