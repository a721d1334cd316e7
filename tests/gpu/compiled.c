/* Kernels that are compiled for a key, on real models' layers. random.c has them on any chain. */
#include "harness/compiled.h"
#include "harness/table.h"

#include <unistd.h>

#define F32_AFFINE .operand = {FULL, .dtype = NF_F32}, .bias = {FULL, .dtype = NF_F32}
#define PER_SAMPLE_AND_CHANNEL ALONG(AXIS(0) | AXIS(1))

/* clang-format off */
static const test_case layers[] = {
    {"llama_rms_norm", NF_BF16, .x = {SHAPE(9, 2048)},
     CHAIN(OP(RMS_NORM, OVER(LAST), EPS, SAVE_STATS), OP(ROUND, .step.dtype = NF_BF16), WITH(MUL, ALONG(LAST)))},
    {"f32_residual_and_weights", NF_BF16, .x = {SHAPE(7, 1280)},
     CHAIN(WITH(ADD, FULL, .dtype = NF_F32, .name = 'r'), WITH(STORE, FULL, .dtype = NF_F32, .name = 'r'),
           OP(LAYER_NORM, OVER(LAST), EPS, F32_AFFINE))},
    {"short_rows", NF_F16, .x = {SHAPE(203, 96)}, CHAIN(LAYER_NORM(LAST), OP(GELU))},
    {"odd_rows", NF_BF16, .x = {SHAPE(3, 5, 197)},
     CHAIN(SCALAR(MUL, 0.125f), WITH(ADD, ALONG(AXIS(0) | LAST)), OP(SOFTMAX, OVER(LAST)))},
    {"long_rows", NF_BF16, .x = {SHAPE(2, 40008)}, CHAIN(WITH(ADD, FULL), RMS_NORM(LAST), WITH(MUL, FULL))},
    {"bias_gelu", NF_BF16, .x = {SHAPE(70, 512)}, CHAIN(WITH(ADD, ALONG(LAST)), OP(GELU))},
    {"time_embedding_channels_last", NF_BF16, .x = {SHAPE(2, 64, 40), CHANNELS_LAST},
     CHAIN(WITH(ADD, PER_SAMPLE_AND_CHANNEL), GROUP_NORM(8), OP(SILU))},
    {"split_time_embedding_channels_last", NF_BF16, .x = {SHAPE(2, 64, 4100), CHANNELS_LAST},
     CHAIN(WITH(ADD, PER_SAMPLE_AND_CHANNEL), GROUP_NORM(8, SAVE_STATS), OP(SILU))},
    {"batch_norm_add_relu_channels_last", NF_F16, .x = {SHAPE(4, 32, 1500), CHANNELS_LAST},
     CHAIN(TRAINING_NORM(), WITH(ADD, FULL, CHANNELS_LAST), OP(RELU))},
    {"qk_norm_and_rope", NF_BF16, .x = {SHAPE(9, 4, 128)}, CHAIN(RMS_NORM(LAST), ROPE_AT(AXIS(0)))},
    {"dropout_residual_layer_norm", NF_F16, .x = {SHAPE(9, 768)}, CHAIN(DROPOUT(0.1f), WITH(ADD, FULL), LAYER_NORM(LAST))},
    {"masked_attention", NF_BF16, .x = {SHAPE(2, 24, 256)},
     CHAIN(MASKED_FILL(-INFINITY, ALONG(AXIS(0) | LAST)), CAUSAL_MASK(232, 0, -INFINITY), SAFE_SOFTMAX(LAST))},
    {"resnet_stem", NF_F16, .x = {SHAPE(2, 16, 14, 14), CHANNELS_LAST},
     CHAIN(BATCH_NORM(), OP(RELU), POOL(MAX_POOL, 2, .kernel = {3, 3}, .stride = {2, 2}, .padding = {1, 1}))},
    {"halved_planes", NF_BF16, .x = {SHAPE(31, 3, 7, 6)}, CHAIN(OP(SILU), POOL(MAX_POOL, 2, .kernel = {2, 2}))},
    {"halved_planes_of_one_sample", NF_F32, .x = {SHAPE(1, 23, 6, 10)}, CHAIN(POOL(AVG_POOL, 2, .kernel = {2, 2}))},
    {"halved_signals", NF_F16, .x = {SHAPE(16, 3, 50)}, CHAIN(OP(RELU), POOL(MAX_POOL, 1, .kernel = {2}))},
    {"joined_planes", NF_BF16, .x = {SHAPE(37, 40, 7, 7)}, CHAIN(BATCH_NORM(), WITH(MUL, PER_SAMPLE_AND_CHANNEL), OP(RELU))},
    {"joined_rows", NF_F32, .x = {SHAPE(269, 257)}, CHAIN(WITH(ADD, ALONG(LAST)), WITH(MUL, FULL, .layout.gap = {0, 3}))},
    {"norm_of_few_odd_planes", NF_F32, .x = {SHAPE(9, 16, 7, 7)}, CHAIN(GROUP_NORM(8), OP(SILU))},
    {"norm_of_three_odd_planes", NF_BF16, .x = {SHAPE(9, 12, 13, 13)}, CHAIN(GROUP_NORM(4))},
    {"rows_of_a_small_cluster", NF_BF16, .x = {SHAPE(301, 8200)}, CHAIN(WITH(SUB, FULL, .dtype = NF_F32), LAYER_NORM(LAST, SAVE_STATS))},
    {"rows_of_a_large_cluster", NF_F32, .x = {SHAPE(2, 45, 30004)},
     CHAIN(WITH(ADD, ALONG(AXIS(0) | LAST)), OP(LOG_SOFTMAX, OVER(LAST)), WITH(MUL, ALONG(AXIS(1))))},
    {"planes_of_a_cluster", NF_F16, .x = {SHAPE(9, 5, 112, 112)}, CHAIN(WITH(MUL, PER_SAMPLE_AND_CHANNEL), INSTANCE_NORM(), OP(SILU))},
    {"stores_of_short_odd_rows", NF_BF16, .x = {SHAPE(333, 49)},
     CHAIN(WITH(ADD, FULL, .name = 'r'), WITH(STORE, FULL, .name = 'r'), RMS_NORM(LAST), WITH(STORE, FULL, .dtype = NF_F32), OP(SOFTMAX, OVER(LAST)))},
    {"stores_of_longer_odd_rows", NF_F32, .x = {SHAPE(3, 23, 257)},
     CHAIN(OP(TANH), WITH(STORE, FULL, .dtype = NF_F16, .layout.shift = 1), LAYER_NORM(LAST), WITH(STORE, FULL, .layout.gap = {0, 0, 3}))},
    {"mean_of_normalized_planes", NF_BF16, .x = {SHAPE(70, 6, 12, 12)},
     CHAIN(WITH(ADD, PER_SAMPLE_AND_CHANNEL), INSTANCE_NORM(SAVE_STATS), OP(SILU), OP(MEAN, OVER(AXIS(2) | AXIS(3))))},
    {"capped_loss", NF_BF16, .x = {SHAPE(5, 32000)}, CHAIN(OP(TANH), LOSS(-1, MEAN, -100, SAVE_STATS))},
    {"quantized_rms_norm", NF_BF16, .x = {SHAPE(9, 2048)},
     CHAIN(WITH(ADD, FULL), WITH(STORE, FULL), RMS_NORM(LAST), QUANTIZE_DYNAMIC(F8_E4M3, 0))},
    {"long_pointwise_chain", NF_F32, .x = {SHAPE(70, 520)},
     CHAIN(OP(SILU), WITH(MUL, FULL), OP(TANH), WITH(MUL, ALONG(LAST)), OP(GELU), WITH(ADD, FULL), OP(SOFTSIGN))},
    {"long_chain_around_a_norm", NF_BF16, .x = {SHAPE(41, 328)},
     CHAIN(OP(SILU), WITH(MUL, FULL), OP(TANH), LAYER_NORM(LAST), OP(GELU), WITH(MUL, FULL), OP(SOFTSIGN))},
    {"long_chain_before_a_split_norm", NF_BF16, .x = {SHAPE(2, 16, 2100), CHANNELS_LAST},
     CHAIN(WITH(MUL, PER_SAMPLE_AND_CHANNEL), OP(SILU), WITH(MUL, FULL), OP(TANH), GROUP_NORM(4), OP(GELU))},
    {"odd_planes_of_a_batch", NF_BF16, .x = {SHAPE(170, 8, 7, 7)}, CHAIN(TRAINING_NORM(SAVE_STATS), WITH(ADD, FULL), OP(RELU))},
    {"mean_of_odd_planes", NF_BF16, .x = {SHAPE(8, 24, 7, 7)}, CHAIN(OP(SILU), OP(MEAN, OVER(AXIS(2) | AXIS(3))))},
    {"bias_of_odd_rows", NF_F32, .x = {SHAPE(1024, 13)}, CHAIN(WITH(ADD, ALONG(LAST)), OP(GELU))},
    {"loss_of_odd_classes", NF_BF16, .x = {SHAPE(8, 5003)}, CHAIN(LOSS(-1, MEAN, -100, SAVE_STATS))},
    {"maximum_over_tokens", NF_F16, .x = {SHAPE(2, 300, 64)}, CHAIN(OP(RELU), OP(AMAX, OVER(AXIS(1))))},
    {"odd_channels", NF_BF16, .x = {SHAPE(2, 3, 4099)}, CHAIN(GROUP_NORM(1, SAVE_STATS), OP(RELU))},
    {"tiny_odd_rows", NF_BF16, .x = {SHAPE(1301, 3)}, CHAIN(WITH(MUL, FULL, .dtype = NF_F32), OP(SOFTMAX, OVER(LAST)))},
    {"short_odd_rows", NF_F32, .x = {SHAPE(333, 49)}, CHAIN(WITH(ADD, FULL), LAYER_NORM(LAST), OP(TANH))},
    {"odd_rows_with_gaps", NF_F16, .x = {SHAPE(70, 77), .layout.gap = {0, 2}}, CHAIN(WITH(MUL, FULL), OP(LOG_SOFTMAX, OVER(LAST)))},
    {"rows_of_one_sector", NF_BF16, .x = {SHAPE(1301, 16)}, CHAIN(OP(TANH), LAYER_NORM(LAST))},
    {"gate_for_each_odd_plane", NF_BF16, .x = {SHAPE(5, 27, 7, 7)},
     CHAIN(OP(SILU), WITH(MUL, PER_SAMPLE_AND_CHANNEL), WITH(MUL, FULL))},
    {"gate_for_each_longer_odd_plane", NF_F32, .x = {SHAPE(3, 7, 499)}, CHAIN(OP(SILU), WITH(MUL, PER_SAMPLE_AND_CHANNEL))},
    {"gate_for_each_long_odd_plane", NF_BF16, .x = {SHAPE(3, 7, 35, 35)}, CHAIN(OP(SILU), WITH(MUL, PER_SAMPLE_AND_CHANNEL), WITH(MUL, FULL))},
    {"split_norm_of_long_odd_planes", NF_F16, .x = {SHAPE(3, 18, 33, 33)}, CHAIN(GROUP_NORM(2, SAVE_STATS), OP(SILU))},
    {"scale_for_each_of_few_odd_rows", NF_F32, .x = {SHAPE(5, 40, 13, 13)}, CHAIN(WITH(SUB, ALONG(AXIS(1))), OP(SOFTMAX, OVER(LAST)))},
    {"held_batch_norm_of_planes", NF_F32, .x = {SHAPE(3, 21, 20, 20)}, CHAIN(TRAINING_NORM(SAVE_STATS), OP(RELU))},
    {"scale_for_each_long_row", NF_BF16, .x = {SHAPE(37, 1232)}, CHAIN(OP(SOFTMAX, OVER(LAST)), WITH(MUL, ALONG(AXIS(0))))},
    {"very_long_chain_of_odd_planes", NF_BF16, .x = {SHAPE(190, 5, 7, 7)},
     CHAIN(WITH(MUL, ALONG(AXIS(1))), OP(TANH), WITH(MUL, FULL), OP(SILU), WITH(MUL, FULL), OP(GELU), TRAINING_NORM(),
           WITH(MUL, ALONG(AXIS(0) | AXIS(2) | AXIS(3))))},
    {"softmax_into_odd_planes", NF_F32, .x = {SHAPE(8, 200, 13, 13), CHANNELS_LAST}, .y = {ROW_MAJOR}, CHAIN(OP(TANH), OP(SOFTMAX, OVER(AXIS(1))))},
    {"sum_over_a_batch", NF_BF16, .x = {SHAPE(900, 8, 80)}, CHAIN(WITH(MUL, ALONG(LAST)), OP(SIGMOID), OP(SUM, OVER(AXIS(0))))},
    {"long_log_softmax", NF_F32, .x = {SHAPE(3, 20004)},
     CHAIN(WITH(MUL, FULL), OP(GELU), OP(LOG_SOFTMAX, OVER(LAST), SAVE_STATS), WITH(MUL, ALONG(LAST)))},
    {"windows_apart_in_planes", NF_BF16, .x = {SHAPE(31, 3, 7, 9)},
     CHAIN(WITH(MUL, FULL), POOL(MAX_POOL, 2, .kernel = {2, 2}))},
    {"padded_windows_in_planes", NF_F32, .x = {SHAPE(16, 3, 10, 9)},
     CHAIN(OP(RELU), POOL(MAX_POOL, 2, .kernel = {3, 3}, .stride = {2, 2}, .padding = {1, 1}, .ceil_mode = true))},
    {"padded_means_of_a_signal", NF_F16, .x = {SHAPE(3, 32, 50)},
     CHAIN(OP(TANH), POOL(AVG_POOL, 1, .kernel = {5}, .stride = {2}, .padding = {2}, .exclude_padding = true))},
};

