/* The register-tiled product.
 *
 * A block has a square tile: pixels of one phase by output channels of one group. Its terms are the
 * input channels of each tap of that phase, so the zeros that a stride inserts cost nothing. They
 * pass through shared memory a few at a time, while the next ones load.
 *
 * A thread sums NF_STRIP pixels by NF_STRIP channels, both NF_STRIP apart, so that its neighbours
 * write neighbouring outputs. Shared memory is ordered to give it each eight in two wide reads.
 */

enum {
    NF_THREAD_SUMS = NF_STRIP * NF_STRIP,
    NF_LOADED = 8, /* values that a thread loads from a factor at a time */
    NF_PIECES = NF_LOADED / NF_PIECE,
    NF_TOTALS_AT_ONCE = 16, /* that pass through registers together */
    NF_HALF_LINE = NF_SMALL_TILE / 2
};

typedef struct nf_tile {
    nf_u32 pixel, channel; /* the first ones, within the phase and the group */
    nf_u32 group, phase_y, phase_x;
} nf_tile;

/* Blocks that run together read the same part of x. */
NF_FN nf_tile tile_of_block(const nf_product_launch *launch, int size)
{
    nf_u32 rest = block_index();
    nf_tile tile;
    tile.channel = take(&rest, launch->parts) * size;
    tile.phase_x = take(&rest, launch->width.phases);
    tile.phase_y = take(&rest, launch->height.phases);
    tile.group = take(&rest, launch->groups);
    tile.pixel = rest * size;
    return tile;
}

/* A thread's part in loading one factor: a few pieces of one of the tile's rows. */
typedef struct nf_loader {
    nf_u32 row, depth;
    nf_u32 slot; /* of its first value in shared memory */
} nf_loader;

/* Neighbouring threads share a row if its pieces are contiguous, else they take adjacent rows. */
NF_FN nf_loader loader_of(const nf_launch_factor *factor, int size)
{
    const nf_u32 thread = thread_index(), sharing = size / NF_SMALL_TILE;
    nf_loader loader;
    loader.row = factor->vectors ? thread / sharing : thread % size;
    loader.depth = (factor->vectors ? thread % sharing : thread / size) * NF_LOADED;
    const nf_u32 within = loader.row % NF_HALF_LINE;
    loader.slot =
        loader.depth * size + loader.row - within + within % NF_STRIP * 4 + within / NF_STRIP;
    return loader;
}

NF_FN void fetch_row(const nf_launch_factor *factor, nf_pointer start, int left, nf_u32 *words)
{
    nf_pointer from[NF_PIECES];
    int lefts[NF_PIECES];
    NF_UNROLL
    for (int i = 0; i < NF_PIECES; i++) {
        from[i] = start + i * NF_PIECE * factor->depth;
        lefts[i] = left - i * NF_PIECE;
    }
    fetch_pieces(factor, NF_PIECES, from, lefts, words);
}

NF_FN void deposit_row(const nf_launch_factor *factor, int size, nf_u32 *words, NF_SHARED float *to)
{
    unpack_pieces(factor, NF_PIECES, words);
    NF_UNROLL
    for (int i = 0; i < NF_LOADED; i++)
        to[i * size] = float_of_bits(words[i]);
}

/* Where a thread loads from at one tap, and how many input channels are left there. */
typedef struct nf_sources {
    nf_pointer x, weight;
    int x_left, weight_left;
} nf_sources;

