/* Which device is chosen on a machine, and what is said of those that are passed over. */
#include "machines/calls.h"
#include "machines/gpus.h"

#include <unistd.h>

/* What `auto` opens must be this device, and run a chain. On the CPU the result is checked. */
static nf_context *expect_choice(nf_backend backend, int index)
{
    nf_context *context = open_context("auto");
    target.context = context;
    target.stream = nf_default_stream(context);
    target.device.size = sizeof target.device;
    assert_ok(nf_context_device(context, &target.device));
    assert_int_equal(target.device.backend, backend);
    assert_int_equal(target.device.index, index);
    if (backend == NF_BACKEND_CPU) {
        check_case(&routes[0]);
    } else {
        call_site site = open_site(context, "auto", &routes[0]);
        assert_ok(nf_run(RUN_ARGUMENTS(site.t)));
        close_site(&site);
    }
    return context;
}

/* The reason is the same whether the back end is passed over or asked for by name. */
static void expect_the_cpu_because(nf_backend absent, const char *reason)
{
    nf_context *context = expect_choice(NF_BACKEND_CPU, 0), *named;
    const char *given = nf_context_passed_over(context, absent);
    if (!strstr(given, reason))
        report_failure("wanted a reason with \"%s\", got: %s", reason, given);
    const nf_context_options options = {.size = sizeof options, .backend = nf_backend_name(absent)};
    expect_error(nf_context_create(&options, &named), NF_ERROR_UNAVAILABLE, reason);
    nf_context_destroy(context);
}

MACHINE_TEST(without_drivers_the_cpu_runs_and_says_why)
{
    expect_the_cpu_because(NF_BACKEND_CUDA, fake_cuda ? "libcuda.so.1" : "cuda");
    expect_the_cpu_because(NF_BACKEND_OPENCL, fake_opencl ? "libOpenCL.so.1" : "without");
}

MACHINE_TEST(cuda_comes_first_and_opencl_is_then_left_alone)
{
    add_cuda_gpu(NULL);
    add_opencl_gpu(NULL);
    nf_context *context = expect_choice(NF_BACKEND_CUDA, 0);
    require(strstr(nf_context_passed_over(context, NF_BACKEND_OPENCL), "not tried"));
    nf_context_destroy(context);
}

MACHINE_TEST(a_list_is_tried_in_its_own_order)
{
    add_cuda_gpu(NULL);
    add_opencl_gpu(NULL);
    nf_context *context = open_context("cuda:1,opencl,cuda");
    assert_null(nf_context_passed_over(context, NF_BACKEND_OPENCL));
    require(strstr(nf_context_passed_over(context, NF_BACKEND_CUDA), "cuda:1"));
    nf_context_destroy(context);
}

/* CUDA ----------------------------------------------------------------------------------------- */

MACHINE_TEST(a_stub_is_passed_over)
{
    enum { STUB_LIBRARY = 34 };
    add_cuda_gpu(NULL);
    machine.init_error = STUB_LIBRARY;
    expect_the_cpu_because(NF_BACKEND_CUDA, "stub");
}

MACHINE_TEST(the_toolkits_own_stub_is_passed_over)
{
    machine.cuda_library = TOOLKIT_STUB;
    if (!machine.cuda_library)
        skip_in_child("the toolkit's stub is not installed");
    expect_the_cpu_because(NF_BACKEND_CUDA, "stub");
}

MACHINE_TEST(a_driver_without_devices_is_passed_over)
{
    add_cuda_gpu(NULL)->name = NULL;
    expect_the_cpu_because(NF_BACKEND_CUDA, "no devices");
}

MACHINE_TEST(a_driver_that_lacks_a_function_is_passed_over)
{
    add_cuda_gpu(NULL);
    machine.missing_symbol = "cuTensorMapEncodeTiled";
    expect_the_cpu_because(NF_BACKEND_CUDA, "too old");
}

MACHINE_TEST(a_driver_too_old_for_the_fatbin_is_passed_over)
{
    add_cuda_gpu(NULL);
    machine.driver_version = 11080;
    expect_the_cpu_because(NF_BACKEND_CUDA, "the driver is for CUDA 11.8");
}

MACHINE_TEST(a_gpu_too_old_for_the_fatbin_is_passed_over)
{
    add_cuda_gpu(NULL)->capability = 35;
    expect_the_cpu_because(NF_BACKEND_CUDA, "the GPU is sm_35");
}

MACHINE_TEST(a_busy_gpu_gives_way_to_the_next_and_then_to_opencl)
{
    enum { DEVICE_UNAVAILABLE = 46 };
    add_cuda_gpu(NULL)->open_error = DEVICE_UNAVAILABLE;
    cuda_gpu *second = add_cuda_gpu(NULL);
    add_opencl_gpu(NULL);
    nf_context_destroy(expect_choice(NF_BACKEND_CUDA, 1));

    second->capability = 35;
    nf_context *context = expect_choice(NF_BACKEND_OPENCL, 0);
    const char *reason = nf_context_passed_over(context, NF_BACKEND_CUDA);
    require(strstr(reason, "CUDA error 46") && strstr(reason, "cuda:1") && strstr(reason, "sm_35"));
    nf_context_destroy(context);
}

