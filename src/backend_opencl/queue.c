/* OpenCL command queues: transfers, waiting and timing. */
#include "backend_opencl/device.h"
#include "core/runtime/timing.h"

#include <stdlib.h>

typedef struct opencl_queue {
    nf_queue base;
    bool rehearses;
    bool timing;        /* by events */
    double started;     /* on the host's clock, for a device that has none */
    cl_event events[2]; /* of the first and the latest command since the timer started */
    cl_mem loop_flag;
} opencl_queue;

static nf_status queue_property(void *native, cl_command_queue_info which, size_t size, void *value)
{
    const cl_int result = native ? nf_opencl.clGetCommandQueueInfo(native, which, size, value, NULL)
                                 : CL_INVALID_COMMAND_QUEUE;
    if (result == CL_INVALID_COMMAND_QUEUE)
        return nf_fail(NF_ERROR_INVALID, "%p is not an OpenCL command queue", native);
    return nf_opencl_check(result, "examining the queue");
}

/* Checks a caller's queue, and gives its context and device. */
nf_status nf_opencl_queue_owner(void *native, cl_context *context, cl_device_id *id)
{
    cl_command_queue_properties properties = 0;
    NF_TRY(queue_property(native, CL_QUEUE_PROPERTIES, sizeof properties, &properties));
    if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
        return nf_fail(NF_ERROR_INVALID, "the OpenCL queue is out of order; it must be in order");
    NF_TRY(queue_property(native, CL_QUEUE_CONTEXT, sizeof(cl_context), context));
    return queue_property(native, CL_QUEUE_DEVICE, sizeof(cl_device_id), id);
}

/* Gives a queue with a reference of our own. */
static nf_status acquire_queue(const nf_opencl_device *device, const nf_queue_request *request,
                               void **native)
{
    if (!request->wrap) {
        cl_int result = CL_SUCCESS;
        *native = nf_opencl.clCreateCommandQueue(device->context, device->id,
                                                 CL_QUEUE_PROFILING_ENABLE, &result);
        return nf_opencl_check(result, "creating a queue");
    }
    cl_context context = NULL;
    cl_device_id id = NULL;
    NF_TRY(nf_opencl_queue_owner(request->native, &context, &id));
    if (context != device->context || id != device->id)
        return nf_fail(NF_ERROR_INVALID, "the queue belongs to another OpenCL context or device; "
                                         "to use yours, create the context with `opencl_queue`");
    *native = request->native;
    return nf_opencl_check(nf_opencl.clRetainCommandQueue(*native), "retaining the queue");
}

static nf_status create_loop_flag(const nf_opencl_device *device, cl_mem *flag)
{
    cl_uint clear = 0;
    cl_int result = CL_SUCCESS;
    if (device->is_llvmpipe)
        *flag = nf_opencl.clCreateBuffer(device->context, CL_MEM_READ_WRITE | CL_MEM_COPY_HOST_PTR,
                                         sizeof clear, &clear, &result);
    return nf_opencl_check(result, "allocating a buffer");
}

bool nf_opencl_rehearses(const nf_queue *queue)
{
    return ((const opencl_queue *)queue)->rehearses;
}

cl_mem nf_opencl_loop_flag(const nf_queue *queue)
{
    return ((const opencl_queue *)queue)->loop_flag;
}

/* Reports work that was cut short, once. */
static nf_status check_loop_flag(nf_queue *queue)
{
    cl_mem flag = nf_opencl_loop_flag(queue);
    cl_uint is_set = 0;
    if (flag != NULL)
        NF_TRY(nf_opencl_check(nf_opencl.clEnqueueReadBuffer(queue->native, flag, CL_TRUE, 0,
                                                             sizeof is_set, &is_set, 0, NULL, NULL),
                               "the stream's work"));
    if (!is_set)
        return NF_OK;
    is_set = 0;
    (void)nf_opencl.clEnqueueWriteBuffer(queue->native, flag, CL_TRUE, 0, sizeof is_set, &is_set, 0,
                                         NULL, NULL);
    return nf_fail(NF_ERROR_DEVICE, "llvmpipe cut a kernel's loops short at 65,535 turns, so the "
                                    "stream's results are wrong; use the cpu back end");
}

static void free_queue(opencl_queue *queue)
{
    if (queue->loop_flag != NULL)
        (void)nf_opencl.clReleaseMemObject(queue->loop_flag);
    free(queue);
}

