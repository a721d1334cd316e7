/* Which steps a backward call needs, and which of their results. */
#include "core/backward/call.h"

static uint64_t find_live_steps(const nf_backward_call *call)
{
    const nf_chain *chain = &call->chain;
    uint64_t live = 0;
    bool is_needed = true; /* the result of step i */
    for (int i = chain->count - 1; i >= 0; i--) {
        const int kind = chain->steps[i].kind;
        if (kind == NF_STEP_KEEP && !(chain->users[i] & live))
            continue;
        if (kind == NF_STEP_ROUND && !live && i > 0) /* which passes dy on as it is */
            continue;
        is_needed |= kind == NF_STEP_KEEP || (kind == NF_STEP_STORE && call->cutter.gradients[i]);
        live |= is_needed ? nf_step_bit(i) : 0;
        is_needed &= kind != NF_STEP_LOAD;
    }
    return live;
}

/* The mask of the steps that keep what this one takes. */
static uint64_t keepers_of(const nf_chain *chain, int index)
{
    uint64_t keepers = 0;
    for (uint64_t rest = chain->keeps; rest; rest &= rest - 1)
        keepers |= chain->users[__builtin_ctzll(rest)] >> index & 1 ? rest & -rest : 0;
    return keepers;
}

/* Whether one of the step's own tensors, or a value that it takes, varies. */
static bool has_varying_operand(const nf_backward_call *call, int index)
{
    return call->cutter.gradients[index] || (keepers_of(&call->chain, index) & call->varying);
}

static void find_varying_steps(nf_backward_call *call)
{
    bool varies = call->first_wanted < 0;
    call->varying = 0;
    for (int i = 0; i < call->chain.count; i++) {
        const nf_step *step = &call->chain.steps[i];
        if (!(call->cutter.live >> i & 1))
            continue;
        varies = (varies && step->kind != NF_STEP_LOAD) || has_varying_operand(call, i) ||
                 nf_find_link(call, i, NF_RECORDS);
        call->varying |= varies ? nf_step_bit(i) : 0;
    }
}

bool nf_ignores_input(const nf_backward_call *call, int index)
{
    const nf_step *step = &call->chain.steps[index];
    const nf_category category = nf_kind_of(step)->category;
    const int op = nf_kind_of(step)->lowers_to;
    if (category == NF_CATEGORY_POOL)
        return op != NF_STAT_MAX || nf_winners_of(step);
    if (nf_rectifies_pooling(&call->cutter, index))
        return nf_winners_of(step + 1) != NULL;
    if (category != NF_CATEGORY_OPERAND && category != NF_CATEGORY_SCALAR)
        return category == NF_CATEGORY_ROUND || category == NF_CATEGORY_KEEP ||
               category == NF_CATEGORY_LOAD || category == NF_CATEGORY_ROTATION;
    const bool scales = (op == NF_OP_MUL || op == NF_OP_DIV) && !has_varying_operand(call, index);
    return scales || op == NF_OP_ADD || op == NF_OP_SUB;
}

static void find_read_steps(nf_backward_call *call)
{
    const nf_chain *chain = &call->chain;
    bool is_read = false; /* the result of step i */
    call->read = 0;
    for (int i = chain->count - 1; i >= 0; i--) {
        const nf_step *step = &chain->steps[i];
        if (!(call->cutter.live >> i & 1))
            continue;
        is_read |= call->read >> i & 1;
        call->read |= is_read ? nf_step_bit(i) : 0;
        const bool varies = call->varying >> i & 1, is_load = step->kind == NF_STEP_LOAD;
        call->read |= is_read || (varies && !is_load) ? keepers_of(chain, i) : 0;
        is_read = !is_load && (is_read || (varies && !nf_ignores_input(call, i)));
    }
}

void nf_find_needs(nf_backward_call *call)
{
    call->cutter.live = find_live_steps(call);
    find_varying_steps(call);
    find_read_steps(call);
}
