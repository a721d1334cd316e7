/* Every call, on every kind of GPU, over shapes from one value to tens of gigabytes. The fakes hold
 * each launch to the GPU's limits, and the calls that follow nf_prepare to the rules of a capture.
 */
#include "gpu/gpu.h"
#include "harness/geometry.h"
#include "machines/calls.h"
#include "machines/gpus.h"

#ifdef NF_HAVE_CUDA
#include "backend_cuda/products/arguments.h"
#endif

/* Well within the 2^31 threads of a pass, in the narrowest geometry too. */
static const int64_t max_elements = INT64_C(1) << 32;

static const char *backend;

static void make_call(const library_call *call, const call_site *site)
{
    nf_status status = call->prepare ? call->prepare(site) : NF_OK;
    machine.capturing = call->prepare != NULL;
    if (status == NF_OK)
        status = call->make(site);
    machine.capturing = false;
    if (status == NF_OK && !test_has_failed())
        return;
    char fault[FAULT_TEXT];
    snprintf(fault, sizeof fault, "%s: %s", call->name, status == NF_OK ? "" : nf_last_error());
    trial_report(site->t, fault);
    end_failed("the call keeps to the limits", __FILE__, __LINE__);
}

static void make_calls(const test_case *c)
{
    call_site site = open_site(target.context, backend, c);
    for (size_t i = 0; i < library_call_count; i++) {
        const library_call *call = &library_calls[i];
        if (call->runs_the_chain)
            make_call(call, &site);
    }
    close_site(&site);
}

/* Backward is slower to plan, and takes one of them by lot. */
static void make_calls_in_each_dtype(test_case c)
{
    static uint64_t state;
    for (size_t i = 0; i < COUNT(all_dtypes); i++) {
        c.dtype = all_dtypes[i];
        make_calls(&c);
    }
    c.dtype = all_dtypes[ref_random(&state) % COUNT(all_dtypes)];
    c.backward = true;
    make_calls(&c);
}

/* Lengths rise by a quarter, and each is taken with every vector's width. */
static void sweep_lengths(const test_case *geometry)
{
    for (int64_t base = 2; base <= length_for(geometry, max_elements); base += base / 4 + 1) {
        const int64_t near[] = {8 * (base / 8 + 1), 8 * (base / 8) + 4, base | 1};
        for (size_t i = 0; i < COUNT(near); i++) {
            draft d;
            draft_geometry(&d, geometry, near[i], NF_F32);
            make_calls_in_each_dtype(d.c);
        }
    }
}

static void sweep_products(void)
{
    static const int64_t sizes[] = {1, 5, 72, 1001, 4096, 70000};
    enum { SIZES = COUNT(sizes) };
    for (int i = 0; i < SIZES * SIZES * SIZES; i++) {
        const int64_t m = sizes[i % SIZES], n = sizes[i / SIZES % SIZES];
        const int64_t k = sizes[i / SIZES / SIZES], side = m < 100 ? m : 3;
        make_calls_in_each_dtype((test_case){.x = {SHAPE(m, k)}, CHAIN(LINEAR(n))});
        make_calls_in_each_dtype(
            (test_case){.x = {SHAPE(m, k), TRANSPOSED}, CHAIN(LINEAR(n), OP(TANH))});
        make_calls_in_each_dtype(
            (test_case){.x = {SHAPE(m, k), .layout.shift = 1}, CHAIN(LINEAR(n), OP(GELU))});
        if (k < 2000)
            make_calls((const test_case[]){{.x = {SHAPE(m, k, side, side)}, CHAIN(CONV(n, 3, 2))}});
    }
}

static void sweep(const char *name)
{
    backend = name;
    target.context = open_context(backend);
    for (size_t i = 0; i < case_count; i++)
        make_calls_in_each_dtype(cases[i]);
    for (size_t i = 0; i < geometry_count; i++)
        sweep_lengths(&geometries[i]);
    sweep_products();
    nf_context_destroy(target.context);
    require(machine.launches > 10000);
}

/* nvcc and the host's compiler must lay an argument out alike. */
static void expect_a_struct_of_the_host(const char *kernel, size_t bytes)
{
    static const size_t sizes[] = {
        sizeof(nf_launch),          sizeof(nf_product_launch),     sizeof(nf_back_launch),
        sizeof(nf_merge_launch),    sizeof(nf_pipe_launch),        sizeof(nf_clear_launch),
#ifdef NF_HAVE_CUDA
        sizeof(nf_split_arguments), sizeof(nf_multiply_arguments), sizeof(nf_repair_arguments),
#endif
    };
    for (size_t i = 0; i < COUNT(sizes); i++) {
        if (bytes == sizes[i])
            return;
    }
    report_failure("%s takes %zu bytes, and the host has no such argument", kernel, bytes);
}

static void cuda_launches_keep_to_the_limits(const void *gpu)
{
    add_cuda_gpu(gpu);
    machine.check_argument = expect_a_struct_of_the_host;
    sweep("cuda");
    machine.has_cublaslt = fake_cublaslt != NULL;
    target.context = open_context("cuda");
    assert_string_equal(nf_context_blas(target.context),
                        fake_cublaslt ? "cuBLASLt 12.3" : "built-in");
    sweep_products();
    nf_context_destroy(target.context);
}

static void opencl_launches_keep_to_the_limits(const void *gpu)
{
    add_opencl_gpu(gpu);
    sweep("opencl");
}

MACHINE_TEST(work_groups_too_small_for_any_kernel_are_an_error)
{
    add_opencl_gpu(NULL)->kernel_limit = 8;
    nf_context *context = open_context("opencl");
    call_site site = open_site(context, "opencl", &routes[0]);
    expect_error(nf_run(RUN_ARGUMENTS(site.t)), NF_ERROR_UNSUPPORTED, "work-groups");
    close_site(&site);
    nf_context_destroy(context);
}

void add_limits_tests(void)
{
    for (size_t i = 0; i < cuda_gpu_count; i++)
        ADD_MACHINE_ROW(cuda_launches_keep_to_the_limits, cuda_gpus[i].name, &cuda_gpus[i]);
    for (size_t i = 0; i < opencl_gpu_count; i++)
        ADD_MACHINE_ROW(opencl_launches_keep_to_the_limits, opencl_gpus[i].name, &opencl_gpus[i]);
    ADD_MACHINE_TEST(work_groups_too_small_for_any_kernel_are_an_error);
}
