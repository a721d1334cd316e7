/* A backward pass and its walk, in the form that kernels read, and the instance that runs them. */
#include "gpu_common/backward/plan.h"

_Static_assert(sizeof(nf_back_launch) + (NF_BACK_TENSORS + 1) * sizeof(uint64_t) <= 1024 &&
                   sizeof(nf_merge_launch) <= sizeof(nf_back_launch),
               "OpenCL promises only 1024 bytes of kernel arguments");
_Static_assert((int)NF_BACK_STEPS == NF_BACKWARD_MAX_STEPS &&
                   NF_BACK_TENSORS == NF_BACK_OPERANDS + NF_BACKWARD_MAX_TENSORS &&
                   NF_MERGE_JOBS == 2 + NF_BACKWARD_MAX_TENSORS / 2,
               "a launch holds a whole pass");
_Static_assert(sizeof(nf_merge_job) == offsetof(nf_merge_job, padding) + sizeof(nf_u32) &&
                   sizeof(nf_merge_launch) == offsetof(nf_merge_launch, padding) + sizeof(nf_u32),
               "Mesa needs the padding spelled out");

static void bind_view(const nf_back_pass *back, const nf_view *view, int index,
                      nf_gpu_launch *launch)
{
    nf_back_tensor *tensor = &launch->backward.tensors[index];
    launch->buffers[index] = view->data;
    tensor->offset = nf_offset_of(back->device, view);
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        tensor->stride[axis] = view->stride[axis] * (int64_t)nf_dtype_size(view->dtype);
    tensor->stride[NF_R1] *= back->vector;
    const enum nf_access access =
        nf_access_of(back->device, &back->pass.forward, view, back->vector);
    launch->backward.forms[index] = (unsigned char)NF_FORM(access, view->dtype);
}

void nf_bind_gradient(const nf_back_pass *back, const nf_gradient_view *gradient, int tensor,
                      nf_gpu_launch *launch)
{
    bind_view(back, &gradient->view, tensor, launch);
    launch->backward.forms[tensor] |= gradient->accumulates ? NF_FORM_ACCUMULATES : 0;
}

void nf_bind_partials(const nf_gpu_device *device, const nf_partials *partials, nf_address scratch,
                      int tensor, nf_gpu_launch *launch)
{
    launch->buffers[tensor] = scratch.data;
    launch->backward.forms[tensor] = (unsigned char)partials->form;
    launch->backward.tensors[tensor] = partials->tensor;
    launch->backward.tensors[tensor].offset +=
        nf_offset_of(device, &(nf_view){.data = scratch.data, .offset = scratch.offset});
}

/* Records and sums: floats, with a place for each group. */
static void bind_groups(const nf_back_pass *back, const nf_view *groups, int index,
                        nf_gpu_launch *launch)
{
    const int64_t *stride = groups->stride;
    const nf_view view = {groups->data, groups->offset, NF_F32, {stride[0], stride[1], stride[2]}};
    if (view.data)
        bind_view(back, &view, index, launch);
}

static bool needs_input(enum nf_op op)
{
    return op != NF_OP_ADD && op != NF_OP_SUB && op != NF_OP_STORE && op != NF_OP_DIV_STD &&
           op != NF_OP_ROUND_F16 && op != NF_OP_ROUND_BF16 && op != NF_OP_FILL;
}

/* Operands take the first tensors after the fixed ones, in their order. */
static void bind_steps(const nf_back_pass *back, const nf_walk *walk, nf_gpu_launch *launch)
{
    const nf_pass *pass = &back->pass.forward;
    bool needed = false; /* the result of step i */
    for (int i = pass->step_count - 1; i >= 0; i--) {
        const nf_pass_step *from = &pass->steps[i];
        nf_back_step *step = &launch->backward.steps[i];
        needed = needed || (i < pass->steps_before && pass->statistic != NF_STAT_NONE);
        step->op = (unsigned char)(from->strict ? NF_OP_STRICT_CLAMP : (int)from->op);
        step->a = from->a;
        step->b = from->b;
        step->flags = (needed && from->op != NF_OP_STORE ? NF_STEP_COMPUTES : 0) |
                      (needs_input(from->op) ? NF_STEP_KEEPS : 0);
        needed = needed || needs_input(from->op);
        if (from->operand == NF_NO_OPERAND)
            continue;
        const nf_view *operand = &pass->operands[from->operand];
        step->operand = (unsigned char)(NF_BACK_OPERANDS + from->operand);
        step->flags |= walk->length > 1 && operand->stride[walk->axis] != 0 ? NF_STEP_STREAMS : 0;
        bind_view(back, operand, step->operand, launch);
    }
    launch->backward.step_count = (unsigned char)pass->step_count;
    launch->backward.steps_before = (unsigned char)pass->steps_before;
}

