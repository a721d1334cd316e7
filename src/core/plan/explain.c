/* nf_explain: a call's passes in words. */
#include "core/plan/plan.h"

#include <inttypes.h>

#define OP_NAME(ID, name, formula, derivative) [NF_OP_##ID] = #name,

static const char *const op_names[NF_OP_COUNT] = {[NF_OP_STORE] = "store",
                                                  [NF_OP_KEEP] = "keep",
                                                  [NF_OP_ARGUMENT] = "with",
                                                  [NF_OP_LOOKUP] = "look up",
                                                  NF_UNARY_OPS(OP_NAME) NF_BINARY_OPS(OP_NAME)};

static const char *const statistic_names[] = {
    [NF_STAT_MOMENTS] = "normalize",
    [NF_STAT_RMS] = "rms_normalize",
    [NF_STAT_L1] = "l1_normalize",
    [NF_STAT_L2] = "l2_normalize",
    [NF_STAT_SOFTMAX] = "softmax",
    [NF_STAT_LOG_SOFTMAX] = "log_softmax",
    [NF_STAT_SUM] = "sum",
    [NF_STAT_MEAN] = "mean",
    [NF_STAT_MAX] = "amax",
    [NF_STAT_MIN] = "amin",
    [NF_STAT_LOGSUMEXP] = "logsumexp",
    [NF_STAT_VARIANCE] = "var",
    [NF_STAT_MERGE] = "merge",
    [NF_STAT_ROTATE_HALVES] = "rotate halves",
    [NF_STAT_ROTATE_PAIRS] = "rotate pairs",
};

static const char *geometry_name(const nf_pass *pass)
{
    if (pass->statistic == NF_STAT_NONE)
        return "pointwise";
    if (pass->geometry == NF_GEOMETRY_WINDOWS)
        return "windows";
    if (pass->geometry == NF_GEOMETRY_COLUMNS)
        return pass->size[NF_R1] > 1 ? "grouped columns" : "columns";

    const int64_t kept = nf_magnitude(pass->x.stride[NF_K2]);
    const bool between =
        nf_magnitude(pass->x.stride[NF_R0]) > kept && kept > nf_magnitude(pass->x.stride[NF_R1]);
    return between ? "segments" : "rows";
}

/* "8 x 32", without the axes that are not in use. */
static void append_sizes(nf_text *text, const nf_pass *pass, int first, int last)
{
    bool any = false;
    for (int axis = first; axis <= last; axis++) {
        if (pass->size[axis] > 1 || (axis == last && !any)) {
            nf_text_append(text, "%s%" PRId64, any ? " x " : "", pass->size[axis]);
            any = true;
        }
    }
}

static void append_geometry(nf_text *text, const nf_planned_launch *launch)
{
    const nf_pass *pass = &launch->pass;
    nf_text_append(text, "%s, ", geometry_name(pass));
    if (pass->statistic == NF_STAT_NONE || pass->statistic == NF_STAT_POOL) {
        append_sizes(text, pass, NF_K0, NF_R1);
    } else {
        nf_text_append(text, "kept ");
        append_sizes(text, pass, NF_K0, NF_K2);
        nf_text_append(text, ", reduced ");
        append_sizes(text, pass, NF_R0, NF_R1);
    }

    int64_t launches = 1;
    for (int i = 0; i < launch->loop_count; i++)
        launches *= launch->loops[i].size;
    if (launches > 1)
        nf_text_append(text, ", repeated %" PRId64 " times", launches);
}

static void append_statistic_name(nf_text *text, int statistic, bool spreads)
{
    nf_text_append(text, ", %s%s", statistic_names[statistic],
                   spreads && NF_STAT_REDUCES(statistic) ? " broadcast back" : "");
}

