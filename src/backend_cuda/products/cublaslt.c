/* The route through cuBLASLt, which is opened at run time.
 *
 * Its matrices are column-major, so it computes the transposed sums: A is the weight and B is x. */
#include "backend_cuda/products/cublaslt.h"

#include "backend_cuda/products/products.h"
#include "gpu/library.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    WORKSPACE_BYTES = 16 << 20, /* for sums that it splits along k */
    /* A call sums at most this much of k, in one running total. Tensor cores truncate as they add,
     * and 16,384 random positive terms reach the bound for 16-bit factors. In f32, equal terms
     * round the same way each time, and 4096 of them err by five times the bound. */
    TENSOR_CORE_DEPTH = 4096,
    F32_DEPTH = 512,
    REMEMBERED = 64, /* choices of algorithm: more shapes than a model has */
};

enum { A, B, D, MATRICES };

/* All that the choice of algorithm depends on. It has no padding, so it compares as bytes. */
typedef struct problem {
    struct matrix {
        int64_t rows, columns, pitch;
        int32_t type;
        uint32_t alignment;
    } matrices[MATRICES];
    int32_t transposed[2], compute;
    uint32_t bias_alignment; /* 0 without a bias */
} problem;

typedef struct choice {
    problem key;
    bool found;
    lt_algorithm algorithm;
} choice;

typedef struct nf_cublaslt {
    lt_functions call;
    void *handle;
    char name[32];
    pthread_mutex_t lock; /* of the choices */
    choice choices[REMEMBERED];
    size_t made;
} library;

typedef struct descriptors {
    void *operation, *layouts[MATRICES];
} descriptors;

static nf_status check(const library *lt, int status, const char *doing)
{
    return status == LT_SUCCESS ? NF_OK
                                : nf_fail(NF_ERROR_DEVICE, "%s failed: %s (cuBLASLt status %d)",
                                          doing, lt->call.cublasLtGetStatusString(status), status);
}

static nf_status start(const nf_device *device, const char *file, library *lt)
{
#define NF_SYMBOL(result, name, parameters) {#name, offsetof(lt_functions, name)},
    static const nf_symbol symbols[] = {NF_CUBLASLT_FUNCTIONS(NF_SYMBOL)};
    NF_TRY(nf_open_library(file, symbols, sizeof symbols / sizeof *symbols, &lt->call));
    nf_cuda_scope scope;
    NF_TRY(nf_cuda_enter(device, &scope));
    const int status = lt->call.cublasLtCreate(&lt->handle);
    (void)nf_cuda_leave(&scope, CUDA_SUCCESS, "starting cuBLASLt");
    return check(lt, status, "starting cuBLASLt");
}

/* A version that is too new for the driver fails to start, and the next is tried. */
static library *open_library(const nf_device *device)
{
    static const char *const files[] = {"libcublasLt.so.13", "libcublasLt.so.12"};
    library *lt = calloc(1, sizeof *lt);
    for (size_t i = 0; lt != NULL && i < sizeof files / sizeof *files; i++) {
        if (start(device, files[i], lt) != NF_OK) {
            nf_log_line("passed over %s: %s", files[i], nf_last_error());
            continue;
        }
        const size_t version = lt->call.cublasLtGetVersion();
        (void)snprintf(lt->name, sizeof lt->name, "cuBLASLt %u.%u", (unsigned)(version / 10000),
                       (unsigned)(version / 100 % 100));
        pthread_mutex_init(&lt->lock, NULL);
        return lt;
    }
    free(lt);
    return NULL;
}

const char *nf_cuda_blas_name(nf_device *base)
{
    nf_cuda_device *device = (nf_cuda_device *)base;
    nf_cuda_products *products = device->products;
    if (!products->library_settled) {
        pthread_mutex_lock(&device->loading);
        if (!products->library_settled)
            products->library = open_library(base);
        products->library_settled = true;
        pthread_mutex_unlock(&device->loading);
    }
    return products->library ? products->library->name : NULL;
}

void nf_cuda_close_library(nf_cuda_products *products)
{
    library *lt = products->library;
    if (lt == NULL)
        return;
    (void)lt->call.cublasLtDestroy(lt->handle);
    pthread_mutex_destroy(&lt->lock);
    free(lt);
}

/* Whether the values along `axis` are adjacent, in runs that don't overlap. */
static bool runs_along(const nf_factor *factor, int axis, int64_t length)
{
    return factor->stride[axis] == 1 && factor->stride[1 - axis] >= length &&
           factor->stride[1 - axis] <= INT32_MAX;
}

