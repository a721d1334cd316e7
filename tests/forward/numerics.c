/* NaN, infinities and the ends of the f32 range, in statistics and arithmetic. */
#include "harness/geometry.h"

#include <float.h>

/* In every geometry the first and the last element lie in different groups. */
static void spoil_both_ends(ref_array *x, double first, double last)
{
    x->value[0] = first;
    x->value[ref_count(&x->shape) - 1] = last;
}

static void put_nan_and_infinity(ref_array *x)
{
    spoil_both_ends(x, NAN, INFINITY);
}

static void put_both_infinities(ref_array *x)
{
    spoil_both_ends(x, INFINITY, -INFINITY);
}

static void put_nan_last(ref_array *x)
{
    spoil_both_ends(x, 0, NAN);
}

static void mask_all_but_the_last(ref_array *x)
{
    for (int64_t i = 0; i < ref_count(&x->shape); i++)
        x->value[i] = -INFINITY;
    spoil_both_ends(x, -INFINITY, 0);
}

static void check_spoiled(const test_case *geometry, int64_t length, ref_op op,
                          void (*edit)(ref_array *))
{
    draft d;
    draft_geometry(&d, geometry, length, NF_F32);
    if (takes_any_statistic(geometry))
        draft_statistic(&d, op);
    d.c.x.edit = edit;
    check_case(&d.c);
}

static void nan_and_infinity_stay_in_their_groups(const void *geometry)
{
    static const ref_op ops[] = {REF_LAYER_NORM,   REF_RMS_NORM, REF_L1_NORMALIZE,
                                 REF_L2_NORMALIZE, REF_SOFTMAX,  REF_LOG_SOFTMAX,
                                 REF_SUM,          REF_MEAN,     REF_AMAX,
                                 REF_AMIN,         REF_LOGSUMEXP};
    lengths both = short_and_long(geometry, NF_F32);
    for (size_t i = 0; i < COUNT(ops); i++) {
        check_spoiled(geometry, both.at[0], ops[i], put_nan_last);
        check_spoiled(geometry, both.at[0], ops[i], put_both_infinities);
        check_spoiled(geometry, both.at[0], ops[i], put_nan_and_infinity);
        /* Merging partial statistics has three rules: for sums, for extremes and for softmax. */
        if (ops[i] == REF_RMS_NORM || ops[i] == REF_AMAX || ops[i] == REF_LOGSUMEXP)
            check_spoiled(geometry, both.at[1], ops[i], put_nan_and_infinity);
    }
}

static void nan_spoils_only_its_group(const void *geometry)
{
    check_spoiled(geometry, 37, REF_LAYER_NORM, put_nan_last);
}

static void masked_chunks_do_not_spoil_softmax(const void *geometry)
{
    lengths both = short_and_long(geometry, NF_F32);
    for (int i = 0; i < both.count; i++) {
        check_spoiled(geometry, both.at[i], i ? REF_SOFTMAX : REF_LOG_SOFTMAX,
                      mask_all_but_the_last);
        check_spoiled(geometry, both.at[i], REF_LOGSUMEXP, mask_all_but_the_last);
    }
}

static void softmax_of_one_unmasked_value_is_one_hot(void)
{
    check_case(&(test_case){.x = {SHAPE(32768), .edit = mask_all_but_the_last},
                            .dtype = NF_BF16,
                            CHAIN(OP(SOFTMAX, OVER(LAST))),
                            .exact = true});
}

static void spoil_alternate_rows(ref_array *x)
{
    int64_t length = x->shape.size[1];
    for (int64_t i = 0; i < length; i++)
        x->value[length + i] = -INFINITY;
    x->value[3 * length + length / 2] = INFINITY;
    x->value[5 * length + length / 3] = NAN;
}

