/* Allocation, imports and transfers. */
#include "api/counting.h"
#include "harness/trial.h"

static void alloc_like_is_dense_in_the_same_order(void)
{
    nf_tensor tensor = counting_tensor(), view, like;
    assert_ok(nf_tensor_slice(&tensor, 2, 0, 3, &view));
    assert_ok(nf_tensor_permute(&view, (int[]){0, 2, 1}, &view));
    assert_ok(nf_tensor_alloc_like(target.context, NF_F16, &view, &like));
    assert_memory_equal(like.shape, LIST(2, 3, 3), 3 * sizeof(int64_t));
    assert_memory_equal(like.strides, LIST(9, 1, 3), 3 * sizeof(int64_t));
    assert_int_equal(nf_tensor_bytes(&like), 36);
    assert_ok(nf_tensor_free(target.context, &like));
    assert_ok(nf_tensor_free(target.context, &tensor));
}

static void only_the_owner_frees_and_only_once(void)
{
    nf_tensor tensor = counting_tensor(), view, copy = tensor;
    assert_ok(nf_tensor_slice(&tensor, 0, 1, 1, &view));
    assert_ok(nf_tensor_free(target.context, &view));
    assert_ok(nf_tensor_reshape(&tensor, 1, LIST(24), &tensor));
    assert_ok(nf_tensor_slice(&tensor, 0, 22, 2, &tensor));
    assert_holds(&tensor, 22, 23);

    nf_context *other;
    assert_ok(nf_context_create(&target.options, &other));
    assert_ok(nf_tensor_alloc(other, NF_F32, 0, NULL, &view)); /* destroy frees it */
    expect_invalid(nf_tensor_free(other, &tensor), "another context");
    nf_context_destroy(other);

    assert_ok(nf_tensor_free(target.context, &tensor));
    assert_memory_equal(&tensor, &(nf_tensor){0}, sizeof tensor);
    assert_ok(nf_tensor_free(target.context, &tensor));
    expect_invalid(nf_tensor_free(target.context, &copy), "already freed");
    expect_invalid(nf_run(target.stream, &tensor, NULL, 0, &tensor), "was freed");
}

static void import_aliases_on_the_cpu_and_copies_elsewhere(void)
{
    float host[] = {-1, 2, -3, 4};
    nf_tensor tensor;
    assert_ok(nf_tensor_import(target.stream, host, NF_F32, 2, LIST(2, 2), &tensor));
    assert_ok(nf_run(target.stream, &tensor, (nf_step[]){nf_neg()}, 1, &tensor));
    assert_holds(&tensor, 1, -2, 3, -4);
    assert_ok(nf_tensor_free(target.context, &tensor));
    require(host[0] == (target.device.backend == NF_BACKEND_CPU ? 1 : -1));
}

static void import_takes_an_array_at_an_odd_address(void)
{
    const uint16_t values[] = {0x3f80, 0x4000, 0xc040}, negated[] = {0xbf80, 0xc000, 0x4040};
    _Alignas(4) char bytes[1 + sizeof values];
    memcpy(bytes + 1, values, sizeof values);
    nf_tensor tensor;
    assert_ok(nf_tensor_import(target.stream, bytes + 1, NF_BF16, 1, LIST(3), &tensor));
    assert_ok(nf_run(target.stream, &tensor, (nf_step[]){nf_neg()}, 1, &tensor));
    assert_ok(nf_download(target.stream, &tensor, bytes + 1, sizeof values));
    assert_memory_equal(bytes + 1, negated, sizeof values);
    assert_ok(nf_tensor_free(target.context, &tensor));
}

