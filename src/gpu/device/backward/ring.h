/* A thread's *ring*: two places in shared memory, into which the tiles of its next trip are copied
 * while it works on those of this one. With few warps on a multiprocessor, even a load that L2
 * answers would leave it idle for a third of the time. No other thread reads a ring, so there are
 * no barriers. */

enum {
    NF_RING_TILES = NF_RING_TILE_BYTES(NF_TRAITS),
    NF_RING_RECORD = NF_RING_TILES ? NF_RECORD_BYTES_IN_RING(NF_MODE, NF_TRAITS) : 0
};

typedef NF_SHARED char *nf_ring_place;

/* Where the tile of the key's tensor number `index` starts in a place. */
NF_FN int start_in_ring(int index)
{
#if NF_RING_TILE_BYTES(NF_TRAITS) != 0
#define NF_PLUS_BYTES(i) +((i) < index ? NF_BYTES_IN_RING(i, NF_KEY(i), NF_TRAITS) : 0)
    return 0 NF_EACH_CODE(NF_PLUS_BYTES);
#undef NF_PLUS_BYTES
#else
    return 0;
#endif
}

NF_FN bool is_in_ring(int index, nf_u32 code)
{
    const int bytes = NF_BYTES_IN_RING(index, code, NF_TRAITS);
    return bytes != 0 && start_in_ring(index) + bytes <= NF_RING_TILES;
}

#if NF_RING_TILE_BYTES(NF_TRAITS) != 0

/* A warp's threads have their places side by side, in cells of 16 bytes. */
enum { NF_CELL = 16, NF_WARP_PLACE = NF_WARP * (NF_RING_TILES + NF_RING_RECORD) };

NF_FN nf_ring_place ring_of_thread(NF_SHARED float *shared)
{
    return (nf_ring_place)shared + NF_RINGS_START(block_size(), NF_MAY_ROTATE) +
           thread_index() / NF_WARP * (NF_RING_PLACES * NF_WARP_PLACE) +
           thread_index() % NF_WARP * NF_CELL;
}

NF_FN nf_ring_place byte_in_place(nf_ring_place place, int byte)
{
    return place + byte / NF_CELL * (NF_WARP * NF_CELL) + byte % NF_CELL;
}

/* Gives the track's first tile, and moves it on by a trip. */
NF_FN nf_cursor pull_tile(const nf_walker *w, nf_track *track, nf_trip trip)
{
    nf_cursor cursor;
    copy_cursor(&track->first, &cursor);
    cursor.valid = trip.valid;
    track->first.base += does(w->launch, NF_WORK_REVERSE) ? -track->advance : track->advance;
    return cursor;
}

NF_FN void send_tile(int index, nf_u32 code, nf_cursor from, nf_ring_place place)
{
    const int bytes = NF_BYTES_IN_RING(index, code, NF_TRAITS) / NF_DEPTH,
              start = start_in_ring(index);
    NF_UNROLL
    for (int j = 0; j < NF_DEPTH; j++) {
        NF_UNROLL
        for (int byte = 0; byte < bytes; byte += NF_CELL) {
            if (j < from.valid)
                start_copy(byte_in_place(place, start + j * bytes + byte),
                           from.base + j * from.delta + byte, min(bytes, (int)NF_CELL),
                           bytes != NF_CELL || (code & NF_CODE_SHARED));
        }
    }
}

NF_FN void send_record(nf_cursor from, nf_ring_place place)
{
    if (from.valid > 0)
        start_copy(byte_in_place(place, NF_RING_TILES), from.base, NF_CELL, true);
}

/* Vectors that are not valid get whatever the place held. */
NF_FN void receive_tile(int index, nf_u32 code, nf_ring_place place, float *t)
{
    const int count = NF_BYTES_IN_RING(index, code, NF_TRAITS) / 4;
    nf_u32 words[NF_VALUES];
    NF_UNROLL
    for (int i = 0; i < count; i += 4) {
        const uint4 four =
            *(NF_SHARED const uint4 *)byte_in_place(place, start_in_ring(index) + 4 * i);
        words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
    NF_UNROLL
    for (int j = 0; j < NF_DEPTH; j++)
        unpack_vector(NF_CODE_TYPE(code), words + j * count / NF_DEPTH, t + j * NF_VEC);
}

NF_FN nf_record receive_record(nf_ring_place place)
{
    const float4 four = *(NF_SHARED const float4 *)byte_in_place(place, NF_RING_TILES);
    const nf_record record = {four.x, four.y, four.z, four.w};
    return record;
}

#endif
