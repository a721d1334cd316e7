/* The special steps' bad arguments, and labels and positions out of range. */
#include "harness/table.h"

/* Arguments ------------------------------------------------------------------------------------ */

/* Each lasts for the test, and has no memory: these calls end at the shapes. */
#define T(...)                                                                                     \
    (&(nf_tensor){                                                                                 \
        .dtype = NF_F32, .rank = COUNT(((int64_t[]){__VA_ARGS__})), .shape = {__VA_ARGS__}})
#define NO_AXES (&(nf_tensor){.dtype = NF_F32})
#define WINDOWS(...) (&(nf_pool_options){.size = sizeof(nf_pool_options), __VA_ARGS__})
#define INVALID(x, step, cause) expect_invalid(shape_after(x, step), cause)
#define UNSUPPORTED(x, step, cause) expect_error(shape_after(x, step), NF_ERROR_UNSUPPORTED, cause)

enum { TOO_MANY = (1 << 24) + 2 };

static nf_status shape_after(const nf_tensor *x, nf_step step)
{
    ref_shape shape;
    return nf_output_shape(x, &step, 1, &shape.rank, shape.size);
}

/* clang-format off */
static void bad_masks_and_dropouts_are_refused(void)
{
    const nf_tensor *x = T(4, 6);
    INVALID(x, nf_masked_fill(NULL, 0), "step 0 (masked_fill): mask");
    INVALID(x, nf_masked_fill(T(4), 0), "mask has shape (4)");
    INVALID(x, nf_where(NULL, x), "(where): condition");
    INVALID(x, nf_where(x, NULL), "(where): other");
    INVALID(x, nf_where(x, T(5)), "other has shape (5)");
    INVALID(x, nf_where(x, nf_kept(2)), "no earlier step keeps");
    INVALID(x, nf_where_scalar(T(3, 6), 0), "condition has shape (3, 6)");
    INVALID(T(6), nf_causal_mask(0, 0, 0), "(..., queries, keys)");
    INVALID(x, nf_causal_mask(0, -1, 0), "window is -1");
    INVALID(x, nf_causal_mask(0, INT64_MAX, 0), "window is 9223372036854775807");
    INVALID(x, nf_causal_mask(INT64_MIN, 0, 0), "offset is -9223372036854775808");
    INVALID(x, nf_dropout(1.5f, NO_AXES), "(dropout): p is 1.5");
    INVALID(x, nf_dropout(NAN, NO_AXES), "it must be 0 to 1");
    INVALID(x, nf_dropout(0.5f, NULL), "seed");
    INVALID(x, nf_dropout(0.5f, T(2)), "it must have one element");
    INVALID(x, nf_dropout(0.5f, nf_kept(0)), "seed");
}

static void bad_rotations_are_refused(void)
{
    const nf_tensor *x = T(5, 3, 8), *table = T(5, 1, 4), *rows = T(9, 4);
    INVALID(x, nf_rope(table, table, NULL, 0), "(rope): pairing is 0");
    INVALID(NO_AXES, nf_rope(table, table, NULL, NF_HALVES), "no axes");
    INVALID(x, nf_rope(NULL, table, NULL, NF_HALVES), "cos");
    INVALID(x, nf_rope(table, NULL, NULL, NF_HALVES), "sin");
    INVALID(x, nf_rope(table, T(5, 1, 3), NULL, NF_HALVES), "that of cos");
    INVALID(x, nf_rope(T(8), T(8), NULL, NF_HALVES), "its last axis must be 1 to 4");
    INVALID(x, nf_rope(T(0), T(0), NULL, NF_HALVES), "its last axis must be 1 to 4");
    INVALID(x, nf_rope(NO_AXES, NO_AXES, NULL, NF_HALVES), "its last axis must be 1 to 4");
    INVALID(x, nf_rope(rows, rows, NULL, NF_HALVES), "does not broadcast to (5, 3)");
    INVALID(x, nf_rope(T(2, 5, 1, 4), T(2, 5, 1, 4), NULL, NF_HALVES), "does not broadcast");
    INVALID(x, nf_rope(table, table, T(5, 1), NF_HALVES), "(rows, half)");
    INVALID(x, nf_rope(rows, rows, T(5), NF_HALVES), "positions has shape (5)");
    UNSUPPORTED(x, nf_rope(T(TOO_MANY, 4), T(TOO_MANY, 4), T(3), NF_HALVES), "rows; the limit is 2^24");
    UNSUPPORTED(T(TOO_MANY), nf_rotate_half(NF_HALVES), "the limit is 2^24");
    INVALID(T(7), nf_rotate_half(NF_INTERLEAVED), "(rotate_half): the last axis has size 7; it must be even");
}

