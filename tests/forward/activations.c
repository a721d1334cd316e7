/* Activations and conversions, swept over the f32 range and over every f16 and bf16 value. */
#include "harness/trial.h"

/* The functions whose scalars need choosing. Every other one is swept without a row here. */
static const struct activation {
    const char *name;
    ref_step step;
} activations[] = {
    {"leaky_relu", {.op = REF_LEAKY_RELU, .a = 0.01f}},
    {"clamp", {.op = REF_CLAMP, .a = -0.5f, .b = 6}},
    {"clamp_above_only", {.op = REF_CLAMP, .a = -INFINITY, .b = 2}},
    {"clamp_with_min_above_max", {.op = REF_CLAMP, .a = 2, .b = 1}},
    {"hardtanh", {.op = REF_HARDTANH, .a = -3, .b = 20}},
    {"elu", {.op = REF_ELU, .a = 1.7f}},
    {"softplus", {.op = REF_SOFTPLUS, .a = 1, .b = 20}},
    {"softplus_with_a_low_threshold", {.op = REF_SOFTPLUS, .a = 2.5f, .b = 3}},
    {"softplus_with_a_negative_beta", {.op = REF_SOFTPLUS, .a = -0.5f, .b = 20}},
    {"pow_0", {.op = REF_POW, .a = 0}},
    {"pow_1", {.op = REF_POW, .a = 1}},
    {"pow_2", {.op = REF_POW, .a = 2}},
    {"pow_3", {.op = REF_POW, .a = 3}},
    {"pow_half", {.op = REF_POW, .a = 0.5f}},
    {"pow_minus_half", {.op = REF_POW, .a = -0.5f}},
    {"pow_minus_1", {.op = REF_POW, .a = -1}},
    {"pow_minus_2", {.op = REF_POW, .a = -2}},
    {"pow_5", {.op = REF_POW, .a = 5}},
    {"pow_minus_7", {.op = REF_POW, .a = -7}},
    {"pow_a_third", {.op = REF_POW, .a = 1.0f / 3}},
    {"pow_1.5", {.op = REF_POW, .a = 1.5f}},
    {"pow_minus_0.75", {.op = REF_POW, .a = -0.75f}},
    {"pow_31.9", {.op = REF_POW, .a = 31.9f}},
    {"pow_1001", {.op = REF_POW, .a = 1001}},
    {"pow_tiny", {.op = REF_POW, .a = 1e-10f}},
    {"pow_huge", {.op = REF_POW, .a = -1e15f}},
};

static double from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A device that takes them for 0 has no logarithm or reciprocal of them. */
static void drop_flushed_subnormals(ref_array *x)
{
    if (!device_flushes_subnormals())
        return;
    for (int64_t i = 0; i < ref_count(&x->shape); i++)
        x->value[i] *= fabs(x->value[i]) >= 0x1p-126;
}

/* A third each: all exponents, where exp runs out of range, and where the curves bend. The ends
 * hold the special values, so that they meet both a vector lane and a tail. */
static void sweep_f32(ref_array *x)
{
    static const double special[] = {
        NAN,  INFINITY, -INFINITY, 0, -0.0, 0x1.fffffep127, -0x1.fffffep127, 0x1p-149, 3, -3, 20,
        -0.5, 6,        2,         1, -1};
    int64_t count = ref_count(&x->shape), third = count / 3;
    for (int64_t i = 0; i < third; i++) {
        double share = (double)i / (double)third;
        x->value[i] = from_bits((uint32_t)(share * 0x1p32));
        x->value[third + i] = 220 * share - 110;
        x->value[2 * third + i] = 18 * share - 9;
    }
    for (size_t i = 0; i < COUNT(special); i++)
        x->value[i] = x->value[count - 1 - (int64_t)i] = special[i];
    drop_flushed_subnormals(x);
}

static void fill_with_all(ref_array *x, nf_dtype dtype)
{
    for (int64_t i = 0; i < ref_count(&x->shape); i++)
        x->value[i] = ref_read(&(uint16_t){(uint16_t)i}, dtype, 0);
}

static void all_bf16_arguments(ref_array *x)
{
    fill_with_all(x, NF_BF16);
    drop_flushed_subnormals(x);
}

static void all_f16(ref_array *x)
{
    fill_with_all(x, NF_F16);
}

static void all_bf16(ref_array *x)
{
    fill_with_all(x, NF_BF16);
}

static void meets_its_bound_over_the_f32_range(const void *row)
{
    const struct activation *activation = row;
    check_case(&(test_case){.x = {SHAPE(target.quick ? 3003 : 150003), .edit = sweep_f32},
                            CHAIN({.step = activation->step})});
}

/* The special values hold every kink of the table. */
static void backward_meets_its_bound_over_the_f32_range(const void *row)
{
    const struct activation *activation = row;
    check_case(&(test_case){.x = {SHAPE(target.quick ? 3003 : 60003), .edit = sweep_f32},
                            CHAIN({.step = activation->step}),
                            .backward = true});
}

static void meets_its_bound_on_every_half_value(const void *row)
{
    const struct activation *activation = row;
    test_case c = {
        .x = {SHAPE(1 << 16), .edit = all_f16}, .dtype = NF_F16, CHAIN({.step = activation->step})};
    check_case(&c);
    c.dtype = NF_BF16;
    c.x.edit = all_bf16_arguments;
    check_case(&c);
}

/* The floats nearest to multiples of pi/2, where a reduction's error is all that is left. */
static void near_quarter_turns(ref_array *x)
{
    for (int64_t i = 0; i < ref_count(&x->shape); i++)
        x->value[i] = (float)((double)(i % 2 ? i : -i) * M_PI / 2);
    x->value[0] = 16367173 * 0x1p72; /* the nearest of all */
}

