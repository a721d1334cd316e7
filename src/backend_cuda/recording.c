/* Where a launch has addresses, which a replay of it must change. */
#include "backend_cuda/device.h"
#include "core/runtime/replay.h"

_Static_assert(sizeof(nf_gpu_launch) <= UINT16_MAX, "a replay counts a launch's bytes in 16 bits");

typedef struct address_list {
    int count;
    nf_launch_address addresses[NF_BACK_TENSORS + NF_MERGE_JOBS];
} address_list;

/* An absent or generated tensor has no buffer. */
static void add(address_list *list, const int64_t *word, const void *buffer)
{
    if (buffer)
        list->addresses[list->count++] = (nf_launch_address){word, buffer};
}

static void list_forward(const nf_gpu_launch *launch, address_list *list)
{
    const nf_launch *argument = &launch->argument;
    for (int i = 0; i < NF_LAUNCH_TENSORS; i++)
        add(list, &argument->tensors[i].offset, launch->buffers[i]);
    add(list, &argument->of.groups.records_offset, launch->buffers[NF_BUFFER_RECORDS]);
    for (int i = 0; i < 2; i++)
        add(list, &argument->of.groups.running_offset[i], launch->buffers[NF_BUFFER_RUNNING + i]);
}

void nf_cuda_record_launch(nf_queue *queue, const nf_gpu_launch *launch)
{
    const nf_body body = nf_kernels[launch->kernel].body;
    address_list list;
    list.count = 0;
    /* A pipe takes far longer than its plan. */
    if (launch->pipe || body == NF_BODY_clear_records) {
        nf_abandon_recording(queue);
        return;
    }
    if (body == NF_BODY_backward) {
        for (int i = 0; i < NF_BACK_TENSORS; i++)
            add(&list, &launch->backward.tensors[i].offset, launch->buffers[i]);
    } else if (body == NF_BODY_merge_sums) {
        for (nf_u32 i = 0; i < launch->merge.job_count; i++) {
            add(&list, &launch->merge.jobs[i].from, launch->buffers[0]);
            add(&list, &launch->merge.jobs[i].to, launch->buffers[i + 1]);
        }
    } else {
        list_forward(launch, &list);
    }
    nf_record_launch(queue, launch, sizeof *launch, list.addresses, list.count);
}

nf_status nf_cuda_relaunch(nf_queue *queue, const void *launch)
{
    return nf_gpu_device_of(queue)->driver->launch(queue, launch);
}

bool nf_cuda_has_whole_device(const nf_queue *queue)
{
    CUcontext green = NULL;
    return nf_cuda_green_context(queue, &green) == NF_OK && green == NULL;
}
