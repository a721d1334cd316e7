/* Forward and backward through LayerNorm and SiLU, each in one pass. Between the two only x and
 * the records are kept. */
#include "example.h"

enum { ROWS = 12, WIDTH = 96 };

static float host_x[ROWS][WIDTH], host_dy[ROWS][WIDTH], host_weight[WIDTH], host_bias[WIDTH];
static float host_dx[ROWS][WIDTH], host_dweight[WIDTH], host_dbias[WIDTH];

/* The sum of y * dy, whose derivatives the gradients are. */
static double loss(void)
{
    double sum = 0;
    for (int row = 0; row < ROWS; row++) {
        const moments m = moments_of(host_x[row], WIDTH);
        for (int i = 0; i < WIDTH; i++)
            sum += host_dy[row][i] *
                   silu((host_x[row][i] - m.mean) * m.rstd * host_weight[i] + host_bias[i]);
    }
    return sum;
}

static double slope_along(float *value)
{
    const float middle = *value, above = middle + 1e-3f, below = middle - 1e-3f;
    *value = above;
    const double high = loss();
    *value = below;
    const double low = loss();
    *value = middle;
    return (high - low) / ((double)above - below);
}

int main(void)
{
    nf_context *ctx;
    check(nf_context_create(NULL, &ctx));
    nf_stream *stream = nf_default_stream(ctx);

    const nf_tensor x = make_input(stream, (float *)host_x, 2, (int64_t[]){ROWS, WIDTH});
    const nf_tensor dy = make_input(stream, (float *)host_dy, 2, x.shape);
    const nf_tensor weight = make_input(stream, host_weight, 1, (int64_t[]){WIDTH});
    const nf_tensor bias = make_input(stream, host_bias, 1, weight.shape);
    nf_tensor y, records, dx, dweight, dbias;
    check(nf_tensor_alloc_like(ctx, NF_F32, &x, &y));
    check(nf_tensor_alloc(ctx, NF_F32, 2, (int64_t[]){ROWS, 4}, &records));
    check(nf_tensor_alloc_like(ctx, NF_F32, &x, &dx));
    check(nf_tensor_alloc_like(ctx, NF_F32, &weight, &dweight));
    check(nf_tensor_alloc_like(ctx, NF_F32, &bias, &dbias));

    const nf_step norm = nf_layer_norm(nf_axis(-1), &weight, &bias, EPS);
    const nf_step steps[] = {nf_save_stats(norm, &records), nf_silu()};
    check(nf_run(stream, &x, steps, 2, &y));

    const nf_gradient gradients[] = {nf_grad(&x, &dx), nf_grad(&weight, &dweight),
                                     nf_grad(&bias, &dbias)};
    check(nf_backward(stream, &x, steps, 2, &dy, gradients, 3));

    check(nf_download(stream, &dx, host_dx, sizeof host_dx));
    check(nf_download(stream, &dweight, host_dweight, sizeof host_dweight));
    check(nf_download(stream, &dbias, host_dbias, sizeof host_dbias));
    for (int i = 0; i < WIDTH; i++) {
        expect(host_dx[i % ROWS][i], slope_along(&host_x[i % ROWS][i]));
        expect(host_dweight[i], slope_along(&host_weight[i]));
        expect(host_dbias[i], slope_along(&host_bias[i]));
    }
    nf_context_destroy(ctx);
    return 0;
}
