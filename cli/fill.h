/* Fills gigabytes of device memory with test data in milliseconds. */
#ifndef NF_CLI_FILL_H
#define NF_CLI_FILL_H

#include <normfuse/normfuse.h>

typedef enum fill_kind {
    FILL_ACTIVATIONS, /* about normal, with a mean and a spread that differ from group to group */
    FILL_POSITIVE,    /* uniform between 0.25 and 1.75 */
    FILL_WEIGHTS,     /* about normal, and small enough that sums of thousands are near 1 */
    FILL_INDICES,     /* see fill_indices */
    FILL_NAN
} fill_kind;

/* `storage` has rank 1 and is contiguous. The same seed gives the same values. */
nf_status fill_storage(nf_stream *stream, const nf_tensor *storage, fill_kind kind, uint64_t seed);

/* Likewise with whole numbers from 0 to `count` - 1: labels, a mask or a seed. */
nf_status fill_indices(nf_stream *stream, const nf_tensor *storage, int64_t count, uint64_t seed);

/* Writes the first values of filled storage to a file, as they lie in memory. The rest of the
 * storage repeats them. */
nf_status fill_save(nf_stream *stream, const nf_tensor *storage, const char *path);

#endif
