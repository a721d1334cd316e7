/* From the steps of a backward pass to programs. A program recomputes only the values that some
 * derivative reads, and goes back only as far as some gradient is wanted. */
#include "backend_cpu/backward/job.h"

enum { TAPE_OF_N = NF_BACKWARD_MAX_STEPS, TAPE_OF_TERM, SPARE_TAPE };

typedef struct builder {
    nf_cpu_visitor *visitor;
    const nf_backward_pass *pass;
    nf_cpu_visit *visit;
    unsigned wanted;          /* the steps whose operands' gradients this program makes */
    const nf_cpu_port *value; /* an f32 array that equals the registers, if there is one */
    const nf_cpu_port *inputs[NF_BACKWARD_MAX_STEPS];
    const nf_cpu_port *n, *term; /* the latter is what S1 or S0 is multiplied by */
} builder;

/* Ports ---------------------------------------------------------------------------------------- */

static const nf_cpu_port *port_of(builder *b, int role, const nf_view *view, unsigned use)
{
    nf_cpu_bind(b->visitor, role, view, use);
    b->visit->roles |= 1U << role;
    return &b->visitor->ports[role];
}

/* A workspace array over some axes of a band. */
static const nf_cpu_port *array_of(builder *b, int role, float *array, unsigned axes, unsigned use)
{
    const nf_cpu_backward_plan *plan = &b->visitor->job->plan;
    const nf_cpu_box band = part_at(&plan->whole, plan->band, NF_CPU_KEPT, 0);
    const nf_view view = dense_view(array, &band, axes);
    return port_of(b, role, &view, use);
}

static const nf_cpu_port *table(builder *b, int role)
{
    nf_cpu_workspace *workspace = b->visitor->workspace;
    const nf_cpu_coefficients c = nf_cpu_coefficient_table(workspace);
    nf_cpu_backward_workspace *own = &workspace->backward;
    float *const tables[] = {c.shift,           c.scale,         c.offset,
                             own->factors[0],   own->factors[1], own->piece_sums[0],
                             own->piece_sums[1]};
    return array_of(b, role, tables[role - NF_CPU_SHIFT], NF_CPU_KEPT,
                    role >= NF_CPU_S0 ? NF_CPU_ADDS : NF_CPU_READS);
}

static const nf_cpu_port *held(builder *b, int role)
{
    float *array = b->visitor->workspace->backward.held;
    array += role == NF_CPU_HELD_N ? NF_CPU_HELD_BAND / 2 : 0;
    return array_of(b, role, array, NF_CPU_ALL_AXES, NF_CPU_READS | NF_CPU_WRITES);
}

static const nf_cpu_port *operand_of(builder *b, int index)
{
    const nf_pass_step *step = &b->pass->forward.steps[index];
    if (step->operand == NF_NO_OPERAND) {
        b->visitor->constants[index] = (nf_cpu_port){(char *)&step->b, .kind = NF_CPU_SCALAR};
        return &b->visitor->constants[index];
    }
    /* The compiled loops take their weights in f32. */
    const bool widens =
        (step->op == NF_OP_ADD || step->op == NF_OP_MUL || step->op == NF_OP_STORE) &&
        !nf_cpu_is_layer(b->pass);
    return port_of(b, NF_CPU_OPERANDS + step->operand, &b->pass->forward.operands[step->operand],
                   NF_CPU_READS | (widens ? NF_CPU_ANY_DTYPE : 0));
}

/* Instructions --------------------------------------------------------------------------------- */

static nf_cpu_order *emit(builder *b, int op, const nf_cpu_port *t, const nf_cpu_port *v)
{
    nf_cpu_order *order = &b->visit->program.orders[b->visit->program.length++];
    *order = (nf_cpu_order){.op = op, .t = t, .v = v};
    b->value = NULL;
    return order;
}

static void emit_step(builder *b, int index, int direction)
{
    const nf_pass_step *step = &b->pass->forward.steps[index];
    const nf_cpu_port *t = step->op >= NF_OP_FIRST_BINARY ? operand_of(b, index) : NULL;
    nf_cpu_order *order = emit(b, direction + (int)step->op, t, b->inputs[index]);
    const bool narrows = step->strict && direction == NF_CPU_OP_BACK;
    order->a = narrows ? nextafterf(step->a, INFINITY) : step->a;
    order->b = narrows ? nextafterf(step->b, -INFINITY) : step->b;
}

static void load(builder *b, const nf_cpu_port *port)
{
    emit(b, NF_CPU_OP_LOAD, port, NULL);
    b->value = port->kind == NF_F32 ? port : NULL;
}

