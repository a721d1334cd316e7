/* Runs the programs of normfuse/torch/_guard_code.py, and the test of _wrapper_guards.py. As
 * Python they take several times as long, since no branch of the interpreter can be predicted in
 * code without loops. */
#include "native.h"

/* In the order of that file's `Op`. The first five make the next variable; the others test. */
enum {
    ATTRIBUTE,
    OWN_ATTRIBUTE,
    OWN_DICT,
    ITEM,
    CALL,
    IS,
    TYPE_IS,
    EQUALS,
    IS_EMPTY,
    HAS,
    LACKS,
    HAS_CODE,
    IS_UNIQUE,
    OUTPUT,
    MATCH,
    ITEM_IS,
    ITEM_TYPE_IS,
    ITEM_IS_EMPTY,
    ITEM_HAS_CODE
};

/* An operand is the index of a variable, or the complement of that of a constant. Only the tests of
 * an item have a third. */
typedef struct instruction {
    int32_t op, a, b, c;
} instruction;

typedef struct machine {
    PyObject *constants, *outputs;
    PyObject *function_type; /* the first constant */
    PyObject **variables;    /* owned; the first is the root */
    PyObject **unique;       /* those of them that IS_UNIQUE has met */
    Py_ssize_t count, unique_count;
} machine;

static PyObject *operand(const machine *m, int32_t index)
{
    if (index >= m->count)
        return PyErr_Format(PyExc_IndexError, "there is no variable %d", (int)index);
    return index < 0 ? PyTuple_GetItem(m->constants, ~index) : m->variables[index];
}

static PyObject *load(int op, PyObject *a, PyObject *b)
{
    switch (op) {
    case ATTRIBUTE:
        return PyObject_GetAttr(a, b);
    case OWN_ATTRIBUTE:
        return PyObject_GenericGetAttr(a, b);
    case OWN_DICT:
        return PyObject_GenericGetDict(a, NULL);
    case ITEM:
        return PyDict_CheckExact(a) ? Py_XNewRef(PyDict_GetItemWithError(a, b))
                                    : PyObject_GetItem(a, b);
    default:
        return PyObject_CallFunctionObjArgs(b, a, NULL);
    }
}

static int is_same(PyObject *object, void *wanted)
{
    return object == wanted;
}

/* Reading `__code__` would call every audit hook, and libraries install some. */
static int has_code(const machine *m, PyObject *function, PyObject *code)
{
    if ((PyObject *)Py_TYPE(function) != m->function_type)
        return 0;
    const traverseproc traverse = (traverseproc)PyType_GetSlot(Py_TYPE(function), Py_tp_traverse);
    return traverse && traverse(function, is_same, code) == 1;
}

/* From here on: 1 to go on, 0 if a test fails, and -1 with an exception. */
static int match_outputs(machine *m, PyObject *test)
{
    PyObject *outputs = PyList_AsTuple(m->outputs);
    PyObject *verdict = outputs ? PyObject_Call(test, outputs, NULL) : NULL;
    const int result = verdict ? verdict == Py_True : -1;
    Py_XDECREF(verdict);
    Py_XDECREF(outputs);
    return result > 0 && PyList_SetSlice(m->outputs, 0, PY_SSIZE_T_MAX, NULL) != 0 ? -1 : result;
}

static int is_empty(PyObject *object)
{
    if (PyDict_Check(object))
        return PyDict_Size(object) == 0;
    Py_INCREF(object); /* it may be borrowed, and its __bool__ may do anything */
    const int result = PyObject_Not(object);
    Py_DECREF(object);
    return result;
}

static int is_unique(machine *m, PyObject *object)
{
    for (Py_ssize_t i = 0; i < m->unique_count; i++) {
        if (m->unique[i] == object)
            return 0;
    }
    m->unique[m->unique_count++] = object;
    return 1;
}

static int test_item(const machine *m, int op, PyObject *table, PyObject *key, PyObject *wanted)
{
    PyObject *owned = NULL;
    PyObject *item = PyDict_CheckExact(table) ? PyDict_GetItemWithError(table, key)
                                              : (owned = PyObject_GetItem(table, key));
    if (!item)
        return PyErr_Occurred() ? -1 : 0;
    const int result = op == ITEM_IS         ? item == wanted
                       : op == ITEM_TYPE_IS  ? (PyObject *)Py_TYPE(item) == wanted
                       : op == ITEM_IS_EMPTY ? is_empty(item)
                                             : has_code(m, item, wanted);
    Py_XDECREF(owned);
    return result;
}

