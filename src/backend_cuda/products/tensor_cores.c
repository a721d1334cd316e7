/* The two routes through our own tensor-core kernels: their scratch and their launches. */
#include "backend_cuda/products/arguments.h"
#include "backend_cuda/products/products.h"

#include <math.h>
#include <stdlib.h>

#ifdef NF_HAVE_SM_90A
extern const char nf_cuda_fatbin_tensor_cores[];
static const char *const fatbin = nf_cuda_fatbin_tensor_cores;
#else
static const char *const fatbin = NULL;
#endif

enum {
    WARP = 32,
    SHORT_TILE = 128,
    TALL_TILE = 256,
    MULTIPLY_SHARED_BYTES = NF_SWIZZLE_BYTES + NF_STAGED_BYTES + NF_MULTIPLY_WARPS * NF_STRIP_BYTES,
    /* A launch sums at most this many lines, which bounds the rounding of one running total. */
    LAUNCH_LINES = 256,
    MAX_PANELS = 32,
};

/* Measured on an H200: a line of a short and of a tall tile, the launches of one split product, and
 * the rate at which splitting moves memory. Only their ratios to other routes' figures matter. */
static const double short_line_seconds = 0.53e-6, tall_line_seconds = 1.03e-6;
static const double launch_seconds = 17e-6, bytes_per_second = 2.7e12;

/* A split product may take this much longer, by those figures, to need less scratch. */
static const double panel_slack = 1.02;

/* Kernels that multiply are in the order of enum nf_factors, the short tile first. */
#define NF_SYMBOL(name, ...) "nf_" #name,
static const char *const symbols[] = {"nf_split", "nf_repair", NF_MULTIPLY_KERNELS(NF_SYMBOL)};
enum { SPLIT, REPAIR, FIRST_MULTIPLY, KERNELS = sizeof symbols / sizeof *symbols };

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
        if (result == CUDA_SUCCESS && i >= FIRST_MULTIPLY)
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

static nf_status load_module(nf_cuda_device *device)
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

static nf_status launch(nf_queue *queue, int kernel, int64_t blocks, int64_t threads,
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
        .sharedMemBytes = kernel >= FIRST_MULTIPLY ? MULTIPLY_SHARED_BYTES : 0,
        .hStream = queue->native,
    };
    return nf_cuda_check(
        nf_cuda.cuLaunchKernelEx(&config, loaded->functions[kernel], &argument, NULL),
        "launching a tensor-core kernel");
}

static int64_t least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static int64_t count_tiles(nf_linear_shape shape, int rows)
{
    return nf_cuda_pieces(shape.m, rows) * nf_cuda_pieces(shape.n, NF_TILE_COLUMNS);
}

bool nf_cuda_tiles_fill(const nf_cuda_device *device, nf_linear_shape shape)
{
    return 4 * count_tiles(shape, SHORT_TILE) >= 3 * (int64_t)device->gpu.base.info.compute_units;
}

/* The time of one line of every tile. */
static double line_seconds(const nf_cuda_device *device, nf_linear_shape shape, int rows)
{
    const int64_t waves =
        nf_cuda_pieces(count_tiles(shape, rows), device->gpu.base.info.compute_units);
    return (double)waves * (rows == TALL_TILE ? tall_line_seconds : short_line_seconds);
}

static int tile_rows(const nf_cuda_device *device, nf_linear_shape shape)
{
    return line_seconds(device, shape, TALL_TILE) < line_seconds(device, shape, SHORT_TILE)
               ? TALL_TILE
               : SHORT_TILE;
}

static int multiply_kernel(enum nf_factors factors, int rows)
{
    return FIRST_MULTIPLY + 2 * (int)factors + (rows == TALL_TILE);
}

/* Rows of 16-bit values, as the kernels copy them. */
typedef struct halves {
    uint64_t address;
    int64_t row_bytes;
} halves;

