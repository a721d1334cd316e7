/* The values of generated tensors: positions, and dropout's random bits. */
#include "backend_cpu/kernels/entries.h"
#include "backend_cpu/kernels/vector.h"
#include "core/philox.h"

static void count_up(int64_t first, int64_t stride, float *to, int64_t count)
{
    enum { EXACT = 1 << 23 }; /* the sum of two such numbers is exact in f32 */
    const int64_t last = first + (count - 1) * stride;
    if (min_i64(first, last) < -EXACT || max_i64(first, last) > EXACT) {
        for (int64_t i = 0; i < count; i++)
            to[i] = (float)(first + i * stride);
        return;
    }
    vec v = vec_lane_numbers() * (float)stride + (float)first;
    for (int64_t i = 0; i < count; i += LANES, v += (float)stride * LANES)
        vec_write(to + i, v);
}

/* Philox ---------------------------------------------------------------------------------------
 * Each word of a counter is the low half of a lane of 64 bits, whose high half holds anything. */

enum {
    WAYS = LANES == 16 ? 4 : 2, /* vectors of counters in flight, to hide a product's latency */
    LONGS = LANES / 2,
    COUNTERS = WAYS * LONGS,
    DRAWS = COUNTERS * NF_POSITIONS_PER_COUNTER,
    LONG_RUN = COUNTERS /* positions that are better drawn together than one by one */
};

_Static_assert((int)COUNTERS <= NF_CPU_SLACK, "whole vectors of results fit after an array");

static void philox(uint64_t seed, const vec_longs counters[WAYS], vec_longs results[WAYS][4])
{
    vec_longs words[WAYS][4];
    NF_UNROLLED
    for (int way = 0; way < WAYS; way++) {
        words[way][0] = counters[way];
        words[way][1] = counters[way] >> 32;
        words[way][2] = words[way][3] = (vec_longs){0};
    }
    uint64_t key[2] = {seed, seed >> 32};
    for (int round = 0; round < NF_PHILOX_ROUNDS; round++) {
        NF_UNROLLED
        for (int way = 0; way < WAYS; way++) {
            vec_longs *w = words[way];
            const vec_longs p = (vec_longs)vec_wide_product((vec)w[0], NF_PHILOX_FACTOR_0);
            const vec_longs q = (vec_longs)vec_wide_product((vec)w[2], NF_PHILOX_FACTOR_1);
            w[0] = q >> 32 ^ w[1] ^ key[0];
            w[1] = q;
            w[2] = p >> 32 ^ w[3] ^ key[1];
            w[3] = p;
        }
        key[0] += NF_PHILOX_KEY_STEP_0;
        key[1] += NF_PHILOX_KEY_STEP_1;
    }
    NF_UNROLLED
    for (int i = 0; i < 4 * WAYS; i++)
        results[i / 4][i % 4] = words[i / 4][i % 4];
}

/* Neighbouring positions, eight to a counter. */
static void draw_run(uint64_t seed, uint64_t position, float *to, int64_t count)
{
    /* The results of even lanes will come out before those of odd ones. */
    vec_longs order = {0};
    NF_UNROLLED
    for (int lane = 0; lane < LONGS; lane++)
        order[lane] = lane / 2 + lane % 2 * (LONGS / 2);
    for (int64_t length; count > 0; count -= length, to += length, position += length) {
        vec_longs counters[WAYS], words[WAYS][4];
        uint16_t draws[DRAWS + LANES];
        NF_UNROLLED
        for (uint64_t way = 0; way < WAYS; way++)
            counters[way] = order + (position / NF_POSITIONS_PER_COUNTER + way * LONGS);
        philox(seed, counters, words);
        NF_UNROLLED
        for (int64_t way = 0; way < WAYS; way++) {
            const vec low = vec_unzip((vec)words[way][0], (vec)words[way][1], 0, false);
            const vec high = vec_unzip((vec)words[way][2], (vec)words[way][3], 0, false);
            vec_write(draws + 4 * way * LANES, vec_unzip(low, high, 0, false));
            vec_write(draws + (4 * way + 2) * LANES, vec_unzip(low, high, 0, true));
        }
        const int64_t skipped = (int64_t)(position % NF_POSITIONS_PER_COUNTER);
        length = min_i64(count, DRAWS - skipped);
        for (int64_t i = 0; i < length; i += LANES) {
            const vec_bits high = (vec_bits)vec_widen_bf16(vec_read_half(draws + skipped + i));
            vec_write(to + i, (vec)(high >> 16 | NF_RANDOM_BASE_BITS));
        }
    }
}

/* Chooses by one bit of each position. */
NF_INLINE vec_longs by_bit(vec_longs positions, int bit, vec_longs if_clear, vec_longs if_set)
{
    return if_clear ^ ((if_clear ^ if_set) & -(positions >> bit & 1));
}

/* The walk's next positions, each with a counter of its own. */
static void draw_apart(uint64_t seed, nf_cpu_walk *walk, float *to, int64_t count)
{
    typedef uint32_t half_vec __attribute__((vector_size(VECTOR_BYTES / 2)));
    uint64_t positions[DRAWS + COUNTERS];
    vec_longs lanes = {0};
    NF_UNROLLED
    for (int lane = 0; lane < LONGS; lane++)
        lanes[lane] = lane * (uint64_t)walk->stride[0];
    for (int64_t done = 0, length; done < count; done += length) {
        length = min_i64(count - done, walk_left(walk, 0));
        vec_longs p = lanes + (uint64_t)(walk->first + walk->offset);
        for (int64_t i = 0; i < length; i += LONGS, p += LONGS * (uint64_t)walk->stride[0])
            vec_write(positions + done + i, (vec)p);
        walk_advance(walk, 0, length);
    }
    memset(positions + count, 0, COUNTERS * sizeof *positions);
    for (int64_t at = 0; at < count; at += COUNTERS) {
        vec_longs p[WAYS], counters[WAYS], words[WAYS][4];
        NF_UNROLLED
        for (int64_t way = 0; way < WAYS; way++) {
            p[way] = (vec_longs)vec_read(positions + at + way * LONGS);
            counters[way] = p[way] / NF_POSITIONS_PER_COUNTER;
        }
        philox(seed, counters, words);
        for (int64_t way = 0; way < WAYS; way++) {
            const vec_longs *w = words[way];
            const vec_longs word =
                by_bit(p[way], 2, by_bit(p[way], 1, w[0], w[1]), by_bit(p[way], 1, w[2], w[3]));
            const half_vec drawn =
                __builtin_convertvector(by_bit(p[way], 0, word, word >> 16), half_vec);
            const half_vec values = (drawn & (NF_RANDOM_LEVELS - 1)) | NF_RANDOM_BASE_BITS;
            memcpy(to + at + way * LONGS, &values, sizeof values);
        }
    }
}

void KERNEL(generate)(nf_cpu_walk *walk, float *to, int64_t count)
{
    const uint64_t seed = walk->dtype == NF_RANDOM ? *(const uint64_t *)walk->origin : 0;
    for (int64_t length; count > 0; count -= length, to += length) {
        const int64_t position = walk->first + walk->offset;
        length = min_i64(count, walk_left(walk, 0));
        if (walk->dtype == NF_POSITION) {
            count_up(position, walk->stride[0], to, length);
        } else if (walk->stride[0] == 1 && walk->size[0] >= LONG_RUN) {
            draw_run(seed, (uint64_t)position, to, length);
        } else {
            length = min_i64(count, DRAWS);
            draw_apart(seed, walk, to, length);
            continue;
        }
        walk_advance(walk, 0, length);
    }
}
