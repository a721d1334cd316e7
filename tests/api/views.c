/* Views, and fills of them. */
#include "api/counting.h"

static void views_select_the_right_elements(void)
{
    nf_tensor tensor = counting_tensor(), view;
    assert_ok(nf_tensor_slice(&tensor, -1, 1, 2, &view));
    assert_holds(&view, 1, 2, 5, 6, 9, 10, 13, 14, 17, 18, 21, 22);
    assert_ok(nf_tensor_reshape(&view, 2, LIST(-1, 2), &view));
    assert_ok(nf_tensor_slice(&view, 0, 2, 3, &view));
    assert_ok(nf_tensor_permute(&view, (int[]){1, 0}, &view));
    assert_holds(&view, 9, 13, 17, 10, 14, 18);
    assert_int_equal(view.allocation, 0);

    assert_ok(nf_tensor_per_channel(&view, 4, &view));
    assert_memory_equal(view.shape, LIST(2, 3, 1, 1), 4 * sizeof(int64_t));
    assert_holds(&view, 9, 13, 17, 10, 14, 18);
    assert_ok(nf_tensor_reshape(&tensor, 1, LIST(24), &view));
    assert_ok(nf_tensor_per_channel(&view, 3, &view));
    assert_memory_equal(view.shape, LIST(1, 24, 1), 3 * sizeof(int64_t));
    assert_ok(nf_tensor_free(target.context, &tensor));
}

static void impossible_views_are_refused(void)
{
    nf_tensor tensor = counting_tensor(), permuted, view = {.rank = 7};
    assert_ok(nf_tensor_permute(&tensor, (int[]){2, 0, 1}, &permuted));
    expect_invalid(nf_tensor_slice(&tensor, 3, 0, 1, &view), "axis");
    expect_invalid(nf_tensor_slice(&tensor, 1, 2, 2, &view), "outside");
    expect_invalid(nf_tensor_slice(&tensor, 1, -1, 1, &view), "outside");
    expect_invalid(nf_tensor_slice(&tensor, 1, 1, INT64_MAX, &view), "outside");
    expect_invalid(nf_tensor_reshape(&tensor, 2, LIST(5, -1), &view), "shape");
    expect_invalid(nf_tensor_reshape(&tensor, 2, LIST(-1, -1), &view), "shape");
    expect_invalid(nf_tensor_reshape(&permuted, 1, LIST(24), &view), "copy");
    expect_invalid(nf_tensor_permute(&tensor, (int[]){0, 1, 1}, &view), "twice");
    expect_invalid(nf_tensor_per_channel(&tensor, 4, &view), "shape");
    expect_invalid(nf_tensor_slice(NULL, 0, 0, 0, &view), "NULL");
    assert_memory_equal(&view, &(nf_tensor){.rank = 7}, sizeof view);
    assert_ok(nf_tensor_free(target.context, &tensor));
}

static void select_drops_its_axis(void)
{
    nf_tensor tensor = counting_tensor(), view;
    assert_ok(nf_tensor_select(&tensor, -2, 1, &view));
    require(view.rank == 2 && view.allocation == 0);
    assert_memory_equal(view.shape, LIST(2, 4, 0), 3 * sizeof(int64_t));
    assert_holds(&view, 4, 5, 6, 7, 16, 17, 18, 19);
    assert_ok(nf_tensor_select(&view, 1, 3, &view));
    assert_holds(&view, 7, 19);
    assert_ok(nf_tensor_select(&view, 0, 1, &view));
    assert_int_equal(view.rank, 0);
    assert_holds(&view, 19);

    expect_invalid(nf_tensor_select(&view, 0, 0, &view), "axis");
    expect_invalid(nf_tensor_select(&tensor, 1, 3, &view), "index 3 is outside axis 1");
    expect_invalid(nf_tensor_select(&tensor, 1, -1, &view), "index -1 is outside axis 1");
    expect_invalid(nf_tensor_select(&tensor, 1, 0, NULL), "NULL");
    assert_holds(&view, 19);
    assert_ok(nf_tensor_free(target.context, &tensor));
}

