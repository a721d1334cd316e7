/* What only the CPU's products have: their blocks, their long sums, and OpenBLAS. */
#include "harness/routes.h"

/* Added to the 1 in sequence, each of the other terms is rounded away. */
static void one_then_crumbs(ref_array *array)
{
    const int64_t count = ref_count(&array->shape), length = count / array->shape.size[0];
    for (int64_t i = 0; i < count; i++)
        array->value[i] = i % length == 0 ? 1 : 0x1.fp-25;
}

/* The same for the sums of whole blocks. */
static void one_then_dust(ref_array *array)
{
    one_then_crumbs(array);
    for (int64_t i = 0; i < ref_count(&array->shape); i++)
        array->value[i] *= array->value[i] == 1 ? 1 : 0x1p-7;
}

static void starts_with_infinity(ref_array *array)
{
    array->value[0] = INFINITY;
}

/* Denormal, and so lost by a dot product of bf16 that flushes. */
static void first_row_is_tiny(ref_array *array)
{
    for (int64_t i = 0; i < ref_count(&array->shape) / array->shape.size[0]; i++)
        array->value[i] = (double)(1 + i % 7) * 0x1p-130;
}

#define BF16_TO_F32 .dtype = NF_BF16, .y = {.dtype = NF_F32}
#define F32 .dtype = NF_F32
#define ONES .operand.data = NUMBERS(1)
#define BY_COLUMNS .operand.layout.order = "10"
#define UPSAMPLING .step.stride = {2, 2}, .step.padding = {1, 1}

/* clang-format off */
static const test_case quick_cases[] = {
    {"few_rows_by_a_transposed_weight", .x = {SHAPE(5, 43)}, .fence = FENCE_AFTER, CHAIN(LINEAR(37, BY_COLUMNS))},
    {"few_rows_past_a_fold", .x = {SHAPE(4, 8300), .edit = starts_with_infinity}, .fence = FENCE_AFTER, CHAIN(LINEAR(5))},
    {"packed_past_a_fold", .x = {SHAPE(17, 4200), .edit = starts_with_infinity}, F32, CHAIN(LINEAR(17))},
    {"pairs_with_a_last_block_of_one", .x = {SHAPE(15, 1026)}, BF16_TO_F32, .fence = FENCE_AFTER, CHAIN(LINEAR(70))},
    {"pairs_with_tiny_inputs", .x = {SHAPE(15, 64), .edit = first_row_is_tiny}, BF16_TO_F32, CHAIN(BARE_LINEAR(20, .operand.data = NUMBERS(1e12)))},
    {"pairs_with_tiny_weights", .x = {SHAPE(15, 64), .mean = 1e11, .spread = 1e10}, BF16_TO_F32, CHAIN(BARE_LINEAR(20, .operand.edit = first_row_is_tiny))},
    {"one_output", .x = {SHAPE(1100, 70)}, .fence = FENCE_AFTER, CHAIN(LINEAR(1), OP(RELU))},
    {"few_outputs_of_few_terms", .x = {SHAPE(150, 6)}, .fence = FENCE_AFTER, CHAIN(LINEAR(5), WITH(ADD, FULL))},
    {"few_outputs_past_a_fold", .x = {SHAPE(19, 1100), TRANSPOSED, .edit = starts_with_infinity}, CHAIN(LINEAR(3))},
    {"narrow_groups", .x = {SHAPE(2, 3 * 19, 5, 6)}, .fence = FENCE_AFTER,
     CHAIN(CONV(2 * 19, 4, 4, .step.groups = 19, UPSAMPLING), WITH(ADD, FULL))},
    {"narrow_groups_channels_last", .x = {SHAPE(2, 70, 5, 6), CHANNELS_LAST}, .fence = FENCE_BEFORE,
     CHAIN(CONV(140, 3, 3, .step.groups = 70), WITH(ADD, FULL))},
    {"taps_in_several_blocks", .x = {SHAPE(1, 3, 4, 5)}, F32, CHAIN(CONV(5, 5, 37, .operand.edit = starts_with_infinity))},
    {"taps_far_apart", .x = {SHAPE(1, 3, 4, 5)}, F32, CHAIN(CONV(5, 3, 4, .step.dilation = {20, 45}))},
};

