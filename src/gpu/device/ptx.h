/* Primitives in PTX, for CUDA and for NVIDIA's OpenCL. NF_PTX is the compute capability, such as
 * 900, and 0 on any other device. */
#if NF_PTX

enum { NF_WARP = 32 };

/* The fast functions flush subnormal results to 0. */
NF_FN float fast_exp2(float v)
{
    __asm__("ex2.approx.ftz.f32 %0, %0;" : "+f"(v));
    return v;
}

NF_FN float fast_reciprocal(float v)
{
    __asm__("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
    return v;
}

/* Within 2^-22 from 1/2 to 2, and elsewhere within that share of the result. */
NF_FN float gradual_log2(float v)
{
    __asm__("lg2.approx.f32 %0, %0;" : "+f"(v));
    return v;
}

NF_FN float gradual_exp2(float v)
{
    __asm__("ex2.approx.f32 %0, %0;" : "+f"(v));
    return v;
}

/* These are within 2 units in the last place, keep subnormals, and call no subroutine. */
NF_FN float gradual_sqrt(float v)
{
    __asm__("sqrt.approx.f32 %0, %0;" : "+f"(v));
    return v;
}

NF_FN float gradual_divide(float a, float b)
{
    __asm__("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

NF_FN float max_or_nan(float a, float b)
{
#if NF_PTX >= 800
    __asm__("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a < b || isnan(b) ? b : a;
#endif
}

NF_FN float unpack_f16(nf_u32 word, int high)
{
    float v;
    __asm__("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"((unsigned short)(high ? word >> 16 : word)));
    return v;
}

NF_FN nf_u32 pack_f16(float low, float high)
{
    nf_u32 word;
#if NF_PTX >= 800
    __asm__("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
    __asm__("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
            : "=r"(word)
            : "f"(low), "f"(high));
#endif
    return word;
}

#if NF_PTX >= 800
#define NF_HAS_PACK_BF16
NF_FN nf_u32 pack_bf16(float low, float high)
{
    nf_u32 word;
    __asm__("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
}
#endif

/* By these a pointer goes through PTX, and is still known to be global. */
#ifdef __OPENCL_VERSION__
#define as_address(pointer) ((nf_i64)(pointer))
#define as_pointer(address) ((NF_GLOBAL char *)(address))
#else
#define as_address(pointer) ((nf_i64)__cvta_generic_to_global(pointer))
#define as_pointer(address) ((char *)__cvta_global_to_generic((size_t)(address)))
#endif

NF_FN void prefetch_line(NF_GLOBAL const char *at)
{
    __asm__ volatile("prefetch.global.L2 [%0];" : : "l"((nf_u64)at));
}

#if NF_RING_TILE_BYTES(NF_TRAITS) != 0
/* Starts a copy of 8 or 16 bytes to shared memory. Parts of sectors, and what other warps read too,
 * should go by way of L1. */
NF_FN void start_copy(NF_SHARED char *to, NF_GLOBAL const char *from, int bytes, bool through_l1)
{
#ifdef __OPENCL_VERSION__
    const nf_u32 at = (nf_u32)(size_t)to;
#else
    const nf_u32 at = (nf_u32)__cvta_generic_to_shared(to);
#endif
    if (bytes == 8)
        __asm__ volatile("cp.async.ca.shared.global [%0], [%1], 8;"
                         :
                         : "r"(at), "l"((nf_u64)from)
                         : "memory");
    else if (through_l1)
        __asm__ volatile("cp.async.ca.shared.global [%0], [%1], 16;"
                         :
                         : "r"(at), "l"((nf_u64)from)
                         : "memory");
    else
        __asm__ volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                         :
                         : "r"(at), "l"((nf_u64)from)
                         : "memory");
}

/* Ends a batch of copies, and waits for all batches before it. */
NF_FN void await_earlier_copies(void)
{
    __asm__ volatile("cp.async.commit_group;\ncp.async.wait_group 1;" : : : "memory");
}
#endif

NF_FN bool is_warp_together(void)
{
    nf_u32 lanes;
    __asm__ volatile("activemask.b32 %0;" : "=r"(lanes));
    return lanes == ~0u;
}

NF_FN nf_u32 word_of_lane(nf_u32 word, nf_u32 lane)
{
    __asm__ volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(word) : "r"(lane));
    return word;
}

NF_FN nf_i64 address_of_lane(NF_GLOBAL char *own, nf_u32 lane)
{
    const nf_u64 address = as_address(own);
    return (nf_u64)word_of_lane((nf_u32)(address >> 32), lane) << 32 |
           word_of_lane((nf_u32)address, lane);
}

#if NF_TRAITS & NF_TRAIT_STAGED
NF_FN nf_u32 warp_sum(nf_u32 value)
{
    __asm__ volatile("redux.sync.add.u32 %0, %0, -1;" : "+r"(value));
    return value;
}

NF_FN nf_u32 warp_max(nf_u32 value)
{
    __asm__ volatile("redux.sync.max.u32 %0, %0, -1;" : "+r"(value));
    return value;
}
#endif

/* A team is a power of two of a warp's lanes, or several *squads* of 8, 16 or 32 lanes that meet in
 * shared memory. A block holds at most four teams of that kind, and 32 squads with padding. */
typedef struct nf_team {
    nf_u32 lane, squad_width, squads;
    NF_SHARED float *shared;
    nf_u32 line;         /* where in it the team's squads meet */
    int cell;            /* where this thread writes; negative for nowhere */
    bool leads;          /* it writes its squad's result, and not padding */
    bool is_interleaved; /* then it has no squads */
    nf_u32 spacing;
} nf_team;

NF_FN nf_u32 log2_of_squad(nf_u32 team)
{
    return popcount(~team & (team - 1) & (NF_WARP - 1));
}

/* The last squad's first lanes pad the line to whole float4s. */
NF_FN nf_team team_of(nf_u32 width, nf_u32 lane, NF_SHARED float *shared)
{
    const nf_u32 shift = log2_of_squad(width);
    const nf_u32 squads = width >> shift, padded = (squads + 3) & ~3u;
    const nf_u32 squad = lane >> shift, rank = lane - (squad << shift);
    const nf_u32 start = thread_index() - lane;
    const nf_u32 line = padded * ((start > 0) + (start > width) + (start > 2 * width));
    const bool writes = rank == 0 || (squad + 1 == squads && squad + rank < padded);
    nf_team team = {lane,      1u << shift, squads,
                    shared,    line,        writes ? (int)(line + squad + rank) : -1,
                    rank == 0, false,       1};
    /* Or the compiler would work all this out again in every round. */
    __asm__("" : "+r"(team.line), "+r"(team.cell));
    return team;
}

NF_FN void interleave_team(nf_u32 spacing, nf_team *team)
{
    team->is_interleaved = true;
    team->spacing = spacing;
}

/* A barrier for the teams of this width, of which the block consists. */
NF_FN void team_barrier(nf_u32 width)
{
    if (width <= NF_WARP && popcount(width) == 1)
        __asm__ volatile("bar.warp.sync -1;" : : : "memory");
    else
        block_barrier();
}

NF_FN float combine(int how, float a, float b)
{
    return how == NF_REDUCE_SUM ? a + b : max_or_nan(a, b);
}

NF_FN float combine_four(int how, NF_SHARED const float *aligned)
{
    const float4 four = *(NF_SHARED const float4 *)aligned;
    return combine(how, combine(how, four.x, four.y), combine(how, four.z, four.w));
}

NF_FN void exchange(int how, nf_u32 distance, int count, float *values)
{
    NF_UNROLL
    for (int i = 0; i < count; i++) {
        float other;
        __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;"
                         : "=f"(other)
                         : "f"(values[i]), "r"(distance));
        values[i] = combine(how, values[i], other);
    }
}

NF_FN void squad_reduce(int how, nf_u32 width, int count, float *values)
{
    if (how == NF_REDUCE_FIRST) {
        const nf_u32 first = thread_index() & (NF_WARP - width);
        NF_UNROLL
        for (int i = 0; i < count; i++)
            __asm__ volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;"
                             : "+f"(values[i])
                             : "r"(first));
    } else if (count <= 2 && width == NF_WARP) {
        NF_UNROLL
        for (nf_u32 distance = NF_WARP / 2; distance > 0; distance /= 2)
            exchange(how, distance, count, values);
    } else if (NF_TRAITS != 0) { /* only kernels in the library need to be small */
        NF_UNROLL
        for (nf_u32 distance = NF_WARP / 2; distance > 0; distance /= 2) {
            if (distance < width)
                exchange(how, distance, count, values);
        }
    } else if (width == NF_WARP / 4) {
        NF_UNROLL
        for (nf_u32 distance = NF_WARP / 8; distance > 0; distance /= 2)
            exchange(how, distance, count, values);
    } else {
        NF_NO_UNROLL
        for (nf_u32 distance = width / 2; distance > 0; distance /= 2)
            exchange(how, distance, count, values);
    }
}

/* Each bin has a place for every thread. */
NF_FN void reduce_interleaved(const nf_team *team, int how, int bin, int count, float *values)
{
    const nf_u32 size = block_size(), first = thread_index() & (team->spacing - 1);
    NF_SHARED float *bins = team->shared + bin * size;
    NF_UNROLL
    for (int i = 0; i < count; i++)
        bins[i * size + thread_index()] = values[i];
    block_barrier();
    NF_UNROLL
    for (int i = 0; i < count; i++)
        values[i] = bins[i * size + first];
    _Pragma("unroll 4") for (nf_u32 at = first + team->spacing; how != NF_REDUCE_FIRST && at < size;
                             at += team->spacing)
    {
        NF_UNROLL
        for (int i = 0; i < count; i++)
            values[i] = combine(how, values[i], bins[i * size + at]);
    }
}

/* Combines each of `count` values over the team, and gives every thread the same result. A kernel
 * uses each of the bins [bin, bin + count) once, which saves a barrier. */
NF_FN void team_reduce(const nf_team *team, int how, int bin, int count, float *values)
{
    if (team->is_interleaved) {
        reduce_interleaved(team, how, bin, count, values);
        return;
    }
    squad_reduce(how, team->squad_width, count, values);
    /* Only the long kernel has teams of several squads, and it reduces at most two values. */
    if (count > 2 || team->squads == 1)
        return;

    const float neutral = how == NF_REDUCE_SUM ? 0.0f : -INFINITY;
    NF_SHARED float *bins = team->shared + bin * NF_WARP;
    NF_UNROLL
    for (int i = 0; i < count; i++) {
        if (team->cell >= 0)
            bins[i * NF_WARP + team->cell] = team->leads ? values[i] : neutral;
    }
    block_barrier();
    NF_SHARED const float *line = bins + team->line;
    NF_UNROLL
    for (int i = 0; i < count; i++)
        values[i] =
            how == NF_REDUCE_FIRST ? line[i * NF_WARP] : combine_four(how, line + i * NF_WARP);
    NF_NO_UNROLL
    for (nf_u32 first = 4; how != NF_REDUCE_FIRST && first < team->squads; first += 4) {
        NF_UNROLL
        for (int i = 0; i < count; i++)
            values[i] = combine(how, values[i], combine_four(how, line + i * NF_WARP + first));
    }
}

#endif
