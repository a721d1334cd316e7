/* The checks themselves: they must be able to fail. */
#include "harness/trial.h"

static void conversions_match_known_encodings(void)
{
    static const struct {
        double value;
        nf_dtype dtype;
        uint16_t bits;
    } known[] = {
        {1, NF_F16, 0x3c00},           {-2.5, NF_F16, 0xc100},         {0x1p-24, NF_F16, 0x0001},
        {0x1p-25, NF_F16, 0x0000},     {0x1.8p-24, NF_F16, 0x0002},    {65519, NF_F16, 0x7bff},
        {65520, NF_F16, 0x7c00},       {0x1.002p0, NF_F16, 0x3c00},    {0x1.006p0, NF_F16, 0x3c02},
        {0x1.ffep-15, NF_F16, 0x0400}, {1, NF_BF16, 0x3f80},           {0x1.01p0, NF_BF16, 0x3f80},
        {0x1.03p0, NF_BF16, 0x3f82},   {-0x1.ffp127, NF_BF16, 0xff80}, {0x1p-133, NF_BF16, 0x0001},
    };
    uint16_t bits;
    for (size_t i = 0; i < COUNT(known); i++) {
        ref_write(&bits, known[i].dtype, 0, known[i].value);
        assert_int_equal(bits, known[i].bits);
    }
    for (uint32_t i = 0; i < 2 << 16; i++) {
        nf_dtype dtype = i >> 16 ? NF_F16 : NF_BF16;
        double value = ref_read(&(uint16_t){(uint16_t)i}, dtype, 0);
        ref_write(&bits, dtype, 0, value);
        require(isnan(value) ? isnan(ref_read(&bits, dtype, 0)) : bits == (uint16_t)i);
    }
}

static bool passes(double got, double want, double bound, nf_dtype dtype)
{
    float storage;
    ref_write(&storage, dtype, 0, got);
    return ref_compare(&(ref_array){.value = &want, .bound = &bound}, &storage, dtype).wrong == 0;
}

static void comparison_lets_nothing_slip(void)
{
    require(passes(1.0009, 1, 0.001, NF_F32) && !passes(1.0011, 1, 0.001, NF_F32));
    require(passes(NAN, NAN, 0, NF_F32) && !passes(NAN, 1, 1e30, NF_F32) &&
            !passes(1, NAN, 0, NF_F32));
    require(passes(INFINITY, INFINITY, 0, NF_F32) && !passes(-INFINITY, INFINITY, 0, NF_F32));
    require(!passes(3e38, INFINITY, 0, NF_F32) && !passes(INFINITY, 1e30, 1e25, NF_F32));
    require(passes(INFINITY, 7e4, 1, NF_F16) && !passes(65504, 7e4, 1, NF_F16));
    require(!passes(1, 1, INFINITY, NF_F32) && !passes(1, 1, NAN, NF_F32));
    /* Near a tie either neighbour is right, and elsewhere only the nearer. */
    require(passes(1, 0x1.01p0, 1e-6, NF_BF16) && passes(0x1.02p0, 0x1.01p0, 1e-6, NF_BF16));
    require(!passes(1, 0x1.018p0, 1e-6, NF_BF16));
}

static void expect_fault(trial *t, buffer *b, const char *words)
{
    char fault[FAULT_TEXT];
    require(!buffer_check(b, t->stream, b->is_written, fault));
    require(strstr(fault, words));
}

static void unwritten_output_shows_even_where_nan_is_right(void)
{
    test_case c = {.x = {SHAPE(3), .data = NUMBERS(NAN)}};
    trial *t = trial_open(&c);
    expect_fault(t, t->y, "not written");
    trial_close(t);
}

static void stray_writes_show(void)
{
    test_case c = {.x = {SHAPE(2, 3)}, .y = {.layout.gap = {0, 1}}};
    trial *t = trial_open(&c);
    require(trial_run(t));
    nf_tensor into_the_gap = t->y->view;
    into_the_gap.shape[0] = 1;
    into_the_gap.shape[1] = 4;
    assert_ok(nf_upload(t->stream, &into_the_gap, (float[4]){0}, 4 * sizeof(float)));
    expect_fault(t, t->y, "stray write 12 bytes");
    assert_ok(nf_run(t->stream, &t->x->view, (nf_step[]){nf_neg()}, 1, &t->x->view));
    expect_fault(t, t->x, "stray write");
    trial_close(t);
}

/* Runs the library's `actual` where the reference expects `stated`. */
static void expect_difference(tensor_spec x, case_step stated, nf_step actual)
{
    test_case c = {.x = x, CHAIN(stated)};
    trial *t = trial_open(&c);
    assert_ok(nf_run(t->stream, &t->x->view, &actual, 1, &t->y->view));
    expect_fault(t, t->y, "wrong");
    trial_close(t);
}

static void near_misses_are_outside_the_bounds(void)
{
    for (size_t i = 0; i < COUNT(all_dtypes); i++) {
        tensor_spec x = {SHAPE(8, 500), .dtype = all_dtypes[i]};
        nf_step norm = nf_layer_norm(nf_axis(1), NULL, NULL, 1e-5f);
        expect_difference(x, (case_step)OP(LAYER_NORM, OVER(LAST), .step.eps = 1e-3f), norm);
        expect_difference(x, (case_step)OP(LAYER_NORM, OVER(LAST), EPS, .bias = {FULL}), norm);
        expect_difference(x, (case_step)OP(GELU), nf_gelu_tanh());
        expect_difference(x, (case_step)OP(SOFTMAX, OVER(LAST)), nf_mul_scalar(0));
    }
    expect_difference((tensor_spec){SHAPE(9)}, (case_step)OP(ROUND, .step.dtype = NF_F16),
                      nf_round(NF_F32));
}

void add_checker_tests(void)
{
    ADD_TEST(conversions_match_known_encodings, QUICK);
    ADD_TEST(comparison_lets_nothing_slip, QUICK);
    ADD_TEST(unwritten_output_shows_even_where_nan_is_right, QUICK);
    ADD_TEST(stray_writes_show, QUICK);
    ADD_TEST(near_misses_are_outside_the_bounds, QUICK);
}
