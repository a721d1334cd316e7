/* From the steps of a backward pass to programs. A program recomputes only the values that some
 * derivative reads, and goes back only as far as some gradient is wanted. */
#include "backend_cpu/backward/job.h"

/* After those of the steps' inputs. */
enum {
    TAPES_OF_N = NF_CPU_MAX_STEPS,
    TAPES_OF_TERMS = TAPES_OF_N + NF_PASS_MAX_STATISTICS,
    TAPES_OF_SLOTS = TAPES_OF_TERMS + NF_PASS_MAX_STATISTICS, /* for their gradients */
    SPARE_TAPE = TAPES_OF_SLOTS + NF_PASS_MAX_SLOTS,
    TAPE_OF_ROTATIONS
};

/* One of the pass's statistics, and what the program does at it. */
typedef struct statistic {
    enum nf_statistic kind;
    int number;
    bool sums, crosses;
    const nf_cpu_port *n; /* its output; or each value's weight in a reduction, unless all equal */
    const nf_cpu_port *term; /* what S1 or S0 is multiplied by, if that is not n */
} statistic;

/* Masks have a bit for each step. */
typedef struct builder {
    nf_cpu_visitor *visitor;
    const nf_backward_pass *pass;
    nf_cpu_visit *visit;
    uint64_t wanted;          /* the steps whose operands' gradients this program makes */
    const nf_cpu_port *value; /* an f32 array that equals the registers, if there is one */
    const nf_cpu_port *inputs[NF_CPU_MAX_STEPS];
    statistic statistics[NF_PASS_MAX_STATISTICS];

    /* By slot. Its value is the input of the step that keeps it. */
    int keepers[NF_PASS_MAX_SLOTS + 1];
    const nf_cpu_port *slot_gradients[NF_PASS_MAX_SLOTS + 1]; /* NULL until one has a share */
} builder;

/* Ports ---------------------------------------------------------------------------------------- */