/* The taps are those of the phase's first output. Rows past the tensors' ends repeat the last. */
NF_FN nf_sources sources_of(const nf_product_launch *launch, const nf_buffers *buffers, int size,
                            nf_tap down, nf_tap across)
{
    const nf_tile tile = tile_of_block(launch, size);
    const nf_loader of_x = loader_of(&launch->x, size),
                    of_weight = loader_of(&launch->weight, size);
    nf_u32 sample = min(tile.pixel + of_x.row, launch->pixels - 1);
    const int x = across.input + (int)take(&sample, launch->width.pixels);
    const int y = down.input + (int)take(&sample, launch->height.pixels);
    const nf_u32 channel = min(tile.channel + of_weight.row, launch->out_channels.value - 1);
    const bool exists = down.index < launch->height.taps && across.index < launch->width.taps;
    const bool inside = exists && is_inside(&launch->height, y) && is_inside(&launch->width, x);

    nf_sources sources;
    sources.x = buffer_at(buffers, NF_BUFFER_X,
                          launch->x.offset + sample * launch->x.row + tile.group * launch->x.group +
                              of_x.depth * launch->x.depth + y * launch->x.along[0] +
                              x * launch->x.along[1]);
    sources.weight = buffer_at(
        buffers, NF_BUFFER_WEIGHT,
        launch->weight.offset + channel * launch->weight.row + tile.group * launch->weight.group +
            of_weight.depth * launch->weight.depth + down.index * launch->weight.along[0] +
            across.index * launch->weight.along[1]);
    sources.x_left = inside ? (int)(launch->in_channels - of_x.depth) : 0;
    sources.weight_left = exists ? (int)(launch->in_channels - of_weight.depth) : 0;
    return sources;
}

/* A thread's first pixel or first channel in the tile. A warp covers eight of the side that is
 * contiguous in y by four of the other, in the pairs that let shared memory broadcast. */
NF_FN nf_u32 first_of_thread(bool contiguous)
{
    const nf_u32 t = thread_index();
    return contiguous ? (t & 1) + (t >> 1 & 6) + (t >> 7) * NF_SMALL_TILE
                      : (t >> 1 & 1) + (t >> 3 & 6) + (t >> 6 & 1) * NF_SMALL_TILE;
}

NF_FN nf_u32 slot_of_first(nf_u32 first)
{
    return first + first % NF_STRIP * 3;
}

NF_FN void read_strip(NF_SHARED const float *from, float *v)
{
    NF_UNROLL
    for (int i = 0; i < 2; i++) {
        const float4 four = *(NF_SHARED const float4 *)(from + i * NF_HALF_LINE);
        v[4 * i] = four.x, v[4 * i + 1] = four.y, v[4 * i + 2] = four.z, v[4 * i + 3] = four.w;
    }
}

/* Goes to and fro, so that each product shares an operand with the one before. */
NF_FN void multiply(NF_SHARED const float *x, NF_SHARED const float *weight, int size, float *sums)
{
    NF_UNROLL
    for (int depth = 0; depth < NF_TILE_DEPTH(size); depth++) {
        float a[NF_STRIP], b[NF_STRIP];
        read_strip(x + depth * size, a);
        read_strip(weight + depth * size, b);
        NF_UNROLL
        for (int i = 0; i < NF_THREAD_SUMS; i++) {
            const int row = i / NF_STRIP,
                      column = row % 2 ? NF_STRIP - 1 - i % NF_STRIP : i % NF_STRIP;
            sums[row * NF_STRIP + column] = fma(a[row], b[column], sums[row * NF_STRIP + column]);
        }
    }
}

/* The totals are visited so seldom that they are better off in memory than in registers. */
typedef volatile float nf_total;

NF_FN void end_runs(nf_total *totals, float *sums)
{
    NF_UNROLL
    for (int first = 0; first < NF_THREAD_SUMS; first += NF_TOTALS_AT_ONCE) {
        float some[NF_TOTALS_AT_ONCE];
        NF_UNROLL
        for (int i = 0; i < NF_TOTALS_AT_ONCE; i++)
            some[i] = totals[first + i];
        end_run(NF_TOTALS_AT_ONCE, some, sums + first);
        NF_UNROLL
        for (int i = 0; i < NF_TOTALS_AT_ONCE; i++)
            totals[first + i] = some[i];
    }
}

