/* What each thread needs for backward passes, besides the forward's tables. */
#ifndef NF_CPU_BACKWARD_WORKSPACE_H
#define NF_CPU_BACKWARD_WORKSPACE_H

#include "backend_cpu/backward/kernels.h"

enum {
    NF_CPU_LONGEST_TILE = 4096,
    NF_CPU_HELD_BAND = 1 << 18, /* floats: a group of a diffusion model, as large as an L2 cache */
    NF_CPU_LONG_RUN = 256,      /* values that pay for a tile of their own */
    /* x, dy, dx, three coefficients, two sums that are read and two that are written. */
    NF_CPU_BACKWARD_STAGES = NF_BACKWARD_MAX_TENSORS + 10,
    /* Each step's input, two for the statistic, and one to set the gradient aside. */
    NF_CPU_TAPES = NF_BACKWARD_MAX_STEPS + 3
};

typedef struct nf_cpu_backward_workspace {
    _Alignas(NF_CPU_LINE) float tapes[NF_CPU_TAPES][NF_CPU_TAPE_LENGTH];
    /* For each group of a band: S0 and S1 of one piece, and the factors made of the whole's. */
    float piece_sums[2][NF_CPU_PANEL_GROUPS], factors[2][NF_CPU_PANEL_GROUPS + NF_CPU_SLACK];
    float stages[NF_CPU_BACKWARD_STAGES][NF_CPU_LONGEST_TILE + 2 * NF_CPU_SLACK];
    float held[NF_CPU_HELD_BAND];
} nf_cpu_backward_workspace;

#endif
