/* Draws random cases. The same state gives the same case on every target. */
#ifndef NF_TESTS_GENERATOR_H
#define NF_TESTS_GENERATOR_H

#include "harness/case.h"

typedef struct chain_kind {
    bool backward, with_products, with_kept_values;
} chain_kind;

typedef struct generator {
    uint64_t state;
    draft *draft;
    chain_kind kind;

    ref_shape value, kept[NF_MAX_KEPT];
    int kept_count;
    unsigned axes; /* that most statistics of a chain with kept values share */
} generator;

static inline int below(generator *g, int64_t limit)
{
    return (int)(ref_random(&g->state) % (uint64_t)limit);
}

static inline bool one_in(generator *g, int odds)
{
    return below(g, odds) == 0;
}

/* Any chain of that many steps, on any shape and strides. */
void draw_case(generator *g, int length);

/* One of the geometries, at a length that may reach any of its kernels, amid a few other steps. */
void draw_layer(generator *g);

#endif
