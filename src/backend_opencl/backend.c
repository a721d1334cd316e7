/* The OpenCL back end's table, devices and memory. */
#include "backend_opencl/device.h"

#include <stdlib.h>
#include <string.h>

static nf_status count_devices(int *count)
{
    const cl_device_id *devices = NULL;
    return nf_opencl_devices(&devices, count);
}

static nf_status describe_device(cl_device_id id, int index, nf_device_info *info)
{
    cl_device_type type = 0;
    cl_uint units = 0;
    cl_ulong memory = 0;
    NF_TRY(nf_opencl_property(id, CL_DEVICE_TYPE, sizeof type, &type));
    NF_TRY(nf_opencl_property(id, CL_DEVICE_MAX_COMPUTE_UNITS, sizeof units, &units));
    NF_TRY(nf_opencl_property(id, CL_DEVICE_GLOBAL_MEM_SIZE, sizeof memory, &memory));
    *info = (nf_device_info){.size = sizeof *info,
                             .backend = NF_BACKEND_OPENCL,
                             .index = index,
                             .is_gpu = (type & CL_DEVICE_TYPE_GPU) != 0,
                             .compute_units = (int32_t)units,
                             .memory_bytes = memory};
    nf_opencl_text(id, CL_DEVICE_NAME, info->name, sizeof info->name);
    nf_opencl_text(id, CL_DEVICE_VERSION, info->features, sizeof info->features);
    return NF_OK;
}

static nf_status device_at(int index, cl_device_id *id)
{
    const cl_device_id *devices = NULL;
    int count = 0;
    NF_TRY(nf_opencl_devices(&devices, &count));
    if (index < 0 || index >= count)
        return nf_fail(NF_ERROR_UNAVAILABLE, "there is no OpenCL device %d, only %d", index, count);
    *id = devices[index];
    return NF_OK;
}

static nf_status query_device(int index, nf_device_info *info)
{
    cl_device_id id = NULL;
    NF_TRY(device_at(index, &id));
    return describe_device(id, index, info);
}

static nf_status create_context(nf_opencl_device *device, int index)
{
    cl_platform_id platform = NULL;
    NF_TRY(device_at(index, &device->id));
    NF_TRY(describe_device(device->id, index, &device->gpu.base.info));
    NF_TRY(nf_opencl_property(device->id, CL_DEVICE_PLATFORM, sizeof(cl_platform_id), &platform));
    const cl_context_properties properties[] = {CL_CONTEXT_PLATFORM,
                                                (cl_context_properties)platform, 0};
    cl_int result = CL_SUCCESS;
    device->context = nf_opencl.clCreateContext(properties, 1, &device->id, NULL, NULL, &result);
    return nf_opencl_check(result, "creating an OpenCL context");
}

/* A sub-device is in no list, and gets the index -1. */
static nf_status adopt_context(nf_opencl_device *device, void *queue)
{
    const cl_device_id *devices = NULL;
    cl_context context = NULL;
    int index = 0;
    NF_TRY(nf_opencl_devices(&devices, &index));
    NF_TRY(nf_opencl_queue_owner(queue, &context, &device->id));
    do
        index--;
    while (index >= 0 && devices[index] != device->id);
    NF_TRY(describe_device(device->id, index, &device->gpu.base.info));
    NF_TRY(nf_opencl_check(nf_opencl.clRetainContext(context), "retaining the OpenCL context"));
    device->context = context;
    return NF_OK;
}

static void close_device(nf_device *base)
{
    nf_opencl_device *device = (nf_opencl_device *)base;
    nf_close_provider(&device->gpu);
    for (int i = 0; i < NF_KERNEL_COUNT; i++) {
        if (device->kernels[i] != NULL)
            (void)nf_opencl.clReleaseKernel(device->kernels[i]);
    }
    if (device->context != NULL)
        (void)nf_opencl.clReleaseContext(device->context);
    pthread_mutex_destroy(&device->building);
    pthread_mutex_destroy(&device->launching);
    free(device);
}

