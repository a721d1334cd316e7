/* x times the transposed weight on the tensor cores.
 *
 * A block stays on its multiprocessor and takes tiles in turn. One thread copies each step's lines
 * into a ring of stages; two warpgroups each multiply half of the tile's rows, 64 at a time.
 */

enum {
    MULTIPLIERS = NF_MULTIPLY_WARPS * NF_WARP / WARPGROUP,
    BAND_ROWS = 2048, /* tiles go down a band first, so that those in flight share lines in L2 */
};

/* The loading warpgroup gives up its registers: 24 + 2 * 240 is within 512. */
static constexpr int LOADER_REGISTERS = 24, MULTIPLIER_REGISTERS = 240;

template <int FACTORS, int ROWS> struct multiplier {
    static constexpr int SLABS = ROWS / MULTIPLIERS / MMA_ROWS;
    static constexpr int STAGE_BYTES = (ROWS + NF_TILE_COLUMNS) * NF_TILE_LINE_BYTES;
    static constexpr int STAGES = NF_STAGED_BYTES / STAGE_BYTES;

    /* A thread's position in the ring. */
    struct ring {
        nf_u32 start;
        nf_u64 *full, *empty;
        nf_u32 stage, parity;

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
    };

    /* Gives the first row and column of a tile, or false after the last. */
    NF_FN bool find_tile(const nf_multiply_arguments &a, int tile, int *row, int *column)
    {
        const int down = (a.m + ROWS - 1) / ROWS, band = BAND_ROWS / ROWS;
        const int across = (a.n + NF_TILE_COLUMNS - 1) / NF_TILE_COLUMNS;
        if (tile >= down * across)
            return false;
        const int top = tile / (band * across) * band, inside = tile % (band * across);
        const int height = min(band, down - top);
        *row = (top + inside % height) * ROWS;
        *column = inside / height * NF_TILE_COLUMNS;
        return true;
    }

    NF_FN void load_tiles(const nf_multiply_arguments &a, ring r)
    {
        int row, column;
        for (int tile = blockIdx.x; find_tile(a, tile, &row, &column); tile += gridDim.x) {
            for (int line = a.first_line; line < a.end_line; line++, r.advance()) {
                barrier_wait(&r.empty[r.stage], r.parity ^ 1);
                barrier_expect(&r.full[r.stage], STAGE_BYTES);
                copy_lines(r.x_lines(), &a.x, line, row, &r.full[r.stage]);
                copy_lines(r.weight_lines(), &a.weight, line, column, &r.full[r.stage]);
            }
        }
    }

    /* Slices 0 and 1 of parts are high and 2 and 3 are low. The small products go first. */
    NF_FN void start_line(float (&d)[MMA_SUMS], nf_u32 x, nf_u32 weight)
    {
        const bool parts = FACTORS == NF_FACTORS_PARTS;
        mma_begin();
        NF_UNROLL
        for (int i = 0; i < 4; i++)
            mma<FACTORS>(d, describe_slice(x, i), describe_slice(weight, parts ? i ^ 2 : i), i > 0);
        NF_UNROLL
        for (int i = 0; parts && i < 2; i++)
            mma<FACTORS>(d, describe_slice(x, i), describe_slice(weight, i), true);
        mma_commit();
    }

    /* The tensor core truncates as it adds, so it sums only one line, and ordinary additions keep
     * the total. The warpgroups take turns, so that one adds while the other multiplies. */
    NF_FN void sum_lines(int lines, int group, ring &r, float (&total)[SLABS][MMA_SUMS])
    {
        float d[MMA_SUMS];
        for (int line = 0; line < lines; line++, r.advance()) {
            barrier_wait(&r.full[r.stage], r.parity);
            NF_UNROLL
            for (int slab = 0; slab < SLABS; slab++) {
                const int row = (group * SLABS + slab) * MMA_ROWS;
                await_turn(group);
                start_line(d, r.x_lines() + row * NF_TILE_LINE_BYTES, r.weight_lines());
                pass_turn(group);
                mma_wait(d);
                if (slab == SLABS - 1 && threadIdx.x % NF_WARP == 0)
                    barrier_arrive(&r.empty[r.stage]);
                NF_UNROLL
                for (int i = 0; i < MMA_SUMS; i++)
                    total[slab][i] += d[i];
                pin(total[slab]);
            }
        }
    }

    /* A warp has two strips of each slab. The loop stays rolled, to keep the code small. */
    NF_FN void write_strips(const nf_multiply_arguments &a, int row, int left, float *staging,
                            const float (&total)[SLABS][MMA_SUMS])
    {
        NF_NO_UNROLL
        for (int strip = 0; strip < 2 * SLABS; strip++) {
            const int top = row + strip / 2 * MMA_ROWS + strip % 2 * NF_STRIP_ROWS;
            if (top >= a.m)
                return;
            __syncwarp();
            NF_UNROLL
            for (int i = 0; i < 2 * SLABS; i++) {
                if (i == strip)
                    stage_strip(total[i / 2], i % 2, staging);
            }
            __syncwarp();
            write_strip<FACTORS == NF_FACTORS_PARTS>(a, top, left, staging);
        }
    }

    NF_FN void multiply_tiles(const nf_multiply_arguments &a, ring r, int warp, float *staging)
    {
        const int warps = WARPGROUP / NF_WARP, group = warp / warps;
        const int first_row = group * SLABS * MMA_ROWS + warp % warps * (MMA_ROWS / warps);
        if (group == 1)
            pass_turn(group);
        int row, column;
        for (int tile = blockIdx.x; find_tile(a, tile, &row, &column); tile += gridDim.x) {
            float total[SLABS][MMA_SUMS] = {};
            sum_lines(a.end_line - a.first_line, group, r, total);
            write_strips(a, row + first_row, column, staging, total);
        }
    }

    NF_FN void run(const nf_multiply_arguments &a)
    {
        extern __shared__ char staged[];
        __shared__ nf_u64 full[STAGES], empty[STAGES];
        if (threadIdx.x < STAGES) {
            barrier_init(&full[threadIdx.x], 1);
            barrier_init(&empty[threadIdx.x], NF_MULTIPLY_WARPS);
        }
        __syncthreads();

        const nf_u32 start =
            (shared_address(staged) + NF_SWIZZLE_BYTES - 1) & ~(NF_SWIZZLE_BYTES - 1u);
        const ring r = {start, full, empty, 0, 0};
        /* The shuffle tells the compiler that a warp's descriptors are uniform. */
        const int warp = __shfl_sync(whole_warp, threadIdx.x / NF_WARP, 0);
        if (warp >= NF_MULTIPLY_WARPS) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
            if (threadIdx.x == MULTIPLIERS * WARPGROUP)
                load_tiles(a, r);
        } else {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MULTIPLIER_REGISTERS));
            char *strips = staged + (start - shared_address(staged)) + NF_STAGED_BYTES;
            multiply_tiles(a, r, warp, (float *)(strips + warp * NF_STRIP_BYTES));
        }
    }
};
