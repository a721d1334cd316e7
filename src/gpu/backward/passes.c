/* A backward pass as launches. Where a team holds a group, or there is no statistic, one walk does
 * everything. Otherwise a first walk adds up S0 and S1, and a second takes the gradient through the
 * statistic. A merge follows each walk that leaves partial sums. */
#include "gpu/backward/plan.h"
#include "gpu/relayout.h"

#include <string.h>

enum {
    MAX_LAUNCHES = 4,
    RECORD_FLOATS = sizeof(nf_stats) / sizeof(float),
    SUM_FLOATS = sizeof(nf_gradient_sums) / sizeof(float)
};

typedef struct plan {
    nf_back_pass back;
    nf_walk first, last; /* the walks that sum S0 and S1, if that is separate, and do the rest */
    bool splits;
    bool is_even;         /* S0 and S1 follow from the records */
    unsigned early, late; /* the operands whose gradients each gives */

    bool measures; /* a forward pass first writes the records */
    nf_pass statistic;

    nf_relayout relayout;
    nf_address scratch;
    int64_t scratch_bytes;
    int count;
    nf_gpu_launch launches[MAX_LAUNCHES];
} plan;

static bool needs_sums(const nf_backward_pass *pass)
{
    if (pass->forward.statistic == NF_STAT_NONE)
        return false;
    return pass->sums_source == NF_SUMS_OWN ? nf_passes_statistic(pass)
                                            : pass->sums_source == NF_SUMS_ZERO && pass->sums.data;
}

static bool is_same_in_group(const nf_view *view)
{
    return view->stride[NF_R0] == 0 && view->stride[NF_R1] == 0;
}

/* Whether all values of a group get the same gradient from the steps after a reduction. */
static bool has_even_gradient(const nf_pass *pass)
{
    bool is_even = NF_STAT_REDUCES(pass->statistic) && is_same_in_group(&pass->y);
    unsigned even_slots = 1;
    for (int i = pass->steps_before; i < pass->step_count; i++) {
        const nf_pass_step *step = &pass->steps[i];
        even_slots |= (unsigned)(step->op == NF_OP_KEEP) << step->slot;
        is_even =
            is_even && (even_slots >> step->slot & 1) &&
            (step->operand == NF_NO_OPERAND || is_same_in_group(&pass->operands[step->operand]));
    }
    return is_even;
}

/* The gradient of a sum or a mean needs no record, unless that of a later step needs the result. */
static bool needs_records(const nf_backward_pass *pass)
{
    const nf_pass *forward = &pass->forward;
    bool needs = forward->statistic != NF_STAT_SUM && forward->statistic != NF_STAT_MEAN;
    for (int i = forward->steps_before; i < forward->step_count; i++) {
        const nf_pass_step *step = &forward->steps[i];
        const bool is_constant = step->operand == NF_NO_OPERAND
                                     ? !step->slot
                                     : !pass->gradients[step->operand].view.data;
        needs |= !(step->op == NF_OP_ADD || step->op == NF_OP_SUB ||
                   (step->op == NF_OP_MUL && is_constant));
    }
    return needs;
}

/* Lets a cluster hold each group that is one row of vectors. Its blocks could not fold the sums of
 * several rows, such as those of a GroupNorm's channels, which would cost most of the gain. */
static nf_status allow_clusters(nf_queue *queue, nf_back_pass *back)
{
    const nf_pass *pass = &back->pass.forward;
    if (!back->device->has_clusters || back->vector == 1 || back->width || pass->size[NF_R0] > 1 ||
        back->pass.sums_source != NF_SUMS_OWN)
        return NF_OK;
    NF_TRY(back->device->driver->cluster_limit(queue, &back->max_cluster));
    back->max_cluster = (nf_u32)nf_smaller(back->max_cluster, NF_PORTABLE_CLUSTER);
    return NF_OK;
}

