/* Building each kernel from the embedded source at its first use, and launching it. */
#include "backend_opencl/device.h"

#include <stdio.h>
#include <stdlib.h>

extern const char nf_opencl_source[], nf_opencl_product_source[], nf_opencl_backward_source[];

enum {
    /* One size serves every launch: all GPUs run it well, and PoCL compiles again for each size. */
    BLOCK_THREADS = 256,
    /* The local memory that columns of 8 take for each thread. Only few_rows takes more. */
    LOCAL_BYTES_PER_THREAD = 8 * sizeof(nf_stats),
    /* The short kernel's widest team. */
    MIN_THREADS = 16,
};

/* What a kernel is built from, and the arguments that it takes. */
typedef struct signature {
    const char *source, *type;
    size_t bytes;
    cl_uint buffers;
} signature;

static signature signature_of(nf_kernel kernel)
{
#define NF_SIGNATURE(source, type, buffers) ((signature){source, #type, sizeof(type), buffers})
    if (kernel == NF_KERNEL_back_merge)
        return NF_SIGNATURE(nf_opencl_backward_source, nf_merge_launch, NF_BACK_TENSORS);
    if (nf_is_backward_kernel(kernel))
        return NF_SIGNATURE(nf_opencl_backward_source, nf_back_launch, NF_BACK_TENSORS);
    if (nf_is_product_kernel(kernel))
        return NF_SIGNATURE(nf_opencl_product_source, nf_product_launch, NF_BUFFER_COUNT);
    return NF_SIGNATURE(nf_opencl_source, nf_launch, NF_BUFFER_COUNT);
#undef NF_SIGNATURE
}

/* NVIDIA needs telling how many blocks are to share a multiprocessor's registers. */
static const char *register_cap(const nf_kernel_info *kernel)
{
    if (kernel->body == NF_BODY_big_tiles || kernel->body == NF_BODY_backward)
        return " -cl-nv-maxrregcount=128";
    const bool is_rows = kernel->body == NF_BODY_long_rows || kernel->body == NF_BODY_row_parts;
    return is_rows && kernel->before != 0 ? " -cl-nv-maxrregcount=64" : "";
}

static nf_status build_options(const nf_opencl_device *device, nf_kernel id, char *options,
                               size_t capacity)
{
    const nf_kernel_info *kernel = &nf_kernels[id];
    cl_device_type type = 0;
    NF_TRY(nf_opencl_property(device->id, CL_DEVICE_TYPE, sizeof type, &type));
    (void)snprintf(
        options, capacity,
        "%s -w -DNF_NAME=%s -DNF_BODY=%s -DNF_VEC=%d -DNF_MODE=%u -DNF_STATISTIC=%u "
        "-DNF_BEFORE=%lluUL -DNF_AFTER=%lluUL -DNF_PTX=%u -DNF_COMPACT=%d -DNF_LAUNCH=%s "
        "-DNF_SUBGROUP_SIZE=%u%s%s%s%s",
        device->language, kernel->symbol, kernel->body_name, kernel->vector, kernel->mode,
        kernel->statistic, (unsigned long long)kernel->before, (unsigned long long)kernel->after,
        device->ptx, !(type & CL_DEVICE_TYPE_GPU), signature_of(id).type, device->subgroup_size,
        device->is_rusticl ? " -DNF_RUSTICL" : "", device->is_llvmpipe ? " -DNF_LLVMPIPE" : "",
        device->is_pocl ? " -DNF_POCL" : "", device->is_nvidia ? register_cap(kernel) : "");
    return NF_OK;
}

static nf_status fail_with_build_log(const nf_opencl_device *device, cl_program program,
                                     const char *symbol, cl_int result)
{
    size_t size = 0;
    (void)nf_opencl.clGetProgramBuildInfo(program, device->id, CL_PROGRAM_BUILD_LOG, 0, NULL,
                                          &size);
    char *log = calloc(size + 1, 1);
    if (log != NULL)
        (void)nf_opencl.clGetProgramBuildInfo(program, device->id, CL_PROGRAM_BUILD_LOG, size, log,
                                              NULL);
    nf_log("build log of %s:\n%s", symbol, log ? log : "");
    nf_set_error("building %s failed with OpenCL error %d: %s", symbol, result, log ? log : "");
    free(log);
    return NF_ERROR_DEVICE;
}

static nf_status compile(const nf_opencl_device *device, const nf_opencl_recipe *recipe,
                         cl_program *program)
{
    nf_log("building the OpenCL kernel %s", recipe->symbol);
    const char *source = recipe->source;
    cl_int result = CL_SUCCESS;
    *program = nf_opencl.clCreateProgramWithSource(device->context, 1, &source, NULL, &result);
    NF_TRY(nf_opencl_check(result, "creating a program"));
    result = nf_opencl.clBuildProgram(*program, 1, &device->id, recipe->options, NULL, NULL);
    if (result == CL_SUCCESS)
        return NF_OK;
    const nf_status status = fail_with_build_log(device, *program, recipe->symbol, result);
    (void)nf_opencl.clReleaseProgram(*program);
    return status;
}

