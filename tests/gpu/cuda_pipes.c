/* Split passes that CUDA runs as one launch. They need more data than L2 keeps by itself. */
#include "harness/compiled.h"

#define F32_AFFINE .operand = {FULL, .dtype = NF_F32}, .bias = {FULL, .dtype = NF_F32}

/* clang-format off */
static const test_case layers[] = {
    {"group_norm_silu", NF_BF16, .x = {SHAPE(3, 40, 104456)}, CHAIN(GROUP_NORM(10), OP(SILU))},
    {"in_place", NF_F16, .x = {SHAPE(2, 6, 1040008), .name = 'x'}, .y = {.name = 'x'},
     CHAIN(GROUP_NORM(3, SAVE_STATS))},
    {"batch_norm_relu", NF_BF16, .x = {SHAPE(31, 7, 57608)},
     CHAIN(OP(BATCH_NORM_TRAINING, EPS, .step.momentum = 0.1f, F32_AFFINE, RUNNING), OP(RELU))},
    {"groups_beyond_the_cache", NF_F32, .x = {SHAPE(5, 2, 1400004)}, CHAIN(TRAINING_NORM())},
    {"layer_norm_across_the_grid", NF_F32, .x = {SHAPE(3, 3300012)}, CHAIN(LAYER_NORM(LAST, SAVE_STATS))},
    {"layer_norm_in_part_of_the_grid", NF_F32, .x = {SHAPE(3, 2200004), .name = 'x'}, .y = {.name = 'x'},
     CHAIN(LAYER_NORM(LAST))},
    {"softmax", NF_BF16, .x = {SHAPE(45, 277784)}, CHAIN(OP(SOFTMAX, OVER(LAST)))},
    {"softmax_of_nan", NF_F16, .x = {SHAPE(45, 277784), .data = NUMBERS(1, -NAN, -INFINITY)},
     CHAIN(OP(SOFTMAX, OVER(LAST)))},
    {"channels_last", NF_BF16, .x = {SHAPE(5, 320, 7817), CHANNELS_LAST},
     CHAIN(GROUP_NORM(32, SAVE_STATS), OP(SILU))},
    {"channels_last_in_strips", NF_F16, .x = {SHAPE(3, 1000, 4171), CHANNELS_LAST},
     CHAIN(OP(GROUP_NORM, .step.groups = 40, EPS, F32_AFFINE), OP(SILU))},
    {"time_embedding_channels_last", NF_BF16, .x = {SHAPE(5, 320, 7817), CHANNELS_LAST},
     CHAIN(WITH(ADD, ALONG(AXIS(0) | AXIS(1))), GROUP_NORM(32), OP(SILU))},
    {"odd_rows", NF_BF16, .x = {SHAPE(45, 277783)}, CHAIN(LAYER_NORM(LAST))},
    {"odd_channels_last", NF_F32, .x = {SHAPE(5, 323, 4171), CHANNELS_LAST}, CHAIN(GROUP_NORM(19), OP(SILU))},
    {"residual_and_kept_value", NF_BF16, .x = {SHAPE(3, 40, 104456)},
     CHAIN(WITH(ADD, FULL), KEEP_AS(0), GROUP_NORM(10), WITH_KEPT(MUL, 0), WITH(STORE, FULL), OP(SILU))},
    {"widening", NF_BF16, .x = {SHAPE(45, 277784)}, .y = {.dtype = NF_F32},
     CHAIN(SCALAR(MUL, 0.5f), OP(LOG_SOFTMAX, OVER(LAST)))},
    {"narrowing", NF_F32, .x = {SHAPE(3, 320, 7817), CHANNELS_LAST}, .y = {.dtype = NF_F16, CHANNELS_LAST},
     CHAIN(OP(GROUP_NORM, .step.groups = 32, EPS, .operand = {FULL, .dtype = NF_BF16}), OP(GELU))},
};
/* clang-format on */

static bool is_piped(const trial *t)
{
    char text[EXPLAIN_TEXT];
    assert_ok(trial_explain(t, text, sizeof text));
    return strstr(text, "nf_clear_records") != NULL;
}

/* Runs the case on a stream whose scratch holds the records of other data. */
static uint64_t digest_of_run(nf_context *context, const test_case *c, bool piped)
{
    trial *t = trial_plan(c);
    t->context = context;
    t->stream = nf_default_stream(context);
    trial_fill(t);
    trial_predict(t);
    require(trial_load(t));
    require(is_piped(t) == piped);
    assert_ok(nf_run(t->stream, &t->x->view, (nf_step[]){nf_mul_scalar(0)}, 1, &t->x->view));
    assert_ok(trial_call(t, NULL));
    const uint64_t digest = trial_load(t) && trial_run(t) ? trial_digest(t) : 0;
    trial_close(t);
    return digest;
}

/* Without pipes the three launches are compiled. With a misaligned x they are interpreted. */
static void pipe_gives_the_bits_of_three_launches(const void *layer)
{
    if (strcmp(target.device.features, "sm_90") != 0 || target.device.compute_units < 114)
        end_skipped("the cases are sized for a whole H100 or H200");
    test_case c = *(const test_case *)layer;
    const uint64_t piped = digest_of_run(compiling_context(), &c, true);
    nf_context *without_pipes;
    nf_context_options options = target.options;
    options.pipes = "off";
    options.compile = "always";
    assert_ok(nf_context_create(&options, &without_pipes));
    require(digest_of_run(without_pipes, &c, false) == piped);
    nf_context_destroy(without_pipes);
    c.x.layout.shift = 1;
    require(digest_of_run(interpreting_context(), &c, false) == piped);
}

void add_cuda_pipes_tests(void)
{
    for (size_t i = 0; i < COUNT(layers) && target.device.backend == NF_BACKEND_CUDA; i++)
        add_row_test("pipe_gives_the_bits_of_three_launches", layers[i].name,
                     pipe_gives_the_bits_of_three_launches, &layers[i], i == 0 ? QUICK : FULL_RUN);
}
