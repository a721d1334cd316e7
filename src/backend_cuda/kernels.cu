/* The CUDA kernels of one vector length, NF_VEC. Each length is a module of its own. */

/* Each file builds on those before it. */
/* clang-format off */
#include "gpu_common/instances.h"
#include "backend_cuda/target.cuh"
#include "gpu_common/kernels/memory.h"
#include "gpu_common/kernels/formulas.h"
#include "gpu_common/kernels/steps.h"
#include "gpu_common/kernels/records.h"
#include "gpu_common/kernels/statistics.h"
#include "gpu_common/kernels/merge.h"
#include "backend_cuda/cluster.cuh"

/* OpenCL compiles these once for each instance, with the four constants as macros. */
template <int NF_MODE, int NF_STATISTIC, nf_u64 NF_BEFORE, nf_u64 NF_AFTER> struct instance {
#include "gpu_common/kernels/chain.h"
#include "gpu_common/kernels/sectors.h"
#include "gpu_common/kernels/rows.h"
#include "gpu_common/kernels/parts.h"
#include "gpu_common/kernels/strips.h"
#include "gpu_common/kernels/table.h"
#include "gpu_common/kernels/columns.h"
    NF_FN void merge(const nf_launch *launch, const nf_buffers *buffers, float *shared)
    {
        ::merge(launch, buffers, shared);
    }
};
/* clang-format on */

/* The more tiles are in flight, the better memory is kept busy, so registers are capped at what
 * each kernel can do with: its largest block, and how many of those must fit a multiprocessor. */
#define NF_BOUNDS_long_rows(mode) 1024, 1
#define NF_BOUNDS_row_parts(mode) 256, 4
#define NF_BOUNDS_short_rows(mode) 256, 3
#define NF_BOUNDS_columns(mode)                                                                    \
    256, NF_VEC < 8 || (mode) == NF_MODE_PARTIAL || (mode) == NF_MODE_GIVEN ? 3 : 2
#define NF_BOUNDS_merge(mode) 256, 1

#define NF_DEFINE_KERNEL(name, body, vector, mode, statistic, before, after)                       \
    extern "C" __global__ void __launch_bounds__(NF_BOUNDS_##body(NF_MODE_##mode))                 \
        nf_##name(const __grid_constant__ nf_launch launch)                                        \
    {                                                                                              \
        [[maybe_unused]] extern __shared__ float4 shared[];                                        \
        [[maybe_unused]] const nf_buffers buffers;                                                 \
        if constexpr (NF_MODE_##mode != NF_MODE_CLUSTER || __CUDA_ARCH__ >= 900)                   \
            instance<NF_MODE_##mode, NF_STAT_##statistic, before, after>::body(&launch, &buffers,  \
                                                                               (float *)shared);   \
    }

#if NF_VEC == 1
NF_KERNELS_OF_1(NF_DEFINE_KERNEL)
#elif NF_VEC == 4
NF_KERNELS_OF_4(NF_DEFINE_KERNEL)
#else
NF_KERNELS_OF_8(NF_DEFINE_KERNEL)
#endif
