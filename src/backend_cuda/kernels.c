/* Loading the embedded kernels, each at its first use, and launching them. */
#include "backend_cuda/device.h"
#include "gpu/forward/plan.h"

/* The general kernels and the built-in ones, each by vector length. */
/* clang-format off */
#define MODULES(X) \
    X(1) X(4) X(8) X(back_1) X(back_4) X(back_8) \
    X(layers_1) X(layers_4) X(layers_8) X(back_layers_4) X(back_layers_8) X(pipes) X(products)
/* clang-format on */
#define DECLARATION(name) extern const char nf_cuda_fatbin_##name[];
#define ENUMERATOR(name) MODULE_##name,
#define FATBIN(name) nf_cuda_fatbin_##name,
MODULES(DECLARATION)
enum { MODULES(ENUMERATOR) MODULE_COUNT };
_Static_assert((int)MODULE_COUNT == NF_CUDA_MODULES, "a device has room for each module");

enum {
    WARP = 32,
    BF16_CAPABILITY = 80,
    CLUSTER_ARCHITECTURE = 90,
    /* Pipes need blocks to start in order. CUDA doesn't promise it, and it was tested only here. */
    PIPE_CAPABILITY = 90,
    OVERLAP_DRIVER = 12030,    /* the first whose graphs capture launches that overlap */
    BLOCK_SHARED_BYTES = 2048, /* what a block takes besides its dynamic shared memory, at most */
};

static int module_of(nf_body body, int vector, bool is_keyed)
{
    if (nf_is_pipe_body(body) || nf_is_product_body(body))
        return nf_is_pipe_body(body) ? MODULE_pipes : MODULE_products;
    if (!nf_is_backward_body(body))
        return (is_keyed ? MODULE_layers_1 : MODULE_1) + vector / 4;
    return is_keyed ? MODULE_back_layers_4 + vector / 8 : MODULE_back_1 + vector / 4;
}

/* Finds a kernel and its largest block in an embedded module. */
static CUresult find_function(nf_cuda_device *device, int module, const char *symbol,
                              CUfunction *function, int *max_threads)
{
    static const char *const fatbins[NF_CUDA_MODULES] = {MODULES(FATBIN)};
    CUresult result = CUDA_SUCCESS;
    if (device->modules[module] == NULL)
        result = nf_cuda.cuModuleLoadData(&device->modules[module], fatbins[module]);
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuModuleGetFunction(function, device->modules[module], symbol);
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuFuncGetAttribute(max_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                                            *function);
    return result;
}

static CUresult load_function(nf_cuda_device *device, nf_kernel kernel)
{
    const nf_kernel_info *info = &nf_kernels[kernel];
    int max_threads = 0;
    const CUresult result = find_function(device, module_of(info->body, info->vector, false),
                                          info->symbol, &device->functions[kernel], &max_threads);
    if (result == CUDA_SUCCESS)
        atomic_store(&device->max_threads[kernel], (unsigned)max_threads);
    return result;
}

static CUresult set_up_grid(nf_cuda_device *device, CUfunction function)
{
    const CUresult result = nf_cuda.cuFuncSetAttribute(
        function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, NF_GRID_SHARED_BYTES);
    if (result != CUDA_SUCCESS)
        return result;
    return nf_cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(
        &device->grid_occupancy, function, NF_PIPE_THREADS, NF_GRID_SHARED_BYTES);
}

static nf_status load_built_in(nf_gpu_device *gpu, nf_keyed_kernel *kernel)
{
    nf_cuda_device *device = (nf_cuda_device *)gpu;
    if (device->compiler.architecture < BF16_CAPABILITY &&
        NF_CODE_TYPE(kernel->key.codes[0]) == NF_TYPE_BF16) { /* see NF_IF_BF16 */
        kernel->is_built_in = false;
        return NF_OK;
    }
    CUfunction function = NULL;
    int max_threads = 0;
    nf_cuda_scope scope;
    NF_TRY(nf_cuda_enter(&gpu->base, &scope));
    pthread_mutex_lock(&device->loading);
    CUresult result = find_function(device, module_of(kernel->key.body, kernel->key.vector, true),
                                    kernel->name, &function, &max_threads);
    if (result == CUDA_SUCCESS && kernel->key.body == NF_BODY_grid)
        result = set_up_grid(device, function);
    pthread_mutex_unlock(&device->loading);
    if (result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
        kernel->is_built_in = false;
        result = CUDA_SUCCESS;
    }
    kernel->function = function;
    kernel->max_threads = (nf_u32)max_threads;
    return nf_cuda_leave(&scope, result, "loading the kernels");
}

