/* The four poolings. */
#include "harness/table.h"

#define IMAGES(...) .x = {SHAPE(2, 8, 12, 16), __VA_ARGS__}
#define HALVING .kernel = {2, 2, 2}
#define STEM .kernel = {3, 3, 3}, .stride = {2, 2, 2}, .padding = {1, 1, 1}
#define FIVE_VALUES .dtype = NF_F32, .x = {SHAPE(5), .data = NUMBERS(1, 2, 3, 4, 5)}

/* clang-format off */
static const test_case table[] = {
    {"max_halves_images", IMAGES(), .passes = 1, CHAIN(POOL(MAX_POOL, 2, HALVING))},
    {"mean_halves_images", IMAGES(), .passes = 1, .backward_passes = 1, CHAIN(POOL(AVG_POOL, 2, HALVING))},
    {"max_of_a_stem", .x = {SHAPE(2, 3, 23, 37)}, CHAIN(POOL(MAX_POOL, 2, STEM))},
    {"max_of_channels_in_vectors_of_8", .x = {SHAPE(2, 16, 9, 7), CHANNELS_LAST}, .passes = 1, CHAIN(POOL(MAX_POOL, 2, STEM))},
    {"mean_of_channels_in_vectors_of_4", .x = {SHAPE(2, 12, 9, 7), CHANNELS_LAST}, CHAIN(POOL(AVG_POOL, 2, STEM))},
    {"max_of_odd_channels", .x = {SHAPE(2, 35, 6, 5), CHANNELS_LAST}, CHAIN(POOL(MAX_POOL, 2, STEM, .ceil_mode = 1))},
    {"max_of_large_images", .x = {SHAPE(2, 6, 70, 72)}, CHAIN(POOL(MAX_POOL, 2, STEM))},
    {"mean_of_large_images", .x = {SHAPE(2, 32, 30, 31), CHANNELS_LAST}, CHAIN(POOL(AVG_POOL, 2, STEM, .exclude_padding = 1))},
    {"into_channels_last", IMAGES(), .y = {CHANNELS_LAST}, CHAIN(POOL(MAX_POOL, 2, STEM))},
    {"out_of_channels_last", IMAGES(CHANNELS_LAST), .y = {ROW_MAJOR}, CHAIN(POOL(AVG_POOL, 2, STEM))},
    {"a_reversed_slice", IMAGES(.layout = {.gap = {0, 1, 2, 3}, .reversed = AXIS(2) | AXIS(3), .shift = 1}), CHAIN(POOL(MAX_POOL, 2, STEM))},
    {"repeated_rows", IMAGES(.layout.repeated = AXIS(2)), CHAIN(POOL(MAX_POOL, 2, STEM))},
    {"transposed", IMAGES(TRANSPOSED, ACCUMULATED), CHAIN(POOL(MAX_POOL, 2, STEM))},
    {"max_of_sequences", .x = {SHAPE(2, 3, 301)}, CHAIN(POOL(MAX_POOL, 1, .kernel = {8}, .stride = {1}, .padding = {4}, .dilation = {3}))},
    {"mean_of_sequences", .x = {SHAPE(3, 1000)}, CHAIN(POOL(AVG_POOL, 1, .kernel = {8}, .stride = {1}, .padding = {4}))},
    {"max_of_volumes", .x = {SHAPE(2, 3, 7, 8, 9)}, CHAIN(POOL(MAX_POOL, 3, STEM, .dilation = {1, 2, 3}))},
    {"mean_of_volumes", .x = {SHAPE(2, 8, 5, 6, 7), CHANNELS_LAST}, CHAIN(POOL(AVG_POOL, 3, STEM, .ceil_mode = 1))},
    {"one_plane", .x = {SHAPE(9, 11)}, CHAIN(POOL(MAX_POOL, 2, .kernel = {2, 3}, .stride = {1, 2}))},
    {"strides_past_the_kernel", IMAGES(), CHAIN(POOL(AVG_POOL, 2, HALVING, .stride = {5, 3}))},
    {"windows_of_one_value", IMAGES(), CHAIN(POOL(MAX_POOL, 2, .kernel = {1, 1}))},
    {"a_window_of_padding_alone", .x = {SHAPE(3, 1)}, CHAIN(POOL(MAX_POOL, 1, .kernel = {2}, .padding = {1}, .dilation = {2})), .expect = NUMBERS(-INFINITY)},
    {"a_divisor", IMAGES(), CHAIN(POOL(AVG_POOL, 2, STEM, .divisor = -5))},
    {"wide_windows", .is_beyond_llvmpipe = true, .x = {SHAPE(1, 2, 40, 45)}, CHAIN(POOL(MAX_POOL, 2, .kernel = {19, 21}, .stride = {7, 11}))},
    {"no_images", .x = {SHAPE(0, 3, 4, 4)}, CHAIN(POOL(MAX_POOL, 2, HALVING))},
    {"ties_go_to_the_first", IMAGES(.limit = 2), CHAIN(POOL(MAX_POOL, 2, STEM))},
    {"a_nan_wins", .x = {SHAPE(2, 12), .data = NUMBERS(1, NAN, NAN, -INFINITY, -INFINITY, -INFINITY)},
     CHAIN(POOL(MAX_POOL, 1, .kernel = {3})), .expect = NUMBERS(NAN, -INFINITY)},
    {"of_integers", IMAGES(.dtype = NF_I8, .spread = 40), .y.dtype = NF_I8, CHAIN(POOL(MAX_POOL, 2, STEM))},

    {"adaptive_max", IMAGES(), .passes = 1, CHAIN(POOL(ADAPTIVE_MAX_POOL, 2, .kernel = {5, 7}))},
    {"adaptive_mean", IMAGES(CHANNELS_LAST), .passes = 1, CHAIN(POOL(ADAPTIVE_AVG_POOL, 2, .kernel = {7, 4}))},
    {"adaptive_mean_that_grows", .x = {SHAPE(2, 3, 2, 3, 4)}, CHAIN(POOL(ADAPTIVE_AVG_POOL, 3, .kernel = {5, 3, 9}))},
    {"adaptive_max_that_grows", .x = {SHAPE(3, 4)}, CHAIN(POOL(ADAPTIVE_MAX_POOL, 1, .kernel = {11}))},
    {"adaptive_mean_to_nothing", IMAGES(), CHAIN(POOL(ADAPTIVE_AVG_POOL, 2, .kernel = {0, 3}))},
    {"global_mean", IMAGES(), .passes = 1, CHAIN(OP(RELU), POOL(ADAPTIVE_AVG_POOL, 2, .kernel = {1, 1}))},
    {"global_max_with_ties", IMAGES(.limit = 9), .passes = 1, CHAIN(POOL(ADAPTIVE_MAX_POOL, 2, .kernel = {1, 1}))},

    {"between_steps", IMAGES(), .passes = 1,
     CHAIN(WITH(ADD, ALONG(AXIS(1))), OP(TANH), POOL(MAX_POOL, 2, STEM), WITH(MUL, FULL), OP(SILU))},
    {"between_steps_in_channels_last", IMAGES(CHANNELS_LAST), .passes = 1,
     CHAIN(WITH(MUL, FULL), OP(GELU), POOL(AVG_POOL, 2, STEM), WITH(ADD, ALONG(AXIS(1))), WITH(STORE, FULL), OP(TANH))},
    {"padding_is_not_a_value", IMAGES(), .passes = 1, CHAIN(SCALAR(ADD, 10), POOL(AVG_POOL, 2, STEM))},
    {"a_resnet_stem", IMAGES(CHANNELS_LAST), .passes = 1, CHAIN(BATCH_NORM(), OP(RELU), POOL(MAX_POOL, 2, STEM))},
    {"after_relu", IMAGES(), .passes = 1, .backward_passes = 2, CHAIN(OP(RELU), POOL(MAX_POOL, 2, HALVING))},
    {"after_relu_with_ties_at_0", IMAGES(CHANNELS_LAST, ACCUMULATED, .limit = 1), CHAIN(OP(RELU), POOL(MAX_POOL, 2, STEM, .dilation = {2, 1}), OP(EXP))},
    {"after_relu_of_nan", .x = {SHAPE(2, 12), .data = NUMBERS(-1, NAN, 2, 0, -INFINITY, -3)},
     CHAIN(OP(RELU), POOL(MAX_POOL, 1, .kernel = {3})), .expect = NUMBERS(NAN, 0)},
    {"after_relu_of_a_kept_value", IMAGES(), CHAIN(KEEP_AS(0), OP(RELU), POOL(ADAPTIVE_MAX_POOL, 2, .kernel = {6, 8}), KEEP_AS(1),
                                                   WITH_KEPT(LOAD, 0), OP(RELU), POOL(MAX_POOL, 2, HALVING), WITH_KEPT(MUL, 1))},
    {"after_a_norm", IMAGES(), CHAIN(TRAINING_NORM(), OP(RELU), POOL(MAX_POOL, 2, STEM))},
    {"before_a_norm", IMAGES(), CHAIN(POOL(AVG_POOL, 2, HALVING), GROUP_NORM(2))},
    {"before_a_mean", IMAGES(), CHAIN(POOL(MAX_POOL, 2, HALVING), OP(HARDTANH, .step.a = -1, .step.b = 2), OP(MEAN, OVER(AXIS(2) | AXIS(3))))},
    {"after_a_reduction", IMAGES(), CHAIN(OP(SUM, OVER(AXIS(1))), POOL(MAX_POOL, 2, HALVING))},
    {"after_a_store", IMAGES(), CHAIN(OP(TANH), WITH(STORE, FULL), POOL(AVG_POOL, 2, HALVING, .stride = {3, 3}))},
    {"around_a_gate", IMAGES(), CHAIN(GATE(SILU, 1, FIRST), POOL(AVG_POOL, 2, STEM), GATE(SILU, -1, SECOND))},
    {"after_a_gate_of_the_pooled_axis", IMAGES(), CHAIN(GATE(SIGMOID, -1, SECOND), POOL(MAX_POOL, 2, STEM))},
    {"twice", IMAGES(), CHAIN(POOL(MAX_POOL, 2, HALVING), POOL(AVG_POOL, 2, STEM))},
    {"after_the_value_grows", .x = {SHAPE(8, 1)}, CHAIN(WITH(ADD, SHAPE(3, 1, 10)), POOL(MAX_POOL, 2, STEM))},
    {"before_the_value_grows", .x = {SHAPE(1, 3, 9)}, CHAIN(POOL(MAX_POOL, 2, .kernel = {3, 2}), WITH(ADD, SHAPE(2, 1, 2, 1, 3, 5, 1)))},
    {"around_a_product", IMAGES(), CHAIN(POOL(AVG_POOL, 2, HALVING), LINEAR(12), POOL(MAX_POOL, 2, HALVING))},
    {"around_dropout", IMAGES(), CHAIN(DROPOUT(0.3f), POOL(AVG_POOL, 2, STEM), DROPOUT(0.3f))},
    {"after_a_mask", IMAGES(), CHAIN(MASKED_FILL(-INFINITY, FULL), CAUSAL_MASK(4, 0, -9), POOL(MAX_POOL, 2, STEM))},
    {"of_a_value_that_gates_itself", IMAGES(), CHAIN(KEEP_AS(0), OP(SIGMOID), WITH_KEPT(MUL, 0), POOL(AVG_POOL, 2, STEM))},
    {"beside_a_kept_value", IMAGES(), CHAIN(KEEP_AS(0), POOL(AVG_POOL, 2, .kernel = {3, 3}, .stride = {1, 1}, .padding = {1, 1}), WITH_KEPT(SUB, 0))},
    {"two_of_one_value", IMAGES(), CHAIN(KEEP_AS(0), POOL(MAX_POOL, 2, STEM), KEEP_AS(1), WITH_KEPT(LOAD, 0), POOL(AVG_POOL, 2, STEM), WITH_KEPT(ADD, 1))},

    {"ceil_mode_by_hand", FIVE_VALUES, CHAIN(POOL(AVG_POOL, 1, HALVING, .ceil_mode = 1)), .expect = NUMBERS(1.5, 3.5, 5)},
    {"padding_by_hand", FIVE_VALUES, CHAIN(POOL(AVG_POOL, 1, STEM)), .expect = NUMBERS(1, 3, 3)},
    {"excluded_padding_by_hand", FIVE_VALUES, CHAIN(POOL(AVG_POOL, 1, STEM, .exclude_padding = 1)), .expect = NUMBERS(1.5, 3, 4.5)},
    {"no_window_starts_in_the_padding", FIVE_VALUES, CHAIN(POOL(MAX_POOL, 1, HALVING, .padding = {1}, .ceil_mode = 1)), .expect = NUMBERS(1, 3, 5)},
    {"adaptive_by_hand", FIVE_VALUES, CHAIN(POOL(ADAPTIVE_AVG_POOL, 1, .kernel = {3})), .expect = NUMBERS(1.5, 3, 4.5)},
};
/* clang-format on */