static void softmax_of_a_bad_row_is_nan_beside_good_rows(void)
{
    for (int64_t length = 3; length < 50000; length *= 11)
        for (ref_op op = REF_SOFTMAX; op <= REF_LOG_SOFTMAX; op++)
            check_case(&(test_case){.x = {SHAPE(7, length), .edit = spoil_alternate_rows},
                                    CHAIN({.step.op = op, OVER(LAST)})});
}

static void arithmetic_follows_ieee_for_every_special_pair(void)
{
    const numbers special = NUMBERS(NAN, INFINITY, -INFINITY, 0, 1.5, -2, 3e38);
    for (ref_op op = REF_ADD; op <= REF_PRELU; op++) {
        /* Rows of 35 put each pair in vector lanes and in a tail. */
        check_case(&(test_case){
            .x = {SHAPE(7, 35), .data = special},
            CHAIN({.step.op = op, .step.a = 1, .operand = {ALONG(AXIS(0)), .data = special}})});
        for (int64_t i = 0; op <= REF_MAXIMUM && i < special.count - 1; i++)
            check_case(&(test_case){.x = {SHAPE(35), .data = special},
                                    CHAIN({.step.op = op, .step.a = (float)special.values[i]})});
    }
}

/* Huge values ---------------------------------------------------------------------------------- */

static void mean_of_huge_values_is_finite(const void *geometry)
{
    const numbers huge[] = {NUMBERS(FLT_MAX), NUMBERS(-3e38, -2e38, 1e38, -3e38, 1e-3),
                            NUMBERS(1e35, 2e35)};
    lengths each = kernel_lengths(geometry, NF_F32);
    for (int i = 0; i < each.count; i++) {
        for (size_t j = 0; j < COUNT(huge); j++) {
            draft d;
            draft_geometry(&d, geometry, each.at[i] + i % 2, NF_F32);
            draft_statistic(&d, REF_MEAN);
            d.c.x.data = huge[j];
            check_case(&d.c);
        }
    }
}

/* Its square is nine tenths of the largest float. */
static void put_huge_outlier_first(ref_array *x)
{
    x->value[0] = 1.75e19;
}

static void norm_is_right_while_the_squared_deviations_fit(const void *geometry)
{
    lengths each = kernel_lengths(geometry, NF_F32);
    for (int i = 0; i < each.count; i++) {
        draft d;
        draft_geometry(&d, geometry, each.at[i], i % 2 ? NF_BF16 : NF_F32);
        d.c.x.edit = put_huge_outlier_first;
        check_case(&d.c);
    }
}

static void put_largest_outlier_first(ref_array *x)
{
    x->value[0] = 3e38;
}

/* The variance overflows, so as in PyTorch there is no accuracy to speak of. */
static void norm_is_finite_while_the_magnitudes_add_up(const void *geometry)
{
    lengths each = kernel_lengths(geometry, NF_F32);
    for (int i = 0; i < each.count; i++) {
        draft d;
        draft_geometry(&d, geometry, each.at[i], NF_F32);
        d.c.x.edit = put_largest_outlier_first;
        d.steps[0].running_var = d.steps[0].running_mean = (tensor_spec){0};
        trial *t = trial_open(&d.c);
        ref_array *want = &t->y->want;
        for (int64_t j = 0; j < ref_count(&want->shape); j++)
            want->bound[j] = 1e30;
        trial_run(t);
        trial_close(t);
    }
}

/* dy times the first half overflows, but not once the sigmoid's slope has multiplied it. */
static void backward_of_glu_survives_a_huge_half(void)
{
    check_case(
        &(test_case){.x = {SHAPE(35, 2), .data = NUMBERS(-FLT_MAX, -FLT_MAX, 3e38, 0, 3e38, -9)},
                     .y = {.data = NUMBERS(2)},
                     CHAIN(GATE(SIGMOID, -1, SECOND)),
                     .backward = true});
}

/* dy times the quotient overflows, but not the divisor's gradient. */
static void backward_of_division_survives_a_huge_quotient(void)
{
    check_case(&(test_case){.x = {SHAPE(35), .data = NUMBERS(1e38)},
                            .y = {.data = NUMBERS(1e15)},
                            CHAIN(WITH(DIV, FULL, .data = NUMBERS(1e10))),
                            .backward = true});
}

