/* Backward with saved and given records, and in parts whose sums are merged. */
#include "harness/geometry.h"

static void check_records(const test_case *geometry, int64_t length, ref_stats stats,
                          gradient_mode sums, gradient_mode dx)
{
    draft d;
    draft_geometry(&d, geometry, length, all_dtypes[sums % 3]);
    d.steps[0].step.stats = stats;
    d.steps[0].records = (tensor_spec){FULL, .layout.shift = (int)length % 2};
    d.steps[0].records.gradient = (gradient_spec){sums, .layout.shift = (int)length % 2};
    d.c.x.gradient.mode = dx;
    if (length % 2)
        draft_prepend(&d, (case_step)WITH(MUL, ALONG(LAST), .gradient.mode = dx));
    check_case(&d.c);
}

static void check_each_source(const test_case *geometry, int64_t length)
{
    check_records(geometry, length, REF_SAVE_STATS, GRADIENT_NONE, GRADIENT_WRITTEN);
    check_records(geometry, length, REF_USE_STATS, GRADIENT_WRITTEN, GRADIENT_NONE);
    check_records(geometry, length, REF_USE_STATS, GRADIENT_GIVEN, GRADIENT_WRITTEN);
}

static void short_groups_take_records_and_sums(const void *geometry)
{
    for (int64_t length = 5; length <= 72; length += 67) {
        check_each_source(geometry, length);
        check_records(geometry, length, REF_USE_STATS, GRADIENT_NONE, GRADIENT_WRITTEN);
        check_records(geometry, length, REF_USE_STATS, GRADIENT_ADDED, GRADIENT_ADDED);
    }
}

static void long_groups_take_records_and_sums(const void *geometry)
{
    check_each_source(geometry, short_and_long(geometry, NF_F32).at[1]);
}

static void a_softmax_saves_records_that_backward_reads(const void *geometry)
{
    const lengths each = short_and_long(geometry, NF_F32);
    for (int i = 0; i < 2 * each.count; i++) {
        draft d;
        draft_geometry(&d, geometry, each.at[i / 2], all_dtypes[i % 3]);
        draft_statistic(&d, i % 2 ? REF_LOG_SOFTMAX : REF_SOFTMAX);
        d.steps[0].step.stats = REF_SAVE_STATS;
        d.steps[0].records.along = EVERY_AXIS;
        check_case(&d.c);
        d.c.backward = false;
        check_case(&d.c);
    }
}

/* Back ends may have kernels of their own for what training runs. */
static bool is_layer_with_records(const test_case *geometry)
{
    bool has_norm = false;
    for (const case_step *step = geometry->steps; step->step.op != REF_END; step++)
        has_norm |= REF_IS_NORM(step->step.op);
    return has_norm && is_layer(geometry);
}

static void layers_read_saved_records(const void *geometry)
{
    lengths each = kernel_lengths(geometry, NF_BF16);
    for (int i = 0; i < each.count; i++) {
        draft d;
        draft_geometry(&d, geometry, each.at[i], NF_BF16);
        case_step *norm = d.steps;
        while (!REF_IS_NORM(norm->step.op))
            norm++;
        norm->step.stats = REF_SAVE_STATS;
        norm->records.along = EVERY_AXIS;
        check_case(&d.c);
    }
}

/* A tensor of NaN that the caller frees. */
static nf_tensor make_unset(const trial *t, ref_shape shape)
{
    nf_tensor made;
    assert_ok(nf_tensor_alloc(t->context, NF_F32, shape.rank, shape.size, &made));
    float *values = ref_alloc(ref_count(&shape), sizeof *values);
    memset(values, 0xff, nf_tensor_bytes(&made));
    assert_ok(nf_upload(t->stream, &made, values, nf_tensor_bytes(&made)));
    free(values);
    return made;
}

