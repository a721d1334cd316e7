/* The points of `normfuse bench --sweep`, which looks for cliffs. */
#ifndef NF_CLI_SWEEP_H
#define NF_CLI_SWEEP_H

#include "workloads.h"

enum { SWEEP_LENGTHS = 1, SWEEP_BATCHES = 2, SWEEP_CHANNELS = 4, SWEEP_CHAINS = 8, SWEEP_ALL = 15 };
enum { SWEEP_MAX_POINTS = 128 };

typedef struct sweep_point {
    workload row; /* its name and title point into this struct */
    char name[24], title[80];
} sweep_point;

typedef struct sweep {
    int count;
    sweep_point points[SWEEP_MAX_POINTS];
} sweep;

/* Adds the series that `name` stands for to the set. */
nf_status sweep_find(const char *name, unsigned *series);

void sweep_make(sweep *s, unsigned series, nf_dtype dtype);

#endif
