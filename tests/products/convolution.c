/* ConvTranspose2d, computed and replaced by algebra. The reference always computes it. */
#include "harness/routes.h"

static int64_t plane_of(const ref_array *array)
{
    return array->shape.size[2] * array->shape.size[3];
}

/* Without this, every plane would have nearly the same mean. */
static void offset_planes(ref_array *array)
{
    uint64_t state = 7;
    double offset = 0;
    for (int64_t i = 0; i < ref_count(&array->shape); i++) {
        offset = i % plane_of(array) == 0 ? ref_normal(&state) : offset;
        array->value[i] += offset;
    }
}

static void falling_channels(ref_array *x)
{
    int64_t channels = x->shape.size[1];
    for (int64_t i = 0; i < ref_count(&x->shape); i++)
        x->value[i] *= pow(10, 12 - 24.0 * (double)(i / plane_of(x) % channels) / (double)channels);
}

static void rising_channels(ref_array *weight)
{
    int64_t count = ref_count(&weight->shape), per_channel = count / weight->shape.size[0];
    for (int64_t i = 0; i < count; i++)
        weight->value[i] *= pow(10, 24.0 * (double)(i - i % per_channel) / (double)count - 12);
}

/* One each at the first three positions of axis 0. */
static void not_finite(ref_array *x)
{
    int64_t sample = ref_count(&x->shape) / x->shape.size[0];
    x->value[0] = INFINITY;
    x->value[sample + sample / 2] = -INFINITY;
    x->value[3 * sample - 1] = NAN;
}

#define F32 .dtype = NF_F32
#define STRIDE(h, w) .step.stride = {h, w}
#define PADDING(h, w) .step.padding = {h, w}
#define OUTPUT_PADDING(h, w) .step.output_padding = {h, w}
#define DILATION(h, w) .step.dilation = {h, w}
#define GROUPS(count) .step.groups = (count)
#define EVERY_OPTION STRIDE(3, 2), PADDING(2, 1), OUTPUT_PADDING(1, 2), DILATION(2, 3), GROUPS(2)
#define ALL_BUT_PADDING STRIDE(3, 2), OUTPUT_PADDING(1, 2), DILATION(2, 3), GROUPS(2)
#define HW (AXIS(-2) | AXIS(-1))
#define PLANES(...) SHAPE(__VA_ARGS__), .edit = offset_planes
#define W3_STEPS(outputs)                                                                          \
    CONV(outputs, 3, 3), OP(MEAN, OVER(HW), KEEP), WITH(ADD, ALONG(AXIS(1))),                      \
        OP(LOGSUMEXP, OVER(AXIS(1)), KEEP), OP(SUM, OVER(HW)), SCALAR(MUL, 10)

static const test_case w3 = {"w3", .x = {PLANES(3, 5, 7, 9)}, CHAIN(W3_STEPS(11)), .passes = 3};

