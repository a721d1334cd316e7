/* The overlap tests against a count of bytes, and what aliasing does to a plan. */
#include "core/tensor/overlap.h"
#include "recorder.h"

enum { ARENA_BYTES = 2048, TRIALS = 100000 };

static nf_tensor draw_small_view(const nf_tensor *arena)
{
    nf_tensor view = *arena;
    view.dtype = draw(2) ? NF_F32 : NF_BF16;
    view.offset += ARENA_BYTES / 2 + (uint64_t)(draw(24) * nf_element_bytes(view.dtype));
    view.rank = draw(5);
    for (int axis = 0; axis < view.rank; axis++) {
        view.shape[axis] = 1 + draw(4);
        view.strides[axis] = draw(33) - 16;
    }
    return view;
}

/* Marks the view's bytes in `used`, and tells whether one was marked already. */
static bool mark_bytes(const nf_tensor *view, const nf_tensor *arena, bool *used)
{
    const int64_t element = nf_element_bytes(view->dtype);
    bool repeats = false;
    for (int64_t i = 0; i < nf_elements(view); i++) {
        int64_t at = (int64_t)(view->offset - arena->offset);
        int64_t rest = i;
        for (int axis = 0; axis < view->rank; rest /= view->shape[axis++])
            at += rest % view->shape[axis] * view->strides[axis] * element;
        for (int64_t byte = at; byte < at + element; byte++) {
            repeats = repeats || used[byte];
            used[byte] = true;
        }
    }
    return repeats;
}

static nf_overlap overlap_of(const nf_tensor *a, const nf_tensor *b)
{
    nf_extent a_extent;
    nf_extent b_extent;
    assert_int_equal(nf_check_tensor(recorder.stream, a, &a_extent), NF_OK);
    assert_int_equal(nf_check_tensor(recorder.stream, b, &b_extent), NF_OK);
    return nf_find_overlap(a, &a_extent, b, &b_extent);
}

static void overlap_is_exact_for_any_strides(void **state)
{
    (void)state;
    const nf_tensor arena = row_major(SIZES(ARENA_BYTES / 4));
    for (int trial = 0; trial < TRIALS; trial++) {
        const nf_tensor a = draw_small_view(&arena);
        const nf_tensor b = draw_small_view(&arena);
        bool in_a[ARENA_BYTES] = {false};
        bool in_b[ARENA_BYTES] = {false};
        assert_int_equal(nf_check_writable(&a) != NF_OK, mark_bytes(&a, &arena, in_a));
        mark_bytes(&b, &arena, in_b);

        int shared = 0;
        for (int byte = 0; byte < ARENA_BYTES; byte++)
            shared |= in_a[byte] & in_b[byte];
        assert_int_equal(overlap_of(&a, &b), shared ? NF_OVERLAPPING : NF_DISJOINT);
    }
}

static void huge_interleaved_views_are_decided(void **state)
{
    (void)state;
    const nf_tensor rows = row_major(SIZES(INT64_C(12) << 24, 4096));
    nf_tensor fourth = rows;
    nf_tensor sixth = rows;
    fourth.shape[0] /= 4;
    fourth.strides[0] *= 4;
    sixth.shape[0] /= 6;
    sixth.strides[0] *= 6;
    sixth.offset += 4096 * sizeof(float);
    assert_int_equal(overlap_of(&fourth, &sixth), NF_DISJOINT);
    sixth.offset += sizeof(float); /* row 7 now ends in row 8 */
    assert_int_equal(overlap_of(&fourth, &sixth), NF_OVERLAPPING);
}

static void store_waits_only_for_a_later_read(void **state)
{
    (void)state;
    const nf_tensor x = row_major(SIZES(4, 64));
    const nf_tensor r = row_major(SIZES(4, 64));
    assert_int_equal(record(&x, (nf_step[]){nf_add(&r), nf_store(&r)}, 2, &x), NF_OK);
    assert_int_equal(recorder.runs, 1);

    assert_int_equal(record(&x, (nf_step[]){nf_store(&r), nf_add(&r)}, 2, &x), NF_OK);
    assert_int_equal(recorder.runs, 2);
    assert_ptr_not_equal(recorder.passes[0].operands[0].data, r.data);
    assert_ptr_equal(recorder.passes[1].x.data, recorder.passes[0].operands[0].data);
    assert_int_equal(recorder.passes[1].y.offset, r.offset);
}

int test_aliasing(void)
{
    const struct CMUnitTest tests[] = {
        RECORDED_TEST(overlap_is_exact_for_any_strides),
        RECORDED_TEST(huge_interleaved_views_are_decided),
        RECORDED_TEST(store_waits_only_for_a_later_read),
    };
    return cmocka_run_group_tests_name("aliasing", tests, NULL, NULL);
}
