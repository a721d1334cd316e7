#include "forward/generator.h"

#include "harness/geometry.h"

enum { LOG2_MOST_ELEMENTS = 20, MOST_PROGRAM_ELEMENTS = 50000 };

static float between(generator *g, double low, double high)
{
    return (float)(low + (high - low) * ref_uniform(&g->state));
}

static ref_shape random_shape(generator *g, int64_t budget)
{
    static const int sizes[] = {1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 12, 16, 17, 24, 32, 33, 64, 100, 128};
    ref_shape shape = {.rank = one_in(g, 8) ? below(g, NF_MAX_RANK + 1) : 2 + below(g, 3)};
    int first = below(g, NF_MAX_RANK);
    for (int i = 0; i < shape.rank; i++) {
        int64_t size = sizes[below(g, shape.rank > 4 ? 6 : COUNT(sizes))];
        if (size > budget || (i == shape.rank - 1 && one_in(g, 3)))
            size = 1 + below(g, budget);
        shape.size[(first + i) % shape.rank] = size;
        budget /= size;
    }
    return shape;
}

static layout random_layout(generator *g, bool is_written)
{
    layout made = {.shift = one_in(g, 4) ? below(g, 8) : 0};
    if (one_in(g, 4)) {
        strcpy(made.order, "02345671");
    } else if (one_in(g, 6)) {
        for (int i = 0; i < NF_MAX_RANK; i++) {
            int j = below(g, i + 1);
            made.order[i] = made.order[j];
            made.order[j] = (char)('0' + i);
        }
    }
    if (one_in(g, 4)) {
        for (int axis = 0; axis < 4; axis++) {
            made.gap[axis] = one_in(g, 3) ? 1 + below(g, 4) : 0;
            made.reversed |= one_in(g, 6) ? AXIS(axis) : 0;
            made.repeated |= !is_written && one_in(g, 10) ? AXIS(axis) : 0;
        }
        made.spacing = one_in(g, 5) ? 2 : 1;
    }
    return made;
}

static gradient_spec random_gradient(generator *g)
{
    gradient_spec spec = {.mode = one_in(g, 4)   ? GRADIENT_NONE
                                  : one_in(g, 4) ? GRADIENT_ADDED
                                                 : GRADIENT_WRITTEN};
    if (one_in(g, 3))
        spec.dtype = all_dtypes[below(g, 3)];
    if (one_in(g, 3))
        spec.layout = random_layout(g, true);
    return spec;
}

tensor_spec random_tensor(generator *g, unsigned along, bool is_written)
{
    tensor_spec spec = {.along = along};
    if (one_in(g, 3))
        spec.dtype = all_dtypes[below(g, 3)];
    if (one_in(g, 2))
        spec.layout = random_layout(g, is_written);
    spec.gradient = random_gradient(g);
    return spec;
}

unsigned random_axes(generator *g)
{
    int rank = g->value.rank;
    if (rank > 0 && one_in(g, 3))
        return LAST;
    unsigned axes = 0;
    for (int axis = 0; axis < rank; axis++)
        if (one_in(g, 2))
            axes |= AXIS(one_in(g, 2) ? axis : axis - rank);
    return axes;
}

/* Where the shape doesn't allow the norm that was drawn, LayerNorm stands in. */
static ref_op allowed_norm(const generator *g, ref_op op)
{
    const ref_shape *shape = &g->value;
    if (op <= REF_RMS_NORM)
        return op;
    if (shape->rank < 2)
        return REF_LAYER_NORM;
    int64_t per_channel = ref_count(shape) / shape->size[1];
    if ((op == REF_INSTANCE_NORM && per_channel == shape->size[0]) ||
        (op == REF_BATCH_NORM_TRAINING && per_channel == 1))
        return REF_LAYER_NORM;
    return op;
}