static void bad_extremes_are_refused(void)
{
    INVALID(T(4, 6), nf_argmax(2, false), "(argmax): axis");
    INVALID(T(4, 0), nf_argmin(1, false), "one axis of 1 to 2^24 values");
    UNSUPPORTED(T(TOO_MANY), nf_argmax(0, false), "one axis of 1 to 2^24 values");
    INVALID(T(4, 6), nf_max(1, true, T(4)), "indices has shape (4)");
    INVALID(T(4, 6), nf_min(1, false, nf_kept(0)), "indices");
}

static void bad_poolings_are_refused(void)
{
    const nf_tensor *x = T(2, 3, 8);
    INVALID(x, nf_max_pool(1, NULL), "(max_pool): options is NULL");
    INVALID(x, nf_max_pool(1, &(nf_pool_options){.kernel = {2}}), "wrong `size`");
    INVALID(x, nf_avg_pool(1, WINDOWS(.kernel = {2}, .reserved = 1)), "this version lacks");
    INVALID(x, nf_adaptive_avg_pool(1, NULL), "sizes is NULL");
    INVALID(x, nf_max_pool(4, WINDOWS(.kernel = {2})), "dimensions is 4");
    INVALID(x, nf_adaptive_max_pool(0, (int32_t[]){2}), "dimensions is 0");
    INVALID(T(8), nf_max_pool(2, WINDOWS(.kernel = {2, 2})), "its rank must be 2 to 4");
    INVALID(T(2, 2, 3, 8), nf_max_pool(1, WINDOWS(.kernel = {2})), "its rank must be 1 to 3");
    INVALID(x, nf_max_pool(1, WINDOWS(.kernel = {2}, .divisor = 2)), "only avg_pool");
    INVALID(x, nf_max_pool(1, WINDOWS(.kernel = {2}, .exclude_padding = 1)), "only avg_pool");
    INVALID(T(2, 0), nf_max_pool(1, WINDOWS(.kernel = {1})), "pooled axis 0 has size 0");
    UNSUPPORTED(T(1 << 30), nf_max_pool(1, WINDOWS(.kernel = {1})), "it must be 1 to 2^29");
    INVALID(x, nf_max_pool(2, WINDOWS(.kernel = {2})), "pooled axis 1 has kernel 0");
    INVALID(x, nf_max_pool(1, WINDOWS(.kernel = {2}, .stride = {-1})), "stride -1");
    INVALID(x, nf_max_pool(1, WINDOWS(.kernel = {2}, .dilation = {-1})), "dilation -1");
    INVALID(x, nf_avg_pool(1, WINDOWS(.kernel = {3}, .padding = {2})), "half of the kernel");
    const nf_step halve = nf_max_pool(1, WINDOWS(.kernel = {2}));
    nf_tensor *narrow = T(2);
    narrow->dtype = NF_BF16;
    INVALID(T(8), nf_save_stats(halve, NULL), "records");
    INVALID(T(8), nf_save_stats(halve, T(4, 4)), "the result's");
    INVALID(T(8), nf_use_stats(halve, T(4)), "but not nf_use_stats");
    INVALID(T(8), nf_save_stats(nf_avg_pool(1, WINDOWS(.kernel = {2})), T(4)), "it has no statistics records");
    INVALID(T(514), nf_save_stats(nf_max_pool(1, WINDOWS(.kernel = {257})), narrow), "it must be f32");
    INVALID(x, nf_avg_pool(1, WINDOWS(.kernel = {2}, .dilation = {2})), "an average takes none");
    UNSUPPORTED(x, nf_max_pool(1, WINDOWS(.kernel = {1}, .dilation = {1 << 16})), "over a limit");
    INVALID(x, nf_max_pool(1, WINDOWS(.kernel = {3}, .dilation = {4})), "must hold the dilated kernel");
    INVALID(x, nf_adaptive_avg_pool(1, (int32_t[]){-1}), "sizes[0] is -1");
    UNSUPPORTED(x, nf_adaptive_max_pool(1, (int32_t[]){1 << 30}), "the limit of their product");
}

