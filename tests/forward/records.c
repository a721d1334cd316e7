/* Statistics records and running statistics. */
#include "harness/geometry.h"

static void check_records(const test_case *geometry, int64_t length, ref_stats stats)
{
    draft d;
    draft_geometry(&d, geometry, length, all_dtypes[stats % 3]);
    d.steps[0].step.stats = stats;
    if (stats != REF_COMPUTE_STATS)
        d.steps[0].records = (tensor_spec){FULL, .layout.shift = (int)length % 2};
    if (length % 2)
        draft_prepend(&d, (case_step)WITH(MUL, ALONG(LAST)));
    check_case(&d.c);
}

static void short_groups_save_use_and_compute_records(const void *geometry)
{
    for (ref_stats stats = REF_SAVE_STATS; stats <= REF_COMPUTE_STATS; stats++) {
        check_records(geometry, 5, stats);
        check_records(geometry, 72, stats);
    }
}

static void long_groups_use_and_compute_records(const void *geometry)
{
    check_records(geometry, short_and_long(geometry, NF_F32).at[1], REF_COMPUTE_STATS);
    check_records(geometry, length_for(geometry, 100000), REF_USE_STATS);
}

/* Parts of one large mean. Every third is empty, and so is all of the last group. */
static void make_parts(ref_array *parts)
{
    int64_t count = ref_count(&parts->shape) / 4;
    for (int64_t i = 0; i < count; i++) {
        int64_t groups = count / parts->shape.size[0];
        double *record = parts->value + 4 * i;
        record[0] = 1 + floor(100 * fabs(record[0]));
        record[1] = 100 + 0.01 * record[1];
        record[2] *= 1e-6;
        record[3] = 1e-4 * (record[0] - 1) * fabs(record[3]);
        if ((i / groups + i % groups) % 3 == 0 || (groups > 1 && i % groups == groups - 1))
            memset(record, 0, 4 * sizeof *record);
    }
}

static void records_merge_with_empty_parts(void)
{
    static const ref_shape shapes[] = {SIZES(2, 4),       SIZES(1, 5, 4), SIZES(7, 3, 50, 4),
                                       SIZES(3000, 3, 4), SIZES(0, 5, 4), SIZES(3, 0, 4)};
    for (size_t i = 0; i < COUNT(shapes); i++)
        check_case(
            &(test_case){.x = {.shape = shapes[i], .edit = make_parts}, CHAIN(OP(MERGE_STATS))});
}

/* Normalizes the case's image in bands along axis 2, one of them empty, by merged records. */
static void check_tiled(const test_case *c)
{
    static const int64_t edges[] = {0, 1, 12, 12, 31};
    enum { TILES = COUNT(edges) - 1 };
    trial *t = trial_open(c);
    ref_shape shape = ref_norm_shape(&c->steps[0].step, REF_RECORDS, &c->x.shape);
    int64_t parts_shape[NF_MAX_RANK + 1] = {TILES};
    memcpy(parts_shape + 1, shape.size, sizeof shape.size);
    nf_tensor parts, merged, part, x[TILES], y;
    assert_ok(nf_tensor_alloc(t->context, NF_F32, shape.rank + 1, parts_shape, &parts));
    assert_ok(nf_tensor_alloc(t->context, NF_F32, shape.rank, shape.size, &merged));

    nf_step compute = nf_compute_stats(t->steps[0]), merge = nf_merge_stats();
    for (int i = 0; i < TILES; i++) {
        assert_ok(nf_tensor_slice(&t->x->view, 2, edges[i], edges[i + 1] - edges[i], &x[i]));
        assert_ok(nf_tensor_slice(&parts, 0, i, 1, &part));
        assert_ok(nf_tensor_reshape(&part, shape.rank, shape.size, &part));
        assert_ok(nf_run(t->stream, &x[i], &compute, 1, &part));
    }
    assert_ok(nf_run(t->stream, &parts, &merge, 1, &merged));
    t->steps[0] = nf_use_stats(t->steps[0], &merged);
    for (int i = 0; i < TILES; i++) {
        assert_ok(nf_tensor_slice(&t->y->view, 2, edges[i], edges[i + 1] - edges[i], &y));
        assert_ok(nf_run(t->stream, &x[i], t->steps, t->count, &y));
    }
    trial_check(t);
    assert_ok(nf_tensor_free(t->context, &parts));
    assert_ok(nf_tensor_free(t->context, &merged));
    trial_close(t);
}