static void bind_shape(const nf_back_pass *back, const nf_walk *walk, nf_gpu_launch *launch)
{
    nf_back_launch *argument = &launch->backward;
    const int64_t strips = nf_ceil_div(nf_walk_positions(walk), walk->span);
    const int64_t slots = walk->parts * walk->height;
    const int64_t tile_step = walk->across ? walk->positions[walk->tile_axis] : slots;
    const int64_t kept = back->vector * (walk->across ? NF_BACK_VECTORS(back->vector) : 1);
    launch->kernel = walk->kernel;
    launch->blocks = (nf_u32)(strips * walk->parts);
    launch->threads = (nf_u32)walk->threads;
    launch->shared_bytes = (nf_u32)(walk->threads * kept * (int64_t)sizeof(float));

    argument->walk_axis = (unsigned char)walk->axis;
    argument->tile_axis = (unsigned char)walk->tile_axis;
    argument->lanes = nf_divisor_of(walk->lanes);
    argument->height = nf_divisor_of(walk->height);
    argument->strips = nf_divisor_of(strips);
    argument->span = (nf_u32)walk->span;
    argument->positions = (nf_u32)nf_walk_positions(walk);
    argument->k1 = nf_divisor_of(walk->positions[NF_K1]);
    argument->k2 = nf_divisor_of(walk->positions[NF_K2]);
    argument->team = nf_divisor_of(walk->team);
    argument->inner = nf_divisor_of(walk->positions[NF_R1]);
    argument->items = (nf_u32)nf_walk_items(walk);
    argument->reducers = walk->resident ? (nf_u32)walk->team : 1;
    argument->width = nf_divisor_of(nf_max(back->width, 1));
    argument->slots = (nf_u32)slots;
    argument->full = (nf_u32)(walk->length / slots);
    argument->rest = (nf_u32)(walk->length % slots);
    argument->tile_step = (nf_u32)tile_step;
    argument->tile_full = (nf_u32)(nf_vectors_along(back, walk->tile_axis) / tile_step);
    argument->tile_rest = (nf_u32)(nf_vectors_along(back, walk->tile_axis) % tile_step);
}

void nf_bind_walk(const nf_back_pass *back, const nf_walk *walk, unsigned work,
                  nf_gpu_launch *launch)
{
    const nf_pass *pass = &back->pass.forward;
    nf_back_launch *argument = &launch->backward;
    work |= (walk->across ? NF_WORK_ACROSS : 0) | (back->width ? NF_WORK_COLUMNS : 0);
    argument->work = (unsigned char)work;
    argument->statistic = (unsigned char)pass->statistic;
    argument->length = (float)(pass->size[NF_R0] * (back->width ? back->width : pass->size[NF_R1]));
    argument->eps = pass->eps;
    bind_shape(back, walk, launch);
    bind_view(back, &pass->x, NF_BACK_X, launch);
    bind_view(back, &pass->y, NF_BACK_DY, launch);
    bind_groups(back, &pass->records, NF_BACK_RECORDS, launch);
    bind_groups(back, &back->pass.sums, NF_BACK_SUMS, launch);
    bind_steps(back, walk, launch);
}

/* Instances ------------------------------------------------------------------------------------ */

/* Whether a tensor is absent, or is read or written in whole vectors of the code's dtype. */
static bool streams_as(nf_u32 code, unsigned form)
{
    return form == 0 ||
           (form & ~NF_FORM_ACCUMULATES) == NF_FORM(NF_ACCESS_VECTOR, NF_CODE_TYPE(code));
}

