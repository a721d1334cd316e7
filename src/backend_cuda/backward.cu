/* The backward kernels of one vector length, NF_VEC. Each length is a module of its own. */

/* Each file builds on those before it. */
/* clang-format off */
#include "gpu_common/backward/instances.h"
#include "backend_cuda/target.cuh"
#include "gpu_common/kernels/memory.h"
#include "gpu_common/kernels/formulas.h"
#include "gpu_common/kernels/steps.h"
#include "gpu_common/kernels/records.h"
#include "gpu_common/kernels/statistics.h"
#include "gpu_common/kernels/merge.h"
#include "gpu_common/backward/kernels/derivatives.h"
#include "gpu_common/backward/kernels/fold.h"
#include "gpu_common/backward/kernels/merge.h"

/* OpenCL compiles these once for each instance, with the four constants as macros. */
template <int NF_MODE, int NF_STATISTIC, nf_u64 NF_BEFORE, nf_u64 NF_AFTER> struct instance {
#include "gpu_common/backward/kernels/tiles.h"
#include "gpu_common/backward/kernels/chain.h"
#include "gpu_common/backward/kernels/statistic.h"
#include "gpu_common/backward/kernels/sums.h"
#include "gpu_common/backward/kernels/walk.h"
};
/* clang-format on */

#define NF_THREADS(mode) ((mode)&NF_WORK_ACROSS ? NF_ROWS_THREADS : NF_WALK_THREADS)

#define NF_DEFINE(name, mode, argument, ...)                                                       \
    extern "C" __global__ void __launch_bounds__(NF_THREADS(mode),                                 \
                                                 NF_BACK_OCCUPANCY / NF_THREADS(mode))             \
        nf_##name(const __grid_constant__ argument launch)                                         \
    {                                                                                              \
        extern __shared__ float4 shared[];                                                         \
        const nf_buffers buffers;                                                                  \
        __VA_ARGS__(&launch, &buffers, (float *)shared);                                           \
    }

#define NF_DEFINE_merge_sums(name, mode, statistic, before, after)                                 \
    NF_DEFINE(name, mode, nf_merge_launch, merge_sums)
#define NF_DEFINE_backward(name, mode, statistic, before, after)                                   \
    NF_DEFINE(name, mode, nf_back_launch, instance<mode, statistic, before, after>::backward)
#define NF_DEFINE_KERNEL(name, body, vector, mode, statistic, before, after)                       \
    NF_DEFINE_##body(name, NF_MODE_##mode, NF_STAT_##statistic, before, after)

#if NF_VEC == 1
NF_BACK_KERNELS_OF_1(NF_DEFINE_KERNEL)
#elif NF_VEC == 4
NF_BACK_KERNELS_OF_4(NF_DEFINE_KERNEL)
#else
NF_BACK_KERNELS_OF_8(NF_DEFINE_KERNEL)
#endif
