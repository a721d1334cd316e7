/* What the examples share: stopping at an error, made-up data, and checks of their results. */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <normfuse/normfuse.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define EPS 1e-5f

enum { EXIT_SKIPPED = 77 }; /* what Meson reports as a skipped test */

static inline void check(nf_status status)
{
    if (status != NF_OK) {
        fprintf(stderr, "%s\n", nf_last_error());
        exit(status == NF_ERROR_UNAVAILABLE ? EXIT_SKIPPED : EXIT_FAILURE);
    }
}

/* Values in [-1, 1), the same at every run. */
static inline void fill(float *values, size_t count)
{
    static uint32_t state = 1;
    for (size_t i = 0; i < count; i++) {
        state = state * 1664525 + 1013904223;
        values[i] = (float)(state >> 8) / (1 << 23) - 1;
    }
}

/* Fills a host array and makes it a tensor on the stream's device. */
static inline nf_tensor make_input(nf_stream *stream, float *host, int rank, const int64_t *shape)
{
    size_t count = 1;
    for (int axis = 0; axis < rank; axis++)
        count *= (size_t)shape[axis];
    fill(host, count);

    nf_tensor tensor;
    check(nf_tensor_import(stream, host, NF_F32, rank, shape, &tensor));
    return tensor;
}

/* nf_run, which first prints its plan and insists on so many passes. */
static inline void run_in_passes(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                                 size_t count, const nf_tensor *y, int passes)
{
    char plan[2048];
    check(nf_explain(stream, x, steps, count, y, plan, sizeof plan, NULL));
    fputs(plan, stdout);
    if (strtol(plan, NULL, 10) != passes)
        exit(EXIT_FAILURE);
    check(nf_run(stream, x, steps, count, y));
}

static inline void run_fused(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                             size_t count, const nf_tensor *y)
{
    run_in_passes(stream, x, steps, count, y, 1);
}

static inline void expect(float got, double want)
{
    if (!(fabs(got - want) <= 2e-5 * (1 + fabs(want)))) {
        fprintf(stderr, "a result is %.9g, but should be %.9g\n", got, want);
        exit(EXIT_FAILURE);
    }
}

typedef struct moments {
    double mean, rstd;
} moments;

static inline moments moments_of(const float *values, int count)
{
    double mean = 0, variance = 0;
    for (int i = 0; i < count; i++)
        mean += (double)values[i] / count;
    for (int i = 0; i < count; i++)
        variance += (values[i] - mean) * (values[i] - mean) / count;
    return (moments){mean, 1 / sqrt(variance + EPS)};
}

static inline double silu(double v)
{
    return v / (1 + exp(-v));
}

#endif