static nf_status recognize_platform(nf_opencl_device *device)
{
    cl_platform_id platform = NULL;
    char name[1024] = "";
    NF_TRY(nf_opencl_property(device->id, CL_DEVICE_PLATFORM, sizeof(cl_platform_id), &platform));
    NF_TRY(nf_opencl_check(
        nf_opencl.clGetPlatformInfo(platform, CL_PLATFORM_NAME, sizeof name - 1, name, NULL),
        "naming the platform"));
    device->is_pocl = strcmp(name, "Portable Computing Language") == 0;
    device->is_rusticl = strcmp(name, "rusticl") == 0;
    device->is_llvmpipe = device->is_rusticl && strstr(device->gpu.base.info.name, "llvmpipe");

    /* PoCL reports the least that OpenCL allows, and on a CPU it has no limit. */
    size_t argument_bytes = 0;
    NF_TRY(nf_opencl_property(device->id, CL_DEVICE_MAX_PARAMETER_SIZE, sizeof argument_bytes,
                              &argument_bytes));
    device->gpu.base.takes_small_passes = !nf_opencl_takes_any_pass(argument_bytes) &&
                                          !(device->is_pocl && !device->gpu.base.info.is_gpu);
    return NF_OK;
}

/* PoCL's CUDA driver has NVIDIA's vendor number, but takes neither its options nor inline PTX. */
static nf_status recognize_nvidia(nf_opencl_device *device)
{
    enum { NVIDIA_VENDOR = 0x10de, NVIDIA_WARP = 32 };
    /* What OpenCL leaves to a kernel's arguments, and the least that any such GPU has. */
    enum { BLOCK_SHARED_BYTES = 47 << 10, UNIT_SHARED_BYTES = 100 << 10 };
    cl_uint vendor = 0, major = 0;
    NF_TRY(nf_opencl_property(device->id, CL_DEVICE_VENDOR_ID, sizeof vendor, &vendor));
    if (vendor == NVIDIA_VENDOR)
        NF_TRY(nf_opencl_has_extension(device->id, "cl_nv_compiler_options", &device->is_nvidia));
    /* From compute capability 8.0, every driver knows the PTX that the kernels use. */
    if (device->is_nvidia &&
        nf_opencl_property(device->id, CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV, sizeof major,
                           &major) == NF_OK &&
        major >= 8) {
        device->ptx = 100 * major;
        device->gpu.warp = NVIDIA_WARP;
        device->gpu.ring_block_bytes = BLOCK_SHARED_BYTES;
        device->gpu.ring_unit_bytes = UNIT_SHARED_BYTES;
    }
    return NF_OK;
}

/* A subgroup's size shapes the order of a sum, and a compiler may choose it for each kernel. It
 * must be the same in all of ours, since alignment decides which of them runs. Intel's compiler can
 * be told, and AMD's uses the device's wavefront. */
static nf_status fix_subgroup_size(nf_opencl_device *device, bool *is_fixed)
{
    enum { SUBGROUP_SIZES_INTEL = 0x4108, MAX_SIZES = 16 };
    enum { COMMON_SIZE = 16 /* which all of Intel's GPUs have */ };
    bool can_be_told = false;
    size_t sizes[MAX_SIZES] = {0};
    NF_TRY(nf_opencl_has_extension(device->id, "cl_intel_required_subgroup_size", &can_be_told));
    if (!can_be_told)
        return nf_opencl_has_extension(device->id, "cl_amd_device_attribute_query", is_fixed);
    NF_TRY(nf_opencl_property(device->id, SUBGROUP_SIZES_INTEL, sizeof sizes, sizes));
    for (int i = 0; i < MAX_SIZES; i++)
        *is_fixed = *is_fixed || sizes[i] == COMMON_SIZE;
    device->subgroup_size = *is_fixed ? COMMON_SIZE : 0;
    return NF_OK;
}

