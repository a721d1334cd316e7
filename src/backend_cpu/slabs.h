/* Transposed tensors. The kernels would take one element from each of their cache lines. So a pass
 * that has some is cut into *slabs*: boxes that are wide along those tensors' own innermost axes. A
 * thread copies a slab of each to a buffer in the pass's order, runs the pass on the buffers, and
 * copies back what that wrote. The additions keep their order, so slabs change no bits. */
#ifndef NF_CPU_SLABS_H
#define NF_CPU_SLABS_H

#include "backend_cpu/chain.h"
#include "backend_cpu/threads.h"
#include "core/backward_pass.h"

enum { NF_CPU_SLAB_BYTES = 2560 << 10 }; /* for the buffers of one thread together */

/* The bits of masks of views. A forward pass has no dx and no gradients. */
enum {
    NF_CPU_VIEW_X,
    NF_CPU_VIEW_Y,
    NF_CPU_VIEW_DX,
    NF_CPU_VIEW_OPERANDS,
    NF_CPU_VIEW_GRADIENTS = NF_CPU_VIEW_OPERANDS + NF_PASS_MAX_OPERANDS
};

typedef struct nf_cpu_slabs {
    uint32_t read, written; /* the views that have buffers; none if the pass has no slabs */
    int64_t extent[NF_PASS_AXES];
} nf_cpu_slabs;

static inline bool nf_cpu_has_slabs(const nf_cpu_slabs *slabs)
{
    return (slabs->read | slabs->written) != 0;
}

/* In all of these, `pass` is the `forward` of a backward pass if a mask has gradients. */

/* Keeps in the masks only the views that are transposed for a visit of the whole box. */
void nf_cpu_find_transposed(const nf_pass *pass, const nf_cpu_box *whole, nf_cpu_slabs *slabs);

/* Of the pass's steps up to `end`, adds the operands that are read or stored to the masks. */
void nf_cpu_list_operands(const nf_pass *pass, int end, nf_cpu_slabs *slabs);

/* Makes the extents multiples of `least`, or empties the masks if no useful slab fits. */
void nf_cpu_cut_slabs(const nf_pass *pass, const nf_cpu_box *whole, const int64_t *least,
                      int threads, nf_cpu_slabs *slabs);

typedef struct nf_cpu_slab_workspace {
    nf_backward_pass pass; /* with the buffers in place of the transposed views */
    _Alignas(NF_CPU_LINE) char buffers[NF_CPU_SLAB_BYTES];
} nf_cpu_slab_workspace;

static inline bool nf_cpu_is_buffered(const nf_cpu_slab_workspace *workspace, const nf_view *view)
{
    return (uintptr_t)view->data - (uintptr_t)workspace->buffers < NF_CPU_SLAB_BYTES;
}

/* Points the views of the workspace's pass at the buffers, whose first element stands for the one
 * at `start`. The buffers are dense over the slab's extents, unless there is a `stride`. */
void nf_cpu_enter_slab(nf_cpu_workspace *workspace, const nf_cpu_slabs *slabs,
                       enum nf_geometry geometry, const int64_t *start, const int64_t *stride);

/* Copy a box of these views to their buffers, or back. They overwrite the workspace's `held`. */
void nf_cpu_fetch_slab(const nf_cpu_kernels *kernels, nf_cpu_workspace *workspace,
                       const nf_pass *pass, uint32_t views, const nf_cpu_box *box);
void nf_cpu_deliver_slab(const nf_cpu_kernels *kernels, nf_cpu_workspace *workspace,
                         const nf_pass *pass, uint32_t views, const nf_cpu_box *box);

#endif
