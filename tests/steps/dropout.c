/* Dropout. Every case is held to the reference's mask, so all back ends and layouts, and both
 * directions, have the same one. */
#include "harness/table.h"

#define ROWS .x = {SHAPE(5, 96)}
#define ONE_PASS .passes = 1, .backward_passes = 1
#define SEED(number) .operand.data = NUMBERS(number)

/* clang-format off */
static const test_case table[] = {
    {"vectors_of_8", ROWS, ONE_PASS, CHAIN(DROPOUT(0.3f))},
    {"vectors_of_4", .x = {SHAPE(7, 36), .layout.gap[1] = 4}, CHAIN(DROPOUT(0.3f))},
    {"rows_that_start_inside_a_counter", .x = {SHAPE(7, 35), .layout.gap[1] = 5}, CHAIN(DROPOUT(0.5f))},
    {"a_large_tensor", .x = {SHAPE(100003)}, CHAIN(DROPOUT(0.1f))},
    {"transposed", .x = {SHAPE(40, 48), TRANSPOSED}, CHAIN(DROPOUT(0.5f))},
    {"into_another_layout", .x = {SHAPE(2, 16, 5, 8), CHANNELS_LAST}, .y = {ROW_MAJOR}, CHAIN(DROPOUT(0.5f))},
    {"reversed_and_repeated", .x = {SHAPE(4, 6, 16), .layout = {.reversed = AXIS(2), .repeated = AXIS(0)}}, CHAIN(DROPOUT(0.5f))},
    {"rank_8", .x = {SHAPE(2, 3, 2, 2, 3, 2, 2, 3), TRANSPOSED}, CHAIN(DROPOUT(0.5f))},
    {"a_scalar", CHAIN(DROPOUT(0.01f))},
    {"nothing", .x = {SHAPE(4, 0)}, CHAIN(DROPOUT(0.5f))},
    {"in_place", .x = {SHAPE(5, 96), .name = 'x', ACCUMULATED}, .y.name = 'x', CHAIN(DROPOUT(0.5f))},
    {"none_of_the_values", ROWS, CHAIN(DROPOUT(0))},
    {"all_of_the_values", ROWS, CHAIN(DROPOUT(1)), .expect = NUMBERS(0)},
    {"a_seed_with_axes", ROWS, CHAIN(DROPOUT(0.5f, .operand.shape = SIZES(1, 1, 1)))},
    {"a_negative_seed", ROWS, CHAIN(DROPOUT(0.5f, SEED(-1)))},
    {"a_dropped_nan_stays", .x = {SHAPE(40), .data = NUMBERS(NAN)}, CHAIN(DROPOUT(0.5f)), .expect = NUMBERS(NAN)},
    {"twice", ROWS, ONE_PASS, CHAIN(DROPOUT(0.2f), OP(TANH), DROPOUT(0.4f))},
    {"before_the_value_grows", .x = {SHAPE(6, 1, 16)}, CHAIN(DROPOUT(0.5f), WITH(ADD, SHAPE(3, 1)))},
    {"after_the_value_grows", .x = {SHAPE(6, 1, 16)}, CHAIN(WITH(ADD, SHAPE(3, 1)), DROPOUT(0.5f))},
    {"before_a_gate", ROWS, CHAIN(DROPOUT(0.3f), GATE(SILU, -1, FIRST))},
    {"after_a_gate", ROWS, CHAIN(GATE(SILU, -1, FIRST), DROPOUT(0.3f))},
    {"after_a_reduction", .x = {SHAPE(40, 24)}, CHAIN(OP(SUM, OVER(LAST)), DROPOUT(0.3f))},
    {"around_a_product", ROWS, CHAIN(DROPOUT(0.1f), LINEAR(40), OP(GELU), DROPOUT(0.3f))},
    {"of_a_kept_value", ROWS, CHAIN(KEEP_AS(0), OP(TANH), DROPOUT(0.3f), WITH_KEPT(ADD, 0))},
    {"bert_residual", .x = {SHAPE(2, 9, 768)}, .passes = 1,
     CHAIN(WITH(ADD, ALONG(LAST)), DROPOUT(0.1f), WITH(ADD, FULL), LAYER_NORM(LAST))},
    {"attention", .x = {SHAPE(2, 3, 20, 20)}, ONE_PASS, CHAIN(CAUSAL_MASK(0, 0, -INFINITY), OP(SOFTMAX, OVER(LAST)), DROPOUT(0.1f))},
    {"long_rows", .x = {SHAPE(3, 9001)}, CHAIN(DROPOUT(0.1f), RMS_NORM(LAST), DROPOUT(0.2f))},
    {"split_rows", .x = {SHAPE(2, 200000)}, CHAIN(DROPOUT(0.1f), RMS_NORM(LAST))},
    {"segments", .x = {SHAPE(4, 6, 10, 12)}, CHAIN(DROPOUT(0.1f), TRAINING_NORM(), DROPOUT(0.2f))},
    {"columns", .x = {SHAPE(300, 40)}, CHAIN(DROPOUT(0.1f), TRAINING_NORM(), DROPOUT(0.2f))},
    {"grouped_columns", .x = {SHAPE(2, 32, 7, 9), CHANNELS_LAST}, CHAIN(DROPOUT(0.1f), GROUP_NORM(8), OP(SILU), DROPOUT(0.2f))},
    {"before_a_mean", .x = {SHAPE(3, 16, 6, 6)}, CHAIN(DROPOUT(0.4f), OP(MEAN, OVER(AXIS(2) | AXIS(3))))},
    /* The first known answer below, as halves: e8d5 6627 c58d e169 ac4c bc57 dbd8 9b00. */
    {"the_documented_mask", .dtype = NF_F32, .x = {SHAPE(8), .data = NUMBERS(1)}, CHAIN(DROPOUT(0.75f, SEED(0))),
     .expect = NUMBERS(4, 0, 4, 4, 0, 0, 4, 0)},
};
/* clang-format on */

