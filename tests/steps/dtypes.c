/* The dtypes that are not floating: conversions, and their places in any pass. */
#include "harness/table.h"

/* Every bit pattern of a dtype of 8 or 16 bits, in order. */
static trial *open_with_every_pattern(const test_case *c)
{
    trial *t = trial_plan(c);
    trial_fill(t);
    unsigned char *first = (unsigned char *)t->x->image + t->x->view.offset;
    for (int64_t i = 0; i < c->x.shape.size[0]; i++) {
        if (nf_dtype_size(c->x.dtype) == 1)
            first[i] = (unsigned char)i;
        else
            memcpy(first + 2 * i, &(uint16_t){(uint16_t)i}, 2);
        t->x->before.value[i] = ref_read(first, c->x.dtype, i);
    }
    trial_predict(t);
    require(trial_load(t));
    return t;
}

static void check_every_pattern(nf_dtype from, nf_dtype to, const case_step *steps)
{
    const int64_t count = INT64_C(1) << 8 * nf_dtype_size(from);
    const test_case c = {
        .x = {SHAPE(count), .dtype = from}, .y.dtype = to, .steps = steps, .exact = true};
    trial *t = open_with_every_pattern(&c);
    trial_run(t);
    trial_close(t);
}

static void every_16_bit_value_converts_exactly(void)
{
    for (nf_dtype from = NF_F16; from <= NF_BF16; from++) {
        for (size_t i = 0; i < COUNT(other_dtypes); i++)
            check_every_pattern(from, other_dtypes[i], NULL);
    }
}

static void every_16_bit_value_is_quantized_exactly(void)
{
    for (nf_dtype from = NF_F16; from <= NF_BF16; from++) {
        for (nf_dtype to = NF_I8; to <= NF_F8_E5M2; to++) {
            case_step steps[2] = {QUANTIZE(I8, ALONG(NO_AXIS), .data = NUMBERS(1))};
            steps[0].step.dtype = to;
            check_every_pattern(from, to, steps);
        }
    }
}

static void every_byte_is_read_exactly(void)
{
    for (nf_dtype from = NF_BOOL; from <= NF_F8_E5M2; from++)
        check_every_pattern(from, NF_F32, NULL);
}

static void the_reference_knows_the_codes_of_fp8(void)
{
    static const struct {
        nf_dtype dtype;
        uint8_t code;
        double value;
    } known[] = {
        {NF_F8_E4M3, 0x01, 0x1p-9},  {NF_F8_E4M3, 0x38, 1}, {NF_F8_E4M3, 0x78, 256},
        {NF_F8_E4M3, 0xfe, -448},    {NF_F8_E5M2, 0x3c, 1}, {NF_F8_E5M2, 0xfb, -57344},
        {NF_F8_E5M2, 0x01, 0x1p-16},
    };
    for (size_t i = 0; i < COUNT(known); i++) {
        uint8_t code;
        ref_write(&code, known[i].dtype, 0, known[i].value);
        assert_int_equal(code, known[i].code);
        assert_true(ref_read(&code, known[i].dtype, 0) == known[i].value);
    }
    assert_true(isnan(ref_read((uint8_t[]){0x7f}, NF_F8_E4M3, 0)));
    assert_true(isnan(ref_read((uint8_t[]){0x7d}, NF_F8_E5M2, 0)));
    assert_true(isinf(ref_read((uint8_t[]){0x7c}, NF_F8_E5M2, 0)));
}

/* As x, as an operand, as a store's target and as y, around each kind of statistic. */
static void check_in_each_place(const void *row)
{
    const test_case *around = row;
    for (size_t i = 0; i < COUNT(other_dtypes); i++) {
        const nf_dtype dtype = other_dtypes[i];
        draft d;
        draft_begin(&d, around);
        d.c.x.dtype = d.c.y.dtype = dtype;
        d.c.x.limit = dtype == NF_BOOL ? 2 : 0;
        d.c.x.spread = 20;
        draft_prepend(&d, (case_step)WITH(STORE, FULL, .dtype = dtype));
        draft_prepend(&d, (case_step)WITH(ADD, FULL, .dtype = dtype, .limit = 2));
        draft_add(&d, (case_step)SCALAR(MUL, 10));
        draft_add(&d, (case_step)WITH(SUB, ALONG(LAST), .dtype = dtype, .limit = 2));
        check_case(&d.c);

        d.c.backward = true;
        d.c.x.dtype = d.c.y.dtype = NF_F32;
        check_case(&d.c);
    }
}