static void append_steps(nf_text *text, const nf_pass *pass, int first, int end)
{
    for (int i = first; i < end; i++) {
        const nf_pass_step *step = &pass->steps[i];
        if (step->op == NF_OP_STATISTIC) {
            append_statistic_name(text, step->statistic, true);
            continue;
        }
        const bool is_cosine = step->op == NF_OP_SIN && step->a == 1;
        nf_text_append(text, ", %s", is_cosine ? "cos" : op_names[step->op]);
        if (step->slot)
            nf_text_append(text, " #%d", step->slot);
        else if (step->operand != NF_NO_OPERAND)
            nf_text_append(text, " %s", nf_dtype_name(pass->operands[step->operand].dtype));
        else if (step->op >= NF_OP_FIRST_BINARY)
            nf_text_append(text, " %g", step->b);
    }
}

static void append_statistic(nf_text *text, const nf_pass *pass)
{
    static const char *const poolings[] = {[NF_POOL_MAX] = "max_pool",
                                           [NF_POOL_WINNER] = "find winners",
                                           [NF_POOL_MAX_AND_WINNER] = "max_pool with records",
                                           [NF_POOL_RECTIFIED_MAX] = "rectified max_pool",
                                           [NF_POOL_SUM] = "sum_pool",
                                           [NF_POOL_MEAN] = "avg_pool",
                                           [NF_POOL_PADDED_MEAN] = "avg_pool"};
    if (pass->statistic == NF_STAT_POOL)
        nf_text_append(text, ", %s%s", poolings[pass->pool.pooling],
                       pass->pool.is_transposed ? " transposed" : "");
    else if (pass->y.data || pass->statistic == NF_STAT_MERGE)
        append_statistic_name(text, pass->statistic, pass->spreads);
    if (pass->records.data)
        nf_text_append(text, pass->records_given ? " by given records" : ", write records");
    if (pass->running_mean.data)
        nf_text_append(text, ", move running statistics");
}

static void append_product_shape(nf_text *text, const nf_product *product)
{
    if (product->kind == NF_PRODUCT_LINEAR) {
        const nf_linear_shape *shape = &product->linear;
        nf_text_append(text, "linear, %" PRId64 " x %" PRId64 " to %" PRId64, shape->m, shape->k,
                       shape->n);
        return;
    }
    const nf_convolution_shape *shape = &product->convolution;
    const int64_t in[] = {shape->batch, shape->groups * shape->in_channels, shape->in_size[0],
                          shape->in_size[1]};
    nf_text_append(text, "conv_transpose2d, %s to %s, kernel %s", nf_sizes_text(4, in).text,
                   nf_sizes_text(4, &product->epilogue.size[NF_K1]).text,
                   nf_sizes_text(2, shape->taps).text);
    if (shape->groups > 1)
        nf_text_append(text, ", %" PRId64 " groups", shape->groups);
}

static void explain_product(const nf_plan *plan)
{
    const nf_product *product = &plan->launch.product;
    nf_text *text = plan->text;
    append_product_shape(text, product);
    nf_text_append(text, "\n  steps: multiply %s by %s%s", nf_dtype_name(product->x.dtype),
                   nf_dtype_name(product->weight.dtype),
                   product->allow_tf32 ? " with TF32 allowed" : "");
    append_steps(text, &product->epilogue, 0, product->epilogue.step_count);
    nf_text_append(text, ", write %s\n  kernels: ", nf_dtype_name(product->epilogue.y.dtype));
    plan->stream->context->table->describe_product(plan->stream->queue, product, text);
}

/* The geometry, and the steps up to y. */
static void append_reading(nf_text *text, const nf_planned_launch *launch)
{
    const nf_pass *pass = &launch->pass;
    append_geometry(text, launch);

    nf_text_append(text, "\n  steps: read %s", nf_dtype_name(pass->x.dtype));
    append_steps(text, pass, 0, pass->steps_before);
    if (pass->statistic != NF_STAT_NONE)
        append_statistic(text, pass);
    append_steps(text, pass, pass->steps_before, pass->step_count);
}

