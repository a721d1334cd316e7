/* The fake libOpenCL: devices, contexts, queues, buffers and events. */
#include "backend_opencl/clblast.h"
#include "machines/fakes/opencl.h"

struct _cl_command_queue {
    counted base;
    cl_command_queue_properties properties;
};

struct _cl_mem {
    counted base;
    cl_mem_flags flags;
    size_t bytes;
};

enum { SUBGROUP_SIZES_INTEL = 0x4108 };

static const char platforms[2];
static const cl_ulong memory_bytes = (cl_ulong)1 << 39;

cl_int result_of(const char *function)
{
    if (!is_to_fail(function))
        return CL_SUCCESS;
    return machine.fault == DEVICE_IS_LOST ? CL_OUT_OF_RESOURCES : CL_OUT_OF_HOST_MEMORY;
}

void *create(const char *function, const char *kind, size_t bytes, cl_context context,
             cl_int *result)
{
    const cl_int failure = result_of(function);
    if (result)
        *result = failure;
    if (failure != CL_SUCCESS)
        return NULL;
    counted *made = make_object(kind, bytes);
    *made = (counted){1, context};
    return made;
}

static cl_int retain(const char *function, const char *kind, void *object)
{
    const cl_int result = result_of(function);
    if (result == CL_SUCCESS && expect_object(kind, object))
        ((counted *)object)->references++;
    return result;
}

cl_int release(const char *function, const char *kind, void *object)
{
    if (expect_object(kind, object) && --((counted *)object)->references == 0)
        drop_object(kind, object);
    return result_of(function);
}

cl_int reply(const void *data, size_t bytes, size_t capacity, void *value, size_t *needed)
{
    if (value && !RULE(capacity >= bytes, "%zu bytes for a reply of %zu", capacity, bytes))
        return CL_INVALID_VALUE;
    if (value)
        memcpy(value, data, bytes);
    if (needed)
        *needed = bytes;
    return CL_SUCCESS;
}

/* Devices and contexts ------------------------------------------------------------------------- */

cl_int clGetPlatformIDs(cl_uint capacity, cl_platform_id *found, cl_uint *count)
{
    BEGIN;
    if (!machine.opencl[0].name)
        return CL_PLATFORM_NOT_FOUND_KHR;
    for (*count = 0; *count < COUNT(platforms) && *count < capacity; ++*count)
        found[*count] = (cl_platform_id)&platforms[*count];
    return CL_SUCCESS;
}

cl_int clGetPlatformInfo(cl_platform_id platform, cl_platform_info name, size_t capacity,
                         void *value, size_t *needed)
{
    BEGIN;
    require(platform && name == CL_PLATFORM_NAME);
    return REPLY_TEXT(machine.opencl_platform ? machine.opencl_platform : "fake");
}

cl_int clGetDeviceIDs(cl_platform_id platform, cl_device_type type, cl_uint capacity,
                      cl_device_id *found, cl_uint *count)
{
    BEGIN;
    require(type == CL_DEVICE_TYPE_ALL && capacity >= MAX_GPUS);
    *count = 0;
    for (opencl_gpu *gpu = machine.opencl; gpu < machine.opencl + MAX_GPUS && gpu->name; gpu++) {
        if ((const char *)platform == &platforms[gpu->platform])
            found[(*count)++] = (cl_device_id)gpu;
    }
    return *count ? CL_SUCCESS : CL_DEVICE_NOT_FOUND;
}

