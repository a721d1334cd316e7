/* Linear: shapes, views, dtypes, epilogues and hard data. Every y holds NaN before the call. */
#include "harness/routes.h"

static void rows_of_every_size(ref_array *array)
{
    for (int64_t i = 0; i < ref_count(&array->shape); i++)
        array->value[i] *= pow(10, (double)(i / array->shape.size[1] % 25 - 12));
}

/* The weight's huge values meet only zeros, so the result is made of its small ones. */
static void first_column_huge(ref_array *array)
{
    for (int64_t i = 0; i < ref_count(&array->shape); i++)
        array->value[i] *= i % array->shape.size[1] == 0 ? 1e12 : 1e-12;
}

static void first_column_zero(ref_array *array)
{
    for (int64_t i = 0; i < ref_count(&array->shape); i += array->shape.size[1])
        array->value[i] = 0;
}

/* Rows with +inf, -inf, both, NaN and zeros. Most rows stay finite. */
static void not_finite(ref_array *array)
{
    int64_t k = array->shape.size[1], last = ref_count(&array->shape) - 1;
    array->value[1 * k + 2] = INFINITY;
    array->value[2 * k + k / 2] = -INFINITY;
    array->value[3 * k] = array->value[last] = INFINITY;
    array->value[4 * k - 1] = -INFINITY;
    array->value[4 * k + 5] = NAN;
    memset(array->value + 5 * k, 0, (size_t)k * sizeof *array->value);
}

static void small_integers(ref_array *array)
{
    for (int64_t i = 0; i < ref_count(&array->shape); i++)
        array->value[i] = (double)((i * i + i / 7) % 15 - 7);
}

#define F32 .dtype = NF_F32
#define WEIGHT_ORDER(text) .operand.layout.order = text
#define SMALL_BF16 .x = {SHAPE(5, 17)}, .dtype = NF_BF16
#define POSITIVE .operand.mean = 1, .operand.spread = 0.25
#define W4_TAIL(groups) GROUP_NORM(groups), OP(SILU), WITH(MUL, ALONG(LAST)), OP(SILU)
#define W5_TAIL SCALAR(SUB, 2), SCALAR(MUL, 1.5f), OP(RELU)
#define FOUR_OPERANDS                                                                              \
    WITH(ADD, FULL), WITH(MUL, ALONG(LAST)), WITH(SUB, ALONG(AXIS(0))), WITH(ADD, FULL)

