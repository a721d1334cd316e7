/* Outputs that share memory with inputs: what is allowed gives the right result, and the rest is
 * refused with nothing written. */
#include "harness/geometry.h"

#define X .name = 'x'
#define R FULL, .name = 'r'
#define S FULL, .name = 's'

/* clang-format off */
static const test_case allowed[] = {
    {"pointwise_in_place", .x = {SHAPE(3, 333), X}, .y = {X}, CHAIN(OP(SILU), WITH(MUL, FULL, X))},
    {"copy_onto_itself", .x = {SHAPE(3, 333), X}, .y = {X}},
    {"output_is_an_operand", .x = {SHAPE(3, 333)}, .y = {R}, CHAIN(LAYER_NORM(LAST), WITH(ADD, R))},
    {"operand_is_x_after_a_norm", .x = {SHAPE(3, 333), X}, .y = {X}, CHAIN(RMS_NORM(LAST), WITH(ADD, FULL, X))},
    {"read_after_a_store_sees_the_old_values", .x = {SHAPE(3, 333)}, CHAIN(WITH(STORE, R), WITH(ADD, R))},
    {"read_in_a_later_pass_sees_the_old_values", .x = {SHAPE(3, 333)},
     CHAIN(WITH(STORE, R), LAYER_NORM(LAST), OP(SOFTMAX, OVER(AXIS(0))), WITH(MUL, R))},
    {"store_to_x_leaves_later_reads_alone", .x = {SHAPE(3, 333), X},
     CHAIN(OP(TANH), WITH(STORE, FULL, X), RMS_NORM(LAST), WITH(SUB, FULL, X))},
    {"two_stores_cross_over", .x = {SHAPE(3, 333)},
     CHAIN(WITH(ADD, R), WITH(STORE, S), WITH(MUL, S), WITH(STORE, R))},
    {"several_passes_in_place", .x = {SHAPE(4, 6, 33), X}, .y = {X},
     CHAIN(GROUP_NORM(3), TRAINING_NORM(), OP(SOFTMAX, OVER(AXIS(1))), WITH(ADD, FULL, X))},
    {"residual_is_stored_before_a_reduction", .x = {SHAPE(3, 333)},
     CHAIN(WITH(ADD, R), WITH(STORE, R), OP(MEAN, OVER(LAST)))},
    {"in_place_on_a_view_that_does_not_collapse", .y = {X}, CHAIN(LAYER_NORM(AXIS(0) | AXIS(2) | AXIS(4))),
     .x = {SHAPE(2, 3, 2, 3, 2, 3), .layout.gap = {1, 1, 1, 1, 1, 1}, X}},
};
/* clang-format on */

static void check_allowed(const void *row)
{
    test_case c = *(const test_case *)row;
    check_case(&c);
    c.dtype = NF_BF16;
    check_case(&c);
}

static void residual_is_added_once_in_place(const void *geometry)
{
    lengths each = kernel_lengths(geometry, NF_BF16);
    for (int i = 0; i < each.count; i++) {
        draft d;
        draft_geometry(&d, geometry, each.at[i], NF_BF16);
        d.c.x.name = d.c.y.name = 'x';
        draft_prepend(&d, (case_step)WITH(STORE, R));
        draft_prepend(&d, (case_step)WITH(ADD, R));
        check_case(&d.c);
    }
}

static void store_then_add_reads_the_old_values(const void *geometry)
{
    lengths both = short_and_long(geometry, NF_F32);
    for (int i = 0; i < both.count; i++) {
        draft d;
        draft_geometry(&d, geometry, both.at[i], NF_F32);
        draft_prepend(&d, (case_step)WITH(STORE, R));
        draft_add(&d, (case_step)WITH(ADD, R));
        check_case(&d.c);
    }
}

static nf_tensor slice(const nf_tensor *tensor, int axis, int64_t start, int64_t length)
{
    nf_tensor view;
    assert_ok(nf_tensor_slice(tensor, axis, start, length, &view));
    return view;
}

