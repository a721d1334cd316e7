#include "choices.h"

#include <math.h>
#include <string.h>

enum {
    USUAL_ELEMENTS = 1 << 10, /* small calls make for many of them */
    MAX_PRODUCT_TERMS = 1 << 20
};

/* Every instruction set, on one thread and on an uneven team. */
static nf_stream *choose_stream(input *in)
{
    static const char *const levels[] = {"avx512", "avx2", "portable"};
    static nf_stream *streams[COUNT(levels)][2];
    const int level = below(in, COUNT(levels)), threaded = below(in, 2);
    if (!streams[level][threaded]) {
        const nf_context_options options = {.size = sizeof options,
                                            .backend = "cpu",
                                            .cpu_isa = levels[level],
                                            .cpu_threads = threaded ? 3 : 1,
                                            .blas = "builtin"};
        nf_context *context;
        if (nf_context_create(&options, &context) != NF_OK)
            found("%s", nf_last_error());
        streams[level][threaded] = nf_default_stream(context);
    }
    return streams[level][threaded];
}

static ref_shape choose_shape(input *in)
{
    static const int sizes[] = {4, 1, 2, 3, 2, 5, 6, 7, 8, 12, 15, 16, 17, 32, 33, 64, 100, 255};
    int64_t budget = one_in(in, 32) ? MAX_ELEMENTS : USUAL_ELEMENTS;
    ref_shape shape = {.rank = one_in(in, 4) ? below(in, NF_MAX_RANK + 1) : 2 + below(in, 3)};
    for (int i = 0, first = below(in, NF_MAX_RANK); i < shape.rank; i++) {
        int64_t size = sizes[below(in, shape.rank > 4 ? 5 : COUNT(sizes))];
        if (size > budget || one_in(in, 8))
            size = budget - budget * below(in, 256) / 256;
        budget /= size;
        shape.size[(first + i) % shape.rank] = one_in(in, 64) ? 0 : size;
    }
    return shape;
}

float choose_scalar(call *c, float usual)
{
    static const float others[] = {0,     -0.0f, 1,      -1,    0.5f,     -2.5f,     3,  20,
                                   1e-5f, 1e4f,  1e-40f, 3e38f, INFINITY, -INFINITY, NAN};
    const float value = one_in(c->arena.in, 8) ? PICK(c->arena.in, others) : usual;
    c->has_extreme_scalar |= value == 1e-40f || value == 3e38f;
    return value;
}

int choose_integer(input *in, int usual)
{
    static const int others[] = {0, 1, 2, 3, -1, 8, -9, 1 << 16, INT32_MAX, INT32_MIN};
    return one_in(in, 32) ? PICK(in, others) : usual;
}

static unsigned choose_axes(input *in, int rank)
{
    if (one_in(in, 32))
        return (unsigned)below(in, 256) << below(in, NF_MAX_RANK + 1);
    if (rank > 0 && !one_in(in, 2))
        return REF_AXIS(-1);
    unsigned axes = 0;
    for (int axis = 0; axis < rank; axis++)
        axes |= one_in(in, 2) ? REF_AXIS(one_in(in, 2) ? axis - rank : axis) : 0;
    return axes;
}

int choose_divisor(input *in, int64_t size)
{
    int divisor = 1 + below(in, 32);
    while (size % divisor != 0)
        divisor--;
    return divisor;
}

void add_tensor_of(call *c, enum ref_slot slot, ref_shape shape, content use, numbers kind)
{
    if (volume_of(&shape) <= MAX_ELEMENTS)
        c->tensors[c->count][slot] = arena_tensor_of(&c->arena, shape, use, kind);
}

static void add_tensor(call *c, enum ref_slot slot, ref_shape shape, content use)
{
    add_tensor_of(c, slot, shape, use, (numbers){0});
}

static void decode_norm(call *c, ref_step *step)
{
    input *in = c->arena.in;
    const ref_shape *value = &c->result;
    step->momentum = choose_scalar(c, 0.1f);
    step->groups = choose_integer(in, value->rank > 1 ? choose_divisor(in, value->size[1]) : 1);
    if ((step->op > REF_RMS_NORM && value->rank < 2) || step->groups < 1)
        return;

    const ref_shape shape = ref_norm_shape(step, REF_OPERAND, value);
    if (!one_in(in, 4))
        add_tensor(c, REF_OPERAND, shape, ANY_VALUES);
    if (step->op != REF_RMS_NORM && !one_in(in, 4))
        add_tensor(c, REF_BIAS, shape, ANY_VALUES);
    if (step->op == REF_BATCH_NORM || (step->op == REF_BATCH_NORM_TRAINING && one_in(in, 2))) {
        add_tensor(c, REF_RUNNING_MEAN, shape,
                   step->op == REF_BATCH_NORM ? ANY_VALUES : POSITIVE_VALUES);
        add_tensor(c, REF_RUNNING_VAR, shape, POSITIVE_VALUES);
    }
    step->stats = one_in(in, 2) ? below(in, REF_COMPUTE_STATS + 1) : REF_OWN_STATS;
    if ((step->stats == REF_SAVE_STATS || step->stats == REF_USE_STATS) &&
        value->rank < NF_MAX_RANK)
        add_tensor(c, REF_RECORDS, ref_norm_shape(step, REF_RECORDS, value),
                   step->stats == REF_SAVE_STATS ? OUTPUT_RECORDS : RECORDS);
}

