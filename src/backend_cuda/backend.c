/* The CUDA back end's table, devices and memory. */
#include "backend_cuda/compiler.h"
#include "backend_cuda/products/products.h"
#include "core/runtime/platform.h"

#include <stdio.h>
#include <stdlib.h>

static nf_status count_devices(int *count)
{
    NF_TRY(nf_cuda_load());
    NF_TRY(nf_cuda_check(nf_cuda.cuDeviceGetCount(count), "counting devices"));
    return *count > 0 ? NF_OK : nf_fail(NF_ERROR_UNAVAILABLE, "the driver has no devices");
}

static nf_status attribute(CUdevice handle, CUdevice_attribute which, int *value)
{
    return nf_cuda_check(nf_cuda.cuDeviceGetAttribute(value, which, handle),
                         "describing the device");
}

static nf_status query_device(int index, nf_device_info *info)
{
    CUdevice handle = 0;
    int major = 0, minor = 0, multiprocessors = 0;
    size_t memory = 0;
    NF_TRY(nf_cuda_load());
    NF_TRY(nf_cuda_check(nf_cuda.cuDeviceGet(&handle, index), "finding the device"));
    NF_TRY(attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major));
    NF_TRY(attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor));
    NF_TRY(attribute(handle, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &multiprocessors));
    NF_TRY(nf_cuda_check(nf_cuda.cuDeviceTotalMem_v2(&memory, handle), "describing the device"));
    *info = (nf_device_info){.size = sizeof *info,
                             .backend = NF_BACKEND_CUDA,
                             .index = index,
                             .is_gpu = 1,
                             .compute_units = multiprocessors,
                             .memory_bytes = memory};
    (void)snprintf(info->features, sizeof info->features, "sm_%d%d", major, minor);
    return nf_cuda_check(nf_cuda.cuDeviceGetName(info->name, sizeof info->name, handle),
                         "naming the device");
}

static void close_device(nf_device *base)
{
    nf_cuda_device *device = (nf_cuda_device *)base;
    nf_close_provider(&device->gpu);
    if (device->context != NULL) {
        nf_cuda_close_products(device);
        nf_cuda_close_kernels(device);
        (void)nf_cuda.cuDevicePrimaryCtxRelease_v2(device->handle);
    }
    pthread_mutex_destroy(&device->loading);
    free(device);
}

static nf_status start_device(nf_cuda_device *device, const nf_device_request *request)
{
    const int index = request->index;
    CUcontext context = NULL;
    NF_TRY(query_device(index, &device->gpu.base.info));
    NF_TRY(nf_cuda_check(nf_cuda.cuDeviceGet(&device->handle, index), "finding the device"));
    NF_TRY(nf_cuda_check(nf_cuda.cuDevicePrimaryCtxRetain(&context, device->handle),
                         "opening the device"));
    device->context = context;
    device->gpu.compile = request->compile;
    nf_disk_cache_init(&device->gpu.cache);
    NF_TRY(nf_cuda_open_compiler(device, request->nvrtc_path));
    NF_TRY(nf_cuda_open_kernels(device, request->without_pipes));
    return nf_cuda_open_products(device, request);
}

static nf_status open_device(const nf_device_request *request, nf_device **opened)
{
    nf_cuda_device *device = calloc(1, sizeof *device);
    if (device == NULL)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for a device");
    pthread_mutex_init(&device->loading, NULL);
    nf_open_provider(&device->gpu);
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
    nf_cuda_scope scope;
    CUdeviceptr pointer = 0;
    NF_TRY(nf_cuda_enter(device, &scope));
    const CUresult result = nf_cuda.cuMemAlloc_v2(&pointer, bytes);
    *data = (void *)(uintptr_t)pointer; /* NOLINT(performance-no-int-to-ptr): the driver's type */
    return nf_cuda_leave(&scope, result, "allocating device memory");
}

/* cuMemFree waits for queued work where it must. Only for memory from a pool is that the caller's
 * duty. */
static void release(nf_device *device, void *data)
{
    nf_cuda_scope scope;
    if (nf_cuda_enter(device, &scope) == NF_OK)
        (void)nf_cuda_leave(&scope, nf_cuda.cuMemFree_v2((uintptr_t)data), "freeing device memory");
}

/* What a capture allocates from a pool has only an address until its graph is launched. The driver
 * doesn't know it, and unlike host memory it can't be read. */
static nf_status locate_graph_memory(nf_queue *queue, void *data, nf_location *location)
{
    bool capturing = false;
    NF_TRY(nf_cuda_is_capturing(queue, &capturing));
    if (!capturing || nf_host_can_read(data, 1))
        return nf_fail(NF_ERROR_INVALID, "is not CUDA device memory: %p", data);
    *location = (nf_location){.start = (uintptr_t)data, .bytes = UINT64_MAX};
    return NF_OK;
}

static nf_status locate(nf_queue *queue, void *data, nf_location *location)
{
    const nf_device *device = queue->device;
    unsigned type = 0, managed = 0;
    int ordinal = 0;
    CUdeviceptr start = 0;
    size_t bytes = 0;
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *values[] = {&type, &managed, &ordinal, &start, &bytes};
    const CUdeviceptr pointer = (uintptr_t)data;
    const CUresult result =
        nf_cuda.cuPointerGetAttributes(sizeof names / sizeof *names, names, values, pointer);
    /* These two are about the pointer, and any other about the driver. */
    if (result != CUDA_ERROR_INVALID_VALUE && result != CUDA_ERROR_INVALID_CONTEXT)
        NF_TRY(nf_cuda_check(result, "is in doubt, because looking it up"));
    if (result != CUDA_SUCCESS || (type != CU_MEMORYTYPE_DEVICE && !managed))
        return locate_graph_memory(queue, data, location);
    if (!managed && ordinal != device->info.index)
        return nf_fail(NF_ERROR_INVALID, "is on CUDA device %d, and the stream on device %d",
                       ordinal, device->info.index);
    *location = (nf_location){
        .start = pointer, .before = pointer - start, .bytes = start + bytes - pointer};
    return NF_OK;
}

static void describe_cache(const nf_device *device, nf_text *text)
{
    nf_disk_cache_describe(&((const nf_gpu_device *)device)->cache, text);
}

const nf_backend_table nf_cuda_backend = {
    .backend = NF_BACKEND_CUDA,
    .memory = NF_MEMORY_CUDA,
    .count_devices = count_devices,
    .query_device = query_device,
    .open_device = open_device,
    .close_device = close_device,
    .allocate = allocate,
    .release = release,
    .locate = locate,
    .open_queue = nf_cuda_open_queue,
    .close_queue = nf_cuda_close_queue,
    .wait = nf_cuda_wait,
    .upload = nf_cuda_upload,
    .download = nf_cuda_download,
    .is_capturing = nf_cuda_is_capturing,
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
    .relaunch = nf_cuda_relaunch,
    .has_whole_device = nf_cuda_has_whole_device,
    .measure_product = nf_cuda_measure_product,
    .load_product = nf_cuda_load_product,
    .run_product = nf_cuda_run_product,
    .describe_product = nf_cuda_describe_product,
    .blas_name = nf_cuda_blas_name,
    .describe_compiler = nf_cuda_describe_compiler,
    .describe_cache = describe_cache,
    .copy = nf_cuda_copy,
    .start_timer = nf_cuda_start_timer,
    .stop_timer = nf_cuda_stop_timer,
};
