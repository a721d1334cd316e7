/* The benchmark's w3 at a small size. The library never computes its convolution, since only the
 * mean of each output plane is wanted; the check here does. */
#include "example.h"

enum { N = 3, IN = 5, OUT = 11, H = 7, W = 9, K = 3, OUT_H = H + K - 1, OUT_W = W + K - 1 };

static float host_x[N][IN][H][W], host_weight[IN][OUT][K][K], host_bias[OUT], host_shift[OUT];

static double convolution(int n, int out, int row, int column)
{
    double sum = host_bias[out];
    for (int tap = 0; tap < K * K; tap++) {
        const int h = row - tap / K, w = column - tap % K;
        for (int in = 0; in < IN && h >= 0 && h < H && w >= 0 && w < W; in++)
            sum += (double)host_x[n][in][h][w] * host_weight[in][out][tap / K][tap % K];
    }
    return sum;
}

static double model(int n)
{
    double sum = 0;
    for (int out = 0; out < OUT; out++) {
        double mean = 0;
        for (int i = 0; i < OUT_H * OUT_W; i++)
            mean += convolution(n, out, i / OUT_W, i % OUT_W) / (OUT_H * OUT_W);
        sum += exp(mean + host_shift[out]);
    }
    return 10 * log(sum);
}

/* Each plane gets an offset of its own; otherwise all samples would give nearly the same result. */
static nf_tensor make_images(nf_stream *stream)
{
    float offsets[N * IN], *values = (float *)host_x;
    fill(offsets, COUNT(offsets));
    fill(values, sizeof host_x / sizeof *values);
    for (int i = 0; i < N * IN * H * W; i++)
        values[i] += offsets[i / (H * W)];

    nf_tensor x;
    check(nf_tensor_import(stream, host_x, NF_F32, 4, (int64_t[]){N, IN, H, W}, &x));
    return x;
}

int main(void)
{
    nf_context *ctx;
    check(nf_context_create(NULL, &ctx));
    nf_stream *stream = nf_default_stream(ctx);

    const nf_tensor x = make_images(stream);
    const nf_tensor weight =
        make_input(stream, (float *)host_weight, 4, (int64_t[]){IN, OUT, K, K});
    const nf_tensor bias = make_input(stream, host_bias, 1, (int64_t[]){OUT});
    const nf_tensor shift = make_input(stream, host_shift, 3, (int64_t[]){OUT, 1, 1});
    nf_tensor y;
    check(nf_tensor_alloc(ctx, NF_F32, 2, (int64_t[]){N, 1}, &y));

    const nf_axes planes = nf_axis_range(2, 3);
    const nf_step steps[] = {
        nf_conv_transpose2d(&weight, &bias, NULL),
        nf_mean(planes, true),
        nf_add(&shift),
        nf_logsumexp(nf_axis(1), true),
        nf_sum(planes, false),
        nf_mul_scalar(10),
    };
    run_in_passes(stream, &x, steps, COUNT(steps), &y, 3);

    float host_y[N];
    check(nf_download(stream, &y, host_y, sizeof host_y));
    for (int n = 0; n < N; n++) {
        printf("y[%d] = %g\n", n, host_y[n]);
        expect(host_y[n], model(n));
    }
    nf_context_destroy(ctx);
    return 0;
}
