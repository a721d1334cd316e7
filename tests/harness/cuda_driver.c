#include "harness/cuda_driver.h"

struct cuda_driver driver;

void *driver_function(const char *name)
{
    static void *library;
    if (!library)
        library = nf_library_open("libcuda.so.1");
    require(library);
    void *function = nf_library_symbol(library, name);
    if (!function)
        end_skipped("the driver is too old for this test");
    return function;
}

#define LOAD(name, suffix, parameters) *(void **)&driver.name = driver_function(#name suffix);

int open_driver(void)
{
    DRIVER_FUNCTIONS(LOAD)
    int device;
    require(driver.cuDeviceGet(&device, target.device.index) == 0);
    return device;
}

side_stream open_side_stream(nf_context *context)
{
    side_stream side = {.device = open_driver()};
    void *primary;
    require(driver.cuDevicePrimaryCtxRetain(&primary, side.device) == 0 &&
            driver.cuCtxSetCurrent(primary) == 0);
    require(driver.cuStreamCreate(&side.native, STREAM_NON_BLOCKING) == 0);
    assert_ok(nf_stream_wrap(context, side.native, &side.wrapped));
    return side;
}

void close_side_stream(side_stream side)
{
    nf_stream_destroy(side.wrapped);
    require(driver.cuStreamDestroy(side.native) == 0 && driver.cuCtxSetCurrent(NULL) == 0);
    require(driver.cuDevicePrimaryCtxRelease(side.device) == 0);
}

nf_status capture(side_stream side, const trial *t, const nf_run_options *options, void **graph)
{
    require(driver.cuStreamBeginCapture(side.native, CAPTURE_MODE_GLOBAL) == 0);
    nf_status status = trial_call(t, options);
    require(driver.cuStreamEndCapture(side.native, graph) == 0);
    return status;
}
