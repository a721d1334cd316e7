/* Transposed and strided tensors that are large enough for the CPU's slabs, and for a GPU to take
 * them through scratch. */
#include "harness/table.h"

#define TURNED .layout.order = "021"
#define IMAGE SHAPE(2, 40, 9, 23)
#define LARGE_IMAGE SHAPE(9, 72, 19, 23)

/* clang-format off */
static const test_case table[] = {
    {"operand", .x = {SHAPE(70, 1100)}, CHAIN(WITH(ADD, FULL, TRANSPOSED), OP(GELU))},
    {"y", .x = {SHAPE(2, 67, 131)}, .y = {TURNED}, .fence = FENCE_AFTER, CHAIN(OP(SILU), WITH(MUL, ALONG(LAST)))},
    {"gradients", .x = {SHAPE(2, 67, 131), .gradient = {GRADIENT_ADDED, .layout.order = "021"}},
     CHAIN(WITH(MUL, FULL, .gradient.layout.order = "210"))},
    {"broadcast_mask", .x = {SHAPE(3, 50, 70)}, CHAIN(MASKED_FILL(-9, ALONG(AXIS(1) | AXIS(2)), TURNED), OP(SOFTMAX, OVER(LAST)))},
    {"reversed_and_spaced", .x = {SHAPE(70, 90)}, .fence = FENCE_BEFORE,
     CHAIN(WITH(SUB, FULL, .layout = {"10", .spacing = 3, .reversed = AXIS(0)}))},
    {"norm", .x = {SHAPE(150, 600), TRANSPOSED}, .y = {ROW_MAJOR}, CHAIN(LAYER_NORM(LAST, SAVE_STATS))},
    {"residual_in_place", .x = {SHAPE(70, 96)},
     CHAIN(WITH(ADD, FULL, TRANSPOSED, .name = 'r'), WITH(STORE, FULL, .name = 'r'), RMS_NORM(LAST))},
    {"two_statistics", .x = {SHAPE(70, 96), TRANSPOSED}, CHAIN(RMS_NORM(LAST), OP(SOFTMAX, OVER(LAST)))},
    {"rotation", .x = {SHAPE(110, 64), TRANSPOSED}, CHAIN(ROPE(AXIS(0) | LAST))},
    {"long_rows", .x = {SHAPE(9, 33001), TRANSPOSED}, .dtype = NF_BF16, CHAIN(WITH(MUL, FULL), RMS_NORM(LAST))},
    {"long_segments", .x = {SHAPE(5, 9, 7001), CHANNELS_LAST}, .dtype = NF_F32,
     CHAIN(TRAINING_NORM(), WITH(ADD, FULL, ROW_MAJOR), OP(RELU))},
    {"columns", .x = {IMAGE, CHANNELS_LAST}, .y = {ROW_MAJOR}, CHAIN(INSTANCE_NORM(), WITH(ADD, FULL, ROW_MAJOR))},
    {"grouped_columns", .x = {IMAGE, CHANNELS_LAST}, .y = {ROW_MAJOR}, CHAIN(GROUP_NORM(4), WITH(MUL, FULL, ROW_MAJOR))},
    {"dropout", .x = {IMAGE, CHANNELS_LAST}, CHAIN(OP(SILU), DROPOUT(0.3f))},
    {"after_groups_of_one", .x = {SHAPE(2, 70, 90, 1), .layout.order = "0213"},
     CHAIN(OP(SUM, OVER(LAST)), WITH(MUL, FULL, ROW_MAJOR))},
    {"infinities_in_8_bits", .x = {SHAPE(70, 90)},
     CHAIN(WITH(MAXIMUM, FULL, TRANSPOSED, .dtype = NF_F8_E5M2, .data = NUMBERS(1, -INFINITY, INFINITY), NO_GRADIENT))},
    {"every_other_value", .x = {SHAPE(5, 333), .layout.spacing = 2}, .fence = FENCE_AFTER, CHAIN(OP(SUM, OVER(LAST)))},
};

