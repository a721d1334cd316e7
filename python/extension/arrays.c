/* Views of PyTorch tensors, buffers and DLPack exports. */
#include "native.h"

#include "dlpack/dlpack.h"

#include <string.h>

/* clang-format off */
#define NAMES(X) \
    X(clone) X(data_ptr) X(dtype) X(get_device) X(is_cpu) X(is_cuda) X(is_neg) X(requires_grad) \
    X(shape) X(stride)
/* clang-format on */

#define DECLARE(name) PyObject *name;
static struct {
    NAMES(DECLARE)
} names;

bool init_arrays(void)
{
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name)) &&
    return NAMES(INTERN) true;
}

static bool refuse_rank(Py_ssize_t rank)
{
    return refuse(unsupported_error, "an array has %zd axes; the limit is %d", rank, NF_MAX_RANK);
}

#define KNOWN_DTYPES                                                                               \
    "float32, float16, bfloat16, int32, int64, bool, int8, float8_e4m3fn or float8_e5m2"

static bool refuse_dtype(PyObject *object)
{
    PyObject *dtype = PyObject_GetAttr(object, names.dtype);
    PyErr_Clear();
    refuse(unsupported_error, "an array has dtype %S; it must be " KNOWN_DTYPES,
           dtype ? dtype : Py_None);
    Py_XDECREF(dtype);
    return false;
}

static bool refuse_read_only(void)
{
    return refuse(invalid_error, "an array that the call writes is read-only");
}

bool read_sizes(PyObject *tuple, int32_t *rank, int64_t sizes[NF_MAX_RANK])
{
    const Py_ssize_t count = PyTuple_Size(tuple);
    if (count > NF_MAX_RANK)
        return refuse_rank(count);
    *rank = (int32_t)count;
    for (Py_ssize_t i = 0; i < count; i++)
        sizes[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i));
    return !PyErr_Occurred();
}

/* The take_ functions consume a new reference, which may be NULL after a failure. */
static bool take_sizes(PyObject *tuple, int32_t *rank, int64_t sizes[NF_MAX_RANK])
{
    const bool ok = tuple && read_sizes(tuple, rank, sizes);
    Py_XDECREF(tuple);
    return ok;
}

static bool take_flag(PyObject *value, bool *flag)
{
    *flag = value == Py_True;
    Py_XDECREF(value);
    return value != NULL;
}

static bool take_pointer(PyObject *value, void **pointer)
{
    *pointer = value ? PyLong_AsVoidPtr(value) : NULL;
    Py_XDECREF(value);
    return !PyErr_Occurred();
}

static PyObject *ask(PyObject *object, PyObject *method)
{
    return PyObject_CallMethodObjArgs(object, method, NULL);
}

static bool view_torch_device(PyObject *object, nf_tensor *tensor)
{
    bool is_cpu = false, is_cuda = false;
    if (!take_flag(PyObject_GetAttr(object, names.is_cpu), &is_cpu))
        return false;
    tensor->memory = is_cpu ? NF_MEMORY_HOST : NF_MEMORY_CUDA;
    if (is_cpu)
        return true;
    if (!take_flag(PyObject_GetAttr(object, names.is_cuda), &is_cuda))
        return false;
    if (!is_cuda)
        return refuse(unsupported_error, "a tensor is neither on the CPU nor on a CUDA device");
    PyObject *device = ask(object, names.get_device);
    tensor->device = device ? (int32_t)PyLong_AsLong(device) : 0;
    Py_XDECREF(device);
    return !PyErr_Occurred();
}

/* What other libraries call a dtype. */
typedef struct foreign_dtype {
    int dlpack_code;
    const char *buffer_formats; /* a letter for each that may have its size, or NULL */
} foreign_dtype;

static foreign_dtype foreign_dtype_of(nf_dtype dtype)
{
    switch (dtype) {
    case NF_F32:
        return (foreign_dtype){kDLFloat, "f"};
    case NF_F16:
        return (foreign_dtype){kDLFloat, "e"};
    case NF_BF16:
        return (foreign_dtype){kDLBfloat, NULL};
    case NF_I32:
    case NF_I64:
    case NF_I8:
        return (foreign_dtype){kDLInt, "bilq"};
    case NF_BOOL:
        return (foreign_dtype){kDLBool, "?"};
    case NF_F8_E4M3:
        return (foreign_dtype){kDLFloat8_e4m3fn, NULL};
    case NF_F8_E5M2:
        return (foreign_dtype){kDLFloat8_e5m2, NULL};
    }
    return (foreign_dtype){-1, NULL};
}

