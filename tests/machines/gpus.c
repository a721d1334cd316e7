#include "machines/gpus.h"

/* clang-format off */
const cuda_gpu cuda_gpus[] = {
    {"sm_90", 90, .multiprocessors = 132, .shared_kib = 227},
    {"sm_75", 75, .multiprocessors = 40, .shared_kib = 64},
    {"sm_80", 80, .multiprocessors = 108, .shared_kib = 163},
    {"sm_87", 87, .multiprocessors = 16, .shared_kib = 163},
    {"sm_89", 89, .multiprocessors = 128, .shared_kib = 99},
    {"sm_100", 100, .multiprocessors = 148, .shared_kib = 227},
    {"sm_110", 110, .multiprocessors = 20, .shared_kib = 227},
    {"sm_120", 120, .multiprocessors = 20, .shared_kib = 99},
    {"share_of_sm_90", 90, .multiprocessors = 16, .shared_kib = 227, .cluster_limit = 2},
    {"later_by_ptx", 190, .multiprocessors = 1, .shared_kib = 48},
};

const opencl_gpu opencl_gpus[] = {
    {"without_extensions", .group_limit = 256, .kernel_limit = 256, .local_kib = 32},
    {"kernels_of_224", .group_limit = 1024, .kernel_limit = 224, .local_kib = 32},
    {"kernels_of_64", .group_limit = 256, .kernel_limit = 64, .local_kib = 64},
    {"groups_of_16", .group_limit = 16, .kernel_limit = 16, .local_kib = 32},
    {"local_memory_of_16_kib", .group_limit = 512, .kernel_limit = 512, .local_kib = 16},
    {"local_memory_of_8_kib", .group_limit = 512, .kernel_limit = 512, .local_kib = 8},
    {"nvidia_7", .nvidia_major = 7, .extensions = "cl_nv_compiler_options",
     .group_limit = 1024, .kernel_limit = 256, .local_kib = 48},
    {"nvidia_9", .nvidia_major = 9, .extensions = "cl_nv_compiler_options",
     .group_limit = 1024, .kernel_limit = 256, .local_kib = 48},
};
/* clang-format on */

const size_t cuda_gpu_count = COUNT(cuda_gpus), opencl_gpu_count = COUNT(opencl_gpus);

/* Code runs within its major version, except on a Jetson. The PTX is of the first architecture from
 * 90 up, or the last. */
static bool has_code_for(int capability)
{
    static const int built[] = {BUILT_ARCHITECTURES};
    for (size_t i = 0; i < COUNT(built) && built[i] != 0 && built[i] <= capability; i++) {
        const bool is_near = capability == 87 ? built[i] == 87 : built[i] / 10 == capability / 10;
        if (is_near || built[i] >= 90 || i + 1 == COUNT(built))
            return true;
    }
    return false;
}

cuda_gpu *add_cuda_gpu(const cuda_gpu *gpu)
{
    gpu = gpu ? gpu : &cuda_gpus[0];
    if (!fake_cuda)
        skip_in_child("the fake libcuda needs the CUDA back end and libzstd");
    if (!has_code_for(gpu->capability))
        skip_in_child("the build has no code for this GPU");
    machine.cuda_library = fake_cuda;
    cuda_gpu *added = machine.cuda;
    while (added->name)
        added++;
    *added = *gpu;
    return added;
}

opencl_gpu *add_opencl_gpu(const opencl_gpu *gpu)
{
    if (!fake_opencl)
        skip_in_child("the build has no OpenCL back end");
    machine.has_opencl = true;
    opencl_gpu *added = machine.opencl;
    while (added->name)
        added++;
    *added = gpu ? *gpu : opencl_gpus[0];
    return added;
}

void add_nvrtc(void)
{
    machine.nvrtc.installed = FAKE_NVRTC_12;
    setenv("NORMFUSE_CACHE_DIR", scratch_folder(), 1);
}

typedef struct machine_test {
    void (*run)(const void *row);
    const void *row;
} machine_test;

static void run_machine_test(const void *row)
{
    const machine_test *test = row;
    in_new_process(test->run, test->row);
}

void add_machine_test(const char *name, const char *row_name, void (*run)(const void *row),
                      const void *row)
{
    static machine_test tests[256];
    static size_t count;
    require(count < COUNT(tests));
    tests[count] = (machine_test){run, row};
    add_row_test(name, row_name, run_machine_test, &tests[count++], QUICK);
}
