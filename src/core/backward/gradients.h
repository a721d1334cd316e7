/* What the fields of an nf_gradient mean. */
#ifndef NF_CORE_BACKWARD_GRADIENTS_H
#define NF_CORE_BACKWARD_GRADIENTS_H

#include <normfuse/normfuse.h>

/* nf_gradient.mode */
enum { NF_GRADIENT_WRITTEN = 1, NF_GRADIENT_ACCUMULATED, NF_GRADIENT_GIVEN };

/* nf_gradient.tensors */
enum { NF_GRADIENT_OF, NF_GRADIENT_TENSOR };

enum { NF_SUMS_FLOATS = sizeof(nf_gradient_sums) / sizeof(float) };

#endif
