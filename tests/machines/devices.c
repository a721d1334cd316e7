/* Several devices, their features, and the caller's CUDA context, buffers and locale. */
#include "machines/calls.h"
#include "machines/gpus.h"

#include <locale.h>
#include <pthread.h>

#ifdef NF_HAVE_CUDA
#include "backend_cuda/driver.h"
#endif
#ifdef NF_HAVE_OPENCL
#include "backend_opencl/driver.h"
#endif

/* The fakes refuse a launch whose kernel, stream and memory are not all of one device. */
static void make_every_call(const char *backend, void (*after_each)(void))
{
    nf_context *context = open_context(backend);
    for (size_t i = 0; i < library_call_count; i++) {
        const library_call *call = &library_calls[i];
        for (size_t route = 0; route < (call->runs_the_chain ? route_count : 1); route++) {
            call_site site = open_site(context, backend, &routes[route]);
            assert_ok(call->make(&site));
            close_site(&site);
            after_each();
        }
    }
    nf_context_destroy(context);
    after_each();
}

static void expect_launches_on_the_second_gpu(void)
{
    require(machine.launches == 0 || machine.last_launch_device == 1);
}

static void add_two_gpus(const char *backend)
{
    for (int i = 0; i < 2; i++) {
        if (strncmp(backend, "cuda", 4) == 0)
            add_cuda_gpu(NULL);
        else
            add_opencl_gpu(NULL);
    }
    machine.has_cublaslt = fake_cublaslt != NULL;
}

static void the_second_gpu_does_all_of_its_contexts_work(const void *second)
{
    add_two_gpus(second);
    make_every_call(second, expect_launches_on_the_second_gpu);
    require(machine.launches > 0);
}

/* It is refused even if its `device` field is wrong too. */
static void a_tensor_on_another_gpu_is_refused(const void *second)
{
    add_two_gpus(second);
    nf_context *here = open_context("auto"), *there = open_context(second);
    call_site site = open_site(there, second, &routes[0]);
    site.t->stream = nf_default_stream(here);
    const char *cause = machine.has_opencl ? "another OpenCL context" : "on CUDA device 1";
    expect_invalid(nf_run(RUN_ARGUMENTS(site.t)), cause);
    site.t->x->view.device = 0;
    expect_invalid(nf_run(RUN_ARGUMENTS(site.t)), cause);
    assert_int_equal(machine.launches, 0);

    nf_stream *wrapped;
    expect_invalid(nf_stream_wrap(there, nf_stream_native(site.t->stream), &wrapped), "context");
    close_site(&site);
    nf_context_destroy(there);
    nf_context_destroy(here);
}

#ifdef NF_HAVE_CUDA
static _Thread_local CUcontext callers;

static void expect_the_callers_context(void)
{
    CUcontext current;
    require(nf_cuda.cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == callers);
}

static void *use_the_second_gpu(void *unused)
{
    make_every_call("cuda:1", expect_the_callers_context);
    return unused;
}

MACHINE_TEST(the_callers_cuda_context_is_left_as_found)
{
    add_two_gpus("cuda");
    assert_ok(nf_cuda_load());
    for (int index = 0; index < 2; index++) {
        CUdevice device;
        require(!nf_cuda.cuDeviceGet(&device, index) &&
                !nf_cuda.cuDevicePrimaryCtxRetain(&callers, device) &&
                !nf_cuda.cuCtxPushCurrent_v2(callers));
        use_the_second_gpu(NULL);
        require(!nf_cuda.cuCtxPopCurrent_v2(&callers) &&
                !nf_cuda.cuDevicePrimaryCtxRelease_v2(device));
    }
}

MACHINE_TEST(a_thread_needs_no_current_cuda_context)
{
    add_two_gpus("cuda");
    pthread_t thread;
    require(pthread_create(&thread, NULL, use_the_second_gpu, NULL) == 0);
    pthread_join(thread, NULL);
    require(machine.launches > 0);
}
#endif

#ifdef NF_HAVE_OPENCL
/* What a kernel reads from such a buffer is undefined. */
static cl_mem write_only_buffer(nf_stream *stream, size_t bytes)
{
    cl_context owner;
    require(nf_opencl.clGetCommandQueueInfo(nf_stream_native(stream), CL_QUEUE_CONTEXT,
                                            sizeof(cl_context), &owner, NULL) == CL_SUCCESS);
    return nf_opencl.clCreateBuffer(owner, CL_MEM_WRITE_ONLY, bytes, NULL, NULL);
}

