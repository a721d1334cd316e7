/* A few threads to an odd row would write a piece of a sector each time, and L2 takes only about 50
 * such pieces in a nanosecond. So where a warp's tiles of single values make one run in a gradient,
 * they meet in its *stage* in shared memory, and go from there in whole sectors. All of the warp's
 * threads must take part. */

enum { NF_STAGES = (NF_TRAITS & NF_TRAIT_STAGED) != 0 };

#if NF_TRAITS & NF_TRAIT_STAGED

NF_FN NF_SHARED char *stage_of_warp(NF_SHARED float *shared)
{
    return (NF_SHARED char *)shared + NF_RINGS_START(block_size(), false) +
           thread_index() / NF_WARP * NF_STAGE_BYTES;
}

/* Bytes [first, end) of the stage go as far from `to`, which is the start of a sector. */
NF_FN void empty_stage(int type, NF_SHARED const char *stage, nf_u32 first, nf_u32 end,
                       nf_pointer to)
{
    enum { PIECE = 16, HALF = NF_WARP / 2 };
    const nf_u32 lane = thread_index() % NF_WARP;
    const nf_u32 whole = min(first ? (nf_u32)NF_SECTOR_BYTES : 0u, end);
    const nf_u32 rest = max(end / NF_SECTOR_BYTES * NF_SECTOR_BYTES, whole);
    NF_UNROLL
    for (int start = 0; start < NF_WARP * NF_DEPTH * bytes_of(type); start += NF_WARP * PIECE) {
        const nf_u32 at = whole + start + lane * PIECE;
        if (at < rest)
            *(NF_GLOBAL uint4 *)(to + at) = *(NF_SHARED const uint4 *)(stage + at);
    }
    const nf_u32 at = (lane < HALF ? first : rest) + lane % HALF * bytes_of(type);
    if (at >= (lane < HALF ? whole : end))
        return;
    if (type == NF_TYPE_F32)
        *(NF_GLOBAL nf_u32 *)(to + at) = *(NF_SHARED const nf_u32 *)(stage + at);
    else
        *(NF_GLOBAL unsigned short *)(to + at) = *(NF_SHARED const unsigned short *)(stage + at);
}

/* Gives false, and writes nothing, unless the tiles make one run from the first thread's on. No two
 * values have one address, so they do if they end where so many values would. */
NF_FN bool write_through_stage(int type, nf_cursor to, NF_SHARED char *stage, const float *t)
{
    const nf_u32 valid = max(to.valid, 0), delta = (nf_u32)to.delta;
    const nf_i64 start = address_of_lane(to.base, 0);
    const nf_u64 distance = as_address(to.base) - start;
    const nf_u32 bytes = warp_sum(valid) * bytes_of(type);
    const nf_u32 end = distance < NF_STAGE_BYTES && delta < NF_STAGE_BYTES
                           ? (nf_u32)distance + (valid - 1) * delta + bytes_of(type)
                           : ~0u;
    if (warp_max(valid ? end : 0) != bytes)
        return false;

    const nf_u32 first = (nf_u32)start % NF_SECTOR_BYTES;
    NF_SHARED char *own = stage + first + (nf_u32)distance;
    NF_UNROLL
    for (int j = 0; j < NF_DEPTH; j++) {
        if (j < to.valid && type == NF_TYPE_F32)
            *(NF_SHARED nf_u32 *)(own + j * delta) = bits_of_float(t[j]);
        else if (j < to.valid)
            *(NF_SHARED unsigned short *)(own + j * delta) = (unsigned short)pack(type, t[j], t[j]);
    }
    team_barrier(NF_WARP);
    empty_stage(type, stage, first, first + bytes, as_pointer(start - first));
    team_barrier(NF_WARP);
    return true;
}

#endif

/* Whether all threads that must take the same way have the condition. */
NF_FN bool holds_together(bool condition)
{
#if NF_TRAITS & NF_TRAIT_STAGED
    return warp_max(!condition) == 0;
#else
    return condition;
#endif
}
