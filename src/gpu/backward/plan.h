/* Planning a backward pass: the shapes of its walks, then their arguments and kernels.
 *
 * A shape fixes the order of every sum. That of S0 and S1 depends only on the device, x's dtype and
 * the sizes that fix the forward shape. A walk is cut into parts by its own length, never by the
 * other axes', so a gradient that is not summed over samples has the same bits in any batch too.
 */
#ifndef NF_GPU_BACKWARD_PLAN_H
#define NF_GPU_BACKWARD_PLAN_H

#include "gpu/forward/plan.h"

enum {
    /* A partial sum of this many values costs too little traffic to prefer another walk for. */
    NF_PLENTY = 32,
    /* Values for each thread of a walk within groups: enough to pay for its folds and records. */
    NF_GROUP_WALK_VALUES = 256,
    NF_USUAL_SPACING = 32 /* interleaved teams in a block: a warp's */
};

static inline int64_t nf_within(int64_t n, int64_t low, int64_t high)
{
    return nf_smaller(nf_larger(n, low), high);
}

/* A pass as kernels see it. */
typedef struct nf_back_pass {
    nf_backward_pass pass; /* in columns, with K2 and R1 as one run along R1 */
    nf_gpu_device *device;
    int64_t width; /* in columns, the R1 that the pass had; else 0 */
    int vector;
    nf_u32 max_cluster; /* the blocks that a team may have, if more than one */
    bool interleaves; /* its groups are columns of single values, and adjacent threads lie along K2
                       */
    /* In columns a tensor that is read need not be one run, if it is broadcast along K2 or R1. Its
     * stride along K2 is then its jump at the end of a row. These are masks of operands whose
     * gradients have one element for each such row, or for each position in one. */
    unsigned by_row, by_position;
} nf_back_pass;

typedef struct nf_walk {
    nf_kernel kernel; /* the general one */
    bool across;      /* NF_WORK_ACROSS */
    bool resident;    /* and a team holds its whole group */
    int axis;
    int64_t length;                  /* in vectors; 1 if threads stay where they are */
    int64_t positions[NF_PASS_AXES]; /* at which threads start */
    int tile_axis;
    int depth;          /* the most vectors in a tile */
    int64_t team;       /* threads for each group, idle ones included */
    int64_t cluster;    /* the blocks of a team that has several; else 0 */
    unsigned team_axes; /* those of a team whose squads can sum along them; else 0 */
    int64_t threads, lanes, height, span, parts;
    int64_t spacing; /* of interleaved teams; else 0 */
    bool is_staged;  /* a warp's tiles are whole rows of single values, or a stretch of one */
} nf_walk;

static inline int64_t nf_vectors_along(const nf_back_pass *back, int axis)
{
    return back->pass.forward.size[axis] / (axis == NF_R1 ? back->vector : 1);
}

static inline int64_t nf_walk_items(const nf_walk *walk)
{
    return walk->positions[NF_R0] * walk->positions[NF_R1];
}

static inline int64_t nf_walk_positions(const nf_walk *walk)
{
    return walk->positions[NF_K0] * walk->positions[NF_K1] * walk->positions[NF_K2] * walk->team;
}

/* Whether threads can keep a sum over the axes in the mask `summed` all along the walk. */
static inline bool nf_walk_keeps(const nf_walk *walk, unsigned summed)
{
    return walk->length == 1 || (summed >> walk->axis & 1);
}

/* Whether a block can fold a kept sum along R1, having all of a row. */
static inline bool nf_folds_rows(const nf_walk *walk)
{
    return walk->resident && !walk->cluster;
}

/* Whether each squad (device/ptx.h) sums such a gradient at once. A group's own it always does, so
 * that the order is the same in any batch. */
static inline bool nf_teams_sum(const nf_walk *walk, unsigned summed)
{
    return (walk->team_axes >> NF_R1 & 1) && (summed & walk->team_axes) == walk->team_axes &&
           (summed == walk->team_axes || !nf_walk_keeps(walk, summed));
}

/* The axes along which an operand's gradient is summed; none if it isn't wanted. */
static inline unsigned nf_operand_sum(const nf_back_pass *back, int operand)
{
    const nf_view *view = &back->pass.gradients[operand].view;
    return view->data ? nf_summed_axes(&back->pass.forward, view) : 0;
}

/* Takes `bytes` from the end of a pass's scratch, which stays aligned for whole vectors. */
static inline void nf_reserve_scratch(int64_t *scratch_bytes, int64_t bytes)
{
    enum { ALIGNMENT = 16 };
    *scratch_bytes += nf_round_up(bytes, ALIGNMENT);
}

