/* Scratch, and the calls that ask about a run without making it. */
#include "harness/geometry.h"

static const test_case two_passes = {
    .x = {SHAPE(3, 1000)}, CHAIN(RMS_NORM(LAST), OP(SOFTMAX, OVER(AXIS(0)))), .passes = 2};

static const test_case backward_passes = {
    .x = {SHAPE(3, 1000)},
    CHAIN(LAYER_NORM(LAST), LINEAR(20), GATE(SILU, -1, FIRST), OP(SOFTMAX, OVER(AXIS(0)))),
    .backward = true};

static void expect_little_scratch(const test_case *c, const nf_tensor *pool)
{
    trial *t = trial_plan(c);
    trial_place(t, pool);
    size_t bytes;
    char text[16];
    assert_ok(nf_scratch_size(RUN_ARGUMENTS(t), &bytes));
    assert_ok(nf_explain(RUN_ARGUMENTS(t), text, sizeof text, NULL));
    if (strncmp(text, "1 pass ", 7) != 0)
        trial_report(t, "a single statistic takes several passes");
    if (bytes >= nf_tensor_bytes(&t->x->view) / 100 + (1 << 20))
        trial_report(t, "scratch is not under 1% of x plus 1 MiB");
    trial_close(t);
}

/* A group of three strided axes is copied first, which makes it more than one pass. */
static bool collapses(const test_case *geometry)
{
    return is_one_norm(geometry) && strcmp(geometry->name, "scattered") != 0;
}

static void one_pass_needs_little_scratch(const void *row)
{
    const test_case *geometry = row;
    enum { ELEMENTS = 1 << 25 };
    nf_tensor pool;
    assert_ok(nf_tensor_alloc(target.context, NF_BF16, 1, (int64_t[]){7 * ELEMENTS}, &pool));
    int64_t longest = length_for(geometry, ELEMENTS);
    for (int64_t length = longest; length >= 8; length /= 2) {
        /* Each other axis in turn makes up the size. */
        for (int axis = 0; axis < geometry->x.shape.rank; axis++) {
            if (geometry->x.shape.size[axis] == ANY_LENGTH)
                continue;
            draft d;
            draft_geometry(&d, geometry, length, NF_BF16);
            d.c.x.shape.size[axis] *= longest / length;
            d.c.x.name = d.c.y.name = 'x';
            expect_little_scratch(&d.c, &pool);
        }
    }
    assert_ok(nf_tensor_free(target.context, &pool));
}

/* The scratch has exactly the size that was asked for, holds NaN, and lies between guards. */
static void check_with_own_scratch(const test_case *c)
{
    trial *t = trial_open(c);
    size_t bytes;
    assert_ok(trial_scratch_size(t, &bytes));
    test_case room = {.x = {SHAPE((int64_t)(bytes + 1) / 2), .data = NUMBERS(NAN)},
                      .dtype = NF_BF16};
    trial *holder = trial_open(&room);
    buffer *scratch = holder->x;
    nf_run_options options = {.size = sizeof options, .scratch = &scratch->view};
    assert_ok(trial_call(t, &options));
    trial_check(t);
    assert_ok(nf_upload(t->stream, &scratch->view, (char *)scratch->image + scratch->view.offset,
                        nf_tensor_bytes(&scratch->view)));
    trial_check_untouched(holder);
    trial_close(holder);
    trial_close(t);
}

static void callers_scratch_needs_no_initialization(const void *geometry)
{
    draft d;
    draft_geometry(&d, geometry, short_and_long(geometry, NF_F32).at[1], NF_F32);
    check_with_own_scratch(&d.c);
}

static void callers_scratch_carries_values_between_passes(const void *c)
{
    check_with_own_scratch(c);
}

static void unfit_scratch_is_refused(const void *c)
{
    trial *t = trial_open(c);
    size_t bytes;
    assert_ok(trial_scratch_size(t, &bytes));
    int64_t floats = (int64_t)(bytes + 3) / 4;
    nf_tensor room, scratch;
    assert_ok(nf_tensor_alloc(t->context, NF_F32, 1, (int64_t[]){floats + 1}, &room));
    nf_run_options options = {.size = sizeof options, .scratch = &scratch};
    assert_ok(nf_tensor_slice(&room, 0, 0, floats - 1, &scratch));
    expect_invalid(trial_call(t, &options), "scratch has");
    assert_ok(nf_tensor_slice(&room, 0, 1, floats, &scratch));
    expect_invalid(trial_call(t, &options), "aligned");
    scratch = t->x->view;
    expect_invalid(trial_call(t, &options), "scratch");
    trial_check_untouched(t);
    assert_ok(nf_tensor_free(t->context, &room));
    trial_close(t);
}

