/* What the split and direct routes share: our own tensor-core kernels. */
#ifndef NF_BACKEND_CUDA_PRODUCTS_TENSOR_CORES_H
#define NF_BACKEND_CUDA_PRODUCTS_TENSOR_CORES_H

#include "backend_cuda/products/arguments.h"
#include "backend_cuda/products/products.h"

enum { NF_SPLIT_KERNEL, NF_REPAIR_KERNEL, NF_FIRST_MULTIPLY_KERNEL };
enum { NF_TALL_TILE = 256 };

static inline int64_t nf_cuda_least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t nf_cuda_count_tiles(nf_linear_shape shape, int rows)
{
    return nf_cuda_pieces(shape.m, rows) * nf_cuda_pieces(shape.n, NF_TILE_COLUMNS);
}

static inline bool nf_cuda_has_dense_rows(const nf_factor *factor, int64_t k)
{
    return factor->stride[1] == 1 && factor->stride[0] >= k && factor->stride[0] <= INT32_MAX;
}

/* Dense ones that the copy engine takes, if the first is at an aligned address. */
static inline bool nf_cuda_has_aligned_rows(const nf_factor *factor, int64_t k)
{
    return nf_cuda_has_dense_rows(factor, k) &&
           factor->stride[0] * (int64_t)nf_dtype_size(factor->dtype) % NF_CUDA_VECTOR_BYTES == 0;
}

nf_status nf_cuda_load_tensor_cores(nf_cuda_device *device);
nf_status nf_cuda_launch_tensor_kernel(nf_queue *queue, int kernel, int64_t blocks, int64_t threads,
                                       void *argument);

nf_matrix nf_cuda_matrix_of(nf_factor factor);
nf_rows nf_cuda_rows_of(const nf_factor *factor, int64_t count); /* which must be dense */
bool nf_cuda_kernels_finish(const nf_cuda_gemm *gemm);

/* The time of one line of every tile, and the kernel that takes it. */
double nf_cuda_line_seconds(const nf_cuda_device *device, nf_linear_shape shape,
                            enum nf_factors factors);
const char *nf_cuda_multiply_name(const nf_cuda_device *device, nf_linear_shape shape,
                                  enum nf_factors factors);

/* Several launches pass their sums on in y if they can, or else in these first bytes of scratch. */
int64_t nf_cuda_earlier_bytes(const nf_cuda_gemm *gemm, nf_linear_shape shape, int64_t lines);

/* The caller fills in the rows and the doubts of `arguments`. A row is as long as `length` 16-bit
 * values. */
nf_status nf_cuda_multiply(nf_queue *queue, const nf_cuda_gemm *gemm, enum nf_factors factors,
                           int64_t length, nf_multiply_arguments *arguments);

#endif
