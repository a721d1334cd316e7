/* The functions of normfuse._native, which _native.pyi describes. */
#include "native.h"

#include "core/tensor/tensor.h"

#include <stdarg.h>
#include <string.h>

PyObject *invalid_error, *unsupported_error, *export_dlpack, *check_buffer, *ndarray_type;
PyObject *kept_type;
static PyObject *base_error;

bool refuse(PyObject *type, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    PyErr_FormatV(type, format, arguments);
    va_end(arguments);
    return false;
}

bool blame(const char *format, ...)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (!value || (type != PyExc_TypeError && type != invalid_error && type != unsupported_error)) {
        PyErr_Restore(type, value, traceback);
        return false;
    }
    va_list arguments;
    va_start(arguments, format);
    PyObject *culprit = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    if (culprit)
        refuse(type, "%U: %S", culprit, value);
    Py_XDECREF(culprit);
    Py_DECREF(type);
    Py_DECREF(value);
    Py_XDECREF(traceback);
    return false;
}

static const nf_tensor *named(const nf_tensor *added, const char *name)
{
    if (!added)
        blame("%s", name);
    return added;
}

bool succeeded(nf_status status)
{
    PyObject *type = status == NF_ERROR_INVALID         ? invalid_error
                     : status == NF_ERROR_UNSUPPORTED   ? unsupported_error
                     : status == NF_ERROR_OUT_OF_MEMORY ? PyExc_MemoryError
                                                        : base_error;
    return status == NF_OK || refuse(type, "%s", nf_last_error());
}

/* Kept from the last call, so that only calls which overlap allocate. */
static call_state *spare_call;

call_state *begin_call(PyObject *slots)
{
    call_state *call = spare_call ? spare_call : PyMem_Malloc(sizeof *call);
    spare_call = NULL;
    if (!call) {
        PyErr_NoMemory();
        return NULL;
    }
    call->slots = slots;
    call->has_torch = call->requires_grad = call->gives_records = false;
    call->is_preparing = call->has_checked_modes = call->may_replay = false;
    call->array_count = call->step_count = call->gradient_count = call->scratch_bytes = 0;
    call->result_dtype = 0;
    call->gradients = NULL;
    return call;
}

void end_call(call_state *call)
{
    release_arrays(call);
    if (spare_call)
        PyMem_Free(call);
    else
        spare_call = call;
}