/* clang-format off */
static const test_case small_cases[] = {
    {"w4", .x = {SHAPE(7, 45)}, CHAIN(LINEAR(51), W4_TAIL(3)), .passes = 2},
    {"w5", .x = {SHAPE(7, 45), .spread = 4}, CHAIN(LINEAR(51), W5_TAIL), .passes = 1},
    {"known_values", .x = {SHAPE(2, 3), .data = NUMBERS(1, 2, 3, 4, 5, 6)},
     CHAIN(LINEAR(2, .operand.data = NUMBERS(1, 0, -1, 2, 1, 0), .bias.data = NUMBERS(10, 20))),
     .expect = NUMBERS(8, 24, 8, 33)},
    {"without_a_bias", .x = {SHAPE(5, 19)}, CHAIN(BARE_LINEAR(23)), .passes = 1},
    {"of_a_vector", .x = {SHAPE(67)}, CHAIN(LINEAR(35), OP(GELU)), .passes = 1},
    {"of_one_feature", .x = {SHAPE(9, 1)}, CHAIN(LINEAR(11))},
    {"to_one_feature", .x = {SHAPE(9, 70)}, CHAIN(LINEAR(1))},
    {"of_single_values", .x = {SHAPE(1, 1)}, CHAIN(LINEAR(1))},
    {"leading_axes_are_rows", .x = {SHAPE(2, 3, 1, 5, 17)}, CHAIN(LINEAR(13), OP(TANH)), .passes = 1},
    {"no_features_give_the_bias", .x = {SHAPE(4, 0)}, CHAIN(LINEAR(3, .bias.data = NUMBERS(1, 2, 3))),
     .expect = NUMBERS(1, 2, 3)},
    {"no_features_and_no_bias_give_zero", .x = {SHAPE(4, 0)}, CHAIN(BARE_LINEAR(3)), .expect = NUMBERS(0)},
    {"no_rows", .x = {SHAPE(0, 5)}, CHAIN(LINEAR(3), OP(RELU))},
    {"no_outputs_still_store_what_came_before", .x = {SHAPE(4, 5)}, CHAIN(OP(RELU), WITH(STORE, FULL), LINEAR(0))},

    /* Views */
    {"transposed_x", .x = {SHAPE(21, 37), TRANSPOSED}, .y = {ROW_MAJOR}, CHAIN(LINEAR(19, WEIGHT_ORDER("01"))), .passes = 1},
    {"transposed_weight", .x = {SHAPE(21, 37)}, CHAIN(LINEAR(19, WEIGHT_ORDER("10"))), .passes = 1},
    {"transposed_y", .x = {SHAPE(21, 37)}, .y = {TRANSPOSED}, CHAIN(LINEAR(19), WITH(ADD, FULL)), .passes = 1},
    {"all_transposed", .x = {SHAPE(21, 37), TRANSPOSED}, CHAIN(LINEAR(19), WITH(ADD, FULL)), .passes = 1},
    {"slices_at_odd_addresses", .x = {SHAPE(20, 32), .layout = {.gap = {0, 3}, .shift = 1}},
     .y = {.layout = {.gap = {0, 5}, .shift = 3}},
     CHAIN(LINEAR(24, .operand.layout = {.gap = {0, 1}, .shift = 1}, .bias.layout.shift = 1)), .passes = 1},
    {"no_unit_stride", .x = {SHAPE(9, 20), .layout.spacing = 2}, .y = {.layout.spacing = 3},
     CHAIN(LINEAR(14, .operand.layout.spacing = 2, .bias.layout.spacing = 2)), .passes = 1},
    {"negative_strides", .x = {SHAPE(9, 20), .layout.reversed = AXIS(1)}, .y = {.layout.reversed = AXIS(0)},
     CHAIN(LINEAR(14, .operand.layout.reversed = AXIS(0) | AXIS(1))), .passes = 1},
    {"zero_strides", .x = {SHAPE(9, 20), .layout.repeated = AXIS(0)}, CHAIN(LINEAR(14, .operand.layout.repeated = AXIS(1)))},
    {"x_that_is_no_matrix_is_copied", .x = {SHAPE(3, 5, 18), .layout.gap = {0, 2}}, CHAIN(LINEAR(7)), .passes = 2},
    {"y_that_is_no_matrix", .x = {SHAPE(3, 5, 18)}, .y = {.layout.order = "102"}, CHAIN(LINEAR(7)), .passes = 2},

    /* Around the product */
    {"residual_and_store_are_its_epilogue", .x = {SHAPE(2, 9, 26)},
     CHAIN(LINEAR(31), WITH(ADD, FULL), WITH(STORE, FULL), OP(SILU)), .passes = 1},
    {"operand_that_is_no_matrix", .x = {SHAPE(3, 5, 18)}, CHAIN(LINEAR(7), WITH(MUL, ALONG(AXIS(0) | LAST))), .passes = 2},
    {"more_operands_than_an_epilogue_holds", .x = {SHAPE(6, 18)}, CHAIN(LINEAR(7), FOUR_OPERANDS, FOUR_OPERANDS), .passes = 2},
    {"result_is_broadcast", .x = {SHAPE(6, 18)}, CHAIN(LINEAR(7), WITH(ADD, SHAPE(3, 1, 7)))},
    {"result_gains_an_axis", .x = {SHAPE(6, 18)}, CHAIN(LINEAR(7), WITH(ADD, SHAPE(1, 1, 7))), .passes = 1},
    {"norm_before_it", .x = {SHAPE(2, 5, 33)}, CHAIN(RMS_NORM(LAST), LINEAR(21), OP(GELU)), .passes = 2},
    {"reduction_before_it", .x = {SHAPE(3, 10, 4, 5), CHANNELS_LAST}, CHAIN(OP(MEAN, OVER(AXIS(2) | AXIS(3))), LINEAR(7)), .passes = 2},
    {"softmax_after_it", .x = {SHAPE(5, 33)}, CHAIN(LINEAR(21), OP(SOFTMAX, OVER(LAST))), .passes = 2},
    {"gated_mlp", .x = {SHAPE(5, 17)}, CHAIN(LINEAR(42), GATE(SILU, -1, FIRST), LINEAR(17)), .passes = 3},
    {"three_in_a_row", .x = {SHAPE(5, 17)}, CHAIN(LINEAR(17), OP(RELU), LINEAR(17), LINEAR(9)), .passes = 3},
    {"rounded_between_two", .x = {SHAPE(5, 17)}, .dtype = NF_BF16,
     CHAIN(LINEAR(24), OP(GELU), OP(ROUND, .step.dtype = NF_BF16), LINEAR(9), OP(RELU), LINEAR(5)), .passes = 3},
    {"stored_before_it", .x = {SHAPE(5, 17)}, CHAIN(WITH(ADD, FULL), WITH(STORE, FULL), LINEAR(9)), .passes = 2},
    {"in_place", .x = {SHAPE(70, 67), .name = 'x'}, .y = {.name = 'x'}, CHAIN(LINEAR(67), OP(RELU)), .passes = 2},
    {"stores_over_x", .x = {SHAPE(70, 67), .name = 'x'},
     CHAIN(LINEAR(67), WITH(ADD, FULL, .name = 'x'), WITH(STORE, FULL, .name = 'x'), LINEAR(5))},
    {"accumulates_into_y", .x = {SHAPE(21, 37)}, .y = {.name = 'y'}, CHAIN(LINEAR(19), WITH(ADD, FULL, .name = 'y')), .passes = 1},
    {"small_with_infinities_and_nan", .x = {SHAPE(9, 21), .edit = not_finite}, CHAIN(LINEAR(11, .operand.edit = not_finite))},
    {"shallow_whole_tiles", .x = {SHAPE(256, 40)}, CHAIN(LINEAR(256))},
    {"several_tiles", .x = {SHAPE(136, 72)}, CHAIN(LINEAR(144), OP(RELU))},
};