/* A weight of another shape than was asked for may make another valid product. */
static void follow_weight(ref_step *step, const ref_shape *weight)
{
    if (step->op == REF_LINEAR) {
        step->outputs = weight->size[0];
        return;
    }
    step->outputs = weight->size[1] * (step->groups ? step->groups : 1);
    step->taps[0] = (int)weight->size[2];
    step->taps[1] = (int)weight->size[3];
}

static void decode_product(call *c, ref_step *step)
{
    input *in = c->arena.in;
    const int channel_axis = c->result.rank - (step->op == REF_LINEAR ? 1 : 3);
    if (channel_axis < 0)
        return;
    step->tf32 = one_in(in, 8);
    step->outputs = one_in(in, 32) ? 0 : 1 + below(in, step->op == REF_LINEAR ? 80 : 6);
    if (step->op == REF_CONV_TRANSPOSE2D) {
        const int groups = one_in(in, 2) ? choose_divisor(in, c->result.size[channel_axis]) : 1;
        step->outputs *= groups;
        step->groups = choose_integer(in, groups);
        for (int axis = 0; axis < 2; axis++) {
            const int stride = 1 + below(in, 3);
            step->taps[axis] = 1 + below(in, 4);
            step->stride[axis] = choose_integer(in, stride);
            step->dilation[axis] = choose_integer(in, 1 + one_in(in, 4));
            step->padding[axis] = choose_integer(in, one_in(in, 4));
            step->output_padding[axis] = choose_integer(in, below(in, stride));
        }
    }
    const int64_t taps = step->op == REF_LINEAR ? 1 : step->taps[0] * step->taps[1];
    if (step->groups < 0 || volume_of(&c->result) * step->outputs * taps > MAX_PRODUCT_TERMS)
        return;
    add_tensor(c, REF_OPERAND, ref_product_operand_shape(step, REF_OPERAND, &c->result),
               ANY_VALUES);
    if (c->tensors[c->count][REF_OPERAND])
        follow_weight(step, &c->tensors[c->count][REF_OPERAND]->shape);
    if (!one_in(in, 4))
        add_tensor(c, REF_BIAS, (ref_shape){1, {step->outputs}}, ANY_VALUES);
}

/* The value's last axes, some of them 1; where the value has 1, the operand may be larger. */
ref_shape choose_operand_shape(input *in, const ref_shape *value)
{
    if (!one_in(in, 2))
        return *value;
    ref_shape shape = {.rank = below(in, value->rank + 1)};
    for (int axis = 0; axis < shape.rank; axis++) {
        const int64_t size = value->size[value->rank - shape.rank + axis];
        shape.size[axis] = !one_in(in, 2) ? size : size == 1 ? 1 + below(in, 5) : 1;
    }
    return shape;
}

bool takes_kept(const call *c)
{
    bool has_keep = false;
    for (size_t i = 0; i < c->count; i++)
        has_keep |= c->plain[i].op == REF_KEEP;
    return one_in(c->arena.in, has_keep ? 2 : 64);
}

/* A number as ref_step holds it. */
int choose_kept(const call *c)
{
    static const int others[] = {2, 3, NF_MAX_KEPT, NF_MAX_KEPT + 1, -1, INT32_MAX};
    return one_in(c->arena.in, 6) ? PICK(c->arena.in, others) : 1;
}

static void decode_pointwise(call *c, ref_step *step)
{
    input *in = c->arena.in;
    const ref_op op = step->op;
    const ref_shape *value = &c->result;
    const numbers kind = op <= REF_MAXIMUM || op == REF_LOAD ? any_numbers(in) : (numbers){0};
    const bool is_clamp = op == REF_CLAMP || op == REF_HARDTANH;
    step->a = choose_scalar(c, is_clamp ? -0.75f : 1.25f);
    step->b = choose_scalar(c, is_clamp ? 1.5f : 20);
    step->dtype = choose_integer(in, NF_F32 + below(in, 3));
    if (op == REF_KEEP || (op <= REF_LOAD && op != REF_NEG && op != REF_ROUND && takes_kept(c)))
        step->kept[REF_OPERAND] = choose_kept(c);
    else if (op == REF_STORE)
        add_tensor_of(c, REF_OPERAND, *value, OUTPUT, any_numbers(in));
    else if (op == REF_PRELU && value->rank > 1 && !one_in(in, 2))
        add_tensor(c, REF_OPERAND, (ref_shape){1, {value->size[1]}}, ANY_VALUES);
    else if ((op <= REF_PRELU || op == REF_LOAD) && !one_in(in, op <= REF_MAXIMUM ? 3 : 16))
        add_tensor_of(c, REF_OPERAND, choose_operand_shape(in, value), ANY_VALUES, kind);
    if (op == REF_MODULATE && !one_in(in, 4))
        add_tensor(c, REF_BIAS, choose_operand_shape(in, value), ANY_VALUES);
    if (op >= REF_FIRST_UNARY && one_in(in, 8)) {
        step->gate = NF_FIRST_HALF + below(in, one_in(in, 8) ? 3 : 2);
        step->gate_axis = choose_integer(in, below(in, 2 * value->rank + 1) - value->rank);
    }
}

