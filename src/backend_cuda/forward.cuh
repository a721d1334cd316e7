/* All that a forward kernel for vectors of NF_VEC needs, under nvcc or NVRTC. */

/* Each file builds on those before it. */
/* clang-format off */
#include "gpu/launch.h"
#include "backend_cuda/key.cuh"
#include "backend_cuda/target.cuh"
#include "gpu/device/memory.h"
#include "gpu/device/formulas.h"
#include "gpu/device/rare.h"
#include "gpu/device/steps.h"
#include "gpu/device/rotation.h"
#include "gpu/device/records.h"
#include "gpu/device/statistics.h"
#include "gpu/device/merge.h"
#include "backend_cuda/cluster.cuh"

template <NF_KEY_PARAMETERS> struct keyed {
#include "gpu/device/inner.h"
#include "gpu/device/forward/staging.h"
#include "gpu/device/forward/chain.h"
#include "gpu/device/forward/sectors.h"
#include "gpu/device/forward/rows.h"
#include "gpu/device/forward/parts.h"
#include "gpu/device/forward/strips.h"
#include "gpu/device/forward/table.h"
#include "gpu/device/forward/columns.h"
#include "gpu/device/forward/windows.h"
    NF_FN void merge(const nf_launch *launch, const nf_buffers *buffers, float *shared)
    {
        ::merge(launch, buffers, shared);
    }
};
/* clang-format on */

/* The more tiles are in flight, the better memory is kept busy, so registers are capped at what
 * each kernel can do with: its largest block, and how many of those must fit a multiprocessor. */
#define NF_BOUNDS_long_rows(mode, K)                                                               \
    K::NF_HAS_SECOND_SLOT ? NF_THREADS_WITH_SLOTS : K::NF_HAS_SLOTS ? 768 : 1024, 1
#define NF_BOUNDS_row_parts(mode, K) 256, K::NF_HAS_SLOTS ? 2 : 4
#define NF_BOUNDS_short_rows(mode, K)                                                              \
    256, K::NF_HAS_SLOTS && (!K::NF_MAY_ROTATE || K::NF_HAS_F32) ? 2 : 3
#define NF_BOUNDS_columns(mode, K)                                                                 \
    256, !K::NF_HAS_SLOTS && (NF_VEC < 8 || (!K::NF_HAS_MANY_OPERANDS &&                           \
                                             ((mode) == NF_MODE_PARTIAL ||                         \
                                              (mode) == NF_MODE_GIVEN || K::NF_HAS_TAIL)))         \
             ? 3                                                                                   \
             : 2
#define NF_BOUNDS_windows(mode, K)                                                                 \
    256, NF_VEC > 1 || !NF_KNOWS_DEPTH ? 2 : K::NF_POOLED < NF_POOLED_SINGLES ? 4 : 3
#define NF_BOUNDS_merge(mode, K) 256, 1

/* The arguments are a row of gpu/built_in.h. The interpreter's key has the one code 0. */
#define NF_DEFINE_KERNEL(name, body, vector, mode, ...)                                            \
    using key_of_##name = keyed<mode, __VA_ARGS__>;                                                \
    extern "C" __global__ void __launch_bounds__(NF_BOUNDS_##body(mode, key_of_##name))            \
        nf_##name(const __grid_constant__ nf_launch launch)                                        \
    {                                                                                              \
        [[maybe_unused]] extern __shared__ float4 shared[];                                        \
        [[maybe_unused]] const nf_buffers buffers;                                                 \
        if constexpr (((mode) & ~NF_MODE_WITH_TAIL) != NF_MODE_CLUSTER || __CUDA_ARCH__ >= 900)    \
            key_of_##name::body(&launch, &buffers, (float *)shared);                               \
    }
