/* The command's parts that its output alone can't test: checking, flushing, and writing JSON. */
#include "chain_text.h"
#include "check.h"
#include "json.h"
#include "measure.h"
#include "sweep.h"

#include <locale.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static int open_cpu(void **state)
{
    const nf_context_options options = {.size = sizeof options, .backend = "cpu"};
    nf_context *context;
    const nf_status status = nf_context_create(&options, &context);
    *state = context;
    return (int)status;
}

static int close_cpu(void **state)
{
    nf_context_destroy(*state);
    return 0;
}

/* The same chain and layout on a few thousand values. */
static workload shrunk(const workload *row)
{
    workload small = *row;
    for (int axis = 0; axis < row->rank; axis++)
        small.shape[axis] = axis == 1 && row->steps[0].groups ? 2 * row->steps[0].groups : 7 + axis;
    if (small.steps[0].outputs > 512)
        small.steps[0].outputs = 512;
    return small;
}

static void every_workload_passes_its_check_in_every_dtype(void **state)
{
    for (int i = 0; i < workload_count; i++) {
        const workload row = shrunk(&workloads[i]);
        for (nf_dtype dtype = NF_F32; dtype <= NF_BF16; dtype++) {
            problem p;
            problem_describe(&p, &row, dtype);
            if (problem_allocate(&p, *state) != NF_OK ||
                check_problem(&p, nf_default_stream(*state)) != NF_OK)
                fail_msg("%s in %s: %s", row.name, dtype_name(dtype), nf_last_error());
            problem_release(&p, *state);
        }
    }
}

static void every_point_of_the_sweep_passes_its_check(void **state)
{
    static sweep s;
    sweep_make(&s, SWEEP_ALL, NF_BF16);
    for (int i = 0; i < s.count; i++) {
        const workload row = shrunk(&s.points[i].row);
        problem p;
        problem_describe(&p, &row, 0);
        if (problem_allocate(&p, *state) != NF_OK ||
            check_problem(&p, nf_default_stream(*state)) != NF_OK)
            fail_msg("%s: %s", row.name, nf_last_error());
        problem_release(&p, *state);
    }
}

static void expect_wrong(problem *p, nf_context *context, const char *named)
{
    assert_int_not_equal(check_problem(p, nf_default_stream(context)), NF_OK);
    if (!strstr(nf_last_error(), named))
        fail_msg("'%s' does not name '%s'", nf_last_error(), named);
    problem_release(p, context);
}

static void a_wrong_value_in_the_last_row_fails_the_check(void **state)
{
    workload row = *workload_find("swiglu");
    row.shape[0] = 100;
    problem p;
    problem_describe(&p, &row, NF_F32);
    assert_int_equal(problem_allocate(&p, *state), NF_OK);

    /* The library gets an operand that differs from the reference's in its last value. */
    nf_tensor other = p.tensors[FIRST_OPERAND].view;
    const size_t bytes = nf_tensor_bytes(&other);
    float *values = ref_alloc(1, bytes);
    assert_int_equal(nf_download(nf_default_stream(*state), &other, values, bytes), NF_OK);
    values[bytes / sizeof *values - 1] *= 1.01f;
    other.data = values;
    p.steps[1] = nf_mul(&other);
    expect_wrong(&p, *state, "y at (99, 4095)");
    free(values);
}

static void an_output_left_unwritten_fails_the_check(void **state)
{
    const workload row = shrunk(workload_find("add-rms"));
    problem p;
    problem_describe(&p, &row, NF_BF16);
    assert_int_equal(problem_allocate(&p, *state), NF_OK);
    p.steps[1] = nf_round(NF_BF16);
    expect_wrong(&p, *state, "the stored value");
}

/* The rows are large enough that the slices lie apart. A call without the bias must fail. */
static void products_are_checked_slice_by_slice(void **state)
{
    static const char *const names[] = {"w3", "w3-conv", "w4", "w5"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        workload row = shrunk(workload_find(names[i]));
        row.shape[0] = row.rank == 2 ? 130 : 2;
        row.shape[1] = row.rank == 2 ? 1000 : 3;
        row.shape[2] = row.shape[3] = 70;
        problem p;
        problem_describe(&p, &row, NF_F32);
        assert_int_equal(problem_allocate(&p, *state), NF_OK);
        assert_int_equal(check_problem(&p, nf_default_stream(*state)), NF_OK);
        const nf_tensor *weight = &p.tensors[TENSOR_WEIGHT].argument;
        p.steps[0] =
            row.rank == 2 ? nf_linear(weight, NULL) : nf_conv_transpose2d(weight, NULL, NULL);
        expect_wrong(&p, *state, "y at (0, ");
    }
}

/* The row takes several slices, of which the last is shorter. */
static void gradients_are_checked_over_the_whole_batch(void **state)
{
    workload row = *workload_find("cpu-ln-back");
    row.shape[0] = 70;
    for (int dropped = 0; dropped < 2; dropped++) {
        problem p;
        problem_describe(&p, &row, NF_F32);
        assert_int_equal(problem_allocate(&p, *state), NF_OK);
        const nf_gradient asked = p.gradients[dropped];
        p.gradients[dropped] = nf_grad(NULL, NULL);
        assert_int_not_equal(check_problem(&p, nf_default_stream(*state)), NF_OK);
        assert_non_null(strstr(nf_last_error(), dropped ? "gradient at (0, 0)" : "dx at (0, 0)"));
        p.gradients[dropped] = asked;
        assert_int_equal(check_problem(&p, nf_default_stream(*state)), NF_OK);
        problem_release(&p, *state);
    }
}