static int32_t dtype_of_dlpack(const DLTensor *source)
{
    for (int32_t dtype = NF_FIRST_DTYPE; source->dtype.lanes == 1 && dtype <= NF_LAST_DTYPE;
         dtype++) {
        if (source->dtype.code == foreign_dtype_of(dtype).dlpack_code &&
            source->dtype.bits == 8 * nf_element_bytes(dtype))
            return dtype;
    }
    return 0;
}

bool is_plain_torch(PyObject *object)
{
    const PyObject *type = (PyObject *)Py_TYPE(object);
    return type == torch.tensor_type || type == torch.parameter_type;
}

/* Fails without an exception for all but the usual tensors. */
static bool view_torch_quickly(PyObject *object, nf_tensor *tensor)
{
    const DLPackExchangeAPI *exchange = torch.exchange;
    DLTensor source;
    if (!exchange || exchange->header.version.major != DLPACK_MAJOR_VERSION ||
        !exchange->dltensor_from_py_object_no_sync)
        return false;
    if (exchange->dltensor_from_py_object_no_sync(object, &source) != 0) {
        PyErr_Clear();
        return false;
    }
    const bool is_cuda = source.device.device_type == kDLCUDA;
    const int32_t dtype = dtype_of_dlpack(&source);
    if (!dtype || source.ndim > NF_MAX_RANK || !source.data || !source.strides ||
        !(is_cuda || source.device.device_type == kDLCPU))
        return false;
    tensor->data = (char *)source.data + source.byte_offset;
    tensor->memory = is_cuda ? NF_MEMORY_CUDA : NF_MEMORY_HOST;
    tensor->device = is_cuda ? source.device.device_id : 0;
    tensor->dtype = dtype;
    tensor->rank = source.ndim;
    for (int i = 0; i < source.ndim; i++) {
        tensor->shape[i] = source.shape[i];
        tensor->strides[i] = source.strides[i];
    }
    return true;
}

int32_t dtype_of_torch(PyObject *dtype)
{
    for (int i = 0; i < NF_DTYPE_COUNT; i++) {
        if (dtype == torch.dtypes[i])
            return NF_FIRST_DTYPE + i;
    }
    return 0;
}

static bool view_torch_by_attributes(PyObject *object, nf_tensor *tensor)
{
    PyObject *dtype = PyObject_GetAttr(object, names.dtype);
    if (!dtype)
        return false;
    tensor->dtype = dtype_of_torch(dtype);
    Py_DECREF(dtype);
    if (!tensor->dtype)
        return refuse_dtype(object);
    return view_torch_device(object, tensor) &&
           take_sizes(PyObject_GetAttr(object, names.shape), &tensor->rank, tensor->shape) &&
           take_sizes(ask(object, names.stride), &tensor->rank, tensor->strides) &&
           take_pointer(ask(object, names.data_ptr), &tensor->data);
}

bool view_torch_tensor(PyObject *object, nf_tensor *tensor)
{
    bool is_negated = false;
    if (!(view_torch_quickly(object, tensor) || view_torch_by_attributes(object, tensor)) ||
        !take_flag(ask(object, names.is_neg), &is_negated))
        return false;
    return !is_negated ||
           refuse(unsupported_error, "a tensor is lazily negated; call resolve_neg() first");
}

static bool view_torch(call_state *call, PyObject *object, nf_tensor *tensor)
{
    call->has_torch = true;
    return view_torch_tensor(object, tensor) &&
           (call->has_checked_modes || call->requires_grad ||
            take_flag(PyObject_GetAttr(object, names.requires_grad), &call->requires_grad));
}

const char *dtype_name(nf_dtype dtype)
{
#define LONG_NAME(ID, name, long_name, bytes) [ID] = (long_name),
    static const char *const known[] = {NF_DTYPES(LONG_NAME)};
    return known[dtype];
}

/* By the name of the object's `dtype`: 0 for one that we don't have, and -1 without a name. */
static int32_t dtype_by_name(PyObject *object)
{
    PyObject *dtype = PyObject_GetAttr(object, names.dtype);
    PyObject *name = dtype ? PyObject_Str(dtype) : NULL;
    int32_t found = name ? 0 : -1;
    for (int32_t i = NF_FIRST_DTYPE; name && i <= NF_LAST_DTYPE; i++) {
        if (PyUnicode_CompareWithASCIIString(name, dtype_name(i)) == 0)
            found = i;
    }
    PyErr_Clear();
    Py_XDECREF(name);
    Py_XDECREF(dtype);
    return found;
}

