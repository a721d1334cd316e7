/* Which passes a chain becomes. */
#include "recorder.h"

#include <string.h>

static void expect_one_pass(const nf_tensor *x, nf_step step, const nf_tensor *y,
                            const char *geometry, const int64_t size[NF_PASS_AXES])
{
    assert_int_equal(record(x, &step, 1, y), NF_OK);
    assert_int_equal(recorder.runs, 1);
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        assert_int_equal(recorder.passes[0].size[axis], size[axis]);

    char text[512];
    assert_int_equal(nf_explain(recorder.stream, x, &step, 1, y, text, sizeof text, NULL), NF_OK);
    const char *named = strstr(text, "pass 1: ");
    assert_non_null(named);
    assert_memory_equal(named + strlen("pass 1: "), geometry, strlen(geometry));
    assert_non_null(strstr(text, "scratch: 0 bytes"));
}

static void each_layer_gets_its_geometry(void **state)
{
    (void)state;
    const nf_tensor nchw = row_major(SIZES(4, 32, 10, 12));
    const nf_tensor nhwc = channels_last(4, 32, 10, 12);
    const nf_tensor w = row_major(SIZES(32));
    const nf_step group = nf_group_norm(8, &w, &w, 0);
    const nf_step batch = nf_batch_norm_training(NULL, NULL, &w, &w, 0, 0);
    const nf_step last = nf_layer_norm(nf_axis_range(2, -1), NULL, NULL, 0);
    const nf_step over_c = nf_layer_norm(nf_axis(1), &w, &w, 0);

    expect_one_pass(&nchw, nf_relu(), &nchw, "pointwise", (int64_t[]){1, 1, 1, 1, 15360});
    expect_one_pass(&nchw, last, &nchw, "rows", (int64_t[]){1, 1, 128, 1, 120});
    expect_one_pass(&nchw, group, &nchw, "rows", (int64_t[]){1, 4, 8, 4, 120});
    expect_one_pass(&nchw, batch, &nchw, "segments", (int64_t[]){1, 1, 32, 4, 120});
    expect_one_pass(&nchw, over_c, &nchw, "columns", (int64_t[]){1, 4, 120, 32, 1});
    expect_one_pass(&nhwc, last, &nhwc, "columns", (int64_t[]){1, 4, 32, 120, 1});
    expect_one_pass(&nhwc, group, &nhwc, "grouped columns", (int64_t[]){1, 4, 8, 120, 4});
    expect_one_pass(&nhwc, batch, &nhwc, "columns", (int64_t[]){1, 1, 32, 480, 1});
    expect_one_pass(&nhwc, over_c, &nhwc, "rows", (int64_t[]){1, 1, 480, 1, 32});
}

static void slices_and_gates_stay_in_one_pass(void **state)
{
    (void)state;
    const nf_tensor qkv = row_major(SIZES(2, 50, 3, 8, 64));
    nf_tensor q;
    assert_int_equal(nf_tensor_slice(&qkv, 2, 0, 1, &q), NF_OK);
    expect_one_pass(&q, nf_rms_norm(nf_axis(-1), NULL, 0), &q, "rows",
                    (int64_t[]){1, 100, 8, 1, 64});

    const nf_tensor halved = row_major(SIZES(2, 50, 3, 8, 32));
    expect_one_pass(&qkv, nf_swiglu(-1), &halved, "pointwise", (int64_t[]){1, 1, 1, 2400, 32});
}

/* Axes in any order in memory, the batch too, and some of them cut short. */
static nf_tensor draw_view(int rank, const int64_t *shape)
{
    int order[NF_MAX_RANK] = {0};
    for (int axis = 0; axis < rank; axis++) {
        const int other = draw(2) ? axis : draw(axis + 1);
        order[axis] = order[other];
        order[other] = axis;
    }
    int64_t stored[NF_MAX_RANK] = {0};
    for (int axis = 0; axis < rank; axis++)
        stored[order[axis]] = shape[axis] + (draw(4) == 0);

    nf_tensor view = row_major(rank, stored);
    assert_int_equal(nf_tensor_permute(&view, order, &view), NF_OK);
    memcpy(view.shape, shape, (size_t)rank * sizeof *shape);
    return view;
}

static nf_step draw_statistic(int rank, const nf_tensor *weight)
{
    if (draw(3) == 0)
        return nf_group_norm(1 + draw(2), weight, NULL, 0);
    int axes[NF_MAX_RANK];
    int count = 0;
    for (int axis = 1; axis < rank; axis++) {
        if (draw(2))
            axes[count++] = axis;
    }
    return nf_softmax(nf_axis_list(count, axes));
}

/* What a back end may choose its algorithm by, for each statistic of the latest call. */
typedef struct choices {
    int64_t of[2][5];
} choices;

static choices recorded_choices(const nf_step *steps, const nf_tensor *x, const nf_tensor *y)
{
    choices found = {0};
    assert_int_equal(record(x, steps, 2, y), NF_OK);
    assert_in_range(recorder.runs, 1, MAX_RECORDED);
    for (int i = 0; i < recorder.runs; i++) {
        const nf_pass *pass = &recorder.passes[i];
        const int64_t column = pass->geometry == NF_GEOMETRY_COLUMNS ? pass->size[NF_K2] : 0;
        const int64_t choice[] = {pass->geometry, column, pass->size[NF_R0], pass->size[NF_R1],
                                  pass->inner_count};
        if (pass->statistic != NF_STAT_NONE)
            memcpy(found.of[pass->eps != 0], choice, sizeof choice);
    }
    return found;
}

