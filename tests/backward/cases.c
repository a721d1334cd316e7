/* What only backward has: choices of gradients, their aliasing, kinks, and a dy that is not finite.
 */
#include "harness/geometry.h"

#define HW (AXIS(2) | AXIS(3))
#define NAMED_G .gradient.name = 'g'
#define KINKS .data = NUMBERS(-3, -1, 0, -0.0, 1, 3, 6, 0.5, -4, 7, 2)

/* clang-format off */
static const test_case table[] = {
    /* One tensor in several places */
    {"operand_of_two_steps", .x = {SHAPE(37, 40)},
     CHAIN(WITH(MUL, ALONG(LAST), .name = 'w'), OP(TANH), WITH(ADD, FULL, .name = 'w'))},
    {"operand_of_two_steps_accumulates_with_one_rounding", .x = {SHAPE(37, 40)},
     CHAIN(WITH(MUL, FULL, .name = 'w', ACCUMULATED), OP(SILU), WITH(SUB, FULL, .name = 'w'))},
    {"weight_of_two_norms", .x = {SHAPE(9, 40)},
     CHAIN(RMS_NORM(LAST, .operand.name = 'w'), OP(SILU), LAYER_NORM(LAST, .operand.name = 'w'))},
    {"weight_is_the_bias", .x = {SHAPE(3, 6, 10)}, CHAIN(GROUP_NORM(2, .operand.name = 'w', .bias.name = 'w'))},
    {"weight_of_two_linear_layers", .x = {SHAPE(5, 12)},
     CHAIN(LINEAR(12, .operand.name = 'w'), OP(GELU), LINEAR(12, .operand.name = 'w'))},
    {"x_times_itself", .x = {SHAPE(5, 33), .name = 'x'}, CHAIN(WITH(MUL, FULL, .name = 'x'))},
    {"residual_around_a_norm", .x = {SHAPE(5, 72), .name = 'x'}, CHAIN(LAYER_NORM(LAST), WITH(ADD, FULL, .name = 'x'))},
    {"residual_accumulates", .x = {SHAPE(5, 72), .name = 'x', ACCUMULATED}, CHAIN(RMS_NORM(LAST), WITH(ADD, FULL, .name = 'x'))},
    {"squeeze_and_excite", .x = {SHAPE(2, 6, 5, 7), .name = 'x'},
     CHAIN(OP(MEAN, OVER(HW), KEEP), OP(SIGMOID), WITH(MUL, SHAPE(2, 6, 5, 7), .name = 'x'))},

    /* The one way to use a convolution */
    {"gradients_end_after_a_convolution", .x = {SHAPE(2, 3, 5, 4), NO_GRADIENT},
     CHAIN(BARE_CONV(4, 2, 2, .operand.gradient.mode = GRADIENT_NONE), GROUP_NORM(2), OP(SILU))},

    /* Stores */
    {"store_without_a_gradient", .x = {SHAPE(5, 72)}, CHAIN(WITH(STORE, FULL, NO_GRADIENT), RMS_NORM(LAST))},
    {"store_after_the_norm", .x = {SHAPE(5, 72)}, CHAIN(LAYER_NORM(LAST), WITH(STORE, FULL), OP(GELU))},
    {"store_is_the_last_step", .x = {SHAPE(5, 72)}, CHAIN(OP(TANH), WITH(STORE, FULL, .gradient.layout.order = "10"))},
    {"gradient_of_a_store_is_dy", .x = {SHAPE(5, 72)}, .y = {NAMED_G}, CHAIN(WITH(STORE, FULL, NAMED_G), RMS_NORM(LAST))},
    {"gradient_of_a_store_is_broadcast", .x = {SHAPE(5, 72)},
     CHAIN(WITH(STORE, FULL, .gradient.layout.repeated = AXIS(0)), RMS_NORM(LAST))},
    {"gradient_passes_a_rounding_unrounded", .x = {SHAPE(5, 72)}, .dtype = NF_F32,
     CHAIN(OP(ROUND, .step.dtype = NF_BF16), OP(EXP), WITH(STORE, FULL, .dtype = NF_F16, .gradient.dtype = NF_F32))},

    /* Residuals after a norm */
    {"residual_and_relu", .x = {SHAPE(3, 64, 30, 30), CHANNELS_LAST}, CHAIN(TRAINING_NORM(SAVE_STATS), WITH(ADD, FULL), OP(RELU))},
    {"residual_and_silu", .x = {SHAPE(2, 6, 19, 19)}, CHAIN(GROUP_NORM(2), WITH(ADD, FULL), OP(SILU))},
    {"residual_accumulates_before_relu", .x = {SHAPE(5, 333)}, CHAIN(LAYER_NORM(LAST), WITH(ADD, FULL, ACCUMULATED), OP(RELU))},
    {"constant_residual_and_relu", .x = {SHAPE(5, 333)}, CHAIN(LAYER_NORM(LAST), WITH(ADD, FULL, NO_GRADIENT), OP(RELU))},
    {"residual_with_a_strided_gradient", .x = {SHAPE(5, 333)},
     CHAIN(LAYER_NORM(LAST), WITH(ADD, FULL, .gradient.layout.spacing = 2), OP(RELU))},
    {"residual_and_a_floating_mask", .x = {SHAPE(2, 40, 9, 7), CHANNELS_LAST},
     CHAIN(TRAINING_NORM(), WITH(ADD, FULL), KEEP_AS(0), WITH(LOAD, FULL, KINKS, NO_GRADIENT), KEEP_AS(1),
           WITH_KEPT(LOAD, 0), OP(WHERE, .step.kept = {2}))},
    {"floating_mask_gets_zeros", .x = {SHAPE(5, 333)},
     CHAIN(LAYER_NORM(LAST), KEEP_AS(0), WITH(LOAD, FULL, KINKS), KEEP_AS(1), WITH_KEPT(LOAD, 0), OP(WHERE, .step.kept = {2}))},

    /* A norm's input that is returned too */
    {"returned_input_of_long_rows", .x = {SHAPE(5, 333)}, CHAIN(WITH(STORE, FULL), LAYER_NORM(LAST))},
    {"returned_input_of_short_rows", .x = {SHAPE(37, 64)}, CHAIN(WITH(STORE, FULL), RMS_NORM(LAST))},
    {"returned_input_of_columns", .x = {SHAPE(2, 40, 9, 7), CHANNELS_LAST}, CHAIN(WITH(STORE, FULL), GROUP_NORM(4), OP(SILU))},

    /* dx over another gradient */
    {"dx_over_dy_without_steps", .x = {SHAPE(77), NAMED_G}, .y = {NAMED_G}},
    {"dx_over_dy_with_an_operand", .x = {SHAPE(7, 33), NAMED_G}, .y = {NAMED_G}, CHAIN(WITH(MUL, ALONG(LAST)), OP(SILU))},
    {"dx_over_dy_through_several_passes", .x = {SHAPE(7, 33), NAMED_G}, .y = {NAMED_G},
     CHAIN(LAYER_NORM(LAST), OP(SOFTMAX, OVER(AXIS(0))), RMS_NORM(LAST))},
    {"dx_over_dy_around_a_residual", .x = {SHAPE(7, 33), .name = 'x', NAMED_G}, .y = {NAMED_G},
     CHAIN(LAYER_NORM(LAST), WITH(ADD, FULL, .name = 'x'))},
    {"dx_over_dy_through_a_linear_layer", .x = {SHAPE(70, 67), NAMED_G}, .y = {NAMED_G}, CHAIN(LINEAR(67))},
    {"dx_accumulates_over_dy", .x = {SHAPE(7, 33), NAMED_G, ACCUMULATED}, .y = {NAMED_G}, CHAIN(RMS_NORM(LAST))},
    {"dx_over_the_gradient_of_a_store", .x = {SHAPE(7, 72), NAMED_G},
     CHAIN(WITH(ADD, FULL), WITH(STORE, FULL, NAMED_G), RMS_NORM(LAST))},
    {"dx_over_the_gradient_of_a_later_store", .x = {SHAPE(7, 72), NAMED_G},
     CHAIN(LAYER_NORM(LAST), WITH(STORE, FULL, NAMED_G), OP(SOFTMAX, OVER(AXIS(0))))},

    /* dy in another dtype */
    {"f32_rows_with_a_bf16_dy", .dtype = NF_F32, .x = {SHAPE(7, 333)}, .y = {.dtype = NF_BF16}, CHAIN(LAYER_NORM(LAST))},
    {"f32_rows_with_relu_and_a_bf16_dy", .dtype = NF_F32, .x = {SHAPE(7, 320)}, .y = {.dtype = NF_BF16},
     CHAIN(RMS_NORM(LAST), OP(RELU))},
    {"bf16_images_with_an_f32_dy", .dtype = NF_BF16, .x = {SHAPE(3, 40, 9, 7), CHANNELS_LAST}, .y = {.dtype = NF_F32},
     CHAIN(TRAINING_NORM(), OP(RELU))},
    {"bf16_groups_with_an_f32_dy", .dtype = NF_BF16, .x = {SHAPE(2, 48, 9, 7), CHANNELS_LAST}, .y = {.dtype = NF_F32},
     CHAIN(GROUP_NORM(4))},

    /* Views */
    {"dy_of_a_sum", .x = {SHAPE(7, 72)}, .y = {.layout.repeated = EVERY_AXIS}, CHAIN(LAYER_NORM(LAST), OP(GELU))},
    {"dy_of_a_pool", .x = {SHAPE(2, 12, 5, 7), CHANNELS_LAST}, .y = {.layout.repeated = HW}, CHAIN(GROUP_NORM(3), OP(SILU))},
    {"dy_of_a_sum_through_a_linear_layer", .x = {SHAPE(7, 20)}, .y = {.layout.repeated = EVERY_AXIS}, CHAIN(LINEAR(9))},
    {"dx_in_another_layout", .x = {SHAPE(2, 12, 5, 7), .gradient.layout.order = "0231"}, CHAIN(TRAINING_NORM())},
    {"strided_gradients_of_weights", .x = {SHAPE(7, 40)},
     CHAIN(LAYER_NORM(LAST, .operand.gradient.layout.spacing = 3, .bias.gradient.layout.reversed = AXIS(0)))},
    {"operand_with_a_zero_stride_has_a_full_gradient", .x = {SHAPE(7, 40)}, CHAIN(WITH(MUL, FULL, .layout.repeated = AXIS(0)))},
    {"one_gradient_sums_everything", .x = {SHAPE(300, 257)}, CHAIN(WITH(MUL, ALONG(NO_AXIS)), RMS_NORM(LAST), WITH(PRELU, SHAPE(1)))},

    /* Odd rows that a GPU takes end to end */
    {"odd_planes_with_weights_by_channel", .x = {SHAPE(33, 24, 7, 7)}, CHAIN(BATCH_NORM(), WITH(ADD, FULL), OP(SILU))},
    {"odd_planes_with_a_weight_by_position", .x = {SHAPE(9, 128, 3, 5)}, CHAIN(WITH(MUL, ALONG(HW)), OP(TANH))},
    {"odd_planes_with_both", .x = {SHAPE(40, 8, 3, 3)},
     CHAIN(WITH(MUL, ALONG(AXIS(1)), ACCUMULATED), OP(GELU), WITH(ADD, ALONG(HW)), WITH(MUL, ALONG(AXIS(0)), NO_GRADIENT))},
    {"odd_planes_with_a_gate_for_each", .x = {SHAPE(40, 8, 7, 7)}, CHAIN(WITH(MUL, ALONG(AXIS(0) | AXIS(1))), OP(SILU))},
    {"mean_of_odd_planes", .x = {SHAPE(6, 20, 7, 7), .layout.shift = 1}, CHAIN(OP(SILU), OP(MEAN, OVER(HW)))},
    {"shortest_odd_rows_with_a_mask_for_each", .x = {SHAPE(24, 7)}, CHAIN(OP(EXP), MASKED_FILL(0, ALONG(AXIS(0))))},
    {"norm_over_channels_of_odd_planes", .x = {SHAPE(2, 40, 5, 5)}, CHAIN(WITH(MUL, ALONG(AXIS(0) | AXIS(1))), LAYER_NORM(AXIS(1)))},
    {"norm_over_channels_of_many_small_planes", .x = {SHAPE(70, 24, 5, 5)}, CHAIN(RMS_NORM(AXIS(1)), WITH(MUL, FULL))},
    {"norm_over_many_channels_of_odd_planes", .x = {SHAPE(2, 600, 13, 13)},
     CHAIN(WITH(MUL, ALONG(AXIS(0) | AXIS(1))), RMS_NORM(AXIS(1)), OP(SILU))},
    {"softmax_over_channels_of_long_planes", .x = {SHAPE(1, 19, 1500)},
     CHAIN(WITH(MUL, ALONG(AXIS(1))), WITH(STORE, FULL), OP(LOG_SOFTMAX, OVER(AXIS(1))))},
    {"two_norms_over_channels_of_odd_planes", .x = {SHAPE(2, 100, 7, 7)},
     CHAIN(RMS_NORM(AXIS(1)), OP(GELU), LAYER_NORM(AXIS(1)))},
    {"sigmoid_of_a_gate_for_each_plane", .x = {SHAPE(3, 8, 1, 1)},
     CHAIN(OP(SIGMOID), WITH(MUL, SHAPE(3, 8, 6, 6)))},
    {"mean_of_odd_planes_of_one_value", .x = {SHAPE(6, 20, 7, 7), .layout.repeated = EVERY_AXIS}, CHAIN(OP(MEAN, OVER(HW)))},
    {"loss_of_odd_classes", .x = {SHAPE(16, 1001)}, CHAIN(LOSS(-1, MEAN, -100))},
    {"batch_norm_of_odd_planes", .x = {SHAPE(170, 8, 7, 7)}, CHAIN(TRAINING_NORM(SAVE_STATS), WITH(ADD, FULL), OP(SILU))},
    {"batch_norm_of_larger_odd_planes", .x = {SHAPE(50, 4, 13, 13)}, CHAIN(WITH(MUL, ALONG(HW)), TRAINING_NORM())},

    /* Values that no gradient depends on */
    {"masked_mean", .x = {SHAPE(3, 50, 24)},
     CHAIN(WITH(MUL, ALONG(AXIS(0) | AXIS(1)), NO_GRADIENT), OP(SUM, OVER(AXIS(1)), KEEP), KEEP_AS(0),
           WITH(LOAD, SHAPE(3, 50, 1), NO_GRADIENT), OP(EXP), OP(SUM, OVER(AXIS(1)), KEEP), KEEP_AS(1), WITH_KEPT(LOAD, 0), WITH_KEPT(DIV, 1))},
    {"mean_by_weights_that_learn", .x = {SHAPE(3, 50, 24)},
     CHAIN(OP(SUM, OVER(AXIS(1)), KEEP), KEEP_AS(0),
           WITH(LOAD, SHAPE(3, 50, 1)), OP(EXP), OP(SUM, OVER(AXIS(1)), KEEP), KEEP_AS(1), WITH_KEPT(LOAD, 0), WITH_KEPT(DIV, 1))},

    /* Kinks and ties, met exactly */
    {"ties_of_minimum_and_maximum", .x = {SHAPE(4, 33), KINKS},
     CHAIN(WITH(MINIMUM, FULL, .data = NUMBERS(1, 3, 0)), WITH(MAXIMUM, ALONG(LAST), .data = NUMBERS(0, -1)))},
    {"ties_with_scalars", .x = {SHAPE(35), KINKS}, CHAIN(SCALAR(MINIMUM, 3), SCALAR(MAXIMUM, -1))},
    {"prelu_at_zero", .x = {SHAPE(4, 3, 11), KINKS}, CHAIN(WITH(PRELU, SHAPE(3)))},
    {"relu6_at_its_limits", .x = {SHAPE(35), KINKS}, CHAIN(OP(HARDTANH, .step.b = 6))},
    {"gate_keeps_its_activations_limits", .x = {SHAPE(2, 35), KINKS}, CHAIN(GATE(HARDTANH, 0, FIRST, .step.b = 6))},
    {"softplus_at_its_threshold", .x = {SHAPE(35), KINKS}, CHAIN(OP(SOFTPLUS, .step.a = 2, .step.b = 1))},
    {"l1_normalize_at_zero", .x = {SHAPE(3, 35), KINKS}, CHAIN(OP(L1_NORMALIZE, OVER(LAST), EPS))},
    {"amax_shares_among_ties", .x = {SHAPE(5, 35), KINKS}, CHAIN(OP(AMAX, OVER(LAST)))},
    {"amin_shares_among_ties", .x = {SHAPE(35, 5), KINKS}, CHAIN(OP(AMIN, OVER(AXIS(0)), KEEP))},
    {"amax_shares_among_many_ties", .x = {SHAPE(2, 40001), KINKS}, CHAIN(OP(AMAX, OVER(LAST)))},
    {"ties_after_other_steps", .x = {SHAPE(2, 3000, 24), KINKS}, CHAIN(OP(RELU), OP(AMIN, OVER(AXIS(1))))},
    {"ties_in_a_few_rows", .x = {SHAPE(70, 200), KINKS}, CHAIN(OP(ABS), OP(AMAX, OVER(AXIS(0)), KEEP), OP(SILU))},
    {"ties_in_long_rows", .x = {SHAPE(2, 40008), KINKS}, CHAIN(OP(ABS), OP(AMAX, OVER(LAST)))},
    {"spread_of_long_columns", .x = {SHAPE(2, 300, 40)}, CHAIN(WITH(MUL, ALONG(AXIS(1))), OP(VAR, OVER(AXIS(1))), OP(SQRT))},
    {"logsumexp_of_long_rows", .x = {SHAPE(5, 20000)}, CHAIN(WITH(ADD, ALONG(LAST)), OP(LOGSUMEXP, OVER(LAST)))},
    {"amax_shares_among_infinities", .x = {SHAPE(3, 3), .data = NUMBERS(-INFINITY, -INFINITY, -INFINITY, INFINITY, 1, INFINITY, 2, -INFINITY, 1)},
     CHAIN(OP(AMAX, OVER(LAST)))},

    /* Values that are not finite */
    {"nan_takes_the_group_of_amax", .x = {SHAPE(2, 3), .data = NUMBERS(1, NAN, 2, 3, 5, 4)}, CHAIN(OP(AMAX, OVER(LAST)))},
    {"nan_takes_the_group_of_a_norm", .x = {SHAPE(2, 3), .data = NUMBERS(1, NAN, 2, 3, 5, 4)}, CHAIN(LAYER_NORM(LAST))},
    {"nan_passes_minimum_to_both", .x = {SHAPE(21), .data = NUMBERS(1, NAN, 2)}, CHAIN(WITH(MINIMUM, FULL, .data = NUMBERS(NAN, 1.5)))},
    {"masked_log_softmax", .x = {SHAPE(3, 70), .data = NUMBERS(1, -INFINITY, 0.5, -2)}, CHAIN(OP(LOG_SOFTMAX, OVER(LAST)))},
    {"masked_logsumexp", .x = {SHAPE(70, 3), .data = NUMBERS(1, -INFINITY, 0.5, -2)}, CHAIN(OP(LOGSUMEXP, OVER(AXIS(0))))},
    {"relu_blocks_a_nan_in_dy", .x = {SHAPE(35), KINKS}, .y = {.data = NUMBERS(NAN, INFINITY)}, CHAIN(OP(RELU))},

    /* Empty tensors */
    {"empty_batch_gives_weights_zero", .x = {SHAPE(0, 6, 4)}, CHAIN(WITH(MUL, ALONG(LAST)), GROUP_NORM(2), LINEAR(3))},
    {"empty_batch_adds_nothing", .x = {SHAPE(0, 8), ACCUMULATED},
     CHAIN(LAYER_NORM(LAST, .operand.gradient.mode = GRADIENT_ADDED))},
    {"empty_y_leaves_the_gradient_of_a_store", .x = {SHAPE(3, 1)}, CHAIN(OP(TANH), WITH(STORE, FULL), WITH(MUL, SHAPE(0)))},
};
/* clang-format on */