static nf_status map_halves(halves from, int64_t rows, int64_t length, int tile, CUtensorMap *map)
{
    const cuuint64_t sizes[] = {(cuuint64_t)length, (cuuint64_t)rows};
    const cuuint64_t strides[] = {(cuuint64_t)from.row_bytes};
    const cuuint32_t box[] = {NF_LINE_HALVES, (cuuint32_t)tile}, steps[] = {1, 1};
    void *address = (void *)(uintptr_t)from.address; /* NOLINT(performance-no-int-to-ptr) */
    return nf_cuda_check(nf_cuda.cuTensorMapEncodeTiled(
                             map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, address, sizes, strides, box,
                             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                         "describing a factor to the copy engine");
}

static nf_matrix matrix_of(nf_factor factor)
{
    const int64_t bytes = (int64_t)nf_dtype_size(factor.dtype);
    nf_matrix matrix = {nf_cuda_address(&factor), factor.stride[0] * bytes,
                        factor.stride[1] * bytes, (int32_t)factor.dtype, false};
    matrix.vectors = factor.stride[1] == 1 &&
                     (matrix.address | (uint64_t)matrix.row_stride) % (uint64_t)(4 * bytes) == 0;
    return matrix;
}

static bool finishes(const nf_cuda_gemm *gemm)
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
    bound->y = matrix_of(nf_cuda_matrix(gemm, &epilogue->y));
    bound->step_count = epilogue->step_count;
    for (int i = 0; i < epilogue->step_count; i++) {
        const nf_pass_step step = epilogue->steps[i];
        bound->steps[i] = (nf_fused_step){.op = (int32_t)step.op, .a = step.a, .b = step.b};
        if (step.operand != NF_NO_OPERAND)
            bound->steps[i].operand =
                matrix_of(nf_cuda_matrix(gemm, &epilogue->operands[step.operand]));
    }
}

/* Several launches pass their sums on in y if it takes them as they are, or else at the start of
 * scratch. */
static int64_t earlier_bytes(const nf_cuda_gemm *gemm, nf_linear_shape shape, int64_t lines)
{
    const bool in_y = gemm->epilogue->step_count == 0 && gemm->epilogue->y.dtype == NF_F32;
    return lines <= LAUNCH_LINES || in_y ? 0 : nf_cuda_sums_bytes(shape);
}

/* The caller fills in the notes and doubts of `arguments`. Rows have `length` 16-bit values. */
static nf_status multiply(nf_queue *queue, const nf_cuda_gemm *gemm, enum nf_factors factors,
                          halves x, halves weight, int64_t length, nf_multiply_arguments *arguments)
{
    const nf_linear_shape shape = gemm->shape;
    const int rows = tile_rows((const nf_cuda_device *)queue->device, shape);
    const int64_t lines = nf_cuda_pieces(length, NF_LINE_HALVES);
    NF_TRY(map_halves(x, shape.m, length, rows, &arguments->x));
    NF_TRY(map_halves(weight, shape.n, length, NF_TILE_COLUMNS, &arguments->weight));
    arguments->m = (int32_t)shape.m;
    arguments->n = (int32_t)shape.n;

    const nf_factor in_scratch = {
        NULL, (int64_t)gemm->scratch, NF_F32, {nf_cuda_sums_pitch(shape), 1}};
    const nf_factor earlier =
        earlier_bytes(gemm, shape, lines) ? in_scratch : nf_cuda_matrix(gemm, &gemm->epilogue->y);
    arguments->earlier = arguments->epilogue.y = matrix_of(earlier);

    const uint64_t doubts = arguments->doubts;
    const int64_t blocks = least(count_tiles(shape, rows), queue->device->info.compute_units);
    for (int64_t first = 0; first < lines; first += LAUNCH_LINES) {
        const bool last = first + LAUNCH_LINES >= lines;
        arguments->first_line = (int32_t)first;
        arguments->end_line = (int32_t)(last ? lines : first + LAUNCH_LINES);
        arguments->doubts = last ? doubts : 0;
        if (last)
            bind_epilogue(gemm, &arguments->epilogue);
        NF_TRY(
            launch(queue, multiply_kernel(factors, rows), blocks, NF_MULTIPLY_THREADS, arguments));
    }
    return NF_OK;
}

/* The split route. */

/* The time of a product that is taken a *panel* of rows of each factor at a time. */
static double seconds_in_panels(const nf_cuda_device *device, nf_linear_shape shape,
                                nf_linear_shape panel)
{
    const int64_t down = nf_cuda_pieces(shape.m, panel.m),
                  across = nf_cuda_pieces(shape.n, panel.n);
    const double lines = (double)nf_cuda_pieces(shape.k, NF_LINE_SPLIT);
    const double split_rows = (double)shape.m * (double)(down > 1 ? across : 1) + (double)shape.n;
    const double each =
        launch_seconds + lines * line_seconds(device, panel, tile_rows(device, panel));
    return 2.0 * split_rows * lines * NF_TILE_LINE_BYTES / bytes_per_second +
           (double)(down * across) * each;
}

double nf_cuda_split_seconds(const nf_cuda_device *device, nf_linear_shape shape)
{
    return seconds_in_panels(device, shape, shape);
}

/* Whole tiles, so that a sum and its patch are the same in any panel. */
static int64_t share_of(int64_t rows, int64_t panels, int tile)
{
    return least(rows, nf_cuda_pieces(rows, panels * tile) * tile);
}

