/* What the core asks of a driver, and when: loading, scratch, capture and fork. */
#include "recorder.h"

#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void kernel_that_fails_to_load_stops_all_passes(void **state)
{
    (void)state;
    const nf_tensor x = row_major(SIZES(4, 64));
    const nf_step steps[] = {nf_store(&x), nf_softmax(nf_axis(0)), nf_softmax(nf_axis(1))};
    const nf_tensor y = row_major(SIZES(4, 64));
    recorder.failing_load = 2;
    assert_int_equal(record(&x, steps, COUNT(steps), &y), NF_ERROR_DEVICE);
    assert_int_equal(recorder.runs, 0);
}

static void scratch_grows_only_outside_a_capture(void **state)
{
    (void)state;
    const nf_tensor x = row_major(SIZES(64));
    recorder.scratch_per_pass = 1000;
    recorder.capturing = true;
    assert_int_equal(record(&x, NULL, 0, &x), NF_ERROR_INVALID);
    assert_non_null(strstr(nf_last_error(), "nf_prepare"));
    assert_int_equal(recorder.runs + recorder.live_blocks, 0);

    recorder.capturing = false;
    assert_int_equal(nf_prepare(recorder.stream, &x, NULL, 0, &x), NF_OK);
    assert_int_equal(recorder.loads, 1);
    assert_int_equal(recorder.runs, 0);
    recorder.capturing = true;
    assert_int_equal(record(&x, NULL, 0, &x), NF_OK);
}

static void only_captured_scratch_outlives_growth(void **state)
{
    (void)state;
    const nf_tensor x = row_major(SIZES(64));
    const int live_after[] = {1, 1, 2, 2};
    for (int i = 0; i < (int)COUNT(live_after); i++) {
        recorder.scratch_per_pass = (size_t)1024 << i;
        recorder.capturing = false;
        assert_int_equal(record(&x, NULL, 0, &x), NF_OK);
        assert_int_equal(recorder.live_blocks, live_after[i]);
        recorder.capturing = i == 1;
        assert_int_equal(record(&x, NULL, 0, &x), NF_OK);
    }
}

static void forked_child_never_calls_an_inherited_driver(void **state)
{
    (void)state;
    nf_tensor x;
    assert_int_equal(nf_tensor_alloc(recorder.context, NF_F32, SIZES(64), &x), NF_OK);
    const pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        const bool refused = record(&x, NULL, 0, &x) == NF_ERROR_UNAVAILABLE;
        nf_context_destroy(recorder.context);
        _exit(!(refused && nf_process_is_forked() && recorder.closed == 0 &&
                recorder.live_blocks == 1));
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_int_equal(record(&x, NULL, 0, &x), NF_OK);
}

int test_resources(void)
{
    const struct CMUnitTest tests[] = {
        RECORDED_TEST(kernel_that_fails_to_load_stops_all_passes),
        RECORDED_TEST(scratch_grows_only_outside_a_capture),
        RECORDED_TEST(only_captured_scratch_outlives_growth),
        RECORDED_TEST(forked_child_never_calls_an_inherited_driver),
    };
    return cmocka_run_group_tests_name("resources", tests, NULL, NULL);
}