/* The first walk also gives the gradients after the statistic that it sums well. */
static nf_status choose_walks(nf_queue *queue, const nf_backward_pass *pass, plan *p)
{
    nf_view_backward((nf_gpu_device *)queue->device, pass, &p->back);
    p->early = p->late = 0;
    for (int i = 0; i < pass->forward.operand_count; i++)
        p->late |= (unsigned)(pass->gradients[i].view.data != NULL) << i;

    p->is_even = has_even_gradient(&pass->forward);
    p->splits = needs_sums(pass) && !p->is_even;
    if (p->splits) {
        NF_TRY(nf_choose_walk(&p->back, NF_GROUP_SUMS, &p->first));
        p->splits = !p->first.resident;
    }
    if (p->splits)
        NF_TRY(allow_clusters(queue, &p->back));
    if (p->back.max_cluster > 1) {
        NF_TRY(nf_choose_walk(&p->back, NF_GROUP_SUMS, &p->first));
        p->splits = !p->first.resident;
    }
    for (int i = pass->forward.steps_before; p->splits && i < pass->forward.step_count; i++) {
        const int operand = pass->forward.steps[i].operand;
        if (operand != NF_NO_OPERAND && nf_operand_sum(&p->back, operand) >> p->first.axis & 1)
            p->early |= 1U << operand;
    }
    p->late &= ~p->early;
    return nf_choose_walk(&p->back, p->late, &p->last);
}

/* Scratch for so many floats for each group of the pass as it was given. */
static nf_view take_groups(plan *p, const nf_pass *pass, int64_t floats)
{
    const int64_t line = pass->size[NF_K2] * floats;
    const nf_view view = {p->scratch.data,
                          p->scratch.offset + p->scratch_bytes,
                          NF_F32,
                          {pass->size[NF_K1] * line, line, floats}};
    nf_reserve_scratch(&p->scratch_bytes, nf_pass_groups(pass) * floats * (int64_t)sizeof(float));
    return view;
}

/* The forward pass as far as its statistic. Its stores stand for gradients, and go. */
static void plan_statistic(const nf_pass *pass, plan *p)
{
    nf_pass *forward = &p->statistic;
    *forward = *pass;
    forward->y = (nf_view){0};
    forward->step_count = forward->operand_count = 0;
    for (int i = 0; i < pass->steps_before; i++) {
        nf_pass_step step = pass->steps[i];
        if (step.op == NF_OP_STORE)
            continue;
        if (step.operand != NF_NO_OPERAND) {
            forward->operands[forward->operand_count] = pass->operands[step.operand];
            step.operand = forward->operand_count++;
        }
        forward->steps[forward->step_count++] = step;
    }
    forward->steps_before = forward->step_count;
    forward->records_given = false;
    forward->records = p->back.pass.forward.records = take_groups(p, pass, RECORD_FLOATS);
}

/* Every kernel waits for the one before it, so all but the call's first may start early. */
static nf_gpu_launch *add_launch(plan *p)
{
    nf_gpu_launch *launch = memset(&p->launches[p->count], 0, sizeof *launch);
    launch->overlaps = p->count++ > 0;
    return launch;
}

/* A walk's launch and its merge, while they are being filled. */
typedef struct pair {
    const nf_walk *walk;
    nf_gpu_launch *launch, *merge;
} pair;

/* Has the walk leave partial sums in `tensor`, as its kept sum number `index`. */
static nf_partials add_sum(plan *p, const pair *to, int index, int tensor, unsigned summed)
{
    const nf_partials partials = nf_place_partials(&p->back, to->walk, summed, &p->scratch_bytes);
    nf_bind_partials(p->back.device, &partials, p->scratch, tensor, to->launch);
    to->launch->backward.kept |= partials.format & NF_FORMAT_KEPT ? 1U << index : 0;
    return partials;
}

static nf_status add_group_sums(plan *p, const pair *to)
{
    const int64_t width = p->back.width;
    const unsigned summed = 1U << NF_R0 | (width ? 0 : 1U << NF_R1);
    nf_gradient_view target = {.view = p->back.pass.sums};
    target.view.dtype = NF_F32;
    target.view.stride[NF_R1] = target.view.stride[NF_K2];
    const nf_partials s0 = add_sum(p, to, NF_KEPT_S0, NF_BACK_S0, summed);
    const nf_partials s1 = add_sum(p, to, NF_KEPT_S1, NF_BACK_S1, summed);
    NF_TRY(nf_add_merge_job(p->back.device, &s0, width, p->scratch, &target, to->merge));
    target.view.offset += (int64_t)sizeof(float);
    return nf_add_merge_job(p->back.device, &s1, width, p->scratch, &target, to->merge);
}

