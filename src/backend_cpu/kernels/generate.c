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
    COUNTERS = WAYS * LANES / 2,
    DRAWS = COUNTERS * NF_POSITIONS_PER_COUNTER,
    LONG_RUN = COUNTERS /* positions that are better drawn together than one by one */
};

/* Gives the 16-bit draws of the counters in the order of `slot_of`. */
static void draw(uint64_t seed, const uint64_t counters[COUNTERS], uint16_t draws[DRAWS])
{
    vec_longs words[WAYS][4];
    NF_UNROLLED
    for (int64_t way = 0; way < WAYS; way++) {
        words[way][0] = (vec_longs)vec_read(counters + way * LANES / 2);
        words[way][1] = words[way][0] >> 32;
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
    for (int64_t way = 0; way < WAYS; way++) {
        const vec low = vec_unzip((vec)words[way][0], (vec)words[way][1], 0, false);
        const vec high = vec_unzip((vec)words[way][2], (vec)words[way][3], 0, false);
        vec_write(draws + 4 * way * LANES, vec_unzip(low, high, 0, false));
        vec_write(draws + (4 * way + 2) * LANES, vec_unzip(low, high, 0, true));
    }
}

/* Of each vector's counters, those in even lanes come out first. */
NF_INLINE int slot_of(int counter)
{
    const int lane = counter % (LANES / 2);
    return counter - lane + lane / 2 + lane % 2 * (LANES / 4);
}

/* Neighbouring positions, eight to a counter. */
static void draw_run(uint64_t seed, uint64_t position, float *to, int64_t count)
{
    uint64_t counters[COUNTERS];
    uint16_t draws[DRAWS + LANES];
    for (int64_t length; count > 0; count -= length, to += length, position += length) {
        const int64_t skipped = (int64_t)(position % NF_POSITIONS_PER_COUNTER);
        NF_UNROLLED
        for (int i = 0; i < COUNTERS; i++)
            counters[i] = position / NF_POSITIONS_PER_COUNTER + slot_of(i);
        draw(seed, counters, draws);
        length = min_i64(count, DRAWS - skipped);
        for (int64_t i = 0; i < length; i += LANES) {
            const vec_bits high = (vec_bits)vec_widen_bf16(vec_read_half(draws + skipped + i));
            vec_write(to + i, (vec)(high >> 16 | NF_RANDOM_BASE_BITS));
        }
    }
}

/* Any positions, each with a counter of its own. */
static void draw_apart(uint64_t seed, nf_cpu_walk *walk, float *to, int count)
{
    uint64_t counters[COUNTERS] = {0};
    uint16_t draws[DRAWS];
    int places[COUNTERS];
    for (int i = 0; i < count;) {
        const int length = (int)min_i64(count - i, walk_left(walk, 0));
        uint64_t position = (uint64_t)(walk->first + walk->offset);
        for (const int end = i + length; i < end; i++, position += (uint64_t)walk->stride[0]) {
            counters[i] = position / NF_POSITIONS_PER_COUNTER;
            places[i] = (int)(position % NF_POSITIONS_PER_COUNTER);
        }
        walk_advance(walk, 0, length);
    }
    draw(seed, counters, draws);
    for (int i = 0; i < count; i++)
        to[i] = bits_float(draws[slot_of(i) * NF_POSITIONS_PER_COUNTER + places[i]] |
                           NF_RANDOM_BASE_BITS);
}

void KERNEL(generate)(nf_cpu_walk *walk, float *to, int64_t count)
{
    const uint64_t seed = walk->dtype == NF_RANDOM ? *(const uint64_t *)walk->origin : 0;
    for (int64_t length; count > 0; count -= length, to += length) {
        const int64_t position = walk->first + walk->offset;
        length = min_i64(count, walk_left(walk, 0));
        if (walk->dtype == NF_POSITION) {
            count_up(position, walk->stride[0], to, length);
        } else if (walk->stride[0] == 1 && length >= LONG_RUN) {
            draw_run(seed, (uint64_t)position, to, length);
        } else {
            length = min_i64(count, COUNTERS);
            draw_apart(seed, walk, to, (int)length);
            continue;
        }
        walk_advance(walk, 0, length);
    }
}
