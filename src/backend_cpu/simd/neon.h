/* Vector primitives for NEON on AArch64. portable.h says what each one does. */
#ifndef NF_CPU_SIMD_NEON_H
#define NF_CPU_SIMD_NEON_H

#include "backend_cpu/inline.h"

#include <arm_neon.h>
#include <stdbool.h>

typedef float32x4_t vec;
enum { LANES = 4, LANE_BITS = 2 };

NF_INLINE vec vec_splat(float value)
{
    return vdupq_n_f32(value);
}

NF_INLINE vec vec_read(const void *from)
{
    return (vec)vld1q_u8(from);
}

NF_INLINE vec vec_read_half(const void *from)
{
    return (vec)vcombine_u8(vld1_u8(from), vdup_n_u8(0));
}

#include "backend_cpu/simd/unmasked.h"

NF_INLINE void vec_write(void *to, vec v)
{
    vst1q_u8(to, (uint8x16_t)v);
}

/* These cores notice a run of whole-line stores by themselves, and stop reading those lines. */
NF_INLINE void vec_stream(void *to, vec v)
{
    vec_write(to, v);
}

NF_INLINE void vec_stream_fence(void)
{
}

NF_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return vfmaq_f32(c, a, b);
}

NF_INLINE vec vec_sqrt(vec v)
{
    return vsqrtq_f32(v);
}

NF_INLINE vec vec_min(vec limit, vec v)
{
    return vminq_f32(limit, v);
}

NF_INLINE vec vec_max(vec limit, vec v)
{
    return vmaxq_f32(limit, v);
}

NF_INLINE vec vec_if_less(vec a, vec b, vec then, vec otherwise)
{
    return vbslq_f32(vcltq_f32(a, b), then, otherwise);
}

NF_INLINE bool vec_any_less(vec a, vec b)
{
    return vmaxvq_u32(vcltq_f32(a, b)) != 0;
}

NF_INLINE vec vec_if_nan(vec a, vec then, vec otherwise)
{
    return vbslq_f32(vceqq_f32(a, a), otherwise, then);
}

NF_INLINE vec vec_unzip(vec a, vec b, int level, bool odd)
{
    (void)level;
    return odd ? vuzp2q_f32(a, b) : vuzp1q_f32(a, b);
}

NF_INLINE vec vec_widen_f16(vec halves)
{
    return vcvt_f32_f16(vget_low_f16((float16x8_t)halves));
}

NF_INLINE vec vec_widen_bf16(vec halves)
{
    return (vec)vshll_n_u16(vget_low_u16((uint16x8_t)halves), 16);
}

NF_INLINE vec vec_pack_f16(vec a, vec b)
{
    return (vec)vcvt_high_f16_f32(vcvt_f16_f32(a), b);
}

NF_INLINE uint16x4_t narrow_bf16(vec v)
{
    const uint32x4_t bits = (uint32x4_t)v;
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    const uint16x4_t rounded = vaddhn_u32(vaddq_u32(bits, odd), vdupq_n_u32(0x7fff));
    return vorn_u16(rounded, vmovn_u32(vceqq_f32(v, v)));
}

NF_INLINE vec vec_pack_bf16(vec a, vec b)
{
    return (vec)vcombine_u16(narrow_bf16(a), narrow_bf16(b));
}

NF_INLINE vec vec_read_bytes(const void *from)
{
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return (vec)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(four))));
}

NF_INLINE void vec_write_bytes(void *to, vec v)
{
    const uint8x16_t bytes = vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)vdupq_n_u32(0x0c080400));
    const uint32_t four = vgetq_lane_u32((uint32x4_t)bytes, 0);
    memcpy(to, &four, sizeof four);
}

NF_INLINE vec vec_doubled(vec v)
{
    return vzip1q_f32(v, v);
}

NF_INLINE vec vec_evens(vec a, vec b)
{
    return vuzp1q_f32(a, b);
}

NF_INLINE vec vec_wide_product(vec v, uint32_t factor)
{
    return (vec)vmull_n_u32(vmovn_u64((uint64x2_t)v), factor);
}

#endif
