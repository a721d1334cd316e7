/* The part of cuBLASLt's interface that we call, so that a build doesn't need its headers. It is
 * the same in versions 12 and 13. */
#ifndef NF_BACKEND_CUDA_PRODUCTS_CUBLASLT_H
#define NF_BACKEND_CUDA_PRODUCTS_CUBLASLT_H

#include <stddef.h>
#include <stdint.h>

enum { LT_SUCCESS = 0 };
enum { LT_TYPE_F32 = 0, LT_TYPE_F16 = 2, LT_TYPE_BF16 = 14 };
enum { LT_COMPUTE_F32 = 68, LT_COMPUTE_TF32 = 77 };
enum { LT_TRANSPOSE_A = 3, LT_TRANSPOSE_B = 4, LT_EPILOGUE = 7, LT_BIAS_POINTER = 8 };
enum { LT_EPILOGUE_NONE = 1, LT_EPILOGUE_BIAS = 4 };
enum { LT_MAX_WORKSPACE = 1, LT_REDUCTION_MASK = 3, LT_ALIGNMENT_A = 5 /* then B, C and D */ };
enum { LT_REDUCE_IN_COMPUTE_TYPE = 2 };

typedef struct lt_algorithm {
    uint64_t data[8];
} lt_algorithm;

typedef struct lt_heuristic {
    lt_algorithm algorithm;
    size_t workspace_bytes;
    int status;
    float waves;
    int reserved[4];
} lt_heuristic;

/* X(result, name, parameters). Handles and descriptors are opaque pointers. */
/* clang-format off */
#define NF_CUBLASLT_FUNCTIONS(X) \
    X(size_t, cublasLtGetVersion, (void)) \
    X(const char *, cublasLtGetStatusString, (int status)) \
    X(int, cublasLtCreate, (void **handle)) \
    X(int, cublasLtDestroy, (void *handle)) \
    X(int, cublasLtMatmulDescCreate, (void **operation, int compute, int scale_type)) \
    X(int, cublasLtMatmulDescSetAttribute, (void *operation, int name, const void *value, size_t bytes)) \
    X(int, cublasLtMatmulDescDestroy, (void *operation)) \
    X(int, cublasLtMatrixLayoutCreate, (void **layout, int type, uint64_t rows, uint64_t columns, int64_t pitch)) \
    X(int, cublasLtMatrixLayoutDestroy, (void *layout)) \
    X(int, cublasLtMatmulPreferenceCreate, (void **preference)) \
    X(int, cublasLtMatmulPreferenceSetAttribute, (void *preference, int name, const void *value, size_t bytes)) \
    X(int, cublasLtMatmulPreferenceDestroy, (void *preference)) \
    X(int, cublasLtMatmulAlgoGetHeuristic, (void *handle, void *operation, void *a, void *b, void *c, void *d, \
                                            void *preference, int wanted, lt_heuristic *results, int *found)) \
    X(int, cublasLtMatmul, (void *handle, void *operation, const float *alpha, const void *a, void *a_layout, \
                            const void *b, void *b_layout, const float *beta, const void *c, void *c_layout, \
                            void *d, void *d_layout, const lt_algorithm *algorithm, void *workspace, \
                            size_t workspace_bytes, void *stream))
/* clang-format on */

typedef struct lt_functions {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): `parameters` brings its own */
#define NF_POINTER(result, name, parameters) result(*name) parameters;
    NF_CUBLASLT_FUNCTIONS(NF_POINTER)
#undef NF_POINTER
} lt_functions;

#endif
