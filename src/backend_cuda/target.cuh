/* What the shared kernels need from CUDA. The names that OpenCL C has built in keep their meaning.
 */

#include <math.h>

#define NF_FN static __device__ __forceinline__
#define NF_BETWEEN_BARRIERS NF_FN
#define NF_GLOBAL
#define NF_SHARED
#define NF_UNROLL _Pragma("unroll")
#define NF_NO_UNROLL _Pragma("unroll 1")
#define NF_COMPACT 0

enum { NF_WARP = 32 };
static constexpr unsigned whole_warp = 0xffffffffu;

/* Offsets are whole addresses here. */
struct nf_buffers {
};

NF_FN char *buffer_at(const nf_buffers *, int, nf_i64 offset)
{
    return (char *)__cvta_global_to_generic((size_t)offset);
}

NF_FN nf_u32 thread_index()
{
    return threadIdx.x;
}

NF_FN nf_u32 block_index()
{
    return blockIdx.x;
}

NF_FN nf_u32 block_size()
{
    return blockDim.x;
}

NF_FN nf_u32 block_count()
{
    return gridDim.x;
}

NF_FN void block_barrier()
{
    __syncthreads();
}

NF_FN nf_u32 mul_hi(nf_u32 a, nf_u32 b)
{
    return __umulhi(a, b);
}

NF_FN float float_of_bits(nf_u32 bits)
{
    return __uint_as_float(bits);
}

NF_FN nf_u32 bits_of_float(float v)
{
    return __float_as_uint(v);
}

NF_FN float fast_exp2(float v)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(v));
    return v;
}

NF_FN float fast_reciprocal(float v)
{
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
    return v;
}

NF_FN float divide(float a, float b)
{
    return a / b;
}

NF_FN float max_or_nan(float a, float b)
{
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a < b || isnan(b) ? b : a;
#endif
}

NF_FN float unpack_f16(nf_u32 word, int high)
{
    float v;
    asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"((unsigned short)(high ? word >> 16 : word)));
    return v;
}

NF_FN nf_u32 pack_f16(float low, float high)
{
    nf_u32 word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(word)
        : "f"(low), "f"(high));
#endif
    return word;
}

#if __CUDA_ARCH__ >= 800
#define NF_HAS_PACK_BF16
NF_FN nf_u32 pack_bf16(float low, float high)
{
    nf_u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
}
#endif

/* `count` is 2, 4 or 8. */
NF_FN void load_words(const char *from, int count, nf_u32 *words)
{
    if (count == 2) {
        const uint2 two = *(const uint2 *)from;
        words[0] = two.x, words[1] = two.y;
        return;
    }
    NF_UNROLL
    for (int i = 0; i < count; i += 4) {
        const uint4 four = *(const uint4 *)(from + 4 * i);
        words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
}

NF_FN void store_words(char *to, int count, const nf_u32 *words)
{
    if (count == 2) {
        *(uint2 *)to = make_uint2(words[0], words[1]);
        return;
    }
    NF_UNROLL
    for (int i = 0; i < count; i += 4)
        *(uint4 *)(to + 4 * i) = make_uint4(words[i], words[i + 1], words[i + 2], words[i + 3]);
}

NF_FN void prefetch_line(const char *at)
{
    asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(at)));
}

/* A launch may start before the one it follows has ended: it says here that the next one may, and
 * waits before it touches what that one wrote or still reads. */
NF_FN void let_next_launch_start()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

NF_FN void wait_for_last_launch()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

/* A team is a power of two of a warp's lanes, or several *squads* of 8, 16 or 32 lanes that meet in
 * shared memory. A block holds at most four teams of that kind, and 32 squads with their padding.
 */
struct nf_team {
    nf_u32 lane, squad_width, squads;
    nf_u32 line; /* where the team's squads meet, in bytes of shared memory */
    nf_u32 cell; /* the end of the float that this thread writes there; 0 for none */
    bool leads;  /* it writes its squad's result, and not padding */
};

