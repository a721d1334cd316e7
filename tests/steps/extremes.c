/* argmax and argmin, and max and min with their indices. */
#include "core/runtime/context.h"
#include "harness/table.h"

#define ROWS .x = {SHAPE(5, 96)}
#define POSITIONS .y.dtype = NF_I64
#define ALONG_AXIS(ID, axis, ...) OP(ID, OVER(AXIS(axis)), __VA_ARGS__)
#define INDEXED(ID, axis, ...) ALONG_AXIS(ID, axis, .indices.along = EVERY_AXIS, __VA_ARGS__)
#define TIES                                                                                       \
    .x = {SHAPE(3, 4),                                                                             \
          .data = NUMBERS(1, 5, 5, 1, 2, NAN, 9, NAN, -INFINITY, -INFINITY, -INFINITY, -INFINITY)}

static void plant_nans(ref_array *x)
{
    x->value[30001] = x->value[50256] = NAN;
}

/* clang-format off */
static const test_case table[] = {
    {"argmax_of_rows", ROWS, POSITIONS, .passes = 1, CHAIN(ALONG_AXIS(ARGMAX, -1))},
    {"argmin_of_short_rows", .x = {SHAPE(70, 5)}, .y.dtype = NF_I32, .passes = 1, CHAIN(ALONG_AXIS(ARGMIN, 1, KEEP))},
    {"argmax_of_long_rows", .x = {SHAPE(3, 9004)}, POSITIONS, CHAIN(ALONG_AXIS(ARGMAX, -1))},
    {"argmax_of_a_vocabulary", .x = {SHAPE(3, 128256)}, POSITIONS, CHAIN(ALONG_AXIS(ARGMAX, -1))},
    {"argmin_of_a_prime_length", .x = {SHAPE(2, 100003)}, POSITIONS, CHAIN(SCALAR(MUL, 2), ALONG_AXIS(ARGMIN, -1, KEEP))},
    {"argmax_of_a_noisy_vocabulary", .x = {SHAPE(2, 2, 20481)}, POSITIONS,
     CHAIN(WITH(DIV, ALONG(AXIS(0))), WITH(ADD, ALONG(LAST), .layout.reversed = AXIS(0)), DROPOUT(0.5f), CAUSAL_MASK(19000, 0, -9), ALONG_AXIS(ARGMAX, -1))},
    {"argmax_of_a_stored_vocabulary_in_place", .x = {SHAPE(2, 32000), .name = 'x'}, POSITIONS,
     CHAIN(SCALAR(MUL, -1), WITH(STORE, FULL, .name = 'x'), ALONG_AXIS(ARGMAX, -1))},
    {"argmax_of_a_long_row_that_is_kept", .x = {SHAPE(2, 20000)}, CHAIN(KEEP_AS(0), ALONG_AXIS(ARGMAX, -1, KEEP), WITH_KEPT(MUL, 0))},
    {"argmax_of_a_wide_product", .x = {SHAPE(2, 8)}, POSITIONS, CHAIN(LINEAR(17000), ALONG_AXIS(ARGMAX, -1))},
    {"the_first_nan_of_a_long_row_wins", .x = {SHAPE(1, 50257), .edit = plant_nans}, POSITIONS, CHAIN(ALONG_AXIS(ARGMAX, 1)), .expect = NUMBERS(30001)},
    {"argmax_of_columns", .x = {SHAPE(3, 70, 40)}, POSITIONS, CHAIN(ALONG_AXIS(ARGMAX, 1))},
    {"argmax_of_long_columns", .x = {SHAPE(5000, 12)}, POSITIONS, CHAIN(ALONG_AXIS(ARGMAX, 0))},
    {"argmax_of_a_reversed_axis", .x = {SHAPE(5, 40), .layout.reversed = AXIS(1), .limit = 3}, POSITIONS, CHAIN(ALONG_AXIS(ARGMAX, 1))},
    {"argmax_of_a_repeated_axis", .x = {SHAPE(5, 40), .layout.repeated = AXIS(1)}, POSITIONS, CHAIN(ALONG_AXIS(ARGMAX, 1)), .expect = NUMBERS(0)},
    {"argmax_of_one_value", .x = {SHAPE(5, 1)}, POSITIONS, CHAIN(ALONG_AXIS(ARGMAX, 1)), .expect = NUMBERS(0)},
    {"argmax_of_no_rows", .x = {SHAPE(0, 5)}, POSITIONS, CHAIN(ALONG_AXIS(ARGMAX, 1))},
    {"argmax_of_rank_8", .x = {SHAPE(2, 3, 2, 2, 3, 2, 2, 3), TRANSPOSED}, POSITIONS, CHAIN(ALONG_AXIS(ARGMAX, 4))},
    {"argmax_of_integers", .x = {SHAPE(5, 96), .dtype = NF_I32, .limit = 50}, POSITIONS, CHAIN(ALONG_AXIS(ARGMAX, 1))},
    {"argmax_after_a_softmax", ROWS, POSITIONS, CHAIN(OP(SOFTMAX, OVER(LAST)), ALONG_AXIS(ARGMAX, -1))},
    {"argmax_after_a_product", ROWS, POSITIONS, CHAIN(RMS_NORM(LAST), LINEAR(300), ALONG_AXIS(ARGMAX, -1))},
    {"argmax_before_more_steps", ROWS, CHAIN(KEEP_AS(0), ALONG_AXIS(ARGMAX, -1, KEEP), WITH_KEPT(ADD, 0))},
    {"the_first_tie_or_nan_is_the_argmax", TIES, POSITIONS, CHAIN(ALONG_AXIS(ARGMAX, 1)), .expect = NUMBERS(1, 1, 0)},
    {"the_first_tie_or_nan_is_the_argmin", TIES, POSITIONS, CHAIN(ALONG_AXIS(ARGMIN, 1)), .expect = NUMBERS(0, 1, 0)},
    {"the_first_tie_of_a_long_row_wins", .x = {SHAPE(3, 65536), .limit = 20000}, POSITIONS, CHAIN(ALONG_AXIS(ARGMIN, 1))},

    {"max_of_rows", ROWS, .passes = 1, .backward_passes = 1, CHAIN(INDEXED(MAX, -1))},
    {"min_of_short_rows", .x = {SHAPE(70, 5)}, .passes = 1, CHAIN(INDEXED(MIN, 1, KEEP, .indices.dtype = NF_I32))},
    {"max_of_a_vocabulary", .x = {SHAPE(2, 128256)}, CHAIN(INDEXED(MAX, -1))},
    {"min_of_an_odd_vocabulary_between_steps", .x = {SHAPE(2, 50257)}, CHAIN(OP(NEG), INDEXED(MIN, 1), WITH(ADD, FULL))},
    {"max_of_columns", .x = {SHAPE(3, 70, 40), ACCUMULATED}, CHAIN(INDEXED(MAX, 1, .indices.layout = {"10", .spacing = 2}))},
    {"min_of_long_columns", .x = {SHAPE(5000, 12)}, CHAIN(INDEXED(MIN, 0))},
    {"max_of_a_vector", .x = {SHAPE(33)}, CHAIN(INDEXED(MAX, 0))},
    {"max_of_one_value_in_place", .x = {SHAPE(5, 1), .name = 'x'}, .y.name = 'x', CHAIN(INDEXED(MAX, 1, KEEP))},
    {"max_of_no_rows", .x = {SHAPE(0, 5)}, CHAIN(INDEXED(MAX, 1))},
    {"max_of_rank_8", .x = {SHAPE(2, 3, 2, 2, 3, 2, 2, 3), TRANSPOSED}, CHAIN(INDEXED(MAX, 4))},
    {"max_without_indices", .x = {SHAPE(5, 96), .limit = 9}, .passes = 1, CHAIN(ALONG_AXIS(MAX, -1))},
    {"min_between_steps", .x = {SHAPE(4, 24, 16)}, CHAIN(WITH(ADD, ALONG(LAST)), INDEXED(MIN, 1), OP(TANH), WITH(MUL, ALONG(LAST)))},
    {"min_without_indices_after_a_store", ROWS, CHAIN(WITH(ADD, FULL), WITH(STORE, FULL), ALONG_AXIS(MIN, 0), OP(TANH))},
    {"max_after_a_norm_that_saves_records", ROWS, CHAIN(LAYER_NORM(LAST, SAVE_STATS), ALONG_AXIS(MAX, -1))},
    {"max_twice", .x = {SHAPE(4, 24, 16)}, CHAIN(INDEXED(MAX, 2), INDEXED(MIN, 0), OP(SOFTMAX, OVER(LAST)))},
    {"max_is_broadcast_back", ROWS, CHAIN(KEEP_AS(0), INDEXED(MAX, -1, KEEP), WITH_KEPT(SUB, 0))},
    {"max_between_products", .x = {SHAPE(3, 7, 16)}, CHAIN(LINEAR(24), INDEXED(MAX, 1), LINEAR(5))},
    {"the_first_tie_or_nan_is_the_max", TIES, CHAIN(INDEXED(MAX, 1)), .expect = NUMBERS(5, NAN, -INFINITY)},
    {"the_first_tie_or_nan_is_the_min", TIES, CHAIN(ALONG_AXIS(MIN, 1)), .expect = NUMBERS(1, NAN, -INFINITY)},
};
/* clang-format on */

static void argmax_reads_a_long_row_once(void)
{
    if (target.context->device->takes_small_passes)
        end_skipped("this device takes only small passes");
    check_single_read(&(test_case){.x = {SHAPE(4, 128256), .dtype = NF_BF16},
                                   POSITIONS,
                                   CHAIN(SCALAR(MUL, 2), ALONG_AXIS(ARGMAX, -1))});
}

void add_steps_extremes_tests(void)
{
    add_table(table, COUNT(table));
    ADD_TEST(argmax_reads_a_long_row_once, FULL_RUN);
}
