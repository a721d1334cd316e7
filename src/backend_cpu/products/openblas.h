/* The part of OpenBLAS's interface that we call, so that a build doesn't need its header. */
#ifndef NF_CPU_PRODUCTS_OPENBLAS_H
#define NF_CPU_PRODUCTS_OPENBLAS_H

enum { BLAS_ROW_MAJOR = 101, BLAS_AS_IS = 111, BLAS_TRANSPOSED = 112 };
enum { BUILT_SERIAL, BUILT_FOR_PTHREADS, BUILT_FOR_OPENMP }; /* from openblas_get_parallel */

typedef void nf_cblas_sgemm(int order, int a_form, int b_form, int m, int n, int k, float alpha,
                            const void *a, int a_pitch, const void *b, int b_pitch, float beta,
                            float *c, int c_pitch);

#endif
