/* What the gradients of a walk depend on. A compiled kernel reads nothing else, and so a chain that
 * is linear in x doesn't read x. */
#include "gpu/backward/plan.h"

_Static_assert(NF_BACK_TENSORS <= 32, "a source is a bit");

typedef struct value {
    nf_sources sources;
    bool varies; /* a gradient that the walk gives depends on this value's */
} value;

/* Adds what the step's derivatives need, and gives its result. t is its operand. */
static value take_step(const nf_back_step *step, value v, value t, nf_sources *needed)
{
    const nf_sources both = v.sources | t.sources;
    switch (step->op) {
    case NF_OP_LOAD:
        return t;
    case NF_OP_STORE:
        *needed |= v.varies ? t.sources : 0;
        return v;
    case NF_OP_ADD:
    case NF_OP_SUB:
        break;
    case NF_OP_MUL:
    case NF_OP_MUL_OFFSET:
        *needed |= (v.varies ? t.sources : 0) | (t.varies ? v.sources : 0);
        break;
    case NF_OP_DIV:
        *needed |= t.varies ? both : v.varies ? t.sources : 0;
        break;
    default:
        if (v.varies || t.varies)
            *needed |= step->flags & NF_STEP_KEEPS ? both : t.sources;
    }
    return (value){both, v.varies || t.varies};
}

static bool is_linear(int statistic)
{
    return statistic == NF_STAT_NONE || statistic == NF_STAT_SUM || statistic == NF_STAT_MEAN ||
           NF_STAT_ROTATES(statistic);
}

/* A log-softmax has no S1, so its sums need only the gradient. */
static value take_statistic(const nf_back_launch *launch, value v, nf_sources *needed)
{
    const bool sums = launch->work & NF_WORK_SUMS;
    v.sources |= NF_SOURCE_STATISTIC;
    if (!is_linear(launch->statistic) &&
        (v.varies || (sums && launch->statistic != NF_STAT_LOG_SOFTMAX)))
        *needed |= v.sources;
    v.varies |= sums;
    return v;
}

nf_sources nf_needed_sources(const nf_back_launch *launch)
{
    value v = {NF_SOURCE_X, (launch->work & NF_WORK_PASSES) && launch->formats[NF_BACK_DX]};
    value slots[NF_PASS_MAX_SLOTS] = {{0}};
    nf_sources needed = 0;
    for (int i = 0; i <= launch->step_count; i++) {
        if (i == launch->steps_before)
            v = take_statistic(launch, v, &needed);
        const nf_back_step *step = &launch->steps[i];
        if (i == launch->step_count || step->op == NF_OP_ARGUMENT)
            continue;
        if (step->op == NF_OP_KEEP)
            slots[step->operand] = v;
        else if (step->op == NF_OP_STATISTIC)
            needed |= v.varies && !is_linear(step->operand) ? v.sources : 0;
        else if (step->flags & NF_STEP_SLOT)
            v = take_step(step, v, slots[step->operand], &needed);
        else
            v = take_step(step, v, (value){nf_source_of(step), step->gradient != 0}, &needed);
    }
    return needed;
}
