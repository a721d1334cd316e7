/* How a backward pass is cut up, into boxes within boxes:
 *
 *     tile    what a kernel runs at once
 *     band    whole groups whose statistic and sums are found together
 *     task    what one thread takes, with partial sums of its own for each broadcast gradient
 *
 * A task's extent along the kept axes is a *block* of bands, and along the reduced ones a *piece*.
 * These extents fix the order of all additions. Each follows from the sizes of its own axis and
 * those inside it, so neither the batch nor the threads change a sample's bits. */
#ifndef NF_CPU_BACKWARD_PLAN_H
#define NF_CPU_BACKWARD_PLAN_H

#include "backend_cpu/boxes.h"
#include "backend_cpu/forward/plan.h"
#include "core/backward_pass.h"

/* A broadcast gradient's partial sums: `parts` dense f32 copies of it. */
typedef struct nf_cpu_partials {
    unsigned axes; /* along which it is summed; 0 if there is nothing to sum */
    int64_t parts, elements;
    size_t offset; /* in scratch, like the others below */
} nf_cpu_partials;

typedef struct nf_cpu_backward_plan {
    nf_cpu_box whole;
    int64_t tile[NF_PASS_AXES], band[NF_PASS_AXES], task[NF_PASS_AXES];
    int64_t blocks, pieces;
    int64_t long_run; /* values that pay for a tile of their own */

    bool sums;          /* S0 and S1 are computed */
    bool twice;         /* and the gradient needs them, so it goes over each group twice */
    bool sums_by_group; /* all values of a group have one g, so the first visit takes one of each */
    bool split;         /* threads share the pieces of a band */
    bool rotates;       /* some steps are rotations, so tapes hold whole tiles */
    /* What waits in the workspace between the two visits to a band. Where the statistic of softmax
     * is found with the band, that leaves its exponentials in the place of n. */
    bool holds, has_exponentials;
    bool holds_all; /* and not only n and g */
    int threads;
    bool prefetches, streams;
    bool band_fits_core; /* in its own caches, so the whole of the next one is prefetched */
    nf_cpu_slabs slabs;  /* of whole tasks, and unless it is split of whole groups */

    nf_cpu_partials partials[NF_PASS_MAX_OPERANDS];
    size_t records_offset, piece_sums_offset, sums_offset; /* of the split method */
    size_t scratch_bytes;

    /* The forward pass up to its statistic, without stores. These come last, and are not cleared.
     */
    nf_pass statistic;
    nf_cpu_plan statistic_plan;
} nf_cpu_backward_plan;

void nf_cpu_plan_backward(const nf_backward_pass *pass, int threads, int64_t cache_bytes,
                          nf_cpu_backward_plan *plan);
void nf_cpu_describe_backward(const nf_cpu_backward_plan *plan, nf_text *text);

#endif
