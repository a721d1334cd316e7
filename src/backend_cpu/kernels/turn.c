/* Turning the pairs of rows, as core/pass.h defines it. */
#include "backend_cpu/kernels/entries.h"
#include "backend_cpu/kernels/vector.h"

NF_INLINE vec flip(vec v, vec_bits signs)
{
    return (vec)((vec_bits)v ^ signs);
}

/* The constants that select an instance. */
typedef struct form {
    nf_dtype rows, tables;
    bool interleaved;
} form;

/* Two vectors of each half: `count` pairs from number `at` on. `sign` is the sign bit where the
 * turn goes backwards. */
NF_INLINE void turn_halves(nf_cpu_turn t, form f, vec_bits sign, int at, int count)
{
    vec first[2], second[2];
    NF_UNROLLED
    for (int j = 0; j < 2; j++) {
        const int index = at + j * LANES, left = count - j * LANES;
        const vec a = vec_load(t.from, f.rows, index, left);
        const vec b = vec_load(t.from, f.rows, t.pairs + index, left);
        first[j] = flip(-b, sign);
        second[j] = flip(a, sign);
        if (t.tables[0]) {
            const vec c = vec_load(t.tables[0], f.tables, index, left);
            const vec s = vec_load(t.tables[1], f.tables, index, left);
            first[j] = vec_fma(a, c, first[j] * s);
            second[j] = vec_fma(b, c, second[j] * s);
        }
    }
    vec_store_pair(t.to, f.rows, at, first[0], first[1], count, false);
    vec_store_pair(t.to, f.rows, t.pairs + at, second[0], second[1], count, false);
}

/* The same for the half as many pairs that fill two vectors. */
NF_INLINE void turn_neighbours(nf_cpu_turn t, form f, vec_bits sign, int at, int count)
{
    const vec_bits firsts = ~(vec_bits) __builtin_convertvector(vec_lane_numbers(), vec_ints) << 31;
    vec turned[2];
    NF_UNROLLED
    for (int j = 0; j < 2; j++) {
        const int pair = at + j * LANES / 2;
        const vec v = vec_load(t.from, f.rows, 2L * pair, 2 * count - j * LANES);
        turned[j] = flip((vec)((vec_longs)v << 32 | (vec_longs)v >> 32), sign ^ firsts);
        if (t.tables[0]) {
            /* Whole vectors of the tables are faster to read, where the row has them. */
            const int left = t.pairs - pair;
            turned[j] =
                vec_fma(v, vec_doubled(vec_load(t.tables[0], f.tables, pair, left)),
                        turned[j] * vec_doubled(vec_load(t.tables[1], f.tables, pair, left)));
        }
    }
    vec_store_pair(t.to, f.rows, 2L * at, turned[0], turned[1], 2 * count, false);
}

NF_INLINE void turn_some(nf_cpu_turn t, form f, vec_bits sign, int at, int count)
{
    if (f.interleaved)
        turn_neighbours(t, f, sign, at, count);
    else
        turn_halves(t, f, sign, at, count);
}

NF_INLINE void turn_rows(nf_cpu_turn t, form f)
{
    const vec_bits sign = (vec_bits)vec_splat(t.backwards ? -0.0F : 0.0F);
    const int step = f.interleaved ? LANES : 2 * LANES;
    const int64_t bytes = t.ahead ? 2L * t.pairs * element_bytes(f.rows) : 0;
    for (int row = 0;;) {
        for (int64_t line = 0; line < bytes; line += NF_CPU_LINE) {
            prefetch(t.from, t.ahead + line);
            prefetch(t.to, t.ahead + line);
        }
        int at = 0;
        for (; at + step <= t.pairs; at += step)
            turn_some(t, f, sign, at, step);
        if (at < t.pairs)
            turn_some(t, f, sign, at, (t.pairs - at) % step);
        if (++row == t.rows)
            return;
        t.from += t.from_pitch;
        t.to += t.to_pitch;
        for (int i = 0; t.tables[0] && i < 2; i++)
            t.tables[i] += t.pitches[i];
    }
}

NF_INLINE void turn_as(const nf_cpu_turn *turn, nf_dtype rows, nf_dtype tables)
{
    if (turn->interleaved)
        turn_rows(*turn, (form){rows, tables, true});
    else
        turn_rows(*turn, (form){rows, tables, false});
}

void KERNEL(turn)(const nf_cpu_turn *turn)
{
    if (turn->row_dtype == NF_BF16 && turn->dtype == NF_F32)
        turn_as(turn, NF_BF16, NF_F32);
    else if (turn->row_dtype == NF_BF16)
        turn_as(turn, NF_BF16, NF_BF16);
    else if (turn->dtype == NF_F32)
        turn_as(turn, NF_F32, NF_F32);
    else if (turn->dtype == NF_F16)
        turn_as(turn, NF_F32, NF_F16);
    else
        turn_as(turn, NF_F32, NF_BF16);
}
