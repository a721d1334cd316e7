/* normfuse bench --list: the workloads, in enough detail to rebuild them in another library. And
 * normfuse steps. */
#include "command.h"
#include "problem.h"
#include "signatures.h"

#include "core/check/step_table.h"

static void print_row(const problem *p)
{
    static const char *const tables[] = {"", "gpu", "cpu", "gpu, cpu"};
    const workload *row = p->row;
    char shape[SHAPE_TEXT_BYTES];
    describe_shape(row, shape, sizeof shape);
    printf("%-17s %-9s %-5s %-22s %s\n", row->name, tables[row->tables],
           dtype_name(p->tensors[TENSOR_X].view.dtype), shape, row->title);
}

static void write_view(json_writer *json, const char *key, int number, const nf_tensor *view)
{
    json_begin_object(json, key);
    json_integer(json, "number", number);
    json_integers(json, "shape", view->rank, view->shape);
    json_integers(json, "strides", view->rank, view->strides);
    json_end_object(json);
}

static void write_step(json_writer *json, const problem *p, const problem_step *step)
{
    int64_t axes[NF_MAX_RANK];
    int count = 0;
    for (int axis = 0; axis < NF_MAX_RANK; axis++)
        if (step->recipe.axes & REF_AXIS(axis))
            axes[count++] = axis;
    json_begin_object(json, NULL);
    json_string(json, "operation", ref_op_name(step->recipe.op));
    json_integers(json, "axes", count, axes);
    json_integer(json, "groups", step->recipe.groups);
    json_number(json, "eps", step->recipe.eps);
    json_number(json, "momentum", step->recipe.momentum);
    json_number(json, "scalar", step->recipe.a);
    json_bool(json, "keep_axes", step->recipe.keep_axes);
    json_bool(json, "tf32", step->recipe.tf32);
    json_begin_array(json, "operands");
    for (int t = step->first_operand; t < step->first_operand + step->operand_count; t++)
        write_view(json, NULL, t, &p->tensors[t].argument);
    json_end_array(json);
    json_end_object(json);
}

static void write_row(json_writer *json, const problem *p)
{
    const workload *row = p->row;
    json_begin_object(json, NULL);
    json_string(json, "name", row->name);
    json_string(json, "title", row->title);
    json_begin_array(json, "tables");
    if (row->tables & TABLE_GPU)
        json_string(json, NULL, "gpu");
    if (row->tables & TABLE_CPU)
        json_string(json, NULL, "cpu");
    json_end_array(json);
    json_string(json, "dtype", dtype_name(p->tensors[TENSOR_X].view.dtype));
    json_integer(json, "bytes", (int64_t)problem_traffic(p));
    json_bool(json, "backward", row->backward);
    write_view(json, "x", TENSOR_X, &p->tensors[TENSOR_X].view);
    json_begin_array(json, "steps");
    for (int s = 0; s < p->step_count; s++)
        write_step(json, p, &p->chain[s]);
    json_end_array(json);
    json_end_object(json);
}

int command_list(const command_options *options)
{
    json_writer json = {.file = stdout};
    if (options->json) {
        json_begin_object(&json, NULL);
        json_begin_array(&json, "workloads");
    } else {
        printf("%-17s %-9s %-5s %-22s %s\n", "name", "tables", "dtype", "shape", "steps");
    }
    for (int i = 0; i < (options->row_count ? options->row_count : workload_count); i++) {
        problem p;
        problem_describe(&p, options->row_count ? options->rows[i] : &workloads[i], options->dtype);
        if (options->json)
            write_row(&json, &p);
        else
            print_row(&p);
    }
    if (options->json) {
        json_end_array(&json);
        json_end_object(&json);
    }
    return EXIT_SUCCESS;
}

int command_steps(void)
{
    for (int kind = NF_STEP_ZEROED + 1; kind < NF_STEP_KIND_COUNT; kind++) {
        char signature[96];
        describe_signature(kind, signature, sizeof signature);
        if (recipe_of(kind).op != REF_END)
            puts(signature);
    }
    puts("\nEvery argument may be left out. An operand is a tensor of the value's shape, unless "
         "you\n"
         "give a number, mul(0.5); a shape, mul(1x4096); or a kept value, mul(#0).");
    return EXIT_SUCCESS;
}
