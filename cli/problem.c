#include "problem.h"

#include "backward.h"
#include "chain_problem.h"

#include "core/runtime/message.h"

#include <string.h>

/* The most that a back end's copy moves at once, in bytes; ragged ends would slow the yardstick. */
enum { COPY_GRANULE = 64 };

/* Above this many operations a byte, any device's arithmetic is slower than its memory. */
enum { FLOPS_PER_BYTE = 30 };

static const int operand_counts[] = {
    [REF_LAYER_NORM] = 2,
    [REF_RMS_NORM] = 1,
    [REF_GROUP_NORM] = 2,
    [REF_BATCH_NORM_TRAINING] = 4,
    [REF_BATCH_NORM] = 4,
    [REF_ADD] = 1,
    [REF_MUL] = 1,
    [REF_MODULATE] = 2,
    [REF_STORE] = 1,
    [REF_LINEAR] = 2,
    [REF_CONV_TRANSPOSE2D] = 2,
};

static unsigned operand_axes(const ref_step *step)
{
    const bool per_channel = step->op >= REF_GROUP_NORM && step->op <= REF_BATCH_NORM;
    return per_channel || REF_IS_PRODUCT(step->op) ? REF_AXIS(1) : step->axes;
}

static tensor_use operand_use(const ref_step *step, int slot)
{
    if (step->op == REF_STORE)
        return USE_WRITTEN;
    return step->op == REF_BATCH_NORM_TRAINING && slot >= REF_RUNNING_MEAN ? USE_UPDATED : USE_READ;
}

static void add_tensor(problem *p, nf_dtype dtype, const ref_shape *shape, unsigned axes,
                       tensor_use use)
{
    const workload *row = p->row;
    nf_tensor view = {.dtype = dtype, .rank = row->rank};
    static const int channels_last[] = {0, 2, 3, 1};
    int64_t stride = 1;
    for (int place = row->rank - 1; place >= 0; place--) {
        const int axis = row->layout == LAYOUT_CHANNELS_LAST ? channels_last[place] : place;
        view.shape[axis] = axes & REF_AXIS(axis) ? shape->size[axis] : 1;
        view.strides[axis] = stride;
        stride *= view.shape[axis];
    }
    p->tensors[p->tensor_count++] = (problem_tensor){.use = use, .view = view};
}

static void add_step(problem *p, nf_dtype dtype, const ref_shape *input, const ref_step *recipe)
{
    problem_step *step = &p->chain[p->step_count++];
    *step = (problem_step){.recipe = *recipe, .first_operand = p->tensor_count};
    step->recipe.dtype = dtype;
    if (recipe->op < sizeof operand_counts / sizeof *operand_counts && operand_axes(recipe))
        step->operand_count = operand_counts[recipe->op];
    for (int slot = 0; slot < step->operand_count; slot++) {
        if (REF_IS_PRODUCT(recipe->op) && slot == REF_OPERAND) {
            const ref_shape weight = ref_product_operand_shape(recipe, REF_OPERAND, input);
            add_tensor(p, dtype, &weight, ~0u, USE_READ);
        } else {
            add_tensor(p, dtype, &p->value, operand_axes(recipe), operand_use(recipe, slot));
        }
    }
}

static double product_flops(const workload *row)
{
    const ref_step *product = &row->steps[0];
    if (!has_product(row) || is_pooled(row))
        return 0;
    double flops = 2 * (double)product->outputs;
    if (product->op == REF_CONV_TRANSPOSE2D)
        flops *= product->taps[0] * product->taps[1];
    for (int axis = 0; axis < row->rank; axis++)
        flops *= (double)row->shape[axis];
    return flops;
}