cl_int clGetDeviceInfo(cl_device_id device, cl_device_info name, size_t capacity, void *value,
                       size_t *needed)
{
    BEGIN;
    const opencl_gpu *gpu = (const opencl_gpu *)device;
    const size_t items[] = {gpu->group_limit, gpu->group_limit, gpu->group_limit};
    char version[16];
    snprintf(version, sizeof version, "%d", machine.driver_version);
    switch (name) {
    case CL_DRIVER_VERSION:
        return REPLY_TEXT(version);
    case CL_DEVICE_NAME:
        return REPLY_TEXT(gpu->name);
    case CL_DEVICE_VERSION:
        return REPLY_TEXT(gpu->version ? gpu->version : "OpenCL 1.2 fake");
    case CL_DEVICE_EXTENSIONS:
        return REPLY_TEXT(gpu->extensions ? gpu->extensions : "");
    case CL_DEVICE_PROFILE:
        return REPLY_TEXT(gpu->is_embedded ? "EMBEDDED_PROFILE" : "FULL_PROFILE");
    case SUBGROUP_SIZES_INTEL:
        require(has_extension(gpu, "cl_intel_required_subgroup_size"));
        return reply((const size_t[]){8, 16, 32}, 3 * sizeof(size_t), capacity, value, needed);
    case CL_DEVICE_MAX_PARAMETER_SIZE:
        return REPLY(size_t, 1024);
    case CL_DEVICE_TYPE:
        return REPLY(cl_device_type, gpu->is_cpu ? CL_DEVICE_TYPE_CPU : CL_DEVICE_TYPE_GPU);
    case CL_DEVICE_PLATFORM:
        return REPLY(cl_platform_id, (cl_platform_id)&platforms[gpu->platform]);
    case CL_DEVICE_AVAILABLE:
    case CL_DEVICE_COMPILER_AVAILABLE:
    case CL_DEVICE_ENDIAN_LITTLE:
        return REPLY(cl_bool, CL_TRUE);
    case CL_DEVICE_VENDOR_ID:
        return REPLY(cl_uint, gpu->nvidia_major ? 0x10de : 1);
    case CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV:
        return gpu->nvidia_major ? REPLY(cl_uint, gpu->nvidia_major) : CL_INVALID_VALUE;
    case CL_DEVICE_PROFILING_TIMER_RESOLUTION:
        return REPLY(size_t, 1);
    case CL_DEVICE_MAX_COMPUTE_UNITS:
        return REPLY(cl_uint, 24);
    case CL_DEVICE_GLOBAL_MEM_SIZE:
        return REPLY(cl_ulong, memory_bytes);
    case CL_DEVICE_LOCAL_MEM_SIZE:
        return REPLY(cl_ulong, gpu->local_kib << 10);
    case CL_DEVICE_MAX_WORK_GROUP_SIZE:
        return REPLY(size_t, gpu->group_limit);
    case CL_DEVICE_MAX_WORK_ITEM_SIZES:
        return reply(items, sizeof items, capacity, value, needed);
    default:
        report_failure("the fake driver lacks device property %#x", name);
        return CL_INVALID_VALUE;
    }
}

cl_context clCreateContext(const cl_context_properties *properties, cl_uint count,
                           const cl_device_id *devices,
                           void (*notify)(const char *, const void *, size_t, void *), void *data,
                           cl_int *result)
{
    const opencl_gpu *gpu = (const opencl_gpu *)devices[0];
    require(count == 1 && (notify || !data) && properties[0] == CL_CONTEXT_PLATFORM &&
            properties[1] == (cl_context_properties)&platforms[gpu->platform] && !properties[2]);
    *result = CL_DEVICE_NOT_AVAILABLE;
    cl_context made =
        gpu->cannot_open ? NULL : create(__func__, "cl_context", sizeof *made, NULL, result);
    if (made)
        made->gpu = gpu;
    return made;
}

cl_int clRetainContext(cl_context context)
{
    return retain(__func__, "cl_context", context);
}

cl_int clReleaseContext(cl_context context)
{
    return release(__func__, "cl_context", context);
}

/* Queues and events ---------------------------------------------------------------------------- */

cl_command_queue clCreateCommandQueue(cl_context context, cl_device_id device,
                                      cl_command_queue_properties properties, cl_int *result)
{
    require(expect_object("cl_context", context) && context->gpu == (const opencl_gpu *)device);
    cl_command_queue made = create(__func__, "cl_command_queue", sizeof *made, context, result);
    if (made)
        made->properties = properties;
    return made;
}

cl_int clRetainCommandQueue(cl_command_queue queue)
{
    return retain(__func__, "cl_command_queue", queue);
}

cl_int clReleaseCommandQueue(cl_command_queue queue)
{
    return release(__func__, "cl_command_queue", queue);
}

cl_int clGetCommandQueueInfo(cl_command_queue queue, cl_command_queue_info name, size_t capacity,
                             void *value, size_t *needed)
{
    BEGIN;
    if (!is_object("cl_command_queue", queue))
        return CL_INVALID_COMMAND_QUEUE;
    if (name == CL_QUEUE_CONTEXT)
        return REPLY(cl_context, queue->base.context);
    if (name == CL_QUEUE_DEVICE)
        return REPLY(cl_device_id, (cl_device_id)queue->base.context->gpu);
    require(name == CL_QUEUE_PROPERTIES);
    return REPLY(cl_command_queue_properties, queue->properties);
}

cl_int clFinish(cl_command_queue queue)
{
    BEGIN;
    return enqueue(queue, 0, NULL, NULL);
}

cl_int enqueue(cl_command_queue queue, cl_uint waits, const cl_event *list, cl_event *event)
{
    require(expect_object("cl_command_queue", queue) && (waits == 0) == (list == NULL));
    if (event) {
        counted *made = make_object("cl_event", sizeof *made);
        *made = (counted){1, queue->base.context};
        *event = (cl_event)made;
    }
    return CL_SUCCESS;
}

cl_int clGetEventProfilingInfo(cl_event event, cl_profiling_info name, size_t capacity, void *value,
                               size_t *needed)
{
    BEGIN;
    require(expect_object("cl_event", event));
    return REPLY(cl_ulong, name);
}

cl_int clReleaseEvent(cl_event event)
{
    return release(__func__, "cl_event", event);
}

