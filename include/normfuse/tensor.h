/* Tensors: memory, views and transfers. Include <normfuse/normfuse.h>. */
#ifndef NORMFUSE_TENSOR_H
#define NORMFUSE_TENSOR_H

#include <normfuse/context.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NF_MAX_RANK 8

/* The first three are the *floating* dtypes, which gradients, norms' weights and products need. x,
 * y, a store's target and an arithmetic operand may have any. Reading gives the nearest f32.
 * Writing rounds to nearest, ties to even; the dtypes after the first three saturate, and an
 * integer's NaN is its least value. */
typedef enum nf_dtype {
    NF_F32 = 1,
    NF_F16 = 2,
    NF_BF16 = 3,
    NF_I32 = 4,
    NF_I64 = 5,
    NF_BOOL = 6, /* a byte; any but 0 reads as 1, and any value but 0 is written as 1 */
    NF_I8 = 7,
    NF_F8_E4M3 = 8, /* without infinities, up to 448: PyTorch's float8_e4m3fn */
    NF_F8_E5M2 = 9  /* up to 57344 */
} nf_dtype;

typedef enum nf_memory {
    NF_MEMORY_HOST = 1,  /* `data` is a pointer */
    NF_MEMORY_CUDA = 2,  /* `data` is a device pointer */
    NF_MEMORY_OPENCL = 3 /* `data` is a cl_mem */
} nf_memory;

typedef enum nf_tensor_flag {
    NF_READ_ONLY = 1 /* a call that would write the tensor is NF_ERROR_INVALID; views inherit it */
} nf_tensor_flag;

/* A view of memory. Element (i0, i1, ...) lies `offset` bytes plus the sum of i * strides elements
 * after `data`, aligned to its own size. Shapes are logical (N, C, ...): channels-last is a matter
 * of strides. Strides may be negative, and zero in a tensor that is only read. To fill one in by
 * hand, zero it first. */
typedef struct nf_tensor {
    void *data;
    uint64_t offset;
    int32_t memory; /* an nf_memory */
    int32_t device; /* the CUDA device's index; unused for other memory */
    int32_t dtype;  /* an nf_dtype */
    int32_t rank;   /* 0 to NF_MAX_RANK */
    int64_t shape[NF_MAX_RANK];
    int64_t strides[NF_MAX_RANK];
    uint64_t allocation;  /* what nf_tensor_free releases; 0 in views and wrapped memory */
    uint64_t reserved[2]; /* zero */
    uint64_t flags;       /* nf_tensor_flag bits */
} nf_tensor;

/* Bytes per element; 0 for an unknown dtype. */
NF_API size_t nf_dtype_size(nf_dtype dtype);

/* Elements times their size, which is what a transfer moves; 0 for an invalid tensor. */
NF_API size_t nf_tensor_bytes(const nf_tensor *tensor);

/* Memory ---------------------------------------------------------------------------------------
 * On failure these leave *tensor as it was. */

/* Allocates a row-major tensor, uninitialized, on the context's device. */
NF_API nf_status nf_tensor_alloc(nf_context *context, nf_dtype dtype, int rank,
                                 const int64_t *shape, nf_tensor *tensor);

/* Allocates a dense tensor with the shape of `like` and its order of axes in memory. */
NF_API nf_status nf_tensor_alloc_like(nf_context *context, nf_dtype dtype, const nf_tensor *like,
                                      nf_tensor *tensor);

/* Makes a row-major host array usable under any back end: an alias of it on the CPU, a copy on a
 * device. An array that is read-only, or not aligned to its dtype, is copied on the CPU too. The
 * array must outlive the tensor. To work under both, call nf_upload after changing the array and
 * nf_download before reading it; on the alias they copy nothing. Release the tensor with
 * nf_tensor_free. */
NF_API nf_status nf_tensor_import(nf_stream *stream, void *host, nf_dtype dtype, int rank,
                                  const int64_t *shape, nf_tensor *tensor);

