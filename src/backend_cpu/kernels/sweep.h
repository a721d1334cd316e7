/* Sweeps: one f32 reduction over each row, or each column, of a panel. The order of additions
 * depends only on the length of a group, not on its address or its neighbours. */
#ifndef NF_CPU_KERNELS_SWEEP_H
#define NF_CPU_KERNELS_SWEEP_H

#include "backend_cpu/kernels/entries.h"
#include "backend_cpu/kernels/formulas.h"

enum {
    WAY_BITS = 2,
    WAYS = 1 << WAY_BITS, /* accumulators in flight, to hide the latency of an addition */
    DEPTH = 32, /* additions in sequence to one accumulator before it joins the row's total */
    STRIDE = WAYS * LANES,
    SHORT_ROW = 4 * STRIDE /* up to here, the accumulators are better spent on different rows */
};

_Static_assert((int)SHORT_ROW <= NF_CPU_LONG_ROW, "an addend changes no row's order of additions");

typedef struct tally {
    vec first, second;
} tally;

/* The constants that select an instance, and what its loops need of the panel. */
typedef struct sweeper {
    sweep_kind kind;
    nf_dtype dtype;
    bool by_column;
    int64_t ahead;
    bool halves;
    uintptr_t to_addend; /* bytes from a value */
} sweeper;

NF_INLINE tally empty_tally(sweep_kind kind)
{
    const bool largest = kind == SWEEP_MAX || kind == SWEEP_PEAK;
    const float first = largest ? -INFINITY : kind == SWEEP_MIN ? INFINITY : 0;
    return (tally){vec_splat(first), vec_splat(0)};
}

NF_INLINE tally join(sweep_kind kind, tally a, tally b)
{
    switch (kind) {
    case SWEEP_MAX:
        return (tally){vec_maximum(b.first, a.first), a.second};
    case SWEEP_MIN:
        return (tally){vec_minimum(b.first, a.first), a.second};
    case SWEEP_PEAK:
        return (tally){vec_max(b.first, a.first), a.second};
    default:
        return (tally){a.first + b.first, a.second + b.second};
    }
}

/* Counts in the vector at `index`. Lanes from `count` on end up holding anything. */
NF_INLINE tally take(sweeper s, tally t, const char *row, int64_t index, int count, vec center,
                     float *kept)
{
    vec v = vec_load(row, s.dtype, index, count);
    switch (s.kind) {
    case SWEEP_MAGNITUDES:
        return (tally){t.first + vec_abs(v), t.second};
    case SWEEP_SQUARES:
        return (tally){vec_fma(v, v, t.first), t.second};
    case SWEEP_ADDED_SQUARES:
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        v += vec_load((const char *)((uintptr_t)row + s.to_addend), s.dtype, index, count);
        vec_put(kept + index, v, count * 4, false);
        return (tally){vec_fma(v, v, t.first), t.second};
    case SWEEP_DEVIATIONS:
        /* Taken this way round, x86 loads v within the subtraction. That is slower for columns,
         * whose loads miss L1. */
        v = s.by_column ? v - center : center - v;
        return (tally){vec_fma(v, v, t.first), s.by_column ? t.second + v : t.second - v};
    case SWEEP_EXP:
        v = vec_low_exp(v - center);
        if (kept)
            vec_put(kept + index, v, count * 4, false);
        return (tally){t.first + v, t.second};
    default:
        return join(s.kind, t, (tally){v, vec_splat(0)});
    }
}

NF_INLINE void prefetch_stride(sweeper s, const char *row, int64_t index)
{
    const int64_t size = element_bytes(s.dtype);
    if (s.dtype == NF_F32 && !s.by_column && s.halves) {
        NF_UNROLLED
        for (int64_t line = 0; line < size * STRIDE / 2; line += NF_CPU_LINE)
            prefetch(NULL, s.ahead + (int64_t)(((uintptr_t)row + index * size) / 2) + line);
        return;
    }
    NF_UNROLLED
    for (int64_t line = 0; line < size * STRIDE; line += NF_CPU_LINE)
        prefetch(row, s.ahead + index * size + line);
}

/* Rows ----------------------------------------------------------------------------------------- */

NF_INLINE tally take_part(sweeper s, tally t, const char *row, int64_t index, int count, vec center,
                          float *kept)
{
    const tally taken = take(s, t, row, index, count, center, kept);
    return (tally){vec_first(count, taken.first, t.first),
                   vec_first(count, taken.second, t.second)};
}

