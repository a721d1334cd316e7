/* Streams of one's own, threads and fork. */
#include "harness/trial.h"

#include "core/runtime/timing.h"

#include <pthread.h>

/* Large enough for the CPU to use its threads, and it needs scratch. */
static const test_case threaded = {.x = {SHAPE(2, 70000)},
                                   CHAIN(LAYER_NORM(LAST), OP(SOFTMAX, OVER(LAST)))};

static bool passes_on(nf_context *context, nf_stream *stream, const test_case *c)
{
    trial *t = trial_plan(c);
    t->context = context;
    t->stream = stream;
    trial_fill(t);
    trial_predict(t);
    bool passed = trial_load(t) && trial_run(t);
    trial_close(t);
    return passed;
}

enum { THREADS = 4 };

typedef struct worker {
    pthread_t thread;
    nf_context *context;
    int index;
} worker;

static void *work(void *argument)
{
    const worker *self = argument;
    nf_stream *stream;
    nf_stream_options options = {.size = sizeof options, .cpu_threads = 1 + self->index % 2};
    if (nf_stream_create(self->context, &options, &stream) != NF_OK) {
        report_failure("creating a stream: %s", nf_last_error());
        return NULL;
    }
    passes_on(self->context, stream, &threaded);
    for (size_t i = (size_t)self->index; i < (target.quick ? 8 : 32); i += 2)
        passes_on(self->context, stream, &cases[i]);
    nf_stream_destroy(stream);
    return NULL;
}