static void sines_keep_their_relative_bound_near_their_zeros(void)
{
    for (ref_op op = REF_SIN; op <= REF_COS; op++)
        check_case(
            &(test_case){.x = {SHAPE(100003), .edit = near_quarter_turns}, CHAIN({.step.op = op})});
}

static void every_half_value_converts_exactly(void)
{
    for (size_t i = 0; i < COUNT(all_dtypes); i++) {
        tensor_spec y = {.dtype = all_dtypes[i]};
        check_case(&(test_case){.x = {SHAPE(1 << 16), .edit = all_f16}, .y = y, .dtype = NF_F16});
        check_case(&(test_case){.x = {SHAPE(1 << 16), .edit = all_bf16}, .y = y, .dtype = NF_BF16});
    }
}

/* Each tie between neighbours in `dtype`, and the f32 on either side of it. */
static void fill_with_ties(ref_array *x, nf_dtype dtype)
{
    for (int64_t i = 0; i < ref_count(&x->shape); i++) {
        uint16_t pair[2] = {(uint16_t)(i / 3), (uint16_t)(i / 3 + 1)};
        double low = ref_read(pair, dtype, 0), high = ref_read(pair, dtype, 1);
        if (isinf(high))
            high = copysign(dtype == NF_F16 ? 0x1p16 : 0x1p128, high);
        float tie = (float)((low + high) / 2);
        x->value[i] = i % 3 == 0 ? tie : nextafterf(tie, i % 3 == 1 ? INFINITY : -INFINITY);
    }
}

static void f16_ties(ref_array *x)
{
    fill_with_ties(x, NF_F16);
}

static void bf16_ties(ref_array *x)
{
    fill_with_ties(x, NF_BF16);
}

static void rounding_is_to_nearest_even(void)
{
    for (nf_dtype dtype = NF_F16; dtype <= NF_BF16; dtype++) {
        tensor_spec x = {SHAPE(3 << 16), .edit = dtype == NF_F16 ? f16_ties : bf16_ties};
        check_case(&(test_case){.x = x, .y = {.dtype = dtype}});
        check_case(&(test_case){.x = x, CHAIN(OP(ROUND, .step.dtype = dtype))});
        check_case(&(test_case){.x = x, CHAIN(WITH(STORE, FULL, .dtype = dtype))});
    }
}

/* Rounding by integer addition turns these into infinities or zeros. */
static void nan_of_any_payload_converts_to_nan(void)
{
    static const uint32_t payloads[] = {0x7f800001, 0xff800001, 0x7fffffff, 0xffffffff, 0x7f808000};
    uint32_t bits[45];
    for (size_t i = 0; i < COUNT(bits); i++)
        bits[i] = payloads[i % COUNT(payloads)];
    for (int variant = 0; variant < 4; variant++) {
        nf_dtype dtype = variant % 2 ? NF_F16 : NF_BF16;
        test_case c = {.x = {SHAPE(COUNT(bits)), .data = NUMBERS(NAN)},
                       .y = {.dtype = variant < 2 ? dtype : NF_F32},
                       CHAIN(OP(ROUND, .step.dtype = variant < 2 ? NF_F32 : dtype))};
        trial *t = trial_open(&c);
        memcpy((char *)t->x->image + t->x->view.offset, bits, sizeof bits);
        if (trial_load(t))
            trial_run(t);
        trial_close(t);
    }
}

static void named_gates_are_their_general_forms(void)
{
    const struct {
        nf_step named;
        case_step general;
    } gates[] = {
        {nf_glu(-1), GATE(SIGMOID, -1, SECOND)},
        {nf_swiglu(0), GATE(SILU, 0, FIRST)},
        {nf_geglu(1), GATE(GELU, 1, FIRST)},
        {nf_reglu(-2), GATE(RELU, -2, FIRST)},
    };
    for (size_t i = 0; i < COUNT(gates); i++) {
        test_case c = {.x = {SHAPE(6, 38)}, CHAIN(gates[i].general)};
        trial *t = trial_open(&c);
        t->steps[0] = gates[i].named;
        trial_run(t);
        trial_close(t);
    }
}

static void add_sweeps(const struct activation *row)
{
    add_row_test(row->name, "meets_its_bound_over_the_f32_range",
                 meets_its_bound_over_the_f32_range, row, QUICK);
    add_row_test(row->name, "backward_meets_its_bound_over_the_f32_range",
                 backward_meets_its_bound_over_the_f32_range, row, QUICK);
    add_row_test(row->name, "meets_its_bound_on_every_half_value",
                 meets_its_bound_on_every_half_value, row, FULL_RUN);
}

void add_activations_tests(void)
{
    static struct activation plain[REF_LAST_UNARY + 1];
    bool has_row[REF_LAST_UNARY + 1] = {false};
    for (size_t i = 0; i < COUNT(activations); i++) {
        add_sweeps(&activations[i]);
        has_row[activations[i].step.op] = true;
    }
    for (ref_op op = REF_FIRST_UNARY; op <= REF_LAST_UNARY; op++) {
        plain[op] = (struct activation){ref_op_name(op), {.op = op, .a = 0.75f, .b = 2}};
        if (!has_row[op])
            add_sweeps(&plain[op]);
    }
    ADD_TEST(sines_keep_their_relative_bound_near_their_zeros, FULL_RUN);
    ADD_TEST(every_half_value_converts_exactly, FULL_RUN);
    ADD_TEST(rounding_is_to_nearest_even, FULL_RUN);
    ADD_TEST(nan_of_any_payload_converts_to_nan, QUICK);
    ADD_TEST(named_gates_are_their_general_forms, QUICK);
}