/* Values are kept after all are made, so that no branch comes between their polynomials. */
NF_INLINE void take_stride(sweeper s, tally t[WAYS], const char *row, int64_t at, vec center,
                           float *kept)
{
    float made[STRIDE];
    NF_UNROLLED
    for (int64_t way = 0; way < WAYS; way++) {
        const char *from = row + (at + way * LANES) * element_bytes(s.dtype);
        t[way] = take(s, t[way], from, 0, LANES, center, made + way * LANES);
    }
    if (s.kind == SWEEP_ADDED_SQUARES || (s.kind == SWEEP_EXP && kept)) {
        NF_UNROLLED
        for (int64_t i = 0; i < STRIDE; i += LANES)
            vec_write(kept + at + i, vec_read(made + i));
    }
}

NF_INLINE tally tally_row(sweeper s, const char *row, int width, vec center, float *kept)
{
    tally total = empty_tally(s.kind);
    int64_t at = 0;
    while (at + STRIDE <= width) {
        tally t[WAYS];
        NF_UNROLLED
        for (int way = 0; way < WAYS; way++)
            t[way] = empty_tally(s.kind);
        const int64_t end = min_i64(width, at + (int64_t)DEPTH * STRIDE);
        for (; at + STRIDE <= end; at += STRIDE) {
            if (s.ahead)
                prefetch_stride(s, row, at);
            take_stride(s, t, row, at, center, kept);
        }
        total =
            join(s.kind, total, join(s.kind, join(s.kind, t[0], t[1]), join(s.kind, t[2], t[3])));
    }
    for (; at + LANES <= width; at += LANES)
        total = take(s, total, row, at, LANES, center, kept);
    return at < width ? take_part(s, total, row, at, (int)(width - at), center, kept) : total;
}

NF_INLINE tally fold_pair(sweep_kind kind, tally a, tally b, int level)
{
    const tally even = {vec_unzip(a.first, b.first, level, false),
                        vec_unzip(a.second, b.second, level, false)};
    const tally odd = {vec_unzip(a.first, b.first, level, true),
                       vec_unzip(a.second, b.second, level, true)};
    return join(kind, even, odd);
}

/* Completes the folding of `count` tallies, each of which holds WAYS rows, so that the total of row
 * i is in lane i. Rows share the shuffles, which is what makes short ones cheap. */
NF_INLINE tally fold_rest(sweep_kind kind, tally *t, int count)
{
    NF_UNROLLED
    for (int level = WAY_BITS; level < LANE_BITS; level++) {
        const int most = LANES >> level;
        NF_UNROLLED
        for (int i = 0; i < most; i += 2) {
            if (i < count)
                t[i / 2] = fold_pair(kind, t[i], i + 1 < count ? t[i + 1] : t[i], level);
        }
        count = (count + 1) / 2;
    }
    return t[0];
}

NF_INLINE tally fold_ways(sweep_kind kind, const tally t[WAYS])
{
    return fold_pair(kind, fold_pair(kind, t[0], t[1], 0), fold_pair(kind, t[2], t[3], 0), 1);
}

NF_INLINE vec center_of(sweep_kind kind, const sweep_arrays *arrays, int64_t group, bool by_column)
{
    if (kind != SWEEP_DEVIATIONS && kind != SWEEP_EXP)
        return vec_splat(0);
    return by_column ? vec_read(arrays->center + group) : vec_splat(arrays->center[group]);
}

NF_INLINE void record(sweep_kind kind, sweep_arrays *arrays, int64_t group, tally t)
{
    vec_write(arrays->first + group, t.first);
    if (kind == SWEEP_DEVIATIONS)
        vec_write(arrays->second + group, t.second);
}

NF_INLINE float *kept_of(nf_cpu_panel p, int64_t row)
{
    return p.kept ? p.kept + row * p.width : NULL;
}

/* WAYS rows from `first` on, one after the other. */
NF_INLINE tally tally_long_rows(sweeper s, nf_cpu_panel p, int64_t first,
                                const sweep_arrays *arrays)
{
    tally t[WAYS]; /* an initializer would become a string instruction, which is slow to start */
    NF_UNROLLED
    for (int way = 0; way < WAYS; way++)
        t[way] = empty_tally(s.kind);
    for (int64_t row = first; row < min_i64(first + WAYS, p.rows); row++) {
        const tally total = tally_row(s, p.data + row * p.pitch, p.width,
                                      center_of(s.kind, arrays, row, false), kept_of(p, row));
        t[row - first] = total;
    }
    return fold_ways(s.kind, t);
}

