/* Building each kernel from the embedded source at its first use, and launching it. */
#include "backend_opencl/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each program's files, up to a NULL. */
extern const char *const nf_opencl_source[], *const nf_opencl_product_source[],
                                                 *const nf_opencl_backward_source[];

enum {
    /* One size serves every launch: all GPUs run it well, and PoCL compiles again for each size. */
    BLOCK_THREADS = 256,
    /* The local memory that columns of 8 take for each thread. Only few_rows takes more. */
    LOCAL_BYTES_PER_THREAD = 8 * sizeof(nf_stats),
    /* The short kernel's widest team. */
    MIN_THREADS = 16,
};

/* What a kernel is built from, and the type of its struct. */
typedef struct signature {
    const char *const *source, *type;
} signature;

static signature signature_of(nf_body body)
{
    if (body == NF_BODY_merge_sums)
        return (signature){nf_opencl_backward_source, "nf_merge_launch"};
    if (body == NF_BODY_backward)
        return (signature){nf_opencl_backward_source, "nf_back_launch"};
    if (nf_is_product_body(body))
        return (signature){nf_opencl_product_source, "nf_product_launch"};
    return (signature){nf_opencl_source, "nf_launch"};
}

/* NVIDIA needs telling how many blocks are to share a multiprocessor's registers. */
static const char *register_cap(const nf_key *key)
{
    if (key->body == NF_BODY_big_tiles || key->body == NF_BODY_backward)
        return " -cl-nv-maxrregcount=128";
    for (int i = 0; i < key->count; i++) {
        if (NF_CODE_ACCESS(key->codes[i]) == NF_ACCESS_SLOT)
            return " -cl-nv-maxrregcount=128";
    }
    const bool is_rows = key->body == NF_BODY_long_rows || key->body == NF_BODY_row_parts;
    return is_rows && key->codes[0] != 0 ? " -cl-nv-maxrregcount=64" : "";
}

static nf_status build_options(const nf_opencl_device *device, const char *name, const nf_key *key,
                               char *options, size_t capacity)
{
    cl_device_type type = 0;
    NF_TRY(nf_opencl_property(device->id, CL_DEVICE_TYPE, sizeof type, &type));
    (void)snprintf(
        options, capacity,
        "%s -w -DNF_NAME=%s -DNF_BODY=%s -DNF_VEC=%d -DNF_MODE=%d -DNF_STATISTIC=%d "
        "-DNF_STEPS_BEFORE=%d -DNF_CODE_COUNT=%d -DNF_PTX=%u -DNF_COMPACT=%d -DNF_LAUNCH=%s "
        "-DNF_SMALL=%d -DNF_SUBGROUP_SIZE=%u%s%s%s%s",
        device->language, name, nf_body_name(key->body), key->vector, key->mode, key->statistic,
        key->steps_before, key->count, device->ptx, !(type & CL_DEVICE_TYPE_GPU),
        signature_of(key->body).type, device->gpu.base.takes_small_passes, device->subgroup_size,
        device->is_rusticl ? " -DNF_RUSTICL" : "", device->is_llvmpipe ? " -DNF_LLVMPIPE" : "",
        device->is_pocl ? " -DNF_POCL" : "", device->is_nvidia ? register_cap(key) : "");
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
    nf_log_line("build log of %s:\n%s", symbol, log ? log : "");
    nf_set_error("building %s failed with OpenCL error %d: %s", symbol, result, log ? log : "");
    free(log);
    return NF_ERROR_DEVICE;
}

typedef struct build {
    cl_program program;
    cl_device_id device;
    const char *options;
    cl_int result;
} build;

static void *run_build(void *argument)
{
    build *b = argument;
    b->result = nf_opencl.clBuildProgram(b->program, 1, &b->device, b->options, NULL, NULL);
    return NULL;
}

/* A driver's compiler recurses deeply, and the caller's thread may have a small stack. So it gets
 * a thread of its own, if one can be started. */
