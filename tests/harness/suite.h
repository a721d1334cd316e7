/* The target under test, the list of tests, and assertions about statuses. */
#ifndef NF_TESTS_SUITE_H
#define NF_TESTS_SUITE_H

#include "core/runtime/message.h"
#include "harness/system.h"
#include "reference/reference.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Set from the command line before any test runs. */
extern struct target {
    nf_context_options options; /* these open another context like it */
    nf_context *context;
    nf_stream *stream;
    nf_device_info device;
    bool quick;
    bool no_guards;
    const char *onnx_folder;
    uint64_t seed;
    int64_t random_count;
} target;

/* Mesa's CPU device, whose limits are in docs/backends.md. */
bool target_is_llvmpipe(void);

/* --quick runs only QUICK tests and --large only LARGE ones; a plain run has all but LARGE. */
typedef enum tier { QUICK, FULL_RUN, LARGE } tier;

#define ADD_TEST(function, tier) add_test(#function, function, tier)
void add_test(const char *name, void (*run)(void), tier tier);

/* A test for one row of a table, named "name/row_name", or after the row alone if name is NULL. */
void add_row_test(const char *name, const char *row_name, void (*run)(const void *row),
                  const void *row, tier tier);

/* Each file of tests is a group, and defines add_<group>_tests. */
#define TEST_GROUPS(X)                                                                             \
    X(checker)                                                                                     \
    X(cases)                                                                                       \
    X(geometries)                                                                                  \
    X(stacked)                                                                                     \
    X(unfolded)                                                                                    \
    X(transposed)                                                                                  \
    X(odd_rows)                                                                                    \
    X(random)                                                                                      \
    X(compiled)                                                                                    \
    X(promises)                                                                                    \
    X(numerics)                                                                                    \
    X(activations)                                                                                 \
    X(aliasing)                                                                                    \
    X(programs)                                                                                    \
    X(steps_dropout)                                                                               \
    X(steps_dtypes)                                                                                \
    X(steps_errors)                                                                                \
    X(steps_extremes)                                                                              \
    X(steps_loss)                                                                                  \
    X(steps_masks)                                                                                 \
    X(steps_pooling)                                                                               \
    X(steps_quantize)                                                                              \
    X(steps_rotations)                                                                             \
    X(records)                                                                                     \
    X(backward_checker)                                                                            \
    X(backward_cases)                                                                              \
    X(backward_records)                                                                            \
    X(backward_errors)                                                                             \
    X(products_linear)                                                                             \
    X(products_convolution)                                                                        \
    X(products_cpu)                                                                                \
    X(products_cuda)                                                                               \
    X(products_errors)                                                                             \
    X(products_routes)                                                                             \
    X(onnx)                                                                                        \
    X(queries)                                                                                     \
    X(views)                                                                                       \
    X(tensors)                                                                                     \
    X(errors)                                                                                      \
    X(selection)                                                                                   \
    X(streams)                                                                                     \
    X(threads)                                                                                     \
    X(cuda)                                                                                        \
    X(cuda_pipes)                                                                                  \
    X(cuda_sharing)                                                                                \
    X(large)

#define DECLARE_GROUP(group) void add_##group##_tests(void);
TEST_GROUPS(DECLARE_GROUP)

#define ADD_GROUP(group) begin_group(#group), add_##group##_tests();
void begin_group(const char *name);

/* Fails the running test but lets it go on. Any thread may call it. */
NF_PRINTF(1) void report_failure(const char *format, ...);
bool test_has_failed(void);

/* Ends the running test, as failed or as skipped. */
#define require(condition) ((condition) ? (void)0 : end_failed(#condition, __FILE__, __LINE__))
_Noreturn void end_failed(const char *condition, const char *file, int line);
_Noreturn void end_skipped(const char *reason);

#define assert_ok(call) check_ok(call, #call, __FILE__, __LINE__)
void check_ok(nf_status status, const char *call, const char *file, int line);

/* The call must give `status`, with a message that holds `cause` in any letter case. */
#define expect_error(call, status, cause) check_error(call, status, cause, __FILE__, __LINE__)
#define expect_invalid(call, cause) expect_error(call, NF_ERROR_INVALID, cause)
void check_error(nf_status got, nf_status want, const char *cause, const char *file, int line);

/* For main: runs the tests of `tier` that pass the filters, or lists them. */
typedef struct selection {
    tier tier;
    bool list_only;
    int filter_count;
    char **filters;
} selection;

enum { EXIT_USAGE = 2, EXIT_SKIPPED = 77 };

int run_suite(const selection *chosen, void (*add_groups)(void)); /* returns the exit status */

#endif
