/* A safetensors file, mapped into memory. It holds the length of a header as 8 bytes, that header
 * as JSON, and then the tensors' data. */
#ifndef LLAMA_SAFETENSORS_H
#define LLAMA_SAFETENSORS_H

#include <normfuse/normfuse.h>

typedef struct safetensors {
    void *mapping;
    size_t bytes, data_start;
    struct json_t *header;
} safetensors;

safetensors safetensors_open(const char *path);
void safetensors_close(safetensors *file);

/* The tensor of that name, which must have that shape. On the CPU it aliases the mapping, so close
 * the file last. */
nf_tensor safetensors_import(const safetensors *file, nf_stream *stream, const char *name, int rank,
                             const int64_t *shape);

#endif