/* Makes the reference's gate the expected first half of x, beside an unchanged second half. */
static void gate_writes_one_half_while_reading_the_other(void)
{
    enum { ROWS = 5, HALF = 37 };
    test_case c = {.x = {SHAPE(ROWS, 2 * HALF), X}, .y = {X}};
    trial *t = trial_open(&c);
    ref_array gated = ref_copy(&t->x->before);
    ref_apply(&(ref_step){.op = REF_SILU, .gate = NF_FIRST_HALF, .gate_axis = 1},
              (ref_array *[REF_SLOTS]){0}, &gated);
    for (int i = 0; i < ROWS * HALF; i++) {
        t->y->want.value[i + i / HALF * HALF] = gated.value[i];
        t->y->want.bound[i + i / HALF * HALF] = gated.bound[i];
    }
    ref_free(&gated);

    nf_tensor a = slice(&t->x->view, 1, 0, HALF), b = slice(&t->x->view, 1, HALF, HALF);
    assert_ok(nf_run(t->stream, &a, (nf_step[]){nf_silu(), nf_mul(&b)}, 2, &a));
    trial_check(t);
    trial_close(t);
}

static void even_elements_can_be_copied_to_odd_ones(void)
{
    test_case c = {.x = {SHAPE(50, 2), X}, .y = {X}};
    trial *t = trial_open(&c);
    for (int i = 0; i < 100; i += 2)
        t->y->want.value[i + 1] = t->y->want.value[i];
    nf_tensor even = slice(&t->x->view, 1, 0, 1), odd = slice(&t->x->view, 1, 1, 1);
    assert_ok(nf_run(t->stream, &even, NULL, 0, &odd));
    trial_check(t);
    trial_close(t);
}

static void expect_overlap(const nf_tensor *x, nf_step step, const nf_tensor *y, int line)
{
    check_error(nf_run(target.stream, x, &step, 1, y), NF_ERROR_INVALID, "overlap", __FILE__, line);
}

static void other_overlaps_are_refused(void)
{
    test_case c = {.x = {SHAPE(9, 8)}};
    trial *t = trial_open(&c);
    nf_tensor x = slice(&t->x->view, 0, 0, 8), shifted = slice(&t->x->view, 0, 1, 8);
    nf_tensor y = slice(&t->y->view, 0, 0, 8), transposed, row_of_y = slice(&y, 0, 3, 1);
    nf_tensor narrower = x, repeated = y, folded = y, column = slice(&x, 1, 0, 1);
    nf_tensor half = slice(&x, 1, 0, 4), channels;
    assert_ok(nf_tensor_permute(&x, (int[]){1, 0}, &transposed));
    assert_ok(nf_tensor_reshape(&row_of_y, 1, (int64_t[]){8}, &channels));
    narrower.dtype = NF_F16;
    repeated.strides[0] = 0;
    folded.strides[0] = 4;

    expect_overlap(&x, nf_relu(), &shifted, __LINE__);
    expect_overlap(&x, nf_relu(), &transposed, __LINE__);
    expect_overlap(&x, nf_relu(), &narrower, __LINE__);
    expect_overlap(&x, nf_relu(), &repeated, __LINE__);
    expect_overlap(&x, nf_relu(), &folded, __LINE__);
    expect_overlap(&x, nf_add(&row_of_y), &y, __LINE__);
    expect_overlap(&x, nf_store(&shifted), &y, __LINE__);
    expect_overlap(&x, nf_store(&y), &y, __LINE__);
    expect_overlap(&x, nf_sum(nf_axis(1), true), &column, __LINE__);
    expect_overlap(&x, nf_swiglu(1), &half, __LINE__);
    expect_overlap(&x, nf_layer_norm(nf_axis(1), &channels, NULL, 0), &y, __LINE__);
    expect_overlap(&x, nf_batch_norm_training(&channels, &channels, NULL, NULL, 0.1f, 0), &x,
                   __LINE__);
    trial_check_untouched(t);
    trial_close(t);
}

void add_aliasing_tests(void)
{
    for (size_t i = 0; i < COUNT(allowed); i++)
        add_row_test(NULL, allowed[i].name, check_allowed, &allowed[i], QUICK);
    ADD_GEOMETRY_TEST(residual_is_added_once_in_place, NULL, FULL_RUN);
    ADD_GEOMETRY_TEST(store_then_add_reads_the_old_values, takes_any_statistic, FULL_RUN);
    ADD_TEST(gate_writes_one_half_while_reading_the_other, QUICK);
    ADD_TEST(even_elements_can_be_copied_to_odd_ones, QUICK);
    ADD_TEST(other_overlaps_are_refused, QUICK);
}
