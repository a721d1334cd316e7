/* A backward pass and its walk, in the form that kernels read. */
#include "gpu/backward/plan.h"

_Static_assert((int)NF_BACK_STEPS == NF_PASS_MAX_STEPS &&
                   NF_BACK_TENSORS == NF_BACK_OPERANDS + 2 * NF_PASS_MAX_OPERANDS &&
                   (int)NF_BACK_TENSORS <= NF_BACK_FORMATS &&
                   NF_MERGE_JOBS == NF_KEPT_GRADIENTS + NF_PASS_MAX_OPERANDS &&
                   NF_BACK_FIRST_STEP + NF_BACK_STEPS <= NF_KEY_CODES,
               "a launch and a key hold a whole pass");
_Static_assert(sizeof(nf_merge_job) == offsetof(nf_merge_job, padding) + sizeof(nf_u32),
               "Mesa needs the padding spelled out");

static void set_format(int index, unsigned format, nf_gpu_launch *launch)
{
    nf_back_launch *argument = &launch->backward;
    const int64_t delta =
        argument->tensors[index].stride[argument->tile_axis] * argument->tile_step;
    if (nf_kernels[launch->kernel].vector == 1 && NF_CODE_ACCESS(format) == NF_ACCESS_VECTOR &&
        !(format & NF_FORMAT_KEPT) && !nf_are_singles_near(NF_CODE_TYPE(format), delta))
        format ^= NF_FORMAT(NF_ACCESS_VECTOR ^ NF_ACCESS_STRIDED, 0);
    argument->formats[index] = (unsigned short)format;
}

static unsigned sharing_of(const nf_pass *pass, const nf_view *view)
{
    enum { MOST_CACHED_BYTES = 256 << 10 };
    if (!nf_summed_axes(pass, view))
        return 0;
    int64_t bytes = nf_element_bytes(view->dtype);
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        bytes *= view->stride[axis] ? pass->size[axis] : 1;
    return NF_FORMAT_SHARED | (bytes <= MOST_CACHED_BYTES ? NF_FORMAT_CACHED : 0);
}

static unsigned format_of(const nf_back_pass *back, const nf_view *view, bool jumps)
{
    const nf_pass *pass = &back->pass.forward;
    const bool is_whole = nf_is_floating(view->dtype) && view->stride[NF_R1] != 0;
    const enum nf_access access = !jumps     ? nf_access_of(back->device, pass, view, back->vector)
                                  : is_whole ? NF_ACCESS_STRIDED
                                             : NF_ACCESS_STRADDLED;
    return NF_FORMAT(access, view->dtype) | (jumps ? NF_FORMAT_JUMPS : 0) | sharing_of(pass, view);
}

static void bind_view(const nf_back_pass *back, const nf_view *view, int index,
                      nf_gpu_launch *launch)
{
    nf_back_tensor *tensor = &launch->backward.tensors[index];
    launch->buffers[index] = view->data;
    tensor->offset = nf_offset_of(back->device, view);
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        tensor->stride[axis] = view->stride[axis] * nf_element_bytes(view->dtype);
    tensor->stride[NF_R1] *= back->vector;
    const bool is_of_groups = index == NF_BACK_RECORDS || index == NF_BACK_SUMS;
    set_format(index, format_of(back, view, back->width && !is_of_groups && view->stride[NF_K2]),
               launch);
}

void nf_bind_gradient(const nf_back_pass *back, const nf_gradient_view *gradient, int tensor,
                      nf_gpu_launch *launch)
{
    bind_view(back, &gradient->view, tensor, launch);
    launch->backward.formats[tensor] |= gradient->accumulates ? NF_FORMAT_ACCUMULATES : 0;
}

