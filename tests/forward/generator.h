/* Draws random cases. The same state gives the same case on every target but llvmpipe. */
#ifndef NF_TESTS_GENERATOR_H
#define NF_TESTS_GENERATOR_H

#include "harness/case.h"

typedef struct chain_kind {
    bool backward, with_products, with_kept_values;
    bool with_special_steps; /* and with the dtypes that are not floating */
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

static inline ref_op op_between(generator *g, ref_op first, ref_op last)
{
    return first + below(g, last - first + 1);
}

tensor_spec random_tensor(generator *g, unsigned along, bool is_written);
unsigned random_axes(generator *g);

/* special_generator.c: a special step that keeps the value's shape, one that may change it, and one
 * that must be the last. Each returns false if the value allows none. */
bool draw_selection(generator *g, case_step *made);
bool draw_special(generator *g, case_step *made);
bool draw_ending(generator *g, case_step *made);

/* Now and then gives the tensor a dtype that is not floating. */
void vary_dtype(generator *g, tensor_spec *spec);

/* Any chain of that many steps, on any shape and strides. */
void draw_case(generator *g, int length);

/* One of the geometries, at a length that may reach any of its kernels, amid a few other steps. */
void draw_layer(generator *g);

#endif
