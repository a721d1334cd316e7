/* Pointwise passes of odd rows that are large enough for a GPU to lay them end to end. */
#include "harness/table.h"

#define PLANES SHAPE(37, 40, 7, 7)

/* clang-format off */
static const test_case joined[] = {
    {"planes", .x = {PLANES}, CHAIN(BATCH_NORM(), OP(RELU))},
    {"planes_of_one_sample", .x = {SHAPE(1, 416, 13, 13)}, CHAIN(BATCH_NORM(), OP(SILU))},
    {"planes_of_a_few_samples", .x = {SHAPE(3, 96, 17, 17)}, CHAIN(WITH(MUL, ALONG(AXIS(1))), WITH(ADD, FULL))},
    {"a_scale_for_each_plane", .x = {PLANES}, CHAIN(WITH(MUL, ALONG(AXIS(0) | AXIS(1))))},
    {"a_term_for_each_position", .x = {PLANES},
     CHAIN(WITH(ADD, ALONG(AXIS(0) | AXIS(2) | AXIS(3))), WITH(MUL, ALONG(AXIS(1))))},
    {"rows_of_seven", .x = {SHAPE(9600, 7)}, CHAIN(WITH(MUL, ALONG(AXIS(0))), WITH(ADD, ALONG(LAST)))},
    {"rows_left_over", .x = {SHAPE(269, 257)},
     CHAIN(WITH(ADD, ALONG(LAST)), WITH(STORE, FULL, .dtype = NF_F32), WITH(DIV, ALONG(AXIS(0)), .mean = 9), OP(GELU))},
    {"even_rows", .x = {SHAPE(270, 250)}, CHAIN(WITH(SUB, ALONG(LAST)), OP(TANH))},
    {"long_rows", .x = {SHAPE(33, 4099)}, CHAIN(WITH(ADD, ALONG(LAST)), OP(SILU))},
    {"padded_operand", .x = {SHAPE(272, 257)}, CHAIN(WITH(ADD, FULL, .layout.gap = {0, 3}), WITH(MUL, ALONG(LAST)))},
    {"reversed_operand", .x = {SHAPE(272, 257)}, CHAIN(WITH(ADD, ALONG(LAST), .layout.reversed = LAST))},
    {"in_place", .x = {SHAPE(269, 257), .name = 'x'}, .y = {.name = 'x'}, CHAIN(WITH(ADD, ALONG(LAST)))},
    {"dropout", .x = {SHAPE(269, 257)}, CHAIN(WITH(ADD, ALONG(LAST)), DROPOUT(0.3f))},
    {"whole_mask", .x = {SHAPE(269, 257)}, CHAIN(WITH(ADD, ALONG(LAST)), MASKED_FILL(-9, FULL))},
};

static const test_case apart[] = {
    {"mask_for_each_position", .x = {SHAPE(272, 257)}, CHAIN(MASKED_FILL(-9, ALONG(LAST)))},
    {"padded_store", .x = {SHAPE(272, 257)}, CHAIN(WITH(ADD, ALONG(LAST)), WITH(STORE, FULL, .layout.gap = {0, 3}))},
    {"misaligned", .x = {SHAPE(272, 257), .layout.shift = 1}, CHAIN(WITH(ADD, ALONG(LAST)))},
    {"odd_channels", .x = {SHAPE(41, 35, 7, 7)}, CHAIN(BATCH_NORM())},
};
/* clang-format on */

static void moves_in_vectors_on_a_gpu(const void *row)
{
    test_case c = *(const test_case *)row;
    c.dtype = NF_BF16;
    trial *t = trial_open(&c);
    char text[EXPLAIN_TEXT];
    assert_ok(trial_explain(t, text, sizeof text));
    if (!strstr(text, "rows_8") && !strstr(text, "rows_4"))
        trial_report(t, "it takes one value at a time");
    trial_close(t);
}

void add_odd_rows_tests(void)
{
    add_table(joined, COUNT(joined));
    add_table(apart, COUNT(apart));
    for (size_t i = 0; target.device.backend != NF_BACKEND_CPU && i < COUNT(joined); i++)
        add_row_test("moves_in_vectors_on_a_gpu", joined[i].name, moves_in_vectors_on_a_gpu,
                     &joined[i], QUICK);
}