void nf_bind_partials(const nf_gpu_device *device, const nf_partials *partials, nf_address scratch,
                      int tensor, nf_gpu_launch *launch)
{
    launch->buffers[tensor] = scratch.data;
    launch->backward.tensors[tensor] = partials->tensor;
    set_format(tensor, partials->format, launch);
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
           op != NF_OP_ROUND_F16 && op != NF_OP_ROUND_BF16 && op != NF_OP_FILL &&
           op != NF_OP_LOAD && op != NF_OP_KEEP && op != NF_OP_STATISTIC && op != NF_OP_ARGUMENT &&
           !(op >= NF_OP_FILL_WHERE && op <= NF_OP_MISS);
}

int nf_live_tiles(const nf_pass *pass)
{
    /* An operand with one value for each vector of a row takes far less than a tile. */
    const bool has_vectors = pass->geometry == NF_GEOMETRY_ROWS &&
                             pass->statistic != NF_STAT_NONE &&
                             nf_vector_length(pass, pass->size[NF_R1]) > 1;
    int tiles = (pass->statistic != NF_STAT_NONE) + pass->inner_count;
    for (const nf_pass_step *step = pass->steps; step < pass->steps + pass->step_count; step++) {
        const bool has_tensor = step->operand != NF_NO_OPERAND && step->op != NF_OP_ARGUMENT;
        const bool scales = step->op == NF_OP_MUL || step->op == NF_OP_DIV;
        const bool is_narrow =
            has_tensor && has_vectors && pass->operands[step->operand].stride[NF_R1] == 0;
        tiles += (has_tensor && !is_narrow) +
                 (needs_input(step->op) && (has_tensor || step->slot || !scales));
        /* Random bits take as many registers to make as to hold. */
        tiles += has_tensor && pass->operands[step->operand].dtype == NF_RANDOM;
    }
    return tiles;
}

bool nf_is_long(const nf_backward_pass *pass)
{
    const nf_pass *forward = &pass->forward;
    int inputs = 0, gradients = 0;
    for (int i = 0; i < forward->step_count; i++)
        inputs += needs_input(forward->steps[i].op);
    for (int i = 0; i < forward->operand_count; i++)
        gradients += pass->gradients[i].view.data != NULL;
    return inputs > NF_SHORT_INPUTS || gradients > NF_SHORT_GRADIENTS ||
           forward->slot_count > NF_SHORT_SLOTS || forward->inner_count >= NF_SHORT_STATISTICS;
}

/* Operands take the first tensors after the fixed ones, in their order. */
static void bind_steps(const nf_back_pass *back, const nf_walk *walk, nf_gpu_launch *launch)
{
    const nf_pass *pass = &back->pass.forward;
    nf_back_launch *argument = &launch->backward;
    int inner = pass->inner_count;
    bool needed = false; /* the result of step i */
    for (int i = pass->step_count - 1; i >= 0; i--) {
        const nf_pass_step *from = &pass->steps[i];
        nf_back_step *step = &launch->backward.steps[i];
        needed = needed || (i < pass->steps_before && pass->statistic != NF_STAT_NONE);
        step->op = (unsigned char)(from->strict ? NF_OP_STRICT_CLAMP : (int)from->op);
        step->a = from->a;
        step->b = nf_second_scalar(from);
        step->flags = (needed && from->op != NF_OP_STORE ? NF_STEP_COMPUTES : 0) |
                      (needs_input(from->op) ? NF_STEP_KEEPS : 0);
        needed = needed || needs_input(from->op) || from->op == NF_OP_KEEP;
        step->flags |= from->slot ? NF_STEP_SLOT : 0;
        step->operand = from->slot ? (unsigned char)(from->slot - 1) : from->statistic;
        if (from->op == NF_OP_STATISTIC)
            argument->ends[--inner] = (unsigned char)i;
        if (from->operand == NF_NO_OPERAND)
            continue;
        const nf_view *operand = &pass->operands[from->operand];
        step->operand = (unsigned char)(NF_BACK_OPERANDS + from->operand);
        step->flags |= walk->length > 1 && operand->stride[walk->axis] != 0 &&
                               from->op != NF_OP_ARGUMENT && !nf_is_generated(operand->dtype)
                           ? NF_STEP_STREAMS
                           : 0;
        bind_view(back, operand, step->operand, launch);
        if (nf_has_ragged_rows(from, back->vector))
            argument->formats[step->operand] =
                (unsigned short)NF_FORMAT(NF_ACCESS_STRIDED, operand->dtype);
    }
    argument->step_count = (unsigned char)pass->step_count;
    argument->steps_before = argument->ends[pass->inner_count] = (unsigned char)pass->steps_before;
    argument->inner_count = (unsigned char)pass->inner_count;
    argument->first_gradient = (unsigned char)(NF_BACK_OPERANDS + pass->operand_count);
}

