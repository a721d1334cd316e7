/* What a backward call has beyond a forward one: gradients, which name the arrays they are of. */
#include "native.h"

/* As in normfuse/_backward.py. */
enum { MODE_WRITE, MODE_ACCUMULATE, MODE_GIVEN };

/* Two slots are two arrays even if they hold one object: autograd adds their gradients itself. */
static uintptr_t identity_of(const call_state *call, PyObject *object)
{
    if (call->slots == Py_None || !PyTuple_Check(object) || PyTuple_Size(object) == 0)
        return (uintptr_t)object;
    return (uintptr_t)PyLong_AsSsize_t(PyTuple_GetItem(object, 0)) + 1;
}

static array_view *find_operand(call_state *call, PyObject *object)
{
    const uintptr_t identity = identity_of(call, object);
    for (size_t i = 0; i < call->array_count; i++) {
        if (call->arrays[i].identity == identity)
            return &call->arrays[i];
    }
    return NULL;
}

nf_tensor *add_operand(call_state *call, PyObject *object, bool is_written)
{
    if (!call->gradients)
        return add_array(call, object, is_written);
    array_view *array = find_operand(call, object);
    if (array && (is_written || array->was_written)) {
        refuse(invalid_error, "the steps overwrite an array that backward needs; after an in-place "
                              "store, pass the stored array as x, with the steps after it");
        return NULL;
    }
    if (!array) {
        if (!add_array(call, object, false))
            return NULL;
        array = &call->arrays[call->array_count - 1];
        array->identity = identity_of(call, object);
        array->was_written = is_written;
    }
    return &array->tensor;
}

static bool add_gradient(call_state *call, PyObject *entry)
{
    int mode = 0;
    PyObject *of, *gradient;
    if (!PyArg_ParseTuple(entry, "iOO", &mode, &of, &gradient))
        return false;
    const array_view *operand = find_operand(call, of);
    if (!operand)
        return refuse(invalid_error,
                      "an array in %s is neither x nor in a step; it must be the very same object, "
                      "not a view or a copy",
                      mode == MODE_GIVEN ? "given" : "wrt");
    const nf_tensor *tensor = add_array(call, gradient, mode != MODE_GIVEN);
    if (!tensor)
        return blame(mode == MODE_GIVEN ? "given" : "out");
    /* Autograd's own gradients are new, so nothing has saved them. */
    call->arrays[call->array_count - 1].keeps_version = call->slots != Py_None;
    call->gradients[call->gradient_count++] =
        mode == MODE_GIVEN        ? nf_grad_given(&operand->tensor, tensor)
        : mode == MODE_ACCUMULATE ? nf_grad_accumulate(&operand->tensor, tensor)
                                  : nf_grad(&operand->tensor, tensor);
    return true;
}

bool add_gradients(call_state *call, PyObject *list)
{
    const Py_ssize_t count = PyList_Size(list);
    bool ok = count >= 0;
    for (Py_ssize_t i = 0; ok && i < count; i++) {
        PyObject *entry = PyList_GetItem(list, i);
        ok = entry && add_gradient(call, entry);
    }
    return ok;
}
