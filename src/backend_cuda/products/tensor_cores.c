/* Loads and launches our own tensor-core kernels, and has the direct route through them. */
#include "backend_cuda/products/tensor_cores.h"

#include <stdlib.h>

#ifdef NF_HAVE_SM_90A
extern const char nf_cuda_fatbin_tensor_cores[];
static const char *const fatbin = nf_cuda_fatbin_tensor_cores;
#else
static const char *const fatbin = NULL;
#endif

enum {
    SHORT_TILE = 128,
    MULTIPLY_SHARED_BYTES =
        NF_SWIZZLE_BYTES + NF_STAGED_BYTES + NF_MULTIPLY_WARPS * NF_STRIP_BYTES + NF_BARRIER_BYTES,
    /* A launch sums at most this many lines, which bounds the rounding of one running total. */
    LAUNCH_LINES = 256,
};

/* Measured on Hopper: a line of a short and of a tall tile, without and with splitting it. Only
 * their ratios to each other and to other routes' figures matter. */
static const double tile_line_seconds[2][2] = {{0.53e-6, 1.03e-6}, {0.73e-6, 1.27e-6}};

/* Kernels that multiply are in the order of enum nf_factors, the short tile first. */
#define NF_SYMBOL(name, ...) "nf_" #name,
static const char *const symbols[] = {"nf_split", "nf_repair", NF_MULTIPLY_KERNELS(NF_SYMBOL)};
enum { KERNELS = sizeof symbols / sizeof *symbols };

typedef struct nf_tensor_core_module {
    CUmodule handle;
    CUfunction functions[KERNELS];
} module;

nf_status nf_cuda_find_tensor_cores(const nf_cuda_device *device, bool *found)
{
    int major = 0, minor = 0;
    CUresult result = nf_cuda.cuDeviceGetAttribute(
        &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device->handle);
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                                              device->handle);
    *found = fatbin != NULL && major == 9 && minor == 0;
    return nf_cuda_check(result, "describing the device");
}

static void close_module(module *loaded)
{
    if (loaded != NULL && loaded->handle != NULL)
        (void)nf_cuda.cuModuleUnload(loaded->handle);
    free(loaded);
}

void nf_cuda_close_tensor_cores(nf_cuda_products *products)
{
    close_module(products->module);
}

static CUresult open_module(nf_cuda_products *products)
{
    module *loaded = calloc(1, sizeof *loaded);
    CUresult result =
        loaded ? nf_cuda.cuModuleLoadData(&loaded->handle, fatbin) : CUDA_ERROR_OUT_OF_MEMORY;
    for (int i = 0; i < KERNELS && result == CUDA_SUCCESS; i++) {
        result = nf_cuda.cuModuleGetFunction(&loaded->functions[i], loaded->handle, symbols[i]);
        if (result == CUDA_SUCCESS && i >= NF_FIRST_MULTIPLY_KERNEL)
            result = nf_cuda.cuFuncSetAttribute(loaded->functions[i],
                                                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                                MULTIPLY_SHARED_BYTES);
    }
    if (result == CUDA_SUCCESS)
        products->module = loaded;
    else
        close_module(loaded);
    return result;
}

nf_status nf_cuda_load_tensor_cores(nf_cuda_device *device)
{
    if (device->products->module != NULL)
        return NF_OK;
    nf_cuda_scope scope;
    NF_TRY(nf_cuda_enter(&device->gpu.base, &scope)); /* the module outlives a green context */
    pthread_mutex_lock(&device->loading);
    const CUresult result = device->products->module ? CUDA_SUCCESS : open_module(device->products);
    pthread_mutex_unlock(&device->loading);
    return nf_cuda_leave(&scope, result, "loading the tensor-core kernels");
}

nf_status nf_cuda_launch_tensor_kernel(nf_queue *queue, int kernel, int64_t blocks, int64_t threads,
                                       void *argument)
{
    const module *loaded = ((nf_cuda_device *)queue->device)->products->module;
    const CUlaunchConfig config = {
        .gridDimX = (unsigned)blocks,
        .gridDimY = 1,
        .gridDimZ = 1,
        .blockDimX = (unsigned)threads,
        .blockDimY = 1,
        .blockDimZ = 1,
        .sharedMemBytes = kernel >= NF_FIRST_MULTIPLY_KERNEL ? MULTIPLY_SHARED_BYTES : 0,
        .hStream = queue->native,
    };
    return nf_cuda_check(
        nf_cuda.cuLaunchKernelEx(&config, loaded->functions[kernel], &argument, NULL),
        "launching a tensor-core kernel");
}