/* Shapes that have ways of their own only forward. */
static const test_case forward_layers[] = {
    {"to_channels_last", NF_BF16, .x = {SHAPE(2, 24, 9, 8)}, .y = {CHANNELS_LAST},
     CHAIN(WITH(ADD, ALONG(AXIS(1))), WITH(ADD, FULL, CHANNELS_LAST), OP(RELU))},
    {"odd_planes_to_channels_last", NF_F32, .x = {SHAPE(2, 40, 7, 7)}, .y = {CHANNELS_LAST}, CHAIN(OP(RELU))},
    {"odd_planes_of_16_bits_to_channels_last", NF_F16, .x = {SHAPE(3, 72, 9, 9)}, .y = {CHANNELS_LAST}, CHAIN(OP(RELU))},
    {"norm_from_channels_last", NF_F16, .x = {SHAPE(2, 40, 4104), CHANNELS_LAST}, .y = {ROW_MAJOR},
     CHAIN(GROUP_NORM(20), OP(RELU))},
    {"mixed_experts", NF_BF16, .x = {SHAPE(70, 6, 48)},
     CHAIN(WITH(MUL, ALONG(AXIS(0) | AXIS(1))), OP(SUM, OVER(AXIS(1))), WITH(ADD, FULL))},
    {"mean_of_odd_tokens", NF_F32, .x = {SHAPE(2, 300, 77)}, CHAIN(OP(MEAN, OVER(AXIS(1))), WITH(DIV, ALONG(AXIS(0))))},
    {"pooled_short_rows", NF_F16, .x = {SHAPE(5, 41, 56)}, CHAIN(OP(AMAX, OVER(LAST)), WITH(MUL, ALONG(LAST)), OP(TANH))},
};
/* clang-format on */

