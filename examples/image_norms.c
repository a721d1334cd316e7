/* LayerNorm over whole images, and training BatchNorm: the benchmark's w1 and w2 at a small size.
 */
#include "example.h"

enum { N = 3, C = 5, H = 7, W = 9, PLANE = H * W };

static float host_x[N][C][PLANE], host_y[N][C][PLANE];
static nf_tensor x, y;

static void w1(nf_stream *stream)
{
    static float host_weight[C][PLANE], host_bias[C][PLANE];
    const nf_tensor weight = make_input(stream, (float *)host_weight, 3, (int64_t[]){C, H, W});
    const nf_tensor bias = make_input(stream, (float *)host_bias, 3, weight.shape);

    const nf_step step = nf_layer_norm(nf_axis_range(1, -1), &weight, &bias, EPS);
    run_fused(stream, &x, &step, 1, &y);

    check(nf_download(stream, &y, host_y, sizeof host_y));
    for (int n = 0; n < N; n++) {
        const moments m = moments_of((const float *)host_x[n], C * PLANE);
        for (int c = 0; c < C; c++) {
            for (int i = 0; i < PLANE; i++)
                expect(host_y[n][c][i],
                       (host_x[n][c][i] - m.mean) * m.rstd * host_weight[c][i] + host_bias[c][i]);
        }
    }
}

static void w2(nf_stream *stream)
{
    static float host_weight[C], host_bias[C], host_mean[C], host_var[C] = {1, 1, 1, 1, 1};
    const nf_tensor weight = make_input(stream, host_weight, 1, (int64_t[]){C});
    const nf_tensor bias = make_input(stream, host_bias, 1, weight.shape);
    nf_tensor running_mean, running_var;
    check(nf_tensor_import(stream, host_mean, NF_F32, 1, weight.shape, &running_mean));
    check(nf_tensor_import(stream, host_var, NF_F32, 1, weight.shape, &running_var));

    const nf_step step =
        nf_batch_norm_training(&running_mean, &running_var, &weight, &bias, 0.1f, EPS);
    run_fused(stream, &x, &step, 1, &y);

    check(nf_download(stream, &y, host_y, sizeof host_y));
    check(nf_download(stream, &running_mean, host_mean, sizeof host_mean));
    check(nf_download(stream, &running_var, host_var, sizeof host_var));
    for (int c = 0; c < C; c++) {
        float channel[N * PLANE];
        for (int i = 0; i < N * PLANE; i++)
            channel[i] = host_x[i / PLANE][c][i % PLANE];
        const moments m = moments_of(channel, N * PLANE);
        for (int i = 0; i < N * PLANE; i++)
            expect(host_y[i / PLANE][c][i % PLANE],
                   (channel[i] - m.mean) * m.rstd * host_weight[c] + host_bias[c]);

        const double unbiased = (1 / (m.rstd * m.rstd) - EPS) * N * PLANE / (N * PLANE - 1);
        expect(host_mean[c], 0.1 * m.mean);
        expect(host_var[c], 0.9 + 0.1 * unbiased);
    }
}

int main(void)
{
    nf_context *ctx;
    check(nf_context_create(NULL, &ctx));
    nf_stream *stream = nf_default_stream(ctx);
    x = make_input(stream, (float *)host_x, 4, (int64_t[]){N, C, H, W});
    check(nf_tensor_alloc_like(ctx, NF_F32, &x, &y));
    w1(stream);
    w2(stream);
    nf_context_destroy(ctx);
    return 0;
}
