/* ONNX's conformance cases. Each is also held to the reference, so they vouch for it too. */
#include "harness/onnx_file.h"
#include "harness/routes.h"

/* Completes the chain, which has its first step's op and is otherwise zero. */
typedef void translator(const onnx_case *from, case_step *step);

static tensor_spec input(const onnx_case *from, int slot)
{
    const ref_array *array = &from->in[slot];
    if (!array->value)
        return (tensor_spec){0};
    return (tensor_spec){.shape = array->shape, .data = {array->value, ref_count(&array->shape)}};
}

static float attribute(const onnx_case *from, const char *name, double otherwise)
{
    return (float)onnx_number(from, name, otherwise);
}

static unsigned axes_from(const onnx_case *from, int first)
{
    int rank = from->in[0].shape.rank;
    return AXIS(rank) - AXIS(first < 0 ? first + rank : first);
}

static void norm(const onnx_case *from, case_step *step)
{
    step->step.eps = attribute(from, "epsilon", 1e-5);
    step->step.axes = axes_from(from, (int)attribute(from, "axis", -1));
    step->step.groups = (int)attribute(from, "num_groups", 0);
    step->operand = input(from, 1);
    step->bias = input(from, 2);
    step->running_mean = input(from, 3);
    step->running_var = input(from, 4);
    if (attribute(from, "training_mode", 0) != 0) {
        step->step.op = REF_BATCH_NORM_TRAINING;
        step->step.momentum = 1 - attribute(from, "momentum", 0.9);
    }
    if (step->step.op == REF_LAYER_NORM) {
        step->step.stats = REF_SAVE_STATS;
        step->records.along = EVERY_AXIS;
    }
}

static void reduction(const onnx_case *from, case_step *step)
{
    step->step.keep_axes = attribute(from, "keepdims", 1) != 0;
    const numbers axes = input(from, 1).data;
    for (int64_t i = 0; i < axes.count; i++)
        step->step.axes |= AXIS((int)axes.values[i]);
    if (axes.count == 0 && attribute(from, "noop_with_empty_axes", 0) == 0)
        step->step.axes = axes_from(from, 0);
}

static void pool(const onnx_case *from, case_step *step)
{
    step->step.axes = axes_from(from, 2);
    step->step.keep_axes = true;
}

static void along_one_axis(const onnx_case *from, case_step *step)
{
    step->step.axes = AXIS((int)attribute(from, "axis", -1));
    step->step.eps = 1e-12f;
    if (attribute(from, "p", 2) == 1)
        step->step.op = REF_L1_NORMALIZE;
}

static void activation(const onnx_case *from, case_step *step)
{
    step->step.a = attribute(from, "alpha", step->step.op == REF_LEAKY_RELU ? 0.01 : 1);
    step->step.b = 20;
    if (strcmp(onnx_text(from, "approximate", "none"), "tanh") == 0)
        step->step.op = REF_GELU_TANH;
    require(step->step.op != REF_SILU || step->step.a == 1);
}

static void clip(const onnx_case *from, case_step *step)
{
    step->step.a = from->in[1].value ? (float)from->in[1].value[0] : -INFINITY;
    step->step.b = from->in[2].value ? (float)from->in[2].value[0] : INFINITY;
}

static void prelu(const onnx_case *from, case_step *step)
{
    step->operand = input(from, 1);
    if (step->operand.shape.rank == 1) /* ONNX means the last axis, and PyTorch the channels */
        step->operand.shape = (ref_shape)SIZES(1, step->operand.shape.size[0]);
}

static void selu(const onnx_case *from, case_step *step)
{
    if (from->attribute_count == 0)
        return;
    step[0] = (case_step)SCALAR(ELU, attribute(from, "alpha", 1.67326319));
    step[1] = (case_step)SCALAR(MUL, attribute(from, "gamma", 1.05070102));
}

static void hard_sigmoid(const onnx_case *from, case_step *step)
{
    step->step.a = attribute(from, "alpha", 0.2);
    step[1] = (case_step)SCALAR(ADD, attribute(from, "beta", 0.5));
    step[2] = (case_step)OP(CLAMP, .step.b = 1);
}

