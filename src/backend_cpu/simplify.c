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

static int steps_with_slot(const nf_pass *pass, int slot)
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
    if (take->slot != keep->slot || steps_with_slot(pass, keep->slot) != 2 ||
        !(take->op == NF_OP_MUL || (take->op == NF_OP_ADD && !offsets)))
        return false;
    *keep = (nf_pass_step){offsets ? NF_OP_MUL_OFFSET : take->op, load->operand,
                           .a = offsets ? next->b : 0};
    remove_steps(pass, at + 1, last - at);
    return true;
}

void nf_cpu_simplify(nf_pass *pass, bool is_backward)
{
    drop_roundings(pass, is_backward);
    for (int at = 0; pass->slot_count > 0 && at < pass->step_count; at++)
        pass->slot_count -= commute(pass, at);
}
