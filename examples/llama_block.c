/* What a Llama block does around its matrix products: add + RMSNorm, and SwiGLU. */
#include "example.h"

enum { TOKENS = 16, WIDTH = 4096, HIDDEN = 11008 };

/* residual += x; y = rms_norm(residual) * weight */
static void add_and_normalize(nf_context *ctx, nf_stream *stream)
{
    static float host_x[TOKENS][WIDTH], host_residual[TOKENS][WIDTH], host_weight[WIDTH];
    static float before[TOKENS][WIDTH], host_y[TOKENS][WIDTH];
    const nf_tensor x = make_input(stream, (float *)host_x, 2, (int64_t[]){TOKENS, WIDTH});
    const nf_tensor residual = make_input(stream, (float *)host_residual, 2, x.shape);
    const nf_tensor weight = make_input(stream, host_weight, 1, (int64_t[]){WIDTH});
    memcpy(before, host_residual, sizeof before);
    nf_tensor y;
    check(nf_tensor_alloc_like(ctx, NF_F32, &x, &y));

    const nf_step steps[] = {nf_add(&residual), nf_store(&residual),
                             nf_rms_norm(nf_axis(-1), &weight, EPS)};
    run_fused(stream, &x, steps, COUNT(steps), &y);

    check(nf_download(stream, &y, host_y, sizeof host_y));
    check(nf_download(stream, &residual, host_residual, sizeof host_residual));
    for (int t = 0; t < TOKENS; t++) {
        double mean_square = 0;
        for (int i = 0; i < WIDTH; i++) {
            expect(host_residual[t][i], before[t][i] + host_x[t][i]);
            mean_square += (double)host_residual[t][i] * host_residual[t][i] / WIDTH;
        }
        for (int i = 0; i < WIDTH; i++)
            expect(host_y[t][i], host_residual[t][i] / sqrt(mean_square + EPS) * host_weight[i]);
    }
}

/* y = silu(gate) * up, where one projection wrote both side by side */
static void swiglu(nf_context *ctx, nf_stream *stream)
{
    static float host_gate_up[TOKENS][2 * HIDDEN], host_y[TOKENS][HIDDEN];
    const nf_tensor gate_up =
        make_input(stream, (float *)host_gate_up, 2, (int64_t[]){TOKENS, 2 * HIDDEN});
    nf_tensor y;
    check(nf_tensor_alloc(ctx, NF_F32, 2, (int64_t[]){TOKENS, HIDDEN}, &y));

    const nf_step step = nf_swiglu(-1);
    run_fused(stream, &gate_up, &step, 1, &y);

    check(nf_download(stream, &y, host_y, sizeof host_y));
    for (int t = 0; t < TOKENS; t++) {
        for (int i = 0; i < HIDDEN; i++)
            expect(host_y[t][i], silu(host_gate_up[t][i]) * host_gate_up[t][HIDDEN + i]);
    }
}

int main(void)
{
    nf_context *ctx;
    check(nf_context_create(NULL, &ctx));
    add_and_normalize(ctx, nf_default_stream(ctx));
    swiglu(ctx, nf_default_stream(ctx));
    nf_context_destroy(ctx);
    return 0;
}