/* Always true. PoCL puts barriers of its own into loops that it knows all threads to run, and then
 * takes minutes over the paths among them, so the work between our barriers depends on this. */
NF_FN bool takes_part(const nf_product_launch *launch)
{
    return !NF_COMPACT || thread_index() < launch->threads;
}

NF_FN nf_u32 taps_from(const nf_launch_axis *axis, nf_tap first)
{
    return (axis->taps - first.index + axis->period - 1) / axis->period;
}

/* How far a thread has come in the tile's terms, and those that it has fetched. */
typedef struct nf_feed {
    nf_tap down, across, leftmost;
    nf_u32 depth;
    nf_sources from;
    nf_u32 x[NF_LOADED], weight[NF_LOADED];
} nf_feed;

NF_FN void fetch_terms(const nf_product_launch *launch, nf_feed *feed)
{
    fetch_row(&launch->x, feed->from.x, feed->from.x_left - (int)feed->depth, feed->x);
    fetch_row(&launch->weight, feed->from.weight, feed->from.weight_left - (int)feed->depth,
              feed->weight);
}

/* Fetches the first terms, and returns the number of steps. A phase without taps takes one, of
 * zeros. */
NF_FN nf_u32 start_feed(const nf_product_launch *launch, const nf_buffers *buffers, int size,
                        nf_feed *feed)
{
    const nf_tile tile = tile_of_block(launch, size);
    feed->down = first_tap(&launch->height, tile.phase_y);
    feed->across = feed->leftmost = first_tap(&launch->width, tile.phase_x);
    feed->depth = 0;
    feed->from = sources_of(launch, buffers, size, feed->down, feed->across);
    fetch_terms(launch, feed);
    const nf_u32 taps =
        taps_from(&launch->height, feed->down) * taps_from(&launch->width, feed->across);
    return max(taps * ((launch->in_channels - 1) / NF_TILE_DEPTH(size) + 1), 1u);
}

NF_FN void advance_feed(const nf_product_launch *launch, const nf_buffers *buffers, int size,
                        nf_feed *feed)
{
    feed->depth += NF_TILE_DEPTH(size);
    feed->from.x += NF_TILE_DEPTH(size) * launch->x.depth;
    feed->from.weight += NF_TILE_DEPTH(size) * launch->weight.depth;
    if (feed->depth >= launch->in_channels) {
        feed->depth = 0;
        feed->across = next_tap(&launch->width, feed->across);
        if (feed->across.index >= launch->width.taps) {
            feed->across = feed->leftmost;
            feed->down = next_tap(&launch->height, feed->down);
        }
        feed->from = sources_of(launch, buffers, size, feed->down, feed->across);
    }
    fetch_terms(launch, feed);
}

/* Hides where a value came from, so that the compiler doesn't work it out again at every step. */
NF_FN nf_u32 kept(nf_u32 value)
{
    volatile nf_u32 hidden = value;
    return hidden;
}

/* Shared memory has two stages, each x and then the weight, so that a step needs one barrier. */
NF_FN void sum_tile(const nf_product_launch *launch, const nf_buffers *buffers,
                    NF_SHARED float *shared, int size, nf_total *totals)
{
    const nf_u32 plane = NF_TILE_DEPTH(size) * size, run_steps = NF_RUN_TERMS / NF_TILE_DEPTH(size);
    const nf_u32 x_slot = kept(loader_of(&launch->x, size).slot);
    const nf_u32 weight_slot = kept(plane + loader_of(&launch->weight, size).slot);
    const nf_u32 x_read = kept(slot_of_first(first_of_thread(!launch->channels_last)));
    const nf_u32 weight_read = kept(plane + slot_of_first(first_of_thread(launch->channels_last)));
    nf_feed feed;
    float sums[NF_THREAD_SUMS];
    nf_u32 steps = 1, step = 0;
    if (takes_part(launch)) {
        steps = start_feed(launch, buffers, size, &feed);
        NF_UNROLL
        for (int i = 0; i < NF_THREAD_SUMS; i++)
            totals[i] = sums[i] = 0.0f;
    }
    NF_NO_UNROLL_DO
    do {
        NF_SHARED float *stage = shared + step++ % 2 * 2 * plane;
        if (takes_part(launch)) {
            deposit_row(&launch->x, size, feed.x, stage + x_slot);
            deposit_row(&launch->weight, size, feed.weight, stage + weight_slot);
        }
        block_barrier();
        if (takes_part(launch)) {
            advance_feed(launch, buffers, size, &feed);
            multiply(stage + x_read, stage + weight_read, size, sums);
            if (step % run_steps == 0 || step == steps)
                end_runs(totals, sums);
        }
    } while (step < steps);
}

