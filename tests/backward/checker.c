/* The checks of backward: the reference's derivatives are right, and its bounds can be missed. */
#include "harness/trial.h"

/* Finite differences --------------------------------------------------------------------------- */

static void add_products(const ref_array *a, const ref_array *b, long double *sum)
{
    for (int64_t i = 0; i < ref_count(&a->shape); i++)
        *sum += (long double)a->value[i] * b->value[i];
}

/* What the gradients are of: y times dy, plus each stored value times its given gradient. */
static long double loss_of(const trial *t)
{
    long double loss = 0;
    ref_array v = ref_copy(&t->x->before);
    ref_program program = {0};
    for (size_t i = 0; i < t->count; i++) {
        ref_step step = t->c->steps[i].step;
        if (step.op == REF_STORE && t->tensor_gradients[i][REF_OPERAND])
            add_products(&v, &t->tensor_gradients[i][REF_OPERAND]->before, &loss);
        if (step.op == REF_STORE)
            continue;
        ref_array *arrays[REF_SLOTS] = {0};
        for (int slot = 0; slot < REF_SLOTS; slot++)
            arrays[slot] = t->tensors[i][slot] ? &t->tensors[i][slot]->before : NULL;
        if (step.op == REF_BATCH_NORM_TRAINING)
            arrays[REF_RUNNING_MEAN] = arrays[REF_RUNNING_VAR] = NULL;
        if (REF_IS_EXTREME(step.op))
            arrays[REF_INDICES] = NULL;
        step.stats = step.stats == REF_SAVE_STATS ? REF_OWN_STATS : step.stats;
        ref_program_apply(&program, &step, arrays, &v);
    }
    ref_program_free(&program);
    add_products(&v, &t->y->before, &loss);
    ref_free(&v);
    return loss;
}

/* The step is small against the data's spread. The tolerance is a tenth of the bound, plus the
 * rounding of a difference in float64. */
static void check_difference(const trial *t, buffer *input, int64_t i)
{
    double *x = &input->before.value[i], middle = *x;
    double step = 1e-6 * (input->spec.spread > 0 ? input->spec.spread : 1);
    *x = middle + step;
    long double above = loss_of(t);
    *x = middle - step;
    long double below = loss_of(t);
    *x = middle;
    const ref_array *want = &input->gradient->want;
    double got = (double)(above - below) / (2 * step);
    if (!(fabs(got - want->value[i]) <= 0.1 * want->bound[i] + 1e-13 / step))
        report_failure("%s: %s at %d is %.9g by differences, and %.9g in the reference", t->c->name,
                       input->gradient->label, (int)i, got, want->value[i]);
}

static void check_differences(test_case c, int samples)
{
    c.backward = true;
    trial *t = trial_plan(&c);
    trial_fill(t);
    trial_predict(t);
    uint64_t state = 0;
    for (int i = 0; i < t->buffer_count; i++) {
        buffer *b = t->buffers[i];
        int64_t count = ref_count(&b->spec.shape);
        for (int sample = 0; b->gradient && sample < samples && sample < count; sample++)
            check_difference(
                t, b, count <= samples ? sample : (int64_t)(ref_random(&state) % (uint64_t)count));
    }
    trial_close(t);
}

static void make_positive(ref_array *x)
{
    for (int64_t i = 0; i < ref_count(&x->shape); i++)
        x->value[i] = fabs(x->value[i]) + 0.25;
}

