/* Blocks of values in registers, and their ports. The interpreter and the compiled loops share
 * these, so both give the same bits. */
#ifndef NF_CPU_BACKWARD_BLOCKS_H
#define NF_CPU_BACKWARD_BLOCKS_H

#include "backend_cpu/backward/derivatives.h"
#include "backend_cpu/backward/entries.h"

/* `count` values from the tile's value `at` on, in `vectors` registers. */
typedef struct slice {
    int64_t at;
    int vectors, count;
} slice;

#define EACH_J NF_UNROLLED for (int j = 0; j < b.vectors; j++)

/* A port as one block sees it. A constant `kind` selects the code that reads it. */
typedef struct source {
    char *data;
    int kind, count;
    vec scalar;
} source;

NF_INLINE vec at(source s, int j)
{
    if (s.kind == NF_CPU_SCALAR)
        return s.scalar;
    if (s.kind == NF_CPU_SPREAD)
        return vec_splat(((const float *)s.data)[j]);
    return vec_load(s.data, s.kind, j * LANES, s.count - j * LANES);
}

NF_INLINE void put(source to, slice b, const vec *r, bool stream)
{
    NF_UNROLLED
    for (int j = 0; j < b.vectors; j += 2)
        vec_store_pair(to.data, to.kind, j * LANES, r[j], r[j + 1], b.count - j * LANES, stream);
}

NF_INLINE bool streams_to(const nf_cpu_port *port)
{
    return port->streams && (uintptr_t)port->data % NF_CPU_LINE == 0;
}

/* A sum into a scalar, while a tile runs: its even vectors, and its odd ones. */
typedef struct total {
    vec ways[2];
} total;

/* Adds r, times `factor` unless that is NULL, to an array or to a scalar's total. */
NF_INLINE void add_terms(source to, total *scalar, slice b, const vec *r, const vec *factor)
{
    NF_UNROLLED
    for (int j = 0; j < b.vectors; j += 2) {
        vec pair[2];
        NF_UNROLLED
        for (int way = 0; way < 2; way++) {
            const int k = j + way, left = b.count - k * LANES;
            const vec old = to.kind == NF_CPU_SCALAR ? scalar->ways[way] : at(to, k);
            pair[way] = factor ? vec_fma(r[k], factor[k], old) : old + r[k];
            if (to.kind == NF_CPU_SCALAR)
                scalar->ways[way] = left >= LANES ? pair[way] : vec_first(left, pair[way], old);
        }
        if (to.kind != NF_CPU_SCALAR)
            vec_store_pair(to.data, NF_F32, j * LANES, pair[0], pair[1], b.count - j * LANES,
                           false);
    }
}

/* The same for an array that has no terms yet. Adding them to 0 would change no sum. */
NF_INLINE void put_terms(source to, slice b, const vec *r, const vec *factor)
{
    NF_UNROLLED
    for (int j = 0; j < b.vectors; j += 2) {
        vec_store_pair(to.data, NF_F32, j * LANES, factor ? r[j] * factor[j] : r[j],
                       factor ? r[j + 1] * factor[j + 1] : r[j + 1], b.count - j * LANES, false);
    }
}

NF_INLINE void prefetch_block(const char *data, int64_t ahead, nf_dtype dtype, slice b)
{
    const int64_t size = element_bytes(dtype);
    NF_UNROLLED
    for (int64_t line = 0; line < size * b.vectors * LANES; line += NF_CPU_LINE)
        prefetch(data, ahead + b.at * size + line);
}

/* Runs the program's compiled loops on all but a tail of the tile, if this instruction set has
 * them, and says on how many values. */
int KERNEL(run_layer)(const nf_cpu_backward_program *program, int count, total *totals);

#endif