/* WAYS rows from `first` on, side by side. The last row stands in for those that are missing. */
NF_INLINE tally tally_short_rows(sweeper s, nf_cpu_panel p, int64_t first,
                                 const sweep_arrays *arrays)
{
    tally t[WAYS];
    vec center[WAYS];
    const char *data[WAYS];
    float *kept[WAYS];
    NF_UNROLLED
    for (int way = 0; way < WAYS; way++) {
        const int64_t row = min_i64(first + way, p.rows - 1);
        t[way] = empty_tally(s.kind);
        center[way] = center_of(s.kind, arrays, row, false);
        data[way] = p.data + row * p.pitch;
        kept[way] = kept_of(p, row);
    }
    int64_t at = 0;
    for (; at + LANES <= p.width; at += LANES) {
        if (s.ahead)
            prefetch_stride(s, data[0], at * WAYS);
        NF_UNROLLED
        for (int way = 0; way < WAYS; way++)
            t[way] = take(s, t[way], data[way], at, LANES, center[way], kept[way]);
    }
    const int rest = p.width & (LANES - 1);
    if (rest) {
        NF_UNROLLED
        for (int way = 0; way < WAYS; way++)
            t[way] = take_part(s, t[way], data[way], at, rest, center[way], kept[way]);
    }
    return fold_ways(s.kind, t);
}

NF_INLINE void sweep_rows(sweeper s, nf_cpu_panel p, bool short_rows, sweep_arrays *arrays)
{
    for (int64_t first = 0; first < p.rows; first += LANES) {
        const int count = (int)divide_up(min_i64(LANES, p.rows - first), WAYS);
        tally t[LANES / WAYS];
        int64_t i = 0;
        do {
            t[i] = short_rows ? tally_short_rows(s, p, first + i * WAYS, arrays)
                              : tally_long_rows(s, p, first + i * WAYS, arrays);
        } while (++i < count);
        record(s.kind, arrays, first, fold_rest(s.kind, t, count));
    }
}

/* Columns -------------------------------------------------------------------------------------- */

/* Goes down `count` columns from `at`, which fill `ways` vectors. */
NF_INLINE void tally_columns(sweeper s, nf_cpu_panel p, int64_t at, int ways, int count,
                             sweep_arrays *arrays)
{
    tally t[WAYS];
    vec center[WAYS];
    NF_UNROLLED
    for (int64_t way = 0; way < ways; way++) {
        t[way] = empty_tally(s.kind);
        center[way] = center_of(s.kind, arrays, at + way * LANES, true);
    }
    /* Memory is fastest in its own order, so the next dense panel is asked for in that. */
    const bool dense = p.pitch == p.width * element_bytes(s.dtype);
    const int64_t ask_from = dense ? at * p.rows : at;
    const int64_t ask_step = dense ? ways * LANES : p.pitch / element_bytes(s.dtype);
    for (int64_t i = 0; i < p.rows; i++) {
        const char *row = p.data + i * p.pitch;
        if (s.ahead)
            prefetch_stride(s, p.data, ask_from + i * ask_step);
        NF_UNROLLED
        for (int64_t way = 0; way < ways; way++)
            t[way] = take(s, t[way], row, at + way * LANES, count, center[way], NULL);
    }
    NF_UNROLLED
    for (int64_t way = 0; way < ways; way++)
        record(s.kind, arrays, at + way * LANES, t[way]);
}

NF_INLINE void sweep_columns(sweeper s, nf_cpu_panel p, sweep_arrays *arrays)
{
    int64_t at = 0;
    /* A lone vector waits on each addition, so the last stride steps back over some columns. */
    for (; p.width >= STRIDE && at + LANES < p.width; at += STRIDE) {
        at = min_i64(at, p.width - STRIDE);
        tally_columns(s, p, at, WAYS, STRIDE, arrays);
    }
    for (; at < p.width; at += LANES)
        tally_columns(s, p, at, 1, (int)(p.width - at), arrays);
}

/* Instances ------------------------------------------------------------------------------------ */

NF_INLINE void sweep_typed(sweep_kind kind, nf_dtype dtype, const nf_cpu_panel *panel,
                           sweep_arrays *arrays)
{
    const sweeper s = {kind, dtype, false, panel->ahead, .halves = panel->halves};
    if (panel->by_column)
        sweep_columns((sweeper){kind, dtype, true, .ahead = panel->ahead}, *panel, arrays);
    else if (panel->width <= SHORT_ROW)
        sweep_rows(s, *panel, true, arrays);
    else
        sweep_rows(s, *panel, false, arrays);
}

NF_INLINE void sweep_as(sweep_kind kind, const nf_cpu_panel *panel, sweep_arrays *arrays)
{
    if (panel->dtype == NF_F32)
        sweep_typed(kind, NF_F32, panel, arrays);
    else if (panel->dtype == NF_F16)
        sweep_typed(kind, NF_F16, panel, arrays);
    else
        sweep_typed(kind, NF_BF16, panel, arrays);
}

void KERNEL(sweep_across)(sweep_kind kind, const nf_cpu_panel *panel, sweep_arrays *arrays);
void KERNEL(sweep_exponentials)(const nf_cpu_panel *panel, sweep_arrays *arrays);

#endif
