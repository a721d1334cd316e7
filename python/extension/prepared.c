/* Prepared: a call on PyTorch's tensors whose steps are read once. _native.pyi describes it. */
#include "native.h"

#include <string.h>

/* One of the call's arrays. */
typedef struct operand {
    Py_ssize_t slot;
    bool is_written, keeps_version;
} operand;

typedef enum slot_use { SLOT_CONSTANT, SLOT_GIVEN, SLOT_FRESH, SLOT_UNREAD } slot_use;

typedef struct slot_info {
    slot_use use;
    Py_ssize_t argument; /* if it is given; a negative one counts from the end */
} slot_info;

typedef struct prepared {
    PyObject_HEAD PyObject *name; /* for the profiler */
    PyObject *contents;           /* a list: what the slots hold before a call */
    Py_ssize_t slot_count, result_count;
    slot_info *slots;
    nf_tensor *layouts;  /* of those that are fresh or unread; apart, since a call starts cold */
    Py_ssize_t *results; /* slots */

    size_t operand_count, step_count, gradient_count;
    size_t y; /* among the operands */
    operand *operands;
    nf_step *steps;
    nf_gradient *gradients; /* NULL in a forward call */
    uintptr_t origin;       /* where the arrays lay that the steps and gradients point to */
    size_t scratch_bytes;   /* of the latest call */
    bool has_run;
    nf_replay *replay; /* a call takes it out while it runs, since that releases the GIL */
} prepared;

/* Preparing ------------------------------------------------------------------------------------ */

static void *allocate(size_t count, size_t size)
{
    void *memory = PyMem_Calloc(count + 1, size);
    return memory ? memory : PyErr_NoMemory();
}

static bool read_slot(const prepared *self, PyObject *number, Py_ssize_t *slot)
{
    *slot = number ? PyLong_AsSsize_t(number) : -1;
    return (*slot >= 0 && *slot < self->slot_count) ||
           (!PyErr_Occurred() && refuse(PyExc_IndexError, "there is no slot %zd", *slot));
}

static bool read_results(prepared *self, PyObject *tuple)
{
    self->result_count = PyTuple_Size(tuple);
    bool ok = (self->results = allocate((size_t)self->result_count, sizeof *self->results)) != NULL;
    for (Py_ssize_t i = 0; ok && i < self->result_count; i++)
        ok = read_slot(self, PyTuple_GetItem(tuple, i), &self->results[i]);
    return ok;
}

static bool read_inputs(prepared *self, PyObject *list)
{
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        PyObject *number;
        Py_ssize_t slot = 0, argument = 0;
        if (!PyArg_ParseTuple(PyList_GetItem(list, i), "On", &number, &argument) ||
            !read_slot(self, number, &slot))
            return false;
        self->slots[slot] = (slot_info){.use = SLOT_GIVEN, .argument = argument};
    }
    return true;
}

/* From (slot, shape, strides, dtype, the CUDA device or -1). */
static bool read_layout(prepared *self, PyObject *tuple, slot_use use)
{
    static int64_t nothing; /* what an unread tensor points to */
    PyObject *number, *shape, *strides, *dtype;
    int device = 0;
    Py_ssize_t slot = 0;
    if (!PyArg_ParseTuple(tuple, "OOOOi", &number, &shape, &strides, &dtype, &device) ||
        !read_slot(self, number, &slot))
        return false;
    self->slots[slot].use = use;
    nf_tensor *layout = &self->layouts[slot];
    *layout = (nf_tensor){.data = &nothing,
                          .memory = device < 0 ? NF_MEMORY_HOST : NF_MEMORY_CUDA,
                          .device = device < 0 ? 0 : device,
                          .dtype = dtype_of_torch(dtype)};
    if (!layout->dtype)
        return refuse(unsupported_error, "a result has dtype %S", dtype);
    return (use == SLOT_UNREAD || read_sizes(strides, &layout->rank, layout->strides)) &&
           read_sizes(shape, &layout->rank, layout->shape);
}

static bool read_layouts(prepared *self, PyObject *list, slot_use use)
{
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < PyList_Size(list); i++)
        ok = read_layout(self, PyList_GetItem(list, i), use);
    return ok;
}