static void flip_reverses_one_axis(void)
{
    nf_tensor tensor = counting_tensor(), part, view;
    assert_ok(nf_tensor_slice(&tensor, 2, 1, 2, &part));
    assert_ok(nf_tensor_flip(&part, 1, &view));
    assert_holds(&view, 9, 10, 5, 6, 1, 2, 21, 22, 17, 18, 13, 14);
    assert_ok(nf_tensor_flip(&view, -1, &view));
    assert_holds(&view, 10, 9, 6, 5, 2, 1, 22, 21, 18, 17, 14, 13);
    assert_ok(nf_tensor_flip(&view, 1, &view));
    assert_ok(nf_tensor_flip(&view, 2, &view));
    expect_invalid(nf_tensor_flip(&view, 3, &view), "axis");
    assert_memory_equal(&view, &part, sizeof view);

    assert_ok(nf_tensor_slice(&tensor, 0, 0, 0, &part));
    assert_ok(nf_tensor_flip(&part, 0, &view));
    assert_ok(nf_tensor_flip(&view, 1, &view));
    assert_memory_equal(&view, &part, sizeof view);
    assert_ok(nf_tensor_free(target.context, &tensor));
}

static void expand_repeats_axes_of_size_one(void)
{
    nf_tensor tensor = counting_tensor(), column, view;
    assert_ok(nf_tensor_select(&tensor, 0, 1, &column));
    assert_ok(nf_tensor_slice(&column, 1, 2, 1, &column));
    assert_ok(nf_tensor_expand(&column, 2, LIST(3, 0), &view));
    assert_int_equal(nf_tensor_bytes(&view), 0);
    assert_ok(nf_tensor_expand(&column, 3, LIST(2, -1, 2), &view));
    assert_memory_equal(view.shape, LIST(2, 3, 2), 3 * sizeof(int64_t));

    const int64_t huge = INT64_C(1) << 32;
    expect_invalid(nf_tensor_fill(target.stream, &view, 0), "overlaps itself");
    expect_invalid(nf_tensor_expand(&column, 2, LIST(6, 1), &view), "(3, 1) does not broadcast");
    expect_invalid(nf_tensor_expand(&column, 1, LIST(3), &view), "does not broadcast");
    expect_invalid(nf_tensor_expand(&column, 3, LIST(-1, 3, 1), &view), "negative");
    expect_invalid(nf_tensor_expand(&column, 3, LIST(huge, 3, huge), &view), "overflow");
    expect_invalid(nf_tensor_expand(&column, 2, NULL, &view), "NULL");
    expect_invalid(nf_tensor_expand(&column, NF_MAX_RANK + 1, LIST(1), &view), "rank");
    assert_holds(&view, 14, 14, 18, 18, 22, 22, 14, 14, 18, 18, 22, 22);
    assert_ok(nf_tensor_free(target.context, &tensor));
}

static void a_tensor_that_becomes_its_own_view_keeps_its_memory(void)
{
    nf_tensor tensor = counting_tensor(), copy = tensor;
    assert_ok(nf_tensor_select(&tensor, 1, 2, &tensor));
    assert_ok(nf_tensor_flip(&tensor, 0, &tensor));
    assert_ok(nf_tensor_expand(&tensor, 3, LIST(1, 2, 4), &tensor));
    assert_holds(&tensor, 20, 21, 22, 23, 8, 9, 10, 11);
    assert_ok(nf_tensor_free(target.context, &tensor));
    expect_invalid(nf_tensor_free(target.context, &copy), "already freed");
}

typedef struct filling {
    nf_dtype dtype;
    double value;
    uint64_t bits;
} filling;

