/* Choosing a device, and the life of a context. */
#include "core/runtime/context.h"

#include "core/runtime/options.h"
#include "core/runtime/platform.h"
#include "core/runtime/preference.h"
#include "core/runtime/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static nf_status read_preference(const nf_context_options *options, nf_preference *preference)
{
    const bool from_code = options->backend || options->opencl_queue;
    const char *text = from_code ? options->backend : getenv("NORMFUSE_BACKEND");
    if (from_code && !text)
        text = nf_backend_name(NF_BACKEND_OPENCL);

    if (nf_parse_preference(text, preference) != NF_OK)
        return nf_fail(NF_ERROR_INVALID, "%s is \"%.200s\": %s",
                       from_code ? "options->backend" : "NORMFUSE_BACKEND", text, nf_last_error());

    const nf_candidate *first = &preference->candidates[0];
    if (options->opencl_queue &&
        (preference->count != 1 || first->backend != NF_BACKEND_OPENCL || first->index != 0))
        return nf_fail(NF_ERROR_INVALID,
                       "options->backend is \"%.200s\"; with opencl_queue it must be NULL or "
                       "\"opencl\"",
                       text);
    return NF_OK;
}

static nf_status read_blas(const nf_context_options *options, nf_blas *blas)
{
    const char *text = options->blas ? options->blas : getenv("NORMFUSE_BLAS");
    if (!text || !text[0] || strcmp(text, "auto") == 0)
        *blas = NF_BLAS_AUTO;
    else if (strcmp(text, "library") == 0)
        *blas = NF_BLAS_LIBRARY;
    else if (strcmp(text, "builtin") == 0)
        *blas = NF_BLAS_BUILTIN;
    else
        return nf_fail(NF_ERROR_INVALID,
                       "%s is \"%.200s\"; it must be \"auto\", \"library\" or \"builtin\"",
                       options->blas ? "options->blas" : "NORMFUSE_BLAS", text);
    return NF_OK;
}

static nf_status read_pipes(const nf_context_options *options, bool *without_pipes)
{
    const char *text = options->pipes ? options->pipes : getenv("NORMFUSE_PIPES");
    *without_pipes = text && strcmp(text, "off") == 0;
    if (text && text[0] && strcmp(text, "auto") != 0 && !*without_pipes)
        return nf_fail(NF_ERROR_INVALID, "%s is \"%.200s\"; it must be \"auto\" or \"off\"",
                       options->pipes ? "options->pipes" : "NORMFUSE_PIPES", text);
    return NF_OK;
}

static nf_status read_compile(const nf_context_options *options, nf_compile *compile)
{
    const char *text = options->compile ? options->compile : getenv("NORMFUSE_COMPILE");
    if (!text || nf_is_word(text, "") || nf_is_word(text, "auto"))
        *compile = NF_COMPILE_AUTO;
    else if (nf_is_word(text, "always"))
        *compile = NF_COMPILE_ALWAYS;
    else if (nf_is_word(text, "never"))
        *compile = NF_COMPILE_NEVER;
    else
        return nf_fail(NF_ERROR_INVALID,
                       "%s is \"%.200s\"; it must be \"auto\", \"always\" or \"never\"",
                       options->compile ? "options->compile" : "NORMFUSE_COMPILE", text);
    return NF_OK;
}

static nf_status read_prefer(const nf_context_options *options, bool *saves_scratch)
{
    const char *text = options->prefer ? options->prefer : getenv("NORMFUSE_PREFER");
    *saves_scratch = text && nf_is_word(text, "memory");
    if (text && !*saves_scratch && !nf_is_word(text, "") && !nf_is_word(text, "speed"))
        return nf_fail(NF_ERROR_INVALID, "%s is \"%.200s\"; it must be \"speed\" or \"memory\"",
                       options->prefer ? "options->prefer" : "NORMFUSE_PREFER", text);
    return NF_OK;
}