static nf_status build_kernel(nf_opencl_device *device, nf_kernel kernel)
{
    const char *source = signature_of(kernel).source;
    const char *symbol = nf_kernels[kernel].symbol;
    char options[512];
    NF_TRY(build_options(device, kernel, options, sizeof options));
    const nf_opencl_recipe recipe = {symbol, source, options};

    /* Even with its own cache warm, rusticl takes some tenths of a second over the source. */
    cl_program program = device->is_rusticl ? nf_opencl_load_program(device, &recipe) : NULL;
    if (program == NULL) {
        NF_TRY(compile(device, &recipe, &program));
        if (device->is_rusticl)
            nf_opencl_save_program(device, &recipe, program);
    }
    cl_int result = CL_SUCCESS;
    device->kernels[kernel] = nf_opencl.clCreateKernel(program, symbol, &result);
    (void)nf_opencl.clReleaseProgram(program); /* the kernel keeps it */
    return nf_opencl_check(result, "creating a kernel");
}

static nf_status kernel_property(const nf_opencl_device *device, nf_kernel kernel,
                                 cl_kernel_work_group_info which, size_t size, void *value)
{
    return nf_opencl_check(nf_opencl.clGetKernelWorkGroupInfo(device->kernels[kernel], device->id,
                                                              which, size, value, NULL),
                           "describing a kernel");
}

static cl_ulong local_bytes_per_thread(nf_kernel kernel)
{
    if (nf_kernels[kernel].body == NF_BODY_few_rows)
        return (NF_FEW_ROWS * NF_STRIP + 1) * sizeof(float);
    return LOCAL_BYTES_PER_THREAD;
}

/* The largest power of two that the kernel, the device and its local memory allow. */
static nf_status find_block_size(nf_opencl_device *device, nf_kernel kernel)
{
    size_t limit = 0, item_limits[16] = {0};
    cl_ulong local = 0, reserved = 0;
    NF_TRY(kernel_property(device, kernel, CL_KERNEL_WORK_GROUP_SIZE, sizeof limit, &limit));
    NF_TRY(kernel_property(device, kernel, CL_KERNEL_LOCAL_MEM_SIZE, sizeof reserved, &reserved));
    NF_TRY(nf_opencl_property(device->id, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof item_limits,
                              item_limits));
    NF_TRY(nf_opencl_property(device->id, CL_DEVICE_LOCAL_MEM_SIZE, sizeof local, &local));
    for (unsigned threads = BLOCK_THREADS; threads >= MIN_THREADS; threads /= 2) {
        if (threads <= limit && threads <= item_limits[0] &&
            reserved + threads * local_bytes_per_thread(kernel) <= local) {
            atomic_store(&device->max_threads[kernel], threads);
            return NF_OK;
        }
    }
    return nf_fail(NF_ERROR_UNSUPPORTED, "the device can't run %s in work-groups of %d",
                   nf_kernels[kernel].symbol, MIN_THREADS);
}

static nf_status load_kernel(nf_gpu_device *gpu, nf_kernel kernel, nf_u32 *max_threads)
{
    nf_opencl_device *device = (nf_opencl_device *)gpu;
    nf_status status = NF_OK;
    /* llvmpipe takes minutes to build a compiled instance. With no threads, none is chosen. */
    const bool is_wanted = !device->is_llvmpipe || nf_kernels[kernel].before == 0;
    if (is_wanted && atomic_load(&device->max_threads[kernel]) == 0) {
        pthread_mutex_lock(&device->building);
        if (device->kernels[kernel] == NULL)
            status = build_kernel(device, kernel);
        if (status == NF_OK && atomic_load(&device->max_threads[kernel]) == 0)
            status = find_block_size(device, kernel);
        pthread_mutex_unlock(&device->building);
    }
    *max_threads = atomic_load(&device->max_threads[kernel]);
    return status;
}

static cl_int enqueue(nf_queue *queue, cl_kernel kernel, const nf_gpu_launch *launch)
{
    const signature takes = signature_of(launch->kernel);
    static void *const no_buffers[NF_BACK_TENSORS];
    void *const *buffers = nf_opencl_rehearses(queue) ? no_buffers : launch->buffers;
    cl_int result = CL_SUCCESS;
    for (cl_uint i = 0; i < takes.buffers && result == CL_SUCCESS; i++)
        result = nf_opencl.clSetKernelArg(kernel, i, sizeof(cl_mem), &buffers[i]);
    if (result == CL_SUCCESS)
        result = nf_opencl.clSetKernelArg(kernel, takes.buffers, takes.bytes, &launch->argument);
    if (result == CL_SUCCESS)
        result = nf_opencl.clSetKernelArg(kernel, takes.buffers + 1, launch->shared_bytes, NULL);
    cl_mem flag = nf_opencl_loop_flag(queue);
    if (result == CL_SUCCESS && flag != NULL)
        result = nf_opencl.clSetKernelArg(kernel, takes.buffers + 2, sizeof(cl_mem), &flag);
    if (result != CL_SUCCESS)
        return result;
    const size_t local = launch->threads, global = local * launch->blocks;
    return nf_opencl.clEnqueueNDRangeKernel(queue->native, kernel, 1, NULL, &global, &local, 0,
                                            NULL, nf_opencl_next_event(queue));
}

/* PoCL finishes compiling a kernel at its first launch of each shape, so only it has to rehearse.
 */
static nf_status launch_kernel(nf_queue *queue, const nf_gpu_launch *launch)
{
    nf_opencl_device *device = (nf_opencl_device *)queue->device;
    if (nf_opencl_rehearses(queue) && !device->is_pocl)
        return NF_OK;
    pthread_mutex_lock(&device->launching);
    const cl_int result = enqueue(queue, device->kernels[launch->kernel], launch);
    pthread_mutex_unlock(&device->launching);
    return nf_opencl_check(result, "launching a kernel");
}

const nf_gpu_driver nf_opencl_driver = {.load_kernel = load_kernel, .launch = launch_kernel};
