/* A backward pass being run. */
#ifndef NF_CPU_BACKWARD_JOB_H
#define NF_CPU_BACKWARD_JOB_H

#include "backend_cpu/backward/plan.h"
#include "backend_cpu/job.h"

typedef struct nf_cpu_backward_job {
    nf_cpu_job base; /* that of the plan's `statistic` */
    const nf_backward_pass *pass;
    nf_cpu_backward_plan plan;
    nf_view records, sums; /* to be read: the pass's, or what the split method has put in scratch */
} nf_cpu_backward_job;

/* Needs `pass`, `plan`, and the base's kernels, workspaces and scratch. */
void nf_cpu_run_backward(nf_cpu_backward_job *job);

/* Tiles ---------------------------------------------------------------------------------------- */

/* What a program reads and writes. Tables have an element for each group of a band. */
enum nf_cpu_role {
    NF_CPU_X,
    NF_CPU_DY,
    NF_CPU_DX,
    NF_CPU_SHIFT, /* tables: the forward's coefficients, */
    NF_CPU_SCALE,
    NF_CPU_OFFSET,
    NF_CPU_FACTOR_0, /* the factors made of S0 and S1, */
    NF_CPU_FACTOR_1,
    NF_CPU_S0, /* and those sums while they are added up */
    NF_CPU_S1,
    NF_CPU_HELD_N, /* a band's n and g, kept from the first visit for the second */
    NF_CPU_HELD_G,
    NF_CPU_OPERANDS,
    NF_CPU_GRADIENTS = NF_CPU_OPERANDS + NF_PASS_MAX_OPERANDS,
    NF_CPU_ROLES = NF_CPU_GRADIENTS + NF_PASS_MAX_OPERANDS
};

/* How a program uses a role. Without ANY_DTYPE it sees f32. */
enum {
    NF_CPU_READS = 1,
    NF_CPU_WRITES = 2,
    NF_CPU_STREAMS = 4,
    NF_CPU_ADDS = 8,
    NF_CPU_ANY_DTYPE = 16
};

/* Leads a view to its port: in place, as a scalar, or through a stage. */
typedef struct nf_cpu_binding {
    nf_view view;
    unsigned use;
    float *stage;
    float scalar;       /* a 16-bit scalar, widened */
    const char *staged; /* where the tile that is in the stage starts in the view, or NULL */
    int staged_count;
    nf_cpu_walk terms; /* ADDS: where the terms in the stage belong */
} nf_cpu_binding;

/* A program, and the roles that it uses. */
typedef struct nf_cpu_visit {
    nf_cpu_backward_program program;
    uint32_t roles;
} nf_cpu_visit;

/* One thread's state. */
typedef struct nf_cpu_visitor {
    const nf_cpu_backward_job *job;
    nf_cpu_workspace *workspace;
    uint32_t bound; /* roles */
    int stage_count;
    nf_cpu_binding bindings[NF_CPU_ROLES];
    nf_cpu_port ports[NF_CPU_ROLES], tapes[NF_CPU_TAPES], constants[NF_BACKWARD_MAX_STEPS];
    nf_cpu_visit first, second;
    bool before_is_open; /* the workspace's chain */
} nf_cpu_visitor;

/* Gives a role its port, at its first use. The view may be moved later, but keeps its strides. */
void nf_cpu_bind(nf_cpu_visitor *visitor, int role, const nf_view *view, unsigned use);

/* Runs a program on each tile of a box. All its sums are up to date afterwards. */
void nf_cpu_visit_box(nf_cpu_visitor *visitor, const nf_cpu_visit *visit, const nf_cpu_box *box);

/* Programs ------------------------------------------------------------------------------------- */

/* The first visit finds S0, S1 and the gradients after the statistic, and the second the rest.
 * Unless the plan says `twice`, the first does it all. */
enum { NF_CPU_FIRST_VISIT = 1, NF_CPU_SECOND_VISIT = 2 };

/* Readies a visitor for the visits in the mask. */
void nf_cpu_open_visitor(nf_cpu_visitor *visitor, const nf_cpu_backward_job *job,
                         nf_cpu_workspace *workspace, unsigned visits);

/* Hints, which change no result. The first says whether the pass has the steps of an nf_cpu_layer.
 */
bool nf_cpu_is_layer(const nf_backward_pass *pass);
void nf_cpu_find_layer(const nf_cpu_visitor *visitor, nf_cpu_visit *visit);
void nf_cpu_add_lookouts(const nf_cpu_visitor *visitor, nf_cpu_visit *visit);

/* Groups --------------------------------------------------------------------------------------- */

/* Moves the tables to a band, fills in its coefficients, and gives its summaries. */
nf_cpu_summaries nf_cpu_enter_band(nf_cpu_visitor *visitor, const nf_cpu_box *band);

/* S0 and S1 of each group of a band. */
typedef struct nf_cpu_group_sums {
    double *of[2];
} nf_cpu_group_sums;

/* Gives zeroed tables of the workspace. */
nf_cpu_group_sums nf_cpu_empty_sums(nf_cpu_workspace *workspace, int64_t groups);
void nf_cpu_read_sums(const nf_view *view, const nf_cpu_box *band, nf_cpu_group_sums sums);
void nf_cpu_write_sums(const nf_view *view, const nf_cpu_box *band, nf_cpu_group_sums sums);

void nf_cpu_set_factors(nf_cpu_visitor *visitor, const nf_cpu_summaries *summaries,
                        nf_cpu_group_sums sums, int64_t groups);

/* The number of a band's first group. The others follow it. */
static inline int64_t nf_cpu_first_group(const nf_cpu_box *whole, const nf_cpu_box *band)
{
    const int64_t slab = band->start[NF_K0] * whole->size[NF_K1] + band->start[NF_K1];
    return slab * whole->size[NF_K2] + band->start[NF_K2];
}

/* Broadcast gradients -------------------------------------------------------------------------- */

/* The partial sums of an operand's gradient that belong to the task in which the box starts. */
nf_view nf_cpu_partials_at(const nf_cpu_backward_job *job, int operand, const nf_cpu_box *box);

/* Has the visitor add to those of the box's task. */
void nf_cpu_use_partials(nf_cpu_visitor *visitor, const nf_cpu_box *box);

/* The same, and zeroes them. */
void nf_cpu_clear_partials(nf_cpu_visitor *visitor, const nf_cpu_box *task);

/* Adds up the partial sums, and writes the gradients. */
void nf_cpu_merge_partials(const nf_cpu_backward_job *job);

#endif