static const nf_cpu_port *port_of(builder *b, int role, const nf_view *view, unsigned use)
{
    nf_cpu_bind(b->visitor, role, view, use);
    b->visit->roles |= UINT64_C(1) << role;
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

static const nf_cpu_port *table(builder *b, const statistic *s, int role)
{
    nf_cpu_workspace *workspace = b->visitor->workspace;
    const nf_cpu_coefficients c = nf_cpu_coefficient_table(workspace, s->number);
    nf_cpu_backward_workspace *own = &workspace->backward;
    float *const tables[NF_CPU_TABLES] = {c.shift,
                                          c.scale,
                                          c.offset,
                                          own->factors[s->number][0],
                                          own->factors[s->number][1],
                                          own->piece_sums[0],
                                          own->piece_sums[1]};
    return array_of(b, role + NF_CPU_TABLES * s->number, tables[role - NF_CPU_SHIFT], NF_CPU_KEPT,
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
    if (step->slot)
        return b->inputs[b->keepers[step->slot]];
    if (step->operand == NF_NO_OPERAND) {
        b->visitor->constants[index] = (nf_cpu_port){(char *)&step->b, .kind = NF_CPU_SCALAR};
        return &b->visitor->constants[index];
    }
    /* The compiled loops take their weights in f32. */
    const bool widens = (step->op == NF_OP_ADD || step->op == NF_OP_MUL ||
                         step->op == NF_OP_STORE || step->op == NF_OP_LOAD) &&
                        !nf_cpu_is_layer(b->pass);
    nf_view seeded;
    return port_of(b, NF_CPU_OPERANDS + step->operand,
                   nf_cpu_operand(&b->pass->forward, step, &seeded),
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

static nf_cpu_order *emit_step(builder *b, int index, int direction)
{
    const nf_pass_step *step = &b->pass->forward.steps[index];
    const nf_cpu_port *t = step->op >= NF_OP_FIRST_BINARY ? operand_of(b, index) : NULL;
    nf_cpu_order *order = emit(b, direction + (int)step->op, t, b->inputs[index]);
    const bool narrows = step->strict && direction == NF_CPU_OP_BACK;
    order->a = narrows ? nextafterf(step->a, INFINITY) : step->a;
    order->b = narrows ? nextafterf(step->b, -INFINITY) : step->b;
    return order;
}

static void load(builder *b, const nf_cpu_port *port)
{
    emit(b, NF_OP_LOAD, port, NULL);
    b->value = port->kind == NF_F32 ? port : NULL;
}

static const nf_cpu_port *write_tape(builder *b, int tape)
{
    nf_cpu_port *port = &b->visitor->tapes[tape];
    const bool is_long = b->visitor->job->plan.rotates;
    float *values = b->visitor->workspace->backward.tapes;
    values += (int64_t)tape * (is_long ? NF_CPU_LONG_TAPE : NF_CPU_TAPE_LENGTH);
    *port = (nf_cpu_port){(char *)values, is_long ? sizeof(float) : 0, .kind = NF_F32};
    emit(b, is_long ? NF_OP_STORE : NF_OP_KEEP, port, NULL);
    return port;
}

static const nf_cpu_port *keep(builder *b, int tape)
{
    if (!b->value)
        b->value = write_tape(b, tape);
    return b->value;
}

static void emit_constant(builder *b, int op, int constant)
{
    static const float values[] = {-1, 0, 1};
    static const nf_cpu_port ports[] = {{(char *)&values[0], .kind = NF_CPU_SCALAR},
                                        {(char *)&values[1], .kind = NF_CPU_SCALAR},
                                        {(char *)&values[2], .kind = NF_CPU_SCALAR}};
    emit(b, op, &ports[constant + 1], NULL);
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

/* Statistics ----------------------------------------------------------------------------------- */

static void scale(builder *b, const statistic *s)
{
    const bool divides = s->kind == NF_STAT_L1 || s->kind == NF_STAT_L2;
    emit(b, divides ? NF_OP_DIV : NF_OP_MUL, table(b, s, NF_CPU_SCALE), NULL);
}

static void normalize(builder *b, const statistic *s)
{
    switch (s->kind) {
    case NF_STAT_MOMENTS:
        emit(b, NF_CPU_OP_NORMALIZE, table(b, s, NF_CPU_SHIFT), NULL);
        table(b, s, NF_CPU_SCALE);
        table(b, s, NF_CPU_OFFSET);
        break;
    case NF_STAT_LOG_SOFTMAX:
        emit(b, NF_OP_SUB, table(b, s, NF_CPU_SHIFT), NULL);
        emit(b, NF_OP_SUB, table(b, s, NF_CPU_OFFSET), NULL);
        break;
    case NF_STAT_SOFTMAX:
        emit(b, NF_OP_SUB, table(b, s, NF_CPU_SHIFT), NULL);
        emit(b, NF_CPU_OP_LOW_EXP, NULL, NULL);
        scale(b, s);
        break;
    default:
        scale(b, s);
    }
}

/* Keeps a function of the registers as the statistic's term, and leaves them as they were. */
static void keep_term(builder *b, statistic *s, int op, int tape)
{
    const nf_cpu_port *value = keep(b, tape);
    emit(b, op, NULL, NULL);
    s->term = keep(b, TAPES_OF_TERMS + s->number);
    load(b, value);
}

static void keep_n(builder *b, statistic *s)
{
    s->n = keep(b, TAPES_OF_N + s->number);
    if (s->crosses && s->kind == NF_STAT_LOG_SOFTMAX)
        keep_term(b, s, NF_CPU_OP_LOW_EXP, TAPES_OF_N + s->number);
}

/* An extreme's S1 counts the values that equal it. */
static void weigh_values(builder *b, statistic *s)
{
    const bool is_extreme = s->kind == NF_STAT_MAX || s->kind == NF_STAT_MIN;
    if (is_extreme && (s->sums || s->crosses)) {
        emit(b, NF_OP_SUB, table(b, s, NF_CPU_SCALE), NULL);
        emit(b, NF_CPU_OP_SIGN, NULL, NULL);
        emit(b, NF_OP_ABS, NULL, NULL);
        emit_constant(b, NF_OP_MUL, -1);
        emit_constant(b, NF_OP_ADD, 1);
        if (s->sums)
            sum_into(b, table(b, s, NF_CPU_S1), NULL);
    } else if (s->crosses && s->kind == NF_STAT_VARIANCE) {
        emit(b, NF_OP_SUB, table(b, s, NF_CPU_SHIFT), NULL);
        emit(b, NF_OP_SUB, table(b, s, NF_CPU_OFFSET), NULL);
    } else if (s->crosses && s->kind == NF_STAT_LOGSUMEXP) {
        emit(b, NF_OP_SUB, table(b, s, NF_CPU_SHIFT), NULL);
        emit(b, NF_CPU_OP_LOW_EXP, NULL, NULL);
    } else {
        return;
    }
    keep_n(b, s);
}

/* Takes the value through a statistic, and keeps what the way back reads. */
static void go_through(builder *b, statistic *s, bool holds_n)
{
    if (NF_STAT_REDUCES(s->kind)) {
        weigh_values(b, s);
        load(b, table(b, s, NF_CPU_SCALE));
        return;
    }
    if (s->crosses && s->kind == NF_STAT_L1)
        keep_term(b, s, NF_CPU_OP_SIGN, SPARE_TAPE);
    normalize(b, s);
    if (holds_n)
        hold(b, NF_CPU_HELD_N);
    keep_n(b, s);
}

static void sum_groups(builder *b, const statistic *s)
{
    const bool both = s->kind == NF_STAT_MOMENTS || b->pass->sums_source == NF_SUMS_ZERO;
    const bool only_s0 = s->kind == NF_STAT_LOG_SOFTMAX || NF_STAT_REDUCES(s->kind);
    if (both || only_s0)
        sum_into(b, table(b, s, NF_CPU_S0), NULL);
    if (both || !only_s0)
        sum_into(b, table(b, s, NF_CPU_S1), s->n);
}

/* See nf_cpu_set_factors. */
static void cross(builder *b, const statistic *s)
{
    if (s->kind == NF_STAT_SOFTMAX || NF_STAT_REDUCES(s->kind)) {
        emit(b, s->kind == NF_STAT_SOFTMAX ? NF_OP_ADD : NF_OP_LOAD, table(b, s, NF_CPU_FACTOR_0),
             NULL);
        if (s->n)
            emit(b, NF_OP_MUL, s->n, NULL);
        return;
    }
    if (b->pass->sums_source != NF_SUMS_ZERO) {
        if (s->kind == NF_STAT_MOMENTS)
            emit(b, NF_OP_ADD, table(b, s, NF_CPU_FACTOR_0), NULL);
        emit(b, NF_CPU_OP_SUB_PRODUCT, table(b, s, NF_CPU_FACTOR_1), s->term ? s->term : s->n);
    }
    if (s->kind != NF_STAT_LOG_SOFTMAX)
        scale(b, s);
}

static statistic *statistic_at(builder *b, int index)
{
    int number = 0;
    for (int i = 0; i <= index; i++)
        number += b->pass->forward.steps[i].op == NF_OP_STATISTIC;
    return &b->statistics[number];
}

/* Steps ---------------------------------------------------------------------------------------- */

static bool passes_unchanged(enum nf_op op)
{
    return op == NF_OP_ADD || op == NF_OP_SUB || op == NF_OP_ROUND_F16 || op == NF_OP_ROUND_BF16 ||
           op == NF_OP_ARGUMENT;
}

/* The way back through such a step is the same step, with 0 to fill with. */
static bool fills(enum nf_op op)
{
    return op == NF_OP_FILL_WHERE || op == NF_OP_FILL_UNLESS || op == NF_OP_FILL_NEGATIVE;
}

/* Such a step is its own derivative. */
static bool scales(enum nf_op op)
{
    return op == NF_OP_MUL || op == NF_OP_MUL_OFFSET || op == NF_OP_DIV || op == NF_OP_DIV_STD ||
           op == NF_OP_DROP;
}

/* The steps from `begin` to `end` whose input the way back reads, if it goes `back` so far. */
static uint64_t inputs_read(const builder *b, int begin, int end, bool back)
{
    uint64_t steps = 0;
    for (int i = begin; i < end; i++) {
        const enum nf_op op = b->pass->forward.steps[i].op;
        const bool linear = passes_unchanged(op) || op == NF_OP_STORE || op == NF_OP_LOAD ||
                            op == NF_OP_STATISTIC || op == NF_CPU_OP_ROTATE;
        const bool reads = back && (scales(op) || fills(op) ? b->wanted >> i & 1 : !linear);
        steps |= (uint64_t)(reads || op == NF_OP_KEEP) << i;
    }
    return steps;
}

/* Ends a part of the program. The next part starts from the tile, once that has been turned. */
static void rotate(builder *b, int index, bool backwards)
{
    nf_cpu_visit *visit = b->visit;
    const nf_cpu_port *tape = write_tape(b, TAPE_OF_ROTATIONS);
    emit(b, NF_CPU_OP_END, NULL, NULL);
    visit->rotations[visit->rotation_count++] = (struct nf_cpu_rotation){
        &b->pass->forward.steps[index], (float *)tape->data, backwards, visit->program.length};
    emit(b, NF_OP_LOAD, tape, NULL);
}

/* Goes out from step `begin`, at least to `end`, and keeps the inputs of the steps in `kept`. */
static void go_out(builder *b, int begin, int end, uint64_t kept)
{
    for (int i = begin;; i++) {
        if (kept >> i & 1)
            b->inputs[i] = keep(b, i);
        if (i >= end && kept >> (i + 1) == 0)
            return;
        const enum nf_op op = b->pass->forward.steps[i].op;
        if (op == NF_OP_STATISTIC)
            go_through(b, statistic_at(b, i), false);
        else if (op == NF_CPU_OP_ROTATE)
            rotate(b, i, false);
        else if (op < NF_OP_STORE)
            emit_step(b, i, 0);
    }
}

static void add_to_slot_gradient(builder *b, int slot)
{
    if (b->slot_gradients[slot])
        emit(b, NF_OP_ADD, b->slot_gradients[slot], NULL);
    b->slot_gradients[slot] = write_tape(b, TAPES_OF_SLOTS + slot - 1);
}

static void make_operand_gradient(builder *b, int index, bool goes_on)
{
    const nf_pass_step *step = &b->pass->forward.steps[index];
    const nf_cpu_backward_job *job = b->visitor->job;
    const nf_gradient_view *gradient = step->slot ? NULL : &b->pass->gradients[step->operand];
    const int role = NF_CPU_GRADIENTS + step->operand;
    const bool product = step->op == NF_OP_MUL || step->op == NF_OP_MUL_OFFSET;
    const nf_cpu_port *factor = product ? b->inputs[index] : NULL, *sums = NULL;
    if (gradient && job->plan.partials[step->operand].axes) {
        const nf_view partials = nf_cpu_partials_at(job, step->operand, &job->plan.whole);
        sums = port_of(b, role, &partials, NF_CPU_ADDS);
    }
    const bool plain = step->op == NF_OP_ADD || step->op == NF_OP_LOAD;
    const bool adds = gradient ? gradient->accumulates : b->slot_gradients[step->slot] != NULL;
    const bool spoils = sums ? !plain && !product : !plain || adds;
    const nf_cpu_port *g = spoils && goes_on && step->op != NF_OP_LOAD ? keep(b, SPARE_TAPE) : NULL;
    if (step->op == NF_OP_SUB) /* which has kept no input */
        emit_constant(b, NF_OP_MUL, -1);
    else if (!plain && !product)
        emit_step(b, index, NF_CPU_OP_BACK_TO_OPERAND);
    else if (product && !sums)
        emit(b, NF_OP_MUL, factor, NULL);
    if (sums)
        sum_into(b, sums, factor);
    else if (gradient)
        write_gradient(b, role, gradient);
    else
        add_to_slot_gradient(b, step->slot);
    if (g)
        load(b, g);
}

/* Takes the gradient back from step `end` to the input of `begin`, or if that is not needed, only
 * to the last wanted operand. */
static void go_back(builder *b, int begin, int end, bool all_the_way)
{
    for (int i = end - 1; i >= begin; i--) {
        const nf_pass_step *step = &b->pass->forward.steps[i];
        const bool goes_on = all_the_way || (b->wanted & ((UINT64_C(1) << i) - 1));
        if (b->wanted >> i & 1)
            make_operand_gradient(b, i, goes_on);
        if (!goes_on)
            return;
        if (step->op == NF_OP_STORE)
            emit(b, NF_OP_ADD, operand_of(b, i), NULL);
        else if (step->op == NF_OP_KEEP)
            emit(b, NF_OP_ADD, b->slot_gradients[step->slot], NULL);
        else if (step->op == NF_OP_LOAD)
            emit_constant(b, NF_OP_LOAD, 0);
        else if (step->op == NF_OP_STATISTIC)
            cross(b, statistic_at(b, i));
        else if (step->op == NF_CPU_OP_ROTATE)
            rotate(b, i, true);
        else if (fills(step->op))
            emit_step(b, i, 0)->a = 0;
        else if (!passes_unchanged(step->op))
            emit_step(b, i, scales(step->op) ? 0 : NF_CPU_OP_BACK);
    }
}

/* Programs ------------------------------------------------------------------------------------- */

/* The steps from `begin` to `end` whose tensors have gradients, and all that take a slot which is
 * kept from `begin` on. */
static uint64_t wanted_steps(const builder *b, int begin, int end)
{
    uint64_t steps = 0;
    for (int i = begin; i < b->pass->forward.step_count; i++) {
        const nf_pass_step *step = &b->pass->forward.steps[i];
        const bool wanted = step->slot ? step->op != NF_OP_KEEP && b->keepers[step->slot] >= begin
                                       : i < end && step->operand != NF_NO_OPERAND &&
                                             b->pass->gradients[step->operand].view.data;
        steps |= (uint64_t)wanted << i;
    }
    return steps;
}

static void load_x(builder *b)
{
    load(b, port_of(b, NF_CPU_X, &b->pass->forward.x, NF_CPU_READS | NF_CPU_ANY_DTYPE));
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
    b->wanted = wanted_steps(b, 0, forward->step_count);
    const uint64_t kept = inputs_read(b, 0, forward->step_count, true);
    if (kept) {
        load_x(b);
        go_out(b, 0, 0, kept);
    }
    load_dy(b);
    finish(b);
}

/* Whether the way back through these steps takes longer than storing and loading its result. */
static bool is_dear(const builder *b, int begin, int end)
{
    uint64_t steps = inputs_read(b, begin, end, true);
    for (int i = begin; i < end; i++) {
        const enum nf_op op = b->pass->forward.steps[i].op;
        steps |= (uint64_t)(op == NF_CPU_OP_ROTATE || op == NF_OP_DROP) << i;
    }
    return steps &&
           (steps & (steps - 1) || b->pass->forward.steps[__builtin_ctzll(steps)].op != NF_OP_RELU);
}

/* Goes out from x through the main statistic. The way back will reach step `begin`. */
static void go_out_to_n(builder *b, int begin, bool holds_n)
{
    statistic *s = &b->statistics[0];
    const int before = b->pass->forward.steps_before;
    const uint64_t kept = inputs_read(b, 0, begin, false) | inputs_read(b, begin, before, true);
    const bool has_n = holds_n && s->crosses;
    if (kept || !has_n) {
        load_x(b);
        go_out(b, 0, has_n ? 0 : before, kept);
    }
    if (has_n) {
        load(b, held(b, NF_CPU_HELD_N));
        keep_n(b, s);
    } else {
        go_through(b, s, holds_n);
    }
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
    const int64_t values = values_along(plan->band, NF_CPU_KEPT) * nf_pass_group_length(forward);
    const bool may_hold =
        plan->twice && !plan->split && !forward->slot_count && !forward->inner_count;
    const int64_t room = may_hold ? NF_CPU_HELD_BAND : 0;
    const bool holds_n = forward->statistic == NF_STAT_SOFTMAX && 2 * values <= room;
    const bool holds_g = is_dear(b, before, count) && values <= room;

    b->wanted = wanted_steps(b, begin, visit == 0 ? count : reach_of_visit(forward, visit - 1));
    go_out_to_n(b, begin, holds_n);
    if (holds_g && visit > 0) {
        load(b, held(b, NF_CPU_HELD_G));
    } else {
        go_out(b, before, before, inputs_read(b, before, count, true));
        load_dy(b);
        go_back(b, before, count, last->crosses || plan->sums);
    }
    if (summed == last)
        sum_groups(b, last);
    if (visit == 0 && holds_g)
        hold(b, NF_CPU_HELD_G);
    if (!last->crosses)
        return;
    cross(b, last);
    if (summed && summed != last) {
        go_back(b, begin, before, true);
        sum_groups(b, summed);
    } else {
        finish(b);
    }
}

static void build(nf_cpu_visitor *visitor, int number)
{
    nf_cpu_visit *visit = &visitor->visits[number];
    builder b = {.visitor = visitor, .pass = visitor->job->pass, .visit = visit};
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
    else
        build_visit(&b, number);
    emit(&b, NF_CPU_OP_END, NULL, NULL);
    nf_cpu_find_layer(visitor, visit);
    nf_cpu_add_lookouts(visitor, visit);
}

void nf_cpu_open_visitor(nf_cpu_visitor *visitor, const nf_cpu_backward_job *job,
                         nf_cpu_workspace *workspace, int first, int end)
{
    visitor->job = job;
    visitor->workspace = workspace;
    visitor->bound = 0;
    visitor->stage_count = 0;
    visitor->before_is_open = false;
    for (int visit = first; visit < end; visit++)
        build(visitor, visit);
}
