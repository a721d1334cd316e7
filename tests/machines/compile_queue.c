/* The CUDA compiler's own interface: its queue, and its bounds. compiling.c goes through nf_run. */
#include "machines/calls.h"
#include "machines/gpus.h"

#ifdef NF_HAVE_CUDA
#include "backend_cuda/compile_queue.h"
#include "backend_cuda/compiler.h"
#include "core/runtime/context.h"

#include <unistd.h>

enum { MAX_THREADS = 4 };

static nf_context *open_with_nvrtc(void)
{
    add_cuda_gpu(NULL);
    add_nvrtc();
    return open_context("cuda");
}

static const nf_cuda_device *device_of(const nf_context *context)
{
    return (const nf_cuda_device *)context->device;
}

static nf_cuda_kernel_state request(const nf_context *context, nf_cuda_kernel *kernel, int number,
                                    nf_cuda_effort effort)
{
    char text[32];
    snprintf(text, sizeof text, "#define NUMBER %d", number);
    return nf_cuda_request_kernel(device_of(context), kernel, "kernel", text, effort);
}

/* Gives whether the kernel was there. */
static bool find_in_cache(const nf_context *context, int number)
{
    nf_cuda_kernel kernel = {0};
    const bool found =
        request(context, &kernel, number, NF_CUDA_CACHE_ONLY) == NF_CUDA_KERNEL_LOADED;
    require(found == kernel.is_from_cache);
    nf_cuda_release_kernel(device_of(context), &kernel);
    return found;
}

static void compile(const nf_context *context, int number)
{
    nf_cuda_kernel kernel = {0};
    require(request(context, &kernel, number, NF_CUDA_WAIT) == NF_CUDA_KERNEL_LOADED);
    nf_cuda_release_kernel(device_of(context), &kernel);
}

MACHINE_TEST(the_key_covers_the_text_the_gpu_and_the_driver)
{
    nf_context *context = open_with_nvrtc();
    require(!find_in_cache(context, 1) && !machine.nvrtc.was_opened);
    compile(context, 1);
    require(find_in_cache(context, 1) && !find_in_cache(context, 2));
    nf_context_destroy(context);

    machine.driver_version = CUDA_VERSION + 1000;
    context = open_context("cuda");
    require(!find_in_cache(context, 1));
    nf_context_destroy(context);

    machine.driver_version = 0;
    add_cuda_gpu(&(cuda_gpu){"sm_100", 100, .multiprocessors = 148, .shared_kib = 227});
    context = open_context("cuda:1");
    require(!find_in_cache(context, 1));
    nf_context_destroy(context);
}

MACHINE_TEST(a_million_requests_fill_only_the_queue)
{
    enum { REQUESTS = 1000000, MOST = NF_MAX_QUEUED_JOBS + MAX_THREADS };
    static nf_cuda_kernel kernels[MOST + 1];
    setenv("NORMFUSE_CACHE_MIB", "0", 1);
    nf_context *context = open_with_nvrtc();
    const long blocks = live_host_blocks();
    machine.nvrtc.is_held = true;
    int queued = 0;
    for (int i = 0; i < REQUESTS && queued <= MOST; i++)
        queued +=
            request(context, &kernels[queued], i, NF_CUDA_IN_BACKGROUND) == NF_CUDA_KERNEL_QUEUED;
    require(queued >= NF_MAX_QUEUED_JOBS && queued <= MOST);
    require(live_host_blocks() <= blocks + queued);

    /* Half are given up, whether or not they have begun. */
    for (int i = 0; i < queued; i += 2)
        nf_cuda_release_kernel(device_of(context), &kernels[i]);
    machine.nvrtc.is_held = false;
    for (int i = 1; i < queued; i += 2) {
        while (nf_cuda_poll_kernel(device_of(context), &kernels[i], false) == NF_CUDA_KERNEL_QUEUED)
            usleep(1000);
        require(kernels[i].state == NF_CUDA_KERNEL_LOADED);
        nf_cuda_release_kernel(device_of(context), &kernels[i]);
    }
    WAIT_UNTIL(live_host_blocks() == blocks);
    require(machine.nvrtc.begun <= queued / 2 + MAX_THREADS);
    nf_context_destroy(context);
}

