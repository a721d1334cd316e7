/* What makes a finished program faster: pruning, compiled loops that can stand in for it, and
 * prefetching. */
#include "backend_cpu/backward/job.h"

/* Pruning -------------------------------------------------------------------------------------- */

_Static_assert(NF_CPU_TAPES <= 64, "a mask has a bit for each tape");

static uint64_t tape_bit(const nf_cpu_visitor *visitor, const nf_cpu_port *port)
{
    const uintptr_t tape = ((uintptr_t)port - (uintptr_t)visitor->tapes) / sizeof *port;
    return tape < NF_CPU_TAPES ? UINT64_C(1) << tape : 0;
}

static uint64_t role_bit(const nf_cpu_visitor *visitor, const nf_cpu_port *port)
{
    const uintptr_t role = ((uintptr_t)port - (uintptr_t)visitor->ports) / sizeof *port;
    return role < NF_CPU_ROLES ? UINT64_C(1) << role : 0;
}

/* What the rest of a program reads. */
typedef struct liveness {
    uint64_t tapes, roles;
    bool registers;
} liveness;

/* Moves back over an instruction, and says whether it is needed. */
static bool is_needed(const nf_cpu_visitor *visitor, const nf_cpu_order *order, liveness *live)
{
    const int op = order->op;
    const bool writes = op == NF_OP_KEEP || op == NF_OP_STORE;
    const uint64_t tape = tape_bit(visitor, order->t);
    if (writes && tape) {
        if (!(live->tapes & tape))
            return false;
        live->tapes &= ~tape;
    } else if (live->registers || writes || op == NF_CPU_OP_SUM || op == NF_CPU_OP_SUM_PRODUCT) {
        const nf_cpu_port *v = op > NF_CPU_OP_SUM ? order->v : NULL; /* steps leave theirs unread */
        live->tapes |= tape | tape_bit(visitor, v);
        live->roles |= role_bit(visitor, order->t) * (op == NF_CPU_OP_NORMALIZE ? 7 : 1) |
                       role_bit(visitor, v);
    } else {
        return false;
    }
    live->registers = op != NF_OP_LOAD;
    return true;
}

/* Drops the instructions and the rotations whose results nothing reads. The way out computes each
 * slot's value and n, though the way back through a sum needs neither. */
void nf_cpu_prune(const nf_cpu_visitor *visitor, nf_cpu_visit *visit)
{
    nf_cpu_order *const first = visit->program.orders, *const end = first + visit->program.length;
    nf_cpu_order *kept = end - 1;
    struct nf_cpu_rotation *const last_rotation = visit->rotations + visit->rotation_count;
    struct nf_cpu_rotation *rotation = last_rotation, *kept_rotation = last_rotation;
    liveness live = {0};
    for (const nf_cpu_order *order = kept; order-- > first;) {
        if (order->op == NF_CPU_OP_END) {
            /* The tape that is turned is written just before the part ends. */
            if (!(live.tapes & tape_bit(visitor, order[-1].t))) {
                rotation--;
                continue;
            }
            *--kept_rotation = *--rotation;
            kept_rotation->next = (int)(kept - end);
        } else if (!is_needed(visitor, order, &live)) {
            continue;
        }
        *--kept = *order;
    }
    visit->roles = live.roles;
    visit->program.length = (int)(end - kept);
    memmove(first, kept, (size_t)visit->program.length * sizeof *first);
    visit->rotation_count = (int)(last_rotation - kept_rotation);
    for (int i = 0; i < visit->rotation_count; i++) {
        visit->rotations[i] = kept_rotation[i];
        visit->rotations[i].next += visit->program.length;
    }
}

/* Layers --------------------------------------------------------------------------------------- */

typedef struct layer_steps {
    int stored, weight, bias, residual, mask; /* operands */
    int activation;
    bool rounds;
    const float *weight_offset;
} layer_steps;

static bool read_layer_steps(const nf_pass *pass, layer_steps *found)
{
    *found = (layer_steps){NF_NO_OPERAND, NF_NO_OPERAND, NF_NO_OPERAND,
                           NF_NO_OPERAND, NF_NO_OPERAND, .activation = NF_OP_COUNT};
    const nf_pass_step *step = pass->steps, *const end = step + pass->step_count;
    if (pass->steps_before == 1 && step->op == NF_OP_STORE)
        found->stored = step++->operand;
    else if (pass->steps_before > 0)
        return false;
    found->rounds = step < end && step->op == NF_OP_ROUND_BF16 && pass->x.dtype == NF_BF16;
    step += found->rounds;
    if (step < end && step->op == NF_OP_MUL_OFFSET)
        found->weight_offset = &step->a;
    if (step < end && (step->op == NF_OP_MUL || found->weight_offset) &&
        step->operand != NF_NO_OPERAND)
        found->weight = step++->operand;
    if (step < end && step->op == NF_OP_ADD && step->operand != NF_NO_OPERAND)
        found->bias = step++->operand;
    if (step < end && step->op == NF_OP_ADD && step->operand != NF_NO_OPERAND)
        found->residual = step++->operand;
    const bool masks =
        step < end && step->op == NF_OP_FILL_UNLESS && step->operand != NF_NO_OPERAND;
    if (step < end && (step->op == NF_OP_RELU || step->op == NF_OP_SILU || masks) &&
        !found->rounds && !found->weight_offset) {
        found->activation = masks ? NF_OP_RELU : (int)step->op;
        found->mask = step++->operand;
    }
    return step == end && (pass->statistic == NF_STAT_MOMENTS || pass->statistic == NF_STAT_RMS);
}

