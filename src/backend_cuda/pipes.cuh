/* Pipes (gpu/forward/pipe.h), from compute capability 9.0. Each block runs the shared source of one
 * of the split pass's three kernels, so the bits are the same as theirs.
 *
 * A block waits only for blocks with lower numbers, which are running or done if blocks start in
 * order. CUDA doesn't promise that order, so the host uses pipes only on the architecture where it
 * has been tested, and every wait ends at NF_MAX_POLLS. */
#include "gpu/forward/pipe.h"

#include "backend_cuda/key.cuh"
#include "backend_cuda/target.cuh"

/* Each word of a record that is not yet written. */
static constexpr nf_u32 unwritten = 0xffffffffu;

/* What L2 does with the lines that an access touches. */
NF_FN nf_u64 cache_policy(bool evict_first)
{
    nf_u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return evict_first ? first : normal;
}

#undef NF_FN
#define NF_FN __device__ __forceinline__
#undef NF_SELDOM
#define NF_SELDOM NF_FN
#define NF_IN_PIPE

/* The shared source as members, where the functions below hide those of target.cuh. */
template <int NF_VEC, NF_KEY_PARAMETERS> struct stage {
    nf_u32 block;
    nf_u64 policy;

/* Each file builds on those before it. */
/* clang-format off */
#include "gpu/device/memory.h"
#include "gpu/device/formulas.h"
#include "gpu/device/rare.h"
#include "gpu/device/steps.h"
#include "gpu/device/rotation.h"
#include "gpu/device/records.h"
#include "gpu/device/statistics.h"
#include "gpu/device/merge.h"
#include "gpu/device/inner.h"
#include "gpu/device/forward/staging.h"
#include "gpu/device/forward/chain.h"
#include "gpu/device/forward/sectors.h"
#include "gpu/device/forward/rows.h"
#include "gpu/device/forward/parts.h"
#include "gpu/device/forward/strips.h"
#include "gpu/device/forward/table.h"
#include "gpu/device/forward/columns.h"
    /* clang-format on */

    NF_FN nf_u32 block_index()
    {
        return block;
    }

    NF_FN nf_u32 block_size()
    {
        return NF_PIPE_THREADS;
    }

    /* Only records must wait, and those do so themselves. */
    NF_FN void wait_for_last_launch()
    {
    }

    /* What is applied is in L2 already. */
    NF_FN void prefetch_line(const char *)
    {
    }

    NF_FN nf_u32 load_single(int type, const char *from)
    {
        nf_u32 word;
        if (type == NF_TYPE_F32)
            asm volatile("ld.global.L2::cache_hint.u32 %0, [%1], %2;"
                         : "=r"(word)
                         : "l"(from), "l"(policy));
        else
            asm volatile("ld.global.L2::cache_hint.u16 %0, [%1], %2;"
                         : "=r"(word)
                         : "l"(from), "l"(policy));
        return word;
    }

    NF_FN void store_single(int type, char *to, float v)
    {
        if (type == NF_TYPE_F32)
            asm volatile("st.global.L2::cache_hint.f32 [%1], %0, %2;"
                         :
                         : "f"(v), "l"(to), "l"(policy));
        else
            asm volatile("st.global.L2::cache_hint.u16 [%1], %0, %2;"
                         :
                         : "r"(pack(type, v, v)), "l"(to), "l"(policy));
    }

    NF_FN void load_words(const char *from, int count, nf_u32 *words)
    {
        if (count == 2) {
            asm volatile("ld.global.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
                         : "=r"(words[0]), "=r"(words[1])
                         : "l"(from), "l"(policy));
            return;
        }
        NF_UNROLL
        for (int i = 0; i < count; i += 4) {
            nf_u32 *w = words + i;
            asm volatile("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                         : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                         : "l"(from + 4 * i), "l"(policy));
        }
    }

    NF_FN void store_words(char *to, int count, const nf_u32 *words)
    {
        if (count == 2) {
            asm volatile("st.global.L2::cache_hint.v2.u32 [%2], {%0, %1}, %3;"
                         :
                         : "r"(words[0]), "r"(words[1]), "l"(to), "l"(policy));
            return;
        }
        NF_UNROLL
        for (int i = 0; i < count; i += 4) {
            const nf_u32 *w = words + i;
            asm volatile("st.global.L2::cache_hint.v4.u32 [%4], {%0, %1, %2, %3}, %5;"
                         :
                         : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(to + 4 * i),
                           "l"(policy));
        }
    }

    /* Each word says for itself whether it is there, so no fence is needed. */
    NF_FN bool has_arrived(nf_record r)
    {
        return max(max(bits_of_float(r.count), bits_of_float(r.center)),
                   max(bits_of_float(r.low), bits_of_float(r.sum))) != unwritten;
    }

    NF_FN nf_record load_record(const char *from)
    {
        nf_record r;
        asm volatile("griddepcontrol.wait;\n"
                     "ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(r.count), "=f"(r.center), "=f"(r.low), "=f"(r.sum)
                     : "l"(from)
                     : "memory");
        return r;
    }

    /* The mark is a NaN, and so is the number below it. */
    NF_FN void store_record(char *to, nf_record record)
    {
        const float fields[] = {record.count, record.center, record.low, record.sum};
        ::wait_for_last_launch();
        NF_UNROLL
        for (int i = 0; i < 4; i++)
            asm volatile("st.relaxed.gpu.global.u32 [%0], %1;"
                         :
                         : "l"(to + 4 * i), "r"(min(bits_of_float(fields[i]), unwritten - 1))
                         : "memory");
    }

    /* The merge kernel, for some groups of one unit. */
    NF_FN void merge_unit(const nf_pipe_launch *pipe, nf_u32 unit, float *shared)
    {
        const nf_launch *launch = (const nf_launch *)pipe->merge;
        const nf_buffers buffers;
        nf_u32 group = block * block_size() + thread_index();
        const nf_u32 lane = take(&group, launch->shape.rows.lanes);
        const bool inside = group < pipe->groups;
        const nf_place place = place_of_group(launch, unit * pipe->groups + group);
        const nf_record record =
            merge_group(launch, &buffers, family_of(NF_STATISTIC), &place, inside, lane, shared);
        if (inside && lane == 0) {
            store_record(record_address(&pipe->apply, &buffers, &place, 0), record);
            write_group_outputs(launch, &buffers, NF_STATISTIC, &place, record);
        }
    }
};

template <bool in_columns, int vector, int statistic, int steps_before, nf_u32... codes>
static NF_FN void run_pipe(const nf_pipe_launch *pipe, float *shared)
{
    stage<vector, NF_MODE_PARTIAL, statistic, steps_before, codes...> first;
    stage<vector, NF_MODE_GIVEN, statistic, steps_before, codes...> second;
    const nf_buffers buffers;
    nf_u32 unit = blockIdx.x;
    nf_u32 index = first.take(&unit, pipe->period);
    if (index < pipe->merges) {
        first.block = index;
        if (unit - 1 < pipe->units)
            first.merge_unit(pipe, unit - 1, shared);
        return;
    }

    index -= pipe->merges;
    const nf_u32 in_cell = first.take(&index, pipe->cell);
    if (in_cell == 0) {
        first.block = unit * pipe->measures + index;
        first.policy = cache_policy(index < pipe->first_kept);
        if (unit < pipe->units && in_columns)
            first.columns(&pipe->measure, &buffers, shared);
        else if (unit < pipe->units)
            first.row_parts(&pipe->measure, &buffers, shared);
        return;
    }

    const nf_u32 slot = unit * pipe->slots.value + index * (pipe->cell.value - 1) + in_cell - 1;
    if (slot < pipe->lag)
        return;
    unit = slot - pipe->lag;
    index = first.take(&unit, pipe->slots);
    if (unit >= pipe->units || index >= pipe->applies)
        return;
    second.block = unit * pipe->applies + (pipe->reverses ? pipe->applies - 1 - index : index);
    second.policy = cache_policy(true);
    if (in_columns)
        second.columns(&pipe->apply, &buffers, shared);
    else
        second.long_rows(&pipe->apply, &buffers, shared);
}

#define NF_IN_COLUMNS_pipe_rows false
#define NF_IN_COLUMNS_pipe_columns true

/* Blocks on a multiprocessor, as forward.cuh has them for the launches that a pipe stands for. */
#define NF_BLOCKS_pipe_rows(K) (K::NF_HAS_SECOND_SLOT ? 2 : K::NF_HAS_SLOTS ? 3 : 4)
#define NF_BLOCKS_pipe_columns(K) (K::NF_HAS_SLOTS || K::NF_HAS_MANY_OPERANDS ? 2 : 3)

/* The arguments are a row of gpu/built_in.h. */
#define NF_DEFINE_KERNEL(name, body, vector, mode, ...)                                            \
    using key_of_##name = stage<vector, mode, __VA_ARGS__>;                                        \
    extern "C" __global__ void __launch_bounds__(NF_PIPE_THREADS, NF_BLOCKS_##body(key_of_##name)) \
        nf_##name(const __grid_constant__ nf_pipe_launch pipe)                                     \
    {                                                                                              \
        extern __shared__ float4 shared[];                                                         \
        run_pipe<NF_IN_COLUMNS_##body, vector, __VA_ARGS__>(&pipe, (float *)shared);               \
    }
