#include "harness/routes.h"

static nf_context *builtin_context;

static bool is_builtin(nf_context *context)
{
    return strcmp(nf_context_blas(context), "built-in") == 0;
}

nf_context *route_context(int route)
{
    if (route == 0)
        return target.context;
    if (route > 1 || is_builtin(target.context))
        return NULL;
    if (!builtin_context) {
        nf_context_options options = target.options;
        options.blas = "builtin";
        assert_ok(nf_context_create(&options, &builtin_context));
    }
    return builtin_context;
}

void close_routes(void)
{
    nf_context_destroy(builtin_context);
    builtin_context = NULL;
}

static bool has_product(const trial *t)
{
    for (size_t i = 0; i < t->count; i++)
        if (REF_IS_PRODUCT(t->c->steps[i].step.op))
            return true;
    return false;
}

bool trial_take_route(trial *t, int route)
{
    nf_context *context = route == 0 || has_product(t) ? route_context(route) : NULL;
    if (!context || context == t->context)
        return context != NULL;
    for (int i = 0; i < t->buffer_count; i++)
        buffer_release(t->buffers[i], t->context);
    t->context = context;
    t->stream = nf_default_stream(context);
    return true;
}

void check_product(const test_case *c)
{
    trial *t = trial_plan(c);
    trial_fill(t);
    trial_predict(t);
    for (int route = 0; trial_take_route(t, route); route++) {
        /* An outside library's bits may change with the thread count; ours may not. */
        bool one_thread = target.device.backend == NF_BACKEND_CPU && is_builtin(t->context);
        if (trial_load(t) && trial_run(t))
            trial_rerun(t, one_thread, trial_digest(t), "the bits change from run to run");
    }
    trial_close(t);
}

static void check_in_each_dtype(const void *row)
{
    test_case c = *(const test_case *)row;
    size_t count = c.dtype ? 1 : target.quick ? 2 : COUNT(all_dtypes);
    for (size_t i = 0; i < count; i++) {
        c.dtype = count > 1 ? all_dtypes[i] : c.dtype;
        check_product(&c);
    }
}

void add_product_cases(const test_case *table, size_t count, tier test_tier)
{
    for (size_t i = 0; i < count; i++)
        add_row_test(NULL, table[i].name, check_in_each_dtype, &table[i], test_tier);
}

static void scale_columns(ref_array *array, double first_exponent)
{
    int64_t k = array->shape.size[1];
    for (int64_t i = 0; i < ref_count(&array->shape); i++)
        array->value[i] *= pow(10, first_exponent * (1 - 2.0 * (double)(i % k) / (double)(k - 1)));
}

void falling(ref_array *array)
{
    scale_columns(array, 12);
}

void rising(ref_array *array)
{
    scale_columns(array, -12);
}