static void every_step_matches_its_finite_differences(void)
{
    for (ref_op op = REF_LAYER_NORM; op <= REF_LINEAR; op++) {
        if (op == REF_MERGE_STATS || op == REF_ROUND || op == REF_KEEP)
            continue;
        case_step step = {.step = {op, .axes = AXIS(0) | LAST, .groups = 2, .eps = 0.1f, .a = -0.7f,
                                   .b = 1.5f, .outputs = 3}};
        bool takes_operand = REF_IS_NORM(op) || (op >= REF_ADD && op <= REF_PRELU) ||
                             op == REF_STORE || op == REF_LOAD || op == REF_LINEAR;
        if (takes_operand)
            step.operand.along = op == REF_STORE ? EVERY_AXIS : AXIS(1);
        if ((REF_IS_NORM(op) && op != REF_RMS_NORM) || op == REF_MODULATE || op == REF_LINEAR)
            step.bias.along = LAST;
        if (op == REF_BATCH_NORM)
            step.running_mean.along = step.running_var.along = EVERY_AXIS;
        test_case c = {ref_op_name(op), .x = {SHAPE(3, 4, 5), .spread = 2}, CHAIN(step)};
        if (op >= REF_SQRT && op <= REF_POW && (op < REF_ERF || op > REF_COS))
            c.x.edit = make_positive;
        check_differences(c, 60);
        if (REF_IS_ACTIVATION(op)) {
            step.step.gate = NF_FIRST_HALF + op % 2;
            step.step.gate_axis = 1;
            check_differences((test_case){c.name, .x = c.x, CHAIN(step)}, 60);
        }
    }
}

static void every_special_step_matches_its_finite_differences(void)
{
    const case_step steps[] = {
        MASKED_FILL(2, ALONG(AXIS(1))),
        OP(WHERE, .operand = {FULL}, .bias = {ALONG(LAST)}),
        CAUSAL_MASK(1, 3, 2),
        DROPOUT(0.3f),
        ROPE(AXIS(1), .pairs = 2),
        ROPE_AT(AXIS(0), .step.interleaved = true),
        OP(ROTATE_HALF),
        POOL(MAX_POOL, 2, .kernel = {2, 3}, .stride = {1, 2}, .padding = {1, 1}, .dilation = {2}),
        POOL(AVG_POOL, 2, .kernel = {3, 3}, .stride = {2, 2}, .padding = {1}, .ceil_mode = 1),
        POOL(ADAPTIVE_MAX_POOL, 3, .kernel = {2, 3, 4}),
        POOL(ADAPTIVE_AVG_POOL, 1, .kernel = {4}),
        OP(MAX, OVER(AXIS(1)), .indices = {FULL}),
        OP(MIN, OVER(LAST)),
        LOSS(-1, NO_REDUCTION, 2),
        LOSS(1, MEAN, -100, .operand = {FULL}, .step.a = 0.3f),
    };
    for (size_t i = 0; i < COUNT(steps); i++) {
        const char *name = ref_op_name(steps[i].step.op);
        check_differences((test_case){name, .x = {SHAPE(3, 4, 6)}, CHAIN(steps[i])}, 72);
    }
}

/* Differences say nothing where a value is rounded, overflows or sits on a kink. */
static bool is_smooth(const test_case *c)
{
    bool smooth = !c->x.data.count && !c->x.layout.repeated && c->dtype != NF_F16;
    for (const case_step *step = c->steps; step && step->step.op != REF_END; step++)
        smooth = smooth && step->step.op != REF_ROUND && !step->operand.dtype;
    return smooth;
}

static void the_table_matches_its_finite_differences(void)
{
    for (size_t i = 0; i < case_count; i++) {
        int64_t count = ref_count(&cases[i].x.shape);
        if (count > 0 && count < 4000 && is_smooth(&cases[i]))
            check_differences(cases[i], 3);
    }
}

/* Near misses ---------------------------------------------------------------------------------- */

typedef struct mistakes {
    double s0, s1; /* what each sum is multiplied by */
    double count;  /* what is added to N */
} mistakes;

/* Whether the reference accepts dx of a bare LayerNorm of one row, computed with these. */
static bool accepts(const trial *t, mistakes made)
{
    const double *x = t->x->before.value, *g = t->y->before.value;
    int64_t length = ref_count(&t->x->spec.shape);
    double count = (double)length, mean = 0, variance = 0, s0 = 0, s1 = 0;
    for (int64_t j = 0; j < length; j++)
        mean += x[j] / count;
    for (int64_t j = 0; j < length; j++)
        variance += (x[j] - mean) * (x[j] - mean) / count;
    double rstd = 1 / sqrt(variance + t->c->steps[0].step.eps);
    for (int64_t j = 0; j < length; j++) {
        s0 += made.s0 * g[j];
        s1 += made.s1 * g[j] * (x[j] - mean) * rstd;
    }
    float *dx = ref_alloc(length, sizeof *dx);
    for (int64_t j = 0; j < length; j++)
        ref_write(dx, t->c->dtype, j,
                  rstd * (g[j] - (s0 + (x[j] - mean) * rstd * s1) / (count + made.count)));
    bool right = ref_compare(&t->x->gradient->want, dx, t->c->dtype).wrong == 0;
    free(dx);
    return right;
}