/* Fills a NULL path from the environment. */
static nf_status read_nvrtc_path(nf_context_options *options)
{
    const char *source = options->nvrtc_path ? "options->nvrtc_path" : "NORMFUSE_NVRTC_PATH";
    if (!options->nvrtc_path)
        options->nvrtc_path = nf_trusted_variable("NORMFUSE_NVRTC_PATH");
    if (options->nvrtc_path && strlen(options->nvrtc_path) >= NF_NVRTC_PATH_BYTES)
        return nf_fail(NF_ERROR_INVALID, "%s has %zu bytes; it must have fewer than %d", source,
                       strlen(options->nvrtc_path), NF_NVRTC_PATH_BYTES);
    return NF_OK;
}

static nf_status open_device(nf_context *context, const nf_candidate *candidate, int index,
                             const nf_context_options *options)
{
    NF_TRY(nf_find_device(candidate->backend, index, &context->table));
    const nf_device_request device = {.index = index,
                                      .cpu_isa = options->cpu_isa,
                                      .blas = context->blas,
                                      .compile = context->compile,
                                      .nvrtc_path = options->nvrtc_path,
                                      .without_pipes = context->without_pipes,
                                      .saves_scratch = context->saves_scratch,
                                      .native_queue = options->opencl_queue,
                                      .is_optional = candidate->only_gpu};
    NF_TRY(context->table->open_device(&device, &context->device));

    const nf_queue_request queue = {.wrap = options->opencl_queue != NULL,
                                    .native = options->opencl_queue,
                                    .threads = context->cpu_threads};
    const nf_status status = nf_stream_open(context, &queue, &context->default_stream);
    if (status != NF_OK)
        context->table->close_device(context->device);
    return status;
}

/* A back end lists its GPUs first. The message has the reason of each. */
static nf_status open_any_gpu(nf_context *context, const nf_candidate *candidate,
                              const nf_context_options *options)
{
    const char *name = nf_backend_name(candidate->backend);
    char all_reasons[NF_REASON_BYTES] = "";
    nf_text reasons = {all_reasons, sizeof all_reasons, 0};
    int count;
    NF_TRY(nf_device_count(candidate->backend, &count));
    for (int index = 0; index < count; index++) {
        nf_device_info info = {.size = sizeof info};
        const bool is_known = nf_device_query(candidate->backend, index, &info) == NF_OK;
        if (is_known && !info.is_gpu) {
            if (index == 0)
                nf_text_append(&reasons,
                               "its first device, %s, is not a GPU; name \"%s\" to use it",
                               info.name, name);
            break;
        }
        if (is_known && open_device(context, candidate, index, options) == NF_OK) {
            if (index > 0)
                nf_log_line("passing over %s", all_reasons);
            return NF_OK;
        }
        nf_text_append(&reasons, "%s%s:%d: %s", index ? "; " : "", name, index, nf_last_error());
    }
    return nf_fail(NF_ERROR_UNAVAILABLE, "%s", all_reasons);
}

static void explain_untried(nf_context *context, const nf_preference *preference)
{
    const char *chosen = nf_backend_name(context->table->backend);
    for (int backend = NF_BACKEND_CPU; backend <= NF_BACKEND_OPENCL; backend++) {
        bool listed = false;
        for (int i = 0; i < preference->count; i++)
            listed = listed || (int)preference->candidates[i].backend == backend;

        char *reason = context->passed_over[backend - NF_BACKEND_CPU];
        if (reason[0] == '\0')
            snprintf(reason, NF_REASON_BYTES, "not tried, because %s %s", chosen,
                     listed ? "comes before it" : "was asked for");
    }
}

static nf_status open_first_usable(nf_context *context, const nf_preference *preference,
                                   const nf_context_options *options)
{
    char all_reasons[NF_BACKEND_COUNT * NF_REASON_BYTES] = "";
    nf_text reasons = {all_reasons, sizeof all_reasons, 0};

    for (int i = 0; i < preference->count; i++) {
        const nf_candidate *candidate = &preference->candidates[i];
        const char *name = nf_backend_name(candidate->backend);
        const nf_status status = candidate->only_gpu
                                     ? open_any_gpu(context, candidate, options)
                                     : open_device(context, candidate, candidate->index, options);
        if (status == NF_OK) {
            const nf_device_info *info = &context->device->info;
            nf_log_line("using %s:%d, %s (%s)", name, info->index, info->name, info->features);
            explain_untried(context, preference);
            return NF_OK;
        }
        /* A bad option is the caller's to mend; the next back end would only hide it. */
        if ((status == NF_ERROR_INVALID || status == NF_ERROR_UNSUPPORTED) &&
            (candidate->backend == NF_BACKEND_CPU || options->opencl_queue))
            return status;
        if (status == NF_ERROR_OUT_OF_MEMORY && i + 1 == preference->count)
            return status;

        nf_log_line("passing over %s: %s", name, nf_last_error());
        snprintf(context->passed_over[candidate->backend - NF_BACKEND_CPU], NF_REASON_BYTES, "%s",
                 nf_last_error());
        nf_text_append(&reasons, "%s%s is unavailable: %s", i ? "; " : "", name, nf_last_error());
    }
    return nf_fail(NF_ERROR_UNAVAILABLE, "%s", all_reasons);
}

