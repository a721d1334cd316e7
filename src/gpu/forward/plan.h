/* Planning a launch: first its shape, from the pass's sizes, and then its steps and tensors.
 *
 * The shape fixes the order of every sum. So that a sample gives the same bits anywhere, nothing
 * that decides that order may depend on K0, K1, alignment or, in rows, K2.
 */
#ifndef NF_GPU_FORWARD_PLAN_H
#define NF_GPU_FORWARD_PLAN_H

#include "gpu/gpu.h"

#include <stdlib.h>
#include <string.h>

/* Kernels count threads and positions in 32 bits, and divide them as numbers below this. */
#define NF_GPU_INDEX_LIMIT ((int64_t)1 << 31)

static inline int64_t nf_ceil_div(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

static inline int64_t nf_round_up(int64_t a, int64_t multiple)
{
    return nf_ceil_div(a, multiple) * multiple;
}

static inline int64_t nf_smaller(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t nf_larger(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline int nf_ceil_log2(int64_t n)
{
    return n <= 1 ? 0 : 64 - __builtin_clzll((uint64_t)n - 1);
}

static inline int64_t nf_ceil_power_of_two(int64_t n)
{
    return (int64_t)1 << nf_ceil_log2(n);
}

/* Granlund and Montgomery's multiplier, less its top bit, which the kernel adds back. */
static inline nf_divisor nf_divisor_of(int64_t value)
{
    const uint64_t excess = (uint64_t)(nf_ceil_power_of_two(value) - value);
    return (nf_divisor){(nf_u32)value, excess ? (nf_u32)((excess << 32) / (uint64_t)value + 1) : 0,
                        (nf_u32)nf_ceil_log2(value)};
}

/* The traits of the axes up to `last` on which threads start at only one of these positions. */
static inline nf_u32 nf_unit_traits(const int64_t *positions, int last)
{
    nf_u32 traits = 0;
    for (int axis = 0; axis <= last; axis++)
        traits |= positions[axis] == 1 ? NF_TRAIT_UNIT(axis) : 0;
    return traits;
}

/* The trait of tiles with room for `vectors`, which have from `fewest` to `most`. Few depths are
 * told apart, so that shapes share kernels. */
static inline nf_u32 nf_depth_trait(int vector, nf_u32 vectors, nf_u32 fewest, nf_u32 most)
{
    if (vector > 1)
        return fewest + 1 >= vectors ? NF_TRAIT_DEPTH(fewest, most - fewest) : 0;
    const nf_u32 below = 3 + (vectors - most) / 3 * 3;
    return below < vectors && fewest >= vectors - below ? NF_TRAIT_DEPTH(vectors - below, 3) : 0;
}

/* The values in a vector of x, where runs have this length. */
static inline int nf_vector_length(const nf_pass *pass, int64_t run)
{
    /* A rotation's pairs must be whole vectors too. */
    run |= NF_STAT_ROTATES(pass->statistic) ? (int64_t)pass->eps : 0;
    for (int i = 0; pass->inner_count > 0 && i < pass->steps_before; i++)
        run |= NF_STAT_ROTATES(pass->steps[i].statistic) ? (int64_t)pass->steps[i].a : 0;
    return nf_element_bytes(pass->x.dtype) <= 2 && run % 8 == 0 ? 8 : run % 4 == 0 ? 4 : 1;
}

/* Whether a forward pass writes 4 bytes or more for each value of its runs. */
static inline bool nf_writes_words(const nf_pass *pass)
{
    bool writes = nf_pass_applies(pass) && nf_element_bytes(pass->y.dtype) > 2;
    for (const nf_pass_step *step = pass->steps; step < pass->steps + pass->step_count; step++) {
        writes |= step->op == NF_OP_STORE && pass->operands[step->operand].stride[NF_R1] != 0 &&
                  nf_element_bytes(pass->operands[step->operand].dtype) > 2;
    }
    return writes;
}

/* The vector that suits what is written. Each store of 8 such values would fill only half of its
 * sectors. */
static inline int nf_streaming_vector_length(const nf_pass *pass, int64_t run)
{
    const int vector = nf_vector_length(pass, run);
    const bool is_wide =
        nf_element_bytes(pass->y.dtype) > 2 && pass->geometry == NF_GEOMETRY_WINDOWS;
    return vector == 8 && (is_wide || nf_writes_words(pass)) ? 4 : vector;
}

/* How many operands stay the same along an axis, and so are read once for a tile. */
static inline int nf_operands_shared_along(const nf_pass *pass, int axis)
{
    int count = 0;
    for (int i = 0; i < pass->operand_count; i++)
        count += pass->operands[i].stride[axis] == 0;
    return count;
}

/* Whether a compiled kernel writes a store through the stage, if it does y. */
static inline bool nf_can_stage_store(const nf_pass *pass, const nf_view *target)
{
    return nf_is_floating(target->dtype) &&
           memcmp(target->stride, pass->y.stride, sizeof target->stride) == 0;
}

/* Whether a view's K2 and R1 are one run. */
static inline bool nf_is_one_run(const nf_pass *pass, const nf_view *view)
{
    return pass->size[NF_R1] == 1 || pass->size[NF_K2] == 1 ||
           view->stride[NF_K2] == pass->size[NF_R1] * view->stride[NF_R1];
}

/* Whether a pass's groups are columns that interleaved teams (device/memory.h) could take. */
static inline bool nf_can_interleave(const nf_pass *pass)
{
    enum { FEWEST_COLUMNS = 24 }; /* for a warp */
    return pass->geometry == NF_GEOMETRY_COLUMNS && pass->statistic != NF_STAT_NONE &&
           pass->size[NF_R1] == 1 && pass->size[NF_K2] >= FEWEST_COLUMNS;
}

static inline int64_t nf_floor_power_of_two(int64_t n)
{
    return nf_ceil_power_of_two(nf_larger(n, 1) / 2 + 1);
}

/* Whether kernels can step from one single value to the next in 32 bits. Positions they add up so.
 */
static inline bool nf_are_singles_near(int dtype, int64_t delta)
{
    return llabs(delta) <= (dtype == NF_POSITION ? 1 << 24 : INT32_MAX);
}

/* Where a view starts, as a kernel's argument says it. */
static inline int64_t nf_offset_of(const nf_gpu_device *device, const nf_view *view)
{
    return view->offset + (device->has_pointers ? (int64_t)(uintptr_t)view->data : 0);
}

/* Code that loads every vector of a tile also serves a tensor in which they are all the same. */
static inline nf_u32 nf_widened(nf_u32 code)
{
    const nf_u32 access = NF_CODE_ACCESS(code);
    const nf_u32 wider = access == NF_ACCESS_REPEATED  ? NF_ACCESS_VECTOR
                         : access == NF_ACCESS_UNIFORM ? NF_ACCESS_SCALAR
                                                       : access;
    return code ^ (access ^ wider) << 4;
}

/* A step's b, or in its place the bits of its pitch. */
static inline float nf_second_scalar(const nf_pass_step *step)
{
    float b = step->b;
    if (step->op == NF_OP_ARGUMENT || step->op == NF_OP_LOOKUP)
        memcpy(&b, &step->pitch, sizeof b);
    return b;
}

/* Whether the step has a table whose rows don't all start at whole vectors. */
static inline bool nf_has_ragged_rows(const nf_pass_step *step, int vector)
{
    return step->op == NF_OP_ARGUMENT && step->pitch % vector != 0;
}

/* Shapes ----------------------------------------------------------------------------------------
 * These take a launch that is zeroed, but for NF_FLAG_JOINED. They choose its general kernel, grid
 * and mode, and fill in the geometry in its argument. With `given` the launch normalizes by
 * records. */

nf_status nf_shape_rows(const nf_queue *queue, const nf_pass *pass, bool given,
                        nf_gpu_launch *launch);

/* Whether rows are too short to split and too few to refuse. That saves small calls a shaping. */
bool nf_is_surely_whole(const nf_queue *queue, const nf_pass *pass);

/* Whether threads that lie along so many values of an axis would each take a sector of their own.
 */
bool nf_is_scattered(const nf_view *view, int axis, int64_t length);

/* The axis along which a view has runs that are long enough to transpose, or NF_PASS_AXES. */
int nf_axis_of_runs(const nf_pass *pass, const nf_view *view);

/* Whether a pointwise pass does better with its axes in another order, as `seen` then has them. One
 * that changes the layout is seen in columns, whose tiles are runs along R0. */
bool nf_view_transposed(const nf_gpu_device *device, const nf_pass *pass, nf_pass *seen);

/* Views the first so many of a pointwise pass's odd rows along R0 as fewer and longer ones, or
 * gives 0. In `seen`, a view's stride along K0 is its jump at the end of each row that it had. */
int64_t nf_join_rows(const nf_gpu_device *device, const nf_pass *pass, nf_pass *seen);

/* The pass from row `first` of R0 on. */
void nf_view_later_rows(const nf_pass *pass, int64_t first, nf_pass *seen);

/* Whether a view's runs along `axis` are whole, aligned pieces of 16 bytes. */
bool nf_lies_in_packets(const nf_gpu_device *device, const nf_pass *pass, const nf_view *view,
                        int axis);

/* Whether a pass in columns does better as rows, with interleaved teams. */
bool nf_holds_columns_in_teams(const nf_pass *pass);

/* Leaves `blocks` 0 for a pass that must run as rows instead. */
nf_status nf_shape_columns(nf_gpu_device *device, const nf_pass *pass, bool given,
                           nf_gpu_launch *launch);

/* Shapes a pooling's launch, and binds it too. */
nf_status nf_plan_windows(nf_gpu_device *device, const nf_pass *pass, nf_gpu_launch *launch);

nf_status nf_shape_merge(nf_gpu_device *device, const nf_pass *pass, int64_t parts,
                         nf_gpu_launch *launch);

/* Kernels and arguments -------------------------------------------------------------------------
 */

/* Sets the launch's kernel to the general one of this kind, loads it and gives its largest block.
 */
nf_status nf_use_general_kernel(nf_gpu_device *device, nf_body body, int vector,
                                nf_gpu_launch *launch, int64_t *max_threads);

/* Whether a launch takes tiles through steps, and so has a key. */
static inline bool nf_runs_chain(const nf_gpu_launch *launch)
{
    const nf_body body = nf_kernels[launch->kernel].body;
    return body != NF_BODY_merge && body != NF_BODY_merge_sums && body != NF_BODY_clear_records;
}

/* Appends a comma, the launch's kernel, its grid and where the kernel comes from. */
void nf_describe_launch(const nf_gpu_device *device, const nf_gpu_launch *launch, nf_text *text);

/* The tiles that a thread takes of a group that the grid kernel could hold, or else 0. A block
 * takes one tile a thread in each of the group's `rounds`. */
int64_t nf_tiles_in_grid(const nf_gpu_device *device, const nf_pass *pass, int64_t rounds);

/* In bytes; 0 without pipes. */
int64_t nf_largest_piped_unit(const nf_gpu_device *device);

/* Replaces the three finished launches of a split pass with those of a pipe, if that pays and its
 * kernel is ready. They point to `pipe`. */
nf_status nf_use_pipe(nf_queue *queue, const nf_pass *pass, nf_purpose purpose,
                      nf_gpu_launch *launches, int *count, nf_pipe_launch *pipe);

/* How vectors along R1 lie in a view, apart from the steps between them. */
enum nf_access nf_access_of(const nf_gpu_device *device, const nf_pass *pass, const nf_view *view,
                            int vector);

/* Fills in the steps and tensors of a shaped launch. It writes or reads `records`, if any. */
void nf_bind_pass(const nf_gpu_device *device, const nf_pass *pass, const nf_view *records,
                  nf_gpu_launch *launch);

/* The key of a bound launch that runs a chain. */
void nf_forward_key(const nf_gpu_launch *launch, nf_key *key);

#endif