static bool serves(nf_u32 code, unsigned op)
{
    if (code == NF_HELD(MUL) || code == NF_HELD_SCALAR(MUL))
        return op == NF_OP_MUL || op == NF_OP_MUL_OFFSET;
    if (code == NF_PLAIN(RELU_OR_SILU))
        return op == NF_OP_RELU || op == NF_OP_SILU;
    return op == NF_CODE_OP(code);
}

/* By the rules of instances.h, and of the kernels' keeps_sum. */
static bool runs_step(const nf_kernel_info *instance, const nf_back_launch *argument, int index,
                      nf_u32 code)
{
    const nf_back_step *step = &argument->steps[index];
    const unsigned access = NF_CODE_ACCESS(code), operand = argument->forms[step->operand];
    const unsigned gradient = step->gradient ? argument->forms[step->gradient] : 0;
    if (code == 0 || !serves(code, step->op) || (access == NF_ACCESS_NONE) != !step->operand)
        return false;
    if (access == NF_ACCESS_NONE)
        return true;
    if (access == NF_ACCESS_VECTOR)
        return streams_as(code, operand) && streams_as(code, gradient) &&
               !(gradient && (instance->mode & NF_WORK_SUMS));
    const unsigned keeper = index < argument->steps_before ? NF_WORK_PASSES : NF_WORK_SUMS;
    const bool scalar = access == NF_ACCESS_UNIFORM;
    if ((step->flags & NF_STEP_STREAMS) || (scalar && NF_CODE_ACCESS(operand) != NF_ACCESS_SCALAR))
        return false;
    return !gradient ||
           ((gradient & NF_FORM_KEPT) && (instance->mode & (NF_WORK_ACROSS | keeper)) &&
            scalar == (NF_CODE_ACCESS(gradient) == NF_ACCESS_SCALAR));
}

static bool runs_steps(const nf_kernel_info *instance, const nf_back_launch *argument, int first,
                       int end, nf_u64 codes)
{
    for (int i = first; i < end; i++, codes >>= NF_CODE_BITS) {
        if (!runs_step(instance, argument, i, NF_CODE_AT(codes, 0)))
            return false;
    }
    return true;
}

/* The first code is the load. */
static int steps_before(const nf_kernel_info *instance)
{
    int count = 0;
    for (nf_u64 codes = instance->before >> NF_CODE_BITS; codes; codes >>= NF_CODE_BITS)
        count++;
    return count;
}

static bool runs_launch(const nf_kernel_info *instance, const nf_gpu_launch *launch)
{
    const nf_back_launch *argument = &launch->backward;
    const unsigned open = argument->work & NF_WORK_ACROSS ? ~(unsigned)NF_WORK_ACROSS
                                                          : NF_WORK_GIVEN_SUMS | NF_WORK_REVERSE;
    const nf_u32 load = NF_CODE_AT(instance->before, 0);
    return instance->before != 0 && instance->vector == nf_kernels[launch->kernel].vector &&
           instance->mode == (argument->work & ~open) &&
           instance->statistic == argument->statistic &&
           steps_before(instance) == argument->steps_before &&
           streams_as(load, argument->forms[NF_BACK_X]) &&
           streams_as(load, argument->forms[NF_BACK_DY]) &&
           (!(argument->work & NF_WORK_PASSES) || streams_as(load, argument->forms[NF_BACK_DX])) &&
           runs_steps(instance, argument, 0, argument->steps_before,
                      instance->before >> NF_CODE_BITS) &&
           runs_steps(instance, argument, argument->steps_before, argument->step_count,
                      instance->after);
}

nf_status nf_use_backward_instance(nf_gpu_device *device, nf_gpu_launch *launch)
{
    for (nf_kernel kernel = NF_KERNEL_back_merge; kernel < NF_KERNEL_COUNT; kernel++) {
        if (runs_launch(&nf_kernels[kernel], launch))
            return nf_use_instance(device, kernel, launch);
    }
    return NF_OK;
}
