/* The ports and the instructions that backward programs are made of. */
#include "backend_cpu/backward/builder.h"

/* Ports ---------------------------------------------------------------------------------------- */

static bool is_bound(const builder *b, int role)
{
    return b->visitor->bound >> role & 1;
}

const nf_cpu_port *nf_cpu_port_of(builder *b, int role, const nf_view *view, unsigned use)
{
    if (!is_bound(b, role))
        nf_cpu_bind(b->visitor, role, view, use);
    b->visit->roles |= UINT64_C(1) << role;
    return &b->visitor->ports[role];
}

/* A workspace array over some axes of a band. */
static const nf_cpu_port *array_of(builder *b, int role, float *array, unsigned axes, unsigned use)
{
    if (is_bound(b, role))
        return nf_cpu_port_of(b, role, NULL, use);
    const nf_cpu_backward_plan *plan = &b->visitor->job->plan;
    const nf_cpu_box band = part_at(&plan->whole, plan->band, NF_CPU_KEPT, 0);
    const nf_view view = dense_view(array, &band, axes);
    return nf_cpu_port_of(b, role, &view, use);
}

const nf_cpu_port *nf_cpu_table_port(builder *b, const statistic *s, int role)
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

const nf_cpu_port *nf_cpu_held_port(builder *b, int role)
{
    nf_cpu_backward_workspace *own = &b->visitor->workspace->backward;
    float *array = role < NF_CPU_HELD_MASK ? own->held[role - NF_CPU_HELD_N]
                                           : own->held_small[role - NF_CPU_HELD_MASK];
    return array_of(b, role, array, NF_CPU_ALL_AXES, NF_CPU_READS | NF_CPU_WRITES);
}

/* A root and a quotient for each value would take longer than the rest of a BatchNorm. So unless
 * the variance is a scalar, its stage holds the factor. */
static bool maps(const nf_pass_step *step)
{
    return step->op == NF_OP_DIV_STD && step->operand != NF_NO_OPERAND;
}

const nf_cpu_port *nf_cpu_operand_port(builder *b, int index)
{
    const nf_pass_step *step = &b->pass->forward.steps[index];
    if (step->slot)
        return b->inputs[b->keepers[step->slot]];
    if (step->operand == NF_NO_OPERAND) {
        b->visitor->constants[index] = (nf_cpu_port){(char *)&step->b, .kind = NF_CPU_SCALAR};
        return &b->visitor->constants[index];
    }
    if (index == b->held_mask)
        return nf_cpu_held_port(b, NF_CPU_HELD_MASK);
    /* The compiled loops take their weights in f32. */
    const bool widens = (nf_cpu_takes_halves(step->op) || step->op == NF_OP_STORE) &&
                        !nf_cpu_is_layer_weight(b->pass, step->operand);
    const int role = NF_CPU_OPERANDS + step->operand;
    b->visitor->bindings[role].map = step;
    nf_view seeded;
    return nf_cpu_port_of(b, role, nf_cpu_operand(&b->pass->forward, step, &seeded),
                          NF_CPU_READS | (widens ? NF_CPU_ANY_DTYPE : 0) |
                              (maps(step) ? NF_CPU_MAPS : 0));
}

/* Instructions --------------------------------------------------------------------------------- */

nf_cpu_order *nf_cpu_emit(builder *b, int op, const nf_cpu_port *t, const nf_cpu_port *v)
{
    nf_cpu_order *order = &b->visit->program.orders[b->visit->program.length++];
    *order = (nf_cpu_order){op, NF_CPU_CODE(op, t ? t->kind : 0), .t = t, .v = v};
    b->value = NULL;
    return order;
}

nf_cpu_order *nf_cpu_emit_step(builder *b, int index, int direction)
{
    const nf_pass_step *step = &b->pass->forward.steps[index];
    const nf_cpu_port *t = step->op >= NF_OP_FIRST_BINARY ? nf_cpu_operand_port(b, index) : NULL;
    const enum nf_op op = t && t->kind != NF_CPU_SCALAR && maps(step) ? NF_OP_MUL : step->op;
    nf_cpu_order *order = nf_cpu_emit(b, direction + (int)op, t, b->inputs[index]);
    const bool narrows = step->strict && direction == NF_CPU_OP_BACK;
    order->a = narrows ? nextafterf(step->a, INFINITY) : step->a;
    order->b = narrows ? nextafterf(step->b, -INFINITY) : step->b;
    return order;
}

