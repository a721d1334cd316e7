/* What a program that also uses CUDA itself relies on: graphs, its current context, its memory.
 * And the built-in backward kernels and their teams, which are shaped for NVIDIA's GPUs. */
#include "harness/cuda_driver.h"
#include "harness/geometry.h"
#include "harness/routes.h"

#include <pthread.h>

static const test_case needs_scratch = {.x = {SHAPE(64, 4096)},
                                        CHAIN(LAYER_NORM(LAST), OP(AMAX, OVER(AXIS(0))))};

/* x holds NaN during the capture, and the stream's scratch is outgrown before the replay. */
static void check_replay(nf_context *context, const test_case *c)
{
    side_stream side = open_side_stream(context);
    trial *t = trial_plan(c), *larger = trial_plan(&needs_scratch);
    t->context = larger->context = context;
    t->stream = larger->stream = side.wrapped;
    trial_fill(t);
    trial_predict(t);
    require(trial_load(t));
    assert_ok(nf_run(t->stream, &t->x->view, (nf_step[]){nf_add_scalar(NAN)}, 1, &t->x->view));
    assert_ok(trial_prepare(t));
    void *graph, *instance;
    assert_ok(capture(side, t, NULL, &graph));
    require(driver.cuGraphInstantiateWithFlags(&instance, graph, 0) == 0);
    trial_fill(larger);
    require(trial_load(larger));
    assert_ok(nf_run(RUN_ARGUMENTS(larger)));

    require(trial_load(t) && trial_run(t));
    uint64_t direct = trial_digest(t);
    for (int replay = 0; replay < 2; replay++) {
        require(trial_load(t) && driver.cuGraphLaunch(instance, side.native) == 0);
        if (trial_check(t) && trial_digest(t) != direct)
            trial_report(t, "the replay's bits are not the direct call's");
    }
    require(driver.cuGraphExecDestroy(instance) == 0 && driver.cuGraphDestroy(graph) == 0);
    trial_close(larger);
    trial_close(t);
    close_side_stream(side);
}

static void graph_replays_as_a_direct_call(const void *geometry)
{
    lengths both = short_and_long(geometry, NF_F32);
    for (int i = 0; i < both.count; i++) {
        draft d;
        draft_geometry(&d, geometry, both.at[i], NF_F32);
        check_replay(target.context, &d.c);
    }
}

static void graph_replays_several_passes(void)
{
    test_case c = needs_scratch;
    c.x.shape.size[0] = 3;
    check_replay(target.context, &c);
    c.backward = true;
    check_replay(target.context, &c);
}

static void graph_replays_pipes(void)
{
    check_replay(target.context, &(test_case){.x = {SHAPE(2, 3, 1100000)}, CHAIN(GROUP_NORM(3))});
    check_replay(target.context, &(test_case){.x = {SHAPE(3, 2200000)}, CHAIN(LAYER_NORM(LAST))});
}

/* In a new context, so that nf_prepare is the first to need the library and the kernels. */
static void graph_replays_products(void)
{
    const test_case products[] = {
        {.x = {SHAPE(260, 328)}, CHAIN(LINEAR(288), GROUP_NORM(9))},
        {.x = {SHAPE(260, 328)}, .dtype = NF_BF16, CHAIN(LINEAR(264), OP(GELU))},
        {.x = {SHAPE(260, 328)}, CHAIN(LINEAR(264, .step.tf32 = true))},
        {.x = {SHAPE(3, 328)}, CHAIN(LINEAR(51))},
        {.x = {SHAPE(260, 328)}, CHAIN(LINEAR(288), GROUP_NORM(9)), .backward = true},
        {.x = {SHAPE(2, 64, 14, 30)}, CHAIN(CONV(128, 3, 3), OP(RELU))},
        {.x = {SHAPE(2, 5, 7, 9)}, CHAIN(CONV(11, 3, 3), OP(MEAN, OVER(AXIS(2) | LAST)))},
    };
    for (int route = 0; route_context(route); route++) {
        nf_context_options options = target.options;
        options.blas = route ? "builtin" : NULL;
        nf_context *context;
        assert_ok(nf_context_create(&options, &context));
        for (size_t i = 0; i < COUNT(products); i++)
            check_replay(context, &products[i]);
        nf_context_destroy(context);
    }
}

static void scratch_does_not_grow_during_a_capture(void)
{
    side_stream side = open_side_stream(target.context);
    trial *t = trial_open(&needs_scratch);
    t->stream = side.wrapped;
    void *graph;
    expect_invalid(capture(side, t, NULL, &graph), "capture");
    require(driver.cuGraphDestroy(graph) == 0);
    trial_check_untouched(t);
    trial_run(t);
    trial_close(t);
    close_side_stream(side);
}

/* Goes through creation, allocation, transfers, a run and destruction. */
static void *use_the_library_expecting(void *current)
{
    nf_context *context;
    if (nf_context_create(&target.options, &context) != NF_OK)
        report_failure("creating a context: %s", nf_last_error());
    check_case(&needs_scratch);
    nf_context_destroy(context);
    void *after;
    if (driver.cuCtxGetCurrent(&after) != 0 || after != current)
        report_failure("the current CUDA context has changed");
    return NULL;
}

static void callers_current_context_is_left_alone(void)
{
    int device = open_driver();
    void *own;
    require(driver.cuCtxCreate(&own, 0, device) == 0);
    use_the_library_expecting(own);
    require(driver.cuCtxDestroy(own) == 0);
}

static void thread_needs_no_current_context(void)
{
    open_driver();
    pthread_t thread;
    require(pthread_create(&thread, NULL, use_the_library_expecting, NULL) == 0);
    pthread_join(thread, NULL);
}

