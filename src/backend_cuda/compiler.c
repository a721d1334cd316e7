#include "backend_cuda/compiler.h"

#include "backend_cuda/compile_queue.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* One compilation. It copies all that it needs, because it may outlive its device. */
typedef struct compilation {
    nf_compile_job job;
    nf_nvrtc_target target;
    nf_disk_cache cache;
    nf_cache_key key;

    void *cubin; /* NULL after a failure */
    char reason[NF_CUDA_REASON_BYTES];

    const char *text;
    char name[]; /* followed by the text */
} compilation;

/* Keeps the first line of this thread's error message. */
static void keep_reason(char reason[NF_CUDA_REASON_BYTES])
{
    const char *message = nf_last_error();
    (void)snprintf(reason, NF_CUDA_REASON_BYTES, "%.*s", (int)strcspn(message, "\n"), message);
}

static void run_compilation(nf_compile_job *job)
{
    compilation *c = (compilation *)job;
    size_t bytes = 0;
    if (nf_nvrtc_compile(&c->target, c->name, c->text, &c->cubin, &bytes) == NF_OK)
        nf_disk_cache_write(&c->cache, c->key, c->cubin, bytes);
    else
        keep_reason(c->reason);
}

static void free_compilation(nf_compile_job *job)
{
    free(((compilation *)job)->cubin);
    free(job);
}

static compilation *make_compilation(const nf_cuda_device *device, nf_cache_key key,
                                     const char *name, const char *text)
{
    const size_t name_bytes = strlen(name) + 1, text_bytes = strlen(text) + 1;
    compilation *c = calloc(1, sizeof *c + name_bytes + text_bytes);
    if (c == NULL)
        return NULL;
    c->job.run = run_compilation;
    c->job.destroy = free_compilation;
    c->target = device->compiler;
    c->cache = device->gpu.cache;
    c->key = key;
    memcpy(c->name, name, name_bytes);
    c->text = memcpy(c->name + name_bytes, text, text_bytes);
    (void)snprintf(c->reason, sizeof c->reason, "no thread could be started for the compiler");
    return c;
}

static nf_status load_cubin(const nf_cuda_device *device, nf_cuda_kernel *kernel, const char *name,
                            const void *cubin)
{
    nf_cuda_scope scope;
    CUmodule module = NULL;
    CUfunction function = NULL;
    NF_TRY(nf_cuda_enter(&device->gpu.base, &scope));
    CUresult result = nf_cuda.cuModuleLoadData(&module, cubin);
    if (result == CUDA_SUCCESS) {
        result = nf_cuda.cuModuleGetFunction(&function, module, name);
        if (result != CUDA_SUCCESS)
            (void)nf_cuda.cuModuleUnload(module);
    }
    NF_TRY(nf_cuda_leave(&scope, result, "loading a compiled kernel"));
    *kernel =
        (nf_cuda_kernel){.state = NF_CUDA_KERNEL_LOADED, .function = function, .module = module};
    return NF_OK;
}

/* An entry that the driver refuses counts as missing, and so is compiled again. */
static bool load_from_cache(const nf_cuda_device *device, nf_cuda_kernel *kernel, const char *name,
                            nf_cache_key key)
{
    size_t bytes = 0;
    void *cubin = nf_disk_cache_read(&device->gpu.cache, key, &bytes);
    const bool is_loaded = cubin != NULL && load_cubin(device, kernel, name, cubin) == NF_OK;
    free(cubin);
    kernel->is_from_cache = is_loaded;
    return is_loaded;
}

static nf_cuda_kernel_state fail(nf_cuda_kernel *kernel, const char *name)
{
    *kernel = (nf_cuda_kernel){.state = NF_CUDA_KERNEL_FAILED};
    keep_reason(kernel->reason);
    nf_log_line("%s is not compiled: %s", name, kernel->reason);
    return kernel->state;
}

nf_cuda_kernel_state nf_cuda_request_kernel(const nf_cuda_device *device, nf_cuda_kernel *kernel,
                                            const char *name, const char *text,
                                            nf_cuda_effort effort)
{
    if (kernel->state != NF_CUDA_KERNEL_ABSENT)
        return nf_cuda_poll_kernel(device, kernel, effort == NF_CUDA_WAIT);
    const nf_cache_key key = nf_nvrtc_cache_key(&device->compiler, name, text);
    if (load_from_cache(device, kernel, name, key) || effort == NF_CUDA_CACHE_ONLY)
        return kernel->state;

    compilation *c = make_compilation(device, key, name, text);
    if (c == NULL) {
        nf_set_error("no host memory to compile a kernel");
        return fail(kernel, name);
    }
    if (effort == NF_CUDA_IN_BACKGROUND && !nf_compile_job_submit(&c->job)) {
        free_compilation(&c->job);
        return kernel->state;
    }
    kernel->job = &c->job;
    kernel->state = NF_CUDA_KERNEL_QUEUED;
    return effort == NF_CUDA_WAIT ? nf_cuda_poll_kernel(device, kernel, true) : kernel->state;
}

nf_cuda_kernel_state nf_cuda_poll_kernel(const nf_cuda_device *device, nf_cuda_kernel *kernel,
                                         bool wait)
{
    if (kernel->state != NF_CUDA_KERNEL_QUEUED || !(wait || nf_compile_job_is_done(kernel->job)))
        return kernel->state;
    compilation *c = (compilation *)kernel->job;
    nf_compile_job_finish(&c->job);
    const nf_status status = c->cubin ? load_cubin(device, kernel, c->name, c->cubin)
                                      : nf_fail(NF_ERROR_UNAVAILABLE, "%s", c->reason);
    if (status != NF_OK)
        fail(kernel, c->name);
    nf_compile_job_release(&c->job);
    return kernel->state;
}

void nf_cuda_release_kernel(const nf_cuda_device *device, nf_cuda_kernel *kernel)
{
    nf_cuda_scope scope;
    if (kernel->job != NULL)
        nf_compile_job_release(kernel->job);
    if (kernel->module != NULL && nf_cuda_enter(&device->gpu.base, &scope) == NF_OK) {
        (void)nf_cuda.cuModuleUnload(kernel->module);
        (void)nf_cuda_leave(&scope, CUDA_SUCCESS, "unloading a compiled kernel");
    }
    *kernel = (nf_cuda_kernel){0};
}

nf_status nf_cuda_open_compiler(nf_cuda_device *device, const char *nvrtc_path)
{
    int major = 0, minor = 0, driver = 0;
    CUresult result = nf_cuda.cuDeviceGetAttribute(
        &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device->handle);
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                                              device->handle);
    if (result == CUDA_SUCCESS)
        result = nf_cuda.cuDriverGetVersion(&driver);
    NF_TRY(nf_cuda_check(result, "describing the device"));
    device->compiler =
        (nf_nvrtc_target){.architecture = 10 * major + minor, .driver_major = driver / 1000};
    (void)snprintf(device->compiler.search_path, sizeof device->compiler.search_path, "%s",
                   nvrtc_path ? nvrtc_path : "");
    nf_compile_queue_watch_exit();
    return NF_OK;
}

void nf_cuda_describe_compiler(const nf_device *device, nf_text *text)
{
    nf_nvrtc_describe(&((const nf_cuda_device *)device)->compiler, text);
}
