/* The kernels of products, compiled once per instruction set. Apart from an nf_cpu_matrix they
 * work on scratch, where rows are padded to whole vectors and the padding holds anything. */
#ifndef NF_CPU_PRODUCTS_KERNELS_H
#define NF_CPU_PRODUCTS_KERNELS_H

#include "backend_cpu/kernels.h"

enum { LINE_FLOATS = NF_CPU_LINE / sizeof(float) };

/* A sum errs by up to 2^-24 of itself for each addition in sequence, and 1.1e-5 is allowed. So a
 * register takes NF_CPU_CHAIN terms, and memory NF_CPU_CHAINS of those before they are folded. */
enum { NF_CPU_CHAIN = 128, NF_CPU_CHAINS = 32 };

/* The deepest block of multiply_unpacked, when the right factor is dense along the depth and when
 * it is dense along the columns. The sums are folded after each such block. */
enum { NF_CPU_DOT_DEPTH = 4096, NF_CPU_LINES_DEPTH = 1024 };

typedef struct nf_cpu_matrix {
    const char *data;
    nf_dtype dtype;
    int64_t rows, columns;
    int64_t row_stride, column_stride; /* in elements */
} nf_cpu_matrix;

/* Where a row of the left factor starts, and the row of sums that it adds to; in floats. */
typedef struct nf_cpu_row {
    int32_t left, sums;
} nf_cpu_row;

/* The right factor is in *panels* of [depth][panel_columns]. */
typedef struct nf_cpu_block {
    const float *left, *right;
    float *sums;
    const nf_cpu_row *rows;
    int64_t row_count, columns, depth;
    bool overwrites; /* the sums hold nothing yet */
} nf_cpu_block;

typedef void nf_cpu_multiplier(const nf_cpu_block *block);

struct nf_cpu_product_kernels {
    int lanes, panel_columns;
    bool beats_blas; /* measured to be faster than OpenBLAS, so that is not opened */

    /* Converts a matrix to rows of f32, `pitch` floats apart. */
    void (*pack)(const nf_cpu_matrix *from, float *to, int64_t pitch);

    /* sums[row][column] += left[row][i] * right[i][column], for each i below the depth. */
    nf_cpu_multiplier *multiply;
    /* sums[row][column] += left[row][column] * right[column]. */
    nf_cpu_multiplier *multiply_lanes;
    /* As `multiply`, with the right factor where it lies. One of its strides is 1. */
    void (*multiply_unpacked)(const nf_cpu_block *block, const nf_cpu_matrix *right);

    /* As `multiply`, where each "float" of the factors is a *pair* of bf16 along the depth. NULL
     * without such an instruction. It flushes denormals, so a block that `has_tiny_halves` needs
     * `multiply_tiny_pairs`, which gives the same bits wherever nothing would be flushed. */
    nf_cpu_multiplier *multiply_pairs;
    nf_cpu_multiplier *multiply_tiny_pairs;
    bool (*has_tiny_halves)(const float *pairs, int64_t count);

    /* Adds `sums` to `totals`, and leaves in `sums` what that addition rounded away. */
    void (*fold)(float *sums, float *totals, int64_t count);
    void (*unfold)(float *sums, const float *totals, int64_t count); /* sums += totals */
};

#endif
