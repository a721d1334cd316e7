/* Contexts, opened at first use, and a pool of their streams. All last as long as the process: at
 * its exit the drivers may be gone before a destructor would run. */
#include "native.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

enum { MAX_CUDA_DEVICES = 64 };

static lease *idle;

/* Another thread may take the GIL, and open the context, while Python looks for NVRTC. */
static nf_context *open_once(nf_context **context, const char *backend)
{
    if (*context)
        return *context;
    PyObject *module = PyImport_ImportModule("normfuse._run");
    PyObject *path = module ? PyObject_CallMethod(module, "nvrtc_path", NULL) : NULL;
    /* By default a model must not need more memory than it does in PyTorch. */
    const char *prefer = getenv("NORMFUSE_PREFER");
    const nf_context_options options = {.size = sizeof options,
                                        .backend = backend,
                                        .prefer = prefer && *prefer ? NULL : "memory",
                                        .nvrtc_path = path ? PyBytes_AsString(path) : NULL};
    const bool ok =
        options.nvrtc_path && (*context || succeeded(nf_context_create(&options, context)));
    Py_XDECREF(path);
    Py_XDECREF(module);
    return ok ? *context : NULL;
}

nf_context *cpu_context(void)
{
    static nf_context *context;
    const nf_context_options options = {.size = sizeof options, .backend = "cpu"};
    return context || succeeded(nf_context_create(&options, &context)) ? context : NULL;
}

nf_context *cuda_context(int device)
{
    static nf_context *contexts[MAX_CUDA_DEVICES];
    if (device < 0 || device >= MAX_CUDA_DEVICES) {
        refuse(unsupported_error, "CUDA device %d is beyond the first %d", device,
               MAX_CUDA_DEVICES);
        return NULL;
    }
    char name[16] = "";
    if (!contexts[device])
        (void)snprintf(name, sizeof name, "cuda:%d", device);
    return open_once(&contexts[device], name);
}

static const char *skip_spaces(const char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

/* For host arrays "auto" is the CPU: the trip to a GPU costs more than the work. */
static bool names_a_backend(const char *choice)
{
    choice = skip_spaces(choice ? choice : "");
    return *skip_spaces(strncasecmp(choice, "auto", 4) == 0 ? choice + 4 : choice) != '\0';
}

nf_context *host_context(void)
{
    static nf_context *context;
    if (context)
        return context;
    if (!names_a_backend(getenv("NORMFUSE_BACKEND")))
        return context = cpu_context();
    if (!open_once(&context, NULL))
        return NULL;
    if (!nf_context_passed_over(context, NF_BACKEND_CPU)) {
        nf_context_destroy(context);
        context = cpu_context();
    }
    return context;
}

lease *take_stream(nf_context *context, bool wraps, intptr_t key)
{
    if (!context)
        return NULL;
    for (lease **link = &idle; *link; link = &(*link)->next) {
        lease *found = *link;
        if (found->context == context && found->wraps == wraps && found->key == key) {
            *link = found->next;
            return found;
        }
    }

    lease *made = malloc(sizeof *made);
    if (!made) {
        PyErr_NoMemory();
        return NULL;
    }
    *made = (lease){.context = context, .key = key, .wraps = wraps};
    const nf_stream_options options = {.size = sizeof options, .cpu_threads = key};
    if (succeeded(wraps ? nf_stream_wrap(context, (void *)key, &made->stream)
                        : nf_stream_create(context, &options, &made->stream)))
        return made;
    free(made);
    return NULL;
}

void return_stream(lease *lent)
{
    if (lent) {
        lent->next = idle;
        idle = lent;
    }
}
