/* From the steps of a backward pass to programs. A program recomputes only the values that some
 * derivative reads, and goes back only as far as some gradient is wanted. */
#include "backend_cpu/backward/builder.h"

/* The steps from `begin` to `end` whose tensors have gradients, and all that pass one to a slot
 * which is kept from `begin` on. */
static uint64_t wanted_steps(const builder *b, int begin, int end)
{
    uint64_t steps = 0;
    for (int i = begin; i < b->pass->forward.step_count; i++) {
        const nf_pass_step *step = &b->pass->forward.steps[i];
        const bool wanted = step->slot ? step->op != NF_OP_KEEP && !nf_cpu_fills(step->op) &&
                                             b->keepers[step->slot] >= begin
                                       : i < end && step->operand != NF_NO_OPERAND &&
                                             b->pass->gradients[step->operand].view.data;
        steps |= (uint64_t)wanted << i;
    }
    return steps;
}

static void load_x(builder *b)
{
    nf_cpu_emit_load(
        b, nf_cpu_port_of(b, NF_CPU_X, &b->pass->forward.x, NF_CPU_READS | NF_CPU_ANY_DTYPE));
}

static void load_dy(builder *b)
{
    nf_cpu_emit_load(
        b, nf_cpu_port_of(b, NF_CPU_DY, &b->pass->forward.y, NF_CPU_READS | NF_CPU_ANY_DTYPE));
}

static void finish(builder *b)
{
    const bool has_dx = b->pass->dx.view.data != NULL;
    nf_cpu_go_back(b, 0, b->pass->forward.steps_before, has_dx);
    if (has_dx)
        nf_cpu_write_gradient(b, NF_CPU_DX, &b->pass->dx);
}

static void build_pointwise(builder *b)
{
    const nf_pass *forward = &b->pass->forward;
    b->wanted = wanted_steps(b, 0, forward->step_count);
    const uint64_t kept = nf_cpu_inputs_read(b, 0, forward->step_count, true);
    if (kept) {
        load_x(b);
        nf_cpu_go_out(b, 0, 0, kept);
    }
    load_dy(b);
    finish(b);
}

/* Whether the way back through these steps takes longer than storing and loading its result. */
static bool is_dear(const builder *b, int begin, int end)
{
    uint64_t steps = nf_cpu_inputs_read(b, begin, end, true);
    for (int i = begin; i < end; i++) {
        const enum nf_op op = b->pass->forward.steps[i].op;
        steps |= (uint64_t)(op == NF_CPU_OP_ROTATE || op == NF_OP_DROP) << i;
    }
    return steps &&
           (steps & (steps - 1) || b->pass->forward.steps[__builtin_ctzll(steps)].op != NF_OP_RELU);
}

/* What the steps after the main statistic pass to slots that were kept before it. */
typedef struct shares {
    uint64_t steps;
    unsigned slots;
} shares;

static shares shares_across(const builder *b)
{
    const nf_pass *forward = &b->pass->forward;
    shares found = {0};
    for (int i = forward->steps_before; i < forward->step_count; i++) {
        const nf_pass_step *step = &forward->steps[i];
        if (step->slot && !nf_cpu_fills(step->op) &&
            b->keepers[step->slot] < forward->steps_before) {
            found.steps |= UINT64_C(1) << i;
            found.slots |= 1U << step->slot;
        }
    }
    return found;
}

/* Stores g and the slots' gradients so far, for the second visit. */
static void hold_gradients(builder *b, unsigned slots)
{
    nf_cpu_hold(b, NF_CPU_HELD_G);
    for (int role = NF_CPU_HELD_SHARES; slots; slots &= slots - 1, role++) {
        nf_cpu_emit_load(b, b->slot_gradients[__builtin_ctz(slots)]);
        nf_cpu_hold(b, role);
    }
}

static void resume_gradients(builder *b, unsigned slots)
{
    nf_cpu_emit_load(b, nf_cpu_held_port(b, NF_CPU_HELD_G));
    for (int role = NF_CPU_HELD_SHARES; slots; slots &= slots - 1, role++)
        b->slot_gradients[__builtin_ctz(slots)] = nf_cpu_held_port(b, role);
}

static bool only_masks(const nf_pass *forward, int first)
{
    bool masks = true;
    for (int i = first; i < forward->step_count; i++)
        masks &= forward->steps[i].op == NF_OP_RELU || nf_cpu_fills(forward->steps[i].op);
    return masks;
}

/* The step after the statistic that adds a residual, if the first visit writes its gradient without
 * rounding; or -1. That is g, so later visits can start from it, and read fewer tensors. */