/* From Random123's kat_vectors. */
static void the_reference_gives_the_known_answers_of_philox(void)
{
    static const struct {
        uint32_t counter[4];
        uint64_t key;
        uint32_t words[4];
    } answers[] = {
        {{0}, 0, {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}},
        {{~0U, ~0U, ~0U, ~0U}, UINT64_MAX, {0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}},
        {{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344},
         0x299f31d0a4093822,
         {0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}},
    };
    for (size_t i = 0; i < COUNT(answers); i++) {
        uint32_t words[4];
        memcpy(words, answers[i].counter, sizeof words);
        ref_philox(words, answers[i].key);
        assert_memory_equal(words, answers[i].words, sizeof words);
    }
}

static void the_share_of_zeros_is_p(void)
{
    enum { VALUES = 1 << 18 };
    static const float shares[] = {0.001f, 0.1f, 0.5f, 0.9f};
    for (size_t i = 0; i < COUNT(shares); i++) {
        const double p = shares[i];
        const test_case c = {
            .x = {SHAPE(VALUES), .data = NUMBERS(1)}, CHAIN(DROPOUT(shares[i])), .seed = i};
        trial *t = trial_open(&c);
        require(trial_run(t));
        double zeros = 0;
        for (int64_t j = 0; j < VALUES; j++)
            zeros += ref_read(t->y->result, NF_F32, j) == 0;
        trial_close(t);
        assert_true(fabs(zeros - p * VALUES) < 4 * sqrt(VALUES * p * (1 - p)));
    }
}

void add_steps_dropout_tests(void)
{
    add_table(table, COUNT(table));
    ADD_TEST(the_reference_gives_the_known_answers_of_philox, QUICK);
    ADD_TEST(the_share_of_zeros_is_p, FULL_RUN);
}
