#include "core/tensor/tensor.h"

#include <inttypes.h>
#include <stdio.h>

/* The bytes of a tensor that lie before element 0, and from element 0 on. */
typedef struct reach {
    int64_t before, after;
    bool is_empty; /* whatever those say */
} reach;

size_t nf_dtype_size(nf_dtype dtype)
{
    return nf_is_dtype(dtype) ? (size_t)nf_element_bytes(dtype) : 0;
}

const char *nf_dtype_name(nf_dtype dtype)
{
#define NAME(ID, name, long_name, bytes) [ID] = (name),
    static const char *const names[] = {NF_DTYPES(NAME)};
    if (nf_is_generated(dtype))
        return dtype == NF_POSITION ? "positions" : "random bits";
    return nf_is_dtype(dtype) ? names[dtype] : "unknown";
}

nf_short_text nf_dtypes_text(unsigned dtypes)
{
#define ENUMERATOR(ID, name, long_name, bytes) [ID] = #ID,
    static const char *const names[] = {NF_DTYPES(ENUMERATOR)};
    nf_short_text list = {""};
    for (int length = 0; dtypes; dtypes &= dtypes - 1) {
        const char *comma = length == 0 ? "" : dtypes & (dtypes - 1) ? ", " : " or ";
        length += snprintf(list.text + length, sizeof list.text - (size_t)length, "%s%s", comma,
                           names[__builtin_ctz(dtypes)]);
    }
    return list;
}

static const char *memory_name(int memory)
{
    static const char *const names[] = {"host", "CUDA", "OpenCL"};
    return names[memory - NF_MEMORY_HOST];
}

nf_short_text nf_sizes_text(int rank, const int64_t *sizes)
{
    nf_short_text result;
    nf_text text = {result.text, sizeof result.text, 0};
    nf_text_append(&text, "(");
    for (int axis = 0; axis < rank; axis++)
        nf_text_append(&text, "%s%" PRId64, axis ? ", " : "", sizes[axis]);
    nf_text_append(&text, ")");
    return result;
}

nf_status nf_check_sizes(int rank, const int64_t *sizes)
{
    if (rank < 0 || rank > NF_MAX_RANK)
        return nf_fail(NF_ERROR_INVALID, "has rank %d; it must be 0 to %d", rank, NF_MAX_RANK);
    if (rank > 0 && !sizes)
        return nf_fail(NF_ERROR_INVALID, "has rank %d, but its shape is NULL", rank);

    /* Zeros are left out, since a reduction can drop them. */
    int64_t product = 1;
    for (int axis = 0; axis < rank; axis++) {
        if (sizes[axis] < 0)
            return nf_fail(NF_ERROR_INVALID, "has shape %s; no size may be negative",
                           nf_sizes_text(rank, sizes).text);
        if (__builtin_mul_overflow(product, sizes[axis] ? sizes[axis] : 1, &product) ||
            product > NF_MAX_EXTENT)
            return nf_fail(NF_ERROR_INVALID, "has shape %s, whose product overflows 2^60",
                           nf_sizes_text(rank, sizes).text);
    }
    return NF_OK;
}

nf_status nf_check_shape(const nf_tensor *tensor)
{
    if (!tensor)
        return nf_fail(NF_ERROR_INVALID, "is NULL");
    if (nf_is_kept(tensor))
        return nf_fail(NF_ERROR_INVALID, "is a kept value; it must be a tensor");
    return nf_check_sizes(tensor->rank, tensor->shape);
}

static nf_status check_dtype(int dtype)
{
    if (!nf_is_dtype(dtype))
        return nf_fail(NF_ERROR_INVALID, "has dtype %d; it must be %s", dtype,
                       nf_dtypes_text(NF_ALL_DTYPES).text);
    return NF_OK;
}