static void layer_gives_the_interpreters_bits(const void *layer)
{
    compiling_context();
    trial *t = trial_plan(layer);
    trial_fill(t);
    trial_predict(t);
    check_compiled(t);
    trial_close(t);
}

static bool explains(const trial *t, const char *words)
{
    char text[EXPLAIN_TEXT];
    assert_ok(trial_explain(t, text, sizeof text));
    return strstr(text, words) != NULL;
}

/* The names of the kernels that a thousand shapes of one chain have. */
static void many_shapes_share_few_keys(void)
{
    enum { SHAPES = 1000, MOST_KERNELS = 24 };
    static char names[MOST_KERNELS][64];
    int count = 0;
    test_case c = {.dtype = NF_BF16, CHAIN(WITH(ADD, FULL), RMS_NORM(LAST), OP(MISH))};
    nf_context *context = compiling_context();
    nf_tensor pool;
    assert_ok(nf_tensor_alloc(context, NF_F32, 1, &(int64_t){1 << 24}, &pool));
    uint64_t state = 1;
    for (int shape = 0; shape < SHAPES; shape++) {
        const int64_t rows = 1 + (int64_t)(ref_random(&state) % 16);
        c.x.shape = (ref_shape)SIZES(rows, 8 * (int64_t)exp2(15 * ref_uniform(&state)));
        trial *t = trial_plan(&c);
        t->context = context;
        t->stream = nf_default_stream(context);
        trial_place(t, &pool);
        char text[EXPLAIN_TEXT], name[sizeof *names];
        assert_ok(trial_explain(t, text, sizeof text));
        trial_close(t);
        require(strstr(text, "compiled)"));
        for (const char *at = text; (at = strstr(at + 1, " nf_")) != NULL;) {
            require(sscanf(at, "%63s", name) == 1);
            int known = 0;
            while (known < count && strcmp(names[known], name) != 0)
                known++;
            require(known < MOST_KERNELS);
            memcpy(names[known], name, sizeof name);
            count += known == count;
        }
    }
    assert_ok(nf_tensor_free(context, &pool));
}

