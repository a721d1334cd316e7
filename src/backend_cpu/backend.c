/* The CPU back end's function table. All work is done by the time a call returns. */
#include "core/backend.h"

#include "backend_cpu/backward/job.h"
#include "backend_cpu/forward/job.h"
#include "backend_cpu/host.h"
#include "backend_cpu/isa.h"
#include "backend_cpu/products/job.h"
#include "backend_cpu/rotation.h"
#include "backend_cpu/simplify.h"
#include "core/runtime/platform.h"
#include "core/runtime/timing.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct cpu_device {
    nf_device base;
    const nf_cpu_isa *isa;
    int64_t cache_bytes;
    bool has_fast_pairs;
    bool was_forked_early; /* before the library was loaded */
    nf_blas blas;
} cpu_device;

typedef struct cpu_queue {
    nf_queue base;
    int threads;
    nf_cpu_workspace *workspaces;
    double started;
} cpu_queue;

static const cpu_device *device_of(const nf_queue *queue)
{
    return (const cpu_device *)queue->device;
}

static char *address_of(nf_address address)
{
    return (char *)address.data + address.offset;
}

/* Devices and memory --------------------------------------------------------------------------- */

static nf_status count_devices(int *count)
{
    *count = 1;
    return NF_OK;
}

static nf_status inspect(int index, const char *cap, nf_device_info *info, const nf_cpu_isa **isa)
{
    if (index != 0)
        return nf_fail(NF_ERROR_UNAVAILABLE, "there is no cpu:%d; the CPU is device 0", index);
    NF_TRY(nf_cpu_choose_isa(cap, isa));
    *info = (nf_device_info){.size = sizeof *info,
                             .backend = NF_BACKEND_CPU,
                             .compute_units = nf_cpu_default_threads(),
                             .memory_bytes = nf_physical_memory_bytes()};
    nf_cpu_model_name(info->name, sizeof info->name);
    snprintf(info->features, sizeof info->features, "%s", (*isa)->name);
    return NF_OK;
}

static nf_status query_device(int index, nf_device_info *info)
{
    const nf_cpu_isa *isa;
    return inspect(index, NULL, info, &isa);
}

static nf_status open_device(const nf_device_request *request, nf_device **device)
{
    cpu_device found = {.cache_bytes = nf_cpu_cache_bytes(),
                        .has_fast_pairs = nf_cpu_has_fast_pairs(),
                        .was_forked_early = nf_cpu_may_have_inherited_threads(),
                        .blas = request->blas};
    NF_TRY(inspect(request->index, request->cpu_isa, &found.base.info, &found.isa));
    cpu_device *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no memory for the CPU device");
    *cpu = found;
    *device = &cpu->base;
    return NF_OK;
}

static void close_device(nf_device *device)
{
    free(device);
}

static nf_status allocate(nf_device *device, size_t bytes, void **data)
{
    (void)device;
    *data = nf_aligned_alloc(NF_CPU_LINE, bytes ? bytes : 1);
    if (!*data)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "could not allocate %zu bytes of host memory",
                       bytes);
    return NF_OK;
}

static void release(nf_device *device, void *data)
{
    (void)device;
    nf_aligned_free(data);
}

/* Queues --------------------------------------------------------------------------------------- */

static nf_status open_queue(nf_device *device, const nf_queue_request *request, nf_queue **queue)
{
    if (request->wrap)
        return nf_fail(NF_ERROR_INVALID, "the CPU back end has no native streams to wrap");
    const int wanted = request->threads > 0 ? request->threads : device->info.compute_units;
    const int threads = (int)min_i64(wanted, nf_cpu_max_threads());
    void *workspaces;
    NF_TRY(allocate(device, threads * sizeof(nf_cpu_workspace), &workspaces));
    cpu_queue *cpu = malloc(sizeof *cpu);
    if (!cpu) {
        nf_aligned_free(workspaces);
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no memory for a CPU stream");
    }
    *cpu = (cpu_queue){.base.device = device, .threads = threads, .workspaces = workspaces};
    memset(cpu->workspaces->crowding, 0, sizeof cpu->workspaces->crowding);
    *queue = &cpu->base;
    return NF_OK;
}

