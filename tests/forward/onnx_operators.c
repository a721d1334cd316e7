#include "forward/onnx_operators.h"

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
    onnx_integers(from, "strides", 2, step->step.stride);
    onnx_integers(from, "pads", 2, step->step.padding);
    onnx_integers(from, "output_padding", 2, step->step.output_padding);
    onnx_integers(from, "dilations", 2, step->step.dilation);
}

static void length_1(const onnx_case *from, case_step *step)
{
    reduction(from, step);
    step->step.a = 1;
}

static void length_2(const onnx_case *from, case_step *step)
{
    reduction(from, step);
    step->step.a = 2;
}

/* The exponents are a tensor, and no base is negative: exp(log(x) * exponent). */
static void power(const onnx_case *from, case_step *step)
{
    step[1] = (case_step)OP(MUL, .operand = input(from, 1));
    step[2] = (case_step)OP(EXP);
}

static void position(const onnx_case *from, case_step *step)
{
    step->step.axes = AXIS((int)attribute(from, "axis", 0));
    step->step.keep_axes = attribute(from, "keepdims", 1) != 0;
}

/* The cases pad both ends alike. */
static void windows(const onnx_case *from, case_step *step)
{
    const int dimensions = step->step.dimensions = from->in[0].shape.rank - 2;
    nf_pool_options *options = &step->step.pool;
    *options = (nf_pool_options){.stride = {1, 1, 1}};
    onnx_integers(from, "kernel_shape", dimensions, options->kernel);
    onnx_integers(from, "strides", dimensions, options->stride);
    onnx_integers(from, "pads", dimensions, options->padding);
    onnx_integers(from, "dilations", dimensions, options->dilation);
    options->ceil_mode = attribute(from, "ceil_mode", 0) != 0;
    options->exclude_padding =
        step->step.op == REF_AVG_POOL && attribute(from, "count_include_pad", 0) == 0;
}

static void one_window(const onnx_case *from, case_step *step)
{
    step->step.dimensions = from->in[0].shape.rank - 2;
    step->step.pool = (nf_pool_options){.kernel = {1, 1, 1}};
}

static void cast(const onnx_case *from, case_step *step)
{
    enum { ONNX_E4M3 = 17 };
    static const double one = 1;
    step->step.dtype = attribute(from, "to", 0) == ONNX_E4M3 ? NF_F8_E4M3 : NF_F8_E5M2;
    step->operand = (tensor_spec){ALONG(NO_AXIS), .data = {&one, 1}};
}

/* Makes a (batch, tokens, ...) tensor broadcast over the heads. */
static void add_heads_axis(ref_shape *shape, int axis)
{
    for (int at = shape->rank++; at > axis; at--)
        shape->size[at] = shape->size[at - 1];
    shape->size[axis] = 1;
}

static void rotary(const onnx_case *from, case_step *step)
{
    const int heads_axis = from->in[0].shape.rank == 4 ? 1 : 2;
    step->step.interleaved = attribute(from, "interleaved", 0) != 0;
    step->operand = input(from, 1);
    step->bias = input(from, 2);
    step->indices = input(from, 3);
    if (from->in[3].value) {
        add_heads_axis(&step->indices.shape, heads_axis);
    } else {
        add_heads_axis(&step->operand.shape, heads_axis);
        add_heads_axis(&step->bias.shape, heads_axis);
    }
}

static void loss(const onnx_case *from, case_step *step)
{
    const char *how = onnx_text(from, "reduction", "mean");
    step->step.axes = AXIS(1);
    step->step.reduction = strcmp(how, "none") == 0  ? NF_NO_REDUCTION
                           : strcmp(how, "sum") == 0 ? NF_SUM
                                                     : NF_MEAN;
    step->step.ignore_index = (int64_t)attribute(from, "ignore_index", -100);
    step->indices = input(from, 1);
    step->operand = input(from, 2);
}

