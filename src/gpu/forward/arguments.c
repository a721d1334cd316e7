/* A pass's steps and views, in the form that kernels read, and the key of those kernels. */
#include "gpu/forward/plan.h"

_Static_assert(NF_LAUNCH_STEPS == NF_PASS_MAX_STEPS + 2 &&
                   NF_LAUNCH_TENSORS == NF_PASS_MAX_OPERANDS + 2,
               "a launch holds a whole pass");
_Static_assert((int)NF_TYPE_F32 == NF_F32 && (int)NF_TYPE_F16 == NF_F16 &&
                   (int)NF_TYPE_BF16 == NF_BF16 && (int)NF_TYPE_I32 == NF_I32 &&
                   (int)NF_TYPE_I64 == NF_I64 && (int)NF_TYPE_BOOL == NF_BOOL &&
                   (int)NF_TYPE_I8 == NF_I8 && (int)NF_TYPE_F8_E4M3 == NF_F8_E4M3 &&
                   (int)NF_TYPE_F8_E5M2 == NF_F8_E5M2 && (int)NF_TYPE_POSITION == NF_POSITION &&
                   (int)NF_TYPE_RANDOM == NF_RANDOM,
               "kernels number dtypes as the host does");
_Static_assert((int)NF_AT_K2 == NF_K2 && (int)NF_AT_R1 == NF_R1, "and axes");
_Static_assert(NF_CODE(NF_OP_STRICT_CLAMP, 7, 15) < 1 << NF_CODE_BITS,
               "a step's code has room for every op");
_Static_assert((int)NF_LAUNCH_STEPS <= NF_KEY_CODES, "and a key for every step");

enum { WIDEST_ACCESS = 16 }; /* bytes */

enum nf_access nf_access_of(const nf_gpu_device *device, const nf_pass *pass, const nf_view *view,
                            int vector)
{
    if (vector == 1)
        return NF_ACCESS_VECTOR;
    if (view->dtype == NF_POSITION && view->stride[NF_R1] != 0)
        return NF_ACCESS_VECTOR;
    if (view->stride[NF_R1] != 1)
        return view->stride[NF_R1] == 0 ? NF_ACCESS_SCALAR : NF_ACCESS_STRIDED;
    const int64_t bytes = nf_element_bytes(view->dtype);
    int64_t starts = nf_offset_of(device, view);
    for (int axis = 0; axis < NF_R1; axis++)
        starts |= pass->size[axis] > 1 ? view->stride[axis] * bytes : 0;
    return starts & (nf_smaller(vector * bytes, WIDEST_ACCESS) - 1) ? NF_ACCESS_STRIDED
                                                                    : NF_ACCESS_VECTOR;
}

typedef struct binder {
    const nf_gpu_device *device;
    const nf_pass *pass;
    nf_gpu_launch *launch;
    int tensors;
    bool per_group; /* the steps now being bound follow a reduction */
} binder;

/* Adds the tensor of the next step, and returns how tiles lie in it. */
static enum nf_access bind_tensor(binder *b, nf_view view)
{
    const nf_kernel_info *kernel = &nf_kernels[b->launch->kernel];
    nf_launch *argument = &b->launch->argument;
    const bool has_packets =
        (argument->flags & NF_FLAG_RUNS) && nf_lies_in_packets(b->device, b->pass, &view, NF_R0);
    const int64_t group_stride = view.stride[NF_K2];
    if (kernel->body == NF_BODY_columns && (!b->per_group || b->pass->size[NF_R1] == 1)) {
        /* To the columns kernel, K2 and R1 are one run along R1. An interpreter takes a reduction's
         * results by group. */
        if (b->pass->size[NF_R1] == 1)
            view.stride[NF_R1] = view.stride[NF_K2];
        view.stride[NF_K2] = 0;
    }
    b->launch->buffers[b->tensors] = view.data;
    nf_launch_tensor *tensor = &argument->tensors[b->tensors++];
    const int64_t bytes = nf_element_bytes(view.dtype);
    tensor->offset = nf_offset_of(b->device, &view);
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        tensor->stride[axis] = view.stride[axis] * bytes;
    tensor->stride[NF_R1] *= kernel->vector;
    if (b->per_group)
        tensor->stride[NF_K2] = group_stride * bytes;
    if (argument->step_axes != 0)
        tensor->delta = tensor->stride[__builtin_ctz(argument->step_axes)] * argument->step;

    if (kernel->vector == 1 && !nf_are_singles_near(view.dtype, tensor->delta))
        return NF_ACCESS_STRIDED;
    if (has_packets)
        return NF_ACCESS_PACKETS;
    if ((argument->flags & NF_FLAG_JOINED) && view.stride[NF_K0] != 0)
        return view.stride[NF_R1] == 0 ? NF_ACCESS_STRADDLED : NF_ACCESS_STRIDED;
    const enum nf_access access = nf_access_of(b->device, b->pass, &view, kernel->vector);
    if (tensor->delta != 0 || access == NF_ACCESS_STRIDED)
        return access;
    return access == NF_ACCESS_VECTOR ? NF_ACCESS_REPEATED : NF_ACCESS_UNIFORM;
}