static void close_queue(nf_queue *queue)
{
    nf_aligned_free(((cpu_queue *)queue)->workspaces);
    free(queue);
}

static nf_status wait_for_queue(nf_queue *queue)
{
    (void)queue;
    return NF_OK;
}

static nf_status upload(nf_queue *queue, nf_address to, const void *host, size_t bytes)
{
    (void)queue;
    memcpy(address_of(to), host, bytes);
    return NF_OK;
}

static nf_status download(nf_queue *queue, nf_address from, void *host, size_t bytes)
{
    (void)queue;
    memcpy(host, address_of(from), bytes);
    return NF_OK;
}

static bool is_forked(const cpu_device *device)
{
    return device->was_forked_early || nf_process_is_forked();
}

/* OpenMP's threads don't survive a fork, and a region in the child would wait for them forever. */
static int threads_of(const nf_queue *queue)
{
    return is_forked(device_of(queue)) ? 1 : ((const cpu_queue *)queue)->threads;
}

static nf_cpu_job job_on(nf_queue *queue)
{
    return (nf_cpu_job){.kernels = device_of(queue)->isa->kernels,
                        .workspaces = ((cpu_queue *)queue)->workspaces};
}

/* Passes --------------------------------------------------------------------------------------- */

static void rewrite(nf_pass *pass, bool rotates, bool is_backward)
{
    if (nf_cpu_may_simplify(pass))
        nf_cpu_simplify(pass, is_backward);
    if (rotates)
        nf_cpu_demote_rotations(pass);
}

/* Gives the pass that the plan is for, which is in `copy` if it has been rewritten. */
static const nf_pass *plan_pass(const nf_queue *queue, const nf_pass *pass, nf_pass *copy,
                                nf_cpu_plan *plan)
{
    const bool rotates = nf_cpu_rotates(pass);
    if (rotates || nf_cpu_may_simplify(pass)) {
        *copy = *pass;
        rewrite(copy, rotates, false);
        pass = copy;
    }
    nf_cpu_plan_pass(pass, threads_of(queue), device_of(queue)->cache_bytes, plan);
    plan->rotates = rotates;
    plan->streams &= !(rotates && nf_cpu_is_lone_rotation(pass, &pass->x, &pass->y));
    return pass;
}

static nf_status measure_pass(nf_queue *queue, const nf_pass *pass, size_t *scratch_bytes)
{
    *scratch_bytes = nf_cpu_pass_scratch(pass, threads_of(queue), device_of(queue)->cache_bytes);
    return NF_OK;
}

/* Only bands stay in cache for any number of statistics. */
static nf_status holds_pass(nf_queue *queue, const nf_pass *pass, bool *holds)
{
    nf_cpu_plan plan;
    nf_cpu_plan_pass(pass, threads_of(queue), device_of(queue)->cache_bytes, &plan);
    *holds = plan.method == NF_CPU_BANDS &&
             (!nf_cpu_rotates(pass) || nf_pass_group_length(pass) <= NF_CPU_LONGEST_ROTATION);
    return NF_OK;
}

void nf_cpu_run_job(const nf_cpu_job *job)
{
    static void (*const methods[])(const nf_cpu_job *) = {[NF_CPU_POINTWISE] = nf_cpu_run_pointwise,
                                                          [NF_CPU_BANDS] = nf_cpu_run_bands,
                                                          [NF_CPU_RESIDENT] = nf_cpu_run_resident,
                                                          [NF_CPU_SPLIT] = nf_cpu_run_split,
                                                          [NF_CPU_MERGE] = nf_cpu_run_merge,
                                                          [NF_CPU_WINDOWS] = nf_cpu_run_windows,
                                                          [NF_CPU_RUNNING_SUMS] =
                                                              nf_cpu_run_running_sums};
    if (nf_cpu_has_slabs(&job->plan.slabs) && job->plan.method != NF_CPU_SPLIT)
        nf_cpu_run_slabs(job);
    else
        methods[job->plan.method](job);
}

