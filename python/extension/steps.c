/* Steps from Python. A Step's `_spec` is (name, operands, numbers, axes, inner step's spec). */
#include "native.h"

#include "core/check/step_table.h"

#include <math.h>

enum { MAX_NUMBERS = 16, MAX_NESTING = 4 };

/* The steps that don't follow from the core's table, or that mean more here: a name, the operands
 * that it writes as a bit mask, and the step, from operands t, numbers n, the axes and the inner
 * step. */
#define CUSTOM_STEPS(X)                                                                            \
    X(layer_norm, 0, nf_layer_norm(axes, t[0], t[1], n[0]))                                        \
    X(rms_norm, 0, nf_rms_norm(axes, t[0], n[0]))                                                  \
    X(group_norm, 0, nf_group_norm(whole(n[0]), t[0], t[1], n[1]))                                 \
    X(instance_norm, 0, nf_instance_norm(t[0], t[1], n[0]))                                        \
    X(batch_norm, 0, nf_batch_norm(t[0], t[1], t[2], t[3], n[0]))                                  \
    X(batch_norm_training, 3, nf_batch_norm_training(t[0], t[1], t[2], t[3], n[0], n[1]))          \
    X(save_stats, 1, nf_save_stats(inner, t[0]))                                                   \
    X(use_stats, 0, nf_use_stats(inner, t[0]))                                                     \
    X(compute_stats, 0, nf_compute_stats(inner))                                                   \
    X(add, 0, t[0] ? nf_add(t[0]) : nf_add_scalar(n[0]))                                           \
    X(sub, 0, t[0] ? nf_sub(t[0]) : nf_sub_scalar(n[0]))                                           \
    X(mul, 0, t[0] ? nf_mul(t[0]) : nf_mul_scalar(n[0]))                                           \
    X(div, 0, t[0] ? nf_div(t[0]) : nf_div_scalar(n[0]))                                           \
    X(minimum, 0, t[0] ? nf_minimum(t[0]) : nf_minimum_scalar(n[0]))                               \
    X(maximum, 0, t[0] ? nf_maximum(t[0]) : nf_maximum_scalar(n[0]))                               \
    X(neg, 0, nf_neg())                                                                            \
    X(cos, 0, nf_cos())                                                                            \
    X(mul_offset, 0, nf_mul_offset(n[0], t[0]))                                                    \
    X(modulate, 0, nf_modulate(t[0], t[1]))                                                        \
    X(round_to, 0, nf_round((nf_dtype)whole(n[0])))                                                \
    X(store, 1, nf_store(t[0]))                                                                    \
    X(keep, 0, nf_keep(whole(n[0])))                                                               \
    X(elu, 0, nf_elu(n[0]))                                                                        \
    X(selu, 0, nf_selu())                                                                          \
    X(gate, 0, nf_gate(inner, whole(n[0]), (nf_half)whole(n[1])))                                  \
    X(linear, 0, nf_linear(t[0], t[1]))                                                            \
    X(conv_transpose2d, 0, conv_transpose2d(t[0], t[1], n))                                        \
    X(allow_tf32, 0, nf_allow_tf32(inner))                                                         \
    X(safe_softmax, 0, nf_safe_softmax(axes))                                                      \
    X(masked_fill, 0, nf_masked_fill(t[0], n[0]))                                                  \
    X(where, 0, t[1] ? nf_where(t[0], t[1]) : nf_where_scalar(t[0], n[0]))                         \
    X(causal_mask, 0, nf_causal_mask(wide(n[0]), wide(n[1]), n[2]))                                \
    X(dropout, 0, nf_dropout(n[0], t[0]))                                                          \
    X(argmax, 0, nf_argmax(whole(n[0]), n[1] != 0))                                                \
    X(argmin, 0, nf_argmin(whole(n[0]), n[1] != 0))                                                \
    X(max, 1, nf_max(whole(n[0]), n[1] != 0, t[0]))                                                \
    X(min, 1, nf_min(whole(n[0]), n[1] != 0, t[0]))                                                \
    X(max_pool, 0, sliding_pool(nf_max_pool, n))                                                   \
    X(avg_pool, 0, sliding_pool(nf_avg_pool, n))                                                   \
    X(adaptive_max_pool, 0, adaptive_pool(nf_adaptive_max_pool, n))                                \
    X(adaptive_avg_pool, 0, adaptive_pool(nf_adaptive_avg_pool, n))                                \
    X(rope, 0, nf_rope(t[0], t[1], t[2], n[0] != 0 ? NF_INTERLEAVED : NF_HALVES))                  \
    X(rotate_half, 0, nf_rotate_half(n[0] != 0 ? NF_INTERLEAVED : NF_HALVES))                      \
    X(cross_entropy, 0,                                                                            \
      nf_cross_entropy(whole(n[0]), t[0], t[1], (nf_reduction)whole(n[1]), wide(n[2]), n[3]))      \
    X(quantize, 0, nf_quantize((nf_dtype)whole(n[0]), t[0]))                                       \
    X(quantize_dynamic, 1, nf_quantize_dynamic((nf_dtype)whole(n[0]), whole(n[1]), n[2], t[0]))