static void finish_norm(generator *g, case_step *made)
{
    ref_step *step = &made->step;
    step->op = allowed_norm(g, step->op);
    step->momentum = between(g, 0, 1);
    if (step->op == REF_GROUP_NORM) {
        step->groups = 1 + below(g, g->value.size[1]);
        while (g->value.size[1] % step->groups)
            step->groups--;
    }
    if (!one_in(g, 4))
        made->operand = random_tensor(g, EVERY_AXIS, false);
    if (step->op != REF_RMS_NORM && !one_in(g, 4))
        made->bias = random_tensor(g, EVERY_AXIS, false);
    if (step->op == REF_BATCH_NORM || (step->op == REF_BATCH_NORM_TRAINING && one_in(g, 2))) {
        made->running_mean = random_tensor(g, EVERY_AXIS, true);
        made->running_var = random_tensor(g, EVERY_AXIS, true);
    }
    if (step->op != REF_BATCH_NORM && g->value.rank < NF_MAX_RANK && one_in(g, 4)) {
        step->stats = one_in(g, 2) ? REF_SAVE_STATS : REF_USE_STATS;
        made->records.along = EVERY_AXIS;
        made->records.layout.shift = below(g, 2);
        made->records.gradient.mode = below(g, GRADIENT_GIVEN + 1);
        made->records.gradient.layout.shift = below(g, 2);
    }
}

static case_step random_statistic(generator *g)
{
    static const float orders[] = {2, 2, 1, 3, 0.5f, -1, INFINITY, -INFINITY};
    case_step made = {.step.op = op_between(g, REF_LAYER_NORM, REF_LAST_REDUCTION)};
    made.step.axes = random_axes(g);
    made.step.keep_axes = one_in(g, 2);
    made.step.eps = one_in(g, 2) ? 1e-5f : 0.1f;
    made.step.a =
        made.step.op == REF_VECTOR_NORM ? orders[below(g, COUNT(orders))] : (float)below(g, 2);
    if (REF_IS_NORM(made.step.op))
        finish_norm(g, &made);
    const bool is_softmax = made.step.op == REF_SOFTMAX || made.step.op == REF_LOG_SOFTMAX;
    if (is_softmax && g->value.rank < NF_MAX_RANK && one_in(g, 3)) {
        made.step.stats = REF_SAVE_STATS;
        made.records.along = EVERY_AXIS;
    }
    return made;
}

/* A shape that broadcasts the value along its axes of size 1, and perhaps along a new one. */
static ref_shape growing_shape(generator *g)
{
    ref_shape shape = {0};
    if (g->value.rank == 0 || (g->value.rank < NF_MAX_RANK && one_in(g, 2)))
        shape.size[shape.rank++] = 2 + below(g, 2);
    for (int axis = 0, grown = 0; axis < g->value.rank; axis++) {
        int64_t size = g->value.size[axis];
        shape.size[shape.rank++] = size == 1 && grown++ < 2 ? 2 + below(g, 3)
                                   : one_in(g, 2)           ? size
                                                            : 1;
    }
    return shape;
}

static bool has_shape_of_x(const generator *g)
{
    const ref_shape *x = &g->draft->c.x.shape;
    return x->rank == g->value.rank &&
           memcmp(x->size, g->value.size, (size_t)x->rank * sizeof *x->size) == 0;
}

/* Now and then the operand grows the value, or is x or another step's operand. */
static void vary_operand(generator *g, tensor_spec *operand)
{
    if (ref_count(&g->value) < 5000 && one_in(g, 8)) {
        operand->shape = growing_shape(g);
        g->value = ref_broadcast_shape(&g->value, &operand->shape);
    } else if (has_shape_of_x(g) && one_in(g, 5)) {
        operand->name = one_in(g, 2) && REF_IS_FLOATING(g->draft->c.x.dtype) ? 'x' : 's';
    }
}

