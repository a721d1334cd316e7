#include "chain_problem.h"

#include "backward.h"
#include "chain_text.h"

#include "core/check/step_table.h"
#include "core/runtime/message.h"

#include <string.h>

/* Where the chain has come to. */
typedef struct builder {
    problem *p;
    nf_dtype dtype;
    ref_shape value;
    bool is_too_large; /* a tensor has more than MAX_ELEMENTS */
} builder;

/* Tensors that hold values lie as x does; weights, tables and records are row-major. */
static problem_tensor *add_tensor(builder *b, ref_shape shape, nf_dtype dtype, fill_kind fill,
                                  bool lies_as_x)
{
    const bool is_channels_last =
        lies_as_x && b->p->row->layout == LAYOUT_CHANNELS_LAST && shape.rank == b->p->row->rank;
    problem_tensor *tensor = &b->p->tensors[b->p->tensor_count++];
    *tensor = (problem_tensor){.use = fill == FILL_NAN ? USE_WRITTEN : USE_READ,
                               .view = {.dtype = dtype, .rank = shape.rank},
                               .fill = fill};
    double stride = 1;
    for (int place = shape.rank - 1; place >= 0 && !b->is_too_large; place--) {
        const int axis = !is_channels_last || place == 0 ? place
                         : place == shape.rank - 1       ? 1
                                                         : place + 1;
        tensor->view.shape[axis] = shape.size[axis];
        tensor->view.strides[axis] = (int64_t)stride;
        stride *= (double)shape.size[axis];
        b->is_too_large = stride > MAX_ELEMENTS;
    }
    tensor->argument = tensor->view;
    return tensor;
}

/* To the last step. */
static problem_tensor *add_operand(builder *b, enum ref_slot slot, ref_shape shape, fill_kind fill)
{
    problem_step *step = &b->p->chain[b->p->step_count - 1];
    const nf_dtype usual = ref_role_of(&step->recipe, slot).dtype;
    const bool is_store = step->recipe.op == REF_STORE;
    problem_tensor *tensor =
        add_tensor(b, shape,
                   usual      ? usual
                   : is_store ? step->recipe.dtype
                              : b->dtype,
                   fill, is_store || fill == FILL_ACTIVATIONS || usual == NF_BOOL);
    tensor->slot = slot;
    step->operand_count++;
    return tensor;
}

static int64_t size_along(const ref_shape *shape, int axis)
{
    axis += axis < 0 ? shape->rank : 0;
    return axis >= 0 && axis < shape->rank ? shape->size[axis] : 1;
}

/* The value's sizes along `axes`, and with `keeps_rank` 1 along the others. */
static ref_shape shape_along(const ref_shape *value, unsigned axes, bool keeps_rank)
{
    ref_shape shape = {0};
    for (int axis = 0; axis < value->rank; axis++) {
        const bool is_along = axes & (REF_AXIS(axis) | REF_AXIS(axis - value->rank));
        if (is_along || keeps_rank)
            shape.size[shape.rank++] = is_along ? value->size[axis] : 1;
    }
    return shape;
}

static void add_norm_tensors(builder *b, const ref_step *norm)
{
    const ref_shape shape = norm->op <= REF_RMS_NORM ? shape_along(&b->value, norm->axes, false)
                                                     : (ref_shape){1, {size_along(&b->value, 1)}};
    const int count = norm->op == REF_RMS_NORM ? 1 : norm->op >= REF_BATCH_NORM_TRAINING ? 4 : 2;
    for (int slot = 0; slot < count; slot++) {
        problem_tensor *tensor = add_operand(b, slot, shape, FILL_POSITIVE);
        if (norm->op == REF_BATCH_NORM_TRAINING && slot >= REF_RUNNING_MEAN)
            tensor->use = USE_UPDATED;
    }
}

static void add_factors(builder *b, const own_step *typed, ref_step *product)
{
    const bool is_linear = product->op == REF_LINEAR;
    const int64_t inputs = size_along(&b->value, is_linear ? -1 : -3);
    const int64_t outputs = product->outputs = product->outputs ? product->outputs : inputs;
    const int taps = product->taps[0] = product->taps[1] = is_linear ? 1 : typed->size;
    add_operand(b, REF_OPERAND,
                is_linear ? (ref_shape){2, {outputs, inputs}}
                          : (ref_shape){4, {inputs, outputs, taps, taps}},
                FILL_WEIGHTS);
    add_operand(b, REF_BIAS, (ref_shape){1, {outputs}}, FILL_POSITIVE);
    b->p->flops += 2 * (double)ref_count(&b->value) * (double)outputs * taps * taps;
}

/* The operand of arithmetic, a mask or a load. A weight is by default along the last axis, a
 * modulation also along the first of three or more, and any other has the value's shape. */
