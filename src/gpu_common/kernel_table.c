/* The list of kernels, and the choice among them. */
#include "gpu_common/plan.h"

#define NF_KERNEL_INFO(name, body, vector, mode, statistic, before, after)                         \
    {"nf_" #name,         #body,  NF_BODY_##body, vector, NF_MODE_##mode,                          \
     NF_STAT_##statistic, before, after},

const nf_kernel_info nf_kernels[NF_KERNEL_COUNT] = {NF_ALL_KERNELS(NF_KERNEL_INFO)};

nf_status nf_use_general_kernel(nf_gpu_device *device, nf_body body, int vector,
                                nf_gpu_launch *launch, int64_t *max_threads)
{
    nf_kernel kernel = vector == 1 ? 0 : vector == 4 ? NF_KERNEL_rows_4 : NF_KERNEL_rows_8;
    while (nf_kernels[kernel].body != body || nf_kernels[kernel].vector != vector ||
           nf_kernels[kernel].before != 0)
        kernel++;
    launch->kernel = kernel;
    nf_u32 limit = 0;
    NF_TRY(device->driver->load_kernel(device, kernel, &limit));
    *max_threads = limit;
    return NF_OK;
}

static bool serves(nf_u32 compiled, nf_u32 code)
{
    if (compiled == NF_PLAIN(RELU_OR_SILU))
        return code == NF_PLAIN(RELU) || code == NF_PLAIN(SILU);
    return compiled == code || compiled == nf_widened(code) ||
           compiled == code - NF_CODE_TYPE(code);
}

/* Whether an instance's codes serve these steps. */
static bool has_steps(nf_u64 codes, const nf_launch_step *steps, nf_u32 count)
{
    if (count > NF_PACKED_CODES)
        return false;
    for (nf_u32 i = 0; i < count; i++) {
        if (!serves(NF_CODE_AT(codes, i), steps[i].code))
            return false;
    }
    const nf_u64 rest = codes >> count * NF_CODE_BITS;
    return rest == 0 || rest == NF_PLAIN(RELU_OR_SILU);
}

/* A part's record for a mean holds its sum too. */
static bool has_statistic(const nf_kernel_info *instance, const nf_launch *argument)
{
    return instance->statistic == argument->statistic ||
           (instance->statistic == NF_STAT_MEAN && argument->statistic == NF_STAT_SUM &&
            argument->mode == NF_MODE_PARTIAL);
}

static bool runs_launch(const nf_kernel_info *instance, const nf_gpu_launch *launch)
{
    const nf_launch *argument = &launch->argument;
    if (!has_steps(instance->before, argument->steps, argument->steps_before))
        return false;
    if (argument->mode == NF_MODE_PARTIAL)
        return true;
    if (!(argument->flags & NF_FLAG_APPLIES))
        return false;
    const nf_u32 last = argument->step_count - 1, type = NF_CODE_TYPE(argument->steps[0].code);
    return argument->steps[last].code == NF_CODE(NF_OP_WRITE, NF_ACCESS_VECTOR, type) &&
           has_steps(instance->after, argument->steps + argument->steps_before,
                     last - argument->steps_before);
}

nf_status nf_use_instance(nf_gpu_device *device, nf_kernel instance, nf_gpu_launch *launch)
{
    nf_u32 max_threads = 0;
    NF_TRY(device->driver->load_kernel(device, instance, &max_threads));
    if (launch->threads <= max_threads)
        launch->kernel = instance;
    return NF_OK;
}

nf_status nf_use_compiled_kernel(nf_gpu_device *device, nf_gpu_launch *launch)
{
    const nf_kernel_info *general = &nf_kernels[launch->kernel];
    const nf_launch *argument = &launch->argument;
    /* In the list, a general kernel's instances follow it before the vector length changes. */
    for (const nf_kernel_info *next = general + 1; next->vector == general->vector; next++) {
        if (has_statistic(next, argument) && next->mode == argument->mode &&
            next->body == general->body && next->before != 0 && runs_launch(next, launch))
            return nf_use_instance(device, (nf_kernel)(next - nf_kernels), launch);
    }
    return NF_OK;
}

void nf_describe_launch(const nf_gpu_launch *launch, nf_text *text)
{
    nf_text_append(text, ", %s (%u blocks of %u)", nf_kernels[launch->kernel].symbol,
                   launch->blocks, launch->threads);
}
