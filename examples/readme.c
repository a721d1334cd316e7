/* GroupNorm, SiLU, a scale and SiLU again, in one pass on whatever device the machine has. */
#include <normfuse/normfuse.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 1024, CHANNELS = 8192, GROUPS = 256, GROUP_SIZE = CHANNELS / GROUPS };

static float host_x[ROWS * CHANNELS], host_y[ROWS * CHANNELS];
static float host_gamma[CHANNELS], host_beta[CHANNELS], host_scale[CHANNELS];

static void check(nf_status status)
{
    if (status != NF_OK) {
        fprintf(stderr, "%s\n", nf_last_error());
        exit(1);
    }
}

static void run(void)
{
    nf_context *ctx;
    check(nf_context_create(NULL, &ctx)); /* NORMFUSE_BACKEND, else CUDA, an OpenCL GPU, the CPU */
    nf_stream *stream = nf_default_stream(ctx);

    nf_tensor x, y, gamma, beta, scale;
    const int64_t shape[] = {ROWS, CHANNELS};
    check(nf_tensor_import(stream, host_x, NF_F32, 2, shape, &x));
    check(nf_tensor_import(stream, host_gamma, NF_F32, 1, &shape[1], &gamma));
    check(nf_tensor_import(stream, host_beta, NF_F32, 1, &shape[1], &beta));
    check(nf_tensor_import(stream, host_scale, NF_F32, 1, &shape[1], &scale));
    check(nf_tensor_alloc(ctx, NF_F32, 2, shape, &y));

    const nf_step steps[] = {nf_group_norm(GROUPS, &gamma, &beta, 1e-5f), nf_silu(), nf_mul(&scale),
                             nf_silu()};
    check(nf_run(stream, &x, steps, 4, &y)); /* x is read once and y written once */
    check(nf_download(stream, &y, host_y, sizeof host_y));

    char plan[1024];
    check(nf_explain(stream, &x, steps, 4, &y, plan, sizeof plan, NULL));
    fputs(plan, stdout);
    nf_context_destroy(ctx); /* with its tensors */
}

static double silu(double v)
{
    return v / (1 + exp(-v));
}

/* The same in plain C, for the group that starts at element `first`. */
static int count_wrong(int first)
{
    double mean = 0, variance = 0;
    for (int i = first; i < first + GROUP_SIZE; i++)
        mean += (double)host_x[i] / GROUP_SIZE;
    for (int i = first; i < first + GROUP_SIZE; i++)
        variance += (host_x[i] - mean) * (host_x[i] - mean) / GROUP_SIZE;

    int wrong = 0;
    for (int i = first; i < first + GROUP_SIZE; i++) {
        const int c = i % CHANNELS;
        const double norm = (host_x[i] - mean) / sqrt(variance + 1e-5);
        const double want = silu(silu(norm * host_gamma[c] + host_beta[c]) * host_scale[c]);
        wrong += !(fabs(host_y[i] - want) <= 1e-5 * (1 + fabs(want)));
    }
    return wrong;
}

int main(void)
{
    for (int i = 0; i < ROWS * CHANNELS; i++)
        host_x[i] = (float)(i % 1009 * 37 % 101) / 25;
    for (int c = 0; c < CHANNELS; c++) {
        host_gamma[c] = 1 + sinf((float)c) / 2;
        host_beta[c] = cosf((float)c) / 2;
        host_scale[c] = sinf((float)c * 3);
    }

    run();

    int wrong = 0;
    for (int first = 0; first < ROWS * CHANNELS; first += GROUP_SIZE)
        wrong += count_wrong(first);
    printf("%d of %d results differ from float64\n", wrong, ROWS * CHANNELS);
    return wrong != 0;
}