static case_step random_arithmetic(generator *g)
{
    case_step made = {.step.op = op_between(g, REF_ADD, REF_STORE)};
    ref_op op = made.step.op;
    made.step.a = op == REF_MINIMUM ? between(g, 1, 3) : between(g, -1.5, -0.5);
    made.step.dtype = all_dtypes[below(g, 3)];
    if (op == REF_NEG || op == REF_ROUND || (op <= REF_MAXIMUM && one_in(g, 3)))
        return made;
    unsigned along = op == REF_STORE || one_in(g, 3) ? EVERY_AXIS : random_axes(g) | NO_AXIS;
    /* A weight of rank 1 would mean the channels, and not the last axis. */
    if (op == REF_PRELU)
        along = g->value.rank >= 2 ? along | AXIS(-2) : NO_AXIS;
    made.operand = random_tensor(g, along, op == REF_STORE);
    if (op <= REF_MUL_OFFSET && op != REF_DIV)
        vary_operand(g, &made.operand);
    if (!made.operand.name && (op == REF_STORE || (op <= REF_MAXIMUM && op != REF_DIV)))
        vary_dtype(g, &made.operand);
    if (op == REF_MODULATE)
        made.bias = random_tensor(g, random_axes(g), false);
    return made;
}

static case_step random_activation(generator *g)
{
    case_step made = {.step.op = op_between(g, REF_FIRST_UNARY, REF_LAST_UNARY)};
    bool clamps = made.step.op == REF_CLAMP || made.step.op == REF_HARDTANH;
    made.step.a = clamps ? between(g, -2, 0) : between(g, 0.2, 2);
    made.step.b = clamps ? between(g, 1, 3) : 20;
    int axis = g->value.rank > 0 ? below(g, g->value.rank) : -1;
    if (REF_IS_ACTIVATION(made.step.op) && axis >= 0 && g->value.size[axis] % 2 == 0 &&
        one_in(g, 5)) {
        made.step.gate = one_in(g, 2) ? NF_FIRST_HALF : NF_SECOND_HALF;
        made.step.gate_axis = one_in(g, 2) ? axis : axis - g->value.rank;
    }
    return made;
}

static void make_convolution(generator *g, ref_step *step)
{
    const int64_t *image = &g->value.size[g->value.rank - 3];
    step->op = REF_CONV_TRANSPOSE2D;
    step->groups = image[0] % 2 == 0 && one_in(g, 2) ? 2 : 1;
    step->outputs = step->groups * (int64_t)(1 + below(g, image[0] < 6 ? image[0] + 1 : 6));
    for (int axis = 0; axis < 2; axis++) {
        step->taps[axis] = 1 + below(g, 3);
        step->stride[axis] = 1 + one_in(g, 3);
        step->dilation[axis] = 1 + one_in(g, 4);
        step->output_padding[axis] = below(g, step->stride[axis]);
        step->padding[axis] = image[1 + axis] > 2 && one_in(g, 4);
    }
}

/* The result is at most a few times as large as the value. */
static case_step random_product(generator *g)
{
    case_step made = {.step.op = REF_LINEAR};
    int64_t features = g->value.size[g->value.rank - 1];
    made.step.outputs = 1 + below(g, features < 40 ? 2 * features : 80);
    if (!g->kind.backward && (g->value.rank == 3 || g->value.rank == 4) && one_in(g, 2))
        make_convolution(g, &made.step);
    made.operand = random_tensor(g, EVERY_AXIS, false);
    if (!one_in(g, 4))
        made.bias = random_tensor(g, EVERY_AXIS, false);
    return made;
}

static case_step random_step(generator *g, int length)
{
    const draft *d = g->draft;
    if (d->step_count > 0 && d->steps[d->step_count - 1].step.op == REF_CONV_TRANSPOSE2D &&
        one_in(g, 3))
        return (case_step){.step = {.op = op_between(g, REF_SUM, REF_MEAN),
                                    .axes = AXIS(-2) | LAST | (one_in(g, 4) ? AXIS(0) : 0),
                                    .keep_axes = one_in(g, 2)}};
    if (g->kind.with_products && g->value.rank > 0 && ref_count(&g->value) < 30000 &&
        one_in(g, 1 + length / 2))
        return random_product(g);
    case_step made;
    if (g->kind.with_special_steps && one_in(g, 2 + length / 12) && draw_special(g, &made))
        return made;
    if (one_in(g, 2 + length / 5))
        return random_statistic(g);
    return one_in(g, 3) ? random_activation(g) : random_arithmetic(g);
}

