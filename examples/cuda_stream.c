/* LayerNorm + SiLU on a CUDA stream and memory that the program owns, then in a CUDA graph. */
#include "example.h"

#include <cuda_runtime_api.h>

enum { ROWS = 64, WIDTH = 1024 };

static float host_x[ROWS][WIDTH], host_y[ROWS][WIDTH];

static void check_cuda(cudaError_t error)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorString(error));
        exit(EXIT_FAILURE);
    }
}

static void send_input(cudaStream_t native, void *device_x)
{
    fill((float *)host_x, ROWS * WIDTH);
    check_cuda(cudaMemcpyAsync(device_x, host_x, sizeof host_x, cudaMemcpyHostToDevice, native));
}

static void check_output(cudaStream_t native, const void *device_y)
{
    check_cuda(cudaMemcpyAsync(host_y, device_y, sizeof host_y, cudaMemcpyDeviceToHost, native));
    check_cuda(cudaStreamSynchronize(native));
    for (int r = 0; r < ROWS; r++) {
        const moments row = moments_of(host_x[r], WIDTH);
        for (int i = 0; i < WIDTH; i++)
            expect(host_y[r][i], silu((host_x[r][i] - row.mean) * row.rstd));
    }
}

int main(void)
{
    nf_context *ctx;
    const nf_context_options options = {.size = sizeof options, .backend = "cuda:0"};
    check(nf_context_create(&options, &ctx));

    cudaStream_t native;
    void *device_x, *device_y;
    check_cuda(cudaStreamCreateWithFlags(&native, cudaStreamNonBlocking));
    check_cuda(cudaMalloc(&device_x, sizeof host_x));
    check_cuda(cudaMalloc(&device_y, sizeof host_y));

    nf_stream *stream;
    nf_tensor x, y;
    const int64_t shape[] = {ROWS, WIDTH};
    check(nf_stream_wrap(ctx, native, &stream));
    check(nf_tensor_wrap(NF_MEMORY_CUDA, 0, device_x, NF_F32, 2, shape, NULL, &x));
    check(nf_tensor_wrap(NF_MEMORY_CUDA, 0, device_y, NF_F32, 2, shape, NULL, &y));
    const nf_step steps[] = {nf_layer_norm(nf_axis(-1), NULL, NULL, EPS), nf_silu()};

    send_input(native, device_x);
    run_fused(stream, &x, steps, COUNT(steps), &y);
    check_output(native, device_y);

    cudaGraph_t graph;
    cudaGraphExec_t replay;
    check(nf_prepare(stream, &x, steps, COUNT(steps), &y));
    check_cuda(cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal));
    check(nf_run(stream, &x, steps, COUNT(steps), &y));
    check_cuda(cudaStreamEndCapture(native, &graph));
    check_cuda(cudaGraphInstantiateWithFlags(&replay, graph, 0));

    send_input(native, device_x);
    check_cuda(cudaGraphLaunch(replay, native));
    check_output(native, device_y);

    check_cuda(cudaGraphExecDestroy(replay));
    check_cuda(cudaGraphDestroy(graph));
    nf_context_destroy(ctx); /* before the stream that it wraps */
    check_cuda(cudaFree(device_x));
    check_cuda(cudaFree(device_y));
    check_cuda(cudaStreamDestroy(native));
    return 0;
}