static void import_of_read_only_memory_may_be_written(void)
{
    static const float constants[] = {-1, 2, -3, 4};
    void *host = (void *)constants;
    nf_tensor tensor;
    assert_ok(nf_tensor_import(target.stream, host, NF_F32, 1, LIST(4), &tensor));
    assert_ok(nf_run(target.stream, &tensor, (nf_step[]){nf_neg()}, 1, &tensor));
    assert_holds(&tensor, 1, -2, 3, -4);
    expect_invalid(nf_download(target.stream, &tensor, host, sizeof constants), "not writable");
    assert_ok(nf_upload(target.stream, &tensor, host, sizeof constants));
    assert_holds(&tensor, -1, 2, -3, 4);
    const void *unmapped = (const void *)sizeof(float); /* NOLINT(performance-no-int-to-ptr) */
    expect_invalid(nf_upload(target.stream, &tensor, unmapped, sizeof constants), "not readable");
    assert_ok(nf_tensor_free(target.context, &tensor));
}

static void read_only_import_aliases_constants_on_the_cpu(void)
{
    static const float constants[] = {-1, 2, -3, 4};
    _Alignas(4) char odd[1 + sizeof constants];
    memcpy(odd + 1, constants, sizeof constants);
    const void *const arrays[] = {constants, odd + 1};
    for (size_t i = 0; i < COUNT(arrays); i++) {
        nf_tensor tensor, y;
        assert_ok(
            nf_tensor_import_read_only(target.stream, arrays[i], NF_F32, 1, LIST(4), &tensor));
        require((tensor.data == arrays[i]) == (i == 0 && target.device.backend == NF_BACKEND_CPU));
        require(tensor.flags == NF_READ_ONLY);
        assert_ok(nf_tensor_alloc_like(target.context, NF_F32, &tensor, &y));
        assert_ok(nf_run(target.stream, &tensor, (nf_step[]){nf_mul(&tensor)}, 1, &y));
        assert_holds(&y, 1, 4, 9, 16);
        assert_ok(nf_tensor_free(target.context, &y));
        assert_ok(nf_tensor_free(target.context, &tensor));
    }
    const void *unmapped = (const void *)sizeof(float); /* NOLINT(performance-no-int-to-ptr) */
    nf_tensor tensor;
    expect_invalid(nf_tensor_import_read_only(target.stream, unmapped, NF_F32, 0, NULL, &tensor),
                   "not readable");
}

static void nothing_writes_a_read_only_tensor_or_its_views(void)
{
    static const float constants[] = {-1, 2, -3, 4};
    nf_stream *stream = target.stream;
    nf_tensor tensor, flipped, x, y;
    assert_ok(nf_tensor_import_read_only(stream, constants, NF_F32, 1, LIST(4), &tensor));
    assert_ok(nf_tensor_flip(&tensor, 0, &flipped));
    assert_ok(nf_tensor_alloc_like(target.context, NF_F32, &tensor, &x));
    assert_ok(nf_tensor_alloc_like(target.context, NF_F32, &tensor, &y));

    const nf_tensor *const outputs[] = {&tensor, &flipped};
    for (size_t i = 0; i < COUNT(outputs); i++) {
        const nf_tensor *output = outputs[i];
        expect_invalid(nf_run(stream, &x, NULL, 0, output), "y is read-only");
        expect_invalid(nf_run(stream, &x, (nf_step[]){nf_store(output)}, 1, &y), "is read-only");
        const nf_gradient dx = nf_grad(&x, output);
        expect_invalid(nf_backward(stream, &x, NULL, 0, &y, &dx, 1), "is read-only");
        expect_invalid(nf_upload(stream, output, (float[4]){0}, sizeof constants), "is read-only");
        expect_invalid(nf_tensor_fill(stream, output, 0), "tensor is read-only");
    }
    assert_holds(&flipped, 4, -3, 2, -1);
    flipped.flags = 2;
    expect_invalid(nf_run(stream, &flipped, NULL, 0, &y), "flags");
    assert_ok(nf_tensor_free(target.context, &x));
    assert_ok(nf_tensor_free(target.context, &y));
    assert_ok(nf_tensor_free(target.context, &tensor));
}

