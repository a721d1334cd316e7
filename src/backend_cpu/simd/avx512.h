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

/* The upper half of each lane becomes its bf16. The BF16 extension would flush denormals. */
NF_INLINE __m512i round_upper_halves(vec v)
{
    const __m512i bits = (__m512i)v;
    const __mmask16 odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    const __m512i down = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
    const __m512i even = _mm512_mask_add_epi32(down, odd, bits, _mm512_set1_epi32(0x8000));
    /* The table replaces the lanes where v is a NaN by that NaN, made quiet. */
    return (__m512i)_mm512_fixupimm_ps((vec)even, v, _mm512_set1_epi32(0x22), 0);
}

NF_INLINE vec vec_pack_bf16(vec a, vec b)
{
    static const uint16_t upper_halves[] = {1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21,
                                            23, 25, 27, 29, 31, 33, 35, 37, 39, 41, 43,
                                            45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    return (vec)_mm512_permutex2var_epi16(round_upper_halves(a), _mm512_loadu_si512(upper_halves),
                                          round_upper_halves(b));
}

#endif