enum { NF_LINE_BYTES = NF_WARP * sizeof(float) };

/* The last squad's first lanes pad the line to whole float4s. */
NF_FN nf_team team_of(nf_u32 width, nf_u32 lane, float *shared)
{
    const nf_u32 shift = __ffs(width | NF_WARP) - 1, squads = width >> shift;
    const nf_u32 squad = lane >> shift, rank = lane - (squad << shift), padded = (squads + 3) & ~3u;
    const nf_u32 start = threadIdx.x - lane;
    const nf_u32 index = (start > 0) + (start > width) + (start > 2 * width);
    const nf_u32 line = (nf_u32)__cvta_generic_to_shared(shared) + 4 * index * padded;
    const bool writes = rank == 0 || (squad + 1 == squads && squad + rank < padded);
    nf_team team = {lane,     1u << shift, squads, line, writes ? line + 4 * (squad + rank) + 4 : 0,
                    rank == 0};
    /* Or the compiler would work all this out again in every round. */
    asm("" : "+r"(team.line), "+r"(team.cell));
    return team;
}

NF_FN float *shared_at(nf_u32 bytes)
{
    return (float *)__cvta_shared_to_generic(bytes);
}

NF_FN float combine(int how, float a, float b)
{
    return how == NF_REDUCE_SUM ? a + b : max_or_nan(a, b);
}

NF_FN float combine_four(int how, const float *aligned)
{
    const float4 four = *(const float4 *)aligned;
    return combine(how, combine(how, four.x, four.y), combine(how, four.z, four.w));
}

NF_FN void exchange(int how, nf_u32 distance, int count, float *values)
{
    NF_UNROLL
    for (int i = 0; i < count; i++)
        values[i] = combine(how, values[i], __shfl_xor_sync(whole_warp, values[i], distance));
}

NF_FN void squad_reduce(int how, nf_u32 width, int count, float *values)
{
    if (how == NF_REDUCE_FIRST) {
        NF_UNROLL
        for (int i = 0; i < count; i++)
            values[i] = __shfl_sync(whole_warp, values[i], 0, width);
    } else if (count <= 2 && width == NF_WARP) {
        NF_UNROLL
        for (nf_u32 distance = NF_WARP / 2; distance > 0; distance /= 2)
            exchange(how, distance, count, values);
    } else {
        NF_NO_UNROLL
        for (nf_u32 distance = width / 2; distance > 0; distance /= 2)
            exchange(how, distance, count, values);
    }
}

/* Combines each of `count` values over the team, and gives every thread the same result. A kernel
 * uses each of the slots [slot, slot + count) once, which saves a barrier. */
NF_FN void team_reduce(const nf_team *team, int how, int slot, int count, float *values)
{
    squad_reduce(how, team->squad_width, count, values);
    /* Only the long kernel has teams of several squads, and it reduces at most two values. */
    if (count > 2 || team->squads == 1)
        return;

    const float neutral = how == NF_REDUCE_SUM ? 0.0f : -INFINITY;
    NF_UNROLL
    for (int i = 0; i < count; i++) {
        if (team->cell != 0)
            shared_at(team->cell + (slot + i) * NF_LINE_BYTES)[-1] =
                team->leads ? values[i] : neutral;
    }
    __syncthreads();
    NF_UNROLL
    for (int i = 0; i < count; i++) {
        const float *line = shared_at(team->line + (slot + i) * NF_LINE_BYTES);
        values[i] = how == NF_REDUCE_FIRST ? line[0] : combine_four(how, line);
    }
    NF_NO_UNROLL
    for (nf_u32 first = 4; how != NF_REDUCE_FIRST && first < team->squads; first += 4) {
        NF_UNROLL
        for (int i = 0; i < count; i++) {
            const float *line = shared_at(team->line + (slot + i) * NF_LINE_BYTES);
            values[i] = combine(how, values[i], combine_four(how, line + first));
        }
    }
}