bool nf_cpu_is_layer_weight(const nf_backward_pass *pass, int operand)
{
    layer_steps steps;
    return read_layer_steps(&pass->forward, &steps) &&
           (operand == steps.weight || operand == steps.bias);
}

bool nf_cpu_is_layer(const nf_backward_pass *pass)
{
    layer_steps steps;
    return read_layer_steps(&pass->forward, &steps);
}

static const nf_cpu_port *port_in(const nf_cpu_visitor *visitor, const nf_cpu_visit *visit,
                                  int first_role, int index)
{
    const bool used = index != NF_NO_OPERAND && visit->roles >> (first_role + index) & 1;
    return used ? &visitor->ports[first_role + index] : NULL;
}

static bool is_absent_or(const nf_cpu_port *port, int kind)
{
    return !port || port->kind == kind;
}

static bool all_are(int kind, const nf_cpu_port *a, const nf_cpu_port *b, const nf_cpu_port *c,
                    const nf_cpu_port *d)
{
    return is_absent_or(a, kind) && is_absent_or(b, kind) && is_absent_or(c, kind) &&
           is_absent_or(d, kind);
}

/* Whether there are loops for a dy whose dtype is not x's. */
static bool may_mix(const nf_cpu_layer *l)
{
    const int x = l->x->kind, dy = l->dy->kind, tables = l->scale->kind;
    return l->activation != NF_OP_SILU && !l->scalar_weights &&
           ((x == NF_F32 && dy == NF_BF16 && tables == NF_CPU_SCALAR && !l->rounds) ||
            (x == NF_BF16 && dy == NF_F32 && tables == NF_F32));
}

static bool has_instance(const nf_cpu_layer *l)
{
    const int dtype = l->x->kind;
    const bool spreads = l->scale->kind == NF_CPU_SPREAD;
    if (spreads && (l->activation != NF_OP_COUNT || !all_are(NF_F32, l->s0, l->s1, NULL, NULL)))
        return false;
    return dtype != NF_CPU_SCALAR &&
           all_are(dtype, l->dx, l->residual, l->d_residual, l->dx_addend) &&
           (is_absent_or(l->mask, NF_F32) || l->mask->kind == dtype) &&
           (l->has_g || l->dy->kind == dtype || may_mix(l)) && (!l->dx || l->f1) &&
           (spreads || all_are(l->scale->kind, l->s0, l->s1, l->f0, l->f1)) &&
           (l->scalar_weights || all_are(NF_F32, l->weight, l->bias, l->d_weight, l->d_bias));
}

void nf_cpu_find_layer(const nf_cpu_visitor *visitor, nf_cpu_visit *visit)
{
    const nf_backward_pass *pass = visitor->job->pass;
    nf_cpu_layer *l = &visit->program.layer;
    layer_steps steps;
    l->sums = l->crosses = false;
    if (!read_layer_steps(&pass->forward, &steps))
        return;
#define PORT(role) port_in(visitor, visit, role, 0)
    const nf_cpu_port *dy = PORT(NF_CPU_DY) ? PORT(NF_CPU_DY) : PORT(NF_CPU_RESIDUAL_G);
    *l = (nf_cpu_layer){.has_g = !dy,
                        .activation = PORT(NF_CPU_RESIDUAL_G) ? NF_OP_COUNT : steps.activation,
                        .rounds = steps.rounds,
                        .weight_offset = steps.weight_offset,
                        .x = PORT(NF_CPU_X),
                        .dy = dy ? dy : PORT(NF_CPU_HELD_G),
                        .dx = PORT(NF_CPU_DX),
                        .held_g = PORT(NF_CPU_HELD_G),
                        .shift = PORT(NF_CPU_SHIFT),
                        .scale = PORT(NF_CPU_SCALE),
                        .offset = PORT(NF_CPU_OFFSET),
                        .f0 = PORT(NF_CPU_FACTOR_0),
                        .f1 = PORT(NF_CPU_FACTOR_1),
                        .s0 = PORT(NF_CPU_S0),
                        .s1 = PORT(NF_CPU_S1),
                        .weight = port_in(visitor, visit, NF_CPU_OPERANDS, steps.weight),
                        .bias = port_in(visitor, visit, NF_CPU_OPERANDS, steps.bias),
                        .d_weight = port_in(visitor, visit, NF_CPU_GRADIENTS, steps.weight),
                        .d_bias = port_in(visitor, visit, NF_CPU_GRADIENTS, steps.bias),
                        .residual = port_in(visitor, visit, NF_CPU_OPERANDS, steps.residual),
                        .d_residual = port_in(visitor, visit, NF_CPU_GRADIENTS, steps.residual),
                        .dx_addend = port_in(visitor, visit, NF_CPU_OPERANDS, steps.stored),
                        .mask = port_in(visitor, visit, NF_CPU_OPERANDS, steps.mask)};
#undef PORT
    if (!l->x || !l->dy || !l->scale)
        return;
    l->scalar_weights = l->scale->kind == NF_CPU_SCALAR &&
                        all_are(NF_CPU_SCALAR, l->weight, l->bias, l->d_weight, l->d_bias);
    const nf_cpu_partials *partials = visitor->job->plan.partials;
    const bool summed =
        (!l->d_weight || partials[steps.weight].axes) && (!l->d_bias || partials[steps.bias].axes);
    const bool writes_residual = !l->d_residual || (!partials[steps.residual].axes &&
                                                    !pass->gradients[steps.residual].accumulates);
    if (summed && writes_residual && !port_in(visitor, visit, NF_CPU_GRADIENTS, steps.mask) &&
        has_instance(l) && !(l->dx && pass->dx.accumulates)) {
        l->sums = l->s1 || l->d_weight || l->d_bias || l->d_residual;
        l->crosses = l->dx != NULL;
    }
}

