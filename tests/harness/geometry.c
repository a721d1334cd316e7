#include "harness/geometry.h"

#include <ctype.h>

/* Kernel switches are sought up to this size of x, by which every back end splits its groups. */
enum { SEARCH_ELEMENTS = 1 << 21 };

/* Lengths that are multiples of this can use every kernel's widest accesses. */
enum { VECTOR = 8 };

#define L ANY_LENGTH

/* clang-format off */
const test_case geometries[] = {
    {"rows", .x = {SHAPE(2, L)}, CHAIN(LAYER_NORM(LAST))},
    {"strided_rows", .x = {SHAPE(2, 2, L), .layout.gap = {0, 1, 8}}, CHAIN(RMS_NORM(LAST))},
    {"rows_of_channels", .x = {SHAPE(1, 6, L)}, CHAIN(GROUP_NORM(2))},
    {"segments", .x = {SHAPE(3, 2, L)}, CHAIN(LAYER_NORM(AXIS(0) | AXIS(2)))},
    {"long_segments_of_a_batch", .x = {SHAPE(2, 2, L)}, CHAIN(TRAINING_NORM())},
    {"short_segments_of_a_batch", .x = {SHAPE(L, 2, 67)}, CHAIN(TRAINING_NORM())},
    {"columns", .x = {SHAPE(2, L, 8)}, CHAIN(LAYER_NORM(AXIS(1)))},
    {"columns_of_a_batch", .x = {SHAPE(2, 24, L), CHANNELS_LAST}, CHAIN(TRAINING_NORM())},
    {"odd_columns", .x = {SHAPE(2, 7, L), CHANNELS_LAST}, CHAIN(INSTANCE_NORM())},
    {"columns_of_odd_planes", .x = {SHAPE(2, L, 35)}, CHAIN(LAYER_NORM(AXIS(1)))},
    {"grouped_columns", .x = {SHAPE(1, L, 4, 4)}, CHAIN(LAYER_NORM(AXIS(1) | AXIS(3)))},
    {"grouped_columns_of_channels", .x = {SHAPE(1, 40, L), CHANNELS_LAST}, CHAIN(GROUP_NORM(4))},
    {"scattered", .x = {SHAPE(2, 2, L, 3), .layout.gap = {0, 0, 1, 1}},
     CHAIN(LAYER_NORM(AXIS(1) | AXIS(2) | AXIS(3)))},

    /* Whole layers, for which a back end may have kernels of their own */
    {"add_rms_norm", .x = {SHAPE(2, L)},
     CHAIN(WITH(ADD, FULL, .name = 'r'), WITH(STORE, FULL, .name = 'r'), RMS_NORM(LAST))},
    {"adaln", .x = {SHAPE(2, 2, L)},
     CHAIN(OP(LAYER_NORM, OVER(LAST), EPS),
           OP(MODULATE, .operand = {ALONG(AXIS(0) | LAST)}, .bias = {ALONG(AXIS(0) | LAST)}))},
    {"swiglu", .x = {SHAPE(2, L)}, CHAIN(OP(SILU), WITH(MUL, FULL))},
    {"softmax", .x = {SHAPE(2, L)}, CHAIN(OP(SOFTMAX, OVER(LAST)))},
    {"group_norm_silu", .x = {SHAPE(1, 4, L)}, CHAIN(GROUP_NORM(2), OP(SILU))},
    {"group_norm_silu_mul_silu", .x = {SHAPE(4, L)},
     CHAIN(GROUP_NORM(1), OP(SILU), WITH(MUL, ALONG(LAST)), OP(SILU))},
    {"group_norm_silu_channels_last", .x = {SHAPE(1, 32, L), CHANNELS_LAST}, CHAIN(GROUP_NORM(8), OP(SILU))},
    {"batch_norm_relu_channels_last", .x = {SHAPE(2, 32, L), CHANNELS_LAST}, CHAIN(TRAINING_NORM(), OP(RELU))},
};
/* clang-format on */

static test_case backward_geometries[COUNT(geometries)];
const size_t geometry_count = COUNT(geometries);

void add_geometry_tests(const char *name, void (*run)(const void *geometry),
                        bool (*applies)(const test_case *geometry), bool backward, tier test_tier)
{
    for (size_t i = 0; i < COUNT(geometries); i++) {
        backward_geometries[i] = geometries[i];
        backward_geometries[i].backward = true;
        const test_case *geometry = backward ? &backward_geometries[i] : &geometries[i];
        if ((applies ? applies : is_one_norm)(geometry))
            add_row_test(name, geometry->name, run, geometry, test_tier);
    }
}

bool is_one_norm(const test_case *geometry)
{
    return REF_IS_NORM(geometry->steps[0].step.op) && geometry->steps[1].step.op == REF_END;
}

