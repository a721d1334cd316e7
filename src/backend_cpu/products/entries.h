/* The functions of nf_cpu_product_kernels that are defined outside multiply.c. */
#ifndef NF_CPU_PRODUCTS_ENTRIES_H
#define NF_CPU_PRODUCTS_ENTRIES_H

#include "backend_cpu/kernels/entries.h"
#include "backend_cpu/kernels/vector.h"
#include "backend_cpu/products/kernels.h"

void KERNEL(pack)(const nf_cpu_matrix *from, float *to, int64_t pitch);
void KERNEL(multiply_unpacked)(const nf_cpu_block *block, const nf_cpu_matrix *right);

#define EACH(i, count) NF_UNROLLED for (int i = 0; i < (count); i++) /* NOLINT(*-parentheses) */

#endif
