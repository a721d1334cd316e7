/* OpenBLAS, opened at run time. Its thread count is process-wide and the caller's, so it is only
 * ever read. */
#ifndef NF_CPU_PRODUCTS_BLAS_H
#define NF_CPU_PRODUCTS_BLAS_H

#include "backend_cpu/products/kernels.h"
#include "core/product.h"

enum nf_cpu_blas_use {
    NF_CPU_BLAS_UNUSED,
    NF_CPU_BLAS_ON_OUR_THREADS, /* it is set to one thread, and each of ours calls it */
    NF_CPU_BLAS_ON_ITS_THREADS, /* it has as many as the stream, and ours stay out of their way */
    NF_CPU_BLAS_USES
};

/* Whether the library could run this product well. It does not open it. */
bool nf_cpu_blas_suits(const nf_product *product);

/* These open the library the first time, and must not be called in a forked process. The name is
 * NULL if there is none. */
const char *nf_cpu_blas_name(void);
enum nf_cpu_blas_use nf_cpu_blas_use_for(int threads);

/* sums += left * right, for parts of the factors of a product that suits. */
void nf_cpu_blas_multiply(const nf_cpu_matrix *left, const nf_cpu_matrix *right, float *sums,
                          int64_t pitch);

#endif