/* The one with the least scratch among those that are about as fast as the whole. */
static nf_linear_shape choose_panel(const nf_cuda_device *device, nf_linear_shape shape)
{
    const double whole = nf_cuda_split_seconds(device, shape), allowed = panel_slack * whole;
    const int most = (int)fmin((allowed - whole) / launch_seconds + 1, MAX_PANELS);
    nf_linear_shape best = shape, panel = shape;
    for (int down = 1; down <= most; down++) {
        for (int across = 1; down * across <= most; across++) {
            panel.m = share_of(shape.m, down, TALL_TILE);
            panel.n = share_of(shape.n, across, NF_TILE_COLUMNS);
            if (panel.m + panel.n < best.m + best.n &&
                seconds_in_panels(device, shape, panel) <= allowed)
                best = panel;
        }
    }
    return best;
}

/* Addresses in scratch, which hold one panel of each factor. */
typedef struct split_layout {
    nf_linear_shape panel;
    int64_t lines;
    uint64_t x_parts, weight_parts, x_notes, weight_notes, doubts, end;
} split_layout;

static split_layout lay_out(const nf_cuda_device *device, const nf_cuda_gemm *gemm)
{
    const nf_linear_shape panel = choose_panel(device, gemm->shape);
    split_layout at = {.panel = panel, .lines = nf_cuda_pieces(panel.k, NF_LINE_SPLIT)};
    at.x_parts = gemm->scratch + (uint64_t)earlier_bytes(gemm, panel, at.lines);
    at.weight_parts = at.x_parts + (uint64_t)(panel.m * at.lines * NF_TILE_LINE_BYTES);
    at.x_notes = at.weight_parts + (uint64_t)(panel.n * at.lines * NF_TILE_LINE_BYTES);
    at.weight_notes = at.x_notes + (uint64_t)panel.m * sizeof(nf_row_note);
    at.doubts = at.weight_notes + (uint64_t)panel.n * sizeof(nf_row_note);
    at.end = at.doubts + (uint64_t)count_tiles(panel, NF_STRIP_ROWS) * sizeof(uint32_t);
    return at;
}

static size_t split_scratch_bytes(const nf_cuda_device *device, const nf_cuda_gemm *gemm)
{
    return lay_out(device, gemm).end - gemm->scratch;
}

static nf_status split(nf_queue *queue, nf_matrix from, int64_t rows, int64_t k, uint64_t parts,
                       uint64_t notes)
{
    const bool transposed = from.row_stride != 0 && llabs(from.row_stride) < llabs(from.stride);
    nf_split_arguments arguments = {
        .from = from,
        .parts = parts,
        .notes = notes,
        .rows = (int32_t)rows,
        .k = (int32_t)k,
        .lines = (int32_t)nf_cuda_pieces(k, NF_LINE_SPLIT),
        .across = transposed ? NF_SPLIT_ACROSS : 1,
    };
    const int64_t warps = nf_cuda_pieces(nf_cuda_pieces(k, NF_SPLIT_HELD) * arguments.across, WARP);
    return launch(queue, SPLIT, nf_cuda_pieces(rows, arguments.across),
                  least(warps * WARP, NF_SPLIT_THREADS), &arguments);
}

static nf_status load_split(nf_cuda_device *device, const nf_cuda_gemm *gemm, bool *usable)
{
    (void)gemm;
    *usable = true;
    return load_module(device);
}

/* Of a panel whose factors are split. */
static nf_status multiply_and_repair(nf_queue *queue, const nf_cuda_gemm *gemm,
                                     const split_layout *at)
{
    nf_multiply_arguments arguments = {
        .x_notes = at->x_notes, .weight_notes = at->weight_notes, .doubts = at->doubts};
    const int64_t row_bytes = at->lines * NF_TILE_LINE_BYTES;
    NF_TRY(multiply(queue, gemm, NF_FACTORS_PARTS, (halves){at->x_parts, row_bytes},
                    (halves){at->weight_parts, row_bytes}, at->lines * NF_LINE_HALVES, &arguments));

    const int64_t strips = count_tiles(gemm->shape, NF_STRIP_ROWS);
    nf_repair_arguments repair = {.x = matrix_of(gemm->x),
                                  .weight = matrix_of(gemm->weight),
                                  .m = (int32_t)gemm->shape.m,
                                  .n = (int32_t)gemm->shape.n,
                                  .k = (int32_t)gemm->shape.k,
                                  .strips = (int32_t)strips,
                                  .doubts = at->doubts,
                                  .epilogue = arguments.epilogue};
    const int64_t needed = nf_cuda_pieces(strips, NF_REPAIR_STRIPS);
    const int64_t wanted = least(strips, queue->device->info.compute_units);
    return launch(queue, REPAIR, needed > wanted ? needed : wanted, NF_REPAIR_THREADS, &repair);
}

