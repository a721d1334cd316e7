/* Uploads and downloads. Back ends move runs of bytes; any other view goes through a staging
 * tensor and a chain of no steps. */
#include "core/runtime/platform.h"
#include "core/tensor/overlap.h"
#include "core/tensor/tensor.h"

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
    if (nf_is_row_major(tensor))
        return upload_run(stream, tensor, host, bytes);
    NF_TRY(nf_named("tensor", nf_check_writable(tensor)));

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
