/* Streams and their scratch. */
#include "core/runtime/context.h"
#include "core/runtime/options.h"
#include "core/runtime/process.h"

#include <inttypes.h>
#include <stdlib.h>

/* OpenMP ends the process when it can't start a thread, so an absurd count must not reach it. */
enum { MAX_CPU_THREADS = 1024 };

nf_status nf_check_cpu_threads(int64_t threads)
{
    if (threads < 0 || threads > MAX_CPU_THREADS)
        return nf_fail(NF_ERROR_INVALID,
                       "cpu_threads is %" PRId64 "; it must be 1 to %d, or 0 for the default",
                       threads, MAX_CPU_THREADS);
    return NF_OK;
}

nf_status nf_check_stream(const nf_stream *stream)
{
    if (!stream)
        return nf_fail(NF_ERROR_INVALID, "stream is NULL");
    return nf_check_context(stream->context);
}

nf_status nf_stream_open(nf_context *context, const nf_queue_request *request, nf_stream **stream)
{
    nf_stream *made = calloc(1, sizeof *made);
    if (!made)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for a stream");
    made->context = context;

    const nf_status status = context->table->open_queue(context->device, request, &made->queue);
    if (status != NF_OK) {
        free(made);
        return status;
    }

    nf_process_lock();
    made->next = context->streams;
    context->streams = made;
    nf_process_unlock();
    *stream = made;
    return NF_OK;
}

static void drop_newest_scratch(nf_stream *stream)
{
    const nf_context *context = stream->context;
    nf_scratch_block *block = stream->scratch;
    stream->scratch = block->older;
    if (!nf_context_is_orphaned(context))
        context->table->release(context->device, block->data);
    free(block);
}

void nf_stream_close(nf_stream *stream)
{
    nf_context *context = stream->context;
    nf_process_lock();
    nf_stream **link = &context->streams;
    while (*link != stream)
        link = &(*link)->next;
    *link = stream->next;
    nf_process_unlock();

    if (!nf_context_is_orphaned(context))
        context->table->close_queue(stream->queue);
    while (stream->scratch)
        drop_newest_scratch(stream);
    free(stream);
}

static nf_status grow_scratch(nf_stream *stream, size_t bytes)
{
    const nf_context *context = stream->context;
    nf_scratch_block *block = calloc(1, sizeof *block);
    if (!block)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for a stream's scratch");

    /* Growth may wait for the device, so shapes that creep upwards must not cause it each time. */
    const size_t roomy = stream->scratch ? stream->scratch->bytes + stream->scratch->bytes / 2 : 0;
    if (roomy > bytes && context->table->allocate(context->device, roomy, &block->data) == NF_OK) {
        block->bytes = roomy;
    } else {
        const nf_status status = context->table->allocate(context->device, bytes, &block->data);
        if (status != NF_OK) {
            free(block);
            return nf_fail(status, "scratch of %zu bytes: %s", bytes, nf_last_error());
        }
        block->bytes = bytes;
    }

    if (stream->scratch && !stream->scratch->captured)
        drop_newest_scratch(stream);
    block->older = stream->scratch;
    stream->scratch = block;
    return NF_OK;
}

nf_status nf_stream_scratch(nf_stream *stream, size_t bytes, nf_address *scratch)
{
    *scratch = (nf_address){0};
    if (bytes == 0)
        return NF_OK;

    const nf_backend_table *table = stream->context->table;
    bool capturing = false;
    if (table->is_capturing)
        NF_TRY(table->is_capturing(stream->queue, &capturing));
    if (!stream->scratch || stream->scratch->bytes < bytes) {
        if (capturing)
            return nf_fail(NF_ERROR_INVALID,
                           "the call needs %zu bytes of scratch, and the stream's can't grow "
                           "during a capture; call nf_prepare before the capture",
                           bytes);
        NF_TRY(grow_scratch(stream, bytes));
    }
    stream->scratch->captured = stream->scratch->captured || capturing;
    scratch->data = stream->scratch->data;
    return NF_OK;
}

nf_status nf_stream_create(nf_context *context, const nf_stream_options *options,
                           nf_stream **stream)
{
    if (!stream)
        return nf_fail(NF_ERROR_INVALID, "stream is NULL");
    *stream = NULL;

    nf_stream_options settings;
    NF_TRY(nf_check_context(context));
    NF_TRY(nf_read_options(options, &settings, sizeof settings));
    NF_TRY(nf_check_cpu_threads(settings.cpu_threads));

    const int threads = settings.cpu_threads ? (int)settings.cpu_threads : context->cpu_threads;
    return nf_stream_open(context, &(nf_queue_request){.threads = threads}, stream);
}

nf_status nf_stream_wrap(nf_context *context, void *native, nf_stream **stream)
{
    if (!stream)
        return nf_fail(NF_ERROR_INVALID, "stream is NULL");
    *stream = NULL;
    NF_TRY(nf_check_context(context));
    if (context->table->backend == NF_BACKEND_CPU)
        return nf_fail(NF_ERROR_INVALID, "a cpu context has no native streams to wrap");
    if (context->table->backend == NF_BACKEND_OPENCL && !native)
        return nf_fail(NF_ERROR_INVALID, "native is NULL; it must be a cl_command_queue");
    return nf_stream_open(context, &(nf_queue_request){.wrap = true, .native = native}, stream);
}

void nf_stream_destroy(nf_stream *stream)
{
    if (stream && stream != stream->context->default_stream)
        nf_stream_close(stream);
}

nf_status nf_stream_wait(nf_stream *stream)
{
    NF_TRY(nf_check_stream(stream));
    return stream->context->table->wait(stream->queue);
}

void *nf_stream_native(const nf_stream *stream)
{
    return stream ? stream->queue->native : NULL;
}
