/* Whether strided tensors share bytes. All of these take checked tensors. */
#ifndef NF_CORE_TENSOR_OVERLAP_H
#define NF_CORE_TENSOR_OVERLAP_H

#include "core/tensor/tensor.h"

typedef enum nf_overlap {
    NF_DISJOINT,
    NF_OVERLAPPING,
    NF_UNDECIDED /* the search gave up, which takes strides that no slicing gives */
} nf_overlap;

static inline bool nf_extents_meet(const nf_extent *a, const nf_extent *b)
{
    return a->first < b->end && b->first < a->end && a->space == b->space;
}

/* The same elements in the same order; axes of size 1 don't count. */
bool nf_is_same_view(const nf_tensor *a, const nf_extent *a_extent, const nf_tensor *b,
                     const nf_extent *b_extent);

nf_overlap nf_find_overlap(const nf_tensor *a, const nf_extent *a_extent, const nf_tensor *b,
                           const nf_extent *b_extent);

/* Fails if the tensor is read-only, or two elements share memory. The message reads on after the
 * tensor's name. */
nf_status nf_check_writable(const nf_tensor *tensor);

#endif
