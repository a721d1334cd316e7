/* The user's own chain as a problem. Only problem.c calls these. */
#ifndef NF_CLI_CHAIN_PROBLEM_H
#define NF_CLI_CHAIN_PROBLEM_H

#include "problem.h"

/* Gives each step the tensors that it needs. It fails if the steps don't fit the shape. */
nf_status chain_describe(problem *p, nf_dtype dtype);

void chain_bind(problem *p);

/* Runs forward to fill the records, and prepares the backward call. */
nf_status chain_prepare_backward(problem *p, nf_stream *stream);

#endif
