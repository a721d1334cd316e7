/* normfuse info: each back end, its devices or why it has none, and the choice. */
#include "command.h"

#include "core/runtime/context.h"

static const nf_backend backends[] = {NF_BACKEND_CUDA, NF_BACKEND_OPENCL, NF_BACKEND_CPU};
enum { BACKEND_COUNT = sizeof backends / sizeof *backends };

nf_status open_device(const command_options *options, nf_context **context, nf_device_info *device)
{
    const nf_context_options wanted = {
        .size = sizeof wanted, .backend = options->backend, .cpu_threads = options->threads};
    NF_TRY(nf_context_create(&wanted, context));
    *device = (nf_device_info){.size = sizeof *device};
    return nf_context_device(*context, device);
}

void print_device(const nf_device_info *device)
{
    printf("%s:%d  %s (%s, %d %s%s, %.1f GiB)\n", nf_backend_name(device->backend), device->index,
           device->name, device->features, device->compute_units,
           device->backend == NF_BACKEND_CPU ? "thread" : "compute unit",
           device->compute_units == 1 ? "" : "s", (double)device->memory_bytes / 0x1p30);
}

void write_device(json_writer *json, const char *key, const nf_device_info *device)
{
    json_begin_object(json, key);
    json_string(json, "backend", nf_backend_name(device->backend));
    json_integer(json, "index", device->index);
    json_string(json, "name", device->name);
    json_string(json, "features", device->features);
    json_bool(json, "is_gpu", device->is_gpu);
    json_integer(json, "compute_units", device->compute_units);
    json_integer(json, "memory_bytes", (int64_t)device->memory_bytes);
    json_end_object(json);
}

static void print_backend(const nf_context *context, nf_backend backend)
{
    printf("%s\n", nf_backend_name(backend));
    int count;
    if (nf_device_count(backend, &count) != NF_OK) {
        printf("  unavailable: %s\n", nf_last_error());
        return;
    }
    for (int index = 0; index < count; index++) {
        nf_device_info device = {.size = sizeof device};
        fputs("  ", stdout);
        if (nf_device_query(backend, index, &device) == NF_OK)
            print_device(&device);
        else
            printf("%s:%d  %s\n", nf_backend_name(backend), index, nf_last_error());
    }
    if (context && nf_context_passed_over(context, backend))
        printf("  passed over: %s\n", nf_context_passed_over(context, backend));
}

static void write_backend(json_writer *json, const nf_context *context, nf_backend backend)
{
    int count;
    const bool available = nf_device_count(backend, &count) == NF_OK;
    const char *reason = !available ? nf_last_error()
                         : context  ? nf_context_passed_over(context, backend)
                                    : NULL;
    json_begin_object(json, nf_backend_name(backend));
    json_bool(json, "available", available);
    json_string(json, "reason", reason);
    json_begin_array(json, "devices");
    for (int index = 0; index < count; index++) {
        nf_device_info device = {.size = sizeof device};
        if (nf_device_query(backend, index, &device) == NF_OK) {
            write_device(json, NULL, &device);
        } else {
            json_begin_object(json, NULL);
            json_integer(json, "index", index);
            json_string(json, "error", nf_last_error());
            json_end_object(json);
        }
    }
    json_end_array(json);
    json_end_object(json);
}

/* How a GPU back end gets its kernels at run time. Both texts stay empty on the CPU. */
typedef struct kernel_source {
    char compiler[4096], cache[4096];
} kernel_source;

static void find_kernel_source(const nf_context *context, kernel_source *found)
{
    nf_text compiler = {found->compiler, sizeof found->compiler, 0};
    nf_text cache = {found->cache, sizeof found->cache, 0};
    if (context->table->describe_compiler == NULL)
        return;
    context->table->describe_compiler(context->device, &compiler);
    context->table->describe_cache(context->device, &cache);
    if (context->compile == NF_COMPILE_NEVER)
        nf_text_append(&compiler, "; NORMFUSE_COMPILE is never");
}

/* The back ends are shown even when none could be selected: that is when they matter most. */
int command_info(const command_options *options)
{
    nf_context *context = NULL;
    nf_device_info device;
    const bool selected = open_device(options, &context, &device) == NF_OK;
    kernel_source kernels = {"", ""};
    if (selected)
        find_kernel_source(context, &kernels);
    else
        fprintf(stderr, "normfuse: %s\n", nf_last_error());

    if (options->json) {
        json_writer json = {.file = stdout};
        json_begin_object(&json, NULL);
        json_string(&json, "version", nf_version());
        json_string(&json, "selected", selected ? nf_backend_name(device.backend) : NULL);
        if (selected) {
            write_device(&json, "device", &device);
            json_string(&json, "blas", nf_context_blas(context));
            json_string(&json, "compiler", kernels.compiler[0] ? kernels.compiler : NULL);
            json_string(&json, "cache", kernels.cache[0] ? kernels.cache : NULL);
        } else {
            json_string(&json, "error", nf_last_error());
        }
        json_begin_object(&json, "backends");
        for (int i = 0; i < BACKEND_COUNT; i++)
            write_backend(&json, context, backends[i]);
        json_end_object(&json);
        json_end_object(&json);
    } else {
        printf("normfuse %s\n\n", nf_version());
        for (int i = 0; i < BACKEND_COUNT; i++)
            print_backend(context, backends[i]);
        if (selected) {
            fputs("\nselected: ", stdout);
            print_device(&device);
            printf("matrix products: %s\n", nf_context_blas(context));
        }
        if (kernels.compiler[0])
            printf("kernel compiler: %s\nkernel cache: %s\n", kernels.compiler, kernels.cache);
    }
    nf_context_destroy(context);
    return selected ? EXIT_SUCCESS : EXIT_FAILURE;
}