static void queries_and_prepare_run_nothing(const void *c)
{
    trial *t = trial_open(c);
    size_t bytes;
    assert_ok(nf_stream_create(t->context, NULL, &t->stream));
    assert_ok(trial_prepare(t));
    assert_ok(trial_scratch_size(t, &bytes));
    assert_ok(trial_explain(t, NULL, 0));
    trial_check_untouched(t);
    trial_run(t);
    nf_stream_destroy(t->stream);
    trial_close(t);
}

static void scratch_grows_under_queued_work(void)
{
    nf_stream *stream;
    assert_ok(nf_stream_create(target.context, NULL, &stream));
    test_case sized[4];
    trial *trials[COUNT(sized)];
    for (size_t i = 0; i < COUNT(sized); i++) {
        sized[i] = two_passes;
        sized[i].x.shape.size[1] = INT64_C(100) << (3 * i);
        trials[i] = trial_open(&sized[i]);
        trials[i]->stream = stream;
    }
    for (size_t i = 0; i < COUNT(sized); i++)
        assert_ok(nf_run(RUN_ARGUMENTS(trials[i])));
    for (size_t i = 0; i < COUNT(sized); i++) {
        trial_check(trials[i]);
        trial_close(trials[i]);
    }
    nf_stream_destroy(stream);
}

static void explain_truncates_like_snprintf(void)
{
    trial *t = trial_open(&two_passes);
    char whole[EXPLAIN_TEXT], part[] = "############";
    size_t length, length_again;
    assert_ok(nf_explain(RUN_ARGUMENTS(t), whole, sizeof whole, &length));
    assert_int_equal(length, strlen(whole));
    assert_ok(nf_explain(RUN_ARGUMENTS(t), part, 9, &length_again));
    assert_int_equal(length_again, length);
    assert_memory_equal(part, "2 passes\0###", sizeof part);
    assert_ok(nf_explain(RUN_ARGUMENTS(t), NULL, 0, &length_again));
    assert_int_equal(length_again, length);
    trial_close(t);
}

static void output_shape_needs_no_memory(void)
{
    const nf_tensor x = {.dtype = NF_F32, .rank = 4, .shape = {2, 6, 4, 5}};
    const nf_tensor operand = {.dtype = NF_F16, .rank = 5, .shape = {7, 1, 1, 1, 1}};
    const struct {
        nf_step step;
        ref_shape want;
    } rows[] = {
        {nf_sum(nf_axis(-3), false), SIZES(2, 4, 5)},
        {nf_mean(nf_axis_range(2, -1), true), SIZES(2, 6, 1, 1)},
        {nf_amin(nf_axis_list(2, (int[]){-1, 0}), false), SIZES(6, 4)},
        {nf_amax(nf_all_axes(), false), {0}},
        {nf_glu(1), SIZES(2, 3, 4, 5)},
        {nf_add(&operand), SIZES(7, 2, 6, 4, 5)},
        {nf_compute_stats(nf_group_norm(3, NULL, NULL, 0)), SIZES(2, 3, 4)},
    };
    ref_shape got;
    for (size_t i = 0; i < COUNT(rows); i++) {
        assert_ok(nf_output_shape(&x, &rows[i].step, 1, &got.rank, got.size));
        assert_int_equal(got.rank, rows[i].want.rank);
        assert_memory_equal(got.size, rows[i].want.size, (size_t)got.rank * sizeof(int64_t));
    }
    expect_invalid(nf_output_shape(&x, (nf_step[]){nf_glu(3)}, 1, &got.rank, got.size), "even");
}

/* Its side chains pass their results on through scratch. */
static void a_loss_keeps_to_the_callers_scratch(void)
{
    for (int backward = 0; backward < 2; backward++) {
        const test_case c = {
            .x = {SHAPE(3, 6, 9000)},
            .backward = backward,
            CHAIN(OP(MAX, OVER(AXIS(1))), LOSS(-1, MEAN, -100, .operand = {FULL}, .step.a = 0.1f))};
        check_with_own_scratch(&c);
        queries_and_prepare_run_nothing(&c);
    }
}

void add_queries_tests(void)
{
    ADD_GEOMETRY_TEST(one_pass_needs_little_scratch, collapses, FULL_RUN);
    ADD_GEOMETRY_TEST(callers_scratch_needs_no_initialization, NULL, FULL_RUN);
    ADD_BACKWARD_TEST(callers_scratch_needs_no_initialization, NULL, FULL_RUN);
    for (int backward = 0; backward < 2; backward++) {
        const test_case *c = backward ? &backward_passes : &two_passes;
        ADD_CASE_TEST(callers_scratch_carries_values_between_passes, c, QUICK);
        ADD_CASE_TEST(unfit_scratch_is_refused, c, QUICK);
        ADD_CASE_TEST(queries_and_prepare_run_nothing, c, QUICK);
    }
    ADD_TEST(a_loss_keeps_to_the_callers_scratch, QUICK);
    ADD_TEST(scratch_grows_under_queued_work, QUICK);
    ADD_TEST(explain_truncates_like_snprintf, QUICK);
    ADD_TEST(output_shape_needs_no_memory, QUICK);
}
