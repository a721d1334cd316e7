/* Where the slots of a pass in bands wait, and which of its steps need only one value per group. */
#include "backend_cpu/forward/plan.h"

static uint8_t bit_of(int slot)
{
    return (uint8_t)(1U << slot >> 1);
}

_Static_assert(NF_PASS_MAX_SLOTS <= 8, "a mask has a bit for each slot");

/* Those that are taken after a statistic, and were kept before it. */
static uint8_t slots_to_hold(const nf_pass *pass)
{
    uint8_t kept = 0, earlier = 0, held = 0;
    for (int i = 0; i < pass->step_count; i++) {
        const nf_pass_step *step = &pass->steps[i];
        if (i == pass->steps_before || step->op == NF_OP_STATISTIC)
            earlier = kept;
        if (step->op == NF_OP_KEEP)
            kept |= bit_of(step->slot);
        else if (step->slot)
            held |= earlier & bit_of(step->slot);
    }
    return held;
}

static bool stays_uniform(const nf_pass *pass, const nf_pass_step *step, uint8_t uniform)
{
    if (step->op > NF_OP_KEEP)
        return false;
    if (step->slot)
        return step->op == NF_OP_KEEP || uniform & bit_of(step->slot);
    if (step->operand == NF_NO_OPERAND)
        return true;
    const int64_t *stride = pass->operands[step->operand].stride;
    return stride[NF_R0] == 0 && stride[NF_R1] == 0;
}

static void find_uniform_steps(const nf_pass *pass, nf_cpu_plan *plan)
{
    uint8_t uniform = 0;
    int end = pass->steps_before, takers = 0;
    for (; end < pass->step_count && stays_uniform(pass, &pass->steps[end], uniform); end++) {
        if (pass->steps[end].op == NF_OP_KEEP)
            uniform |= bit_of(pass->steps[end].slot);
    }
    for (const nf_pass_step *step = pass->steps + end; step < pass->steps + pass->step_count;
         step++)
        takers += step->slot && uniform & bit_of(step->slot);
    if (takers <= NF_CPU_MAX_UNIFORM_TAKERS) {
        plan->uniform_slots = uniform;
        plan->uniform_steps = (uint8_t)(end - pass->steps_before);
    }
}

void nf_cpu_place_slots(const nf_pass *pass, nf_cpu_plan *plan)
{
    if (pass->records_given) /* then one chain does it all */
        return;
    plan->held_slots = slots_to_hold(pass);
    if (pass->spreads && pass->y.data)
        find_uniform_steps(pass, plan);
}
