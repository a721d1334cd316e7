/* A backward pass being run. */
#ifndef NF_CPU_BACKWARD_JOB_H
#define NF_CPU_BACKWARD_JOB_H

#include "backend_cpu/backward/plan.h"
#include "backend_cpu/forward/job.h"

typedef struct nf_cpu_backward_job {
    nf_cpu_job base; /* that of the plan's `statistic` */
    const nf_backward_pass *pass;
    nf_cpu_backward_plan plan;
    nf_view records, sums; /* to be read: the pass's, or what the split method has put in scratch */
} nf_cpu_backward_job;

/* Needs `pass`, `plan`, and the base's kernels, workspaces and scratch. */
void nf_cpu_run_backward(nf_cpu_backward_job *job);

/* Rounds --------------------------------------------------------------------------------------- */

/* A *round* makes some of the visits to each block, or to each task. */
typedef struct nf_cpu_round {
    int first_visit, end_visit;
    unsigned axes; /* along which it takes one task at a time */
    void (*run)(nf_cpu_visitor *visitor, const nf_cpu_box *box);
} nf_cpu_round;

/* Shares the plan's blocks, tasks or slabs among the threads. `share` passes them on to the second.
 */
void nf_cpu_share_round(const nf_cpu_backward_job *job, nf_cpu_share *share);
void nf_cpu_run_round(const nf_cpu_backward_job *job, nf_cpu_workspace *workspace,
                      const nf_cpu_round *round, int64_t begin, int64_t end);

/* Tiles ---------------------------------------------------------------------------------------- */

/* Gives a role that has none its port. The view may be moved later, but keeps its strides. */
void nf_cpu_bind(nf_cpu_visitor *visitor, int role, const nf_view *view, unsigned use);

/* Call when the tables of these roles have changed. Short rows take them through a stage. */
void nf_cpu_spread_tables(nf_cpu_visitor *visitor, int first_role, int count, int64_t groups);

/* Runs a program on each tile of a box. All its sums are up to date afterwards. */
void nf_cpu_visit_box(nf_cpu_visitor *visitor, const nf_cpu_visit *visit, const nf_cpu_box *box);

/* Programs ------------------------------------------------------------------------------------- */

/* Each visit finds S0 and S1 of one statistic, from the last back, and the gradients after it. A
 * last visit finds the rest. Unless the plan says `twice`, the first does it all. */
static inline int nf_cpu_visit_count(const nf_cpu_backward_job *job)
{
    return job->plan.twice ? job->pass->forward.inner_count + 2 : 1;
}

/* The number of the statistic whose sums a visit finds, if that is not the last. */
static inline int nf_cpu_statistic_of_visit(const nf_pass *pass, int visit)
{
    return visit == 0 ? 0 : pass->inner_count + 1 - visit;
}

/* The index of the step that is an inner statistic. */
static inline int nf_cpu_inner_step(const nf_pass *pass, int number)
{
    int index = -1;
    while (number > 0)
        number -= pass->steps[++index].op == NF_OP_STATISTIC;
    return index;
}

static inline enum nf_statistic nf_cpu_kind_of_statistic(const nf_pass *pass, int number,
                                                         float *eps)
{
    if (number == 0) {
        *eps = pass->eps;
        return pass->statistic;
    }
    const nf_pass_step *step = &pass->steps[nf_cpu_inner_step(pass, number)];
    *eps = step->a;
    return step->statistic;
}

/* Readies a visitor for the visits from `first` up to `end`. */
void nf_cpu_open_visitor(nf_cpu_visitor *visitor, const nf_cpu_backward_job *job,
                         nf_cpu_workspace *workspace, int first, int end);

/* Hints, which change no result. The first says whether the pass has the steps of an nf_cpu_layer.
 */
bool nf_cpu_is_layer(const nf_backward_pass *pass);
bool nf_cpu_is_layer_weight(const nf_backward_pass *pass, int operand);
void nf_cpu_find_layer(const nf_cpu_visitor *visitor, nf_cpu_visit *visit);
void nf_cpu_prune(const nf_cpu_visitor *visitor, nf_cpu_visit *visit);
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

void nf_cpu_set_factors(nf_cpu_visitor *visitor, int number, const nf_cpu_summaries *summaries,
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
