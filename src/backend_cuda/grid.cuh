/* LayerNorm of rows so long that a row, the weight and the bias don't fit L2 together. One launch
 * holds them across the whole chip.
 *
 * A thread has the same four tiles of every row. Their weights stay in its registers, and a third
 * of their biases there or in shared memory; L2 keeps the rest. x passes through a ring of tiles in
 * shared memory, filled by bulk copies. The ring has room for a row and a half, so the next row is
 * measured before this one is finished, and its records travel meanwhile. The sums are those of the
 * split pass, in the same order.
 *
 * That needs all blocks to run at once. A cooperative launch would wait for it without end, even
 * behind a kernel that is waiting for our result. So this is a plain launch whose blocks count
 * themselves, and if some are missing those that run share out all the parts by tickets.
 */

struct grid : stage<4, NF_MODE_GIVEN, NF_STAT_MOMENTS, 1, NF_WITH(LOAD, VECTOR, F32)> {
    enum { X, WEIGHT, BIAS, Y };
    static constexpr int ring_tiles = 6, row_vectors = NF_GRID_TILES * NF_VECTORS;
    /* One line of shared memory, a vector for each thread, is for merging records. */
    static constexpr int lines = NF_GRID_SHARED_BYTES / (NF_PIPE_THREADS * 16) - 1;
    static constexpr int biases_in_registers = 1; /* more would spill */
    static constexpr int biases_on_chip = biases_in_registers + lines - ring_tiles * NF_VECTORS;

    /* Up to about a millisecond, in which short kernels of other streams can end. */
    static constexpr nf_u32 arrival_polls = 1024;

    const nf_pipe_launch *pipe;
    float4 *shared;
    float4 weights[row_vectors], biases[biases_in_registers];

    NF_FN float4 *line(int index)
    {
        return shared + (1 + index) * NF_PIPE_THREADS + threadIdx.x;
    }

    /* Tiles are numbered through all rows. */
    NF_FN float4 *in_ring(nf_u32 tile, int j)
    {
        return line(tile % ring_tiles * NF_VECTORS + j);
    }

    NF_FN float4 *shared_bias(int k)
    {
        return line(lines - biases_on_chip + k);
    }

    NF_FN nf_cursor cursor(int tensor, nf_u32 tile)
    {
        const nf_launch *launch = &pipe->measure;
        const nf_u32 round = tile % NF_GRID_TILES;
        const nf_u32 item =
            (block * launch->shape.rows.own_tiles + round) * NF_PIPE_THREADS + threadIdx.x;
        nf_place place = place_in_rows(launch, 1, tile / NF_GRID_TILES, item);
        place.valid = round < launch->shape.rows.own_tiles ? place.valid : 0;
        return cursor_of(launch, nullptr, tensor, &place);
    }

    NF_FN float4 read(nf_cursor from, int j)
    {
        return j < from.valid ? *(const float4 *)(from.base + j * from.delta) : float4{};
    }

    /* A warp's vector j is one run of bytes, which lane j takes care of. */
    struct piece {
        const char *start;
        nf_u32 bytes;
    };

    NF_FN piece piece_of(nf_u32 tile)
    {
        const nf_cursor x = cursor(X, tile);
        const nf_u32 lane = threadIdx.x % NF_WARP;
        piece own = {x.base - 16 * lane + lane * x.delta, 0};
        NF_UNROLL
        for (int j = 0; j < NF_VECTORS; j++) {
            const nf_u32 inside = __ballot_sync(whole_warp, j < x.valid);
            own.bytes = lane == j ? 16 * popcount(inside) : own.bytes;
        }
        return own;
    }

    /* Counts the bytes that the warp's copies still owe. */
    NF_FN nf_u32 barrier()
    {
        __shared__ nf_u64 barriers[NF_PIPE_THREADS / NF_WARP];
        return (nf_u32)__cvta_generic_to_shared(barriers + threadIdx.x / NF_WARP);
    }

    /* A copy by each thread would be simpler, but with a cache hint CUDA 13.0 can compile that to
     * an illegal instruction. */
    NF_FN void start_copy(nf_u32 tile)
    {
        const piece own = piece_of(tile);
        const nf_u32 lane = threadIdx.x % NF_WARP;
        /* The copy writes through the async proxy what the warp has read through the generic. */
        asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
        __syncwarp();
        if (own.bytes != 0)
            asm volatile("mbarrier.expect_tx.shared::cta.b64 [%3], %2;\n"
                         "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                         ".L2::cache_hint [%0], [%1], %2, [%3], %4;"
                         :
                         : "r"((nf_u32)__cvta_generic_to_shared(in_ring(tile, lane) - lane)),
                           "l"(own.start), "r"(own.bytes), "r"(barrier()), "l"(policy)
                         : "memory");
    }

