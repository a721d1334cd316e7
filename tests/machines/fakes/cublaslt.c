/* The fake cuBLASLt. It is compiled against NVIDIA's header, whose comments give the rules. */
#include "machines/fakes/libcuda.h"

#include <cublasLt.h>

typedef struct operation {
    int32_t transposed[2];
    uint32_t epilogue;
    CUdeviceptr bias;
} operation;

typedef struct matrix {
    uint64_t rows, columns, pitch, value_bytes;
} matrix;

/* What an algorithm was chosen for. It travels in the algorithm's opaque words. */
typedef struct wishes {
    uint64_t workspace_bytes;
    uint32_t reductions, alignments[4];
} wishes;

enum { WORKSPACE_ALIGNMENT = 256 };

static cublasStatus_t status_of(const char *function)
{
    return is_to_fail(function) ? CUBLAS_STATUS_ALLOC_FAILED : CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t create(const char *function, const char *kind, const void *from, size_t bytes,
                             void *handle)
{
    const cublasStatus_t status = status_of(function);
    if (status == CUBLAS_STATUS_SUCCESS)
        *(void **)handle = memcpy(make_object(kind, bytes), from, bytes);
    return status;
}

static cublasStatus_t destroy(const char *function, const char *kind, void *handle)
{
    drop_object(kind, handle);
    return status_of(function);
}

static cublasStatus_t set(const char *function, void *field, size_t field_bytes, const void *value,
                          size_t bytes)
{
    require(bytes == field_bytes);
    memcpy(field, value, bytes);
    return status_of(function);
}

#define SET(field) set(__func__, &(field), sizeof(field), buf, sizeInBytes)

size_t cublasLtGetVersion(void)
{
    return 120304;
}

const char *cublasLtGetStatusString(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_ALLOC_FAILED ? "the fake library's reason" : "a broken rule";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle)
{
    CUcontext context = current_context();
    require(context && expect_no_capture(__func__));
    return create(__func__, "cuBLASLt handle", &context, sizeof(CUcontext), lightHandle);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle)
{
    return destroy(__func__, "cuBLASLt handle", lightHandle);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc,
                                        cublasComputeType_t computeType, cudaDataType_t scaleType)
{
    require(computeType == CUBLAS_COMPUTE_32F || computeType == CUBLAS_COMPUTE_32F_FAST_TF32);
    require(scaleType == CUDA_R_32F);
    return create(__func__, "operation", &(operation){0}, sizeof(operation), matmulDesc);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes)
{
    operation *o = (operation *)matmulDesc;
    if (attr == CUBLASLT_MATMUL_DESC_TRANSA || attr == CUBLASLT_MATMUL_DESC_TRANSB)
        return SET(o->transposed[attr == CUBLASLT_MATMUL_DESC_TRANSB]);
    if (attr == CUBLASLT_MATMUL_DESC_EPILOGUE)
        return SET(o->epilogue);
    require(attr == CUBLASLT_MATMUL_DESC_BIAS_POINTER);
    return SET(o->bias);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc)
{
    return destroy(__func__, "operation", matmulDesc);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld)
{
    require(type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF);
    require(rows > 0 && cols > 0 && ld >= (int64_t)rows);
    const matrix m = {rows, cols, (uint64_t)ld, type == CUDA_R_32F ? 4 : 2};
    return create(__func__, "layout", &m, sizeof m, matLayout);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout)
{
    return destroy(__func__, "layout", matLayout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref)
{
    const wishes defaults = {.alignments = {256, 256, 256, 256}};
    return create(__func__, "preference", &defaults, sizeof defaults, pref);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *buf, size_t sizeInBytes)
{
    wishes *p = (wishes *)pref;
    if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        return SET(p->workspace_bytes);
    if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
        return SET(p->reductions);
    require(attr >= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES &&
            attr <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
    return SET(p->alignments[attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES]);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref)
{
    return destroy(__func__, "preference", pref);
}

static void check_problem(cublasLtHandle_t handle, const void *description, const void *layouts[4])
{
    require(expect_object("cuBLASLt handle", handle) &&
            *(CUcontext *)handle == owner_of(current_context()));
    const operation *o = description;
    const matrix *a = layouts[0], *b = layouts[1], *c = layouts[2], *d = layouts[3];
    const uint64_t a_sizes[] = {a->rows, a->columns}, b_sizes[] = {b->rows, b->columns};
    const bool turns_a = o->transposed[0] == CUBLAS_OP_T, turns_b = o->transposed[1] == CUBLAS_OP_T;
    require(a_sizes[turns_a] == d->rows && a_sizes[!turns_a] == b_sizes[turns_b] &&
            b_sizes[!turns_b] == d->columns && memcmp(c, d, sizeof *d) == 0);
    require(a->value_bytes == b->value_bytes && d->value_bytes >= a->value_bytes);
    require(o->epilogue == (o->bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT));
    require(!o->bias || expect_allocated(o->bias, d->rows * d->value_bytes));
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int *returnAlgoCount)
{
    check_problem(lightHandle, operationDesc, (const void *[]){Adesc, Bdesc, Cdesc, Ddesc});
    require(requestedAlgoCount > 0);
    *heuristicResultsArray = (cublasLtMatmulHeuristicResult_t){.state = CUBLAS_STATUS_SUCCESS};
    memcpy(&heuristicResultsArray->algo, preference, sizeof(struct wishes));
    *returnAlgoCount = 1;
    return status_of(__func__);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void *alpha, const void *A, cublasLtMatrixLayout_t Adesc,
                              const void *B, cublasLtMatrixLayout_t Bdesc, const void *beta,
                              const void *C, cublasLtMatrixLayout_t Cdesc, void *D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspaceSizeInBytes, cudaStream_t stream)
{
    const void *layouts[] = {Adesc, Bdesc, Cdesc, Ddesc}, *starts[] = {A, B, C, D};
    check_problem(lightHandle, computeDesc, layouts);
    wishes promised;
    memcpy(&promised, algo, sizeof promised);
    for (int i = 0; i < 4; i++) {
        const matrix *m = layouts[i];
        const uintptr_t start = (uintptr_t)starts[i];
        require((start | m->pitch * m->value_bytes) % promised.alignments[i] == 0);
        require(expect_allocated(start, ((m->columns - 1) * m->pitch + m->rows) * m->value_bytes));
    }
    require(alpha && beta && expect_stream(stream));
    require((uintptr_t)workspace % WORKSPACE_ALIGNMENT == 0 &&
            workspaceSizeInBytes >= promised.workspace_bytes &&
            expect_allocated((uintptr_t)workspace, workspaceSizeInBytes));
    queue_work((CUstream)stream);
    machine.launches++;
    return status_of(__func__);
}
