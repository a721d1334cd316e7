/* Turning the pairs of rows, as core/pass.h defines it. */
#include "backend_cpu/kernels/entries.h"
#include "backend_cpu/kernels/vector.h"

NF_INLINE vec flip(vec v, vec_bits signs)
{
    return (vec)((vec_bits)v ^ signs);
}

/* `count` pairs from number `at` on. `sign` is the sign bit where the turn goes backwards. */
NF_INLINE void turn_halves(nf_cpu_turn t, nf_dtype dtype, vec_bits sign, int at, int count)
{
    float *first = t.values + at, *second = first + t.pairs;
    const vec a = vec_load(first, NF_F32, 0, count), b = vec_load(second, NF_F32, 0, count);
    vec to_first = flip(-b, sign), to_second = flip(a, sign);
    if (t.tables[0]) {
        const vec c = vec_load(t.tables[0], dtype, at, count);
        const vec s = vec_load(t.tables[1], dtype, at, count);
        to_first = vec_fma(a, c, to_first * s);
        to_second = vec_fma(b, c, to_second * s);
    }
    vec_put(first, to_first, count * 4, false);
    vec_put(second, to_second, count * 4, false);
}

/* The same for the half as many pairs that fill a vector. */
NF_INLINE void turn_neighbours(nf_cpu_turn t, nf_dtype dtype, vec_bits sign, int at, int count)
{
    const vec_bits firsts = ~(vec_bits) __builtin_convertvector(vec_lane_numbers(), vec_ints) << 31;
    float *values = t.values + 2L * at;
    const vec v = vec_load(values, NF_F32, 0, 2 * count);
    vec turned = flip((vec)((vec_longs)v << 32 | (vec_longs)v >> 32), sign ^ firsts);
    if (t.tables[0]) {
        /* Whole vectors of the tables are faster to read, where the row has them. */
        const int left = t.pairs - at;
        turned = vec_fma(v, vec_doubled(vec_load(t.tables[0], dtype, at, left)),
                         turned * vec_doubled(vec_load(t.tables[1], dtype, at, left)));
    }
    vec_put(values, turned, count * 8, false);
}

NF_INLINE void turn_some(nf_cpu_turn t, nf_dtype dtype, bool interleaved, vec_bits sign, int at,
                         int count)
{
    if (interleaved)
        turn_neighbours(t, dtype, sign, at, count);
    else
        turn_halves(t, dtype, sign, at, count);
}

NF_INLINE void turn_rows(nf_cpu_turn t, nf_dtype dtype, bool interleaved)
{
    const vec_bits sign = (vec_bits)vec_splat(t.backwards ? -0.0F : 0.0F);
    const int step = interleaved ? LANES / 2 : LANES;
    for (int row = 0; row < t.rows; row++, t.values += t.width) {
        int at = 0;
        for (; at + step <= t.pairs; at += step)
            turn_some(t, dtype, interleaved, sign, at, step);
        if (at < t.pairs)
            turn_some(t, dtype, interleaved, sign, at, (t.pairs - at) % step);
        for (int i = 0; t.tables[0] && row + 1 < t.rows && i < 2; i++)
            t.tables[i] += t.pitches[i];
    }
}

NF_INLINE void turn_as(const nf_cpu_turn *turn, nf_dtype dtype)
{
    if (turn->interleaved)
        turn_rows(*turn, dtype, true);
    else
        turn_rows(*turn, dtype, false);
}

void KERNEL(turn)(const nf_cpu_turn *turn)
{
    if (turn->dtype == NF_F32)
        turn_as(turn, NF_F32);
    else if (turn->dtype == NF_F16)
        turn_as(turn, NF_F16);
    else
        turn_as(turn, NF_BF16);
}