static void a_missing_term_or_a_wrong_count_is_outside_the_bounds(void)
{
    for (size_t i = 0; i < COUNT(all_dtypes); i++) {
        test_case c = {.x = {SHAPE(768)},
                       .dtype = all_dtypes[i],
                       CHAIN(OP(LAYER_NORM, OVER(LAST), EPS)),
                       .backward = true};
        trial *t = trial_open(&c);
        require(accepts(t, (mistakes){1, 1, 0}));
        require(!accepts(t, (mistakes){0, 1, 0}));
        require(!accepts(t, (mistakes){1, 0, 0}));
        require(!accepts(t, (mistakes){1, 1, -1}));
        trial_close(t);
    }
}

static void expect_wrong_and_close(trial *t, buffer *gradient)
{
    char fault[FAULT_TEXT];
    assert_ok(trial_call(t, NULL));
    require(!buffer_check(gradient, t->stream, true, fault) && strstr(fault, "wrong"));
    trial_close(t);
}

static void a_wrong_derivative_is_outside_the_bounds(void)
{
    const struct {
        case_step stated;
        nf_step actual;
    } rows[] = {
        {OP(CLAMP, .step.a = -1, .step.b = 1), nf_hardtanh(-1, 1)},
        {OP(HARDTANH, .step.a = -1, .step.b = 1), nf_clamp(-1, 1)},
        {OP(RELU), nf_maximum_scalar(0)},
        {SCALAR(MAXIMUM, 0), nf_clamp(0, INFINITY)},
        {OP(GELU), nf_gelu_tanh()},
    };
    for (size_t i = 0; i < COUNT(rows); i++) {
        test_case c = {.x = {SHAPE(7), .data = NUMBERS(-2, -1, -0.5, 0, 0.5, 1, 2)},
                       CHAIN(rows[i].stated),
                       .backward = true};
        trial *t = trial_open(&c);
        t->steps[0] = rows[i].actual;
        expect_wrong_and_close(t, t->x->gradient);
    }
}

static void a_dropped_accumulate_is_outside_the_bounds(void)
{
    test_case c = {.x = {SHAPE(300, 8), NO_GRADIENT},
                   .dtype = NF_BF16,
                   CHAIN(WITH(MUL, ALONG(LAST), ACCUMULATED)),
                   .backward = true};
    trial *t = trial_open(&c);
    buffer *weight = t->tensors[0][REF_OPERAND];
    t->gradients[0] = nf_grad(&weight->view, &weight->gradient->view);
    expect_wrong_and_close(t, weight->gradient);
}

static void a_dropped_gradient_of_a_store_is_outside_the_bounds(void)
{
    test_case c = {.x = {SHAPE(3, 8)}, CHAIN(WITH(STORE, FULL), OP(TANH)), .backward = true};
    trial *t = trial_open(&c);
    t->gradient_count--;
    expect_wrong_and_close(t, t->x->gradient);
}

void add_backward_checker_tests(void)
{
    ADD_TEST(every_step_matches_its_finite_differences, QUICK);
    ADD_TEST(every_special_step_matches_its_finite_differences, QUICK);
    ADD_TEST(the_table_matches_its_finite_differences, FULL_RUN);
    ADD_TEST(a_missing_term_or_a_wrong_count_is_outside_the_bounds, QUICK);
    ADD_TEST(a_wrong_derivative_is_outside_the_bounds, QUICK);
    ADD_TEST(a_dropped_accumulate_is_outside_the_bounds, QUICK);
    ADD_TEST(a_dropped_gradient_of_a_store_is_outside_the_bounds, QUICK);
}
