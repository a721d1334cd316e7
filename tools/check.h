/* Checks a problem that is too large to check whole. */
#ifndef NF_TOOLS_CHECK_H
#define NF_TOOLS_CHECK_H

#include "problem.h"

/* Runs the whole problem and compares slices of every output with the float64 reference. Slices
 * hold whole groups, the first and the last among them. A value outside its bound is a failure. */
nf_status check_problem(const problem *p, nf_stream *stream);

#endif