bool nf_cuda_library_takes(const nf_cuda_gemm *gemm)
{
    const nf_linear_shape shape = gemm->shape;
    return gemm->x.dtype == gemm->weight.dtype &&
           (runs_along(&gemm->x, 1, shape.k) || runs_along(&gemm->x, 0, shape.m)) &&
           (runs_along(&gemm->weight, 1, shape.k) || runs_along(&gemm->weight, 0, shape.n));
}

static int64_t call_depth(const nf_cuda_gemm *gemm)
{
    return gemm->x.dtype == NF_F32 && !gemm->allow_tf32 ? F32_DEPTH : TENSOR_CORE_DEPTH;
}

int64_t nf_cuda_library_calls(const nf_cuda_gemm *gemm)
{
    return nf_cuda_pieces(gemm->shape.k, call_depth(gemm));
}

static nf_factor y_of(const nf_cuda_gemm *gemm)
{
    return nf_cuda_matrix(gemm, &gemm->epilogue->y);
}

/* Whether the steps only add a dense row of y's dtype. With one row, y might be that operand. */
static bool only_adds_a_bias(const nf_pass *epilogue)
{
    const nf_view *bias = &epilogue->operands[0];
    return epilogue->step_count == 1 && epilogue->steps[0].op == NF_OP_ADD &&
           epilogue->steps[0].operand == 0 && epilogue->size[NF_R0] > 1 &&
           bias->dtype == epilogue->y.dtype && bias->stride[NF_R0] == 0 && bias->stride[NF_R1] == 1;
}

/* The stride that isn't 1, in bytes. */
static uint64_t pitch_bytes(const nf_factor *matrix)
{
    return (uint64_t)(matrix->stride[0] * matrix->stride[1]) * nf_dtype_size(matrix->dtype);
}

/* Its kernels for unaligned matrices round a 16-bit sum before they add the bias. */
static bool adds_bias_exactly(const nf_cuda_gemm *gemm, uint64_t addresses)
{
    const nf_factor y = y_of(gemm);
    const uint64_t lengths = (uint64_t)(gemm->shape.n | gemm->shape.k) * nf_dtype_size(y.dtype);
    const uint64_t pitches = pitch_bytes(&gemm->x) | pitch_bytes(&gemm->weight) | pitch_bytes(&y);
    return y.dtype == NF_F32 || (addresses | lengths | pitches) % NF_CUDA_VECTOR_BYTES == 0;
}

/* Its activations are not documented to mean exactly what ours do, so they aren't used. */
static bool finishes(const nf_cuda_gemm *gemm)
{
    const nf_factor y = y_of(gemm);
    const bool at_once = nf_cuda_library_calls(gemm) == 1 && y.dtype == gemm->x.dtype;
    if (!runs_along(&y, 1, gemm->shape.n))
        return false;
    if (gemm->epilogue->step_count == 0)
        return at_once || y.dtype == NF_F32;
    return at_once && only_adds_a_bias(gemm->epilogue) && adds_bias_exactly(gemm, 0);
}

/* Its address, or 0. */
static uint64_t bias_of(const nf_cuda_gemm *gemm)
{
    const nf_view *bias = &gemm->epilogue->operands[0];
    return gemm->epilogue->step_count ? (uintptr_t)bias->data + (uint64_t)bias->offset : 0;
}

static uint32_t alignment_of(uint64_t address)
{
    const uint64_t bits = address | NF_CUDA_VECTOR_BYTES;
    return (uint32_t)(bits & -bits);
}

static struct matrix matrix_of(const nf_factor *factor, int axis, int64_t rows, int64_t columns)
{
    static const int32_t types[] = {
        [NF_F32] = LT_TYPE_F32, [NF_F16] = LT_TYPE_F16, [NF_BF16] = LT_TYPE_BF16};
    const int64_t sizes[] = {rows, columns}, pitch = factor->stride[1 - axis];
    return (struct matrix){sizes[axis], sizes[1 - axis], pitch, types[factor->dtype],
                           alignment_of(nf_cuda_address(factor) | pitch_bytes(factor))};
}

