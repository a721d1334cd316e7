/* A GPU's compiled kernels beside its interpreter. Only the main thread may call these. */
#ifndef NF_TESTS_COMPILED_H
#define NF_TESTS_COMPILED_H

#include "harness/trial.h"

/* Contexts like the target's that always compile, and that never do. The first skips the test where
 * there is no compiler. */
nf_context *compiling_context(void);
nf_context *interpreting_context(void);
void close_compiling_contexts(void);

/* Runs a predicted trial in both. Each run must meet its bounds, the first must have no interpreted
 * kernel and the second no compiled one, and their bits must agree. Returns whether the second
 * had an interpreted kernel, which it has not if all are built in. */
bool check_compiled(trial *t);

#endif
