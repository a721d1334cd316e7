/* An odometer over one tensor's elements, in the order in which a kernel visits them. */
#ifndef NF_CPU_WALK_H
#define NF_CPU_WALK_H

#include "backend_cpu/scalar.h"
#include "core/pass.h"

/* Axis 0 is the innermost. A *run* is one sweep along it. */
typedef struct nf_cpu_walk {
    char *origin;  /* if the tensor is generated, its seed or NULL, */
    int64_t first; /* and this is the address of its first element */
    nf_dtype dtype;
    int rank;
    int64_t offset; /* of the current element from `origin`; in bytes, as the strides are */
    int64_t size[NF_PASS_AXES], stride[NF_PASS_AXES], index[NF_PASS_AXES];
} nf_cpu_walk;

static inline int64_t walk_left(const nf_cpu_walk *walk, int axis)
{
    return walk->size[axis] - walk->index[axis];
}

/* Moves by at most walk_left along `axis`, and carries. After the last element comes the first. */
static inline void walk_advance(nf_cpu_walk *walk, int axis, int64_t count)
{
    for (; axis < walk->rank; axis++, count = 1) {
        if (count < walk_left(walk, axis)) {
            walk->index[axis] += count;
            walk->offset += count * walk->stride[axis];
            return;
        }
        walk->offset -= walk->index[axis] * walk->stride[axis];
        walk->index[axis] = 0;
    }
}

static inline void walk_seek(nf_cpu_walk *walk, int64_t position)
{
    walk->offset = 0;
    for (int axis = 0; axis < walk->rank; axis++) {
        const bool carries = position >= walk->size[axis];
        walk->index[axis] = carries ? position % walk->size[axis] : position;
        walk->offset += walk->index[axis] * walk->stride[axis];
        position = carries ? position / walk->size[axis] : 0;
    }
}

/* Whether its runs are arrays that the kernels can use where they lie. */
static inline bool walk_is_dense(const nf_cpu_walk *walk)
{
    return walk->stride[0] == element_bytes(walk->dtype) && nf_is_floating(walk->dtype);
}

#endif
