/* normfuse bench: sets up, checks and times each row, and reports it as soon as it is done. */
#include "check.h"
#include "command.h"
#include "fill.h"
#include "measure.h"
#include "sweep.h"

#include "core/runtime/message.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

typedef struct bench {
    const command_options *options;
    nf_context *context;
    stopwatch watch;
    json_writer json;
    int done, total;
} bench;

typedef struct row_result {
    timing timing;
    char kernels[KERNELS_TEXT_BYTES];
    bool is_checked;
} row_result;

/* One line on a terminal, rewritten in place; a NULL `stage` erases it. */
static void show_progress(const bench *b, const workload *row, const char *stage)
{
    if (!isatty(STDERR_FILENO))
        return;
    fputs("\r\033[K", stderr);
    if (stage)
        fprintf(stderr, "[%d/%d] %.50s: %s", b->done + 1, b->total, row->title, stage);
}

static nf_status save_inputs(const problem *p, nf_stream *stream, const char *folder)
{
    for (int t = 0; t < p->tensor_count; t++) {
        char path[PATH_MAX];
        if (snprintf(path, sizeof path, "%s/%s.%d", folder, p->row->name, t) >= (int)sizeof path)
            return nf_fail(NF_ERROR_INVALID, "the folder's name is too long");
        if (p->tensors[t].use & USE_READ)
            NF_TRY(fill_save(stream, &p->tensors[t].storage, path));
    }
    return NF_OK;
}

static nf_status check_and_time(const bench *b, problem *p, row_result *result)
{
    nf_stream *stream = b->watch.stream;
    show_progress(b, p->row, "setting up");
    NF_TRY(problem_allocate(p, b->context));
    if (b->options->inputs)
        NF_TRY(save_inputs(p, stream, b->options->inputs));
    NF_TRY(problem_explain(p, stream, result->kernels, sizeof result->kernels));
    if (!b->options->skip_check) {
        show_progress(b, p->row, "checking");
        result->is_checked = true;
        NF_TRY(p->row->own ? check_chain(p, b->context, &result->is_checked)
                           : check_problem(p, stream));
    }
    show_progress(b, p->row, "timing");
    return measure(&b->watch, p, &result->timing);
}

static void print_time(double seconds)
{
    const double value = seconds * (seconds < 1e-3 ? 1e6 : 1e3);
    printf(" %8.*f %s", value < 10 ? 3 : value < 100 ? 2 : 1, value, seconds < 1e-3 ? "us" : "ms");
}

static void print_result(const bench *b, const problem *p, const row_result *result, bool ok)
{
    const timing *t = &result->timing;
    printf("%-17s %-5s", p->row->name, dtype_name(p->tensors[TENSOR_X].view.dtype));
    if (ok && problem_flops(p) > 0) {
        print_time(t->seconds);
        printf(" %8.3g %-19s  %s\n", problem_flops(p) / t->seconds * 1e-12, "TFLOP/s",
               p->row->title);
    } else if (ok) {
        print_time(t->seconds);
        printf(" %8.1f", (double)problem_traffic(p) / t->seconds * 1e-9);
        print_time(t->copy_seconds);
        printf(" %7.2f  %s\n", t->seconds / t->copy_seconds, p->row->title);
    } else {
        printf(" %11s %28s  %s\n", "failed", "", p->row->title);
    }
    if (ok && !result->is_checked && !b->options->skip_check)
        puts("    not checked: the reference can't hold this chain, or gets no finite result");
    if (ok && is_disturbed(t))
        printf("    unsteady, as beside other work: the median is %.1f times the least time\n",
               t->seconds / t->least_seconds);
    for (const char *line = result->kernels; b->options->explain && *line;) {
        const size_t length = strcspn(line, "\n");
        printf("    %.*s\n", (int)length, line);
        line += length + (line[length] != '\0');
    }
}

