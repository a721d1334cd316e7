/* Tensors beyond 2^31 elements, in bf16 and in place, which takes under 5 GB.
 *
 * Each is a small case whose x is repeated along an axis of size 1, on the device. Repeating leaves
 * the statistics as they were, so every repeat must come out as the small case does. */
#include "harness/trial.h"

/* The last of the 17 blocks lies beyond 2^31, and the statistics are wrong without it. */
static void raise_the_last_block(ref_array *x)
{
    int64_t count = ref_count(&x->shape);
    for (int64_t i = count - count / 17; i < count; i++)
        x->value[i] += 5;
}

static void end_with_a_row_of_ones(ref_array *x)
{
    for (int64_t i = 1; i <= 256; i++)
        x->value[ref_count(&x->shape) - i] = 1;
}

#define BLOCKS(...) SHAPE(17, __VA_ARGS__), .edit = raise_the_last_block

/* clang-format off */
static const struct large_case {
    int axis;
    int64_t repeats;
    int row_gap; /* elements after each row */
    test_case c;
} large_cases[] = {
    {0, (1 << 19) + 1, 0, {"rms_norm_of_many_rows", .x = {SHAPE(1, 16, 256), .edit = end_with_a_row_of_ones},
                           CHAIN(RMS_NORM(LAST))}},
    {0, 1, 1 << 30, {"rms_norm_of_rows_far_apart", .x = {SHAPE(1, 3, 256), .edit = end_with_a_row_of_ones},
                     CHAIN(RMS_NORM(LAST))}},
    {1, 1 << 15, 0, {"layer_norm_of_one_row", .x = {BLOCKS(1, 4099)},
                     CHAIN(OP(LAYER_NORM, OVER(AXIS(0) | AXIS(1) | AXIS(2)), EPS), SCALAR(MUL, 3))}},
    {1, 1 << 15, 0, {"mean_of_one_row", .x = {BLOCKS(1, 4099)}, .y = {.dtype = NF_F32},
                     CHAIN(OP(MEAN, OVER(AXIS(0) | AXIS(1) | AXIS(2)), KEEP))}},
    {1, 1 << 15, 0, {"pointwise_chain", .x = {BLOCKS(1, 4099)}, CHAIN(SCALAR(SUB, 1), OP(RELU))}},
    {2, 1 << 15, 0, {"batch_norm", .x = {BLOCKS(3, 1, 1368)}, CHAIN(OP(BATCH_NORM_TRAINING, EPS, AFFINE))}},
    {2, 1 << 15, 0, {"batch_norm_channels_last", .x = {BLOCKS(64, 1, 65), CHANNELS_LAST},
                     CHAIN(OP(BATCH_NORM_TRAINING, EPS, AFFINE))}},
    {2, 1 << 15, 0, {"group_norm_channels_last", .x = {BLOCKS(64, 1, 65), CHANNELS_LAST}, CHAIN(GROUP_NORM(16))}},
    {0, 1 << 15, 0, {"group_norm_of_many_samples", .x = {SHAPE(1, 64, 1040), CHANNELS_LAST}, CHAIN(GROUP_NORM(16))}},
};
/* clang-format on */

/* All cases share one allocation, since touching new memory takes longer than they do. The
 * context frees it. */
static const nf_tensor *memory_or_skip(void)
{
    static const int64_t elements = (INT64_C(1) << 31) / 11 * 12;
    static nf_tensor memory;
    if (target.device.memory_bytes < 3 * (uint64_t)elements)
        end_skipped("the device has less than 7 GB of memory");
    if (!memory.data) {
        nf_status status = nf_tensor_alloc(target.context, NF_BF16, 1, &elements, &memory);
        if (status == NF_ERROR_OUT_OF_MEMORY)
            end_skipped(nf_last_error());
        assert_ok(status);
    }
    return &memory;
}

static nf_tensor large_view(const struct large_case *large)
{
    const tensor_spec *x = &large->c.x;
    buffer big = {.spec = {.shape = x->shape, .dtype = NF_BF16, .layout = x->layout}};
    big.spec.shape.size[large->axis] = large->repeats;
    big.spec.layout.gap[x->shape.rank - 1] = large->row_gap;
    buffer_lay_out(&big, false);
    const nf_tensor *memory = memory_or_skip();
    require(big.bytes / 2 > (size_t)1 << 31 && big.bytes <= nf_tensor_bytes(memory));
    buffer_place(&big, memory, 0);
    return big.view;
}

static nf_tensor repeat(const struct large_case *large, nf_tensor small)
{
    small.shape[large->axis] = large->repeats;
    small.strides[large->axis] = 0;
    return small;
}

/* Copies some of the repeats into `output` in turn, and checks the trial. */
static void check_samples(const struct large_case *large, const nf_tensor *big, trial *t,
                          const buffer *output)
{
    enum { SAMPLES = 9 };
    for (int64_t i = 0; i < SAMPLES; i++) {
        nf_tensor sample;
        assert_ok(nf_tensor_slice(big, large->axis, (large->repeats - 1) * i / (SAMPLES - 1), 1,
                                  &sample));
        assert_ok(nf_run(t->stream, &sample, NULL, 0, &output->view));
        trial_check(t);
    }
}

