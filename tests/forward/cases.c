/* The table of cases. Each is checked against the reference, with guards around every tensor. */
#include "harness/table.h"

#define HW (AXIS(2) | AXIS(3))
#define F32 .dtype = NF_F32
#define ONE_PASS .passes = 1
#define PLAIN(ID, ...) OP(ID, EPS, __VA_ARGS__)

static void mask_the_future(ref_array *mask)
{
    int64_t keys = mask->shape.size[mask->shape.rank - 1];
    for (int64_t i = 0; i < ref_count(&mask->shape); i++)
        mask->value[i] = i % keys > i / keys ? -INFINITY : 0;
}

/* clang-format off */
const test_case cases[] = {
    /* Layers of real models */
    {"layer_norm", .x = {SHAPE(37, 768)}, CHAIN(LAYER_NORM(LAST)), ONE_PASS},
    {"layer_norm_over_three_axes", .x = {SHAPE(3, 4, 9, 10)}, CHAIN(LAYER_NORM(AXIS(1) | HW)), ONE_PASS},
    {"layer_norm_over_channels", .x = {SHAPE(2, 96, 7, 7)}, CHAIN(LAYER_NORM(AXIS(1)), OP(GELU)), ONE_PASS},
    {"rms_norm", .x = {SHAPE(5, 4096)}, CHAIN(RMS_NORM(LAST)), ONE_PASS},
    {"llama_residual_and_norm", .x = {SHAPE(2, 3, 4096)}, ONE_PASS,
     CHAIN(WITH(ADD, FULL, .name = 'r'), WITH(STORE, FULL, .name = 'r'), RMS_NORM(LAST))},
    {"llama_rounds_before_its_weight", .x = {SHAPE(5, 512)}, .y = {F32}, ONE_PASS,
     CHAIN(PLAIN(RMS_NORM, OVER(LAST)), OP(ROUND, .step.dtype = NF_BF16), WITH(MUL, ALONG(LAST)))},
    {"gemma_norm", .x = {SHAPE(5, 2304)}, ONE_PASS,
     CHAIN(PLAIN(RMS_NORM, OVER(LAST)), OP(MUL_OFFSET, .step.a = 1, .operand = {ALONG(LAST)}))},
    {"qk_norm_and_rope", .x = {SHAPE(5, 3, 64)}, CHAIN(RMS_NORM(LAST), ROPE_AT(AXIS(0))), ONE_PASS},
    {"causal_attention_with_dropout", .x = {SHAPE(2, 9, 33)}, ONE_PASS,
     CHAIN(CAUSAL_MASK(24, 0, -INFINITY), OP(SOFTMAX, OVER(LAST)), DROPOUT(0.1f))},
    {"pooled_stem", .x = {SHAPE(2, 3, 9, 11)}, ONE_PASS,
     CHAIN(OP(SILU), POOL(MAX_POOL, 2, .kernel = {3, 3}, .stride = {2, 2}, .padding = {1, 1}))},
    {"max_with_its_indices", .x = {SHAPE(5, 33)}, CHAIN(OP(MAX, OVER(LAST), .indices = {FULL}))},
    {"smoothed_loss", .x = {SHAPE(5, 33)}, CHAIN(OP(TANH), LOSS(-1, MEAN, -100, .step.a = 0.1f))},
    {"adaptive_layer_norm", .x = {SHAPE(2, 9, 1152)}, ONE_PASS,
     CHAIN(PLAIN(LAYER_NORM, OVER(LAST)),
           OP(MODULATE, .operand = {ALONG(AXIS(0) | LAST)}, .bias = {ALONG(AXIS(0) | LAST)}))},
    {"qk_norm_on_a_slice_of_qkv", .x = {SHAPE(2, 7, 4, 64), .layout.gap = {0, 0, 8}, .layout.shift = 256},
     CHAIN(RMS_NORM(LAST)), ONE_PASS},
    {"qk_norm_in_place_with_heads_first", .y = {.name = 'x'}, CHAIN(RMS_NORM(LAST)), ONE_PASS,
     .x = {SHAPE(2, 4, 7, 128), .layout.order = "0213", .layout.gap = {0, 8}, .name = 'x'}},
    {"attention_with_a_causal_mask", .x = {SHAPE(2, 3, 33, 33)}, ONE_PASS,
     CHAIN(SCALAR(MUL, 0.125f), WITH(ADD, ALONG(HW), .edit = mask_the_future), OP(SOFTMAX, OVER(LAST)))},
    {"attention_with_a_padding_mask", .x = {SHAPE(2, 3, 5, 200)}, ONE_PASS,
     CHAIN(WITH(ADD, ALONG(AXIS(0) | LAST), .data = NUMBERS(0, 0, -INFINITY, 0, -1e4, 0, 0)),
           OP(SOFTMAX, OVER(LAST)))},
    {"attention_with_a_bias_per_head", .x = {SHAPE(2, 3, 5, 64)},
     CHAIN(WITH(ADD, ALONG(AXIS(1) | LAST)), WITH(ADD, ALONG(AXIS(0) | HW)), OP(SOFTMAX, OVER(LAST)))},
    {"group_norm_silu", .x = {SHAPE(2, 64, 8, 8)}, CHAIN(GROUP_NORM(32), OP(SILU)), ONE_PASS},
    {"group_norm_channels_last", .x = {SHAPE(4, 32, 24, 24), CHANNELS_LAST}, CHAIN(GROUP_NORM(8)), ONE_PASS},
    {"group_norm_of_ten_channels_last", .x = {SHAPE(2, 320, 6, 6), CHANNELS_LAST},
     CHAIN(GROUP_NORM(32), OP(SILU)), ONE_PASS},
    {"group_norm_of_wide_groups_last", .x = {SHAPE(2, 260, 5, 3), CHANNELS_LAST}, CHAIN(GROUP_NORM(2)), ONE_PASS},
    {"group_norm_of_many_channels_last", .x = {SHAPE(1, 2560, 3, 3), CHANNELS_LAST}, CHAIN(GROUP_NORM(40)), ONE_PASS},
    {"group_norm_with_one_group", .x = {SHAPE(3, 6, 5, 5), CHANNELS_LAST}, CHAIN(GROUP_NORM(1))},
    {"group_norm_with_a_group_per_channel", .x = {SHAPE(3, 6, 5, 5), CHANNELS_LAST}, CHAIN(GROUP_NORM(6))},
    {"resblock", .x = {SHAPE(2, 12, 7, 9)}, ONE_PASS,
     CHAIN(WITH(ADD, ALONG(AXIS(0) | AXIS(1))), GROUP_NORM(4), OP(SILU))},
    {"resblock_channels_last", .x = {SHAPE(2, 21, 7, 9), CHANNELS_LAST}, ONE_PASS,
     CHAIN(WITH(ADD, ALONG(AXIS(0) | AXIS(1))), GROUP_NORM(7), OP(SILU))},
    {"group_norm_after_a_linear_layer", .x = {SHAPE(9, 1024)}, ONE_PASS,
     CHAIN(GROUP_NORM(32), OP(SILU), WITH(MUL, ALONG(LAST)), OP(SILU))},
    {"instance_norm", .x = {SHAPE(2, 3, 5, 6, 7)}, CHAIN(INSTANCE_NORM(), SCALAR(LEAKY_RELU, 0.2f)), ONE_PASS},
    {"instance_norm_channels_last", .x = {SHAPE(2, 24, 9, 9), CHANNELS_LAST}, CHAIN(INSTANCE_NORM()), ONE_PASS},
    {"batch_norm", .x = {SHAPE(3, 5, 7, 7)}, CHAIN(BATCH_NORM(), OP(RELU)), ONE_PASS},
    {"batch_norm_channels_last", .x = {SHAPE(3, 40, 7, 7), CHANNELS_LAST}, ONE_PASS,
     CHAIN(BATCH_NORM(), WITH(ADD, FULL), OP(RELU))},
    {"training_batch_norm", .x = {SHAPE(4, 5, 7, 7)}, CHAIN(TRAINING_NORM(), OP(RELU)), ONE_PASS},
    {"training_batch_norm_channels_last", .x = {SHAPE(4, 256, 7, 7), CHANNELS_LAST}, ONE_PASS,
     CHAIN(TRAINING_NORM(), OP(RELU))},
    {"training_batch_norm_of_features", .x = {SHAPE(6, 1031)}, CHAIN(TRAINING_NORM()), ONE_PASS},
    {"global_average_pool", .x = {SHAPE(2, 19, 7, 7)}, CHAIN(OP(RELU), OP(MEAN, OVER(HW), KEEP)), ONE_PASS},
    {"global_average_pool_channels_last", .x = {SHAPE(2, 72, 7, 7), CHANNELS_LAST}, ONE_PASS,
     CHAIN(OP(MEAN, OVER(HW)), WITH(ADD, ALONG(LAST)), OP(HARDSIGMOID))},
    {"pooled_logsumexp_head", .x = {SHAPE(3, 16, 9, 9)},
     CHAIN(OP(MEAN, OVER(HW), KEEP), WITH(ADD, ALONG(AXIS(1))), OP(LOGSUMEXP, OVER(AXIS(1)), KEEP),
           OP(SUM, OVER(HW)), SCALAR(MUL, 10))},

    /* Small groups show n - 1 in place of n, and small variances a missing eps. */
    {"layer_norm_of_pairs", .x = {SHAPE(301, 2)}, CHAIN(LAYER_NORM(LAST))},
    {"layer_norm_of_single_values", .x = {SHAPE(9, 1)}, CHAIN(LAYER_NORM(LAST))},
    {"layer_norm_of_small_variance", .x = {SHAPE(5, 7), .spread = 0.003}, CHAIN(LAYER_NORM(LAST))},
    {"rms_norm_of_small_values", .x = {SHAPE(5, 7), .spread = 0.003}, CHAIN(RMS_NORM(LAST))},
    {"group_norm_of_small_variance", .x = {SHAPE(2, 6, 2), CHANNELS_LAST, .spread = 0.003}, CHAIN(GROUP_NORM(3))},
    {"training_batch_norm_of_small_variance", .x = {SHAPE(2, 5), .spread = 0.003}, CHAIN(TRAINING_NORM())},
    {"training_batch_norm_with_negative_momentum", .x = {SHAPE(4, 9, 2)},
     CHAIN(OP(BATCH_NORM_TRAINING, EPS, .step.momentum = -2.5f, RUNNING))},
    {"batch_norm_of_small_variance", .x = {SHAPE(2, 5, 3)},
     CHAIN(PLAIN(BATCH_NORM, .running_mean = {FULL}, .running_var = {FULL, .mean = 2e-5, .spread = 4e-6}))},
    {"layer_norm_with_eps_zero", .x = {SHAPE(5, 70), .spread = 0.003}, CHAIN(OP(LAYER_NORM, OVER(LAST)))},
    {"l1_normalize_stops_at_eps", .x = {SHAPE(40, 3)}, CHAIN(OP(L1_NORMALIZE, OVER(LAST), .step.eps = 3))},
    {"l2_normalize_stops_at_eps", .x = {SHAPE(3, 40)}, CHAIN(OP(L2_NORMALIZE, OVER(AXIS(0)), .step.eps = 2))},
    {"l2_normalize_of_zeros", .x = {SHAPE(2, 9), .data = NUMBERS(0)}, .exact = true,
     CHAIN(OP(L2_NORMALIZE, OVER(LAST), .step.eps = 1e-12f))},

    /* Tensors that a step may lack */
    {"layer_norm_with_only_a_weight", .x = {SHAPE(3, 50)}, CHAIN(PLAIN(LAYER_NORM, OVER(LAST), .operand = {FULL}))},
    {"layer_norm_with_only_a_bias", .x = {SHAPE(3, 50)}, CHAIN(PLAIN(LAYER_NORM, OVER(LAST), .bias = {FULL}))},
    {"group_norm_with_only_a_bias", .x = {SHAPE(2, 8, 9), CHANNELS_LAST},
     CHAIN(PLAIN(GROUP_NORM, .step.groups = 2, .bias = {FULL}))},
    {"training_batch_norm_without_tensors", .x = {SHAPE(3, 4, 5)}, CHAIN(PLAIN(BATCH_NORM_TRAINING))},
    {"modulate_with_either_tensor", .x = {SHAPE(3, 21)},
     CHAIN(OP(MODULATE, .operand = {FULL}), OP(MODULATE, .bias = {ALONG(LAST)}), OP(MODULATE))},

    /* Arithmetic and broadcasting */
    {"scalar_arithmetic", .x = {SHAPE(1003)}, ONE_PASS,
     CHAIN(SCALAR(ADD, 0.3f), SCALAR(MUL, -1.7f), SCALAR(SUB, 0.9f), SCALAR(DIV, 3), OP(NEG),
           SCALAR(MINIMUM, 1.5f), SCALAR(MAXIMUM, -0.25f))},
    {"tensor_arithmetic", .x = {SHAPE(7, 131)}, ONE_PASS,
     CHAIN(WITH(ADD, FULL), WITH(MUL, FULL), WITH(SUB, FULL), WITH(DIV, FULL), WITH(MINIMUM, FULL),
           WITH(MAXIMUM, FULL, .mean = -2, .spread = 1))},
    {"operands_broadcast_along_each_axis", .x = {SHAPE(3, 4, 5, 18)},
     CHAIN(WITH(ADD, ALONG(AXIS(0))), WITH(MUL, ALONG(AXIS(1))), WITH(SUB, ALONG(AXIS(2))),
           WITH(DIV, ALONG(LAST)), WITH(ADD, ALONG(NO_AXIS)), WITH(MUL, SHAPE(1, 1)))},
    {"operand_broadcasts_the_value", .x = {SHAPE(5, 1)}, CHAIN(OP(TANH), WITH(MUL, SHAPE(3, 1, 20)))},
    {"operand_broadcasts_before_a_norm", .x = {SHAPE(4, 1)}, CHAIN(WITH(MUL, SHAPE(33)), LAYER_NORM(LAST))},
    {"operand_broadcasts_after_a_norm", .x = {SHAPE(4, 33)}, CHAIN(LAYER_NORM(LAST), WITH(ADD, SHAPE(3, 1, 1)))},
    {"operand_broadcasts_a_reduction", .x = {SHAPE(4, 33)}, CHAIN(OP(AMAX, OVER(LAST), KEEP), WITH(SUB, SHAPE(4, 33)))},
    {"operand_broadcasts_after_a_store", .x = {SHAPE(9)}, CHAIN(WITH(STORE, FULL), WITH(ADD, SHAPE(3, 9)))},
    {"prelu_per_channel", .x = {SHAPE(2, 5, 3, 5)}, CHAIN(WITH(PRELU, SHAPE(5))), ONE_PASS},
    {"prelu_with_one_weight", .x = {SHAPE(77)}, CHAIN(WITH(PRELU, SHAPE(1)))},
    {"prelu_with_a_broadcast_weight", .x = {SHAPE(2, 5, 19)}, CHAIN(WITH(PRELU, SHAPE(1, 19)))},
    {"round_passes_on_the_rounded_value", .x = {SHAPE(515)}, F32, .exact = true,
     CHAIN(OP(ROUND, .step.dtype = NF_F32), OP(ROUND, .step.dtype = NF_F16), OP(ROUND, .step.dtype = NF_BF16))},
    {"store_passes_on_what_it_stored", .x = {SHAPE(3, 70)}, F32,
     CHAIN(WITH(STORE, FULL, .dtype = NF_F16), LAYER_NORM(LAST), WITH(STORE, FULL, .dtype = NF_BF16), OP(NEG))},
    {"store_around_a_reduction", .x = {SHAPE(6, 70)},
     CHAIN(OP(EXP), WITH(STORE, FULL), OP(MEAN, OVER(LAST)), WITH(STORE, FULL), OP(SIGMOID))},

    /* Gates */
    {"swiglu_of_two_tensors", .x = {SHAPE(5, 1376)}, CHAIN(OP(SILU), WITH(MUL, FULL)), ONE_PASS},
    {"swiglu_of_two_halves", .x = {SHAPE(5, 2752)}, CHAIN(GATE(SILU, -1, FIRST)), ONE_PASS},
    {"glu_along_channels", .x = {SHAPE(2, 6, 35)}, CHAIN(GATE(SIGMOID, 1, SECOND)), ONE_PASS},
    {"geglu_of_odd_halves", .x = {SHAPE(3, 74)}, CHAIN(GATE(GELU, 1, FIRST)), ONE_PASS},
    {"gate_keeps_its_activations_parameters", .x = {SHAPE(4, 9)},
     CHAIN(GATE(CLAMP, 0, SECOND, .step.a = -0.5f, .step.b = 1))},
    {"gate_after_a_bias", .x = {SHAPE(5, 48)}, CHAIN(WITH(ADD, ALONG(LAST)), GATE(GELU_TANH, -1, FIRST))},
    {"gate_between_norms", .x = {SHAPE(5, 48)}, CHAIN(LAYER_NORM(LAST), GATE(RELU, -1, FIRST), RMS_NORM(LAST))},
    {"gate_of_a_gate", .x = {SHAPE(4, 20)}, CHAIN(GATE(SILU, 1, FIRST), GATE(TANH, 0, SECOND))},

    /* Several passes */
    {"sandwich_of_norms", .x = {SHAPE(5, 300)}, .passes = 1,
     CHAIN(RMS_NORM(LAST), WITH(ADD, FULL), WITH(STORE, FULL), RMS_NORM(LAST))},
    {"statistics_over_different_axes", .x = {SHAPE(4, 6, 10)},
     CHAIN(TRAINING_NORM(), OP(SOFTMAX, OVER(AXIS(1))), GROUP_NORM(2), OP(AMIN, OVER(AXIS(0))))},
    {"more_operands_than_a_pass_holds", .x = {SHAPE(3, 45)},
     CHAIN(WITH(ADD, FULL), WITH(MUL, FULL), WITH(ADD, FULL), WITH(SUB, FULL), WITH(MUL, FULL), WITH(ADD, FULL),
           LAYER_NORM(LAST), WITH(ADD, FULL), WITH(MUL, FULL), WITH(SUB, FULL))},

    /* Views */
    {"copy", .x = {SHAPE(4099)}, ONE_PASS},
    {"copy_to_channels_last", .x = {SHAPE(2, 35, 9, 8)}, .y = {CHANNELS_LAST}},
    {"rms_norm_of_a_transposed_view", .x = {SHAPE(19, 70), TRANSPOSED}, .y = {ROW_MAJOR}, CHAIN(RMS_NORM(LAST))},
    {"layer_norm_into_a_transposed_view", .x = {SHAPE(19, 70)}, .y = {TRANSPOSED}, CHAIN(LAYER_NORM(LAST))},
    {"group_norm_changes_the_layout", .x = {SHAPE(2, 12, 5, 7), CHANNELS_LAST}, .y = {ROW_MAJOR}, CHAIN(GROUP_NORM(3))},
    {"group_norm_of_a_cropped_image", .x = {SHAPE(2, 6, 5, 7), .layout.gap = {0, 1, 2, 3}}, CHAIN(GROUP_NORM(2))},
    {"batch_norm_of_a_cropped_image", .x = {SHAPE(3, 6, 5, 7), CHANNELS_LAST, .layout.gap = {0, 2, 1, 3}},
     CHAIN(TRAINING_NORM())},
    {"every_other_element", .x = {SHAPE(5, 67), .layout.spacing = 2}, .y = {.layout.spacing = 3},
     CHAIN(PLAIN(LAYER_NORM, OVER(LAST), .operand = {FULL, .layout.spacing = 2}, .bias = {FULL, .layout.spacing = 5}))},
    {"negative_strides", .x = {SHAPE(5, 67), .layout.reversed = EVERY_AXIS}, .y = {.layout.reversed = AXIS(0)},
     CHAIN(WITH(ADD, FULL, .layout.reversed = AXIS(1)), LAYER_NORM(LAST))},
    {"negative_strides_in_columns", .x = {SHAPE(3, 8, 11), CHANNELS_LAST, .layout.reversed = AXIS(1)},
     CHAIN(PLAIN(BATCH_NORM_TRAINING, .step.momentum = 0.5f, .running_mean = {FULL, .layout.reversed = AXIS(0)},
                 .running_var = {FULL, .layout.spacing = 2}))},
    {"zero_stride_over_groups", .x = {SHAPE(6, 40), .layout.repeated = AXIS(0)}, CHAIN(LAYER_NORM(LAST))},
    {"zero_stride_within_groups", .x = {SHAPE(3, 5, 40), .layout.repeated = AXIS(2)},
     CHAIN(OP(LOG_SOFTMAX, OVER(AXIS(1) | AXIS(2))))},
    {"rank_0", CHAIN(WITH(ADD, FULL), OP(SILU))},
    {"rank_0_from_a_reduction", .x = {SHAPE(5, 6, 7)}, CHAIN(OP(SUM, OVER(AXIS(0) | AXIS(1) | LAST)), OP(SOFTSIGN))},
    {"rank_8_pointwise", .x = {SHAPE(2, 3, 2, 3, 2, 3, 2, 3), .layout.order = "30527416"}, .y = {ROW_MAJOR},
     CHAIN(WITH(ADD, FULL, TRANSPOSED), OP(MISH))},
    {"rank_8_over_alternate_axes", .x = {SHAPE(2, 3, 2, 3, 2, 3, 2, 3)},
     CHAIN(LAYER_NORM(AXIS(1) | AXIS(3) | AXIS(5) | AXIS(7)), OP(SUM, OVER(AXIS(0) | AXIS(2) | AXIS(4) | AXIS(6))))},
    {"rank_8_group_norm", .x = {SHAPE(2, 4, 2, 1, 3, 2, 2, 3), .layout.gap = {1, 1, 1, 1, 1, 1, 1, 1}},
     CHAIN(GROUP_NORM(2, SAVE_STATS))},
    {"rank_8_gate", .x = {SHAPE(2, 1, 2, 4, 2, 1, 2, 3)}, CHAIN(OP(NEG), GATE(SILU, 3, FIRST))},
    {"statistics_over_no_axis", .x = {SHAPE(3, 11)},
     CHAIN(OP(SUM), OP(LOGSUMEXP), OP(L2_NORMALIZE, .step.eps = 2), PLAIN(RMS_NORM))},

    /* Axes beyond a 16-bit grid dimension */
    {"batch_norm_of_one_long_column", .x = {SHAPE(131072, 1)}, F32, CHAIN(TRAINING_NORM())},
    {"many_rows", .x = {SHAPE(70001, 3)}, F32, CHAIN(LAYER_NORM(LAST))},
    {"many_channels", .x = {SHAPE(2, 70001)}, F32, CHAIN(TRAINING_NORM())},
    {"many_samples_channels_last", .x = {SHAPE(70001, 2, 2), CHANNELS_LAST}, F32, CHAIN(INSTANCE_NORM())},
    {"many_strided_rows", .x = {SHAPE(66000, 2, 2), .layout.gap = {0, 1, 1}}, F32, CHAIN(WITH(ADD, ALONG(AXIS(1))))},

    /* Empty tensors */
    {"empty_batch_of_rows", .x = {SHAPE(0, 8)}, CHAIN(WITH(STORE, FULL), LAYER_NORM(LAST, SAVE_STATS))},
    {"empty_rows", .x = {SHAPE(3, 0)}, CHAIN(RMS_NORM(LAST), OP(SOFTMAX, OVER(LAST)))},
    {"empty_rows_save_zero_records", .x = {SHAPE(3, 0)}, CHAIN(LAYER_NORM(LAST, SAVE_STATS))},
    {"empty_batch_leaves_running_statistics", .x = {SHAPE(0, 3, 4)}, CHAIN(TRAINING_NORM(SAVE_STATS))},
    {"empty_batch_of_images", .x = {SHAPE(0, 4, 5, 5), CHANNELS_LAST}, CHAIN(GROUP_NORM(2), GATE(SILU, 1, FIRST))},
    {"empty_operand_empties_the_value", .x = {SHAPE(3, 1)}, CHAIN(WITH(ADD, SHAPE(0)))},
    {"sum_of_nothing_is_0", .x = {SHAPE(3, 0, 5)}, CHAIN(OP(EXP), OP(SUM, OVER(AXIS(1)))), .expect = NUMBERS(0)},
    {"mean_of_nothing_is_nan", .x = {SHAPE(3, 0)}, CHAIN(OP(MEAN, OVER(LAST))), .expect = NUMBERS(NAN)},
    {"max_of_nothing_is_minus_inf", .x = {SHAPE(0, 3)}, CHAIN(OP(AMAX, OVER(AXIS(0)))), .expect = NUMBERS(-INFINITY)},
    {"min_of_nothing_is_inf", .x = {SHAPE(0)}, CHAIN(OP(AMIN, OVER(LAST), KEEP)), .expect = NUMBERS(INFINITY)},
    {"logsumexp_of_nothing_is_minus_inf", .x = {SHAPE(2, 0)}, CHAIN(OP(LOGSUMEXP, OVER(LAST))),
     .expect = NUMBERS(-INFINITY)},
    {"steps_follow_a_sum_of_nothing", .x = {SHAPE(3, 0, 5)},
     CHAIN(OP(SUM, OVER(AXIS(1))), WITH(ADD, FULL), LAYER_NORM(LAST))},

    /* Values that are known */
    {"large_mean_of_four", .x = {SHAPE(4), .data = NUMBERS(40000, 40001, 40002, 40003)}, F32,
     CHAIN(PLAIN(LAYER_NORM, OVER(LAST))), .expect = NUMBERS(-1.341635, -0.447212, 0.447212, 1.341635)},
    {"rms_norm_squares_f16_in_f32", .x = {SHAPE(2, 1000), .data = NUMBERS(300)}, .dtype = NF_F16,
     CHAIN(PLAIN(RMS_NORM, OVER(LAST))), .expect = NUMBERS(1)},
    {"logsumexp_of_minus_infinities", .x = {SHAPE(2), .data = NUMBERS(-INFINITY)},
     CHAIN(OP(LOGSUMEXP, OVER(LAST))), .expect = NUMBERS(-INFINITY)},
    {"tanh_gelu_of_a_large_negative_is_0", .x = {SHAPE(19), .data = NUMBERS(-13.24)},
     CHAIN(OP(GELU_TANH)), .expect = NUMBERS(0)},
    {"softplus_of_100_is_100", .x = {SHAPE(19), .data = NUMBERS(100)},
     CHAIN(OP(SOFTPLUS, .step.a = 1, .step.b = 20)), .expect = NUMBERS(100)},
    {"softmax_of_large_logits", .x = {SHAPE(3, 500), .mean = 3e4, .spread = 30}, CHAIN(OP(SOFTMAX, OVER(LAST)))},
    {"norms_of_the_largest_inputs", .x = {SHAPE(3, 5000), .spread = 2.8e11}, F32, CHAIN(LAYER_NORM(LAST))},
    {"overflow_gives_infinity", .x = {SHAPE(21), .data = NUMBERS(1e30, -1e30)}, F32,
     CHAIN(SCALAR(MUL, 1e10f), SCALAR(MUL, 1e-20f)), .expect = NUMBERS(INFINITY, -INFINITY)},
};
/* clang-format on */

const size_t case_count = COUNT(cases);

void add_cases_tests(void)
{
    add_table(cases, case_count);
}