bool is_layer(const test_case *geometry)
{
    return !is_one_norm(geometry);
}

bool takes_any_statistic(const test_case *geometry)
{
    return geometry->steps[0].step.op == REF_LAYER_NORM;
}

bool is_per_sample(const test_case *geometry)
{
    const ref_step *norm = &geometry->steps[0].step;
    return is_one_norm(geometry) && norm->op != REF_BATCH_NORM_TRAINING && !(norm->axes & AXIS(0));
}

void draft_geometry(draft *d, const test_case *geometry, int64_t length, nf_dtype dtype)
{
    draft_begin(d, geometry);
    d->c.dtype = dtype;
    d->c.seed = (uint64_t)length;
    for (int axis = 0; axis < d->c.x.shape.rank; axis++)
        if (d->c.x.shape.size[axis] == ANY_LENGTH)
            d->c.x.shape.size[axis] = length;
}

void draft_statistic(draft *d, ref_op op)
{
    case_step *step = &d->steps[0];
    step->step.op = op;
    step->step.keep_axes = true;
    if (op != REF_LAYER_NORM)
        step->bias = (tensor_spec){0};
    if (!REF_IS_NORM(op))
        step->operand = (tensor_spec){0};
}

int64_t length_for(const test_case *geometry, int64_t elements)
{
    return elements / (ref_count(&geometry->x.shape) / ANY_LENGTH);
}

/* Finding the switches ------------------------------------------------------------------------- */

typedef struct search {
    const test_case *geometry;
    nf_dtype dtype;
    nf_tensor pool;
    lengths found;
} search;

/* A hash of the kernels' names, without the numbers that change with every length. */
static uint64_t kernel_at(const search *s, int64_t length)
{
    draft d;
    draft_geometry(&d, s->geometry, length, s->dtype);
    trial *t = trial_plan(&d.c);
    trial_place(t, &s->pool);
    char text[EXPLAIN_TEXT];
    assert_ok(trial_explain(t, text, sizeof text));
    trial_close(t);
    uint64_t hash = 0;
    const char *kernels = strstr(text, "kernels:");
    require(kernels);
    for (const char *c = kernels; *c; c++)
        if (isalpha((unsigned char)*c))
            hash = hash * 131 + (unsigned char)*c;
    return hash;
}

/* Bisects over multiples of VECTOR, since other lengths may take a kernel of their own. */
static void find_between(search *s, int64_t low, int64_t high)
{
    uint64_t last = kernel_at(s, high);
    if (kernel_at(s, low) == last)
        return;
    if (high - low > VECTOR) {
        int64_t middle = (low + high) / (2 * VECTOR) * VECTOR;
        find_between(s, low, middle);
        find_between(s, middle, high);
        return;
    }
    int64_t first = low + 1;
    while (kernel_at(s, first) != last)
        first++;
    require(s->found.count < (int)COUNT(s->found.at) - 1);
    s->found.at[s->found.count++] = first;
}

lengths kernel_switches(const test_case *geometry, nf_dtype dtype)
{
    static struct {
        bool known;
        lengths switches;
    } cache[2 * COUNT(geometries)][NF_BF16 + 1];
    size_t row = geometry->backward ? COUNT(geometries) + (size_t)(geometry - backward_geometries)
                                    : (size_t)(geometry - geometries);
    if (!cache[row][dtype].known) {
        search s = {.geometry = geometry, .dtype = dtype};
        int64_t room = 10 * (int64_t)SEARCH_ELEMENTS;
        assert_ok(nf_tensor_alloc(target.context, NF_F32, 1, &room, &s.pool));
        for (int64_t low = VECTOR; 2 * low <= length_for(geometry, SEARCH_ELEMENTS); low *= 2)
            find_between(&s, low, 2 * low);
        assert_ok(nf_tensor_free(target.context, &s.pool));
        cache[row][dtype].switches = s.found;
        cache[row][dtype].known = true;
    }
    return cache[row][dtype].switches;
}

lengths kernel_lengths(const test_case *geometry, nf_dtype dtype)
{
    lengths switches = kernel_switches(geometry, dtype), each = {1, {VECTOR}};
    for (int i = 0; i < switches.count; i++)
        each.at[each.count++] = (switches.at[i] + VECTOR - 1) / VECTOR * VECTOR;
    return each;
}

lengths short_and_long(const test_case *geometry, nf_dtype dtype)
{
    lengths each = kernel_lengths(geometry, dtype);
    int64_t last = each.at[each.count - 1], least = length_for(geometry, 50000) / VECTOR * VECTOR;
    return (lengths){2, {37, last > least ? last : least}};
}