static void explain_says_why_a_kernel_is_interpreted(void)
{
    trial *t = trial_plan(&(test_case){.x = {SHAPE(4, 64)}, CHAIN(OP(MISH), OP(SOFTSIGN))});
    t->context = interpreting_context();
    t->stream = nf_default_stream(t->context);
    trial_fill(t);
    require(trial_load(t));
    require(explains(t, "interpreted: compile is \"never\""));
    trial_close(t);
}

/* A context that compiles in the background, and has no disk cache to find a kernel in. */
static trial *open_cold(const test_case *c)
{
    compiling_context();
    nf_context_options options = target.options;
    options.compile = "auto";
    const char *folder = getenv("NORMFUSE_CACHE_DIR");
    char *callers = folder ? strdup(folder) : NULL;
    trial *t = trial_plan(c);
    set_variable("NORMFUSE_CACHE_DIR", "");
    const nf_status status = nf_context_create(&options, &t->context);
    set_variable("NORMFUSE_CACHE_DIR", callers);
    free(callers);
    assert_ok(status);
    t->stream = nf_default_stream(t->context);
    trial_fill(t);
    trial_predict(t);
    return t;
}

static trial *open_with_a_cold_compiler(const test_case *c)
{
    trial *t = open_cold(c);
    require(trial_load(t) && explains(t, "interpreted: not compiled yet"));
    return t;
}

