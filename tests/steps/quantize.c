/* Quantized outputs. */
#include "harness/table.h"

#define ROWS .x = {SHAPE(5, 256)}
#define SWIGLU GATE(SILU, -1, FIRST)
#define RESIDUAL_NORM WITH(ADD, FULL), WITH(STORE, FULL), RMS_NORM(LAST)
#define SCALE_OF_1 ALONG(NO_AXIS), .data = NUMBERS(1)
#define EDGES                                                                                      \
    .dtype = NF_F32,                                                                               \
    .x = {SHAPE(8), .data = NUMBERS(NAN, INFINITY, -INFINITY, -1e9, 2.5, 3.5, 17, -19)}

/* clang-format off */
static const test_case table[] = {
    {"by_one_scale", ROWS, .passes = 1, CHAIN(QUANTIZE(F8_E4M3, ALONG(NO_AXIS), .dtype = NF_F32))},
    {"by_scales_of_rows", .x = {SHAPE(7, 36), .layout.gap[1] = 4}, CHAIN(QUANTIZE(I8, ALONG(AXIS(0))))},
    {"by_scales_of_columns", .x = {SHAPE(7, 33)}, CHAIN(QUANTIZE(F8_E5M2, ALONG(LAST)))},
    {"by_a_kept_scale", ROWS, CHAIN(KEEP_AS(0), OP(ABS), OP(MEAN, OVER(LAST), KEEP), KEEP_AS(1), WITH_KEPT(LOAD, 0),
                                    OP(QUANTIZE, .step.dtype = NF_F8_E4M3, .step.kept = {2}))},
    {"after_a_norm", ROWS, .passes = 1, CHAIN(RESIDUAL_NORM, QUANTIZE(F8_E4M3, ALONG(NO_AXIS)))},
    {"after_a_norm_of_columns", .x = {SHAPE(300, 40)}, CHAIN(TRAINING_NORM(), QUANTIZE(I8, ALONG(LAST)))},
    {"after_a_product", ROWS, CHAIN(LINEAR(40), OP(GELU), QUANTIZE(I8, ALONG(NO_AXIS)))},
    {"after_a_pooling", .x = {SHAPE(2, 8, 6, 6)}, CHAIN(POOL(MAX_POOL, 2, .kernel = {2, 2}), QUANTIZE(I8, ALONG(AXIS(1))))},
    {"into_an_unaligned_slice", ROWS, .y.layout = {.gap[1] = 3, .shift = 1}, CHAIN(QUANTIZE(I8, ALONG(NO_AXIS)))},
    {"into_a_transposed_tensor", .x = {SHAPE(40, 48)}, .y = {TRANSPOSED}, CHAIN(QUANTIZE(F8_E4M3, ALONG(NO_AXIS)))},
    {"a_scalar", CHAIN(QUANTIZE(I8, ALONG(NO_AXIS)))},
    {"edges_of_i8", EDGES, CHAIN(QUANTIZE(I8, SCALE_OF_1)), .expect = NUMBERS(-128, 127, -127, -127, 2, 4, 17, -19)},
    {"edges_of_e4m3", EDGES, CHAIN(QUANTIZE(F8_E4M3, SCALE_OF_1)), .expect = NUMBERS(NAN, 448, -448, -448, 2.5, 3.5, 16, -20)},
    {"edges_of_e5m2", EDGES, CHAIN(QUANTIZE(F8_E5M2, SCALE_OF_1)), .expect = NUMBERS(NAN, 57344, -57344, -57344, 2.5, 3.5, 16, -20)},

    {"rows", ROWS, .passes = 1, CHAIN(QUANTIZE_DYNAMIC(I8, 0))},
    {"rows_in_vectors_of_4", .x = {SHAPE(3, 4, 36)}, .passes = 1, CHAIN(QUANTIZE_DYNAMIC(F8_E5M2, 0))},
    {"rows_of_odd_length", .x = {SHAPE(70, 5)}, CHAIN(QUANTIZE_DYNAMIC(F8_E4M3, 5))},
    {"split_rows", .x = {SHAPE(2, 200000)}, CHAIN(RESIDUAL_NORM, QUANTIZE_DYNAMIC(F8_E4M3, 0))},
    {"columns", .x = {SHAPE(40, 64), TRANSPOSED}, CHAIN(QUANTIZE_DYNAMIC(I8, 0))},
    {"groups", ROWS, .passes = 1, CHAIN(QUANTIZE_DYNAMIC(F8_E4M3, 128))},
    {"groups_of_one_value", .x = {SHAPE(3, 7)}, CHAIN(WITH(MUL, ALONG(AXIS(0))), QUANTIZE_DYNAMIC(I8, 1))},
    {"odd_groups_of_columns", .x = {SHAPE(24, 21), TRANSPOSED}, CHAIN(QUANTIZE_DYNAMIC(I8, 7))},
    {"groups_with_transposed_scales", ROWS, .passes = 1, CHAIN(QUANTIZE_DYNAMIC(F8_E4M3, 32, .operand.layout = {"10", .gap[0] = 3}))},
    {"groups_of_a_vector", .x = {SHAPE(96)}, CHAIN(QUANTIZE_DYNAMIC(I8, 32))},
    {"groups_of_rank_7", .x = {SHAPE(2, 3, 2, 2, 3, 2, 4), TRANSPOSED}, CHAIN(QUANTIZE_DYNAMIC(I8, 2))},
    {"scales_of_16_bits", ROWS, CHAIN(QUANTIZE_DYNAMIC(I8, 64, .operand.dtype = NF_BF16))},
    {"no_rows", .x = {SHAPE(0, 64)}, CHAIN(QUANTIZE_DYNAMIC(I8, 32))},
    {"empty_rows", .x = {SHAPE(3, 0)}, CHAIN(QUANTIZE_DYNAMIC(I8, 0))},
    {"no_groups", .x = {SHAPE(3, 0)}, CHAIN(QUANTIZE_DYNAMIC(I8, 32))},
    {"zeros_have_the_least_scale", .x = {SHAPE(3, 16), .data = NUMBERS(0)}, CHAIN(QUANTIZE_DYNAMIC(F8_E4M3, 0)), .expect = NUMBERS(0)},
    {"a_scale_of_f16_is_never_0", .x = {SHAPE(3, 16), .data = NUMBERS(0)}, CHAIN(QUANTIZE_DYNAMIC(I8, 0, .operand.dtype = NF_F16)), .expect = NUMBERS(0)},
    {"a_nan_shows_in_its_group", .x = {SHAPE(2, 4), .data = NUMBERS(NAN, 1, 2, -2)}, CHAIN(QUANTIZE_DYNAMIC(I8, 2)), .expect = NUMBERS(-128, -128, 127, -127)},
    {"an_infinity_shows_too", .x = {SHAPE(2, 2), .data = NUMBERS(INFINITY, 1)}, CHAIN(QUANTIZE_DYNAMIC(F8_E4M3, 0)), .expect = NUMBERS(NAN, 0)},

    {"rows_after_a_norm", .is_beyond_llvmpipe = true, .x = {SHAPE(5, 4096)}, .passes = 1, CHAIN(RESIDUAL_NORM, QUANTIZE_DYNAMIC(F8_E4M3, 0))},
    {"rows_after_a_residual_in_place", ROWS, .passes = 1,
     CHAIN(WITH(ADD, FULL, .name = 'r'), WITH(STORE, FULL, .name = 'r'), RMS_NORM(LAST), QUANTIZE_DYNAMIC(I8, 0))},
    {"groups_after_a_norm", ROWS, CHAIN(RESIDUAL_NORM, QUANTIZE_DYNAMIC(F8_E4M3, 128))},
    {"rows_after_swiglu", .is_beyond_llvmpipe = true, .x = {SHAPE(5, 3072)}, .passes = 1, CHAIN(SWIGLU, QUANTIZE_DYNAMIC(F8_E4M3, 0))},
    {"groups_after_swiglu", .x = {SHAPE(5, 3072)}, .passes = 1, CHAIN(SWIGLU, QUANTIZE_DYNAMIC(F8_E4M3, 128))},
    {"groups_after_a_gate_with_a_positive_axis", ROWS, .passes = 1, CHAIN(GATE(GELU, 1, SECOND), QUANTIZE_DYNAMIC(I8, 32))},
    {"groups_after_a_gate_of_rows", .x = {SHAPE(6, 64)}, CHAIN(GATE(GELU, -2, SECOND), QUANTIZE_DYNAMIC(I8, 32))},
    {"groups_after_other_steps", ROWS, .passes = 1,
     CHAIN(WITH(MUL, ALONG(LAST)), WITH(ADD, ALONG(AXIS(0))), WITH(STORE, FULL), DROPOUT(0.1f), QUANTIZE_DYNAMIC(I8, 32))},
    {"groups_after_a_causal_mask", ROWS, CHAIN(CAUSAL_MASK(100, 40, 0), QUANTIZE_DYNAMIC(I8, 32))},
    {"groups_of_a_grown_value", .x = {SHAPE(5, 1)}, CHAIN(KEEP_AS(0), WITH(LOAD, SHAPE(64)), WITH_KEPT(MUL, 0), QUANTIZE_DYNAMIC(I8, 32))},
    {"groups_after_a_product", ROWS, CHAIN(LINEAR(64), QUANTIZE_DYNAMIC(I8, 32))},
    {"rows_after_rope", .x = {SHAPE(5, 3, 64)}, CHAIN(RMS_NORM(LAST), ROPE_AT(AXIS(0)), QUANTIZE_DYNAMIC(F8_E4M3, 0))},
};
/* clang-format on */

void add_steps_quantize_tests(void)
{
    add_table(table, COUNT(table));
}