/* Subgroups are for GPUs, as CPU drivers only emulate them. NVIDIA's have the PTX primitives. */
static nf_status choose_language(nf_opencl_device *device)
{
    const nf_device_info *info = &device->gpu.base.info;
    const char *setting = getenv("NORMFUSE_OPENCL_SUBGROUPS");
    const bool is_set = setting && setting[0];
    const bool wanted = is_set ? strcmp(setting, "0") != 0 : info->is_gpu && !device->is_nvidia;
    /* The extension exists from OpenCL C 2.0, which a 3.0 device need not have. */
    const char major = info->features[sizeof "OpenCL"];
    bool present = false, is_fixed = false;
    if (wanted && major >= '2')
        NF_TRY(nf_opencl_has_extension(device->id, "cl_khr_subgroups", &present));
    if (present)
        NF_TRY(fix_subgroup_size(device, &is_fixed));
    const bool used = present && (is_fixed || is_set);
    device->language = !used          ? "-cl-std=CL1.2"
                       : major == '2' ? "-cl-std=CL2.0 -DNF_SUBGROUPS"
                                      : "-cl-std=CL3.0 -DNF_SUBGROUPS";
    if (used)
        nf_log_line("the OpenCL kernels reduce in subgroups");
    return NF_OK;
}

/* The embedded profile may lack 64-bit integers, infinities and NaN, and may round towards zero. */
static nf_status check_full_profile(const nf_opencl_device *device)
{
    char profile[64] = "";
    NF_TRY(nf_opencl_property(device->id, CL_DEVICE_PROFILE, sizeof profile - 1, profile));
    if (strcmp(profile, "FULL_PROFILE") != 0)
        return nf_fail(
            NF_ERROR_UNAVAILABLE,
            "it has only OpenCL's embedded profile, which doesn't promise the accuracy that "
            "the kernels need");
    return NF_OK;
}

static nf_status start_device(nf_opencl_device *device, const nf_device_request *request)
{
    NF_TRY(request->native_queue ? adopt_context(device, request->native_queue)
                                 : create_context(device, request->index));
    if (request->is_optional)
        NF_TRY(check_full_profile(device));
    NF_TRY(recognize_platform(device));
    NF_TRY(recognize_nvidia(device));
    device->blas = request->blas;
    device->gpu.compile = request->compile;
    nf_disk_cache_init(&device->gpu.cache);
    NF_TRY(choose_language(device));

    /* The smallest kernel shows whether the driver's compiler works. */
    nf_u32 max_threads = 0;
    return request->is_optional
               ? nf_opencl_driver.load_kernel(&device->gpu, NF_KERNEL_merge, &max_threads)
               : NF_OK;
}

static nf_status open_device(const nf_device_request *request, nf_device **opened)
{
    nf_opencl_device *device = calloc(1, sizeof *device);
    if (device == NULL)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for a device");
    device->gpu.driver = &nf_opencl_driver;
    nf_open_provider(&device->gpu);
    pthread_mutex_init(&device->building, NULL);
    pthread_mutex_init(&device->launching, NULL);
    const nf_status status = start_device(device, request);
    if (status != NF_OK) {
        close_device(&device->gpu.base);
        return status;
    }
    *opened = &device->gpu.base;
    return NF_OK;
}

static nf_status allocate(nf_device *device, size_t bytes, void **data)
{
    /* NVIDIA's driver accepts any size, and fails only when the buffer is first used. */
    if (bytes > device->info.memory_bytes)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "%zu bytes are more memory than the device has",
                       bytes);
    cl_int result = CL_SUCCESS;
    *data = nf_opencl.clCreateBuffer(((nf_opencl_device *)device)->context, CL_MEM_READ_WRITE,
                                     bytes, NULL, &result);
    return nf_opencl_check(result, "allocating a buffer");
}

/* OpenCL keeps a buffer until the commands that use it are done. */
static void release(nf_device *device, void *data)
{
    (void)device;
    (void)nf_opencl.clReleaseMemObject(data);
}