/* Fills the middle of three columns, backwards. Set bits are NaN in the dtypes that have one. */
static void check_fill(const filling *row)
{
    enum { ROWS = 37, COLUMNS = 3 };
    const size_t size = nf_dtype_size(row->dtype), bytes = size * ROWS * COLUMNS;
    uint8_t want[sizeof row->bits * ROWS * COLUMNS], got[sizeof want];
    memset(want, 0xff, sizeof want);
    nf_tensor tensor, column;
    assert_ok(nf_tensor_alloc(target.context, row->dtype, 2, LIST(ROWS, COLUMNS), &tensor));
    assert_ok(nf_upload(target.stream, &tensor, want, bytes));
    assert_ok(nf_tensor_select(&tensor, 1, 1, &column));
    assert_ok(nf_tensor_flip(&column, 0, &column));

    assert_ok(nf_tensor_fill(target.stream, &column, row->value));
    assert_ok(nf_download(target.stream, &tensor, got, bytes));
    for (size_t i = 0; i < ROWS; i++)
        memcpy(want + (i * COLUMNS + 1) * size, &row->bits, size);
    if (memcmp(got, want, bytes) != 0)
        report_failure("a fill of dtype %d with %.17g is wrong", row->dtype, row->value);
    assert_ok(nf_tensor_free(target.context, &tensor));
}

static void fill_sets_the_elements_of_any_dtype_and_leaves_the_gaps(void)
{
    static const filling rows[] = {
        {NF_F32, 0.1, 0x3dcccccd},
        {NF_F32, -0.0, 0x80000000},
        {NF_F32, -INFINITY, 0xff800000},
        {NF_F16, -1.5, 0xbe00},
        {NF_BF16, 1.01171875, 0x3f82},
        {NF_I32, -100, (uint32_t)-100},
        {NF_I32, 8388610.5, 8388610},
        {NF_I32, INT32_MAX, INT32_MAX},
        {NF_I32, -123456789, (uint32_t)-123456789},
        {NF_I32, 1e10, INT32_MAX},
        {NF_I32, NAN, (uint32_t)INT32_MIN},
        {NF_I64, 7, 7},
        {NF_I64, -0x1p53 + 127, (uint64_t)(127 - (INT64_C(1) << 53))},
        {NF_I64, 0x1p63, INT64_MAX},
        {NF_BOOL, 0, 0},
        {NF_BOOL, 0.25, 1},
        {NF_I8, -2.5, 0xfe},
        {NF_I8, 1000, 127},
        {NF_F8_E4M3, 1000, 0x7e},
        {NF_F8_E5M2, -2, 0xc0},
    };
    for (size_t i = 0; i < COUNT(rows); i++)
        check_fill(&rows[i]);
}

static void fill_takes_any_shape_and_nan(void)
{
    nf_tensor tensor = counting_tensor(), view;
    assert_ok(nf_tensor_fill(target.stream, &tensor, 5));
    assert_ok(nf_tensor_slice(&tensor, 1, 1, 0, &view));
    assert_ok(nf_tensor_fill(target.stream, &view, 6));
    assert_ok(nf_tensor_reshape(&tensor, 1, LIST(24), &view));
    assert_ok(nf_tensor_select(&view, 0, 9, &view));
    assert_ok(nf_tensor_fill(target.stream, &view, NAN));
    expect_invalid(nf_tensor_fill(NULL, &tensor, 7), "stream");
    expect_invalid(nf_tensor_fill(target.stream, NULL, 7), "tensor is NULL");

    float got[24];
    assert_ok(nf_download(target.stream, &tensor, got, sizeof got));
    for (size_t i = 0; i < COUNT(got); i++)
        require(i == 9 ? isnan(got[i]) : got[i] == 5);
    assert_ok(nf_tensor_free(target.context, &tensor));
}

void add_views_tests(void)
{
    ADD_TEST(views_select_the_right_elements, QUICK);
    ADD_TEST(impossible_views_are_refused, QUICK);
    ADD_TEST(select_drops_its_axis, QUICK);
    ADD_TEST(flip_reverses_one_axis, QUICK);
    ADD_TEST(expand_repeats_axes_of_size_one, QUICK);
    ADD_TEST(a_tensor_that_becomes_its_own_view_keeps_its_memory, QUICK);
    ADD_TEST(fill_sets_the_elements_of_any_dtype_and_leaves_the_gaps, QUICK);
    ADD_TEST(fill_takes_any_shape_and_nan, QUICK);
}