/* nf_tensor_import for an array that is only read, such as weights in a mapped file. The tensor is
 * NF_READ_ONLY on every back end, so the CPU copies the array only if it is not aligned. The array
 * must outlive the tensor, and not change. */
NF_API nf_status nf_tensor_import_read_only(nf_stream *stream, const void *host, nf_dtype dtype,
                                            int rank, const int64_t *shape, nf_tensor *tensor);

/* Views memory that you own. NULL `strides` mean row-major. */
NF_API nf_status nf_tensor_wrap(nf_memory memory, int device, void *data, nf_dtype dtype, int rank,
                                const int64_t *shape, const int64_t *strides, nf_tensor *tensor);

/* Releases what the tensor owns, once queued work is done with it, and zeroes the struct. Views,
 * wrapped memory and zeroed structs own nothing. An allocation that is already freed, or is
 * another context's, is NF_ERROR_INVALID. */
NF_API nf_status nf_tensor_free(nf_context *context, nf_tensor *tensor);

/* Sets every element, and nothing between them. Like nf_run it is queued on the stream. NF_I32 and
 * NF_I64 get the integer nearest to `value`; other dtypes are written from the nearest f32. */
NF_API nf_status nf_tensor_fill(nf_stream *stream, const nf_tensor *tensor, double value);

/* Transfers ------------------------------------------------------------------------------------
 * Both wait for the stream and block until done. The host array is row-major over the logical
 * shape, whatever the tensor's strides, in its dtype; `bytes` must be nf_tensor_bytes(tensor). It
 * may overlap the tensor only by being it: transfer an imported tensor, and not a permuted view of
 * it, to or from its own array. A download to read-only memory is NF_ERROR_INVALID. */

NF_API nf_status nf_upload(nf_stream *stream, const nf_tensor *tensor, const void *host,
                           size_t bytes);
NF_API nf_status nf_download(nf_stream *stream, const nf_tensor *tensor, void *host, size_t bytes);

/* Views ----------------------------------------------------------------------------------------
 * A view shares the tensor's memory and owns nothing. Negative axes count from the last. `view`
 * may be `tensor` itself, which then keeps what it owned. On failure *view is left as it was. */

/* `length` positions of `axis`, from `start`. */
NF_API nf_status nf_tensor_slice(const nf_tensor *tensor, int axis, int64_t start, int64_t length,
                                 nf_tensor *view);

/* Position `index` of `axis`, without that axis. Like a slice's start, the index is not negative.
 */
NF_API nf_status nf_tensor_select(const nf_tensor *tensor, int axis, int64_t index,
                                  nf_tensor *view);

/* The positions of `axis` in reverse order. */
NF_API nf_status nf_tensor_flip(const nf_tensor *tensor, int axis, nf_tensor *view);

/* Broadcasts to `shape` by NumPy's rules; -1 keeps the size of an axis that the tensor has. A view
 * that repeats elements can only be read. */
NF_API nf_status nf_tensor_expand(const nf_tensor *tensor, int rank, const int64_t *shape,
                                  nf_tensor *view);

/* The same elements in another shape; one size may be -1. Fails where that would need a copy. */
NF_API nf_status nf_tensor_reshape(const nf_tensor *tensor, int rank, const int64_t *shape,
                                   nf_tensor *view);

/* Axis i of the view is axis order[i] of the tensor: {0, 3, 1, 2} views NHWC memory as NCHW. */
NF_API nf_status nf_tensor_permute(const nf_tensor *tensor, const int *order, nf_tensor *view);

/* Views a (C) or (N, C) tensor as (1 or N, C, 1, ...), to broadcast over a value of `rank` axes. */
NF_API nf_status nf_tensor_per_channel(const nf_tensor *tensor, int rank, nf_tensor *view);

#ifdef __cplusplus
}
#endif

#endif
