/* Chains with kept values: what they give, and how few passes they take. */
#include "core/runtime/context.h"
#include "harness/table.h"

#define ROWS .x = {SHAPE(5, 96)}
#define ONE_PASS .passes = 1, .backward_passes = 1
#define REDUCE(ID, axes, ...) OP(ID, OVER(axes), KEEP, __VA_ARGS__)
#define OVER_LENGTH(axes)                                                                          \
    KEEP_AS(0), REDUCE(VECTOR_NORM, axes, .step.a = 2), KEEP_AS(1), WITH_KEPT(LOAD, 0),            \
        WITH_KEPT(DIV, 1)
#define SIX_VALUES .dtype = NF_F32, .x = {SHAPE(2, 3), .data = NUMBERS(1, -2, 4, 3, 3, 3)}

/* clang-format off */
static const test_case programs[] = {
    {"a_value_gates_itself", ROWS, ONE_PASS,
     CHAIN(KEEP_AS(0), SCALAR(MUL, 1.702f), OP(SIGMOID), WITH_KEPT(MUL, 0))},
    {"a_stored_sum_is_added_back", ROWS, ONE_PASS,
     CHAIN(WITH(ADD, FULL), WITH(STORE, FULL), KEEP_AS(3), RMS_NORM(LAST), WITH_KEPT(ADD, 3))},
    {"a_computed_weight", ROWS, .passes = 1,
     CHAIN(OP(RMS_NORM, OVER(LAST), EPS), KEEP_AS(0), WITH(LOAD, ALONG(LAST)), SCALAR(ADD, 1), WITH_KEPT(MUL, 0))},
    {"a_computed_gate", ROWS, ONE_PASS,
     CHAIN(RMS_NORM(LAST), KEEP_AS(0), WITH(LOAD, FULL), OP(SILU), WITH_KEPT(MUL, 0))},
    {"a_computed_gate_of_each_sample", .x = {SHAPE(3, 61, 24)},
     CHAIN(KEEP_AS(0), WITH(LOAD, SHAPE(3, 1, 24)), OP(SIGMOID), WITH_KEPT(MUL, 0))},
    {"a_wide_computed_gate_of_each_sample", .x = {SHAPE(3, 5, 600)},
     CHAIN(KEEP_AS(0), WITH(LOAD, SHAPE(3, 1, 600)), OP(SIGMOID), WITH_KEPT(MUL, 0))},
    {"a_gate_for_each_long_plane", .x = {SHAPE(2, 5, 23, 25)},
     CHAIN(KEEP_AS(0), WITH(LOAD, ALONG(AXIS(0) | AXIS(1))), OP(SIGMOID), WITH_KEPT(MUL, 0))},
    {"a_gate_for_each_row_of_a_sum", .x = {SHAPE(70, 600)},
     CHAIN(KEEP_AS(0), WITH(LOAD, ALONG(AXIS(0))), OP(SILU), WITH_KEPT(MUL, 0), OP(SUM, OVER(AXIS(0))))},
    {"one_gate_for_all", .x = {SHAPE(3, 700)},
     CHAIN(KEEP_AS(0), WITH(LOAD, ALONG(NO_AXIS)), OP(TANH), WITH_KEPT(ADD, 0))},
    {"a_computed_bias_of_a_norm", .x = {SHAPE(300, 40)},
     CHAIN(RMS_NORM(LAST), KEEP_AS(0), WITH(LOAD, ALONG(LAST)), OP(EXP), WITH_KEPT(ADD, 0))},
    {"a_computed_weight_of_a_norm", ROWS,
     CHAIN(KEEP_AS(0), WITH(LOAD, ALONG(LAST)), OP(TANH), KEEP_AS(1), WITH_KEPT(LOAD, 0),
           OP(LAYER_NORM, OVER(LAST), EPS, .step.kept = {2, 2}))},
    {"a_maximum_is_broadcast_back", ROWS, ONE_PASS,
     CHAIN(KEEP_AS(0), OP(ABS), REDUCE(AMAX, LAST), OP(RECIPROCAL), WITH_KEPT(MUL, 0))},
    {"a_length_is_broadcast_back", ROWS, ONE_PASS,
     CHAIN(OVER_LENGTH(LAST))},
    {"a_length_of_columns_is_broadcast_back", .x = {SHAPE(70, 40)}, ONE_PASS,
     CHAIN(WITH(MUL, ALONG(LAST)), OVER_LENGTH(AXIS(0)))},
    {"a_length_of_long_rows_is_broadcast_back", .x = {SHAPE(3, 20001)}, CHAIN(OVER_LENGTH(LAST))},
    {"steps_follow_a_division_by_the_length", ROWS,
     CHAIN(OP(TANH), OVER_LENGTH(LAST), WITH(MUL, ALONG(LAST)), WITH_KEPT(ADD, 0))},
    {"a_weight_follows_a_division_by_the_length", ROWS, CHAIN(OVER_LENGTH(LAST), WITH(MUL, ALONG(LAST)))},
    {"a_sum_that_no_gradient_reads", .x = {SHAPE(3, 90, 49)},
     CHAIN(WITH(ADD, ALONG(LAST)), KEEP_AS(0), SCALAR(MUL, 3), REDUCE(SUM, LAST), OP(NEG), WITH_KEPT(ADD, 0))},
    {"a_mean_is_broadcast_over_columns", .x = {SHAPE(70, 40)}, ONE_PASS,
     CHAIN(KEEP_AS(0), REDUCE(MEAN, AXIS(0)), OP(NEG), WITH_KEPT(ADD, 0))},
    {"a_mean_is_broadcast_over_a_long_row", .x = {SHAPE(2, 300000)},
     CHAIN(KEEP_AS(0), REDUCE(MEAN, LAST), OP(NEG), WITH_KEPT(ADD, 0))},
    {"two_statistics_of_one_row", .is_beyond_llvmpipe = true, ROWS, ONE_PASS,
     CHAIN(KEEP_AS(0), REDUCE(MEAN, LAST), OP(NEG), WITH_KEPT(ADD, 0), KEEP_AS(1),
           REDUCE(STD, LAST, .step.a = 1), SCALAR(ADD, 1e-6f), OP(RECIPROCAL), WITH_KEPT(MUL, 1))},
    {"two_statistics_of_a_long_row", .x = {SHAPE(2, 300000)},
     CHAIN(KEEP_AS(0), REDUCE(MEAN, LAST), OP(NEG), WITH_KEPT(ADD, 0), KEEP_AS(1),
           REDUCE(VAR, LAST), OP(RSQRT), WITH_KEPT(MUL, 1))},
    {"two_norms_of_one_row", ROWS, .passes = 1, CHAIN(RMS_NORM(LAST), WITH(ADD, FULL), LAYER_NORM(LAST))},
    {"statistics_over_other_axes", ROWS,
     CHAIN(KEEP_AS(0), REDUCE(MEAN, LAST), WITH_KEPT(ADD, 0), REDUCE(AMAX, AXIS(0)), WITH_KEPT(MUL, 0))},
    {"a_number_is_kept_again", ROWS, ONE_PASS,
     CHAIN(KEEP_AS(15), OP(TANH), WITH_KEPT(ADD, 15), KEEP_AS(15), OP(SIGMOID), WITH_KEPT(MUL, 15))},
    {"a_value_outlives_a_product", ROWS, CHAIN(KEEP_AS(0), LINEAR(96), OP(GELU), WITH_KEPT(ADD, 0))},
    {"x_is_dropped", ROWS, CHAIN(OP(EXP), WITH(LOAD, SHAPE(7, 3)), OP(TANH))},
    {"a_dropped_value_is_still_stored", ROWS,
     CHAIN(KEEP_AS(0), OP(TANH), WITH(STORE, FULL), WITH_KEPT(LOAD, 0), OP(SIGMOID))},
    {"a_dropped_nan_leaves_no_trace", ROWS, CHAIN(KEEP_AS(0), OP(LOG), WITH_KEPT(LOAD, 0), OP(TANH))},
    {"in_place_after_x_is_taken_again", .x = {SHAPE(40, 96), .name = 'x'}, .y.name = 'x',
     CHAIN(KEEP_AS(0), REDUCE(MEAN, AXIS(0)), WITH_KEPT(MUL, 0), REDUCE(SUM, LAST), WITH_KEPT(ADD, 0))},
    {"nothing_to_keep", .x = {SHAPE(0, 4)}, CHAIN(KEEP_AS(0), REDUCE(MEAN, LAST), WITH_KEPT(MUL, 0))},

    {"variance", SIX_VALUES, CHAIN(REDUCE(VAR, LAST, .step.a = 1)), .expect = NUMBERS(9, 0)},
    {"biased_variance", SIX_VALUES, CHAIN(REDUCE(VAR, LAST)), .expect = NUMBERS(6, 0)},
    {"standard_deviation", SIX_VALUES, CHAIN(REDUCE(STD, LAST, .step.a = 1)), .expect = NUMBERS(3, 0)},
    {"variance_around_a_large_mean", .dtype = NF_F32, .x = {SHAPE(3, 5000), .mean = 100, .spread = 0.01},
     CHAIN(REDUCE(VAR, LAST, .step.a = 1))},
    {"norm_of_order_1", SIX_VALUES, CHAIN(REDUCE(VECTOR_NORM, LAST, .step.a = 1)), .expect = NUMBERS(7, 9)},
    {"norm_of_order_2", SIX_VALUES, CHAIN(REDUCE(VECTOR_NORM, LAST, .step.a = 2)), .expect = NUMBERS(4.582576, 5.196152)},
    {"norm_of_order_minus_1", SIX_VALUES, CHAIN(REDUCE(VECTOR_NORM, LAST, .step.a = -1)), .expect = NUMBERS(0.571429, 1)},
    {"norm_of_infinite_order", SIX_VALUES, CHAIN(REDUCE(VECTOR_NORM, AXIS(0), .step.a = INFINITY)), .expect = NUMBERS(3, 3, 4)},
    {"norm_of_zeros", .x = {SHAPE(2, 9), .data = NUMBERS(0)}, CHAIN(REDUCE(VECTOR_NORM, LAST, .step.a = 2)), .expect = NUMBERS(0)},
};
/* clang-format on */

/* Where a device takes only small passes, the chain is cut, and must still be right. */
static void a_long_chain_of_many_tensors_is_one_pass(void)
{
    const int passes = !target.context->device->takes_small_passes;
    draft d;
    draft_begin(&d, &(test_case){ROWS, .passes = passes, .backward_passes = passes});
    for (int i = 0; i < 12; i++) {
        draft_add(&d, (case_step)WITH(ADD, FULL, .dtype = all_dtypes[i % 3]));
        draft_add(&d, (case_step)OP(TANH));
        draft_add(&d, i == 5 ? (case_step)OP(SOFTMAX, OVER(LAST)) : (case_step)SCALAR(MUL, 1.5f));
    }
    check_case(&d.c);
    d.c.backward = true;
    check_in_each_dtype(d.c);
}

void add_programs_tests(void)
{
    add_table(programs, COUNT(programs));
    ADD_TEST(a_long_chain_of_many_tensors_is_one_pass, QUICK);
}
