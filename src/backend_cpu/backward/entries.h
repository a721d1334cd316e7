/* The functions of nf_cpu_backward_kernels, named after the instruction set being compiled. */
#ifndef NF_CPU_BACKWARD_ENTRIES_H
#define NF_CPU_BACKWARD_ENTRIES_H

#include "backend_cpu/backward/kernels.h"
#include "backend_cpu/kernels/entries.h"

void KERNEL(fold)(const nf_cpu_walk *sums, float *terms, bool zeroes);
void KERNEL(add_up)(double *totals, const float *first, int64_t parts, int64_t pitch,
                    int64_t count);

#endif
