/* One block is made on the host, and the device repeats it by doubling. */
#include "fill.h"

#include "core/runtime/message.h"
#include "core/runtime/timing.h"
#include "reference/reference.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The block's length is a prime times LANES: copies stay aligned, and rows don't repeat. */
enum { LANES = 64, BLOCK = 24571 * LANES };

/* Random values alone would give every large group the same statistics, and hide a kernel that
 * mixes groups up. So the mean differs by lane, for channels-last, and drifts along the block. */
static void make_block(void *block, nf_dtype dtype, int64_t count, fill_kind kind, int64_t indices,
                       uint64_t seed)
{
    uint64_t state = ref_random(&seed);
    double lane_means[LANES];
    for (int lane = 0; lane < LANES; lane++)
        lane_means[lane] = 0.5 * ref_normal(&state);
    for (int64_t i = 0; i < count; i++) {
        const double drift = (double)i / BLOCK;
        double value = NAN;
        if (kind == FILL_ACTIVATIONS)
            value = lane_means[i % LANES] + (2 * drift - 0.75) + (0.5 + drift) * ref_normal(&state);
        else if (kind == FILL_POSITIVE)
            value = 0.25 + 1.5 * ref_uniform(&state);
        else if (kind == FILL_WEIGHTS)
            value = ref_normal(&state) / 32;
        else if (kind == FILL_INDICES)
            value = floor(ref_uniform(&state) * (double)indices);
        ref_write(block, dtype, i, value);
    }
}

static nf_status fill(nf_stream *stream, const nf_tensor *storage, fill_kind kind, int64_t indices,
                      uint64_t seed)
{
    const int64_t total = storage->shape[0], first = total < BLOCK ? total : BLOCK;
    const size_t element_bytes = nf_dtype_size(storage->dtype);
    nf_tensor part;
    NF_TRY(nf_tensor_slice(storage, 0, 0, first, &part));
    void *block = ref_alloc(first, element_bytes);
    make_block(block, storage->dtype, first, kind, indices, seed);
    const nf_status uploaded = nf_upload(stream, &part, block, nf_tensor_bytes(&part));
    free(block);
    NF_TRY(uploaded);

    for (int64_t filled = first; filled < total; filled *= 2) {
        const int64_t count = total - filled < filled ? total - filled : filled;
        NF_TRY(nf_tensor_slice(storage, 0, filled, count, &part));
        NF_TRY(nf_timing_copy(stream, &part, storage, (size_t)count * element_bytes));
    }
    return NF_OK;
}

nf_status fill_storage(nf_stream *stream, const nf_tensor *storage, fill_kind kind, uint64_t seed)
{
    return fill(stream, storage, kind, 0, seed);
}

nf_status fill_indices(nf_stream *stream, const nf_tensor *storage, int64_t count, uint64_t seed)
{
    return fill(stream, storage, FILL_INDICES, count, seed);
}

static nf_status write_file(const char *path, const void *data, size_t bytes)
{
    FILE *file = fopen(path, "wb");
    const bool written = file && fwrite(data, 1, bytes, file) == bytes;
    if ((file && fclose(file) != 0) || !written)
        return nf_fail(NF_ERROR_INVALID, "cannot write %s: %s", path, strerror(errno));
    return NF_OK;
}

nf_status fill_save(nf_stream *stream, const nf_tensor *storage, const char *path)
{
    nf_tensor part;
    NF_TRY(nf_tensor_slice(storage, 0, 0, storage->shape[0] < BLOCK ? storage->shape[0] : BLOCK,
                           &part));
    const size_t bytes = nf_tensor_bytes(&part);
    void *block = ref_alloc(1, bytes);
    nf_status status = nf_download(stream, &part, block, bytes);
    if (status == NF_OK)
        status = write_file(path, block, bytes);
    free(block);
    return status;
}