static int execute(machine *m, int op, PyObject *a, PyObject *b)
{
    switch (op) {
    case IS:
        return a == b;
    case IS_UNIQUE:
        return is_unique(m, a);
    case TYPE_IS:
        return (PyObject *)Py_TYPE(a) == b;
    case EQUALS:
        return Py_TYPE(a) == Py_TYPE(b) ? PyObject_RichCompareBool(a, b, Py_EQ) : 0;
    case IS_EMPTY:
        return is_empty(a);
    case HAS:
        return PySequence_Contains(a, b);
    case LACKS: {
        const int has = PyDict_CheckExact(a) ? PyDict_Contains(a, b) : PySequence_Contains(a, b);
        return has < 0 ? -1 : !has;
    }
    case HAS_CODE:
        return has_code(m, a, b);
    case OUTPUT:
        return PyList_Append(m->outputs, a) == 0 ? 1 : -1;
    case MATCH:
        return match_outputs(m, a);
    default:
        m->variables[m->count] = load(op, a, b);
        return m->variables[m->count++] ? 1 : PyErr_Occurred() ? -1 : 0;
    }
}

static int execute_all(machine *m, const instruction *program, Py_ssize_t length)
{
    int result = 1;
    for (const instruction *next = program; result > 0 && next < program + length; next++) {
        PyObject *a = operand(m, next->a), *b = a ? operand(m, next->b) : NULL;
        if (b && next->op >= ITEM_IS) {
            PyObject *c = operand(m, next->c);
            result = c ? test_item(m, next->op, a, b, c) : -1;
        } else {
            result = b ? execute(m, next->op, a, b) : -1;
        }
    }
    return result;
}

PyObject *check_guards(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const char *code = NULL;
    Py_ssize_t bytes = 0;
    PyObject *constants, *root;
    if (!PyArg_ParseTuple(arguments, "y#O!O", &code, &bytes, &PyTuple_Type, &constants, &root))
        return NULL;
    const Py_ssize_t length = bytes / (Py_ssize_t)sizeof(instruction);
    PyObject *function_type = PyTuple_GetItem(constants, 0);
    if (!function_type)
        return NULL;
    machine m = {.constants = constants,
                 .outputs = PyList_New(0),
                 .function_type = function_type,
                 .variables = PyMem_New(PyObject *, 2 * length + 1)};
    int result = -1;
    if (!m.variables) {
        PyErr_NoMemory();
    } else if (m.outputs) {
        m.unique = m.variables + length + 1;
        m.variables[m.count++] = Py_NewRef(root);
        result = execute_all(&m, (const instruction *)(const void *)code, length);
    }
    for (Py_ssize_t i = m.count - 1; i >= 0; i--)
        Py_XDECREF(m.variables[i]);
    PyMem_Free((void *)m.variables);
    Py_XDECREF(m.outputs);
    if (result < 0 && !PyErr_ExceptionMatches(PyExc_Exception))
        return NULL;
    PyErr_Clear();
    return PyBool_FromLong(result > 0);
}

static PyObject *attribute(PyObject *object, const char *text, PyObject **name)
{
    if (!*name)
        *name = PyUnicode_InternFromString(text);
    return *name ? PyObject_GetAttr(object, *name) : NULL;
}

PyObject *has_forward(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    static PyObject *names[3];
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "has_forward takes 3 arguments");
    PyObject *forward = attribute(arguments[2], "forward", &names[0]);
    const bool is_method = forward && (PyObject *)Py_TYPE(forward) == arguments[0];
    PyObject *function = is_method ? attribute(forward, "__func__", &names[1]) : NULL;
    PyObject *self = function ? attribute(forward, "__self__", &names[2]) : NULL;
    const bool has = function == arguments[1] && self == arguments[2];
    Py_XDECREF(self);
    Py_XDECREF(function);
    Py_XDECREF(forward);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(has);
}
