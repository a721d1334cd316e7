/* Tensors in another layout than their pass's go through scratch, where they lie as it does.
 *
 * Only a forward pass without a statistic transposes at a copy's speed. In any other, each value of
 * such a tensor costs a whole sector, and the pass takes up to ten times as long. */
#ifndef NF_GPU_RELAYOUT_H
#define NF_GPU_RELAYOUT_H

#include "gpu/gpu.h"

enum { NF_MAX_MOVES = 4 };

typedef struct nf_move {
    nf_view given;
    const nf_view *dense; /* what stands for it in the pass */
    bool is_written;
} nf_move;

typedef struct nf_relayout {
    int count, rooms; /* the moves, and the copies that scratch has room for */
    bool is_forward;
    nf_move moves[NF_MAX_MOVES];
    nf_address rest; /* the scratch that is left for the pass itself */
    int64_t bytes;   /* of scratch before that */
    nf_pass *pass;   /* or its forward part; it lies in the queue */
} nf_relayout;

/* Each gives the pass to run in place of the given one, with the same order of sums. */
nf_status nf_relayout_forward(nf_queue *queue, const nf_pass **pass, nf_address scratch,
                              nf_relayout *relayout);
void nf_relayout_backward(nf_queue *queue, const nf_backward_pass **pass, nf_address scratch,
                          nf_relayout *relayout);

nf_status nf_load_moves(nf_queue *queue, const nf_relayout *relayout);

/* Before the pass, copies what it reads; or after it, what it `has_written`. */
nf_status nf_run_moves(nf_queue *queue, const nf_relayout *relayout, bool has_written);

void nf_describe_moves(const nf_relayout *relayout, nf_text *text);

#endif