PyObject *shape_tuple(int rank, const int64_t *shape)
{
    PyObject *tuple = PyTuple_New(rank);
    for (int i = 0; tuple && i < rank; i++) {
        PyObject *size = PyLong_FromLongLong(shape[i]);
        if (!size || PyTuple_SetItem(tuple, i, size) != 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* The caller's, or else the last step's. None stands for x's, which would spoil the result unless
 * it is a floating one. */
static PyObject *output_dtype(const call_state *call, PyObject *given)
{
    if (given == Py_None && nf_is_dtype(call->result_dtype))
        return PyUnicode_FromString(dtype_name(call->result_dtype));
    if (given == Py_None && !nf_is_floating(call->arrays[0].tensor.dtype))
        return PyUnicode_FromString(dtype_name(NF_F32));
    return Py_NewRef(given);
}

/* Calls allocate(x, shape, dtype), with None for x's own shape; for records, True follows. */
static PyObject *allocate_output(const call_state *call, PyObject *allocate, PyObject *given)
{
    const nf_tensor *x = &call->arrays[0].tensor;
    int rank = 0;
    int64_t sizes[NF_MAX_RANK];
    if (!succeeded(nf_output_shape(x, call->steps, call->step_count, &rank, sizes)))
        return NULL;
    const bool same = rank == x->rank && memcmp(sizes, x->shape, (size_t)rank * sizeof *sizes) == 0;
    const bool is_like_x = same && !call->gives_records && given == Py_None && !call->result_dtype;
    if (is_like_x && call->arrays[0].is_torch && nf_is_floating(x->dtype) && nf_is_row_major(x))
        return new_torch_tensor(x);
    PyObject *shape = same && !call->gives_records ? Py_NewRef(Py_None) : shape_tuple(rank, sizes);
    if (!shape)
        return NULL;
    PyObject *dtype = output_dtype(call, given);
    PyObject *y = dtype
                      ? PyObject_CallFunctionObjArgs(allocate, call->arrays[0].object, shape, dtype,
                                                     call->gives_records ? Py_True : NULL, NULL)
                      : NULL;
    Py_XDECREF(dtype);
    Py_DECREF(shape);
    return y;
}

/* The arguments are x, steps, out, allocate, dtype and slots. */
static PyObject *run_or_explain(PyObject *const *arguments, Py_ssize_t count, bool explains)
{
    if (count != 6)
        return PyErr_Format(PyExc_TypeError, "6 arguments are needed, not %zd", count);
    call_state *call = begin_call(arguments[5]);
    if (!call)
        return NULL;
    const bool allocates = arguments[2] == Py_None;
    PyObject *out = NULL, *text = NULL;
    if (named(add_array(call, arguments[0], false), "x") && add_steps(call, arguments[1]))
        out =
            allocates ? allocate_output(call, arguments[3], arguments[4]) : Py_NewRef(arguments[2]);
    const nf_tensor *y = out ? named(add_array(call, out, true), "out") : NULL;
    const bool ok = y && carry_out(call, y, explains ? &text : NULL) && !explains &&
                    report_writes(call, allocates ? y : NULL);
    end_call(call);
    if (ok)
        return out;
    Py_XDECREF(out);
    return text;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    return run_or_explain(arguments, count, false);
}

static PyObject *explain(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    return run_or_explain(arguments, count, true);
}

static PyObject *backward(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *x, *steps, *dy, *wanted, *slots, *text = NULL;
    int explains = 0;
    if (!PyArg_ParseTuple(arguments, "OOOOO|p", &x, &steps, &dy, &wanted, &slots, &explains))
        return NULL;
    call_state *call = begin_call(slots);
    if (!call)
        return NULL;
    call->gradients = call->gradient_room;
    const nf_tensor *y = named(add_operand(call, x, false), "x") && add_steps(call, steps)
                             ? named(add_array(call, dy, false), "dy")
                             : NULL;
    const bool ok = y && add_gradients(call, wanted) &&
                    carry_out(call, y, explains ? &text : NULL) && !explains &&
                    report_writes(call, NULL);
    end_call(call);
    return ok ? Py_NewRef(Py_None) : text;
}

static PyObject *output_shape(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *shape, *steps, *slots;
    if (!PyArg_ParseTuple(arguments, "OOO", &shape, &steps, &slots))
        return NULL;
    call_state *call = begin_call(slots);
    if (!call)
        return NULL;
    nf_tensor x = {.memory = NF_MEMORY_HOST, .dtype = NF_F32};
    int rank = 0;
    int64_t sizes[NF_MAX_RANK];
    const bool ok = read_sizes(shape, &x.rank, x.shape) && add_steps(call, steps) &&
                    succeeded(nf_output_shape(&x, call->steps, call->step_count, &rank, sizes));
    end_call(call);
    return ok ? shape_tuple(rank, sizes) : NULL;
}

static PyObject *device_tuple(const nf_device_info *info)
{
    return Py_BuildValue("sissK", nf_backend_name(info->backend), info->index, info->name,
                         info->features, (unsigned long long)info->memory_bytes);
}

static PyObject *devices(PyObject *Py_UNUSED(module), PyObject *argument)
{
    const nf_backend backend = (nf_backend)PyLong_AsLong(argument);
    int count = 0;
    if (PyErr_Occurred() || !succeeded(nf_device_count(backend, &count)))
        return NULL;
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        nf_device_info info = {.size = sizeof info};
        PyObject *device =
            succeeded(nf_device_query(backend, i, &info)) ? device_tuple(&info) : NULL;
        if (!device || PyList_SetItem(list, i, device) != 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *host_device(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(argument))
{
    const nf_context *context = host_context();
    nf_device_info info = {.size = sizeof info};
    return context && succeeded(nf_context_device(context, &info)) ? device_tuple(&info) : NULL;
}

static bool import_from_python(void)
{
    PyObject *errors = PyImport_ImportModule("normfuse._errors");
    PyObject *arrays = errors ? PyImport_ImportModule("normfuse._arrays") : NULL;
    const bool ok = arrays && (base_error = PyObject_GetAttrString(errors, "Error")) &&
                    (invalid_error = PyObject_GetAttrString(errors, "InvalidArgumentError")) &&
                    (unsupported_error = PyObject_GetAttrString(errors, "UnsupportedError")) &&
                    (export_dlpack = PyObject_GetAttrString(arrays, "export_dlpack")) &&
                    (check_buffer = PyObject_GetAttrString(arrays, "check_buffer")) &&
                    (kept_type = PyObject_GetAttrString(arrays, "Kept")) &&
                    (ndarray_type = PyObject_GetAttrString(arrays, "NDARRAY"));
    Py_XDECREF(errors);
    Py_XDECREF(arrays);
    return ok;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef functions[] = {
        {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
        {"explain", (PyCFunction)(void (*)(void))explain, METH_FASTCALL, NULL},
        {"backward", backward, METH_VARARGS, NULL},
        {"output_shape", output_shape, METH_VARARGS, NULL},
        {"kind_of", kind_of, METH_O, NULL},
        {"check_guards", check_guards, METH_VARARGS, NULL},
        {"has_forward", (PyCFunction)(void (*)(void))has_forward, METH_FASTCALL, NULL},
        {"devices", devices, METH_O, NULL},
        {"host_device", host_device, METH_NOARGS, NULL},
        {"use_torch", use_torch, METH_O, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "normfuse._native",
                                     .m_size = -1, .m_methods = functions};
    if (!import_from_python() || !init_arrays() || !init_steps())
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "version", nf_version()) != 0 ||
                   !add_prepared_type(module)))
        Py_CLEAR(module);
    return module;
}
