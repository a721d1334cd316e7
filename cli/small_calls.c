/* normfuse bench --small-calls: what a call costs the host, apart from any large work. */
#include "command.h"
#include "empty_launch.h"
#include "measure.h"

#include "core/runtime/context.h"

typedef struct figure {
    const char *name, *title;
    double seconds;
} figure;

enum { CORE, CALL, EMPTY_LAUNCH, FIGURES };

static nf_status skip_pass(nf_queue *queue, const nf_pass *pass, nf_address scratch)
{
    (void)queue, (void)pass, (void)scratch;
    return NF_OK;
}

/* All of nf_run but the back end's run_pass. */
static nf_status run_core(const problem *p, nf_stream *stream)
{
    static nf_backend_table idle;
    const nf_backend_table *real = stream->context->table;
    if (!idle.run_pass) {
        idle = *real;
        idle.run_pass = skip_pass;
    }
    stream->context->table = &idle;
    const nf_status status = problem_run(p, stream);
    stream->context->table = real;
    return status;
}

static nf_status launch_nothing(const problem *p, nf_stream *stream)
{
    (void)p;
    return empty_launch(stream);
}

static nf_status measure_figures(const command_options *options, nf_context *context,
                                 const nf_device_info *device, figure *figures, int count)
{
    work *const calls[FIGURES] = {run_core, problem_run, launch_nothing};
    const stopwatch watch = {.stream = nf_default_stream(context), .repeats = options->repeats};
    if (count > EMPTY_LAUNCH)
        NF_TRY(empty_launch_load(device->index));
    problem p;
    problem_describe(&p, workload_find("cpu-token"), options->dtype);
    nf_status status = problem_allocate(&p, context);
    for (int i = 0; i < count && status == NF_OK; i++)
        status = measure_on_host(&watch, calls[i], &p, &figures[i].seconds);
    problem_release(&p, context);
    return status;
}

static void print_figures(const nf_device_info *device, const figure *figures, int count)
{
    print_device(device);
    printf("\n%-14s %11s\n", "name", "host time");
    for (const figure *f = figures; f < figures + count; f++)
        printf("%-14s %8.3f us  %s\n", f->name, f->seconds * 1e6, f->title);
}

static void write_figures(const nf_device_info *device, const figure *figures, int count)
{
    json_writer json = {.file = stdout};
    json_begin_object(&json, NULL);
    json_string(&json, "version", nf_version());
    write_device(&json, "device", device);
    json_begin_array(&json, "results");
    for (const figure *f = figures; f < figures + count; f++) {
        json_begin_object(&json, NULL);
        json_string(&json, "name", f->name);
        json_number(&json, "us", f->seconds * 1e6);
        json_end_object(&json);
    }
    json_end_array(&json);
    json_end_object(&json);
}

int command_small_calls(const command_options *options)
{
    figure figures[FIGURES] = {
        [CORE] = {"core", "nf_run of add and RMSNorm on one token, until it reaches the back end",
                  0},
        [CALL] = {"call", "all of that nf_run", 0},
        [EMPTY_LAUNCH] = {"empty-launch", "launching an empty kernel", 0},
    };
    nf_context *context = NULL;
    nf_device_info device = {0};
    nf_status status = open_device(options, &context, &device);
    const int count = device.backend == NF_BACKEND_CUDA ? FIGURES : EMPTY_LAUNCH;
    if (status == NF_OK)
        status = measure_figures(options, context, &device, figures, count);
    if (status == NF_OK)
        (options->json ? write_figures : print_figures)(&device, figures, count);
    else
        fprintf(stderr, "normfuse: %s\n", nf_last_error());
    nf_context_destroy(context);
    return status == NF_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