    NF_FN void wait_for_copies(nf_u32 phase)
    {
        __syncwarp();
        if (threadIdx.x % NF_WARP == 0)
            asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier()) : "memory");
        for (nf_u32 done = 0; !done;)
            asm volatile("{ .reg .pred p;\n"
                         "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
                         "selp.u32 %0, 1, 0, p; }"
                         : "=r"(done)
                         : "r"(barrier()), "r"(phase % 2)
                         : "memory");
    }

    NF_FN void hold_operands()
    {
        NF_UNROLL
        for (int k = 0; k < row_vectors; k++) {
            weights[k] = read(cursor(WEIGHT, k / NF_VECTORS), k % NF_VECTORS);
            if (k < biases_in_registers)
                biases[k] = read(cursor(BIAS, k / NF_VECTORS), k % NF_VECTORS);
            else if (k < biases_on_chip)
                *shared_bias(k) = read(cursor(BIAS, k / NF_VECTORS), k % NF_VECTORS);
        }
    }

    /* Writes the record of this block's part of the row. */
    NF_FN void measure(nf_u32 row)
    {
        nf_record own = empty_record(NF_FAMILY_MOMENTS);
        NF_NO_UNROLL
        for (nf_u32 tile = row * NF_GRID_TILES; tile < (row + 1) * NF_GRID_TILES; tile++) {
            const int valid = cursor(X, tile).valid;
            float4 v[NF_VECTORS];
            NF_UNROLL
            for (int j = 0; j < NF_VECTORS; j++)
                v[j] = *in_ring(tile, j);
            nf_record record;
            team_records(nullptr, 1, NF_STAT_MOMENTS, false, false, &v[0].x, valid,
                         (float)(valid * 4), &record);
            if (valid > 0)
                own = merge_moments(own, record);
        }
        __syncthreads();
        own = merge_across_team(NF_FAMILY_MOMENTS, NF_PIPE_THREADS, threadIdx.x, own,
                                (float *)shared);
        const nf_place place = place_of_group(&pipe->measure, row);
        if (threadIdx.x == 0)
            store_record(record_address(&pipe->measure, nullptr, &place, block), own);
    }

    /* Every block merges the row's records for itself. */
    NF_FN nf_affine settle(nf_u32 row)
    {
        const nf_launch *launch = (const nf_launch *)pipe->merge;
        const nf_place place = place_of_group(launch, row);
        merge_group(launch, nullptr, NF_FAMILY_MOMENTS, &place,
                    threadIdx.x < launch->shape.rows.team, threadIdx.x, (float *)shared);
        const nf_record record = *(const nf_record *)shared;
        if (block == 0 && threadIdx.x == 0)
            write_group_outputs(launch, nullptr, NF_STAT_MOMENTS, &place, record);
        return affine_of(NF_STAT_MOMENTS, record, launch->eps);
    }

    NF_FN float finish(float x, nf_affine by, float weight, float bias)
    {
        return fma(x - by.shift, by.scale, by.offset) * weight + bias;
    }

    NF_FN float4 finish(float4 x, nf_affine by, float4 w, float4 b)
    {
        return {finish(x.x, by, w.x, b.x), finish(x.y, by, w.y, b.y), finish(x.z, by, w.z, b.z),
                finish(x.w, by, w.w, b.w)};
    }

    /* Finishes one of the row's tiles, and gives its room in the ring to a later one. */
    NF_FN void apply(nf_u32 row, int round, nf_affine by)
    {
        const nf_u32 tile = row * NF_GRID_TILES + round;
        const nf_cursor y = cursor(Y, tile);
        float4 v[NF_VECTORS];
        NF_UNROLL
        for (int j = 0, k = round * NF_VECTORS; j < NF_VECTORS; j++, k++)
            v[j] = k < biases_in_registers ? biases[k % biases_in_registers]
                   : k < biases_on_chip    ? *shared_bias(k)
                                           : read(cursor(BIAS, tile), j);
        NF_UNROLL
        for (int j = 0; j < NF_VECTORS; j++)
            v[j] = finish(*in_ring(tile, j), by, weights[round * NF_VECTORS + j], v[j]);
        start_copy(tile + ring_tiles);
        NF_UNROLL
        for (int j = 0; j < NF_VECTORS; j++)
            store_vector(NF_TYPE_F32, y.base + j * y.delta, j < y.valid, &v[j].x);
    }

    NF_FN void start_copies(nf_u32 first, nf_u32 end)
    {
        NF_NO_UNROLL
        for (nf_u32 tile = first; tile < end; tile++)
            start_copy(tile);
    }

    /* The first row's tiles are in the ring. */
    NF_FN void run_together()
    {
        constexpr int early = 2 * NF_GRID_TILES - ring_tiles; /* make room for the next row */
        start_copies(NF_GRID_TILES, ring_tiles);
        /* The operands arrive while the first records travel. */
        measure(0);
        hold_operands();
        NF_NO_UNROLL
        for (nf_u32 row = 0; row < pipe->units; row++) {
            __syncthreads();
            const nf_affine by = settle(row);
            NF_UNROLL
            for (int round = 0; round < early; round++)
                apply(row, round, by);
            if (row + 1 < pipe->units) {
                wait_for_copies(row + 1);
                measure(row + 1);
            }
            NF_UNROLL
            for (int round = early; round < NF_GRID_TILES; round++)
                apply(row, round, by);
        }
    }

    /* Two counters lie where other pipes keep merged records. Both count down from the mark. */
    enum counter { ARRIVALS, TICKETS };

    NF_FN nf_i64 address_of_counter(counter which)
    {
        return pipe->apply.of.groups.records_offset + which * (nf_i64)sizeof(nf_u32);
    }

    /* These three give the counter's old value. They are PTX because CUDA 13.0's compiler never
     * finishes this kernel with atomicSub and atomicCAS in it. */
    NF_FN nf_u32 count_down(counter which)
    {
        nf_u32 old;
        asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], -1;"
                     : "=r"(old)
                     : "l"(address_of_counter(which))
                     : "memory");
        return old;
    }

    NF_FN nf_u32 load_counter(counter which)
    {
        nf_u32 old;
        asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];"
                     : "=r"(old)
                     : "l"(address_of_counter(which))
                     : "memory");
        return old;
    }

    NF_FN nf_u32 compare_and_swap(counter which, nf_u32 expected, nf_u32 wanted)
    {
        nf_u32 old;
        asm volatile("atom.relaxed.gpu.global.cas.b32 %0, [%1], %2, %3;"
                     : "=r"(old)
                     : "l"(address_of_counter(which)), "r"(expected), "r"(wanted)
                     : "memory");
        return old;
    }

    /* Every block gets the same answer, even one that starts after the others have left: a block
     * that has waited long enough swaps an incomplete count for one that can never be complete. */
    NF_FN bool all_blocks_have_started()
    {
        const nf_u32 complete = unwritten - gridDim.x, abandoned = unwritten / 2;
        nf_u32 seen = complete;
        if (threadIdx.x == 0) {
            seen = load_counter(ARRIVALS);
            NF_NO_UNROLL
            for (nf_u32 polls = 0; seen > complete && polls < NF_MAX_POLLS; polls++)
                seen = polls < arrival_polls ? load_counter(ARRIVALS)
                                             : compare_and_swap(ARRIVALS, seen, abandoned);
        }
        return __syncthreads_and(seen == complete);
    }

    NF_FN nf_u32 take_ticket()
    {
        __shared__ nf_u32 ticket;
        __syncthreads();
        if (threadIdx.x == 0)
            ticket = unwritten - count_down(TICKETS);
        __syncthreads();
        return ticket;
    }

    /* Finishes a part of the row with operands from memory. */
    NF_FN void apply_part(nf_u32 row, nf_affine by)
    {
        NF_NO_UNROLL
        for (nf_u32 tile = row * NF_GRID_TILES; tile < (row + 1) * NF_GRID_TILES; tile++) {
            const nf_cursor weight = cursor(WEIGHT, tile), bias = cursor(BIAS, tile);
            const nf_cursor y = cursor(Y, tile);
            float4 v[NF_VECTORS];
            NF_UNROLL
            for (int j = 0; j < NF_VECTORS; j++)
                v[j] = finish(*in_ring(tile, j), by, read(weight, j), read(bias, j));
            NF_UNROLL
            for (int j = 0; j < NF_VECTORS; j++)
                store_vector(NF_TYPE_F32, y.base + j * y.delta, j < y.valid, &v[j].x);
        }
    }

    /* There is a ticket to measure each part, and after all those one to apply each. So a block
     * waits only for blocks that hold a ticket, and one block alone can finish the pass. */
    NF_FN void run_by_tickets()
    {
        const nf_u32 parts = pipe->units * gridDim.x;
        NF_NO_UNROLL
        for (nf_u32 phase = 1, ticket; (ticket = take_ticket()) < 2 * parts; phase++) {
            const nf_u32 row = ticket % parts / gridDim.x;
            block = ticket % gridDim.x;
            start_copies(row * NF_GRID_TILES, (row + 1) * NF_GRID_TILES);
            wait_for_copies(phase);
            if (ticket < parts)
                measure(row);
            else
                apply_part(row, settle(row));
        }
    }

    NF_FN void run()
    {
        block = blockIdx.x;
        policy = cache_policy(true);
        if (threadIdx.x % NF_WARP == 0)
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" : : "r"(barrier()) : "memory");
        /* The blocks are counted while the first tiles travel, and before anything is written. */
        if (threadIdx.x == 0) {
            ::wait_for_last_launch();
            count_down(ARRIVALS);
        }
        start_copies(0, NF_GRID_TILES);
        const bool together = all_blocks_have_started();
        wait_for_copies(0);
        if (together)
            run_together();
        else
            run_by_tickets();
    }
};

extern "C" __global__ void __launch_bounds__(NF_PIPE_THREADS, NF_GRID_BLOCKS)
    nf_grid_layer_norm_f32(const __grid_constant__ nf_pipe_launch pipe)
{
    /* Bulk copies are slower to a ring that starts within a line. */
    extern __shared__ __align__(128) float4 aligned_shared[];
    grid kernel;
    kernel.pipe = &pipe;
    kernel.shared = aligned_shared;
    kernel.run();
}
