/* All that a backward kernel for vectors of NF_VEC needs, under nvcc or NVRTC. */

/* Each file builds on those before it. */
/* clang-format off */
#include "gpu/backward/launch.h"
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
#include "backend_cuda/cluster_sums.cuh"
#include "gpu/device/backward/derivatives.h"
#include "gpu/device/backward/fold.h"
#include "gpu/device/backward/merge.h"

template <NF_KEY_PARAMETERS> struct keyed {
#include "gpu/device/inner.h"
#include "gpu/device/backward/tiles.h"
#include "gpu/device/backward/ring.h"
#include "gpu/device/backward/staging.h"
#include "gpu/device/backward/operations.h"
#include "gpu/device/backward/tape.h"
#include "gpu/device/backward/early.h"
#include "gpu/device/backward/trips.h"
#include "gpu/device/backward/chain.h"
#include "gpu/device/backward/statistic.h"
#include "gpu/device/backward/rotate.h"
#include "gpu/device/backward/sums.h"
#include "gpu/device/backward/walk.h"
};
/* clang-format on */

#define NF_THREADS(mode) ((mode)&NF_WORK_ACROSS ? NF_ROWS_THREADS : NF_WALK_THREADS)

/* Whether a key's kernel holds so little that half as many blocks again fit a multiprocessor: it
 * has no statistic, no gradient but x's, and few tiles to keep for the way back. */
template <typename... Codes>
__host__ __device__ constexpr bool is_light(int statistic, int, nf_u32 x, Codes... codes)
{
    int tiles = 0;
    bool is_plain = x != 0 && statistic == NF_STAT_NONE;
    const nf_u32 all[] = {0, (nf_u32)codes...};
    for (const nf_u32 code : all) {
        const int op = NF_CODE_OP(code);
        is_plain = is_plain && NF_CODE_GRADIENT(code) == 0;
        tiles += (op >= 0 && op < NF_OP_ROUND_F16) || (code & NF_CODE_STREAMS) ||
                 (op == NF_OP_MUL && NF_CODE_ACCESS(code) == NF_ACCESS_SLOT);
    }
    return is_plain && tiles <= 2;
}

#define NF_DEFINE(name, mode, light, argument, ...)                                                \
    extern "C" __global__ void __launch_bounds__(NF_THREADS(mode),                                 \
                                                 NF_BACK_OCCUPANCY / NF_THREADS(mode) + (light))   \
        nf_##name(const __grid_constant__ argument launch)                                         \
    {                                                                                              \
        extern __shared__ float4 shared[];                                                         \
        const nf_buffers buffers;                                                                  \
        __VA_ARGS__(&launch, &buffers, (float *)shared);                                           \
    }

/* The arguments are a row of gpu/built_in.h. The interpreter's key has the one code 0. */
#define NF_DEFINE_KERNEL(name, body, vector, mode, ...)                                            \
    NF_DEFINE(name, mode, is_light(__VA_ARGS__), nf_back_launch, keyed<mode, __VA_ARGS__>::body)