/* view.c --------------------------------------------------------------------------------------- */

void nf_view_backward(nf_gpu_device *device, const nf_backward_pass *pass, nf_back_pass *back);

/* Whether the order in which the gradients of the mask of `operands` are summed may depend on the
 * batch. */
bool nf_is_any_order_allowed(const nf_backward_pass *pass, unsigned operands);

/* shape.c -------------------------------------------------------------------------------------- */

/* In a mask of operands: the walk adds up S0 and S1. */
enum { NF_GROUP_SUMS = 1 << NF_PASS_MAX_OPERANDS };

/* The walk that computes the gradients of the mask of `operands` with the fewest partial sums. It
 * is resident if the groups are short enough. NF_GROUP_SUMS must be alone in the mask. */
nf_status nf_choose_walk(const nf_back_pass *back, unsigned operands, nf_walk *walk);

/* How many values each partial sum of a gradient takes in, up to the number that is plenty. */
int64_t nf_values_in_partial(const nf_back_pass *back, const nf_walk *walk, unsigned summed);

/* blocks.c ------------------------------------------------------------------------------------- */

/* The threads that share a position of a walk along R1: enough to read a cache line together, if it
 * is long enough for them. */
int64_t nf_threads_of_line(const nf_back_pass *back);

/* Fills in a walk from `threads` on. `operands` is as for nf_choose_walk. */
void nf_lay_out_walk(const nf_back_pass *back, unsigned operands, int64_t max_threads,
                     nf_walk *walk);

/* partials.c ----------------------------------------------------------------------------------- */

/* Sums that a walk leaves in scratch, for a merge to add up. */
typedef struct nf_partials {
    nf_back_tensor tensor; /* its offset counts from the start of scratch */
    unsigned format;
    unsigned summed;
    int64_t extent[NF_PASS_AXES]; /* in floats */
} nf_partials;

/* Lays them out at *scratch_bytes, which grows by their size. */
nf_partials nf_place_partials(const nf_back_pass *back, const nf_walk *walk, unsigned summed,
                              int64_t *scratch_bytes);

/* If one block has all of each sum of the operand's gradient, makes that gradient itself the
 * launch's tensor. It then needs neither scratch nor a merge. */
bool nf_bind_whole_sum(const nf_back_pass *back, const nf_walk *walk, int operand, int tensor,
                       nf_gpu_launch *launch);

/* Adds a job to a merge launch, which starts zeroed. `group` adjacent floats along R1 go to one
 * element of the target, even if R1 isn't summed. */
nf_status nf_add_merge_job(nf_gpu_device *device, const nf_partials *partials, int64_t group,
                           nf_address scratch, const nf_gradient_view *target,
                           nf_gpu_launch *merge);

/* arguments.c ---------------------------------------------------------------------------------- */

/* About how many tiles a thread holds for the way back, whichever gradients are wanted. */
int nf_live_tiles(const nf_pass *pass);

/* Whether the pass needs an interpreter with NF_MODE_LONG. */
bool nf_is_long(const nf_backward_pass *pass);

/* Fills a zeroed launch with all but its outputs. `work` is a mask of nf_work. */
void nf_bind_walk(const nf_back_pass *back, const nf_walk *walk, unsigned work,
                  nf_gpu_launch *launch);

/* These make one of the launch's tensors a gradient that is written in full, or partial sums. */
void nf_bind_gradient(const nf_back_pass *back, const nf_gradient_view *gradient, int tensor,
                      nf_gpu_launch *launch);
void nf_bind_partials(const nf_gpu_device *device, const nf_partials *partials, nf_address scratch,
                      int tensor, nf_gpu_launch *launch);

/* needs.c -------------------------------------------------------------------------------------- */

/* What a value is computed from: a mask of the launch's tensors. The records stand for the result
 * of the main statistic, however the walk gets that. */
typedef uint32_t nf_sources;
enum { NF_SOURCE_X = 1 << NF_BACK_X, NF_SOURCE_STATISTIC = 1 << NF_BACK_RECORDS };

/* Of a step that has no slot. */
static inline nf_sources nf_source_of(const nf_back_step *step)
{
    return step->operand ? 1U << step->operand : 0;
}

/* Those of all that the gradients of a finished launch are computed from. */
nf_sources nf_needed_sources(const nf_back_launch *launch);

/* key.c ---------------------------------------------------------------------------------------- */

/* The key of a walk's finished launch. */
void nf_backward_key(const nf_gpu_device *device, const nf_gpu_launch *launch, nf_key *key);

/* Enlarges the shared memory of a launch whose kernel has rings or stages. */
void nf_make_room_in_shared(nf_gpu_launch *launch);

#endif
