/* The list of dtypes. Code that treats them differently switches over all of them without a
 * default, so that the compiler names each place that a new one must reach. */
#ifndef NF_CORE_TENSOR_DTYPES_H
#define NF_CORE_TENSOR_DTYPES_H

#include <normfuse/tensor.h>

/* X(enumerator, name, NumPy's and PyTorch's name, bytes), in the enumerators' order. */
#define NF_DTYPES(X)                                                                               \
    X(NF_F32, "f32", "float32", 4)                                                                 \
    X(NF_F16, "f16", "float16", 2)                                                                 \
    X(NF_BF16, "bf16", "bfloat16", 2)

/* For messages. */
#define NF_DTYPE_CHOICES "NF_F32, NF_F16 or NF_BF16"

#define NF_DTYPE_POSITION(ID, name, long_name, bytes) ID##_POSITION,
enum { NF_DTYPES(NF_DTYPE_POSITION) NF_DTYPE_COUNT };
enum { NF_FIRST_DTYPE = NF_F32, NF_LAST_DTYPE = NF_FIRST_DTYPE + NF_DTYPE_COUNT - 1 };

static inline bool nf_is_dtype(int dtype)
{
    return dtype >= NF_FIRST_DTYPE && dtype <= NF_LAST_DTYPE;
}

/* 0 for what is no dtype. */
static inline int64_t nf_element_bytes(nf_dtype dtype)
{
#define NF_DTYPE_BYTES(ID, name, long_name, bytes)                                                 \
    case ID:                                                                                       \
        return bytes;
    switch (dtype) {
        NF_DTYPES(NF_DTYPE_BYTES) /* NOLINT(bugprone-branch-clone) */
    }
#undef NF_DTYPE_BYTES
    return 0;
}

#endif
