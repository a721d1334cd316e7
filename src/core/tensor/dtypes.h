/* The list of dtypes. Code that treats them differently switches over all of them without a
 * default, so that the compiler names each place that a new one must reach. */
#ifndef NF_CORE_TENSOR_DTYPES_H
#define NF_CORE_TENSOR_DTYPES_H

#include <normfuse/tensor.h>

#include <stdbool.h>

/* X(enumerator, name, NumPy's and PyTorch's name, bytes), in the enumerators' order. */
#define NF_DTYPES(X)                                                                               \
    X(NF_F32, "f32", "float32", 4)                                                                 \
    X(NF_F16, "f16", "float16", 2)                                                                 \
    X(NF_BF16, "bf16", "bfloat16", 2)                                                              \
    X(NF_I32, "i32", "int32", 4)                                                                   \
    X(NF_I64, "i64", "int64", 8)                                                                   \
    X(NF_BOOL, "bool", "bool", 1)                                                                  \
    X(NF_I8, "i8", "int8", 1)                                                                      \
    X(NF_F8_E4M3, "f8_e4m3", "float8_e4m3fn", 1)                                                   \
    X(NF_F8_E5M2, "f8_e5m2", "float8_e5m2", 1)

/* Sets of dtypes, as masks. */
enum {
    NF_FLOATING_DTYPES = 1 << NF_F32 | 1 << NF_F16 | 1 << NF_BF16,
    NF_INDEX_DTYPES = 1 << NF_I32 | 1 << NF_I64,
    NF_QUANTIZED_DTYPES = 1 << NF_I8 | 1 << NF_F8_E4M3 | 1 << NF_F8_E5M2,
    NF_ALL_DTYPES = NF_FLOATING_DTYPES | NF_INDEX_DTYPES | NF_QUANTIZED_DTYPES | 1 << NF_BOOL
};

#define NF_DTYPE_POSITION(ID, name, long_name, bytes) ID##_POSITION,
enum { NF_DTYPES(NF_DTYPE_POSITION) NF_DTYPE_COUNT };
enum { NF_FIRST_DTYPE = NF_F32, NF_LAST_DTYPE = NF_FIRST_DTYPE + NF_DTYPE_COUNT - 1 };

/* The core's own tensors may also be *generated*. These have no memory, and their `data` is NULL.
 * An element's address, with one byte to an element, is a signed number that gives its value:
 *
 *     NF_POSITION   the number, as the nearest f32
 *     NF_RANDOM     2^23 plus 16 random bits, from the number and a seed: see core/philox.h */
#define NF_POSITION ((nf_dtype)(NF_LAST_DTYPE + 1))
#define NF_RANDOM ((nf_dtype)(NF_LAST_DTYPE + 2))

static inline bool nf_is_generated(nf_dtype dtype)
{
    return dtype == NF_POSITION || dtype == NF_RANDOM;
}

static inline bool nf_is_floating(int dtype)
{
    return dtype >= NF_F32 && dtype <= NF_BF16;
}

static inline bool nf_is_dtype(int dtype)
{
    return dtype >= NF_FIRST_DTYPE && dtype <= NF_LAST_DTYPE;
}

static inline bool nf_is_among(int dtype, unsigned dtypes)
{
    return nf_is_dtype(dtype) && dtypes >> dtype & 1;
}

/* 1 if it is generated, and 0 for any other that is no dtype. */
static inline int64_t nf_element_bytes(nf_dtype dtype)
{
#define NF_DTYPE_BYTES(ID, name, long_name, bytes)                                                 \
    case ID:                                                                                       \
        return bytes;
    switch (dtype) {
        NF_DTYPES(NF_DTYPE_BYTES) /* NOLINT(bugprone-branch-clone) */
    }
#undef NF_DTYPE_BYTES
    return nf_is_generated(dtype);
}

#endif