static inline nf_status check_fields(const nf_tensor *tensor)
{
    if (tensor->dtype == 0 && tensor->memory == 0 && !tensor->data)
        return nf_fail(NF_ERROR_INVALID, "has no dtype and no memory: it was freed, or never made");
    NF_TRY(check_dtype(tensor->dtype));
    if (tensor->reserved[0] | tensor->reserved[1] | (tensor->flags & ~(uint64_t)NF_READ_ONLY))
        return nf_fail(NF_ERROR_INVALID,
                       "has reserved fields or flags that are set; they must be zero");
    if (tensor->offset > (uint64_t)NF_MAX_EXTENT)
        return nf_fail(NF_ERROR_INVALID, "has offset %" PRIu64 ", which overflows 2^60",
                       tensor->offset);
    return NF_OK;
}

static inline __attribute__((always_inline)) nf_status measure_reach(const nf_tensor *tensor,
                                                                     reach *result)
{
    const int64_t element = nf_element_bytes(tensor->dtype);
    *result = (reach){0, element, false};
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] <= 1) {
            result->is_empty |= tensor->shape[axis] == 0;
            continue;
        }
        int64_t span;
        const int64_t room = NF_MAX_EXTENT - result->before - result->after;
        if (__builtin_mul_overflow((tensor->shape[axis] - 1) * element, tensor->strides[axis],
                                   &span) ||
            span > room || span < -room)
            return nf_fail(NF_ERROR_INVALID,
                           "has shape %s and strides %s, whose span overflows 2^60 bytes",
                           nf_sizes_text(tensor->rank, tensor->shape).text,
                           nf_sizes_text(tensor->rank, tensor->strides).text);
        if (span < 0)
            result->before -= span;
        else
            result->after += span;
    }
    return NF_OK;
}

nf_status nf_check_layout(const nf_tensor *tensor)
{
    reach unused;
    NF_TRY(nf_check_shape(tensor));
    NF_TRY(check_fields(tensor));
    return measure_reach(tensor, &unused);
}

static nf_status check_device(const nf_context *context, const nf_tensor *tensor)
{
    const nf_backend_table *table = context->table;
    if (tensor->memory < NF_MEMORY_HOST || tensor->memory > NF_MEMORY_OPENCL)
        return nf_fail(NF_ERROR_INVALID, "has memory kind %d, which is no nf_memory",
                       tensor->memory);
    if (tensor->memory != (int)table->memory)
        return nf_fail(NF_ERROR_INVALID, "is in %s memory, but the %s back end needs %s memory",
                       memory_name(tensor->memory), nf_backend_name(table->backend),
                       memory_name((int)table->memory));
    if (tensor->memory == NF_MEMORY_CUDA && tensor->device != context->device->info.index)
        return nf_fail(NF_ERROR_INVALID, "is on CUDA device %d, but the stream is on device %d",
                       tensor->device, context->device->info.index);
    return NF_OK;
}

static nf_status locate(const nf_stream *stream, void *data, nf_located *last)
{
    if (!data)
        return nf_fail(NF_ERROR_INVALID, "has NULL data, which only an empty tensor may");
    if (!stream->context->table->locate)
        last->location = (nf_location){.start = (uintptr_t)data, .bytes = UINT64_MAX};
    else if (data != last->data)
        NF_TRY(stream->context->table->locate(stream->queue, data, &last->location));
    last->data = data;
    return NF_OK;
}

static nf_status check_bounds(const nf_tensor *tensor, const nf_location *location, reach span)
{
    const uint64_t element = (uint64_t)nf_element_bytes(tensor->dtype);
    if ((location->start + tensor->offset) & (element - 1))
        return nf_fail(NF_ERROR_INVALID,
                       "is not aligned: data plus offset %" PRIu64 " must be a multiple of %" PRIu64
                       " bytes for %s",
                       tensor->offset, element, nf_dtype_name(tensor->dtype));

    const int64_t first = (int64_t)tensor->offset - span.before;
    const uint64_t end = tensor->offset + (uint64_t)span.after;
    if (location->bytes != UINT64_MAX &&
        (first < -(int64_t)location->before || end > location->bytes))
        return nf_fail(NF_ERROR_INVALID,
                       "covers bytes %" PRId64 " to %" PRIu64 ", outside its buffer of %" PRIu64
                       " bytes",
                       first, end, location->bytes);
    if ((first < 0 && (uint64_t)-first > location->start) || end > UINT64_MAX - location->start)
        return nf_fail(NF_ERROR_INVALID,
                       "covers bytes %" PRId64 " to %" PRIu64
                       " from its data, which overflows the address space",
                       first, end);
    return NF_OK;
}

