/* How a backward call becomes passes. The recorder checks each against its contract. */
#include "recorder.h"

enum { MAX_GRADIENTS = 2 * NF_MAX_STEPS + 1 };

static nf_status record_backward(const nf_tensor *x, const nf_step *steps, size_t count,
                                 const nf_tensor *dy, const nf_gradient *gradients, size_t wanted)
{
    recorder.runs = recorder.backward_runs = recorder.loads = 0;
    return nf_backward(recorder.stream, x, steps, count, dy, gradients, wanted);
}

static void channels_last_group_norm_is_one_pass_of_grouped_columns(void **state)
{
    (void)state;
    const nf_tensor x = channels_last(2, 32, 5, 7), dy = channels_last(2, 32, 5, 7);
    const nf_tensor weight = row_major(SIZES(32)), dweight = row_major(SIZES(32));
    const nf_step steps[] = {nf_group_norm(8, &weight, NULL, 1e-5f), nf_silu()};
    const nf_gradient gradients[] = {nf_grad(&x, &dy), nf_grad_accumulate(&weight, &dweight)};
    assert_int_equal(record_backward(&x, steps, 2, &dy, gradients, 2), NF_OK);

    const nf_backward_pass *pass = &recorder.backward;
    assert_int_equal(recorder.runs, 1);
    assert_int_equal(pass->forward.geometry, NF_GEOMETRY_COLUMNS);
    assert_int_equal(nf_summed_axes(&pass->forward, &pass->gradients[0].view),
                     1U << NF_K1 | 1U << NF_R0);
    assert_true(pass->gradients[0].accumulates && !pass->dx.accumulates);
}

static void gradient_that_the_back_end_declines_is_summed_by_a_forward_pass(void **state)
{
    (void)state;
    const nf_tensor x = row_major(SIZES(6, 32)), dy = row_major(SIZES(6, 32));
    const nf_tensor bias = row_major(SIZES(32)), dbias = row_major(SIZES(32));
    const nf_step step = nf_add(&bias);
    const nf_gradient gradient = nf_grad_accumulate(&bias, &dbias);
    recorder.unreducible = 1;
    assert_int_equal(record_backward(&x, &step, 1, &dy, &gradient, 1), NF_OK);

    assert_int_equal(recorder.runs, 2);
    assert_false(recorder.backward.gradients[0].accumulates);
    const nf_pass *sum = &recorder.passes[1];
    assert_int_equal(sum->statistic, NF_STAT_SUM);
    assert_int_equal(nf_pass_group_length(sum), 6);
    assert_int_equal(sum->y.offset, dbias.offset);
    assert_int_equal(sum->operands[0].offset, dbias.offset);
}

static void backward_stops_at_the_earliest_gradient(void **state)
{
    (void)state;
    const nf_tensor x = row_major(SIZES(6, 32)), dy = row_major(SIZES(6, 32));
    const nf_tensor weight = row_major(SIZES(32)), dweight = row_major(SIZES(32));
    const nf_step steps[] = {nf_softmax(nf_axis(0)), nf_rms_norm(nf_axis(1), &weight, 0)};
    const nf_gradient gradient = nf_grad(&weight, &dweight);
    assert_int_equal(record_backward(&x, steps, 2, &dy, &gradient, 1), NF_OK);
    assert_int_equal(recorder.backward_runs, 1);
    assert_false(nf_passes_statistic(&recorder.backward));
}

static void kernel_that_fails_to_load_stops_all_backward_passes(void **state)
{
    (void)state;
    const nf_tensor x = row_major(SIZES(6, 32)), dy = row_major(SIZES(6, 32));
    const nf_step steps[] = {nf_softmax(nf_axis(0)), nf_softmax(nf_axis(1))};
    const nf_gradient gradient = nf_grad(&x, &dy);
    recorder.failing_load = 3;
    assert_int_equal(record_backward(&x, steps, 2, &dy, &gradient, 1), NF_ERROR_DEVICE);
    assert_int_equal(recorder.runs, 0);
}