/* OpenCL --------------------------------------------------------------------------------------- */

/* The machine never has the unversioned link. */
MACHINE_TEST(the_loader_is_found_by_its_versioned_name)
{
    add_opencl_gpu(NULL);
    nf_context_destroy(expect_choice(NF_BACKEND_OPENCL, 0));
}

MACHINE_TEST(a_loader_without_platforms_has_no_devices_and_prints_nothing)
{
    add_opencl_gpu(NULL)->name = NULL;
    FILE *printed = tmpfile();
    const int out = dup(STDOUT_FILENO), error = dup(STDERR_FILENO);
    dup2(fileno(printed), STDOUT_FILENO);
    dup2(fileno(printed), STDERR_FILENO);
    int count = -1;
    const nf_status status = nf_device_count(NF_BACKEND_OPENCL, &count);
    fflush(NULL);
    dup2(out, STDOUT_FILENO);
    dup2(error, STDERR_FILENO);
    require(status == NF_ERROR_UNAVAILABLE && count == 0);
    assert_int_equal(lseek(fileno(printed), 0, SEEK_END), 0);
    fclose(printed);
    expect_the_cpu_because(NF_BACKEND_OPENCL, "no platform");
}

MACHINE_TEST(a_gpu_comes_before_the_cpu_platform_that_is_listed_first)
{
    add_opencl_gpu(NULL)->is_cpu = true;
    add_opencl_gpu(NULL)->platform = 1;
    nf_context_destroy(expect_choice(NF_BACKEND_OPENCL, 0));
    assert_int_equal(machine.last_launch_device, 1);
}

MACHINE_TEST(an_opencl_cpu_is_used_only_by_name)
{
    add_opencl_gpu(NULL)->is_cpu = true;
    nf_context *context = expect_choice(NF_BACKEND_CPU, 0);
    require(strstr(nf_context_passed_over(context, NF_BACKEND_OPENCL), "not a GPU"));
    nf_context_destroy(context);
    nf_context_destroy(open_context("opencl"));
}

MACHINE_TEST(opencl_before_1_2_is_passed_over)
{
    add_opencl_gpu(NULL)->version = "OpenCL 1.1 Mesa";
    expect_the_cpu_because(NF_BACKEND_OPENCL, "1.2");
}

MACHINE_TEST(an_opencl_gpu_that_cannot_open_gives_way_to_the_next)
{
    add_opencl_gpu(NULL)->cannot_open = true;
    opencl_gpu *second = add_opencl_gpu(NULL);
    add_opencl_gpu(NULL)->is_cpu = true;
    nf_context_destroy(expect_choice(NF_BACKEND_OPENCL, 1));
    second->cannot_open = true;
    expect_the_cpu_because(NF_BACKEND_OPENCL, "creating an OpenCL context");
}

MACHINE_TEST(an_opencl_gpu_that_cannot_compile_is_passed_over)
{
    add_opencl_gpu(NULL)->cannot_compile = true;
    nf_context *context = expect_choice(NF_BACKEND_CPU, 0);
    require(strstr(nf_context_passed_over(context, NF_BACKEND_OPENCL), "compiler's log"));
    nf_context_destroy(context);
}

void add_discovery_tests(void)
{
    ADD_MACHINE_TEST(without_drivers_the_cpu_runs_and_says_why);
    ADD_MACHINE_TEST(cuda_comes_first_and_opencl_is_then_left_alone);
    ADD_MACHINE_TEST(a_list_is_tried_in_its_own_order);
    ADD_MACHINE_TEST(a_stub_is_passed_over);
    ADD_MACHINE_TEST(the_toolkits_own_stub_is_passed_over);
    ADD_MACHINE_TEST(a_driver_without_devices_is_passed_over);
    ADD_MACHINE_TEST(a_driver_that_lacks_a_function_is_passed_over);
    ADD_MACHINE_TEST(a_driver_too_old_for_the_fatbin_is_passed_over);
    ADD_MACHINE_TEST(a_gpu_too_old_for_the_fatbin_is_passed_over);
    ADD_MACHINE_TEST(a_busy_gpu_gives_way_to_the_next_and_then_to_opencl);
    ADD_MACHINE_TEST(the_loader_is_found_by_its_versioned_name);
    ADD_MACHINE_TEST(a_loader_without_platforms_has_no_devices_and_prints_nothing);
    ADD_MACHINE_TEST(a_gpu_comes_before_the_cpu_platform_that_is_listed_first);
    ADD_MACHINE_TEST(an_opencl_cpu_is_used_only_by_name);
    ADD_MACHINE_TEST(opencl_before_1_2_is_passed_over);
    ADD_MACHINE_TEST(an_opencl_gpu_that_cannot_open_gives_way_to_the_next);
    ADD_MACHINE_TEST(an_opencl_gpu_that_cannot_compile_is_passed_over);
}
