/* Linear at sizes that take CUDA's own tensor-core kernels, and data that tries the split route. */
#include "harness/routes.h"

/* Each sum is then a single weight, however small. */
static void one_hot(ref_array *array)
{
    int64_t k = array->shape.size[1];
    for (int64_t i = 0; i < ref_count(&array->shape); i++)
        array->value[i] = i % k == i / k % k;
}

static void some_tiny(ref_array *array)
{
    for (int64_t i = 0; i < ref_count(&array->shape); i += 1009)
        array->value[i] *= pow(2, -(double)(i % 40));
}

/* Most patches stay on the fast route. */
static void some_not_finite(ref_array *array)
{
    int64_t k = array->shape.size[1];
    array->value[k + 2] = INFINITY;
    array->value[70 * k] = NAN;
    array->value[ref_count(&array->shape) - 1] = -INFINITY;
    memset(array->value + 9 * k, 0, (size_t)k * sizeof *array->value);
}

#define RAGGED SHAPE(403, 1501)
#define LONG SHAPE(400, 8300) /* takes two launches */
#define INTO_Y .y = {.name = 'y'}
#define ADD_Y WITH(ADD, FULL, .name = 'y')

/* clang-format off */
static const test_case split_cases[] = {
    {"ragged", .x = {RAGGED}, CHAIN(LINEAR(389), SCALAR(SUB, 0.5f), WITH(MUL, ALONG(AXIS(0))), OP(GELU))},
    {"tall_tiles", .x = {SHAPE(1700, 128)}, CHAIN(LINEAR(1300), OP(SILU))},
    {"epilogue_as_a_pass", .x = {RAGGED}, CHAIN(LINEAR(389), OP(TANH))},
    {"epilogue_as_a_pass_into_y", .x = {RAGGED}, INTO_Y, CHAIN(LINEAR(389), OP(TANH), ADD_Y)},
    {"transposed", .x = {RAGGED, TRANSPOSED}, CHAIN(LINEAR(389))},
    {"mixed_dtypes", .x = {RAGGED}, .y = {.dtype = NF_F16}, CHAIN(LINEAR(388, .operand.dtype = NF_BF16))},
    {"long_and_positive", .x = {LONG, .mean = 1, .spread = 0.25}, CHAIN(BARE_LINEAR(332, .operand.mean = 1, .operand.spread = 0.25))},
    {"long_into_y", .x = {LONG, .edit = some_not_finite}, INTO_Y, CHAIN(LINEAR(331), ADD_Y)},
    {"wide_ranges_that_cancel", .x = {RAGGED, .edit = falling}, INTO_Y, CHAIN(BARE_LINEAR(389, .operand.edit = rising), ADD_Y)},
    {"one_tiny_weight_counts", .x = {RAGGED, .edit = one_hot}, CHAIN(BARE_LINEAR(389, .operand.edit = some_tiny))},
    {"infinities_and_nan", .x = {RAGGED, .edit = some_not_finite}, CHAIN(LINEAR(389, .operand.edit = some_not_finite), OP(RELU))},
};

/* Rows that are not aligned to 16 bytes are gathered. */
#define ALIGNED SHAPE(803, 1500)
#define SHIFTED .layout.shift = 1
static const test_case in_flight_cases[] = {
    {"ragged", .x = {ALIGNED, .layout.gap = {0, 8}}, CHAIN(LINEAR(789), SCALAR(SUB, 0.5f), WITH(MUL, ALONG(AXIS(0))), OP(GELU))},
    {"tall_tiles", .x = {SHAPE(1700, 228)}, CHAIN(LINEAR(2300), OP(SILU))},
    {"several_tiles_of_one_line", .x = {SHAPE(3000, 32)}, CHAIN(LINEAR(3000))},
    {"odd_rows", .x = {SHAPE(803, 1501)}, CHAIN(LINEAR(789))},
    {"odd_rows_in_tall_tiles", .x = {SHAPE(3500, 99)}, CHAIN(LINEAR(2300))},
    {"shifted_x", .x = {ALIGNED, SHIFTED}, CHAIN(LINEAR(789))},
    {"shifted_weight", .x = {ALIGNED}, CHAIN(LINEAR(789, .operand SHIFTED))},
    {"epilogue_as_a_pass", .x = {ALIGNED}, .y = {.layout.gap = {0, 3}}, CHAIN(LINEAR(789), OP(TANH), WITH(STORE, FULL), WITH(ADD, FULL))},
    {"into_a_norm", .x = {ALIGNED}, CHAIN(LINEAR(789), LAYER_NORM(LAST), OP(GELU))},
    {"long_and_positive", .x = {LONG, .mean = 1, .spread = 0.25}, CHAIN(LINEAR(532, .operand.mean = 1, .operand.spread = 0.25))},
    {"long_into_y", .x = {LONG, .edit = some_not_finite}, INTO_Y, CHAIN(LINEAR(531), ADD_Y)},
    {"wide_ranges_that_cancel", .x = {ALIGNED, .edit = falling}, INTO_Y, CHAIN(BARE_LINEAR(389, .operand.edit = rising), ADD_Y)},
    {"one_tiny_weight_counts", .x = {ALIGNED, .edit = one_hot}, CHAIN(BARE_LINEAR(389, .operand.edit = some_tiny))},
    {"infinities_and_nan", .x = {ALIGNED, .edit = some_not_finite}, CHAIN(LINEAR(389, .operand.edit = some_not_finite), OP(RELU))},
};