nf_status problem_describe(problem *p, const workload *row, nf_dtype dtype)
{
    ref_shape input = {.rank = row->rank};
    memcpy(input.size, row->shape, sizeof row->shape);
    *p = (problem){.row = row,
                   .value = has_product(row) ? ref_result_shape(&row->steps[0], &input) : input};
    dtype = dtype ? dtype : row->dtype;
    if (row->own) {
        NF_TRY(chain_describe(p, dtype));
        problem_bind(p);
        return NF_OK;
    }
    p->flops = product_flops(row);
    unsigned output_axes = ~0u;
    for (int s = 0; s < MAX_CHAIN; s++)
        if (REF_IS_REDUCTION(row->steps[s].op))
            output_axes &= ~row->steps[s].axes;
    add_tensor(p, dtype, &input, ~0u, USE_READ);
    add_tensor(p, dtype, &p->value, output_axes, USE_WRITTEN);
    if (row->layout == LAYOUT_QKV_SLICE)
        p->tensors[TENSOR_X].view.strides[0] *= 3;
    for (int s = 0; s < MAX_CHAIN && row->steps[s].op != REF_END; s++)
        add_step(p, dtype, &input, &row->steps[s]);
    if (row->backward)
        backward_describe(p);
    problem_bind(p);
    return NF_OK;
}

size_t problem_traffic(const problem *p)
{
    size_t bytes = p->row->backward ? nf_tensor_bytes(&p->records) : 0;
    for (int t = 0; t < p->tensor_count; t++) {
        const nf_tensor *view = &p->tensors[t].view;
        size_t elements = p->tensors[t].use == USE_UPDATED ? 2 : p->tensors[t].use != USE_NONE;
        for (int axis = 0; axis < view->rank; axis++)
            elements *= (size_t)view->shape[axis];
        bytes += elements * nf_dtype_size(view->dtype);
    }
    return bytes;
}

double problem_flops(const problem *p)
{
    return p->flops > FLOPS_PER_BYTE * (double)problem_traffic(p) ? p->flops : 0;
}

size_t problem_copy_bytes(const problem *p)
{
    const size_t granules = problem_traffic(p) / 2 / COPY_GRANULE;
    return (granules ? granules : 1) * COPY_GRANULE;
}

static int64_t storage_elements(const problem *p, int t)
{
    const nf_tensor *view = &p->tensors[t].view;
    int64_t span = 1;
    for (int axis = 0; axis < view->rank; axis++)
        span += (view->shape[axis] - 1) * view->strides[axis];
    const int64_t copied = (int64_t)(problem_copy_bytes(p) / nf_dtype_size(view->dtype));
    return t < FIRST_OPERAND && copied > span ? copied : span;
}

static nf_status allocate_storage(problem *p, nf_context *context)
{
    double bytes = 0;
    for (int t = 0; t < p->tensor_count; t++)
        bytes += (double)storage_elements(p, t) * (double)nf_dtype_size(p->tensors[t].view.dtype);

    /* The host overcommits: there, asking for too much ends in a kill rather than an error. */
    nf_device_info device = {.size = sizeof device};
    NF_TRY(nf_context_device(context, &device));
    if (device.memory_bytes && bytes > (double)device.memory_bytes)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "needs %.2f GiB of memory, and the device has %.2f",
                       bytes / 0x1p30, (double)device.memory_bytes / 0x1p30);

    for (int t = 0; t < p->tensor_count; t++) {
        const int64_t elements = storage_elements(p, t);
        const nf_status status = nf_tensor_alloc(context, p->tensors[t].view.dtype, 1, &elements,
                                                 &p->tensors[t].storage);
        if (status != NF_OK)
            return nf_fail(status, "needs %.2f GiB of memory: %s", bytes / 0x1p30, nf_last_error());
    }
    return NF_OK;
}

static fill_kind fill_of(const problem *p, int t)
{
    const problem_tensor *tensor = &p->tensors[t];
    if (p->row->own)
        return tensor->fill;
    if (tensor->use == USE_WRITTEN)
        return FILL_NAN;
    if (t == TENSOR_WEIGHT && has_product(p->row))
        return FILL_WEIGHTS;
    /* A running variance must be positive, and to the other vectors it makes no difference. */
    const bool is_vector = t != TENSOR_X && tensor->view.shape[0] < p->row->shape[0];
    return is_vector ? FILL_POSITIVE : FILL_ACTIVATIONS;
}

