/* One case made real: its tensors on the target, its steps, and what the reference expects.
 *
 * These report failures and go on, so that any thread may use them. */
#ifndef NF_TESTS_TRIAL_H
#define NF_TESTS_TRIAL_H

#include "harness/buffer.h"

enum { EXPLAIN_TEXT = 4096, MAX_TRIAL_TENSORS = (NF_MAX_STEPS + 1) * REF_SLOTS + 2 };

typedef struct trial {
    const test_case *c;
    nf_context *context; /* the target's, unless changed before trial_load */
    nf_stream *stream;

    buffer *x, *y; /* y is dy in a backward case */
    size_t count;
    nf_step steps[NF_MAX_STEPS + 1];
    buffer *tensors[NF_MAX_STEPS + 1][REF_SLOTS];

    size_t gradient_count;
    nf_gradient gradients[MAX_TRIAL_TENSORS];
    buffer *tensor_gradients[NF_MAX_STEPS + 1][REF_SLOTS];

    int buffer_count;
    buffer *buffers[2 * MAX_TRIAL_TENSORS];
    double peak;      /* the largest magnitude after any step; NaN if there was one */
    double looseness; /* of y, or of the gradient that the first step passes back */
} trial;

/* The arguments that nf_run and its relatives begin with. */
#define RUN_ARGUMENTS(t) (t)->stream, &(t)->x->view, (t)->steps, (t)->count, &(t)->y->view
#define BACKWARD_ARGUMENTS(t) RUN_ARGUMENTS(t), (t)->gradients, (t)->gradient_count

/* nf_run_with and its relatives, or in a backward case those of nf_backward. */
nf_status trial_call(const trial *t, const nf_run_options *options);
nf_status trial_prepare(const trial *t);
nf_status trial_scratch_size(const trial *t, size_t *bytes);
nf_status trial_explain(const trial *t, char *text, size_t capacity);

/* Runs the case and checks it. */
void check_case(const test_case *c);

/* The same in stages. The case must outlive the trial. */
trial *trial_plan(const test_case *c); /* shapes, strides and steps, without memory */
void trial_fill(trial *t);             /* the data */
void trial_predict(trial *t);          /* the reference */
bool trial_load(trial *t);             /* allocates and uploads; again, it restores the memory */
trial *trial_open(const test_case *c); /* those four */
bool trial_run(trial *t);              /* the call, then trial_check */
bool trial_check(trial *t);            /* outputs are right, and nothing else has changed */
void trial_check_untouched(trial *t);  /* nothing at all has changed */
void trial_close(trial *t);

/* For calls that must be refused: a trial without the reference, and its end. */
trial *trial_open_unpredicted(const test_case *c);
void trial_close_untouched(trial *t);

/* A tensor of the trial: a new one, unless the spec's name is taken. */
buffer *trial_add_buffer(trial *t, tensor_spec spec, const char *label, bool holds_records);

/* The sum of the bounds over that of the magnitudes. A check proves little unless it is small. */
double looseness_of(const ref_array *want);

/* For queries about a planned trial: lays its tensors side by side in `pool`, without data. */
void trial_place(trial *t, const nf_tensor *pool);

/* Reports `fault` with the trial's chain, tensors and kernels. */
void trial_report(const trial *t, const char *fault);

/* A hash of the bits of every output, after trial_check. */
uint64_t trial_digest(const trial *t);

/* Restores the memory and runs, on a new stream unless `cpu_threads` is 0. Reports `fault` if the
 * digest differs. */
void trial_rerun(trial *t, int cpu_threads, uint64_t digest, const char *fault);

/* Only an OpenCL device may. */
bool device_flushes_subnormals(void);

#endif
