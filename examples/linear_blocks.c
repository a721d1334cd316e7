/* A Linear and what follows it, each in one call: the benchmark's w4 and w5 at a small size. */
#include "example.h"

enum { ROWS = 7, IN = 45, OUT = 51, GROUPS = 3, GROUP_WIDTH = OUT / GROUPS };

static float host_x[ROWS][IN], host_weight[OUT][IN], host_bias[OUT], host_y[ROWS][OUT];
static nf_tensor x, weight, bias, y;

static float linear(int row, int out)
{
    double sum = host_bias[out];
    for (int in = 0; in < IN; in++)
        sum += (double)host_x[row][in] * host_weight[out][in];
    return (float)sum;
}

/* Two passes: the product, then the norm with the bias before it and the other steps after it. */
static void w4(nf_stream *stream)
{
    static float host_gamma[OUT], host_beta[OUT], host_scale[OUT];
    const nf_tensor gamma = make_input(stream, host_gamma, 1, bias.shape);
    const nf_tensor beta = make_input(stream, host_beta, 1, bias.shape);
    const nf_tensor scale = make_input(stream, host_scale, 1, bias.shape);

    const nf_step steps[] = {nf_linear(&weight, &bias), nf_group_norm(GROUPS, &gamma, &beta, EPS),
                             nf_silu(), nf_mul(&scale), nf_silu()};
    run_in_passes(stream, &x, steps, COUNT(steps), &y, 2);

    check(nf_download(stream, &y, host_y, sizeof host_y));
    for (int row = 0; row < ROWS; row++) {
        float v[OUT];
        for (int out = 0; out < OUT; out++)
            v[out] = linear(row, out);
        for (int out = 0; out < OUT; out++) {
            const moments m = moments_of(&v[out - out % GROUP_WIDTH], GROUP_WIDTH);
            const double normalized = (v[out] - m.mean) * m.rstd * host_gamma[out] + host_beta[out];
            expect(host_y[row][out], silu(silu(normalized) * host_scale[out]));
        }
    }
}

/* One pass: pointwise steps are the product's epilogue. */
static void w5(nf_stream *stream)
{
    const nf_step steps[] = {nf_linear(&weight, &bias), nf_sub_scalar(2), nf_mul_scalar(1.5f),
                             nf_relu()};
    run_fused(stream, &x, steps, COUNT(steps), &y);

    check(nf_download(stream, &y, host_y, sizeof host_y));
    int positive = 0;
    for (int row = 0; row < ROWS; row++) {
        for (int out = 0; out < OUT; out++) {
            expect(host_y[row][out], fmax((linear(row, out) - 2.0) * 1.5, 0));
            positive += host_y[row][out] > 0;
        }
    }
    /* Zeros alone would say nothing about the product. */
    if (positive < ROWS * OUT / 10)
        exit(EXIT_FAILURE);
}

int main(void)
{
    nf_context *ctx;
    check(nf_context_create(NULL, &ctx));
    nf_stream *stream = nf_default_stream(ctx);
    printf("matrix products: %s\n", nf_context_blas(ctx));

    x = make_input(stream, (float *)host_x, 2, (int64_t[]){ROWS, IN});
    weight = make_input(stream, (float *)host_weight, 2, (int64_t[]){OUT, IN});
    bias = make_input(stream, host_bias, 1, (int64_t[]){OUT});
    check(nf_tensor_alloc(ctx, NF_F32, 2, (int64_t[]){ROWS, OUT}, &y));
    w4(stream);
    w5(stream);
    nf_context_destroy(ctx);
    return 0;
}
