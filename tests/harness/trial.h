/* One case made real: its tensors on the target, its steps, and what the reference expects.
 *
 * These report failures and go on, so that any thread may use them. */
#ifndef NF_TESTS_TRIAL_H
#define NF_TESTS_TRIAL_H

#include "harness/buffer.h"

enum { EXPLAIN_TEXT = 2048 };

typedef struct trial {
    const test_case *c;
    nf_context *context; /* the target's, unless changed before trial_load */
    nf_stream *stream;

    buffer *x, *y;
    size_t count;
    nf_step steps[NF_MAX_STEPS + 1];
    buffer *tensors[NF_MAX_STEPS + 1][REF_SLOTS];

    int buffer_count;
    buffer *buffers[(NF_MAX_STEPS + 1) * REF_SLOTS + 2];
    double peak; /* the largest magnitude after any step; NaN if there was one */
} trial;

/* The arguments that nf_run and its relatives begin with. */
#define RUN_ARGUMENTS(t) (t)->stream, &(t)->x->view, (t)->steps, (t)->count, &(t)->y->view

/* Runs the case and checks it. */
void check_case(const test_case *c);

/* The same in stages. The case must outlive the trial. */
trial *trial_plan(const test_case *c); /* shapes, strides and steps, without memory */
void trial_fill(trial *t);             /* the data */
void trial_predict(trial *t);          /* the reference */
bool trial_load(trial *t);             /* allocates and uploads; again, it restores the memory */
trial *trial_open(const test_case *c); /* those four */
bool trial_run(trial *t);              /* nf_run, then trial_check */
bool trial_check(trial *t);            /* outputs are right, and nothing else has changed */
void trial_check_untouched(trial *t);  /* nothing at all has changed */
void trial_close(trial *t);

/* For queries about a planned trial: lays its tensors side by side in `pool`, without data. */
void trial_place(trial *t, const nf_tensor *pool);

/* Reports `fault` with the trial's chain, tensors and kernels. */
void trial_report(const trial *t, const char *fault);

/* A hash of the bits of every output, after trial_check. */
uint64_t trial_digest(const trial *t);

/* Restores the memory and runs, on a new stream unless `cpu_threads` is 0. Reports `fault` if the
 * digest differs. */
void trial_rerun(trial *t, int cpu_threads, uint64_t digest, const char *fault);

#endif
