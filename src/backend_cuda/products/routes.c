/* The product entries of the CUDA table: which route a product takes, and where its sums go.
 *
 * A route does the epilogue itself where it can. Otherwise it writes f32 sums to y or to scratch,
 * and the epilogue is a pointwise pass over them. What no route takes goes to the kernels shared
 * with OpenCL. */
#include "backend_cuda/products/products.h"

#include <math.h>
#include <stdlib.h>

enum {
    /* With this few rows on one side a product only streams the other factor, and the shared
     * kernels do that in one launch, epilogue included. */
    SKINNY_ROWS = 4,
    /* Keeps the counts in a row's note exact as floats, and positions within 32 bits. */
    MAX_DEPTH = 1 << 24,
    MAX_ROWS = 1 << 30,
};

/* Keeps the count of strips within 32 bits. */
static const double max_sums = 0x1p34;

typedef struct plan {
    const nf_cuda_route *route; /* NULL for the shared kernels */
    nf_cuda_gemm gemm;
    bool has_pass;
    nf_pass only_sums, pass; /* what the route does instead of the epilogue, and what follows */
    size_t scratch_bytes;
} plan;

static nf_cuda_device *device_of(const nf_queue *queue)
{
    return (nf_cuda_device *)queue->device;
}

nf_status nf_cuda_open_products(nf_cuda_device *device, const nf_device_request *request)
{
    device->products = calloc(1, sizeof *device->products);
    if (device->products == NULL)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for a device");
    device->products->library_settled = request->blas == NF_BLAS_BUILTIN;
    device->products->saves_scratch = request->saves_scratch;
    return nf_cuda_find_tensor_cores(device, &device->products->has_tensor_cores);
}

void nf_cuda_close_products(nf_cuda_device *device)
{
    nf_cuda_scope scope;
    if (device->products != NULL && nf_cuda_enter(&device->gpu.base, &scope) == NF_OK) {
        nf_cuda_close_library(device->products);
        nf_cuda_close_tensor_cores(device->products);
        (void)nf_cuda_leave(&scope, CUDA_SUCCESS, "unloading the products");
    } else if (device->products != NULL) {
        free(device->products->library);
        free(device->products->module);
    }
    free(device->products);
}

/* These two estimates are fitted to an H200. Rates are multiply-adds a second. */
static double shared_seconds(nf_linear_shape shape)
{
    const double launch = 10e-6, tiles_rate = 19e12, rows_rate = 6e12, tile_seconds_per_k = 75e-9;
    const double sums = (double)shape.m * (double)shape.n;
    const double in_tiles = fmax(sums / tiles_rate, tile_seconds_per_k);
    return launch + (double)shape.k * fmin(in_tiles, sums / rows_rate);
}

static double library_f32_seconds(const nf_cuda_gemm *gemm)
{
    const double call = 6e-6, rate = 22e12, tile = 128;
    const double sums = fmax((double)gemm->shape.m, tile) * fmax((double)gemm->shape.n, tile);
    return call * (double)nf_cuda_library_calls(gemm) + (double)gemm->shape.k * sums / rate;
}

/* cuBLASLt picks kernels for the whole GPU, whose clusters may not fit a green context. */
static bool suits_the_library(const nf_queue *queue)
{
    const nf_cuda_device *device = device_of(queue);
    nf_u32 blocks = 0;
    return !device->gpu.has_clusters ||
           (device->gpu.driver->cluster_limit(queue, &blocks) == NF_OK &&
            blocks >= device->max_cluster);
}

static const nf_cuda_route *choose_route(const nf_queue *queue, const nf_cuda_gemm *gemm)
{
    nf_cuda_device *device = device_of(queue);
    const nf_linear_shape shape = gemm->shape;
    if (shape.m <= SKINNY_ROWS || shape.m > MAX_ROWS || shape.n > MAX_ROWS || shape.k > MAX_DEPTH ||
        (double)shape.m * (double)shape.n > max_sums)
        return NULL;
    const bool library = nf_cuda_library_takes(gemm) && suits_the_library(queue) &&
                         nf_cuda_blas_name(&device->gpu.base);
    const bool ours = device->products->has_tensor_cores;

    /* Where both keep the GPU busy, ours saves the trips that sums would take through scratch. */
    if (ours && nf_cuda_direct_takes(gemm) &&
        (!library || (!nf_cuda_library_route.finishes(gemm) && nf_cuda_tiles_fill(device, shape))))
        return &nf_cuda_direct_route;
    if (library && (gemm->x.dtype != NF_F32 || gemm->allow_tf32))
        return &nf_cuda_library_route;

    const double by_library = library ? library_f32_seconds(gemm) : INFINITY;
    const double by_shared = shared_seconds(shape);
    if (ours && nf_cuda_split_seconds(device, gemm) < fmin(by_library, by_shared))
        return &nf_cuda_split_route;
    return by_library < by_shared ? &nf_cuda_library_route : NULL;
}