static void check_in_each_dtype(const void *row)
{
    test_case c = *(const test_case *)row;
    c.backward = true;
    for (size_t i = 0, count = c.dtype ? 1 : target.quick ? 2 : COUNT(all_dtypes); i < count; i++) {
        c.dtype = all_dtypes[i];
        check_case(&c);
    }
}

/* Runs the edited geometry, resident and split. */
static void check_short_and_long(const test_case *geometry, void (*edit)(draft *d))
{
    lengths both = short_and_long(geometry, NF_F32);
    for (int i = 0; i < both.count; i++) {
        draft d;
        draft_geometry(&d, geometry, both.at[i], NF_F32);
        edit(&d);
        check_case(&d.c);
    }
}

static void put_dx_over_dy(draft *d)
{
    d->c.x.gradient.name = d->c.y.gradient.name = 'g';
    d->steps[0].operand.gradient.mode = GRADIENT_ADDED;
    draft_prepend(d, (case_step)WITH(MUL, ALONG(AXIS(1))));
}

static void dx_may_be_dy(const void *geometry)
{
    check_short_and_long(geometry, put_dx_over_dy);
}

static void spoil_two_values(ref_array *dy)
{
    dy->value[0] = INFINITY;
    dy->value[ref_count(&dy->shape) / 4] = NAN;
}