nf_status nf_opencl_open_queue(nf_device *device, const nf_queue_request *request, nf_queue **queue)
{
    opencl_queue *opened = calloc(1, sizeof *opened);
    if (opened == NULL)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for a stream");
    opened->base.device = device;
    opened->rehearses = request->rehearses;
    nf_status status = create_loop_flag((nf_opencl_device *)device, &opened->loop_flag);
    if (status == NF_OK)
        status = acquire_queue((nf_opencl_device *)device, request, &opened->base.native);
    if (status != NF_OK) {
        free_queue(opened);
        return status;
    }
    *queue = &opened->base;
    return NF_OK;
}

static void drop_event(cl_event *event)
{
    if (*event != NULL)
        (void)nf_opencl.clReleaseEvent(*event);
    *event = NULL;
}

static void reset_timer(opencl_queue *queue, bool timing)
{
    drop_event(&queue->events[0]);
    drop_event(&queue->events[1]);
    queue->timing = timing;
}

void nf_opencl_close_queue(nf_queue *queue)
{
    (void)nf_opencl.clFinish(queue->native);
    reset_timer((opencl_queue *)queue, false);
    (void)nf_opencl.clReleaseCommandQueue(queue->native);
    free_queue((opencl_queue *)queue);
}

nf_status nf_opencl_wait(nf_queue *queue)
{
    NF_TRY(nf_opencl_check(nf_opencl.clFinish(queue->native), "the stream's work"));
    return check_loop_flag(queue);
}

/* A blocking write may return as soon as the driver has its own copy of the data. */
nf_status nf_opencl_upload(nf_queue *queue, nf_address to, const void *host, size_t bytes)
{
    NF_TRY(nf_opencl_check(nf_opencl.clEnqueueWriteBuffer(queue->native, to.data, CL_TRUE,
                                                          (size_t)to.offset, bytes, host, 0, NULL,
                                                          NULL),
                           "the upload"));
    return nf_opencl_wait(queue);
}

nf_status nf_opencl_download(nf_queue *queue, nf_address from, void *host, size_t bytes)
{
    NF_TRY(check_loop_flag(queue));
    return nf_opencl_check(nf_opencl.clEnqueueReadBuffer(queue->native, from.data, CL_TRUE,
                                                         (size_t)from.offset, bytes, host, 0, NULL,
                                                         NULL),
                           "the download");
}

nf_status nf_opencl_copy(nf_queue *queue, nf_address to, nf_address from, size_t bytes)
{
    return nf_opencl_check(nf_opencl.clEnqueueCopyBuffer(
                               queue->native, from.data, to.data, (size_t)from.offset,
                               (size_t)to.offset, bytes, 0, NULL, nf_opencl_next_event(queue)),
                           "the copy");
}

cl_event *nf_opencl_next_event(nf_queue *queue)
{
    opencl_queue *timed = (opencl_queue *)queue;
    if (!timed->timing)
        return NULL;
    drop_event(&timed->events[1]);
    return &timed->events[timed->events[0] != NULL];
}

/* Mesa 22.3 has no clock, and gives every event the same times. */
nf_status nf_opencl_start_timer(nf_queue *queue)
{
    opencl_queue *timed = (opencl_queue *)queue;
    size_t resolution = 0;
    NF_TRY(nf_opencl_property(((nf_opencl_device *)queue->device)->id,
                              CL_DEVICE_PROFILING_TIMER_RESOLUTION, sizeof resolution,
                              &resolution));
    reset_timer(timed, resolution != 0);
    if (!timed->timing) {
        NF_TRY(nf_opencl_wait(queue));
        timed->started = nf_host_seconds();
    }
    return NF_OK;
}

static nf_status event_time(cl_event event, cl_profiling_info which, cl_ulong *nanoseconds)
{
    return nf_opencl_check(
        nf_opencl.clGetEventProfilingInfo(event, which, sizeof *nanoseconds, nanoseconds, NULL),
        "reading the timer");
}

/* From the start of the first command to the end of the last. */
nf_status nf_opencl_stop_timer(nf_queue *queue, double *seconds)
{
    opencl_queue *timed = (opencl_queue *)queue;
    const bool has_events = timed->timing;
    timed->timing = false;
    NF_TRY(nf_opencl_wait(queue));
    cl_ulong start = 0, end = 0;
    if (timed->events[0] != NULL) {
        NF_TRY(event_time(timed->events[0], CL_PROFILING_COMMAND_START, &start));
        NF_TRY(event_time(timed->events[timed->events[1] != NULL], CL_PROFILING_COMMAND_END, &end));
    }
    *seconds = has_events ? 1e-9 * (double)(end - start) : nf_host_seconds() - timed->started;
    return NF_OK;
}
