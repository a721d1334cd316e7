/* A product's shape, factors and epilogue, in the form that kernels read. */
#include "core/tensor/tensor.h"
#include "gpu/products/plan.h"

_Static_assert(sizeof(nf_product_launch) + (NF_PRODUCT_BUFFERS + 1) * sizeof(uint64_t) <= 1024,
               "OpenCL promises only 1024 bytes of kernel arguments");
_Static_assert(NF_EPILOGUE_STEPS == NF_SMALL_PASS_STEPS + 1 &&
                   NF_EPILOGUE_TENSORS == NF_SMALL_PASS_OPERANDS + 1,
               "a launch holds a whole product");

/* Kernels add two sizes in 31 bits. */
#define SIZE_LIMIT (NF_GPU_INDEX_LIMIT / 2)

static int64_t offset_of(const nf_gpu_device *device, const void *data, int64_t offset)
{
    return offset + (device->has_pointers ? (int64_t)(uintptr_t)data : 0);
}

static nf_convolution_shape shape_of(const nf_product *product)
{
    if (product->kind != NF_PRODUCT_LINEAR)
        return product->convolution;
    return (nf_convolution_shape){.batch = product->linear.m,
                                  .groups = 1,
                                  .in_channels = product->linear.k,
                                  .out_channels = product->linear.n,
                                  .in_size = {1, 1},
                                  .out_size = {1, 1},
                                  .taps = {1, 1},
                                  .stride = {1, 1},
                                  .dilation = {1, 1}};
}

static nf_status check_size(const char *what, int64_t size)
{
    if (size > SIZE_LIMIT)
        return nf_fail(NF_ERROR_UNSUPPORTED, "a product on a GPU has at most 2^30 %s, not %lld",
                       what, (long long)size);
    return NF_OK;
}

static nf_status bind_axis(const nf_convolution_shape *shape, int i, nf_launch_axis *axis)
{
    /* These have no effect on a lone input or tap, and may then be of any size. */
    const int64_t padded = shape->out_size[i] + 2 * shape->padding[i];
    const int64_t stride = nf_smaller(shape->stride[i], padded);
    const int64_t dilation = shape->taps[i] > 1 ? shape->dilation[i] : 1;
    NF_TRY(check_size("outputs and padding along an axis", padded));
    const int64_t common = nf_common_divisor(stride, dilation);
    *axis = (nf_launch_axis){.inputs = (nf_u32)shape->in_size[i],
                             .outputs = (nf_u32)shape->out_size[i],
                             .taps = (nf_u32)shape->taps[i],
                             .padding = (nf_u32)shape->padding[i],
                             .dilation = (nf_u32)dilation,
                             .period = (nf_u32)(stride / common),
                             .retreat = (nf_u32)(dilation / common),
                             .stride = nf_divisor_of(stride),
                             .phases = nf_divisor_of(nf_smaller(stride, shape->out_size[i]))};
    return NF_OK;
}

/* The stride of an axis of size 1 may be anything. */
static int64_t bytes_along(int64_t size, int64_t stride, nf_dtype dtype)
{
    return size > 1 ? stride * (int64_t)nf_dtype_size(dtype) : 0;
}

static bool has_vectors(const nf_launch_factor *factor, int64_t in_channels)
{
    const int64_t bytes = (int64_t)nf_dtype_size((nf_dtype)factor->type);
    const int64_t starts =
        factor->offset | factor->row | factor->group | factor->along[0] | factor->along[1];
    return factor->depth == bytes && in_channels % NF_PIECE == 0 &&
           (starts & (NF_PIECE * bytes - 1)) == 0;
}

/* `depth_axis` is the factor's axis of input channels, 0 or 1. Its other one has `rows`. */
static nf_launch_factor bind_factor(const nf_gpu_device *device, const nf_convolution_shape *shape,
                                    const nf_factor *factor, int depth_axis, int64_t rows,
                                    const int64_t *plane)
{
    const int64_t *stride = factor->stride;
    const nf_dtype dtype = factor->dtype;
    nf_launch_factor bound = {
        .offset = offset_of(device, factor->data, factor->offset),
        .row = bytes_along(rows, stride[1 - depth_axis], dtype),
        .group = bytes_along(shape->groups, stride[depth_axis], dtype) * shape->in_channels,
        .depth = bytes_along(shape->in_channels, stride[depth_axis], dtype),
        .along = {bytes_along(plane[0], stride[2], dtype), bytes_along(plane[1], stride[3], dtype)},
        .type = (nf_u32)dtype};
    bound.vectors = has_vectors(&bound, shape->in_channels);
    return bound;
}