/* Where rows lie end to end, the merge also sums each of them, or all at each position. */
static nf_status add_summed_gradient(plan *p, const pair *to, int operand, int tensor)
{
    const nf_back_pass *back = &p->back;
    const int index = NF_KEPT_GRADIENTS + tensor - to->launch->backward.first_gradient;
    if (nf_bind_whole_sum(back, to->walk, operand, tensor, to->launch)) {
        const bool is_kept = to->launch->backward.formats[tensor] & NF_FORMAT_KEPT;
        to->launch->backward.kept |= is_kept ? 1U << index : 0;
        return NF_OK;
    }
    nf_partials partials = add_sum(p, to, index, tensor, nf_operand_sum(back, operand));
    if (back->by_position >> operand & 1) {
        partials.summed |= 1U << NF_K2;
        partials.extent[NF_K2] = partials.extent[NF_R1] / back->width;
        partials.extent[NF_R1] = back->width;
    }
    return nf_add_merge_job(back->device, &partials, back->by_row >> operand & 1 ? back->width : 1,
                            p->scratch, &back->pass.gradients[operand], to->merge);
}

static nf_status add_gradients(plan *p, const pair *to, unsigned operands)
{
    const nf_backward_pass *pass = &p->back.pass;
    int tensor = to->launch->backward.first_gradient;
    for (int i = 0; i < pass->forward.step_count; i++) {
        const int operand = pass->forward.steps[i].operand;
        if (operand == NF_NO_OPERAND || !(operands >> operand & 1))
            continue;
        if (nf_operand_sum(&p->back, operand))
            NF_TRY(add_summed_gradient(p, to, operand, tensor));
        else
            nf_bind_gradient(&p->back, &pass->gradients[operand], tensor, to->launch);
        to->launch->backward.steps[i].gradient = (unsigned char)tensor++;
    }
    return NF_OK;
}

static nf_status add_walk(plan *p, const nf_walk *walk, unsigned work, unsigned operands)
{
    pair to = {walk, add_launch(p), NULL};
    to.merge = add_launch(p);
    nf_bind_walk(&p->back, walk, work, to.launch);
    if ((work & NF_WORK_SUMS) && !walk->resident)
        NF_TRY(add_group_sums(p, &to));
    if ((work & NF_WORK_PASSES) && p->back.pass.dx.view.data)
        nf_bind_gradient(&p->back, &p->back.pass.dx, NF_BACK_DX, to.launch);
    NF_TRY(add_gradients(p, &to, operands));
    p->count -= to.merge->blocks == 0;
    return NF_OK;
}

/* A team that measures its group also sums it: the barrier of that separates its trips. */
static unsigned work_of_last_walk(const nf_backward_pass *pass, const plan *p)
{
    unsigned work = nf_passes_statistic(pass) ? NF_WORK_PASSES : 0;
    if (pass->forward.statistic == NF_STAT_NONE)
        return work;
    work |= pass->sums_source == NF_SUMS_ZERO    ? NF_WORK_CONSTANT
            : pass->sums_source == NF_SUMS_GIVEN ? NF_WORK_GIVEN_SUMS
                                                 : 0;
    if (!p->last.resident && p->is_even)
        return work | NF_WORK_CONSTANT | NF_WORK_REVERSE;
    if (!p->last.resident)
        return work | (p->splits ? NF_WORK_REVERSE : 0);
    if (!pass->forward.records.data && !p->last.cluster)
        return work | NF_WORK_MEASURES | NF_WORK_SUMS;
    return work | (needs_sums(pass) ? NF_WORK_SUMS : 0);
}

/* Plans the launches, with their general kernels. The forward pass's scratch comes after theirs. */
static nf_status plan_pass(nf_queue *queue, const nf_backward_pass *pass, nf_address scratch,
                           plan *p)
{
    nf_relayout_backward(queue, &pass, scratch, &p->relayout);
    const nf_pass *forward = &pass->forward;
    p->scratch = scratch;
    p->scratch_bytes = p->relayout.bytes;
    p->count = 0;
    NF_TRY(choose_walks(queue, pass, p));
    p->measures = forward->statistic != NF_STAT_NONE && !forward->records.data &&
                  (!p->last.resident || p->last.cluster);
    if (p->measures)
        plan_statistic(forward, p);
    p->measures = p->measures && needs_records(pass);
    if (p->splits && pass->sums_source == NF_SUMS_OWN)
        p->back.pass.sums = take_groups(p, forward, SUM_FLOATS);
    if (p->splits)
        NF_TRY(add_walk(p, &p->first, NF_WORK_SUMS, p->early));
    if (!p->splits || p->late || pass->dx.view.data)
        NF_TRY(add_walk(p, &p->last, work_of_last_walk(pass, p), p->late));
    return NF_OK;
}

