/* The tensors that a call uses, listed so that their memory and overlaps can be checked. */
#ifndef NF_CORE_CHECK_ACCESS_H
#define NF_CORE_CHECK_ACCESS_H

#include "core/check/chain.h"

/* In backward a step has up to three tensors with a gradient each, or four with two. */
enum { NF_MAX_USES = NF_MAX_STEPS * 6 + 4 };

/* A tensor that belongs to no step has one of these in place of a step's role. */
enum { NF_ROLE_X = -1, NF_ROLE_Y = -2, NF_ROLE_DY = -3, NF_ROLE_SCRATCH = -4 };

enum {
    NF_USE_WRITTEN = 1,
    /* Each element belongs to the value at its position, so it can be in place. */
    NF_USE_ELEMENTWISE = 2,
    NF_USE_RECORDS = 4, /* or their sums */
    NF_USE_GRADIENT = 8 /* of the tensor in that step and role */
};

typedef struct nf_use {
    const nf_tensor *tensor;
    nf_extent extent;
    int16_t step; /* -1 for x, the count of steps for y, dy and scratch */
    int16_t role;
    unsigned mode;
} nf_use;

typedef struct nf_use_list {
    nf_chain *chain;
    int count;
    nf_use entries[NF_MAX_USES];
} nf_use_list;

static inline void nf_add_use(nf_use_list *list, const nf_tensor *tensor, int step, int role,
                              unsigned mode)
{
    nf_use *entry = &list->entries[list->count++];
    entry->tensor = tensor;
    entry->step = (int16_t)step;
    entry->role = (int16_t)role;
    entry->mode = mode;
}

/* Checks the listed tensors, whose shapes have passed, and `scratch`, which may be NULL. */
nf_status nf_check_uses(const nf_stream *stream, nf_use_list *list, const nf_tensor *scratch);

/* "x", or "step 2 (mul): operand", for messages. */
nf_short_text nf_name_of(const nf_chain *chain, int step, int role, bool is_gradient)
    __attribute__((cold));

#endif
