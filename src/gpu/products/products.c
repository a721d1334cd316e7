/* A product as launches: perhaps one that packs the weight, and then one for as many samples as
 * its indices can count, which is nearly always all. */
#include "gpu/products/plan.h"

enum {
    /* Packing pays from this many output pixels, each tile of which reads the whole weight. */
    MIN_PACKING_PIXELS = 4 * NF_SMALL_TILE,
    MAX_PACKED_BYTES = 128 << 20,
};

typedef struct plan {
    nf_gpu_launch launch;
    int64_t packed_bytes; /* 0 if the weight is read where it is */
    nf_pass packing;
} plan;

/* In PyTorch's layout the values of one tap lie apart, and tiles would waste most of each line. */
static int64_t bytes_to_pack(const nf_product *product, const nf_gpu_launch *launch)
{
    const nf_convolution_shape *shape = &product->convolution;
    if (product->kind == NF_PRODUCT_LINEAR ||
        nf_kernels[launch->kernel].body == NF_BODY_direct_product)
        return 0;
    const int64_t taps = shape->taps[0] * shape->taps[1];
    const int64_t values = shape->groups * shape->in_channels * shape->out_channels * taps;
    const bool scattered = product->weight.stride[0] != 1 && product->weight.stride[1] != 1;
    const bool pays = shape->batch * shape->out_size[0] * shape->out_size[1] >= MIN_PACKING_PIXELS;
    const bool fits = values <= MAX_PACKED_BYTES / (int64_t)sizeof(float);
    return scattered && pays && fits ? values * (int64_t)sizeof(float) : 0;
}

/* Plans the first launch and loads its kernel. */
static nf_status plan_product(nf_queue *queue, const nf_product *product, nf_address scratch,
                              plan *p)
{
    nf_gpu_device *device = (nf_gpu_device *)queue->device;
    p->launch = (nf_gpu_launch){.product = {.step_count = 0}};
    NF_TRY(nf_bind_product(device, product, &p->launch));
    NF_TRY(nf_choose_product_kernel(device, product, &p->launch));
    p->packed_bytes = bytes_to_pack(product, &p->launch);
    if (p->packed_bytes != 0)
        p->packing = nf_bind_packed_weight(device, product, scratch, &p->launch);
    return nf_shape_product(nf_product_samples(product), &p->launch);
}

nf_address nf_gpu_planned_scratch(void)
{
    static _Alignas(16) char stand_in;
    return (nf_address){&stand_in, 0};
}

nf_status nf_gpu_measure_product(nf_queue *queue, const nf_product *product, size_t *scratch_bytes)
{
    plan p;
    NF_TRY(plan_product(queue, product, nf_gpu_planned_scratch(), &p));
    *scratch_bytes = (size_t)p.packed_bytes;
    return NF_OK;
}

nf_status nf_gpu_load_product(nf_queue *queue, const nf_product *product)
{
    plan p;
    NF_TRY(plan_product(queue, product, nf_gpu_planned_scratch(), &p));
    return p.packed_bytes ? nf_gpu_load_pass(queue, &p.packing) : NF_OK;
}

nf_status nf_gpu_run_product(nf_queue *queue, const nf_product *product, nf_address scratch)
{
    const nf_gpu_device *device = (const nf_gpu_device *)queue->device;
    plan p;
    NF_TRY(plan_product(queue, product, scratch, &p));
    if (p.packed_bytes != 0)
        NF_TRY(nf_gpu_run_pass(queue, &p.packing, (nf_address){0}));
    for (int64_t left = nf_product_samples(product);;) {
        NF_TRY(device->driver->launch(queue, &p.launch));
        left -= p.launch.product.samples;
        if (left == 0)
            return NF_OK;
        nf_skip_samples(&p.launch.product, p.launch.product.samples);
        NF_TRY(nf_shape_product(left, &p.launch));
    }
}

void nf_gpu_describe_product(nf_queue *queue, const nf_product *product, nf_text *text)
{
    plan p;
    if (plan_product(queue, product, nf_gpu_planned_scratch(), &p) != NF_OK) {
        nf_text_append(text, "no kernel: %s", nf_last_error());
        return;
    }
    nf_text_append(text, "built-in, %s%s (%u blocks of %u)",
                   p.packed_bytes ? "weight packed, " : "", nf_kernels[p.launch.kernel].symbol,
                   p.launch.blocks, p.launch.threads);
}
