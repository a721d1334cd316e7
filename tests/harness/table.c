#include "harness/table.h"

/* A quick run takes one dtype, which differs from case to case. */
void check_in_each_dtype(test_case c)
{
    if (c.dtype) {
        check_case(&c);
        return;
    }
    const size_t first = c.name ? strlen(c.name) : 0;
    for (size_t i = 0; i < (target.quick ? 1 : COUNT(all_dtypes)); i++) {
        c.dtype = all_dtypes[(first + i) % COUNT(all_dtypes)];
        check_case(&c);
    }
}

void check_single_read(const test_case *c)
{
    trial *t = trial_open(c);
    char text[EXPLAIN_TEXT];
    size_t scratch = 0;
    int reads = 0;
    assert_ok(trial_explain(t, text, sizeof text));
    assert_ok(trial_scratch_size(t, &scratch));
    for (const char *at = text; (at = strstr(at + 1, "read bf16")) != NULL;)
        reads++;
    if (trial_run(t) && (reads != 1 || scratch > nf_tensor_bytes(&t->x->view) / 4))
        trial_report(t, "x is not read just once");
    trial_close(t);
}

static void check_forward(const void *row)
{
    check_in_each_dtype(*(const test_case *)row);
}

static void check_backward(const void *row)
{
    test_case c = *(const test_case *)row;
    c.backward = true;
    check_in_each_dtype(c);
}

bool has_backward(const test_case *c)
{
    bool has = REF_IS_FLOATING(c->x.dtype) && REF_IS_FLOATING(c->y.dtype);
    for (const case_step *step = c->steps; step && step->step.op != REF_END; step++)
        has = has && REF_HAS_BACKWARD(step->step.op);
    return has;
}

void add_table(const test_case *rows, size_t count)
{
    for (const test_case *c = rows; c < rows + count; c++) {
        const tier test_tier = ref_count(&c->x.shape) < 50000 ? QUICK : FULL_RUN;
        add_row_test(NULL, c->name, check_forward, c, test_tier);
        if (has_backward(c))
            add_row_test("backward", c->name, check_backward, c, test_tier);
    }
}
