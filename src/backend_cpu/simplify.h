/* Shorter steps for the same values. A GPU's compiler finds these by itself, while on the CPU each
 * step costs an instruction, and a slot a store and a load. */
#ifndef NF_CPU_SIMPLIFY_H
#define NF_CPU_SIMPLIFY_H

#include "core/pass.h"

/* A quick test, which may say yes to a pass that then stays as it is. */
static inline bool nf_cpu_may_simplify(const nf_pass *pass)
{
    if (pass->step_count == 0 || pass->geometry == NF_GEOMETRY_WINDOWS)
        return false;
    const enum nf_op first = pass->steps[0].op, last = pass->steps[pass->step_count - 1].op;
    return pass->slot_count > 0 || first == NF_OP_ROUND_F16 || first == NF_OP_ROUND_BF16 ||
           last == NF_OP_ROUND_F16 || last == NF_OP_ROUND_BF16;
}

/* The eps of a *bare* L2 norm, which comes from `x / sqrt(relu(sum(x^2)))`. It has no floor, and
 * passes no gradient through a norm of 0. It is its pass's only statistic. */
#define NF_CPU_NO_FLOOR (-1.0F)

static inline bool nf_cpu_has_bare_norm(const nf_pass *pass)
{
    return pass->statistic == NF_STAT_L2 && pass->eps == NF_CPU_NO_FLOOR;
}

/* The one that keeps it, and those that take it. */
int nf_cpu_steps_with_slot(const nf_pass *pass, int slot);

/* Operands keep their numbers, and slots too. */
void nf_cpu_simplify(nf_pass *pass, bool is_backward);

#endif
