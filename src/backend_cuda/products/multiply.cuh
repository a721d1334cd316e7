/* x times the transposed weight on the tensor cores.
 *
 * A block stays on its multiprocessor and takes tiles in turn. One thread copies each step's lines
 * into a ring of stages; two warpgroups each multiply half of the tile's rows, 64 at a time. They
 * take turns, so that one adds while the other multiplies.
 */

template <int FACTORS, int ROWS> struct multiplier {
    using ring = ring_of<ROWS>;
    static constexpr bool SPLITS = FACTORS == NF_FACTORS_F32;
    static constexpr int SLABS = ROWS / MULTIPLIERS / MMA_ROWS;

    /* The loading warpgroup gives the others the registers that it can spare. */
    static constexpr int STARTING_REGISTERS = 168;
    static constexpr int LOADER_REGISTERS = !SPLITS ? 24 : SLABS == 1 ? 88 : 40;
    static constexpr int MULTIPLIER_REGISTERS =
        STARTING_REGISTERS + (STARTING_REGISTERS - LOADER_REGISTERS) / MULTIPLIERS;

    NF_FN void load_tiles(const nf_multiply_arguments &a, ring r)
    {
        int row, column;
        for (int tile = blockIdx.x; find_tile<ROWS>(a, tile, &row, &column); tile += gridDim.x) {
            for (int line = a.first_line; line < a.end_line; line++, r.advance()) {
                r.await(EMPTY);
                r.fill(a, line, row, column);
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

    NF_FN void sum_lines(int lines, int group, ring &r, float (&total)[SLABS][MMA_SUMS])
    {
        float d[MMA_SUMS];
        for (int line = 0; line < lines; line++, r.advance()) {
            r.await(FULL);
            NF_UNROLL
            for (int slab = 0; slab < SLABS; slab++) {
                const int row = (group * SLABS + slab) * MMA_ROWS;
                await_turn(group);
                start_line(d, r.x_lines() + row * NF_TILE_LINE_BYTES, r.weight_lines());
                pass_turn(group);
                mma_wait(d);
                if (slab == SLABS - 1)
                    r.arrive(EMPTY);
                add_sums(total[slab], d);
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
            if (top >= a.x.count)
                return;
            __syncwarp();
            NF_UNROLL
            for (int i = 0; i < 2 * SLABS; i++) {
                if (i == strip)
                    stage_strip(total[i / 2], i % 2, staging);
            }
            __syncwarp();
            write_strip<SPLITS || FACTORS == NF_FACTORS_PARTS>(a, top, left, staging);
        }
    }

    NF_FN void multiply_tiles(const nf_multiply_arguments &a, ring r, int warp, float *staging)
    {
        const int group = warp / GROUP_WARPS;
        const int first_row =
            group * SLABS * MMA_ROWS + warp % GROUP_WARPS * (MMA_ROWS / GROUP_WARPS);
        if (group == 1)
            pass_turn(group);
        int row, column;
        for (int tile = blockIdx.x; find_tile<ROWS>(a, tile, &row, &column); tile += gridDim.x) {
            float total[SLABS][MMA_SUMS] = {};
            if constexpr (SPLITS)
                sum_f32_lines(a, group, row, first_row, r, total);
            else
                sum_lines(a.end_line - a.first_line, group, r, total);
            write_strips(a, row + first_row, column, staging, total);
        }
    }

    NF_FN void run(const nf_multiply_arguments &a)
    {
        extern __shared__ char staged[];
        const nf_u32 aligned =
            (shared_address(staged) + NF_SWIZZLE_BYTES - 1) & ~(NF_SWIZZLE_BYTES - 1u);
        /* The shuffles tell the compiler that these are uniform, and not to compute them anew. */
        const nf_u32 start = __shfl_sync(whole_warp, aligned, 0);
        const int warp = __shfl_sync(whole_warp, threadIdx.x / NF_WARP, 0);
        if (threadIdx.x < ring::STAGES) {
            const ring own = {start, threadIdx.x};
            barrier_init(own.barrier(FULL), 1);
            barrier_init(own.barrier(SPLIT), GROUP_WARPS);
            barrier_init(own.barrier(EMPTY), NF_MULTIPLY_WARPS);
        }
        __syncthreads();

        const ring r = {start, 0, 0};
        if (warp >= NF_MULTIPLY_WARPS) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
            if (SPLITS && a.x.is_mapped && a.weight.is_mapped)
                splitting_loader<ROWS, false>::run(a, r, warp - NF_MULTIPLY_WARPS);
            else if (SPLITS)
                splitting_loader<ROWS, true>::run(a, r, warp - NF_MULTIPLY_WARPS);
            else if (threadIdx.x == MULTIPLIERS * WARPGROUP)
                load_tiles(a, r);
        } else {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MULTIPLIER_REGISTERS));
            char *strips = staged + (start - shared_address(staged)) + NF_STAGED_BYTES;
            multiply_tiles(a, r, warp, (float *)(strips + warp * NF_STRIP_BYTES));
        }
    }
};