static const test_case long_cases[] = {
    {"crumbs_in_packed_sums", .x = {SHAPE(17, 8192), .edit = one_then_crumbs}, F32, CHAIN(BARE_LINEAR(17, ONES))},
    {"crumbs_in_dot_products", .x = {SHAPE(2, 8192), .edit = one_then_crumbs}, F32, CHAIN(BARE_LINEAR(5, ONES))},
    {"crumbs_in_sums_of_lines", .x = {SHAPE(2, 8192), .edit = one_then_crumbs}, F32, CHAIN(BARE_LINEAR(5, ONES, BY_COLUMNS))},
    {"crumbs_in_a_convolution", .x = {SHAPE(1, 50000, 1, 1), .edit = one_then_crumbs}, F32, CHAIN(BARE_CONV(5, 1, 2, ONES))},
    {"dust_in_packed_sums", .x = {SHAPE(16, 50000), .edit = one_then_dust}, F32, CHAIN(BARE_LINEAR(16, ONES))},
    {"dust_in_a_convolution", .x = {SHAPE(1, 100000, 1, 1), .edit = one_then_dust}, F32, CHAIN(BARE_CONV(5, 1, 1, ONES))},
    {"pairs_past_a_fold", .x = {SHAPE(14, 8400), .edit = starts_with_infinity}, BF16_TO_F32, CHAIN(LINEAR(17))},
    {"strips_of_uneven_width", .x = {SHAPE(50, 600)}, F32, CHAIN(LINEAR(1100), WITH(ADD, FULL))},
    {"rows_wider_than_a_tile", .x = {SHAPE(1, 2, 2, 1100)}, F32, CHAIN(CONV(5, 4, 4, UPSAMPLING))},
};
/* clang-format on */

static nf_stream *stream_with(int threads)
{
    nf_stream *stream;
    const nf_stream_options options = {.size = sizeof options, .cpu_threads = threads};
    assert_ok(nf_stream_create(target.context, &options, &stream));
    return stream;
}

static void check_scratch(const test_case *c, int threads)
{
    nf_tensor pool;
    assert_ok(nf_tensor_alloc(target.context, NF_F32, 1, (int64_t[]){128 << 20}, &pool));
    trial *t = trial_plan(c);
    trial_place(t, &pool);
    nf_stream *stream = t->stream = stream_with(threads);
    size_t bytes;
    assert_ok(nf_scratch_size(RUN_ARGUMENTS(t), &bytes));
    assert_in_range(bytes, (1 << 20) / 2, (256 << 20) - 1);
    trial_close(t);
    nf_stream_destroy(stream);
    assert_ok(nf_tensor_free(target.context, &pool));
}

/* With many threads, and with a large input for each pixel of the output. */
static void convolution_scratch_stays_small(void)
{
    check_scratch(
        &(test_case){.x = {SHAPE(64, 64, 128, 128)}, .dtype = NF_F16, CHAIN(CONV(64, 5, 5))}, 256);
    check_scratch(
        &(test_case){.x = {SHAPE(2048, 64, 33, 33)},
                     .dtype = NF_F16,
                     CHAIN(CONV(16, 3, 3, .step.dilation = {16, 16}, .step.padding = {32, 32}))},
        1);
}

/* The tiles differ, and with them the outputs that share a block with the tiny values. */
static void tiny_weights_change_no_bits_between_thread_counts(void)
{
    trial *t = trial_open(&(test_case){
        .x = {SHAPE(40, 256)}, BF16_TO_F32, CHAIN(LINEAR(384, .operand.edit = first_row_is_tiny))});
    nf_stream *own = t->stream, *single = stream_with(1);
    require(trial_run(t));
    t->stream = single;
    trial_rerun(t, 0, trial_digest(t), "the bits change with the thread count");
    t->stream = own;
    trial_close(t);
    nf_stream_destroy(single);
}

/* OpenBLAS ------------------------------------------------------------------------------------- */

static const test_case suited = {.x = {SHAPE(130, 300)}, CHAIN(LINEAR(140), OP(RELU))};