static void bind_shape(const nf_back_pass *back, const nf_walk *walk, nf_gpu_launch *launch)
{
    nf_back_launch *argument = &launch->backward;
    const int64_t strips = nf_ceil_div(nf_walk_positions(walk), walk->span);
    const int64_t seats = walk->parts * walk->height;
    const int64_t tile_step = walk->across ? walk->positions[walk->tile_axis] : seats;
    const int64_t kept = back->vector * (walk->across ? NF_BACK_VECTORS(back->vector) : 1);
    launch->kernel = walk->kernel;
    launch->blocks = (nf_u32)(strips * walk->parts);
    launch->threads = (nf_u32)walk->threads;
    launch->cluster = (nf_u32)walk->cluster;
    launch->shared_bytes = (nf_u32)(walk->threads * kept * (int64_t)sizeof(float));

    argument->walk_axis = (unsigned char)walk->axis;
    argument->tile_axis = (unsigned char)walk->tile_axis;
    argument->depth = (unsigned char)walk->depth;
    argument->spacing = (unsigned char)walk->spacing;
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
    argument->reducers = walk->resident ? (nf_u32)(walk->team / nf_larger(walk->cluster, 1)) : 1;
    argument->width = nf_divisor_of(nf_larger(back->width, 1));
    argument->seats = (nf_u32)seats;
    argument->full = (nf_u32)(walk->length / seats);
    argument->rest = (nf_u32)(walk->length % seats);
    argument->tile_step = (nf_u32)tile_step;
    argument->tile_full = (nf_u32)(nf_vectors_along(back, walk->tile_axis) / tile_step);
    argument->tile_rest = (nf_u32)(nf_vectors_along(back, walk->tile_axis) % tile_step);

    launch->traits = nf_unit_traits(walk->positions, NF_R1) |
                     (2 * walk->depth <= NF_BACK_VECTORS(back->vector) ? NF_TRAIT_HALF_TILES : 0) |
                     (walk->spacing ? NF_TRAIT_INTERLEAVED : 0) |
                     (walk->cluster ? NF_TRAIT_CLUSTERED : 0);
    if (walk->across && walk->team == nf_walk_items(walk))
        launch->traits |= nf_depth_trait(back->vector, (nf_u32)walk->depth, argument->tile_full,
                                         argument->tile_full + (argument->tile_rest > 0));
}

void nf_bind_walk(const nf_back_pass *back, const nf_walk *walk, unsigned work,
                  nf_gpu_launch *launch)
{
    const nf_pass *pass = &back->pass.forward;
    nf_back_launch *argument = &launch->backward;
    work |= (walk->across ? NF_WORK_ACROSS : 0) |
            (back->width && pass->statistic != NF_STAT_NONE ? NF_WORK_COLUMNS : 0);
    argument->work = (unsigned char)work;
    argument->statistic = (unsigned char)pass->statistic;
    argument->length = (float)(pass->size[NF_R0] * (back->width ? back->width : pass->size[NF_R1]));
    argument->eps = pass->eps;
    bind_shape(back, walk, launch);
    launch->traits |= walk->is_staged && (work & NF_WORK_PASSES) ? NF_TRAIT_STAGED : 0;
    bind_view(back, &pass->x, NF_BACK_X, launch);
    bind_view(back, &pass->y, NF_BACK_DY, launch);
    bind_groups(back, &pass->records, NF_BACK_RECORDS, launch);
    bind_groups(back, &back->pass.sums, NF_BACK_SUMS, launch);
    bind_steps(back, walk, launch);
}