/* These are numbered after the core's kinds. */
#define AS_KIND(name, written, step) STEP_##name,
enum { LAST_CORE_KIND = NF_STEP_KIND_COUNT - 1, CUSTOM_STEPS(AS_KIND) STEP_KINDS };

/* How each of the table's lists of parameters is filled. A CUSTOM row gives no step. */
#define CALL_NOTHING(constructor) constructor()
#define CALL_A(constructor) constructor(n[0])
#define CALL_B(constructor) constructor(n[0])
#define CALL_A_B(constructor) constructor(n[0], n[1])
#define CALL_TENSOR(constructor) constructor(t[0])
#define CALL_AXES(constructor) constructor(axes)
#define CALL_AXES_EPS(constructor) constructor(axes, n[0])
#define CALL_AXES_KEEP(constructor) constructor(axes, n[0] != 0)
#define CALL_AXES_A_KEEP(constructor) constructor(axes, n[0], n[1] != 0)
#define CALL_CUSTOM(constructor) ((nf_step){0})

#define CORE_ROW(ID, name, parameters, category, tensors, lowers_to) [NF_STEP_##ID] = {#name, 0},
#define CUSTOM_ROW(name, written, step) [STEP_##name] = {#name, written},
static const struct {
    const char *name;
    unsigned written;
} table[] = {NF_STEP_KINDS(CORE_ROW) CUSTOM_STEPS(CUSTOM_ROW)};

static PyObject *kinds, *spec_name;

bool init_steps(void)
{
    kinds = PyDict_New();
    spec_name = PyUnicode_InternFromString("_spec");
    bool ok = kinds && spec_name;
    /* Of two rows with one name, the later one stays. */
    for (long kind = NF_STEP_ZEROED + 1; ok && kind < STEP_KINDS; kind++) {
        PyObject *number = PyLong_FromLong(kind);
        ok = number && PyDict_SetItemString(kinds, table[kind].name, number) == 0;
        Py_XDECREF(number);
    }
    return ok;
}

/* Saturates, so that the library refuses a huge number instead of seeing it wrapped around. */
static int32_t whole(double number)
{
    return (int32_t)fmin(fmax(number, INT32_MIN), INT32_MAX);
}

static int64_t wide(double number)
{
    return (int64_t)fmin(fmax(number, -0x1p62), 0x1p62);
}

/* The numbers are the dimensions, and then the options in their order. */
static nf_step sliding_pool(nf_step (*constructor)(int, const nf_pool_options *), const double *n)
{
    const nf_pool_options options = {
        .size = sizeof options,
        .kernel = {whole(n[1]), whole(n[2]), whole(n[3])},
        .stride = {whole(n[4]), whole(n[5]), whole(n[6])},
        .padding = {whole(n[7]), whole(n[8]), whole(n[9])},
        .dilation = {whole(n[10]), whole(n[11]), whole(n[12])},
        .ceil_mode = n[13] != 0,
        .exclude_padding = n[14] != 0,
        .divisor = whole(n[15]),
    };
    return constructor(whole(n[0]), &options);
}

static nf_step adaptive_pool(nf_step (*constructor)(int, const int32_t *), const double *n)
{
    const int32_t sizes[] = {whole(n[1]), whole(n[2]), whole(n[3])};
    return constructor(whole(n[0]), sizes);
}

static nf_step conv_transpose2d(const nf_tensor *weight, const nf_tensor *bias, const double *n)
{
    const nf_conv_options options = {
        .size = sizeof options,
        .stride = {whole(n[0]), whole(n[1])},
        .padding = {whole(n[2]), whole(n[3])},
        .output_padding = {whole(n[4]), whole(n[5])},
        .dilation = {whole(n[6]), whole(n[7])},
        .groups = whole(n[8]),
    };
    return nf_conv_transpose2d(weight, bias, &options);
}

static nf_step make_step(int kind, const nf_tensor *const *t, const double *n, nf_axes axes,
                         nf_step inner)
{
#define CORE_CASE(ID, name, parameters, category, tensors, lowers_to)                              \
    case NF_STEP_##ID:                                                                             \
        return CALL_##parameters(nf_##name);
#define CUSTOM_CASE(name, written, step)                                                           \
    case STEP_##name:                                                                              \
        return step;
    switch (kind) {
        NF_STEP_KINDS(CORE_CASE) /* NOLINT(bugprone-branch-clone) */
        CUSTOM_STEPS(CUSTOM_CASE)
    default:
        return (nf_step){0};
    }
}

static bool read_axes(PyObject *tuple, nf_axes *axes)
{
    if (tuple == Py_None) {
        *axes = nf_all_axes();
        return true;
    }
    int32_t count = 0;
    int64_t given[NF_MAX_RANK];
    int list[NF_MAX_RANK];
    if (!read_sizes(tuple, &count, given))
        return false;
    for (int i = 0; i < count; i++)
        list[i] = whole((double)given[i]);
    *axes = nf_axis_list(count, list);
    return true;
}