static void close_with_context(trial *t)
{
    nf_context *context = t->context;
    trial_close(t);
    nf_context_destroy(context);
}

static const test_case unlisted = {.x = {SHAPE(8, 512)}, CHAIN(RMS_NORM(LAST), OP(HARDSWISH))};

static void key_that_recurs_is_compiled_in_the_background(void)
{
    enum { MOST_RUNS = 6000, MICROSECONDS_BETWEEN = 20000 };
    trial *t = open_with_a_cold_compiler(&unlisted);
    require(trial_run(t) && explains(t, "interpreted"));
    const uint64_t digest = trial_digest(t);
    for (int runs = 0; !explains(t, "compiled)"); runs++) {
        require(runs < MOST_RUNS);
        trial_rerun(t, 0, digest, "the bits changed while the kernel was being compiled");
        usleep(MICROSECONDS_BETWEEN);
    }
    trial_rerun(t, 0, digest, "the compiled kernel changed the bits");
    close_with_context(t);
}

static void prepare_waits_for_the_compiler(void)
{
    trial *t = open_with_a_cold_compiler(&unlisted);
    assert_ok(trial_prepare(t));
    require(explains(t, "compiled)"));
    trial_run(t);
    close_with_context(t);
}

/* Its traits earn a large launch a kernel of its own, even if its chain is built in. */
static void built_in_kernel_stands_in_until_a_large_launch_has_its_own(void)
{
    const test_case large = {.dtype = NF_BF16, .x = {SHAPE(4096, 1024)}, CHAIN(RMS_NORM(LAST))};
    trial *t = open_cold(&large);
    require(trial_load(t) && explains(t, "built in)") && trial_run(t));
    const uint64_t digest = trial_digest(t);
    assert_ok(trial_prepare(t));
    require(trial_load(t) && explains(t, "compiled)") && trial_run(t));
    require(trial_digest(t) == digest);
    close_with_context(t);
}

void add_compiled_tests(void)
{
    static test_case backward[COUNT(layers)];
    if (target.device.backend == NF_BACKEND_CPU)
        return;
    for (size_t i = 0; i < COUNT(layers); i++) {
        backward[i] = layers[i];
        backward[i].backward = true;
        add_row_test(NULL, layers[i].name, layer_gives_the_interpreters_bits, &layers[i], FULL_RUN);
        if (has_backward(&layers[i]))
            add_row_test("backward", layers[i].name, layer_gives_the_interpreters_bits,
                         &backward[i], FULL_RUN);
    }
    for (size_t i = 0; i < COUNT(forward_layers); i++)
        add_row_test(NULL, forward_layers[i].name, layer_gives_the_interpreters_bits,
                     &forward_layers[i], FULL_RUN);
    ADD_TEST(many_shapes_share_few_keys, FULL_RUN);
    ADD_TEST(explain_says_why_a_kernel_is_interpreted, QUICK);
    if (target.device.backend != NF_BACKEND_CUDA)
        return;
    ADD_TEST(key_that_recurs_is_compiled_in_the_background, QUICK);
    ADD_TEST(prepare_waits_for_the_compiler, QUICK);
    ADD_TEST(built_in_kernel_stands_in_until_a_large_launch_has_its_own, FULL_RUN);
}