static void add_broadcast_operands(builder *b, const own_step *typed)
{
    const ref_op op = typed->recipe.op;
    const unsigned samples = op == REF_MODULATE && b->value.rank > 2 ? REF_AXIS(0) : 0;
    const ref_shape shape = typed->operand == OPERAND_SHAPE ? typed->operand_shape
                            : op == REF_MUL_OFFSET || op == REF_MODULATE
                                ? shape_along(&b->value, samples | REF_AXIS(-1), true)
                                : b->value;
    const bool is_full = memcmp(shape.size, b->value.size, sizeof shape.size) == 0;
    const fill_kind fill = is_full ? FILL_ACTIVATIONS : FILL_POSITIVE;
    if (typed->operand == OPERAND_USUAL || typed->operand == OPERAND_SHAPE)
        add_operand(b, REF_OPERAND, shape, REF_IS_MASK(op) ? FILL_INDICES : fill)->indices = 2;
    if (op == REF_MODULATE || typed->kind == NF_STEP_WHERE)
        add_operand(b, REF_BIAS, op == REF_MODULATE ? shape : b->value, fill);
}

static void add_special_tensors(builder *b, const own_step *typed, ref_step *step)
{
    const ref_shape *value = &b->value;
    ref_shape shape = *value;
    const int last = value->rank > 0 ? value->rank - 1 : 0;
    if (REF_IS_POOL(step->op)) {
        step->dimensions = value->rank > 5 ? 3 : value->rank > 2 ? value->rank - 2 : 1;
        for (int i = 0; i < step->dimensions; i++)
            step->pool.kernel[i] = typed->size;
    } else if (step->op == REF_CAUSAL_MASK) {
        step->window = typed->size;
        step->offset = size_along(value, -1) - size_along(value, -2);
    } else if (step->op == REF_DROPOUT) {
        add_operand(b, REF_OPERAND, (ref_shape){0}, FILL_INDICES)->indices = INT32_MAX;
    } else if (step->op == REF_ROPE) {
        shape = shape_along(value, step->axes, true);
        shape.size[last] = (value->size[last] + 1) / 2;
        add_operand(b, REF_OPERAND, shape, FILL_POSITIVE);
        add_operand(b, REF_BIAS, shape, FILL_POSITIVE);
    } else if (step->op == REF_CROSS_ENTROPY) {
        ref_special_shape(step, REF_INDICES, value, &shape);
        add_operand(b, REF_INDICES, shape, FILL_INDICES)->indices =
            value->size[ref_axis_of(step, value->rank)];
    } else if (step->op == REF_QUANTIZE) {
        add_operand(b, REF_OPERAND, (ref_shape){0}, FILL_POSITIVE);
    } else if (step->op == REF_QUANTIZE_DYNAMIC) {
        step->group = typed->size;
        shape.size[last] = step->group ? value->size[last] / step->group : 1;
        add_operand(b, REF_OPERAND, shape, FILL_NAN);
    }
}

static void add_tensors(builder *b, const own_step *typed, ref_step *step)
{
    const nf_category category = nf_step_kinds[typed->kind].category;
    if (REF_IS_NORM(step->op))
        add_norm_tensors(b, step);
    else if (REF_IS_PRODUCT(step->op))
        add_factors(b, typed, step);
    else if (category == NF_CATEGORY_OPERAND || category == NF_CATEGORY_MODULATE ||
             category == NF_CATEGORY_WHERE || category == NF_CATEGORY_LOAD)
        add_broadcast_operands(b, typed);
    else if (step->op == REF_PRELU)
        add_operand(b, REF_OPERAND, (ref_shape){1, {size_along(&b->value, 1)}}, FILL_POSITIVE);
    else if (step->op == REF_STORE)
        add_operand(b, REF_OPERAND, b->value, FILL_NAN);
    else if (REF_IS_SPECIAL(step->op))
        add_special_tensors(b, typed, step);
}

static void bind_step(problem *p, int s)
{
    const problem_step *step = &p->chain[s];
    const nf_tensor *operands[REF_SLOTS] = {0};
    for (int t = step->first_operand; t < step->first_operand + step->operand_count; t++)
        operands[p->tensors[t].slot] = &p->tensors[t].argument;
    p->steps[s] = ref_make_step(&step->recipe, operands);
}

/* The reference trusts its axes, so they are checked before it gives any shape. */
static nf_status check_step(const builder *b, const own_step *typed)
{
    const char *name = step_name(typed);
    const ref_op op = typed->recipe.op;
    for (int axis = -NF_MAX_RANK; axis < NF_MAX_RANK; axis++)
        if (typed->recipe.axes & REF_AXIS(axis) && (axis < -b->value.rank || axis >= b->value.rank))
            return nf_fail(NF_ERROR_INVALID, "%s: there is no axis %d in a value of rank %d", name,
                           axis, b->value.rank);
    if (b->p->row->backward && (!REF_HAS_BACKWARD(op) || op == REF_CONV_TRANSPOSE2D))
        return nf_fail(NF_ERROR_INVALID, "%s has no gradient, so it can't go with --backward",
                       name);
    return NF_OK;
}