static int handler_of(nf_u32 code)
{
#define NF_ENTRY(op, access, type) [NF_WITH(op, access, type)] = NF_HANDLER(op, access, type),
    static const unsigned char handlers[1 << NF_CODE_BITS] = {NF_HANDLERS(NF_ENTRY)};
    return handlers[code] || NF_IS_RARE(code) ? handlers[code]
                                              : handlers[code - NF_CODE_TYPE(code)];
}

static void bind_step(binder *b, int op, const nf_view *view, float first, float second)
{
    nf_launch *argument = &b->launch->argument;
    nf_launch_step *step = &argument->steps[argument->step_count++];
    *step = (nf_launch_step){
        .code = (unsigned short)NF_CODE(op, NF_ACCESS_NONE, 0), .a = first, .b = second};
    if (view != NULL) {
        step->tensor = (unsigned char)b->tensors;
        step->code = (unsigned short)NF_CODE(op, (int)bind_tensor(b, *view), (int)view->dtype);
    }
    /* Only compiled kernels move packets. */
    const nf_u32 code =
        NF_CODE_ACCESS(step->code) == NF_ACCESS_PACKETS && (argument->flags & NF_FLAG_RUNS)
            ? NF_CODE(op, NF_ACCESS_VECTOR, NF_CODE_TYPE(step->code))
            : step->code;
    const int exact = handler_of(code);
    step->handler = (unsigned char)(exact ? exact : handler_of(nf_widened(code)));
    if (view != NULL && op == NF_OP_STORE && (argument->flags & NF_FLAG_STAGED) &&
        nf_can_stage_store(b->pass, view))
        step->code |= NF_CODE_STAGED;
}

/* A step without a tensor, which has a number in its code. */
static void bind_numbered_step(binder *b, const nf_pass_step *step)
{
    nf_launch *argument = &b->launch->argument;
    const int code = step->slot ? NF_CODE((int)step->op, NF_ACCESS_SLOT, step->slot - 1)
                                : NF_CODE(NF_OP_STATISTIC, NF_ACCESS_NONE, step->statistic);
    if (!step->slot)
        argument->ends[argument->inner_count++] = argument->step_count;
    argument->steps[argument->step_count++] =
        (nf_launch_step){.code = (unsigned short)code, .a = step->a};
}

static void bind_steps(binder *b, int first, int end)
{
    for (int i = first; i < end; i++) {
        const nf_pass_step *step = &b->pass->steps[i];
        const nf_view *view =
            step->operand == NF_NO_OPERAND ? NULL : &b->pass->operands[step->operand];
        if (step->slot || step->op == NF_OP_STATISTIC)
            bind_numbered_step(b, step);
        else
            bind_step(b, (int)step->op, view, step->a, nf_second_scalar(step));
        nf_launch_step *bound = &b->launch->argument.steps[b->launch->argument.step_count - 1];
        if (nf_has_ragged_rows(step, nf_kernels[b->launch->kernel].vector))
            bound->code = (unsigned short)NF_CODE(NF_OP_ARGUMENT, NF_ACCESS_STRIDED,
                                                  NF_CODE_TYPE(bound->code));
    }
}

static void bind_group_outputs(const binder *b, const nf_view *records)
{
    nf_launch *argument = &b->launch->argument;
    if (records->data != NULL) {
        b->launch->buffers[NF_BUFFER_RECORDS] = records->data;
        argument->of.groups.records_offset = nf_offset_of(b->device, records);
        for (int axis = 0; axis <= NF_K2; axis++)
            argument->of.groups.records_stride[axis] =
                records->stride[axis] * (int64_t)sizeof(float);
        argument->flags |= NF_FLAG_SAVES;
    }
    if (b->pass->running_mean.data == NULL)
        return;
    argument->flags |= NF_FLAG_RUNNING;
    argument->momentum = b->pass->momentum;
    for (int i = 0; i < 2; i++) {
        const nf_view *view = i == 0 ? &b->pass->running_mean : &b->pass->running_var;
        b->launch->buffers[NF_BUFFER_RUNNING + i] = view->data;
        argument->of.groups.running_offset[i] = nf_offset_of(b->device, view);
        argument->of.groups.running_stride[i] = view->stride[NF_K2] * nf_element_bytes(view->dtype);
        argument->running_types |= (unsigned char)(view->dtype << 2 * i);
    }
}

