/* Bad gradients get a status and a message that names the cause, and nothing is written. */
#include "harness/trial.h"

#define IMAGE .x = {SHAPE(2, 6, 5)}, .backward = true

static const test_case valid = {
    IMAGE, CHAIN(WITH(MUL, FULL), WITH(STORE, FULL), TRAINING_NORM(SAVE_STATS))};

/* The trial's own gradients are valid, and one more is not. */
static void expect_refused(trial *t, nf_gradient bad, const char *cause)
{
    t->gradients[t->gradient_count] = bad;
    expect_invalid(nf_backward(RUN_ARGUMENTS(t), t->gradients, t->gradient_count + 1), cause);
}

static void malformed_call_is_refused(void)
{
    trial *t = trial_open_unpredicted(&valid);
    const nf_tensor *x = &t->x->view, *dy = &t->y->view;
    nf_tensor shorter = *dy;
    shorter.shape[2]--;
    nf_gradient *all = t->gradients;
    expect_invalid(nf_backward(NULL, x, t->steps, t->count, dy, all, 1), "stream");
    expect_invalid(nf_backward(t->stream, NULL, t->steps, t->count, dy, all, 1), "x is NULL");
    expect_invalid(nf_backward(t->stream, x, NULL, t->count, dy, all, 1), "steps");
    expect_invalid(nf_backward(t->stream, x, t->steps, t->count, NULL, all, 1), "dy is NULL");
    expect_invalid(nf_backward(t->stream, x, t->steps, t->count, &shorter, all, 1), "dy has shape");
    expect_invalid(nf_backward(RUN_ARGUMENTS(t), NULL, 1), "gradients");
    expect_invalid(nf_backward_with(BACKWARD_ARGUMENTS(t), &(nf_run_options){0}), "size");
    expect_invalid(nf_backward_scratch_size(BACKWARD_ARGUMENTS(t), NULL), "NULL");
    expect_invalid(nf_backward_explain(BACKWARD_ARGUMENTS(t), NULL, 10, NULL), "NULL");
    trial_close_untouched(t);
}

static void gradient_of_the_wrong_tensor_is_refused(void)
{
    trial *t = trial_open_unpredicted(&valid), *other = trial_open_unpredicted(&valid);
    const nf_tensor *spare = &other->x->view, *vector = &other->tensors[2][REF_BIAS]->view;
    nf_tensor copy_of_x = t->x->view, sums = other->tensors[2][REF_RECORDS]->view;
    sums.shape[1] = sums.strides[0] = 2;
    expect_refused(t, (nf_gradient){0}, "nf_grad");
    expect_refused(t, nf_grad(NULL, spare), "NULL");
    expect_refused(t, nf_grad(&copy_of_x, spare), "copy of the struct");
    expect_refused(t, nf_grad(&t->x->view, spare), "earlier one");
    expect_refused(t, nf_grad(&t->tensors[1][REF_OPERAND]->view, spare), "is an input");
    expect_refused(t, nf_grad_given(&t->tensors[0][REF_OPERAND]->view, spare), "takes only");
    expect_refused(t, nf_grad(&t->tensors[2][REF_RUNNING_MEAN]->view, vector),
                   "running statistics");
    expect_refused(t, nf_grad(&t->tensors[2][REF_RECORDS]->view, &sums), "nf_use_stats");
    trial_close_untouched(other);
    trial_close_untouched(t);
}

/* Puts `view` in place of the gradient's for one call. */
static void expect_view_refused(trial *t, buffer *gradient, nf_tensor view, const char *cause)
{
    nf_tensor intact = gradient->view;
    gradient->view = view;
    expect_invalid(trial_call(t, NULL), cause);
    gradient->view = intact;
}

static void gradient_of_another_shape_is_refused(void)
{
    trial *t = trial_open_unpredicted(&valid);
    for (int i = 0; i < t->buffer_count; i++) {
        buffer *b = t->buffers[i];
        nf_tensor shorter = b->view;
        shorter.shape[0]--;
        if (strncmp(b->label, "d_", 2) == 0)
            expect_view_refused(t, b, shorter, "shape");
    }
    trial_close_untouched(t);
}

static void unfit_sums_are_refused(void)
{
    test_case c = {IMAGE,
                   CHAIN(GROUP_NORM(3, USE_STATS, .records.gradient.mode = GRADIENT_WRITTEN))};
    trial *t = trial_open_unpredicted(&c);
    buffer *sums = t->tensors[0][REF_RECORDS]->gradient;
    nf_tensor halves = sums->view, single = sums->view, reversed = sums->view;
    halves.dtype = NF_F16;
    single.shape[2] = 1;
    reversed.offset += sizeof(float);
    reversed.strides[2] = -1;
    expect_view_refused(t, sums, halves, "f32");
    expect_view_refused(t, sums, single, "shape");
    expect_view_refused(t, sums, reversed, "contiguous");
    trial_close_untouched(t);
}

