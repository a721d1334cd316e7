/* What Linear and ConvTranspose2d have in common: threads, scratch and the epilogue. */
#include "backend_cpu/products/job.h"

enum {
    /* Multiply-adds that take as long as one value of a pointwise pass. */
    TERMS_PER_VALUE = 16,
    /* With this many threads a product would need more scratch than it may have; it uses fewer. */
    MAX_SCRATCH_BYTES = 255 << 20
};

static bool is_linear(const nf_cpu_product_job *job)
{
    return job->product->kind == NF_PRODUCT_LINEAR;
}

static int64_t buffer_bytes(const nf_cpu_product_job *job, enum nf_cpu_buffer buffer)
{
    return pad_to(job->floats[buffer] * (int64_t)sizeof(float), NF_CPU_LINE);
}

static int64_t thread_bytes(const nf_cpu_product_job *job)
{
    int64_t bytes = 0;
    for (int buffer = 0; buffer < NF_CPU_BUFFERS; buffer++)
        bytes += buffer_bytes(job, buffer);
    return bytes;
}

/* In floating point, since broadcast sizes may multiply to anything. */
static double terms_per_output(const nf_product *product)
{
    const nf_convolution_shape *c = &product->convolution;
    if (product->kind == NF_PRODUCT_LINEAR)
        return (double)product->linear.k;
    return (double)c->in_channels * (double)divide_up(c->taps[0], c->stride[0]) *
           (double)divide_up(c->taps[1], c->stride[1]);
}

void nf_cpu_plan_product(nf_cpu_product_job *job, const nf_product *product, int threads,
                         int64_t cache_bytes)
{
    const nf_pass *epilogue = &product->epilogue;
    const double outputs = (double)(nf_pass_groups(epilogue) * nf_pass_group_length(epilogue));
    const double work = outputs * (1 + terms_per_output(product) / TERMS_PER_VALUE);
    nf_cpu_plan *plan = &job->base.plan;
    job->product = product;
    job->kernels = job->base.kernels->products;
    *plan = (nf_cpu_plan){.geometry = NF_GEOMETRY_ROWS};
    plan->values = (int64_t)fmin(work, INT32_MAX);
    plan->threads =
        job->blas == NF_CPU_BLAS_ON_ITS_THREADS ? 1 : nf_cpu_useful_threads(threads, plan->values);
    plan->streams = outputs * (double)element_bytes(epilogue->y.dtype) > (double)cache_bytes;
    if (is_linear(job))
        nf_cpu_plan_linear(job);
    else
        nf_cpu_plan_convolution(job);
    plan->threads = (int)min_i64(plan->threads, job->tiles);
    if (!is_linear(job))
        plan->threads = (int)min_i64(plan->threads, MAX_SCRATCH_BYTES / thread_bytes(job));
}

size_t nf_cpu_product_scratch(const nf_cpu_product_job *job)
{
    return (size_t)(job->base.plan.threads * thread_bytes(job) + NF_CPU_LINE);
}

void nf_cpu_describe_product(const nf_cpu_product_job *job, nf_text *text)
{
    const int threads = job->base.plan.threads;
    if (job->blas)
        nf_text_append(text, "%s", nf_cpu_blas_name());
    else if (is_linear(job))
        nf_text_append(text, "built-in, %s%s",
                       job->linear.few_rows ? "few rows"
                       : job->linear.pairs  ? "packed pairs"
                                            : "packed",
                       job->linear.transposed ? ", transposed" : "");
    else
        nf_text_append(text, "built-in, vectors of %s",
                       job->convolution.lanes_are_groups ? "groups" : "channels");
    nf_text_append(text, ", %lld tile%s", (long long)job->tiles, job->tiles == 1 ? "" : "s");
    if (job->blas == NF_CPU_BLAS_ON_ITS_THREADS)
        nf_text_append(text, ", its own threads");
    else
        nf_text_append(text, ", %d thread%s", threads, threads == 1 ? "" : "s");
}

void nf_cpu_run_product(const nf_cpu_product_job *job)
{
    nf_cpu_parallel_balanced(&job->base, nf_cpu_team_of(&job->base.plan), job->tiles,
                             is_linear(job) ? nf_cpu_run_linear_tiles
                                            : nf_cpu_run_convolution_tiles);
}

void nf_cpu_open_worker(nf_cpu_worker *worker, const nf_cpu_product_job *job,
                        nf_cpu_workspace *workspace)
{
    char *next = job->base.scratch;
    next += -(uintptr_t)next % NF_CPU_LINE;
    next += (workspace - job->base.workspaces) * thread_bytes(job);
    void *buffers[NF_CPU_BUFFERS];
    for (int buffer = 0; buffer < NF_CPU_BUFFERS; buffer++) {
        buffers[buffer] = next;
        next += buffer_bytes(job, buffer);
    }
    *worker = (nf_cpu_worker){.job = job->base,
                              .epilogue = job->product->epilogue,
                              .workspace = workspace,
                              .kernels = job->kernels,
                              .left = buffers[NF_CPU_LEFT],
                              .right = buffers[NF_CPU_RIGHT],
                              .sums = buffers[NF_CPU_SUMS],
                              .totals = buffers[NF_CPU_TOTALS],
                              .turned = buffers[NF_CPU_TURNED],
                              .rows = buffers[NF_CPU_ROWS]};
    worker->job.pass = &worker->epilogue;
}

void nf_cpu_fold_sums(const nf_cpu_worker *worker, int64_t at, int64_t count, bool first)
{
    if (first)
        memset(worker->totals + at, 0, (size_t)count * sizeof(float));
    worker->kernels->fold(worker->sums + at, worker->totals + at, count);
}

void nf_cpu_finish_box(nf_cpu_worker *worker, const nf_cpu_box *box, float *sums,
                       const int64_t stride[NF_PASS_AXES])
{
    nf_view *x = &worker->epilogue.x;
    int64_t count = 1;
    *x = (nf_view){.data = sums, .dtype = NF_F32};
    for (int axis = 0; axis < NF_PASS_AXES; axis++) {
        x->stride[axis] = stride[axis];
        x->offset -= box->start[axis] * stride[axis] * (int64_t)sizeof(float);
        count *= box->size[axis];
    }
    nf_cpu_open_after(&worker->job, worker->workspace, box, NF_CPU_FROM_X);
    nf_cpu_chain_run(&worker->workspace->after, 0, count);
}
