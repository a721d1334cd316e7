/* Compiled code on disk, for both GPU back ends: a folder of bounded size, with a file for each
 * key. Threads and processes may share it. A cache that can't be read or written only costs time,
 * so only clearing it can fail. */
#ifndef NF_GPU_DISK_CACHE_H
#define NF_GPU_DISK_CACHE_H

#include "core/runtime/message.h"

#include <stdbool.h>

enum { NF_CACHE_FOLDER_BYTES = 1024 };

typedef struct nf_disk_cache {
    char folder[NF_CACHE_FOLDER_BYTES]; /* empty if there is no cache */
    uint64_t max_bytes;
} nf_disk_cache;

/* A hash of all that an entry is made from. */
typedef struct nf_cache_key {
    uint64_t high, low;
} nf_cache_key;

/* Takes the place and the limit from the environment. It touches no file. */
void nf_disk_cache_init(nf_disk_cache *cache);

/* The key of these texts, in this order, under this version of the library. */
nf_cache_key nf_cache_key_of(const char *const *texts, size_t count);

/* The entry's bytes, which the caller frees. NULL unless it is whole and this user wrote it. */
void *nf_disk_cache_read(const nf_disk_cache *cache, nf_cache_key key, size_t *bytes);

/* Adds or replaces an entry, and removes the least recently used ones to stay within the limit. */
void nf_disk_cache_write(const nf_disk_cache *cache, nf_cache_key key, const void *data,
                         size_t bytes);

/* Removes every entry, and no other file. */
nf_status nf_disk_cache_clear(const nf_disk_cache *cache, size_t *removed);

/* Appends the folder and how full it is, or why there is no cache. */
void nf_disk_cache_describe(const nf_disk_cache *cache, nf_text *text);

#endif
