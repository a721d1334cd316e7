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

/* Operands keep their numbers, and slots too. */
void nf_cpu_simplify(nf_pass *pass, bool is_backward);

#endif
