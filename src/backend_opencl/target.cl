/* What the shared kernels need from OpenCL C 1.2, without any extension. The host sets
 * NF_SUBGROUPS, and a later language, where it wants cl_khr_subgroups used. */

#ifdef NF_SUBGROUPS
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif

#pragma OPENCL FP_CONTRACT OFF

#define NF_FN static inline __attribute__((always_inline))
#define NF_SELDOM static __attribute__((noinline))
#define NF_IF_KEY(condition) if (condition)
#define NF_GLOBAL __global
#define NF_SHARED __local
#define NF_UNROLL _Pragma("unroll")
#define NF_NO_UNROLL _Pragma("unroll 1")

/* The host sets NF_COMPACT for CPU devices, whose kernels are shaped for PoCL's compiler. It can
 * take minutes over a barrier that a path may skip, and it adds barriers of its own to the inner
 * loops that it sees. So compact kernels go through every barrier, keep the work between barriers
 * in functions of its own, and leave out the interpreter's handlers. */
#if NF_COMPACT
#define NF_BETWEEN_BARRIERS static __attribute__((noinline))
#else
#define NF_BETWEEN_BARRIERS NF_FN
#endif

/* Oclgrind 21.10 takes the wrong branch of a switch that the optimizer has narrowed to three bits.
 * A call hides from the optimizer how few there are. */
#ifdef NF_UNDER_OCLGRIND
NF_SELDOM nf_u32 hidden_access(nf_u32 code)
{
    return NF_CODE_ACCESS(code);
}
#undef NF_CODE_ACCESS
#define NF_CODE_ACCESS(code) (__builtin_constant_p(code) ? (code) >> 4 & 7 : hidden_access(code))
#endif

/* The host defines NF_EACH_BUFFER(X), with X(i) for each buffer that the kernel takes. */
typedef struct nf_buffers {
#define NF_FIELD(i) __global char *buffer##i;
    NF_EACH_BUFFER(NF_FIELD)
} nf_buffers;

/* A chain of choices, because an array that is indexed at run time would live in memory. */
NF_FN __global char *buffer_at(const nf_buffers *buffers, int index, nf_i64 offset)
{
    __global char *chosen = buffers->buffer0;
#define NF_CHOOSE(i)                                                                               \
    __global char *const candidate##i = buffers->buffer##i;                                        \
    chosen = index == i ? candidate##i : chosen;
    NF_EACH_BUFFER(NF_CHOOSE)
    return chosen + offset;
}

NF_FN nf_u32 thread_index(void)
{
#ifdef NF_SUBGROUPS
    /* Which items form a subgroup is the driver's choice, and teams need them adjacent. */
    return get_sub_group_id() * get_max_sub_group_size() + get_sub_group_local_id();
#else
    return get_local_id(0);
#endif
}

NF_FN nf_u32 block_index(void)
{
    return get_group_id(0);
}

NF_FN nf_u32 block_size(void)
{
    return get_local_size(0);
}

NF_FN nf_u32 block_count(void)
{
    return get_num_groups(0);
}

NF_FN void block_barrier(void)
{
    barrier(CLK_LOCAL_MEM_FENCE);
}

NF_FN float float_of_bits(nf_u32 bits)
{
    return as_float(bits);
}

NF_FN nf_u32 bits_of_float(float v)
{
    return as_uint(v);
}

/* OpenCL's quotient may be 2.5 units in the last place off; one correction mends that. */
NF_FN float divide(float a, float b)
{
    const float rough = a / b, mended = rough + fma(-rough, b, a) / b;
    return isfinite(mended) && rough != 0.0f ? mended : rough;
}

/* `count` is 2, 4 or 8. On a CPU a buffer may be the caller's own array, at any alignment. */
NF_FN void load_words(__global const char *from, int count, nf_u32 *words)
{
    if (NF_COMPACT) {
        for (int i = 0; i < count; i++)
            words[i] = ((__global const ushort *)from)[2 * i] |
                       (nf_u32)((__global const ushort *)from)[2 * i + 1] << 16;
    } else if (count == 2) {
        const uint2 two = *(__global const uint2 *)from;
        words[0] = two.x, words[1] = two.y;
    } else {
        NF_UNROLL
        for (int i = 0; i < count; i += 4) {
            const uint4 four = *(__global const uint4 *)(from + 4 * i);
            words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
        }
    }
}

NF_FN void store_words(__global char *to, int count, const nf_u32 *words)
{
    if (NF_COMPACT) {
        for (int i = 0; i < 2 * count; i++)
            ((__global ushort *)to)[i] = (ushort)(words[i / 2] >> i % 2 * 16);
    } else if (count == 2) {
        *(__global uint2 *)to = (uint2)(words[0], words[1]);
    } else {
        NF_UNROLL
        for (int i = 0; i < count; i += 4)
            *(__global uint4 *)(to + 4 * i) =
                (uint4)(words[i], words[i + 1], words[i + 2], words[i + 3]);
    }
}

/* Launches on an in-order queue never overlap. */
NF_FN void let_next_launch_start(void)
{
}

NF_FN void wait_for_last_launch(void)
{
}
