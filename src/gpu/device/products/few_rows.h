/* A Linear with too few outputs for tiles, whose speed is that of reading the weight.
 *
 * A block has one or a few rows of x and NF_STRIP rows of the weight. Its threads take pieces along
 * k in turn, straight from memory, and then add up their sums through shared memory.
 */

enum { NF_MAX_ROW_SUMS = NF_FEW_ROWS * NF_STRIP };

/* Fetches a piece of each of `count` rows. Rows past the `last` repeat it. */
NF_FN void fetch_rows(const nf_launch_factor *factor, nf_pointer start, nf_u32 last, int count,
                      int left, nf_u32 *words)
{
    nf_pointer from[NF_STRIP];
    int lefts[NF_STRIP];
    NF_UNROLL
    for (int i = 0; i < count; i++) {
        from[i] = start + min((nf_u32)i, last) * factor->row;
        lefts[i] = left;
    }
    fetch_pieces(factor, count, from, lefts, words);
}

NF_FN void sum_rows(const nf_product_launch *launch, const nf_buffers *buffers, nf_u32 sample,
                    nf_u32 channel, int rows, float *totals)
{
    const nf_pointer x_start =
        buffer_at(buffers, NF_BUFFER_X, launch->x.offset + sample * launch->x.row);
    const nf_pointer weight_start =
        buffer_at(buffers, NF_BUFFER_WEIGHT, launch->weight.offset + channel * launch->weight.row);
    float sums[NF_MAX_ROW_SUMS];
    NF_UNROLL
    for (int i = 0; i < rows * NF_STRIP; i++)
        totals[i] = sums[i] = 0.0f;
    nf_u32 step = 0;
    NF_NO_UNROLL
    for (nf_u32 depth = thread_index() * NF_PIECE; depth < launch->in_channels;
         depth += block_size() * NF_PIECE) {
        const int left = (int)(launch->in_channels - depth);
        nf_u32 x[NF_FEW_ROWS * NF_PIECE], weight[NF_STRIP * NF_PIECE];
        fetch_rows(&launch->weight, weight_start + depth * launch->weight.depth,
                   launch->channels - 1 - channel, NF_STRIP, left, weight);
        fetch_rows(&launch->x, x_start + depth * launch->x.depth, launch->samples - 1 - sample,
                   rows, left, x);
        unpack_pieces(&launch->weight, NF_STRIP, weight);
        unpack_pieces(&launch->x, rows, x);
        NF_UNROLL
        for (int i = 0; i < rows * NF_STRIP; i++) {
            NF_UNROLL
            for (int j = 0; j < NF_PIECE; j++)
                sums[i] = fma(float_of_bits(x[i / NF_STRIP * NF_PIECE + j]),
                              float_of_bits(weight[i % NF_STRIP * NF_PIECE + j]), sums[i]);
        }
        if (++step % (NF_RUN_TERMS / NF_PIECE) == 0)
            end_run(rows * NF_STRIP, totals, sums);
    }
    NF_UNROLL
    for (int i = 0; i < rows * NF_STRIP; i++)
        totals[i] += sums[i];
}

/* Gives thread i the block's total of totals[i]. Each thread has a line of shared memory, padded
 * against bank conflicts. Teams of `count` threads each fold their lines into their first. */
NF_FN float sum_over_block(NF_SHARED float *shared, int count, const float *totals)
{
    const nf_u32 thread = thread_index(), lane = thread % count, line = count + 1;
    NF_UNROLL
    for (int i = 0; i < count; i++)
        shared[thread * line + i] = totals[i];
    block_barrier();
    NF_SHARED float *column = shared + (thread - lane) * line + lane;
    float total = 0.0f;
    NF_UNROLL
    for (int i = 0; i < count; i++)
        total += column[i * line];
    column[0] = total;
    block_barrier();
    for (nf_u32 first = count; thread < (nf_u32)count && first < block_size(); first += count)
        total += column[first * line];
    return total;
}

/* Blocks that run together read the same rows of the weight. */
NF_FN void product_of_rows(const nf_product_launch *launch, const nf_buffers *buffers,
                           NF_SHARED float *shared, int rows)
{
    nf_u32 rest = block_index();
    const nf_u32 sample = take(&rest, launch->parts) * rows, channel = rest * NF_STRIP;
    float totals[NF_MAX_ROW_SUMS];
    sum_rows(launch, buffers, sample, channel, rows, totals);
    float total = sum_over_block(shared, rows * NF_STRIP, totals);

    const nf_u32 row = thread_index() / NF_STRIP;
    const nf_strip one = {{sample + row, channel + thread_index() % NF_STRIP, 0, 0}, 0, 1};
    if (row < (nf_u32)rows && one.at[NF_OUT_SAMPLE] < launch->samples &&
        one.at[NF_OUT_CHANNEL] < launch->channels)
        finish(launch, buffers, &one, 1, &total);
}

NF_FN void one_row(const nf_product_launch *launch, const nf_buffers *buffers,
                   NF_SHARED float *shared)
{
    product_of_rows(launch, buffers, shared, 1);
}

NF_FN void few_rows(const nf_product_launch *launch, const nf_buffers *buffers,
                    NF_SHARED float *shared)
{
    product_of_rows(launch, buffers, shared, NF_FEW_ROWS);
}