static void add_a_gradient(ref_array *x)
{
    for (int64_t i = 0; i < ref_count(&x->shape); i++)
        x->value[i] += 0.002 * (double)(i % (x->shape.size[2] * x->shape.size[3]) >> 3);
}

static void tiled_image_matches_the_whole(void)
{
    const case_step norms[] = {GROUP_NORM(4), INSTANCE_NORM(), OP(BATCH_NORM_TRAINING, EPS, AFFINE),
                               OP(RMS_NORM, OVER(AXIS(2) | AXIS(3)), EPS)};
    for (size_t i = 0; i < 2 * COUNT(norms); i++) {
        test_case c = {
            .x = {SHAPE(2, 12, 31, 10), .mean = 100, .spread = 0.01, .edit = add_a_gradient},
            CHAIN(norms[i / 2], OP(SILU))};
        if (i % 2)
            c.x.layout = ((tensor_spec){CHANNELS_LAST}).layout;
        check_tiled(&c);
    }
}

static void fill_samples_with_1_to_4(ref_array *x)
{
    for (int64_t i = 0; i < ref_count(&x->shape); i++)
        x->value[i] = (double)(1 + 4 * i / ref_count(&x->shape) % 4);
}

static void running_variance_is_unbiased_and_the_output_is_not(void)
{
    test_case c = {.x = {SHAPE(16, 2, 3, 3), .edit = fill_samples_with_1_to_4},
                   CHAIN(OP(BATCH_NORM_TRAINING, EPS, .step.momentum = 0.1f,
                            .running_mean = {FULL, .data = NUMBERS(0)},
                            .running_var = {FULL, .data = NUMBERS(1)}))};
    trial *t = trial_open(&c);
    require(trial_run(t));
    require(fabs(ref_read(t->tensors[0][REF_RUNNING_MEAN]->result, NF_F32, 1) - 0.25) < 1e-6);
    require(fabs(ref_read(t->tensors[0][REF_RUNNING_VAR]->result, NF_F32, 1) - 1.025874) < 1e-6);
    require(fabs(ref_read(t->y->result, NF_F32, 0) + 1.341635) < 2e-6);
    trial_close(t);
}

static void given_records_of_one_value_leave_running_statistics(void)
{
    test_case c = {.x = {SHAPE(3, 2, 5)},
                   CHAIN(TRAINING_NORM(.step.stats = REF_USE_STATS, .records = {FULL}))};
    trial *t = trial_plan(&c);
    tensor_spec *records = &t->tensors[0][REF_RECORDS]->spec;
    records->edit = NULL;
    records->data = (numbers)NUMBERS(1, 0.5, 0, 0, 2, 0.25, 0, 3);
    trial_fill(t);
    trial_predict(t);
    if (trial_load(t))
        trial_run(t);
    trial_close(t);
}

void add_records_tests(void)
{
    ADD_GEOMETRY_TEST(short_groups_save_use_and_compute_records, NULL, QUICK);
    ADD_GEOMETRY_TEST(long_groups_use_and_compute_records, NULL, FULL_RUN);
    ADD_TEST(records_merge_with_empty_parts, QUICK);
    ADD_TEST(tiled_image_matches_the_whole, QUICK);
    ADD_TEST(running_variance_is_unbiased_and_the_output_is_not, QUICK);
    ADD_TEST(given_records_of_one_value_leave_running_statistics, QUICK);
}
