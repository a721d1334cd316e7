/* A small tensor whose values name their positions, for the tests of views and memory. */
#ifndef NF_TESTS_COUNTING_H
#define NF_TESTS_COUNTING_H

#include "harness/suite.h"

#define LIST(...) ((const int64_t[]){__VA_ARGS__})

/* A (2, 3, 4) tensor that holds 0 to 23. */
static inline nf_tensor counting_tensor(void)
{
    float values[24];
    for (size_t i = 0; i < COUNT(values); i++)
        values[i] = (float)i;
    nf_tensor tensor;
    assert_ok(nf_tensor_alloc(target.context, NF_F32, 3, LIST(2, 3, 4), &tensor));
    assert_ok(nf_upload(target.stream, &tensor, values, sizeof values));
    return tensor;
}

#define assert_holds(tensor, ...)                                                                  \
    check_holds(tensor, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}))

static inline void check_holds(const nf_tensor *tensor, const float *want, size_t bytes)
{
    float got[24];
    assert_ok(nf_download(target.stream, tensor, got, bytes));
    assert_memory_equal(got, want, bytes);
}

#endif
