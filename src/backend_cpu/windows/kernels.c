#include "backend_cpu/windows/kernels.h"

#include "backend_cpu/kernels/entries.h"
#include "backend_cpu/kernels/formulas.h"

/* Pooling -------------------------------------------------------------------------------------- */

enum { WAYS = LANES == 16 ? 2 : 4 }; /* vectors of channels that share the loops over the terms */

/* What a term does to an output. */
typedef enum action {
    RAISE,
    COMPETE,
    ADD,
    ADD_SHARE,
    ADD_IF_WINNER,
    ADD_IF_POSITIVE_WINNER
} action;

typedef struct result {
    vec value, maximum;
} result;

/* A term of all three axes is made of one of each, from the outermost in. */
NF_INLINE struct nf_cpu_term within(struct nf_cpu_term outer, const struct nf_cpu_term *inner)
{
    return (struct nf_cpu_term){outer.offset + inner->offset, outer.tap * inner->taps + inner->tap,
                                outer.taps * inner->taps};
}

NF_INLINE result take(action a, result r, const nf_cpu_pooling *p, struct nf_cpu_term term,
                      int64_t channel)
{
    const vec v = vec_read(p->input + term.offset + channel), tap = vec_splat(term.tap + 1);
    prefetch(p->input + term.offset + channel, p->ahead);
    switch (a) {
    case RAISE:
        return (result){vec_maximum(v, r.value), r.maximum};
    case COMPETE:
        return (result){vec_if_nan(v, tap, vec_if_less(r.maximum, v, tap, r.value)),
                        vec_maximum(v, r.maximum)};
    case ADD:
        return (result){r.value + v, r.maximum};
    case ADD_SHARE:
        return (result){r.value + v / term.taps, r.maximum};
    default:
        break;
    }
    const vec winner = vec_read(p->winners + term.offset + channel);
    return (result){r.value + WHERE((a == ADD_IF_WINNER ? vec_abs(winner) : winner) == tap, v),
                    r.maximum};
}

typedef struct term_range {
    const struct nf_cpu_term *begin, *end;
} term_range;

NF_INLINE term_range terms_of(const nf_cpu_terms *axis, int output)
{
    return (term_range){axis->terms + axis->first[output], axis->terms + axis->first[output + 1]};
}

/* One output pixel. */
typedef struct pixel {
    term_range d, h, w;
    int64_t at;    /* floats into the output */
    float divisor; /* or 0 */
} pixel;

NF_INLINE void pool_channels(action a, const nf_cpu_pooling *p, pixel x, int64_t channel, int ways)
{
    result r[WAYS];
    NF_UNROLLED
    for (int64_t way = 0; way < ways; way++) {
        const int64_t at = x.at + channel + way * LANES;
        r[way] = (result){vec_splat(a == RAISE ? -INFINITY : (float)(a == COMPETE)),
                          vec_splat(-INFINITY)};
        if (p->resumes)
            r[way] = (result){vec_read(p->output + at), vec_read(p->maxima + at)};
    }
    for (const struct nf_cpu_term *d = x.d.begin; d < x.d.end; d++) {
        for (const struct nf_cpu_term *h = x.h.begin; h < x.h.end; h++) {
            const struct nf_cpu_term row = within(*d, h);
            for (const struct nf_cpu_term *w = x.w.begin; w < x.w.end; w++) {
                NF_UNROLLED
                for (int64_t way = 0; way < ways; way++)
                    r[way] = take(a, r[way], p, within(row, w), channel + way * LANES);
            }
        }
    }
    NF_UNROLLED
    for (int64_t way = 0; way < ways; way++) {
        const int64_t at = x.at + channel + way * LANES;
        if (a == COMPETE && p->concludes)
            r[way].value =
                vec_if_nan(r[way].maximum, r[way].value,
                           vec_if_less(vec_splat(0), r[way].maximum, r[way].value, -r[way].value));
        vec_write(p->output + at,
                  a == ADD && x.divisor != 0 ? r[way].value / x.divisor : r[way].value);
        if (a == COMPETE && (!p->concludes || p->pooling == NF_POOL_MAX_AND_WINNER))
            vec_write(p->maxima + at, r[way].maximum);
    }
}

