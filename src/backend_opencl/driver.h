/* The OpenCL ICD loader, opened at run time, and the devices that it finds. */
#ifndef NF_BACKEND_OPENCL_DRIVER_H
#define NF_BACKEND_OPENCL_DRIVER_H

#include "core/runtime/message.h"

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <CL/cl_ext.h>

/* clang-format off */
#define NF_OPENCL_FUNCTIONS(X) \
    X(clGetPlatformIDs) \
    X(clGetPlatformInfo) \
    X(clGetDeviceIDs) \
    X(clGetDeviceInfo) \
    X(clCreateContext) \
    X(clRetainContext) \
    X(clReleaseContext) \
    X(clCreateCommandQueue) \
    X(clRetainCommandQueue) \
    X(clReleaseCommandQueue) \
    X(clGetCommandQueueInfo) \
    X(clCreateBuffer) \
    X(clReleaseMemObject) \
    X(clGetMemObjectInfo) \
    X(clEnqueueWriteBuffer) \
    X(clEnqueueReadBuffer) \
    X(clEnqueueCopyBuffer) \
    X(clEnqueueFillBuffer) \
    X(clFinish) \
    X(clCreateProgramWithSource) \
    X(clCreateProgramWithBinary) \
    X(clBuildProgram) \
    X(clGetProgramInfo) \
    X(clGetProgramBuildInfo) \
    X(clReleaseProgram) \
    X(clCreateKernel) \
    X(clReleaseKernel) \
    X(clGetKernelWorkGroupInfo) \
    X(clSetKernelArg) \
    X(clEnqueueNDRangeKernel) \
    X(clGetEventProfilingInfo) \
    X(clReleaseEvent)
/* clang-format on */

typedef struct nf_opencl_functions {
#define NF_POINTER(name) __typeof__(name) *(name);
    NF_OPENCL_FUNCTIONS(NF_POINTER)
#undef NF_POINTER
} nf_opencl_functions;

/* Valid once nf_opencl_devices has succeeded. */
extern nf_opencl_functions nf_opencl;

/* The usable devices of all platforms, GPUs first; it fails if there are none. They are looked for
 * once, and every call repeats the outcome. */
nf_status nf_opencl_devices(const cl_device_id **devices, int *count);

/* The status for a driver call's result, with a message that says what was being done. */
nf_status nf_opencl_check(cl_int result, const char *doing);

/* A property of fixed size. */
nf_status nf_opencl_property(cl_device_id device, cl_device_info which, size_t size, void *value);

/* A text property, cut to fit; empty if it can't be read. */
void nf_opencl_text(cl_device_id device, cl_device_info which, char *text, size_t capacity);

nf_status nf_opencl_has_extension(cl_device_id device, const char *name, bool *present);

#endif