bool nf_cuda_tiles_fill(const nf_cuda_device *device, nf_linear_shape shape)
{
    return 4 * nf_cuda_count_tiles(shape, SHORT_TILE) >=
           3 * (int64_t)device->gpu.base.info.compute_units;
}

static double line_seconds(const nf_cuda_device *device, nf_linear_shape shape,
                           enum nf_factors factors, int rows)
{
    const int64_t waves =
        nf_cuda_pieces(nf_cuda_count_tiles(shape, rows), device->gpu.base.info.compute_units);
    return (double)waves * tile_line_seconds[factors == NF_FACTORS_F32][rows == NF_TALL_TILE];
}

static int tile_rows(const nf_cuda_device *device, nf_linear_shape shape, enum nf_factors factors)
{
    return line_seconds(device, shape, factors, NF_TALL_TILE) <
                   line_seconds(device, shape, factors, SHORT_TILE)
               ? NF_TALL_TILE
               : SHORT_TILE;
}

double nf_cuda_line_seconds(const nf_cuda_device *device, nf_linear_shape shape,
                            enum nf_factors factors)
{
    return line_seconds(device, shape, factors, tile_rows(device, shape, factors));
}

static int multiply_kernel(enum nf_factors factors, int rows)
{
    return NF_FIRST_MULTIPLY_KERNEL + 2 * (int)factors + (rows == NF_TALL_TILE);
}

const char *nf_cuda_multiply_name(const nf_cuda_device *device, nf_linear_shape shape,
                                  enum nf_factors factors)
{
    return symbols[multiply_kernel(factors, tile_rows(device, shape, factors))];
}

nf_rows nf_cuda_rows_of(const nf_factor *factor, int64_t count)
{
    const int64_t row_bytes = factor->stride[0] * (int64_t)nf_dtype_size(factor->dtype);
    nf_rows rows = {
        .address = nf_cuda_address(factor), .row_bytes = row_bytes, .count = (int32_t)count};
    rows.is_mapped = (rows.address | (uint64_t)row_bytes) % NF_CUDA_VECTOR_BYTES == 0;
    return rows;
}

