/* Products: by CLBlast where it is present and suits, and else by the built-in kernels. */
#include "backend_opencl/clblast.h"
#include "backend_opencl/device.h"
#include "gpu/forward/plan.h"
#include "gpu/library.h"

enum {
    /* CLBlast keeps one running sum over all of k, which misses the accuracy bound. So it gets k in
     * runs and adds each to the sums, which only so many runs leave accurate. */
    MAX_DEPTH = NF_RUN_TERMS * NF_RUN_TERMS,
    /* Smaller products don't repay its launches and the trip through scratch. */
    MIN_SIDE = 256,
    MAX_SUMS = 64 << 20, /* 256 MiB of scratch */
};

static struct {
    nf_clblast_sgemm *sgemm;
} clblast;

static void open_clblast(void)
{
    static const nf_symbol symbol = {"CLBlastSgemm", 0};
    if (nf_open_library("libclblast.so.1", &symbol, 1, &clblast) != NF_OK)
        nf_log_line("products run without CLBlast: %s", nf_last_error());
}

/* On NVIDIA's GPUs, for which they are tuned, the built-in kernels are the faster. */
static bool has_clblast(const nf_opencl_device *device)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!nf_wants_blas(device->blas, device->is_nvidia))
        return false;
    pthread_once(&once, open_clblast);
    return clblast.sgemm != NULL;
}

const char *nf_opencl_blas_name(nf_device *device)
{
    return has_clblast((const nf_opencl_device *)device) ? "CLBlast" : NULL;
}

/* The factor's stride that isn't 1, or 0 if CLBlast, which counts in an int, can't take it. */
static int64_t leading_stride(const nf_factor *factor, int64_t rows, int64_t k)
{
    const int64_t *stride = factor->stride, first = factor->offset / (int64_t)sizeof(float);
    if (factor->dtype != NF_F32 || factor->offset % (int64_t)sizeof(float) != 0 ||
        first + rows * stride[0] + k * stride[1] >= NF_GPU_INDEX_LIMIT)
        return 0;
    if (stride[1] == 1 && stride[0] >= k)
        return stride[0];
    return stride[0] == 1 && stride[1] >= rows ? stride[1] : 0;
}

static bool goes_to_clblast(const nf_queue *queue, const nf_product *product)
{
    const nf_linear_shape *shape = &product->linear;
    return product->kind == NF_PRODUCT_LINEAR &&
           nf_smaller(nf_smaller(shape->m, shape->n), shape->k) >= MIN_SIDE &&
           shape->k <= MAX_DEPTH && shape->m * shape->n <= MAX_SUMS &&
           leading_stride(&product->x, shape->m, shape->k) != 0 &&
           leading_stride(&product->weight, shape->n, shape->k) != 0 &&
           has_clblast((const nf_opencl_device *)queue->device);
}

static size_t bytes_of_sums(const nf_product *product)
{
    return (size_t)(product->linear.m * product->linear.n) * sizeof(float);
}

static nf_pass epilogue_of(const nf_product *product, nf_address sums)
{
    nf_pass pass = product->epilogue;
    pass.x = (nf_view){sums.data, sums.offset, NF_F32, {[NF_R0] = product->linear.n, [NF_R1] = 1}};
    return pass;
}

static size_t start_of_run(const nf_factor *factor, int64_t depth)
{
    return (size_t)(factor->offset / (int64_t)sizeof(float) + depth * factor->stride[1]);
}

/* To CLBlast the sums are (n, m) by columns, which most of its kernels write without a transposing
 * copy. Returns its status, 0 for success. */
static int add_run(nf_queue *queue, const nf_product *product, int64_t depth, nf_address sums)
{
    const nf_factor *x = &product->x, *weight = &product->weight;
    const int64_t m = product->linear.m, n = product->linear.n, k = product->linear.k;
    cl_command_queue native = queue->native;
    return clblast.sgemm(CLBLAST_COLUMN_MAJOR,
                         weight->stride[1] == 1 ? CLBLAST_TRANSPOSED : CLBLAST_AS_IS,
                         x->stride[1] == 1 ? CLBLAST_AS_IS : CLBLAST_TRANSPOSED, (size_t)n,
                         (size_t)m, (size_t)nf_smaller(NF_RUN_TERMS, k - depth), 1.0f, weight->data,
                         start_of_run(weight, depth), (size_t)leading_stride(weight, n, k), x->data,
                         start_of_run(x, depth), (size_t)leading_stride(x, m, k), 1.0f, sums.data,
                         (size_t)sums.offset / sizeof(float), (size_t)n, &native, NULL);
}

