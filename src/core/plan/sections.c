/* How far a section reaches: what one pass has room for, and which shapes it can follow. */
#include "core/plan/sections.h"

#include "core/plan/lowering.h"
#include "core/tensor/axes.h"

/* Some steps, as the one pass that they would be. */
typedef struct candidate {
    const nf_cutter *cutter;
    int first, end;
    int tail; /* the reduction or pooling after which there is one value for each group, or `end` */

    int steps, operands, gradients, slots, statistics;
    nf_shape size;     /* of the pass */
    int statistic;     /* the latest step with one, or -1 */
    bool is_plain;     /* the value is still x */
    bool has_store;    /* so the size must not grow, which would repeat the store */
    bool has_function; /* an activation, which backward would then repeat too */
    bool spreads;
} candidate;

static int64_t elements(const nf_shape *shape)
{
    return nf_count_along(shape, NF_ALL_AXES);
}

static nf_category category_of(const nf_cutter *cutter, int index)
{
    return nf_kind_of(&cutter->chain->steps[index])->category;
}

/* Backward, every value that a last sum or mean takes in just gets the result's gradient. */
static bool is_only_broadcast(const candidate *c, int index)
{
    const int kind = c->cutter->chain->steps[index].kind;
    return c->cutter->is_backward && index == c->tail &&
           (kind == NF_STEP_SUM || kind == NF_STEP_MEAN);
}

/* The tail ------------------------------------------------------------------------------------- */

static bool can_follow_reduction(const candidate *c, int index)
{
    const nf_chain *chain = c->cutter->chain;
    const nf_step *step = &chain->steps[index];
    if (c->cutter->is_backward || step->kind == NF_STEP_LOAD || nf_has_statistic(step) ||
        elements(&chain->shapes[index]) != elements(&chain->shapes[index + 1]))
        return false;
    return nf_keeper_of(chain, index, NF_WEIGHT) < c->first &&
           nf_keeper_of(chain, index, NF_BIAS) < c->first;
}

static int find_tail(const candidate *c)
{
    for (int i = c->end - 1; i >= c->first; i--) {
        if (!(c->cutter->live >> i & 1))
            continue;
        if (category_of(c->cutter, i) == NF_CATEGORY_REDUCTION ||
            category_of(c->cutter, i) == NF_CATEGORY_POOL)
            return i;
        if (!can_follow_reduction(c, i))
            break;
    }
    return c->end;
}

/* Shapes --------------------------------------------------------------------------------------- */

/* Other than along the first axis, which may be the batch. */
static bool has_grown(const nf_shape *old, const nf_shape *shape)
{
    bool has = old->rank < shape->rank;
    for (int axis = 1; axis < old->rank; axis++)
        has |= old->size[axis] < shape->size[axis];
    return has;
}

static bool grow_to(candidate *c, const nf_shape *shape)
{
    const nf_shape old = c->size;
    if (!nf_broadcast_shape(&c->size, shape->rank, shape->size) ||
        nf_check_sizes(c->size.rank, c->size.size) != NF_OK)
        return false;
    if (c->statistic >= 0)
        return nf_has_shape(&old, c->size.rank, c->size.size);
    if (c->cutter->is_backward && c->has_function && has_grown(&old, &c->size))
        return false;
    return !c->has_store || elements(&old) == elements(&c->size);
}

/* Whether the pass can write a value of this shape: one for each position, or for each group. The
 * latter must not be in place, since one thread might write what another has yet to read. */
static bool can_write(const candidate *c, const nf_shape *shape)
{
    const nf_cutter *cutter = c->cutter;
    if (elements(shape) == elements(&c->size))
        return true;
    if (!c->spreads || cutter->is_backward || cutter->chain->least_overwritten <= elements(shape) ||
        cutter->plan->fusion != NF_FUSE_ALL || shape->rank != c->size.rank)
        return false;
    for (int axis = 0; axis < shape->rank; axis++) {
        const bool reduced = nf_has_axis(cutter->chain->axes[c->statistic], axis);
        if (shape->size[axis] != (reduced ? 1 : c->size.size[axis]))
            return false;
    }
    return true;
}

/* Steps ---------------------------------------------------------------------------------------- */

static bool add_store(candidate *c, int index)
{
    c->steps++;
    c->operands++;
    c->has_store = true;
    return index > c->tail || can_write(c, &c->cutter->chain->shapes[index]);
}

