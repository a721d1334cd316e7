/* The library beside the caller's other work on the GPU: green contexts, captures in other threads,
 * graphs that run at once, and kernels that wait for ours. */
#include "harness/cuda_driver.h"

#include <pthread.h>

static const test_case in_a_cluster = {.x = {SHAPE(4, 65536)}, CHAIN(LAYER_NORM(LAST))};
static const test_case in_a_pipe = {.x = {SHAPE(2, 3, 1100000)}, CHAIN(GROUP_NORM(3))};
static const test_case across_the_grid = {
    .x = {SHAPE(3, 2200004), .name = 'x'}, .y = {.name = 'x'}, CHAIN(LAYER_NORM(LAST, SAVE_STATS))};
static const test_case product = {
    .x = {SHAPE(260, 328)}, .dtype = NF_BF16, CHAIN(LINEAR(264), OP(GELU))};

/* Green contexts ------------------------------------------------------------------------------- */

enum { RESOURCE_OF_MULTIPROCESSORS = 1, GREEN_DEFAULT_STREAM = 1, IGNORE_COSCHEDULING = 1 };

#define CALL(name, parameters, ...)                                                                \
    do {                                                                                           \
        int(*function) parameters; /* NOLINT(bugprone-macro-parentheses) */                        \
        *(void **)&function = driver_function(#name);                                              \
        require(function(__VA_ARGS__) == 0);                                                       \
    } while (0)

/* Has the fewest multiprocessors that the GPU gives out. */
static void *create_green_context(int device, unsigned split_flags)
{
    uint64_t whole[64] = {0}, part[64] = {0}; /* more room than a CUdevResource takes */
    unsigned parts = 1;
    void *description, *green;
    CALL(cuDeviceGetDevResource, (int, void *, int), device, whole, RESOURCE_OF_MULTIPROCESSORS);
    CALL(cuDevSmResourceSplitByCount, (void *, unsigned *, void *, void *, unsigned, unsigned),
         part, &parts, whole, NULL, split_flags, 2);
    CALL(cuDevResourceGenerateDesc, (void **, void *, unsigned), &description, part, 1);
    CALL(cuGreenCtxCreate, (void **, void *, int, unsigned), &green, description, device,
         GREEN_DEFAULT_STREAM);
    return green;
}

static void check_on(nf_stream *stream, test_case c)
{
    trial *t = trial_open(&c);
    t->stream = stream;
    trial_run(t);
    trial_close(t);
}

/* Multiprocessors that are not scheduled together have no room for a large cluster. */
static void green_contexts_run_every_kind_of_launch(const void *split_flags)
{
    void *green = create_green_context(open_driver(), *(const unsigned *)split_flags), *context,
         *native;
    CALL(cuCtxFromGreenCtx, (void **, void *), &context, green);
    CALL(cuGreenCtxStreamCreate, (void **, void *, unsigned, int), &native, green,
         STREAM_NON_BLOCKING, 0);
    for (int is_current = 0; is_current < 2; is_current++) {
        nf_stream *stream;
        require(driver.cuCtxSetCurrent(is_current ? context : NULL) == 0);
        assert_ok(nf_stream_wrap(target.context, is_current ? NULL : native, &stream));
        check_on(stream, in_a_cluster);
        check_on(stream, in_a_pipe);
        check_on(stream, across_the_grid);
        check_on(stream, product);
        test_case backward = in_a_cluster;
        backward.backward = true;
        check_on(stream, backward);
        nf_stream_destroy(stream);
    }
    require(driver.cuCtxSetCurrent(NULL) == 0 && driver.cuStreamDestroy(native) == 0);
    CALL(cuGreenCtxDestroy, (void *), green);
}

/* A kernel that waits ---------------------------------------------------------------------------
 * It stands for a receive: it holds a multiprocessor until a word is set. After `patience`
 * nanoseconds it gives up, and sets the next word to 1.0f. */

static const char waiter_source[] =
    ".version 6.3\n.target sm_75\n.address_size 64\n"
    ".visible .entry waiter(.param .u64 words, .param .u64 patience) {\n"
    ".reg .u64 at, end, now; .reg .u32 word; .reg .pred p;\n"
    "ld.param.u64 at, [words]; ld.param.u64 end, [patience];\n"
    "mov.u64 now, %globaltimer; add.u64 end, end, now;\n"
    "again: ld.volatile.global.u32 word, [at]; setp.ne.u32 p, word, 0; @p ret;\n"
    "mov.u64 now, %globaltimer; setp.lt.u64 p, now, end; @p bra again;\n"
    "st.global.u32 [at+4], 0x3f800000; ret; }";

typedef struct waiter {
    void *module;
    nf_tensor words;
} waiter;

static waiter start_waiter(void *native, uint64_t patience)
{
    waiter w;
    void *function;
    static float zeros[2];
    assert_ok(nf_tensor_import(target.stream, zeros, NF_F32, 1, (int64_t[]){2}, &w.words));
    require(driver.cuModuleLoadData(&w.module, waiter_source) == 0);
    require(driver.cuModuleGetFunction(&function, w.module, "waiter") == 0);
    require(driver.cuLaunchKernel(function, 1, 1, 1, 1024, 1, 1, 32 << 10, native,
                                  (void *[]){&w.words.data, &patience}, NULL) == 0);
    return w;
}

/* Gives whether the stream sees that it gave up. */
static bool end_waiter(nf_stream *stream, waiter w)
{
    float words[2];
    assert_ok(nf_download(stream, &w.words, words, sizeof words));
    require(driver.cuModuleUnload(w.module) == 0);
    assert_ok(nf_tensor_free(target.context, &w.words));
    return words[1] != 0;
}

static void work_follows_the_current_green_contexts(void)
{
    void *green = create_green_context(open_driver(), 0), *context;
    CALL(cuCtxFromGreenCtx, (void **, void *), &context, green);
    nf_stream *streams[] = {target.stream, NULL};
    assert_ok(nf_stream_wrap(target.context, NULL, &streams[1]));
    require(driver.cuCtxSetCurrent(context) == 0);
    for (size_t i = 0; i < COUNT(streams); i++)
        require(end_waiter(streams[i], start_waiter(NULL, 100000000)));
    require(driver.cuCtxSetCurrent(NULL) == 0);
    nf_stream_destroy(streams[1]);
    CALL(cuGreenCtxDestroy, (void *), green);
}

static void a_kernel_may_wait_for_our_result(const void *c)
{
    side_stream ours = open_side_stream(target.context), theirs = open_side_stream(target.context);
    trial *t = trial_open(c);
    t->stream = ours.wrapped;
    require(trial_run(t));
    const uint64_t alone = trial_digest(t);
    require(trial_load(t));
    const waiter w = start_waiter(theirs.native, UINT64_C(10000000000));
    assert_ok(trial_call(t, NULL));
    require(driver.cuMemsetD32Async(w.words.data, 1, 1, ours.native) == 0);
    require(!end_waiter(theirs.wrapped, w));
    require(trial_check(t) && trial_digest(t) == alone);
    trial_close(t);
    close_side_stream(theirs);
    close_side_stream(ours);
}

/* Graphs --------------------------------------------------------------------------------------- */

/* Opens a context, loads kernels, and outgrows its scratch. Gives the context. */
static void *use_a_new_context(void *unused)
{
    nf_context *context;
    if (nf_context_create(&target.options, &context) != NF_OK) {
        report_failure("creating a context: %s", nf_last_error());
        return unused;
    }
    const test_case growing[] = {
        {.x = {SHAPE(8, 4096)}, CHAIN(LAYER_NORM(LAST), OP(AMAX, OVER(LAST)))},
        {.x = {SHAPE(64, 4096)}, CHAIN(LAYER_NORM(LAST), OP(AMAX, OVER(LAST)))},
        {.x = {SHAPE(260, 328)}, .dtype = NF_BF16, CHAIN(LINEAR(264))}};
    for (size_t i = 0; i < COUNT(growing); i++) {
        trial *t = trial_plan(&growing[i]);
        t->context = context;
        t->stream = nf_default_stream(context);
        trial_fill(t);
        trial_predict(t);
        if (trial_load(t))
            trial_run(t);
        trial_close(t);
    }
    return context;
}

static void scratch_grows_while_another_thread_captures(void)
{
    side_stream side = open_side_stream(target.context);
    pthread_t thread;
    void *graph, *context;
    require(driver.cuStreamBeginCapture(side.native, CAPTURE_MODE_GLOBAL) == 0);
    require(pthread_create(&thread, NULL, use_a_new_context, NULL) == 0);
    pthread_join(thread, &context);
    require(driver.cuStreamEndCapture(side.native, &graph) == 0 &&
            driver.cuGraphDestroy(graph) == 0);
    nf_context_destroy(context);
    close_side_stream(side);
}

typedef struct replay {
    side_stream side;
    trial *t;
    nf_tensor scratch;
    void *graph, *instance;
} replay;

static replay capture_from(side_stream source, const test_case *c, bool has_own_scratch)
{
    replay r = {.side = open_side_stream(target.context), .t = trial_open(c)};
    size_t bytes;
    r.t->stream = source.wrapped;
    assert_ok(trial_prepare(r.t));
    assert_ok(trial_scratch_size(r.t, &bytes));
    assert_ok(nf_tensor_alloc(target.context, NF_F32, 1, (int64_t[]){(int64_t)bytes / 4 + 1},
                              &r.scratch));
    const nf_run_options options = {.size = sizeof options, .scratch = &r.scratch};
    assert_ok(capture(source, r.t, has_own_scratch ? &options : NULL, &r.graph));
    require(driver.cuGraphInstantiateWithFlags(&r.instance, r.graph, 0) == 0);
    r.t->stream = r.side.wrapped;
    return r;
}

/* Where the two share scratch their values may be wrong, but they end, and are right again alone.
 */
static void replay_two_at_once(const test_case *c, bool has_own_scratch)
{
    side_stream source = open_side_stream(target.context);
    replay both[] = {capture_from(source, c, has_own_scratch),
                     capture_from(source, c, has_own_scratch)};
    for (int i = 0; i < 16; i++)
        require(driver.cuGraphLaunch(both[i % 2].instance, both[i % 2].side.native) == 0);
    for (int i = 0; i < 2; i++)
        assert_ok(nf_stream_wait(both[i].side.wrapped));
    for (replay *r = both; r < both + 2; r++) {
        if (!has_own_scratch)
            require(driver.cuGraphLaunch(r->instance, r->side.native) == 0);
        trial_check(r->t);
        trial_close(r->t);
        require(driver.cuGraphExecDestroy(r->instance) == 0 &&
                driver.cuGraphDestroy(r->graph) == 0);
        assert_ok(nf_tensor_free(target.context, &r->scratch));
        close_side_stream(r->side);
    }
    close_side_stream(source);
}

static void graphs_of_one_stream_replay_at_once(const void *row)
{
    test_case c = *(const test_case *)row;
    c.y.name = 0; /* not in place, so that every replay has the same result */
    replay_two_at_once(&c, true);
    replay_two_at_once(&c, false);
}

void add_cuda_sharing_tests(void)
{
    static const unsigned splits[] = {0, IGNORE_COSCHEDULING};
    if (target.device.backend != NF_BACKEND_CUDA)
        return;
    add_row_test("green_contexts_run_every_kind_of_launch", "together",
                 green_contexts_run_every_kind_of_launch, &splits[0], FULL_RUN);
    add_row_test("green_contexts_run_every_kind_of_launch", "apart",
                 green_contexts_run_every_kind_of_launch, &splits[1], FULL_RUN);
    ADD_TEST(work_follows_the_current_green_contexts, FULL_RUN);
    ADD_TEST(scratch_grows_while_another_thread_captures, FULL_RUN);
    for (int is_grid = 0; is_grid < 2; is_grid++) {
        const char *name = is_grid ? "grid" : "pipe";
        const test_case *c = is_grid ? &across_the_grid : &in_a_pipe;
        add_row_test("a_kernel_may_wait_for_our_result", name, a_kernel_may_wait_for_our_result, c,
                     FULL_RUN);
        add_row_test("graphs_of_one_stream_replay_at_once", name,
                     graphs_of_one_stream_replay_at_once, c, FULL_RUN);
    }
}
