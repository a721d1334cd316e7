#include "machines/calls.h"

#include "core/runtime/message.h"
#include "core/runtime/timing.h"

/* clang-format off */
const test_case routes[] = {
    {"resident", .x = {SHAPE(8, 768)}, CHAIN(LAYER_NORM(LAST))},
    {"cluster_or_split", .x = {SHAPE(4, 65536)}, .dtype = NF_BF16, CHAIN(RMS_NORM(LAST))},
    {"split_then_a_second_pass", .x = {SHAPE(2, 1 << 20)}, CHAIN(LAYER_NORM(LAST), OP(SOFTMAX, OVER(LAST)))},
    {"columns", .x = {SHAPE(8, 64, 56, 56), CHANNELS_LAST}, CHAIN(TRAINING_NORM(), OP(RELU))},
    {"transposed", .x = {SHAPE(9, 72, 19, 23), CHANNELS_LAST}, .y = {ROW_MAJOR}, CHAIN(OP(SOFTMAX, OVER(AXIS(1))))},
    {"linear", .x = {SHAPE(1024, 8192)}, CHAIN(LINEAR(2048), OP(TANH))},
    {"linear_in_bf16", .x = {SHAPE(512, 1024)}, .dtype = NF_BF16, CHAIN(LINEAR(768))},
    {"convolution", .x = {SHAPE(4, 64, 32, 32)}, CHAIN(CONV(128, 3, 3), OP(RELU))},

    {"backward_resident", .x = {SHAPE(8, 768)}, .backward = true, CHAIN(LAYER_NORM(LAST, SAVE_STATS), OP(GELU))},
    {"backward_split", .x = {SHAPE(2, 1 << 17)}, .dtype = NF_BF16, .backward = true, CHAIN(RMS_NORM(LAST))},
    {"backward_columns", .x = {SHAPE(8, 64, 56, 56), CHANNELS_LAST}, .backward = true, CHAIN(TRAINING_NORM(), OP(RELU))},
    {"backward_transposed", .x = {SHAPE(9, 72, 19, 23), CHANNELS_LAST}, .y = {ROW_MAJOR}, .backward = true, CHAIN(INSTANCE_NORM())},
    {"backward_linear", .x = {SHAPE(1024, 2048)}, .backward = true, CHAIN(LINEAR(2048))},
    {"backward_sums_in_scratch", .x = {SHAPE(6, 5, 33)}, .backward = true,
     CHAIN(WITH(MUL, ALONG(AXIS(0) | LAST)), WITH(ADD, ALONG(AXIS(1) | LAST)), WITH(SUB, ALONG(AXIS(0) | AXIS(1))))},
    {"backward_in_sections", .x = {SHAPE(8, 64), .name = 'x'}, .backward = true,
     CHAIN(LINEAR(128), GATE(SILU, -1, FIRST), WITH(ADD, FULL, .name = 'x'), OP(AMAX, OVER(LAST)))},
};
/* clang-format on */

const size_t route_count = COUNT(routes);

bool suits_the_cpu(const test_case *route)
{
    const int64_t most = REF_IS_PRODUCT(route->steps[0].step.op) ? 1 << 12 : 1 << 21;
    return ref_count(&route->x.shape) <= most;
}

nf_context *open_context(const char *backend)
{
    nf_context *context;
    const nf_context_options options = {.size = sizeof options, .backend = backend};
    assert_ok(nf_context_create(&options, &context));
    return context;
}

call_site open_site(nf_context *context, const char *backend, const test_case *c)
{
    call_site site = {.backend = backend, .t = trial_plan(c)};
    site.t->context = context;
    site.t->stream = nf_default_stream(context);
    for (int i = 0; i < site.t->buffer_count; i++) {
        buffer *b = site.t->buffers[i];
        assert_ok(buffer_allocate(b, context, NO_FENCE));
        if (b->spec.limit && b->is_read) { /* the CPU checks labels and positions */
            buffer_fill(b, i, 0);
            assert_ok(buffer_upload(b, site.t->stream));
        }
    }
    return site;
}

void close_site(call_site *site)
{
    trial_close(site->t);
}

/* Calls without a chain ------------------------------------------------------------------------ */

static nf_status query_the_device(const call_site *site)
{
    nf_device_info info = {.size = sizeof info};
    NF_TRY(nf_context_device(site->t->context, &info));
    return nf_device_query(info.backend, info.index, &info);
}