static void write_result(bench *b, const problem *p, const row_result *result, bool ok)
{
    json_writer *json = &b->json;
    const timing *t = &result->timing;
    json_begin_object(json, NULL);
    json_string(json, "name", p->row->name);
    json_string(json, "title", p->row->title);
    json_string(json, "dtype", dtype_name(p->tensors[TENSOR_X].view.dtype));
    json_integer(json, "bytes", (int64_t)problem_traffic(p));
    if (ok) {
        json_bool(json, "checked", result->is_checked);
        json_number(json, "ms", t->seconds * 1e3);
        json_number(json, "least_ms", t->least_seconds * 1e3);
        json_number(json, "gb_per_s", (double)problem_traffic(p) / t->seconds * 1e-9);
        if (problem_flops(p) > 0)
            json_number(json, "tflop_per_s", problem_flops(p) / t->seconds * 1e-12);
        json_number(json, "copy_ms", t->copy_seconds * 1e3);
        json_number(json, "ratio_to_copy", t->seconds / t->copy_seconds);
    } else {
        json_string(json, "error", nf_last_error());
    }
    json_string(json, "kernels", result->kernels);
    json_end_object(json);
}

static bool run_row(bench *b, const workload *row)
{
    problem p;
    row_result result = {0};
    problem_describe(&p, row, b->options->dtype);
    const bool ok = check_and_time(b, &p, &result) == NF_OK;
    show_progress(b, row, NULL);
    if (b->options->json)
        write_result(b, &p, &result, ok);
    else
        print_result(b, &p, &result, ok);
    fflush(stdout);
    if (!ok)
        fprintf(stderr, "normfuse: %s (%s): %s\n", row->name, row->title, nf_last_error());
    problem_release(&p, b->context);
    b->done++;
    return ok;
}

/* A row that fails doesn't stop the others. */
static bool run_rows(bench *b, unsigned default_table)
{
    bool ok = true;
    b->total = b->options->row_count;
    for (int i = 0; i < b->options->row_count; i++)
        ok &= run_row(b, b->options->rows[i]);
    if (b->options->row_count)
        return ok;

    for (int i = 0; i < workload_count; i++)
        b->total += (workloads[i].tables & default_table) != 0;
    for (int i = 0; i < workload_count; i++)
        if (workloads[i].tables & default_table)
            ok &= run_row(b, &workloads[i]);
    return ok;
}

static bool run_sweep(bench *b, nf_dtype default_dtype)
{
    bool ok = true;
    sweep *s = ref_alloc(1, sizeof *s);
    sweep_make(s, b->options->sweep, b->options->dtype ? b->options->dtype : default_dtype);
    b->total = s->count;
    for (int i = 0; i < s->count; i++)
        ok &= run_row(b, &s->points[i].row);
    free(s);
    return ok;
}

int command_bench(const command_options *options)
{
    bench b = {.options = options, .json = {.file = stdout}};
    nf_device_info device;
    if (open_device(options, &b.context, &device) != NF_OK ||
        stopwatch_create(&b.watch, b.context, device.is_gpu, options->repeats) != NF_OK) {
        fprintf(stderr, "normfuse: %s\n", nf_last_error());
        nf_context_destroy(b.context);
        return EXIT_FAILURE;
    }

    if (options->json) {
        json_begin_object(&b.json, NULL);
        json_string(&b.json, "version", nf_version());
        write_device(&b.json, "device", &device);
        json_integer(&b.json, "repeats", options->repeats);
        json_begin_array(&b.json, "results");
    } else {
        print_device(&device);
        printf("\n%-17s %-5s %11s %8s %11s %7s\n", "name", "dtype", "time", "GB/s", "copy",
               "x copy");
    }
    const bool ok = options->sweep ? run_sweep(&b, device.is_gpu ? NF_BF16 : NF_F32)
                                   : run_rows(&b, device.is_gpu ? TABLE_GPU : TABLE_CPU);
    if (options->json) {
        json_end_array(&b.json);
        json_end_object(&b.json);
    }
    nf_context_destroy(b.context);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
