/* Bad input to a product gets a message that names the cause, and nothing is written. */
#include "harness/trial.h"

#define IMAGE SIZES(2, 6, 4, 5)
#define TAPS SIZES(6, 4, 3, 3)

/* clang-format off */
static const struct bad_product {
    const char *name, *cause;
    ref_op op;
    ref_shape x, weight, bias;
    nf_conv_options options;
} bad_products[] = {
    {"linear_of_a_scalar", "rank", REF_LINEAR, .weight = SIZES(3, 1)},
    {"weight_of_another_width", "(out, 5)", REF_LINEAR, SIZES(2, 5), .weight = SIZES(5, 3)},
    {"weight_that_is_a_vector", "weight has shape (5)", REF_LINEAR, SIZES(2, 5), .weight = SIZES(5)},
    {"bias_of_the_inputs", "bias", REF_LINEAR, SIZES(2, 5), SIZES(3, 5), .bias = SIZES(5)},
    {"bias_that_is_a_matrix", "bias", REF_LINEAR, SIZES(2, 5), SIZES(3, 5), .bias = SIZES(1, 3)},
    {"convolution_of_a_matrix", "(N, C, H, W)", REF_CONV_TRANSPOSE2D, SIZES(6, 5), .weight = TAPS},
    {"weight_of_a_forward_convolution", "weight", REF_CONV_TRANSPOSE2D, IMAGE, .weight = SIZES(4, 6, 3, 3)},
    {"weight_without_taps", "weight's width", REF_CONV_TRANSPOSE2D, IMAGE, .weight = SIZES(6, 4, 3, 0)},
    {"image_without_rows", "value's height", REF_CONV_TRANSPOSE2D, SIZES(2, 6, 0, 5), .weight = TAPS},
    {"bias_of_one_group", "(8)", REF_CONV_TRANSPOSE2D, IMAGE, TAPS, SIZES(4), {.groups = 2}},
    {"groups_that_do_not_divide", "groups is 4", REF_CONV_TRANSPOSE2D, IMAGE, TAPS, .options.groups = 4},
    {"negative_groups", "groups", REF_CONV_TRANSPOSE2D, IMAGE, TAPS, .options.groups = -2},
    {"negative_stride", "stride is (1, -1)", REF_CONV_TRANSPOSE2D, IMAGE, TAPS, .options.stride = {0, -1}},
    {"negative_padding", "padding", REF_CONV_TRANSPOSE2D, IMAGE, TAPS, .options.padding = {-1}},
    {"negative_dilation", "dilation", REF_CONV_TRANSPOSE2D, IMAGE, TAPS, .options.dilation = {-2}},
    {"negative_output_padding", "output_padding", REF_CONV_TRANSPOSE2D, IMAGE, TAPS, .options.output_padding = {-1}},
    {"output_padding_of_a_whole_stride", "output_padding", REF_CONV_TRANSPOSE2D, IMAGE, TAPS,
     .options = {.stride = {2, 2}, .output_padding = {1, 2}}},
    {"padding_that_leaves_nothing", "height of 0", REF_CONV_TRANSPOSE2D, IMAGE, TAPS, .options.padding = {3}},
    {"result_that_overflows", "overflows", REF_CONV_TRANSPOSE2D, IMAGE, TAPS, .options.stride = {INT32_MAX, INT32_MAX}},
    {"options_of_a_wrong_size", "options->size", REF_CONV_TRANSPOSE2D, IMAGE, TAPS, .options.size = 3},
};
/* clang-format on */

/* Every tensor is a view of one value, since shapes are checked before memory. */
static nf_tensor repeated(const nf_tensor *value, const ref_shape *shape)
{
    nf_tensor view;
    assert_ok(nf_tensor_wrap(value->memory, value->device, value->data, NF_F32, shape->rank,
                             shape->size, (int64_t[NF_MAX_RANK]){0}, &view));
    return view;
}