static nf_status provide_kernels(nf_queue *queue, nf_purpose purpose, plan *p)
{
    for (nf_gpu_launch *launch = p->launches; launch < p->launches + p->count; launch++) {
        if (!nf_runs_chain(launch))
            continue;
        nf_key key;
        nf_backward_key(p->back.device, launch, &key);
        NF_TRY(nf_provide_kernel(queue, &key, purpose, launch));
        nf_make_room_in_shared(launch);
    }
    return NF_OK;
}

nf_status nf_gpu_unreducible(nf_queue *queue, const nf_backward_pass *pass, unsigned *operands)
{
    plan p;
    *operands = 0;
    nf_relayout_backward(queue, &pass, nf_gpu_planned_scratch(), &p.relayout);
    NF_TRY(choose_walks(queue, pass, &p));
    for (unsigned rest = p.late; rest; rest &= rest - 1) {
        const unsigned summed = nf_operand_sum(&p.back, __builtin_ctz(rest));
        if (summed && nf_values_in_partial(&p.back, &p.last, summed) == 1)
            *operands |= rest & -rest;
    }
    return NF_OK;
}

nf_status nf_gpu_measure_backward(nf_queue *queue, const nf_backward_pass *pass,
                                  size_t *scratch_bytes)
{
    plan p;
    size_t forward = 0;
    NF_TRY(plan_pass(queue, pass, nf_gpu_planned_scratch(), &p));
    if (p.measures)
        NF_TRY(nf_gpu_measure_pass(queue, &p.statistic, &forward));
    *scratch_bytes = (size_t)p.scratch_bytes + forward;
    return NF_OK;
}

nf_status nf_gpu_holds_backward(nf_queue *queue, const nf_backward_pass *pass, bool *holds)
{
    nf_back_pass back;
    nf_walk walk;
    nf_view_backward(nf_gpu_device_of(queue), pass, &back);
    NF_TRY(nf_choose_walk(&back, NF_GROUP_SUMS, &walk));
    *holds = walk.resident;
    return NF_OK;
}

nf_status nf_gpu_load_backward(nf_queue *queue, const nf_backward_pass *pass)
{
    plan p;
    NF_TRY(plan_pass(queue, pass, nf_gpu_planned_scratch(), &p));
    NF_TRY(provide_kernels(queue, NF_TO_LOAD, &p));
    NF_TRY(nf_load_moves(queue, &p.relayout));
    return p.measures ? nf_gpu_load_pass(queue, &p.statistic) : NF_OK;
}

nf_status nf_gpu_run_backward(nf_queue *queue, const nf_backward_pass *pass, nf_address scratch)
{
    plan p;
    NF_TRY(plan_pass(queue, pass, scratch, &p));
    NF_TRY(provide_kernels(queue, NF_TO_RUN, &p));
    scratch.offset += p.scratch_bytes;
    NF_TRY(nf_run_moves(queue, &p.relayout, false));
    if (p.measures)
        NF_TRY(nf_gpu_run_pass(queue, &p.statistic, scratch));
    for (int i = 0; i < p.count; i++)
        NF_TRY(p.back.device->driver->launch(queue, &p.launches[i]));
    return nf_run_moves(queue, &p.relayout, true);
}

void nf_gpu_describe_backward(nf_queue *queue, const nf_backward_pass *pass, nf_text *text)
{
    plan p;
    if (plan_pass(queue, pass, nf_gpu_planned_scratch(), &p) != NF_OK ||
        provide_kernels(queue, NF_TO_LOAD, &p) != NF_OK) {
        nf_text_append(text, "no kernel: %s", nf_last_error());
        return;
    }
    const bool holds_groups = p.last.resident && pass->forward.statistic != NF_STAT_NONE;
    nf_text_append(text, "%s", p.splits ? "split" : holds_groups ? "resident" : "streamed");
    nf_text_append(text, "%s", p.last.cluster ? " in a cluster" : "");
    if (p.measures) {
        nf_text_append(text, ", the statistic again (");
        nf_gpu_describe_pass(queue, &p.statistic, text);
        nf_text_append(text, ")");
    }
    for (int i = 0; i < p.count; i++)
        nf_describe_launch(p.back.device, &p.launches[i], text);
    nf_describe_moves(&p.relayout, text);
}