static void geometry_is_the_same_in_any_batch(void **state)
{
    (void)state;
    for (int trial = 0; trial < 20000; trial++) {
        const int rank = 2 + draw(4);
        int64_t shape[NF_MAX_RANK] = {256, 2 + 2 * draw(3)};
        for (int axis = 2; axis < rank; axis++)
            shape[axis] = 1 + draw(4);
        nf_tensor x = draw_view(rank, shape);
        nf_tensor y = draw_view(rank, shape);
        const nf_tensor weight = row_major(1, &shape[1]);
        const nf_step steps[] = {draw_statistic(rank, &weight),
                                 nf_l2_normalize(nf_axis(1 + draw(rank - 1)), 1)};

        const choices in_batch = recorded_choices(steps, &x, &y);
        x.shape[0] = y.shape[0] = 1;
        const choices alone = recorded_choices(steps, &x, &y);
        assert_memory_equal(&alone, &in_batch, sizeof alone);
    }
}

static void channels_last_stays_so_between_passes(void **state)
{
    (void)state;
    const nf_tensor x = channels_last(2, 32, 2, 3); /* groups too small to be unfolded */
    const nf_step norm = nf_group_norm(8, NULL, NULL, 0);
    const nf_step steps[] = {norm, norm, norm, norm};
    assert_int_equal(record(&x, steps, COUNT(steps), &x), NF_OK);
    assert_int_equal(recorder.runs, 4);
    for (int i = 0; i < recorder.runs; i++)
        assert_int_equal(recorder.passes[i].geometry, NF_GEOMETRY_COLUMNS);

    size_t bytes;
    assert_int_equal(nf_scratch_size(recorder.stream, &x, steps, COUNT(steps), &x, &bytes), NF_OK);
    assert_int_equal(bytes, nf_tensor_bytes(&x));
}

static void a_norm_before_another_writes_only_factors(void **state)
{
    (void)state;
    const nf_tensor x = channels_last(2, 32, 64, 64);
    const nf_step steps[] = {nf_group_norm(8, NULL, NULL, 0), nf_group_norm(4, NULL, NULL, 0)};
    assert_int_equal(record(&x, steps, COUNT(steps), &x), NF_OK);
    assert_int_equal(recorder.runs, 3);
    assert_int_equal(recorder.passes[0].geometry, NF_GEOMETRY_COLUMNS);
    assert_int_equal(recorder.passes[2].geometry, NF_GEOMETRY_COLUMNS);

    size_t bytes;
    assert_int_equal(nf_scratch_size(recorder.stream, &x, steps, COUNT(steps), &x, &bytes), NF_OK);
    assert_true(bytes < nf_tensor_bytes(&x) / 100);
}

static void extra_kept_axes_are_looped_over_from_the_smallest(void **state)
{
    (void)state;
    nf_tensor x = row_major(SIZES(9, 9, 9, 9, 9));
    memcpy(x.shape, (int64_t[]){5, 2, 7, 6, 8}, 5 * sizeof *x.shape);
    const nf_step step = nf_softmax(nf_axis(-1));
    assert_int_equal(record(&x, &step, 1, &x), NF_OK);
    assert_int_equal(recorder.runs, 2);
    assert_int_equal(recorder.passes[1].x.offset - recorder.passes[0].x.offset, 9 * 9 * 9 * 4);
}

static void empty_outputs_launch_nothing(void **state)
{
    (void)state;
    const nf_tensor x = row_major(SIZES(1, 8));
    const nf_tensor none = row_major(SIZES(0, 8));
    const nf_step steps[] = {nf_softmax(nf_axis(-1)), nf_add(&none)};
    assert_int_equal(record(&x, steps, COUNT(steps), &none), NF_OK);
    assert_int_equal(recorder.runs, 0);
}

static void empty_batch_still_moves_running_statistics_by_given_records(void **state)
{
    (void)state;
    const nf_tensor x = row_major(SIZES(0, 8, 5));
    const nf_tensor mean = row_major(SIZES(8));
    const nf_tensor var = row_major(SIZES(8));
    const nf_tensor records = row_major(SIZES(8, 4));
    const nf_step step =
        nf_use_stats(nf_batch_norm_training(&mean, &var, NULL, NULL, 0.1f, 0), &records);
    assert_int_equal(record(&x, &step, 1, &x), NF_OK);
    assert_int_equal(recorder.runs, 1);
    assert_int_equal(recorder.passes[0].statistic, NF_STAT_MERGE);
    assert_non_null(recorder.passes[0].running_var.data);
    assert_null(recorder.passes[0].records.data);
}

int test_geometry(void)
{
    const struct CMUnitTest tests[] = {
        RECORDED_TEST(each_layer_gets_its_geometry),
        RECORDED_TEST(slices_and_gates_stay_in_one_pass),
        RECORDED_TEST(geometry_is_the_same_in_any_batch),
        RECORDED_TEST(channels_last_stays_so_between_passes),
        RECORDED_TEST(a_norm_before_another_writes_only_factors),
        RECORDED_TEST(extra_kept_axes_are_looped_over_from_the_smallest),
        RECORDED_TEST(empty_outputs_launch_nothing),
        RECORDED_TEST(empty_batch_still_moves_running_statistics_by_given_records),
    };
    return cmocka_run_group_tests_name("geometry", tests, NULL, NULL);
}
