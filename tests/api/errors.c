/* Bad input gets a status and a message that names the cause, and nothing is written. */
#include "harness/trial.h"

#define IMAGE .x = {SHAPE(2, 6, 5)}
#define NORM(eps_value) OP(LAYER_NORM, OVER(LAST), .step.eps = (eps_value))

/* Shapes and parameters. The store that each chain is run after must not happen either. */
/* clang-format off */
static const struct bad_chain {
    const char *cause;
    test_case c;
} bad_chains[] = {
    {"eps", {"negative_eps", IMAGE, CHAIN(NORM(-1e-5f))}},
    {"eps", {"nan_eps", IMAGE, CHAIN(NORM(NAN))}},
    {"eps", {"infinite_eps", IMAGE, CHAIN(OP(L2_NORMALIZE, OVER(LAST), .step.eps = INFINITY))}},
    {"groups", {"groups_that_do_not_divide", IMAGE, CHAIN(GROUP_NORM(4))}},
    {"groups", {"negative_groups", IMAGE, CHAIN(GROUP_NORM(-2))}},
    {"weight", {"weight_of_another_length", IMAGE, CHAIN(OP(RMS_NORM, OVER(LAST), .operand = {SHAPE(6)}))}},
    {"bias", {"bias_of_another_rank", IMAGE, CHAIN(OP(INSTANCE_NORM, .bias = {SHAPE(6, 1)}))}},
    {"weight", {"prelu_weight_along_the_last_axis", IMAGE, CHAIN(WITH(PRELU, SHAPE(5)))}},
    {"broadcast", {"operand_that_does_not_broadcast", IMAGE, CHAIN(WITH(ADD, SHAPE(6)))}},
    {"shape", {"store_of_another_shape", IMAGE, CHAIN(WITH(STORE, SHAPE(6, 5)))}},
    {"NULL", {"missing_operand", IMAGE, CHAIN(OP(MUL_OFFSET))}},
    {"NULL", {"missing_target", IMAGE, CHAIN(OP(STORE))}},
    {"running_", {"inference_without_running_statistics", IMAGE, CHAIN(OP(BATCH_NORM))}},
    {"running_var", {"only_one_running_statistic", IMAGE, CHAIN(OP(BATCH_NORM_TRAINING, .running_mean = {FULL}))}},
    {"momentum", {"nan_momentum", IMAGE, CHAIN(OP(BATCH_NORM_TRAINING, RUNNING, .step.momentum = NAN))}},
    {"single value", {"training_on_one_value", .x = {SHAPE(1, 6, 1, 1)}, CHAIN(TRAINING_NORM())}},
    {"single value", {"instance_norm_of_one_value", .x = {SHAPE(2, 6, 1)}, CHAIN(INSTANCE_NORM())}},
    {"rank", {"batch_norm_without_channels", .x = {SHAPE(6)}, CHAIN(OP(BATCH_NORM_TRAINING))}},
    {"axis 3", {"axis_beyond_the_rank", IMAGE, CHAIN(OP(SOFTMAX, OVER(AXIS(3))))}},
    {"axis -4", {"axis_before_the_first", IMAGE, CHAIN(OP(SUM, OVER(AXIS(-4))))}},
    {"twice", {"axis_named_twice", IMAGE, CHAIN(OP(MEAN, OVER(AXIS(2) | LAST)))}},
    {"even", {"gate_of_an_odd_axis", IMAGE, CHAIN(GATE(SILU, -1, FIRST))}},
    {"activation", {"gate_of_arithmetic", IMAGE, CHAIN(GATE(ADD, 1, FIRST))}},
    {"NaN", {"nan_clamp", IMAGE, CHAIN(OP(CLAMP, .step.a = NAN))}},
    {"exceed", {"reversed_hardtanh", IMAGE, CHAIN(OP(HARDTANH, .step.a = 1, .step.b = -1))}},
    {"exceed", {"reversed_gate", .x = {SHAPE(2, 4)}, CHAIN(GATE(HARDTANH, 0, FIRST, .step.a = 1))}},
    {"beta", {"softplus_with_beta_0", IMAGE, CHAIN(OP(SOFTPLUS))}},
    {"exponent", {"pow_of_nan", IMAGE, CHAIN(OP(POW, .step.a = NAN))}},
    {"exponent", {"pow_of_infinity", IMAGE, CHAIN(OP(POW, .step.a = INFINITY))}},
    {"dtype", {"round_to_no_dtype", IMAGE, CHAIN(OP(ROUND))}},
    {"records", {"records_of_a_length", IMAGE, CHAIN(OP(L2_NORMALIZE, OVER(LAST), SAVE_STATS))}},
    {"nf_use_stats", {"softmax_by_given_records", IMAGE, CHAIN(OP(SOFTMAX, OVER(LAST), USE_STATS))}},
    {"records", {"records_of_another_shape", IMAGE,
                 CHAIN(GROUP_NORM(2, .step.stats = REF_USE_STATS, .records = {SHAPE(2, 3, 4)}))}},
    {"contiguous", {"strided_records", IMAGE,
                    CHAIN(GROUP_NORM(2, .step.stats = REF_SAVE_STATS, .records = {FULL, .layout.spacing = 2}))}},
    {"last step", {"step_after_compute_stats", IMAGE, CHAIN(GROUP_NORM(2, COMPUTE_STATS), OP(RELU))}},
    {"only step", {"step_before_merge_stats", .x = {SHAPE(3, 4)}, CHAIN(OP(MERGE_STATS))}},
    {"step 2 (mul)", {"a_value_that_was_never_kept", IMAGE, CHAIN(KEEP_AS(0), WITH_KEPT(MUL, 1))}},
    {"no earlier step keeps", {"a_value_that_is_kept_later", IMAGE, CHAIN(WITH_KEPT(LOAD, 0), KEEP_AS(0))}},
    {"step 1 (keep)", {"keeping_under_too_large_a_number", IMAGE, CHAIN(KEEP_AS(NF_MAX_KEPT))}},
    {"0 to 15", {"taking_a_negative_number", IMAGE, CHAIN(WITH_KEPT(ADD, -2))}},
    {"broadcast", {"a_kept_value_that_does_not_broadcast", IMAGE, CHAIN(KEEP_AS(0), OP(SUM, OVER(LAST)), WITH_KEPT(MUL, 0))}},
    {"kept value", {"storing_to_a_kept_value", IMAGE, CHAIN(KEEP_AS(0), WITH_KEPT(STORE, 0))}},
    {"NULL", {"missing_source", IMAGE, CHAIN(OP(LOAD))}},
    {"correction", {"nan_correction", IMAGE, CHAIN(OP(VAR, OVER(LAST), .step.a = NAN))}},
    {"order", {"norm_of_order_0", IMAGE, CHAIN(OP(VECTOR_NORM, OVER(LAST)))}},
    {"step 2", {"message_counts_the_step", IMAGE, CHAIN(OP(RELU), NORM(-1))}},
    {"layer_norm", {"message_names_the_step", IMAGE, CHAIN(NORM(-1))}},
    {"-0.25", {"message_gives_the_value", IMAGE, CHAIN(NORM(-0.25f))}},
};
/* clang-format on */

