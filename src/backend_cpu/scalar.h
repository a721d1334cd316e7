/* Single elements of any dtype, and small integer helpers. */
#ifndef NF_CPU_SCALAR_H
#define NF_CPU_SCALAR_H

#include "core/tensor/dtypes.h"

#include <normfuse/normfuse.h>

#include <math.h>
#include <string.h>

static inline int64_t min_i64(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t max_i64(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline int64_t divide_up(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

/* nf_element_bytes without a branch or a load: each dtype has four bits of one constant. */
static inline int64_t element_bytes(nf_dtype dtype)
{
#define NF_CPU_BYTES(ID, name, long_name, bytes) | (int64_t)(bytes) << 4 * (ID)
    const int64_t generated = INT64_C(1) << 4 * NF_POSITION | INT64_C(1) << 4 * NF_RANDOM;
    return (generated NF_DTYPES(NF_CPU_BYTES)) >> 4 * dtype & 15;
#undef NF_CPU_BYTES
}

static inline uint32_t float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bits_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float f16_to_float(uint16_t half)
{
    const uint32_t sign = (half & 0x8000U) << 16, magnitude = half & 0x7fffU;
    if (magnitude < 0x400)
        return bits_float(sign | float_bits((float)magnitude * 0x1p-24F));
    const uint32_t exponent_gap = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return bits_float(sign | ((magnitude << 13) + (exponent_gap << 23)));
}

static inline uint16_t float_to_f16(float value)
{
    const uint32_t sign = float_bits(value) >> 16 & 0x8000, bits = float_bits(fabsf(value));
    if (isnan(value))
        return (uint16_t)(sign | 0x7e00);
    if (fabsf(value) >= 65520.0F)
        return (uint16_t)(sign | 0x7c00);
    /* Next to one half, floats are as far apart as denormal halves: the addition rounds. */
    if (fabsf(value) < 0x1p-14F)
        return (uint16_t)(sign | (float_bits(fabsf(value) + 0.5F) - float_bits(0.5F)));
    return (uint16_t)(sign | (bits - ((127U - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

static inline uint16_t float_to_bf16(float value)
{
    const uint32_t bits = float_bits(value);
    return (uint16_t)((isnan(value) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* These two take the floating dtypes. The others go through the kernels' gather and scatter. */
static inline float read_element(const void *from, nf_dtype dtype)
{
    if (dtype == NF_F32) {
        float value; /* which may be a pair of bf16, aligned as one */
        memcpy(&value, from, sizeof value);
        return value;
    }
    const uint16_t half = *(const uint16_t *)from;
    return dtype == NF_F16 ? f16_to_float(half) : bits_float((uint32_t)half << 16);
}

static inline void write_element(void *to, nf_dtype dtype, float value)
{
    if (dtype == NF_F32)
        *(float *)to = value;
    else
        *(uint16_t *)to = dtype == NF_F16 ? float_to_f16(value) : float_to_bf16(value);
}

/* Of NF_I32 or NF_I64. */
static inline int64_t read_index(const void *from, nf_dtype dtype)
{
    return dtype == NF_I32 ? *(const int32_t *)from : *(const int64_t *)from;
}

/* Which of two NaNs an addition keeps depends on the loop that made it. */
static inline float with_plain_nan(float sum)
{
    return isnan(sum) ? NAN : sum;
}

#endif
