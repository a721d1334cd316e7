/* The argument of a *pipe*: the three launches of a split pass as one, which reads little of x from
 * memory twice. Only CUDA has pipes.
 *
 * Most order their blocks so that L2 answers the second read. A *unit* is what must be measured
 * before any of it is applied: a group, or in columns a sample. The grid has a *period* for each
 * unit, and more at the end. A period starts with the blocks that merge the last unit's records.
 * *Cells* follow, each a block that measures this unit and a few *slots* for blocks that apply an
 * earlier one. A block waits only for blocks with lower numbers.
 *
 * In the *grid* kernel all blocks stay for the whole pass, and each has one part of every group. If
 * they can't all run at once, those that do run take the parts by tickets.
 */
#ifndef NF_GPU_FORWARD_PIPE_H
#define NF_GPU_FORWARD_PIPE_H

#include "gpu/launch.h"

enum {
    NF_PIPE_THREADS = 256,
    NF_GRID_BLOCKS = 2, /* on a multiprocessor */
    NF_GRID_TILES = 4,  /* the most that a thread has of a group */
    NF_GRID_SHARED_BYTES = 112 << 10
};

typedef struct nf_pipe_launch {
    nf_launch measure, apply;
    /* The merge's nf_launch as far as its one tensor: a kernel's argument has at most 4 KiB. */
    nf_u64 merge[(sizeof(nf_launch) - sizeof(nf_launch_step[NF_LAUNCH_STEPS]) -
                  sizeof(nf_launch_tensor[NF_LAUNCH_TENSORS - 1])) /
                 sizeof(nf_u64)];
    nf_divisor period, cell;          /* in blocks */
    nf_divisor slots;                 /* in a period */
    nf_u32 units, groups;             /* and the groups of each unit */
    nf_u32 measures, merges, applies; /* blocks for each unit */
    nf_u32 lag;                       /* slots from a unit's first measure to its first apply */
    nf_u32 first_kept;                /* a unit's earlier blocks leave nothing in L2 */
    nf_u32 reverses;                  /* a unit is applied from its end */
} nf_pipe_launch;

/* The launch before a pipe marks `count` records as not yet written. */
typedef struct nf_clear_launch {
    nf_i64 offset, count;
} nf_clear_launch;

#endif
