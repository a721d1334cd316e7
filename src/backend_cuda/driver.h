/* The CUDA driver, opened at run time. */
#ifndef NF_BACKEND_CUDA_DRIVER_H
#define NF_BACKEND_CUDA_DRIVER_H

#include "core/runtime/message.h"

#include <cuda.h>

/* Versioned names are spelled out: they are what the library exports. */
/* clang-format off */
#define NF_CUDA_FUNCTIONS(X) \
    X(cuInit) \
    X(cuDriverGetVersion) \
    X(cuGetErrorString) \
    X(cuDeviceGetCount) \
    X(cuDeviceGet) \
    X(cuDeviceGetName) \
    X(cuDeviceGetAttribute) \
    X(cuDeviceTotalMem_v2) \
    X(cuDevicePrimaryCtxRetain) \
    X(cuDevicePrimaryCtxRelease_v2) \
    X(cuCtxGetCurrent) \
    X(cuCtxGetDevice) \
    X(cuCtxPushCurrent_v2) \
    X(cuCtxPopCurrent_v2) \
    X(cuMemAlloc_v2) \
    X(cuMemFree_v2) \
    X(cuPointerGetAttributes) \
    X(cuMemcpyHtoDAsync_v2) \
    X(cuMemcpyDtoHAsync_v2) \
    X(cuMemcpyDtoDAsync_v2) \
    X(cuStreamCreate) \
    X(cuStreamDestroy_v2) \
    X(cuStreamGetCtx) \
    X(cuStreamSynchronize) \
    X(cuStreamIsCapturing) \
    X(cuStreamWaitEvent) \
    X(cuThreadExchangeStreamCaptureMode) \
    X(cuEventCreate) \
    X(cuEventDestroy_v2) \
    X(cuEventRecord) \
    X(cuEventSynchronize) \
    X(cuEventElapsedTime) \
    X(cuModuleLoadData) \
    X(cuModuleUnload) \
    X(cuModuleGetFunction) \
    X(cuFuncGetAttribute) \
    X(cuFuncSetAttribute) \
    X(cuOccupancyMaxActiveBlocksPerMultiprocessor) \
    X(cuOccupancyMaxPotentialClusterSize) \
    X(cuTensorMapEncodeTiled) \
    X(cuLaunchKernelEx)
/* clang-format on */

/* CUDA 13's header points this name at a newer entry, which older drivers lack. */
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end);

struct CUgreenCtx_st;

typedef struct nf_cuda_functions {
#define NF_POINTER(name) __typeof__(name) *(name);
    NF_CUDA_FUNCTIONS(NF_POINTER)
#undef NF_POINTER
    /* NULL before CUDA 12.4, which brought green contexts. */
    CUresult (*cuStreamGetGreenCtx)(CUstream stream, struct CUgreenCtx_st **green);
} nf_cuda_functions;

/* Valid once nf_cuda_load has succeeded. */
extern nf_cuda_functions nf_cuda;

/* Opens and initializes the driver, once; every call repeats the outcome. */
nf_status nf_cuda_load(void);

/* The status for a driver call's result, with a message that says what was being done. */
nf_status nf_cuda_check(CUresult result, const char *doing);

#endif