/* Records -------------------------------------------------------------------------------------- */

/* The first max pooling, or -1. */
static int find_maximum(const test_case *c)
{
    for (int i = 0; c->steps[i].step.op != REF_END; i++) {
        if (c->steps[i].step.op == REF_MAX_POOL || c->steps[i].step.op == REF_ADAPTIVE_MAX_POOL)
            return i;
    }
    return -1;
}

static nf_tensor allocate_result(const trial *t, size_t steps, nf_dtype dtype)
{
    nf_tensor result;
    int rank;
    int64_t shape[NF_MAX_RANK];
    assert_ok(nf_output_shape(&t->x->view, t->steps, steps, &rank, shape));
    assert_ok(nf_tensor_alloc(t->context, dtype, rank, shape, &result));
    return result;
}

static int count_searches(const trial *t)
{
    char text[EXPLAIN_TEXT];
    int count = 0;
    assert_ok(trial_explain(t, text, sizeof text));
    for (const char *at = text; (at = strstr(at + 1, "find winners")) != NULL;)
        count++;
    return count;
}

/* They are bf16 if they can be. */
static void check_with_records(const test_case *c)
{
    trial *t = trial_open(c);
    require(trial_run(t));
    const uint64_t digest = trial_digest(t);
    const int index = find_maximum(c), searches = count_searches(t);
    nf_tensor records = allocate_result(t, (size_t)index + 1, NF_F32);
    ref_shape shape;
    t->steps[index] = nf_save_stats(t->steps[index], &records);
    records.dtype = NF_BF16;
    if (nf_output_shape(&t->x->view, t->steps, t->count, &shape.rank, shape.size) != NF_OK)
        records.dtype = NF_F32;
    nf_tensor y = allocate_result(t, t->count, NF_F32);
    if (c->backward)
        assert_ok(nf_run(t->stream, &t->x->view, t->steps, t->count, &y));
    assert_int_equal(count_searches(t), searches - (searches > 0));
    trial_rerun(t, 0, digest, "the records changed the bits");
    assert_ok(nf_tensor_free(t->context, &y));
    assert_ok(nf_tensor_free(t->context, &records));
    trial_close(t);
}

static void records_spare_the_search_and_change_no_bits(const void *row)
{
    test_case c = *(const test_case *)row;
    c.dtype = c.dtype ? c.dtype : NF_BF16;
    check_with_records(&c);
    c.backward = true;
    c.backward_passes = 0;
    if (has_backward(row))
        check_with_records(&c);
}

void add_steps_pooling_tests(void)
{
    add_table(table, COUNT(table));
    for (const test_case *c = table; c < table + COUNT(table); c++) {
        if (find_maximum(c) >= 0)
            add_row_test("records", c->name, records_spare_the_search_and_change_no_bits, c, QUICK);
    }
}
