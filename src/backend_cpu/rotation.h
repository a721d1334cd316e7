/* Rotations. On the CPU one is a step like any other, between two programs that run on the same
 * whole rows. */
#ifndef NF_CPU_ROTATION_H
#define NF_CPU_ROTATION_H

#include "backend_cpu/chain.h"

enum { NF_CPU_LONGEST_ROTATION = NF_CPU_STAGED_SPAN };

/* The step's `statistic` says which rotation it is, and its a how many pairs it turns. */
#define NF_CPU_OP_ROTATE ((enum nf_op)NF_OP_COUNT)

static inline bool nf_cpu_rotates(const nf_pass *pass)
{
    bool rotates = NF_STAT_ROTATES(pass->statistic);
    for (int i = 0; pass->inner_count && i < pass->steps_before; i++)
        rotates |=
            pass->steps[i].op == NF_OP_STATISTIC && NF_STAT_ROTATES(pass->steps[i].statistic);
    return rotates;
}

/* Makes each rotation a step. The last of the other statistics, if any, becomes the main one. */
void nf_cpu_demote_rotations(nf_pass *pass);

/* Turns `rows` dense rows, which are the box's from number `first` on. */
void nf_cpu_rotate(const nf_cpu_kernels *kernels, const nf_pass *pass, const nf_pass_step *step,
                   const nf_cpu_box *box, int64_t first, int64_t rows, float *values,
                   bool backwards);

/* A rotation is *lone* if the pass has no other step, and whole rows can go straight from one view
 * to the other, without a program on either side. Its stores go through the cache. */
bool nf_cpu_is_lone_rotation(const nf_pass *pass, const nf_view *from, const nf_view *to);

/* Runs such a pass on some rows, from its x to its y. */
void nf_cpu_rotate_alone(const nf_cpu_kernels *kernels, const nf_pass *pass, const nf_cpu_box *box,
                         int64_t first, int64_t rows, bool backwards, bool prefetches);

#endif