static void a_transfer_never_changes_its_source(void)
{
    if (target.device.backend != NF_BACKEND_CPU)
        end_skipped("only on the CPU can a tensor overlap the host's array");
    const float before[] = {0, 1, 2, 3, 4, 5, 6, 7};
    float host[COUNT(before)];
    memcpy(host, before, sizeof host);
    nf_tensor tensor, view;
    assert_ok(nf_tensor_import(target.stream, host, NF_F32, 2, LIST(2, 4), &tensor));
    assert_ok(nf_upload(target.stream, &tensor, host, sizeof host));
    assert_ok(nf_tensor_permute(&tensor, (const int[]){1, 0}, &view));
    expect_invalid(nf_upload(target.stream, &view, host, sizeof host), "overlaps");
    expect_invalid(nf_download(target.stream, &view, host, sizeof host), "overlaps");
    assert_ok(nf_tensor_slice(&tensor, 0, 1, 1, &view));
    expect_invalid(nf_upload(target.stream, &view, host + 1, 4 * sizeof *host), "overlaps");
    assert_memory_equal(host, before, sizeof host);

    /* An array in the gap of a view shares no byte with it. */
    assert_ok(nf_tensor_slice(&tensor, 1, 0, 1, &view));
    assert_ok(nf_download(target.stream, &view, host + 2, 2 * sizeof *host));
    assert_holds(&tensor, 0, 1, 0, 4, 4, 5, 6, 7);
    assert_ok(nf_tensor_free(target.context, &tensor));
}

static void wrapped_memory_takes_the_given_strides(void)
{
    nf_tensor tensor = counting_tensor(), wrapped;
    assert_ok(nf_tensor_wrap(tensor.memory, tensor.device, tensor.data, NF_F32, 2, LIST(2, 2),
                             LIST(1, 5), &wrapped));
    assert_holds(&wrapped, 0, 5, 1, 6);
    assert_ok(nf_tensor_free(target.context, &wrapped));
    assert_ok(nf_tensor_free(target.context, &tensor));
}

static void check_transfers(const test_case *c)
{
    trial *t = trial_open(c);
    size_t bytes = nf_tensor_bytes(&t->x->view);
    void *host = ref_alloc((int64_t)bytes, 1);
    assert_ok(nf_download(t->stream, &t->x->view, host, bytes));
    assert_ok(nf_upload(t->stream, &t->y->view, host, bytes));
    if (trial_check(t) && memcmp(host, t->y->result, bytes) != 0)
        trial_report(t, "the host array is not row-major");
    free(host);
    trial_close(t);
}

static void transfers_follow_strides_and_leave_the_gaps(void)
{
    static const tensor_spec views[] = {
        {ROW_MAJOR, .layout.shift = 1},
        {CHANNELS_LAST},
        {ROW_MAJOR, .layout.gap = {0, 1, 2}},
        {TRANSPOSED, .layout.spacing = 3, .layout.reversed = AXIS(1)},
        {ROW_MAJOR, .layout.reversed = EVERY_AXIS},
    };
    for (size_t i = 0; i < COUNT(views); i++) {
        test_case c = {
            .x = views[i], .y = views[(i + 1) % COUNT(views)], .dtype = all_dtypes[i % 3]};
        c.x.shape = (ref_shape)SIZES(3, 5, 7);
        check_transfers(&c);
    }
    check_transfers(&(test_case){.x = {SHAPE(4, 3), .layout.repeated = AXIS(0)}});
    check_transfers(&(test_case){.x = {SHAPE(4, 0)}});
    check_transfers(&(test_case){.dtype = NF_F16});
}