/* clang-format off */
static const test_case small_cases[] = {
    {"known_values", .x = {SHAPE(1, 1, 3, 3), .data = NUMBERS(1, 2, 3, 4, 5, 6, 7, 8, 9)},
     CHAIN(BARE_CONV(1, 3, 3, STRIDE(2, 2), DILATION(2, 2), PADDING(2, 2), .operand.data = NUMBERS(0, 0, 0, 0, 1, 0, 0, 0, 0))),
     .expect = NUMBERS(1, 0, 2, 0, 3,  0, 0, 0, 0, 0,  4, 0, 5, 0, 6,  0, 0, 0, 0, 0,  7, 0, 8, 0, 9)},
    {"plain", .x = {SHAPE(2, 5, 7, 9)}, CHAIN(CONV(11, 3, 3)), .passes = 1},
    {"channels_last", .x = {SHAPE(2, 5, 7, 9), CHANNELS_LAST}, CHAIN(CONV(11, 3, 2), OP(SILU)), .passes = 1},
    {"changes_layout", .x = {SHAPE(2, 5, 7, 9)}, .y = {CHANNELS_LAST}, CHAIN(CONV(11, 2, 3)), .passes = 1},
    {"without_a_batch", .x = {SHAPE(4, 5, 6)}, CHAIN(CONV(6, 2, 2, STRIDE(2, 2)), OP(RELU)), .passes = 1},
    {"every_option", .x = {SHAPE(2, 6, 5, 7)}, CHAIN(CONV(10, 3, 4, EVERY_OPTION)), .passes = 1},
    {"every_option_channels_last", .x = {SHAPE(2, 6, 5, 7), CHANNELS_LAST}, CHAIN(CONV(10, 3, 4, EVERY_OPTION)), .passes = 1},
    {"depthwise", .x = {SHAPE(2, 7, 5, 6)}, CHAIN(CONV(7, 4, 4, GROUPS(7), STRIDE(2, 2), PADDING(1, 1)))},
    {"gaps_hold_the_bias", .x = {SHAPE(2, 3, 4, 5)}, CHAIN(CONV(4, 1, 2, STRIDE(3, 4), OUTPUT_PADDING(2, 3)))},
    {"padding_beyond_the_kernel", .x = {SHAPE(2, 3, 9, 11)}, CHAIN(CONV(4, 2, 3, PADDING(3, 4)))},
    {"of_one_pixel", .x = {SHAPE(3, 10, 1, 1)}, CHAIN(CONV(6, 4, 4))},
    {"huge_options_without_effect", .x = {SHAPE(2, 3, 1, 5)},
     CHAIN(CONV(4, 3, 1, STRIDE(INT32_MAX, 1), DILATION(1, INT32_MAX), OUTPUT_PADDING(5, 4)))},
    {"padding_cuts_a_long_stride", .x = {SHAPE(2, 3, 3, 3)}, CHAIN(CONV(4, 3, 2, STRIDE(70001, 1000), PADDING(70000, 998)))},
    {"strided_views", .x = {SHAPE(2, 4, 5, 6), .layout = {.gap = {1, 1, 2, 3}, .reversed = AXIS(3), .shift = 1}},
     .y = {.layout = {.spacing = 2, .reversed = AXIS(1)}},
     CHAIN(CONV(6, 3, 2, .operand.layout = {"1302", .gap = {1, 0, 1, 1}, .reversed = AXIS(2)})), .passes = 1},
    {"mixed_dtypes", .x = {SHAPE(2, 5, 7, 9), .dtype = NF_F16}, .y = {.dtype = NF_BF16}, CHAIN(CONV(11, 3, 3))},
    {"no_samples", .x = {SHAPE(0, 3, 4, 5)}, CHAIN(CONV(4, 3, 3))},
    {"no_channels_give_the_bias", .x = {SHAPE(2, 0, 4, 5)}, CHAIN(CONV(4, 3, 3))},
    {"operands_along_any_axes", .x = {SHAPE(2, 3, 4, 5)},
     CHAIN(CONV(4, 3, 3), WITH(MUL, ALONG(AXIS(0) | AXIS(2))), WITH(ADD, FULL), WITH(STORE, FULL), OP(GELU)), .passes = 1},
    {"between_norms", .x = {SHAPE(2, 6, 4, 5), CHANNELS_LAST},
     CHAIN(GROUP_NORM(2), OP(SILU), CONV(8, 4, 4, STRIDE(2, 2), PADDING(1, 1)), GROUP_NORM(4)), .passes = 3},
    {"then_linear", .x = {SHAPE(2, 3, 4, 5), CHANNELS_LAST}, .y = {ROW_MAJOR}, CHAIN(CONV(4, 2, 2), LINEAR(3)), .passes = 2},
    {"in_place", .x = {SHAPE(2, 5, 20, 21), .name = 'x'}, .y = {.name = 'x'}, CHAIN(CONV(5, 3, 3, PADDING(1, 1))), .passes = 2},
    {"infinities_and_nan", .x = {SHAPE(4, 3, 5, 6), .edit = not_finite}, CHAIN(CONV(4, 3, 3, STRIDE(2, 1)))},
    {"infinite_taps_reach_only_their_outputs", .x = {SHAPE(2, 4, 5, 6)}, CHAIN(CONV(4, 3, 3, .operand.edit = not_finite))},

    /* Replaced by algebra */
    {"w3_channels_last", .x = {PLANES(3, 5, 7, 9), CHANNELS_LAST}, CHAIN(W3_STEPS(11)), .passes = 3},
    {"mean_with_every_option_but_padding", .x = {PLANES(2, 6, 5, 7)}, CHAIN(CONV(10, 3, 4, ALL_BUT_PADDING), OP(MEAN, OVER(HW))), .passes = 3},
    {"sum_counts_the_bias_in_each_output", .x = {PLANES(2, 6, 5, 7)}, CHAIN(CONV(10, 3, 4, ALL_BUT_PADDING), OP(SUM, OVER(HW), KEEP)), .passes = 3},
    {"sum_without_a_bias_or_a_batch", .x = {SHAPE(6, 5, 7)}, CHAIN(BARE_CONV(5, 2, 3), OP(SUM, OVER(HW))), .passes = 3},
    {"mean_over_channels_too", .x = {PLANES(2, 6, 5, 7)}, CHAIN(CONV(5, 2, 3), OP(MEAN, OVER(AXIS(1) | HW))), .passes = 3},
    {"sum_of_everything", .x = {PLANES(2, 6, 5, 7)}, CHAIN(CONV(5, 2, 3), OP(SUM, OVER(AXIS(0) | AXIS(1) | HW))), .passes = 3},
    {"mean_after_other_steps", .x = {PLANES(2, 6, 5, 7)}, CHAIN(OP(RELU), WITH(STORE, FULL), CONV(5, 2, 3), OP(MEAN, OVER(HW)), LINEAR(3))},
    {"mean_of_two_convolutions", .x = {PLANES(2, 6, 5, 7)}, CHAIN(CONV(4, 2, 2), CONV(5, 2, 3), OP(MEAN, OVER(HW), KEEP), CONV(3, 2, 2), OP(SUM, OVER(HW)))},
    {"mean_with_a_sliced_weight", .x = {PLANES(2, 6, 5, 7)}, CHAIN(CONV(5, 2, 3, .operand.layout.gap = {0, 1, 1, 2}), OP(MEAN, OVER(HW)))},
    {"mean_keeps_infinities_and_nan", .x = {SHAPE(4, 3, 5, 6), .edit = not_finite}, CHAIN(CONV(12, 1, 2), OP(MEAN, OVER(HW))), .passes = 3},
    {"mean_of_planes_whose_sums_overflow", .x = {SHAPE(2, 3, 9, 7), .mean = 2e38, .spread = 1e37}, F32,
     CHAIN(CONV(4, 2, 2, STRIDE(2, 2), .operand.mean = 0.4, .operand.spread = 0.01), OP(MEAN, OVER(HW))), .passes = 3},
    {"sum_of_planes_whose_sums_overflow", .x = {SHAPE(1, 2, 130, 260), .mean = 1e35, .spread = 1e34}, F32,
     CHAIN(CONV(2, 1, 2, .operand.mean = 1e-3, .operand.spread = 1e-4), OP(SUM, OVER(HW))), .passes = 3},

    /* Not replaced */
    {"mean_with_padding", .x = {PLANES(2, 6, 5, 7)}, CHAIN(CONV(5, 3, 3, PADDING(0, 1)), OP(MEAN, OVER(HW))), .passes = 2},
    {"mean_over_w_alone", .x = {PLANES(2, 6, 5, 7)}, CHAIN(CONV(5, 3, 3), OP(MEAN, OVER(LAST))), .passes = 2},
    {"mean_after_an_activation", .x = {PLANES(2, 6, 5, 7)}, CHAIN(CONV(5, 3, 3), OP(RELU), OP(MEAN, OVER(HW))), .passes = 2},
    {"maximum_over_planes", .x = {PLANES(2, 6, 5, 7)}, CHAIN(CONV(5, 3, 3), OP(AMAX, OVER(HW))), .passes = 2},
};

