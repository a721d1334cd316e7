/* All that a backward kernel for vectors of NF_VEC needs, under nvcc or NVRTC. */

/* Each file builds on those before it. */
/* clang-format off */
#include "gpu_common/backward/launch.h"
#include "backend_cuda/key.cuh"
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

template <NF_KEY_PARAMETERS> struct keyed {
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

/* The arguments are a row of gpu_common/built_in.h. The interpreter's key has the one code 0. */
#define NF_DEFINE_KERNEL(name, body, vector, mode, ...)                                            \
    NF_DEFINE(name, mode, nf_back_launch, keyed<mode, __VA_ARGS__>::body)