/* The route writes bare sums, and a pass does the epilogue. Gives the bytes that the sums take from
 * the start of `scratch`. */
static int64_t plan_pass(const nf_product *product, nf_address scratch, plan *p)
{
    p->pass = product->epilogue;
    p->only_sums = (nf_pass){.y = p->pass.y};
    p->gemm.epilogue = &p->only_sums;
    const bool in_y = nf_cuda_y_takes_sums(&p->pass) && p->route->finishes(&p->gemm);
    if (!in_y)
        p->only_sums.y = (nf_view){scratch.data,
                                   scratch.offset,
                                   NF_F32,
                                   {[NF_R0] = nf_cuda_sums_pitch(product->linear), [NF_R1] = 1}};
    p->pass.x = p->only_sums.y;
    return in_y ? 0 : nf_cuda_sums_bytes(product->linear);
}

/* Plans without regard to alignment. Scratch holds the sums, then the route's own. */
static void plan_product(const nf_queue *queue, const nf_product *product, nf_address scratch,
                         plan *p)
{
    p->route = NULL;
    p->scratch_bytes = 0;
    if (product->kind != NF_PRODUCT_LINEAR)
        return;
    const nf_linear_shape shape = product->linear;
    p->gemm = (nf_cuda_gemm){.shape = shape,
                             .x = nf_cuda_plain_strides(product->x, shape.m, shape.k),
                             .weight = nf_cuda_plain_strides(product->weight, shape.n, shape.k),
                             .allow_tf32 = product->allow_tf32,
                             .epilogue = &product->epilogue};
    p->route = choose_route(queue, &p->gemm);
    if (p->route == NULL)
        return;

    const int64_t address = (int64_t)(uintptr_t)scratch.data + scratch.offset;
    const int64_t start = nf_cuda_align(address);
    p->has_pass = !p->route->finishes(&p->gemm);
    scratch.offset += start - address;
    const int64_t sums_bytes = p->has_pass ? plan_pass(product, scratch, p) : 0;
    p->gemm.scratch = (uint64_t)(start + sums_bytes);
    p->scratch_bytes = NF_CUDA_SCRATCH_ALIGNMENT + (size_t)sums_bytes +
                       p->route->scratch_bytes(device_of(queue), &p->gemm);
}

/* Loads the route, or drops it if it can't take these addresses. Then runs it if asked to. */
static nf_status use_route(nf_queue *queue, plan *p, bool run)
{
    if (p->route == NULL)
        return NF_OK;
    nf_cuda_scope scope;
    bool usable = false;
    NF_TRY(nf_cuda_enter_queue(queue, &scope));
    nf_status status = p->route->load(device_of(queue), &p->gemm, &usable);
    if (status == NF_OK && usable && p->has_pass)
        status = nf_gpu_load_pass(queue, &p->pass);
    if (status == NF_OK && usable && run)
        status = p->route->run(queue, &p->gemm);
    const nf_status left = nf_cuda_leave(&scope, CUDA_SUCCESS, "a matrix product");
    if (!usable)
        p->route = NULL;
    return status == NF_OK ? left : status;
}

/* Leaves room for the shared kernels too, as the addresses may rule the route out. */
nf_status nf_cuda_measure_product(nf_queue *queue, const nf_product *product, size_t *scratch_bytes)
{
    plan p;
    plan_product(queue, product, nf_gpu_planned_scratch(), &p);
    NF_TRY(nf_gpu_measure_product(queue, product, scratch_bytes));
    if (p.scratch_bytes > *scratch_bytes)
        *scratch_bytes = p.scratch_bytes;
    return NF_OK;
}

nf_status nf_cuda_load_product(nf_queue *queue, const nf_product *product)
{
    plan p;
    plan_product(queue, product, nf_gpu_planned_scratch(), &p);
    NF_TRY(use_route(queue, &p, false));
    return p.route ? NF_OK : nf_gpu_load_product(queue, product);
}

nf_status nf_cuda_run_product(nf_queue *queue, const nf_product *product, nf_address scratch)
{
    plan p;
    plan_product(queue, product, scratch, &p);
    NF_TRY(use_route(queue, &p, true));
    if (p.route == NULL)
        return nf_gpu_run_product(queue, product, scratch);
    return p.has_pass ? nf_gpu_run_pass(queue, &p.pass, (nf_address){0}) : NF_OK;
}

void nf_cuda_describe_product(nf_queue *queue, const nf_product *product, nf_text *text)
{
    plan p;
    plan_product(queue, product, nf_gpu_planned_scratch(), &p);
    if (use_route(queue, &p, false) != NF_OK) {
        nf_text_append(text, "no kernel: %s", nf_last_error());
    } else if (p.route == NULL) {
        nf_gpu_describe_product(queue, product, text);
    } else {
        p.route->describe(device_of(queue), &p.gemm, text);
        if (p.has_pass) {
            nf_text_append(text, "; then ");
            nf_gpu_describe_pass(queue, &p.pass, text);
        }
    }
}