static const test_case through_scratch[] = {
    {"planes_from_rows", .x = {SHAPE(9, 72, 19, 24), CHANNELS_LAST}, .y = {ROW_MAJOR}, .dtype = NF_BF16,
     CHAIN(OP(SILU), OP(SOFTMAX, OVER(AXIS(1))))},
    {"planes_from_columns", .x = {LARGE_IMAGE, CHANNELS_LAST, .gradient.layout.order = "0123"}, .y = {ROW_MAJOR},
     .dtype = NF_F16, CHAIN(INSTANCE_NORM(), WITH(MUL, FULL, ROW_MAJOR))},
    {"one_against_many", .x = {LARGE_IMAGE, CHANNELS_LAST}, .y = {ROW_MAJOR}, .dtype = NF_F32,
     CHAIN(WITH(SUB, FULL), WITH(STORE, FULL), OP(LOG_SOFTMAX, OVER(LAST)))},
    {"stored_in_place", .x = {SHAPE(520, 512)}, .dtype = NF_BF16,
     CHAIN(WITH(ADD, FULL, TRANSPOSED, .name = 'r'), WITH(STORE, FULL, .name = 'r'), RMS_NORM(LAST))},
    {"turned_x", .x = {SHAPE(600, 448), TRANSPOSED}, .y = {ROW_MAJOR}, .dtype = NF_F32, CHAIN(LAYER_NORM(LAST))},
    {"broadcast_plane", .x = {LARGE_IMAGE, CHANNELS_LAST}, .dtype = NF_BF16,
     CHAIN(WITH(MUL, ALONG(AXIS(1) | AXIS(2)), ROW_MAJOR), OP(SOFTMAX, OVER(AXIS(1))))},
};
/* clang-format on */

static void is_transposed_once_on_a_gpu(const void *row)
{
    for (int backward = 0; backward < 2; backward++) {
        test_case c = *(const test_case *)row;
        c.backward = backward;
        trial *t = trial_open(&c);
        char text[EXPLAIN_TEXT];
        assert_ok(trial_explain(t, text, sizeof text));
        if (!strstr(text, "transposed through scratch"))
            trial_report(t, "a tensor is read or written a value at a time");
        trial_close(t);
    }
}

static void odd_planes_are_gathered_into_short_rows(void)
{
    for (int backward = 0; backward < 2; backward++) {
        const test_case c = {.x = {LARGE_IMAGE, .gradient.layout.order = "0231"},
                             .y = {CHANNELS_LAST},
                             .backward = backward,
                             CHAIN(LAYER_NORM(AXIS(1), SAVE_STATS), OP(GELU))};
        trial *t = trial_open(&c);
        char text[EXPLAIN_TEXT];
        assert_ok(trial_explain(t, text, sizeof text));
        if (trial_run(t) && (!strstr(text, "1 pass ") || strstr(text, "through scratch")))
            trial_report(t, "it takes a second trip through memory");
        trial_close(t);
    }
}

static void gives_the_same_bits_on_three_threads(const void *row)
{
    for (int backward = 0; backward < 2; backward++) {
        test_case c = *(const test_case *)row;
        c.backward = backward;
        trial *t = trial_open(&c);
        if (trial_run(t))
            trial_rerun(t, 3, trial_digest(t), "the bits change with the thread count");
        trial_close(t);
    }
}

static void check_like_row_major(const test_case *dense)
{
    test_case turned = *dense;
    turned.x.layout = (layout){.order = "10"};
    trial *a = trial_open(dense), *b = trial_open(&turned);
    if (trial_run(a) && trial_run(b) &&
        memcmp(a->y->result, b->y->result, nf_tensor_bytes(&a->y->view)) != 0)
        trial_report(b, "the bits differ from those of a row-major x");
    trial_close(a);
    trial_close(b);
}

/* A sample alone is a dense row, however the batch lies. */
static void reductions_have_the_bits_of_dense_rows(void)
{
    const int64_t lengths[] = {13, 250, 333, 2100};
    const case_step reductions[] = {OP(MEAN, OVER(LAST)), OP(VAR, OVER(LAST)), OP(AMAX, OVER(LAST)),
                                    OP(LOGSUMEXP, OVER(LAST))};
    for (size_t i = 0; i < COUNT(lengths) * COUNT(reductions); i++) {
        const int64_t length = lengths[i / COUNT(reductions)];
        const case_step steps[] = {reductions[i % COUNT(reductions)], {.step.op = REF_END}};
        check_like_row_major(&(test_case){.dtype = all_dtypes[i % COUNT(all_dtypes)],
                                          .x = {SHAPE(length < 100 ? 1100 : 67, length)},
                                          .y = {.dtype = NF_F32, ROW_MAJOR},
                                          .steps = steps,
                                          .fence = FENCE_AFTER});
    }
}

void add_transposed_tests(void)
{
    add_table(through_scratch, COUNT(through_scratch));
    if (target.device.backend != NF_BACKEND_CPU) {
        for (const test_case *c = through_scratch; c < through_scratch + COUNT(through_scratch);
             c++)
            add_row_test("is_transposed_once_on_a_gpu", c->name, is_transposed_once_on_a_gpu, c,
                         FULL_RUN);
        ADD_TEST(odd_planes_are_gathered_into_short_rows, FULL_RUN);
        return;
    }
    add_table(table, COUNT(table));
    for (const test_case *c = table; c < table + COUNT(table); c++)
        add_row_test("gives_the_same_bits_on_three_threads", c->name,
                     gives_the_same_bits_on_three_threads, c, FULL_RUN);
    ADD_TEST(reductions_have_the_bits_of_dense_rows, QUICK);
}
