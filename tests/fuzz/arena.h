/* The tensors of one fuzzed call: real host memory between protected pages, all of it watched.
 *
 * The input chooses each tensor's layout and data, and now and then makes it overlap another, have
 * the wrong shape or hold an invalid field. A view never reaches outside its memory unless it is
 * invalid, since the library can't know where host memory ends. */
#ifndef NF_FUZZ_ARENA_H
#define NF_FUZZ_ARENA_H

#include "fuzz.h"

#include "reference/reference.h"

enum { MAX_TENSORS = 96, MAX_ELEMENTS = 1 << 16 };

typedef enum content {
    ANY_VALUES,
    POSITIVE_VALUES,
    INDICES, /* or a mask or a seed */
    TOTALS,  /* any values, which the call adds to */
    SUMS,    /* likewise, and laid out as records are */
    RECORDS,
    OUTPUT,
    OUTPUT_RECORDS
} content;

typedef struct region {
    char *start;
    size_t bytes;
    char *before; /* a copy, from arena_remember */
} region;

typedef struct tensor {
    nf_tensor view;
    ref_shape shape;
    region *region;
    bool is_broken; /* a field is invalid, so a call that uses its memory must fail */
} tensor;

typedef struct arena {
    input *in;
    int tensor_count, region_count;
    tensor tensors[MAX_TENSORS];
    region regions[MAX_TENSORS + 1];
    bool may_fail;    /* some tensor was made to break a rule, or possibly so */
    bool has_outlier; /* a label or position may be out of range */
    bool has_garbage; /* some input holds what was meant for another use */
} arena;

void arena_begin(arena *a, input *in);
void arena_end(arena *a);

/* The product of the sizes that are not 0, which loops may still run over; at most INT32_MAX. */
int64_t volume_of(const ref_shape *shape);

/* A tensor that usually has this shape, whose volume is at most MAX_ELEMENTS. It may be an earlier
 * one. */
tensor *arena_tensor(arena *a, ref_shape shape, content use);

/* The same, in any dtype, or for 0 a floating one. INDICES are usually from 0 up to `limit`, and
 * now and then one is `stray`. */
typedef struct numbers {
    nf_dtype dtype;
    int64_t limit, stray;
} numbers;

tensor *arena_tensor_of(arena *a, ref_shape shape, content use, numbers kind);

/* Usually floating. */
numbers any_numbers(input *in);

/* Scratch that ends at a protected page; false if the arena has no room for so much. */
bool arena_scratch(arena *a, size_t bytes, nf_tensor *scratch);

/* Just before the call. */
void arena_remember(arena *a);

/* After it: what the tensor held before. */
ref_array tensor_before(const tensor *t);

/* Gives an output's elements in row-major order, to be freed, and puts the old ones back. */
void *tensor_take_result(const tensor *t);

/* Whether all memory is as it was remembered. */
bool arena_is_unchanged(const arena *a);

void arena_print(const arena *a);

#endif