static int add_runs(nf_queue *queue, const nf_product *product, nf_address sums)
{
    int status = 0;
    for (int64_t depth = 0; depth < product->linear.k && status == 0; depth += NF_RUN_TERMS)
        status = add_run(queue, product, depth, sums);
    return status;
}

/* CLBlast compiles at its first call of each kind, and has no call that does nothing. So it
 * computes the first run and the last, which may be shorter, into a buffer that is thrown away. */
static nf_status rehearse_clblast(nf_queue *queue, const nf_product *product, nf_address scratch)
{
    nf_address sums = {0};
    NF_TRY(nf_opencl_backend.allocate(queue->device, bytes_of_sums(product), &sums.data));
    const int64_t last = (product->linear.k - 1) / NF_RUN_TERMS * NF_RUN_TERMS;
    const bool works =
        add_run(queue, product, 0, sums) == 0 && add_run(queue, product, last, sums) == 0;
    nf_opencl_backend.release(queue->device, sums.data);
    const nf_pass epilogue = epilogue_of(product, scratch);
    return works ? nf_gpu_run_pass(queue, &epilogue, (nf_address){0})
                 : nf_gpu_run_product(queue, product, scratch);
}

nf_status nf_opencl_measure_product(nf_queue *queue, const nf_product *product,
                                    size_t *scratch_bytes)
{
    if (!goes_to_clblast(queue, product))
        return nf_gpu_measure_product(queue, product, scratch_bytes);
    *scratch_bytes = bytes_of_sums(product);
    return NF_OK;
}

nf_status nf_opencl_load_product(nf_queue *queue, const nf_product *product)
{
    if (!goes_to_clblast(queue, product))
        return nf_gpu_load_product(queue, product);
    const nf_pass epilogue = epilogue_of(product, nf_gpu_planned_scratch());
    return nf_gpu_load_pass(queue, &epilogue);
}

/* The clearing and the epilogue are our commands, so the timer spans CLBlast's between them. */
nf_status nf_opencl_run_product(nf_queue *queue, const nf_product *product, nf_address scratch)
{
    if (!goes_to_clblast(queue, product))
        return nf_gpu_run_product(queue, product, scratch);
    if (nf_opencl_rehearses(queue))
        return rehearse_clblast(queue, product, scratch);
    const float zero = 0.0f;
    NF_TRY(nf_opencl_check(nf_opencl.clEnqueueFillBuffer(queue->native, scratch.data, &zero,
                                                         sizeof zero, (size_t)scratch.offset,
                                                         bytes_of_sums(product), 0, NULL,
                                                         nf_opencl_next_event(queue)),
                           "clearing the sums"));
    const int status = add_runs(queue, product, scratch);
    if (status != 0) {
        /* Its kernels may want larger work-groups than the device has. Only scratch is written. */
        nf_log_line("CLBlast failed with status %d; running the built-in product", status);
        return nf_gpu_run_product(queue, product, scratch);
    }
    const nf_pass epilogue = epilogue_of(product, scratch);
    return nf_gpu_run_pass(queue, &epilogue, (nf_address){0});
}

void nf_opencl_describe_product(nf_queue *queue, const nf_product *product, nf_text *text)
{
    if (!goes_to_clblast(queue, product)) {
        nf_gpu_describe_product(queue, product, text);
        return;
    }
    const nf_pass epilogue = epilogue_of(product, nf_gpu_planned_scratch());
    nf_text_append(text, "CLBlast in %d runs, then ",
                   (int)nf_ceil_div(product->linear.k, NF_RUN_TERMS));
    nf_gpu_describe_pass(queue, &epilogue, text);
}
