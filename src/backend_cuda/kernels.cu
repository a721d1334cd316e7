/* The forward kernels that ship for one vector length, NF_VEC. Each length is a module of its own.
 */
#include "backend_cuda/forward.cuh"
#include "gpu/built_in.h"
#include "gpu/general.h"

#define NF_DEFINE_GENERAL(name, body, vector, mode)                                                \
    NF_DEFINE_KERNEL(name, body, vector, mode, NF_STAT_NONE, 0, 0)

#if NF_VEC == 1
NF_GENERAL_OF_1(NF_DEFINE_GENERAL)
NF_BUILT_IN_OF_1(NF_DEFINE_KERNEL)
#elif NF_VEC == 4
NF_GENERAL_OF_4(NF_DEFINE_GENERAL)
NF_BUILT_IN_OF_4(NF_DEFINE_KERNEL)
#else
NF_GENERAL_OF_8(NF_DEFINE_GENERAL)
NF_BUILT_IN_OF_8(NF_DEFINE_KERNEL)
#endif