static const test_case large_cases[] = {
    {"whole_tiles", .x = {SHAPE(2, 64, 14, 30)}, CHAIN(CONV(128, 3, 3), OP(RELU)), .passes = 1},
    {"whole_tiles_channels_last", .x = {SHAPE(2, 64, 14, 30), CHANNELS_LAST}, F32, CHAIN(CONV(128, 3, 3)), .passes = 1},
    {"a_tile_for_each_multiprocessor", .x = {SHAPE(2, 16, 93, 98)}, F32, CHAIN(CONV(126, 2, 2))},
    {"ragged_tiles", .x = {SHAPE(1, 37, 5, 150)}, F32, CHAIN(CONV(133, 3, 2), WITH(ADD, FULL))},
    {"upsampling", .x = {SHAPE(2, 40, 17, 19)}, CHAIN(CONV(72, 4, 4, STRIDE(2, 2), PADDING(1, 1)))},
    {"tiles_with_every_option", .x = {SHAPE(2, 48, 13, 21), CHANNELS_LAST}, F32, CHAIN(CONV(140, 3, 4, EVERY_OPTION))},
    {"samples_beyond_65535", .x = {SHAPE(66000, 1, 1, 1)}, F32, CHAIN(CONV(1, 1, 2))},
    {"tf32_allowed", .x = {SHAPE(1, 32, 14, 30)}, F32, CHAIN(CONV(64, 3, 3, .step.tf32 = true))},
    {"all_positive", .x = {SHAPE(1, 900, 6, 7), .mean = 1, .spread = 0.25}, F32,
     CHAIN(CONV(40, 3, 3, .operand.mean = 1, .operand.spread = 0.25))},
    {"wide_ranges_that_cancel", .x = {SHAPE(1, 64, 14, 30), .edit = falling_channels}, F32,
     CHAIN(BARE_CONV(128, 3, 3, .operand.edit = rising_channels))},
    {"tiles_with_infinities_and_nan", .x = {SHAPE(4, 32, 6, 30), .edit = not_finite}, F32, CHAIN(CONV(128, 3, 3))},
    {"infinite_weights_meet_only_real_inputs", .x = {SHAPE(2, 32, 6, 30)}, F32,
     CHAIN(CONV(128, 3, 3, .operand.edit = not_finite))},
    {"w3_of_large_planes", .x = {PLANES(2, 3, 200, 301)}, F32, CHAIN(W3_STEPS(5)), .passes = 3},
    {"mean_of_many_terms", .x = {SHAPE(40, 96, 1, 2), .edit = not_finite}, CHAIN(CONV(130, 3, 3), OP(MEAN, OVER(HW))), .passes = 4},
    {"mean_of_many_terms_channels_last", .x = {PLANES(40, 96, 2, 1), CHANNELS_LAST}, F32, CHAIN(CONV(130, 3, 3), OP(MEAN, OVER(HW))), .passes = 5},
};
/* clang-format on */