static void overlapping_gradient_is_refused(void)
{
    trial *t = trial_open_unpredicted(&valid);
    buffer *dx = t->x->gradient, *operand = t->tensors[0][REF_OPERAND];
    buffer *weight = t->tensors[2][REF_OPERAND], *bias = t->tensors[2][REF_BIAS];
    nf_tensor shifted = t->y->view, broadcast = dx->view;
    shifted.offset += sizeof(float) * shifted.strides[0];
    shifted.strides[0] *= -1;
    broadcast.strides[0] = 0;
    expect_view_refused(t, dx, t->x->view, "overlap");
    expect_view_refused(t, dx, operand->view, "overlap");
    expect_view_refused(t, dx, shifted, "overlap");
    expect_view_refused(t, dx, broadcast, "overlap");
    expect_view_refused(t, dx, operand->gradient->view, "overlap");
    expect_view_refused(t, operand->gradient, t->y->view, "overlap");
    expect_view_refused(t, weight->gradient, weight->view, "overlap");
    expect_view_refused(t, weight->gradient, bias->gradient->view, "overlap");
    trial_close_untouched(t);
}

static void dx_over_dy_across_a_change_of_shape_is_refused(void)
{
    test_case c = {IMAGE, .x.gradient.name = 'g', .y.gradient.name = 'g',
                   CHAIN(OP(MEAN, OVER(AXIS(0))), WITH(MUL, SHAPE(2, 1, 1)))};
    trial *t = trial_open_unpredicted(&c);
    expect_invalid(trial_call(t, NULL), "shape");
    trial_close_untouched(t);
}

static void input_that_a_store_overwrote_is_refused(void)
{
    trial *t = trial_open_unpredicted(&valid);
    t->tensors[1][REF_OPERAND]->view = t->tensors[0][REF_OPERAND]->view;
    expect_invalid(trial_call(t, NULL), "in-place");
    trial_close_untouched(t);
}

/* As when one is a slice, and the other wraps the slice's address. */
static void in_place_store_is_seen_through_another_base(void)
{
    trial *t = trial_open_unpredicted(&valid);
    nf_tensor *stored = &t->tensors[1][REF_OPERAND]->view;
    *stored = t->tensors[0][REF_OPERAND]->view;
    stored->data = (char *)stored->data - sizeof(float);
    stored->offset += sizeof(float);
    expect_invalid(trial_call(t, NULL), "in-place");
    trial_close_untouched(t);
}

static void steps_without_a_derivative_are_unsupported(void)
{
    const test_case chains[] = {
        {"conv_transpose2d", IMAGE, CHAIN(CONV(3, 2, 2), WITH(MUL, FULL))},
        {"compute_stats", IMAGE, CHAIN(OP(INSTANCE_NORM, COMPUTE_STATS))},
        {"merge_stats", .x = {SHAPE(3, 4)}, CHAIN(OP(MERGE_STATS)), .backward = true},
    };
    for (size_t i = 0; i < COUNT(chains); i++) {
        trial *t = trial_open_unpredicted(&chains[i]);
        expect_error(trial_call(t, NULL), NF_ERROR_UNSUPPORTED, chains[i].name);
        trial_close_untouched(t);
    }
}

static void asking_for_nothing_writes_nothing(void)
{
    trial *t = trial_open_unpredicted(&valid);
    assert_ok(nf_backward(RUN_ARGUMENTS(t), NULL, 0));
    assert_ok(nf_backward(RUN_ARGUMENTS(t), (nf_gradient[]){nf_grad(&t->x->view, NULL)}, 1));
    trial_close_untouched(t);
}

void add_backward_errors_tests(void)
{
    ADD_TEST(malformed_call_is_refused, QUICK);
    ADD_TEST(gradient_of_the_wrong_tensor_is_refused, QUICK);
    ADD_TEST(gradient_of_another_shape_is_refused, QUICK);
    ADD_TEST(unfit_sums_are_refused, QUICK);
    ADD_TEST(overlapping_gradient_is_refused, QUICK);
    ADD_TEST(dx_over_dy_across_a_change_of_shape_is_refused, QUICK);
    ADD_TEST(input_that_a_store_overwrote_is_refused, QUICK);
    if (target.device.backend != NF_BACKEND_OPENCL) /* whose `data` is no address */
        ADD_TEST(in_place_store_is_seen_through_another_base, QUICK);
    ADD_TEST(steps_without_a_derivative_are_unsupported, QUICK);
    ADD_TEST(asking_for_nothing_writes_nothing, QUICK);
}