static int residual_step(const builder *b)
{
    const nf_pass *forward = &b->pass->forward;
    const nf_cpu_backward_plan *plan = &b->visitor->job->plan;
    if (nf_cpu_has_slabs(&plan->slabs) || plan->rotates || forward->inner_count)
        return -1;
    for (int i = forward->steps_before; i + 1 < forward->step_count; i++) {
        const nf_pass_step *step = &forward->steps[i];
        if (step->op != NF_OP_ADD || step->operand == NF_NO_OPERAND)
            continue;
        const nf_gradient_view *g = &b->pass->gradients[step->operand];
        if (g->view.data && !g->accumulates && !plan->partials[step->operand].axes &&
            (g->view.dtype == NF_F32 ||
             (g->view.dtype == forward->y.dtype && only_masks(forward, i + 1))))
            return forward->slot_count == 0 ? i : -1;
    }
    return -1;
}

static void resume_at_residual(builder *b, int index)
{
    const nf_pass *forward = &b->pass->forward;
    const nf_view *g = &b->pass->gradients[forward->steps[index].operand].view;
    const int before = forward->steps_before;
    nf_cpu_go_out(b, before, before, nf_cpu_inputs_read(b, before, index, true));
    nf_cpu_emit_load(b, nf_cpu_port_of(b, NF_CPU_RESIDUAL_G, g, NF_CPU_READS | NF_CPU_ANY_DTYPE));
    nf_cpu_go_back(b, before, index, true);
}

/* Whether n is dearer to make again than to store and load. */
static bool is_n_dear(const nf_pass *forward)
{
    const bool is_norm = forward->statistic == NF_STAT_MOMENTS ||
                         forward->statistic == NF_STAT_RMS || forward->statistic == NF_STAT_L2;
    return forward->statistic == NF_STAT_SOFTMAX || (is_norm && forward->steps_before > 1);
}

/* The first visit draws the bits of one dropout before the statistic for both. */
static void hold_mask(builder *b, int visit)
{
    const nf_pass *forward = &b->pass->forward;
    int index = 0;
    while (index < forward->steps_before && forward->steps[index].op != NF_OP_DROP)
        index++;
    if (index == forward->steps_before || b->visitor->job->plan.has_exponentials)
        return;
    if (visit == 0) {
        nf_cpu_emit_load(b, nf_cpu_operand_port(b, index));
        nf_cpu_hold(b, NF_CPU_HELD_MASK);
    }
    b->held_mask = index;
}

/* Goes out from x through the main statistic. The way back will reach step `begin`. */
static void go_out_to_n(builder *b, int begin, bool holds_n)
{
    statistic *s = &b->statistics[0];
    const int before = b->pass->forward.steps_before;
    const bool has_exponentials = b->visitor->job->plan.has_exponentials;
    const uint64_t kept =
        nf_cpu_inputs_read(b, 0, begin, false) | nf_cpu_inputs_read(b, begin, before, true);
    const bool has_n = has_exponentials || (holds_n && s->crosses);
    if (kept || !has_n) {
        load_x(b);
        nf_cpu_go_out(b, 0, has_n ? 0 : before, kept);
    }
    if (!has_n) {
        nf_cpu_go_through(b, s, holds_n);
        return;
    }
    nf_cpu_emit_load(b, nf_cpu_held_port(b, NF_CPU_HELD_N));
    if (has_exponentials && !s->crosses) {
        nf_cpu_emit(b, NF_OP_MUL, nf_cpu_table_port(b, s, NF_CPU_SCALE), NULL);
        nf_cpu_hold(b, NF_CPU_HELD_N);
    }
    nf_cpu_keep_n(b, s);
}

/* Says what the visit does at each statistic, and gives the one that it sums, if any. */
static statistic *assign_statistics(builder *b, int visit)
{
    const nf_pass *forward = &b->pass->forward;
    const nf_cpu_backward_plan *plan = &b->visitor->job->plan;
    statistic *summed = NULL;
    for (int at = 0; at <= forward->inner_count; at++) {
        const int number = nf_cpu_statistic_of_visit(forward, at);
        statistic *s = &b->statistics[number];
        s->number = number;
        float eps;
        s->kind = nf_cpu_kind_of_statistic(forward, number, &eps);
        s->sums = at == visit && plan->sums;
        s->crosses = (at < visit || !plan->twice) && nf_passes_statistic(b->pass);
        summed = s->sums ? s : summed;
    }
    return summed;
}

/* The first step that a visit goes back through. */
static int reach_of_visit(const nf_pass *forward, int visit)
{
    return visit == 0 ? forward->steps_before
                      : nf_cpu_inner_step(forward, nf_cpu_statistic_of_visit(forward, visit)) + 1;
}