static int below(uint64_t *state, int limit)
{
    return (int)(ref_random(state) % (uint64_t)limit);
}

static void draw_convolution(uint64_t *state, bool padded, test_case *c, case_step *conv)
{
    *conv = (case_step)CONV(0, 0, 0);
    ref_step *step = &conv->step;
    step->groups = 1 + below(state, 3);
    step->outputs = step->groups * (1 + below(state, 9));
    c->x.shape = (ref_shape){4, {1 + below(state, 3), step->groups * (1 + below(state, 6))}};
    for (int axis = 0; axis < 2; axis++) {
        int size = 1 + below(state, 9);
        int stride = step->stride[axis] = 1 + below(state, 4);
        int dilation = step->dilation[axis] = 1 + below(state, 3);
        step->taps[axis] = 1 + below(state, 4);
        step->output_padding[axis] = below(state, stride > dilation ? stride : dilation);
        int span = (size - 1) * stride + (step->taps[axis] - 1) * dilation;
        step->padding[axis] = padded ? below(state, span / 2 + 1) : 0;
        c->x.shape.size[2 + axis] = size;
    }
    c->dtype = all_dtypes[below(state, 3)];
    c->x.layout = below(state, 2) ? (layout){.order = "0123"} : (layout){.order = "0231"};
    if (target.device.backend == NF_BACKEND_CPU)
        c->fence = FENCE_AFTER + below(state, 2);
}

