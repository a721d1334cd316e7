#include "backend_opencl/driver.h"

#include "gpu/library.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PLATFORMS = 16, MAX_DEVICES = 64, MAX_TEXT = 1024 };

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
    char whole[MAX_TEXT] = "";
    if (nf_opencl.clGetDeviceInfo(device, which, sizeof whole - 1, whole, NULL) != CL_SUCCESS)
        whole[0] = '\0';
    const size_t length = strnlen(whole, capacity - 1);
    memcpy(text, whole, length);
    text[length] = '\0';
}

nf_status nf_opencl_has_extension(cl_device_id device, const char *name, bool *present)
{
    size_t size = 0;
    NF_TRY(nf_opencl_check(nf_opencl.clGetDeviceInfo(device, CL_DEVICE_EXTENSIONS, 0, NULL, &size),
                           "listing the device's extensions"));
    char *names = calloc(size + 1, 1);
    if (names == NULL)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for the device's extensions");
    const nf_status status = nf_opencl_property(device, CL_DEVICE_EXTENSIONS, size, names);
    *present = false;
    for (const char *at = names; *at; at += strspn(at, " ")) {
        const size_t length = strcspn(at, " ");
        *present = *present || (length == strlen(name) && memcmp(at, name, length) == 0);
        at += length;
    }
    free(names);
    return status;
}

/* Adds the device if it is usable, and of the kind that is wanted. */
static nf_status add_device(cl_device_id device, bool gpus)
{
    static const cl_device_info needs[] = {CL_DEVICE_AVAILABLE, CL_DEVICE_COMPILER_AVAILABLE,
                                           CL_DEVICE_ENDIAN_LITTLE};
    cl_device_type type = 0;
    char version[MAX_TEXT] = "";
    NF_TRY(nf_opencl_property(device, CL_DEVICE_TYPE, sizeof type, &type));
    NF_TRY(nf_opencl_property(device, CL_DEVICE_VERSION, sizeof version - 1, version));
    cl_bool suits =
        ((type & CL_DEVICE_TYPE_GPU) != 0) == gpus && strcmp(version, "OpenCL 1.2") >= 0;
    for (size_t i = 0; i < sizeof needs / sizeof *needs && suits; i++)
        NF_TRY(nf_opencl_property(device, needs[i], sizeof suits, &suits));
    if (suits && found_count < MAX_DEVICES)
        found[found_count++] = device;
    return NF_OK;
}

/* A platform or a device that fails is left out, since the others may still work. Gives whether
 * none did. */
static bool add_devices(cl_platform_id platform, bool gpus)
{
    cl_device_id devices[MAX_DEVICES];
    cl_uint count = 0;
    const cl_int result =
        nf_opencl.clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, MAX_DEVICES, devices, &count);
    if (result == CL_DEVICE_NOT_FOUND)
        return true;
    if (nf_opencl_check(result, "listing a platform's devices") != NF_OK)
        return false;
    bool answered = true;
    for (cl_uint i = 0; i < count && i < MAX_DEVICES; i++)
        answered = add_device(devices[i], gpus) == NF_OK && answered;
    return answered;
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
    if (result == CL_PLATFORM_NOT_FOUND_KHR || (result == CL_SUCCESS && count == 0))
        return nf_fail(NF_ERROR_UNAVAILABLE, "the OpenCL loader found no platform");
    NF_TRY(nf_opencl_check(result, "listing the platforms"));
    bool answered = true;
    for (int gpus = 1; gpus >= 0; gpus--) {
        for (cl_uint i = 0; i < count && i < MAX_PLATFORMS; i++)
            answered = add_devices(platforms[i], gpus) && answered;
    }
    if (found_count > 0)
        return NF_OK;
    return nf_fail(NF_ERROR_UNAVAILABLE, "%s",
                   answered ? "no platform has an OpenCL 1.2 device with a compiler"
                            : nf_last_error());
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
