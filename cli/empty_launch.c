/* It goes to the driver on its own, so the library holds no kernel for a benchmark's sake. */
#include "empty_launch.h"

#include "core/runtime/message.h"
#include "core/runtime/platform.h"

static const char source[] = ".version 6.3\n.target sm_75\n.address_size 64\n"
                             ".visible .entry empty() { ret; }\n";

static struct {
    int (*retain_context)(void **context, int device);
    int (*set_context)(void *context);
    int (*load_module)(void **module, const void *image);
    int (*get_function)(void **function, void *module, const char *name);
    int (*launch)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                  unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                  void *stream, void **arguments, void **extra);
    void *kernel;
} driver;

static nf_status check(int result)
{
    return result ? nf_fail(NF_ERROR_DEVICE, "the empty kernel met CUDA error %d", result) : NF_OK;
}

static nf_status find(void *library, const char *name, void *function)
{
    *(void **)function = nf_library_symbol(library, name);
    return *(void **)function ? NF_OK : nf_fail(NF_ERROR_UNAVAILABLE, "the driver lacks %s", name);
}

nf_status empty_launch_load(int device)
{
    void *library = nf_library_open("libcuda.so.1"), *context, *module;
    if (!library)
        return nf_fail(NF_ERROR_UNAVAILABLE, "%s", nf_library_error());
    NF_TRY(find(library, "cuDevicePrimaryCtxRetain", &driver.retain_context));
    NF_TRY(find(library, "cuCtxSetCurrent", &driver.set_context));
    NF_TRY(find(library, "cuModuleLoadData", &driver.load_module));
    NF_TRY(find(library, "cuModuleGetFunction", &driver.get_function));
    NF_TRY(find(library, "cuLaunchKernel", &driver.launch));
    NF_TRY(check(driver.retain_context(&context, device)));
    NF_TRY(check(driver.set_context(context)));
    NF_TRY(check(driver.load_module(&module, source)));
    return check(driver.get_function(&driver.kernel, module, "empty"));
}

nf_status empty_launch(nf_stream *stream)
{
    void *native = nf_stream_native(stream);
    return check(driver.launch(driver.kernel, 1, 1, 1, 1, 1, 1, 0, native, NULL, NULL));
}