/* clang-format off */
static const test_case places[] = {
    {"in_vectors_of_8", .x = {SHAPE(5, 96)}},
    {"in_vectors_of_4", .x = {SHAPE(5, 36), .layout.gap[1] = 4}},
    {"unaligned", .x = {SHAPE(5, 96), .layout.shift = 1}, .y.layout.shift = 3},
    {"strided", .x = {SHAPE(5, 33), .layout = {.spacing = 3, .reversed = AXIS(1)}}, .y.layout.spacing = 2},
    {"transposed", .x = {SHAPE(40, 48)}, .y = {TRANSPOSED}},
    {"in_rows", .x = {SHAPE(5, 200)}, CHAIN(LAYER_NORM(LAST))},
    {"in_long_rows", .x = {SHAPE(2, 9001)}, CHAIN(RMS_NORM(LAST))},
    {"in_split_rows", .x = {SHAPE(1, 140000)}, CHAIN(RMS_NORM(LAST))},
    {"in_columns", .x = {SHAPE(300, 40)}, CHAIN(TRAINING_NORM())},
    {"in_grouped_columns", .x = {SHAPE(2, 32, 7, 9), CHANNELS_LAST}, CHAIN(GROUP_NORM(8))},
    {"in_reductions", .x = {SHAPE(3, 70, 24)}, CHAIN(OP(MEAN, OVER(AXIS(1))))},
    {"around_a_gate", .x = {SHAPE(5, 96)}, CHAIN(GATE(TANH, -1, FIRST))},
    {"around_a_product", .x = {SHAPE(5, 96)}, CHAIN(LINEAR(24))},
};

#define WIDE_VALUES NUMBERS(0.5, 1.5, -2.5, 0x1p31, -0x1p31, 0x1.fffffep30, 0x1p40, 0x1p63, -0x1p63, 1e30, NAN, -INFINITY)

static const test_case table[] = {
    {"i32_saturates", NF_F32, .x = {SHAPE(48), .data = WIDE_VALUES}, .y.dtype = NF_I32, .exact = true},
    {"i64_saturates", NF_F32, .x = {SHAPE(48), .data = WIDE_VALUES}, .y.dtype = NF_I64, .exact = true},
    {"i32_reads_as_the_nearest_f32", NF_F32, .x = {SHAPE(100), .dtype = NF_I32, .spread = 6e8}, .exact = true},
    {"i64_reads_as_the_nearest_f32", NF_F32, .x = {SHAPE(100), .dtype = NF_I64, .spread = 2e18}, .exact = true},
    {"a_store_of_integers_passes_on_the_value", .x = {SHAPE(24), .data = NUMBERS(0.25, 300)},
     CHAIN(WITH(STORE, FULL, .dtype = NF_I8)), .expect = NUMBERS(0.25, 300)},
    {"a_product_of_bytes", .x = {SHAPE(5, 96), .dtype = NF_F8_E4M3}, .y.dtype = NF_I8, CHAIN(LINEAR(24))},
    {"bytes_in_place", .x = {SHAPE(5, 97), .dtype = NF_I8, .spread = 30, .name = 'x'}, .y.name = 'x', CHAIN(SCALAR(MUL, 3))},
};
/* clang-format on */

/* No f32 holds these, and the transfer of a view may run on the device. */
static void a_strided_transfer_keeps_every_bit_of_i64(void)
{
    enum { ROWS = 5, COLUMNS = 7 };
    int64_t values[ROWS][COLUMNS], dense[COLUMNS][ROWS], back[ROWS][COLUMNS];
    uint64_t state = 1;
    for (int i = 0; i < ROWS * COLUMNS; i++)
        values[i / COLUMNS][i % COLUMNS] = (int64_t)ref_random(&state);
    nf_tensor tensor, view;
    assert_ok(nf_tensor_alloc(target.context, NF_I64, 2, (int64_t[]){COLUMNS, ROWS}, &tensor));
    assert_ok(nf_tensor_permute(&tensor, (int[]){1, 0}, &view));
    assert_ok(nf_upload(target.stream, &view, values, sizeof values));
    assert_ok(nf_download(target.stream, &tensor, dense, sizeof dense));
    assert_ok(nf_download(target.stream, &view, back, sizeof back));
    assert_ok(nf_tensor_free(target.context, &tensor));
    assert_memory_equal(back, values, sizeof values);
    for (int i = 0; i < ROWS * COLUMNS; i++)
        assert_true(dense[i % COLUMNS][i / COLUMNS] == values[i / COLUMNS][i % COLUMNS]);
}

void add_steps_dtypes_tests(void)
{
    add_table(table, COUNT(table));
    for (size_t i = 0; i < COUNT(places); i++)
        add_row_test("each_dtype", places[i].name, check_in_each_place, &places[i],
                     ref_count(&places[i].x.shape) < 50000 ? QUICK : FULL_RUN);
    ADD_TEST(every_16_bit_value_converts_exactly, FULL_RUN);
    ADD_TEST(every_16_bit_value_is_quantized_exactly, FULL_RUN);
    ADD_TEST(every_byte_is_read_exactly, QUICK);
    ADD_TEST(the_reference_knows_the_codes_of_fp8, QUICK);
    ADD_TEST(a_strided_transfer_keeps_every_bit_of_i64, QUICK);
}