static void spoil_dy(draft *d)
{
    d->c.y.edit = spoil_two_values;
    d->c.nan_is_infinity = true;
}

/* A loss scaler looks for them in the gradients. */
static void inf_and_nan_in_dy_are_not_lost(const void *geometry)
{
    check_short_and_long(geometry, spoil_dy);
}

static void mask_most_values(ref_array *x)
{
    for (int64_t i = 0, count = ref_count(&x->shape); i < count; i++)
        if (i % 5 == 0 || (i > count / 8 && i < count / 3))
            x->value[i] = -INFINITY;
}

static void mask_a_softmax(draft *d)
{
    draft_statistic(d, REF_SOFTMAX);
    d->c.x.edit = mask_most_values;
}

static bool names_its_axes(const test_case *geometry)
{
    return is_one_norm(geometry) && takes_any_statistic(geometry);
}

static void masked_values_get_no_gradient(const void *geometry)
{
    check_short_and_long(geometry, mask_a_softmax);
}

/* Every subset of x, an operand before the norm, its weight and its bias. */
static void each_gradient_is_optional_and_may_accumulate(const void *geometry)
{
    for (int subset = 0; subset < 16; subset++) {
        draft d;
        draft_geometry(&d, geometry, subset % 3 ? 24 : 21, all_dtypes[subset / 3 % 3]);
        draft_prepend(&d, (case_step)WITH(MUL, ALONG(subset % 5 ? EVERY_AXIS : AXIS(0))));
        tensor_spec *specs[] = {&d.c.x, &d.steps[0].operand, &d.steps[1].operand, &d.steps[1].bias};
        for (int i = 0; i < 4; i++)
            specs[i]->gradient.mode = !(subset >> i & 1)      ? GRADIENT_NONE
                                      : (subset + i) % 3 == 0 ? GRADIENT_ADDED
                                                              : GRADIENT_WRITTEN;
        check_case(&d.c);
    }
}

