/* Tensors that own nothing: wrapped memory, and views of other tensors. */
#include "core/tensor/axes.h"
#include "core/tensor/tensor.h"

#include <inttypes.h>

nf_status nf_tensor_wrap(nf_memory memory, int device, void *data, nf_dtype dtype, int rank,
                         const int64_t *shape, const int64_t *strides, nf_tensor *tensor)
{
    if (!tensor)
        return nf_fail(NF_ERROR_INVALID, "tensor is NULL");
    if (memory < NF_MEMORY_HOST || memory > NF_MEMORY_OPENCL)
        return nf_fail(NF_ERROR_INVALID, "memory is %d, which is no nf_memory", (int)memory);
    if (memory == NF_MEMORY_CUDA && device < 0)
        return nf_fail(NF_ERROR_INVALID, "device is %d; it must not be negative", device);

    nf_tensor made;
    NF_TRY(nf_named("tensor", nf_describe_tensor(dtype, rank, shape, &made)));
    made.data = data;
    made.memory = (int32_t)memory;
    made.device = device;
    for (int axis = 0; strides && axis < rank; axis++)
        made.strides[axis] = strides[axis];
    NF_TRY(nf_named("tensor", nf_check_layout(&made)));
    *tensor = made;
    return NF_OK;
}

static nf_status begin_view(const nf_tensor *tensor, const nf_tensor *view, nf_tensor *made)
{
    NF_TRY(nf_named("tensor", nf_check_layout(tensor)));
    if (!view)
        return nf_fail(NF_ERROR_INVALID, "view is NULL");
    *made = *tensor;
    if (view != tensor)
        made->allocation = 0;
    return NF_OK;
}

static void clear_axes(nf_tensor *tensor, int rank)
{
    tensor->rank = rank;
    for (int axis = 0; axis < NF_MAX_RANK; axis++)
        tensor->shape[axis] = tensor->strides[axis] = 0;
}

static nf_status move_origin(nf_tensor *tensor, int64_t bytes)
{
    const int64_t offset = (int64_t)tensor->offset + bytes;
    if (offset >= 0) {
        tensor->offset = (uint64_t)offset;
        return NF_OK;
    }
    /* Negative strides led to before `data`, where an offset can't point. */
    if (tensor->memory == NF_MEMORY_OPENCL || (uintptr_t)tensor->data <= (uint64_t)-offset)
        return nf_fail(NF_ERROR_INVALID, "the view starts %" PRId64 " bytes before its memory",
                       -offset);
    tensor->data = (char *)tensor->data + offset;
    tensor->offset = 0;
    return NF_OK;
}

nf_status nf_tensor_slice(const nf_tensor *tensor, int axis, int64_t start, int64_t length,
                          nf_tensor *view)
{
    nf_tensor made;
    int sliced;
    NF_TRY(begin_view(tensor, view, &made));
    NF_TRY(nf_resolve_axis(axis, made.rank, &sliced));

    const int64_t size = made.shape[sliced];
    if (start < 0 || length < 0 || start > size || length > size - start)
        return nf_fail(NF_ERROR_INVALID,
                       "start %" PRId64 " and length %" PRId64
                       " are outside axis %d, whose size is %" PRId64,
                       start, length, axis, size);

    made.shape[sliced] = length;
    if (nf_elements(&made) > 0)
        NF_TRY(move_origin(&made, start * made.strides[sliced] * nf_element_bytes(made.dtype)));
    *view = made;
    return NF_OK;
}

nf_status nf_tensor_select(const nf_tensor *tensor, int axis, int64_t index, nf_tensor *view)
{
    nf_tensor made;
    int dropped;
    NF_TRY(begin_view(tensor, view, &made));
    NF_TRY(nf_resolve_axis(axis, made.rank, &dropped));
    if (index < 0 || index >= made.shape[dropped])
        return nf_fail(NF_ERROR_INVALID,
                       "index %" PRId64 " is outside axis %d, whose size is %" PRId64, index, axis,
                       made.shape[dropped]);
    NF_TRY(nf_tensor_slice(&made, dropped, index, 1, &made));

    clear_axes(&made, tensor->rank - 1);
    for (int to = 0; to < made.rank; to++) {
        made.shape[to] = tensor->shape[to + (to >= dropped)];
        made.strides[to] = tensor->strides[to + (to >= dropped)];
    }
    *view = made;
    return NF_OK;
}

nf_status nf_tensor_flip(const nf_tensor *tensor, int axis, nf_tensor *view)
{
    nf_tensor made;
    int flipped;
    NF_TRY(begin_view(tensor, view, &made));
    NF_TRY(nf_resolve_axis(axis, made.rank, &flipped));

    const int64_t size = made.shape[flipped];
    if (size > 1 && nf_elements(&made) > 0) {
        NF_TRY(nf_tensor_slice(&made, flipped, size - 1, 1, &made));
        made.shape[flipped] = size;
        made.strides[flipped] = -made.strides[flipped];
    }
    *view = made;
    return NF_OK;
}

