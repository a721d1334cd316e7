#include "safetensors.h"

#include "fail.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

safetensors safetensors_open(const char *path)
{
    uint64_t header_bytes;
    struct stat status;
    const int descriptor = open(path, O_RDONLY);
    if (descriptor < 0 || fstat(descriptor, &status) != 0)
        fail("%s: %s", path, strerror(errno));
    safetensors file = {.bytes = (size_t)status.st_size};
    if (file.bytes < sizeof header_bytes)
        fail("%s is truncated: it has no header", path);
    file.mapping = mmap(NULL, file.bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (file.mapping == MAP_FAILED)
        fail("%s can't be mapped: %s", path, strerror(errno));
    close(descriptor);

    memcpy(&header_bytes, file.mapping, sizeof header_bytes); /* little-endian, like the data */
    if (header_bytes > file.bytes - sizeof header_bytes)
        fail("%s is truncated, or no safetensors file: its header ends outside it", path);
    file.data_start = sizeof header_bytes + header_bytes;

    json_error_t error;
    file.header = json_loadb((const char *)file.mapping + sizeof header_bytes, header_bytes,
                             JSON_REJECT_DUPLICATES, &error);
    if (!file.header)
        fail("%s has a malformed header: %s", path, error.text);
    return file;
}

void safetensors_close(safetensors *file)
{
    json_decref(file->header);
    munmap(file->mapping, file->bytes);
}

static nf_dtype parse_dtype(const char *name, const char *dtype)
{
    if (strcmp(dtype, "F32") == 0)
        return NF_F32;
    if (strcmp(dtype, "F16") == 0)
        return NF_F16;
    if (strcmp(dtype, "BF16") == 0)
        return NF_BF16;
    fail("%s has dtype %s; it must be F32, F16 or BF16", name, dtype);
}

static void check_shape(const char *name, const json_t *sizes, int rank, const int64_t *shape)
{
    if (json_array_size(sizes) != (size_t)rank)
        fail("%s must have rank %d", name, rank);
    for (int axis = 0; axis < rank; axis++) {
        if (json_integer_value(json_array_get(sizes, (size_t)axis)) != shape[axis])
            fail("%s must have size %" PRId64 " along axis %d", name, shape[axis], axis);
    }
}

nf_tensor safetensors_import(const safetensors *file, nf_stream *stream, const char *name, int rank,
                             const int64_t *shape)
{
    json_t *entry = json_object_get(file->header, name), *sizes;
    const char *dtype_name;
    json_int_t begin, end;
    json_error_t error;
    if (!entry)
        fail("%s is not in the file", name);
    if (json_unpack_ex(entry, &error, 0, "{s:s, s:o, s:[II!]}", "dtype", &dtype_name, "shape",
                       &sizes, "data_offsets", &begin, &end) != 0)
        fail("%s has a malformed entry: %s", name, error.text);
    const nf_dtype dtype = parse_dtype(name, dtype_name);
    check_shape(name, sizes, rank, shape);

    nf_tensor tensor;
    check(nf_tensor_wrap(NF_MEMORY_HOST, 0, NULL, dtype, rank, shape, NULL, &tensor));
    const size_t bytes = nf_tensor_bytes(&tensor);
    if (begin < 0 || end < begin || (uint64_t)(end - begin) != bytes)
        fail("%s has data_offsets that don't span its %zu bytes", name, bytes);
    if ((uint64_t)end > file->bytes - file->data_start)
        fail("%s ends outside the file, which may be truncated", name);

    const char *data = (const char *)file->mapping + file->data_start + begin;
    check(nf_tensor_import_read_only(stream, data, dtype, rank, shape, &tensor));
    return tensor;
}