/* Subnormal results ---------------------------------------------------------------------------- */

static void skip_if_the_device_flushes(void)
{
    if (device_flushes_subnormals())
        end_skipped("the device has no subnormal numbers");
}

/* The reference's bounds let 0 pass for anything below 1e-37. This one is relative, besides so
 * many `steps` from one subnormal to the next. Without `exact`, the reference's values count. */
static void check_tiny_results(const test_case *c, double (*exact)(double x), double steps)
{
    trial *t = trial_open(c);
    const buffer *output = c->backward ? t->x->gradient : t->y;
    bool right = trial_run(t);
    for (int64_t i = 0; right && i < ref_count(&output->want.shape); i++) {
        const double want = exact ? exact(t->x->before.value[i]) : output->want.value[i];
        const double got = ref_read(output->result, NF_F32, i);
        right = fabs(got - want) <= 1e-4 * fabs(want) + steps * FLT_TRUE_MIN;
        if (!right) {
            report_failure("element %d is %g, not %g", (int)i, got, want);
            trial_report(t, "a tiny result has lost its accuracy");
        }
    }
    trial_close(t);
}

/* Far enough below 0, each of these curves and slopes is an exponential times a simple factor. */
static double x_times_exp(double x)
{
    return x * exp(x);
}

static double slope_of_x_times_exp(double x)
{
    return (1 + x) * exp(x);
}

static double slope_of_tanh(double x)
{
    return 4 * exp(2 * x);
}

static double gelu_tanh(double x)
{
    return x * exp(sqrt(8 / M_PI) * (x + 0.044715 * x * x * x));
}

static double slope_of_gelu_tanh(double x)
{
    return gelu_tanh(x) * (1 / x + sqrt(8 / M_PI) * (1 + 0.134145 * x * x));
}

/* The normal distribution's share is under a hundredth of this, and PyTorch takes it as 0. */
static double slope_of_gelu(double x)
{
    return x * exp(-x * x / 2) / sqrt(2 * M_PI);
}

static const struct tail {
    const char *name;
    ref_step step;
    double from, to;                           /* the exponential goes from normal to 0 */
    double (*value)(double), (*slope)(double); /* NULL where it is not tiny */
    double steps;                              /* one, times the largest factor */
} tails[] = {
    {"exp", {.op = REF_EXP}, -80, -110, exp, exp, 1},
    {"sigmoid", {.op = REF_SIGMOID}, -80, -110, exp, exp, 1},
    {"softplus", {.op = REF_SOFTPLUS, .a = 1, .b = 20}, -80, -110, exp, exp, 1},
    {"elu", {.op = REF_ELU, .a = 1}, -80, -110, NULL, exp, 1},
    {"tanh", {.op = REF_TANH}, -40, -55, NULL, slope_of_tanh, 4},
    {"silu", {.op = REF_SILU}, -80, -110, x_times_exp, slope_of_x_times_exp, 110},
    {"mish", {.op = REF_MISH}, -80, -110, x_times_exp, slope_of_x_times_exp, 110},
    {"gelu", {.op = REF_GELU}, -12.5, -15, NULL, slope_of_gelu, 6},
    {"gelu_tanh", {.op = REF_GELU_TANH}, -9.5, -11.5, gelu_tanh, slope_of_gelu_tanh, 350},
};

static void keeps_subnormal_results(const void *row)
{
    enum { POINTS = 601 };
    const struct tail *tail = row;
    skip_if_the_device_flushes();
    double x[POINTS];
    for (int i = 0; i < POINTS; i++)
        x[i] = tail->from + (tail->to - tail->from) * i / (POINTS - 1);
    test_case c = {.x = {SHAPE(POINTS), .data = {x, POINTS}}, CHAIN({.step = tail->step})};
    if (tail->value)
        check_tiny_results(&c, tail->value, tail->steps);
    c.backward = true;
    c.y.data = (numbers)NUMBERS(1);
    check_tiny_results(&c, tail->slope, tail->steps);
}

