/* The fake libcuda: modules and launches. The limits are those of cuda.h, and of the table of
 * compute capabilities in the CUDA programming guide. */
#include "machines/fakes/fatbin.h"
#include "machines/fakes/libcuda.h"

enum {
    MAX_GRID_YZ = 65535,
    MAX_BLOCK_Z = 64,
    DEFAULT_SHARED_BYTES = 48 << 10, /* without opting in to more */
    MAX_ARGUMENT_BYTES = 4096,
    PORTABLE_CLUSTER = 8,
    CLUSTER_CAPABILITY = 90, /* also of tensor maps, and of launches that overlap */
    MAX_FUNCTIONS = 256      /* in a module of the fake's */
};

struct CUfunc_st {
    CUmodule module;
    kernel_limits limits;
    int max_dynamic_bytes;
};

struct CUmod_st {
    CUcontext context;
    cubin code;
    int function_count;
    struct CUfunc_st functions[MAX_FUNCTIONS];
    bool is_compiled;
    _Alignas(8) char image[]; /* a copy of what NVRTC made */
};

static const cuda_gpu *current_gpu(void)
{
    return &machine.cuda[current_context()->device];
}

/* A capture's own thread may load a module, as the runtime's lazy loading does. A prepared call
 * must not need to, which is why the built-in modules are held to more. */
static bool expect_loadable(const char *function, bool is_compiled)
{
    return (is_compiled && machine.capturing) || expect_no_capture(function);
}

static CUresult load_compiled(CUmodule *module, const void *image, size_t bytes)
{
    const int capability = current_gpu()->capability;
    if (!expect_loadable("cuModuleLoadData", true))
        return CUDA_ERROR_INVALID_IMAGE;
    require(!current_context()->primary);
    *module = make_object("module", sizeof **module + bytes);
    (*module)->context = current_context();
    (*module)->is_compiled = true;
    (*module)->code =
        (cubin){memcpy((*module)->image, image, bytes), capability, capability, false};
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    BEGIN_IN_CONTEXT;
    if (compiled_bytes(image) > 0)
        return load_compiled(module, image, compiled_bytes(image));
    const int driver = machine.driver_version ? machine.driver_version : CUDA_VERSION;
    cubin code;
    if (!expect_no_capture(__func__) || driver / 1000 < CUDA_VERSION / 1000)
        return CUDA_ERROR_INVALID_IMAGE;
    if (!find_cubin(image, current_gpu()->capability, &code))
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (code.stands_for_ptx && driver < CUDA_VERSION)
        return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    require(!current_context()->primary); /* a green context may end before the module */
    *module = make_object("module", sizeof **module);
    (*module)->context = current_context();
    (*module)->code = code;
    return CUDA_SUCCESS;
}

static bool expect_module(CUmodule module)
{
    return expect_object("module", module) &&
           RULE(module->context == owner_of(current_context()), "a module of another context");
}

