/* Collects the tests and hands the chosen ones to cmocka. */
#include "harness/suite.h"

#include <stdatomic.h>

enum { MAX_TESTS = 4096, MAX_NAME = 160 };

/* One fault tends to break every length of a sweep, and the first few tell the story. */
enum { MAX_REPORTS_PER_TEST = 3 };

struct target target;

bool target_is_llvmpipe(void)
{
    return strstr(target.device.name, "llvmpipe") != NULL;
}

static struct test {
    char name[MAX_NAME];
    void (*run)(void);
    void (*run_row)(const void *row);
    const void *row;
} tests[MAX_TESTS];

static size_t test_count, skipped_count;
static const selection *wanted;
static const char *group_name, *running_name;
static atomic_int failures;

/* Whether the filter's parts between stars all occur in the name, in order. */
static bool holds(const char *name, const char *filter)
{
    while (name && *filter) {
        char part[MAX_NAME];
        const size_t length = strcspn(filter, "*");
        snprintf(part, sizeof part, "%.*s", (int)length, filter);
        name = strstr(name, part);
        name = name ? name + strlen(part) : NULL;
        filter += length + (filter[length] == '*');
    }
    return name != NULL;
}

static bool passes_filters(const char *name)
{
    bool any_positive = false, included = false;
    for (int i = 0; i < wanted->filter_count; i++) {
        bool negative = wanted->filters[i][0] == '^';
        bool matches = holds(name, wanted->filters[i] + negative);
        if (negative && matches)
            return false;
        any_positive |= !negative;
        included |= matches;
    }
    return included || !any_positive;
}

static void add(struct test test, const char *name, const char *row_name, tier test_tier)
{
    snprintf(test.name, sizeof test.name, "%s/%s%s%s", group_name, name ? name : "",
             name && row_name ? "/" : "", row_name ? row_name : "");
    bool in_tier = test_tier == wanted->tier || (test_tier == QUICK && wanted->tier == FULL_RUN);
    if (!in_tier || !passes_filters(test.name))
        return;
    require(test_count < MAX_TESTS);
    tests[test_count++] = test;
}

void add_test(const char *name, void (*run)(void), tier test_tier)
{
    add((struct test){.run = run}, name, NULL, test_tier);
}

void add_row_test(const char *name, const char *row_name, void (*run)(const void *row),
                  const void *row, tier test_tier)
{
    add((struct test){.run_row = run, .row = row}, name, row_name, test_tier);
}

void report_failure(const char *format, ...)
{
    if (atomic_fetch_add(&failures, 1) >= MAX_REPORTS_PER_TEST)
        return;
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s\n", running_name, text);
}

void end_failed(const char *condition, const char *file, int line)
{
    _assert_true(0, condition, file, line);
    abort(); /* cmocka has jumped out by now */
}

void end_skipped(const char *reason)
{
    require(failures == 0);
    fprintf(stderr, "%s: skipped: %s\n", running_name, reason);
    skipped_count++;
    skip();
    abort();
}

void check_ok(nf_status status, const char *call, const char *file, int line)
{
    if (status == NF_OK)
        return;
    fprintf(stderr, "%s: %s: %s\n", running_name, nf_status_name(status), nf_last_error());
    end_failed(call, file, line);
}

/* In any letter case. */
static bool mentions(const char *text, const char *words)
{
    while (*text && strncasecmp(text, words, strlen(words)) != 0)
        text++;
    return *text || !*words;
}

void check_error(nf_status got, nf_status want, const char *cause, const char *file, int line)
{
    if (got != want || !mentions(nf_last_error(), cause))
        report_failure("%s:%d: wanted %s naming \"%s\", got %s: %s", file, line,
                       nf_status_name(want), cause, nf_status_name(got),
                       got == NF_OK ? "" : nf_last_error());
}

static void run_one(void **state)
{
    const struct test *test = *state;
    running_name = test->name;
    failures = 0;
    if (test->run)
        test->run();
    else
        test->run_row(test->row);
    assert_int_equal(failures, 0);
}

void begin_group(const char *name)
{
    group_name = name;
}

bool test_has_failed(void)
{
    return failures != 0;
}

int run_suite(const selection *chosen, void (*add_groups)(void))
{
    wanted = chosen;
    add_groups();
    if (test_count == 0) {
        fprintf(stderr, "no test passes the filters\n");
        return EXIT_USAGE;
    }
    static struct CMUnitTest units[MAX_TESTS];
    for (size_t i = 0; i < test_count; i++) {
        units[i] = (struct CMUnitTest){tests[i].name, run_one, NULL, NULL, &tests[i]};
        if (chosen->list_only)
            puts(tests[i].name);
    }
    if (chosen->list_only)
        return EXIT_SUCCESS;
    if (_cmocka_run_group_tests("normfuse", units, test_count, NULL, NULL) != 0)
        return EXIT_FAILURE;
    return skipped_count == test_count ? EXIT_SKIPPED : EXIT_SUCCESS;
}
