/* Times a problem beside a copy of the same traffic. */
#ifndef NF_CLI_MEASURE_H
#define NF_CLI_MEASURE_H

#include "problem.h"

typedef struct stopwatch {
    nf_stream *stream;
    bool is_gpu;
    int repeats;
    nf_tensor flush_source, flush_target; /* on a GPU */
} stopwatch;

typedef struct timing {
    double seconds, copy_seconds; /* medians, for one call */
    double least_seconds;
} timing;

/* On an idle machine a median lies within a few percent of the least time. */
static inline bool is_disturbed(const timing *t)
{
    return t->seconds > 1.5 * t->least_seconds;
}

typedef nf_status work(const problem *p, nf_stream *stream);

/* What it allocates goes with the context. */
nf_status stopwatch_create(stopwatch *watch, nf_context *context, bool is_gpu, int repeats);

/* The copy overwrites y. */
nf_status measure(const stopwatch *watch, const problem *p, timing *result);

/* The median time that one call takes the host, which leaves out waiting for a device. */
nf_status measure_on_host(const stopwatch *watch, work *call, const problem *p, double *seconds);

#endif
