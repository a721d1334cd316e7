/* A cross entropy that is being expanded. */
#ifndef NF_CORE_EXPAND_LOSS_H
#define NF_CORE_EXPAND_LOSS_H

#include "core/expand/expansion.h"

typedef struct nf_loss {
    nf_expansion *e;
    int index, axis;
    const nf_shape *logits;
    nf_shape rows;
    const nf_tensor *labels, *weight;
    nf_reduction reduction;
    float classes, ignored, smoothing;

    /* From nf_measure_logits. */
    const nf_tensor *maximum, *sum; /* of each row: views of the records */
    const nf_tensor *total_weight;  /* with weights and smoothing */
    const nf_tensor *shifted_sum;   /* forward, with smoothing: sum(weight * (v - maximum)) */
} nf_loss;

/* logits.c: visits the side chains that go over all the logits or weights. */
nf_status nf_measure_logits(nf_loss *l);

static inline const nf_tensor *nf_for_each_class(const nf_loss *l, const nf_tensor *of_rows)
{
    return nf_with_axis(l->e, of_rows, l->axis);
}

#endif
