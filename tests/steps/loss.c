/* Cross entropy. */
#include "core/runtime/context.h"
#include "harness/table.h"

#define ROWS .x = {SHAPE(21, 96)}
#define WEIGHTED .operand.along = EVERY_AXIS
#define SMOOTHED .step.a = 0.1f
#define SOFT_CAP SCALAR(DIV, 30), OP(TANH), SCALAR(MUL, 30)
#define LABELS(...) .indices.data = NUMBERS(__VA_ARGS__)
#define QUARTERS .dtype = NF_F32, .x = {SHAPE(3, 4), .data = NUMBERS(7)}

static void mask_the_end(ref_array *mask)
{
    for (int64_t i = 0; i < ref_count(&mask->shape); i++)
        mask->value[i] = i > 5000;
}

/* clang-format off */
static const test_case table[] = {
    {"mean", ROWS, CHAIN(LOSS(-1, MEAN, -100))},
    {"sum", .x = {SHAPE(21, 36), ACCUMULATED}, CHAIN(LOSS(1, SUM, -100, .indices.dtype = NF_I32))},
    {"of_each_row", .x = {SHAPE(3, 7, 33)}, CHAIN(LOSS(-1, NO_REDUCTION, 5))},
    {"weighted_mean", ROWS, CHAIN(LOSS(-1, MEAN, -100, WEIGHTED))},
    {"smoothed_mean", ROWS, CHAIN(LOSS(-1, MEAN, -100, SMOOTHED))},
    {"weighted_and_smoothed", ROWS, CHAIN(LOSS(-1, NO_REDUCTION, -1, WEIGHTED, SMOOTHED))},
    {"smoothed_entirely", ROWS, CHAIN(LOSS(-1, MEAN, 0, WEIGHTED, .step.a = 1, .operand.layout.reversed = AXIS(0)))},
    {"with_saved_records", ROWS, CHAIN(LOSS(-1, MEAN, -100, SAVE_STATS))},
    {"with_everything", ROWS, .y.dtype = NF_F32, CHAIN(SOFT_CAP, LOSS(-1, MEAN, -100, WEIGHTED, SMOOTHED, SAVE_STATS))},
    {"long_rows", .x = {SHAPE(4, 9001), .spread = 4}, CHAIN(LOSS(-1, NO_REDUCTION, -100, SAVE_STATS))},
    {"a_vocabulary", .x = {SHAPE(3, 128256), .spread = 4}, .y.dtype = NF_F32, CHAIN(SOFT_CAP, LOSS(-1, MEAN, -100, SAVE_STATS))},
    {"a_smoothed_vocabulary", .x = {SHAPE(3, 128256), .spread = 4}, CHAIN(LOSS(-1, NO_REDUCTION, -100, SMOOTHED, SAVE_STATS))},
    {"a_smoothed_vocabulary_of_odd_size", .x = {SHAPE(3, 50257)}, CHAIN(LOSS(-1, MEAN, -100, WEIGHTED, SMOOTHED))},
    {"a_smoothed_vocabulary_with_one_more_class", .x = {SHAPE(2, 2, 8193), .mean = -500, .spread = 9},
     CHAIN(WITH(ADD, ALONG(LAST)), LOSS(-1, NO_REDUCTION, -100, SMOOTHED, SAVE_STATS))},
    {"a_smoothed_vocabulary_that_is_mostly_masked", .x = {SHAPE(3, 20001)},
     CHAIN(OP(TANH), MASKED_FILL(-INFINITY, ALONG(LAST), .edit = mask_the_end), LOSS(-1, NO_REDUCTION, -100, SMOOTHED, SAVE_STATS))},
    {"many_rows", .x = {SHAPE(30000, 3)}, CHAIN(LOSS(-1, MEAN, -100, WEIGHTED))},
    {"of_pixels", .x = {SHAPE(2, 21, 8, 12)}, CHAIN(LOSS(1, MEAN, 255, WEIGHTED, SMOOTHED, SAVE_STATS))},
    {"of_pixels_in_channels_last", .x = {SHAPE(2, 21, 5, 7), CHANNELS_LAST}, CHAIN(LOSS(1, NO_REDUCTION, 255, WEIGHTED))},
    {"of_long_columns", .x = {SHAPE(5000, 12)}, CHAIN(LOSS(0, SUM, -100, SAVE_STATS))},
    {"of_shifted_tokens", .x = {SHAPE(2, 9, 64), .layout.gap[1] = 1}, CHAIN(LOSS(-1, MEAN, -100, .indices.layout = {.gap[1] = 1, .shift = 1}))},
    {"of_reversed_classes", .x = {SHAPE(9, 40), .layout = {.reversed = AXIS(1), .spacing = 2}}, CHAIN(LOSS(-1, SUM, -100))},
    {"of_repeated_classes", .x = {SHAPE(9, 40), .layout.repeated = AXIS(1)}, CHAIN(LOSS(-1, SUM, -100))},
    {"of_one_row", .x = {SHAPE(40)}, CHAIN(LOSS(0, MEAN, -100, WEIGHTED, SMOOTHED, LABELS(39), SAVE_STATS))},
    {"of_one_class", .x = {SHAPE(9, 1)}, CHAIN(LOSS(1, NO_REDUCTION, -100)), .expect = NUMBERS(0)},
    {"of_rank_8", .x = {SHAPE(2, 3, 2, 2, 3, 2, 2, 3), TRANSPOSED}, CHAIN(LOSS(4, MEAN, -100, WEIGHTED, SMOOTHED))},
    {"mean_of_no_rows", .x = {SHAPE(0, 5)}, CHAIN(LOSS(1, MEAN, -100, WEIGHTED, SMOOTHED)), .expect = NUMBERS(NAN)},
    {"sum_of_no_rows", .x = {SHAPE(0, 5)}, CHAIN(LOSS(1, SUM, -100, SAVE_STATS)), .expect = NUMBERS(0)},
    {"of_no_classes", .x = {SHAPE(3, 0)}, CHAIN(LOSS(1, SUM, -100, WEIGHTED, LABELS(-100))), .expect = NUMBERS(0)},
    {"mean_of_ignored_rows", ROWS, CHAIN(LOSS(1, MEAN, -100, LABELS(-100))), .expect = NUMBERS(NAN)},
    {"a_distant_ignore_index", ROWS, CHAIN(LOSS(1, MEAN, INT64_MIN))},
    {"large_logits", .x = {SHAPE(9, 500), .mean = 3e4, .spread = 30}, CHAIN(LOSS(1, NO_REDUCTION, -100, SMOOTHED, SAVE_STATS))},
    {"impossible_classes", .x = {SHAPE(3, 16), .data = NUMBERS(1, -INFINITY)}, CHAIN(LOSS(1, NO_REDUCTION, -100, LABELS(0, 1, 14)))},
    {"an_ignored_nan_leaves_the_loss", .x = {SHAPE(2, 2), .data = NUMBERS(NAN, 1, 2, 3)}, CHAIN(LOSS(1, MEAN, -100, SMOOTHED, LABELS(-100, 1)))},

    {"after_a_bias_and_a_temperature", ROWS, CHAIN(WITH(ADD, ALONG(LAST)), WITH(DIV, ALONG(AXIS(0))), LOSS(-1, MEAN, -100))},
    {"after_a_cast", ROWS, CHAIN(OP(ROUND, .step.dtype = NF_BF16), LOSS(-1, MEAN, -100))},
    {"after_a_mask", ROWS, CHAIN(MASKED_FILL(-20, ALONG(LAST)), OP(WHERE, .operand = {FULL}, .bias = {FULL}), LOSS(-1, SUM, -100))},
    {"after_a_choice_of_kept_values", ROWS, CHAIN(KEEP_AS(0), OP(TANH), OP(WHERE, .operand = {FULL}, .step.kept = {0, 1}), LOSS(-1, SUM, -100))},
    {"after_a_causal_mask", ROWS, CHAIN(CAUSAL_MASK(40, 0, -20), LOSS(-1, SUM, -100))},
    {"after_dropout", ROWS, CHAIN(DROPOUT(0.2f), LOSS(-1, SUM, -100))},
    {"after_a_store", ROWS, CHAIN(OP(TANH), WITH(STORE, FULL), LOSS(-1, MEAN, -100, SAVE_STATS))},
    {"after_kept_values", ROWS, CHAIN(KEEP_AS(0), OP(SIGMOID), WITH_KEPT(MUL, 0), LOSS(-1, MEAN, -100, SMOOTHED))},
    {"after_a_loaded_factor", ROWS, CHAIN(KEEP_AS(0), WITH(LOAD, ALONG(LAST)), SCALAR(ADD, 1), WITH_KEPT(MUL, 0), LOSS(-1, MEAN, -100))},
    {"after_the_value_grows", .x = {SHAPE(9, 1)}, CHAIN(WITH(MUL, SHAPE(24)), LOSS(-1, MEAN, -100))},
    {"after_a_norm", ROWS, CHAIN(TRAINING_NORM(SAVE_STATS), LOSS(-1, MEAN, -100))},
    {"after_a_head", ROWS, CHAIN(RMS_NORM(LAST), LINEAR(300), SOFT_CAP, LOSS(-1, MEAN, -100, SAVE_STATS))},
    {"after_a_pooling", .x = {SHAPE(6, 10, 4, 4)}, CHAIN(POOL(MAX_POOL, 2, .kernel = {2, 2}), LOSS(1, MEAN, -100))},

    {"by_hand", QUARTERS, CHAIN(LOSS(1, NO_REDUCTION, 2, LABELS(0, 2, 3))), .expect = NUMBERS(1.386294, 0, 1.386294)},
    {"weighted_and_smoothed_by_hand", QUARTERS,
     CHAIN(LOSS(1, MEAN, 2, LABELS(0, 2, 3), WEIGHTED, .operand.data = NUMBERS(1, 2, 6, 3), .step.a = 0.5f)), .expect = NUMBERS(1.732868)},
};
/* clang-format on */