/* Large enough for several tiles in each direction, and for threads. */
#define TILED SHAPE(260, 328)

static const test_case large_cases[] = {
    {"whole_tiles", .x = {SHAPE(256, 512), .spread = 4}, CHAIN(LINEAR(512), W5_TAIL), .passes = 1},
    {"ragged_tiles", .x = {SHAPE(259, 331)}, CHAIN(LINEAR(269), WITH(ADD, FULL), OP(GELU)), .passes = 1},
    {"a_tile_for_each_multiprocessor", .x = {SHAPE(1530, 47)}, F32, CHAIN(LINEAR(1532))},
    {"tiles_then_a_norm", .x = {TILED}, F32, CHAIN(LINEAR(288), W4_TAIL(9)), .passes = 2},
    {"tiles_of_transposed_factors", .x = {SHAPE(264, 328), TRANSPOSED}, .y = {ROW_MAJOR}, CHAIN(LINEAR(272))},
    {"tiles_into_a_transposed_y", .x = {TILED}, .y = {TRANSPOSED}, F32, CHAIN(LINEAR(264))},
    {"tiles_at_odd_addresses", .x = {TILED, .layout.shift = 1}, .y = {.layout.shift = 1}, CHAIN(LINEAR(264, .operand.layout.shift = 1))},
    {"tiles_accumulate_into_y", .x = {TILED}, .y = {.name = 'y'}, CHAIN(LINEAR(264), WITH(ADD, FULL, .name = 'y'))},
    {"one_token", .x = {SHAPE(1, 1024)}, CHAIN(LINEAR(520), OP(SILU))},
    {"a_few_tokens", .x = {SHAPE(5, 1031)}, CHAIN(LINEAR(301))},
    {"rows_beyond_65535", .x = {SHAPE(70001, 3)}, F32, CHAIN(LINEAR(2))},
    {"outputs_beyond_65535", .x = {SHAPE(2, 3)}, F32, CHAIN(LINEAR(70001))},
    {"tf32_allowed", .x = {TILED}, F32, CHAIN(LINEAR(264, .step.tf32 = true), OP(RELU))},
    {"integers_are_exact", .x = {TILED, .edit = small_integers}, .y = {F32},
     CHAIN(BARE_LINEAR(264, .operand.edit = small_integers)), .exact = true},

    /* Hard data */
    {"all_positive", .x = {SHAPE(130, 8192), .mean = 1, .spread = 0.25}, F32, CHAIN(LINEAR(136, POSITIVE))},
    {"all_positive_bf16", .x = {SHAPE(66, 8192), .mean = 1, .spread = 0.25}, .y = {F32}, .dtype = NF_BF16, CHAIN(LINEAR(72, POSITIVE))},
    {"all_positive_and_very_long", .x = {SHAPE(3, 200003), .mean = 1, .spread = 0.25}, F32, CHAIN(LINEAR(5, POSITIVE))},
    {"wide_range_in_x", .x = {TILED, .edit = falling}, F32, CHAIN(BARE_LINEAR(264))},
    {"wide_range_in_the_weight", .x = {TILED}, F32, CHAIN(BARE_LINEAR(264, .operand.edit = rising))},
    {"wide_ranges_that_cancel", .x = {TILED, .edit = falling}, F32, CHAIN(BARE_LINEAR(264, .operand.edit = rising))},
    {"rows_of_every_size", .x = {TILED, .edit = rows_of_every_size}, F32, CHAIN(BARE_LINEAR(264, .operand.edit = rows_of_every_size))},
    {"only_small_values_of_x_count", .x = {TILED, .edit = first_column_huge}, F32, CHAIN(BARE_LINEAR(264, .operand.edit = first_column_zero))},
    {"only_small_weights_count", .x = {TILED, .edit = first_column_zero}, F32, CHAIN(BARE_LINEAR(264, .operand.edit = first_column_huge))},
    {"infinities_and_nan_in_x", .x = {TILED, .edit = not_finite}, CHAIN(LINEAR(264))},
    {"infinities_and_nan_in_the_weight", .x = {TILED}, CHAIN(LINEAR(264, .operand.edit = not_finite), OP(RELU))},
};
/* clang-format on */