static void bad_losses_are_refused(void)
{
    const nf_tensor *x = T(4, 6), *labels = T(4);
    const nf_step loss = nf_cross_entropy(1, labels, NULL, NF_MEAN, -100, 0);
    INVALID(x, nf_cross_entropy(1, labels, NULL, 0, -100, 0), "(cross_entropy): reduction is 0");
    INVALID(x, nf_cross_entropy(1, labels, NULL, NF_SUM, -100, 1.5f), "label_smoothing is 1.5");
    INVALID(x, nf_cross_entropy(2, labels, NULL, NF_SUM, -100, 0), "axis");
    INVALID(NO_AXES, nf_cross_entropy(0, NO_AXES, NULL, NF_SUM, -100, 0), "axis");
    INVALID(x, nf_cross_entropy(1, NULL, NULL, NF_SUM, -100, 0), "labels");
    INVALID(x, nf_cross_entropy(0, labels, NULL, NF_SUM, -100, 0), "labels has shape (4)");
    INVALID(x, nf_cross_entropy(1, labels, T(4), NF_SUM, -100, 0), "weight has shape (4)");
    UNSUPPORTED(T(4, TOO_MANY), loss, "classes; the limit is 2^24");
    INVALID(x, nf_save_stats(loss, T(6, 4)), "records has shape (6, 4)");
    INVALID(x, nf_use_stats(loss, T(4, 4)), "not nf_use_stats");
    INVALID(x, nf_compute_stats(loss), "or nf_compute_stats");
}

static void bad_quantizations_are_refused(void)
{
    const nf_tensor *x = T(4, 6), *scales = T(4, 1);
    INVALID(x, nf_quantize(NF_F16, scales), "(quantize): dtype is 2");
    INVALID(x, nf_quantize(NF_I8, NULL), "scale");
    INVALID(x, nf_quantize(NF_I8, T(2, 4, 6)), "scale has shape (2, 4, 6)");
    INVALID(x, nf_quantize_dynamic(NF_I8, 0, 1, NULL), "scales");
    INVALID(x, nf_quantize_dynamic(NF_I8, 0, 0, scales), "floor is 0");
    INVALID(x, nf_quantize_dynamic(NF_I8, 0, INFINITY, scales), "floor is inf");
    INVALID(NO_AXES, nf_quantize_dynamic(NF_I8, 0, 1, NO_AXES), "no axes");
    INVALID(x, nf_quantize_dynamic(NF_I8, 4, 1, scales), "group is 4");
    INVALID(x, nf_quantize_dynamic(NF_I8, -1, 1, scales), "group is -1");
    INVALID(x, nf_quantize_dynamic(NF_I8, 3, 1, scales), "one for each group");
    UNSUPPORTED(T(1, 1, 1, 1, 1, 1, 1, 4), nf_quantize_dynamic(NF_I8, 2, 1, x), "would have rank 9");
}
/* clang-format on */

/* Whole calls ---------------------------------------------------------------------------------- */

typedef struct refusal {
    test_case c;
    const char *cause;
    nf_status status; /* if not NF_ERROR_INVALID */
} refusal;

#define ROWS .x = {SHAPE(4, 8)}
#define NAMED_ROWS .x = {SHAPE(4, 8), .name = 'x'}
#define BACKWARD .backward = true

