/* A CUDA device that the library shares: with the caller's other contexts, with graph captures, and
 * with other users of the GPU. */
#include "machines/calls.h"
#include "machines/gpus.h"

#ifdef NF_HAVE_CUDA
#include "machines/fakes/libcuda.h"

#include <dlfcn.h>
#include <sys/mman.h>

static const test_case in_a_cluster = {
    .x = {SHAPE(4, 65536)}, .dtype = NF_BF16, CHAIN(RMS_NORM(LAST))};
static const test_case in_a_pipe = {
    .x = {SHAPE(16, 1 << 20)}, .dtype = NF_BF16, CHAIN(OP(SOFTMAX, OVER(LAST)))};
static const test_case across_the_grid = {.x = {SHAPE(16, 1 << 22)}, CHAIN(LAYER_NORM(LAST))};

static const test_case product = {.x = {SHAPE(512, 1024)}, .dtype = NF_BF16, CHAIN(LINEAR(768))};

static latest_work *latest(void)
{
    void *fake = dlopen("libcuda.so.1", RTLD_NOW);
    require(fake);
    return dlsym(fake, "fake_latest_work");
}

/* Makes another context of the default stream's device, which is current until it is dropped. */
static CUcontext push_context(nf_context *context, bool is_green, int cluster_limit)
{
    CUcontext primary = ((CUstream)nf_stream_native(nf_default_stream(context)))->context;
    CUcontext made = make_object("context", sizeof *made);
    made->device = primary->device;
    made->primary = is_green ? primary : NULL;
    made->cluster_limit = cluster_limit;
    require(nf_cuda.cuCtxPushCurrent_v2(made) == CUDA_SUCCESS);
    return made;
}

static void pop_context(CUcontext wanted)
{
    CUcontext current;
    require(nf_cuda.cuCtxPopCurrent_v2(&current) == CUDA_SUCCESS && current == wanted);
}

/* Runs the case, and gives whether its explanation has the word. */
static bool runs_with(nf_context *context, nf_stream *stream, const test_case *c, const char *word)
{
    char text[EXPLAIN_TEXT];
    call_site site = open_site(context, "cuda", c);
    site.t->stream = stream ? stream : site.t->stream;
    assert_ok(trial_explain(site.t, text, sizeof text));
    assert_ok(trial_call(site.t, NULL));
    close_site(&site);
    return strstr(text, word) != NULL;
}

typedef struct ordering {
    const char *name;
    bool is_green, wraps_null;
} ordering;

static void calls_keep_their_place_in_the_current_contexts_work(const void *row)
{
    const ordering *o = row;
    add_cuda_gpu(NULL);
    machine.has_cublaslt = fake_cublaslt != NULL;
    nf_context *context = open_context("cuda");
    nf_stream *stream = nf_default_stream(context);
    if (o->wraps_null)
        assert_ok(nf_stream_wrap(context, NULL, &stream));
    CUcontext callers = push_context(context, o->is_green, 0);
    for (size_t i = 0; i <= route_count; i++) {
        call_site site = open_site(context, "cuda", &routes[i % route_count]);
        site.t->stream = stream;
        const long theirs = callers->default_stream.seen = ++latest()->number;
        static float host[8 * 768];
        assert_ok(i < route_count ? trial_call(site.t, NULL)
                                  : nf_download(stream, &site.t->x->view, host, sizeof host));
        require(latest()->number > theirs && latest()->follows == latest()->number - 1);
        assert_int_equal(callers->default_stream.seen, latest()->number);
        assert_int_equal(latest()->context == callers, o->is_green && o->wraps_null);
        close_site(&site);
    }
    pop_context(callers);
    drop_object("context", callers);
    nf_context_destroy(context);
}

MACHINE_TEST(a_green_contexts_stream_runs_what_fits_it)
{
    add_cuda_gpu(NULL);
    machine.has_cublaslt = fake_cublaslt != NULL;
    nf_context *context = open_context("cuda"), *other;
    CUcontext green = push_context(context, true, 2);
    CUstream native;
    nf_stream *streams[2];
    require(nf_cuda.cuStreamCreate(&native, CU_STREAM_NON_BLOCKING) == CUDA_SUCCESS);
    assert_ok(nf_stream_wrap(context, native, &streams[0]));
    assert_ok(nf_stream_wrap(context, NULL, &streams[1]));
    for (size_t i = 0; i < COUNT(streams); i++) {
        require(!runs_with(context, streams[i], &in_a_cluster, "cluster"));
        require(!runs_with(context, streams[i], &across_the_grid, "nf_grid"));
        require(!runs_with(context, streams[i], &product, "cuBLASLt"));
        require(latest()->context == green);
    }
    pop_context(green);
    require(!runs_with(context, streams[0], &in_a_cluster, "cluster"));
    require(runs_with(context, streams[1], &in_a_cluster, "cluster"));
    require(runs_with(context, streams[1], &across_the_grid, "nf_grid"));

    assert_int_equal(runs_with(context, streams[1], &product, "cuBLASLt"), machine.has_cublaslt);

    add_cuda_gpu(NULL);
    other = open_context("cuda:1");
    expect_invalid(nf_stream_wrap(other, native, &streams[0]), "device 1");
    nf_context_destroy(other);
    nf_context_destroy(context);
    require(nf_cuda.cuStreamDestroy_v2(native) == CUDA_SUCCESS);
    drop_object("context", green);
}