/* The layout shows in no result of the command, only in its times. */
static void channels_last_lays_out_the_values_but_not_the_weights(void **state)
{
    (void)state;
    static own_chain chain;
    assert_int_equal(parse_chain("add, conv_transpose2d(7, 2)", &chain), NF_OK);
    const workload row = {
        .layout = LAYOUT_CHANNELS_LAST, .rank = 4, .shape = {2, 3, 4, 5}, .own = &chain};
    problem p;
    assert_int_equal(problem_describe(&p, &row, NF_F16), NF_OK);
    const int64_t strides[][4] = {{60, 1, 15, 3}, {210, 1, 42, 7}, {60, 1, 15, 3}, {28, 4, 2, 1}};
    for (int t = 0; t < COUNT(strides); t++)
        assert_memory_equal(p.tensors[t].argument.strides, strides[t], sizeof strides[t]);
}

/* Only the reference reads `scales_dtype`, so the two then disagree. */
static void a_wrong_result_of_the_users_chain_fails_the_check(void **state)
{
    static own_chain chain;
    assert_int_equal(parse_chain("rms_norm, quantize_dynamic(i8)", &chain), NF_OK);
    const workload row = {.rank = 2, .shape = {16, 256}, .own = &chain};
    problem p;
    bool is_checked;
    assert_int_equal(problem_describe(&p, &row, NF_F32), NF_OK);
    assert_int_equal(check_chain(&p, *state, &is_checked), NF_OK);
    assert_true(is_checked);
    chain.steps[1].recipe.scales_dtype = NF_BF16;
    assert_int_not_equal(check_chain(&p, *state, &is_checked), NF_OK);
    assert_non_null(strstr(nf_last_error(), "wrong result: y at"));
}

static void a_row_too_large_for_the_device_says_what_it_needs(void **state)
{
    workload row = *workload_find("cpu-gelu");
    row.shape[0] = INT64_C(1) << 33;
    problem p;
    problem_describe(&p, &row, NF_F32);
    assert_int_equal(problem_allocate(&p, *state), NF_ERROR_OUT_OF_MEMORY);
    assert_non_null(strstr(nf_last_error(), "needs 262144.00 GiB"));
    problem_release(&p, *state);
}

static void timing_as_on_a_gpu_writes_the_whole_flush_buffer(void **state)
{
    stopwatch watch;
    assert_int_equal(stopwatch_create(&watch, *state, true, 1), NF_OK);
    problem p;
    problem_describe(&p, workload_find("cpu-token"), NF_F32);
    assert_int_equal(problem_allocate(&p, *state), NF_OK);
    timing times;
    assert_int_equal(measure(&watch, &p, &times), NF_OK);
    assert_true(times.seconds > 0 && times.copy_seconds > 0);

    const nf_tensor *target = &watch.flush_target;
    const float *last_row = (float *)target->data + (target->shape[0] - 1) * target->strides[0];
    assert_memory_equal(last_row, watch.flush_source.data, target->shape[1] * sizeof(float));
    problem_release(&p, *state);
}

static void expect_json(const char *text, double number, const char *expected)
{
    char written[256] = "";
    json_writer json = {.file = fmemopen(written, sizeof written, "w")};
    assert_non_null(json.file);
    if (text)
        json_string(&json, NULL, text);
    else
        json_number(&json, NULL, number);
    fclose(json.file);
    assert_string_equal(written, expected);
}

static void json_escapes_text_and_replaces_bad_utf8(void **state)
{
    (void)state;
    expect_json("\"\\\n\t", 0, "\"\\\"\\\\\\n\\u0009\"");
    expect_json("\xc2\xae \xf0\x9f\x9a\x80", 0, "\"\xc2\xae \xf0\x9f\x9a\x80\"");
    expect_json("\xae \xe2\x84", 0, "\"\\ufffd \\ufffd\\ufffd\"");
    expect_json("\xc0\xaf", 0, "\"\\ufffd\\ufffd\"");
    expect_json("\xed\xa0\x80", 0, "\"\\ufffd\\ufffd\\ufffd\"");
}

static void json_numbers_are_short_and_nan_is_null(void **state)
{
    (void)state;
    expect_json(NULL, -1.5e-7, "-1.5e-07");
    expect_json(NULL, 1234.5, "1234.5");
    expect_json(NULL, 3, "3");
    expect_json(NULL, NAN, "null");
}

static void json_numbers_ignore_a_decimal_comma(void **state)
{
    if (!setlocale(LC_NUMERIC, "de_DE.UTF-8")) {
        print_error("json_numbers_ignore_a_decimal_comma: skipped: de_DE.UTF-8 is not installed\n");
        skip();
    }
    json_numbers_are_short_and_nan_is_null(state);
    setlocale(LC_NUMERIC, "C");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_workload_passes_its_check_in_every_dtype),
        cmocka_unit_test(every_point_of_the_sweep_passes_its_check),
        cmocka_unit_test(a_wrong_value_in_the_last_row_fails_the_check),
        cmocka_unit_test(an_output_left_unwritten_fails_the_check),
        cmocka_unit_test(products_are_checked_slice_by_slice),
        cmocka_unit_test(gradients_are_checked_over_the_whole_batch),
        cmocka_unit_test(channels_last_lays_out_the_values_but_not_the_weights),
        cmocka_unit_test(a_wrong_result_of_the_users_chain_fails_the_check),
        cmocka_unit_test(a_row_too_large_for_the_device_says_what_it_needs),
        cmocka_unit_test(timing_as_on_a_gpu_writes_the_whole_flush_buffer),
        cmocka_unit_test(json_escapes_text_and_replaces_bad_utf8),
        cmocka_unit_test(json_numbers_are_short_and_nan_is_null),
        cmocka_unit_test(json_numbers_ignore_a_decimal_comma),
    };
    return cmocka_run_group_tests(tests, open_cpu, close_cpu);
}
