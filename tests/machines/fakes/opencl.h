/* What the files of the fake libOpenCL share. It is the loader and its drivers in one. */
#ifndef NF_TESTS_MACHINES_FAKES_OPENCL_H
#define NF_TESTS_MACHINES_FAKES_OPENCL_H

#include "backend_opencl/driver.h"
#include "machines/machine.h"

/* Every object begins with this. A cl_device_id points to an opencl_gpu. */
typedef struct counted {
    int references;
    cl_context context;
} counted;

struct _cl_context {
    counted base;
    const opencl_gpu *gpu;
};

static inline bool has_extension(const opencl_gpu *gpu, const char *name)
{
    return gpu->extensions && strstr(gpu->extensions, name);
}

/* What a call of the function is made to give. Functions that release something do so first. */
cl_int result_of(const char *function);

#define BEGIN                                                                                      \
    do {                                                                                           \
        const cl_int failure = result_of(__func__);                                                \
        if (failure != CL_SUCCESS)                                                                 \
            return failure;                                                                        \
    } while (0)

/* An object with one reference, or NULL and the failure in `result`. */
void *create(const char *function, const char *kind, size_t bytes, cl_context context,
             cl_int *result);
cl_int release(const char *function, const char *kind, void *object);

/* The reply of a clGet...Info, which goes to a function's parameters of these names. */
cl_int reply(const void *data, size_t bytes, size_t capacity, void *value, size_t *needed);
#define REPLY(type, data) reply(&(type){data}, sizeof(type), capacity, value, needed)
#define REPLY_TEXT(text) reply(text, strlen(text) + 1, capacity, value, needed)

/* Checks a command's queue, and makes its event if one is wanted. */
cl_int enqueue(cl_command_queue queue, cl_uint waits, const cl_event *list, cl_event *event);

#endif
