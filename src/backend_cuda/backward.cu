/* The backward kernels that ship for one vector length, NF_VEC: the general ones, or with NF_LAYERS
 * the built-in ones. */
#include "backend_cuda/backward.cuh"
#include "gpu/built_in.h"
#include "gpu/general.h"

#define NF_DEFINE_GENERAL(name, body, vector, mode)                                                \
    NF_DEFINE_KERNEL(name, body, vector, mode, NF_STAT_NONE, 0, 0)

#if defined(NF_LAYERS) && NF_VEC == 4
NF_BACK_BUILT_IN_OF_4(NF_DEFINE_KERNEL)
#elif defined(NF_LAYERS)
NF_BACK_BUILT_IN_OF_8(NF_DEFINE_KERNEL)
#elif NF_VEC == 1
NF_BACK_INTERPRETERS(NF_DEFINE_GENERAL, 1)
NF_DEFINE(back_merge, 0, false, nf_merge_launch, merge_sums)
#elif NF_VEC == 4
NF_BACK_INTERPRETERS(NF_DEFINE_GENERAL, 4)
#else
NF_BACK_INTERPRETERS(NF_DEFINE_GENERAL, 8)
#endif
