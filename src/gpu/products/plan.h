/* Planning a product: its argument, and then its kernel and grid. */
#ifndef NF_GPU_PRODUCTS_PLAN_H
#define NF_GPU_PRODUCTS_PLAN_H

#include "gpu/forward/plan.h"

/* arguments.c. Fills in a zeroed launch, apart from all that depends on the kernel or the number of
 * samples. Fails if a size is beyond the kernels' 32 bits. */
nf_status nf_bind_product(const nf_gpu_device *device, const nf_product *product,
                          nf_gpu_launch *launch);

/* Makes a bound launch read the weight from `packed`, in f32 with the input channels innermost,
 * and gives the pass that puts it there. */
nf_pass nf_bind_packed_weight(const nf_gpu_device *device, const nf_product *product,
                              nf_address packed, nf_gpu_launch *launch);

/* Moves a bound launch on by this many samples. */
void nf_skip_samples(nf_product_launch *argument, int64_t samples);

/* shape.c. Chooses the kernel and its block for a bound launch, and loads it. */
nf_status nf_choose_product_kernel(nf_gpu_device *device, const nf_product *product,
                                   nf_gpu_launch *launch);

/* Lays out the grid for as many of `samples` as one launch can take, at least one. */
nf_status nf_shape_product(int64_t samples, nf_gpu_launch *launch);

static inline int64_t nf_product_samples(const nf_product *product)
{
    return product->kind == NF_PRODUCT_LINEAR ? product->linear.m : product->convolution.batch;
}

#endif
