/* Vector primitives in the compiler's generic vectors, for any CPU. This file is the reference:
 * each instruction set's header defines the same names. +, -, * and / work on `vec` as they are. */
#ifndef NF_CPU_SIMD_PORTABLE_H
#define NF_CPU_SIMD_PORTABLE_H

#include "backend_cpu/inline.h"
#include "backend_cpu/scalar.h"

typedef float vec __attribute__((vector_size(16)));
enum { LANES = 4, LANE_BITS = 2 };

typedef int32_t vec_mask __attribute__((vector_size(16)));
typedef uint32_t vec_words __attribute__((vector_size(16)));
typedef uint16_t vec_halves __attribute__((vector_size(16)));

NF_INLINE vec vec_splat(float value)
{
    return (vec){value, value, value, value};
}

/* Reads and writes move bits, at any alignment. */
NF_INLINE vec vec_read(const void *from)
{
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

/* Fills the first half of a vector, and leaves anything in the rest. */
NF_INLINE vec vec_read_half(const void *from)
{
    typedef uint64_t vec_pair __attribute__((vector_size(16)));
    uint64_t half;
    memcpy(&half, from, sizeof half);
    return (vec)(vec_pair){half, 0};
}

/* vec_read_part and vec_write_part touch only `bytes`, which is even and less than a vector. */
#include "backend_cpu/simd/unmasked.h"

NF_INLINE void vec_write(void *to, vec v)
{
    memcpy(to, &v, sizeof v);
}

/* An aligned write that need not pass through the cache. */
NF_INLINE void vec_stream(void *to, vec v)
{
    vec_write(to, v);
}

/* Makes what this thread streamed visible to others. */
NF_INLINE void vec_stream_fence(void)
{
}

/* a * b + c, rounded once or twice. */
NF_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return a * b + c;
}

NF_INLINE vec vec_sqrt(vec v)
{
    return (vec){sqrtf(v[0]), sqrtf(v[1]), sqrtf(v[2]), sqrtf(v[3])};
}

NF_INLINE vec select_lanes(vec_mask mask, vec then, vec otherwise)
{
    return (vec)((mask & (vec_mask)then) | (~mask & (vec_mask)otherwise));
}

/* vec_min and vec_max give NaN where `v` is NaN, and either argument where only `limit` is. */
NF_INLINE vec vec_min(vec limit, vec v)
{
    return select_lanes(limit < v, limit, v);
}

NF_INLINE vec vec_max(vec limit, vec v)
{
    return select_lanes(limit > v, limit, v);
}

NF_INLINE vec vec_if_less(vec a, vec b, vec then, vec otherwise)
{
    return select_lanes(a < b, then, otherwise);
}

NF_INLINE bool vec_any_less(vec a, vec b)
{
    const vec_mask less = a < b;
    return (less[0] | less[1] | less[2] | less[3]) != 0;
}

NF_INLINE vec vec_if_nan(vec a, vec then, vec otherwise)
{
    return select_lanes(a != a, then, otherwise); /* NOLINT(misc-redundant-expression) */
}

/* Half of the lanes of a and b. Adding the even half to the odd half for each pair of LANES vectors
 * at level 0, for each pair of the results at level 1, and so on, must leave the total of vector i
 * in lane i, by the same tree of additions for every i. Level n parts the lanes by bit n of their
 * first numbers, and level 0 gives two of a and two of b in each four lanes. */
NF_INLINE vec vec_unzip(vec a, vec b, int level, bool odd)
{
    (void)level;
    return odd ? (vec){a[1], a[3], b[1], b[3]} : (vec){a[0], a[2], b[0], b[2]};
}

/* The widening functions convert the 16-bit elements in the first half of a vector. */
static __attribute__((noinline, unused)) vec vec_widen_f16(vec halves)
{
    const vec_halves h = (vec_halves)halves;
    const vec_words bits = {h[0], h[1], h[2], h[3]}, magnitude = bits & 0x7fff;
    const vec_words normal = (magnitude << 13) + ((127U - 15) << 23);
    const vec_words special = (vec_words)((vec_mask)magnitude >= 0x7c00) & 0x7f800000;
    const vec denormal = __builtin_convertvector((vec_mask)magnitude, vec) * 0x1p-24F;
    const vec value = select_lanes((vec_mask)magnitude < 0x400, denormal, (vec)(normal | special));
    return (vec)((vec_words)value | (bits & 0x8000) << 16);
}

NF_INLINE vec vec_widen_bf16(vec halves)
{
    const vec_halves h = (vec_halves)halves;
    return (vec)((vec_words){h[0], h[1], h[2], h[3]} << 16);
}

/* The packing functions give a's elements and then b's, rounded to nearest, ties to even. */
static __attribute__((noinline, unused)) vec vec_pack_f16(vec a, vec b)
{
    vec_halves h = {0};
    for (int i = 0; i < LANES; i++) {
        h[i] = float_to_f16(a[i]);
        h[LANES + i] = float_to_f16(b[i]);
    }
    return (vec)h;
}

NF_INLINE vec_words round_to_bf16(vec v)
{
    const vec_words bits = (vec_words)v, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (vec_words)vec_if_nan(v, (vec)(bits | 0x400000), (vec)rounded) >> 16;
}

NF_INLINE vec vec_pack_bf16(vec a, vec b)
{
    const vec_words p = round_to_bf16(a), q = round_to_bf16(b);
    return (vec)(vec_halves){p[0], p[1], p[2], p[3], q[0], q[1], q[2], q[3]};
}

/* Reads LANES signed bytes as 32-bit integers, and writes the low byte of each lane. */
NF_INLINE vec vec_read_bytes(const void *from)
{
    const int8_t *b = from;
    return (vec)(vec_mask){b[0], b[1], b[2], b[3]};
}

NF_INLINE void vec_write_bytes(void *to, vec v)
{
    for (int i = 0; i < LANES; i++)
        ((uint8_t *)to)[i] = (uint8_t)((vec_words)v)[i];
}

/* Each lane of the first half of a vector, twice. */
NF_INLINE vec vec_doubled(vec v)
{
    return (vec){v[0], v[0], v[1], v[1]};
}

/* The even lanes of a and then of b, in order. */
NF_INLINE vec vec_evens(vec a, vec b)
{
    return (vec){a[0], a[2], b[0], b[2]};
}

/* In lanes of 64 bits: the whole product of the low 32 and `factor`. */
NF_INLINE vec vec_wide_product(vec v, uint32_t factor)
{
    typedef uint64_t vec_pair __attribute__((vector_size(16)));
    const vec_pair p = (vec_pair)v;
    return (vec)(vec_pair){(uint64_t)(uint32_t)p[0] * factor, (uint64_t)(uint32_t)p[1] * factor};
}

#endif