static nf_status run_pass(nf_queue *queue, const nf_pass *pass, nf_address scratch)
{
    nf_cpu_job job; /* not job_on, which would clear the plan a second time */
    nf_pass copy;
    job.kernels = device_of(queue)->isa->kernels;
    job.workspaces = ((cpu_queue *)queue)->workspaces;
    job.pass = plan_pass(queue, pass, &copy, &job.plan);
    job.scratch = job.plan.scratch_bytes ? address_of(scratch) : NULL;
    nf_cpu_run_job(&job);
    return NF_OK;
}

static void describe_pass(nf_queue *queue, const nf_pass *pass, nf_text *text)
{
    nf_cpu_plan plan;
    nf_pass copy;
    nf_cpu_describe_plan(plan_pass(queue, pass, &copy, &plan), &plan, text);
    nf_text_append(text, ", %s", device_of(queue)->isa->name);
}

/* Backward passes ------------------------------------------------------------------------------ */

static const nf_backward_pass *plan_backward(const nf_queue *queue, const nf_backward_pass *pass,
                                             nf_backward_pass *copy, nf_cpu_backward_plan *plan)
{
    const bool rotates = nf_cpu_rotates(&pass->forward);
    if (rotates || nf_cpu_may_simplify(&pass->forward)) {
        *copy = *pass;
        rewrite(&copy->forward, rotates, true);
        pass = copy;
    }
    nf_cpu_plan_backward(pass, threads_of(queue), device_of(queue)->cache_bytes, plan);
    plan->rotates = plan->statistic_plan.rotates = rotates;
    plan->streams &=
        !(rotates && nf_cpu_is_lone_rotation(&pass->forward, &pass->forward.y, &pass->dx.view));
    return pass;
}

static nf_status measure_backward(nf_queue *queue, const nf_backward_pass *pass,
                                  size_t *scratch_bytes)
{
    nf_cpu_backward_plan plan;
    nf_backward_pass copy;
    plan_backward(queue, pass, &copy, &plan);
    *scratch_bytes = plan.scratch_bytes;
    return NF_OK;
}

static nf_status holds_backward(nf_queue *queue, const nf_backward_pass *pass, bool *holds)
{
    return holds_pass(queue, &pass->forward, holds);
}

static nf_status run_backward(nf_queue *queue, const nf_backward_pass *pass, nf_address scratch)
{
    nf_cpu_backward_job job; /* an initializer would clear the whole plan */
    job.base = job_on(queue);
    nf_backward_pass copy;
    job.pass = plan_backward(queue, pass, &copy, &job.plan);
    if (job.plan.scratch_bytes)
        job.base.scratch = address_of(scratch);
    nf_cpu_run_backward(&job);
    return NF_OK;
}

static void describe_backward(nf_queue *queue, const nf_backward_pass *pass, nf_text *text)
{
    nf_cpu_backward_plan plan;
    nf_backward_pass copy;
    plan_backward(queue, pass, &copy, &plan);
    nf_cpu_describe_backward(&plan, text);
    nf_text_append(text, ", %s", device_of(queue)->isa->name);
}

/* Products ------------------------------------------------------------------------------------- */

/* A forked process may have inherited the library's locks without its threads. */
static bool may_use_blas(const cpu_device *device)
{
    return nf_wants_blas(device->blas, device->isa->kernels->products->beats_blas) &&
           !is_forked(device);
}

static const char *blas_name(nf_device *device)
{
    return may_use_blas((const cpu_device *)device) ? nf_cpu_blas_name() : NULL;
}

static bool may_go_to_blas(const nf_queue *queue, const nf_product *product)
{
    return may_use_blas(device_of(queue)) && nf_cpu_blas_suits(product);
}

static nf_cpu_product_job plan_product_with(nf_queue *queue, const nf_product *product,
                                            enum nf_cpu_blas_use use)
{
    nf_cpu_product_job job = {
        .base = job_on(queue), .blas = use, .has_fast_pairs = device_of(queue)->has_fast_pairs};
    nf_cpu_plan_product(&job, product, threads_of(queue), device_of(queue)->cache_bytes);
    return job;
}