CUresult cuModuleUnload(CUmodule module)
{
    if (expect_module(module))
        drop_object("module", module);
    return result_of(__func__);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    BEGIN_IN_CONTEXT;
    require(expect_module(module) && module->function_count < MAX_FUNCTIONS);
    kernel_limits limits;
    if (!RULE(find_kernel(&module->code, name, &limits), "the module has no kernel %s", name) ||
        !expect_loadable(__func__, module->is_compiled))
        return CUDA_ERROR_NOT_FOUND;
    *function = &module->functions[module->function_count++];
    **function =
        (struct CUfunc_st){module, limits, DEFAULT_SHARED_BYTES - limits.static_shared_bytes};
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function)
{
    BEGIN_IN_CONTEXT;
    if (name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        *value = function->limits.max_threads;
    else if (name == CU_FUNC_ATTRIBUTE_PTX_VERSION)
        *value = function->module->code.ptx_architecture;
    else
        report_failure("the fake driver lacks function attribute %d", (int)name);
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value)
{
    BEGIN_IN_CONTEXT;
    require(name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    if (!RULE(value + function->limits.static_shared_bytes <= current_gpu()->shared_kib << 10,
              "%s opts in to %d bytes of shared memory", function->limits.name, value))
        return CUDA_ERROR_INVALID_VALUE;
    function->max_dynamic_bytes = value;
    return CUDA_SUCCESS;
}

static bool expect_shape(const CUlaunchConfig *c, CUfunction function)
{
    const char *name = function->limits.name;
    const uint64_t threads = (uint64_t)c->blockDimX * c->blockDimY * c->blockDimZ;
    return RULE(c->gridDimX - 1 < INT32_MAX && c->gridDimY - 1 < MAX_GRID_YZ &&
                    c->gridDimZ - 1 < MAX_GRID_YZ,
                "%s has a grid of %u by %u by %u", name, c->gridDimX, c->gridDimY, c->gridDimZ) &&
           RULE(threads - 1 < (uint64_t)function->limits.max_threads && c->blockDimZ <= MAX_BLOCK_Z,
                "%s has blocks of %zu, and allows %d", name, (size_t)threads,
                function->limits.max_threads) &&
           RULE(c->sharedMemBytes <= (unsigned)function->max_dynamic_bytes,
                "%s takes %u bytes of shared memory, and may take %d", name, c->sharedMemBytes,
                function->max_dynamic_bytes);
}

static int cluster_limit(CUcontext context)
{
    const int limit = context->primary ? context->cluster_limit : current_gpu()->cluster_limit;
    return limit ? limit : PORTABLE_CLUSTER;
}

CUresult cuOccupancyMaxPotentialClusterSize(int *size, CUfunction function,
                                            const CUlaunchConfig *config)
{
    BEGIN_IN_CONTEXT;
    *size = cluster_limit(resolve_stream(config->hStream)->context);
    return valid_if(expect_module(function->module) && expect_shape(config, function));
}

/* Each block also takes the kibibyte that the driver keeps for itself. */
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t dynamic_bytes)
{
    BEGIN_IN_CONTEXT;
    const int bytes = (int)dynamic_bytes + function->limits.static_shared_bytes + 1024;
    const int limit = current_gpu()->blocks_on_multiprocessor;
    *blocks = limit ? limit : ((current_gpu()->shared_kib + 1) << 10) / bytes;
    return valid_if(threads <= function->limits.max_threads &&
                    (int)dynamic_bytes <= function->max_dynamic_bytes);
}

static bool expect_attribute(const CUlaunchConfig *c, const CUlaunchAttribute *attribute,
                             CUfunction function)
{
    const char *name = function->limits.name;
    if (!RULE(function->module->code.ptx_architecture >= CLUSTER_CAPABILITY,
              "%s is compiled for a GPU without launch attribute %d", name, (int)attribute->id))
        return false;
    if (attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        return true;
    if (!RULE(attribute->id != CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
              "%s would wait for the kernels of other streams", name))
        return false;
    require(attribute->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
    const unsigned x = attribute->value.clusterDim.x;
    return RULE(x - 1 < (unsigned)cluster_limit(resolve_stream(c->hStream)->context) &&
                    c->gridDimX % x == 0 && attribute->value.clusterDim.y == 1 &&
                    attribute->value.clusterDim.z == 1,
                "%s has %u blocks in clusters of %u", name, c->gridDimX, x);
}

static void digest(uint64_t word)
{
    const uint64_t mixed = (machine.launch_digest ^ word) * 0x9e3779b97f4a7c15U;
    machine.launch_digest = mixed ^ mixed >> 29;
}

/* Every kernel takes one struct. The driver copies as many bytes as the cubin says. */
static bool expect_argument(const kernel_limits *kernel, const void *argument)
{
    uint64_t words[MAX_ARGUMENT_BYTES / sizeof(uint64_t)] = {0};
    const size_t bytes = (size_t)kernel->argument_bytes;
    if (!RULE(bytes <= sizeof words, "%s has %zu bytes of arguments", kernel->name, bytes))
        return false;
    if (machine.check_argument && bytes > 0) /* the fake NVRTC doesn't know them */
        machine.check_argument(kernel->name, bytes);
    memcpy(words, argument, bytes);
    bool valid = true;
    for (size_t i = 0; i < bytes / sizeof *words; i++) {
        valid = valid && expect_if_address(words[i], kernel->name);
        digest(words[i]);
    }
    return valid;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra)
{
    BEGIN_IN_CONTEXT;
    bool valid = !extra && expect_module(function->module) && expect_stream(config->hStream) &&
                 expect_shape(config, function) && expect_argument(&function->limits, arguments[0]);
    for (unsigned i = 0; i < config->numAttrs; i++)
        valid = valid && expect_attribute(config, &config->attrs[i], function);
    queue_work(config->hStream);
    digest((uintptr_t)function ^ (uint64_t)config->gridDimX << 32 ^ config->blockDimX);
    machine.launches++;
    machine.compiled_launches += function->module->is_compiled;
    machine.last_launch_device = current_context()->device;
    return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* Only matrices of 16-bit values, with the widest swizzle. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill)
{
    BEGIN_IN_CONTEXT;
    (void)promotion;
    require(type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && rank == 2 &&
            interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && swizzle == CU_TENSOR_MAP_SWIZZLE_128B &&
            fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    memset(map, 0, sizeof *map);
    bool valid = current_gpu()->capability >= CLUSTER_CAPABILITY && (uintptr_t)map % 64 == 0 &&
                 (uintptr_t)address % 16 == 0 && strides[0] % 16 == 0 && strides[0] >> 40 == 0 &&
                 strides[0] >= 2 * sizes[0] && 2 * box[0] % 16 == 0 && 2 * box[0] <= 128;
    for (int i = 0; i < 2; i++)
        valid = valid && sizes[i] - 1 <= UINT32_MAX && box[i] - 1 < 256 && steps[i] - 1 < 8;
    return RULE(valid, "a tensor map of %zu by %zu, %zu bytes apart, at %p", (size_t)sizes[1],
                (size_t)sizes[0], (size_t)strides[0], address) &&
                   expect_allocated((uintptr_t)address, (sizes[1] - 1) * strides[0] + 2 * sizes[0])
               ? CUDA_SUCCESS
               : CUDA_ERROR_INVALID_VALUE;
}