/* Kept values ---------------------------------------------------------------------------------- */

static void add(generator *g, case_step made)
{
    g->value = ref_result_shape(&made.step, &g->value);
    draft_add(g->draft, made);
}

static void add_keep(generator *g)
{
    const bool is_new = g->kept_count == 0 || (g->kept_count < NF_MAX_KEPT && !one_in(g, 6));
    const int number = is_new ? g->kept_count++ : below(g, g->kept_count);
    g->kept[number] = g->value;
    add(g, (case_step)KEEP_AS(number));
}

static bool combines_with_value(const generator *g, const ref_shape *shape)
{
    for (int back = 1; back <= shape->rank && back <= g->value.rank; back++) {
        const int64_t a = shape->size[shape->rank - back], b = g->value.size[g->value.rank - back];
        if (a != b && a != 1 && b != 1)
            return false;
    }
    const ref_shape both = ref_broadcast_shape(shape, &g->value);
    const int64_t count = ref_count(&both);
    return count <= MOST_PROGRAM_ELEMENTS || count <= ref_count(&g->draft->c.x.shape);
}

static void add_use(generator *g, int number)
{
    case_step made = WITH_KEPT(LOAD, number);
    const ref_shape *shape = &g->kept[number];
    if (one_in(g, 8) || !combines_with_value(g, shape)) {
        g->value = *shape;
    } else {
        made.step.op = op_between(g, REF_ADD, REF_MODULATE);
        made.step.a = 1;
        if (made.step.op == REF_MODULATE && one_in(g, 2))
            made.step.kept[REF_BIAS] = number + 1;
        if (g->kind.with_special_steps && one_in(g, 4))
            made = (case_step)OP(WHERE, .operand = {ALONG(random_axes(g) | NO_AXIS)},
                                 .step.kept = {0, number + 1});
        g->value = ref_broadcast_shape(&g->value, shape);
    }
    add(g, made);
}

static void add_load(generator *g)
{
    case_step made = {.step.op = REF_LOAD, .operand = random_tensor(g, NO_AXIS, false)};
    made.operand.shape = g->value;
    for (int axis = 0, shrinks = one_in(g, 2); shrinks && axis < g->value.rank; axis++)
        made.operand.shape.size[axis] = one_in(g, 2) ? 1 : g->value.size[axis];
    g->value = made.operand.shape;
    vary_dtype(g, &made.operand);
    add(g, made);
}

static case_step shared_statistic(generator *g)
{
    case_step made = random_statistic(g);
    if (g->value.rank == g->draft->c.x.shape.rank && !one_in(g, 6)) {
        made.step.axes = g->axes;
        made.step.keep_axes = true;
    }
    return made;
}

/* Keeps the value, goes on from it or from a tensor, and takes it again: at most five steps. */
static void add_branch(generator *g, int length)
{
    add_keep(g);
    const int number = g->draft->steps[g->draft->step_count - 1].step.kept[REF_OPERAND] - 1;
    if (one_in(g, 4))
        add_load(g);
    else if (!one_in(g, 3))
        add(g, shared_statistic(g));
    for (int i = below(g, 3); i > 0; i--)
        add(g, one_in(g, 2) ? random_activation(g) : random_step(g, length + 20));
    add_use(g, one_in(g, 5) ? below(g, g->kept_count) : number);
}

static void add_program(generator *g, int length)
{
    enum { LONGEST_BRANCH = 5 };
    while (g->draft->step_count < length) {
        const int choice = below(g, 8);
        if (choice < 4 && g->draft->step_count + LONGEST_BRANCH <= NF_MAX_STEPS)
            add_branch(g, length);
        else if (choice == 4 && g->kept_count > 0)
            add_use(g, below(g, g->kept_count));
        else if (choice == 5)
            add(g, shared_statistic(g));
        else
            add(g, random_step(g, length + 20));
    }
}