/* The first group has one likely value, and the rest of it lies among the subnormals. */
static void put_likely_value_first(ref_array *x)
{
    x->value[0] = 0;
}

static void softmax_keeps_subnormal_results(const void *geometry)
{
    skip_if_the_device_flushes();
    lengths each = kernel_lengths(geometry, NF_F32);
    for (int i = 0; i < each.count; i++) {
        draft d;
        draft_geometry(&d, geometry, each.at[i], i % 2 ? NF_BF16 : NF_F32);
        draft_statistic(&d, d.c.backward ? REF_LOGSUMEXP : REF_SOFTMAX);
        d.c.x.data = (numbers)NUMBERS(-86, -87.5, -88, -91, -95, -100, -103, -105, -INFINITY);
        d.c.x.edit = put_likely_value_first;
        d.c.y.dtype = d.c.x.gradient.dtype = NF_F32;
        /* A gradient of 1 reaches the statistic, so that it passes back the probabilities. */
        const numbers one = NUMBERS(1), zero = NUMBERS(0);
        if (d.c.backward)
            d.c.y.data = one;
        if (d.c.backward && d.steps[1].step.op == REF_MODULATE)
            d.steps[1].operand.data = zero;
        check_tiny_results(&d.c, NULL, 1);
    }
}

/* With dy of 1 for the likely value alone, each other's gradient is minus its probability. */
static void backward_of_softmax_keeps_subnormal_results(void)
{
    skip_if_the_device_flushes();
    for (ref_op op = REF_SOFTMAX; op <= REF_LOG_SOFTMAX; op++)
        check_tiny_results(&(test_case){.x = {SHAPE(3, 5), .data = NUMBERS(0, -1, -88, -95, -102)},
                                        .y = {.data = NUMBERS(1, 0, 0, 0, 0)},
                                        CHAIN({.step.op = op, OVER(LAST)}),
                                        .backward = true},
                           NULL, 2);
}

void add_numerics_tests(void)
{
    ADD_GEOMETRY_TEST(nan_spoils_only_its_group, NULL, QUICK);
    ADD_GEOMETRY_TEST(nan_and_infinity_stay_in_their_groups, takes_any_statistic, FULL_RUN);
    ADD_GEOMETRY_TEST(masked_chunks_do_not_spoil_softmax, takes_any_statistic, FULL_RUN);
    ADD_TEST(softmax_of_one_unmasked_value_is_one_hot, QUICK);
    ADD_TEST(softmax_of_a_bad_row_is_nan_beside_good_rows, FULL_RUN);
    ADD_TEST(arithmetic_follows_ieee_for_every_special_pair, QUICK);

    ADD_GEOMETRY_TEST(mean_of_huge_values_is_finite, takes_any_statistic, FULL_RUN);
    ADD_GEOMETRY_TEST(norm_is_right_while_the_squared_deviations_fit, NULL, FULL_RUN);
    ADD_GEOMETRY_TEST(norm_is_finite_while_the_magnitudes_add_up, NULL, FULL_RUN);
    ADD_TEST(backward_of_glu_survives_a_huge_half, QUICK);
    ADD_TEST(backward_of_division_survives_a_huge_quotient, QUICK);

    for (size_t i = 0; i < COUNT(tails); i++)
        add_row_test("keeps_subnormal_results", tails[i].name, keeps_subnormal_results, &tails[i],
                     QUICK);
    ADD_GEOMETRY_TEST(softmax_keeps_subnormal_results, takes_any_statistic, FULL_RUN);
    ADD_BACKWARD_TEST(softmax_keeps_subnormal_results, takes_any_statistic, FULL_RUN);
    ADD_TEST(backward_of_softmax_keeps_subnormal_results, QUICK);
}