static void backward_reads_the_records_that_forward_saves(void)
{
    test_case c = {.x = {SHAPE(2, 12, 5, 7), .mean = 100, .spread = 0.01},
                   CHAIN(GROUP_NORM(4), OP(SILU)),
                   .backward = true};
    trial *t = trial_open(&c);
    nf_tensor records = make_unset(t, (ref_shape)SIZES(2, 4, 4)), y = make_unset(t, c.x.shape);
    t->steps[0] = nf_save_stats(t->steps[0], &records);
    char fault[FAULT_TEXT];
    assert_ok(trial_call(t, NULL));
    require(!buffer_check(t->x->gradient, t->stream, true, fault) && strstr(fault, "nan"));

    assert_ok(nf_run(t->stream, &t->x->view, t->steps, t->count, &y));
    trial_run(t);
    assert_ok(nf_tensor_free(t->context, &records));
    assert_ok(nf_tensor_free(t->context, &y));
    trial_close(t);
}

static void check_reduction(const test_case *geometry, int64_t length, nf_dtype dtype,
                            const case_step *reduction)
{
    draft d;
    draft_geometry(&d, geometry, length, dtype);
    draft_statistic(&d, reduction->step.op);
    d.steps[0].step.a = reduction->step.a;
    draft_prepend(&d, (case_step)OP(CLAMP, .step.a = -1, .step.b = 1)); /* for ties */
    draft_prepend(&d, (case_step)WITH(MUL, ALONG(LAST)));
    trial *t = trial_open(&d.c);

    ref_step dropping = d.steps[2].step;
    dropping.keep_axes = false;
    ref_shape groups = ref_result_shape(&dropping, &d.c.x.shape);
    groups.size[groups.rank++] = 4;
    nf_tensor records = make_unset(t, groups), y = make_unset(t, t->y->spec.shape);
    t->steps[2] = nf_save_stats(t->steps[2], &records);
    assert_ok(nf_run(t->stream, &t->x->view, t->steps, t->count, &y));
    trial_run(t);

    char text[EXPLAIN_TEXT];
    assert_ok(trial_explain(t, text, sizeof text));
    require(!strstr(text, "the statistic again"));
    assert_ok(nf_tensor_free(t->context, &records));
    assert_ok(nf_tensor_free(t->context, &y));
    trial_close(t);
}

static void a_reduction_saves_records_that_backward_reads(const void *geometry)
{
    static const case_step reductions[] = {OP(AMAX),       OP(AMIN),       OP(LOGSUMEXP),
                                           SCALAR(STD, 1), SCALAR(VAR, 0), SCALAR(VECTOR_NORM, 2)};
    const lengths each = short_and_long(geometry, NF_F32);
    for (size_t i = 0; i < COUNT(reductions); i++)
        for (int j = 0; j < each.count; j++)
            check_reduction(geometry, each.at[j], all_dtypes[(i + (size_t)j) % 3], &reductions[i]);
}

static void every_kernel_counts_the_ties_of_an_extreme(const void *geometry)
{
    const lengths each = kernel_lengths(geometry, NF_BF16);
    for (int i = 0; i < each.count; i++)
        check_reduction(geometry, each.at[i] + i % 2, NF_BF16, &(case_step)OP(AMIN));
}

/* Parts ---------------------------------------------------------------------------------------- */

static const int64_t edges[] = {0, 1, 12, 12, 31};
enum { PARTS = COUNT(edges) - 1 };

/* A trial whose first step is a norm, cut along `axis`. Its weights' gradients accumulate. */
typedef struct parts {
    trial *whole;
    int axis;
    nf_tensor records;
} parts;

/* One part's call, with `sums` as the records' gradient. */
static void run_part(const parts *p, int part, nf_gradient sums, bool with_dx, bool with_weights)
{
    const trial *t = p->whole;
    const buffer *wholes[] = {t->x, t->y, t->x->gradient};
    nf_tensor cut[COUNT(wholes)];
    for (size_t i = 0; i < COUNT(wholes); i++)
        assert_ok(nf_tensor_slice(&wholes[i]->view, p->axis, edges[part],
                                  edges[part + 1] - edges[part], &cut[i]));
    nf_gradient gradients[4] = {sums, nf_grad(&cut[0], with_dx ? &cut[2] : NULL)};
    size_t count = 2;
    for (size_t i = 1; with_weights && i < t->gradient_count; i++)
        gradients[count++] = t->gradients[i];
    assert_ok(nf_backward(t->stream, &cut[0], t->steps, t->count, &cut[1], gradients, count));
}

