/* A norm in each geometry and some whole layers, at any length, and where their kernels change. */
#ifndef NF_TESTS_GEOMETRY_H
#define NF_TESTS_GEOMETRY_H

#include "harness/trial.h"

/* A geometry is a case with this size on one axis of x. */
enum { ANY_LENGTH = -1 };

extern const test_case geometries[];
extern const size_t geometry_count;

/* Adds the test once for each geometry that `applies` to, or if that is NULL, is_one_norm. */
#define ADD_GEOMETRY_TEST(function, applies, tier)                                                 \
    add_geometry_tests(#function, function, applies, false, tier)

/* The same, with each geometry as a backward case. */
#define ADD_BACKWARD_TEST(function, applies, tier)                                                 \
    add_geometry_tests("backward/" #function, function, applies, true, tier)

void add_geometry_tests(const char *name, void (*run)(const void *geometry),
                        bool (*applies)(const test_case *geometry), bool backward, tier tier);

bool is_one_norm(const test_case *geometry);
bool is_layer(const test_case *geometry);
bool takes_any_statistic(const test_case *geometry); /* its step names its axes */
bool is_per_sample(const test_case *geometry);

void draft_geometry(draft *d, const test_case *geometry, int64_t length, nf_dtype dtype);

/* Puts `op`, over the same axes, in place of the norm. */
void draft_statistic(draft *d, ref_op op);

/* The greatest length at which x has at most `elements`. */
int64_t length_for(const test_case *geometry, int64_t elements);

typedef struct lengths {
    int count;
    int64_t at[64];
} lengths;

/* The first length of each kernel but the shortest's, found by watching trial_explain. */
lengths kernel_switches(const test_case *geometry, nf_dtype dtype);

/* One length for each kernel, all multiples of 8, rising. */
lengths kernel_lengths(const test_case *geometry, nf_dtype dtype);

/* A short odd length, and one of the last kernel: resident and split. */
lengths short_and_long(const test_case *geometry, nf_dtype dtype);

#endif