static const test_case direct_cases[] = {
    {"bf16_tall_tiles", .x = {SHAPE(1700, 104)}, .dtype = NF_BF16, CHAIN(LINEAR(1300), OP(GELU_TANH))},
    {"f16_ragged", .x = {SHAPE(203, 136)}, .dtype = NF_F16, CHAIN(LINEAR(389), WITH(ADD, FULL))},
    {"f16_long_and_positive", .x = {SHAPE(40, 20008), .mean = 1, .spread = 0.25}, .y = {.dtype = NF_F32}, .dtype = NF_F16,
     CHAIN(LINEAR(72, .operand.mean = 1, .operand.spread = 0.25))},
};
/* clang-format on */

/* Without cuBLASLt, the case must reach the kernel. Gives its scratch as a share of y. */
static double check_reaches(const test_case *c, const char *prefer, const char *kernel)
{
    if (strcmp(target.device.features, "sm_90") != 0)
        end_skipped("the tensor-core kernels need sm_90");
    nf_context_options options = target.options;
    options.blas = "builtin";
    options.prefer = prefer;
    nf_context *context;
    assert_ok(nf_context_create(&options, &context));

    trial *t = trial_plan(c);
    t->context = context;
    t->stream = nf_default_stream(context);
    trial_fill(t);
    trial_predict(t);
    require(trial_load(t));
    char text[EXPLAIN_TEXT];
    size_t bytes;
    assert_ok(nf_explain(RUN_ARGUMENTS(t), text, sizeof text, NULL));
    assert_ok(nf_scratch_size(RUN_ARGUMENTS(t), &bytes));
    if (!strstr(text, kernel))
        report_failure("\"%s\" is missing from:\n%s", kernel, text);
    if (trial_run(t))
        trial_rerun(t, false, trial_digest(t), "the bits change from run to run");
    const double share = (double)bytes / (double)nf_tensor_bytes(&t->y->view);
    trial_close(t);
    nf_context_destroy(context);
    return share;
}

static void split_route(const void *row)
{
    check_reaches(row, "speed", "nf_multiply_parts");
    check_product(row);
}

/* The sums of a first launch need room if y is still to be read. */
static void in_flight(const void *row)
{
    const test_case *c = row;
    const double share = check_reaches(c, "memory", "nf_multiply_f32");
    assert_true(share < (c->y.name && c->x.shape.size[1] > 8192 ? 1.05 : 0.05));
}

static void a_thin_product_splits_in_flight_for_speed(void)
{
    check_reaches(&(test_case){.x = {SHAPE(24, 2048)}, CHAIN(LINEAR(16384))}, "speed",
                  "nf_multiply_f32");
}

static void direct_route(const void *row)
{
    check_reaches(row, "speed", "tensor cores, nf_multiply");
    check_product(row);
}

static void y_is_known_as_an_operand_by_its_address(void)
{
    trial *t = trial_open(
        &(test_case){.x = {LONG}, .y = {.name = 'y', SHIFTED}, CHAIN(LINEAR(331), ADD_Y)});
    nf_tensor y = t->y->view;
    require(y.offset > 0);
    y.data = (char *)y.data + y.offset;
    y.offset = 0;
    assert_ok(nf_run(t->stream, &t->x->view, t->steps, t->count, &y));
    trial_check(t);
    trial_close(t);
}

/* Equal terms round the same way at every addition, so a long running total drifts. */
static void equal_terms_meet_the_bound(void)
{
    check_product(&(test_case){.x = {SHAPE(128, 4096), .data = NUMBERS(0.1)},
                               CHAIN(BARE_LINEAR(512, .operand.data = NUMBERS(0.7)))});
}

void add_products_cuda_tests(void)
{
    if (target.device.backend != NF_BACKEND_CUDA)
        return;
    ADD_TEST(equal_terms_meet_the_bound, FULL_RUN);
    ADD_TEST(y_is_known_as_an_operand_by_its_address, FULL_RUN);
    for (size_t i = 0; i < COUNT(split_cases); i++)
        add_row_test("split_route", split_cases[i].name, split_route, &split_cases[i], FULL_RUN);
    for (size_t i = 0; i < COUNT(in_flight_cases); i++)
        add_row_test("in_flight", in_flight_cases[i].name, in_flight, &in_flight_cases[i],
                     FULL_RUN);
    ADD_TEST(a_thin_product_splits_in_flight_for_speed, FULL_RUN);
    for (size_t i = 0; i < COUNT(direct_cases); i++)
        add_row_test("direct_route", direct_cases[i].name, direct_route, &direct_cases[i],
                     FULL_RUN);
}
