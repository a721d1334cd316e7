/* The numerical promises beyond accuracy: large means, the same bits, and no stray access. */
#include "harness/geometry.h"

static bool is_centred(const test_case *geometry)
{
    return is_one_norm(geometry) && geometry->steps[0].step.op != REF_RMS_NORM;
}

static void large_mean_costs_no_accuracy(const void *geometry)
{
    lengths each = kernel_lengths(geometry, NF_F32);
    for (int i = 0; i < each.count; i++) {
        draft d;
        draft_geometry(&d, geometry, each.at[i] + i % 2, NF_F32);
        d.c.x.mean = 100;
        d.c.x.spread = 0.01;
        d.steps[0].step.stats = REF_SAVE_STATS;
        d.steps[0].records.along = EVERY_AXIS;
        check_case(&d.c);
        if (d.c.backward) {
            d.steps[0].step.stats = REF_OWN_STATS;
            d.steps[0].records.along = 0;
            check_case(&d.c);
        }
    }
}

static void constant_group_gives_exactly_the_bias(const void *geometry)
{
    static const double constants[] = {1.0000123e10, -0.1, 33333.33};
    lengths each = kernel_lengths(geometry, NF_F32);
    for (int i = 0; i < each.count; i++) {
        draft d;
        draft_geometry(&d, geometry, each.at[i] + 3, NF_F32);
        d.c.x.data = (numbers){&constants[i % 3], 1};
        d.c.exact = true;
        check_case(&d.c);
    }
}

/* The sum of such values overflows, and so does the square of any error in their mean. */
static void huge_constant_group_is_like_any_other(const void *geometry)
{
    static const double constants[] = {1.2345e37, -0x1.fep127, 7.7e28};
    for (int i = 0; i < 2; i++) {
        lengths each = kernel_lengths(geometry, all_dtypes[i]);
        for (int j = 0; j < each.count; j++) {
            draft d;
            draft_geometry(&d, geometry, each.at[j] + (i + j) % 2 * 3, all_dtypes[i]);
            d.c.x.data = (numbers){&constants[j % 3], 1};
            d.c.exact = !d.c.backward;
            check_case(&d.c);
        }
    }
}

/* Wide columns, and narrow ones that an operand keeps apart, may be summed without being held. */
static void mean_of_huge_values_after_steps_is_finite(void)
{
    static const ref_shape shapes[] = {SIZES(5, 1, 1500), SIZES(600, 1, 300), SIZES(9, 50, 24)};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        check_case(&(test_case){
            .x = {.shape = shapes[i], .data = NUMBERS(3e38, 1, 2e38, 3e38)},
            CHAIN(WITH(MUL, ALONG(LAST), .data = NUMBERS(1, 0.5)), OP(MEAN, OVER(AXIS(0))))});
    }
}

static void make_each_channel_constant(ref_array *x)
{
    for (int64_t i = 0; i < ref_count(&x->shape); i++)
        x->value[i] = 1e10 + 12345 * floor((double)i / 100);
}

static void constant_channels_give_exactly_zero(void)
{
    check_case(&(test_case){.x = {SHAPE(1, 5, 10, 10), .edit = make_each_channel_constant},
                            CHAIN(OP(BATCH_NORM_TRAINING, EPS)),
                            .exact = true,
                            .expect = NUMBERS(0)});
}

static void put_outlier_first(ref_array *x)
{
    x->value[0] = 1e9;
}

static void put_outlier_last(ref_array *x)
{
    x->value[ref_count(&x->shape) - 1] = -1e9;
}

static void outlier_costs_no_accuracy(const void *geometry)
{
    lengths both = short_and_long(geometry, NF_F32);
    for (int i = 0; i < both.count; i++) {
        draft d;
        draft_geometry(&d, geometry, both.at[i], NF_F32);
        d.c.x.edit = put_outlier_first;
        check_case(&d.c);
    }
}

static void outlier_among_four_million_costs_no_accuracy(void)
{
    test_case c = {.x = {SHAPE(1 << 22), .edit = put_outlier_first},
                   CHAIN(OP(LAYER_NORM, OVER(LAST), EPS))};
    check_case(&c);
    c.x.edit = put_outlier_last;
    check_case(&c);
}

/* Terms of one sign and size are the worst case for a long running sum. */
static void long_sums_do_not_drift(const void *geometry)
{
    draft d;
    draft_geometry(&d, geometry, length_for(geometry, 1 << 20), NF_F32);
    draft_statistic(&d, REF_SUM);
    d.c.x.data = (numbers)NUMBERS(0.1);
    check_case(&d.c);
}

/* The same bits -------------------------------------------------------------------------------- */