static nf_epilogue_tensor bind_view(const nf_gpu_device *device, const nf_product *product,
                                    const nf_view *view)
{
    static const int linear[NF_OUT_AXES] = {NF_R0, NF_R1, NF_K1, NF_K2};
    static const int convolution[NF_OUT_AXES] = {NF_K1, NF_K2, NF_R0, NF_R1};
    const int *axes = product->kind == NF_PRODUCT_LINEAR ? linear : convolution;
    nf_epilogue_tensor tensor = {.offset = offset_of(device, view->data, view->offset),
                                 .type = (nf_u32)view->dtype};
    for (int i = 0; i < NF_OUT_AXES; i++)
        tensor.stride[i] =
            bytes_along(product->epilogue.size[axes[i]], view->stride[axes[i]], view->dtype);
    return tensor;
}

static bool is_channels_last(const nf_epilogue_tensor *y)
{
    const int64_t channel = nf_magnitude(y->stride[NF_OUT_CHANNEL]);
    for (int i = 0; i < NF_OUT_AXES; i++) {
        if (y->stride[i] != 0 && nf_magnitude(y->stride[i]) < channel)
            return false;
    }
    return channel != 0;
}

static void bind_epilogue(const nf_gpu_device *device, const nf_product *product,
                          nf_gpu_launch *launch)
{
    const nf_pass *pass = &product->epilogue;
    nf_product_launch *argument = &launch->product;
    int tensors = 0;
    for (int i = 0; i <= pass->step_count; i++) {
        const bool last = i == pass->step_count;
        const nf_pass_step step = last ? (nf_pass_step){.op = NF_OP_STORE} : pass->steps[i];
        int access = NF_ACCESS_NONE;
        if (step.operand != NF_NO_OPERAND) {
            const nf_view *view = last ? &pass->y : &pass->operands[step.operand];
            access = NF_ACCESS_STRIDED;
            launch->buffers[tensors] = view->data;
            argument->tensors[tensors++] = bind_view(device, product, view);
        }
        argument->steps[argument->step_count++] = (nf_launch_step){
            .code = (unsigned short)NF_CODE((int)step.op, access, 0), .a = step.a, .b = step.b};
    }
    argument->channels_last = is_channels_last(&argument->tensors[tensors - 1]);
}

nf_status nf_bind_product(const nf_gpu_device *device, const nf_product *product,
                          nf_gpu_launch *launch)
{
    const nf_convolution_shape shape = shape_of(product);
    nf_product_launch *argument = &launch->product;
    NF_TRY(check_size("terms in a sum", shape.in_channels * shape.taps[0] * shape.taps[1]));
    NF_TRY(check_size("output channels", shape.groups * shape.out_channels));
    NF_TRY(bind_axis(&shape, 0, &argument->height));
    NF_TRY(bind_axis(&shape, 1, &argument->width));
    argument->in_channels = (nf_u32)shape.in_channels;
    argument->channels = (nf_u32)(shape.groups * shape.out_channels);
    argument->out_channels = nf_divisor_of(shape.out_channels);
    argument->groups = nf_divisor_of(shape.groups);

    argument->x = bind_factor(device, &shape, &product->x, 1, shape.batch, shape.in_size);
    argument->weight =
        bind_factor(device, &shape, &product->weight, product->kind == NF_PRODUCT_LINEAR,
                    shape.out_channels, shape.taps);
    launch->buffers[NF_BUFFER_X] = product->x.data;
    launch->buffers[NF_BUFFER_WEIGHT] = product->weight.data;
    bind_epilogue(device, product, launch);
    return NF_OK;
}

nf_pass nf_bind_packed_weight(const nf_gpu_device *device, const nf_product *product,
                              nf_address packed, nf_gpu_launch *launch)
{
    const nf_convolution_shape *shape = &product->convolution;
    nf_launch_factor *weight = &launch->product.weight;
    nf_i64 *const strides[NF_PASS_AXES] = {&weight->group, &weight->along[0], &weight->along[1],
                                           &weight->row, &weight->depth};
    nf_pass pass = {.size = {shape->groups, shape->taps[0], shape->taps[1], shape->out_channels,
                             shape->in_channels},
                    .x = {product->weight.data, product->weight.offset, product->weight.dtype, {0}},
                    .y = {packed.data, packed.offset, NF_F32, {0}}};
    int64_t values = 1;
    for (int axis = NF_R1; axis >= 0; axis--) {
        pass.x.stride[axis] = *strides[axis] / (int64_t)nf_dtype_size(pass.x.dtype);
        pass.y.stride[axis] = pass.size[axis] > 1 ? values : 0;
        *strides[axis] = bytes_along(pass.size[axis], values, NF_F32);
        values *= pass.size[axis];
    }
    weight->offset = offset_of(device, packed.data, packed.offset);
    weight->type = NF_TYPE_F32;
    weight->vectors = has_vectors(weight, shape->in_channels);
    launch->buffers[NF_BUFFER_WEIGHT] = packed.data;
    return pass;
}

void nf_skip_samples(nf_product_launch *argument, int64_t samples)
{
    argument->x.offset += samples * argument->x.row;
    for (int i = 0; i < NF_EPILOGUE_TENSORS; i++)
        argument->tensors[i].offset += samples * argument->tensors[i].stride[NF_OUT_SAMPLE];
}