/* The call that starts at `first` along k. A whole number of calls keeps the factors' alignment. */
static problem problem_of(const nf_cuda_gemm *gemm, int64_t first)
{
    const nf_linear_shape shape = gemm->shape;
    const int64_t depth = shape.k - first < call_depth(gemm) ? shape.k - first : call_depth(gemm);
    const bool weight_rows = runs_along(&gemm->weight, 1, shape.k);
    const bool x_rows = runs_along(&gemm->x, 1, shape.k);
    const nf_factor y = y_of(gemm);
    return (problem){
        .matrices = {[A] = matrix_of(&gemm->weight, weight_rows, shape.n, depth),
                     [B] = matrix_of(&gemm->x, x_rows, shape.m, depth),
                     [D] = matrix_of(&y, 1, shape.m, shape.n)},
        .transposed = {[A] = weight_rows, [B] = !x_rows},
        .compute = gemm->allow_tf32 && gemm->x.dtype == NF_F32 ? LT_COMPUTE_TF32 : LT_COMPUTE_F32,
        .bias_alignment = bias_of(gemm) ? alignment_of(bias_of(gemm)) : 0,
    };
}

static void destroy_descriptors(const library *lt, const descriptors *d)
{
    for (int i = 0; i < MATRICES; i++) {
        if (d->layouts[i] != NULL)
            (void)lt->call.cublasLtMatrixLayoutDestroy(d->layouts[i]);
    }
    if (d->operation != NULL)
        (void)lt->call.cublasLtMatmulDescDestroy(d->operation);
}

/* These three give cuBLASLt's status. */
static int create_descriptors(const library *lt, const problem *p, uint64_t bias, descriptors *d)
{
    const uint32_t epilogue = bias ? LT_EPILOGUE_BIAS : LT_EPILOGUE_NONE;
    int status = lt->call.cublasLtMatmulDescCreate(&d->operation, p->compute, LT_TYPE_F32);
    for (int i = A; i <= B && status == LT_SUCCESS; i++)
        status = lt->call.cublasLtMatmulDescSetAttribute(d->operation, LT_TRANSPOSE_A + i,
                                                         &p->transposed[i], sizeof(int32_t));
    if (status == LT_SUCCESS)
        status = lt->call.cublasLtMatmulDescSetAttribute(d->operation, LT_EPILOGUE, &epilogue,
                                                         sizeof epilogue);
    if (status == LT_SUCCESS)
        status = lt->call.cublasLtMatmulDescSetAttribute(d->operation, LT_BIAS_POINTER, &bias,
                                                         sizeof bias);
    for (int i = 0; i < MATRICES && status == LT_SUCCESS; i++) {
        const struct matrix *m = &p->matrices[i];
        status = lt->call.cublasLtMatrixLayoutCreate(&d->layouts[i], m->type, (uint64_t)m->rows,
                                                     (uint64_t)m->columns, m->pitch);
    }
    return status;
}

/* Partial sums are merged in f32 by a second kernel, so in a fixed order. */
static int state_preferences(const library *lt, const problem *p, void *preference)
{
    static const int aligned[] = {A, B, D, D};
    const uint64_t workspace = WORKSPACE_BYTES;
    const uint32_t reductions = LT_REDUCE_IN_COMPUTE_TYPE;
    int status = lt->call.cublasLtMatmulPreferenceSetAttribute(preference, LT_MAX_WORKSPACE,
                                                               &workspace, sizeof workspace);
    if (status == LT_SUCCESS)
        status = lt->call.cublasLtMatmulPreferenceSetAttribute(preference, LT_REDUCTION_MASK,
                                                               &reductions, sizeof reductions);
    for (int i = 0; i < 4 && status == LT_SUCCESS; i++)
        status = lt->call.cublasLtMatmulPreferenceSetAttribute(
            preference, LT_ALIGNMENT_A + i, &p->matrices[aligned[i]].alignment, sizeof(uint32_t));
    return status;
}

static int ask(const library *lt, const problem *p, uint64_t bias, lt_heuristic *best, int *found)
{
    descriptors d = {0};
    void *preference = NULL;
    int status = create_descriptors(lt, p, bias, &d);
    if (status == LT_SUCCESS)
        status = lt->call.cublasLtMatmulPreferenceCreate(&preference);
    if (status == LT_SUCCESS)
        status = state_preferences(lt, p, preference);
    if (status == LT_SUCCESS)
        status = lt->call.cublasLtMatmulAlgoGetHeuristic(lt->handle, d.operation, d.layouts[A],
                                                         d.layouts[B], d.layouts[D], d.layouts[D],
                                                         preference, 1, best, found);
    if (preference != NULL)
        (void)lt->call.cublasLtMatmulPreferenceDestroy(preference);
    destroy_descriptors(lt, &d);
    return status;
}