static cl_int build_on_a_large_stack(build b)
{
    enum { STACK_BYTES = 8 << 20 };
    pthread_attr_t attributes;
    pthread_t thread;
    bool started = false;
    if (pthread_attr_init(&attributes) == 0) {
        started = pthread_attr_setstacksize(&attributes, STACK_BYTES) == 0 &&
                  pthread_create(&thread, &attributes, run_build, &b) == 0;
        pthread_attr_destroy(&attributes);
    }
    if (started)
        pthread_join(thread, NULL);
    else
        run_build(&b);
    return b.result;
}

static nf_status compile(const nf_opencl_device *device, const nf_opencl_recipe *recipe,
                         cl_program *program)
{
    nf_log_line("building the OpenCL kernel %s", recipe->symbol);
    const char *source = recipe->source;
    cl_int result = CL_SUCCESS;
    *program = nf_opencl.clCreateProgramWithSource(device->context, 1, &source, NULL, &result);
    NF_TRY(nf_opencl_check(result, "creating a program"));
    result = build_on_a_large_stack((build){*program, device->id, recipe->options, CL_SUCCESS});
    if (result == CL_SUCCESS)
        return NF_OK;
    const nf_status status = fail_with_build_log(device, *program, recipe->symbol, result);
    (void)nf_opencl.clReleaseProgram(*program);
    return status;
}

/* The body's source after definitions of its buffers and the key's codes, which the caller frees;
 * or NULL. */
static char *source_of(const nf_opencl_device *device, const nf_key *key)
{
    const char *const *files = signature_of(key->body).source;
    nf_text text = {.capacity = 2 * (size_t)NF_KEY_TEXT_BYTES};
    for (int i = 0; files[i]; i++)
        text.capacity += strlen(files[i]);
    text.data = malloc(text.capacity);
    if (text.data == NULL)
        return NULL;
    nf_text_append(&text, "#define NF_TRAITS 0x%x\n#define NF_EACH_BUFFER(X)", key->traits);
    for (cl_uint i = 0; i < nf_opencl_buffer_count(device, key->body); i++)
        nf_text_append(&text, " X(%u)", i);
    nf_text_append(&text, "\n#define NF_KEY(i) (");
    for (int i = 0; i < key->count; i++)
        nf_text_append(&text, "(i) == %d ? 0x%xu : ", i, key->codes[i]);
    nf_text_append(&text, "0u)\n");
    for (int i = 0; files[i]; i++)
        nf_text_append(&text, "%s", files[i]);
    return text.data;
}

static nf_status build_program(const nf_opencl_device *device, const nf_opencl_recipe *recipe,
                               cl_program *program)
{
    /* Even with its own cache warm, rusticl takes some tenths of a second over the source. */
    *program = device->is_rusticl ? nf_opencl_load_program(device, recipe) : NULL;
    if (*program != NULL)
        return NF_OK;
    NF_TRY(compile(device, recipe, program));
    if (device->is_rusticl)
        nf_opencl_save_program(device, recipe, *program);
    return NF_OK;
}

static nf_status build_kernel(const nf_opencl_device *device, const char *name, const nf_key *key,
                              cl_kernel *kernel)
{
    char options[512];
    NF_TRY(build_options(device, name, key, options, sizeof options));
    char *source = source_of(device, key);
    if (source == NULL)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for a kernel's source");
    cl_program program = NULL;
    const nf_status status =
        build_program(device, &(nf_opencl_recipe){name, source, options}, &program);
    free(source);
    NF_TRY(status);
    cl_int result = CL_SUCCESS;
    *kernel = nf_opencl.clCreateKernel(program, name, &result);
    (void)nf_opencl.clReleaseProgram(program); /* the kernel keeps it */
    return nf_opencl_check(result, "creating a kernel");
}