/* Among the elements are integers that f32 can't hold, and 8-bit infinities and NaNs. */
static void transfers_of_views_keep_every_bit_of_the_other_dtypes(void)
{
    static const nf_dtype dtypes[] = {NF_I32, NF_I64, NF_BOOL, NF_I8, NF_F8_E4M3, NF_F8_E5M2};
    uint8_t sent[256], stored[sizeof sent], received[sizeof sent];
    for (size_t i = 0; i < sizeof sent; i++)
        sent[i] = (uint8_t)i;
    for (size_t i = 0; i < COUNT(dtypes); i++) {
        const size_t size = nf_dtype_size(dtypes[i]);
        nf_tensor tensor, flipped;
        assert_ok(nf_tensor_alloc(target.context, dtypes[i], 1, LIST(sizeof sent / size), &tensor));
        assert_ok(nf_tensor_flip(&tensor, 0, &flipped));
        assert_ok(nf_upload(target.stream, &flipped, sent, sizeof sent));
        assert_ok(nf_download(target.stream, &tensor, stored, sizeof sent));
        for (size_t at = 0; at < sizeof sent; at += size)
            assert_memory_equal(stored + at, sent + sizeof sent - size - at, size);
        assert_ok(nf_download(target.stream, &flipped, received, sizeof sent));
        assert_memory_equal(received, sent, sizeof sent);
        assert_ok(nf_tensor_free(target.context, &tensor));
    }
}

static void bad_allocations_and_transfers_are_refused(void)
{
    nf_context *context = target.context;
    nf_tensor tensor = counting_tensor(), kept = tensor;
    float host[25] = {0};
    const int64_t huge = INT64_C(1) << 32;
    expect_invalid(nf_upload(target.stream, &tensor, host, sizeof host), "bytes");
    expect_invalid(nf_download(target.stream, &tensor, host, 4), "bytes");
    expect_invalid(nf_upload(target.stream, &tensor, NULL, 96), "NULL");
    expect_invalid(nf_tensor_alloc(NULL, NF_F32, 1, LIST(1), &tensor), "context");
    expect_invalid(nf_tensor_alloc(context, 0, 1, LIST(1), &tensor), "dtype");
    expect_invalid(nf_tensor_alloc(context, NF_F32, 1, LIST(-1), &tensor), "negative");
    expect_invalid(nf_tensor_alloc(context, NF_F32, 1, NULL, &tensor), "NULL");
    expect_invalid(nf_tensor_alloc(context, NF_F32, 2, LIST(huge, huge), &tensor), "overflow");
    expect_invalid(nf_tensor_wrap(0, 0, host, NF_F32, 1, LIST(1), NULL, &tensor), "memory");
    expect_invalid(nf_tensor_import(target.stream, NULL, NF_F32, 1, LIST(1), &tensor), "NULL");
    assert_memory_equal(&tensor, &kept, sizeof tensor);
    assert_int_equal(nf_tensor_bytes(&(nf_tensor){0}), 0);
    assert_int_equal(nf_dtype_size(0), 0);
    assert_ok(nf_tensor_free(context, &tensor));
}

/* Not in the quick subset, since sanitizers end the program at such a request. */
static void allocation_beyond_any_memory_is_an_error(void)
{
    nf_tensor tensor;
    assert_int_equal(nf_tensor_alloc(target.context, NF_F32, 1, LIST(INT64_C(1) << 56), &tensor),
                     NF_ERROR_OUT_OF_MEMORY);
    check_case(&cases[0]);
}

void add_tensors_tests(void)
{
    ADD_TEST(alloc_like_is_dense_in_the_same_order, QUICK);
    ADD_TEST(only_the_owner_frees_and_only_once, QUICK);
    ADD_TEST(import_aliases_on_the_cpu_and_copies_elsewhere, QUICK);
    ADD_TEST(import_takes_an_array_at_an_odd_address, QUICK);
    ADD_TEST(import_of_read_only_memory_may_be_written, QUICK);
    ADD_TEST(read_only_import_aliases_constants_on_the_cpu, QUICK);
    ADD_TEST(nothing_writes_a_read_only_tensor_or_its_views, QUICK);
    ADD_TEST(a_transfer_never_changes_its_source, QUICK);
    ADD_TEST(wrapped_memory_takes_the_given_strides, QUICK);
    ADD_TEST(transfers_follow_strides_and_leave_the_gaps, QUICK);
    ADD_TEST(transfers_of_views_keep_every_bit_of_the_other_dtypes, QUICK);
    ADD_TEST(bad_allocations_and_transfers_are_refused, QUICK);
    ADD_TEST(allocation_beyond_any_memory_is_an_error, FULL_RUN);
}