static nf_cpu_product_job plan_product(nf_queue *queue, const nf_product *product)
{
    return plan_product_with(queue, product,
                             may_go_to_blas(queue, product) ? nf_cpu_blas_use_for(threads_of(queue))
                                                            : NF_CPU_BLAS_UNUSED);
}

/* Enough for any route, since the caller may change the library's thread count before the run. */
static nf_status measure_product(nf_queue *queue, const nf_product *product, size_t *scratch_bytes)
{
    const int uses = may_go_to_blas(queue, product) ? NF_CPU_BLAS_USES : 1;
    *scratch_bytes = 0;
    for (int use = 0; use < uses; use++) {
        const nf_cpu_product_job job = plan_product_with(queue, product, use);
        const size_t bytes = nf_cpu_product_scratch(&job);
        *scratch_bytes = bytes > *scratch_bytes ? bytes : *scratch_bytes;
    }
    return NF_OK;
}

static nf_status load_product(nf_queue *queue, const nf_product *product)
{
    if (may_go_to_blas(queue, product))
        nf_cpu_blas_name();
    return NF_OK;
}

static nf_status run_product(nf_queue *queue, const nf_product *product, nf_address scratch)
{
    nf_cpu_product_job job = plan_product(queue, product);
    job.base.scratch = address_of(scratch);
    nf_cpu_run_product(&job);
    return NF_OK;
}

static void describe_product(nf_queue *queue, const nf_product *product, nf_text *text)
{
    const nf_cpu_product_job job = plan_product(queue, product);
    nf_cpu_describe_product(&job, text);
    nf_text_append(text, ", %s", device_of(queue)->isa->name);
}

/* Benchmarks ----------------------------------------------------------------------------------- */

typedef struct copy_job {
    nf_cpu_job base;
    char *to;
    const char *from;
    int64_t bytes;
} copy_job;

static void copy_lines(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                       int64_t end)
{
    (void)workspace;
    const copy_job *c = (const copy_job *)job;
    const int64_t at = begin * NF_CPU_LINE, bytes = min_i64(end * NF_CPU_LINE, c->bytes) - at;
    if (job->plan.streams)
        job->kernels->copy(c->to + at, c->from + at, bytes);
    else
        memcpy(c->to + at, c->from + at, (size_t)bytes);
}

static nf_status copy(nf_queue *queue, nf_address to, nf_address from, size_t bytes)
{
    copy_job job = {job_on(queue), address_of(to), address_of(from), (int64_t)bytes};
    job.base.plan.streams = job.bytes > device_of(queue)->cache_bytes / 2;
    const nf_cpu_team team =
        nf_cpu_useful_team(threads_of(queue), job.bytes / element_bytes(NF_F32));
    nf_cpu_parallel(&job.base, team, divide_up(job.bytes, NF_CPU_LINE), copy_lines);
    return NF_OK;
}

static nf_status start_timer(nf_queue *queue)
{
    ((cpu_queue *)queue)->started = nf_host_seconds();
    return NF_OK;
}

static nf_status stop_timer(nf_queue *queue, double *seconds)
{
    *seconds = nf_host_seconds() - ((cpu_queue *)queue)->started;
    return NF_OK;
}

const nf_backend_table nf_cpu_backend = {
    .backend = NF_BACKEND_CPU,
    .memory = NF_MEMORY_HOST,
    .count_devices = count_devices,
    .query_device = query_device,
    .open_device = open_device,
    .close_device = close_device,
    .allocate = allocate,
    .release = release,
    .open_queue = open_queue,
    .close_queue = close_queue,
    .wait = wait_for_queue,
    .upload = upload,
    .download = download,
    .measure_pass = measure_pass,
    .run_pass = run_pass,
    .describe_pass = describe_pass,
    .measure_backward = measure_backward,
    .run_backward = run_backward,
    .describe_backward = describe_backward,
    .holds_pass = holds_pass,
    .holds_backward = holds_backward,
    .measure_product = measure_product,
    .load_product = load_product,
    .run_product = run_product,
    .describe_product = describe_product,
    .blas_name = blas_name,
    .copy = copy,
    .start_timer = start_timer,
    .stop_timer = stop_timer,
};