/* The library judges each step, and says what shape it makes. */
static nf_status add_step(builder *b, const own_step *typed)
{
    problem *p = b->p;
    NF_TRY(check_step(b, typed));
    const int s = p->step_count++;
    ref_step *step = &p->chain[s].recipe;
    p->chain[s] = (problem_step){.recipe = typed->recipe, .first_operand = p->tensor_count};
    step->dtype = step->dtype ? step->dtype : b->dtype;
    add_tensors(b, typed, step);
    if (b->is_too_large)
        return nf_fail(NF_ERROR_INVALID, "%s needs a tensor with too many values",
                       step_name(typed));
    bind_step(p, s);
    const ref_shape input = b->value;
    b->value = (ref_shape){0};
    NF_TRY(nf_output_shape(&p->tensors[TENSOR_X].argument, p->steps, (size_t)p->step_count,
                           &b->value.rank, b->value.size));
    memset(b->value.size + b->value.rank, 0, (NF_MAX_RANK - b->value.rank) * sizeof(int64_t));
    p->chain[s].result = b->value;
    if (p->row->backward &&
        (step->op <= REF_BATCH_NORM_TRAINING || step->op == REF_CROSS_ENTROPY)) {
        step->stats = REF_SAVE_STATS;
        add_operand(b, REF_RECORDS, ref_norm_shape(step, REF_RECORDS, &input), FILL_NAN)->use =
            USE_READ;
    }
    return NF_OK;
}

static void add_gradient(problem *p, int t, bool is_given)
{
    problem_tensor *of = &p->tensors[t];
    of->gradient = p->tensor_count;
    p->tensors[p->tensor_count++] =
        (problem_tensor){.use = is_given ? USE_READ : USE_WRITTEN,
                         .view = of->view,
                         .fill = is_given ? FILL_ACTIVATIONS : FILL_NAN};
}

static void add_gradients(problem *p)
{
    add_gradient(p, TENSOR_X, false);
    for (const problem_step *step = p->chain; step < p->chain + p->step_count; step++) {
        for (int t = step->first_operand; t < step->first_operand + step->operand_count; t++) {
            const ref_role role = ref_role_of(&step->recipe, p->tensors[t].slot);
            if (!role.is_constant && p->tensors[t].slot != REF_RECORDS)
                add_gradient(p, t, role.is_output);
            if (p->tensors[t].use & USE_WRITTEN)
                p->tensors[t].use = USE_NONE;
        }
    }
}

nf_status chain_describe(problem *p, nf_dtype dtype)
{
    const own_chain *chain = p->row->own;
    builder b = {.p = p, .dtype = dtype, .value = p->value};
    add_tensor(&b, b.value, dtype, FILL_ACTIVATIONS, true);
    p->tensor_count = FIRST_OPERAND;
    for (int s = 0; s < chain->count; s++)
        NF_TRY(add_step(&b, &chain->steps[s]));

    const ref_step *last = &p->chain[chain->count - 1].recipe;
    const bool gives_positions = last->op == REF_ARGMAX || last->op == REF_ARGMIN;
    p->tensors[TENSOR_Y] = *add_tensor(&b, b.value,
                                       REF_IS_QUANTIZER(last->op) ? last->dtype
                                       : gives_positions          ? NF_I64
                                                                  : dtype,
                                       p->row->backward ? FILL_ACTIVATIONS : FILL_NAN, true);
    p->tensor_count--;
    if (b.is_too_large)
        return nf_fail(NF_ERROR_INVALID, "the chain's result has too many values");
    if (p->row->backward) {
        add_gradients(p);
        p->flops *= 2;
    }
    return NF_OK;
}

void chain_bind(problem *p)
{
    for (int s = 0; s < p->step_count; s++)
        bind_step(p, s);
    backward_bind_gradients(p);
}

nf_status chain_prepare_backward(problem *p, nf_stream *stream)
{
    /* Backward needs no y, so dy lends it room. */
    const problem_tensor *x = &p->tensors[TENSOR_X], *dy = &p->tensors[TENSOR_Y];
    NF_TRY(nf_run(stream, &x->argument, p->steps, (size_t)p->step_count, &dy->argument));
    NF_TRY(fill_storage(stream, &dy->storage, dy->fill, TENSOR_Y));
    return nf_backward_prepare(stream, &x->argument, p->steps, (size_t)p->step_count, &dy->argument,
                               p->gradients, p->gradient_count);
}
