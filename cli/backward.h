/* What a backward workload adds to a problem. */
#ifndef NF_CLI_BACKWARD_H
#define NF_CLI_BACKWARD_H

#include "problem.h"

/* Makes dy of y, and adds a gradient for x and each operand, and the records of the one norm. */
void backward_describe(problem *p);

/* Gives the gradients their arguments. */
void backward_bind_gradients(problem *p);

/* Also gives the norm its records. */
void backward_bind(problem *p);

/* Allocates the records, runs forward to fill them, and prepares the backward call. */
nf_status backward_prepare(problem *p, nf_context *context);

nf_status backward_run(const problem *p, nf_stream *stream);
nf_status backward_explain(const problem *p, nf_stream *stream, char *text, size_t capacity);

#endif