static bool add_keep(candidate *c, int index)
{
    const bool inside = nf_is_taken(c->cutter, index, index, c->end);
    c->slots += inside;
    c->steps += inside;
    return !nf_is_taken(c->cutter, index, c->end, c->cutter->chain->count) || add_store(c, index);
}

/* A slot lies along the value's last axes, and a weight needn't. */
static bool add_operands(candidate *c, int index)
{
    const nf_chain *chain = c->cutter->chain;
    const nf_category category = category_of(c->cutter, index);
    const int roles = category == NF_CATEGORY_FROZEN_NORM || category == NF_CATEGORY_ROTATION
                          ? NF_RUNNING_VAR + 1
                          : NF_BIAS + 1;
    int taken = 0;
    for (int role = 0; role < roles; role++) {
        const int keeper = nf_keeper_of(chain, index, role);
        if (keeper >= c->first && category != NF_CATEGORY_OPERAND &&
            category != NF_CATEGORY_MODULATE && category != NF_CATEGORY_LOAD)
            return false;
        taken += chain->steps[index].tensors[role] != NULL;
        c->operands += chain->steps[index].tensors[role] && keeper < c->first;
        c->gradients += c->cutter->is_backward && keeper >= 0 && keeper < c->first;
    }
    c->steps += taken ? taken : !nf_has_statistic(&chain->steps[index]);
    c->gradients += c->cutter->is_backward ? c->cutter->gradients[index] : 0;
    return true;
}

static bool add_statistic(candidate *c, int index)
{
    const nf_chain *chain = c->cutter->chain;
    const nf_step *step = &chain->steps[index];
    if (!nf_has_shape(&chain->shapes[index], c->size.rank, c->size.size))
        return false;
    if (is_only_broadcast(c, index)) {
        c->steps++;
        return true;
    }
    if (c->statistic >= 0 && !nf_can_share_pass(chain, c->statistic, index))
        return false;
    c->steps += c->statistics++ > 0;
    c->statistic = index;
    if (category_of(c->cutter, index) != NF_CATEGORY_REDUCTION)
        return add_operands(c, index);

    /* Backward, the result's gradient is shared out over the group, which takes one more step. */
    c->steps += nf_recipe_of(step).count + (c->cutter->is_backward && index == c->tail);
    c->spreads |= index != c->tail;
    return index == c->tail || step->flags & NF_KEEP_AXES;
}

static bool add_step(candidate *c, int index)
{
    const nf_cutter *cutter = c->cutter;
    const nf_shape *after = &cutter->chain->shapes[index + 1];
    const bool was_plain = c->is_plain;
    c->is_plain = false;
    c->has_function |= category_of(cutter, index) == NF_CATEGORY_ACTIVATION;
    if (nf_has_statistic(&cutter->chain->steps[index]))
        return add_statistic(c, index);
    switch (category_of(cutter, index)) {
    case NF_CATEGORY_PRODUCT:
        return false;
    case NF_CATEGORY_POOL:
        c->steps++; /* for a divisor, or the winners */
        c->operands += nf_winners_of(&cutter->chain->steps[index]) != NULL;
        return !cutter->is_backward && index == c->tail && c->statistics == 0 && !c->has_store &&
               nf_has_shape(&cutter->chain->shapes[index], c->size.rank, c->size.size);
    case NF_CATEGORY_KEEP:
        return add_keep(c, index);
    case NF_CATEGORY_STORE:
        c->steps += cutter->is_backward; /* it rounds, and only then takes its given gradient */
        return (cutter->is_backward && !cutter->gradients[index]) || add_store(c, index);
    case NF_CATEGORY_GATE: /* whose halves are views of x */
        c->steps += 2;
        c->operands++;
        c->gradients += cutter->is_backward;
        c->size = *after;
        return was_plain;
    default:
        return add_operands(c, index) && (index > c->tail || grow_to(c, after));
    }
}