/* Whether a tap might reach this output from outside x. */
NF_FN bool is_near_edge(const nf_launch_axis *axis, nf_u32 output)
{
    return output + axis->padding < (axis->taps - 1) * axis->dilation ||
           quotient(output + axis->padding, axis->stride) >= axis->inputs;
}

/* Inputs outside x were taken as 0, which an infinite weight turns into a NaN that isn't due. */
NF_FN bool is_suspect(const nf_product_launch *launch, const nf_strip *strip, const float *v)
{
    bool has_nan = false;
    NF_UNROLL
    for (int i = 0; i < NF_STRIP; i++)
        has_nan |= isnan(v[i]);
    return has_nan && (is_near_edge(&launch->height, strip->at[NF_OUT_Y]) ||
                       is_near_edge(&launch->width, strip->at[NF_OUT_X]));
}

NF_FN void tiled_product(const nf_product_launch *launch, const nf_buffers *buffers,
                         NF_SHARED float *shared, int size)
{
    nf_total totals[NF_THREAD_SUMS];
    sum_tile(launch, buffers, shared, size, totals);
    if (!takes_part(launch))
        return;

    const nf_tile tile = tile_of_block(launch, size);
    const nf_u32 channel = tile.channel + first_of_thread(launch->channels_last);
    nf_strip strip;
    strip.at[NF_OUT_CHANNEL] = tile.group * launch->out_channels.value + channel;
    strip.step = NF_STRIP;
    strip.valid = (int)(launch->out_channels.value - channel + NF_STRIP - 1) / NF_STRIP;
    NF_NO_UNROLL
    for (int i = 0; i < NF_STRIP; i++) {
        nf_u32 rest = tile.pixel + first_of_thread(!launch->channels_last) + i * NF_STRIP;
        strip.at[NF_OUT_X] =
            tile.phase_x + take(&rest, launch->width.pixels) * launch->width.stride.value;
        strip.at[NF_OUT_Y] =
            tile.phase_y + take(&rest, launch->height.pixels) * launch->height.stride.value;
        strip.at[NF_OUT_SAMPLE] = rest;
        if (strip.valid <= 0 || rest >= launch->samples ||
            strip.at[NF_OUT_Y] >= launch->height.outputs ||
            strip.at[NF_OUT_X] >= launch->width.outputs)
            continue;
        float v[NF_STRIP];
        NF_UNROLL
        for (int j = 0; j < NF_STRIP; j++)
            v[j] = totals[i * NF_STRIP + j];
        if (is_suspect(launch, &strip, v))
            sum_directly(launch, buffers, &strip, v);
        finish(launch, buffers, &strip, NF_STRIP, v);
    }
}

NF_FN void big_tiles(const nf_product_launch *launch, const nf_buffers *buffers,
                     NF_SHARED float *shared)
{
    tiled_product(launch, buffers, shared, NF_BIG_TILE);
}

NF_FN void small_tiles(const nf_product_launch *launch, const nf_buffers *buffers,
                       NF_SHARED float *shared)
{
    tiled_product(launch, buffers, shared, NF_SMALL_TILE);
}