/* Gaps along random axes keep them from merging. */
static nf_tensor with_gaps(int rank, const int64_t *shape)
{
    int64_t padded[NF_MAX_RANK];
    for (int axis = 0; axis < rank; axis++)
        padded[axis] = shape[axis] + (draw(3) == 0);
    nf_tensor tensor = row_major(rank, padded);
    for (int axis = 0; axis < rank; axis++)
        tensor.shape[axis] = shape[axis];
    return tensor;
}

static nf_step random_step(const nf_tensor *operand, const nf_tensor *full, nf_axes axes)
{
    const nf_step steps[] = {
        nf_gelu(),
        nf_mul(operand),
        nf_modulate(operand, full),
        nf_store(full),
        nf_round(NF_F32),
        nf_softmax(axes),
        nf_layer_norm(axes, NULL, NULL, 0),
        nf_mean(axes, true),
        nf_amax(axes, true),
    };
    return steps[draw(COUNT(steps))];
}

static void random_chains_keep_to_the_contract(void **state)
{
    (void)state;
    for (int trial = 0; trial < 3000; trial++) {
        const int rank = 1 + draw(NF_MAX_RANK);
        int64_t shape[NF_MAX_RANK];
        for (int axis = 0; axis < rank; axis++)
            shape[axis] = 1 + draw(3);

        const nf_tensor x = with_gaps(rank, shape), dx = with_gaps(rank, shape);
        nf_gradient gradients[MAX_GRADIENTS] = {nf_grad(&x, &dx)};
        static nf_tensor tensors[NF_MAX_STEPS][4];
        nf_step steps[NF_MAX_STEPS];
        const int count = draw(trial % 10 ? 12 : NF_MAX_STEPS + 1);
        size_t wanted = 1;
        int value_rank = rank;
        int64_t value[NF_MAX_RANK];
        for (int i = 0; i < count; i++) {
            assert_int_equal(nf_output_shape(&x, steps, (size_t)i, &value_rank, value), NF_OK);
            int64_t some[NF_MAX_RANK];
            for (int axis = 0; axis < rank; axis++)
                some[axis] = draw(2) ? shape[axis] : 1;
            for (int j = 0; j < 4; j++)
                tensors[i][j] = with_gaps(rank, j % 2 ? value : some);

            const int first = draw(rank);
            steps[i] = random_step(&tensors[i][0], &tensors[i][1],
                                   nf_axis_range(first, first + draw(rank - first)));
            if (steps[i].tensors[0] == &tensors[i][1])
                gradients[wanted++] = nf_grad_given(&tensors[i][1], &tensors[i][3]);
            for (int j = 0; j < 2; j++) {
                if (steps[i].tensors[j] == &tensors[i][j] && draw(4))
                    gradients[wanted++] = nf_grad(&tensors[i][j], &tensors[i][2 + j]);
            }
        }
        assert_int_equal(nf_output_shape(&x, steps, (size_t)count, &value_rank, value), NF_OK);
        const nf_tensor dy = with_gaps(rank, value);
        recorder.unreducible = (unsigned)draw(8);
        assert_int_equal(record_backward(&x, steps, (size_t)count, &dy, gradients, wanted), NF_OK);
        assert_true(recorder.backward_runs > 0);
    }
}

int test_backward(void)
{
    const struct CMUnitTest tests[] = {
        RECORDED_TEST(channels_last_group_norm_is_one_pass_of_grouped_columns),
        RECORDED_TEST(gradient_that_the_back_end_declines_is_summed_by_a_forward_pass),
        RECORDED_TEST(backward_stops_at_the_earliest_gradient),
        RECORDED_TEST(kernel_that_fails_to_load_stops_all_backward_passes),
        RECORDED_TEST(random_chains_keep_to_the_contract),
    };
    return cmocka_run_group_tests_name("backward", tests, NULL, NULL);
}
