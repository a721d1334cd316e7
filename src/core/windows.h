/* The windows of a pooling. Host code, CUDA and OpenCL C all include it. */
#ifndef NF_CORE_WINDOWS_H
#define NF_CORE_WINDOWS_H

#ifndef __OPENCL_VERSION__
#include "core/ops.h"
#endif

enum { NF_POOLED_AXES = 3 };

/* `count` windows along an axis of `length` values. With a `size` of 0 they are adaptive, and only
 * the dilation, 1, is set besides. No position or product that is formed here overflows. */
typedef struct nf_windows {
    int length, count, size, stride;
    unsigned short padding, dilation;
} nf_windows;

/* What a window gives. Its *taps* are its values that are not padding, in row-major order. */
enum nf_pooling {
    NF_POOL_MAX, /* NaN if a tap is, and -inf without taps */
    /* The *winner* is the last tap that is NaN, or else the first that is the maximum. This gives
     * its number plus 1, negated if the maximum is at most 0. */
    NF_POOL_WINNER,
    NF_POOL_MAX_AND_WINNER, /* MAX, which also writes that to the ARGUMENT after the statistic */
    NF_POOL_RECTIFIED_MAX,  /* only transposed: MAX after a ReLU, which no negated winner passes */
    NF_POOL_SUM,            /* added in the taps' order */
    NF_POOL_MEAN,           /* that, divided by the count of taps */
    NF_POOL_PADDED_MEAN     /* or by the product of `padded` */
};

typedef struct nf_pool {
    nf_windows axes[NF_POOLED_AXES];
    unsigned short pooling;
    /* The gradient: x has a value for each window, and y gets the sum over the windows that have
     * its position as a tap, in their row-major order. A mean divides each term. For MAX, only a
     * window counts whose winner is that tap; the winners are the ARGUMENT before the statistic. */
    unsigned short is_transposed;
} nf_pool;

/* `count` positions from `first` on. */
typedef struct nf_span {
    int first, count;
    int padded; /* of taps: the window's size, without what overhangs the padding */
} nf_span;

NF_EVERYWHERE bool nf_finds_winners(int pooling)
{
    return pooling == NF_POOL_WINNER || pooling == NF_POOL_MAX_AND_WINNER;
}

NF_EVERYWHERE bool nf_compares_taps(int pooling)
{
    return pooling < NF_POOL_SUM;
}

/* The taps of a window along one axis, which lie `dilation` apart. */
NF_EVERYWHERE nf_span nf_taps_of(nf_windows axis, int window)
{
    nf_span taps;
    if (axis.size == 0) {
        taps.first = window * axis.length / axis.count;
        taps.count = ((window + 1) * axis.length + axis.count - 1) / axis.count - taps.first;
        taps.padded = taps.count;
        return taps;
    }
    const int start = window * axis.stride - axis.padding, rest = axis.length - start;
    int skipped = start < 0 ? -start : 0, inside = rest;
    if (axis.dilation > 1) {
        skipped = (skipped + axis.dilation - 1) / axis.dilation;
        inside = (rest + axis.dilation - 1) / axis.dilation;
    }
    taps.first = start + skipped * axis.dilation;
    taps.count = (inside < axis.size ? inside : axis.size) - skipped;
    taps.count = taps.count > 0 ? taps.count : 0;
    taps.padded = rest + axis.padding < axis.size ? rest + axis.padding : axis.size;
    return taps;
}

/* The usual strides need no division. `n` is not negative. */
NF_EVERYWHERE int nf_over_stride(int n, nf_windows axis)
{
    return axis.stride <= 2 ? n >> (axis.stride - 1) : n / axis.stride;
}

/* The windows that reach over a position. With a dilation, not all have it as a tap. */
NF_EVERYWHERE nf_span nf_windows_over(nf_windows axis, int position)
{
    nf_span windows = {0, 0, 0};
    int end;
    if (axis.size == 0) {
        windows.first = position * axis.count / axis.length;
        end = ((position + 1) * axis.count + axis.length - 1) / axis.length;
    } else {
        const int last = position + axis.padding, first = last - (axis.size - 1) * axis.dilation;
        windows.first = first > 0 ? nf_over_stride(first + axis.stride - 1, axis) : 0;
        end = nf_over_stride(last, axis) + 1;
    }
    end = end < axis.count ? end : axis.count;
    windows.count = end > windows.first ? end - windows.first : 0;
    return windows;
}

/* Which of the taps of one of those windows the position is, or -1. */
NF_EVERYWHERE int nf_tap_at(nf_windows axis, nf_span taps, int position)
{
    const int distance = position - taps.first;
    if (axis.dilation == 1)
        return distance;
    return distance % axis.dilation == 0 ? distance / axis.dilation : -1;
}

#endif