nf_status problem_allocate(problem *p, nf_context *context)
{
    nf_stream *stream = nf_default_stream(context);
    NF_TRY(allocate_storage(p, context));
    for (int t = 0; t < p->tensor_count; t++) {
        problem_tensor *tensor = &p->tensors[t];
        tensor->view.data = tensor->storage.data;
        tensor->view.offset = tensor->storage.offset;
        tensor->view.memory = tensor->storage.memory;
        tensor->view.device = tensor->storage.device;
        const fill_kind fill = fill_of(p, t);
        NF_TRY(fill == FILL_INDICES
                   ? fill_indices(stream, &tensor->storage, tensor->indices, (uint64_t)t)
                   : fill_storage(stream, &tensor->storage, fill, (uint64_t)t));
    }
    problem_bind(p);
    /* So that the kernels that are checked and timed are those of a program's later calls. */
    if (p->row->backward)
        return p->row->own ? chain_prepare_backward(p, stream) : backward_prepare(p, context);
    return nf_prepare(stream, &p->tensors[TENSOR_X].view, p->steps, (size_t)p->step_count,
                      &p->tensors[TENSOR_Y].argument);
}

void problem_release(problem *p, nf_context *context)
{
    for (int t = 0; t < p->tensor_count; t++)
        nf_tensor_free(context, &p->tensors[t].storage);
    nf_tensor_free(context, &p->records);
}

/* A norm's operands and a bias have only the axes that they span; any other broadcasts as it is. */
static void drop_other_axes(nf_tensor *tensor, unsigned axes)
{
    int rank = 0;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (axes & REF_AXIS(axis)) {
            tensor->shape[rank] = tensor->shape[axis];
            tensor->strides[rank++] = tensor->strides[axis];
        }
    }
    tensor->rank = rank;
}

void problem_bind(problem *p)
{
    for (int t = 0; t < p->tensor_count; t++)
        p->tensors[t].argument = p->tensors[t].view;
    if (p->row->own) {
        chain_bind(p);
        return;
    }
    const int64_t channels = has_product(p->row) ? p->row->steps[0].outputs : p->row->shape[1];
    for (int s = 0; s < p->step_count; s++) {
        problem_step *step = &p->chain[s];
        step->recipe.groups = (int)(p->row->steps[s].groups * p->value.size[1] / channels);
        step->recipe.outputs = p->value.size[1];
        if (REF_IS_REDUCTION(step->recipe.op) && !step->recipe.keep_axes)
            drop_other_axes(&p->tensors[TENSOR_Y].argument, ~step->recipe.axes);
        const nf_tensor *operands[REF_SLOTS] = {0};
        for (int slot = 0; slot < step->operand_count; slot++) {
            nf_tensor *argument = &p->tensors[step->first_operand + slot].argument;
            if (REF_IS_NORM(step->recipe.op) ||
                (REF_IS_PRODUCT(step->recipe.op) && slot == REF_BIAS))
                drop_other_axes(argument, operand_axes(&step->recipe));
            operands[slot] = argument;
        }
        p->steps[s] = ref_make_step(&step->recipe, operands);
    }
    if (p->row->backward)
        backward_bind(p);
}

nf_status problem_run(const problem *p, nf_stream *stream)
{
    if (p->row->backward)
        return backward_run(p, stream);
    return nf_run(stream, &p->tensors[TENSOR_X].view, p->steps, (size_t)p->step_count,
                  &p->tensors[TENSOR_Y].argument);
}

nf_status problem_explain(const problem *p, nf_stream *stream, char *text, size_t capacity)
{
    if (p->row->backward)
        return backward_explain(p, stream, text, capacity);
    return nf_explain(stream, &p->tensors[TENSOR_X].view, p->steps, (size_t)p->step_count,
                      &p->tensors[TENSOR_Y].argument, text, capacity, NULL);
}