static void transpose(ref_array *matrix)
{
    ref_array stored = ref_copy(matrix);
    int64_t rows = matrix->shape.size[0], columns = matrix->shape.size[1];
    for (int64_t i = 0; i < rows * columns; i++)
        matrix->value[i] = stored.value[i % columns * rows + i / columns];
    ref_free(&stored);
}

/* A transposed view of the input, which lies in memory as ONNX has it. */
static tensor_spec matrix(const onnx_case *from, int slot, bool transposed)
{
    tensor_spec spec = input(from, slot);
    spec.layout = transposed ? (layout){.order = "10"} : (layout){.order = "01"};
    if (transposed) {
        spec.shape = (ref_shape)SIZES(spec.shape.size[1], spec.shape.size[0]);
        spec.edit = transpose;
    }
    return spec;
}

/* alpha * A * B + beta * C */
static void gemm(const onnx_case *from, case_step *step)
{
    float alpha = attribute(from, "alpha", 1), beta = attribute(from, "beta", 1);
    step->operand = matrix(from, 1, attribute(from, "transB", 0) == 0);
    step->step.outputs = step->operand.shape.size[0];
    step[1] = (case_step)SCALAR(MUL, alpha / beta);
    step[2] = (case_step)OP(ADD, .operand = input(from, 2));
    step[3] = (case_step)SCALAR(MUL, beta);
}

static void conv_transpose(const onnx_case *from, case_step *step)
{
    step->operand = input(from, 1);
    step->bias = input(from, 2);
    step->step.groups = (int)attribute(from, "group", 1);
    step->step.outputs = step->operand.shape.size[1] * step->step.groups;
    step->step.taps[0] = (int)step->operand.shape.size[2];
    step->step.taps[1] = (int)step->operand.shape.size[3];
    onnx_pair(from, "strides", step->step.stride);
    onnx_pair(from, "pads", step->step.padding);
    onnx_pair(from, "output_padding", step->step.output_padding);
    onnx_pair(from, "dilations", step->step.dilation);
}

/* 132 cases. Those of Pow have a tensor of exponents. */
static const struct onnx_operator {
    const char *name;
    int case_count;
    ref_op op;
    translator *translate;
} operators[] = {
    {"Abs", 1, REF_ABS, activation},
    {"BatchNormalization", 3, REF_BATCH_NORM, norm},
    {"Clip", 6, REF_CLAMP, clip},
    {"ConvTranspose", 4, REF_CONV_TRANSPOSE2D, conv_transpose},
    {"Elu", 2, REF_ELU, activation},
    {"Erf", 1, REF_ERF, activation},
    {"Gelu", 3, REF_GELU, activation},
    {"Gemm", 8, REF_LINEAR, gemm},
    {"GlobalAveragePool", 2, REF_MEAN, pool},
    {"GroupNormalization", 2, REF_GROUP_NORM, norm},
    {"HardSigmoid", 2, REF_MUL, hard_sigmoid},
    {"HardSwish", 1, REF_HARDSWISH, activation},
    {"InstanceNormalization", 2, REF_INSTANCE_NORM, norm},
    {"LayerNormalization", 13, REF_LAYER_NORM, norm},
    {"LeakyRelu", 2, REF_LEAKY_RELU, activation},
    {"Log", 2, REF_LOG, activation},
    {"LogSoftmax", 5, REF_LOG_SOFTMAX, along_one_axis},
    {"LpNormalization", 4, REF_L2_NORMALIZE, along_one_axis},
    {"Mish", 1, REF_MISH, activation},
    {"PRelu", 2, REF_PRELU, prelu},
    {"RMSNormalization", 13, REF_RMS_NORM, norm},
    {"Reciprocal", 2, REF_RECIPROCAL, activation},
    {"ReduceLogSumExp", 6, REF_LOGSUMEXP, reduction},
    {"ReduceMax", 6, REF_AMAX, reduction},
    {"ReduceMean", 6, REF_MEAN, reduction},
    {"ReduceMin", 6, REF_AMIN, reduction},
    {"ReduceSum", 8, REF_SUM, reduction},
    {"Relu", 1, REF_RELU, activation},
    {"Selu", 2, REF_SELU, selu},
    {"Sigmoid", 2, REF_SIGMOID, activation},
    {"Softmax", 5, REF_SOFTMAX, along_one_axis},
    {"Softplus", 2, REF_SOFTPLUS, activation},
    {"Softsign", 2, REF_SOFTSIGN, activation},
    {"Sqrt", 2, REF_SQRT, activation},
    {"Swish", 1, REF_SILU, activation},
    {"Tanh", 2, REF_TANH, activation},
};

