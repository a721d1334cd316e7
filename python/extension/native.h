/* normfuse._native: turns Python's arrays and steps into one call of the library.
 *
 * It uses CPython's stable ABI, and knows PyTorch only by the objects that use_torch hands it. The
 * GIL guards all of its state. A function that returns false or NULL has set a Python exception. */
#ifndef NF_PYTHON_NATIVE_H
#define NF_PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "core/runtime/replay.h"
#include "core/tensor/dtypes.h"

#include <normfuse/normfuse.h>

enum {
    MAX_STEP_OPERANDS = 4,
    MAX_ARRAYS = MAX_STEP_OPERANDS * NF_MAX_STEPS + 3, /* with x, y and scratch */
};

typedef struct array_view {
    nf_tensor tensor;
    PyObject *object;  /* owned */
    PyObject *capsule; /* DLPack's, or NULL */
    Py_buffer buffer;  /* in use if its `obj` is set */
    bool is_torch, is_written;
    bool keeps_version; /* a write that autograd is not told of */

    /* In a backward call, for x and the steps' arrays. */
    uintptr_t identity; /* what a gradient names it by; never 0 */
    bool was_written;   /* by the forward call */

    Py_ssize_t slot; /* all that a call in preparation knows of it */
} array_view;

/* Some 100 KiB, of which a call touches little. It never lies on the stack. */
typedef struct call_state {
    PyObject *slots; /* a list that operands given as (index, ...) refer to, or None */
    bool has_torch, requires_grad, gives_records;
    bool is_preparing;      /* arrays are not viewed, and each gets a slot */
    bool has_checked_modes; /* the caller answers for autograd and tracers */
    size_t scratch_bytes;   /* to try first; afterwards, what sufficed */
    bool may_replay;      /* the steps are those of `replay`, and of any later call that takes it */
    nf_replay *replay;    /* to try first, or NULL; afterwards, the one to keep */
    int32_t result_dtype; /* what the last step gives by default, or 0 */
    size_t array_count, step_count, gradient_count;
    nf_gradient *gradients; /* `gradient_room` in a backward call, whose y is dy; else NULL */
    nf_step steps[NF_MAX_STEPS];
    array_view arrays[MAX_ARRAYS];
    nf_gradient gradient_room[MAX_ARRAYS];
} call_state;

/* What normfuse/torch/_tensors.py provides, and describes. */
/* clang-format off */
#define TORCH_HOOKS(X) \
    X(tensor_type) X(parameter_type) X(dtype_tuple) X(exchange_capsule) X(is_grad_enabled) \
    X(watchers) X(dual_level) X(function_modes) X(refuse) X(is_profiling) X(profile) \
    X(thread_count) X(current_stream) X(current_device) X(empty_on_cpu) X(empty_on_cuda) \
    X(empty_on) X(written)
/* clang-format on */

/* All NULL until that file is imported. */
typedef struct torch_hooks {
#define DECLARE_HOOK(name) PyObject *name;
    TORCH_HOOKS(DECLARE_HOOK)
    PyObject *dtypes[NF_DTYPE_COUNT]; /* in the list's order */
    const void *exchange;             /* DLPack's table of C functions, which older versions lack */
} torch_hooks;

/* torch.c */
extern torch_hooks torch;
PyObject *use_torch(PyObject *module, PyObject *hooks);
PyObject *kind_of(PyObject *module, PyObject *values);
long ask_torch(PyObject *hook); /* its integer or bool; -1 after a failure */
/* Refuses a call that autograd or a tracer would have to see. */
bool check_torch_modes(bool requires_grad);
/* The current CUDA stream of x's device, or the CPU's thread count. */
bool find_torch_stream(const nf_tensor *x, intptr_t *key);
PyObject *new_torch_tensor(const nf_tensor *layout);

/* guards.c */
PyObject *check_guards(PyObject *module, PyObject *arguments);
PyObject *has_forward(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* prepared.c */
bool add_prepared_type(PyObject *module);

/* module.c */
extern PyObject *invalid_error, *unsupported_error, *export_dlpack, *check_buffer, *ndarray_type;
extern PyObject *kept_type;
call_state *begin_call(PyObject *slots);
void end_call(call_state *call);
PyObject *shape_tuple(int rank, const int64_t *shape);
bool succeeded(nf_status status);
bool refuse(PyObject *type, const char *format, ...);
/* Puts the culprit before the pending exception's message, unless that is another library's. */
bool blame(const char *format, ...);

/* arrays.c */
bool init_arrays(void);
bool read_sizes(PyObject *tuple, int32_t *rank, int64_t sizes[NF_MAX_RANK]);
const char *dtype_name(nf_dtype dtype); /* NumPy's and PyTorch's */
bool is_plain_torch(PyObject *object);
int32_t dtype_of_torch(PyObject *dtype); /* or 0 */
bool view_torch_tensor(PyObject *object, nf_tensor *tensor);
nf_tensor *add_array(call_state *call, PyObject *object, bool is_written);
/* A tensor that new_torch_tensor made of the layout; or None, for the layout as it is. */
nf_tensor *add_known_tensor(call_state *call, PyObject *object, const nf_tensor *layout,
                            bool is_written);
void release_arrays(call_state *call);

/* backward.c */
/* Adds x or a step's array. A backward call has one nf_tensor for each, however often it occurs. */
nf_tensor *add_operand(call_state *call, PyObject *object, bool is_written);
bool add_gradients(call_state *call, PyObject *list);

/* call.c */
/* Runs the call, or with `text` explains it. */
bool carry_out(call_state *call, const nf_tensor *y, PyObject **text);
bool report_writes(const call_state *call, const nf_tensor *fresh);

/* steps.c */
bool init_steps(void);
bool add_steps(call_state *call, PyObject *steps);

/* streams.c: a stream is lent to one call at a time. */
typedef struct lease {
    nf_context *context;
    nf_stream *stream;
    intptr_t key; /* the CUDA stream that it wraps, or its thread count */
    bool wraps;
    struct lease *next;
} lease;

nf_context *host_context(void);
nf_context *cpu_context(void);
nf_context *cuda_context(int device);
lease *take_stream(nf_context *context, bool wraps, intptr_t key);
void return_stream(lease *lent);

/* staging.c: host arrays on another back end. None of these needs the GIL. */
typedef struct staging {
    size_t span_count;
    nf_tensor spans[MAX_ARRAYS]; /* device memory */
    nf_tensor hosts[MAX_ARRAYS]; /* each array's tensor as it was */
} staging;

/* `y`, which may be NULL, is written and not read. */
nf_status stage_in(const lease *device, call_state *call, const nf_tensor *y, staging *staged);
nf_status stage_out(const lease *device, const lease *cpu, const call_state *call, staging *staged);
void release_staging(const lease *device, staging *staged);

#endif
