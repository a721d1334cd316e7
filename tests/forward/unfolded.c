/* Norms before a pooling or another statistic, which write factors in place of their values. */
#include "harness/table.h"

#define HW (AXIS(2) | AXIS(3))
#define IMAGES(...) .x = {SHAPE(3, 8, 6, 10), __VA_ARGS__}
#define HALVING .kernel = {2, 2}
#define STEM .kernel = {3, 3}, .stride = {2, 2}, .padding = {1, 1}
#define BY_SAMPLE ALONG(AXIS(0) | AXIS(1))

/* clang-format off */
static const test_case table[] = {
    {"a_training_stem", IMAGES(CHANNELS_LAST), CHAIN(TRAINING_NORM(SAVE_STATS), OP(RELU), POOL(MAX_POOL, 2, STEM))},
    {"a_transition", IMAGES(), CHAIN(TRAINING_NORM(), OP(RELU), POOL(AVG_POOL, 2, HALVING))},
    {"given_records", IMAGES(), CHAIN(TRAINING_NORM(USE_STATS), OP(GELU), POOL(MAX_POOL, 2, HALVING))},
    {"groups_after_a_bias", IMAGES(), CHAIN(WITH(ADD, ALONG(AXIS(1))), OP(TANH), GROUP_NORM(2), OP(SILU), POOL(MAX_POOL, 2, STEM))},
    {"saved_groups", IMAGES(CHANNELS_LAST), CHAIN(GROUP_NORM(4, SAVE_STATS), POOL(AVG_POOL, 2, STEM))},
    {"one_group", IMAGES(), CHAIN(GROUP_NORM(1), OP(SILU), OP(MEAN, OVER(HW)))},
    {"groups_of_one_channel", IMAGES(CHANNELS_LAST), CHAIN(GROUP_NORM(8), OP(SILU), OP(AMAX, OVER(AXIS(1))))},
    {"one_sample", .x = {SHAPE(1, 8, 6, 10)}, CHAIN(GROUP_NORM(2), POOL(MAX_POOL, 2, HALVING))},
    {"factors_for_each_sample", IMAGES(CHANNELS_LAST),
     CHAIN(OP(INSTANCE_NORM, EPS), WITH(MUL, BY_SAMPLE), WITH(ADD, BY_SAMPLE), POOL(AVG_POOL, 2, HALVING))},
    {"a_weight_within_the_group", IMAGES(), CHAIN(LAYER_NORM(HW), POOL(MAX_POOL, 2, HALVING))},
    {"a_bias_alone", IMAGES(), CHAIN(OP(INSTANCE_NORM, EPS), WITH(ADD, ALONG(AXIS(1))), OP(SOFTMAX, OVER(AXIS(1))))},
    {"a_stacked_batch", IMAGES(CHANNELS_LAST), CHAIN(WITH(ADD, BY_SAMPLE), TRAINING_NORM(), POOL(AVG_POOL, 2, HALVING))},
    {"two_norms", IMAGES(), CHAIN(TRAINING_NORM(), OP(TANH), GROUP_NORM(2), POOL(MAX_POOL, 2, HALVING))},
    {"two_norms_in_place", IMAGES(.name = 'x'), .y = {.name = 'x'}, CHAIN(TRAINING_NORM(), OP(TANH), GROUP_NORM(2))},
    {"after_a_gate", IMAGES(), CHAIN(GATE(SILU, 1, FIRST), INSTANCE_NORM(), POOL(AVG_POOL, 2, HALVING))},
    {"after_a_pooling", .x = {SHAPE(2, 4, 12, 20)}, CHAIN(POOL(AVG_POOL, 2, HALVING), INSTANCE_NORM(), POOL(AVG_POOL, 2, HALVING))},
    {"far_from_zero", .dtype = NF_F32, IMAGES(.mean = 1e5, .spread = 1), CHAIN(INSTANCE_NORM(), POOL(AVG_POOL, 2, HALVING))},
};
/* clang-format on */

static void scratch_has_no_room_for_the_values(void)
{
    const test_case c = {.dtype = NF_F32,
                         .x = {SHAPE(2, 8, 64, 64)},
                         CHAIN(GROUP_NORM(2), OP(SILU), POOL(AVG_POOL, 2, HALVING))};
    trial *t = trial_open(&c);
    size_t scratch = 0;
    assert_ok(trial_scratch_size(t, &scratch));
    if (trial_run(t) && scratch > nf_tensor_bytes(&t->x->view) / 4)
        trial_report(t, "the normalized values are written");
    trial_close(t);
}

void add_unfolded_tests(void)
{
    add_table(table, COUNT(table));
    ADD_TEST(scratch_has_no_room_for_the_values, QUICK);
}
