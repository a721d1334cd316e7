/* Copying a box between two views whose innermost axes differ. */
#ifndef NF_CPU_TRANSPOSE_H
#define NF_CPU_TRANSPOSE_H

#include "backend_cpu/chain.h"

/* The values go through f32, in `room` for NF_CPU_HELD_VALUES. `from` may be generated. */
void nf_cpu_transpose(const nf_cpu_kernels *kernels, const nf_view *from, const nf_view *to,
                      const nf_cpu_box *box, float *room);

#endif
