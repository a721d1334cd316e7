/* Contexts and streams, as the core sees them. */
#ifndef NF_CORE_RUNTIME_CONTEXT_H
#define NF_CORE_RUNTIME_CONTEXT_H

#include "core/backend.h"

enum { NF_BACKEND_COUNT = 3, NF_REASON_BYTES = 320 };

typedef struct nf_allocation {
    uint64_t id; /* nf_tensor.allocation; never reused, so a second free is always noticed */
    void *data;
} nf_allocation;

struct nf_context {
    const nf_backend_table *table;
    nf_device *device;
    nf_stream *default_stream;
    int cpu_threads;
    nf_blas blas;
    nf_compile compile;
    bool without_pipes;
    bool saves_scratch;
    unsigned generation; /* of the process that made it */
    char passed_over[NF_BACKEND_COUNT][NF_REASON_BYTES];

    /* Under nf_process_lock. */
    nf_stream *streams;
    nf_allocation *allocations; /* by rising id */
    size_t allocation_count, allocation_capacity;
};

typedef struct nf_scratch_block {
    void *data;
    size_t bytes;
    bool captured;                  /* a graph may refer to it */
    struct nf_scratch_block *older; /* outgrown blocks that were captured */
} nf_scratch_block;

struct nf_stream {
    nf_context *context;
    nf_queue *queue;
    nf_scratch_block *scratch;
    nf_stream *next;

    /* Room for planning, which would take most of a small thread's stack. */
    _Alignas(max_align_t) unsigned char backward_call[108 << 10],
        program_walk[36 << 10], expansion[56 << 10];
};

/* backends.c: the table of a back end that has device `index`, or why there is none. */
nf_status nf_find_device(nf_backend backend, int index, const nf_backend_table **table);

/* context.c: whether the driver's state stayed behind in a parent process. */
bool nf_context_is_orphaned(const nf_context *context);

/* These fail for NULL and for an orphan. */
nf_status nf_check_context(const nf_context *context);
nf_status nf_check_stream(const nf_stream *stream);

/* stream.c */
nf_status nf_check_cpu_threads(int64_t threads);
nf_status nf_stream_open(nf_context *context, const nf_queue_request *request, nf_stream **stream);
void nf_stream_close(nf_stream *stream);

/* At least `bytes` of the stream's scratch, for work that is about to be queued. */
nf_status nf_stream_scratch(nf_stream *stream, size_t bytes, nf_address *scratch);

#endif
