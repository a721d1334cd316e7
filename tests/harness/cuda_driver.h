/* The CUDA driver, for tests that use it beside the library. It needs no toolkit. */
#ifndef NF_TESTS_CUDA_DRIVER_H
#define NF_TESTS_CUDA_DRIVER_H

#include "harness/trial.h"

/* As X(name, exported suffix, parameters). Handles are plain pointers, and 0 is success. */
#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuDeviceGet, "", (int *device, int index))                                                   \
    X(cuDevicePrimaryCtxRetain, "", (void **context, int device))                                  \
    X(cuDevicePrimaryCtxRelease, "_v2", (int device))                                              \
    X(cuCtxCreate, "_v2", (void **context, unsigned flags, int device))                            \
    X(cuCtxDestroy, "_v2", (void *context))                                                        \
    X(cuCtxGetCurrent, "", (void **context))                                                       \
    X(cuCtxSetCurrent, "", (void *context))                                                        \
    X(cuStreamCreate, "", (void **stream, unsigned flags))                                         \
    X(cuStreamDestroy, "_v2", (void *stream))                                                      \
    X(cuModuleLoadData, "", (void **module, const void *image))                                    \
    X(cuModuleUnload, "", (void *module))                                                          \
    X(cuModuleGetFunction, "", (void **function, void *module, const char *name))                  \
    X(cuLaunchKernel, "",                                                                          \
      (void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,        \
       unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,  \
       void **extra))                                                                              \
    X(cuMemsetD32Async, "", (void *memory, unsigned value, size_t count, void *stream))            \
    X(cuStreamBeginCapture, "_v2", (void *stream, int mode))                                       \
    X(cuStreamEndCapture, "", (void *stream, void **graph))                                        \
    X(cuGraphInstantiateWithFlags, "", (void **instance, void *graph, unsigned long long flags))   \
    X(cuGraphLaunch, "", (void *instance, void *stream))                                           \
    X(cuGraphExecDestroy, "", (void *instance))                                                    \
    X(cuGraphDestroy, "", (void *graph))

/* The strictest mode: an allocation or a wait anywhere in the process breaks the capture. */
enum { CAPTURE_MODE_GLOBAL = 0, STREAM_NON_BLOCKING = 1 };

/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are declarators */
#define DECLARE_DRIVER_FUNCTION(name, suffix, parameters) int(*name) parameters;
extern struct cuda_driver {
    DRIVER_FUNCTIONS(DECLARE_DRIVER_FUNCTION)
} driver;

/* Fills in `driver`, and gives the target's CUdevice. */
int open_driver(void);

/* A function that only later drivers have. Without it the test is skipped. */
void *driver_function(const char *name);

/* A stream of the test's own in the primary context, which is current until it is closed. */
typedef struct side_stream {
    int device;
    void *native;
    nf_stream *wrapped;
} side_stream;

side_stream open_side_stream(nf_context *context);
void close_side_stream(side_stream side);

/* Captures the trial's call on the stream. */
nf_status capture(side_stream side, const trial *t, const nf_run_options *options, void **graph);

#endif
