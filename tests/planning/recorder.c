#include "recorder.h"

#include <stdlib.h>

recording recorder;

static char buffer;
static uint64_t buffer_used;

static nf_status allocate(nf_device *device, size_t bytes, void **data)
{
    (void)device, (void)bytes;
    *data = malloc(1);
    recorder.live_blocks++;
    return NF_OK;
}

static void release(nf_device *device, void *data)
{
    (void)device;
    free(data);
    recorder.live_blocks--;
}

static nf_status locate(nf_queue *queue, void *data, nf_location *location)
{
    (void)queue;
    *location = (nf_location){.space = data, .bytes = UINT64_MAX};
    return NF_OK;
}

static nf_status open_queue(nf_device *device, const nf_queue_request *request, nf_queue **queue)
{
    static nf_queue only;
    only = (nf_queue){.device = device, .native = request->native};
    *queue = &only;
    return NF_OK;
}

static void close_queue(nf_queue *queue)
{
    (void)queue;
    recorder.closed++;
}

static void close_device(nf_device *device)
{
    (void)device;
    recorder.closed++;
}

static nf_status is_capturing(nf_queue *queue, bool *capturing)
{
    (void)queue;
    *capturing = recorder.capturing;
    return NF_OK;
}

static nf_status measure_pass(nf_queue *queue, const nf_pass *pass, size_t *scratch_bytes)
{
    (void)queue, (void)pass;
    *scratch_bytes = recorder.scratch_per_pass;
    return NF_OK;
}

static nf_status load_pass(nf_queue *queue, const nf_pass *pass)
{
    (void)queue, (void)pass;
    if (++recorder.loads == recorder.failing_load)
        return nf_fail(NF_ERROR_DEVICE, "the kernel does not load");
    return NF_OK;
}

static void check_what_every_pass_promises(const nf_pass *pass)
{
    for (int axis = 0; axis < NF_PASS_AXES; axis++) {
        assert_true(pass->size[axis] > 0);
        if (pass->size[axis] == 1)
            assert_true(pass->x.stride[axis] == 0 && pass->y.stride[axis] == 0);
    }
    if (pass->geometry == NF_GEOMETRY_COLUMNS)
        assert_true(pass->size[NF_R1] <= NF_MAX_GROUP_WIDTH);

    int operands = 0;
    for (int i = 0; i < pass->step_count; i++) {
        if (pass->steps[i].operand != NF_NO_OPERAND)
            assert_int_equal(pass->steps[i].operand, operands++);
    }
    assert_int_equal(pass->operand_count, operands);
}

static nf_status run_pass(nf_queue *queue, const nf_pass *pass, nf_address scratch)
{
    (void)queue;
    assert_true(scratch.data || recorder.scratch_per_pass == 0);
    assert_int_equal(scratch.offset % 16, 0);
    check_what_every_pass_promises(pass);
    if (recorder.runs < MAX_RECORDED)
        recorder.passes[recorder.runs] = *pass;
    recorder.runs++;
    return NF_OK;
}

static void describe_pass(nf_queue *queue, const nf_pass *pass, nf_text *text)
{
    (void)queue, (void)pass;
    nf_text_append(text, "recorded");
}

static nf_status unreducible(nf_queue *queue, const nf_backward_pass *pass, unsigned *operands)
{
    (void)queue, (void)pass;
    *operands = recorder.unreducible;
    return NF_OK;
}

static nf_status measure_backward(nf_queue *queue, const nf_backward_pass *pass,
                                  size_t *scratch_bytes)
{
    return measure_pass(queue, &pass->forward, scratch_bytes);
}

static nf_status load_backward(nf_queue *queue, const nf_backward_pass *pass)
{
    return load_pass(queue, &pass->forward);
}