/* clang-format off */
static const refusal refusals[] = {
    {{"a_floating_mask", ROWS, CHAIN(MASKED_FILL(0, FULL, .dtype = NF_F32))}, .cause = "mask has dtype f32; it must be NF_BOOL"},
    {{"a_seed_of_32_bits", ROWS, CHAIN(DROPOUT(0.5f, .operand.dtype = NF_I32, .operand.limit = 9))}, .cause = "seed has dtype i32"},
    {{"floating_positions", ROWS, CHAIN(ROPE_AT(AXIS(0), .indices.dtype = NF_F32))}, .cause = "positions has dtype f32"},
    {{"tables_of_integers", ROWS, CHAIN(ROPE(AXIS(0), .operand.dtype = NF_I8))}, .cause = "cos has dtype i8"},
    {{"labels_of_8_bits", ROWS, CHAIN(LOSS(1, SUM, -100, .indices.dtype = NF_I8))}, .cause = "labels has dtype i8"},
    {{"floating_indices", ROWS, CHAIN(OP(MAX, OVER(LAST), .indices = {FULL, .dtype = NF_F32}))}, .cause = "indices has dtype f32"},
    {{"a_weight_of_integers", ROWS, CHAIN(RMS_NORM(LAST, .operand.dtype = NF_I32))}, .cause = "weight has dtype i32"},
    {{"scales_of_8_bits", ROWS, CHAIN(QUANTIZE_DYNAMIC(I8, 0, .operand.dtype = NF_F8_E4M3))}, .cause = "scales has dtype f8_e4m3"},
    {{"rounding_to_8_bits", ROWS, CHAIN(OP(ROUND, .step.dtype = NF_I8))}, .cause = "(round): dtype is 7"},
    {{"a_step_after_a_loss", ROWS, CHAIN(LOSS(1, SUM, -100), OP(NEG))}, .cause = "must be the chain's last step"},
    {{"a_step_after_quantizing", ROWS, CHAIN(QUANTIZE_DYNAMIC(I8, 0), OP(NEG))}, .cause = "must be the chain's last step"},
    {{"a_pooling_in_place", NAMED_ROWS, .y.name = 'x', CHAIN(POOL(MAX_POOL, 1, .kernel = {3}, .stride = {1}, .padding = {1}))},
     .cause = "reads neighbours"},
    {{"y_over_a_table", .x = {SHAPE(1, 2)}, CHAIN(ROPE(EVERY_AXIS, .operand.name = 'c'), OP(SUM, OVER(LAST), KEEP)), .y.name = 'c'},
     .cause = "must be disjoint"},
    {{"scales_over_x", NAMED_ROWS, CHAIN(QUANTIZE_DYNAMIC(I8, 1, .operand.name = 'x'))}, .cause = "must be disjoint"},
    {{"a_rotation_of_a_long_axis", .x = {SHAPE(1 << 21)}, CHAIN(OP(ROTATE_HALF))}, "rotat", NF_ERROR_UNSUPPORTED},
    {{"dy_of_integers", ROWS, BACKWARD, .y.dtype = NF_I32}, .cause = "dy has dtype i32"},
    {{"a_gradient_of_8_bits", .x = {SHAPE(4, 8), .gradient.dtype = NF_I8}, BACKWARD}, .cause = "x's gradient has dtype i8"},
    {{"a_gradient_through_argmax", ROWS, BACKWARD, CHAIN(OP(ARGMAX, OVER(LAST)))}, "(argmax): it has no backward", NF_ERROR_UNSUPPORTED},
    {{"a_gradient_through_quantizing", ROWS, BACKWARD, CHAIN(QUANTIZE_DYNAMIC(I8, 0))}, "it has no backward", NF_ERROR_UNSUPPORTED},
    {{"dx_over_x_after_a_norm", .x = {SHAPE(4, 8), .name = 'x', .gradient.name = 'x'}, BACKWARD, CHAIN(RMS_NORM(LAST), LOSS(1, SUM, -100))},
     .cause = "must be disjoint"},
};
/* clang-format on */

static void check_refusal(const void *row)
{
    const refusal *bad = row;
    trial *t = trial_open_unpredicted(&bad->c);
    expect_error(trial_call(t, NULL), bad->status ? bad->status : NF_ERROR_INVALID, bad->cause);
    trial_close_untouched(t);
}

static void y_must_have_the_quantized_dtype(void)
{
    const test_case c = {ROWS, CHAIN(QUANTIZE_DYNAMIC(I8, 0))};
    trial *t = trial_open_unpredicted(&c);
    t->y->view.dtype = NF_F8_E4M3;
    expect_invalid(trial_call(t, NULL), "y has dtype f8_e4m3; it must be NF_I8");
    t->y->view.dtype = NF_I8;
    trial_close_untouched(t);
}