static nf_status load_kernel(nf_gpu_device *gpu, nf_kernel kernel, nf_u32 *max_threads)
{
    nf_cuda_device *device = (nf_cuda_device *)gpu;
    *max_threads = atomic_load(&device->max_threads[kernel]);
    if (*max_threads != 0)
        return NF_OK;
    nf_cuda_scope scope;
    NF_TRY(nf_cuda_enter(&gpu->base, &scope));
    pthread_mutex_lock(&device->loading);
    const CUresult result =
        atomic_load(&device->max_threads[kernel]) ? CUDA_SUCCESS : load_function(device, kernel);
    pthread_mutex_unlock(&device->loading);
    *max_threads = atomic_load(&device->max_threads[kernel]);
    return nf_cuda_leave(&scope, result, "loading the kernels");
}

/* No launch has two. GPUs and drivers that have clusters also let launches overlap. */
static bool find_attribute(const nf_cuda_device *device, const nf_gpu_launch *launch,
                           CUlaunchAttribute *attribute)
{
    if (launch->cluster != 0)
        *attribute = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                         .value.clusterDim = {launch->cluster, 1, 1}};
    else if (launch->overlaps && device->gpu.has_clusters)
        *attribute =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                .value.programmaticStreamSerializationAllowed = 1};
    else
        return false;
    return true;
}

static nf_status launch_kernel(nf_queue *queue, const nf_gpu_launch *launch)
{
    const nf_cuda_device *device = (const nf_cuda_device *)queue->device;
    CUlaunchAttribute attribute;
    const bool has_attribute = find_attribute(device, launch, &attribute);
    const CUlaunchConfig config = {
        .gridDimX = launch->blocks,
        .gridDimY = 1,
        .gridDimZ = 1,
        .blockDimX = launch->threads,
        .blockDimY = 1,
        .blockDimZ = 1,
        .sharedMemBytes = launch->shared_bytes,
        .hStream = queue->native,
        .attrs = &attribute,
        .numAttrs = has_attribute,
    };
    void *arguments[] = {launch->pipe ? (void *)launch->pipe : (void *)&launch->argument};
    if (queue->recording)
        nf_cuda_record_launch(queue, launch);
    nf_cuda_scope scope;
    NF_TRY(nf_cuda_enter_to_launch(queue, &scope));
    CUfunction function =
        launch->keyed ? launch->keyed->function : device->functions[launch->kernel];
    const CUresult result = nf_cuda.cuLaunchKernelEx(&config, function, arguments, NULL);
    return nf_cuda_leave(&scope, result, "launching a kernel");
}

/* Adds what must fit together to the message of a first kernel that failed to load. */
static nf_status explain_failure(const nf_cuda_device *device, nf_status status)
{
    int version = 0;
    if (status != NF_ERROR_DEVICE || nf_cuda.cuDriverGetVersion(&version) != CUDA_SUCCESS)
        return status;
    return nf_fail(status,
                   "%s; the GPU is %s, the driver is for CUDA %d.%d, and the kernels were built "
                   "with CUDA %d.%d",
                   nf_last_error(), device->gpu.base.info.features, version / 1000,
                   version % 1000 / 10, CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10);
}

/* Asks for the current context. No kernel with clusters takes more registers than this one. */
static CUresult ask_about_clusters(const nf_cuda_device *device, nf_u32 *blocks)
{
    const CUlaunchConfig config = {.gridDimX = NF_PORTABLE_CLUSTER,
                                   .gridDimY = 1,
                                   .gridDimZ = 1,
                                   .blockDimX = NF_SHARING_THREADS,
                                   .blockDimY = 1,
                                   .blockDimZ = 1,
                                   .sharedMemBytes = NF_SHARED_PER_ROW * sizeof(float) * WARP};
    int size = 0;
    const CUresult result = nf_cuda.cuOccupancyMaxPotentialClusterSize(
        &size, device->functions[NF_KERNEL_rows_1], &config);
    *blocks = (nf_u32)nf_larger(nf_smaller(size, NF_PORTABLE_CLUSTER), 1);
    return result;
}

static nf_status cluster_limit(const nf_queue *queue, nf_u32 *blocks)
{
    const nf_cuda_device *device = (const nf_cuda_device *)queue->device;
    CUcontext green = NULL;
    *blocks = device->max_cluster;
    NF_TRY(nf_cuda_green_context(queue, &green));
    if (green == NULL)
        return NF_OK;
    NF_TRY(nf_cuda_check(nf_cuda.cuCtxPushCurrent_v2(green), "entering the green context"));
    const nf_cuda_scope scope = {.pushed = true};
    return nf_cuda_leave(&scope, ask_about_clusters(device, blocks), "asking about clusters");
}