static nf_status run_backward(nf_queue *queue, const nf_backward_pass *pass, nf_address scratch)
{
    const nf_pass *forward = &pass->forward;
    int gradients = 0;
    for (int i = 0; i < forward->operand_count; i++) {
        const nf_view *view = &pass->gradients[i].view;
        gradients += view->data != NULL;
        if (view->data && recorder.unreducible >> i & 1)
            assert_int_equal(nf_summed_axes(forward, view), 0);
    }
    assert_true(gradients > 0 || pass->dx.view.data || pass->sums.data);
    assert_true(!pass->dx.view.data || nf_summed_axes(forward, &pass->dx.view) == 0);
    assert_in_range(forward->operand_count + gradients, 0, NF_SMALL_BACKWARD_TENSORS);
    assert_in_range(forward->step_count, 0, NF_SMALL_BACKWARD_STEPS);
    assert_int_not_equal(forward->statistic, NF_STAT_MERGE);
    assert_false(nf_pass_reduces(forward));
    assert_int_equal(forward->records_given, forward->records.data != NULL);
    assert_null(forward->running_mean.data);

    recorder.backward = *pass;
    recorder.backward_runs++;
    return run_pass(queue, forward, scratch);
}

static nf_status holds_pass(nf_queue *queue, const nf_pass *pass, bool *holds)
{
    (void)queue;
    *holds = pass->geometry == NF_GEOMETRY_ROWS;
    return NF_OK;
}

static nf_status holds_backward(nf_queue *queue, const nf_backward_pass *pass, bool *holds)
{
    return holds_pass(queue, &pass->forward, holds);
}

static const nf_backend_table table = {
    .backend = NF_BACKEND_OPENCL,
    .memory = NF_MEMORY_OPENCL,
    .close_device = close_device,
    .allocate = allocate,
    .release = release,
    .locate = locate,
    .open_queue = open_queue,
    .close_queue = close_queue,
    .is_capturing = is_capturing,
    .measure_pass = measure_pass,
    .load_pass = load_pass,
    .run_pass = run_pass,
    .describe_pass = describe_pass,
    .unreducible = unreducible,
    .measure_backward = measure_backward,
    .load_backward = load_backward,
    .run_backward = run_backward,
    .holds_pass = holds_pass,
    .holds_backward = holds_backward,
};

int start_recorder(void **state)
{
    (void)state;
    static nf_device device = {.takes_small_passes = true};
    recorder = (recording){.context = calloc(1, sizeof(nf_context))};
    if (!recorder.context)
        return -1;
    recorder.context->table = &table;
    recorder.context->device = &device;
    return (int)nf_stream_open(recorder.context, &(nf_queue_request){0}, &recorder.stream);
}

int stop_recorder(void **state)
{
    (void)state;
    nf_context_destroy(recorder.context);
    return recorder.live_blocks;
}

nf_tensor row_major(int rank, const int64_t *shape)
{
    nf_tensor tensor;
    assert_int_equal(
        nf_tensor_wrap(NF_MEMORY_OPENCL, 0, &buffer, NF_F32, rank, shape, NULL, &tensor), NF_OK);
    tensor.offset = buffer_used;
    buffer_used += (nf_tensor_bytes(&tensor) / 64 + 1) * 64;
    return tensor;
}

nf_tensor channels_last(int64_t n, int64_t c, int64_t h, int64_t w)
{
    nf_tensor tensor = row_major(SIZES(n, h, w, c));
    assert_int_equal(nf_tensor_permute(&tensor, (int[]){0, 3, 1, 2}, &tensor), NF_OK);
    return tensor;
}

nf_status record(const nf_tensor *x, const nf_step *steps, size_t count, const nf_tensor *y)
{
    recorder.runs = recorder.loads = 0;
    return nf_run(recorder.stream, x, steps, count, y);
}

int draw(int limit)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int)((state >> 33) % (uint64_t)limit);
}

int main(void)
{
    return test_geometry() + test_aliasing() + test_resources() + test_backward() != 0;
}
