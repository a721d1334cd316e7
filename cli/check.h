/* Checks a problem that is too large to check whole. */
#ifndef NF_CLI_CHECK_H
#define NF_CLI_CHECK_H

#include "problem.h"

/* Runs the whole problem and compares slices of every output with the float64 reference. Slices
 * hold whole groups, the first and the last among them. A value outside its bound is a failure. */
nf_status check_problem(const problem *p, nf_stream *stream);

/* Checks the user's chain on tensors of its own. `is_checked` stays false if the chain is too large
 * at any shape that it takes, or makes nothing finite of random data. */
nf_status check_chain(const problem *p, nf_context *context, bool *is_checked);

/* What the checks share ------------------------------------------------------------------------ */

/* Along an axis a slice holds `length` positions, from a multiple of `granule`. */
typedef struct slicing {
    int64_t granule[NF_MAX_RANK], length[NF_MAX_RANK];
    int count;
} slicing;

/* The first slice, the last, then random ones. */
void place_slice(const problem *p, const slicing *plan, int index, int64_t *start);
nf_status cut_slice(problem *slice, const slicing *plan, const int64_t *start);

ref_shape shape_of(const nf_tensor *tensor);
nf_status read_input(nf_stream *stream, const nf_tensor *tensor, ref_array *array);
nf_status compare_output(const problem *slice, nf_stream *stream, int t, const int64_t *start,
                         const ref_array *want);

nf_status check_backward(const problem *p, nf_stream *stream, const slicing *plan);

#endif