static void target_of_a_store_needs_no_memory(void)
{
    test_case c = {.x = {SHAPE(5, 72)},
                   CHAIN(WITH(ADD, FULL), WITH(STORE, FULL), RMS_NORM(LAST)),
                   .backward = true};
    trial *t = trial_open(&c);
    t->tensors[1][REF_OPERAND]->view.data = NULL;
    trial_run(t);
    trial_close(t);
}

/* All but LayerNorm over several axes that lie apart. */
static bool is_usual(const test_case *geometry)
{
    unsigned axes = geometry->steps[0].step.axes;
    return (axes & (axes - 1)) == 0;
}

static void usual_layers_take_one_pass(const void *geometry)
{
    draft d;
    draft_geometry(&d, geometry, 64, NF_BF16);
    trial *t = trial_open(&d.c);
    char text[16];
    assert_ok(trial_explain(t, text, sizeof text));
    if (strncmp(text, "1 pass ", 7) != 0)
        trial_report(t, "backward takes several passes");
    trial_close(t);
}

void add_backward_cases_tests(void)
{
    for (size_t i = 0; i < COUNT(table); i++)
        add_row_test(NULL, table[i].name, check_in_each_dtype, &table[i], QUICK);
    ADD_BACKWARD_TEST(dx_may_be_dy, NULL, FULL_RUN);
    ADD_BACKWARD_TEST(inf_and_nan_in_dy_are_not_lost, NULL, FULL_RUN);
    ADD_BACKWARD_TEST(masked_values_get_no_gradient, names_its_axes, FULL_RUN);
    ADD_BACKWARD_TEST(each_gradient_is_optional_and_may_accumulate, NULL, QUICK);
    ADD_TEST(target_of_a_store_needs_no_memory, QUICK);
    ADD_BACKWARD_TEST(usual_layers_take_one_pass, is_usual, QUICK);
}
