/* The points of `normfuse bench --sweep`, which looks for cliffs, and the limits that they meet. */
#ifndef NF_CLI_SWEEP_H
#define NF_CLI_SWEEP_H

#include "measure.h"

enum { SWEEP_LENGTHS = 1, SWEEP_BATCHES = 2, SWEEP_CHANNELS = 4, SWEEP_CHAINS = 8, SWEEP_ALL = 15 };
enum { SWEEP_MAX_POINTS = 128 };

typedef struct sweep_point {
    workload row; /* its name and title point into this struct */
    char name[24], title[80];
    bool is_tenfold; /* the point before it, with ten times the batch */
} sweep_point;

typedef struct sweep {
    int count;
    sweep_point points[SWEEP_MAX_POINTS];
} sweep;

/* The set of series that `name` stands for, or 0. */
unsigned sweep_find(const char *name);

void sweep_make(sweep *s, unsigned series, nf_dtype dtype);

/* The limit that a point is over, in words, or NULL. `tenth_seconds` is the time of a tenth of
 * its batch, or 0 if that is not known. */
const char *sweep_judge(const problem *p, const timing *t, double tenth_seconds);

#endif
