/* What the shared kernels need from OpenCL C 1.2, without any extension. */

#pragma OPENCL FP_CONTRACT OFF

#define NF_FN static inline __attribute__((always_inline))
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

#define NF_EACH_BUFFER(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11)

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
    return get_local_id(0);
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

/* OpenCL promises nothing of the native functions; NF_NATIVE says that the vendor does. */
NF_FN float fast_exp2(float v)
{
    return NF_NATIVE ? native_exp2(v) : exp2(v);
}

NF_FN float fast_reciprocal(float v)
{
    return NF_NATIVE ? native_recip(v) : 1.0f / v;
}

/* OpenCL's quotient may be 2.5 units in the last place off; one correction mends that. */
NF_FN float divide(float a, float b)
{
    const float rough = a / b, mended = rough + fma(-rough, b, a) / b;
    return isfinite(mended) && rough != 0.0f ? mended : rough;
}

NF_FN float max_or_nan(float a, float b)
{
    return a < b || isnan(b) ? b : a;
}

NF_FN float unpack_f16(nf_u32 word, int high)
{
    const ushort bits = (ushort)(high ? word >> 16 : word);
    return vload_half(0, (const half *)&bits);
}

NF_FN nf_u32 pack_f16(float low, float high)
{
    ushort l, h;
    vstore_half_rte(low, 0, (half *)&l);
    vstore_half_rte(high, 0, (half *)&h);
    return l | (nf_u32)h << 16;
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

NF_FN void prefetch_line(__global const char *at)
{
    if (!NF_COMPACT)
        prefetch(at, 1);
}

/* Launches on an in-order queue never overlap. */
NF_FN void let_next_launch_start(void)
{
}

NF_FN void wait_for_last_launch(void)
{
}

/* A team is a power of two of the block's threads. */
typedef struct nf_team {
    nf_u32 width, lane;
    __local float *shared;
} nf_team;

NF_FN nf_team team_of(nf_u32 width, nf_u32 lane, __local float *shared)
{
    const nf_team team = {width, lane, shared};
    return team;
}

NF_FN float combine(int how, float a, float b)
{
    return how == NF_REDUCE_SUM ? a + b : max_or_nan(a, b);
}

/* Combines `count` adjacent values: 1, 2, or a multiple of 4. */
NF_FN float combine_run(int how, __local const float *run, nf_u32 count)
{
    if (count < 4)
        return count == 1 ? run[0] : combine(how, run[0], run[1]);
    float total = how == NF_REDUCE_SUM ? 0.0f : -INFINITY;
    for (nf_u32 i = 0; i < count / 4; i++) {
        const float4 four = ((__local const float4 *)run)[i];
        total = combine(how, total,
                        combine(how, combine(how, four.x, four.y), combine(how, four.z, four.w)));
    }
    return total;
}

/* A wider team first folds onto this many values, and then every thread reads those. */
enum { NF_FOLDED = 16 };

/* Combines each of `count` values over the team, and gives every thread the same result. A kernel
 * uses each of the slots [slot, slot + count) once, which saves a barrier. */
NF_FN void team_reduce(const nf_team *team, int how, int slot, int count, float *values)
{
    const nf_u32 size = block_size(), lane = team->lane;
    __local float *own = team->shared + slot * size + (thread_index() - lane);
    NF_UNROLL
    for (int i = 0; i < count; i++)
        own[i * size + lane] = values[i];
    block_barrier();
    /* Only the long kernel has wide teams, and it reduces at most two values. */
    const nf_u32 width = how == NF_REDUCE_FIRST ? 1 : team->width;
    if (count <= 2 && (width > NF_FOLDED || NF_COMPACT)) {
        if (lane < NF_FOLDED && width > NF_FOLDED) {
            for (nf_u32 other = lane + NF_FOLDED; other < team->width; other += NF_FOLDED) {
                NF_UNROLL
                for (int i = 0; i < count; i++)
                    values[i] = combine(how, values[i], own[i * size + other]);
            }
            NF_UNROLL
            for (int i = 0; i < count; i++)
                own[i * size + lane] = values[i];
        }
        block_barrier();
    }
    NF_UNROLL
    for (int i = 0; i < count; i++)
        values[i] = combine_run(how, own + i * size, min(width, (nf_u32)NF_FOLDED));
}