/* Element i of ONNX's output `slot`, from what the library wrote. */
static double output(const trial *t, int slot, int64_t i)
{
    const ref_step *step = &t->c->steps[0].step;
    if (slot == 0)
        return ref_read(t->y->result, NF_F32, i);
    if (step->op == REF_LAYER_NORM) {
        const nf_stats *record = (const nf_stats *)t->tensors[0][REF_RECORDS]->result + i;
        return slot == 1 ? record->mean : 1 / sqrt((double)record->m2 / record->count + step->eps);
    }
    const buffer *running = t->tensors[0][slot == 1 ? REF_RUNNING_MEAN : REF_RUNNING_VAR];
    double moved = ref_read(running->result, NF_F32, i);
    if (slot == 1)
        return moved;
    /* ONNX moves towards the biased variance. */
    double old = (1 - step->momentum) * running->before.value[i];
    double count = (double)ref_count(&t->x->spec.shape) / (double)t->x->spec.shape.size[1];
    return old + (moved - old) * (count - 1) / count;
}

static void check_outputs(const trial *t, const onnx_case *from)
{
    const ref_shape *shape = &t->y->spec.shape;
    assert_int_equal(shape->rank, from->out[0].shape.rank);
    assert_memory_equal(shape->size, from->out[0].shape.size, sizeof shape->size);
    for (int slot = 0; slot < ONNX_MAX_SLOTS && from->out[slot].value; slot++) {
        for (int64_t i = 0; i < ref_count(&from->out[slot].shape); i++) {
            double got = output(t, slot, i), want = from->out[slot].value[i];
            if (isfinite(want) ? fabs(got - want) <= 1e-3 * fabs(want) + 1e-6
                               : got == want || (isnan(got) && isnan(want)))
                continue;
            char fault[FAULT_TEXT];
            snprintf(fault, sizeof fault, "output %d at %d: got %.9g, ONNX has %.9g", slot, (int)i,
                     got, want);
            trial_report(t, fault);
            return;
        }
    }
}

static void check_operator(const void *row)
{
    const struct onnx_operator *kind = row;
    if (!target.onnx_folder)
        end_skipped("no --onnx folder");
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.txt", target.onnx_folder, kind->name);
    FILE *file = fopen(path, "r");
    if (!file) {
        report_failure("can't open %s", path);
        return;
    }
    int count = 0;
    for (onnx_case from; onnx_read(file, &from); onnx_free(&from), count++) {
        case_step steps[5] = {{.step.op = kind->op}};
        kind->translate(&from, steps);
        test_case c = {from.name, .x = input(&from, 0), .steps = steps};
        if (attribute(&from, "transA", 0) != 0)
            c.x = matrix(&from, 0, true);
        trial *t = trial_open(&c);
        for (int route = 0; trial_take_route(t, route); route++) {
            if (trial_load(t) && trial_run(t))
                check_outputs(t, &from);
        }
        trial_close(t);
    }
    fclose(file);
    assert_int_equal(count, kind->case_count);
}

void add_onnx_tests(void)
{
    for (size_t i = 0; i < COUNT(operators); i++)
        add_row_test(NULL, operators[i].name, check_operator, &operators[i], FULL_RUN);
}