/* The context is new, so the threads also race to load its kernels. */
static void threads_share_a_context(void)
{
    nf_context *context;
    assert_ok(nf_context_create(&target.options, &context));
    worker workers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (worker){.context = context, .index = i};
        require(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    nf_context_destroy(context);
}

static void *fail_for_another_cause(void *unused)
{
    expect_invalid(nf_stream_wait(NULL), "stream");
    return unused;
}

static void each_thread_has_its_own_message(void)
{
    int count;
    nf_status status = nf_device_count((nf_backend)9, &count);
    pthread_t thread;
    require(pthread_create(&thread, NULL, fail_for_another_cause, NULL) == 0);
    pthread_join(thread, NULL);
    expect_invalid(status, "backend");
}

static bool child_cannot_reopen_the_gpu(void)
{
    nf_context *context;
    if (nf_context_create(&target.options, &context) != NF_ERROR_UNAVAILABLE ||
        !strstr(nf_last_error(), "fork"))
        return false;
    char preference[32];
    snprintf(preference, sizeof preference, "%s,cpu", target.options.backend);
    const nf_context_options options = {.size = sizeof options, .backend = preference};
    return nf_context_create(&options, &context) == NF_OK &&
           nf_context_passed_over(context, NF_BACKEND_CPU) == NULL;
}

static bool child_behaves(void *stream)
{
    if (target.device.backend == NF_BACKEND_CPU)
        return passes_on(target.context, stream, &threaded);
    nf_tensor tensor;
    return nf_stream_wait(stream) == NF_ERROR_UNAVAILABLE && strstr(nf_last_error(), "fork") &&
           nf_tensor_alloc(target.context, NF_F32, 0, NULL, &tensor) == NF_ERROR_UNAVAILABLE &&
           child_cannot_reopen_the_gpu();
}

static void forked_child_runs_on_the_cpu_and_is_refused_on_a_gpu(void)
{
    nf_stream *stream;
    nf_stream_options options = {.size = sizeof options, .cpu_threads = 4};
    assert_ok(nf_stream_create(target.context, &options, &stream));
    require(passes_on(target.context, stream, &threaded));
    require(holds_in_child(child_behaves, stream));
    require(passes_on(target.context, stream, &threaded));
    nf_stream_destroy(stream);
}

static void default_stream_outlives_a_destroy(void)
{
    nf_stream_destroy(NULL);
    nf_stream_destroy(target.stream);
    assert_null(nf_default_stream(NULL));
    require(passes_on(target.context, nf_default_stream(target.context), &cases[0]));
}

static void wrapped_stream_leaves_its_queue_alive(void)
{
    nf_stream *owner, *wrapper;
    assert_ok(nf_stream_create(target.context, NULL, &owner));
    assert_ok(nf_stream_wrap(target.context, nf_stream_native(owner), &wrapper));
    assert_ptr_equal(nf_stream_native(wrapper), nf_stream_native(owner));
    require(passes_on(target.context, wrapper, &threaded));
    nf_stream_destroy(wrapper);
    require(passes_on(target.context, owner, &cases[0]));
    nf_stream_destroy(owner);
}

static void cpu_has_no_queue_to_wrap(void)
{
    nf_stream *stream;
    assert_null(nf_stream_native(target.stream));
    expect_invalid(nf_stream_wrap(target.context, NULL, &stream), "cpu");
    nf_stream_options options = {.size = sizeof options, .cpu_threads = -1};
    expect_invalid(nf_stream_create(target.context, &options, &stream), "cpu_threads");
}

static void context_on_a_callers_queue_uses_the_callers_buffers(void)
{
    nf_context_options options = {.size = sizeof options,
                                  .opencl_queue = nf_stream_native(target.stream)};
    nf_context *guest;
    assert_ok(nf_context_create(&options, &guest));
    assert_ptr_equal(nf_stream_native(nf_default_stream(guest)), options.opencl_queue);
    require(passes_on(target.context, nf_default_stream(guest), &cases[0]));
    nf_context_destroy(guest);
    options.backend = "cpu";
    expect_invalid(nf_context_create(&options, &guest), "opencl_queue");
}

static void buffer_of_another_opencl_context_is_refused(void)
{
    nf_context *other;
    assert_ok(nf_context_create(&target.options, &other));
    trial *t = trial_open(&cases[0]);
    t->stream = nf_default_stream(other);
    expect_invalid(nf_run(RUN_ARGUMENTS(t)), "context");
    t->stream = target.stream;
    trial_check_untouched(t);
    trial_close(t);
    nf_context_destroy(other);
}

/* The few OpenCL calls here are declared by hand, so that the suite builds without its headers. */
static void read_only_opencl_buffer_is_no_output(void)
{
    enum { QUEUE_CONTEXT = 0x1090, READ_ONLY = 4, VALUES = 16 };
    int32_t (*queue_info)(void *, uint32_t, size_t, void *, size_t *);
    void *(*create)(void *, uint64_t, size_t, void *, int32_t *);
    int32_t (*release)(void *);
    void *loader = nf_library_open("libOpenCL.so.1"), *context = NULL;
    require(loader);
    *(void **)&queue_info = nf_library_symbol(loader, "clGetCommandQueueInfo");
    *(void **)&create = nf_library_symbol(loader, "clCreateBuffer");
    *(void **)&release = nf_library_symbol(loader, "clReleaseMemObject");
    require(queue_info(nf_stream_native(target.stream), QUEUE_CONTEXT, sizeof context, &context,
                       NULL) == 0);
    void *memory = create(context, READ_ONLY, VALUES * sizeof(float), NULL, NULL);
    require(memory);

    nf_tensor fixed, free_to_write;
    assert_ok(
        nf_tensor_wrap(NF_MEMORY_OPENCL, 0, memory, NF_F32, 1, (int64_t[]){VALUES}, NULL, &fixed));
    assert_ok(nf_tensor_alloc_like(target.context, NF_F32, &fixed, &free_to_write));
    assert_ok(nf_run(target.stream, &fixed, NULL, 0, &free_to_write));
    expect_invalid(nf_run(target.stream, &free_to_write, NULL, 0, &fixed), "read-only");
    assert_ok(nf_stream_wait(target.stream));
    assert_ok(nf_tensor_free(target.context, &free_to_write));
    release(memory);
    nf_library_close(loader);
}

/* No device launches anything in 100 ns, but a driver without a clock says so. */
static void benchmarks_timer_sees_the_work(void)
{
    double seconds = 0;
    trial *t = trial_open(&(test_case){.x = {SHAPE(64, 64)}, CHAIN(LAYER_NORM(LAST))});
    assert_ok(nf_timing_start(t->stream));
    trial_run(t);
    assert_ok(nf_timing_stop(t->stream, &seconds));
    require(seconds > 1e-7);
    trial_close(t);
}

void add_streams_tests(void)
{
    ADD_TEST(benchmarks_timer_sees_the_work, QUICK);
    ADD_TEST(threads_share_a_context, FULL_RUN);
    ADD_TEST(each_thread_has_its_own_message, QUICK);
    ADD_TEST(forked_child_runs_on_the_cpu_and_is_refused_on_a_gpu, FULL_RUN);
    ADD_TEST(default_stream_outlives_a_destroy, QUICK);
    if (target.device.backend == NF_BACKEND_CPU)
        ADD_TEST(cpu_has_no_queue_to_wrap, QUICK);
    else
        ADD_TEST(wrapped_stream_leaves_its_queue_alive, FULL_RUN);
    if (target.device.backend == NF_BACKEND_OPENCL) {
        ADD_TEST(context_on_a_callers_queue_uses_the_callers_buffers, FULL_RUN);
        ADD_TEST(buffer_of_another_opencl_context_is_refused, QUICK);
        ADD_TEST(read_only_opencl_buffer_is_no_output, QUICK);
    }
}