ref_shape onnx_shape(const onnx_case *from, const ref_array *array)
{
    const int64_t heads = (int64_t)attribute(from, "num_heads", 0), *size = array->shape.size;
    return heads ? (ref_shape){4, {size[0], size[1], heads, size[2] / heads}} : array->shape;
}

tensor_spec onnx_x(const onnx_case *from)
{
    if (attribute(from, "transA", 0) != 0)
        return matrix(from, 0, true);
    tensor_spec x = input(from, 0);
    x.shape = onnx_shape(from, &from->in[0]);
    return x;
}

/* 192 cases. */
const onnx_operator onnx_operators[] = {
    {"Abs", 1, REF_ABS, activation},
    {"ArgMax", 6, REF_ARGMAX, position},
    {"ArgMin", 6, REF_ARGMIN, position},
    {"AveragePool", 6, REF_AVG_POOL, windows},
    {"BatchNormalization", 3, REF_BATCH_NORM, norm},
    {"Cast", 2, REF_QUANTIZE, cast},
    {"Clip", 6, REF_CLAMP, clip},
    {"ConvTranspose", 4, REF_CONV_TRANSPOSE2D, conv_transpose},
    {"Elu", 2, REF_ELU, activation},
    {"Erf", 1, REF_ERF, activation},
    {"Gelu", 3, REF_GELU, activation},
    {"Gemm", 8, REF_LINEAR, gemm},
    {"GlobalAveragePool", 2, REF_MEAN, pool},
    {"GlobalMaxPool", 2, REF_ADAPTIVE_MAX_POOL, one_window},
    {"GroupNormalization", 2, REF_GROUP_NORM, norm},
    {"HardSigmoid", 2, REF_MUL, hard_sigmoid},
    {"HardSwish", 1, REF_HARDSWISH, activation},
    {"InstanceNormalization", 2, REF_INSTANCE_NORM, norm},
    {"LayerNormalization", 13, REF_LAYER_NORM, norm},
    {"LeakyRelu", 2, REF_LEAKY_RELU, activation},
    {"Log", 2, REF_LOG, activation},
    {"LogSoftmax", 5, REF_LOG_SOFTMAX, along_one_axis},
    {"LpNormalization", 4, REF_L2_NORMALIZE, along_one_axis},
    {"MaxPool", 7, REF_MAX_POOL, windows},
    {"Mish", 1, REF_MISH, activation},
    {"PRelu", 2, REF_PRELU, prelu},
    {"Pow", 3, REF_LOG, power},
    {"RMSNormalization", 13, REF_RMS_NORM, norm},
    {"Reciprocal", 2, REF_RECIPROCAL, activation},
    {"ReduceL1", 6, REF_VECTOR_NORM, length_1},
    {"ReduceL2", 6, REF_VECTOR_NORM, length_2},
    {"ReduceLogSumExp", 6, REF_LOGSUMEXP, reduction},
    {"ReduceMax", 6, REF_AMAX, reduction},
    {"ReduceMean", 6, REF_MEAN, reduction},
    {"ReduceMin", 6, REF_AMIN, reduction},
    {"ReduceSum", 8, REF_SUM, reduction},
    {"Relu", 1, REF_RELU, activation},
    {"RotaryEmbedding", 6, REF_ROPE, rotary},
    {"Selu", 2, REF_SELU, selu},
    {"Sigmoid", 2, REF_SIGMOID, activation},
    {"Softmax", 5, REF_SOFTMAX, along_one_axis},
    {"SoftmaxCrossEntropyLoss", 10, REF_CROSS_ENTROPY, loss},
    {"Softplus", 2, REF_SOFTPLUS, activation},
    {"Softsign", 2, REF_SOFTSIGN, activation},
    {"Sqrt", 2, REF_SQRT, activation},
    {"Swish", 1, REF_SILU, activation},
    {"Tanh", 2, REF_TANH, activation},
};

const size_t onnx_operator_count = COUNT(onnx_operators);
