/* Runs the programs of normfuse/torch/_guards.py, and the test of _wrapper_guards.py. As Python
 * they take several times as long, since no branch of the interpreter can be predicted in code
 * without loops. */
#include "native.h"

/* In the order of that file's `_Op`. The first four make the next variable; the others are tests.
 */
enum {
    ATTRIBUTE,
    OWN_ATTRIBUTE,
    ITEM,
    CALL,
    IS,
    TYPE_IS,
    EQUALS,
    IS_EMPTY,
    HAS,
    LACKS,
    HAS_CODE,
    OUTPUT
};

/* An operand is the index of a variable, or the complement of that of a constant. */
typedef struct instruction {
    int32_t op, a, b;
} instruction;

typedef struct machine {
    PyObject *constants, *outputs;
    PyObject **variables; /* owned; the first is the root */
    Py_ssize_t count;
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
static int has_code(PyObject *function, PyObject *code)
{
    const traverseproc traverse = (traverseproc)PyType_GetSlot(Py_TYPE(function), Py_tp_traverse);
    return traverse && traverse(function, is_same, code) == 1;
}

/* 1 to go on, 0 if a test fails, and -1 with an exception. */
static int execute(machine *m, int op, PyObject *a, PyObject *b)
{
    switch (op) {
    case IS:
        return a == b;
    case TYPE_IS:
        return (PyObject *)Py_TYPE(a) == b;
    case EQUALS:
        return Py_TYPE(a) == Py_TYPE(b) ? PyObject_RichCompareBool(a, b, Py_EQ) : 0;
    case IS_EMPTY:
        return PyObject_Not(a);
    case HAS:
        return PySequence_Contains(a, b);
    case LACKS: {
        const int has = PySequence_Contains(a, b);
        return has < 0 ? -1 : !has;
    }
    case HAS_CODE:
        return has_code(a, b);
    case OUTPUT:
        return PyList_Append(m->outputs, a) == 0 ? 1 : -1;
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
        result = b ? execute(m, next->op, a, b) : -1;
    }
    return result;
}

PyObject *check_guards(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const char *code = NULL;
    Py_ssize_t bytes = 0;
    PyObject *constants, *last_test, *root, *verdict = NULL;
    if (!PyArg_ParseTuple(arguments, "y#O!OO", &code, &bytes, &PyTuple_Type, &constants, &last_test,
                          &root))
        return NULL;
    const Py_ssize_t length = bytes / (Py_ssize_t)sizeof(instruction);
    machine m = {constants, PyList_New(0), PyMem_New(PyObject *, length + 1), 0};
    if (!m.variables) {
        PyErr_NoMemory();
    } else if (m.outputs) {
        m.variables[m.count++] = Py_NewRef(root);
        PyObject *outputs = execute_all(&m, (const instruction *)(const void *)code, length) > 0
                                ? PyList_AsTuple(m.outputs)
                                : NULL;
        verdict = outputs ? PyObject_Call(last_test, outputs, NULL) : NULL;
        Py_XDECREF(outputs);
    }
    while (m.count > 0)
        Py_DecRef(m.variables[--m.count]);
    PyMem_Free((void *)m.variables);
    Py_XDECREF(m.outputs);
    if (verdict || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)))
        return verdict;
    PyErr_Clear();
    Py_RETURN_FALSE;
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
