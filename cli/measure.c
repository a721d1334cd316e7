#include "measure.h"

#include "fill.h"

#include "core/runtime/message.h"
#include "core/runtime/timing.h"

#include <math.h>
#include <stdlib.h>

/* 256 MiB of f32: five times an H100's L2, and long enough to write that the host has queued the
 * timed work before the device reaches it. */
enum { FLUSH_ROWS = 16384, FLUSH_COLUMNS = 4096 };

/* On the CPU, calls are timed in batches about this long, so that the clock's cost vanishes. */
#define BATCH_SECONDS 1e-3
enum { MAX_BATCH = 10000 };

/* Few enough that a GPU's queue takes them without making the host wait. */
enum { HOST_BATCH = 256 };

nf_status stopwatch_create(stopwatch *watch, nf_context *context, bool is_gpu, int repeats)
{
    *watch =
        (stopwatch){.stream = nf_default_stream(context), .is_gpu = is_gpu, .repeats = repeats};
    if (!is_gpu)
        return NF_OK;
    const int64_t shape[] = {FLUSH_ROWS, FLUSH_COLUMNS}, strides[] = {0, 1};
    nf_tensor row;
    NF_TRY(nf_tensor_alloc(context, NF_F32, 2, shape, &watch->flush_target));
    NF_TRY(nf_tensor_alloc(context, NF_F32, 1, &shape[1], &row));
    NF_TRY(fill_storage(watch->stream, &row, FILL_POSITIVE, 0));
    NF_TRY(nf_tensor_wrap(row.memory, row.device, row.data, NF_F32, 2, shape, strides,
                          &watch->flush_source));
    return nf_prepare(watch->stream, &watch->flush_source, NULL, 0, &watch->flush_target);
}

static nf_status copy(const problem *p, nf_stream *stream)
{
    return nf_timing_copy(stream, &p->tensors[TENSOR_Y].storage, &p->tensors[TENSOR_X].storage,
                          problem_copy_bytes(p));
}

/* A GPU starts with nothing of the problem in L2. The CPU starts as the same call leaves it, not
 * as the other one does, which is what a loop of calls sees. */
static nf_status sample(const stopwatch *watch, work *call, const problem *p, int batch,
                        double *seconds)
{
    if (watch->is_gpu)
        NF_TRY(nf_run(watch->stream, &watch->flush_source, NULL, 0, &watch->flush_target));
    else
        NF_TRY(call(p, watch->stream));
    NF_TRY(nf_timing_start(watch->stream));
    for (int i = 0; i < batch; i++)
        NF_TRY(call(p, watch->stream));
    NF_TRY(nf_timing_stop(watch->stream, seconds));
    *seconds /= batch;
    return NF_OK;
}

static nf_status warm_up(const stopwatch *watch, work *call, const problem *p, int *batch)
{
    double seconds;
    NF_TRY(sample(watch, call, p, 1, &seconds));
    *batch = watch->is_gpu ? 1 : (int)fmin(fmax(BATCH_SECONDS / seconds, 1), MAX_BATCH);
    return NF_OK;
}

static nf_status sample_in_turn(const stopwatch *watch, const problem *p, double *runs,
                                double *copies)
{
    int run_batch, copy_batch;
    NF_TRY(warm_up(watch, problem_run, p, &run_batch));
    NF_TRY(warm_up(watch, copy, p, &copy_batch));
    for (int i = 0; i < watch->repeats; i++) {
        NF_TRY(sample(watch, problem_run, p, run_batch, &runs[i]));
        NF_TRY(sample(watch, copy, p, copy_batch, &copies[i]));
    }
    return NF_OK;
}

static int compare_doubles(const void *left, const void *right)
{
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* It sorts them. */
static double median(double *values, int count)
{
    qsort(values, (size_t)count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

nf_status measure(const stopwatch *watch, const problem *p, timing *result)
{
    const int repeats = watch->repeats;
    double *runs = calloc(2 * (size_t)repeats, sizeof *runs);
    if (!runs)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for %d timings", repeats);
    double *copies = runs + repeats;
    const nf_status status = sample_in_turn(watch, p, runs, copies);
    if (status == NF_OK) {
        result->seconds = median(runs, repeats);
        result->copy_seconds = median(copies, repeats);
        result->least_seconds = runs[0];
    }
    free(runs);
    return status;
}

static nf_status sample_on_host(nf_stream *stream, work *call, const problem *p, double *seconds)
{
    NF_TRY(call(p, stream));
    NF_TRY(nf_stream_wait(stream));
    const double start = nf_host_seconds();
    for (int i = 0; i < HOST_BATCH; i++)
        NF_TRY(call(p, stream));
    *seconds = (nf_host_seconds() - start) / HOST_BATCH;
    return nf_stream_wait(stream);
}

nf_status measure_on_host(const stopwatch *watch, work *call, const problem *p, double *seconds)
{
    double *samples = ref_alloc(watch->repeats, sizeof *samples);
    nf_status status = NF_OK;
    for (int i = 0; i < watch->repeats && status == NF_OK; i++)
        status = sample_on_host(watch->stream, call, p, &samples[i]);
    *seconds = median(samples, watch->repeats);
    free(samples);
    return status;
}