static void explain_pass(const nf_plan *plan)
{
    const nf_pass *pass = &plan->launch.pass;
    nf_text *text = plan->text;
    append_reading(text, &plan->launch);
    if (pass->y.data)
        nf_text_append(text, ", write %s", nf_dtype_name(pass->y.dtype));

    nf_text_append(text, "\n  kernels: ");
    plan->stream->context->table->describe_pass(plan->stream->queue, pass, text);
}

static void append_gradient(nf_text *text, const nf_pass *pass, const nf_gradient_view *gradient)
{
    nf_text_append(text, " %s%s%s", nf_dtype_name(gradient->view.dtype),
                   nf_summed_axes(pass, &gradient->view) ? " summed" : "",
                   gradient->accumulates ? " accumulated" : "");
}

static void explain_backward(const nf_plan *plan)
{
    const nf_backward_pass *backward = &plan->launch.backward;
    const nf_pass *pass = &backward->forward;
    nf_text *text = plan->text;
    nf_text_append(text, "backward, ");
    append_reading(text, &plan->launch);

    nf_text_append(text, "\n  gradients: read dy %s", nf_dtype_name(pass->y.dtype));
    for (int i = pass->step_count - 1; i >= 0; i--) {
        const int operand = pass->steps[i].operand;
        if (operand != NF_NO_OPERAND && backward->gradients[operand].view.data) {
            nf_text_append(text, ", of %s", op_names[pass->steps[i].op]);
            append_gradient(text, pass, &backward->gradients[operand]);
        }
    }
    if (backward->sums.data)
        nf_text_append(text,
                       backward->sums_source == NF_SUMS_GIVEN ? ", read sums" : ", write sums");
    if (backward->dx.view.data) {
        nf_text_append(text, ", of x");
        append_gradient(text, pass, &backward->dx);
    }

    nf_text_append(text, "\n  kernels: ");
    plan->stream->context->table->describe_backward(plan->stream->queue, backward, text);
}

static nf_status explain_launch(nf_plan *plan)
{
    nf_text_append(plan->text, "pass %d: ", ++plan->pass_count);
    if (plan->launch.kind == NF_LAUNCH_BACKWARD)
        explain_backward(plan);
    else if (plan->launch.kind == NF_LAUNCH_PRODUCT)
        explain_product(plan);
    else
        explain_pass(plan);
    nf_text_append(plan->text, "\n");
    return NF_OK;
}

nf_status nf_explain_plan(nf_plan *plan, char *text, size_t capacity, size_t *length)
{
    if (!text && capacity > 0)
        return nf_fail(NF_ERROR_INVALID, "text is NULL, but capacity is %zu", capacity);

    const nf_context *context = plan->stream->context;
    const nf_device_info *device = &context->device->info;
    nf_text out = {.capacity = capacity};
    out.data = text;
    nf_text_append(&out, "%d pass%s on %s:%d (%s)\n", plan->pass_count,
                   plan->pass_count == 1 ? "" : "es", nf_backend_name(context->table->backend),
                   device->index, device->name);

    plan->text = &out;
    plan->pass_count = 0;
    const nf_status status = plan->walk(plan, explain_launch);
    plan->text = NULL;
    NF_TRY(status);

    nf_text_append(&out, "scratch: %zu bytes", nf_plan_scratch_bytes(plan));
    if (plan->core_bytes > 0)
        nf_text_append(&out, ", of which %zu carry values between passes", plan->core_bytes);
    nf_text_append(&out, "\n");
    if (length)
        *length = out.length;
    return NF_OK;
}

nf_status nf_explain(nf_stream *stream, const nf_tensor *x, const nf_step *steps, size_t count,
                     const nf_tensor *y, char *text, size_t capacity, size_t *length)
{
    nf_plan plan;
    NF_TRY(nf_plan_call(stream, x, steps, count, y, NULL, &plan));
    return nf_explain_plan(&plan, text, capacity, length);
}