void nf_bind_pass(const nf_gpu_device *device, const nf_pass *pass, const nf_view *records,
                  nf_gpu_launch *launch)
{
    binder b = {device, pass, launch, 0, false};
    nf_launch *argument = &launch->argument;
    argument->statistic = pass->statistic;
    argument->length = (float)nf_pass_group_length(pass);
    argument->eps = pass->eps;
    argument->flags |= nf_pass_applies(pass) ? NF_FLAG_APPLIES : 0;
    if (pass->records.data && (pass->statistic == NF_STAT_MAX || pass->statistic == NF_STAT_MIN))
        argument->flags |= NF_FLAG_COUNTS_TIES;

    bind_step(&b, NF_OP_LOAD, &pass->x, 0.0f, 0.0f);
    bind_steps(&b, 0, pass->steps_before);
    argument->steps_before = argument->ends[argument->inner_count] = argument->step_count;
    if (pass->y.data != NULL) {
        b.per_group = nf_pass_reduces(pass);
        bind_steps(&b, pass->steps_before, pass->step_count);
        bind_step(&b, NF_OP_WRITE, &pass->y, 0.0f, 0.0f);
    }
    bind_group_outputs(&b, records);
}

/* Whether each group, or in columns each row, has values of its own in the operand. Rows read what
 * comes before their statistic together with x, and need to prefetch only the rest. */
static bool streams(const nf_gpu_launch *launch, nf_u32 index)
{
    const nf_launch *argument = &launch->argument;
    const int64_t *stride = argument->tensors[argument->steps[index].tensor].stride;
    if (nf_kernels[launch->kernel].body == NF_BODY_columns)
        return stride[NF_R1] != 0;
    return nf_kernels[launch->kernel].body != NF_BODY_windows && index >= argument->steps_before &&
           stride[NF_K2] != 0 && stride[NF_R1] != 0;
}

/* Leaves out what a kernel gains little from knowing, so that more launches share it: the dtype of
 * an operand that is read once for many values, and whether x or a target repeats. */
static nf_u32 code_in_key(const nf_gpu_launch *launch, nf_u32 index)
{
    const nf_kernel_info *kernel = &nf_kernels[launch->kernel];
    const nf_u32 code = launch->argument.steps[index].code, access = NF_CODE_ACCESS(code);
    const int op = NF_CODE_OP(code);
    if (op == NF_OP_ARGUMENT && index < launch->argument.steps_before)
        return code;
    if (index == 0 || op == NF_OP_STORE || op == NF_OP_WRITE || op == NF_OP_ARGUMENT ||
        op == NF_OP_LOOKUP || NF_IS_GENERATED(code) ||
        (NF_IS_RARE(code) && access != NF_ACCESS_VECTOR))
        return nf_widened(code);
    if (access == NF_ACCESS_UNIFORM ||
        (access == NF_ACCESS_REPEATED && (kernel->vector == 1 || kernel->body == NF_BODY_columns)))
        return code - NF_CODE_TYPE(code);
    if ((launch->argument.flags & NF_FLAG_JOINED) &&
        (access == NF_ACCESS_STRIDED || access == NF_ACCESS_STRADDLED) &&
        launch->argument.tensors[launch->argument.steps[index].tensor].delta == 0)
        return code | NF_CODE_REPEATS;
    return code | (access == NF_ACCESS_VECTOR && streams(launch, index) ? NF_CODE_STREAMS : 0);
}

/* Whether a compiled kernel has a reduction's results in tiles, and writes nothing else. Elsewhere
 * the steps after it stay interpreted. */
static bool has_tail(const nf_gpu_launch *launch)
{
    const nf_launch *argument = &launch->argument;
    return NF_STAT_REDUCES(argument->statistic) &&
           !(argument->flags & (NF_FLAG_APPLIES | NF_FLAG_SAVES)) &&
           argument->step_count > argument->steps_before && argument->mode != NF_MODE_PARTIAL &&
           (nf_kernels[launch->kernel].body != NF_BODY_columns ||
            argument->shape.columns.group_width == 1);
}

void nf_forward_key(const nf_gpu_launch *launch, nf_key *key)
{
    const nf_launch *argument = &launch->argument;
    const bool applies = (argument->flags & NF_FLAG_APPLIES) && argument->mode != NF_MODE_PARTIAL;
    key->body = (unsigned char)nf_kernels[launch->kernel].body;
    key->vector = (unsigned char)nf_kernels[launch->kernel].vector;
    key->mode = (unsigned char)(argument->mode | (has_tail(launch) ? NF_MODE_WITH_TAIL : 0));
    key->statistic = (unsigned char)argument->statistic;
    key->steps_before = argument->steps_before;
    key->traits = launch->traits;
    key->count = applies || has_tail(launch) ? argument->step_count : argument->steps_before;
    for (nf_u32 i = 0; i < key->count; i++)
        key->codes[i] = code_in_key(launch, i);
}