static void dtypes_mix(void)
{
    static const ref_shape shapes[] = {SIZES(6, 21), SIZES(130, 72)};
    for (int mix = 0; mix < 27; mix += target.quick ? 5 : 1) {
        for (size_t i = 0; i < COUNT(shapes); i++)
            check_product(
                &(test_case){.x = {.shape = shapes[i], .dtype = all_dtypes[mix % 3]},
                             .y = {.dtype = all_dtypes[mix / 9]},
                             CHAIN(LINEAR(i ? 136 : 19, .operand.dtype = all_dtypes[mix / 3 % 3],
                                          .bias.dtype = all_dtypes[(mix + 1) % 3])),
                             .passes = 1});
    }
}

/* On the CPU each tensor also touches a protected page. */
static void sizes_around_tile_edges(void)
{
    static const int sizes[] = {1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129};
    uint64_t state = 1;
    for (int i = 0; i < (target.quick ? 6 : 90); i++) {
        int m = sizes[i % COUNT(sizes)], n = sizes[ref_random(&state) % COUNT(sizes)];
        int k = sizes[ref_random(&state) % COUNT(sizes)];
        check_product(&(test_case){
            .x = {SHAPE(m, k)},
            .dtype = all_dtypes[ref_random(&state) % 3],
            .fence = target.device.backend == NF_BACKEND_CPU ? FENCE_AFTER + i % 2 : NO_FENCE,
            CHAIN(LINEAR(n))});
    }
}

static void expect_explained(const test_case *c, const char *words)
{
    char text[EXPLAIN_TEXT];
    trial *t = trial_open(c);
    assert_ok(nf_explain(RUN_ARGUMENTS(t), text, sizeof text, NULL));
    if (!strstr(text, words))
        report_failure("\"%s\" is missing from:\n%s", words, text);
    trial_close(t);
}

static void rounded_value_keeps_its_dtype(void)
{
    expect_explained(&(test_case){SMALL_BF16, CHAIN(RMS_NORM(LAST), LINEAR(9))},
                     "multiply f32 by bf16");
    expect_explained(&(test_case){SMALL_BF16, CHAIN(RMS_NORM(LAST),
                                                    OP(ROUND, .step.dtype = NF_BF16), LINEAR(9))},
                     "multiply bf16 by bf16");
    expect_explained(&(test_case){SMALL_BF16, CHAIN(WITH(STORE, FULL, .dtype = NF_F16), LINEAR(9))},
                     "multiply f16 by bf16");
}

static void tf32_is_never_the_default(void)
{
    expect_explained(&(test_case){.x = {SHAPE(5, 17)}, CHAIN(LINEAR(9))}, "by f32, add");
    expect_explained(&(test_case){.x = {SHAPE(5, 17)}, CHAIN(LINEAR(9, .step.tf32 = true))},
                     "TF32 allowed");
}

static size_t checked_scratch_bytes(const test_case *c)
{
    size_t bytes;
    trial *t = trial_open(c);
    assert_ok(nf_scratch_size(RUN_ARGUMENTS(t), &bytes));
    trial_run(t);
    trial_close(t);
    return bytes;
}

