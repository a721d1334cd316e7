/* Vector primitives for AVX-512 (F, BW, DQ and VL). portable.h says what each one does. */
#ifndef NF_CPU_SIMD_AVX512_H
#define NF_CPU_SIMD_AVX512_H

#include "backend_cpu/inline.h"

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

typedef float vec __attribute__((vector_size(64)));
enum { LANES = 16, LANE_BITS = 4 };

NF_INLINE vec vec_splat(float value)
{
    return _mm512_set1_ps(value);
}

NF_INLINE vec vec_read(const void *from)
{
    return _mm512_loadu_ps(from);
}

NF_INLINE vec vec_read_half(const void *from)
{
    return (vec)_mm512_castsi256_si512(_mm256_loadu_si256(from));
}

NF_INLINE vec vec_read_part(const void *from, int bytes)
{
    return (vec)_mm512_maskz_loadu_epi16((1U << (bytes >> 1)) - 1, from);
}

NF_INLINE void vec_write(void *to, vec v)
{
    _mm512_storeu_ps(to, v);
}

NF_INLINE void vec_write_part(void *to, vec v, int bytes)
{
    _mm512_mask_storeu_epi16(to, (1U << (bytes >> 1)) - 1, (__m512i)v);
}

NF_INLINE void vec_stream(void *to, vec v)
{
    _mm512_stream_ps(to, v);
}

NF_INLINE void vec_stream_fence(void)
{
    _mm_sfence();
}

NF_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return _mm512_fmadd_ps(a, b, c);
}

NF_INLINE vec vec_sqrt(vec v)
{
    return _mm512_sqrt_ps(v);
}

NF_INLINE vec vec_min(vec limit, vec v)
{
    return _mm512_min_ps(limit, v);
}

NF_INLINE vec vec_max(vec limit, vec v)
{
    return _mm512_max_ps(limit, v);
}

NF_INLINE vec vec_if_less(vec a, vec b, vec then, vec otherwise)
{
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
}

NF_INLINE bool vec_any_less(vec a, vec b)
{
    return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ) != 0;
}

NF_INLINE vec vec_if_nan(vec a, vec then, vec otherwise)
{
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, a, _CMP_UNORD_Q), otherwise, then);
}

NF_INLINE vec vec_unzip(vec a, vec b, int level, bool odd)
{
    if (level < 2)
        return odd ? _mm512_shuffle_ps(a, b, 0xdd) : _mm512_shuffle_ps(a, b, 0x88);
    return odd ? _mm512_shuffle_f32x4(a, b, 0xdd) : _mm512_shuffle_f32x4(a, b, 0x88);
}

NF_INLINE vec vec_widen_f16(vec halves)
{
    return _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)halves));
}

NF_INLINE vec vec_widen_bf16(vec halves)
{
    const __m512i lane = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    return (vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, _mm512_slli_epi32(lane, 16),
                                               (__m512i)halves);
}

NF_INLINE vec vec_pack_f16(vec a, vec b)
{
    const __m256i low = _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT);
    const __m256i high = _mm512_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT);
    return (vec)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

/* The table replaces each NaN by the default one, which rounding can't turn into a number. */
NF_INLINE __m512i with_plain_nans(vec v)
{
    return (__m512i)_mm512_fixupimm_ps(v, v, _mm512_set1_epi32(0x33), 0);
}

/* Rounds in 16-bit lanes, as avx2.h does. The BF16 extension would flush denormals, and with a
 * test for those it is no faster. */
NF_INLINE vec vec_pack_bf16(vec a, vec b)
{
    static const uint16_t even[] = {0,  2,  4,  6,  8,  10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                    32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60, 62};
    const __m512i p = with_plain_nans(a), q = with_plain_nans(b);
    const __m512i one = _mm512_set1_epi16(1), evens = _mm512_loadu_si512(even);
    const __m512i lower = _mm512_permutex2var_epi16(p, evens, q);
    const __m512i upper = _mm512_permutex2var_epi16(p, _mm512_or_si512(evens, one), q);
    const __m512i biased = _mm512_subs_epu16(lower, _mm512_andnot_si512(upper, one));
    return (vec)_mm512_add_epi16(upper, _mm512_srli_epi16(biased, 15));
}

NF_INLINE vec vec_read_bytes(const void *from)
{
    return (vec)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

NF_INLINE void vec_write_bytes(void *to, vec v)
{
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)v));
}

NF_INLINE vec vec_doubled(vec v)
{
    return _mm512_permutexvar_ps(_mm512_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7),
                                 v);
}

NF_INLINE vec vec_evens(vec a, vec b)
{
    return _mm512_permutex2var_ps(
        a, _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30), b);
}

NF_INLINE vec vec_wide_product(vec v, uint32_t factor)
{
    return (vec)_mm512_mul_epu32((__m512i)v, _mm512_set1_epi64(factor));
}

/* Adds the products of each lane's upper bf16 and then of its lower ones, rounding after each and
 * flushing denormals. It needs the BF16 extension, which the compiler must not use elsewhere. */
#define NF_CPU_HAS_DOT_PAIRS
NF_INLINE vec vec_dot_pairs(vec a, vec b, vec sum)
{
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#endif