static void check_repeatable(const test_case *c)
{
    trial *t = trial_open(c);
    if (trial_run(t)) {
        trial_rerun(t, 0, trial_digest(t), "the bits change from run to run");
        trial_rerun(t, 8, trial_digest(t), "the bits change with the stream or its thread count");
    }
    trial_close(t);
}

static void bits_are_the_same_on_each_run_and_thread_count(const void *geometry)
{
    lengths both = short_and_long(geometry, NF_F32);
    for (int i = 0; i < both.count; i++) {
        draft d;
        draft_geometry(&d, geometry, both.at[i], NF_F32);
        check_repeatable(&d.c);
        if (takes_any_statistic(geometry)) {
            draft_statistic(&d, REF_LOGSUMEXP);
            check_repeatable(&d.c);
        }
    }
}

/* Infinities make a NaN of one sign, which then meets one of the other. */
static void put_two_nans_in_a_column(ref_array *x)
{
    const int64_t row = ref_count(&x->shape) / x->shape.size[0];
    x->value[0] = INFINITY;
    x->value[row] = -INFINITY;
    x->value[2 * row] = NAN;
}

/* With more threads the strips are narrower, and may be summed in another way. */
static void sums_of_columns_are_the_same_in_any_strips(void)
{
    static const ref_shape shapes[] = {SIZES(600, 1, 256), SIZES(30, 200, 24)};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        check_repeatable(&(test_case){.x = {.shape = shapes[i], .edit = put_two_nans_in_a_column},
                                      CHAIN(WITH(MUL, ALONG(LAST)), OP(MEAN, OVER(AXIS(0))))});
    }
}

/* A narrower dtype would hide most differences. */
static void widen_outputs(draft *d)
{
    if (!d->c.backward)
        d->c.y.dtype = NF_F32;
    d->c.x.gradient.dtype = d->steps[0].operand.gradient.dtype = NF_F32;
}

static void check_shifts(draft *d, bool one_at_a_time)
{
    trial *t = trial_open(&d->c);
    trial_run(t);
    uint64_t digest = trial_digest(t);
    trial_close(t);
    layout *layouts[] = {&d->c.x.layout,           &d->steps[0].operand.layout,
                         &d->steps[0].bias.layout, &d->c.y.layout,
                         &d->c.x.gradient.layout,  &d->steps[0].operand.gradient.layout};
    size_t count = COUNT(layouts) - (d->c.backward ? 0 : 2);
    for (size_t i = 0; i < count; i++) {
        layouts[i]->shift = 1;
        if (!one_at_a_time && i + 1 < count)
            continue;
        t = trial_open(&d->c);
        trial_rerun(t, 0, digest, "the bits change with the alignment");
        trial_close(t);
        layouts[i]->shift = 0;
    }
}

static void bits_are_the_same_at_any_alignment(const void *geometry)
{
    lengths each = kernel_lengths(geometry, NF_F32);
    for (int i = 0; i < each.count; i++) {
        draft d;
        draft_geometry(&d, geometry, each.at[i], i % 2 ? NF_BF16 : NF_F32);
        widen_outputs(&d);
        bool is_small = ref_count(&d.c.x.shape) < 20000;
        if (is_small)
            draft_add(&d, (case_step)OP(SILU));
        check_shifts(&d, is_small);
    }
}

/* A kernel that is special to the layer needs aligned tensors, so this sets it against the
 * general one. */
static void bits_of_a_layer_are_the_same_at_any_alignment(const void *layer)
{
    lengths each = kernel_lengths(layer, NF_BF16);
    for (int i = 0; i < each.count; i++) {
        draft d;
        draft_geometry(&d, layer, each.at[i], NF_BF16);
        check_shifts(&d, false);
    }
}

static nf_tensor last_sample(const buffer *b)
{
    nf_tensor sample;
    assert_ok(nf_tensor_slice(&b->view, 0, b->view.shape[0] - 1, 1, &sample));
    return sample;
}

static const buffer *output_of(const trial *t)
{
    return t->c->backward ? t->x->gradient : t->y;
}

/* Runs the draft's one sample alone, and then as the last of a batch. */
static void compare_in_batch(draft *d, int64_t batch, const buffer *(*compared)(const trial *))
{
    d->c.x.shape.size[0] = 1;
    widen_outputs(d);
    trial *alone = trial_open(&d->c);
    trial_run(alone);

    d->c.x.shape.size[0] = batch;
    d->c.x.data = (numbers)NUMBERS(1, -2, 0.5);
    trial *t = trial_plan(&d->c);
    trial_fill(t);
    require(trial_load(t));
    d->c.x.data = (numbers){0};
    nf_tensor x = last_sample(t->x), dy = last_sample(t->y), y = last_sample(compared(t));
    assert_ok(nf_run(t->stream, &alone->x->view, NULL, 0, &x));
    if (d->c.backward)
        assert_ok(nf_run(t->stream, &alone->y->view, NULL, 0, &dy));
    assert_ok(trial_call(t, NULL));

    size_t bytes = nf_tensor_bytes(&y);
    void *got = ref_alloc((int64_t)bytes, 1);
    assert_ok(nf_download(t->stream, &y, got, bytes));
    if (memcmp(got, compared(alone)->result, bytes) != 0)
        trial_report(t, "the bits of a sample change with the batch");
    free(got);
    trial_close(t);
    trial_close(alone);
}

