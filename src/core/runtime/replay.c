#include "core/runtime/replay.h"
#include "core/runtime/context.h"
#include "core/tensor/dtypes.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_LAUNCHES = 16,
    ALIGNMENT = 32 /* no plan depends on more of an address than its place in a sector */
};

typedef struct patch {
    uint16_t at; /* bytes into the launch */
    uint16_t tensor;
} patch;

/* The launch itself follows its patches. */
typedef struct kept_launch {
    void *launch;
    int patch_count;
    patch patches[];
} kept_launch;

/* The bytes that a tensor covers, counted from its `data`. */
typedef struct span {
    int64_t first, end;
} span;

struct nf_replay {
    const nf_context *context;
    int launch_count;
    kept_launch *launches[MAX_LAUNCHES];
    size_t tensor_count;
    struct kept_tensor {
        span covers;
        nf_tensor tensor; /* with the address that the launches have now */
    } tensors[];
};

void nf_free_replay(nf_replay *replay)
{
    for (int i = 0; replay && i < replay->launch_count; i++)
        free(replay->launches[i]);
    free(replay);
}

static bool can_relaunch(const nf_stream *stream)
{
    const nf_backend_table *table = stream->context->table;
    return table->relaunch && !nf_context_is_orphaned(stream->context) &&
           table->has_whole_device(stream->queue);
}

/* Recording ------------------------------------------------------------------------------------ */

void nf_start_recording(nf_stream *stream, const nf_tensor_list *list)
{
    nf_replay *replay = can_relaunch(stream)
                            ? calloc(1, sizeof *replay + list->count * sizeof *replay->tensors)
                            : NULL;
    stream->queue->recording = replay;
    if (!replay)
        return;
    replay->context = stream->context;
    replay->tensor_count = list->count;
    for (size_t i = 0; i < list->count; i++)
        replay->tensors[i].tensor = *list->tensors[i];
}

void nf_abandon_recording(nf_queue *queue)
{
    nf_free_replay(queue->recording);
    queue->recording = NULL;
}

void nf_record_launch(nf_queue *queue, const void *launch, size_t bytes,
                      const nf_launch_address *addresses, int count)
{
    nf_replay *replay = queue->recording;
    const size_t unit = _Alignof(max_align_t);
    const size_t head = (sizeof(kept_launch) + (size_t)count * sizeof(patch) + unit) / unit * unit;
    kept_launch *kept = replay->launch_count < MAX_LAUNCHES ? malloc(head + bytes) : NULL;
    if (!kept) {
        nf_abandon_recording(queue);
        return;
    }
    replay->launches[replay->launch_count++] = kept;
    kept->launch = memcpy((char *)kept + head, launch, bytes);
    kept->patch_count = count;
    for (int i = 0; i < count; i++) {
        size_t tensor = 0;
        while (tensor < replay->tensor_count &&
               replay->tensors[tensor].tensor.data != addresses[i].data)
            tensor++;
        if (tensor == replay->tensor_count) { /* such as the stream's own scratch */
            nf_abandon_recording(queue);
            return;
        }
        const ptrdiff_t at = (const char *)addresses[i].word - (const char *)launch;
        kept->patches[i] = (patch){(uint16_t)at, (uint16_t)tensor};
    }
}

/* An empty tensor covers a byte too, since its address may be another tensor's. */
static span span_of(const nf_tensor *tensor)
{
    const int64_t bytes = nf_element_bytes(tensor->dtype);
    span covers = {(int64_t)tensor->offset, (int64_t)tensor->offset + bytes};
    for (int axis = 0; axis < tensor->rank; axis++) {
        const int64_t size = tensor->shape[axis];
        const int64_t reach = size > 1 ? (size - 1) * tensor->strides[axis] * bytes : 0;
        *(reach < 0 ? &covers.first : &covers.end) += reach;
    }
    /* Launches tell tensors apart by their `data`, so those that share it count as overlapping. */
    covers.first = covers.first < 0 ? covers.first : 0;
    return covers;
}

nf_replay *nf_end_recording(nf_stream *stream, nf_status status)
{
    if (status != NF_OK)
        nf_abandon_recording(stream->queue);
    nf_replay *replay = stream->queue->recording;
    stream->queue->recording = NULL;
    for (size_t i = 0; replay && i < replay->tensor_count; i++)
        replay->tensors[i].covers = span_of(&replay->tensors[i].tensor);
    return replay;
}

/* Replaying ------------------------------------------------------------------------------------ */

static int64_t distance(const nf_tensor *from, const nf_tensor *to)
{
    return (int64_t)((uintptr_t)to->data - (uintptr_t)from->data);
}

static bool is_like(const nf_tensor *a, const nf_tensor *b)
{
    const size_t sizes = (size_t)a->rank * sizeof *a->shape;
    return a->rank == b->rank && a->dtype == b->dtype && a->memory == b->memory &&
           a->device == b->device && a->offset == b->offset && !a->data == !b->data &&
           distance(a, b) % ALIGNMENT == 0 && memcmp(a->shape, b->shape, sizes) == 0 &&
           memcmp(a->strides, b->strides, sizes) == 0;
}

/* `b` begins so many bytes after `a`. */
static bool overlap(span a, span b, int64_t bytes)
{
    return b.first + bytes < a.end && a.first < b.end + bytes;
}

bool nf_replay_fits(const nf_replay *replay, const nf_stream *stream, const nf_tensor_list *list)
{
    if (!replay || replay->context != stream->context || replay->tensor_count != list->count)
        return false;
    for (size_t i = 0; i < list->count; i++) {
        const struct kept_tensor *a = &replay->tensors[i];
        if (!is_like(&a->tensor, list->tensors[i]))
            return false;
        for (const struct kept_tensor *b = replay->tensors; b < a; b++) {
            const int64_t then = distance(&a->tensor, &b->tensor);
            const int64_t now = distance(list->tensors[i], list->tensors[b - replay->tensors]);
            if (then != now &&
                (overlap(a->covers, b->covers, then) || overlap(a->covers, b->covers, now)))
                return false;
        }
    }
    return can_relaunch(stream);
}

nf_status nf_run_replay(nf_replay *replay, nf_stream *stream, const nf_tensor_list *list)
{
    for (int i = 0; i < replay->launch_count; i++) {
        const kept_launch *kept = replay->launches[i];
        for (const patch *p = kept->patches; p < kept->patches + kept->patch_count; p++)
            *(int64_t *)(void *)((char *)kept->launch + p->at) +=
                distance(&replay->tensors[p->tensor].tensor, list->tensors[p->tensor]);
    }
    for (size_t i = 0; i < list->count; i++)
        replay->tensors[i].tensor.data = list->tensors[i]->data;
    for (int i = 0; i < replay->launch_count; i++)
        NF_TRY(stream->context->table->relaunch(stream->queue, replay->launches[i]->launch));
    return NF_OK;
}
