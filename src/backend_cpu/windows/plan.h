/* How a pooling is cut up. A thread takes a *tile* of the output: a box of pixels, for some
 * channels. It goes through the inputs that the tile needs in *pieces*, mostly one, in row-major
 * order. Each output takes its terms in the same order however it is cut. */
#ifndef NF_CPU_WINDOWS_PLAN_H
#define NF_CPU_WINDOWS_PLAN_H

#include "backend_cpu/boxes.h"
#include "backend_cpu/windows/kernels.h"

/* The pass's axes by their meaning. The pooled ones follow the channels. */
enum { NF_CPU_SAMPLES = NF_K0, NF_CPU_CHANNELS = NF_K1, NF_CPU_FIRST_POOLED = NF_K2 };
enum { NF_CPU_POOLED = 1 << NF_K2 | NF_CPU_REDUCED };

typedef struct nf_cpu_window_plan {
    int64_t tile[NF_PASS_AXES], piece[NF_PASS_AXES]; /* extents */
    int64_t tiles;
} nf_cpu_window_plan;

void nf_cpu_cut_windows(const nf_pass *pass, nf_cpu_window_plan *plan);

/* Whether a tensor's channels are innermost. Otherwise it is taken as planes. */
bool nf_cpu_lies_in_pixels(const nf_pass *pass, const nf_view *view);

static inline int64_t nf_cpu_padded(int64_t count)
{
    return divide_up(count, NF_CPU_PIXEL_GRAIN) * NF_CPU_PIXEL_GRAIN;
}

#endif
