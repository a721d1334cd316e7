/* A pass being run: what its threads share, what each one owns, and the parts that every method
 * is made of. */
#ifndef NF_BACKEND_CPU_FORWARD_JOB_H
#define NF_BACKEND_CPU_FORWARD_JOB_H

#include "backend_cpu/backward/workspace.h"
#include "backend_cpu/chain.h"
#include "backend_cpu/crowding.h"
#include "backend_cpu/forward/plan.h"
#include "backend_cpu/threads.h"
#include "backend_cpu/windows/kernels.h"

#include <stdatomic.h>

enum { NF_CPU_TABLE_LENGTH = NF_CPU_PANEL_GROUPS + NF_CPU_SLACK };

/* Statistics are numbered: 0 is the main one, and the inner ones count from 1 in their order. The
 * main one may use this many tables of summaries, and each inner one has another. */
enum { NF_CPU_MAIN_SUMMARIES = 4 };

/* One thread's memory. It belongs to the queue, and a pass touches only the pages it needs. */
struct nf_cpu_workspace {
    nf_cpu_chain before, after; /* the statistic */
    nf_cpu_chain uniform;       /* between those two, on a value for each group */
    _Alignas(NF_CPU_LINE) float held[NF_CPU_HELD_VALUES + NF_CPU_SLACK];
    float slots[NF_PASS_MAX_SLOTS][NF_CPU_HELD_VALUES / 2 + NF_CPU_SLACK]; /* held or uniform */
    float coefficients[NF_PASS_MAX_STATISTICS][3][NF_CPU_TABLE_LENGTH];
    double summaries[NF_CPU_MAIN_SUMMARIES + NF_PASS_MAX_STATISTICS - 1][3][NF_CPU_TABLE_LENGTH];
    union {
        nf_cpu_backward_workspace backward;
        nf_cpu_window_workspace windows;
    };
    nf_cpu_slab_workspace slabs;
    _Alignas(NF_CPU_LINE) atomic_int next_slice; /* of its part of a balanced job */
    _Alignas(NF_CPU_LINE) nf_cpu_crowding crowding[NF_CPU_JOB_SIZES]; /* only the first thread's */
};

static inline nf_cpu_summaries nf_cpu_summary_table(nf_cpu_workspace *workspace, int which)
{
    double(*table)[NF_CPU_TABLE_LENGTH] = workspace->summaries[which];
    return (nf_cpu_summaries){table[0], table[1], table[2]};
}

static inline nf_cpu_summaries nf_cpu_inner_summaries(nf_cpu_workspace *workspace, int number)
{
    return nf_cpu_summary_table(workspace, NF_CPU_MAIN_SUMMARIES + number - 1);
}

static inline nf_cpu_coefficients nf_cpu_coefficient_table(nf_cpu_workspace *workspace, int number)
{
    float(*table)[NF_CPU_TABLE_LENGTH] = workspace->coefficients[number];
    return (nf_cpu_coefficients){table[0], table[1], table[2]};
}

/* A band fills at most half of `held`, which leaves room for its exponentials. */
static inline float *nf_cpu_exponentials(nf_cpu_workspace *workspace)
{
    return workspace->held + NF_CPU_HELD_VALUES / 2;
}

struct nf_cpu_job {
    const nf_pass *pass;
    nf_cpu_plan plan;
    const nf_cpu_kernels *kernels;
    nf_cpu_workspace *workspaces; /* one for each thread */
    void *scratch;
};

/* Shares tasks among the plan's threads. Data that fits their caches stays with the same thread. */
static inline void nf_cpu_share_out(const nf_cpu_job *job, int64_t tasks, nf_cpu_share *share)
{
    if (job->plan.prefetches)
        nf_cpu_parallel_balanced(job, nf_cpu_team_of(&job->plan), tasks, share);
    else
        nf_cpu_parallel(job, nf_cpu_team_of(&job->plan), tasks, share);
}

/* Runs the plan's method, which is one of those after it. */
void nf_cpu_run_job(const nf_cpu_job *job);
void nf_cpu_run_pointwise(const nf_cpu_job *job);
void nf_cpu_run_bands(const nf_cpu_job *job);
void nf_cpu_run_resident(const nf_cpu_job *job);
void nf_cpu_run_split(const nf_cpu_job *job);
void nf_cpu_run_running_sums(const nf_cpu_job *job);
void nf_cpu_run_merge(const nf_cpu_job *job);
void nf_cpu_run_windows(const nf_cpu_job *job);

/* Rows of a chain that adds: `count` of `width` values, `pitch` apart from `position` on. */
typedef struct nf_cpu_rows {
    int64_t position, pitch, count, width;
} nf_cpu_rows;

/* Leaves their sums in `held`. */
void nf_cpu_add_rows(nf_cpu_workspace *workspace, nf_cpu_rows rows);

/* A quick test of those sums, which may also say no to huge ones. */
bool nf_cpu_are_sums_finite(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t width);

