/* Channels-last norms in which an operand, or a crop, breaks each column into several runs. */
#include "harness/table.h"

#define HW (AXIS(2) | AXIS(3))
#define IMAGES .x = {SHAPE(5, 24, 6, 7), CHANNELS_LAST}
#define BY_SAMPLE ALONG(AXIS(0) | AXIS(1))

/* clang-format off */
static const test_case table[] = {
    {"conditional_batch_norm", IMAGES, .passes = 2,
     CHAIN(TRAINING_NORM(), WITH(MUL, BY_SAMPLE), WITH(ADD, BY_SAMPLE), OP(SILU))},
    {"embedding_before_the_norm", IMAGES, .passes = 3, CHAIN(WITH(ADD, BY_SAMPLE), TRAINING_NORM(SAVE_STATS), OP(TANH))},
    {"map_by_position", IMAGES, CHAIN(WITH(MUL, ALONG(HW), ACCUMULATED), TRAINING_NORM(), WITH(ADD, ALONG(HW), ACCUMULATED))},
    {"stored_in_place", .x = {SHAPE(5, 24, 6, 7), CHANNELS_LAST, .name = 'x'},
     CHAIN(WITH(ADD, BY_SAMPLE), WITH(STORE, FULL, .name = 'x'), TRAINING_NORM())},
    {"kept_across_the_norm", IMAGES, CHAIN(WITH(MUL, BY_SAMPLE), KEEP_AS(0), TRAINING_NORM(), WITH_KEPT(ADD, 0))},
    {"dropout_before_the_norm", IMAGES, CHAIN(DROPOUT(0.25f), WITH(ADD, BY_SAMPLE), TRAINING_NORM())},
    {"global_mean_after_the_norm", IMAGES, CHAIN(TRAINING_NORM(), OP(SILU), OP(MEAN, OVER(HW)))},
    {"only_later_gradients", .x = {SHAPE(5, 24, 6, 7), CHANNELS_LAST, NO_GRADIENT}, CHAIN(TRAINING_NORM(), WITH(MUL, BY_SAMPLE))},
    {"dx_over_dy", .x = {SHAPE(5, 24, 6, 7), CHANNELS_LAST, .gradient.name = 'g'}, .y = {.gradient.name = 'g'},
     CHAIN(TRAINING_NORM(), WITH(MUL, BY_SAMPLE))},
    {"cropped_batch", .x = {SHAPE(3, 8, 5, 17), CHANNELS_LAST, .layout.gap = {0, 0, 1, 2}}, CHAIN(TRAINING_NORM())},
    {"cropped_instances", .x = {SHAPE(3, 8, 5, 17), CHANNELS_LAST, .layout.gap = {0, 0, 0, 2}}, CHAIN(INSTANCE_NORM())},
    {"given_records", IMAGES, .passes = 1, CHAIN(OP(BATCH_NORM_TRAINING, EPS, AFFINE, USE_STATS), WITH(MUL, BY_SAMPLE))},
    {"long_runs", .dtype = NF_BF16, .x = {SHAPE(2, 16, 70, 70), CHANNELS_LAST}, CHAIN(WITH(ADD, BY_SAMPLE), TRAINING_NORM())},
};
/* clang-format on */

/* As BatchNorm across processes does: first the sums, and then dx from the sums of all. */
static void sums_are_written_and_given(void)
{
    for (int is_given = 0; is_given <= 1; is_given++) {
        draft d;
        draft_begin(&d, &(test_case){IMAGES, .backward = true,
                                     CHAIN(TRAINING_NORM(USE_STATS), WITH(MUL, BY_SAMPLE))});
        d.c.x.gradient.mode = is_given ? GRADIENT_WRITTEN : GRADIENT_NONE;
        d.steps[0].records.gradient.mode = is_given ? GRADIENT_GIVEN : GRADIENT_WRITTEN;
        check_case(&d.c);
    }
}

void add_stacked_tests(void)
{
    add_table(table, COUNT(table));
    ADD_TEST(sums_are_written_and_given, QUICK);
}