static void constants_and_integers_have_no_gradient(void)
{
    const test_case c = {ROWS, BACKWARD, CHAIN(WITH(ADD, FULL, .dtype = NF_I32), ROPE(AXIS(0)))};
    trial *t = trial_open_unpredicted(&c);
    const nf_tensor *dx = &t->x->gradient->view;
    t->gradients[0] = nf_grad(&t->tensors[0][REF_OPERAND]->view, dx);
    expect_invalid(trial_call(t, NULL), "only a floating tensor has a gradient");
    t->gradients[0] = nf_grad(&t->tensors[1][REF_OPERAND]->view, dx);
    expect_invalid(trial_call(t, NULL), "cos, but that is a constant");
    trial_close_untouched(t);
}

static void a_chain_that_expands_past_a_limit_is_refused(void)
{
    for (int keeps = 0; keeps < 2; keeps++) {
        draft d;
        draft_begin(&d, &(test_case){ROWS, CHAIN(OP(ARGMAX, OVER(LAST)))});
        for (int i = 0; i < (keeps ? NF_MAX_KEPT - 1 : NF_MAX_STEPS - 1); i++)
            draft_prepend(&d, keeps ? (case_step)KEEP_AS(i) : (case_step)WITH(STORE, FULL));
        trial *t = trial_open_unpredicted(&d.c);
        expect_error(trial_call(t, NULL), NF_ERROR_UNSUPPORTED, "(argmax): it counts as several");
        trial_close_untouched(t);
    }
}

/* Indices out of range ------------------------------------------------------------------------- */

/* The CPU refuses the call. A device can't know, and must give the reference's NaN in that row. */
static void check_outlier(test_case c, const char *cause)
{
    for (int backward = 0; backward < 2; backward++) {
        c.backward = backward;
        if (target.device.backend != NF_BACKEND_CPU) {
            check_case(&c);
            continue;
        }
        trial *t = trial_open_unpredicted(&c);
        expect_invalid(trial_call(t, NULL), cause);
        trial_close_untouched(t);
    }
}

/* Both steps below choose among 37. 2^32 + 1 is in range if it is cut to 32 bits. */
static const double outliers[] = {37, -1, 0x1p24 + 1, -0x1p31, 0x1p32 + 1, -0x1p63};

#define ONE_OUTLIER(i)                                                                             \
    .indices.data = NUMBERS(3, outliers[i], 36),                                                   \
    .indices.dtype = (i) % 2 && (i) < 4 ? NF_I32 : NF_I64

static void a_label_out_of_range_is_an_error_or_nan(void)
{
    for (size_t i = 0; i < COUNT(outliers); i++) {
        const test_case c = {
            .x = {SHAPE(3, 37)},
            CHAIN(WITH(ADD, ALONG(LAST), NO_GRADIENT),
                  LOSS(1, NO_REDUCTION, -100, ONE_OUTLIER(i), .step.a = i % 3 ? 0 : 0.1f,
                       .operand.along = i % 2 ? EVERY_AXIS : 0))};
        check_outlier(c, "it must be 0 to 36, or ignore_index");
    }
}

static void a_position_out_of_range_is_an_error_or_nan(void)
{
    for (size_t i = 0; i < COUNT(outliers); i++) {
        const test_case c = {.x = {SHAPE(3, 2, 32)},
                             CHAIN(WITH(STORE, FULL), ROPE_AT(AXIS(0), ONE_OUTLIER(i),
                                                              .step.interleaved = i % 3 == 0))};
        check_outlier(c, "step 1 (rope): a position is");
    }
}

void add_steps_errors_tests(void)
{
    ADD_TEST(bad_masks_and_dropouts_are_refused, QUICK);
    ADD_TEST(bad_rotations_are_refused, QUICK);
    ADD_TEST(bad_extremes_are_refused, QUICK);
    ADD_TEST(bad_poolings_are_refused, QUICK);
    ADD_TEST(bad_losses_are_refused, QUICK);
    ADD_TEST(bad_quantizations_are_refused, QUICK);
    for (size_t i = 0; i < COUNT(refusals); i++)
        add_row_test("refused", refusals[i].c.name, check_refusal, &refusals[i], QUICK);
    ADD_TEST(y_must_have_the_quantized_dtype, QUICK);
    ADD_TEST(constants_and_integers_have_no_gradient, QUICK);
    ADD_TEST(a_chain_that_expands_past_a_limit_is_refused, QUICK);
    ADD_TEST(a_label_out_of_range_is_an_error_or_nan, QUICK);
    ADD_TEST(a_position_out_of_range_is_an_error_or_nan, QUICK);
}
