/* The functions of normfuse._native, which _native.pyi describes. */
#include "native.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

torch_hooks torch;
PyObject *invalid_error, *unsupported_error, *export_dlpack, *check_buffer, *ndarray_type;
static PyObject *base_error;

bool refuse(PyObject *type, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    PyErr_FormatV(type, format, arguments);
    va_end(arguments);
    return false;
}

bool succeeded(nf_status status)
{
    PyObject *type = status == NF_ERROR_INVALID         ? invalid_error
                     : status == NF_ERROR_UNSUPPORTED   ? unsupported_error
                     : status == NF_ERROR_OUT_OF_MEMORY ? PyExc_MemoryError
                                                        : base_error;
    return status == NF_OK || refuse(type, "%s", nf_last_error());
}

static void begin_call(call_state *call, PyObject *slots)
{
    call->slots = slots;
    call->has_torch = call->requires_grad = call->gives_records = false;
    call->array_count = call->step_count = call->gradient_count = 0;
    call->gradients = NULL;
}

static PyObject *shape_tuple(int rank, const int64_t *shape)
{
    PyObject *tuple = PyTuple_New(rank);
    for (int i = 0; tuple && i < rank; i++) {
        PyObject *size = PyLong_FromLongLong(shape[i]);
        if (!size || PyTuple_SetItem(tuple, i, size) != 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* Calls allocate(x, shape, dtype), with None for x's own shape; for records, True follows. */
static PyObject *allocate_output(const call_state *call, PyObject *allocate, PyObject *dtype)
{
    const nf_tensor *x = &call->arrays[0].tensor;
    int rank = 0;
    int64_t sizes[NF_MAX_RANK];
    if (!succeeded(nf_output_shape(x, call->steps, call->step_count, &rank, sizes)))
        return NULL;
    const bool same = rank == x->rank && memcmp(sizes, x->shape, (size_t)rank * sizeof *sizes) == 0;
    PyObject *shape = same && !call->gives_records ? Py_NewRef(Py_None) : shape_tuple(rank, sizes);
    if (!shape)
        return NULL;
    PyObject *y = PyObject_CallFunctionObjArgs(allocate, call->arrays[0].object, shape, dtype,
                                               call->gives_records ? Py_True : NULL, NULL);
    Py_DECREF(shape);
    return y;
}

/* The stream for x's memory. With PyTorch's tensors, PyTorch chooses it or its thread count. */
static lease *choose_stream(const call_state *call)
{
    const nf_tensor *x = &call->arrays[0].tensor;
    const bool is_cuda = x->memory == NF_MEMORY_CUDA;
    intptr_t key = 0;
    if (call->has_torch) {
        PyObject *answer = PyObject_CallFunction(torch.begin, "iO", is_cuda ? x->device : -1,
                                                 call->requires_grad ? Py_True : Py_False);
        key = answer ? (intptr_t)PyLong_AsVoidPtr(answer) : 0;
        Py_XDECREF(answer);
        if (PyErr_Occurred())
            return NULL;
    }
    if (is_cuda)
        return take_stream(cuda_context(x->device), true, key);
    for (size_t i = 1; i < call->array_count; i++) {
        if (call->arrays[i].tensor.memory != NF_MEMORY_HOST) {
            refuse(invalid_error, "x is in host memory, but another array is on a CUDA device");
            return NULL;
        }
    }
    nf_context *context = host_context();
    return take_stream(context, false, context && context == cpu_context() ? key : 0);
}

static bool needs_staging(const lease *lent)
{
    return !lent->wraps && lent->context != cpu_context();
}

/* The library's functions for a call in either direction. */
static nf_status submit(const lease *lent, const call_state *call, const nf_tensor *y,
                        const nf_tensor *scratch)
{
    const nf_tensor *x = &call->arrays[0].tensor;
    const nf_run_options options = {.size = sizeof options, .scratch = scratch};
    if (!call->gradients)
        return nf_run_with(lent->stream, x, call->steps, call->step_count, y, &options);
    return nf_backward_with(lent->stream, x, call->steps, call->step_count, y, call->gradients,
                            call->gradient_count, &options);
}

static nf_status scratch_size(const lease *lent, const call_state *call, const nf_tensor *y,
                              size_t *bytes)
{
    const nf_tensor *x = &call->arrays[0].tensor;
    if (!call->gradients)
        return nf_scratch_size(lent->stream, x, call->steps, call->step_count, y, bytes);
    return nf_backward_scratch_size(lent->stream, x, call->steps, call->step_count, y,
                                    call->gradients, call->gradient_count, bytes);
}

static nf_status describe(const lease *lent, const call_state *call, const nf_tensor *y, char *text,
                          size_t capacity, size_t *length)
{
    const nf_tensor *x = &call->arrays[0].tensor;
    if (!call->gradients)
        return nf_explain(lent->stream, x, call->steps, call->step_count, y, text, capacity,
                          length);
    return nf_backward_explain(lent->stream, x, call->steps, call->step_count, y, call->gradients,
                               call->gradient_count, text, capacity, length);
}

/* Another library's arrays are made ready on the default stream, `exports`, and which stream will
 * use them next is unknown. So a call with any waits before and after. */
static nf_status launch(const lease *lent, const lease *exports, const call_state *call,
                        const nf_tensor *y, const nf_tensor *scratch)
{
    PyThreadState *thread = PyEval_SaveThread();
    nf_status status = exports && lent->key ? nf_stream_wait(exports->stream) : NF_OK;
    if (status == NF_OK)
        status = submit(lent, call, y, scratch);
    if (status == NF_OK && exports)
        status = nf_stream_wait(lent->stream);
    PyEval_RestoreThread(thread);
    return status;
}

/* Most calls need no scratch, and asking costs as much as planning. So try without, first: a
 * refusal writes nothing. */
static bool launch_with_torch_scratch(const lease *lent, const lease *exports, call_state *call,
                                      const nf_tensor *y)
{
    const nf_tensor *x = &call->arrays[0].tensor;
    const nf_tensor none = {.memory = x->memory, .device = x->device, .dtype = NF_F32, .rank = 1};
    const nf_status status = launch(lent, exports, call, y, &none);
    if (status != NF_ERROR_INVALID)
        return succeeded(status);

    size_t bytes = 0;
    if (!succeeded(scratch_size(lent, call, y, &bytes)))
        return false;
    PyObject *memory = PyObject_CallFunction(torch.scratch, "in", x->device, (Py_ssize_t)bytes);
    const nf_tensor *scratch = memory ? add_array(call, memory, false) : NULL;
    Py_XDECREF(memory);
    return scratch && succeeded(launch(lent, exports, call, y, bytes ? scratch : NULL));
}

static bool run_in_place(const lease *lent, call_state *call, const nf_tensor *y)
{
    bool is_foreign = false;
    for (size_t i = 0; lent->wraps && i < call->array_count; i++)
        is_foreign = is_foreign || !call->arrays[i].is_torch;
    lease *exports = NULL;
    if (is_foreign && !(exports = take_stream(lent->context, true, 0)))
        return false;
    const bool ok = lent->wraps && call->has_torch
                        ? launch_with_torch_scratch(lent, exports, call, y)
                        : succeeded(launch(lent, exports, call, y, NULL));
    return_stream(exports);
    return ok;
}

static PyObject *explain_in_place(const lease *lent, const call_state *call, const nf_tensor *y)
{
    size_t length = 0;
    char none[1];
    if (!succeeded(describe(lent, call, y, none, 1, &length)))
        return NULL;
    char *text = malloc(length + 1);
    if (!text)
        return PyErr_NoMemory();
    const nf_status status = describe(lent, call, y, text, length + 1, NULL);
    PyObject *result = succeeded(status) ? PyUnicode_FromString(text) : NULL;
    free(text);
    return result;
}

/* Runs on copies; or, given `text`, explains that run. */
static bool use_copies(const lease *lent, call_state *call, const nf_tensor *y, PyObject **text)
{
    staging *staged = calloc(1, sizeof *staged);
    if (!staged)
        return refuse(PyExc_MemoryError, "no host memory to copy arrays to the device");
    lease *cpu = take_stream(cpu_context(), false, 0);
    bool ok = cpu != NULL;
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        nf_status status = stage_in(lent, call, call->gradients ? NULL : y, staged);
        if (status == NF_OK && !text)
            status = submit(lent, call, y, NULL);
        if (status == NF_OK && !text)
            status = stage_out(lent, cpu, call, staged);
        PyEval_RestoreThread(thread);
        ok = succeeded(status) && (!text || (*text = explain_in_place(lent, call, y)));
    }
    release_staging(lent, staged);
    return_stream(cpu);
    free(staged);
    return ok;
}

/* Autograd must learn that a tensor it saved has changed. */
static bool report_writes(const call_state *call, const nf_tensor *fresh)
{
    for (size_t i = 0; i < call->array_count; i++) {
        const array_view *array = &call->arrays[i];
        if (!array->is_torch || !array->is_written || array->keeps_version ||
            &array->tensor == fresh)
            continue;
        PyObject *none = PyObject_CallFunctionObjArgs(torch.written, array->object, NULL);
        if (!none)
            return false;
        Py_DECREF(none);
    }
    return true;
}

/* Runs the call, or with `text` explains it. */
static bool carry_out(call_state *call, const nf_tensor *y, PyObject **text)
{
    call->requires_grad = call->requires_grad && !text;
    lease *lent = choose_stream(call);
    bool ok = lent != NULL;
    if (ok && needs_staging(lent))
        ok = use_copies(lent, call, y, text);
    else if (ok && text)
        ok = (*text = explain_in_place(lent, call, y)) != NULL;
    else if (ok)
        ok = run_in_place(lent, call, y);
    return_stream(lent);
    return ok;
}

/* The arguments are x, steps, out, allocate, dtype and slots. */
static PyObject *run_or_explain(PyObject *const *arguments, Py_ssize_t count, bool explains)
{
    if (count != 6)
        return PyErr_Format(PyExc_TypeError, "6 arguments are needed, not %zd", count);
    call_state call;
    begin_call(&call, arguments[5]);
    const bool allocates = arguments[2] == Py_None;
    PyObject *out = NULL, *text = NULL;
    if (add_array(&call, arguments[0], false) && add_steps(&call, arguments[1]))
        out = allocates ? allocate_output(&call, arguments[3], arguments[4])
                        : Py_NewRef(arguments[2]);
    const nf_tensor *y = out ? add_array(&call, out, true) : NULL;
    const bool ok = y && carry_out(&call, y, explains ? &text : NULL) && !explains &&
                    report_writes(&call, allocates ? y : NULL);
    release_arrays(&call);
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
    nf_gradient gradients[MAX_ARRAYS];
    call_state call;
    begin_call(&call, slots);
    call.gradients = gradients;
    const nf_tensor *y = add_operand(&call, x, false) && add_steps(&call, steps)
                             ? add_array(&call, dy, false)
                             : NULL;
    const bool ok = y && add_gradients(&call, wanted) &&
                    carry_out(&call, y, explains ? &text : NULL) && !explains &&
                    report_writes(&call, NULL);
    release_arrays(&call);
    return ok ? Py_NewRef(Py_None) : text;
}

static PyObject *output_shape(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *shape, *steps, *slots;
    if (!PyArg_ParseTuple(arguments, "OOO", &shape, &steps, &slots))
        return NULL;
    call_state call;
    begin_call(&call, slots);
    nf_tensor x = {.memory = NF_MEMORY_HOST, .dtype = NF_F32};
    int rank = 0;
    int64_t sizes[NF_MAX_RANK];
    const bool ok = read_sizes(shape, &x.rank, x.shape) && add_steps(&call, steps) &&
                    succeeded(nf_output_shape(&x, call.steps, call.step_count, &rank, sizes));
    release_arrays(&call);
    return ok ? shape_tuple(rank, sizes) : NULL;
}

static PyObject *layouts(PyObject *Py_UNUSED(module), PyObject *tuple)
{
    enum { MAX_TENSORS = 32, MAX_WORDS = 4 + 2 * NF_MAX_RANK };
    const Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0)
        return NULL;
    int64_t words[MAX_TENSORS * MAX_WORDS], *end = words;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *object = PyTuple_GetItem(tuple, i);
        nf_tensor tensor;
        if (i == MAX_TENSORS || !is_plain_torch(object) || !view_torch_quickly(object, &tensor))
            Py_RETURN_NONE;
        *end++ = tensor.memory;
        *end++ = tensor.device;
        *end++ = tensor.dtype;
        *end++ = tensor.rank;
        for (int axis = 0; axis < tensor.rank; axis++) {
            *end++ = tensor.shape[axis];
            *end++ = tensor.strides[axis];
        }
    }
    return PyBytes_FromStringAndSize((char *)words, (char *)end - (char *)words);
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

static PyObject *use_torch(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    torch_hooks given = {0};
    PyObject *exchange;
    if (!PyArg_ParseTuple(arguments, "O!O!OOOOOOO", &PyType_Type, &given.tensor_type, &PyType_Type,
                          &given.parameter_type, &given.dtypes[0], &given.dtypes[1],
                          &given.dtypes[2], &given.begin, &given.scratch, &given.written,
                          &exchange))
        return NULL;
    if (PyCapsule_IsValid(exchange, "dlpack_exchange_api"))
        given.exchange = PyCapsule_GetPointer(exchange, "dlpack_exchange_api");
    Py_INCREF(arguments); /* keeps them all alive */
    torch = given;
    Py_RETURN_NONE;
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
        {"layouts", layouts, METH_O, NULL},
        {"devices", devices, METH_O, NULL},
        {"host_device", host_device, METH_NOARGS, NULL},
        {"use_torch", use_torch, METH_VARARGS, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "normfuse._native",
                                     .m_size = -1, .m_methods = functions};
    if (!import_from_python() || !init_arrays() || !init_steps())
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "version", nf_version()) != 0)
        Py_CLEAR(module);
    return module;
}
