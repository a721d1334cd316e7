/* What POSIX and Windows do differently. Threads and clocks are POSIX's on both. */
#ifndef NF_CORE_RUNTIME_PLATFORM_H
#define NF_CORE_RUNTIME_PLATFORM_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* NULL if there is no memory. Only nf_aligned_free may release it. */
void *nf_aligned_alloc(size_t alignment, size_t bytes);
void nf_aligned_free(void *memory);

/* `file` is the library's name on Linux. After NULL, nf_library_error says why. */
void *nf_library_open(const char *file);
const char *nf_library_error(void);
void *nf_library_symbol(void *library, const char *name);
void nf_library_close(void *library);

/* getenv, for a variable that decides which code is loaded: NULL in a set-user-ID program. */
const char *nf_trusted_variable(const char *name);

/* Opens a file of /proc or /sys to read; NULL where there is none. */
FILE *nf_open_system_file(const char *path);

/* Whether the host may read, or write, an array. They look at its first and last byte, change
 * neither, and never fault. Where the system can't tell, they say yes. */
bool nf_host_can_read(const void *array, size_t bytes);
bool nf_host_can_write(void *array, size_t bytes);

int64_t nf_online_cpus(void);
uint64_t nf_physical_memory_bytes(void); /* 0 if unknown */

#endif