nf_status nf_context_create(const nf_context_options *options, nf_context **context)
{
    if (!context)
        return nf_fail(NF_ERROR_INVALID, "context is NULL");
    *context = NULL;

    nf_context_options settings;
    nf_preference preference;
    nf_blas blas;
    nf_compile compile;
    bool without_pipes, saves_scratch;
    NF_TRY(nf_read_options(options, &settings, sizeof settings));
    NF_TRY(nf_check_cpu_threads(settings.cpu_threads));
    NF_TRY(read_preference(&settings, &preference));
    NF_TRY(read_blas(&settings, &blas));
    NF_TRY(read_compile(&settings, &compile));
    NF_TRY(read_nvrtc_path(&settings));
    NF_TRY(read_pipes(&settings, &without_pipes));
    NF_TRY(read_prefer(&settings, &saves_scratch));

    nf_context *made = calloc(1, sizeof *made);
    if (!made)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for a context");
    made->cpu_threads = (int)settings.cpu_threads;
    made->blas = blas;
    made->compile = compile;
    made->without_pipes = without_pipes;
    made->saves_scratch = saves_scratch;
    made->generation = nf_process_generation();

    const nf_status status = open_first_usable(made, &preference, &settings);
    if (status != NF_OK) {
        free(made);
        return status;
    }
    *context = made;
    return NF_OK;
}

void nf_context_destroy(nf_context *context)
{
    if (!context)
        return;
    while (context->streams)
        nf_stream_close(context->streams);
    if (!nf_context_is_orphaned(context)) {
        for (size_t i = 0; i < context->allocation_count; i++)
            context->table->release(context->device, context->allocations[i].data);
        context->table->close_device(context->device);
    }
    free(context->allocations);
    free(context);
}

bool nf_context_is_orphaned(const nf_context *context)
{
    return context->table->backend != NF_BACKEND_CPU &&
           context->generation != nf_process_generation();
}

nf_status nf_check_context(const nf_context *context)
{
    if (!context)
        return nf_fail(NF_ERROR_INVALID, "context is NULL");
    if (nf_context_is_orphaned(context))
        return nf_fail(NF_ERROR_UNAVAILABLE,
                       "this %s context was made before a fork, and only the parent can use it",
                       nf_backend_name(context->table->backend));
    return NF_OK;
}

nf_status nf_context_device(const nf_context *context, nf_device_info *info)
{
    NF_TRY(nf_check_context(context));
    nf_device_info found = context->device->info;
    if (context->table->backend == NF_BACKEND_CPU && context->cpu_threads)
        found.compute_units = context->cpu_threads;
    return nf_write_device_info(&found, info);
}

const char *nf_context_passed_over(const nf_context *context, nf_backend backend)
{
    if (!context)
        return "context is NULL";
    if (backend < NF_BACKEND_CPU || backend > NF_BACKEND_OPENCL)
        return "there is no such back end";
    if (backend == context->table->backend)
        return NULL;
    return context->passed_over[backend - NF_BACKEND_CPU];
}

const char *nf_context_blas(nf_context *context)
{
    if (nf_check_context(context) != NF_OK)
        return NULL;
    const char *name =
        context->table->blas_name ? context->table->blas_name(context->device) : NULL;
    return name ? name : "built-in";
}

nf_stream *nf_default_stream(nf_context *context)
{
    return context ? context->default_stream : NULL;
}