static void check_bad_chain(const void *row)
{
    const struct bad_chain *bad = row;
    draft d;
    draft_begin(&d, &bad->c);
    draft_prepend(&d, (case_step)WITH(STORE, FULL));
    for (int backward = 0; backward < 2; backward++) {
        d.c.backward = backward;
        trial *t = trial_open_unpredicted(&d.c);
        size_t bytes;
        expect_invalid(trial_call(t, NULL), bad->cause);
        expect_invalid(trial_prepare(t), bad->cause);
        expect_invalid(trial_scratch_size(t, &bytes), bad->cause);
        expect_invalid(trial_explain(t, NULL, 0), bad->cause);
        trial_close_untouched(t);
    }
}

static const test_case valid = {IMAGE, CHAIN(WITH(STORE, FULL), WITH(ADD, FULL), LAYER_NORM(LAST))};

static const test_case valid_backward = {IMAGE, CHAIN(WITH(ADD, FULL), LAYER_NORM(LAST)),
                                         .backward = true};

/* Breaks the tensor in the nth way and returns what the message must name; NULL after the last. */
static const char *spoil_tensor(nf_tensor *tensor, int nth)
{
    switch (nth) {
    case 0:
        tensor->data = NULL;
        return "NULL";
    case 1:
        tensor->dtype = NF_F8_E5M2 + 1;
        return "dtype";
    case 2:
        tensor->rank = NF_MAX_RANK + 1;
        return "rank";
    case 3:
        tensor->shape[0] = -2;
        return "negative";
    case 4:
        tensor->memory = tensor->memory == NF_MEMORY_HOST ? NF_MEMORY_CUDA : NF_MEMORY_HOST;
        return "memory";
    case 5:
        tensor->offset += 1;
        return "aligned";
    case 6:
        tensor->strides[0] = INT64_MAX;
        return "overflow";
    case 7:
        tensor->strides[0] = INT64_MIN;
        return "overflow";
    case 8:
        tensor->rank = 2;
        tensor->shape[0] = tensor->shape[1] = INT64_C(1) << 32;
        return "overflow";
    case 9:
        tensor->reserved[1] = 1;
        return "reserved";
    default:
        return NULL;
    }
}

