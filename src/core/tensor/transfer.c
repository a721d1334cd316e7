/* Uploads, downloads and fills. Back ends move runs of bytes; any other view goes through a staging
 * tensor and a chain of no steps. */
#include "core/runtime/platform.h"
#include "core/tensor/overlap.h"
#include "core/tensor/tensor.h"

#include <math.h>
#include <string.h>

/* As after nf_tensor_import on the CPU. */
static bool is_alias(const nf_tensor *tensor, const void *host)
{
    return tensor->memory == NF_MEMORY_HOST && (const char *)tensor->data + tensor->offset == host;
}

/* The transfer would change its own source, which it does on no other back end. */
static bool overlaps_host_array(const nf_tensor *tensor, const nf_extent *extent, const void *host,
                                size_t bytes)
{
    if (tensor->memory != NF_MEMORY_HOST || (is_alias(tensor, host) && nf_is_row_major(tensor)))
        return false;
    const nf_tensor array = {
        .dtype = tensor->dtype, .rank = 1, .shape = {nf_elements(tensor)}, .strides = {1}};
    const nf_extent array_extent = {extent->space, (uintptr_t)host, (uintptr_t)host + bytes};
    return nf_find_overlap(tensor, extent, &array, &array_extent) != NF_DISJOINT;
}

static nf_status check_transfer(const nf_stream *stream, const nf_tensor *tensor, const void *host,
                                size_t bytes)
{
    nf_extent extent;
    NF_TRY(nf_check_stream(stream));
    NF_TRY(nf_named("tensor", nf_check_tensor(stream, tensor, &extent)));
    if (bytes != nf_tensor_bytes(tensor))
        return nf_fail(NF_ERROR_INVALID, "bytes is %zu, but a %s tensor of shape %s holds %zu",
                       bytes, nf_dtype_name(tensor->dtype),
                       nf_sizes_text(tensor->rank, tensor->shape).text, nf_tensor_bytes(tensor));
    if (!host && bytes > 0)
        return nf_fail(NF_ERROR_INVALID, "host is NULL");
    if (overlaps_host_array(tensor, &extent, host, bytes))
        return nf_fail(NF_ERROR_INVALID,
                       "host overlaps the tensor, and is not the same elements in "
                       "the same order; transfer the tensor that was imported");
    return NF_OK;
}

static nf_status upload_run(nf_stream *stream, const nf_tensor *tensor, const void *host,
                            size_t bytes)
{
    if (bytes == 0 || is_alias(tensor, host))
        return nf_stream_wait(stream);
    return stream->context->table->upload(stream->queue, nf_tensor_address(tensor), host, bytes);
}

static nf_status download_run(nf_stream *stream, const nf_tensor *tensor, void *host, size_t bytes)
{
    if (bytes == 0 || is_alias(tensor, host))
        return nf_stream_wait(stream);
    return stream->context->table->download(stream->queue, nf_tensor_address(tensor), host, bytes);
}

nf_status nf_upload(nf_stream *stream, const nf_tensor *tensor, const void *host, size_t bytes)
{
    NF_TRY(check_transfer(stream, tensor, host, bytes));
    if (!is_alias(tensor, host) && !nf_host_can_read(host, bytes))
        return nf_fail(NF_ERROR_INVALID, "host is not readable memory: %p", host);
    NF_TRY(nf_named("tensor", nf_check_writable(tensor)));
    if (nf_is_row_major(tensor))
        return upload_run(stream, tensor, host, bytes);

    nf_tensor staging;
    NF_TRY(nf_tensor_alloc(stream->context, tensor->dtype, tensor->rank, tensor->shape, &staging));
    nf_status status = upload_run(stream, &staging, host, bytes);
    if (status == NF_OK)
        status = nf_run(stream, &staging, NULL, 0, tensor);
    if (status == NF_OK)
        status = nf_stream_wait(stream);
    nf_tensor_free(stream->context, &staging);
    return status;
}

nf_status nf_download(nf_stream *stream, const nf_tensor *tensor, void *host, size_t bytes)
{
    NF_TRY(check_transfer(stream, tensor, host, bytes));
    if (!is_alias(tensor, host) && !nf_host_can_write(host, bytes))
        return nf_fail(NF_ERROR_INVALID, "host is not writable memory: %p", host);
    if (nf_is_row_major(tensor))
        return download_run(stream, tensor, host, bytes);

    nf_tensor staging;
    NF_TRY(nf_tensor_alloc(stream->context, tensor->dtype, tensor->rank, tensor->shape, &staging));
    nf_status status = nf_run(stream, tensor, NULL, 0, &staging);
    if (status == NF_OK)
        status = download_run(stream, &staging, host, bytes);
    nf_tensor_free(stream->context, &staging);
    return status;
}

/* Any value to the power 0 is 1, a NaN too, so what the memory held has no effect. */
static nf_status fill_from_f32(nf_stream *stream, const nf_tensor *tensor, float value)
{
    return nf_run(stream, tensor, (nf_step[]){nf_pow(0), nf_mul_scalar(value)}, 2, tensor);
}

/* One byte of each element. A chain's value is f32, which holds a byte exactly. */
static nf_tensor byte_plane(const nf_tensor *tensor, int byte)
{
    nf_tensor plane = *tensor;
    plane.dtype = NF_I8;
    plane.offset += (uint64_t)byte;
    for (int axis = 0; axis < tensor->rank; axis++)
        plane.strides[axis] *= tensor->shape[axis] > 1 ? nf_element_bytes(tensor->dtype) : 0;
    return plane;
}

/* For an integer that f32 can't hold, such as a seed. It is within the dtype's range. */
static nf_status fill_by_bytes(nf_stream *stream, const nf_tensor *tensor, int64_t value)
{
    int8_t bytes[sizeof value];
    if (tensor->dtype == NF_I32)
        memcpy(bytes, &(int32_t){(int32_t)value}, sizeof(int32_t));
    else
        memcpy(bytes, &value, sizeof value);
    for (int byte = 0; byte < nf_element_bytes(tensor->dtype); byte++) {
        const nf_tensor plane = byte_plane(tensor, byte);
        NF_TRY(fill_from_f32(stream, &plane, bytes[byte]));
    }
    return NF_OK;
}

nf_status nf_tensor_fill(nf_stream *stream, const nf_tensor *tensor, double value)
{
    nf_extent extent;
    NF_TRY(nf_check_stream(stream));
    NF_TRY(nf_named("tensor", nf_check_tensor(stream, tensor, &extent)));
    NF_TRY(nf_named("tensor", nf_check_writable(tensor)));
    if (!nf_is_among(tensor->dtype, NF_INDEX_DTYPES))
        return fill_from_f32(stream, tensor, (float)value);

    const double integer = rint(value);
    const bool in_range = fabs(integer) < (tensor->dtype == NF_I32 ? 0x1p31 : 0x1p63);
    return in_range && (float)integer != integer ? fill_by_bytes(stream, tensor, (int64_t)integer)
                                                 : fill_from_f32(stream, tensor, (float)integer);
}