static nf_status kernel_property(const nf_opencl_device *device, cl_kernel kernel,
                                 cl_kernel_work_group_info which, size_t size, void *value)
{
    return nf_opencl_check(
        nf_opencl.clGetKernelWorkGroupInfo(kernel, device->id, which, size, value, NULL),
        "describing a kernel");
}

static cl_ulong local_bytes_per_thread(nf_body body)
{
    if (body == NF_BODY_few_rows)
        return (NF_FEW_ROWS * NF_STRIP + 1) * sizeof(float);
    return LOCAL_BYTES_PER_THREAD;
}

/* The largest power of two that the kernel, the device and its local memory allow. Without a
 * kernel, only the last two count. */
static nf_status find_block_size(const nf_opencl_device *device, const char *name, nf_body body,
                                 cl_kernel kernel, nf_u32 *max_threads)
{
    size_t limit = 0, item_limits[16] = {0};
    cl_ulong local = 0, reserved = 0;
    if (kernel != NULL) {
        NF_TRY(kernel_property(device, kernel, CL_KERNEL_WORK_GROUP_SIZE, sizeof limit, &limit));
        NF_TRY(
            kernel_property(device, kernel, CL_KERNEL_LOCAL_MEM_SIZE, sizeof reserved, &reserved));
    } else {
        NF_TRY(nf_opencl_property(device->id, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof limit, &limit));
    }
    NF_TRY(nf_opencl_property(device->id, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof item_limits,
                              item_limits));
    NF_TRY(nf_opencl_property(device->id, CL_DEVICE_LOCAL_MEM_SIZE, sizeof local, &local));
    for (unsigned threads = BLOCK_THREADS; threads >= MIN_THREADS; threads /= 2) {
        if (threads <= limit && threads <= item_limits[0] &&
            reserved + threads * local_bytes_per_thread(body) <= local) {
            *max_threads = threads;
            return NF_OK;
        }
    }
    return nf_fail(NF_ERROR_UNSUPPORTED, "the device can't run %s in work-groups of %d", name,
                   MIN_THREADS);
}

/* To the source, a general kernel is one whose key has the single code 0. */
static nf_status build_general(nf_opencl_device *device, nf_kernel kernel)
{
    const nf_kernel_info *info = &nf_kernels[kernel];
    const nf_key key = {.body = (unsigned char)info->body,
                        .vector = (unsigned char)info->vector,
                        .mode = (unsigned char)info->mode,
                        .count = 1};
    cl_kernel built = NULL;
    if (device->kernels[kernel] != NULL)
        return NF_OK;
    NF_TRY(build_kernel(device, info->symbol, &key, &built));
    device->kernels[kernel] = built;
    return NF_OK;
}

/* An interpreter takes ten times as long to build as a key's kernel. These two drivers run any
 * kernel in blocks of BLOCK_THREADS, so there it is not needed to plan a launch. */
static bool can_put_off(const nf_opencl_device *device, nf_kernel kernel)
{
    return nf_is_interpreter_body(nf_kernels[kernel].body) &&
           (device->is_nvidia || (device->is_pocl && !device->gpu.base.info.is_gpu));
}

static nf_status measure_general(nf_opencl_device *device, nf_kernel kernel)
{
    const nf_kernel_info *info = &nf_kernels[kernel];
    nf_u32 max_threads = 0;
    if (!can_put_off(device, kernel))
        NF_TRY(build_general(device, kernel));
    NF_TRY(
        find_block_size(device, info->symbol, info->body, device->kernels[kernel], &max_threads));
    atomic_store(&device->max_threads[kernel], max_threads);
    return NF_OK;
}

static nf_status load_kernel(nf_gpu_device *gpu, nf_kernel kernel, nf_u32 *max_threads)
{
    nf_opencl_device *device = (nf_opencl_device *)gpu;
    nf_status status = NF_OK;
    if (atomic_load(&device->max_threads[kernel]) == 0) {
        pthread_mutex_lock(&device->building);
        if (atomic_load(&device->max_threads[kernel]) == 0)
            status = measure_general(device, kernel);
        pthread_mutex_unlock(&device->building);
    }
    *max_threads = atomic_load(&device->max_threads[kernel]);
    return status;
}