static void check_in_batch(draft *d, int64_t batch)
{
    compare_in_batch(d, batch, output_of);
}

static void bits_are_the_same_in_any_batch(const void *row)
{
    const test_case *geometry = row;
    lengths each = kernel_lengths(geometry, NF_F32);
    for (int i = 0; i < each.count; i++) {
        int64_t fitting = length_for(geometry, 1 << 19) * geometry->x.shape.size[0] / each.at[i];
        int64_t batch = fitting < 3 ? 3 : fitting > 300 ? 300 : fitting;
        draft d;
        draft_geometry(&d, geometry, each.at[i] + i % 2, NF_F32);
        check_in_batch(&d, batch);
        if (takes_any_statistic(geometry)) {
            draft_statistic(&d, i % 2 ? REF_SOFTMAX : REF_MEAN);
            check_in_batch(&d, batch);
        }
    }
}

static void row_of_4096_is_the_same_in_a_batch_of_256(void)
{
    draft d;
    draft_begin(&d, &(test_case){.x = {SHAPE(1, 4096)}, .dtype = NF_BF16, CHAIN(RMS_NORM(LAST))});
    check_in_batch(&d, 256);
}

/* Dropout is exempt. */
static void special_steps_are_the_same_in_any_batch(void)
{
    /* clang-format off */
    const test_case samples[] = {
        {.x = {SHAPE(1, 9, 4, 64)}, CHAIN(RMS_NORM(LAST), ROPE_AT(AXIS(1)))},
        {.x = {SHAPE(1, 9, 200)}, CHAIN(CAUSAL_MASK(-2, 0, -INFINITY), SAFE_SOFTMAX(LAST))},
        {.x = {SHAPE(1, 8, 9, 9), CHANNELS_LAST}, CHAIN(POOL(AVG_POOL, 2, .kernel = {3, 3}, .stride = {2, 2}))},
        {.x = {SHAPE(1, 20, 24), .layout.order = "102"}, CHAIN(WITH(MUL, ALONG(LAST), .data = NUMBERS(0.3, 1.7), NO_GRADIENT), OP(MEAN, OVER(AXIS(1))))},
        {.x = {SHAPE(1, 500)}, CHAIN(LOSS(1, NO_REDUCTION, -100, .indices.data = NUMBERS(7)))},
        {.x = {SHAPE(1, 50257)}, CHAIN(LOSS(1, NO_REDUCTION, -100, .indices.data = NUMBERS(7)))},
        {.x = {SHAPE(1, 50257)}, CHAIN(LOSS(1, NO_REDUCTION, -100, .indices.data = NUMBERS(7), .step.a = 0.1f))},
    };
    /* clang-format on */
    for (size_t i = 0; i < 2 * COUNT(samples); i++) {
        draft d;
        draft_begin(&d, &samples[i / 2]);
        d.c.backward = i % 2;
        check_in_batch(&d, 40);
    }
}

static const buffer *gradient_of_last_operand(const trial *t)
{
    return t->tensor_gradients[t->count - 1][REF_OPERAND];
}

static void gradients_of_a_samples_operands_are_the_same_in_any_batch(void)
{
    /* clang-format off */
#define OWN(axes) WITH(MUL, ALONG(AXIS(0) | (axes)), .data = NUMBERS(0.7))
#define BIAS(axes) WITH(ADD, ALONG(axes), .data = NUMBERS(0.3))
    const test_case samples[] = {
        {.x = {SHAPE(1, 48, 256)}, CHAIN(OP(LAYER_NORM, OVER(LAST), EPS), OWN(0))},
        {.x = {SHAPE(1, 48, 1000)}, CHAIN(OP(SOFTMAX, OVER(LAST)), OWN(AXIS(1)))},
        {.x = {SHAPE(1, 96, 64)}, CHAIN(BIAS(AXIS(1)), OWN(LAST))},
        {.x = {SHAPE(1, 96, 49)}, CHAIN(BIAS(AXIS(1)), OWN(AXIS(1)))},
        {.x = {SHAPE(1, 96, 64)}, CHAIN(BIAS(LAST), OWN(AXIS(1)))},
    };
    /* clang-format on */
    for (size_t i = 0; i < COUNT(samples); i++) {
        draft d;
        draft_begin(&d, &samples[i]);
        d.c.backward = true;
        d.c.dtype = NF_F32;
        compare_in_batch(&d, 128, gradient_of_last_operand);
    }
}

