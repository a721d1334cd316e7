#include "backend_opencl/driver.h"

#include "gpu_common/library.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { MAX_PLATFORMS = 16, MAX_DEVICES = 64, NO_PLATFORMS = -1001 /* from the ICD loader */ };

nf_opencl_functions nf_opencl;

static cl_device_id found[MAX_DEVICES];
static int found_count;
static char failure[256]; /* empty if devices were found */

nf_status nf_opencl_check(cl_int result, const char *doing)
{
    if (result == CL_SUCCESS)
        return NF_OK;
    if (result == CL_MEM_OBJECT_ALLOCATION_FAILURE || result == CL_OUT_OF_HOST_MEMORY ||
        result == CL_INVALID_BUFFER_SIZE)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "%s failed: out of memory (OpenCL error %d)", doing,
                       result);
    return nf_fail(NF_ERROR_DEVICE, "%s failed with OpenCL error %d", doing, result);
}

nf_status nf_opencl_property(cl_device_id device, cl_device_info which, size_t size, void *value)
{
    return nf_opencl_check(nf_opencl.clGetDeviceInfo(device, which, size, value, NULL),
                           "describing the device");
}

void nf_opencl_text(cl_device_id device, cl_device_info which, char *text, size_t capacity)
{
    char whole[1024] = "";
    if (nf_opencl.clGetDeviceInfo(device, which, sizeof whole - 1, whole, NULL) != CL_SUCCESS)
        whole[0] = '\0';
    const size_t length = strnlen(whole, capacity - 1);
    memcpy(text, whole, length);
    text[length] = '\0';
}

static bool has_flag(cl_device_id device, cl_device_info which)
{
    cl_bool flag = CL_FALSE;
    return nf_opencl.clGetDeviceInfo(device, which, sizeof flag, &flag, NULL) == CL_SUCCESS && flag;
}

static bool is_usable(cl_device_id device)
{
    char version[sizeof "OpenCL 1.2"];
    nf_opencl_text(device, CL_DEVICE_VERSION, version, sizeof version);
    return strcmp(version, "OpenCL 1.2") >= 0 && has_flag(device, CL_DEVICE_AVAILABLE) &&
           has_flag(device, CL_DEVICE_COMPILER_AVAILABLE) &&
           has_flag(device, CL_DEVICE_ENDIAN_LITTLE);
}

/* A platform that fails has no devices; the others may still work. */
static void add_devices(cl_platform_id platform, bool gpus)
{
    cl_device_id devices[MAX_DEVICES];
    cl_uint count = 0;
    if (nf_opencl.clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, MAX_DEVICES, devices, &count) !=
        CL_SUCCESS)
        return;
    for (cl_uint i = 0; i < count && i < MAX_DEVICES && found_count < MAX_DEVICES; i++) {
        cl_device_type type = 0;
        if (nf_opencl_property(devices[i], CL_DEVICE_TYPE, sizeof type, &type) == NF_OK &&
            ((type & CL_DEVICE_TYPE_GPU) != 0) == gpus && is_usable(devices[i]))
            found[found_count++] = devices[i];
    }
}

static nf_status find_devices(void)
{
#define NF_SYMBOL(name) {#name, offsetof(nf_opencl_functions, name)},
    static const nf_symbol symbols[] = {NF_OPENCL_FUNCTIONS(NF_SYMBOL)};
    NF_TRY(
        nf_open_library("libOpenCL.so.1", symbols, sizeof symbols / sizeof *symbols, &nf_opencl));

    cl_platform_id platforms[MAX_PLATFORMS];
    cl_uint count = 0;
    const cl_int result = nf_opencl.clGetPlatformIDs(MAX_PLATFORMS, platforms, &count);
    if (result == NO_PLATFORMS || (result == CL_SUCCESS && count == 0))
        return nf_fail(NF_ERROR_UNAVAILABLE, "the OpenCL loader found no platform");
    NF_TRY(nf_opencl_check(result, "listing the platforms"));
    for (int gpus = 1; gpus >= 0; gpus--) {
        for (cl_uint i = 0; i < count && i < MAX_PLATFORMS; i++)
            add_devices(platforms[i], gpus);
    }
    return found_count > 0 ? NF_OK
                           : nf_fail(NF_ERROR_UNAVAILABLE,
                                     "no platform has an OpenCL 1.2 device with a compiler");
}

static void find_once(void)
{
    if (find_devices() != NF_OK)
        (void)snprintf(failure, sizeof failure, "%s", nf_last_error());
}

nf_status nf_opencl_devices(const cl_device_id **devices, int *count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_once);
    *devices = found;
    *count = found_count;
    return failure[0] ? nf_fail(NF_ERROR_UNAVAILABLE, "%s", failure) : NF_OK;
}