static nf_status buffer_property(cl_mem buffer, cl_mem_info which, size_t size, void *value)
{
    const cl_int result = nf_opencl.clGetMemObjectInfo(buffer, which, size, value, NULL);
    if (result == CL_INVALID_MEM_OBJECT)
        return nf_fail(NF_ERROR_INVALID, "is not an OpenCL buffer: %p", (void *)buffer);
    return nf_opencl_check(result, "is in doubt, because looking it up");
}

/* Sub-buffers of one buffer may overlap, so they are placed in their parent. */
static nf_status locate(nf_queue *queue, void *data, nf_location *location)
{
    cl_mem_object_type type = 0;
    cl_context context = NULL;
    cl_mem parent = NULL;
    cl_mem_flags flags = 0;
    size_t start = 0, bytes = 0;
    NF_TRY(buffer_property(data, CL_MEM_TYPE, sizeof type, &type));
    if (type != CL_MEM_OBJECT_BUFFER)
        return nf_fail(NF_ERROR_INVALID, "is not an OpenCL buffer: %p", data);
    NF_TRY(buffer_property(data, CL_MEM_CONTEXT, sizeof(cl_context), &context));
    NF_TRY(buffer_property(data, CL_MEM_ASSOCIATED_MEMOBJECT, sizeof(cl_mem), &parent));
    NF_TRY(buffer_property(data, CL_MEM_FLAGS, sizeof flags, &flags));
    NF_TRY(buffer_property(data, CL_MEM_OFFSET, sizeof start, &start));
    NF_TRY(buffer_property(data, CL_MEM_SIZE, sizeof bytes, &bytes));
    if (context != ((nf_opencl_device *)queue->device)->context)
        return nf_fail(NF_ERROR_INVALID, "is a buffer of another OpenCL context");
    *location = (nf_location){.space = parent ? parent : data,
                              .start = start,
                              .bytes = bytes,
                              .read_only = (flags & CL_MEM_READ_ONLY) != 0,
                              .write_only = (flags & CL_MEM_WRITE_ONLY) != 0};
    return NF_OK;
}

static void describe_compiler(const nf_device *device, nf_text *text)
{
    (void)device;
    nf_text_append(text, "the OpenCL driver's");
}

static void describe_cache(const nf_device *base, nf_text *text)
{
    const nf_opencl_device *device = (const nf_opencl_device *)base;
    if (device->is_rusticl)
        nf_disk_cache_describe(&device->gpu.cache, text);
    else
        nf_text_append(text, "the OpenCL driver's");
}

const nf_backend_table nf_opencl_backend = {
    .backend = NF_BACKEND_OPENCL,
    .memory = NF_MEMORY_OPENCL,
    .needs_rehearsal = true,
    .count_devices = count_devices,
    .query_device = query_device,
    .open_device = open_device,
    .close_device = close_device,
    .allocate = allocate,
    .release = release,
    .locate = locate,
    .open_queue = nf_opencl_open_queue,
    .close_queue = nf_opencl_close_queue,
    .wait = nf_opencl_wait,
    .upload = nf_opencl_upload,
    .download = nf_opencl_download,
    .measure_pass = nf_gpu_measure_pass,
    .load_pass = nf_gpu_load_pass,
    .run_pass = nf_gpu_run_pass,
    .describe_pass = nf_gpu_describe_pass,
    .unreducible = nf_gpu_unreducible,
    .records_reductions = true,
    .measure_backward = nf_gpu_measure_backward,
    .load_backward = nf_gpu_load_backward,
    .run_backward = nf_gpu_run_backward,
    .describe_backward = nf_gpu_describe_backward,
    .holds_pass = nf_gpu_holds_pass,
    .holds_backward = nf_gpu_holds_backward,
    .measure_product = nf_opencl_measure_product,
    .load_product = nf_opencl_load_product,
    .run_product = nf_opencl_run_product,
    .describe_product = nf_opencl_describe_product,
    .blas_name = nf_opencl_blas_name,
    .describe_compiler = describe_compiler,
    .describe_cache = describe_cache,
    .copy = nf_opencl_copy,
    .start_timer = nf_opencl_start_timer,
    .stop_timer = nf_opencl_stop_timer,
};