static trial *open_linear(void)
{
    static const case_step steps[] = {WITH(STORE, FULL), LINEAR(4), {.step.op = REF_END}};
    static const test_case c = {.x = {SHAPE(4, 4)}, .steps = steps};
    return trial_open(&c);
}

static void close_untouched(trial *t)
{
    trial_check_untouched(t);
    trial_close(t);
}

static void check_bad_product(const void *row)
{
    const struct bad_product *bad = row;
    trial *t = open_linear();
    nf_tensor x = repeated(&t->x->view, &bad->x), weight = repeated(&t->x->view, &bad->weight);
    nf_tensor given_bias = repeated(&t->x->view, &bad->bias);
    const nf_tensor *bias = bad->bias.rank ? &given_bias : NULL;
    nf_conv_options options = bad->options;
    options.size = options.size ? options.size : sizeof options;
    nf_step step = bad->op == REF_LINEAR ? nf_linear(&weight, bias)
                                         : nf_conv_transpose2d(&weight, bias, &options);
    ref_shape shape;
    expect_invalid(nf_output_shape(&x, &step, 1, &shape.rank, shape.size), bad->cause);
    expect_invalid(nf_run(t->stream, &x, &step, 1, &t->y->view), bad->cause);
    close_untouched(t);
}

static void missing_weight_is_refused(void)
{
    trial *t = open_linear();
    t->steps[1] = nf_linear(NULL, NULL);
    expect_invalid(nf_run(RUN_ARGUMENTS(t)), "step 1 (linear): weight is NULL");
    t->steps[1] = nf_conv_transpose2d(NULL, NULL, NULL);
    expect_invalid(nf_run(RUN_ARGUMENTS(t)), "step 1 (conv_transpose2d): weight is NULL");
    close_untouched(t);
}

static void only_a_product_may_allow_tf32(void)
{
    trial *t = open_linear();
    t->steps[1] = nf_allow_tf32(nf_relu());
    expect_invalid(nf_run(RUN_ARGUMENTS(t)), "nf_allow_tf32");
    close_untouched(t);
}

static void no_output_may_be_the_weight(void)
{
    trial *t = open_linear();
    const nf_tensor *weight = &t->tensors[1][REF_OPERAND]->view;
    expect_invalid(nf_run(t->stream, &t->x->view, t->steps, t->count, weight), "overlaps");
    t->steps[0] = nf_store(weight);
    expect_invalid(nf_run(RUN_ARGUMENTS(t)), "overlaps");
    close_untouched(t);
}

static int64_t output_height(const nf_step *step)
{
    nf_tensor x = {.rank = 3, .shape = {6, 4, 5}};
    ref_shape shape;
    return nf_output_shape(&x, step, 1, &shape.rank, shape.size) == NF_OK ? shape.size[1] : -1;
}

static void options_are_read_when_the_step_is_made(void)
{
    const nf_tensor weight = {.rank = 4, .shape = {6, 4, 3, 3}};
    struct {
        nf_conv_options known;
        int64_t newer;
    } options = {{.size = sizeof options, .stride = {2}}, 0};
    nf_step step = nf_conv_transpose2d(&weight, NULL, &options.known);
    options.known.stride[0] = 3;
    assert_int_equal(output_height(&step), 9);

    options.newer = 1;
    step = nf_conv_transpose2d(&weight, NULL, &options.known);
    assert_int_equal(output_height(&step), -1);

    options.known.size = offsetof(nf_conv_options, padding);
    options.known.padding[0] = 1;
    step = nf_conv_transpose2d(&weight, NULL, &options.known);
    assert_int_equal(output_height(&step), 12);
}

void add_products_errors_tests(void)
{
    for (size_t i = 0; i < COUNT(bad_products); i++)
        add_row_test(NULL, bad_products[i].name, check_bad_product, &bad_products[i], QUICK);
    ADD_TEST(missing_weight_is_refused, QUICK);
    ADD_TEST(only_a_product_may_allow_tf32, QUICK);
    ADD_TEST(no_output_may_be_the_weight, QUICK);
    ADD_TEST(options_are_read_when_the_step_is_made, QUICK);
}