static int32_t dtype_of_format(const char *format, Py_ssize_t bytes)
{
    if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>'))
        format++;
    for (int32_t dtype = NF_FIRST_DTYPE; dtype <= NF_LAST_DTYPE; dtype++) {
        const char *known = foreign_dtype_of(dtype).buffer_formats;
        if (known && strlen(format) == 1 && strchr(known, *format) &&
            bytes == nf_element_bytes(dtype))
            return dtype;
    }
    return 0;
}

static bool is_all_in_buffer(PyObject *object)
{
    if ((PyObject *)Py_TYPE(object) == ndarray_type)
        return true;
    PyObject *none = PyObject_CallFunctionObjArgs(check_buffer, object, NULL);
    Py_XDECREF(none);
    return none != NULL;
}

/* The array's buffer is open, and holds elements of `dtype`. */
static bool view_buffer(array_view *array, nf_dtype dtype)
{
    const Py_buffer *buffer = &array->buffer;
    if (buffer->ndim > NF_MAX_RANK)
        return refuse_rank(buffer->ndim);
    if (buffer->readonly && array->is_written)
        return refuse_read_only();

    int64_t shape[NF_MAX_RANK], strides[NF_MAX_RANK];
    for (int i = 0; i < buffer->ndim; i++) {
        const Py_ssize_t bytes = buffer->strides ? buffer->strides[i] : 0;
        if (bytes % buffer->itemsize != 0)
            return refuse(unsupported_error, "a stride of %zd bytes is no whole element", bytes);
        shape[i] = buffer->shape[i];
        strides[i] = bytes / buffer->itemsize;
    }
    return succeeded(nf_tensor_wrap(NF_MEMORY_HOST, 0, buffer->buf, dtype, buffer->ndim, shape,
                                    buffer->strides ? strides : NULL, &array->tensor));
}

/* The capsule is borrowed and not consumed, so its own destructor releases the export. */
static const DLTensor *open_capsule(const array_view *array)
{
    if (!PyCapsule_IsValid(array->capsule, "dltensor_versioned"))
        return PyCapsule_GetPointer(array->capsule, "dltensor");
    const DLManagedTensorVersioned *export =
        PyCapsule_GetPointer(array->capsule, "dltensor_versioned");
    if (export->version.major != DLPACK_MAJOR_VERSION)
        refuse(unsupported_error, "an array uses DLPack %u; only 1 is known",
               export->version.major);
    else if (array->is_written &&
             (export->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)))
        refuse_read_only();
    else
        return &export->dl_tensor;
    return NULL;
}

static bool view_dlpack(array_view *array)
{
    array->capsule = PyObject_CallFunctionObjArgs(export_dlpack, array->object, NULL);
    const DLTensor *source = array->capsule ? open_capsule(array) : NULL;
    if (!source)
        return false;

    const nf_dtype dtype = dtype_of_dlpack(source);
    if (!dtype && dtype_by_name(array->object) == 0)
        return refuse_dtype(array->object);
    if (!dtype)
        return refuse(
            unsupported_error,
            "an array has a dtype of %d bits with DLPack's type code %d; it must be " KNOWN_DTYPES,
            source->dtype.bits * source->dtype.lanes, source->dtype.code);
    const bool is_cuda = source->device.device_type == kDLCUDA;
    if (!is_cuda && source->device.device_type != kDLCPU &&
        source->device.device_type != kDLCUDAHost)
        return refuse(unsupported_error, "an array is on DLPack device type %d, not CPU or CUDA",
                      source->device.device_type);
    if (source->ndim > NF_MAX_RANK)
        return refuse_rank(source->ndim);

    return succeeded(nf_tensor_wrap(
        is_cuda ? NF_MEMORY_CUDA : NF_MEMORY_HOST, is_cuda ? source->device.device_id : 0,
        source->data ? (char *)source->data + source->byte_offset : NULL, dtype, source->ndim,
        source->shape, source->strides, &array->tensor));
}

/* The buffer's refusal is the pending exception. A buffer has no format for bfloat16 or float8, and
 * can't hold device memory; arrays of CuPy and JAX have the slot all the same. */