/* float() takes a tensor too, which would then get no gradient. */
static bool read_number(PyObject *object, double *number)
{
    if (is_plain_torch(object)) {
        PyObject *flag = PyObject_GetAttrString(object, "requires_grad");
        const bool requires_grad = flag == Py_True;
        Py_XDECREF(flag);
        if (!flag)
            return false;
        if (requires_grad)
            return refuse(PyExc_TypeError, "a tensor that requires a gradient stands for a number");
    }
    *number = PyFloat_AsDouble(object);
    return !PyErr_Occurred();
}

static bool read_numbers(PyObject *tuple, double numbers[MAX_NUMBERS])
{
    const Py_ssize_t count = PyTuple_Size(tuple);
    bool ok = count >= 0;
    for (Py_ssize_t i = 0; ok && i < count && i < MAX_NUMBERS; i++)
        ok = read_number(PyTuple_GetItem(tuple, i), &numbers[i]);
    return ok;
}

static const nf_tensor *read_operand(call_state *call, PyObject *operand, bool is_written)
{
    if ((PyObject *)Py_TYPE(operand) != kept_type)
        return add_operand(call, operand, is_written);
    PyObject *attribute = PyObject_GetAttrString(operand, "number");
    double number = 0;
    const bool ok = attribute && read_number(attribute, &number);
    Py_XDECREF(attribute);
    return ok ? nf_kept(whole(number)) : NULL;
}

static bool read_operands(call_state *call, PyObject *tuple, unsigned written,
                          const nf_tensor **operands)
{
    const Py_ssize_t count = PyTuple_Size(tuple);
    for (Py_ssize_t i = 0; i < count && i < MAX_STEP_OPERANDS; i++) {
        PyObject *operand = PyTuple_GetItem(tuple, i);
        if (operand != Py_None && !(operands[i] = read_operand(call, operand, written >> i & 1)))
            return count > 1 && blame("array %zd of %zd", i + 1, count);
    }
    return count >= 0;
}

static int32_t result_dtype(int kind, const double *numbers)
{
    if (kind == STEP_argmax || kind == STEP_argmin)
        return NF_I64;
    return kind == STEP_quantize || kind == STEP_quantize_dynamic ? whole(numbers[0]) : 0;
}

static bool read_step(call_state *call, PyObject *spec, int depth, nf_step *step)
{
    if (depth > MAX_NESTING)
        return refuse(invalid_error, "steps are nested more than %d deep", MAX_NESTING);
    PyObject *nested = PyTuple_GetItem(spec, 4);
    PyObject *number = nested ? PyDict_GetItem(kinds, PyTuple_GetItem(spec, 0)) : NULL;
    if (!number)
        return refuse(PyExc_TypeError, "%R describes no step", spec);

    const int kind = (int)PyLong_AsLong(number);
    const nf_tensor *operands[MAX_STEP_OPERANDS] = {0};
    double numbers[MAX_NUMBERS] = {0};
    nf_axes axes;
    nf_step inner = {0};
    const size_t first = call->array_count;
    if (!read_operands(call, PyTuple_GetItem(spec, 1), table[kind].written, operands) ||
        !read_numbers(PyTuple_GetItem(spec, 2), numbers) ||
        !read_axes(PyTuple_GetItem(spec, 3), &axes) ||
        (nested != Py_None && !read_step(call, nested, depth + 1, &inner)))
        return false;
    /* BatchNorm's backward saves the running statistics, so PyTorch lets them move unnoticed. */
    for (size_t i = first; kind == STEP_batch_norm_training && i < call->array_count; i++)
        call->arrays[i].keeps_version = true;
    call->gives_records = kind == STEP_compute_stats || kind == NF_STEP_MERGE_STATS;
    call->result_dtype = result_dtype(kind, numbers);
    *step = make_step(kind, operands, numbers, axes, inner);
    return true;
}

static bool add_step(call_state *call, PyObject *step)
{
    PyObject *spec = PyObject_GetAttr(step, spec_name);
    if (!spec) {
        PyErr_Clear();
        return refuse(PyExc_TypeError, "step %zu is %R, not a normfuse.Step", call->step_count,
                      step);
    }
    const bool ok = read_step(call, spec, 0, &call->steps[call->step_count]);
    if (!ok) {
        PyObject *name =
            PyTuple_Check(spec) && PyTuple_Size(spec) ? PyTuple_GetItem(spec, 0) : spec;
        blame("step %zu (%S)", call->step_count, name);
    }
    call->step_count++;
    Py_DECREF(spec);
    return ok;
}

bool add_steps(call_state *call, PyObject *steps)
{
    if (!PyList_Check(steps) && (PyAnySet_Check(steps) || PyObject_HasAttr(steps, spec_name)))
        return refuse(PyExc_TypeError, "steps is %R; it must be a list of steps", steps);
    PyObject *tuple = PySequence_Tuple(steps);
    if (!tuple)
        return false;
    const Py_ssize_t count = PyTuple_Size(tuple);
    bool ok =
        count <= NF_MAX_STEPS ||
        refuse(unsupported_error, "a chain has %zd steps; the limit is %d", count, NF_MAX_STEPS);
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = add_step(call, PyTuple_GetItem(tuple, i));
    Py_DECREF(tuple);
    return ok;
}