static void malformed_tensor_is_refused_in_any_role(const void *c)
{
    trial *t = trial_open_unpredicted(c);
    for (int i = 0; i < t->buffer_count; i++) {
        nf_tensor *view = &t->buffers[i]->view, intact = *view;
        const char *cause;
        for (int nth = 0; (cause = spoil_tensor(view, nth)); nth++) {
            expect_invalid(trial_call(t, NULL), cause);
            *view = intact;
        }
    }
    trial_close_untouched(t);
}

static void malformed_call_is_refused(void)
{
    trial *t = trial_open_unpredicted(&valid);
    nf_stream *stream = t->stream;
    nf_tensor *x = &t->x->view, *y = &t->y->view, shorter = *y;
    shorter.shape[2]--;
    expect_invalid(nf_run(NULL, x, t->steps, t->count, y), "stream");
    expect_invalid(nf_run(stream, NULL, t->steps, t->count, y), "x is NULL");
    expect_invalid(nf_run(stream, x, NULL, t->count, y), "steps");
    expect_invalid(nf_run(stream, x, t->steps, t->count, NULL), "y is NULL");
    expect_invalid(nf_run(stream, x, t->steps, t->count, &shorter), "y has shape");
    expect_invalid(nf_run(stream, x, &(nf_step){0}, 1, y), "kind");
    expect_invalid(nf_run_with(RUN_ARGUMENTS(t), &(nf_run_options){0}), "size");
    expect_invalid(nf_scratch_size(RUN_ARGUMENTS(t), NULL), "NULL");
    expect_invalid(nf_explain(RUN_ARGUMENTS(t), NULL, 10, NULL), "NULL");

    const struct {
        nf_step step;
        const char *cause;
    } steps[] = {
        {nf_group_norm(0, NULL, NULL, 0), "groups"},
        {nf_softmax((nf_axes){0}), "axes"},
        {nf_softmax(nf_axis(1000)), "axis"},
        {nf_softmax(nf_axis_range(2, 1)), "range"},
        {nf_softmax(nf_axis_list(2, NULL)), "NULL"},
        {nf_gate(nf_silu(), 1, 0), "activated"},
        {nf_gate(nf_prelu(x), 1, NF_FIRST_HALF), "prelu"},
        {nf_compute_stats(nf_compute_stats(t->steps[2])), "only one"},
        {nf_save_stats(t->steps[2], NULL), "records"},
    };
    for (size_t i = 0; i < COUNT(steps); i++)
        expect_invalid(nf_run(stream, x, &steps[i].step, 1, y), steps[i].cause);
    trial_close_untouched(t);
}

static void one_step_beyond_the_limit_is_refused(void)
{
    draft d;
    draft_begin(&d, &(test_case){IMAGE});
    while (d.step_count < NF_MAX_STEPS)
        draft_add(&d, (case_step)SCALAR(ADD, 0.25f));
    check_case(&d.c);
    draft_add(&d, (case_step)OP(RELU));
    trial *t = trial_open_unpredicted(&d.c);
    expect_error(nf_run(RUN_ARGUMENTS(t)), NF_ERROR_UNSUPPORTED, "64");
    trial_close_untouched(t);
}

static void view_beyond_its_device_buffer_is_refused(void)
{
    trial *t = trial_open_unpredicted(&valid);
    t->y->view.strides[0] = INT64_C(1) << 36;
    expect_invalid(nf_run(RUN_ARGUMENTS(t)), "outside");
    trial_close_untouched(t);
}

static void statuses_and_back_ends_have_names(void)
{
    assert_string_equal(nf_status_name(NF_OK), "NF_OK");
    assert_string_equal(nf_status_name(NF_ERROR_OUT_OF_MEMORY), "NF_ERROR_OUT_OF_MEMORY");
    assert_non_null(nf_status_name((nf_status)99));
    assert_string_equal(nf_backend_name(NF_BACKEND_OPENCL), "opencl");
    assert_string_equal(nf_backend_name((nf_backend)99), "unknown");
    char version[32];
    snprintf(version, sizeof version, "%d.%d.%d", NF_VERSION_MAJOR, NF_VERSION_MINOR,
             NF_VERSION_PATCH);
    assert_string_equal(nf_version(), version);
}

void add_errors_tests(void)
{
    for (size_t i = 0; i < COUNT(bad_chains); i++)
        add_row_test(NULL, bad_chains[i].c.name, check_bad_chain, &bad_chains[i], QUICK);
    ADD_CASE_TEST(malformed_tensor_is_refused_in_any_role, &valid, QUICK);
    ADD_CASE_TEST(malformed_tensor_is_refused_in_any_role, &valid_backward, QUICK);
    ADD_TEST(malformed_call_is_refused, QUICK);
    ADD_TEST(one_step_beyond_the_limit_is_refused, QUICK);
    if (target.device.backend == NF_BACKEND_OPENCL)
        ADD_TEST(view_beyond_its_device_buffer_is_refused, QUICK);
    ADD_TEST(statuses_and_back_ends_have_names, QUICK);
}
