/* The key of a walk's launch, and the shared memory that its kernel takes. */
#include "gpu/backward/plan.h"

#include <string.h>

/* Registers for held operands and kept sums together. More would spill. */
enum { HELD_VALUES = 48 };

enum {
    RING_WARP = 32,
    RING_GRAIN = 32, /* bytes, in which the trait counts */
    /* More would leave too little of L1 for the operands that are not in a ring. */
    MAX_RING_TILE_BYTES = 128,
    RESERVED_SHARED_BYTES = 1024 /* by the driver, for each block */
};

static nf_u32 code_of_format(int op, unsigned format)
{
    return NF_CODE(op, NF_CODE_ACCESS(format), NF_CODE_TYPE(format));
}

/* Of a tensor that is read on each trip. */
static nf_u32 code_of_tensor(const nf_back_launch *argument, const nf_key *key, int op, int tensor)
{
    const unsigned format = argument->formats[tensor];
    const bool is_even = argument->tensors[tensor].stride[argument->tile_axis] == 0 &&
                         !NF_IS_RARE(format) &&
                         (key->vector == 1 || NF_CODE_ACCESS(format) == NF_ACCESS_SCALAR);
    return code_of_format(op, format) | (is_even ? NF_CODE_EVEN : 0);
}

/* The registers that it takes to hold an operand of this format, or to keep such a sum. */
static int values_of_format(const nf_key *key, unsigned format)
{
    const int vectors = key->mode & NF_WORK_ACROSS ? NF_TILE_VALUES(key->traits) / key->vector : 1;
    return vectors * (NF_CODE_ACCESS(format) == NF_ACCESS_SCALAR ? 1 : key->vector);
}

/* Whether the operand is the same tensor as the latest that streams. */
static bool streams_again(const nf_gpu_launch *launch, const nf_key *key, int index)
{
    const nf_back_launch *argument = &launch->backward;
    int earlier = index - 1;
    while (earlier >= 0 && !(key->codes[NF_BACK_FIRST_STEP + earlier] & NF_CODE_STREAMS))
        earlier--;
    if (earlier < 0)
        return false;
    const int a = argument->steps[earlier].operand, b = argument->steps[index].operand;
    return launch->buffers[a] == launch->buffers[b] &&
           argument->formats[a] == argument->formats[b] && !NF_IS_RARE(argument->formats[a]) &&
           memcmp(&argument->tensors[a], &argument->tensors[b], sizeof *argument->tensors) == 0;
}

/* A step's code without its gradient. Holding its operand takes from `room`. */
static nf_u32 code_of_step(const nf_gpu_launch *launch, const nf_key *key, nf_sources needed,
                           int index, int *room)
{
    const nf_back_launch *argument = &launch->backward;
    const nf_back_step *step = &argument->steps[index];
    const unsigned format = argument->formats[step->operand];
    if (step->flags & NF_STEP_SLOT)
        return NF_CODE(step->op, NF_ACCESS_SLOT, step->operand);
    if (step->op == NF_OP_STATISTIC)
        return NF_CODE(NF_OP_STATISTIC, NF_ACCESS_NONE, step->operand);
    if (step->op == NF_OP_ARGUMENT)
        return code_of_format(step->op, format);
    if (!(needed & nf_source_of(step)))
        return code_of_format(step->op, 0);
    if ((step->flags & NF_STEP_STREAMS) && streams_again(launch, key, index))
        return code_of_format(step->op, 0) | NF_CODE_STREAMS;
    if (NF_IS_RARE(format) && !NF_IS_GENERATED(format) && !(step->flags & NF_STEP_STREAMS) &&
        NF_CODE_ACCESS(format) == NF_ACCESS_SCALAR)
        return NF_CODE(step->op, NF_ACCESS_UNIFORM, NF_CODE_TYPE(format));
    if ((step->flags & NF_STEP_STREAMS) || NF_IS_RARE(format))
        return code_of_tensor(argument, key, step->op, step->operand) | NF_CODE_STREAMS;
    if (values_of_format(key, format) > *room)
        return code_of_format(step->op, format);
    *room -= values_of_format(key, format);
    const bool is_scalar = NF_CODE_ACCESS(format) == NF_ACCESS_SCALAR;
    return NF_CODE(step->op, is_scalar ? NF_ACCESS_UNIFORM : NF_ACCESS_REPEATED, NF_TYPE_ANY);
}

/* Whether a gradient accumulates, and how a block folds a kept one, are left to the launch. */
static unsigned gradient_in_key(const nf_back_launch *argument, int index)
{
    const int tensor = argument->steps[index].gradient;
    const unsigned format = tensor ? argument->formats[tensor] : 0;
    return format & NF_FORMAT_KEPT ? NF_FORMAT_KEPT | NF_FORMAT(NF_CODE_ACCESS(format), NF_TYPE_ANY)
                                   : (format & NF_FORMAT_ALONG_RUN) |
                                         NF_FORMAT(NF_CODE_ACCESS(format), NF_CODE_TYPE(format));
}

static bool is_aligned(const nf_back_tensor *tensor, int64_t bytes)
{
    const int64_t *stride = tensor->stride;
    return ((tensor->offset | stride[NF_K0] | stride[NF_K1] | stride[NF_K2]) & (bytes - 1)) == 0;
}

