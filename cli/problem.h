/* A workload as tensors and steps. */
#ifndef NF_CLI_PROBLEM_H
#define NF_CLI_PROBLEM_H

#include "fill.h"
#include "workloads.h"

/* In a backward workload TENSOR_Y is dy, and the gradients follow the operands. A step has at most
 * five tensors and two gradients. */
enum { TENSOR_X, TENSOR_Y, FIRST_OPERAND, MAX_TENSORS = FIRST_OPERAND + NF_MAX_STEPS * 7 + 2 };

enum { KERNELS_TEXT_BYTES = 16384 };

enum { TENSOR_WEIGHT = FIRST_OPERAND }; /* a product's, which has a shape of its own */

typedef enum tensor_use { USE_NONE, USE_READ = 1, USE_WRITTEN = 2, USE_UPDATED = 3 } tensor_use;

typedef struct problem_tensor {
    tensor_use use;
    nf_tensor view;     /* with the rank of x, and size 1 along the axes that it doesn't span */
    nf_tensor argument; /* the view in the shape that the call takes */
    nf_tensor storage;  /* the flat allocation under it */
    int gradient;       /* in a backward workload, its index in `tensors`; 0 if it has none */

    /* Only in the user's chain, where each view has its argument's shape. */
    enum ref_slot slot;
    fill_kind fill;
    int64_t indices; /* how many FILL_INDICES draws from */
} problem_tensor;

typedef struct problem_step {
    ref_step recipe;
    int first_operand, operand_count; /* in `tensors`, in the order of the reference's slots */
    ref_shape result;                 /* only in the user's chain */
} problem_step;

/* The steps point into the tensors, so a copy of this struct needs problem_bind. */
typedef struct problem {
    const workload *row;
    ref_shape value; /* after the product, if there is one, and before any reduction */
    int tensor_count, step_count;
    problem_tensor tensors[MAX_TENSORS]; /* x, y, then the operands in the order of the steps */
    problem_step chain[NF_MAX_STEPS];
    nf_step steps[NF_MAX_STEPS];
    double flops; /* of its products */

    /* Only in a backward workload. */
    nf_tensor records;
    size_t gradient_count;
    nf_gradient gradients[MAX_TENSORS / 2];
} problem;

/* Lays the row out, with no memory. A `dtype` of 0 means the row's own. Only the user's chain
 * can fail. */
nf_status problem_describe(problem *p, const workload *row, nf_dtype dtype);

/* The least that a run must move: each input read once and each output written once. */
size_t problem_traffic(const problem *p);

/* The operations of a product that takes longer to compute than to move; otherwise 0. */
double problem_flops(const problem *p);

/* A copy of this many bytes has the same traffic. The storage of x and of y each hold it. */
size_t problem_copy_bytes(const problem *p);

/* Gives the inputs random values and the outputs NaN. Release the problem even after a failure. */
nf_status problem_allocate(problem *p, nf_context *context);
void problem_release(problem *p, nf_context *context);

/* Makes the steps from the views as they are now, which may be slices of the row's. */
void problem_bind(problem *p);

nf_status problem_run(const problem *p, nf_stream *stream);
nf_status problem_explain(const problem *p, nf_stream *stream, char *text, size_t capacity);

#endif
