/* A launch as a kernel's arguments: its buffers, and one struct. On a device that takes only small
 * passes, the struct's arrays are shorter, and there are fewer buffers. */
#include "backend_opencl/device.h"

#include <string.h>

enum {
    SMALL_STEPS = NF_SMALL_PASS_STEPS + 2,
    SMALL_TENSORS = NF_SMALL_PASS_OPERANDS + 2,
    GROUP_BUFFERS = NF_BUFFER_COUNT - NF_BUFFER_RECORDS, /* which follow the tensors' */
    SMALL_BACK_TENSORS = NF_BACK_OPERANDS + NF_SMALL_BACKWARD_TENSORS,
    SMALL_JOBS = NF_KEPT_GRADIENTS + NF_SMALL_BACKWARD_TENSORS / 2,

    /* Each struct up to its steps, and its steps. */
    FORWARD_HEAD = offsetof(nf_launch, tensors[SMALL_TENSORS]),
    FORWARD_TAIL = sizeof(nf_launch_step[SMALL_STEPS]),
    BACKWARD_HEAD = offsetof(nf_back_launch, tensors[SMALL_BACK_TENSORS]),
    BACKWARD_TAIL = sizeof(nf_back_step[NF_SMALL_BACKWARD_STEPS]),
    BACKWARD_FORMATS = sizeof(unsigned short[(SMALL_BACK_TENSORS + 3) / 4 * 4]),
    MERGE_HEAD = offsetof(nf_merge_launch, jobs[SMALL_JOBS])
};

/* With the buffers, and the pointer to local memory. */
#define ALL_BYTES(bytes, buffers) ((bytes) + ((buffers) + 1) * sizeof(uint64_t))

_Static_assert(ALL_BYTES(FORWARD_HEAD + FORWARD_TAIL, SMALL_TENSORS + GROUP_BUFFERS) <=
                       NF_OPENCL_SMALL_BYTES &&
                   ALL_BYTES(BACKWARD_HEAD + BACKWARD_TAIL + BACKWARD_FORMATS,
                             SMALL_BACK_TENSORS) <= NF_OPENCL_SMALL_BYTES &&
                   ALL_BYTES(MERGE_HEAD, SMALL_BACK_TENSORS) <= NF_OPENCL_SMALL_BYTES,
               "OpenCL promises no more bytes of kernel arguments");

bool nf_opencl_takes_any_pass(size_t argument_bytes)
{
    _Static_assert(sizeof(nf_back_launch) >= sizeof(nf_launch) &&
                       sizeof(nf_back_launch) >= sizeof(nf_merge_launch),
                   "this is the largest argument");
    return argument_bytes >= ALL_BYTES(sizeof(nf_back_launch), NF_BACK_TENSORS + 1);
}

cl_uint nf_opencl_buffer_count(const nf_opencl_device *device, nf_body body)
{
    const bool small = device->gpu.base.takes_small_passes;
    if (nf_is_product_body(body))
        return NF_PRODUCT_BUFFERS;
    if (nf_is_backward_body(body))
        return small ? SMALL_BACK_TENSORS : NF_BACK_TENSORS;
    return small ? SMALL_TENSORS + GROUP_BUFFERS : NF_BUFFER_COUNT;
}

static void append(nf_opencl_arguments *arguments, const void *piece, size_t bytes)
{
    memcpy(arguments->room + arguments->bytes, piece, bytes);
    arguments->data = arguments->room;
    arguments->bytes += bytes;
}

void nf_opencl_arguments_of(const nf_opencl_device *device, const nf_gpu_launch *launch,
                            nf_opencl_arguments *arguments)
{
    const nf_body body = nf_kernels[launch->kernel].body;
    const bool small = device->gpu.base.takes_small_passes;
    memcpy(arguments->buffers, launch->buffers, sizeof arguments->buffers);
    arguments->data = &launch->argument;
    arguments->bytes = 0;
    if (nf_is_product_body(body)) {
        arguments->bytes = sizeof launch->product;
    } else if (body == NF_BODY_merge_sums) {
        arguments->bytes = small ? MERGE_HEAD : sizeof launch->merge;
    } else if (!small) {
        arguments->bytes =
            body == NF_BODY_backward ? sizeof launch->backward : sizeof launch->argument;
    } else if (body == NF_BODY_backward) {
        append(arguments, &launch->backward, BACKWARD_HEAD);
        append(arguments, launch->backward.steps, BACKWARD_TAIL);
        append(arguments, launch->backward.formats, BACKWARD_FORMATS);
    } else {
        append(arguments, &launch->argument, FORWARD_HEAD);
        append(arguments, launch->argument.steps, FORWARD_TAIL);
        memcpy(&arguments->buffers[SMALL_TENSORS], &launch->buffers[NF_BUFFER_RECORDS],
               sizeof(void *[GROUP_BUFFERS]));
    }
}
