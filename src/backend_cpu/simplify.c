#include "backend_cpu/simplify.h"

#include <string.h>

static void remove_steps(nf_pass *pass, int first, int count)
{
    pass->step_count -= count;
    pass->steps_before -= first < pass->steps_before ? count : 0;
    memmove(pass->steps + first, pass->steps + first + count,
            (size_t)(pass->step_count - first) * sizeof *pass->steps);
}

static bool rounds_to(const nf_pass_step *step, nf_dtype dtype)
{
    return (step->op == NF_OP_ROUND_F16 && dtype == NF_F16) ||
           (step->op == NF_OP_ROUND_BF16 && dtype == NF_BF16);
}

/* x needs no rounding to its own dtype, nor a value to y's. Backward never makes y. */
static void drop_roundings(nf_pass *pass, bool is_backward)
{
    const int last = pass->step_count - 1;
    const nf_pass_step *step = &pass->steps[last];
    if ((last >= pass->steps_before || pass->statistic == NF_STAT_NONE) &&
        (is_backward ? rounds_to(step, NF_F16) || rounds_to(step, NF_BF16)
                     : rounds_to(step, pass->y.dtype)))
        remove_steps(pass, last, 1);
    if (pass->steps_before > 0 && rounds_to(pass->steps, pass->x.dtype))
        remove_steps(pass, 0, 1);
}

int nf_cpu_steps_with_slot(const nf_pass *pass, int slot)
{
    int count = 0;
    for (int i = 0; i < pass->step_count; i++)
        count += pass->steps[i].slot == slot;
    return count;
}

/* `t * v`, `t + v` and `(t + a) * v` come as: keep v, load t, and take v back. */
static bool commute(nf_pass *pass, int at)
{
    nf_pass_step *keep = &pass->steps[at];
    const nf_pass_step *load = keep + 1, *next = keep + 2;
    if (at + 2 >= pass->step_count || keep->op != NF_OP_KEEP || load->op != NF_OP_LOAD ||
        load->operand == NF_NO_OPERAND)
        return false;
    const bool offsets = next->op == NF_OP_ADD && next->operand == NF_NO_OPERAND && !next->slot;
    const int last = at + 2 + offsets;
    if (last >= pass->step_count || (at < pass->steps_before && pass->steps_before <= last))
        return false;
    const nf_pass_step *take = &pass->steps[last];
    if (take->slot != keep->slot || nf_cpu_steps_with_slot(pass, keep->slot) != 2 ||
        !(take->op == NF_OP_MUL || (take->op == NF_OP_ADD && !offsets)))
        return false;
    *keep = (nf_pass_step){offsets ? NF_OP_MUL_OFFSET : take->op, load->operand,
                           .a = offsets ? next->b : 0};
    remove_steps(pass, at + 1, last - at);
    return true;
}

/* A floating tensor as a mask comes as: keep v, load t, keep that, load v, and fill by t. */
static bool inline_mask(nf_pass *pass, int at)
{
    enum { KEEP_VALUE, LOAD_MASK, KEEP_MASK, LOAD_VALUE, FILL, COUNT };
    nf_pass_step *steps = &pass->steps[at];
    if (at + COUNT > pass->step_count ||
        (at < pass->steps_before && pass->steps_before < at + COUNT) ||
        steps[KEEP_VALUE].op != NF_OP_KEEP || steps[LOAD_MASK].op != NF_OP_LOAD ||
        steps[LOAD_MASK].operand == NF_NO_OPERAND || steps[KEEP_MASK].op != NF_OP_KEEP ||
        steps[LOAD_VALUE].op != NF_OP_LOAD || steps[FILL].op != NF_OP_FILL_UNLESS)
        return false;
    const int value = steps[KEEP_VALUE].slot, mask = steps[KEEP_MASK].slot;
    if (steps[LOAD_VALUE].slot != value || steps[FILL].slot != mask ||
        nf_cpu_steps_with_slot(pass, value) != 2 || nf_cpu_steps_with_slot(pass, mask) != 2)
        return false;
    steps[0] = (nf_pass_step){NF_OP_FILL_UNLESS, steps[LOAD_MASK].operand, .a = steps[FILL].a};
    remove_steps(pass, at + 1, COUNT - 1);
    return true;
}

/* `v / norm(v)` comes as a sum of squares, and these steps around it. Backward, a later step might
 * read the quotient, which a bare norm does not make where it is 0. */
static void fold_norm(nf_pass *pass, bool is_backward)
{
    static const enum nf_op ops[] = {NF_OP_KEEP, NF_OP_SQUARE, NF_OP_RELU, NF_OP_SQRT,
                                     NF_OP_KEEP, NF_OP_LOAD,   NF_OP_DIV};
    enum { BEFORE = 2, KEEP_NORM = 4, LOAD_VALUE, DIVIDE, COUNT };
    const int first = pass->steps_before - BEFORE, later = pass->step_count - first - COUNT;
    if (pass->statistic != NF_STAT_SUM || !pass->spreads || pass->inner_count || first < 0 ||
        later < 0 || (is_backward && later > 0))
        return;
    const nf_pass_step *steps = pass->steps + first;
    for (int i = 0; i < COUNT; i++) {
        if (steps[i].op != ops[i])
            return;
    }
    const int value = steps[0].slot, norm = steps[KEEP_NORM].slot;
    if (steps[LOAD_VALUE].slot != value || steps[DIVIDE].slot != norm ||
        nf_cpu_steps_with_slot(pass, value) != 2 || nf_cpu_steps_with_slot(pass, norm) != 2)
        return;
    remove_steps(pass, first + BEFORE, COUNT - BEFORE);
    remove_steps(pass, first, BEFORE);
    pass->slot_count -= 2;
    pass->statistic = NF_STAT_L2;
    pass->eps = NF_CPU_NO_FLOOR;
    pass->spreads = false;
}

void nf_cpu_simplify(nf_pass *pass, bool is_backward)
{
    drop_roundings(pass, is_backward);
    fold_norm(pass, is_backward);
    for (int at = 0; pass->slot_count > 0 && at < pass->step_count; at++)
        pass->slot_count -= commute(pass, at) ? 1 : inline_mask(pass, at) ? 2 : 0;
}
