/* Masks that select, and the softmax that goes with them. */
#include "harness/table.h"

#define ROWS .x = {SHAPE(5, 96)}
#define ONE_PASS .passes = 1, .backward_passes = 1
#define SOFTMAX OP(SOFTMAX, OVER(LAST))
#define WHERE(condition, ...) OP(WHERE, .operand = {ALONG(condition)}, __VA_ARGS__)
#define ODD_ONES FULL, .data = NUMBERS(0, 1)
#define COUNTING(...) .dtype = NF_F32, .x = {SHAPE(__VA_ARGS__), .data = NUMBERS(1, 2, 3, 4)}

/* clang-format off */
static const test_case table[] = {
    {"fill_in_vectors_of_8", ROWS, ONE_PASS, CHAIN(MASKED_FILL(-3, FULL))},
    {"fill_in_vectors_of_4", .x = {SHAPE(5, 36), .layout.gap[1] = 4}, CHAIN(MASKED_FILL(-3, ALONG(LAST)))},
    {"fill_of_odd_length", .x = {SHAPE(7, 33)}, CHAIN(OP(TANH), MASKED_FILL(2, ALONG(LAST)), OP(EXP))},
    {"fill_of_whole_rows", ROWS, CHAIN(MASKED_FILL(0, ALONG(AXIS(0))))},
    {"fill_by_an_unaligned_mask", ROWS, CHAIN(MASKED_FILL(0, FULL, .layout.shift = 3))},
    {"fill_by_a_transposed_mask", .x = {SHAPE(40, 48)}, CHAIN(MASKED_FILL(0, FULL, TRANSPOSED))},
    {"fill_by_a_reversed_mask", ROWS, CHAIN(MASKED_FILL(0, FULL, .layout = {.reversed = AXIS(1), .spacing = 2}))},
    {"fill_grows_the_value", .x = {SHAPE(1, 24)}, CHAIN(MASKED_FILL(1, SHAPE(3, 5, 1)))},
    {"fill_of_a_scalar", CHAIN(MASKED_FILL(1, ALONG(NO_AXIS), .data = NUMBERS(0)))},
    {"fill_of_rank_8", .x = {SHAPE(2, 3, 2, 2, 3, 2, 2, 3)}, CHAIN(MASKED_FILL(1, ALONG(AXIS(0) | AXIS(2) | AXIS(4) | AXIS(6))))},
    {"fill_of_nothing", .x = {SHAPE(0, 8)}, CHAIN(MASKED_FILL(1, FULL))},
    {"fill_in_place", .x = {SHAPE(5, 96), .name = 'x'}, .y.name = 'x', CHAIN(MASKED_FILL(1, FULL))},
    {"fill_by_a_kept_value", ROWS, ONE_PASS,
     CHAIN(KEEP_AS(0), WITH(LOAD, FULL, .data = NUMBERS(0, -2, 0.5, NAN, -0.0), NO_GRADIENT), KEEP_AS(1), WITH_KEPT(LOAD, 0),
           OP(MASKED_FILL, .step.a = 7, .step.kept = {2}))},
    {"fill_after_a_product", ROWS, CHAIN(LINEAR(40), MASKED_FILL(0, FULL), OP(TANH))},
    {"padded_attention", .x = {SHAPE(2, 3, 9, 64)}, ONE_PASS,
     CHAIN(SCALAR(MUL, 0.125f), MASKED_FILL(-INFINITY, ALONG(AXIS(0) | LAST)), SOFTMAX)},
    {"masked_long_rows", .x = {SHAPE(3, 5000)}, CHAIN(MASKED_FILL(-INFINITY, FULL), SOFTMAX)},
    {"masked_split_rows", .x = {SHAPE(2, 200000)}, CHAIN(MASKED_FILL(-INFINITY, ALONG(LAST)), SOFTMAX)},
    {"masked_columns", .x = {SHAPE(300, 40)}, CHAIN(MASKED_FILL(0, FULL), OP(MEAN, OVER(AXIS(0))))},
    {"fill_after_a_reduction", ROWS, CHAIN(OP(SUM, OVER(LAST)), MASKED_FILL(0, FULL))},

    {"where_with_a_scalar", ROWS, ONE_PASS, CHAIN(WHERE(EVERY_AXIS, .step.a = 0.5f))},
    {"where_with_a_tensor", ROWS, ONE_PASS, CHAIN(OP(TANH), WHERE(EVERY_AXIS, .bias = {FULL}), OP(SILU))},
    {"where_with_a_row", .x = {SHAPE(7, 33)}, CHAIN(WHERE(AXIS(0), .bias = {ALONG(LAST), ACCUMULATED}))},
    {"where_grows_the_value", .x = {SHAPE(1, 1, 8)}, CHAIN(OP(WHERE, .operand = {SHAPE(5, 1)}, .bias = {SHAPE(3, 1, 1)}))},
    {"where_with_a_kept_value", ROWS, ONE_PASS, CHAIN(KEEP_AS(0), OP(EXP), WHERE(EVERY_AXIS, .step.kept = {0, 1}))},
    {"where_with_integers", ROWS, CHAIN(WHERE(EVERY_AXIS, .bias = {FULL, .dtype = NF_I32}))},
    {"where_into_its_other_value", ROWS, .y.name = 'o', CHAIN(WHERE(EVERY_AXIS, .bias = {FULL, .name = 'o'}))},
    {"where_twice_around_a_norm", ROWS, CHAIN(WHERE(LAST, .bias = {FULL}), RMS_NORM(LAST), WHERE(EVERY_AXIS, .bias = {FULL}))},

    {"causal_attention", .x = {SHAPE(2, 3, 40, 40)}, ONE_PASS,
     CHAIN(SCALAR(MUL, 0.125f), CAUSAL_MASK(0, 0, -INFINITY), SOFTMAX)},
    {"causal_attention_with_a_cache", .x = {SHAPE(3, 5, 1031)}, ONE_PASS, CHAIN(CAUSAL_MASK(1026, 0, -INFINITY), SOFTMAX)},
    {"causal_attention_in_a_window", .x = {SHAPE(2, 36, 36)}, ONE_PASS, CHAIN(CAUSAL_MASK(0, 7, -INFINITY), SOFTMAX)},
    {"causal_split_rows", .x = {SHAPE(2, 200000)}, CHAIN(CAUSAL_MASK(150000, 100000, -INFINITY), SOFTMAX)},
    {"causal_columns", .x = {SHAPE(2, 40, 48), TRANSPOSED}, CHAIN(CAUSAL_MASK(3, 20, -INFINITY), SOFTMAX)},
    {"causal_mask_alone", .x = {SHAPE(3, 17, 16), .layout.reversed = AXIS(1)}, ONE_PASS, CHAIN(CAUSAL_MASK(-2, 5, 9))},
    {"causal_mask_of_one_query", .x = {SHAPE(4, 1, 24)}, CHAIN(CAUSAL_MASK(11, 4, 0))},
    {"causal_mask_of_one_key", .x = {SHAPE(4, 24, 1)}, CHAIN(CAUSAL_MASK(-3, 4, 0))},
    {"causal_mask_of_one_value", .x = {SHAPE(1, 1)}, CHAIN(CAUSAL_MASK(-1, 0, 5))},
    {"causal_mask_far_away", .x = {SHAPE(9, 16)}, CHAIN(CAUSAL_MASK(INT64_C(1) << 40, (INT64_C(1) << 40) - 3, 0))},
    {"causal_mask_of_nothing", .x = {SHAPE(3, 0)}, CHAIN(CAUSAL_MASK(0, 2, 0))},
    {"causal_mask_after_a_product", .x = {SHAPE(2, 20, 16)}, CHAIN(LINEAR(20), CAUSAL_MASK(0, 0, -INFINITY), SOFTMAX)},
    {"causal_mask_by_hand", COUNTING(3, 4), CHAIN(CAUSAL_MASK(1, 2, 0)), .expect = NUMBERS(1, 2, 0, 0, 0, 2, 3, 0, 0, 0, 3, 4)},

    {"masked_rows_give_zeros", .x = {SHAPE(2, 24, 24)}, ONE_PASS, CHAIN(CAUSAL_MASK(-5, 0, -INFINITY), SAFE_SOFTMAX(LAST))},
    {"masked_long_rows_give_zeros", .x = {SHAPE(4, 5001)}, CHAIN(MASKED_FILL(-INFINITY, ALONG(AXIS(0)), .data = NUMBERS(0, 1)), SAFE_SOFTMAX(LAST))},
    {"masked_split_rows_give_zeros", .x = {SHAPE(2, 200000)}, CHAIN(CAUSAL_MASK(-1, 0, -INFINITY), SAFE_SOFTMAX(LAST))},
    {"masked_columns_give_zeros", .x = {SHAPE(70, 40)}, CHAIN(MASKED_FILL(-INFINITY, ALONG(LAST)), SAFE_SOFTMAX(AXIS(0)))},
    {"infinite_rows_get_no_gradient", .x = {SHAPE(3, 8), .data = NUMBERS(-INFINITY)}, CHAIN(SAFE_SOFTMAX(LAST)), .expect = NUMBERS(0)},
    {"safe_softmax_before_a_norm", .x = {SHAPE(24, 24)}, CHAIN(CAUSAL_MASK(-5, 0, -INFINITY), SAFE_SOFTMAX(LAST), WITH(ADD, FULL), RMS_NORM(LAST))},
    {"safe_softmax_keeps_a_nan", .x = {SHAPE(2, 2), .data = NUMBERS(NAN, -INFINITY)}, CHAIN(SAFE_SOFTMAX(LAST)), .expect = NUMBERS(NAN)},

    {"a_filled_nan_has_no_effect", .x = {SHAPE(3, 16), .data = NUMBERS(1, NAN, 1, INFINITY)},
     CHAIN(MASKED_FILL(-INFINITY, ODD_ONES), SOFTMAX), .expect = NUMBERS(0.125, 0)},
    {"an_unchosen_nan_has_no_effect", .x = {SHAPE(3, 16), .data = NUMBERS(NAN, 2)},
     CHAIN(OP(WHERE, .operand = {ODD_ONES}, .bias = {FULL, .data = NUMBERS(3, NAN)})), .expect = NUMBERS(3, 2)},
    {"a_future_nan_has_no_effect", .x = {SHAPE(2, 2), .data = NUMBERS(1, NAN, 1, 1)},
     CHAIN(CAUSAL_MASK(0, 0, -INFINITY), SOFTMAX), .expect = NUMBERS(1, 0, 0.5, 0.5)},
    {"a_masked_gradient_has_no_effect", ROWS, .y.data = NUMBERS(1, NAN), CHAIN(MASKED_FILL(0, ODD_ONES))},
};
/* clang-format on */

void add_steps_masks_tests(void)
{
    add_table(table, COUNT(table));
}
