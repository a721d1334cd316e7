/* The kernels of poolings. Whatever the tensors' layout, they see *pixels*: arrays of f32 with a
 * value for each of some channels. So a vector's lanes all have the same taps. */
#ifndef NF_CPU_WINDOWS_KERNELS_H
#define NF_CPU_WINDOWS_KERNELS_H

#include "backend_cpu/kernels.h"

enum {
    NF_CPU_PIXEL_GRAIN = 16,      /* a pixel is padded to whole vectors of any instruction set */
    NF_CPU_POOLED_VALUES = 32768, /* in one array of pixels; a few such fit in L2 */
    NF_CPU_MAX_TERMS = NF_CPU_POOLED_VALUES / NF_CPU_PIXEL_GRAIN
};

/* Along one axis, the inputs that each output takes, in order: a window's taps, or in a transposed
 * pooling the windows that have the output as a tap. */
typedef struct nf_cpu_terms {
    int outputs;
    int first[NF_CPU_MAX_TERMS + 1];  /* by output: its first term */
    float divisors[NF_CPU_MAX_TERMS]; /* by output: this axis's factor of a mean's divisor */
    struct nf_cpu_term {
        int64_t offset; /* floats into the input */
        float tap;      /* its number in the window */
        float taps;     /* the window's count of them, or for a mean the factor of its divisor */
    } terms[NF_CPU_MAX_TERMS];
} nf_cpu_terms;

typedef struct nf_cpu_pooling {
    enum nf_pooling pooling;
    bool is_transposed;
    bool resumes, concludes; /* there are earlier terms in the output; there will be no more */
    const nf_cpu_terms *axes;
    int channels, pitch;          /* of the output's pixels */
    int64_t ahead;                /* bytes from an input to one worth prefetching */
    const float *input, *winners; /* which lie alike */
    float *output, *maxima;       /* and so do these; the maxima belong to the winners so far */
} nf_cpu_pooling;

struct nf_cpu_window_kernels {
    void (*pool)(const nf_cpu_pooling *pooling);

    /* Makes each column of a panel a row of `to`. It writes anything past the last row and column,
     * up to a multiple of NF_CPU_PIXEL_GRAIN. */
    void (*transpose)(const nf_cpu_panel *panel, float *to, int64_t pitch);
};

/* What each thread needs. */
typedef struct nf_cpu_window_workspace {
    nf_cpu_terms axes[NF_POOLED_AXES];
    _Alignas(NF_CPU_LINE) float input[NF_CPU_POOLED_VALUES + NF_CPU_SLACK];
    float winners[NF_CPU_POOLED_VALUES + NF_CPU_SLACK];
    float output[NF_CPU_POOLED_VALUES + NF_CPU_SLACK];
    float maxima[NF_CPU_POOLED_VALUES + NF_CPU_SLACK];
    float planes[NF_CPU_POOLED_VALUES + NF_CPU_SLACK]; /* on their way to or from pixels */
} nf_cpu_window_workspace;

#endif
