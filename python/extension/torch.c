/* PyTorch's global state and allocator, through the objects that use_torch is given. */
#include "native.h"

#include <string.h>

torch_hooks torch;

static PyObject *requires_grad_name, *is_leaf_name, *is_inference_name;

PyObject *use_torch(PyObject *Py_UNUSED(module), PyObject *hooks)
{
    torch_hooks given = {0};
#define READ_HOOK(name) (given.name = PyObject_GetAttrString(hooks, #name)) &&
    if (!(TORCH_HOOKS(READ_HOOK) true) ||
        !(requires_grad_name = PyUnicode_InternFromString("requires_grad")) ||
        !(is_leaf_name = PyUnicode_InternFromString("is_leaf")) ||
        !(is_inference_name = PyUnicode_InternFromString("is_inference")))
        return NULL;
    for (int i = 0; i < NF_DTYPE_COUNT; i++) {
        if (!(given.dtypes[i] = PyTuple_GetItem(given.dtype_tuple, i)))
            return NULL;
    }
    if (PyCapsule_IsValid(given.exchange_capsule, "dlpack_exchange_api"))
        given.exchange = PyCapsule_GetPointer(given.exchange_capsule, "dlpack_exchange_api");
    torch = given;
    Py_RETURN_NONE;
}

/* Consumes the result of a call that gives an integer or a bool. A failure stays pending. */
static long take_number(PyObject *result)
{
    const long number = result == Py_False ? 0 : result ? PyLong_AsLong(result) : -1;
    Py_XDECREF(result);
    return number;
}

long ask_torch(PyObject *hook)
{
    return take_number(PyObject_CallNoArgs(hook));
}

/* Whether something must see each of PyTorch's operations; also after a failure. */
static bool is_watched(void)
{
    for (Py_ssize_t i = PyTuple_Size(torch.watchers) - 1; i >= 0; i--) {
        if (ask_torch(PyTuple_GetItem(torch.watchers, i)) != 0)
            return true;
    }
    return ask_torch(torch.dual_level) >= 0 || PyErr_Occurred();
}

bool check_torch_modes(bool requires_grad)
{
    const bool needs_autograd = requires_grad && ask_torch(torch.is_grad_enabled) != 0;
    if (!needs_autograd && !is_watched())
        return true;
    if (!PyErr_Occurred())
        Py_XDECREF(
            PyObject_CallFunctionObjArgs(torch.refuse, needs_autograd ? Py_True : Py_False, NULL));
    return false;
}

bool find_torch_stream(const nf_tensor *x, intptr_t *key)
{
    if (x->memory != NF_MEMORY_CUDA)
        return (*key = ask_torch(torch.thread_count)) >= 0;
    PyObject *device = PyLong_FromLong(x->device);
    PyObject *stream =
        device ? PyObject_CallFunctionObjArgs(torch.current_stream, device, NULL) : NULL;
    *key = stream ? (intptr_t)PyLong_AsVoidPtr(stream) : 0;
    Py_XDECREF(device);
    Py_XDECREF(stream);
    return !PyErr_Occurred();
}

PyObject *new_torch_tensor(const nf_tensor *layout)
{
    const bool is_cuda = layout->memory == NF_MEMORY_CUDA;
    const bool is_elsewhere = is_cuda && ask_torch(torch.current_device) != layout->device;
    if (is_elsewhere && PyErr_Occurred())
        return NULL;
    PyObject *dtype = torch.dtypes[layout->dtype - NF_FIRST_DTYPE], *tensor = NULL;
    PyObject *shape = shape_tuple(layout->rank, layout->shape);
    PyObject *strides = shape ? shape_tuple(layout->rank, layout->strides) : NULL;
    if (strides && is_elsewhere)
        tensor =
            PyObject_CallFunction(torch.empty_on, "iOOO", layout->device, shape, strides, dtype);
    else if (strides)
        tensor = PyObject_CallFunctionObjArgs(is_cuda ? torch.empty_on_cuda : torch.empty_on_cpu,
                                              shape, strides, dtype, NULL);
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return tensor;
}

/* Keys ----------------------------------------------------------------------------------------- */

enum { MAX_VALUES = 48, MAX_VALUE_WORDS = 2 + 2 * NF_MAX_RANK };
enum { KIND_NONE, KIND_FALSE, KIND_TRUE, KIND_INTEGER, KIND_FLOAT, KIND_TENSOR };

/* What a training plan depends on, beyond the tensor's layout. */
static int64_t autograd_role(PyObject *tensor)
{
    const bool needs = take_number(PyObject_GetAttr(tensor, requires_grad_name)) > 0;
    const bool is_leaf = needs && (PyObject *)Py_TYPE(tensor) == torch.tensor_type &&
                         take_number(PyObject_GetAttr(tensor, is_leaf_name)) > 0;
    const bool is_inference =
        take_number(PyObject_CallMethodObjArgs(tensor, is_inference_name, NULL)) > 0;
    return needs | is_leaf << 1 | is_inference << 2;
}

/* The describe_ functions give the end of the words that they write, or NULL for a rare value. */
static int64_t *describe_tensor(PyObject *object, bool has_autograd, int64_t *words)
{
    nf_tensor tensor = {0};
    if (!view_torch_tensor(object, &tensor) || !tensor.data)
        return NULL;
    const int64_t role = has_autograd ? autograd_role(object) : 0;
    *words++ = KIND_TENSOR | tensor.rank << 8 | tensor.dtype << 16 | role << 24;
    *words++ = tensor.memory == NF_MEMORY_CUDA ? tensor.device : -1;
    for (int axis = 0; axis < tensor.rank; axis++) {
        *words++ = tensor.shape[axis];
        *words++ = tensor.strides[axis];
    }
    return words;
}

static int64_t *describe_value(PyObject *value, bool has_autograd, int64_t *words)
{
    if (is_plain_torch(value))
        return describe_tensor(value, has_autograd, words);
    if (value == Py_None || PyBool_Check(value)) {
        *words++ = value == Py_None ? KIND_NONE : value == Py_True ? KIND_TRUE : KIND_FALSE;
    } else if (PyLong_CheckExact(value)) {
        *words++ = KIND_INTEGER;
        *words++ = PyLong_AsLongLong(value);
    } else if (PyFloat_CheckExact(value)) {
        const double number = PyFloat_AsDouble(value);
        *words++ = KIND_FLOAT;
        memcpy(words++, &number, sizeof number);
    } else {
        return NULL;
    }
    return words;
}

PyObject *kind_of(PyObject *Py_UNUSED(module), PyObject *values)
{
    const Py_ssize_t count = PyTuple_Size(values);
    if (count < 0)
        return NULL;
    int64_t words[1 + MAX_VALUES * MAX_VALUE_WORDS], *end = NULL;
    const bool has_autograd = ask_torch(torch.is_grad_enabled) > 0;
    if (count <= MAX_VALUES && !PyErr_Occurred() && !is_watched()) {
        words[0] = 2 * ask_torch(torch.function_modes) + has_autograd;
        end = words + 1;
    }
    for (Py_ssize_t i = 0; end && i < count; i++)
        end = describe_value(PyTuple_GetItem(values, i), has_autograd, end);
    if (end && !PyErr_Occurred())
        return PyBytes_FromStringAndSize((char *)words, (char *)end - (char *)words);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}