static nf_step decode_step(call *c, ref_op op)
{
    input *in = c->arena.in;
    ref_step *step = &c->plain[c->count];
    *step = (ref_step){.op = op};
    memset(c->tensors[c->count], 0, sizeof c->tensors[0]);
    if (op <= REF_LAST_REDUCTION) {
        step->a = choose_scalar(c, op == REF_VECTOR_NORM ? 2 : 1);
        step->axes = choose_axes(in, c->result.rank);
        step->keep_axes = one_in(in, 2);
        step->eps = choose_scalar(c, 1e-5f);
        step->is_safe = op == REF_SOFTMAX && one_in(in, 2);
    }
    if (REF_IS_NORM(op))
        decode_norm(c, step);
    else if (REF_IS_PRODUCT(op))
        decode_product(c, step);
    else if (REF_IS_SPECIAL(op))
        decode_special(c, step);
    else if (op >= REF_ADD)
        decode_pointwise(c, step);

    const nf_tensor *views[REF_SLOTS] = {0};
    for (int slot = 0; slot < REF_SLOTS; slot++) {
        const tensor *t = c->tensors[c->count][slot];
        views[slot] = t ? &t->view : NULL;
    }
    if (op == REF_STORE && views[REF_OPERAND])
        step->dtype = views[REF_OPERAND]->dtype;
    if (op == REF_QUANTIZE_DYNAMIC && views[REF_OPERAND])
        step->scales_dtype = views[REF_OPERAND]->dtype;
    return ref_make_step(step, views);
}

/* Statistics and products have most of the code, so they come more often than their share. */
static ref_op choose_op(const call *c)
{
    input *in = c->arena.in;
    const bool has_room = c->arena.tensor_count + REF_SLOTS <= MAX_TENSORS / 2;
    const int family = has_room ? below(in, 14) : 0;
    if (family >= 10)
        return REF_FIRST_SPECIAL + below(in, REF_LAST_SPECIAL - REF_FIRST_SPECIAL + 1);
    if (family < 2)
        return REF_FIRST_UNARY + below(in, REF_LAST_UNARY - REF_FIRST_UNARY + 1);
    if (family == 9)
        return REF_KEEP;
    if (family < 4 || family == 8)
        return REF_ADD + below(in, REF_LOAD - REF_ADD + 1);
    if (family < 7)
        return REF_LAYER_NORM + below(in, REF_LAST_REDUCTION - REF_LAYER_NORM + 1);
    return REF_LINEAR + below(in, 2);
}

/* Adds a step, unless it is invalid and the input prefers a longer chain. False ends the chain. */
static bool extend(call *c, ref_op op)
{
    const bool had_extreme_scalar = c->has_extreme_scalar;
    c->steps[c->count] = decode_step(c, op);
    ref_shape after = {0};
    if (nf_output_shape(&c->x->view, c->steps, c->count + 1, &after.rank, after.size) != NF_OK) {
        c->must_fail = one_in(c->arena.in, 4);
        c->count += c->must_fail;
        c->has_extreme_scalar = had_extreme_scalar;
        return !c->must_fail;
    }
    if (volume_of(&after) <= MAX_ELEMENTS) {
        c->result = after;
        c->count++;
    }
    return !call_gives_records(c) && op < REF_CROSS_ENTROPY;
}

call *call_decode(input *in)
{
    static call decoded;
    call *c = &decoded;
    arena_begin(&c->arena, in);
    c->stream = choose_stream(in);
    c->count = 0;
    c->must_fail = c->has_extreme_scalar = false;

    ref_shape shape = choose_shape(in);
    const bool merges = shape.rank > 0 && volume_of(&shape) <= USUAL_ELEMENTS && one_in(in, 32);
    if (merges)
        shape.size[shape.rank - 1] = 4;
    c->x = merges ? arena_tensor(&c->arena, shape, RECORDS)
                  : arena_tensor_of(&c->arena, shape, ANY_VALUES, any_numbers(in));
    c->result = c->x->shape;

    const bool is_long = volume_of(&shape) <= USUAL_ELEMENTS && one_in(in, 32);
    int tries = is_long ? below(in, 2 * NF_MAX_STEPS) : (1 + below(in, 7)) % 7;
    while (tries-- > 0 && c->count <= NF_MAX_STEPS &&
           extend(c, merges ? REF_MERGE_STATS : choose_op(c)))
        continue;
    if (c->count > 0 && one_in(in, 128)) {
        c->steps[below(in, (int)c->count)].kind = one_in(in, 2) ? 0 : INT32_MAX;
        c->must_fail = true;
    }
    return c;
}

bool call_gives_records(const call *c)
{
    const ref_step *last = c->count ? &c->plain[c->count - 1] : NULL;
    return last && (last->op == REF_MERGE_STATS || last->stats == REF_COMPUTE_STATS);
}