/* Prefetching ---------------------------------------------------------------------------------- */

/* A thread finishes the bands of a task before it goes to the next task. */
static int64_t to_next_band(const nf_cpu_backward_plan *plan, const nf_view *view)
{
    const bool has_several =
        values_along(plan->task, NF_CPU_KEPT) > values_along(plan->band, NF_CPU_KEPT);
    const int axis = axis_of_travel(
        plan->whole.geometry, has_several ? plan->task : plan->whole.size, plan->band, NF_CPU_KEPT);
    return axis == NF_R1 ? 0 : view->stride[axis] * plan->band[axis];
}

static int64_t a_little_on(const nf_cpu_backward_plan *plan, const nf_view *view)
{
    const int64_t values = NF_CPU_PREFETCH_BYTES / 2 / element_bytes(view->dtype);
    const int64_t tile = values_along(plan->tile, NF_CPU_ALL_AXES);
    const int axis = axis_of_travel(plan->whole.geometry, plan->task, plan->tile, NF_CPU_ALL_AXES);
    if (axis == NF_R1 || view->stride[axis] * plan->tile[axis] == tile)
        return values;
    return view->stride[axis] * plan->tile[axis] * divide_up(values, tile);
}

static bool is_output(int role)
{
    return role == NF_CPU_DX || role >= NF_CPU_GRADIENTS;
}

/* Whether a role is a whole tensor that goes through the cache. That includes the gradients which
 * are not streamed, since a store that misses holds up all those behind it, the tapes' too. */
static bool comes_from_afar(const nf_cpu_visitor *visitor, int role)
{
    const nf_cpu_binding *binding = &visitor->bindings[role];
    return (role <= NF_CPU_DX || role >= NF_CPU_OPERANDS) && !(binding->use & NF_CPU_STREAMS) &&
           !binding->stage && visitor->ports[role].kind != NF_CPU_SCALAR &&
           !nf_summed_axes(&visitor->job->plan.statistic, &binding->view) &&
           !nf_cpu_is_buffered(&visitor->workspace->slabs, &binding->view);
}

/* Memory stays busy if the next band arrives during all the work on this one: x during the first
 * visit, and the rest during the second. The first also asks for this band's dx. If it takes only
 * one value of each group, the second asks for everything. */
void nf_cpu_add_lookouts(const nf_cpu_visitor *visitor, nf_cpu_visit *visit)
{
    const nf_cpu_backward_plan *plan = &visitor->job->plan;
    nf_cpu_backward_program *program = &visit->program;
    const bool by_bands = plan->twice && !plan->split && plan->band_fits_core;
    /* The sweeps of rows have asked for it. */
    const bool has_x = !visitor->job->records.data && plan->statistic_plan.method == NF_CPU_BANDS;
    const int first = has_x || visitor->skips_statistic ? NF_CPU_DY : NF_CPU_X;
    const bool summarizes = !visitor->skips_statistic && !visitor->job->records.data;
    const uint64_t read = summarizes ? visitor->bound : visitor->used;
    const bool is_first = visit == visitor->visits, is_alone = plan->sums_by_group;
    program->lookout_count = 0;
    for (uint64_t rest = plan->prefetches ? read : 0; rest; rest &= rest - 1) {
        const int role = __builtin_ctzll(rest);
        const bool is_early = !is_alone && (role == first || role == NF_CPU_DX);
        const bool is_due =
            by_bands ? role != NF_CPU_RESIDUAL_G && is_early == is_first : visit->roles >> role & 1;
        if (!is_due || !comes_from_afar(visitor, role))
            continue;
        const nf_view *view = &visitor->bindings[role].view;
        const int64_t ahead = !by_bands                       ? a_little_on(plan, view)
                              : is_early && role == NF_CPU_DX ? 0
                                                              : to_next_band(plan, view);
        visit->roles |= UINT64_C(1) << role;
        program->lookouts[program->lookout_count++] = (nf_cpu_lookout){
            &visitor->ports[role], ahead * element_bytes(view->dtype), is_output(role)};
    }
}