static bool keep_call(prepared *self, const call_state *call)
{
    self->origin = (uintptr_t)call->arrays;
    self->operand_count = call->array_count;
    self->step_count = call->step_count;
    self->gradient_count = call->gradient_count;
    if (!(self->operands = allocate(call->array_count, sizeof *self->operands)) ||
        !(self->steps = allocate(call->step_count, sizeof *self->steps)) ||
        (call->gradients &&
         !(self->gradients = allocate(call->gradient_count, sizeof *self->gradients))))
        return false;
    for (size_t i = 0; i < call->array_count; i++) {
        const array_view *array = &call->arrays[i];
        self->operands[i] = (operand){array->slot, array->is_written, array->keeps_version};
    }
    memcpy(self->steps, call->steps, call->step_count * sizeof *self->steps);
    if (call->gradients)
        memcpy(self->gradients, call->gradients, call->gradient_count * sizeof *self->gradients);
    return true;
}

static bool read_call(prepared *self, PyObject *x, PyObject *steps, PyObject *y,
                      PyObject *gradients)
{
    call_state *call = begin_call(self->contents);
    if (!call)
        return false;
    call->is_preparing = true;
    call->gradients = gradients == Py_None ? NULL : call->gradient_room;
    bool ok = add_operand(call, x, false) && add_steps(call, steps);
    self->y = call->array_count;
    ok = ok && add_array(call, y, !call->gradients) &&
         (!call->gradients || add_gradients(call, gradients)) && keep_call(self, call);
    end_call(call);
    return ok;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    PyObject *name, *x, *steps, *y, *gradients, *contents, *inputs, *fresh, *unread, *results;
    if (!PyArg_ParseTuple(arguments, "UOOOOOO!O!O!O!", &name, &x, &steps, &y, &gradients, &contents,
                          &PyList_Type, &inputs, &PyList_Type, &fresh, &PyList_Type, &unread,
                          &PyTuple_Type, &results))
        return NULL;
    prepared *self = (prepared *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->name = Py_NewRef(name);
    bool ok =
        (self->contents = PySequence_List(contents)) && read_call(self, x, steps, y, gradients);
    self->slot_count = ok ? PyList_Size(self->contents) : 0;
    ok = ok && (self->slots = allocate((size_t)self->slot_count, sizeof *self->slots)) &&
         (self->layouts = allocate((size_t)self->slot_count, sizeof *self->layouts)) &&
         read_inputs(self, inputs) && read_results(self, results) &&
         read_layouts(self, fresh, SLOT_FRESH) && read_layouts(self, unread, SLOT_UNREAD);
    if (!ok)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void destroy(PyObject *object)
{
    prepared *self = (prepared *)object;
    PyTypeObject *type = Py_TYPE(object);
    Py_XDECREF(self->name);
    Py_XDECREF(self->contents);
    nf_free_replay(self->replay);
    PyMem_Free(self->slots);
    PyMem_Free(self->layouts);
    PyMem_Free(self->results);
    PyMem_Free(self->operands);
    PyMem_Free(self->steps);
    PyMem_Free(self->gradients);
    PyObject_Free(object);
    Py_DECREF(type);
}

/* Running -------------------------------------------------------------------------------------- */

static PyObject *find_argument(PyObject *const *inputs, Py_ssize_t count, Py_ssize_t index)
{
    if (index < -count || index >= count)
        return PyErr_Format(PyExc_TypeError, "%zd arguments are too few", count);
    return Py_NewRef(inputs[index < 0 ? index + count : index]);
}

static PyObject *fill_slots(const prepared *self, PyObject *const *inputs, Py_ssize_t count)
{
    PyObject *slots = PyList_GetSlice(self->contents, 0, self->slot_count);
    for (Py_ssize_t i = 0; slots && i < self->slot_count; i++) {
        const slot_info *slot = &self->slots[i];
        if (slot->use != SLOT_GIVEN && slot->use != SLOT_FRESH)
            continue;
        PyObject *value = slot->use == SLOT_GIVEN ? find_argument(inputs, count, slot->argument)
                                                  : new_torch_tensor(&self->layouts[i]);
        if (!value || PyList_SetItem(slots, i, value) != 0)
            Py_CLEAR(slots);
    }
    return slots;
}

static bool view_operands(const prepared *self, PyObject *slots, call_state *call)
{
    for (size_t i = 0; i < self->operand_count; i++) {
        const operand *each = &self->operands[i];
        const slot_info *slot = &self->slots[each->slot];
        PyObject *object = PyList_GetItem(slots, each->slot);
        if (slot->use == SLOT_CONSTANT || slot->use == SLOT_GIVEN) {
            if (!add_array(call, object, each->is_written))
                return false;
            call->arrays[i].keeps_version = each->keeps_version;
        } else if (!add_known_tensor(call, object, &self->layouts[each->slot], each->is_written)) {
            return false;
        }
    }
    return true;
}

/* The pointers of kept values, and NULL, stay as they are. */
static void point_into(const prepared *self, call_state *call, const nf_tensor **tensors,
                       size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const uintptr_t index = ((uintptr_t)tensors[i] - self->origin) / sizeof *call->arrays;
        if (index < self->operand_count)
            tensors[i] = &call->arrays[index].tensor;
    }
}

static void copy_steps(const prepared *self, call_state *call)
{
#define POINT(item) point_into(self, call, (item).tensors, sizeof(item).tensors / sizeof(void *))
    for (; call->step_count < self->step_count; call->step_count++) {
        call->steps[call->step_count] = self->steps[call->step_count];
        POINT(call->steps[call->step_count]);
    }
    call->gradients = self->gradients ? call->gradient_room : NULL;
    for (size_t i = 0; self->gradients && i < self->gradient_count; i++) {
        call->gradients[call->gradient_count++] = self->gradients[i];
        POINT(call->gradients[i]);
    }
}

static bool run_on_slots(prepared *self, PyObject *slots)
{
    call_state *call = begin_call(Py_None);
    if (!call)
        return false;
    call->has_checked_modes = true;
    call->scratch_bytes = self->scratch_bytes;
    call->may_replay = self->has_run;
    call->replay = self->replay;
    self->replay = NULL;
    copy_steps(self, call);
    const bool ok = view_operands(self, slots, call) &&
                    carry_out(call, &call->arrays[self->y].tensor, NULL) &&
                    report_writes(call, NULL);
    self->scratch_bytes = call->scratch_bytes;
    self->has_run = true;
    nf_free_replay(self->replay);
    self->replay = call->replay;
    end_call(call);
    return ok;
}

static PyObject *run_unseen(PyObject *object, PyObject *const *inputs, Py_ssize_t count)
{
    prepared *self = (prepared *)object;
    PyObject *slots = fill_slots(self, inputs, count);
    PyObject *results = slots && run_on_slots(self, slots) ? PyTuple_New(self->result_count) : NULL;
    for (Py_ssize_t i = 0; results && i < self->result_count; i++)
        PyTuple_SetItem(results, i, Py_NewRef(PyList_GetItem(slots, self->results[i])));
    Py_XDECREF(slots);
    return results;
}

static PyObject *run(PyObject *self, PyObject *const *inputs, Py_ssize_t count)
{
    const long is_profiling = ask_torch(torch.is_profiling);
    if (is_profiling <= 0)
        return is_profiling == 0 ? run_unseen(self, inputs, count) : NULL;
    PyObject *tuple = PyTuple_New(count);
    if (!tuple)
        return NULL;
    for (Py_ssize_t i = 0; i < count; i++)
        PyTuple_SetItem(tuple, i, Py_NewRef(inputs[i]));
    PyObject *results =
        PyObject_CallFunctionObjArgs(torch.profile, ((prepared *)self)->name, self, tuple, NULL);
    Py_DECREF(tuple);
    return results;
}

bool add_prepared_type(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
        {"run_unseen", (PyCFunction)(void (*)(void))run_unseen, METH_FASTCALL, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"normfuse._native.Prepared", sizeof(prepared), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    PyObject *type = PyType_FromSpec(&spec);
    const bool ok = type && PyModule_AddObjectRef(module, "Prepared", type) == 0;
    Py_XDECREF(type);
    return ok;
}