static bool explains(const trial *t, const char *words)
{
    char text[EXPLAIN_TEXT];
    return nf_explain(RUN_ARGUMENTS(t), text, sizeof text, NULL) == NF_OK && strstr(text, words);
}

static void check_route(const test_case *c, int threads, const char *words)
{
    trial *t = trial_plan(c);
    t->stream = stream_with(threads);
    trial_fill(t);
    trial_predict(t);
    require(trial_load(t));
    if (!explains(t, words))
        trial_report(t, "it takes another route");
    if (trial_run(t))
        trial_rerun(t, 0, trial_digest(t), "the bits change from run to run");
    nf_stream *stream = t->stream;
    trial_close(t);
    nf_stream_destroy(stream);
}

/* The library as a program that uses it too would hold it. */
static struct {
    void (*set_threads)(int);
    int (*get_threads)(void);
    int threads;
} openblas;

static void need_openblas(void)
{
    if (!strstr(nf_context_blas(target.context), "OpenBLAS"))
        end_skipped("OpenBLAS is not in use");
    void *library = nf_library_open("libopenblas.so.0");
    require(library);
    *(void **)&openblas.set_threads = nf_library_symbol(library, "openblas_set_num_threads");
    *(void **)&openblas.get_threads = nf_library_symbol(library, "openblas_get_num_threads");
    require(openblas.set_threads && openblas.get_threads);
    openblas.threads = openblas.get_threads();
}

static void openblas_runs_only_if_its_thread_count_suits(void)
{
    need_openblas();
    openblas.set_threads(1);
    check_route(&suited, 1, "OpenBLAS");
    check_route(&suited, 3, "OpenBLAS");
    assert_int_equal(openblas.get_threads(), 1);
    openblas.set_threads(2);
    check_route(&suited, 1, "built-in");
#ifdef _OPENMP
    check_route(&suited, 2, "its own threads");
    check_route(&long_cases[0], 2, "its own threads");
    check_route(&suited, 3, "built-in");
#endif
    assert_int_equal(openblas.get_threads(), 2);
    openblas.set_threads(openblas.threads);
}

static void openblas_gets_no_pitch_beyond_its_integers(void)
{
    need_openblas();
    openblas.set_threads(1);
    trial *t = trial_open(&suited);
    require(explains(t, "OpenBLAS"));
    /* Nothing is read, but the view must not seem to overlap y, wherever that lies. */
    nf_tensor *x = &t->x->view;
    const nf_tensor real = *x;
    x->offset = (int64_t)1 << 50;
    x->strides[0] = (int64_t)1 << 31;
    require(explains(t, "built-in"));
    *x = real;
    trial_close(t);
    openblas.set_threads(openblas.threads);
}

static bool multiplies_on_one_thread(void *t)
{
    return explains(t, "built-in") && explains(t, "1 thread") && trial_load(t) && trial_run(t);
}

static void forked_child_multiplies_on_its_own(void)
{
    trial *t = trial_open(&suited);
    require(trial_run(t));
    require(holds_in_child(multiplies_on_one_thread, t));
    require(trial_load(t) && trial_run(t));
    trial_close(t);
}

static void wide_vectors_do_without_openblas(void)
{
    assert_string_equal(nf_context_blas(target.context), "built-in");
    check_route(&suited, 1, "built-in, packed");
}

void add_products_cpu_tests(void)
{
    if (target.device.backend != NF_BACKEND_CPU)
        return;
    add_product_cases(quick_cases, COUNT(quick_cases), QUICK);
    add_product_cases(long_cases, COUNT(long_cases), FULL_RUN);
    ADD_TEST(convolution_scratch_stays_small, FULL_RUN);
    ADD_TEST(tiny_weights_change_no_bits_between_thread_counts, FULL_RUN);
    ADD_TEST(forked_child_multiplies_on_its_own, FULL_RUN);
    if (strncmp(target.device.features, "avx", 3) == 0) {
        ADD_TEST(wide_vectors_do_without_openblas, QUICK);
    } else {
        ADD_TEST(openblas_runs_only_if_its_thread_count_suits, QUICK);
        ADD_TEST(openblas_gets_no_pitch_beyond_its_integers, QUICK);
    }
}