static nf_factor from_row(nf_factor factor, int64_t row)
{
    factor.offset += row * factor.stride[0] * (int64_t)nf_dtype_size(factor.dtype);
    return factor;
}

static nf_status run_split(nf_queue *queue, const nf_cuda_gemm *gemm)
{
    const nf_linear_shape shape = gemm->shape;
    const split_layout at = lay_out((const nf_cuda_device *)queue->device, gemm);
    nf_cuda_gemm part = *gemm;
    for (part.left = 0; part.left < shape.n; part.left += at.panel.n) {
        part.shape.n = least(at.panel.n, shape.n - part.left);
        part.weight = from_row(gemm->weight, part.left);
        NF_TRY(split(queue, matrix_of(part.weight), part.shape.n, shape.k, at.weight_parts,
                     at.weight_notes));
        for (part.top = 0; part.top < shape.m; part.top += at.panel.m) {
            part.shape.m = least(at.panel.m, shape.m - part.top);
            part.x = from_row(gemm->x, part.top);
            if (part.left == 0 || at.panel.m < shape.m)
                NF_TRY(
                    split(queue, matrix_of(part.x), part.shape.m, shape.k, at.x_parts, at.x_notes));
            NF_TRY(multiply_and_repair(queue, &part, &at));
        }
    }
    return NF_OK;
}

static void describe_split(nf_cuda_device *device, const nf_cuda_gemm *gemm, nf_text *text)
{
    const nf_linear_shape panel = choose_panel(device, gemm->shape);
    nf_text_append(text, "tensor cores on two f16 parts, %s, %s, %s", symbols[SPLIT],
                   symbols[multiply_kernel(NF_FACTORS_PARTS, tile_rows(device, panel))],
                   symbols[REPAIR]);
    if (panel.m < gemm->shape.m || panel.n < gemm->shape.n)
        nf_text_append(text, ", in panels of %d by %d", (int)panel.m, (int)panel.n);
}

const nf_cuda_route nf_cuda_split_route = {finishes, split_scratch_bytes, load_split, run_split,
                                           describe_split};

/* The direct route. */

static halves halves_of(const nf_factor *factor)
{
    return (halves){nf_cuda_address(factor), factor->stride[0] * (int64_t)sizeof(uint16_t)};
}

static bool has_copyable_rows(const nf_factor *factor, int64_t k)
{
    return factor->stride[1] == 1 && factor->stride[0] >= k && factor->stride[0] <= INT32_MAX &&
           halves_of(factor).row_bytes % NF_CUDA_VECTOR_BYTES == 0;
}

bool nf_cuda_direct_takes(const nf_cuda_gemm *gemm)
{
    return gemm->x.dtype == gemm->weight.dtype && gemm->x.dtype != NF_F32 &&
           has_copyable_rows(&gemm->x, gemm->shape.k) &&
           has_copyable_rows(&gemm->weight, gemm->shape.k);
}

static enum nf_factors factors_of(const nf_cuda_gemm *gemm)
{
    return gemm->x.dtype == NF_F16 ? NF_FACTORS_F16 : NF_FACTORS_BF16;
}

static size_t direct_scratch_bytes(const nf_cuda_device *device, const nf_cuda_gemm *gemm)
{
    (void)device;
    return (size_t)earlier_bytes(gemm, gemm->shape, nf_cuda_pieces(gemm->shape.k, NF_LINE_HALVES));
}

static nf_status load_direct(nf_cuda_device *device, const nf_cuda_gemm *gemm, bool *usable)
{
    *usable =
        (nf_cuda_address(&gemm->x) | nf_cuda_address(&gemm->weight)) % NF_CUDA_VECTOR_BYTES == 0;
    return load_module(device);
}

static nf_status run_direct(nf_queue *queue, const nf_cuda_gemm *gemm)
{
    nf_multiply_arguments arguments = {0};
    return multiply(queue, gemm, factors_of(gemm), halves_of(&gemm->x), halves_of(&gemm->weight),
                    gemm->shape.k, &arguments);
}

static void describe_direct(nf_cuda_device *device, const nf_cuda_gemm *gemm, nf_text *text)
{
    nf_text_append(text, "tensor cores, %s",
                   symbols[multiply_kernel(factors_of(gemm), tile_rows(device, gemm->shape))]);
}

const nf_cuda_route nf_cuda_direct_route = {finishes, direct_scratch_bytes, load_direct, run_direct,
                                            describe_direct};
