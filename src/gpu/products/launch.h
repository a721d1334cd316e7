/* The argument that every product kernel takes. Host code, CUDA and OpenCL C all include it.
 *
 * Kernels know only transposed convolutions. A Linear is one whose m samples are single pixels,
 * with k input channels, n output channels and one tap.
 */
#ifndef NF_GPU_PRODUCTS_LAUNCH_H
#define NF_GPU_PRODUCTS_LAUNCH_H

#ifndef __OPENCL_VERSION__
#include "gpu/launch.h"
#endif

enum {
    NF_PIECE = 4, /* input channels that a thread loads together */
    NF_STRIP = 8, /* output channels that a thread sums for each of its pixels */

    /* Terms in a running sum. Its roundings then stay under 7.7e-6 of the terms' magnitudes. */
    NF_RUN_TERMS = 128,

    /* A tile is this many pixels and as many output channels. A thread has NF_STRIP of each. */
    NF_SMALL_TILE = NF_STRIP * NF_STRIP,
    NF_BIG_TILE = 2 * NF_SMALL_TILE,

    NF_FEW_ROWS = 4 /* rows of x that share one reading of the weight in the few_rows kernel */
};

/* The input channels that a tile of this size has in shared memory at a time. */
#define NF_TILE_DEPTH(size) ((size) / 8)

enum {
    NF_EPILOGUE_STEPS = 17, /* the pass's, and the store */
    NF_EPILOGUE_TENSORS = 8,
    NF_BUFFER_X = NF_EPILOGUE_TENSORS,
    NF_BUFFER_WEIGHT,
    NF_PRODUCT_BUFFERS
};

enum { NF_OUT_SAMPLE, NF_OUT_CHANNEL, NF_OUT_Y, NF_OUT_X, NF_OUT_AXES };

/* Offsets and strides are in bytes. On CUDA an offset includes the pointer. */
typedef struct nf_epilogue_tensor {
    nf_i64 offset, stride[NF_OUT_AXES];
    nf_u32 type;    /* not in the step's code: Oclgrind misreads a switch on two of a word's bits */
    nf_u32 padding; /* Mesa 22 leaves a struct's implicit padding out of its size */
} nf_epilogue_tensor;

typedef struct nf_launch_factor {
    nf_i64 offset;
    nf_i64 row;          /* between samples of x, or output channels of the weight */
    nf_i64 group, depth; /* between groups, and between the input channels of one */
    nf_i64 along[2];     /* between pixels of x, or taps of the weight */
    nf_u32 type;
    nf_u32 vectors; /* every piece is whole, contiguous and aligned */
} nf_launch_factor;

/* The height or the width. Outputs that are a multiple of `stride` apart have the same *phase*: the
 * same taps reach them, every `period`th one, each from an input `retreat` before the last's. */
typedef struct nf_launch_axis {
    nf_u32 inputs, outputs, taps, padding, dilation, period, retreat;
    nf_divisor stride, phases;
    nf_divisor pixels; /* tiles: outputs of one phase, rounded up; direct: all outputs */
} nf_launch_axis;

typedef struct nf_product_launch {
    nf_launch_factor x, weight;
    nf_launch_axis height, width;
    nf_u32 samples, in_channels, channels; /* the inputs of one group; the outputs of all */
    nf_divisor out_channels, groups;       /* of one group */

    /* Tiles: tiles across a group's output channels. Rows: blocks down the samples. Direct: threads
     * across the output channels. */
    nf_divisor parts;
    nf_u32 pixels;        /* that `height.pixels`, `width.pixels` and `samples` span */
    nf_u32 channels_last; /* y's channels are closer together than its pixels */

    nf_u32 threads; /* in a block */

    nf_u32 step_count;
    nf_launch_step steps[NF_EPILOGUE_STEPS];
    nf_epilogue_tensor tensors[NF_EPILOGUE_TENSORS];
} nf_product_launch;

#endif