/* Adds them again in double, for the totals that are not finite. It overwrites `held`. */
void nf_cpu_redo_overflowed_rows(nf_cpu_workspace *workspace, nf_cpu_rows rows, double *totals);

/* Runs any method but the split one, slab by slab. */
void nf_cpu_run_slabs(const nf_cpu_job *job);

/* The split method's first or second go over the values: of one piece, and of all, in slabs. */
void nf_cpu_run_piece(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t unit_index,
                      int64_t piece, bool normalizes);
void nf_cpu_run_pieces_in_slabs(const nf_cpu_job *job, bool normalizes);

/* Summarizes one long row or one strip of columns, into a table of the workspace. */
nf_cpu_summaries nf_cpu_summarize_box(const nf_cpu_job *job, nf_cpu_workspace *workspace,
                                      const nf_cpu_box *box);

/* Chains --------------------------------------------------------------------------------------- */

nf_cpu_box nf_cpu_whole_box(const nf_cpu_job *job);

bool nf_cpu_same_start(const nf_view *a, const nf_view *b);

/* Work in place has just read the lines it writes, so there is no read for streaming to save. */
bool nf_cpu_is_read_too(const nf_pass *pass, const nf_view *output);

static inline bool nf_cpu_is_streamed(const nf_cpu_job *job, const nf_view *output)
{
    return job->plan.streams && !nf_cpu_is_read_too(job->pass, output) &&
           !(job->plan.is_in_slab && nf_cpu_is_buffered(&job->workspaces->slabs, output));
}

/* Opens `before`, from x to `held`. Unless it `writes`, its stores only round. */
void nf_cpu_open_before(const nf_cpu_job *job, nf_cpu_workspace *workspace, const nf_cpu_box *box,
                        bool writes);

/* The same, but it adds its values to `held`. */
void nf_cpu_open_adding(const nf_cpu_job *job, nf_cpu_workspace *workspace, const nf_cpu_box *box,
                        bool writes);

/* Opens both chains of running sums: `before` adds, and `after` starts from `held`. For a mean it
 * divides by the first of the workspace's scales. */
void nf_cpu_open_summing(const nf_cpu_job *job, nf_cpu_workspace *workspace, const nf_cpu_box *box);

/* Takes some groups of rows through the inner statistics, whose tables it fills, and on to `held`.
 * It reopens `before`. */
void nf_cpu_run_inner_statistics(const nf_cpu_job *job, nf_cpu_workspace *workspace,
                                 const nf_cpu_box *box, int64_t first, int64_t groups, bool writes);

/* Opens `uniform`, which takes the results of a reduction through the plan's uniform steps. */
void nf_cpu_open_uniform(const nf_cpu_job *job, nf_cpu_workspace *workspace, const nf_cpu_box *box);

/* What `after` starts from. */
enum nf_cpu_source { NF_CPU_FROM_X, NF_CPU_FROM_HELD, NF_CPU_FROM_EXPONENTIALS };

/* Opens `after`, which applies the workspace's coefficients and ends in y. If the pass reduces,
 * it ignores the source, and has one value for each group of the box. */
void nf_cpu_open_after(const nf_cpu_job *job, nf_cpu_workspace *workspace, const nf_cpu_box *box,
                       enum nf_cpu_source source);

/* The same two, with the values held in f32 in one of the pass's outputs instead of in `held`: in
 * y, or in the operand of a store that is the last step before the statistic. */
void nf_cpu_open_before_into(const nf_cpu_job *job, nf_cpu_workspace *workspace,
                             const nf_cpu_box *box, const nf_view *holder);
void nf_cpu_open_after_from(const nf_cpu_job *job, nf_cpu_workspace *workspace,
                            const nf_cpu_box *box, const nf_view *holder);

/* Has the chain prefetch x and the large operands, `count` places further along `axis`. */
void nf_cpu_prefetch_along(const nf_cpu_job *job, nf_cpu_chain *chain, enum nf_pass_axis axis,
                           int64_t count);

/* The same for only the operands of some steps. */
void nf_cpu_prefetch_operands(const nf_cpu_job *job, nf_cpu_chain *chain, int begin, int end,
                              enum nf_pass_axis axis, int64_t count);

/* Has the sweeps of the rows from number `first` on prefetch the next band of x, if that is dense.
 */
void nf_cpu_prefetch_in_sweep(const nf_pass *pass, int64_t first, int64_t band,
                              nf_cpu_panel *panel);

/* As nf_cpu_prefetch_along, a little further in the order of the chain's box. */
void nf_cpu_prefetch_onward(const nf_cpu_job *job, nf_cpu_chain *chain);

/* Records -------------------------------------------------------------------------------------- */

void nf_cpu_read_record(const char *from, const nf_cpu_summaries *summaries, int64_t i);

/* Turns the summaries of `groups` groups, from number `first` on, into coefficients. It reads
 * them from the records if those are given, and else writes records and running statistics. */
void nf_cpu_conclude(const nf_cpu_job *job, const nf_cpu_summaries *summaries, int64_t first,
                     int64_t groups, const nf_cpu_coefficients *coefficients);

#endif