static const nf_cpu_port *keep(builder *b, int tape)
{
    if (!b->value) {
        nf_cpu_port *port = &b->visitor->tapes[tape];
        *port = (nf_cpu_port){(char *)b->visitor->workspace->backward.tapes[tape], .kind = NF_F32};
        emit(b, NF_CPU_OP_KEEP, port, NULL);
        b->value = port;
    }
    return b->value;
}

static void hold(builder *b, int role)
{
    const nf_cpu_port *port = held(b, role);
    emit(b, NF_OP_STORE, port, NULL);
    b->value = port;
}

/* Adds the registers, times `factor` unless it is NULL, to the sums. */
static void sum_into(builder *b, const nf_cpu_port *sums, const nf_cpu_port *factor)
{
    nf_cpu_backward_program *program = &b->visit->program;
    emit(b, factor ? NF_CPU_OP_SUM_PRODUCT : NF_CPU_OP_SUM, sums, factor);
    if (sums->kind == NF_CPU_SCALAR) {
        b->visitor->ports[sums - b->visitor->ports].total = program->total_count;
        program->totals[program->total_count++] = sums;
    }
}

static bool may_stream(const builder *b, const nf_gradient_view *gradient)
{
    const nf_pass *forward = &b->pass->forward;
    return b->visitor->job->plan.streams && !gradient->accumulates &&
           !nf_cpu_is_read_too(forward, &gradient->view) &&
           !nf_cpu_same_start(&forward->y, &gradient->view);
}

static void write_gradient(builder *b, int role, const nf_gradient_view *gradient)
{
    const unsigned use = NF_CPU_WRITES | NF_CPU_ANY_DTYPE |
                         (gradient->accumulates ? NF_CPU_READS : 0) |
                         (may_stream(b, gradient) ? NF_CPU_STREAMS : 0);
    const nf_cpu_port *port = port_of(b, role, &gradient->view, use);
    if (gradient->accumulates)
        emit(b, NF_OP_ADD, port, NULL);
    emit(b, NF_OP_STORE, port, NULL);
}

/* Steps ---------------------------------------------------------------------------------------- */

static bool passes_unchanged(enum nf_op op)
{
    return op == NF_OP_ADD || op == NF_OP_SUB || op == NF_OP_ROUND_F16 || op == NF_OP_ROUND_BF16;
}

/* Such a step is its own derivative. */
static bool scales(enum nf_op op)
{
    return op == NF_OP_MUL || op == NF_OP_MUL_OFFSET || op == NF_OP_DIV || op == NF_OP_DIV_STD;
}

/* The steps from `begin` to `end` whose input the way back reads. */
static unsigned inputs_read(const builder *b, int begin, int end)
{
    unsigned steps = 0;
    for (int i = begin; i < end; i++) {
        const enum nf_op op = b->pass->forward.steps[i].op;
        const bool linear = passes_unchanged(op) || op == NF_OP_STORE;
        steps |= (unsigned)(scales(op) ? b->wanted >> i & 1 : !linear) << i;
    }
    return steps;
}

/* Goes out from step `begin`, at least to `end`, and keeps the inputs of the steps in `kept`. */
static void go_out(builder *b, int begin, int end, unsigned kept)
{
    for (int i = begin;; i++) {
        if (kept >> i & 1)
            b->inputs[i] = keep(b, i);
        if (i >= end && kept >> (i + 1) == 0)
            return;
        if (b->pass->forward.steps[i].op != NF_OP_STORE)
            emit_step(b, i, 0);
    }
}

/* For a subtracted operand, whose step has kept no input. */
static void negate(builder *b)
{
    static const float minus_one = -1;
    static const nf_cpu_port port = {(char *)&minus_one, .kind = NF_CPU_SCALAR};
    emit(b, NF_OP_MUL, &port, NULL);
}

static void make_operand_gradient(builder *b, int index, bool goes_on)
{
    const nf_pass_step *step = &b->pass->forward.steps[index];
    const nf_cpu_backward_job *job = b->visitor->job;
    const nf_gradient_view *gradient = &b->pass->gradients[step->operand];
    const int role = NF_CPU_GRADIENTS + step->operand;
    const bool product = step->op == NF_OP_MUL || step->op == NF_OP_MUL_OFFSET;
    const nf_cpu_port *factor = product ? b->inputs[index] : NULL, *sums = NULL;
    if (job->plan.partials[step->operand].axes) {
        const nf_view partials = nf_cpu_partials_at(job, step->operand, &job->plan.whole);
        sums = port_of(b, role, &partials, NF_CPU_ADDS);
    }
    const bool plain = step->op == NF_OP_ADD;
    const bool spoils = sums ? !plain && !product : !plain || gradient->accumulates;
    const nf_cpu_port *g = spoils && goes_on ? keep(b, SPARE_TAPE) : NULL;
    if (step->op == NF_OP_SUB)
        negate(b);
    else if (!plain && !product)
        emit_step(b, index, NF_CPU_OP_BACK_TO_OPERAND);
    else if (product && !sums)
        emit(b, NF_OP_MUL, factor, NULL);
    if (sums)
        sum_into(b, sums, factor);
    else
        write_gradient(b, role, gradient);
    if (g)
        load(b, g);
}

