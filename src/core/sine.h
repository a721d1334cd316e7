/* The sine's argument reduction for huge angles. Host code, CUDA and OpenCL C all include it. */
#ifndef NF_CORE_SINE_H
#define NF_CORE_SINE_H

#ifdef __OPENCL_VERSION__
typedef ulong nf_fixed;
#else
#include "core/ops.h"

#include <math.h>
#include <stdint.h>
typedef uint64_t nf_fixed;
#endif

/* Up to here an angle holds fewer than 2^16 quarter turns, and floats can subtract them (Cody and
 * Waite). */
#define NF_HUGE_ANGLE 0x1.8p16F

/* The angle from -pi/2 to pi/2 whose sine is sin(v + quarters * pi/2), given the bits of a v above
 * NF_HUGE_ANGLE in size. By Payne and Hanek: v's mantissa times the 96 bits of 1/pi that its
 * exponent selects gives the share of a whole turn, in units of 2^-64. */
NF_EVERYWHERE float nf_fold_angle(unsigned bits, unsigned quarters)
{
    const unsigned exponent = bits >> 23 & 0xff;
    if (exponent == 0xff)
        return NAN;
    /* 1/pi from the bit of 2^7 down, in words rather than an array, which a GPU would keep in
     * memory. */
    const nf_fixed w0 = 0x00517cc1b727220aU, w1 = 0x94fe13abe8fa9a6eU, w2 = 0xe06db14acc9e21c8U,
                   w3 = 0x20ff28b1d5ef5de2U;
    const unsigned skipped = exponent - (127 + 16), shift = skipped % 64;
    const nf_fixed a = skipped < 64 ? w0 : w1, b = skipped < 64 ? w1 : w2,
                   c = skipped < 64 ? w2 : w3;
    const nf_fixed high = a << shift | b >> 1 >> (63 - shift);
    const nf_fixed low = (b << shift | c >> 1 >> (63 - shift)) >> 32;
    const nf_fixed mantissa = (bits & 0x7fffff) | 0x800000, quarter = (nf_fixed)1 << 62;
    const nf_fixed size = high * mantissa + (low * mantissa >> 32);
    const nf_fixed turn = (bits >> 31 ? 0 - size : size) + quarters * quarter;

    const nf_fixed in_half = turn % (2 * quarter);
    const float angle =
        (float)(in_half > quarter ? 2 * quarter - in_half : in_half) * 0x1.921fb6p-62F;
    return turn >> 63 ? -angle : angle;
}

#endif
