/* The parts of DLPack 1's ABI that the extension reads. */
#ifndef NF_PYTHON_DLPACK_H
#define NF_PYTHON_DLPACK_H

#include <stdint.h>

typedef struct dlpack_tensor {
    void *data;
    int32_t device_type, device;
    int32_t rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dlpack_tensor;

typedef struct dlpack_versioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct dlpack_versioned *);
    uint64_t flags;
    dlpack_tensor tensor;
} dlpack_versioned;

/* A type's __dlpack_c_exchange_api__. */
typedef struct dlpack_exchange {
    uint32_t major, minor;
    const struct dlpack_exchange *older;
    void (*unused[3])(void);
    int (*view)(void *object, dlpack_tensor *tensor); /* may be NULL */
} dlpack_exchange;

enum { DLPACK_CPU = 1, DLPACK_CUDA = 2, DLPACK_PINNED = 3 };
enum { DLPACK_INT = 0, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4, DLPACK_BOOL = 6 };
enum { DLPACK_FLOAT8_E4M3FN = 10, DLPACK_FLOAT8_E5M2 = 12 };
enum { DLPACK_READ_ONLY = 1, DLPACK_COPIED = 2 };

#endif