static void build_visit(builder *b, int visit)
{
    const nf_pass *forward = &b->pass->forward;
    const nf_cpu_backward_plan *plan = &b->visitor->job->plan;
    const int before = forward->steps_before, count = forward->step_count;
    const statistic *summed = assign_statistics(b, visit), *last = &b->statistics[0];
    const int begin = last->crosses && visit == 0 ? 0 : reach_of_visit(forward, visit);

    /* What is dear to recompute waits in the workspace, if it fits. */
    const bool holds_n = plan->holds && is_n_dear(forward);
    const shares across = shares_across(b);
    const bool holds_g =
        plan->holds && is_dear(b, before, count) &&
        __builtin_popcount(across.slots) <= (plan->holds_all ? NF_CPU_MAX_HELD_SHARES : 0);
    if (plan->holds_all)
        hold_mask(b, visit);

    b->wanted = wanted_steps(b, begin, visit == 0 ? count : reach_of_visit(forward, visit - 1));
    b->wanted |= holds_g ? across.steps : 0;
    go_out_to_n(b, begin, holds_n);
    const int residual = visit > 0 ? residual_step(b) : -1;
    if (holds_g && visit > 0) {
        resume_gradients(b, across.slots);
    } else if (residual >= 0) {
        resume_at_residual(b, residual);
    } else {
        nf_cpu_go_out(b, before, before, nf_cpu_inputs_read(b, before, count, true));
        load_dy(b);
        nf_cpu_go_back(b, before, count, last->crosses || plan->sums);
    }
    if (summed == last)
        nf_cpu_sum_groups(b, last);
    if (visit == 0 && holds_g)
        hold_gradients(b, across.slots);
    if (!last->crosses)
        return;
    nf_cpu_cross(b, last);
    if (summed && summed != last) {
        nf_cpu_go_back(b, begin, before, true);
        nf_cpu_sum_groups(b, summed);
    } else {
        finish(b);
    }
}

/* Takes each group's dy back to its result, in the place of its S0. */
static void build_by_group(builder *b)
{
    nf_cpu_visitor *visitor = b->visitor;
    const int before = b->pass->forward.steps_before, count = b->pass->forward.step_count;
    float *results = nf_cpu_coefficient_table(visitor->workspace, 0).scale;
    float *sums = visitor->workspace->backward.piece_sums[0];
    visitor->by_group.result = (nf_cpu_port){(char *)results, sizeof(float), .kind = NF_F32};
    visitor->by_group.g = (nf_cpu_port){(char *)sums, sizeof(float), .kind = NF_F32};
    const uint64_t kept = nf_cpu_inputs_read(b, before, count, true);
    if (kept) {
        visitor->used |= UINT64_C(1) << NF_CPU_SCALE;
        nf_cpu_emit_load(b, &visitor->by_group.result);
        nf_cpu_go_out(b, before, before, kept);
    }
    nf_cpu_emit_load(b, &visitor->by_group.g);
    nf_cpu_go_back(b, before, count, true);
    nf_cpu_emit(b, NF_OP_STORE, &visitor->by_group.g, NULL);
}

static void build(nf_cpu_visitor *visitor, int number)
{
    nf_cpu_visit *visit = &visitor->visits[number];
    builder b = {.visitor = visitor, .pass = visitor->job->pass, .visit = visit, .held_mask = -1};
    const nf_pass *forward = &b.pass->forward;
    for (int i = 0; i < forward->step_count; i++) {
        if (forward->steps[i].op == NF_OP_KEEP)
            b.keepers[forward->steps[i].slot] = i;
    }
    visit->roles = 0;
    visit->rotation_count = 0;
    visit->program.length = visit->program.total_count = 0;
    if (forward->statistic == NF_STAT_NONE)
        build_pointwise(&b);
    else if (number == 0 && visitor->job->plan.sums_by_group)
        build_by_group(&b);
    else
        build_visit(&b, number);
    nf_cpu_emit(&b, NF_CPU_OP_END, NULL, NULL);
    if (!nf_cpu_is_layer(b.pass))
        nf_cpu_prune(visitor, visit);
    nf_cpu_find_layer(visitor, visit);
    visitor->used |= visit->roles;
}

/* The way back through a sum or a mean is the same whatever was added up. Only the resident method
 * has all visits at hand to tell that no other step needs the result. */
static bool skips_statistic(const nf_cpu_visitor *visitor)
{
    const nf_pass *forward = &visitor->job->pass->forward;
    return (forward->statistic == NF_STAT_SUM || forward->statistic == NF_STAT_MEAN) &&
           !forward->inner_count && !visitor->job->plan.split && !visitor->job->records.data &&
           !(visitor->used >> NF_CPU_SCALE & 1);
}

void nf_cpu_open_visitor(nf_cpu_visitor *visitor, const nf_cpu_backward_job *job,
                         nf_cpu_workspace *workspace, int first, int end)
{
    visitor->job = job;
    visitor->workspace = workspace;
    visitor->bound = visitor->used = 0;
    visitor->stage_count = 0;
    visitor->before_is_open = false;
    for (int visit = first; visit < end; visit++)
        build(visitor, visit);
    visitor->skips_statistic = skips_statistic(visitor);
    for (int visit = first; visit < end; visit++)
        nf_cpu_add_lookouts(visitor, &visitor->visits[visit]);
}
