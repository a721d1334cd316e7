/* What the shared kernels need from CUDA. The names that OpenCL C has built in keep their meaning.
 */

#include <math.h>

#define NF_FN static __device__ __forceinline__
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

/* A team is a power of two of a warp's lanes, or the whole block. */
struct nf_team {
    nf_u32 width, lane;
    float *shared;
};

NF_FN nf_team team_of(nf_u32 width, float *shared)
{
    return {width, width > NF_WARP ? threadIdx.x : threadIdx.x & (width - 1), shared};
}

NF_FN float combine(int how, float a, float b)
{
    return how == NF_REDUCE_SUM ? a + b : max_or_nan(a, b);
}

NF_FN void exchange(int how, nf_u32 distance, int count, float *values)
{
    NF_UNROLL
    for (int i = 0; i < count; i++)
        values[i] = combine(how, values[i], __shfl_xor_sync(whole_warp, values[i], distance));
}

NF_FN void warp_reduce(int how, nf_u32 width, int count, float *values)
{
    if (how == NF_REDUCE_FIRST) {
        NF_UNROLL
        for (int i = 0; i < count; i++)
            values[i] = __shfl_sync(whole_warp, values[i], 0, min(width, NF_WARP));
    } else if (count <= 2 && width >= NF_WARP) {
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
    warp_reduce(how, team->width, count, values);
    /* Only the long kernel has teams of several warps, and it reduces at most two values. */
    if (count > 2 || team->width <= NF_WARP)
        return;

    /* Each warp's result goes into a line, and the last warp's lanes pad it to whole float4s. */
    const float neutral = how == NF_REDUCE_SUM ? 0.0f : -INFINITY;
    const nf_u32 lane = threadIdx.x % NF_WARP, warp = threadIdx.x / NF_WARP,
                 warps = team->width / NF_WARP;
    float *line = team->shared + slot * NF_WARP;
    if (lane == 0 || (warp + 1 == warps && lane <= 3 - warp % 4)) {
        NF_UNROLL
        for (int i = 0; i < count; i++)
            line[i * NF_WARP + warp + lane] = lane == 0 ? values[i] : neutral;
    }
    __syncthreads();
    NF_UNROLL
    for (int i = 0; i < count; i++)
        values[i] = how == NF_REDUCE_FIRST ? line[i * NF_WARP] : neutral;
    NF_NO_UNROLL
    for (nf_u32 first = 0; how != NF_REDUCE_FIRST && first < warps; first += 4) {
        NF_UNROLL
        for (int i = 0; i < count; i++) {
            const float4 four = *(const float4 *)(line + i * NF_WARP + first);
            values[i] =
                combine(how, values[i],
                        combine(how, combine(how, four.x, four.y), combine(how, four.z, four.w)));
        }
    }
}
