/* Sets of axes. Once the rank is known a set is a mask, with bit i for axis i. */
#ifndef NF_CORE_TENSOR_AXES_H
#define NF_CORE_TENSOR_AXES_H

#include "core/runtime/message.h"

nf_status nf_resolve_axis(int axis, int rank, int *resolved);
nf_status nf_resolve_axes(nf_axes axes, int rank, unsigned *mask);

static inline unsigned nf_first_axes(int count)
{
    return (1U << count) - 1;
}

static inline bool nf_has_axis(unsigned mask, int axis)
{
    return (mask >> axis) & 1U;
}

#endif
