/* Times a problem beside a copy of the same traffic. */
#ifndef NF_TOOLS_MEASURE_H
#define NF_TOOLS_MEASURE_H

#include "problem.h"

typedef struct stopwatch {
    nf_stream *stream;
    bool is_gpu;
    int repeats;
    nf_tensor flush_source, flush_target; /* on a GPU */
} stopwatch;

typedef struct timing {
    double seconds, copy_seconds; /* medians, for one call */
} timing;

/* What it allocates goes with the context. */
nf_status stopwatch_create(stopwatch *watch, nf_context *context, bool is_gpu, int repeats);

/* The copy overwrites y. */
nf_status measure(const stopwatch *watch, const problem *p, timing *result);

#endif
