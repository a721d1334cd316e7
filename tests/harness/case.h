/* How a case is written down: x, a chain with its tensors, and y. Whatever is left zero has a
 * default, and the shapes of the other tensors follow from x's, so a case can be resized. */
#ifndef NF_TESTS_CASE_H
#define NF_TESTS_CASE_H

#include "harness/suite.h"

typedef struct layout {
    /* The axes from outermost to innermost; those beyond the rank are passed over. By default
     * x is row-major, and tensors of its rank follow it. */
    char order[NF_MAX_RANK + 1];
    int gap[NF_MAX_RANK]; /* unused positions after each axis's last, as in a slice */
    int spacing;          /* the innermost stride, if not 1 */
    unsigned reversed;    /* axes with a negative stride */
    unsigned repeated;    /* axes with a stride of 0 */
    int shift;            /* elements past an aligned address */
} layout;

typedef struct numbers {
    const double *values;
    int64_t count;
} numbers;

typedef enum gradient_mode {
    /* Written for x, operands, weights and biases, given for a store, and none for records. */
    GRADIENT_USUAL,
    GRADIENT_NONE,
    GRADIENT_WRITTEN,
    GRADIENT_ADDED,
    GRADIENT_GIVEN
} gradient_mode;

/* By default a gradient is dense, with its tensor's dtype and order of axes. */
typedef struct gradient_spec {
    gradient_mode mode;
    nf_dtype dtype;
    layout layout;
    char name;
} gradient_spec;

typedef struct tensor_spec {
    /* A step has the tensor if one of these two is set. It has the value's size on the axes
     * `along` and broadcasts on the others; a norm's or a product's have the shape it needs. */
    unsigned along;
    ref_shape shape;
    nf_dtype dtype; /* by default the case's */
    layout layout;
    char name; /* tensors of the same name are one tensor, as its first use describes it */

    double mean, spread;  /* of the random data; by default they suit the tensor's use */
    numbers data;         /* repeated, in place of random data */
    int64_t limit, stray; /* unless `limit` is 0: integers below it, or now and then `stray` */
    void (*edit)(ref_array *array); /* changes the data afterwards */

    gradient_spec gradient; /* in a backward case; of y's, only the name counts */
} tensor_spec;

typedef struct case_step {
    ref_step step;
    int pairs; /* that RoPE turns, if not all */
    union {
        struct {
            tensor_spec operand, bias, running_mean, running_var, records, indices;
        };
        tensor_spec tensors[REF_SLOTS];
    };
} case_step;

/* On the CPU, which end of every tensor touches a protected page. */
typedef enum fence { NO_FENCE, FENCE_AFTER, FENCE_BEFORE } fence;

typedef struct test_case {
    const char *name;
    nf_dtype dtype; /* f32 by default; the table runs a case without one in every dtype */
    tensor_spec x, y;
    const case_step *steps; /* ends at REF_END; NULL is a copy */
    uint64_t seed;
    fence fence;
    bool is_beyond_llvmpipe; /* it needs more than that driver's 32 threads, or longer loops */

    bool backward;        /* runs nf_backward in place of nf_run, and `y` describes dy */
    bool nan_is_infinity; /* where a gradient is not finite, any value that is not finite will do */

    int backward_passes; /* unless 0, what nf_backward_explain must report */

    /* Beyond the reference's bounds, and only forward: */
    int passes;     /* unless 0, what nf_explain must report */
    bool exact;     /* y is the rounded reference, with no allowance */
    numbers expect; /* y, repeated, to six decimals */
} test_case;

/* A case to edit. It points into itself, so it can't be copied. */
typedef struct draft {
    test_case c;
    char name[96];
    int step_count;
    case_step steps[NF_MAX_STEPS + 2];
} draft;

void draft_begin(draft *d, const test_case *from);
void draft_add(draft *d, case_step step);
void draft_prepend(draft *d, case_step step);

static inline bool spec_is_present(const tensor_spec *spec)
{
    return spec->along || spec->shape.rank > 0;
}

