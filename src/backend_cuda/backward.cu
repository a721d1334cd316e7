/* The backward kernels that ship for one vector length, NF_VEC. Each length is a module of its own.
 */
#include "backend_cuda/backward.cuh"
#include "gpu/built_in.h"
#include "gpu/general.h"

#define NF_DEFINE_GENERAL(name, body, vector, mode)                                                \
    NF_DEFINE_KERNEL(name, body, vector, mode, NF_STAT_NONE, 0, 0)

#if NF_VEC == 1
NF_BACK_INTERPRETERS(NF_DEFINE_GENERAL, 1)
NF_DEFINE(back_merge, 0, nf_merge_launch, merge_sums)
#elif NF_VEC == 4
NF_BACK_INTERPRETERS(NF_DEFINE_GENERAL, 4)
NF_BACK_BUILT_IN_OF_4(NF_DEFINE_KERNEL)
#else
NF_BACK_INTERPRETERS(NF_DEFINE_GENERAL, 8)
NF_BACK_BUILT_IN_OF_8(NF_DEFINE_KERNEL)
#endif
