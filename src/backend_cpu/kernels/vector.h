/* The primitives of the instruction set being compiled, and typed loads and stores over them.
 * The build defines NF_ISA as its name and NF_ISA_HEADER as its header. */
#ifndef NF_CPU_KERNELS_VECTOR_H
#define NF_CPU_KERNELS_VECTOR_H

#include NF_ISA_HEADER

#include "backend_cpu/scalar.h"

typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));
typedef int32_t vec_ints __attribute__((vector_size(sizeof(vec))));
typedef uint64_t vec_longs __attribute__((vector_size(sizeof(vec))));
enum { VECTOR_BYTES = sizeof(vec) };

NF_INLINE vec vec_abs(vec v)
{
    return (vec)((vec_bits)v & 0x7fffffff);
}

NF_INLINE vec vec_lane_numbers(void)
{
    static const float lane[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    _Static_assert(sizeof lane >= sizeof(vec), "a number for each lane");
    return vec_read(lane);
}

/* The first `count` lanes of `v`, and the rest of `otherwise`. */
NF_INLINE vec vec_first(int count, vec v, vec otherwise)
{
    return vec_if_less(vec_lane_numbers(), vec_splat((float)count), v, otherwise);
}

NF_INLINE vec vec_widen(vec raw, nf_dtype dtype)
{
    if (dtype == NF_F32)
        return raw;
    return dtype == NF_F16 ? vec_widen_f16(raw) : vec_widen_bf16(raw);
}

/* Loads the first `count` elements from `index` on, or a whole vector if there are more. The other
 * lanes hold anything. */
NF_INLINE vec vec_load(const void *data, nf_dtype dtype, int64_t index, int count)
{
    if (count <= 0)
        return vec_splat(0);
    const char *from = (const char *)data + index * element_bytes(dtype);
    if (count < LANES)
        return vec_widen(vec_read_part(from, count * (int)element_bytes(dtype)), dtype);
    return vec_widen(dtype == NF_F32 ? vec_read(from) : vec_read_half(from), dtype);
}

NF_INLINE void vec_put(void *to, vec v, int bytes, bool stream)
{
    if (bytes < VECTOR_BYTES)
        vec_write_part(to, v, bytes);
    else if (stream)
        vec_stream(to, v);
    else
        vec_write(to, v);
}

/* Stores the first `count` elements of a and b, or all if there are fewer. Two vectors go together
 * because they fill one of 16-bit elements. */
NF_INLINE void vec_store_pair(void *data, nf_dtype dtype, int64_t index, vec a, vec b, int count,
                              bool stream)
{
    char *to = (char *)data + index * element_bytes(dtype);
    if (dtype != NF_F32) {
        vec_put(to, dtype == NF_F16 ? vec_pack_f16(a, b) : vec_pack_bf16(a, b), count * 2, stream);
        return;
    }
    vec_put(to, a, count * 4, stream);
    if (count > LANES)
        vec_put(to + VECTOR_BYTES, b, (count - LANES) * 4, stream);
}

/* An address that may lie outside any object, and so is only for prefetching. */
NF_INLINE const char *displaced(const void *data, int64_t offset)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return (const char *)((uintptr_t)data + (uintptr_t)offset);
}

/* Asks for the line at `offset` from `data`. */
NF_INLINE void prefetch(const void *data, int64_t offset)
{
    __builtin_prefetch(displaced(data, offset), 0, 2);
}

#endif
