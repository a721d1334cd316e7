/* Carries out a call whose arrays and steps have been read: its stream, scratch and copies. */
#include "native.h"

#include <stdlib.h>

/* The stream for x's memory. With PyTorch's tensors, PyTorch chooses it or its thread count. */
static lease *choose_stream(const call_state *call)
{
    const nf_tensor *x = &call->arrays[0].tensor;
    intptr_t key = 0;
    if (call->has_torch && !((call->has_checked_modes || check_torch_modes(call->requires_grad)) &&
                             find_torch_stream(x, &key)))
        return NULL;
    if (x->memory == NF_MEMORY_CUDA)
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

/* The same for a call that recurs. Its scratch is among its arrays. */
static nf_status submit_again(const lease *lent, call_state *call, const nf_tensor *y,
                              const nf_tensor *scratch)
{
    nf_tensor_list list;
    for (list.count = 0; list.count < call->array_count; list.count++)
        list.tensors[list.count] = &call->arrays[list.count].tensor;
    if (nf_replay_fits(call->replay, lent->stream, &list))
        return nf_run_replay(call->replay, lent->stream, &list);
    nf_free_replay(call->replay);
    nf_start_recording(lent->stream, &list);
    const nf_status status = submit(lent, call, y, scratch);
    call->replay = nf_end_recording(lent->stream, status);
    return status;
}

/* Another library's arrays are made ready on the default stream, `exports`, and which stream will
 * use them next is unknown. So a call with any waits before and after. */
static nf_status launch(const lease *lent, const lease *exports, call_state *call,
                        const nf_tensor *y, const nf_tensor *scratch)
{
    const bool recurs =
        call->may_replay && lent->wraps && !exports && call->array_count <= NF_MAX_REPLAYED_TENSORS;
    PyThreadState *thread = PyEval_SaveThread();
    nf_status status = exports && lent->key ? nf_stream_wait(exports->stream) : NF_OK;
    if (status == NF_OK)
        status = recurs ? submit_again(lent, call, y, scratch) : submit(lent, call, y, scratch);
    if (status == NF_OK && exports)
        status = nf_stream_wait(lent->stream);
    PyEval_RestoreThread(thread);
    return status;
}

/* From PyTorch's allocator. `room` stands for none. */
static const nf_tensor *add_scratch(call_state *call, nf_tensor *room)
{
    const nf_tensor *x = &call->arrays[0].tensor;
    *room = (nf_tensor){.memory = x->memory,
                        .device = x->device,
                        .dtype = NF_I8,
                        .rank = 1,
                        .shape = {(int64_t)call->scratch_bytes},
                        .strides = {1}};
    if (call->scratch_bytes == 0)
        return room;
    PyObject *memory = new_torch_tensor(room);
    const nf_tensor *scratch = memory ? add_known_tensor(call, memory, room, false) : NULL;
    Py_XDECREF(memory);
    return scratch;
}

/* Asking for the size costs as much as planning, and most calls need none, or what they needed
 * before. So try that first: a refusal writes nothing. */
static bool launch_with_torch_scratch(const lease *lent, const lease *exports, call_state *call,
                                      const nf_tensor *y)
{
    nf_tensor room;
    const nf_tensor *scratch = add_scratch(call, &room);
    if (!scratch)
        return false;
    const nf_status status = launch(lent, exports, call, y, scratch);
    if (status != NF_ERROR_INVALID)
        return succeeded(status);
    return succeeded(scratch_size(lent, call, y, &call->scratch_bytes)) &&
           (scratch = add_scratch(call, &room)) &&
           succeeded(launch(lent, exports, call, y, scratch));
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
bool report_writes(const call_state *call, const nf_tensor *fresh)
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

bool carry_out(call_state *call, const nf_tensor *y, PyObject **text)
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