nf_status nf_check_memory(const nf_stream *stream, const nf_tensor *tensor, nf_located *last,
                          nf_extent *extent)
{
    reach span;
    *extent = (nf_extent){0};
    NF_TRY(check_fields(tensor));
    NF_TRY(measure_reach(tensor, &span));
    NF_TRY(check_device(stream->context, tensor));
    if (span.is_empty)
        return NF_OK;

    NF_TRY(locate(stream, tensor->data, last));
    NF_TRY(check_bounds(tensor, &last->location, span));
    const uint64_t origin = last->location.start + tensor->offset;
    *extent = (nf_extent){last->location.space, origin - (uint64_t)span.before,
                          origin + (uint64_t)span.after};
    return NF_OK;
}

nf_status nf_check_tensor(const nf_stream *stream, const nf_tensor *tensor, nf_extent *extent)
{
    NF_TRY(nf_check_shape(tensor));
    return nf_check_memory(stream, tensor, &(nf_located){0}, extent);
}

size_t nf_tensor_bytes(const nf_tensor *tensor)
{
    if (nf_named("tensor", nf_check_layout(tensor)) != NF_OK)
        return 0;
    size_t bytes;
    return __builtin_mul_overflow(nf_elements(tensor), nf_element_bytes(tensor->dtype), &bytes)
               ? 0
               : bytes;
}

nf_status nf_describe_tensor(nf_dtype dtype, int rank, const int64_t *shape, nf_tensor *tensor)
{
    NF_TRY(check_dtype((int)dtype));
    NF_TRY(nf_check_sizes(rank, shape));
    *tensor = (nf_tensor){.dtype = (int32_t)dtype, .rank = rank};
    for (int axis = 0; axis < rank; axis++)
        tensor->shape[axis] = shape[axis];
    nf_set_row_major_strides(tensor);
    return NF_OK;
}

bool nf_is_row_major(const nf_tensor *tensor)
{
    int64_t stride = 1;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride)
            return nf_elements(tensor) == 0;
        stride *= tensor->shape[axis];
    }
    return true;
}

static void set_strides_in_order(nf_tensor *tensor, const int *outermost_first)
{
    int64_t stride = 1;
    for (int i = NF_MAX_RANK - 1; i >= 0; i--) {
        const int axis = outermost_first[i];
        if (axis >= tensor->rank)
            continue;
        tensor->strides[axis] = stride;
        stride *= tensor->shape[axis] ? tensor->shape[axis] : 1;
    }
}

void nf_set_row_major_strides(nf_tensor *tensor)
{
    set_strides_in_order(tensor, (const int[NF_MAX_RANK]){0, 1, 2, 3, 4, 5, 6, 7});
}

/* 0 for an axis that has no place in memory's order. */
static int64_t order_key(const nf_tensor *tensor, int axis)
{
    return tensor->shape[axis] > 1 ? nf_magnitude(tensor->strides[axis]) : 0;
}

void nf_make_strides_dense(nf_tensor *tensor)
{
    int order[NF_MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
    for (int i = 0; i < tensor->rank; i++) {
        for (int j = i + 1; j < tensor->rank; j++) {
            const int outer = order[i];
            const int64_t key = order_key(tensor, outer);
            if (key != 0 && order_key(tensor, order[j]) > key) {
                order[i] = order[j];
                order[j] = outer;
            }
        }
    }
    set_strides_in_order(tensor, order);
}
