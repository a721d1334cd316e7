/* LayerNorm + SiLU on an OpenCL queue and buffers that the program owns. */
#include "example.h"

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

enum { ROWS = 64, WIDTH = 1024, MAX_PLATFORMS = 16 };

static float host_x[ROWS][WIDTH], host_y[ROWS][WIDTH];

static void check_opencl(cl_int error)
{
    if (error != CL_SUCCESS) {
        fprintf(stderr, "OpenCL error %d\n", error);
        exit(EXIT_FAILURE);
    }
}

static cl_device_id first_device(void)
{
    cl_platform_id platforms[MAX_PLATFORMS];
    cl_uint count;
    if (clGetPlatformIDs(MAX_PLATFORMS, platforms, &count) != CL_SUCCESS)
        count = 0;
    for (cl_uint i = 0; i < count && i < MAX_PLATFORMS; i++) {
        cl_device_id device;
        if (clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, 1, &device, NULL) == CL_SUCCESS)
            return device;
    }
    fprintf(stderr, "there is no OpenCL device\n");
    exit(EXIT_SKIPPED);
}

int main(void)
{
    cl_int error;
    cl_device_id device = first_device();
    cl_context owner = clCreateContext(NULL, 1, &device, NULL, NULL, &error);
    check_opencl(error);
    cl_command_queue queue = clCreateCommandQueue(owner, device, 0, &error);
    check_opencl(error);

    fill((float *)host_x, ROWS * WIDTH);
    cl_mem buffer_x = clCreateBuffer(owner, CL_MEM_COPY_HOST_PTR, sizeof host_x, host_x, &error);
    check_opencl(error);
    cl_mem buffer_y = clCreateBuffer(owner, CL_MEM_READ_WRITE, sizeof host_y, NULL, &error);
    check_opencl(error);

    /* The context takes the queue's device, and its default stream is the queue. */
    nf_context *ctx;
    nf_tensor x, y;
    const nf_context_options options = {.size = sizeof options, .opencl_queue = queue};
    const int64_t shape[] = {ROWS, WIDTH};
    check(nf_context_create(&options, &ctx));
    check(nf_tensor_wrap(NF_MEMORY_OPENCL, 0, buffer_x, NF_F32, 2, shape, NULL, &x));
    check(nf_tensor_wrap(NF_MEMORY_OPENCL, 0, buffer_y, NF_F32, 2, shape, NULL, &y));

    const nf_step steps[] = {nf_layer_norm(nf_axis(-1), NULL, NULL, EPS), nf_silu()};
    run_fused(nf_default_stream(ctx), &x, steps, COUNT(steps), &y);

    check_opencl(
        clEnqueueReadBuffer(queue, buffer_y, CL_TRUE, 0, sizeof host_y, host_y, 0, NULL, NULL));
    for (int r = 0; r < ROWS; r++) {
        const moments row = moments_of(host_x[r], WIDTH);
        for (int i = 0; i < WIDTH; i++)
            expect(host_y[r][i], silu((host_x[r][i] - row.mean) * row.rstd));
    }

    nf_context_destroy(ctx);
    check_opencl(clReleaseMemObject(buffer_x));
    check_opencl(clReleaseMemObject(buffer_y));
    check_opencl(clReleaseCommandQueue(queue));
    check_opencl(clReleaseContext(owner));
    return 0;
}