MACHINE_TEST(a_write_only_opencl_buffer_serves_only_as_y)
{
    add_opencl_gpu(NULL);
    nf_context *context = open_context("opencl");
    nf_stream *stream = nf_default_stream(context);
    cl_mem memory = write_only_buffer(stream, sizeof(float));
    nf_tensor restricted, plain;
    assert_ok(nf_tensor_wrap(NF_MEMORY_OPENCL, 0, memory, NF_F32, 0, NULL, NULL, &restricted));
    assert_ok(nf_tensor_alloc_like(context, NF_F32, &restricted, &plain));
    assert_ok(nf_run(stream, &plain, NULL, 0, &restricted));
    expect_invalid(nf_run(stream, &restricted, NULL, 0, &plain), "write-only");
    expect_invalid(nf_run(stream, &plain, (nf_step[]){nf_add(&restricted)}, 1, &plain),
                   "write-only");
    nf_opencl.clReleaseMemObject(memory);
    nf_context_destroy(context);
}

MACHINE_TEST(no_value_waits_in_a_write_only_y)
{
    add_opencl_gpu(NULL);
    nf_context *context = open_context("opencl");
    nf_stream *stream = nf_default_stream(context);
    const int64_t shape[] = {16, 16};
    cl_mem memory = write_only_buffer(stream, sizeof(float[16][16]));
    nf_tensor restricted, x, y;
    assert_ok(nf_tensor_wrap(NF_MEMORY_OPENCL, 0, memory, NF_F32, 2, shape, NULL, &restricted));
    assert_ok(nf_tensor_alloc_like(context, NF_F32, &restricted, &x));
    assert_ok(nf_tensor_alloc_like(context, NF_F32, &restricted, &y));
    const nf_step steps[] = {nf_linear(&x, NULL), nf_softmax(nf_axis(1))};
    size_t usual, more;
    assert_ok(nf_scratch_size(stream, &x, steps, 2, &y, &usual));
    assert_ok(nf_scratch_size(stream, &x, steps, 2, &restricted, &more));
    assert_true(more >= usual + nf_tensor_bytes(&y));
    nf_opencl.clReleaseMemObject(memory);
    nf_context_destroy(context);
}
#endif

/* Alignment picks the kernel, so its bits would follow a size that the compiler picks for each. */
MACHINE_TEST(subgroups_are_used_where_their_size_is_fixed)
{
    static const char any[] = "cl_khr_fp64  cl_khr_subgroups ", without[] = "cl_khr_subgroups_x";
    static const char amd[] = "cl_khr_subgroups cl_amd_device_attribute_query";
    static const char intel[] = "cl_intel_required_subgroup_size cl_khr_subgroups";
    static const char nvidia[] = "cl_khr_subgroups cl_nv_compiler_options";
    static const struct {
        const char *version, *extensions, *setting;
        unsigned nvidia_major;
        bool is_cpu, uses_them;
        int size;
    } rows[] = {
        {"OpenCL 3.0 ", intel, "", .uses_them = true, .size = 16},
        {"OpenCL 2.1 ", amd, "", .uses_them = true},
        {"OpenCL 3.0 ", any, "", .uses_them = false},
        {"OpenCL 3.0 ", any, "1", .uses_them = true},
        {"OpenCL 1.2 ", amd, "1", .uses_them = false},
        {"OpenCL 3.0 ", without, "1", .uses_them = false},
        {"OpenCL 3.0 ", intel, "0", .uses_them = false},
        {"OpenCL 3.0 ", nvidia, "", .nvidia_major = 7},
        {"OpenCL 3.0 ", intel, "", .is_cpu = true},
        {"OpenCL 3.0 ", intel, "1", .is_cpu = true, .uses_them = true, .size = 16},
    };
    opencl_gpu *gpu = add_opencl_gpu(NULL);
    for (size_t i = 0; i < COUNT(rows); i++) {
        gpu->version = rows[i].version;
        gpu->extensions = rows[i].extensions;
        gpu->nvidia_major = rows[i].nvidia_major;
        gpu->is_cpu = rows[i].is_cpu;
        setenv("NORMFUSE_OPENCL_SUBGROUPS", rows[i].setting, 1);
        nf_context *context = open_context("opencl");
        call_site site = open_site(context, "opencl", &routes[0]);
        assert_ok(trial_prepare(site.t));
        if (machine.built_with_subgroups != rows[i].uses_them ||
            machine.built_subgroup_size != rows[i].size)
            report_failure("row %zu has it wrong", i);
        close_site(&site);
        nf_context_destroy(context);
    }
}