void nf_cpu_emit_load(builder *b, const nf_cpu_port *port)
{
    nf_cpu_emit(b, NF_OP_LOAD, port, NULL);
    b->value = port->kind == NF_F32 ? port : NULL;
}

const nf_cpu_port *nf_cpu_write_tape(builder *b, int tape)
{
    nf_cpu_port *port = &b->visitor->tapes[tape];
    const bool is_long = b->visitor->job->plan.rotates;
    float *values = b->visitor->workspace->backward.tapes;
    values += (int64_t)tape * (is_long ? NF_CPU_LONG_TAPE : NF_CPU_TAPE_LENGTH);
    *port = (nf_cpu_port){(char *)values, is_long ? sizeof(float) : 0, .kind = NF_F32};
    nf_cpu_emit(b, is_long ? NF_OP_STORE : NF_OP_KEEP, port, NULL);
    return port;
}

const nf_cpu_port *nf_cpu_keep(builder *b, int tape)
{
    if (!b->value)
        b->value = nf_cpu_write_tape(b, tape);
    return b->value;
}

static const float constants[] = {-1, 0, 1};
static const nf_cpu_port constant_ports[] = {{(char *)&constants[0], .kind = NF_CPU_SCALAR},
                                             {(char *)&constants[1], .kind = NF_CPU_SCALAR},
                                             {(char *)&constants[2], .kind = NF_CPU_SCALAR}};

void nf_cpu_emit_constant(builder *b, int op, int constant)
{
    nf_cpu_emit(b, op, &constant_ports[constant + 1], NULL);
}

/* After a load the gradient is 0, and what is added to that takes its place. */
void nf_cpu_emit_add(builder *b, const nf_cpu_port *port)
{
    nf_cpu_backward_program *program = &b->visit->program;
    const nf_cpu_order *last = &program->orders[program->length - 1];
    if (last->op == NF_OP_LOAD && last->t == &constant_ports[1]) {
        program->length--;
        nf_cpu_emit(b, NF_OP_LOAD, port, NULL);
    } else {
        nf_cpu_emit(b, NF_OP_ADD, port, NULL);
    }
}

void nf_cpu_hold(builder *b, int role)
{
    const nf_cpu_port *port = nf_cpu_held_port(b, role);
    nf_cpu_emit(b, NF_OP_STORE, port, NULL);
    b->value = port;
}

void nf_cpu_sum_into(builder *b, const nf_cpu_port *sums, const nf_cpu_port *factor)
{
    nf_cpu_backward_program *program = &b->visit->program;
    nf_cpu_emit(b, factor ? NF_CPU_OP_SUM_PRODUCT : NF_CPU_OP_SUM, sums, factor);
    if (sums->kind == NF_CPU_SCALAR) {
        b->visitor->ports[sums - b->visitor->ports].total = program->total_count;
        program->totals[program->total_count++] = sums;
    }
}

static bool may_stream(const builder *b, const nf_gradient_view *gradient)
{
    const nf_pass *forward = &b->pass->forward;
    return b->visitor->job->plan.streams && !gradient->accumulates &&
           !nf_cpu_is_buffered(&b->visitor->workspace->slabs, &gradient->view) &&
           !nf_cpu_is_read_too(forward, &gradient->view) &&
           !nf_cpu_same_start(&forward->y, &gradient->view);
}

void nf_cpu_write_gradient(builder *b, int role, const nf_gradient_view *gradient)
{
    const unsigned use = NF_CPU_WRITES | NF_CPU_ANY_DTYPE |
                         (gradient->accumulates ? NF_CPU_READS : 0) |
                         (may_stream(b, gradient) ? NF_CPU_STREAMS : 0);
    const nf_cpu_port *port = nf_cpu_port_of(b, role, &gradient->view, use);
    if (gradient->accumulates)
        nf_cpu_emit(b, NF_OP_ADD, port, NULL);
    nf_cpu_emit(b, NF_OP_STORE, port, NULL);
}