/* A green context has only some of the multiprocessors. */
static nf_status grid_limit(const nf_queue *queue, nf_u32 *blocks)
{
    const nf_cuda_device *device = (const nf_cuda_device *)queue->device;
    CUcontext green = NULL;
    NF_TRY(nf_cuda_green_context(queue, &green));
    *blocks = green ? 0 : (nf_u32)(device->grid_occupancy * queue->device->info.compute_units);
    return NF_OK;
}

/* For prefetching, rings and pipes. */
static CUresult ask_about_memory(nf_cuda_device *device, bool without_pipes)
{
    static const CUdevice_attribute names[] = {
        CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
        CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH};
    enum { CACHE, SHARED, KILOHERTZ, BITS, COUNT };
    int values[COUNT] = {0};
    CUresult result = CUDA_SUCCESS;
    for (int i = 0; i < COUNT && result == CUDA_SUCCESS; i++)
        result = nf_cuda.cuDeviceGetAttribute(&values[i], names[i], device->handle);
    /* Each line of the bus carries two bits in a cycle. */
    device->gpu.bytes_per_second = (int64_t)values[KILOHERTZ] * 1000 * values[BITS] / 4;
    if (result == CUDA_SUCCESS && device->compiler.architecture >= NF_CUDA_RING_CAPABILITY) {
        device->gpu.ring_unit_bytes = (nf_u32)values[SHARED];
        device->gpu.ring_block_bytes = (nf_u32)(values[SHARED] - BLOCK_SHARED_BYTES);
    }
    if (!device->gpu.has_clusters || device->compiler.architecture != PIPE_CAPABILITY)
        return result;
    device->gpu.pipe_cache = without_pipes ? 0 : values[CACHE];
    if (values[SHARED] >= NF_GRID_BLOCKS * (NF_GRID_SHARED_BYTES + BLOCK_SHARED_BYTES))
        device->gpu.grid_blocks = NF_GRID_BLOCKS * (nf_u32)device->gpu.base.info.compute_units;
    return result;
}

/* Loads one small kernel now, so that a GPU or driver that can't run ours fails to open. */
nf_status nf_cuda_open_kernels(nf_cuda_device *device, bool without_pipes)
{
    static const nf_gpu_driver driver = {.load_kernel = load_kernel,
                                         .load_built_in = load_built_in,
                                         .compile = nf_cuda_compile_keyed,
                                         .release_keyed = nf_cuda_release_keyed,
                                         .find_compiler = nf_cuda_find_compiler,
                                         .is_capturing = nf_cuda_is_capturing,
                                         .launch = launch_kernel,
                                         .cluster_limit = cluster_limit,
                                         .grid_limit = grid_limit};
    device->gpu.driver = &driver;
    device->gpu.warp = WARP;
    device->gpu.has_pointers = true;
    nf_u32 max_threads = 0;
    NF_TRY(explain_failure(device, load_kernel(&device->gpu, NF_KERNEL_merge, &max_threads)));

    /* A new GPU may be running code that was compiled for an older one, without clusters. */
    nf_cuda_scope scope;
    int architecture = 0, version = 0, has_clusters = 0;
    NF_TRY(nf_cuda_enter(&device->gpu.base, &scope));
    CUresult result = nf_cuda.cuFuncGetAttribute(&architecture, CU_FUNC_ATTRIBUTE_PTX_VERSION,
                                                 device->functions[NF_KERNEL_merge]);
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuDriverGetVersion(&version);
    if (result == CUDA_SUCCESS && architecture >= CLUSTER_ARCHITECTURE && version >= OVERLAP_DRIVER)
        result = nf_cuda.cuDeviceGetAttribute(&has_clusters, CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH,
                                              device->handle);
    if (result == CUDA_SUCCESS && has_clusters)
        result = load_function(device, NF_KERNEL_rows_1);
    if (result == CUDA_SUCCESS && has_clusters)
        result = ask_about_clusters(device, &device->max_cluster);
    device->gpu.has_clusters = has_clusters;
    if (result == CUDA_SUCCESS)
        result = ask_about_memory(device, without_pipes);
    return nf_cuda_leave(&scope, result, "asking about clusters");
}

void nf_cuda_close_kernels(nf_cuda_device *device)
{
    nf_cuda_scope scope;
    if (nf_cuda_enter(&device->gpu.base, &scope) != NF_OK)
        return;
    for (int i = 0; i < NF_CUDA_MODULES; i++) {
        if (device->modules[i] != NULL)
            (void)nf_cuda.cuModuleUnload(device->modules[i]);
    }
    (void)nf_cuda_leave(&scope, CUDA_SUCCESS, "unloading the kernels");
}
