/* normfuse explain: each step with its tensors, and the kernels that the device would run. */
#include "chain_text.h"
#include "command.h"
#include "problem.h"

#include "core/check/step_table.h"
#include "core/runtime/message.h"

#include <inttypes.h>

typedef struct line {
    char text[512];
} line;

static void append_tensor(nf_text *text, const char *name, const nf_tensor *tensor)
{
    nf_text_append(text, "%s%s ", text->length ? ", " : "", name);
    for (int number = 0; number < NF_MAX_KEPT; number++) {
        if (tensor == nf_kept(number)) {
            nf_text_append(text, "#%d", number);
            return;
        }
    }
    for (int axis = 0; axis < tensor->rank; axis++)
        nf_text_append(text, "%" PRId64 "%s", tensor->shape[axis],
                       axis + 1 < tensor->rank ? " x " : " ");
    nf_text_append(text, "%s%s", tensor->rank ? "" : "scalar ", dtype_name(tensor->dtype));
}

static line describe_tensor(const char *name, const nf_tensor *tensor)
{
    line words = {""};
    append_tensor(&(nf_text){words.text, sizeof words.text, 0}, name, tensor);
    return words;
}

static line describe_tensors(const nf_step *step)
{
    line words = {""};
    nf_text text = {words.text, sizeof words.text, 0};
    for (int i = 0; i < NF_STEP_TENSORS; i++)
        if (step->tensors[i])
            append_tensor(&text, nf_kind_of(step)->roles[i].name, step->tensors[i]);
    return words;
}

static const char *name_of_step(const problem *p, int s)
{
    return p->row->own ? step_name(&p->row->own->steps[s]) : nf_kind_of(&p->steps[s])->name;
}

static void print_problem(const problem *p, const char *kernels)
{
    printf("\n%s: %s\n  %s\n", p->row->name, p->row->title,
           describe_tensor("x", &p->tensors[TENSOR_X].argument).text);
    for (int s = 0; s < p->step_count; s++) {
        const line tensors = describe_tensors(&p->steps[s]);
        printf("  %s%s%s\n", name_of_step(p, s), tensors.text[0] ? ": " : "", tensors.text);
    }
    printf("  %s\n%s\n",
           describe_tensor(p->row->backward ? "dy" : "y", &p->tensors[TENSOR_Y].argument).text,
           kernels);
}

static void write_problem(json_writer *json, const problem *p, const char *kernels)
{
    json_begin_object(json, NULL);
    json_string(json, "name", p->row->name);
    json_string(json, "title", p->row->title);
    json_begin_array(json, "steps");
    for (int s = 0; s < p->step_count; s++) {
        json_begin_object(json, NULL);
        json_string(json, "name", name_of_step(p, s));
        json_string(json, "tensors", describe_tensors(&p->steps[s]).text);
        json_end_object(json);
    }
    json_end_array(json);
    json_integer(json, "bytes", (int64_t)problem_traffic(p));
    json_string(json, "kernels", kernels);
    json_end_object(json);
}

static nf_status explain_row(const command_options *options, const workload *row,
                             nf_context *context, json_writer *json)
{
    problem p;
    char kernels[KERNELS_TEXT_BYTES];
    problem_describe(&p, row, options->dtype);
    nf_status status = problem_allocate(&p, context);
    if (status == NF_OK)
        status = problem_explain(&p, nf_default_stream(context), kernels, sizeof kernels);
    if (status != NF_OK)
        fprintf(stderr, "normfuse: %s (%s): %s\n", row->name, row->title, nf_last_error());
    else if (options->json)
        write_problem(json, &p, kernels);
    else
        print_problem(&p, kernels);
    problem_release(&p, context);
    return status;
}

int command_explain(const command_options *options)
{
    nf_context *context = NULL;
    nf_device_info device;
    if (open_device(options, &context, &device) != NF_OK) {
        fprintf(stderr, "normfuse: %s\n", nf_last_error());
        nf_context_destroy(context);
        return EXIT_FAILURE;
    }
    json_writer json = {.file = stdout};
    if (options->json) {
        json_begin_object(&json, NULL);
        json_string(&json, "version", nf_version());
        write_device(&json, "device", &device);
        json_begin_array(&json, "results");
    } else {
        print_device(&device);
    }
    bool ok = true;
    for (int i = 0; i < options->row_count; i++)
        ok &= explain_row(options, options->rows[i], context, &json) == NF_OK;
    if (options->json) {
        json_end_array(&json);
        json_end_object(&json);
    }
    nf_context_destroy(context);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
