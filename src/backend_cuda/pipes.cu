/* The pipes that ship, and the launch that comes before any pipe. */
#if __CUDA_ARCH__ >= 900
#include "backend_cuda/pipes.cuh"
#include "gpu/built_in.h"

extern "C" __global__ void __launch_bounds__(NF_PIPE_THREADS)
    nf_clear_records(const nf_clear_launch launch)
{
    let_next_launch_start();
    uint4 *records = (uint4 *)buffer_at(nullptr, 0, launch.offset);
    for (nf_i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < launch.count;
         i += gridDim.x * blockDim.x)
        records[i] = make_uint4(unwritten, unwritten, unwritten, unwritten);
}

NF_BUILT_IN_PIPES(NF_DEFINE_KERNEL)

#include "backend_cuda/grid.cuh"
#endif