static bool is_within_limits(const candidate *c)
{
    const nf_plan *plan = c->cutter->plan;
    if (plan->fusion == NF_FUSE_PLAIN_STATISTIC && c->statistics > 0 && (c->slots || c->spreads))
        return false;
    if (c->statistics > (plan->fusion == NF_FUSE_ALL ? NF_PASS_MAX_STATISTICS : 1) ||
        c->slots > NF_PASS_MAX_SLOTS)
        return false;
    if (!plan->stream->queue->device->takes_small_passes)
        return c->steps <= NF_PASS_MAX_STEPS && c->operands <= NF_PASS_MAX_OPERANDS;
    return c->operands <= NF_SMALL_PASS_OPERANDS &&
           (c->cutter->is_backward ? c->steps <= NF_SMALL_BACKWARD_STEPS &&
                                         c->operands + c->gradients <= NF_SMALL_BACKWARD_TENSORS
                                   : c->steps <= NF_SMALL_PASS_STEPS);
}

/* Sections ------------------------------------------------------------------------------------- */

/* Backward, the gradient of these reductions is a forward chain. That is exact, but takes its input
 * from memory, so after other steps they spread instead. */
static bool has_own_gradient(const candidate *c, int start)
{
    const int kind = c->cutter->chain->steps[c->tail].kind;
    return c->cutter->is_backward && !nf_live_steps(c->cutter, start, c->tail) &&
           (kind == NF_STEP_AMAX || kind == NF_STEP_AMIN || kind == NF_STEP_LOGSUMEXP);
}

bool nf_rectifies_pooling(const nf_cutter *cutter, int index)
{
    const nf_step *step = &cutter->chain->steps[index];
    return cutter->is_backward && step->kind == NF_STEP_RELU && index + 1 < cutter->chain->count &&
           category_of(cutter, index + 1) == NF_CATEGORY_POOL &&
           nf_kind_of(&step[1])->lowers_to == NF_STAT_MAX;
}

static bool fuse(const nf_cutter *cutter, nf_section *section)
{
    const nf_chain *chain = cutter->chain;
    const int load = nf_leading_load(cutter, section->first, section->end);
    const int start = load >= 0 ? load + 1 : section->first;
    candidate c = {cutter,          section->first,  section->end, .size = chain->shapes[start],
                   .statistic = -1, .is_plain = true};
    c.tail = find_tail(&c);
    if (nf_is_empty(&c.size) || (c.tail < c.end && has_own_gradient(&c, start)))
        return false;

    int last = start - 1;
    for (uint64_t rest = nf_live_steps(cutter, start, c.end); rest; rest &= rest - 1) {
        last = __builtin_ctzll(rest);
        if (nf_is_empty(&chain->shapes[last + 1]) || nf_rectifies_pooling(cutter, last) ||
            !add_step(&c, last) || !is_within_limits(&c))
            return false;
    }
    section->spreads = c.tail == c.end || cutter->is_backward;
    return c.tail < c.end || (c.end == chain->count && nf_chain_computes_stats(chain)) ||
           can_write(&c, &chain->shapes[last + 1]);
}

/* Forward, a product takes the steps that can be its epilogue, and a reduction right after it,
 * which may make it redundant. */
static int end_of_epilogue(const nf_cutter *cutter, int product)
{
    int end = product + 1;
    for (; end < cutter->chain->count; end++) {
        const nf_category category = category_of(cutter, end);
        if (category == NF_CATEGORY_REDUCTION && nf_is_pooled_convolution(cutter->chain, end - 1))
            continue;
        if (category == NF_CATEGORY_KEEP || category == NF_CATEGORY_LOAD ||
            category == NF_CATEGORY_PRODUCT || category == NF_CATEGORY_POOL ||
            nf_has_statistic(&cutter->chain->steps[end]))
            break;
    }
    return end;
}

nf_section nf_cut_section(const nf_cutter *cutter, int first)
{
    const int count = cutter->chain->count;
    const uint64_t live = nf_live_steps(cutter, first, count);
    const int shortest = live ? __builtin_ctzll(live) + 1 : count;
    if (live && !cutter->is_backward && category_of(cutter, shortest - 1) == NF_CATEGORY_PRODUCT)
        return (nf_section){first, end_of_epilogue(cutter, shortest - 1), false, false};
    if (live && nf_rectifies_pooling(cutter, shortest - 1))
        return (nf_section){first, shortest + 1, false, false};

    for (int end = count; end >= shortest; end--) {
        nf_section section = {first, end, true, false};
        if (fuse(cutter, &section))
            return section;
    }
    return (nf_section){first, shortest, false, false};
}