/* `p` is a copy, out of reach of the stores. */
NF_INLINE void pool_as(action a, nf_cpu_pooling p)
{
    const nf_cpu_terms *axes = p.axes;
    const bool divides = p.concludes && p.pooling >= NF_POOL_MEAN;
    pixel x = {.at = 0};
    for (int d = 0; d < axes[0].outputs; d++) {
        x.d = terms_of(&axes[0], d);
        for (int h = 0; h < axes[1].outputs; h++) {
            x.h = terms_of(&axes[1], h);
            const float of_row = divides ? axes[0].divisors[d] * axes[1].divisors[h] : 0;
            for (int w = 0, outputs = axes[2].outputs; w < outputs; w++, x.at += p.pitch) {
                x.w = terms_of(&axes[2], w);
                x.divisor = of_row * axes[2].divisors[w];
                int channel = 0;
                for (; channel + (WAYS - 1) * LANES < p.channels; channel += WAYS * LANES)
                    pool_channels(a, &p, x, channel, WAYS);
                for (; channel < p.channels; channel += LANES)
                    pool_channels(a, &p, x, channel, 1);
            }
        }
    }
}

static void pool(const nf_cpu_pooling *p)
{
    if (nf_finds_winners(p->pooling))
        pool_as(COMPETE, *p);
    else if (p->pooling == NF_POOL_RECTIFIED_MAX)
        pool_as(ADD_IF_POSITIVE_WINNER, *p);
    else if (p->pooling == NF_POOL_MAX && p->is_transposed)
        pool_as(ADD_IF_WINNER, *p);
    else if (p->pooling == NF_POOL_MAX)
        pool_as(RAISE, *p);
    else if (p->pooling != NF_POOL_SUM && p->is_transposed)
        pool_as(ADD_SHARE, *p);
    else
        pool_as(ADD, *p);
}

/* Transposing ---------------------------------------------------------------------------------- */

NF_INLINE void write_transposed(vec *v, float *to, int64_t pitch)
{
    NF_UNROLLED
    for (int level = 0; level < LANE_BITS; level++) {
        NF_UNROLLED
        for (int i = 0; i < LANES; i++) {
            if (i >> level & 1)
                continue;
            const vec a = v[i], b = v[i + (1 << level)];
            v[i] = vec_unzip(a, b, level, false);
            v[i + (1 << level)] = vec_unzip(a, b, level, true);
        }
    }
    NF_UNROLLED
    for (int i = 0; i < LANES; i++, to += pitch)
        vec_write(to, v[i]);
}

/* The squares of LANES rows. The last row stands in for those that are missing. */
NF_INLINE void transpose_squares(nf_cpu_panel p, nf_dtype dtype, float *to, int64_t pitch)
{
    for (int64_t at = 0; at < p.width; at += LANES) {
        at = min_i64(at, p.width - LANES); /* the last square steps back over some columns */
        vec v[LANES];
        const char *from = p.data + at * element_bytes(dtype);
        NF_UNROLLED
        for (int i = 0; i < LANES; i++, from += i < p.rows ? p.pitch : 0) {
            __asm__("" : "+r"(from)); /* opaque, or GCC keeps and spills a pointer for each row */
            prefetch(from, p.ahead);
            v[i] = vec_load(from, dtype, 0, LANES);
        }
        write_transposed(v, to + at * pitch, pitch);
    }
}

static void transpose_rows(const nf_cpu_panel *p, float *to, int64_t pitch)
{
    if (p->dtype == NF_F32)
        transpose_squares(*p, NF_F32, to, pitch);
    else if (p->dtype == NF_F16)
        transpose_squares(*p, NF_F16, to, pitch);
    else
        transpose_squares(*p, NF_BF16, to, pitch);
}

/* Fewer columns than fill a square. */
static void transpose_narrow(const nf_cpu_panel *p, float *to, int64_t pitch)
{
    vec square[LANES];
    for (int i = 0; i < LANES; i++)
        square[i] =
            i < p->rows ? vec_load(p->data + i * p->pitch, p->dtype, 0, p->width) : vec_splat(0);
    write_transposed(square, to, pitch);
}

static void transpose(const nf_cpu_panel *panel, float *to, int64_t pitch)
{
    for (int row = 0; row < panel->rows; row += LANES) {
        nf_cpu_panel p = *panel;
        p.data += row * p.pitch;
        p.rows -= row;
        if (p.width >= LANES)
            transpose_rows(&p, to + row, pitch);
        else
            transpose_narrow(&p, to + row, pitch);
    }
}

const nf_cpu_window_kernels KERNEL(window_kernels) = {.pool = pool, .transpose = transpose};
