/* The middle of a diffusion ResBlock, channels-last: add the time embedding, GroupNorm, SiLU. */
#include "example.h"

enum { BATCH = 2, SIDE = 32, PIXELS = SIDE * SIDE, CHANNELS = 320, GROUPS = 32 };
enum { PER_GROUP = CHANNELS / GROUPS };

static float host_x[BATCH][PIXELS][CHANNELS], host_time[BATCH][CHANNELS];
static float host_gamma[CHANNELS], host_beta[CHANNELS];
static float host_y[BATCH][CHANNELS][PIXELS]; /* a download is in the logical order */

static void check_group(int n, int first_channel)
{
    static float sums[PER_GROUP * PIXELS];
    for (int i = 0; i < PER_GROUP * PIXELS; i++) {
        const int c = first_channel + i / PIXELS;
        sums[i] = host_x[n][i % PIXELS][c] + host_time[n][c];
    }
    const moments group = moments_of(sums, PER_GROUP * PIXELS);
    for (int i = 0; i < PER_GROUP * PIXELS; i++) {
        const int c = first_channel + i / PIXELS;
        expect(host_y[n][c][i % PIXELS],
               silu((sums[i] - group.mean) * group.rstd * host_gamma[c] + host_beta[c]));
    }
}

int main(void)
{
    nf_context *ctx;
    check(nf_context_create(NULL, &ctx));
    nf_stream *stream = nf_default_stream(ctx);

    /* Shapes are always (N, C, H, W); only the strides say that the memory is NHWC. */
    nf_tensor x = make_input(stream, (float *)host_x, 4, (int64_t[]){BATCH, SIDE, SIDE, CHANNELS});
    check(nf_tensor_permute(&x, (int[]){0, 3, 1, 2}, &x));
    nf_tensor y;
    check(nf_tensor_alloc_like(ctx, NF_F32, &x, &y));

    nf_tensor time = make_input(stream, (float *)host_time, 2, (int64_t[]){BATCH, CHANNELS});
    check(nf_tensor_per_channel(&time, 4, &time));
    const nf_tensor gamma = make_input(stream, host_gamma, 1, (int64_t[]){CHANNELS});
    const nf_tensor beta = make_input(stream, host_beta, 1, (int64_t[]){CHANNELS});

    const nf_step steps[] = {nf_add(&time), nf_group_norm(GROUPS, &gamma, &beta, EPS), nf_silu()};
    run_fused(stream, &x, steps, COUNT(steps), &y);

    check(nf_download(stream, &y, host_y, sizeof host_y));
    for (int n = 0; n < BATCH; n++) {
        for (int c = 0; c < CHANNELS; c += PER_GROUP)
            check_group(n, c);
    }
    nf_context_destroy(ctx);
    return 0;
}
