/* Checks and arithmetic on one tensor.
 *
 * The message of a failed check reads on after the tensor's name, as in "has rank 9", and the
 * caller puts the name in front. That way nothing is formatted for a tensor that passes. */
#ifndef NF_CORE_TENSOR_TENSOR_H
#define NF_CORE_TENSOR_TENSOR_H

#include "core/runtime/context.h"
#include "core/tensor/dtypes.h"

/* The most elements in a shape, and bytes in an offset or a span. It leaves room to add a few of
 * them, or to multiply by an element's size, without overflow. */
#define NF_MAX_EXTENT (INT64_C(1) << 60)

typedef struct nf_shape {
    int rank;
    int64_t size[NF_MAX_RANK];
} nf_shape;

/* Where a tensor's bytes lie. In an empty tensor all of it is zero. */
typedef struct nf_extent {
    const void *space;
    uint64_t first, end;
} nf_extent;

/* Passes `status` on, and after a failure puts `name` in front of the message. */
static inline nf_status nf_named(const char *name, nf_status status)
{
    return status == NF_OK ? NF_OK : nf_fail(status, "%s %s", name, nf_last_error());
}

nf_status nf_check_sizes(int rank, const int64_t *sizes);

/* Each of these includes the one before it. */
nf_status nf_check_shape(const nf_tensor *tensor);  /* not NULL; rank and sizes */
nf_status nf_check_layout(const nf_tensor *tensor); /* all that needs no device */
nf_status nf_check_tensor(const nf_stream *stream, const nf_tensor *tensor, nf_extent *extent);

/* The last call to `locate`, which the tensors of a call often share. Start with it zeroed. */
typedef struct nf_located {
    const void *data;
    nf_location location;
} nf_located;

/* nf_check_tensor for a tensor that has passed nf_check_shape. */
nf_status nf_check_memory(const nf_stream *stream, const nf_tensor *tensor, nf_located *last,
                          nf_extent *extent);

/* Describes a row-major tensor that has no memory yet. */
nf_status nf_describe_tensor(nf_dtype dtype, int rank, const int64_t *shape, nf_tensor *tensor);

/* What nf_kept gives has this rank, and its number as its offset. */
enum { NF_RANK_OF_KEPT = -0x6b657074 };

static inline bool nf_is_kept(const nf_tensor *tensor)
{
    return tensor && tensor->rank == NF_RANK_OF_KEPT;
}

/* The rest take checked tensors. */
bool nf_is_row_major(const nf_tensor *tensor);
void nf_set_row_major_strides(nf_tensor *tensor);
void nf_make_strides_dense(nf_tensor *tensor); /* keeps the order of the axes in memory */

const char *nf_dtype_name(nf_dtype dtype);

/* "(2, 3)", for use within one expression: nf_sizes_text(rank, sizes).text */
typedef struct nf_short_text {
    char text[NF_MAX_RANK * 22 + 2];
} nf_short_text;

nf_short_text nf_sizes_text(int rank, const int64_t *sizes) __attribute__((cold));

/* Likewise "NF_I32 or NF_I64", for a mask of dtypes. */
nf_short_text nf_dtypes_text(unsigned dtypes) __attribute__((cold));

static inline int64_t nf_multiply_sizes(int count, const int64_t *sizes)
{
    int64_t product = 1;
    for (int i = 0; i < count; i++)
        product *= sizes[i];
    return product;
}

static inline nf_shape nf_shape_of(const nf_tensor *tensor)
{
    nf_shape shape = {.rank = tensor->rank};
    for (int axis = 0; axis < tensor->rank; axis++)
        shape.size[axis] = tensor->shape[axis];
    return shape;
}

static inline int64_t nf_elements(const nf_tensor *tensor)
{
    return nf_multiply_sizes(tensor->rank, tensor->shape);
}

static inline int64_t nf_common_divisor(int64_t a, int64_t b)
{
    while (b != 0) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static inline int64_t nf_magnitude(int64_t stride)
{
    return stride < 0 ? -stride : stride;
}

static inline nf_address nf_tensor_address(const nf_tensor *tensor)
{
    return (nf_address){tensor->data, (int64_t)tensor->offset};
}

#endif
