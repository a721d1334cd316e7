#include "backend_cpu/kernels/entries.h"
#include "backend_cpu/kernels/vector.h"

const nf_cpu_kernels KERNEL(kernels) = {
    .lanes = LANES,
    .execute = KERNEL(execute),
    .choose = KERNEL(choose),
    .fence = KERNEL(fence),
    .gather = KERNEL(gather),
    .scatter = KERNEL(scatter),
    .copy = KERNEL(copy),
    .summarize = KERNEL(summarize),
    .merge = KERNEL(merge),
    .finish = KERNEL(finish),
    .turn = KERNEL(turn),
    .products = &KERNEL(product_kernels),
    .backward = &KERNEL(backward_kernels),
    .windows = &KERNEL(window_kernels),
};
