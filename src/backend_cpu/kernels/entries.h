/* The functions of nf_cpu_kernels, named after the instruction set being compiled. */
#ifndef NF_CPU_KERNELS_ENTRIES_H
#define NF_CPU_KERNELS_ENTRIES_H

#include "backend_cpu/kernels.h"

#define KERNEL_JOIN(name, isa) nf_cpu_##name##_##isa
#define KERNEL_NAME(name, isa) KERNEL_JOIN(name, isa)
#define KERNEL(name) KERNEL_NAME(name, NF_ISA)

nf_cpu_executor KERNEL(execute);
nf_cpu_executor *KERNEL(choose)(const nf_cpu_program *program);

void KERNEL(fence)(void);
void KERNEL(gather)(nf_cpu_walk *walk, float *to, int64_t count);
void KERNEL(scatter)(nf_cpu_walk *walk, const float *from, int64_t count);
void KERNEL(copy)(char *to, const char *from, int64_t bytes);
void KERNEL(turn)(const nf_cpu_turn *turn);

/* The parts of gather and scatter for dtypes that are not floating. */
void KERNEL(decode)(nf_cpu_walk *walk, float *to, int64_t count);
void KERNEL(encode)(nf_cpu_walk *walk, const float *from, int64_t count);
void KERNEL(generate)(nf_cpu_walk *walk, float *to, int64_t count);

void KERNEL(summarize)(enum nf_statistic statistic, const nf_cpu_panel *panel,
                       const nf_cpu_summaries *summaries);
void KERNEL(merge)(enum nf_statistic statistic, const nf_cpu_summaries *into,
                   const nf_cpu_summaries *from, int64_t stride, int64_t groups);
void KERNEL(finish)(enum nf_statistic statistic, float eps, const nf_cpu_summaries *summaries,
                    int64_t groups, const nf_cpu_coefficients *coefficients);

extern const nf_cpu_product_kernels KERNEL(product_kernels);
extern const nf_cpu_backward_kernels KERNEL(backward_kernels);
extern const nf_cpu_window_kernels KERNEL(window_kernels);

/* What a sweep makes of a group's values v, given its center c. */
typedef enum sweep_kind {
    SWEEP_SUM,           /* sum(v) */
    SWEEP_MAGNITUDES,    /* sum(abs(v)) */
    SWEEP_SQUARES,       /* sum(v^2) */
    SWEEP_ADDED_SQUARES, /* sum((v + a)^2), with a from the panel's addend */
    SWEEP_DEVIATIONS,    /* sum((v - c)^2), and sum(v - c) as its second result */
    SWEEP_EXP,           /* sum(exp(v - c)) */
    SWEEP_MAX,
    SWEEP_MIN,
    SWEEP_PEAK /* a cheaper maximum that may overlook NaN */
} sweep_kind;

/* A float for each group of a panel. */
typedef struct sweep_arrays {
    _Alignas(NF_CPU_LINE) float center[NF_CPU_PANEL_GROUPS + NF_CPU_SLACK];
    float first[NF_CPU_PANEL_GROUPS + NF_CPU_SLACK], second[NF_CPU_PANEL_GROUPS + NF_CPU_SLACK];
} sweep_arrays;

void KERNEL(sweep)(sweep_kind kind, const nf_cpu_panel *panel, sweep_arrays *arrays);

#endif