static nf_status create_with(nf_context_options options)
{
    nf_context *context;
    options.size = sizeof options;
    const nf_status status = nf_context_create(&options, &context);
    require((status == NF_OK) == (context != NULL));
    nf_context_destroy(context);
    return status;
}

static nf_status create_a_context(const call_site *site)
{
    return create_with((nf_context_options){.backend = site->backend});
}

static nf_status create_a_stream(const call_site *site)
{
    nf_stream *stream;
    const nf_status status = nf_stream_create(site->t->context, NULL, &stream);
    require((status == NF_OK) == (stream != NULL));
    nf_stream_destroy(stream);
    return status;
}

static nf_status borrow_the_queue(const call_site *site)
{
    nf_stream *stream;
    void *native = nf_stream_native(site->t->stream);
    if (!native)
        return create_a_stream(site);
    if (site->t->x->view.memory == NF_MEMORY_OPENCL)
        NF_TRY(create_with((nf_context_options){.opencl_queue = native}));
    NF_TRY(nf_stream_wrap(site->t->context, native, &stream));
    nf_stream_destroy(stream);
    return NF_OK;
}

/* Enough of them for the context's list to grow. It frees them. */
static nf_status import_tensors(const call_site *site)
{
    static float values[4];
    nf_tensor tensor;
    for (int i = 0; i < 16; i++)
        NF_TRY(nf_tensor_import(site->t->stream, values, NF_F32, 1, (int64_t[]){4}, &tensor));
    return nf_tensor_alloc_like(site->t->context, NF_F16, &tensor, &tensor);
}

/* A view with gaps goes through a staging tensor. */
static nf_status transfer_a_slice(const call_site *site)
{
    static float values[1 << 10];
    nf_tensor slice;
    NF_TRY(nf_tensor_slice(&site->t->x->view, -1, 1, 3, &slice));
    require(nf_tensor_bytes(&slice) <= sizeof values);
    NF_TRY(nf_upload(site->t->stream, &slice, values, nf_tensor_bytes(&slice)));
    return nf_download(site->t->stream, &slice, values, nf_tensor_bytes(&slice));
}

static nf_status time_a_copy(const call_site *site)
{
    double seconds;
    NF_TRY(nf_timing_start(site->t->stream));
    NF_TRY(nf_timing_copy(site->t->stream, &site->t->y->view, &site->t->x->view, 64));
    return nf_timing_stop(site->t->stream, &seconds);
}

/* Calls with one ------------------------------------------------------------------------------- */

static nf_status prepare(const call_site *site)
{
    return trial_prepare(site->t);
}

static nf_status run(const call_site *site)
{
    return trial_call(site->t, NULL);
}

static nf_status run_with_own_scratch(const call_site *site)
{
    size_t bytes;
    nf_tensor scratch;
    NF_TRY(trial_scratch_size(site->t, &bytes));
    NF_TRY(nf_tensor_alloc(site->t->context, NF_F16, 1, (int64_t[]){(int64_t)(bytes + 1) / 2},
                           &scratch));
    const nf_run_options options = {.size = sizeof options, .scratch = &scratch};
    const nf_status status = trial_call(site->t, &options);
    assert_ok(nf_tensor_free(site->t->context, &scratch));
    return status;
}

/* Text is all that nf_explain gives for a kernel that fails to load. */
static nf_status explain(const call_site *site)
{
    char text[EXPLAIN_TEXT];
    NF_TRY(trial_explain(site->t, text, sizeof text));
    return strstr(text, "no kernel") ? nf_fail(NF_ERROR_DEVICE, "%s", strstr(text, "no kernel"))
                                     : NF_OK;
}

#define CALL(function, ...)                                                                        \
    {                                                                                              \
        .name = #function, .make = function, __VA_ARGS__                                           \
    }

const library_call library_calls[] = {
    CALL(query_the_device),
    CALL(create_a_context, .closes_a_stream = true),
    CALL(create_a_stream, .closes_a_stream = true),
    CALL(borrow_the_queue, .closes_a_stream = true),
    CALL(import_tensors),
    CALL(transfer_a_slice),
    CALL(time_a_copy),
    CALL(prepare, .runs_the_chain = true, .closes_a_stream = true),
    CALL(explain, .runs_the_chain = true),
    CALL(run, .runs_the_chain = true, .prepare = prepare),
    CALL(run_with_own_scratch, .runs_the_chain = true),
};

const size_t library_call_count = COUNT(library_calls);