/* Protected pages ------------------------------------------------------------------------------ */

static void check_cases_between_fences(bool backward)
{
    for (size_t i = 0; i < case_count; i++) {
        if (ref_count(&cases[i].x.shape) > 20000)
            continue;
        for (fence where = FENCE_AFTER; where <= FENCE_BEFORE; where++) {
            test_case c = cases[i];
            c.dtype = c.dtype ? c.dtype : all_dtypes[(i + where) % 3];
            c.fence = where;
            c.backward = backward;
            check_case(&c);
        }
    }
}

static void cases_stay_between_protected_pages(void)
{
    check_cases_between_fences(false);
}

static void backward_stays_between_protected_pages(void)
{
    check_cases_between_fences(true);
}

static void tails_stop_at_a_protected_page(const void *geometry)
{
    lengths both = short_and_long(geometry, NF_F32);
    for (int64_t length = 2; length <= 34; length++) {
        draft d;
        draft_geometry(&d, geometry, length < 34 || target.quick ? length : both.at[1] + 1,
                       all_dtypes[length % 3]);
        d.c.fence = FENCE_AFTER;
        check_case(&d.c);
    }
}

static void add_backward_tests(void)
{
    ADD_BACKWARD_TEST(large_mean_costs_no_accuracy, is_centred, FULL_RUN);
    ADD_BACKWARD_TEST(huge_constant_group_is_like_any_other, is_centred, FULL_RUN);
    ADD_BACKWARD_TEST(bits_are_the_same_on_each_run_and_thread_count, NULL, FULL_RUN);
    ADD_BACKWARD_TEST(bits_are_the_same_at_any_alignment, NULL, FULL_RUN);
    ADD_BACKWARD_TEST(bits_of_a_layer_are_the_same_at_any_alignment, is_layer, FULL_RUN);
    ADD_BACKWARD_TEST(bits_are_the_same_in_any_batch, is_per_sample, FULL_RUN);
    ADD_TEST(gradients_of_a_samples_operands_are_the_same_in_any_batch, FULL_RUN);
    if (target.device.backend == NF_BACKEND_CPU) {
        ADD_TEST(backward_stays_between_protected_pages, QUICK);
        ADD_BACKWARD_TEST(tails_stop_at_a_protected_page, NULL, QUICK);
    }
}

void add_promises_tests(void)
{
    ADD_GEOMETRY_TEST(large_mean_costs_no_accuracy, is_centred, FULL_RUN);
    ADD_GEOMETRY_TEST(constant_group_gives_exactly_the_bias, is_centred, FULL_RUN);
    ADD_GEOMETRY_TEST(huge_constant_group_is_like_any_other, is_centred, FULL_RUN);
    if (target.device.backend == NF_BACKEND_CPU)
        ADD_TEST(mean_of_huge_values_after_steps_is_finite, QUICK);
    ADD_TEST(constant_channels_give_exactly_zero, QUICK);
    ADD_GEOMETRY_TEST(outlier_costs_no_accuracy, NULL, FULL_RUN);
    ADD_TEST(outlier_among_four_million_costs_no_accuracy, FULL_RUN);
    ADD_GEOMETRY_TEST(long_sums_do_not_drift, takes_any_statistic, FULL_RUN);
    ADD_GEOMETRY_TEST(bits_are_the_same_on_each_run_and_thread_count, NULL, FULL_RUN);
    ADD_GEOMETRY_TEST(bits_are_the_same_at_any_alignment, NULL, FULL_RUN);
    ADD_GEOMETRY_TEST(bits_of_a_layer_are_the_same_at_any_alignment, is_layer, FULL_RUN);
    ADD_GEOMETRY_TEST(bits_are_the_same_in_any_batch, is_per_sample, FULL_RUN);
    ADD_TEST(sums_of_columns_are_the_same_in_any_strips, FULL_RUN);
    ADD_TEST(special_steps_are_the_same_in_any_batch, FULL_RUN);
    ADD_TEST(row_of_4096_is_the_same_in_a_batch_of_256, FULL_RUN);
    if (target.device.backend == NF_BACKEND_CPU) {
        ADD_TEST(cases_stay_between_protected_pages, QUICK);
        ADD_GEOMETRY_TEST(tails_stop_at_a_protected_page, NULL, QUICK);
    }
    add_backward_tests();
}