/* A row is as long as `length` 16-bit values. */
static nf_status map_rows(nf_rows from, int64_t length, int tile, CUtensorMap *map)
{
    if (!from.is_mapped)
        return NF_OK;
    const cuuint64_t sizes[] = {(cuuint64_t)length, (cuuint64_t)from.count};
    const cuuint64_t strides[] = {(cuuint64_t)from.row_bytes};
    const cuuint32_t box[] = {NF_LINE_HALVES, (cuuint32_t)tile}, steps[] = {1, 1};
    void *address = (void *)(uintptr_t)from.address; /* NOLINT(performance-no-int-to-ptr) */
    return nf_cuda_check(nf_cuda.cuTensorMapEncodeTiled(
                             map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, address, sizes, strides, box,
                             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                         "describing a factor to the copy engine");
}

nf_matrix nf_cuda_matrix_of(nf_factor factor)
{
    const int64_t bytes = (int64_t)nf_dtype_size(factor.dtype);
    nf_matrix matrix = {nf_cuda_address(&factor), factor.stride[0] * bytes,
                        factor.stride[1] * bytes, (int32_t)factor.dtype, false};
    matrix.vectors = factor.stride[1] == 1 &&
                     (matrix.address | (uint64_t)matrix.row_stride) % (uint64_t)(4 * bytes) == 0;
    return matrix;
}

bool nf_cuda_kernels_finish(const nf_cuda_gemm *gemm)
{
#define NF_BIT(ID, name) | 1ULL << NF_OP_##ID
    const uint64_t fused_ops = 0 NF_FUSED_OPS(NF_BIT);
    const nf_pass *epilogue = gemm->epilogue;
    for (int i = 0; i < epilogue->step_count; i++) {
        if (!(fused_ops >> epilogue->steps[i].op & 1))
            return false;
    }
    return epilogue->step_count <= NF_FUSED_STEPS &&
           nf_cuda_matrix(gemm, &epilogue->y).stride[1] == 1;
}

static void bind_epilogue(const nf_cuda_gemm *gemm, nf_fused_epilogue *bound)
{
    const nf_pass *epilogue = gemm->epilogue;
    bound->y = nf_cuda_matrix_of(nf_cuda_matrix(gemm, &epilogue->y));
    bound->step_count = epilogue->step_count;
    for (int i = 0; i < epilogue->step_count; i++) {
        const nf_pass_step step = epilogue->steps[i];
        bound->steps[i] = (nf_fused_step){.op = (int32_t)step.op, .a = step.a, .b = step.b};
        if (step.operand != NF_NO_OPERAND)
            bound->steps[i].operand =
                nf_cuda_matrix_of(nf_cuda_matrix(gemm, &epilogue->operands[step.operand]));
    }
}

int64_t nf_cuda_earlier_bytes(const nf_cuda_gemm *gemm, nf_linear_shape shape, int64_t lines)
{
    return lines <= LAUNCH_LINES || nf_cuda_y_takes_sums(gemm->epilogue)
               ? 0
               : nf_cuda_sums_bytes(shape);
}

nf_status nf_cuda_multiply(nf_queue *queue, const nf_cuda_gemm *gemm, enum nf_factors factors,
                           int64_t length, nf_multiply_arguments *arguments)
{
    const nf_linear_shape shape = gemm->shape;
    const int rows = tile_rows((const nf_cuda_device *)queue->device, shape, factors);
    const int64_t lines = nf_cuda_pieces(length, NF_LINE_HALVES);
    NF_TRY(map_rows(arguments->x, length, rows, &arguments->x_map));
    NF_TRY(map_rows(arguments->weight, length, NF_TILE_COLUMNS, &arguments->weight_map));
    arguments->k = (int32_t)shape.k;

    const nf_factor in_scratch = {
        NULL, (int64_t)gemm->scratch, NF_F32, {nf_cuda_sums_pitch(shape), 1}};
    const nf_factor earlier = nf_cuda_earlier_bytes(gemm, shape, lines)
                                  ? in_scratch
                                  : nf_cuda_matrix(gemm, &gemm->epilogue->y);
    arguments->earlier = arguments->epilogue.y = nf_cuda_matrix_of(earlier);

    const uint64_t doubts = arguments->doubts;
    const int64_t blocks =
        nf_cuda_least(nf_cuda_count_tiles(shape, rows), queue->device->info.compute_units);
    for (int64_t first = 0; first < lines; first += LAUNCH_LINES) {
        const bool last = first + LAUNCH_LINES >= lines;
        arguments->first_line = (int32_t)first;
        arguments->end_line = (int32_t)(last ? lines : first + LAUNCH_LINES);
        arguments->doubts = last ? doubts : 0;
        if (last)
            bind_epilogue(gemm, &arguments->epilogue);
        NF_TRY(nf_cuda_launch_tensor_kernel(queue, multiply_kernel(factors, rows), blocks,
                                            NF_MULTIPLY_THREADS, arguments));
    }
    return NF_OK;
}

/* The direct route. */

bool nf_cuda_direct_takes(const nf_cuda_gemm *gemm)
{
    return gemm->x.dtype == gemm->weight.dtype && gemm->x.dtype != NF_F32 &&
           nf_cuda_has_aligned_rows(&gemm->x, gemm->shape.k) &&
           nf_cuda_has_aligned_rows(&gemm->weight, gemm->shape.k);
}

static enum nf_factors factors_of(const nf_cuda_gemm *gemm)
{
    return gemm->x.dtype == NF_F16 ? NF_FACTORS_F16 : NF_FACTORS_BF16;
}

static size_t direct_scratch_bytes(const nf_cuda_device *device, const nf_cuda_gemm *gemm)
{
    (void)device;
    return (size_t)nf_cuda_earlier_bytes(gemm, gemm->shape,
                                         nf_cuda_pieces(gemm->shape.k, NF_LINE_HALVES));
}

static nf_status load_direct(nf_cuda_device *device, const nf_cuda_gemm *gemm, bool *usable)
{
    *usable =
        (nf_cuda_address(&gemm->x) | nf_cuda_address(&gemm->weight)) % NF_CUDA_VECTOR_BYTES == 0;
    return nf_cuda_load_tensor_cores(device);
}

static nf_status run_direct(nf_queue *queue, const nf_cuda_gemm *gemm)
{
    nf_multiply_arguments arguments = {.x = nf_cuda_rows_of(&gemm->x, gemm->shape.m),
                                       .weight = nf_cuda_rows_of(&gemm->weight, gemm->shape.n)};
    return nf_cuda_multiply(queue, gemm, factors_of(gemm), gemm->shape.k, &arguments);
}

static void describe_direct(nf_cuda_device *device, const nf_cuda_gemm *gemm, nf_text *text)
{
    nf_text_append(text, "tensor cores, %s",
                   nf_cuda_multiply_name(device, gemm->shape, factors_of(gemm)));
}

const nf_cuda_route nf_cuda_direct_route = {nf_cuda_kernels_finish, direct_scratch_bytes,
                                            load_direct, run_direct, describe_direct};
