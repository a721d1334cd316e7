/* Programs' binaries in the disk cache. */
#include "backend_opencl/device.h"

#include <stdlib.h>

static nf_cache_key key_of(const nf_opencl_device *device, const nf_opencl_recipe *recipe)
{
    const nf_device_info *info = &device->gpu.base.info;
    char driver[256];
    nf_opencl_text(device->id, CL_DRIVER_VERSION, driver, sizeof driver);
    const char *const parts[] = {info->name,     info->features,  driver,
                                 recipe->symbol, recipe->options, recipe->source};
    return nf_cache_key_of(parts, sizeof parts / sizeof *parts);
}

cl_program nf_opencl_load_program(const nf_opencl_device *device, const nf_opencl_recipe *recipe)
{
    size_t bytes = 0;
    unsigned char *binary = nf_disk_cache_read(&device->gpu.cache, key_of(device, recipe), &bytes);
    if (binary == NULL)
        return NULL;
    cl_program program = nf_opencl.clCreateProgramWithBinary(
        device->context, 1, &device->id, &bytes, (const unsigned char **)&binary, NULL, NULL);
    free(binary);
    if (program == NULL || nf_opencl.clBuildProgram(program, 1, &device->id, recipe->options, NULL,
                                                    NULL) == CL_SUCCESS)
        return program;
    (void)nf_opencl.clReleaseProgram(program);
    return NULL;
}

/* A program in a caller's context may have other devices, and is then not saved. */
void nf_opencl_save_program(const nf_opencl_device *device, const nf_opencl_recipe *recipe,
                            cl_program program)
{
    size_t bytes = 0;
    if (device->gpu.cache.folder[0] == '\0' ||
        nf_opencl.clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof bytes, &bytes, NULL) !=
            CL_SUCCESS ||
        bytes == 0)
        return;
    unsigned char *binary = calloc(bytes, 1);
    if (binary != NULL && nf_opencl.clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary,
                                                     &binary, NULL) == CL_SUCCESS)
        nf_disk_cache_write(&device->gpu.cache, key_of(device, recipe), binary, bytes);
    free(binary);
}
