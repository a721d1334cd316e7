/* What each thread needs for backward passes, besides the forward's tables. */
#ifndef NF_CPU_BACKWARD_WORKSPACE_H
#define NF_CPU_BACKWARD_WORKSPACE_H

#include "backend_cpu/backward/kernels.h"
#include "backend_cpu/rotation.h"

enum {
    NF_CPU_LONGEST_TILE = 4096,
    NF_CPU_HELD_BAND = 1 << 18,  /* floats: a group of a diffusion model, as large as an L2 cache */
    NF_CPU_SMALL_BAND = 1 << 15, /* floats in each held array but those of n and g */
    NF_CPU_HELD_GAP = 320,       /* after each, so that they fall on different sets of the cache */
    NF_CPU_MAX_HELD_SHARES = 2,
    NF_CPU_SMALL_ARRAYS = 1 + NF_CPU_MAX_HELD_SHARES,
    NF_CPU_LONG_RUN = 256, /* values that pay for a tile of their own */
    /* Of each statistic: three coefficients, two sums that are read and two that are written. */
    NF_CPU_TABLES = 7,
    NF_CPU_BACKWARD_STAGES =
        5 + NF_CPU_SMALL_ARRAYS + 2 * NF_PASS_MAX_OPERANDS + NF_CPU_TABLES * NF_PASS_MAX_STATISTICS,
    /* Each step's input, two for each statistic, each slot's gradient, one to set g aside, and one
       to rotate in. */
    NF_CPU_TAPES = NF_CPU_MAX_STEPS + 2 * NF_PASS_MAX_STATISTICS + NF_PASS_MAX_SLOTS + 2,
    /* A tape that must outlast a rotation holds a tile, not a block. */
    NF_CPU_LONG_TAPE = NF_CPU_LONGEST_ROTATION + NF_CPU_SLACK
};

/* What a program reads and writes. Tables have an element for each group of a band. */
enum nf_cpu_role {
    NF_CPU_X,
    NF_CPU_DY,
    NF_CPU_RESIDUAL_G, /* the gradient of a residual, read again */
    NF_CPU_DX,
    NF_CPU_SHIFT, /* tables: the forward's coefficients, */
    NF_CPU_SCALE,
    NF_CPU_OFFSET,
    NF_CPU_FACTOR_0, /* the factors made of S0 and S1, */
    NF_CPU_FACTOR_1,
    NF_CPU_S0, /* and those sums while they are added up */
    NF_CPU_S1, /* those of the inner statistics follow */
    /* A band's n, g and dropout's bits, kept from the first visit for the second. */
    NF_CPU_HELD_N = NF_CPU_SHIFT + NF_CPU_TABLES * NF_PASS_MAX_STATISTICS,
    NF_CPU_HELD_G,
    NF_CPU_HELD_MASK,
    NF_CPU_HELD_SHARES, /* and what the steps after the statistic pass to slots from before it */
    NF_CPU_OPERANDS = NF_CPU_HELD_SHARES + NF_CPU_MAX_HELD_SHARES,
    NF_CPU_GRADIENTS = NF_CPU_OPERANDS + NF_PASS_MAX_OPERANDS,
    NF_CPU_ROLES = NF_CPU_GRADIENTS + NF_PASS_MAX_OPERANDS
};

_Static_assert(NF_CPU_ROLES <= 64, "a mask has a bit for each role");

/* How a program uses a role. Without ANY_DTYPE it sees f32. */
enum {
    NF_CPU_READS = 1,
    NF_CPU_WRITES = 2,
    NF_CPU_STREAMS = 4,
    NF_CPU_ADDS = 8,
    NF_CPU_ANY_DTYPE = 16,
    NF_CPU_FRESH = 32, /* it adds once to each sum, so the stage needs no zeroes */
    NF_CPU_MAPS = 64   /* it is never used where it lies, since a step will run on its stage */
};

/* Leads a view to its port: in place, as a scalar, or through a stage. */
typedef struct nf_cpu_binding {
    nf_view view;
    unsigned use;
    float *stage;
    float scalar;            /* a scalar of another dtype, as f32 */
    int64_t staged;          /* bytes from the view's `data` to the tile that is in the stage */
    int staged_count;        /* 0 if there is none */
    nf_cpu_walk terms;       /* ADDS: where the terms in the stage belong */
    int walked;              /* values of the tile that this walk was opened for */
    const nf_pass_step *map; /* MAPS: that step; see nf_cpu_map_stage */
    float *table;            /* of a port that is spread, whose stage has all of the band */
} nf_cpu_binding;

/* A program, and the roles that it uses. */
typedef struct nf_cpu_visit {
    nf_cpu_backward_program program;
    uint64_t roles;
    int rotation_count;
    struct nf_cpu_rotation { /* between two parts of the program */
        const nf_pass_step *step;
        float *values;
        bool backwards;
        int next; /* order */
    } rotations[2 * NF_PASS_MAX_STATISTICS];
} nf_cpu_visit;

/* One thread's state. */
typedef struct nf_cpu_visitor {
    const struct nf_cpu_backward_job *job;
    struct nf_cpu_workspace *workspace;
    uint64_t bound; /* roles */
    int stage_count;
    nf_cpu_binding bindings[NF_CPU_ROLES];
    nf_cpu_port ports[NF_CPU_ROLES], tapes[NF_CPU_TAPES], constants[NF_CPU_MAX_STEPS];
    struct {
        nf_cpu_port result, g;
    } by_group; /* see `sums_by_group` in the plan */
    nf_cpu_visit visits[NF_PASS_MAX_STATISTICS + 1];
    bool before_is_open;  /* the workspace's chain */
    bool skips_statistic; /* it is a sum or a mean whose result no visit reads */
    uint64_t used;        /* roles, of all visits after pruning */
} nf_cpu_visitor;

typedef struct nf_cpu_backward_workspace {
    nf_cpu_visitor visitor;
    _Alignas(NF_CPU_LINE) float tapes[NF_CPU_TAPES * NF_CPU_LONG_TAPE];
    /* For each group of a band: S0 and S1 of one piece, and the factors made of the whole's. */
    float piece_sums[2][NF_CPU_PANEL_GROUPS + NF_CPU_SLACK];
    float factors[NF_PASS_MAX_STATISTICS][2][NF_CPU_PANEL_GROUPS + NF_CPU_SLACK];
    float stages[NF_CPU_BACKWARD_STAGES][NF_CPU_LONGEST_TILE + 2 * NF_CPU_SLACK];
    float held[2][NF_CPU_HELD_BAND + NF_CPU_HELD_GAP];
    float held_small[NF_CPU_SMALL_ARRAYS][NF_CPU_SMALL_BAND + NF_CPU_HELD_GAP];
} nf_cpu_backward_workspace;

#endif