/* Takes the gradient back from step `end` to the input of `begin`, or if that is not needed, only
 * to the last wanted operand. */
static void go_back(builder *b, int begin, int end, bool all_the_way)
{
    for (int i = end - 1; i >= begin; i--) {
        const enum nf_op op = b->pass->forward.steps[i].op;
        const bool goes_on = all_the_way || (b->wanted & ((1U << i) - 1));
        if (b->wanted >> i & 1)
            make_operand_gradient(b, i, goes_on);
        if (!goes_on)
            return;
        if (op == NF_OP_STORE)
            emit(b, NF_OP_ADD, operand_of(b, i), NULL);
        else if (!passes_unchanged(op))
            emit_step(b, i, scales(op) ? 0 : NF_CPU_OP_BACK);
    }
}

/* The statistic -------------------------------------------------------------------------------- */

static void scale(builder *b)
{
    const enum nf_statistic statistic = b->pass->forward.statistic;
    const bool divides = statistic == NF_STAT_L1 || statistic == NF_STAT_L2;
    emit(b, divides ? NF_OP_DIV : NF_OP_MUL, table(b, NF_CPU_SCALE), NULL);
}

static void normalize(builder *b)
{
    switch (b->pass->forward.statistic) {
    case NF_STAT_MOMENTS:
        emit(b, NF_CPU_OP_NORMALIZE, table(b, NF_CPU_SHIFT), NULL);
        table(b, NF_CPU_SCALE);
        table(b, NF_CPU_OFFSET);
        break;
    case NF_STAT_LOG_SOFTMAX:
        emit(b, NF_OP_SUB, table(b, NF_CPU_SHIFT), NULL);
        emit(b, NF_OP_SUB, table(b, NF_CPU_OFFSET), NULL);
        break;
    case NF_STAT_SOFTMAX:
        emit(b, NF_OP_SUB, table(b, NF_CPU_SHIFT), NULL);
        emit(b, NF_CPU_OP_LOW_EXP, NULL, NULL);
        scale(b);
        break;
    default:
        scale(b);
    }
}

/* Keeps a function of the registers as the statistic's term, and leaves them as they were. */
static void keep_term(builder *b, int op, int tape)
{
    const nf_cpu_port *value = keep(b, tape);
    emit(b, op, NULL, NULL);
    b->term = keep(b, TAPE_OF_TERM);
    load(b, value);
}

/* Goes out from x to n. If the way back `crosses` the statistic, it keeps what that reads. */
static void go_out_to_n(builder *b, bool crosses, bool holds_n)
{
    const nf_pass *forward = &b->pass->forward;
    const unsigned kept = crosses ? inputs_read(b, 0, forward->steps_before) : 0;
    const bool has_n = holds_n && crosses;
    if (kept || !has_n) {
        load(b, port_of(b, NF_CPU_X, &forward->x, NF_CPU_READS | NF_CPU_ANY_DTYPE));
        go_out(b, 0, has_n ? 0 : forward->steps_before, kept);
    }
    if (has_n) {
        load(b, held(b, NF_CPU_HELD_N));
    } else {
        if (crosses && forward->statistic == NF_STAT_L1)
            keep_term(b, NF_CPU_OP_SIGN, SPARE_TAPE);
        normalize(b);
        if (holds_n)
            hold(b, NF_CPU_HELD_N);
    }
    b->n = keep(b, TAPE_OF_N);
    if (crosses && forward->statistic == NF_STAT_LOG_SOFTMAX)
        keep_term(b, NF_CPU_OP_LOW_EXP, TAPE_OF_N);
}

static void sum_groups(builder *b)
{
    const enum nf_statistic statistic = b->pass->forward.statistic;
    const bool both = statistic == NF_STAT_MOMENTS || b->pass->sums_source == NF_SUMS_ZERO;
    if (both || statistic == NF_STAT_LOG_SOFTMAX)
        sum_into(b, table(b, NF_CPU_S0), NULL);
    if (both || statistic != NF_STAT_LOG_SOFTMAX)
        sum_into(b, table(b, NF_CPU_S1), b->n);
}

