/* Tests of the core alone, on a back end that computes nothing and records what it is asked. Its
 * tensors lie in one imaginary buffer, so they may be of any size. */
#ifndef NF_TESTS_PLANNING_RECORDER_H
#define NF_TESTS_PLANNING_RECORDER_H

#include "core/runtime/context.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define SIZES(...) (int)COUNT(((int64_t[]){__VA_ARGS__})), ((int64_t[]){__VA_ARGS__})
#define RECORDED_TEST(name) cmocka_unit_test_setup_teardown(name, start_recorder, stop_recorder)

enum { MAX_RECORDED = 64 };

typedef struct recording {
    nf_context *context;
    nf_stream *stream;

    /* How the back end behaves. */
    size_t scratch_per_pass;
    bool capturing;
    unsigned unreducible;
    int failing_load; /* counted from 1; 0 for none */

    /* What it saw. `passes` holds the first of the latest call's. */
    nf_pass passes[MAX_RECORDED];
    nf_backward_pass backward; /* the latest */
    int runs, backward_runs, loads, live_blocks, closed;
} recording;

extern recording recorder;

int start_recorder(void **state);
int stop_recorder(void **state);

/* Tensors with memory that no other has. */
nf_tensor row_major(int rank, const int64_t *shape);
nf_tensor channels_last(int64_t n, int64_t c, int64_t h, int64_t w);

/* nf_run on the recorder, which first forgets the passes of earlier calls. */
nf_status record(const nf_tensor *x, const nf_step *steps, size_t count, const nf_tensor *y);

/* A seeded number from 0 to limit - 1. */
int draw(int limit);

/* Each runs one file's tests and returns how many failed. */
int test_aliasing(void);
int test_backward(void);
int test_geometry(void);
int test_resources(void);

#endif