/* Buffers -------------------------------------------------------------------------------------- */

cl_mem clCreateBuffer(cl_context context, cl_mem_flags flags, size_t bytes, void *host,
                      cl_int *result)
{
    require(expect_object("cl_context", context) && bytes > 0 && !host);
    cl_mem made = create(__func__, "cl_mem", sizeof *made, context, result);
    if (made)
        *made = (struct _cl_mem){made->base, flags, bytes};
    return made;
}

cl_int clReleaseMemObject(cl_mem buffer)
{
    return release(__func__, "cl_mem", buffer);
}

cl_int clGetMemObjectInfo(cl_mem buffer, cl_mem_info name, size_t capacity, void *value,
                          size_t *needed)
{
    BEGIN;
    if (!is_object("cl_mem", buffer))
        return CL_INVALID_MEM_OBJECT;
    switch (name) {
    case CL_MEM_TYPE:
        return REPLY(cl_mem_object_type, CL_MEM_OBJECT_BUFFER);
    case CL_MEM_CONTEXT:
        return REPLY(cl_context, buffer->base.context);
    case CL_MEM_ASSOCIATED_MEMOBJECT:
        return REPLY(cl_mem, NULL);
    case CL_MEM_FLAGS:
        return REPLY(cl_mem_flags, buffer->flags);
    case CL_MEM_OFFSET:
        return REPLY(size_t, 0);
    default:
        require(name == CL_MEM_SIZE);
        return REPLY(size_t, buffer->bytes);
    }
}

static void check_region(cl_command_queue queue, cl_mem buffer, size_t offset, size_t bytes)
{
    require(expect_object("cl_mem", buffer) && buffer->base.context == queue->base.context);
    require(bytes > 0 && offset + bytes <= buffer->bytes);
}

cl_int clEnqueueWriteBuffer(cl_command_queue queue, cl_mem buffer, cl_bool blocking, size_t offset,
                            size_t bytes, const void *host, cl_uint waits, const cl_event *list,
                            cl_event *event)
{
    BEGIN;
    require(blocking && host);
    check_region(queue, buffer, offset, bytes);
    return enqueue(queue, waits, list, event);
}

cl_int clEnqueueReadBuffer(cl_command_queue queue, cl_mem buffer, cl_bool blocking, size_t offset,
                           size_t bytes, void *host, cl_uint waits, const cl_event *list,
                           cl_event *event)
{
    BEGIN;
    require(blocking);
    check_region(queue, buffer, offset, bytes);
    memset(host, 0, bytes);
    return enqueue(queue, waits, list, event);
}

cl_int clEnqueueCopyBuffer(cl_command_queue queue, cl_mem from, cl_mem to, size_t from_offset,
                           size_t to_offset, size_t bytes, cl_uint waits, const cl_event *list,
                           cl_event *event)
{
    BEGIN;
    check_region(queue, from, from_offset, bytes);
    check_region(queue, to, to_offset, bytes);
    return enqueue(queue, waits, list, event);
}

cl_int clEnqueueFillBuffer(cl_command_queue queue, cl_mem buffer, const void *pattern,
                           size_t pattern_bytes, size_t offset, size_t bytes, cl_uint waits,
                           const cl_event *list, cl_event *event)
{
    BEGIN;
    require(pattern && offset % pattern_bytes == 0 && bytes % pattern_bytes == 0);
    check_region(queue, buffer, offset, bytes);
    return enqueue(queue, waits, list, event);
}

/* The library is CLBlast too ------------------------------------------------------------------- */

static void check_matrix(cl_command_queue queue, cl_mem buffer, size_t offset, size_t stride,
                         int form, size_t rows, size_t columns)
{
    const size_t run = form == CLBLAST_AS_IS ? rows : columns;
    const size_t runs = form == CLBLAST_AS_IS ? columns : rows;
    require(run > 0 && runs > 0 && stride >= run);
    check_region(queue, buffer, offset * sizeof(float),
                 ((runs - 1) * stride + run) * sizeof(float));
}

nf_clblast_sgemm CLBlastSgemm;

int CLBlastSgemm(int layout, int a_form, int b_form, size_t m, size_t n, size_t k, float alpha,
                 cl_mem a, size_t a_offset, size_t a_stride, cl_mem b, size_t b_offset,
                 size_t b_stride, float beta, cl_mem c, size_t c_offset, size_t c_stride,
                 cl_command_queue *queue, cl_event *event)
{
    BEGIN;
    require(layout == CLBLAST_COLUMN_MAJOR && alpha == 1 && beta == 1);
    check_matrix(*queue, a, a_offset, a_stride, a_form, m, k);
    check_matrix(*queue, b, b_offset, b_stride, b_form, k, n);
    check_matrix(*queue, c, c_offset, c_stride, CLBLAST_AS_IS, m, n);
    machine.clblast_calls++;
    return enqueue(*queue, 0, NULL, event);
}