static nf_status load_interpreter(nf_gpu_device *gpu, nf_kernel kernel)
{
    nf_opencl_device *device = (nf_opencl_device *)gpu;
    if (device->kernels[kernel] != NULL)
        return NF_OK;
    pthread_mutex_lock(&device->building);
    const nf_status status = build_general(device, kernel);
    pthread_mutex_unlock(&device->building);
    return status;
}

static nf_status build_keyed(const nf_opencl_device *device, nf_keyed_kernel *keyed)
{
    if (device->is_llvmpipe)
        return nf_fail(NF_ERROR_UNSUPPORTED, "llvmpipe would take minutes to compile it");
    cl_kernel kernel = NULL;
    NF_TRY(build_kernel(device, keyed->name, &keyed->key, &kernel));
    keyed->function = kernel;
    return find_block_size(device, keyed->name, keyed->key.body, kernel, &keyed->max_threads);
}

static nf_kernel_state compile_keyed(nf_gpu_device *gpu, nf_keyed_kernel *keyed, nf_effort effort)
{
    nf_opencl_device *device = (nf_opencl_device *)gpu;
    (void)effort; /* without find_compiler it is always to wait */
    pthread_mutex_lock(&device->building);
    const nf_status status = build_keyed(device, keyed);
    pthread_mutex_unlock(&device->building);
    if (status == NF_OK)
        return NF_KERNEL_READY;
    const char *message = nf_last_error();
    (void)snprintf(keyed->reason, sizeof keyed->reason, "%.*s", (int)strcspn(message, "\n"),
                   message);
    return NF_KERNEL_FAILED;
}

static void release_keyed(nf_gpu_device *gpu, nf_keyed_kernel *keyed)
{
    (void)gpu;
    if (keyed->function != NULL)
        (void)nf_opencl.clReleaseKernel(keyed->function);
}

static cl_int enqueue(nf_queue *queue, cl_kernel kernel, const nf_gpu_launch *launch)
{
    const nf_opencl_device *device = (const nf_opencl_device *)queue->device;
    const cl_uint count = nf_opencl_buffer_count(device, nf_kernels[launch->kernel].body);
    nf_opencl_arguments arguments;
    nf_opencl_arguments_of(device, launch, &arguments);
    if (nf_opencl_rehearses(queue))
        memset(arguments.buffers, 0, sizeof arguments.buffers);
    cl_int result = CL_SUCCESS;
    for (cl_uint i = 0; i < count && result == CL_SUCCESS; i++)
        result = nf_opencl.clSetKernelArg(kernel, i, sizeof(cl_mem), &arguments.buffers[i]);
    if (result == CL_SUCCESS)
        result = nf_opencl.clSetKernelArg(kernel, count, arguments.bytes, arguments.data);
    if (result == CL_SUCCESS)
        result = nf_opencl.clSetKernelArg(kernel, count + 1, launch->shared_bytes, NULL);
    cl_mem flag = nf_opencl_loop_flag(queue);
    if (result == CL_SUCCESS && flag != NULL)
        result = nf_opencl.clSetKernelArg(kernel, count + 2, sizeof(cl_mem), &flag);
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
    cl_kernel kernel = launch->keyed ? launch->keyed->function : device->kernels[launch->kernel];
    pthread_mutex_lock(&device->launching);
    const cl_int result = enqueue(queue, kernel, launch);
    pthread_mutex_unlock(&device->launching);
    return nf_opencl_check(result, "launching a kernel");
}

const nf_gpu_driver nf_opencl_driver = {.load_kernel = load_kernel,
                                        .load_interpreter = load_interpreter,
                                        .compile = compile_keyed,
                                        .release_keyed = release_keyed,
                                        .launch = launch_kernel};