static void the_logits_are_read_once_in_each_direction(void)
{
    for (int variant = 0; variant < 8; variant++) {
        const bool is_weighted = variant & 2, is_smoothed = variant & 4;
        const test_case c = {
            .x = {SHAPE(16, 32000), .dtype = NF_BF16},
            CHAIN(SOFT_CAP, LOSS(-1, MEAN, -100, SAVE_STATS, .step.a = is_smoothed ? 0.1f : 0,
                                 .operand.along = is_weighted ? EVERY_AXIS : 0)),
            .backward = variant & 1};
        if (!target.context->device->takes_small_passes || (!c.backward && !is_smoothed))
            check_single_read(&c);
    }
    check_single_read(&(test_case){.x = {SHAPE(16, 32000), .dtype = NF_BF16},
                                   CHAIN(KEEP_AS(0), WITH(LOAD, ALONG(LAST)), OP(TANH),
                                         WITH_KEPT(MUL, 0), LOSS(-1, MEAN, -100))});
}

static void dx_may_be_x(void)
{
    const test_case in_place[] = {
        {.x = {SHAPE(21, 96)}, CHAIN(LOSS(-1, MEAN, -100))},
        {.x = {SHAPE(3, 50257)}, CHAIN(SOFT_CAP, LOSS(-1, MEAN, -100, SAVE_STATS))},
        {.x = {SHAPE(2, 21, 5, 7)},
         CHAIN(SOFT_CAP, LOSS(1, NO_REDUCTION, 255, WEIGHTED, SMOOTHED))},
    };
    for (size_t i = 0; i < COUNT(in_place); i++) {
        test_case c = in_place[i];
        c.backward = true;
        c.x.name = c.x.gradient.name = 'x';
        check_in_each_dtype(c);
    }
}

void add_steps_loss_tests(void)
{
    add_table(table, COUNT(table));
    ADD_TEST(the_logits_are_read_once_in_each_direction, FULL_RUN);
    ADD_TEST(dx_may_be_x, QUICK);
}