static void check_large(const void *row)
{
    const struct large_case *large = row;
    nf_tensor big = large_view(large);
    test_case c = large->c;
    c.dtype = NF_BF16;
    trial *t = trial_open(&c);
    nf_tensor repeated = repeat(large, t->x->view);
    assert_ok(nf_run(t->stream, &repeated, NULL, 0, &big));

    bool reduces = REF_IS_REDUCTION(c.steps[0].step.op);
    assert_ok(nf_run(t->stream, &big, t->steps, t->count, reduces ? &t->y->view : &big));
    if (reduces)
        trial_check(t);
    else
        check_samples(large, &big, t, t->y);
    trial_close(t);
}

/* x stays a broadcast view, and dx is written over dy. Each repeat adds to the weight's gradient.
 */
static void check_large_backward(const void *row)
{
    const struct large_case *large = row;
    nf_tensor big = large_view(large);
    draft d;
    draft_begin(&d, &large->c);
    d.c.dtype = NF_BF16;
    d.c.backward = true;
    d.steps[0].operand.gradient.dtype = NF_F32;
    d.steps[0].bias.gradient.mode = GRADIENT_NONE;
    trial *t = trial_open(&d.c);
    nf_tensor x = repeat(large, t->x->view), dy = repeat(large, t->y->view);
    assert_ok(nf_run(t->stream, &dy, NULL, 0, &big));

    const buffer *weight = t->tensors[0][REF_OPERAND];
    const nf_tensor *sum = &weight->gradient->view;
    const nf_gradient gradients[] = {nf_grad(&x, &big), nf_grad(&weight->view, sum)};
    assert_ok(nf_backward(t->stream, &x, t->steps, t->count, &big, gradients, COUNT(gradients)));
    assert_ok(nf_run(t->stream, sum, (nf_step[]){nf_div_scalar((float)large->repeats)}, 1, sum));
    check_samples(large, &big, t, t->x->gradient);
    trial_close(t);
}

/* More pixels than one launch counts. The last samples are the second launch's. */
static void convolution_of_many_samples(void)
{
    if (!target.device.is_gpu)
        end_skipped("only a GPU's products are cut into launches");
    const test_case c = {.x = {SHAPE(1, 1, 15, 15)}, .dtype = NF_BF16, CHAIN(CONV(1, 2, 2))};
    const int64_t samples = (1 << 23) + 5;
    nf_tensor big = *memory_or_skip(), sample;
    assert_ok(nf_tensor_wrap(big.memory, big.device, big.data, NF_BF16, 4,
                             (int64_t[]){samples, 1, 16, 16}, NULL, &big));
    trial *t = trial_open(&c);
    nf_tensor repeated = t->x->view;
    repeated.shape[0] = samples;
    repeated.strides[0] = 0;
    assert_ok(nf_run(t->stream, &repeated, t->steps, t->count, &big));
    for (int64_t i = samples - 8; i < samples; i++) {
        assert_ok(nf_tensor_slice(&big, 0, i, 1, &sample));
        assert_ok(nf_run(t->stream, &sample, NULL, 0, &t->y->view));
        trial_check(t);
    }
    trial_close(t);
}

/* The tensor in the large memory, with the positions of axis 0 as far apart as they can be. */
static nf_tensor spread_out(const nf_tensor *tensor)
{
    nf_tensor far = *memory_or_skip();
    int64_t room = (int64_t)(nf_tensor_bytes(&far) / nf_dtype_size(tensor->dtype));
    assert_ok(nf_tensor_wrap(far.memory, far.device, far.data, tensor->dtype, tensor->rank,
                             tensor->shape, NULL, &far));
    far.strides[0] = (room - far.strides[0]) / (far.shape[0] - 1) / 64 * 64;
    return far;
}

static const test_case far_products[] = {
    {"linear", .x = {SHAPE(260, 328)}, CHAIN(LINEAR(264))},
    {"linear_of_few_rows", .x = {SHAPE(3, 328)}, CHAIN(LINEAR(264))},
    {"convolution", .x = {SHAPE(3, 32, 6, 30)}, CHAIN(CONV(64, 3, 3))},
};

/* x, the weight and y in turn. In f32 the memory spans 2^32 bytes, and in bf16 2^31 elements. */
static void products_reach_far_rows(const void *row)
{
    for (int turn = 0; turn < 6; turn++) {
        test_case c = *(const test_case *)row;
        c.dtype = all_dtypes[turn / 3];
        trial *t = trial_open(&c);
        buffer *b = turn % 3 == 0 ? t->x : turn % 3 == 1 ? t->tensors[0][REF_OPERAND] : t->y;
        nf_tensor near = b->view, far = spread_out(&near);
        assert_ok(nf_run(t->stream, &near, NULL, 0, &far));
        b->view = far;
        assert_ok(nf_run(RUN_ARGUMENTS(t)));
        b->view = near;
        assert_ok(nf_run(t->stream, &far, NULL, 0, &near));
        trial_check(t);
        trial_close(t);
    }
}

void add_large_tests(void)
{
    for (size_t i = 0; i < COUNT(large_cases); i++) {
        const test_case *c = &large_cases[i].c;
        add_row_test(NULL, c->name, check_large, &large_cases[i], LARGE);
        /* A broadcast axis within the groups would make backward copy x. */
        if (large_cases[i].axis == 0)
            add_row_test("backward", c->name, check_large_backward, &large_cases[i], LARGE);
    }
    for (size_t i = 0; i < COUNT(far_products); i++)
        add_row_test("products_reach_far_rows", far_products[i].name, products_reach_far_rows,
                     &far_products[i], LARGE);
    ADD_TEST(convolution_of_many_samples, LARGE);
}
