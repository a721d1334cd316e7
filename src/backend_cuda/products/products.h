/* The routes that only CUDA has for a Linear. docs/internals/cuda-products.md says which is taken
 * when. */
#ifndef NF_BACKEND_CUDA_PRODUCTS_PRODUCTS_H
#define NF_BACKEND_CUDA_PRODUCTS_PRODUCTS_H

#include "backend_cuda/device.h"

enum {
    NF_CUDA_SCRATCH_ALIGNMENT = 256, /* of each piece; cuBLASLt asks this of its workspace */
    NF_CUDA_VECTOR_BYTES = 16,
    NF_CUDA_SECTOR_FLOATS = 8,
};

/* A Linear as a route sees it. */
typedef struct nf_cuda_gemm {
    nf_linear_shape shape;
    nf_factor x, weight;
    bool allow_tf32;
    const nf_pass *epilogue;
    int64_t top, left; /* where the sums start in the epilogue's tensors */
    uint64_t scratch;  /* an aligned address */
} nf_cuda_gemm;

typedef struct nf_cuda_route {
    /* Whether it can do the epilogue. All can do one that only writes dense f32 rows. */
    bool (*finishes)(const nf_cuda_gemm *gemm);
    /* Depends on no alignment. */
    size_t (*scratch_bytes)(const nf_cuda_device *device, const nf_cuda_gemm *gemm);
    /* These run in the queue's scope. `load` says whether the route can take these addresses. */
    nf_status (*load)(nf_cuda_device *device, const nf_cuda_gemm *gemm, bool *usable);
    nf_status (*run)(nf_queue *queue, const nf_cuda_gemm *gemm);
    void (*describe)(nf_cuda_device *device, const nf_cuda_gemm *gemm, nf_text *text);
} nf_cuda_route;

/* Its parts are made at their first use, under the device's `loading` lock. */
typedef struct nf_cuda_products {
    bool has_tensor_cores; /* the GPU runs the kernels in this folder */
    bool saves_scratch;    /* even where that takes longer */
    struct nf_tensor_core_module *_Atomic module;
    atomic_bool library_settled;
    struct nf_cublaslt *library; /* NULL if there is none */
} nf_cuda_products;

static inline uint64_t nf_cuda_address(const nf_factor *factor)
{
    return (uintptr_t)factor->data + (uint64_t)factor->offset;
}

/* The stride of an axis of size 1 means nothing, so it gets that of a dense matrix. */
static inline nf_factor nf_cuda_plain_strides(nf_factor matrix, int64_t rows, int64_t columns)
{
    if (columns == 1)
        matrix.stride[1] = 1;
    if (rows == 1)
        matrix.stride[0] = columns;
    return matrix;
}

/* One of the epilogue's views as an (m, n) matrix. */
static inline nf_factor nf_cuda_matrix(const nf_cuda_gemm *gemm, const nf_view *view)
{
    const int64_t first = gemm->top * view->stride[NF_R0] + gemm->left * view->stride[NF_R1];
    const nf_factor matrix = {view->data,
                              view->offset + first * (int64_t)nf_dtype_size(view->dtype),
                              view->dtype,
                              {view->stride[NF_R0], view->stride[NF_R1]}};
    return nf_cuda_plain_strides(matrix, gemm->shape.m, gemm->shape.n);
}

static inline int64_t nf_cuda_pieces(int64_t whole, int64_t piece)
{
    return (whole + piece - 1) / piece;
}

static inline int64_t nf_cuda_align(int64_t bytes)
{
    return nf_cuda_pieces(bytes, NF_CUDA_SCRATCH_ALIGNMENT) * NF_CUDA_SCRATCH_ALIGNMENT;
}

/* Rows of f32 sums in scratch start at whole sectors. */
static inline int64_t nf_cuda_sums_pitch(nf_linear_shape shape)
{
    return nf_cuda_pieces(shape.n, NF_CUDA_SECTOR_FLOATS) * NF_CUDA_SECTOR_FLOATS;
}

static inline int64_t nf_cuda_sums_bytes(nf_linear_shape shape)
{
    return nf_cuda_align(shape.m * nf_cuda_sums_pitch(shape) * (int64_t)sizeof(float));
}

/* Whether f32 sums may wait in y: it is f32, and no operand is in place. */
static inline bool nf_cuda_y_takes_sums(const nf_pass *epilogue)
{
    const nf_view *y = &epilogue->y;
    for (int i = 0; i < epilogue->operand_count; i++) {
        const nf_view *operand = &epilogue->operands[i];
        if ((uintptr_t)operand->data + (uint64_t)operand->offset ==
            (uintptr_t)y->data + (uint64_t)y->offset)
            return false;
    }
    return y->dtype == NF_F32;
}

/* routes.c */
nf_status nf_cuda_open_products(nf_cuda_device *device, const nf_device_request *request);
void nf_cuda_close_products(nf_cuda_device *device);
nf_status nf_cuda_measure_product(nf_queue *queue, const nf_product *product,
                                  size_t *scratch_bytes);
nf_status nf_cuda_load_product(nf_queue *queue, const nf_product *product);
nf_status nf_cuda_run_product(nf_queue *queue, const nf_product *product, nf_address scratch);
void nf_cuda_describe_product(nf_queue *queue, const nf_product *product, nf_text *text);

/* split_route.c */
extern const nf_cuda_route nf_cuda_split_route;
double nf_cuda_split_seconds(const nf_cuda_device *device, const nf_cuda_gemm *gemm);

/* tensor_cores.c: 16-bit factors as they are. */
extern const nf_cuda_route nf_cuda_direct_route;
nf_status nf_cuda_find_tensor_cores(const nf_cuda_device *device, bool *found);
void nf_cuda_close_tensor_cores(nf_cuda_products *products);
bool nf_cuda_direct_takes(const nf_cuda_gemm *gemm);
bool nf_cuda_tiles_fill(const nf_cuda_device *device, nf_linear_shape shape);

/* cublaslt.c */
extern const nf_cuda_route nf_cuda_library_route;
const char *nf_cuda_blas_name(nf_device *base);
void nf_cuda_close_library(nf_cuda_products *products);
bool nf_cuda_library_takes(const nf_cuda_gemm *gemm);
int64_t nf_cuda_library_calls(const nf_cuda_gemm *gemm);

#endif
