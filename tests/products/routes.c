/* Choosing between an outside library and the built-in kernels. */
#include "harness/routes.h"

/* Sets *builtin to whether the context has only the built-in kernels. */
static nf_status open_with_blas(const char *variable, const char *option, bool *builtin)
{
    const char *current = getenv("NORMFUSE_BLAS");
    char *saved = current ? strdup(current) : NULL;
    nf_context_options options = target.options;
    options.blas = option;
    nf_context *context;
    set_variable("NORMFUSE_BLAS", variable);
    nf_status status = nf_context_create(&options, &context);
    set_variable("NORMFUSE_BLAS", saved);
    free(saved);
    *builtin = status == NF_OK && strcmp(nf_context_blas(context), "built-in") == 0;
    nf_context_destroy(context);
    return status;
}

static void a_setting_forces_the_built_in_kernels(void)
{
    bool builtin, by_default;
    assert_ok(open_with_blas("", NULL, &by_default));
    assert_ok(open_with_blas("builtin", NULL, &builtin));
    assert_true(builtin);
    assert_ok(open_with_blas("nonsense", "builtin", &builtin));
    assert_true(builtin);
    assert_ok(open_with_blas("builtin", "auto", &builtin));
    assert_int_equal(builtin, by_default);
    expect_invalid(open_with_blas("mkl", NULL, &builtin), "NORMFUSE_BLAS is \"mkl\"");
    expect_invalid(open_with_blas("auto", "none", &builtin), "options->blas");
    assert_null(nf_context_blas(NULL));
}

static void a_setting_opens_the_library_where_auto_would_not(void)
{
    if (!nf_library_open("libopenblas.so.0"))
        end_skipped("OpenBLAS is not installed");
    bool builtin;
    assert_ok(open_with_blas("library", NULL, &builtin));
    assert_false(builtin);
}

static const test_case typical = {.x = {SHAPE(264, 520)}, CHAIN(LINEAR(272), OP(RELU))};

static bool is_explained_with(const test_case *c, int route, const char *words)
{
    char text[EXPLAIN_TEXT];
    trial *t = trial_plan(c);
    trial_fill(t);
    require(trial_take_route(t, route) && trial_load(t));
    assert_ok(nf_explain(RUN_ARGUMENTS(t), text, sizeof text, NULL));
    trial_close(t);
    return strstr(text, words) != NULL;
}

static void require_outside_library(void)
{
    if (!route_context(1))
        end_skipped("no outside library for matrix products is in use");
}

/* Where this is skipped, every other test of products has taken only the built-in route. */
static void an_outside_library_is_under_test(void)
{
    require_outside_library();
    char name[32];
    require(sscanf(nf_context_blas(route_context(0)), "%31s", name) == 1);
    bool used = false;
    for (size_t i = 0; i < COUNT(all_dtypes); i++) {
        test_case c = typical;
        c.dtype = all_dtypes[i];
        used |= is_explained_with(&c, 0, name);
        assert_false(is_explained_with(&c, 1, name));
    }
    assert_true(used);
}

/* The program may change the count at any time, and the library must only follow it. */
static void openblas_may_have_any_thread_count(void)
{
    require_outside_library();
    void *library = nf_library_open("libopenblas.so.0");
    int (*get_threads)(void);
    void (*set_threads)(int);
    require(library &&
            (*(void **)&get_threads = nf_library_symbol(library, "openblas_get_num_threads")));
    require((*(void **)&set_threads = nf_library_symbol(library, "openblas_set_num_threads")));

    int usual = get_threads();
    for (int threads = 1; threads <= target.device.compute_units + 1; threads++) {
        set_threads(threads);
        check_product(&typical);
        if (get_threads() != threads)
            report_failure("its thread count went from %d to %d", threads, get_threads());
    }
    set_threads(usual);
    nf_library_close(library);
}

void add_products_routes_tests(void)
{
    ADD_TEST(a_setting_forces_the_built_in_kernels, QUICK);
    if (target.device.backend == NF_BACKEND_CPU)
        ADD_TEST(a_setting_opens_the_library_where_auto_would_not, FULL_RUN);
    ADD_TEST(an_outside_library_is_under_test, FULL_RUN);
    if (target.device.backend == NF_BACKEND_CPU)
        ADD_TEST(openblas_may_have_any_thread_count, FULL_RUN);
}