/* Adds a test that takes one case, under the case's direction. */
#define ADD_CASE_TEST(function, c, tier)                                                           \
    add_row_test((c)->backward ? "backward" : NULL, #function, function, c, tier)

/* The table in cases.c. */
extern const test_case cases[];
extern const size_t case_count;

static const nf_dtype all_dtypes[] = {NF_F32, NF_BF16, NF_F16};
static const nf_dtype other_dtypes[] = {NF_I32, NF_I64, NF_BOOL, NF_I8, NF_F8_E4M3, NF_F8_E5M2};

/* The shorthand of tables ---------------------------------------------------------------------- */

/* clang-format off */
#define SIZES(...) {sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}}
#define NUMBERS(...) {(const double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__}) / sizeof(double)}
#define CHAIN(...) .steps = (const case_step[]){__VA_ARGS__, {.step.op = REF_END}}
#define OP(ID, ...) {.step.op = REF_##ID, __VA_ARGS__}
/* clang-format on */

#define AXIS(axis) REF_AXIS(axis)
#define LAST AXIS(-1)
#define EVERY_AXIS (AXIS(0) * 0xffU)
#define NO_AXIS (AXIS(NF_MAX_RANK - 1) << 1)

/* Parts of a tensor_spec. */
#define SHAPE(...) .shape = SIZES(__VA_ARGS__)
#define FULL .along = EVERY_AXIS
#define ALONG(axes) .along = (axes)
#define ROW_MAJOR .layout.order = "01234567"
#define CHANNELS_LAST .layout.order = "02345671"
#define TRANSPOSED .layout.order = "76543210"
#define NO_GRADIENT .gradient.mode = GRADIENT_NONE
#define ACCUMULATED .gradient.mode = GRADIENT_ADDED

/* Parts of a step. */
#define EPS .step.eps = 1e-5f
#define OVER(set) .step.axes = (set)
#define KEEP .step.keep_axes = true
#define AFFINE .operand = {FULL}, .bias = {FULL}
#define RUNNING .running_mean = {FULL}, .running_var = {FULL}
#define SAVE_STATS .step.stats = REF_SAVE_STATS, .records = {FULL}
#define USE_STATS .step.stats = REF_USE_STATS, .records = {FULL}
#define COMPUTE_STATS .step.stats = REF_COMPUTE_STATS

/* Steps with their usual arguments. */
#define LAYER_NORM(axes, ...) OP(LAYER_NORM, OVER(axes), EPS, AFFINE, __VA_ARGS__)
#define RMS_NORM(axes, ...) OP(RMS_NORM, OVER(axes), EPS, .operand = {FULL}, __VA_ARGS__)
#define GROUP_NORM(count, ...) OP(GROUP_NORM, .step.groups = (count), EPS, AFFINE, __VA_ARGS__)
#define INSTANCE_NORM(...) OP(INSTANCE_NORM, EPS, AFFINE, __VA_ARGS__)
#define BATCH_NORM(...) OP(BATCH_NORM, EPS, AFFINE, RUNNING, __VA_ARGS__)
#define TRAINING_NORM(...)                                                                         \
    OP(BATCH_NORM_TRAINING, EPS, .step.momentum = 0.1f, AFFINE, RUNNING, __VA_ARGS__)
#define BARE_LINEAR(count, ...)                                                                    \
    OP(LINEAR, .step.outputs = (count), .operand.along = EVERY_AXIS, __VA_ARGS__)
#define BARE_CONV(count, height, width, ...)                                                       \
    OP(CONV_TRANSPOSE2D, .step.outputs = (count), .step.taps = {height, width},                    \
       .operand.along = EVERY_AXIS, __VA_ARGS__)
#define LINEAR(count, ...) BARE_LINEAR(count, .bias.along = EVERY_AXIS, __VA_ARGS__)
#define CONV(count, height, width, ...)                                                            \
    BARE_CONV(count, height, width, .bias.along = EVERY_AXIS, __VA_ARGS__)
#define WITH(ID, ...) OP(ID, .operand = {__VA_ARGS__})
#define KEEP_AS(number) OP(KEEP, .step.kept = {(number) + 1})
#define WITH_KEPT(ID, number) OP(ID, .step.kept = {(number) + 1})
#define SCALAR(ID, value) OP(ID, .step.a = (value))
#define GATE(ID, axis, half, ...)                                                                  \
    OP(ID, .step.gate_axis = (axis), .step.gate = NF_##half##_HALF, __VA_ARGS__)
#define SAFE_SOFTMAX(axes) OP(SOFTMAX, OVER(axes), .step.is_safe = true)
#define MASKED_FILL(value, ...) OP(MASKED_FILL, .step.a = (value), .operand = {__VA_ARGS__})
#define CAUSAL_MASK(first, length, value)                                                          \
    OP(CAUSAL_MASK, .step.offset = (first), .step.window = (length), .step.a = (value))
#define DROPOUT(p, ...) OP(DROPOUT, .step.a = (p), .operand.along = NO_AXIS, __VA_ARGS__)
/* Its tables, or its positions, vary along `axes`. */
#define ROPE(axes, ...) OP(ROPE, .operand.along = (axes), .bias.along = (axes), __VA_ARGS__)
#define ROPE_AT(axes, ...) ROPE(EVERY_AXIS, .indices.along = (axes), __VA_ARGS__)
#define POOL(ID, count, ...) OP(ID, .step.dimensions = (count), .step.pool = {__VA_ARGS__})
#define LOSS(axis, how, ignored, ...)                                                              \
    OP(CROSS_ENTROPY, OVER(AXIS(axis)), .step.reduction = NF_##how,                                \
       .step.ignore_index = (ignored), .indices.along = EVERY_AXIS, __VA_ARGS__)
#define QUANTIZE(to, ...) OP(QUANTIZE, .step.dtype = NF_##to, .operand = {__VA_ARGS__})
#define QUANTIZE_DYNAMIC(to, size, ...)                                                            \
    OP(QUANTIZE_DYNAMIC, .step.dtype = NF_##to, .step.group = (size), .step.eps = 1e-10f,          \
       .operand.along = EVERY_AXIS, __VA_ARGS__)

#endif