MACHINE_TEST(nvidias_opencl_builds_only_the_kernel_that_runs)
{
    static const char *const modes[] = {"auto", "never"};
    opencl_gpu *gpu = add_opencl_gpu(NULL);
    gpu->nvidia_major = 9;
    gpu->extensions = "cl_nv_device_attribute_query cl_nv_compiler_options";
    for (size_t i = 0; i < COUNT(modes); i++) {
        setenv("NORMFUSE_COMPILE", modes[i], 1);
        const long before = machine.compilations;
        nf_context *context = open_context("opencl");
        call_site site = open_site(context, "opencl", &routes[0]);
        assert_ok(trial_call(site.t, NULL));
        assert_int_equal(machine.compilations - before, 1);
        close_site(&site);
        nf_context_destroy(context);
    }
}

/* The fake refuses NVIDIA's options, and PTX, without the extension. */
MACHINE_TEST(an_nvidia_gpu_under_another_compiler_gets_plain_opencl)
{
    opencl_gpu *gpu = add_opencl_gpu(NULL);
    gpu->nvidia_major = 9;
    gpu->extensions = "cl_nv_device_attribute_query";
    nf_context *context = open_context("opencl");
    for (size_t i = 0; i < route_count; i++) {
        call_site site = open_site(context, "opencl", &routes[i]);
        assert_ok(trial_call(site.t, NULL));
        close_site(&site);
    }
    nf_context_destroy(context);
}

MACHINE_TEST(auto_passes_over_the_embedded_profile)
{
    add_opencl_gpu(NULL)->is_embedded = true;
    nf_context *chosen = open_context("auto"), *named = open_context("opencl");
    assert_null(nf_context_passed_over(chosen, NF_BACKEND_CPU));
    require(strstr(nf_context_passed_over(chosen, NF_BACKEND_OPENCL), "embedded profile"));
    assert_null(nf_context_passed_over(named, NF_BACKEND_OPENCL));
    nf_context_destroy(named);
    nf_context_destroy(chosen);
}

MACHINE_TEST(prepare_has_pocl_and_clblast_compile_all_that_a_run_needs)
{
    add_opencl_gpu(NULL);
    machine.opencl_platform = "Portable Computing Language";
    machine.has_clblast = true;
    nf_context *context = open_context("opencl");
    for (size_t i = 0; i < route_count; i++) {
        call_site site = open_site(context, "opencl", &routes[i]);
        machine.launches = machine.rehearsed_launches = machine.clblast_calls = 0;
        assert_ok(trial_prepare(site.t));
        assert_int_equal(machine.launches, 0);
        const long rehearsed_products = machine.clblast_calls;
        assert_ok(trial_call(site.t, NULL));
        assert_int_equal(machine.rehearsed_launches, machine.launches);
        assert_int_equal(rehearsed_products > 0, machine.clblast_calls > 0);
        close_site(&site);
    }
    nf_context_destroy(context);
}

static void expect_the_callers_locale(void)
{
    assert_string_equal(localeconv()->decimal_point, ",");
}

/* The source is embedded as it is, and the fake refuses build options with a comma. */
MACHINE_TEST(a_decimal_comma_does_not_reach_the_opencl_compiler)
{
    add_opencl_gpu(NULL);
    if (!setlocale(LC_ALL, "de_DE.UTF-8"))
        skip_in_child("the locale de_DE.UTF-8 is not installed");
    make_every_call("opencl", expect_the_callers_locale);
}

void add_devices_tests(void)
{
    static const char *const seconds[] = {"cuda:1", "opencl:1"};
    for (size_t i = 0; i < COUNT(seconds); i++) {
        ADD_MACHINE_ROW(the_second_gpu_does_all_of_its_contexts_work, seconds[i], seconds[i]);
        ADD_MACHINE_ROW(a_tensor_on_another_gpu_is_refused, seconds[i], seconds[i]);
    }
#ifdef NF_HAVE_CUDA
    ADD_MACHINE_TEST(the_callers_cuda_context_is_left_as_found);
    ADD_MACHINE_TEST(a_thread_needs_no_current_cuda_context);
#endif
#ifdef NF_HAVE_OPENCL
    ADD_MACHINE_TEST(a_write_only_opencl_buffer_serves_only_as_y);
    ADD_MACHINE_TEST(no_value_waits_in_a_write_only_y);
#endif
    ADD_MACHINE_TEST(subgroups_are_used_where_their_size_is_fixed);
    ADD_MACHINE_TEST(nvidias_opencl_builds_only_the_kernel_that_runs);
    ADD_MACHINE_TEST(an_nvidia_gpu_under_another_compiler_gets_plain_opencl);
    ADD_MACHINE_TEST(auto_passes_over_the_embedded_profile);
    ADD_MACHINE_TEST(prepare_has_pocl_and_clblast_compile_all_that_a_run_needs);
    ADD_MACHINE_TEST(a_decimal_comma_does_not_reach_the_opencl_compiler);
}
