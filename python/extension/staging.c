/* Copies host arrays to another back end and back. Arrays that overlap share one allocation there
 * and keep their strides, so the library sees the same layouts and aliasing as on the host. */
#include "native.h"

#include <stdlib.h>

/* Copies keep their address modulo this, and so their alignment. */
enum { ALIGNMENT = 16 };

typedef struct span {
    char *begin, *end;
    size_t array;
} span;

static span span_of(const nf_tensor *tensor, size_t array)
{
    const int64_t element = (int64_t)nf_dtype_size(tensor->dtype);
    span bytes = {tensor->data, tensor->data, array};
    if (nf_tensor_bytes(tensor) == 0)
        return bytes;
    bytes.end += element;
    for (int i = 0; i < tensor->rank; i++) {
        const int64_t reach = (tensor->shape[i] - 1) * tensor->strides[i] * element;
        *(reach < 0 ? &bytes.begin : &bytes.end) += reach;
    }
    return bytes;
}

static int by_begin(const void *a, const void *b)
{
    const uintptr_t first = (uintptr_t)((const span *)a)->begin;
    const uintptr_t second = (uintptr_t)((const span *)b)->begin;
    return (first > second) - (first < second);
}

/* Gives `count` overlapping arrays, which end at `end`, their place on the device. */
static nf_status stage_group(const lease *device, call_state *call, const span *group, size_t count,
                             const char *end, bool is_read, nf_tensor *memory)
{
    const int64_t lead = (int64_t)((uintptr_t)group->begin % ALIGNMENT);
    const int64_t length = end - group->begin, room = lead + length + 1;
    nf_status status = nf_tensor_alloc(device->context, NF_I8, 1, &room, memory);
    nf_tensor copy = {0};
    if (status == NF_OK)
        status = nf_tensor_slice(memory, 0, lead, length, &copy);
    if (status == NF_OK && is_read)
        status = nf_upload(device->stream, &copy, group->begin, (size_t)length);
    for (size_t i = 0; status == NF_OK && i < count; i++) {
        nf_tensor *tensor = &call->arrays[group[i].array].tensor;
        tensor->offset = copy.offset + (uint64_t)((char *)tensor->data - group->begin);
        tensor->data = copy.data;
        tensor->memory = copy.memory;
        tensor->device = copy.device;
    }
    return status;
}

nf_status stage_in(const lease *device, call_state *call, const nf_tensor *y, staging *staged)
{
    span spans[MAX_ARRAYS];
    size_t count = 0;
    for (size_t i = 0; i < call->array_count; i++) {
        staged->hosts[i] = call->arrays[i].tensor;
        if (staged->hosts[i].memory == NF_MEMORY_HOST)
            spans[count++] = span_of(&staged->hosts[i], i);
    }
    qsort(spans, count, sizeof *spans, by_begin);

    nf_status status = NF_OK;
    for (size_t first = 0, next = 0; status == NF_OK && first < count; first = next) {
        const char *end = spans[first].end;
        for (next = first + 1; next < count && (uintptr_t)spans[next].begin < (uintptr_t)end;
             next++)
            end = spans[next].end > end ? spans[next].end : end;
        const bool is_read = next > first + 1 || &call->arrays[spans[first].array].tensor != y;
        status = stage_group(device, call, &spans[first], next - first, end, is_read,
                             &staged->spans[staged->span_count++]);
    }
    return status;
}

static bool is_row_major(const nf_tensor *tensor)
{
    int64_t stride = 1;
    for (int i = tensor->rank - 1; i >= 0; stride *= tensor->shape[i--]) {
        if (tensor->shape[i] != 1 && tensor->strides[i] != stride)
            return false;
    }
    return true;
}

/* Only the view's own elements are written: those between them may be another thread's. */
static nf_status fetch(const lease *device, const lease *cpu, const nf_tensor *from,
                       const nf_tensor *to)
{
    const size_t bytes = nf_tensor_bytes(to);
    if (bytes == 0 || is_row_major(to))
        return nf_download(device->stream, from, to->data, bytes);
    nf_tensor dense = {0};
    nf_status status = nf_tensor_alloc(cpu->context, to->dtype, to->rank, to->shape, &dense);
    if (status == NF_OK)
        status = nf_download(device->stream, from, (char *)dense.data + dense.offset, bytes);
    if (status == NF_OK)
        status = nf_upload(cpu->stream, to, (char *)dense.data + dense.offset, bytes);
    (void)nf_tensor_free(cpu->context, &dense);
    return status;
}

nf_status stage_out(const lease *device, const lease *cpu, const call_state *call, staging *staged)
{
    nf_status status = NF_OK;
    for (size_t i = 0; status == NF_OK && i < call->array_count; i++) {
        if (call->arrays[i].is_written && staged->hosts[i].memory == NF_MEMORY_HOST)
            status = fetch(device, cpu, &call->arrays[i].tensor, &staged->hosts[i]);
    }
    return status;
}

void release_staging(const lease *device, staging *staged)
{
    for (size_t i = 0; i < staged->span_count; i++)
        (void)nf_tensor_free(device->context, &staged->spans[i]);
}
