/* A product being run. Its output is cut into *tiles*. A thread sums a tile over the whole depth in
 * its own part of the scratch, and then runs the epilogue on it. The order of an output's additions
 * doesn't depend on its tile, so the number of threads changes no bits. */
#ifndef NF_CPU_PRODUCTS_JOB_H
#define NF_CPU_PRODUCTS_JOB_H

#include "backend_cpu/forward/job.h"
#include "backend_cpu/products/blas.h"
#include "backend_cpu/scalar.h"
#include "core/product.h"

/* The arrays that each thread has in scratch. */
enum nf_cpu_buffer {
    NF_CPU_LEFT,
    NF_CPU_RIGHT,
    NF_CPU_ROWS,
    NF_CPU_SUMS,
    NF_CPU_TOTALS,
    NF_CPU_TURNED, /* some of the sums, transposed */
    NF_CPU_BUFFERS
};

typedef struct nf_cpu_linear_plan {
    /* A narrow output would leave most lanes empty, so it is computed transposed. The rest of the
     * plan is of that product, in which x and the weight have changed places. */
    bool transposed;
    int64_t m, n;
    nf_factor x, weight;
    bool few_rows;         /* the weight is read where it lies */
    bool pairs;            /* two bf16 along the depth are moved and counted as one float */
    int64_t k;             /* the whole depth */
    int64_t rows, columns; /* of a tile */
    int64_t strip, depth;  /* of the part of the weight that is packed at a time */
} nf_cpu_linear_plan;

typedef struct nf_cpu_convolution_plan {
    /* Lanes are the output channels of one group, or one channel of each group. The other index
     * picks the *slice*. */
    bool lanes_are_groups;
    int64_t slices, lanes;
    bool channels_last;
    int64_t images, size[2], columns; /* of a tile */
    int64_t taps[2], depth;           /* of a *stage*, the terms that are packed at a time */
    int64_t left_pitch, tap_pitch;    /* floats in a packed pixel, and in a packed tap */
    int64_t fold_stages;              /* between folds */
} nf_cpu_convolution_plan;

typedef struct nf_cpu_product_job {
    nf_cpu_job base; /* its plan gives the threads, and says how the epilogue stores */
    const nf_product *product;
    const nf_cpu_product_kernels *kernels;
    enum nf_cpu_blas_use blas;
    bool has_fast_pairs;
    nf_cpu_linear_plan linear;
    nf_cpu_convolution_plan convolution;
    int64_t tiles;
    int64_t floats[NF_CPU_BUFFERS];
} nf_cpu_product_job;

/* Planning ------------------------------------------------------------------------------------- */

/* Fills in a job that has its `blas` and `has_fast_pairs`, and its kernels and workspaces in
 * `base`. Running it then needs only scratch. */
void nf_cpu_plan_product(nf_cpu_product_job *job, const nf_product *product, int threads,
                         int64_t cache_bytes);
size_t nf_cpu_product_scratch(const nf_cpu_product_job *job);
void nf_cpu_describe_product(const nf_cpu_product_job *job, nf_text *text);
void nf_cpu_run_product(const nf_cpu_product_job *job);

/* Each sets its own plan, `tiles` and `floats`. */
void nf_cpu_plan_linear(nf_cpu_product_job *job);
void nf_cpu_plan_convolution(nf_cpu_product_job *job);

static inline int64_t pad_to(int64_t value, int64_t multiple)
{
    return divide_up(value, multiple) * multiple;
}

/* The smallest part that cuts `size` into as few parts as `limit` does. */
static inline int64_t even_part(int64_t size, int64_t limit)
{
    return divide_up(size, divide_up(size, limit));
}

/* Running -------------------------------------------------------------------------------------- */

/* One thread's state. */
typedef struct nf_cpu_worker {
    nf_cpu_job job; /* runs `epilogue` */
    nf_pass epilogue;
    nf_cpu_workspace *workspace;
    const nf_cpu_product_kernels *kernels;
    float *left, *right, *sums, *totals, *turned;
    nf_cpu_row *rows;
    bool left_is_tiny; /* of packed pairs */
} nf_cpu_worker;

void nf_cpu_open_worker(nf_cpu_worker *worker, const nf_cpu_product_job *job,
                        nf_cpu_workspace *workspace);

nf_cpu_share nf_cpu_run_linear_tiles, nf_cpu_run_convolution_tiles;

/* Call before more is added to `count` sums, once they have taken NF_CPU_CHAINS chains. After the
 * last addition, sums that were ever folded must be unfolded. */
void nf_cpu_fold_sums(const nf_cpu_worker *worker, int64_t at, int64_t count, bool first);

/* Runs the epilogue on a box of the output. `sums` is its first value, with these strides. */
void nf_cpu_finish_box(nf_cpu_worker *worker, const nf_cpu_box *box, float *sums,
                       const int64_t stride[NF_PASS_AXES]);

static inline const char *factor_at(const nf_factor *factor, int64_t element)
{
    return (const char *)factor->data + (factor->offset + element * element_bytes(factor->dtype));
}

#endif
