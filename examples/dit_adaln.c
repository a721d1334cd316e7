/* A diffusion transformer's adaLN: layer_norm(x) * (1 + scale) + shift, where each sample's shift
 * and scale are slices of one projection of its conditioning. */
#include "example.h"

enum { BATCH = 2, TOKENS = 256, WIDTH = 1152 };

static float host_x[BATCH][TOKENS][WIDTH], host_y[BATCH][TOKENS][WIDTH];
static float host_modulation[BATCH][6 * WIDTH];

int main(void)
{
    nf_context *ctx;
    check(nf_context_create(NULL, &ctx));
    nf_stream *stream = nf_default_stream(ctx);

    const nf_tensor x = make_input(stream, (float *)host_x, 3, (int64_t[]){BATCH, TOKENS, WIDTH});
    const nf_tensor modulation =
        make_input(stream, (float *)host_modulation, 3, (int64_t[]){BATCH, 1, 6 * WIDTH});
    nf_tensor shift, scale, y;
    check(nf_tensor_slice(&modulation, -1, 0, WIDTH, &shift));
    check(nf_tensor_slice(&modulation, -1, WIDTH, WIDTH, &scale));
    check(nf_tensor_alloc_like(ctx, NF_F32, &x, &y));

    const nf_step steps[] = {nf_layer_norm(nf_axis(-1), NULL, NULL, EPS),
                             nf_modulate(&scale, &shift)};
    run_fused(stream, &x, steps, COUNT(steps), &y);

    check(nf_download(stream, &y, host_y, sizeof host_y));
    for (int n = 0; n < BATCH; n++) {
        const float *shifts = host_modulation[n], *scales = shifts + WIDTH;
        for (int t = 0; t < TOKENS; t++) {
            const moments row = moments_of(host_x[n][t], WIDTH);
            for (int i = 0; i < WIDTH; i++)
                expect(host_y[n][t][i],
                       (host_x[n][t][i] - row.mean) * row.rstd * (1 + scales[i]) + shifts[i]);
        }
    }
    nf_context_destroy(ctx);
    return 0;
}