static bool view_after_refusal(array_view *array)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    const int32_t dtype = dtype_by_name(array->object);
    const bool is_open = dtype > 0 && !foreign_dtype_of(dtype).buffer_formats &&
                         PyObject_GetBuffer(array->object, &array->buffer, PyBUF_STRIDES) == 0;
    PyErr_Clear();
    const bool exports = !is_open && PyObject_HasAttrString(array->object, "__dlpack__");
    if (!is_open && !exports && dtype != 0) {
        PyErr_Restore(type, value, traceback);
        return false;
    }
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    if (is_open)
        return view_buffer(array, dtype);
    if (exports && view_dlpack(array))
        return true;
    if (array->capsule || dtype != 0)
        return false;
    PyErr_Clear();
    return refuse_dtype(array->object);
}

static bool view_by_buffer_slot(array_view *array)
{
    if (!is_all_in_buffer(array->object))
        return false;
    if (PyObject_GetBuffer(array->object, &array->buffer, PyBUF_RECORDS_RO) != 0)
        return view_after_refusal(array);
    const char *format = array->buffer.format ? array->buffer.format : "B";
    const int32_t dtype = dtype_of_format(format, array->buffer.itemsize);
    if (dtype)
        return view_buffer(array, dtype);
    if (dtype_by_name(array->object) == 0)
        return refuse_dtype(array->object);
    return refuse(unsupported_error,
                  "an array's buffer has format '%s'; it must be that of " KNOWN_DTYPES, format);
}

/* Weights mapped from an older safetensors file can lie at any address, which PyTorch tolerates. */
static bool view_aligned_torch(call_state *call, array_view *array)
{
    nf_tensor *tensor = &array->tensor;
    if (!view_torch(call, array->object, tensor))
        return false;
    if (array->is_written || (uintptr_t)tensor->data % nf_dtype_size(tensor->dtype) == 0)
        return true;
    PyObject *copy = ask(array->object, names.clone);
    if (!copy)
        return false;
    Py_DECREF(array->object);
    array->object = copy;
    return view_torch(call, copy, tensor);
}

static bool view(call_state *call, array_view *array)
{
    PyObject *type = (PyObject *)Py_TYPE(array->object);
    array->is_torch = is_plain_torch(array->object);
    if (array->is_torch)
        return view_aligned_torch(call, array);
    if (torch.tensor_type &&
        PyType_IsSubtype((PyTypeObject *)type, (PyTypeObject *)torch.tensor_type))
        return refuse(unsupported_error, "%S is a tensor subclass, which may redefine any step",
                      type);
    return PyObject_CheckBuffer(array->object) ? view_by_buffer_slot(array) : view_dlpack(array);
}

static array_view *next_array(call_state *call, PyObject *object, bool is_written)
{
    if (call->array_count == MAX_ARRAYS) {
        refuse(unsupported_error, "a call has more than %d arrays", MAX_ARRAYS);
        return NULL;
    }
    array_view *added = &call->arrays[call->array_count++];
    *added = (array_view){.object = Py_NewRef(object), .is_written = is_written};
    return added;
}

nf_tensor *add_array(call_state *call, PyObject *object, bool is_written)
{
    Py_ssize_t slot = 0;
    if (call->slots != Py_None && PyTuple_Check(object)) {
        PyObject *index = PyTuple_GetItem(object, 0);
        object = index ? PyList_GetItem(call->slots, slot = PyLong_AsSsize_t(index)) : NULL;
    } else if (call->is_preparing) {
        slot = PyList_Size(call->slots);
        object = PyList_Append(call->slots, object) == 0 ? object : NULL;
    }
    array_view *added = object ? next_array(call, object, is_written) : NULL;
    if (!added)
        return NULL;
    added->slot = slot;
    return call->is_preparing || view(call, added) ? &added->tensor : NULL;
}

nf_tensor *add_known_tensor(call_state *call, PyObject *object, const nf_tensor *layout,
                            bool is_written)
{
    array_view *added = next_array(call, object, is_written);
    if (!added)
        return NULL;
    added->is_torch = added->keeps_version = call->has_torch = true;
    added->tensor = *layout;
    const bool ok = object == Py_None || view_torch_quickly(object, &added->tensor) ||
                    take_pointer(ask(object, names.data_ptr), &added->tensor.data);
    return ok ? &added->tensor : NULL;
}

void release_arrays(call_state *call)
{
    for (size_t i = 0; i < call->array_count; i++) {
        array_view *array = &call->arrays[i];
        if (array->buffer.obj)
            PyBuffer_Release(&array->buffer);
        Py_XDECREF(array->capsule);
        Py_DECREF(array->object);
    }
}