static void null_wraps_the_default_stream(void)
{
    trial *t = trial_open(&needs_scratch);
    assert_ok(nf_stream_wrap(target.context, NULL, &t->stream));
    trial_run(t);
    nf_stream_destroy(t->stream);
    trial_close(t);
}

static void mislabelled_memory_is_refused(void)
{
    trial *t = trial_open(&needs_scratch);
    nf_tensor *x = &t->x->view, intact = *x;
    x->data = t->x->image;
    expect_invalid(nf_run(RUN_ARGUMENTS(t)), "is not CUDA");
    *x = intact;
    x->device++;
    expect_invalid(nf_run(RUN_ARGUMENTS(t)), "device");
    *x = intact;
    trial_check_untouched(t);
    trial_run(t);
    trial_close(t);
}

/* Backward ------------------------------------------------------------------------------------- */

/* Each is named for its last walk's kernel, which is built in for one dtype or for all. */
/* clang-format off */
static const test_case built_in_layers[] = {
    {"layer_norm", .x = {SHAPE(9, 136)}, CHAIN(LAYER_NORM(LAST, SAVE_STATS))},
    {"add_layer_norm", NF_BF16, .x = {SHAPE(9, 136)}, CHAIN(WITH(ADD, FULL), LAYER_NORM(LAST, SAVE_STATS))},
    {"rms_norm", .x = {SHAPE(9, 136)}, CHAIN(RMS_NORM(LAST, SAVE_STATS))},
    {"softmax", .x = {SHAPE(9, 136)}, CHAIN(OP(SOFTMAX, OVER(LAST)))},
    {"swiglu", .x = {SHAPE(9, 136)}, CHAIN(OP(SILU), WITH(MUL, FULL))},
    {"apply_norm_silu", NF_BF16, .x = {SHAPE(1, 4, 4104)}, CHAIN(GROUP_NORM(2), OP(SILU))},
    {"apply_norm_relu", NF_BF16, .x = {SHAPE(2, 2, 4104)}, CHAIN(TRAINING_NORM(), OP(RELU))},
    {"apply_columns_silu", NF_BF16, .x = {SHAPE(2, 40, 70), CHANNELS_LAST}, CHAIN(GROUP_NORM(4), OP(SILU))},
    {"apply_columns_relu", NF_BF16, .x = {SHAPE(2, 16, 70), CHANNELS_LAST}, CHAIN(TRAINING_NORM(), OP(RELU))},
};
/* clang-format on */

/* Runs the case, which must or must not use the built-in kernel of its name. */
static uint64_t digest_of_run(const test_case *c, bool is_built_in)
{
    char text[EXPLAIN_TEXT], symbol[64];
    const char *dtype = c->dtype == NF_F32 ? "f32" : c->dtype == NF_F16 ? "f16" : "bf16";
    snprintf(symbol, sizeof symbol, "nf_back_%s_%s", c->name, dtype);
    trial *t = trial_open(c);
    assert_ok(trial_explain(t, text, sizeof text));
    if ((strstr(text, symbol) != NULL) != is_built_in)
        trial_report(t,
                     is_built_in ? "its built-in kernel is not used" : "a built-in kernel is used");
    const uint64_t digest = trial_run(t) ? trial_digest(t) : 0;
    trial_close(t);
    return digest;
}

/* A misaligned x goes to the interpreter. */
static void built_in_backward_kernels_give_the_interpreters_bits(void)
{
    for (size_t i = 0; i < COUNT(built_in_layers) * COUNT(all_dtypes); i++) {
        test_case c = built_in_layers[i / COUNT(all_dtypes)];
        if (c.dtype && c.dtype != all_dtypes[i % COUNT(all_dtypes)])
            continue;
        c.dtype = all_dtypes[i % COUNT(all_dtypes)];
        c.backward = true;
        const uint64_t built_in = digest_of_run(&c, true);
        c.x.layout.shift = 1;
        if (digest_of_run(&c, false) != built_in)
            report_failure("layer %zu has other bits when interpreted", i / COUNT(all_dtypes));
    }
}

/* A team is whole squads of 16 or 32 lanes, and each thread holds 16 values of a row. */
static void backward_teams_of_every_width_are_right(void)
{
    for (int64_t team = 16; team <= 512; team += team < 128 ? 16 : 32) {
        test_case c = {.x = {SHAPE(13, 16 * team - 8)}, CHAIN(LAYER_NORM(LAST)), .backward = true};
        check_case(&c);
    }
}

void add_cuda_tests(void)
{
    if (target.device.backend != NF_BACKEND_CUDA)
        return;
    ADD_GEOMETRY_TEST(graph_replays_as_a_direct_call, takes_any_statistic, FULL_RUN);
    ADD_BACKWARD_TEST(graph_replays_as_a_direct_call, takes_any_statistic, FULL_RUN);
    ADD_TEST(graph_replays_several_passes, QUICK);
    ADD_TEST(graph_replays_pipes, FULL_RUN);
    ADD_TEST(graph_replays_products, FULL_RUN);
    ADD_TEST(scratch_does_not_grow_during_a_capture, FULL_RUN);
    ADD_TEST(callers_current_context_is_left_alone, FULL_RUN);
    ADD_TEST(thread_needs_no_current_context, FULL_RUN);
    ADD_TEST(null_wraps_the_default_stream, FULL_RUN);
    ADD_TEST(mislabelled_memory_is_refused, FULL_RUN);
    ADD_TEST(built_in_backward_kernels_give_the_interpreters_bits, QUICK);
    ADD_TEST(backward_teams_of_every_width_are_right, QUICK);
}
