/* What the shared kernels need from CUDA. The names that OpenCL C has built in keep their meaning.
 */

#include <math.h>

#ifdef __CUDACC_RTC__
#define __asm__ asm
#endif

#define NF_FN static __device__ __forceinline__
#define NF_BETWEEN_BARRIERS NF_FN
/* For a long path that few values take, of which a module then holds one copy. */
#define NF_SELDOM static __device__ __noinline__
/* For a condition that is a constant of the key. Under a plain `if` the compiler would optimize the
 * branch that is not taken before it drops it. */
#define NF_IF_KEY(condition) if constexpr (condition)
#define NF_GLOBAL
#define NF_SHARED
#define NF_UNROLL _Pragma("unroll")
#define NF_NO_UNROLL _Pragma("unroll 1")
#define NF_COMPACT 0
#define NF_PTX __CUDA_ARCH__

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

NF_FN nf_u32 popcount(nf_u32 bits)
{
    return __popc(bits);
}

NF_FN float float_of_bits(nf_u32 bits)
{
    return __uint_as_float(bits);
}

NF_FN nf_u32 bits_of_float(float v)
{
    return __float_as_uint(v);
}

NF_FN float divide(float a, float b)
{
    return a / b;
}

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

#include "gpu/device/ptx.h"