static void random_options(void)
{
    uint64_t state = target.seed;
    for (int i = 0; i < (target.quick ? 8 : 150); i++) {
        case_step steps[2] = {0};
        test_case c = {.steps = steps, .passes = 1};
        draw_convolution(&state, i % 4 != 0, &c, steps);
        check_product(&c);
    }
}

/* Runs the case, whose explanation must own up to the algebra exactly if `replaced`. */
static trial *run_explained(const test_case *c, bool replaced)
{
    char text[EXPLAIN_TEXT];
    trial *t = trial_open(c);
    require(trial_run(t));
    assert_ok(nf_explain(RUN_ARGUMENTS(t), text, sizeof text, NULL));
    if ((strstr(text, "is not computed: by algebra") != NULL) != replaced ||
        (strstr(text, ": conv_transpose2d, ") != NULL) == replaced)
        trial_report(t, "the explanation misleads");
    return t;
}

/* Multiplying by 1 hides the reduction from the planner. */
static void algebra_agrees_with_the_convolution(void)
{
    uint64_t state = target.seed + 1;
    for (int i = 0; i < (target.quick ? 4 : 40); i++) {
        case_step reduction = {.step = {.op = i % 2 ? REF_SUM : REF_MEAN, .axes = HW}};
        case_step direct[3] = {[1] = reduction}, hidden[4] = {[1] = SCALAR(MUL, 1), reduction};
        test_case c = {.x.edit = offset_planes, .y = {F32}, .steps = direct};
        draw_convolution(&state, false, &c, direct);
        test_case real = c;
        hidden[0] = direct[0];
        real.steps = hidden;

        trial *replaced = run_explained(&c, true), *computed = run_explained(&real, false);
        ref_array *want = &computed->y->want;
        for (int64_t j = 0; j < ref_count(&want->shape); j++)
            want->value[j] = ref_read(computed->y->result, NF_F32, j);
        if (ref_compare(want, replaced->y->result, NF_F32).wrong)
            trial_report(replaced, "the two results differ by more than the bound");
        trial_close(replaced);
        trial_close(computed);
    }
}

static void each_step_of_w3_is_a_call_of_its_own(void)
{
    trial *t = trial_open(&w3);
    for (int route = 0; trial_take_route(t, route); route++) {
        require(trial_load(t));
        nf_tensor values[NF_MAX_STEPS] = {t->x->view};
        values[t->count] = t->y->view;
        for (size_t i = 0; i < t->count; i++) {
            ref_shape shape;
            assert_ok(nf_output_shape(&values[i], &t->steps[i], 1, &shape.rank, shape.size));
            if (i + 1 < t->count)
                assert_ok(
                    nf_tensor_alloc(t->context, NF_F32, shape.rank, shape.size, &values[i + 1]));
            assert_ok(nf_run(t->stream, &values[i], &t->steps[i], 1, &values[i + 1]));
        }
        trial_check(t);
        for (size_t i = 1; i < t->count; i++)
            assert_ok(nf_tensor_free(t->context, &values[i]));
    }
    trial_close(t);
}