static void sums_wait_for_a_norm_in_y_where_it_is_free(void)
{
#define X .x = { SHAPE(6, 10, 24) }
#define NORMED LINEAR(40), OP(RELU), LAYER_NORM(LAST)
    /* clang-format off */
    const test_case in_scratch[] = {
        {X, .y = {.dtype = NF_BF16}, CHAIN(NORMED)},
        {X, .y = {.layout.order = "021"}, CHAIN(NORMED)},
        {X, .y = {.name = 'y'}, CHAIN(NORMED, WITH(ADD, FULL, .name = 'y'))},
        {X, CHAIN(NORMED, LINEAR(40))},
    };
    /* clang-format on */
    const size_t sums = sizeof(float[6][10][40]);
    const size_t least = checked_scratch_bytes(&(test_case){X, CHAIN(NORMED, WITH(ADD, FULL))});
    for (size_t i = 0; i < COUNT(in_scratch); i++)
        assert_true(checked_scratch_bytes(&in_scratch[i]) >= least + sums);
#undef X
#undef NORMED
}

/* It starts as NaN, and an outside library must not read that. */
static void callers_scratch_suffices(void)
{
    trial *t = trial_open(&(test_case){.x = {TILED}, CHAIN(OP(TANH), LINEAR(288), W4_TAIL(9))});
    for (int route = 0; trial_take_route(t, route); route++) {
        size_t bytes;
        require(trial_load(t));
        assert_ok(nf_scratch_size(RUN_ARGUMENTS(t), &bytes));
        buffer scratch = {.label = "scratch", .spec = {SHAPE((int64_t)(bytes + 3) / 4), F32}};
        buffer_lay_out(&scratch, false);
        buffer_fill(&scratch, 0, 0);
        assert_ok(buffer_allocate(&scratch, t->context, NO_FENCE));
        assert_ok(buffer_upload(&scratch, t->stream));
        nf_run_options options = {.size = sizeof options, .scratch = &scratch.view};
        assert_ok(nf_run_with(RUN_ARGUMENTS(t), &options));
        trial_check(t);
        buffer_free(&scratch, t->context);
    }
    trial_close(t);
}

/* llvmpipe ends long loops early, and must say so. */
static void very_long_sum_is_right_or_reported(void)
{
    trial *t = trial_open(&(test_case){.x = {SHAPE(1, 1 << 20)}, CHAIN(LINEAR(1))});
    if (target_is_llvmpipe()) {
        assert_ok(trial_call(t, NULL));
        expect_error(nf_stream_wait(t->stream), NF_ERROR_DEVICE, "loops short");
        assert_ok(nf_stream_wait(t->stream));
    } else {
        trial_run(t);
    }
    trial_close(t);
}

static void check_backward(const void *row)
{
    test_case c = *(const test_case *)row;
    c.backward = true;
    c.nan_is_infinity = c.x.edit == not_finite;
    for (size_t i = 0; i < (target.quick ? 1 : 2); i++) {
        c.dtype = all_dtypes[i];
        check_product(&c);
    }
}

/* Each of the three products is of another shape, and has its factors transposed in another way. */
static void backward_of_many_tiles(void)
{
    check_backward(&(test_case){.x = {SHAPE(259, 136)}, CHAIN(LINEAR(144), W4_TAIL(9))});
    check_backward(&(test_case){.x = {SHAPE(1, 520)},
                                CHAIN(LINEAR(264, .operand.gradient.mode = GRADIENT_ADDED))});
    check_backward(&(test_case){.x = {SHAPE(70001, 3)}, CHAIN(LINEAR(2))});
    check_backward(&(test_case){.x = {SHAPE(130, 72)}, CHAIN(LINEAR(136, .step.tf32 = true))});
}

void add_products_linear_tests(void)
{
    add_product_cases(small_cases, COUNT(small_cases), QUICK);
    add_product_cases(large_cases, COUNT(large_cases), FULL_RUN);
    ADD_TEST(dtypes_mix, QUICK);
    ADD_TEST(sizes_around_tile_edges, QUICK);
    ADD_TEST(rounded_value_keeps_its_dtype, QUICK);
    ADD_TEST(tf32_is_never_the_default, QUICK);
    ADD_TEST(very_long_sum_is_right_or_reported, QUICK);
    ADD_TEST(sums_wait_for_a_norm_in_y_where_it_is_free, QUICK);
    ADD_TEST(callers_scratch_suffices, FULL_RUN);
    for (size_t i = 0; i < COUNT(small_cases); i++)
        add_row_test("backward", small_cases[i].name, check_backward, &small_cases[i], QUICK);
    ADD_TEST(backward_of_many_tiles, FULL_RUN);
}