nf_status nf_tensor_expand(const nf_tensor *tensor, int rank, const int64_t *shape, nf_tensor *view)
{
    nf_tensor made;
    NF_TRY(begin_view(tensor, view, &made));
    if (rank < 0 || rank > NF_MAX_RANK || !shape)
        NF_TRY(nf_named("the view", nf_check_sizes(rank, NULL)));

    bool fits = rank >= tensor->rank;
    clear_axes(&made, rank);
    for (int axis = 0; shape && axis < rank; axis++) {
        const int from = axis - (rank - tensor->rank);
        const bool stays = from >= 0 && (shape[axis] == -1 || shape[axis] == tensor->shape[from]);
        fits = fits && (stays || from < 0 || tensor->shape[from] == 1);
        made.shape[axis] = stays ? tensor->shape[from] : shape[axis];
        made.strides[axis] = stays ? tensor->strides[from] : 0;
    }
    NF_TRY(nf_named("the view", nf_check_shape(&made)));
    if (!fits)
        return nf_fail(NF_ERROR_INVALID, "shape %s does not broadcast to %s",
                       nf_sizes_text(tensor->rank, tensor->shape).text,
                       nf_sizes_text(rank, made.shape).text);
    *view = made;
    return NF_OK;
}

/* Gives `made` the shape, with a size of -1 worked out. */
static nf_status set_new_shape(const nf_tensor *tensor, int rank, const int64_t *shape,
                               nf_tensor *made)
{
    if (rank < 0 || rank > NF_MAX_RANK || !shape)
        NF_TRY(nf_named("the view", nf_check_sizes(rank, NULL)));

    int inferred = -1;
    clear_axes(made, rank);
    for (int axis = 0; shape && axis < rank; axis++) {
        if (shape[axis] == -1 && inferred < 0)
            inferred = axis;
        made->shape[axis] = axis == inferred ? 1 : shape[axis];
    }
    NF_TRY(nf_named("the view", nf_check_shape(made)));

    const int64_t known = nf_elements(made);
    if (inferred >= 0 && known > 0)
        made->shape[inferred] = nf_elements(tensor) / known;
    if (nf_elements(made) != nf_elements(tensor) || (inferred >= 0 && known == 0))
        return nf_fail(NF_ERROR_INVALID, "shape %s does not fit the tensor's %" PRId64 " elements",
                       nf_sizes_text(rank, shape).text, nf_elements(tensor));
    return NF_OK;
}

/* From the innermost axis out, each new axis takes its share of an evenly spaced run of elements,
 * and the run takes in old axes until the share fits. */
static bool find_strides(const nf_tensor *tensor, nf_tensor *made)
{
    int old = tensor->rank;
    int64_t run = 1;
    int64_t stride = 1;
    for (int axis = made->rank - 1; axis >= 0; axis--) {
        while (run % made->shape[axis] != 0) {
            old--;
            if (tensor->shape[old] == 1)
                continue;
            if (run == 1)
                stride = tensor->strides[old];
            else if (tensor->strides[old] != run * stride)
                return false;
            run *= tensor->shape[old];
        }
        made->strides[axis] = stride;
        stride *= made->shape[axis];
        run /= made->shape[axis];
    }
    return true;
}

nf_status nf_tensor_reshape(const nf_tensor *tensor, int rank, const int64_t *shape,
                            nf_tensor *view)
{
    nf_tensor made;
    NF_TRY(begin_view(tensor, view, &made));
    NF_TRY(set_new_shape(tensor, rank, shape, &made));
    if (nf_elements(tensor) == 0)
        nf_set_row_major_strides(&made);
    else if (!find_strides(tensor, &made))
        return nf_fail(NF_ERROR_INVALID, "shape %s with strides %s needs a copy to become %s",
                       nf_sizes_text(tensor->rank, tensor->shape).text,
                       nf_sizes_text(tensor->rank, tensor->strides).text,
                       nf_sizes_text(rank, made.shape).text);
    *view = made;
    return NF_OK;
}

nf_status nf_tensor_permute(const nf_tensor *tensor, const int *order, nf_tensor *view)
{
    nf_tensor made;
    NF_TRY(begin_view(tensor, view, &made));
    if (!order && made.rank > 0)
        return nf_fail(NF_ERROR_INVALID, "order is NULL");

    unsigned seen = 0;
    for (int axis = 0; axis < made.rank; axis++) {
        int from;
        NF_TRY(nf_named("order:", nf_resolve_axis(order[axis], made.rank, &from)));
        if (nf_has_axis(seen, from))
            return nf_fail(NF_ERROR_INVALID, "order names axis %d twice", from);
        seen |= 1U << from;
        made.shape[axis] = tensor->shape[from];
        made.strides[axis] = tensor->strides[from];
    }
    *view = made;
    return NF_OK;
}

nf_status nf_tensor_per_channel(const nf_tensor *tensor, int rank, nf_tensor *view)
{
    nf_tensor made;
    NF_TRY(begin_view(tensor, view, &made));
    if (tensor->rank != 1 && tensor->rank != 2)
        return nf_fail(NF_ERROR_INVALID, "tensor has shape %s; it must be (C) or (N, C)",
                       nf_sizes_text(tensor->rank, tensor->shape).text);
    if (rank < 2 || rank > NF_MAX_RANK)
        return nf_fail(NF_ERROR_INVALID, "rank is %d; it must be 2 to %d", rank, NF_MAX_RANK);

    clear_axes(&made, rank);
    for (int axis = 0; axis < rank; axis++) {
        const int from = axis - (2 - tensor->rank);
        const bool given = from >= 0 && from < tensor->rank;
        made.shape[axis] = given ? tensor->shape[from] : 1;
        made.strides[axis] = given ? tensor->strides[from] : 1;
    }
    *view = made;
    return NF_OK;
}
