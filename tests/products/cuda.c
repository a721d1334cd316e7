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
    {"transposed", .x = {RAGGED, TRANSPOSED}, CHAIN(LINEAR(389))},
    {"mixed_dtypes", .x = {RAGGED}, .y = {.dtype = NF_F16}, CHAIN(LINEAR(388, .operand.dtype = NF_BF16))},
    {"long_and_positive", .x = {LONG, .mean = 1, .spread = 0.25}, CHAIN(BARE_LINEAR(332, .operand.mean = 1, .operand.spread = 0.25))},
    {"long_into_y", .x = {LONG, .edit = some_not_finite}, INTO_Y, CHAIN(LINEAR(331), ADD_Y)},
    {"wide_ranges_that_cancel", .x = {RAGGED, .edit = falling}, INTO_Y, CHAIN(BARE_LINEAR(389, .operand.edit = rising), ADD_Y)},
    {"one_tiny_weight_counts", .x = {RAGGED, .edit = one_hot}, CHAIN(BARE_LINEAR(389, .operand.edit = some_tiny))},
    {"infinities_and_nan", .x = {RAGGED, .edit = some_not_finite}, CHAIN(LINEAR(389, .operand.edit = some_not_finite), OP(RELU))},
};

static const test_case direct_cases[] = {
    {"bf16_tall_tiles", .x = {SHAPE(1700, 104)}, .dtype = NF_BF16, CHAIN(LINEAR(1300), OP(GELU_TANH))},
    {"f16_ragged", .x = {SHAPE(203, 136)}, .dtype = NF_F16, CHAIN(LINEAR(389), WITH(ADD, FULL))},
    {"f16_long_and_positive", .x = {SHAPE(40, 20008), .mean = 1, .spread = 0.25}, .y = {.dtype = NF_F32}, .dtype = NF_F16,
     CHAIN(LINEAR(72, .operand.mean = 1, .operand.spread = 0.25))},
};
/* clang-format on */

/* Without cuBLASLt, which is the last route, the case must reach the kernel. */
static void check_reaches(const test_case *c, const char *kernel)
{
    if (strcmp(target.device.features, "sm_90") != 0)
        end_skipped("the tensor-core kernels need sm_90");
    char text[EXPLAIN_TEXT];
    trial *t = trial_plan(c);
    trial_fill(t);
    require(trial_take_route(t, route_context(1) ? 1 : 0) && trial_load(t));
    assert_ok(nf_explain(RUN_ARGUMENTS(t), text, sizeof text, NULL));
    if (!strstr(text, kernel))
        report_failure("\"%s\" is missing from:\n%s", kernel, text);
    trial_close(t);
    check_product(c);
}

static void split_route(const void *row)
{
    check_reaches(row, "nf_multiply_parts");
}

static void direct_route(const void *row)
{
    check_reaches(row, "tensor cores, nf_multiply");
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
    for (size_t i = 0; i < COUNT(split_cases); i++)
        add_row_test("split_route", split_cases[i].name, split_route, &split_cases[i], FULL_RUN);
    for (size_t i = 0; i < COUNT(direct_cases); i++)
        add_row_test("direct_route", direct_cases[i].name, direct_route, &direct_cases[i],
                     FULL_RUN);
}
