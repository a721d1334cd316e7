/* The instructions of a run of steps, on the way out and on the way back. */
#include "backend_cpu/backward/builder.h"

static statistic *statistic_at(builder *b, int index)
{
    int number = 0;
    for (int i = 0; i <= index; i++)
        number += b->pass->forward.steps[i].op == NF_OP_STATISTIC;
    return &b->statistics[number];
}

static bool passes_unchanged(enum nf_op op)
{
    return op == NF_OP_ADD || op == NF_OP_SUB || op == NF_OP_ROUND_F16 || op == NF_OP_ROUND_BF16 ||
           op == NF_OP_ARGUMENT;
}

uint64_t nf_cpu_inputs_read(const builder *b, int begin, int end, bool back)
{
    uint64_t steps = 0;
    for (int i = begin; i < end; i++) {
        const enum nf_op op = b->pass->forward.steps[i].op;
        const bool linear = passes_unchanged(op) || op == NF_OP_STORE || op == NF_OP_LOAD ||
                            op == NF_OP_STATISTIC || op == NF_CPU_OP_ROTATE;
        const bool reads =
            back && (nf_cpu_scales(op) || nf_cpu_fills(op) ? b->wanted >> i & 1 : !linear);
        steps |= (uint64_t)(reads || op == NF_OP_KEEP) << i;
    }
    return steps;
}

/* Ends a part of the program. The next part starts from the tile, once that has been turned. */
static void rotate(builder *b, int index, bool backwards)
{
    nf_cpu_visit *visit = b->visit;
    const nf_cpu_port *tape = nf_cpu_write_tape(b, TAPE_OF_ROTATIONS);
    nf_cpu_emit(b, NF_CPU_OP_END, NULL, NULL);
    visit->rotations[visit->rotation_count++] = (struct nf_cpu_rotation){
        &b->pass->forward.steps[index], (float *)tape->data, backwards, visit->program.length};
    nf_cpu_emit(b, NF_OP_LOAD, tape, NULL);
}

void nf_cpu_go_out(builder *b, int begin, int end, uint64_t kept)
{
    for (int i = begin;; i++) {
        if (kept >> i & 1)
            b->inputs[i] = nf_cpu_keep(b, i);
        if (i >= end && kept >> (i + 1) == 0)
            return;
        const enum nf_op op = b->pass->forward.steps[i].op;
        if (op == NF_OP_STATISTIC)
            nf_cpu_go_through(b, statistic_at(b, i), false);
        else if (op == NF_CPU_OP_ROTATE)
            rotate(b, i, false);
        else if (op < NF_OP_STORE)
            nf_cpu_emit_step(b, i, 0);
    }
}

/* Adds its shares so far. A slot that is only a mask never has one. */
static void join_slot_gradient(builder *b, int slot)
{
    if (b->slot_gradients[slot])
        nf_cpu_emit_add(b, b->slot_gradients[slot]);
}

static void add_to_slot_gradient(builder *b, int slot)
{
    join_slot_gradient(b, slot);
    b->slot_gradients[slot] = nf_cpu_write_tape(b, TAPES_OF_SLOTS + slot - 1);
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
        sums = nf_cpu_port_of(b, role, &partials, NF_CPU_ADDS);
    }
    const bool plain = step->op == NF_OP_ADD || step->op == NF_OP_LOAD;
    const bool adds = gradient ? gradient->accumulates : b->slot_gradients[step->slot] != NULL;
    const bool spoils = sums ? !plain && !product : !plain || adds;
    const nf_cpu_port *g =
        spoils && goes_on && step->op != NF_OP_LOAD ? nf_cpu_keep(b, SPARE_TAPE) : NULL;
    if (step->op == NF_OP_SUB) /* which has kept no input */
        nf_cpu_emit_constant(b, NF_OP_MUL, -1);
    else if (nf_cpu_fills(step->op))
        nf_cpu_emit_constant(b, NF_OP_LOAD, 0);
    else if (!plain && !product)
        nf_cpu_emit_step(b, index, NF_CPU_OP_BACK_TO_OPERAND);
    else if (product && !sums)
        nf_cpu_emit(b, NF_OP_MUL, factor, NULL);
    if (sums)
        nf_cpu_sum_into(b, sums, factor);
    else if (gradient)
        nf_cpu_write_gradient(b, role, gradient);
    else
        add_to_slot_gradient(b, step->slot);
    if (g)
        nf_cpu_emit_load(b, g);
}

void nf_cpu_go_back(builder *b, int begin, int end, bool all_the_way)
{
    for (int i = end - 1; i >= begin; i--) {
        const nf_pass_step *step = &b->pass->forward.steps[i];
        const bool goes_on = all_the_way || (b->wanted & ((UINT64_C(1) << i) - 1));
        if (b->wanted >> i & 1)
            make_operand_gradient(b, i, goes_on);
        if (!goes_on)
            return;
        if (step->op == NF_OP_STORE)
            nf_cpu_emit_add(b, nf_cpu_operand_port(b, i));
        else if (step->op == NF_OP_KEEP)
            join_slot_gradient(b, step->slot);
        else if (step->op == NF_OP_LOAD)
            nf_cpu_emit_constant(b, NF_OP_LOAD, 0);
        else if (step->op == NF_OP_STATISTIC)
            nf_cpu_cross(b, statistic_at(b, i));
        else if (step->op == NF_CPU_OP_ROTATE)
            rotate(b, i, true);
        else if (nf_cpu_fills(step->op))
            nf_cpu_emit_step(b, i, 0)->a = 0;
        else if (!passes_unchanged(step->op))
            nf_cpu_emit_step(b, i, nf_cpu_scales(step->op) ? 0 : NF_CPU_OP_BACK);
    }
}