/* As across processes: each part writes its own sums and weights' gradients, and then they meet. */
static void sum_separately(const parts *p, ref_shape shape, const nf_tensor *total)
{
    const trial *t = p->whole;
    ref_shape stacked = {shape.rank + 1, {PARTS}};
    memcpy(stacked.size + 1, shape.size, (size_t)shape.rank * sizeof *shape.size);
    nf_tensor all = make_unset(t, stacked), own;
    for (int part = 0; part < PARTS; part++) {
        assert_ok(nf_tensor_slice(&all, 0, part, 1, &own));
        assert_ok(nf_tensor_reshape(&own, shape.rank, shape.size, &own));
        run_part(p, part, nf_grad(&p->records, &own), false, true);
    }
    assert_ok(nf_run(t->stream, &all, (nf_step[]){nf_sum(nf_axis(0), false)}, 1, total));
    assert_ok(nf_stream_wait(t->stream));
    assert_ok(nf_tensor_free(t->context, &all));
}

static void check_parts(const test_case *c, int axis, bool separately)
{
    trial *t = trial_open(c);
    ref_shape shape = ref_norm_shape(&c->steps[0].step, REF_RECORDS, &c->x.shape);
    parts p = {t, axis, make_unset(t, shape)};
    assert_ok(
        nf_run(t->stream, &t->x->view, (nf_step[]){nf_compute_stats(t->steps[0])}, 1, &p.records));
    t->steps[0] = nf_use_stats(t->steps[0], &p.records);

    shape.size[shape.rank - 1] = 2;
    nf_tensor sums = make_unset(t, shape);
    if (separately)
        sum_separately(&p, shape, &sums);
    for (int part = 0; !separately && part < PARTS; part++)
        run_part(&p, part, (part ? nf_grad_accumulate : nf_grad)(&p.records, &sums), false, false);
    for (int part = 0; part < PARTS; part++)
        run_part(&p, part, nf_grad_given(&p.records, &sums), true, !separately);
    trial_check(t);
    assert_ok(nf_tensor_free(t->context, &sums));
    assert_ok(nf_tensor_free(t->context, &p.records));
    trial_close(t);
}

#define ADDED_WEIGHTS .operand.gradient.mode = GRADIENT_ADDED, .bias.gradient.mode = GRADIENT_ADDED

static void unequal_parts_match_the_whole(void)
{
    const struct {
        int axis;
        case_step norm;
    } rows[] = {
        {0, TRAINING_NORM(ADDED_WEIGHTS)},
        {2, TRAINING_NORM(ADDED_WEIGHTS)},
        {2, GROUP_NORM(4, ADDED_WEIGHTS)},
        {2, INSTANCE_NORM(ADDED_WEIGHTS)},
        {2, OP(RMS_NORM, OVER(AXIS(2) | AXIS(3)), EPS)},
    };
    for (size_t i = 0; i < 4 * COUNT(rows); i++) {
        test_case c = {.x = {SHAPE(3, 12, 3, 10), .mean = 100, .spread = 0.01},
                       CHAIN(rows[i / 4].norm, OP(SILU)),
                       .backward = true};
        c.x.shape.size[rows[i / 4].axis] = edges[PARTS];
        if (i % 2)
            c.x.layout = ((tensor_spec){CHANNELS_LAST}).layout;
        check_parts(&c, rows[i / 4].axis, i / 2 % 2);
    }
}

void add_backward_records_tests(void)
{
    ADD_BACKWARD_TEST(short_groups_take_records_and_sums, NULL, QUICK);
    ADD_BACKWARD_TEST(long_groups_take_records_and_sums, NULL, FULL_RUN);
    ADD_BACKWARD_TEST(layers_read_saved_records, is_layer_with_records, QUICK);
    ADD_BACKWARD_TEST(a_softmax_saves_records_that_backward_reads, takes_any_statistic, QUICK);
    ADD_BACKWARD_TEST(a_reduction_saves_records_that_backward_reads, takes_any_statistic, QUICK);
    ADD_BACKWARD_TEST(every_kernel_counts_the_ties_of_an_extreme, takes_any_statistic, FULL_RUN);
    ADD_TEST(backward_reads_the_records_that_forward_saves, QUICK);
    ADD_TEST(unequal_parts_match_the_whole, QUICK);
}