/* Whether cuBLASLt has an algorithm. The oldest choice makes room for a new one. */
static bool choose(library *lt, const problem *p, uint64_t bias, lt_algorithm *algorithm)
{
    pthread_mutex_lock(&lt->lock);
    choice *chosen = NULL;
    for (size_t i = 0; i < REMEMBERED && chosen == NULL; i++)
        chosen = memcmp(&lt->choices[i].key, p, sizeof *p) == 0 ? &lt->choices[i] : NULL;
    if (chosen == NULL) {
        lt_heuristic best = {0};
        int count = 0;
        const bool answered = ask(lt, p, bias, &best, &count) == LT_SUCCESS;
        chosen = &lt->choices[lt->made++ % REMEMBERED];
        *chosen = (choice){*p, answered && count > 0 && best.status == LT_SUCCESS, best.algorithm};
    }
    *algorithm = chosen->algorithm;
    const bool found = chosen->found;
    pthread_mutex_unlock(&lt->lock);
    return found;
}

static size_t scratch_bytes(const nf_cuda_device *device, const nf_cuda_gemm *gemm)
{
    (void)device;
    (void)gemm;
    return WORKSPACE_BYTES;
}

static nf_status load(nf_cuda_device *device, const nf_cuda_gemm *gemm, bool *usable)
{
    library *lt = device->products->library;
    const problem first = problem_of(gemm, 0);
    const problem last =
        problem_of(gemm, (gemm->shape.k - 1) / call_depth(gemm) * call_depth(gemm));
    const nf_factor y = y_of(gemm);
    const uint64_t bias = bias_of(gemm);
    const uint64_t addresses =
        nf_cuda_address(&gemm->x) | nf_cuda_address(&gemm->weight) | nf_cuda_address(&y) | bias;
    lt_algorithm algorithm;
    *usable = (bias == 0 || adds_bias_exactly(gemm, addresses)) &&
              choose(lt, &first, bias, &algorithm) && choose(lt, &last, bias, &algorithm);
    return NF_OK;
}

static void *pointer_at(const nf_factor *factor, int64_t column)
{
    const int64_t bytes = column * factor->stride[1] * (int64_t)nf_dtype_size(factor->dtype);
    return (char *)factor->data + factor->offset + bytes;
}

static nf_status run_from(nf_queue *queue, const nf_cuda_gemm *gemm, int64_t first)
{
    library *lt = ((nf_cuda_device *)queue->device)->products->library;
    const problem p = problem_of(gemm, first);
    lt_algorithm algorithm;
    if (!choose(lt, &p, bias_of(gemm), &algorithm))
        return nf_fail(NF_ERROR_DEVICE, "%s no longer has an algorithm for a product", lt->name);

    const float one = 1.0f, kept = first > 0 ? 1.0f : 0.0f;
    const nf_factor y = y_of(gemm);
    void *sums = pointer_at(&y, 0);
    void *workspace = (void *)(uintptr_t)gemm->scratch; /* NOLINT(performance-no-int-to-ptr) */
    descriptors d = {0};
    int status = create_descriptors(lt, &p, bias_of(gemm), &d);
    if (status == LT_SUCCESS)
        status = lt->call.cublasLtMatmul(
            lt->handle, d.operation, &one, pointer_at(&gemm->weight, first), d.layouts[A],
            pointer_at(&gemm->x, first), d.layouts[B], &kept, sums, d.layouts[D], sums,
            d.layouts[D], &algorithm, workspace, WORKSPACE_BYTES, queue->native);
    destroy_descriptors(lt, &d);
    return check(lt, status, "a matrix product");
}

static nf_status run(nf_queue *queue, const nf_cuda_gemm *gemm)
{
    for (int64_t first = 0; first < gemm->shape.k; first += call_depth(gemm))
        NF_TRY(run_from(queue, gemm, first));
    return NF_OK;
}

static void describe(nf_cuda_device *device, const nf_cuda_gemm *gemm, nf_text *text)
{
    nf_text_append(text, "%s%s%s", device->products->library->name,
                   problem_of(gemm, 0).compute == LT_COMPUTE_TF32 ? " in TF32" : "",
                   bias_of(gemm) ? " with the bias" : "");
}

const nf_cuda_route nf_cuda_library_route = {finishes, scratch_bytes, load, run, describe};
