/* The table of general kernels, and the description of a launch's kernel. */
#include "gpu/forward/plan.h"

#define NF_KERNEL_INFO(name, body, vector, mode) {"nf_" #name, NF_BODY_##body, vector, mode},

const nf_kernel_info nf_kernels[NF_KERNEL_COUNT] = {NF_GENERAL_KERNELS(NF_KERNEL_INFO)};

nf_status nf_use_general_kernel(nf_gpu_device *device, nf_body body, int vector,
                                nf_gpu_launch *launch, int64_t *max_threads)
{
    nf_kernel kernel = vector == 1 ? 0 : vector == 4 ? NF_KERNEL_rows_4 : NF_KERNEL_rows_8;
    while (nf_kernels[kernel].body != body || nf_kernels[kernel].vector != vector)
        kernel++;
    launch->kernel = kernel;
    nf_u32 limit = 0;
    NF_TRY(device->driver->load_kernel(device, kernel, &limit));
    *max_threads = limit;
    return NF_OK;
}

static const char *why_interpreted(const nf_gpu_device *device, const nf_gpu_launch *launch)
{
    if (launch->why_interpreted)
        return launch->why_interpreted;
    return device->driver->find_compiler(device) == NF_OK ? "not compiled yet" : nf_last_error();
}

void nf_describe_launch(const nf_gpu_device *device, const nf_gpu_launch *launch, nf_text *text)
{
    const nf_keyed_kernel *keyed = launch->keyed;
    nf_text_append(text, ", %s (%u blocks of %u, ",
                   keyed ? keyed->name : nf_kernels[launch->kernel].symbol, launch->blocks,
                   launch->threads);
    if (!keyed && nf_runs_chain(launch))
        nf_text_append(text, "interpreted: %s)", why_interpreted(device, launch));
    else
        nf_text_append(text, "%s)", !keyed || keyed->is_built_in ? "built in" : "compiled");
}
