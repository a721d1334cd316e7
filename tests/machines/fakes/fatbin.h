/* Reads what a driver would from the embedded fatbins: which GPUs they serve, and each kernel's
 * limits as ptxas recorded them. NVIDIA documents neither format, so what doesn't parse fails. */
#ifndef NF_TESTS_MACHINES_FATBIN_H
#define NF_TESTS_MACHINES_FATBIN_H

#include <stdbool.h>
#include <stddef.h>

typedef struct cubin {
    const char *elf; /* lives as long as its module */
    int architecture, ptx_architecture;
    bool stands_for_ptx; /* a driver would compile the PTX instead */
} cubin;

typedef struct kernel_limits {
    const char *name;
    int max_threads; /* by its launch bounds and its registers */
    int argument_bytes, static_shared_bytes;
} kernel_limits;

/* What the fake NVRTC gives in place of a cubin. */
#define FAKE_CUBIN_MAGIC "made up"
typedef struct fake_cubin {
    char magic[8];
    int architecture;
    char name[244];
} fake_cubin;

/* The size of a cubin from NVRTC, real or fake; 0 for any other image, such as a fatbin. */
size_t compiled_bytes(const void *image);

/* The code that a GPU of this capability would run; false if there is none. */
bool find_cubin(const void *fatbin, int capability, cubin *found);

/* False if the cubin has no such kernel. */
bool find_kernel(const cubin *code, const char *name, kernel_limits *found);

#endif
