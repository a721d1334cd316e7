/* The forward kernels that ship for one vector length, NF_VEC: the general ones, or with NF_LAYERS
 * the built-in ones. */
#ifndef NF_LAYERS
#define NF_UNCOMMON NF_SELDOM
#endif

#include "backend_cuda/forward.cuh"
#include "gpu/built_in.h"
#include "gpu/general.h"

#define NF_DEFINE_GENERAL(name, body, vector, mode)                                                \
    NF_DEFINE_KERNEL(name, body, vector, mode, NF_STAT_NONE, 0, 0)

#define NF_JOIN(list, vector) list##vector
#define NF_OF_VECTOR(list, vector) NF_JOIN(list, vector)

#ifdef NF_LAYERS
NF_OF_VECTOR(NF_BUILT_IN_OF_, NF_VEC)(NF_DEFINE_KERNEL)
#else
NF_OF_VECTOR(NF_GENERAL_OF_, NF_VEC)(NF_DEFINE_GENERAL)
#endif