/* See nf_cpu_set_factors. */
static void cross_statistic(builder *b)
{
    const enum nf_statistic statistic = b->pass->forward.statistic;
    if (statistic == NF_STAT_SOFTMAX) {
        emit(b, NF_OP_ADD, table(b, NF_CPU_FACTOR_0), NULL);
        emit(b, NF_OP_MUL, b->n, NULL);
        return;
    }
    if (b->pass->sums_source != NF_SUMS_ZERO) {
        if (statistic == NF_STAT_MOMENTS)
            emit(b, NF_OP_ADD, table(b, NF_CPU_FACTOR_0), NULL);
        emit(b, NF_CPU_OP_SUB_PRODUCT, table(b, NF_CPU_FACTOR_1), b->term ? b->term : b->n);
    }
    if (statistic != NF_STAT_LOG_SOFTMAX)
        scale(b);
}

/* Programs ------------------------------------------------------------------------------------- */

static unsigned wanted_steps(const nf_backward_pass *pass, int begin, int end)
{
    unsigned steps = 0;
    for (int i = begin; i < end; i++) {
        const int operand = pass->forward.steps[i].operand;
        steps |= (unsigned)(operand != NF_NO_OPERAND && pass->gradients[operand].view.data) << i;
    }
    return steps;
}

static void load_dy(builder *b)
{
    load(b, port_of(b, NF_CPU_DY, &b->pass->forward.y, NF_CPU_READS | NF_CPU_ANY_DTYPE));
}

static void finish(builder *b)
{
    const bool has_dx = b->pass->dx.view.data != NULL;
    go_back(b, 0, b->pass->forward.steps_before, has_dx);
    if (has_dx)
        write_gradient(b, NF_CPU_DX, &b->pass->dx);
}

static void build_pointwise(builder *b)
{
    const nf_pass *forward = &b->pass->forward;
    b->wanted = wanted_steps(b->pass, 0, forward->step_count);
    const unsigned kept = inputs_read(b, 0, forward->step_count);
    if (kept) {
        load(b, port_of(b, NF_CPU_X, &forward->x, NF_CPU_READS | NF_CPU_ANY_DTYPE));
        go_out(b, 0, 0, kept);
    }
    load_dy(b);
    finish(b);
}

/* Whether the way back through these steps takes longer than storing and loading its result. */
static bool is_dear(const builder *b, int begin, int end)
{
    const unsigned steps = inputs_read(b, begin, end);
    return steps &&
           (steps & (steps - 1) || b->pass->forward.steps[__builtin_ctz(steps)].op != NF_OP_RELU);
}

static void build_visit(builder *b, bool first)
{
    const nf_pass *forward = &b->pass->forward;
    const nf_cpu_backward_plan *plan = &b->visitor->job->plan;
    const int before = forward->steps_before, count = forward->step_count;
    const bool crosses = !(first && plan->twice) && nf_passes_statistic(b->pass);

    /* What is dear to recompute waits in the workspace, if it fits. */
    const int64_t values = values_along(plan->band, NF_CPU_KEPT) * nf_pass_group_length(forward);
    const int64_t room = plan->twice && !plan->split ? NF_CPU_HELD_BAND : 0;
    const bool holds_n = forward->statistic == NF_STAT_SOFTMAX && 2 * values <= room;
    const bool holds_g = is_dear(b, before, count) && values <= room;

    b->wanted = wanted_steps(b->pass, crosses ? 0 : before, first ? count : before);
    go_out_to_n(b, crosses, holds_n);
    if (holds_g && !first) {
        load(b, held(b, NF_CPU_HELD_G));
    } else {
        go_out(b, before, before, inputs_read(b, before, count));
        load_dy(b);
        go_back(b, before, count, crosses || plan->sums);
    }
    if (first && plan->sums)
        sum_groups(b);
    if (first && holds_g)
        hold(b, NF_CPU_HELD_G);
    if (crosses) {
        cross_statistic(b);
        finish(b);
    }
}

static void build(nf_cpu_visitor *visitor, nf_cpu_visit *visit)
{
    builder b = {.visitor = visitor, .pass = visitor->job->pass, .visit = visit};
    visit->roles = 0;
    visit->program.length = visit->program.total_count = 0;
    if (b.pass->forward.statistic == NF_STAT_NONE)
        build_pointwise(&b);
    else
        build_visit(&b, visit == &visitor->first);
    emit(&b, NF_CPU_OP_END, NULL, NULL);
    nf_cpu_find_layer(visitor, visit);
    nf_cpu_add_lookouts(visitor, visit);
}

void nf_cpu_open_visitor(nf_cpu_visitor *visitor, const nf_cpu_backward_job *job,
                         nf_cpu_workspace *workspace, unsigned visits)
{
    visitor->job = job;
    visitor->workspace = workspace;
    visitor->bound = 0;
    visitor->stage_count = 0;
    visitor->before_is_open = false;
    if (visits & NF_CPU_FIRST_VISIT)
        build(visitor, &visitor->first);
    if (visits & NF_CPU_SECOND_VISIT)
        build(visitor, &visitor->second);
}