static bool has_aligned_records(const nf_gpu_device *device, const nf_back_launch *argument)
{
    const bool reads_sums = !(argument->work & NF_WORK_SUMS) && argument->formats[NF_BACK_SUMS];
    return device->warp && argument->formats[NF_BACK_RECORDS] &&
           is_aligned(&argument->tensors[NF_BACK_RECORDS], sizeof(nf_stats)) &&
           (!reads_sums || is_aligned(&argument->tensors[NF_BACK_SUMS], sizeof(nf_gradient_sums)));
}

static int64_t rings_start(const nf_key *key, int64_t threads)
{
    bool rotates = NF_STAT_ROTATES(key->statistic);
    for (int i = NF_BACK_FIRST_STEP; i < key->count; i++)
        rotates |= NF_CODE_OP(key->codes[i]) == NF_OP_STATISTIC &&
                   NF_STAT_ROTATES(NF_CODE_NUMBER(key->codes[i]));
    return NF_RINGS_START(threads, rotates);
}

/* The bytes of the tiles that a place of a ring can take without crowding out a block. */
static int64_t ring_tile_bytes(const nf_gpu_device *device, const nf_key *key, int64_t threads)
{
    const int64_t block =
        nf_smaller(device->ring_block_bytes,
                   device->ring_unit_bytes / (NF_BACK_OCCUPANCY / threads) - RESERVED_SHARED_BYTES);
    const int64_t room = (block - rings_start(key, threads)) / (threads * NF_RING_PLACES) -
                         NF_RECORD_BYTES_IN_RING(key->mode, key->traits);
    int64_t bytes = 0;
    for (int i = 0; key->vector > 1 && i < key->count; i++) {
        const int64_t end = bytes + NF_BYTES_IN_RING(i, key->codes[i], key->traits);
        if (nf_round_up(end, RING_GRAIN) > nf_smaller(room, MAX_RING_TILE_BYTES))
            break;
        bytes = end;
    }
    return nf_round_up(bytes, RING_GRAIN);
}

static void mark_shared_tiles(const nf_back_launch *argument, nf_key *key)
{
    for (int i = NF_BACK_DY; NF_RING_TILE_BYTES(key->traits) > 0 && i < key->count; i++) {
        const int tensor =
            i < NF_BACK_FIRST_STEP ? i : argument->steps[i - NF_BACK_FIRST_STEP].operand;
        if (NF_BYTES_IN_RING(i, key->codes[i], key->traits) &&
            (argument->formats[tensor] & NF_FORMAT_SHARED))
            key->codes[i] |= NF_CODE_SHARED;
    }
}

void nf_make_room_in_shared(nf_gpu_launch *launch)
{
    const nf_key *key = launch->keyed ? &launch->keyed->key : NULL;
    if (key != NULL && (key->traits & NF_TRAIT_STAGED))
        launch->shared_bytes = (nf_u32)nf_larger(launch->shared_bytes,
                                                 NF_RINGS_START(launch->threads, false) +
                                                     launch->threads / RING_WARP * NF_STAGE_BYTES);
    if (key == NULL || NF_RING_TILE_BYTES(key->traits) == 0)
        return;
    const int64_t place =
        NF_RING_TILE_BYTES(key->traits) + NF_RECORD_BYTES_IN_RING(key->mode, key->traits);
    const int64_t end = rings_start(key, launch->threads) +
                        nf_round_up(launch->threads, RING_WARP) * NF_RING_PLACES * place;
    launch->shared_bytes = (nf_u32)nf_larger(launch->shared_bytes, end);
}

void nf_backward_key(const nf_gpu_device *device, const nf_gpu_launch *launch, nf_key *key)
{
    const nf_back_launch *argument = &launch->backward;
    key->body = NF_BODY_backward;
    key->vector = (unsigned char)nf_kernels[launch->kernel].vector;
    key->mode = argument->work & (unsigned char)~NF_WORK_OF_LAUNCH;
    key->statistic = argument->statistic;
    key->steps_before = argument->steps_before;
    key->traits =
        launch->traits | (has_aligned_records(device, argument) ? NF_TRAIT_ALIGNED_RECORDS : 0);
    key->count = (unsigned char)(NF_BACK_FIRST_STEP + argument->step_count);
    const nf_sources needed = nf_needed_sources(argument);
    const bool is_idle = argument->statistic != NF_STAT_NONE && !(needed & NF_SOURCE_STATISTIC);
    key->codes[NF_BACK_X] =
        code_of_format(NF_OP_LOAD, needed & NF_SOURCE_X ? argument->formats[NF_BACK_X] : 0) |
        (is_idle ? NF_CODE_IDLE_STATISTIC : 0);
    key->codes[NF_BACK_DY] = code_of_tensor(argument, key, NF_OP_LOAD, NF_BACK_DY);
    key->codes[NF_BACK_DX] = code_of_format(
        NF_OP_WRITE, argument->work & NF_WORK_PASSES ? argument->formats[NF_BACK_DX] : 0);

    int room = HELD_VALUES;
    for (int i = 0; i < argument->step_count; i++) {
        const unsigned gradient = gradient_in_key(argument, i);
        room -= gradient & NF_FORMAT_KEPT ? values_of_format(key, gradient) : 0;
    }
    for (int i = 0; i < argument->step_count; i++)
        key->codes[NF_BACK_FIRST_STEP + i] = code_of_step(launch, key, needed, i, &room) |
                                             NF_WITH_GRADIENT(gradient_in_key(argument, i));

    key->traits |=
        NF_TRAIT_RING(ring_tile_bytes(device, key, nf_round_up(launch->threads, RING_WARP)));
    mark_shared_tiles(argument, key);
}
