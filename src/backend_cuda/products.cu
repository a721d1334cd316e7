/* The product kernels that CUDA shares with OpenCL, as a module of their own. */
#define NF_VEC 4

/* Each file builds on those before it. */
/* clang-format off */
#include "gpu/general.h"
#include "gpu/products/launch.h"
#include "backend_cuda/target.cuh"
#include "gpu/device/memory.h"
#include "gpu/device/formulas.h"
#include "gpu/device/products/sums.h"
#include "gpu/device/products/direct.h"
#include "gpu/device/products/tiles.h"
#include "gpu/device/products/few_rows.h"
/* clang-format on */

/* Each body's largest block and the blocks that must fit a multiprocessor. With two big tiles, one
 * multiplies while the other waits at a barrier or writes its outputs. */
#define NF_BOUNDS_big_tiles 256, 2
#define NF_BOUNDS_small_tiles 64, 6
#define NF_BOUNDS_one_row 128, 6
#define NF_BOUNDS_few_rows 128, 4
#define NF_BOUNDS_direct_product 256, 2

#define NF_DEFINE_KERNEL(name, body, ...)                                                          \
    extern "C" __global__ void __launch_bounds__(NF_BOUNDS_##body)                                 \
        nf_##name(const __grid_constant__ nf_product_launch launch)                                \
    {                                                                                              \
        extern __shared__ float4 shared[];                                                         \
        const nf_buffers buffers;                                                                  \
        body(&launch, &buffers, (float *)shared);                                                  \
    }

NF_PRODUCT_KERNELS(NF_DEFINE_KERNEL)
