/* The tensor-core kernels, a module of their own for sm_90a. */

#define NF_VEC 4

/* Each file builds on those before it. */
/* clang-format off */
#include "gpu/launch.h"
#include "backend_cuda/target.cuh"
#include "gpu/device/memory.h"
#include "gpu/device/formulas.h"
#include "backend_cuda/products/arguments.h"

/* A plain cast: with __cvta_global_to_generic, nvcc 13.0 never finishes compiling these kernels. */
template <typename T> NF_FN T *global(nf_u64 address)
{
    return (T *)address;
}

#include "backend_cuda/products/hopper.cuh"
#include "backend_cuda/products/split.cuh"
#include "backend_cuda/products/epilogue.cuh"
#include "backend_cuda/products/strips.cuh"
#include "backend_cuda/products/repair.cuh"
#include "backend_cuda/products/ring.cuh"
#include "backend_cuda/products/in_flight.cuh"
#include "backend_cuda/products/multiply.cuh"
/* clang-format on */

extern "C" __global__ void __launch_bounds__(NF_SPLIT_THREADS, 2)
    nf_split(const __grid_constant__ nf_split_arguments arguments)
{
    split_rows(arguments);
}

extern "C" __global__ void __launch_bounds__(NF_REPAIR_THREADS, 1)
    nf_repair(const __grid_constant__ nf_repair_arguments arguments)
{
    repair(arguments);
}

#define NF_DEFINE_KERNEL(name, factors, rows)                                                      \
    extern "C" __global__ void __launch_bounds__(NF_MULTIPLY_THREADS, 1)                           \
        nf_##name(const __grid_constant__ nf_multiply_arguments arguments)                         \
    {                                                                                              \
        multiplier<factors, rows>::run(arguments);                                                 \
    }

NF_MULTIPLY_KERNELS(NF_DEFINE_KERNEL)
