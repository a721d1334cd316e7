/* Tensors that own their memory. */
#include "core/runtime/platform.h"
#include "core/runtime/process.h"
#include "core/tensor/tensor.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_CAPACITY = 16 };

static uint64_t last_id; /* under nf_process_lock; shared, so no id fits two contexts */

static bool make_room(nf_context *context)
{
    if (context->allocation_count < context->allocation_capacity)
        return true;
    const size_t capacity =
        context->allocation_capacity ? 2 * context->allocation_capacity : FIRST_CAPACITY;
    nf_allocation *larger = realloc(context->allocations, capacity * sizeof *larger);
    if (!larger)
        return false;
    context->allocations = larger;
    context->allocation_capacity = capacity;
    return true;
}

/* The new allocation's id, or 0 without host memory. */
static uint64_t remember(nf_context *context, void *data)
{
    uint64_t id = 0;
    nf_process_lock();
    if (make_room(context)) {
        id = ++last_id;
        context->allocations[context->allocation_count++] = (nf_allocation){id, data};
    }
    nf_process_unlock();
    return id;
}

static int compare_ids(const void *key, const void *entry)
{
    const uint64_t wanted = *(const uint64_t *)key;
    const uint64_t id = ((const nf_allocation *)entry)->id;
    return (wanted > id) - (wanted < id);
}

/* The allocation's memory, or NULL if the context doesn't own it. */
static void *forget(nf_context *context, uint64_t id)
{
    void *data = NULL;
    nf_process_lock();
    nf_allocation *all = context->allocations;
    nf_allocation *found =
        all ? bsearch(&id, all, context->allocation_count, sizeof *all, compare_ids) : NULL;
    if (found) {
        data = found->data;
        context->allocation_count--;
        memmove(found, found + 1,
                (context->allocation_count - (size_t)(found - all)) * sizeof *all);
    }
    nf_process_unlock();
    return data;
}

/* Gives memory to a dense description, and publishes it as *tensor. */
static nf_status allocate(nf_context *context, nf_tensor *made, nf_tensor *tensor)
{
    const nf_backend_table *table = context->table;
    if (!tensor)
        return nf_fail(NF_ERROR_INVALID, "tensor is NULL");
    NF_TRY(nf_named("tensor", nf_check_layout(made)));
    made->memory = (int32_t)table->memory;
    made->device = context->device->info.index;

    if (nf_elements(made) > 0) {
        const size_t bytes = nf_tensor_bytes(made);
        if (bytes == 0)
            return nf_fail(NF_ERROR_OUT_OF_MEMORY, "the tensor is larger than the address space");
        NF_TRY(table->allocate(context->device, bytes, &made->data));
        made->allocation = remember(context, made->data);
        if (!made->allocation) {
            table->release(context->device, made->data);
            return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory to track a tensor");
        }
    }
    *tensor = *made;
    return NF_OK;
}

nf_status nf_tensor_alloc(nf_context *context, nf_dtype dtype, int rank, const int64_t *shape,
                          nf_tensor *tensor)
{
    nf_tensor made;
    NF_TRY(nf_check_context(context));
    NF_TRY(nf_named("tensor", nf_describe_tensor(dtype, rank, shape, &made)));
    return allocate(context, &made, tensor);
}

nf_status nf_tensor_alloc_like(nf_context *context, nf_dtype dtype, const nf_tensor *like,
                               nf_tensor *tensor)
{
    nf_tensor made;
    NF_TRY(nf_check_context(context));
    NF_TRY(nf_named("like", nf_check_layout(like)));
    NF_TRY(nf_named("tensor", nf_describe_tensor(dtype, like->rank, like->shape, &made)));
    memcpy(made.strides, like->strides, (size_t)like->rank * sizeof *made.strides);
    nf_make_strides_dense(&made);
    return allocate(context, &made, tensor);
}

/* An array that kernels could not use in place is copied, as on a device. */
static bool can_alias(const nf_context *context, const nf_tensor *array)
{
    return context->table->memory == NF_MEMORY_HOST &&
           (uintptr_t)array->data % nf_dtype_size(array->dtype) == 0 &&
           (array->flags & NF_READ_ONLY ? nf_host_can_read(array->data, nf_tensor_bytes(array))
                                        : nf_host_can_write(array->data, nf_tensor_bytes(array)));
}

static nf_status import_array(nf_stream *stream, void *host, nf_dtype dtype, int rank,
                              const int64_t *shape, uint64_t flags, nf_tensor *tensor)
{
    NF_TRY(nf_check_stream(stream));
    if (!tensor)
        return nf_fail(NF_ERROR_INVALID, "tensor is NULL");

    nf_context *context = stream->context;
    nf_tensor made;
    NF_TRY(nf_tensor_wrap(NF_MEMORY_HOST, 0, host, dtype, rank, shape, NULL, &made));
    if (!host && nf_elements(&made) > 0)
        return nf_fail(NF_ERROR_INVALID, "host is NULL, and the tensor is not empty");

    made.flags = flags;
    if (!can_alias(context, &made)) {
        NF_TRY(nf_tensor_alloc(context, dtype, rank, shape, &made));
        const nf_status status = nf_upload(stream, &made, host, nf_tensor_bytes(&made));
        if (status != NF_OK) {
            nf_tensor_free(context, &made);
            return status;
        }
        made.flags = flags;
    }
    *tensor = made;
    return NF_OK;
}

nf_status nf_tensor_import(nf_stream *stream, void *host, nf_dtype dtype, int rank,
                           const int64_t *shape, nf_tensor *tensor)
{
    return import_array(stream, host, dtype, rank, shape, 0, tensor);
}

nf_status nf_tensor_import_read_only(nf_stream *stream, const void *host, nf_dtype dtype, int rank,
                                     const int64_t *shape, nf_tensor *tensor)
{
    return import_array(stream, (void *)host, dtype, rank, shape, NF_READ_ONLY, tensor);
}

nf_status nf_tensor_free(nf_context *context, nf_tensor *tensor)
{
    NF_TRY(nf_check_context(context));
    if (!tensor)
        return nf_fail(NF_ERROR_INVALID, "tensor is NULL");

    if (tensor->allocation) {
        void *data = forget(context, tensor->allocation);
        if (!data)
            return nf_fail(NF_ERROR_INVALID,
                           "the tensor's allocation is already freed, or is another context's");
        context->table->release(context->device, data);
    }
    *tensor = (nf_tensor){0};
    return NF_OK;
}