static void channels_last_stays_so_in_scratch(void)
{
    char text[EXPLAIN_TEXT];
    trial *t = trial_open(&(test_case){.x = {SHAPE(2, 6, 4, 5), CHANNELS_LAST},
                                       CHAIN(OP(RELU), CONV(8, 3, 3), GROUP_NORM(2))});
    assert_ok(nf_explain(RUN_ARGUMENTS(t), text, sizeof text, NULL));
    if (!strstr(text, "pass 1: pointwise, 240\n") || !strstr(text, "pass 3: grouped columns"))
        report_failure("a pass transposes:\n%s", text);
    trial_close(t);
}

/* In the largest batch a copy of x would take 4 GiB, and all taps' terms 3 GiB. */
static void scratch_stays_small_in_any_batch(void)
{
    enum { LIMIT = 256 << 20, SIDE = 64, CHANNELS = 256 };
    for (int route = 0; route_context(route); route++) {
        nf_context *context = route_context(route);
        nf_tensor x, weight, y;
        assert_ok(nf_tensor_alloc(context, NF_F32, 4, (int64_t[]){1, CHANNELS, SIDE, SIDE}, &x));
        assert_ok(nf_tensor_alloc(context, NF_F32, 4, (int64_t[]){CHANNELS, 4, 7, 7}, &weight));
        for (int64_t batch = 1; batch <= 1024; batch *= 32) {
            size_t bytes;
            nf_tensor samples = x;
            samples.shape[0] = batch;
            samples.strides[0] = 0;
            const int64_t shape[] = {batch, 4, SIDE + 6, SIDE + 6};
            assert_ok(nf_tensor_alloc(context, NF_F32, 4, shape, &y));
            nf_step step = nf_conv_transpose2d(&weight, NULL, NULL);
            assert_ok(nf_scratch_size(nf_default_stream(context), &samples, &step, 1, &y, &bytes));
            assert_in_range(bytes, 0, LIMIT - 1);
            assert_ok(nf_tensor_free(context, &y));
        }
        assert_ok(nf_tensor_free(context, &x));
        assert_ok(nf_tensor_free(context, &weight));
    }
}

static void scratch_of_the_algebra_stays_small_with_many_taps(void)
{
    enum { LIMIT = 256 << 20, BATCH = 16384, IN = 64, OUT = 512 };
    nf_tensor x, weight, y;
    assert_ok(nf_tensor_alloc(target.context, NF_F32, 4, (int64_t[]){BATCH, IN, 2, 2}, &x));
    assert_ok(nf_tensor_alloc(target.context, NF_F32, 4, (int64_t[]){IN, OUT, 4, 4}, &weight));
    assert_ok(nf_tensor_alloc(target.context, NF_F32, 2, (int64_t[]){BATCH, OUT}, &y));
    const nf_step steps[] = {nf_conv_transpose2d(&weight, NULL, NULL),
                             nf_mean(nf_axis_range(2, 3), false)};
    size_t bytes;
    assert_ok(nf_scratch_size(target.stream, &x, steps, COUNT(steps), &y, &bytes));
    assert_in_range(bytes, 0, LIMIT - 1);
    assert_ok(nf_tensor_free(target.context, &x));
    assert_ok(nf_tensor_free(target.context, &weight));
    assert_ok(nf_tensor_free(target.context, &y));
}

void add_products_convolution_tests(void)
{
    add_product_cases(&w3, 1, QUICK);
    add_product_cases(small_cases, COUNT(small_cases), QUICK);
    add_product_cases(large_cases, COUNT(large_cases), FULL_RUN);
    ADD_TEST(random_options, QUICK);
    ADD_TEST(algebra_agrees_with_the_convolution, QUICK);
    ADD_TEST(each_step_of_w3_is_a_call_of_its_own, QUICK);
    ADD_TEST(channels_last_stays_so_in_scratch, QUICK);
    ADD_TEST(scratch_stays_small_in_any_batch, FULL_RUN);
    ADD_TEST(scratch_of_the_algebra_stays_small_with_many_taps, FULL_RUN);
}