MACHINE_TEST(a_driver_without_green_contexts_serves)
{
    add_cuda_gpu(NULL);
    machine.missing_symbol = "cuStreamGetGreenCtx";
    nf_context *context = open_context("cuda");
    nf_stream *stream;
    assert_ok(nf_stream_wrap(context, NULL, &stream));
    CUcontext callers = push_context(context, false, 0);
    require(runs_with(context, stream, &in_a_cluster, "cluster"));
    pop_context(callers);
    drop_object("context", callers);
    nf_context_destroy(context);
}

MACHINE_TEST(a_share_of_a_gpu_takes_plain_launches)
{
    cuda_gpu *gpu = add_cuda_gpu(NULL);
    gpu->cluster_limit = gpu->blocks_on_multiprocessor = 1;
    nf_context *context = open_context("cuda");
    require(!runs_with(context, NULL, &in_a_cluster, "cluster"));
    require(!runs_with(context, NULL, &across_the_grid, "nf_grid"));
    nf_context_destroy(context);
}

static bool has_pipes(const char *variable, const char *option)
{
    nf_context *context;
    setenv("NORMFUSE_PIPES", variable, 1);
    assert_ok(nf_context_create(&(nf_context_options){.size = sizeof(nf_context_options),
                                                      .backend = "cuda",
                                                      .pipes = option},
                                &context));
    const bool piped = runs_with(context, NULL, &in_a_pipe, "nf_pipe");
    assert_int_equal(runs_with(context, NULL, &across_the_grid, "nf_grid"), piped);
    nf_context_destroy(context);
    return piped;
}

MACHINE_TEST(pipes_can_be_switched_off)
{
    add_cuda_gpu(NULL);
    require(has_pipes("", NULL) && has_pipes("off", "auto"));
    require(!has_pipes("off", NULL) && !has_pipes("auto", "off"));
    nf_context *context;
    setenv("NORMFUSE_PIPES", "sometimes", 1);
    expect_invalid(nf_context_create(NULL, &context), "NORMFUSE_PIPES");
}

MACHINE_TEST(pipes_run_only_where_the_order_of_blocks_was_tested)
{
    add_cuda_gpu(&(cuda_gpu){"sm_100", 100, .multiprocessors = 132, .shared_kib = 227});
    require(!has_pipes("", NULL));
}

MACHINE_TEST(no_call_spoils_another_threads_capture)
{
    add_cuda_gpu(NULL);
    machine.has_cublaslt = fake_cublaslt != NULL;
    machine.another_thread_captures = true;
    nf_context *context = open_context("cuda");
    for (size_t i = 0; i < library_call_count; i++) {
        const library_call *call = &library_calls[i];
        for (size_t route = 0; route < (call->runs_the_chain ? route_count : 1); route++) {
            call_site site = open_site(context, "cuda", &routes[route]);
            assert_ok(call->make(&site));
            close_site(&site);
        }
    }
    nf_context_destroy(context);
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    require(!nf_cuda.cuThreadExchangeStreamCaptureMode(&mode) &&
            mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

/* To the host, what a graph will allocate is an address range without access. */
MACHINE_TEST(memory_that_a_graph_allocates_serves_only_in_a_capture)
{
    static float host[8 * 768];
    add_cuda_gpu(NULL);
    nf_context *context = open_context("cuda");
    call_site site = open_site(context, "cuda", &routes[0]);
    assert_ok(trial_prepare(site.t));
    nf_tensor *x = &site.t->x->view;
    x->offset = 0;
    x->data = mmap(NULL, sizeof host, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    expect_invalid(trial_call(site.t, NULL), "is not CUDA device memory");
    machine.capturing = true;
    assert_ok(trial_call(site.t, NULL));
    x->data = host;
    expect_invalid(trial_call(site.t, NULL), "is not CUDA device memory");
    machine.capturing = false;
    close_site(&site);
    nf_context_destroy(context);
}

void add_sharing_tests(void)
{
    static const ordering orderings[] = {{"green_default_stream", true, true},
                                         {"green_our_stream", true, false},
                                         {"plain_default_stream", false, true},
                                         {"plain_our_stream", false, false}};
    for (size_t i = 0; i < COUNT(orderings); i++)
        ADD_MACHINE_ROW(calls_keep_their_place_in_the_current_contexts_work, orderings[i].name,
                        &orderings[i]);
    ADD_MACHINE_TEST(a_green_contexts_stream_runs_what_fits_it);
    ADD_MACHINE_TEST(a_driver_without_green_contexts_serves);
    ADD_MACHINE_TEST(a_share_of_a_gpu_takes_plain_launches);
    ADD_MACHINE_TEST(pipes_can_be_switched_off);
    ADD_MACHINE_TEST(pipes_run_only_where_the_order_of_blocks_was_tested);
    ADD_MACHINE_TEST(no_call_spoils_another_threads_capture);
    ADD_MACHINE_TEST(memory_that_a_graph_allocates_serves_only_in_a_capture);
}
#else
MACHINE_TEST(cuda_is_shared)
{
    skip_in_child("the build has no CUDA back end");
}

void add_sharing_tests(void)
{
    ADD_MACHINE_TEST(cuda_is_shared);
}
#endif
