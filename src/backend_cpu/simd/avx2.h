/* Vector primitives for AVX2 with FMA and F16C. portable.h says what each one does. */
#ifndef NF_CPU_SIMD_AVX2_H
#define NF_CPU_SIMD_AVX2_H

#include "backend_cpu/inline.h"

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

typedef float vec __attribute__((vector_size(32)));
enum { LANES = 8, LANE_BITS = 3 };

NF_INLINE vec vec_splat(float value)
{
    return _mm256_set1_ps(value);
}

NF_INLINE vec vec_read(const void *from)
{
    return _mm256_loadu_ps(from);
}

NF_INLINE vec vec_read_half(const void *from)
{
    return (vec)_mm256_castsi128_si256(_mm_loadu_si128(from));
}

NF_INLINE __m256i lanes_below(int count)
{
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

/* Masks cover whole lanes, so an odd last 16-bit element goes on its own. */
NF_INLINE vec vec_read_part(const void *from, int bytes)
{
    const __m256i whole = lanes_below(bytes >> 2);
    const vec v = _mm256_maskload_ps(from, whole);
    if (!(bytes & 2))
        return v;
    const __m256i last = _mm256_set1_epi16(((const int16_t *)from)[(bytes >> 1) - 1]);
    return _mm256_blendv_ps((vec)last, v, (vec)whole);
}

NF_INLINE void vec_write(void *to, vec v)
{
    _mm256_storeu_ps(to, v);
}

NF_INLINE void vec_write_part(void *to, vec v, int bytes)
{
    _mm256_maskstore_ps(to, lanes_below(bytes >> 2), v);
    if (bytes & 2) {
        const __m256i last = _mm256_permutevar8x32_epi32((__m256i)v, _mm256_set1_epi32(bytes >> 2));
        ((uint16_t *)to)[(bytes >> 1) - 1] = (uint16_t)_mm256_cvtsi256_si32(last);
    }
}

NF_INLINE void vec_stream(void *to, vec v)
{
    _mm256_stream_ps(to, v);
}

NF_INLINE void vec_stream_fence(void)
{
    _mm_sfence();
}

NF_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return _mm256_fmadd_ps(a, b, c);
}

NF_INLINE vec vec_sqrt(vec v)
{
    return _mm256_sqrt_ps(v);
}

NF_INLINE vec vec_min(vec limit, vec v)
{
    return _mm256_min_ps(limit, v);
}

NF_INLINE vec vec_max(vec limit, vec v)
{
    return _mm256_max_ps(limit, v);
}

NF_INLINE vec vec_if_less(vec a, vec b, vec then, vec otherwise)
{
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

NF_INLINE bool vec_any_less(vec a, vec b)
{
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ)) != 0;
}

NF_INLINE vec vec_if_nan(vec a, vec then, vec otherwise)
{
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, a, _CMP_UNORD_Q));
}

NF_INLINE vec vec_unzip(vec a, vec b, int level, bool odd)
{
    if (level < 2)
        return odd ? _mm256_shuffle_ps(a, b, 0xdd) : _mm256_shuffle_ps(a, b, 0x88);
    return odd ? _mm256_permute2f128_ps(a, b, 0x31) : _mm256_permute2f128_ps(a, b, 0x20);
}

NF_INLINE vec vec_widen_f16(vec halves)
{
    return _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves));
}

NF_INLINE vec vec_widen_bf16(vec halves)
{
    const __m256i twice = _mm256_broadcastsi128_si256(_mm256_castsi256_si128((__m256i)halves));
    const __m256i spread = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908,
                                             -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
    return (vec)_mm256_shuffle_epi8(twice, spread);
}

NF_INLINE vec vec_pack_f16(vec a, vec b)
{
    return (vec)_mm256_set_m128i(_mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT),
                                 _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

/* Rounds in 16-bit lanes, both vectors at once. The lower half's top bit is the carry, once 1 has
 * been taken off it where the upper half is even, so that a tie stays there. */
NF_INLINE vec vec_pack_bf16(vec a, vec b)
{
    const __m256i evens_first = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i p = _mm256_shuffle_epi8((__m256i)a, evens_first);
    const __m256i q = _mm256_shuffle_epi8((__m256i)b, evens_first);
    const __m256i lower = _mm256_unpacklo_epi64(p, q), upper = _mm256_unpackhi_epi64(p, q);
    const __m256i biased =
        _mm256_subs_epu16(lower, _mm256_andnot_si256(upper, _mm256_set1_epi16(1)));
    const __m256i rounded = _mm256_add_epi16(upper, _mm256_srli_epi16(biased, 15));
    const __m256i nan = _mm256_packs_epi32((__m256i)_mm256_cmp_ps(a, a, _CMP_UNORD_Q),
                                           (__m256i)_mm256_cmp_ps(b, b, _CMP_UNORD_Q));
    return (vec)_mm256_permute4x64_epi64(_mm256_or_si256(rounded, nan), 0xd8);
}

NF_INLINE vec vec_read_bytes(const void *from)
{
    return (vec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

NF_INLINE void vec_write_bytes(void *to, vec v)
{
    const __m256i fours = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(
        to, _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
}

NF_INLINE vec vec_doubled(vec v)
{
    return _mm256_permutevar8x32_ps(v, _mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3));
}

NF_INLINE vec vec_evens(vec a, vec b)
{
    return (vec)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, 0x88), 0xd8);
}

NF_INLINE vec vec_wide_product(vec v, uint32_t factor)
{
    return (vec)_mm256_mul_epu32((__m256i)v, _mm256_set1_epi64x(factor));
}

#endif
