/* RoPE and rotate_half. Values are (batch, tokens, heads, width). */
#include "harness/table.h"

#define HEADS(width) .x = {SHAPE(2, 5, 3, width)}
#define ONE_PASS .passes = 1, .backward_passes = 1
#define TOKENS AXIS(1)
#define INTERLEAVED .step.interleaved = true
#define ONE_ROW .dtype = NF_F32, .x = {SHAPE(6), .data = NUMBERS(1, 2, 3, 4, 5, 6)}
#define TWO_ANGLES .pairs = 2, .operand.data = NUMBERS(1, 0.5), .bias.data = NUMBERS(0, 2)

/* clang-format off */
static const test_case table[] = {
    {"halves", HEADS(64), ONE_PASS, CHAIN(ROPE(TOKENS))},
    {"pairs", HEADS(64), ONE_PASS, CHAIN(ROPE(TOKENS, INTERLEAVED))},
    {"halves_in_vectors_of_4", HEADS(40), CHAIN(ROPE(TOKENS))},
    {"pairs_in_vectors_of_4", HEADS(36), CHAIN(ROPE(TOKENS, INTERLEAVED))},
    {"odd_halves", HEADS(14), CHAIN(ROPE(TOKENS))},
    {"an_odd_count_of_pairs", HEADS(14), CHAIN(ROPE(TOKENS, INTERLEAVED))},
    {"one_pair", HEADS(2), CHAIN(ROPE(TOKENS))},
    {"the_widest_head", .is_beyond_llvmpipe = true, .x = {SHAPE(1, 3, 2, 1024)}, ONE_PASS, CHAIN(ROPE(TOKENS))},
    {"many_tokens", .x = {SHAPE(1, 130, 4, 128)}, CHAIN(ROPE_AT(TOKENS))},
    {"part_of_a_head", HEADS(80), ONE_PASS, CHAIN(ROPE(TOKENS, .pairs = 16))},
    {"part_of_a_head_in_pairs", HEADS(256), CHAIN(ROPE(TOKENS, .pairs = 32, INTERLEAVED))},
    {"a_part_that_cuts_a_vector", HEADS(64), CHAIN(ROPE(TOKENS, .pairs = 5))},
    {"pairs_that_cut_a_vector", HEADS(64), CHAIN(ROPE(TOKENS, .pairs = 5, INTERLEAVED))},
    {"one_pair_of_an_odd_width", HEADS(7), CHAIN(ROPE_AT(TOKENS, .pairs = 1))},
    {"tables_of_each_sample", HEADS(32), CHAIN(ROPE(AXIS(0) | TOKENS, .operand.dtype = NF_F32, .bias.dtype = NF_F32))},
    {"tables_of_two_dtypes_and_layouts", HEADS(32),
     CHAIN(ROPE(TOKENS, .operand.dtype = NF_F16, .bias.dtype = NF_F32, .bias.layout = {"76543210", .reversed = AXIS(2)}))},
    {"positions", HEADS(64), ONE_PASS, CHAIN(ROPE_AT(AXIS(0) | TOKENS))},
    {"positions_of_32_bits", HEADS(64), CHAIN(ROPE_AT(TOKENS, .indices.dtype = NF_I32, INTERLEAVED))},
    {"one_position", HEADS(16), CHAIN(ROPE_AT(NO_AXIS))},
    {"positions_in_strided_tables", HEADS(32),
     CHAIN(ROPE_AT(TOKENS, .indices.layout.spacing = 3, .operand.layout = {.gap[1] = 16, .reversed = AXIS(0)}, .bias.layout.order = "10"))},
    {"positions_in_a_table_of_one_row", HEADS(8),
     CHAIN(ROPE_AT(TOKENS, .operand.shape = SIZES(1, 4), .bias.shape = SIZES(1, 4), .indices.data = NUMBERS(0)))},
    {"heads_before_tokens", .x = {SHAPE(2, 3, 5, 64), .layout.order = "0213"}, .y = {ROW_MAJOR}, ONE_PASS, CHAIN(ROPE(AXIS(2)))},
    {"a_strided_last_axis", .x = {SHAPE(2, 5, 24, 16), TRANSPOSED}, CHAIN(ROPE(TOKENS))},
    {"a_reversed_last_axis", .x = {SHAPE(2, 5, 3, 16), .layout.reversed = AXIS(3)}, CHAIN(ROPE_AT(TOKENS, INTERLEAVED))},
    {"a_repeated_last_axis", .x = {SHAPE(2, 5, 3, 16), .layout.repeated = AXIS(3)}, CHAIN(ROPE(TOKENS))},
    {"unaligned", .x = {SHAPE(2, 5, 3, 64), .layout.shift = 1}, CHAIN(ROPE(TOKENS))},
    {"rank_8", .x = {SHAPE(2, 3, 2, 2, 3, 2, 2, 4)}, CHAIN(ROPE_AT(AXIS(0) | AXIS(2) | AXIS(4) | AXIS(6)))},
    {"no_tokens", .x = {SHAPE(2, 0, 3, 8)}, CHAIN(ROPE_AT(TOKENS))},

    {"from_a_qkv_buffer_into_a_cache", .x = {SHAPE(2, 5, 3, 80), .layout.gap[2] = 4},
     .y.layout = {"0213", .gap[1] = 11, .shift = 3}, CHAIN(ROPE_AT(AXIS(0) | TOKENS, .operand.dtype = NF_F32, .bias.dtype = NF_F32))},
    {"in_place", .x = {SHAPE(2, 5, 3, 64), .name = 'x'}, .y = {.name = 'x'}, ONE_PASS, CHAIN(ROPE_AT(TOKENS))},
    {"with_dx_over_dy", .x = {SHAPE(2, 5, 3, 64), .gradient.name = 'g'}, .y.gradient.name = 'g', CHAIN(ROPE(TOKENS))},
    {"with_dx_accumulated", .x = {SHAPE(2, 5, 3, 64), ACCUMULATED}, CHAIN(ROPE(TOKENS))},
    {"after_a_norm", HEADS(128), .passes = 1, CHAIN(RMS_NORM(LAST), ROPE(TOKENS))},
    {"after_a_norm_in_place_in_a_qkv_buffer", .x = {SHAPE(2, 5, 3, 64), .layout = {.gap[2] = 4, .shift = 192}, .name = 'x'},
     .y.name = 'x', .passes = 1, CHAIN(RMS_NORM(LAST), ROPE_AT(TOKENS))},
    {"after_a_norm_from_a_qkv_buffer_into_a_cache", .x = {SHAPE(2, 5, 3, 64), .layout.gap[2] = 4},
     .y.layout = {"0213", .gap[1] = 11, .shift = 256}, .passes = 1, CHAIN(LAYER_NORM(LAST), ROPE_AT(AXIS(0) | TOKENS))},
    {"after_a_norm_over_all_heads", HEADS(32), CHAIN(RMS_NORM(AXIS(2) | LAST), ROPE(TOKENS))},
    {"after_a_norm_that_saves_records", HEADS(32), CHAIN(RMS_NORM(LAST, SAVE_STATS), ROPE(TOKENS))},
    {"before_a_norm", HEADS(64), .passes = 1, CHAIN(ROPE(TOKENS), RMS_NORM(LAST))},
    {"before_a_sum", HEADS(64), CHAIN(ROPE(TOKENS), WITH(MUL, FULL), OP(SUM, OVER(LAST)))},
    {"between_steps", HEADS(64), .passes = 1, CHAIN(WITH(ADD, ALONG(AXIS(2) | LAST)), ROPE(TOKENS), SCALAR(MUL, 0.125f), WITH(STORE, FULL))},
    {"twice", HEADS(64), CHAIN(ROPE(TOKENS), ROPE_AT(TOKENS, INTERLEAVED, .pairs = 8))},
    {"around_a_gate", HEADS(64), CHAIN(ROPE(TOKENS), GATE(SILU, -1, FIRST), ROPE(TOKENS))},
    {"after_a_reduction", HEADS(16), CHAIN(OP(MEAN, OVER(AXIS(2))), ROPE(TOKENS))},
    {"before_the_value_grows", .x = {SHAPE(1, 5, 1, 16)}, CHAIN(ROPE(TOKENS), WITH(ADD, SHAPE(2, 1, 3, 1)))},
    {"after_the_value_grows", .x = {SHAPE(2, 5, 3, 1)}, CHAIN(WITH(MUL, SHAPE(16)), ROPE(TOKENS))},
    {"around_a_product", HEADS(32), CHAIN(ROPE(TOKENS), LINEAR(48), ROPE_AT(TOKENS))},
    {"beside_a_kept_value", HEADS(64), CHAIN(KEEP_AS(0), ROPE_AT(TOKENS), WITH_KEPT(MUL, 0))},
    {"before_dropout", HEADS(64), CHAIN(ROPE_AT(TOKENS), DROPOUT(0.2f))},

    {"rotate_halves", HEADS(64), ONE_PASS, .exact = true, CHAIN(OP(ROTATE_HALF))},
    {"rotate_pairs", HEADS(22), ONE_PASS, .exact = true, CHAIN(OP(ROTATE_HALF, INTERLEAVED))},
    {"rotate_nothing", .x = {SHAPE(3, 0)}, CHAIN(OP(ROTATE_HALF))},
    {"as_transformers_spells_it", HEADS(64), ONE_PASS,
     CHAIN(KEEP_AS(0), WITH(MUL, ALONG(TOKENS | LAST), NO_GRADIENT), KEEP_AS(1), WITH_KEPT(LOAD, 0), OP(ROTATE_HALF),
           WITH(MUL, ALONG(TOKENS | LAST), NO_GRADIENT), WITH_KEPT(ADD, 1))},

    {"halves_by_hand", ONE_ROW, CHAIN(ROPE(LAST, TWO_ANGLES)), .expect = NUMBERS(1, -7, 3, 6, 5, 6)},
    {"pairs_by_hand", ONE_ROW, CHAIN(ROPE(LAST, TWO_ANGLES, INTERLEAVED)), .expect = NUMBERS(1, 2, -6.5, 8, 5, 6)},
    {"rotate_half_by_hand", ONE_ROW, CHAIN(OP(ROTATE_HALF)), .expect = NUMBERS(-4, -5, -6, 1, 2, 3)},
    {"a_nan_stays_in_its_pair", .x = {SHAPE(3, 16), .data = NUMBERS(NAN, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, INFINITY, 15)},
     CHAIN(ROPE(AXIS(0), .pairs = 6))},
};
/* clang-format on */

void add_steps_rotations_tests(void)
{
    add_table(table, COUNT(table));
}
