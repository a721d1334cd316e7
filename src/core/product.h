/* A product, the other unit of work that a back end sees: a Linear or a ConvTranspose2d, and the
 * pointwise steps after it. No size is 0, and nothing that it writes overlaps x or the weight. */
#ifndef NF_CORE_PRODUCT_H
#define NF_CORE_PRODUCT_H

#include "core/pass.h"

/* A factor of a product, with any dtype and any strides. */
typedef struct nf_factor {
    void *data;     /* a pointer or a cl_mem */
    int64_t offset; /* bytes from `data` to element 0 */
    nf_dtype dtype;
    int64_t stride[4]; /* in elements; a matrix uses the first two */
} nf_factor;

/* x is (m, k) and the weight (n, k). In the epilogue R0 is m and R1 is n. */
typedef struct nf_linear_shape {
    int64_t m, n, k;
} nf_linear_shape;

/* x is (batch, groups * in_channels, in_size) and the weight (groups * in_channels, out_channels,
 * taps). Input i and tap t add to output i * stride - padding + t * dilation; an output that
 * nothing adds to is 0. In the epilogue K1 is the batch, K2 the channel, R0 and R1 the output's
 * height and width, whatever their order in memory. */
typedef struct nf_convolution_shape {
    int64_t batch, groups;
    int64_t in_channels, out_channels; /* of one group */
    int64_t in_size[2], out_size[2], taps[2];
    int64_t stride[2], padding[2], dilation[2];
} nf_convolution_shape;

typedef struct nf_product {
    enum { NF_PRODUCT_LINEAR, NF_PRODUCT_CONV_TRANSPOSE } kind;
    nf_linear_shape linear;
    nf_convolution_shape convolution;
    nf_factor x, weight;
    bool allow_tf32; /* f32 factors may be rounded to 11 significant bits */

    /* A pass without a statistic and without x: its values are the f32 sums. A bias is its first
     * step, an ADD. y may be the identical view of an operand. */
    nf_pass epilogue;
} nf_product;

#endif