MACHINE_TEST(a_kernel_that_is_waited_for_is_compiled_once)
{
    enum { KERNELS = 2 * MAX_THREADS };
    nf_cuda_kernel kernels[KERNELS] = {0};
    nf_context *context = open_with_nvrtc();
    machine.nvrtc.takes_ms = 20;
    for (int i = 0; i < KERNELS; i++)
        require(request(context, &kernels[i], i, NF_CUDA_IN_BACKGROUND) == NF_CUDA_KERNEL_QUEUED);
    for (int i = KERNELS - 1; i >= 0; i--) {
        require(request(context, &kernels[i], i, NF_CUDA_WAIT) == NF_CUDA_KERNEL_LOADED);
        nf_cuda_release_kernel(device_of(context), &kernels[i]);
    }
    assert_int_equal(machine.nvrtc.begun, KERNELS);
    nf_context_destroy(context);
}

/* An entry takes a block of 4 KiB. A file that is not an entry neither counts nor goes. */
MACHINE_TEST(a_full_cache_drops_what_was_used_longest_ago)
{
    enum { FITTING = 256, KERNELS = 3 * FITTING, TICK_US = 20000 };
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s/notes", scratch_folder());
    FILE *notes = fopen(path, "w");
    require(notes && fclose(notes) == 0);
    setenv("NORMFUSE_CACHE_MIB", "1", 1);
    nf_context *context = open_with_nvrtc();
    for (int i = 0; i < KERNELS; i++) {
        compile(context, i);
        if (i % (FITTING / 4) == 0) {
            usleep(TICK_US); /* files' times are coarse */
            require(find_in_cache(context, 0));
        }
    }
    assert_int_equal(find_files("*.nfc*", path), FITTING);
    require(find_in_cache(context, KERNELS - 1) && !find_in_cache(context, 1));
    assert_int_equal(find_files("notes", path), 1);

    char text[PATH_BYTES];
    context->table->describe_cache(context->device, &(nf_text){text, sizeof text, 0});
    require(strstr(text, scratch_folder()) && strstr(text, "256 entries, 1.0 of 1 MiB"));
    nf_context_destroy(context);
}

MACHINE_TEST(a_folder_of_the_path_comes_before_the_systems_nvrtc)
{
    char path[PATH_BYTES], text[4 * PATH_BYTES];
    add_cuda_gpu(NULL);
    add_nvrtc();
    snprintf(path, sizeof path, "/nonexistent::%.*s", (int)(strrchr(fake_nvrtc, '/') - fake_nvrtc),
             fake_nvrtc);
    setenv("NORMFUSE_NVRTC_PATH", path, 1);
    nf_context *context = open_context("cuda");
    context->table->describe_compiler(context->device, &(nf_text){text, sizeof text, 0});
    require(strstr(text, "NVRTC 12.8") && strstr(text, fake_nvrtc));
    nf_context_destroy(context);
}

void add_compile_queue_tests(void)
{
    ADD_MACHINE_TEST(the_key_covers_the_text_the_gpu_and_the_driver);
    ADD_MACHINE_TEST(a_million_requests_fill_only_the_queue);
    ADD_MACHINE_TEST(a_kernel_that_is_waited_for_is_compiled_once);
    ADD_MACHINE_TEST(a_full_cache_drops_what_was_used_longest_ago);
    ADD_MACHINE_TEST(a_folder_of_the_path_comes_before_the_systems_nvrtc);
}
#else
MACHINE_TEST(needs_the_cuda_back_end)
{
    skip_in_child("the build has no CUDA back end");
}

void add_compile_queue_tests(void)
{
    ADD_MACHINE_TEST(needs_the_cuda_back_end);
}
#endif