/* Whole cases ---------------------------------------------------------------------------------- */

static void end_case(generator *g)
{
    case_step made;
    if (g->kind.with_special_steps && one_in(g, 3) && draw_ending(g, &made))
        add(g, made);
    else if (!g->kind.backward)
        vary_dtype(g, &g->draft->c.y);
}

void draw_case(generator *g, int length)
{
    test_case c = {.name = g->draft->name, .dtype = all_dtypes[below(g, 3)]};
    c.seed = ref_random(&g->state);
    c.x = random_tensor(g, 0, false);
    c.x.name = 'x';
    c.y = random_tensor(g, 0, !g->kind.backward);
    c.backward = g->kind.backward;
    vary_dtype(g, &c.x);
    bool large = length <= 6 && one_in(g, 12);
    g->value = c.x.shape = random_shape(g, large ? 200000 : 20000 / (length + 2));
    draft_begin(g->draft, &c);
    g->kept_count = 0;
    if (g->kind.with_kept_values) {
        g->axes = random_axes(g);
        add_program(g, length);
    }
    while (g->draft->step_count < length)
        add(g, random_step(g, length));
    end_case(g);
}

/* Most operands lie in whole vectors, so that the kernels' fast accesses are met often. */
static case_step random_pointwise(generator *g)
{
    case_step made;
    if (!g->kind.with_special_steps || one_in(g, 2) || !draw_selection(g, &made))
        made = one_in(g, 3) ? random_activation(g) : random_arithmetic(g);
    if (!one_in(g, 4))
        made.operand.layout = made.operand.gradient.layout = g->draft->c.x.layout;
    return made;
}

void draw_layer(generator *g)
{
    const test_case *geometry = &geometries[below(g, (int64_t)geometry_count)];
    const int64_t elements = (int64_t)exp2f(between(g, 7, LOG2_MOST_ELEMENTS));
    const int64_t length = 1 + length_for(geometry, elements), unit = one_in(g, 4) ? 1 : 8;
    draft *d = g->draft;
    draft layer;
    draft_geometry(&layer, geometry, (length + unit) / unit * unit, all_dtypes[below(g, 3)]);
    if (takes_any_statistic(geometry) && one_in(g, 2)) {
        const ref_op op = op_between(g, REF_LAYER_NORM, REF_VAR);
        draft_statistic(&layer, REF_IS_NORM(op) ? REF_RMS_NORM : op);
    }
    test_case c = {.name = d->name, .dtype = layer.c.dtype, .x = layer.c.x};
    c.x.name = 'x';
    c.seed = ref_random(&g->state);
    c.backward = g->kind.backward;
    c.y.dtype = one_in(g, 4) ? all_dtypes[below(g, 3)] : c.dtype;
    c.y.layout = c.x.layout;
    g->value = c.x.shape;
    draft_begin(d, &c);

    g->kept_count = 0;
    if (g->kind.with_kept_values) {
        const unsigned axes = layer.steps[0].step.axes;
        g->axes = axes ? axes : LAST;
        add_program(g, 2 + below(g, 8));
        end_case(g);
        return;
    }
    const int before = below(g, 4), after = below(g, one_in(g, 8) ? 8 : 4);
    for (int i = 0; i < before + layer.step_count + after; i++) {
        const bool is_own = i >= before && i < before + layer.step_count;
        const ref_shape shape = g->value;
        case_step made = is_own ? layer.steps[i - before] : random_pointwise(g);
        /* The layer's steps are written for the shape of x. */
        if (i < before && (made.step.gate || made.operand.shape.rank)) {
            made = (case_step)WITH(ADD, ALONG(AXIS(1)));
            g->value = shape;
        }
        if (is_own && made.step.op <= REF_RMS_NORM && g->kind.backward && one_in(g, 2)) {
            made.step.stats = REF_SAVE_STATS;
            made.records.along = EVERY_AXIS;
        }
        add(g, made);
    }
    end_case(g);
}
