/* Runs a program section by section, each as a chain of its own. */
#include "core/plan/lowering.h"
#include "core/plan/sections.h"

const nf_tensor *nf_tensor_in(const nf_cutter *cutter, int first, int index, int role)
{
    const int keeper = nf_keeper_of(cutter->chain, index, role);
    return keeper >= 0 && keeper < first ? &cutter->tensors[keeper]
                                         : cutter->chain->steps[index].tensors[role];
}

nf_step nf_without_effects(nf_step step)
{
    if (step.kind == NF_STEP_STORE) {
        const int dtype = step.tensors[NF_OPERAND]->dtype;
        return nf_round(nf_is_floating(dtype) ? (nf_dtype)dtype : NF_F32);
    }
    if (step.kind == NF_STEP_BATCH_NORM_TRAINING)
        step.tensors[NF_RUNNING_MEAN] = step.tensors[NF_RUNNING_VAR] = NULL;
    if (nf_kind_of(&step)->category == NF_CATEGORY_REDUCTION) {
        step.flags &= ~(uint32_t)NF_SAVE_STATS;
        step.tensors[NF_RECORDS] = NULL;
    }
    if (step.flags & NF_SAVE_STATS)
        step.flags ^= NF_SAVE_STATS | NF_USE_STATS;
    return step;
}

nf_step nf_step_in(const nf_cutter *cutter, int first, int index)
{
    nf_step step = cutter->chain->steps[index];
    for (int role = 0; role <= NF_BIAS; role++)
        step.tensors[role] = nf_tensor_in(cutter, first, index, role);
    return cutter->is_backward ? nf_without_effects(step) : step;
}

/* A value that crosses needs no copy if it lies in memory already, and nothing overwrites it. */
static nf_status keep_in_scratch(nf_cutter *cutter, int index, int end, nf_excerpt *excerpt)
{
    nf_tensor *value = &cutter->tensors[index];
    if (excerpt->count == 0 && (cutter->is_backward || !cutter->chain->overwrites_x)) {
        *value = *excerpt->x;
    } else if (!nf_live_steps(cutter, index + 1, end)) {
        excerpt->last_keep = index;
    } else {
        NF_TRY(nf_scratch_tensor(cutter->plan, cutter->pieces, NF_F32,
                                 &cutter->chain->shapes[index], excerpt->x, value));
        excerpt->steps[excerpt->count++] = nf_store(value);
    }
    return NF_OK;
}

nf_status nf_take_excerpt(nf_cutter *cutter, const nf_section *section, const nf_tensor *input,
                          nf_excerpt *excerpt)
{
    const nf_chain *chain = cutter->chain;
    const int first = section->first, end = section->end;
    const int load = nf_leading_load(cutter, first, end);
    excerpt->x = load >= 0 ? nf_tensor_in(cutter, first, load, NF_OPERAND) : input;
    excerpt->count = 0;
    excerpt->last_keep = -1;
    for (uint64_t rest = nf_live_steps(cutter, load >= 0 ? load + 1 : first, end); rest;
         rest &= rest - 1) {
        const int i = __builtin_ctzll(rest);
        nf_step step = nf_step_in(cutter, first, i);
        if (step.kind == NF_STEP_KEEP && nf_is_taken(cutter, i, end, chain->count))
            NF_TRY(keep_in_scratch(cutter, i, end, excerpt));
        if (step.kind == NF_STEP_STORE && chain->late_stores >> i & 1) {
            NF_TRY(nf_late_store_tensor(cutter->plan, chain, i, &cutter->tensors[i]));
            step = nf_store(&cutter->tensors[i]);
        }
        if (step.kind != NF_STEP_KEEP || nf_is_taken(cutter, i, i, end))
            excerpt->steps[excerpt->count++] = step;
    }
    return NF_OK;
}

nf_dtype nf_exact_dtype_after(const nf_tensor *x, const nf_step *steps, int count)
{
    while (count > 0 &&
           (steps[count - 1].kind == NF_STEP_RELU || steps[count - 1].kind == NF_STEP_ABS ||
            steps[count - 1].kind == NF_STEP_NEG))
        count--; /* which round nothing */
    int dtype = count == 0 ? x->dtype : NF_F32;
    if (count > 0 && steps[count - 1].kind == NF_STEP_STORE)
        dtype = steps[count - 1].tensors[NF_OPERAND]->dtype;
    if (count > 0 && steps[count - 1].kind == NF_STEP_ROUND)
        dtype = steps[count - 1].integers[NF_ROUND_DTYPE];
    return nf_is_floating(dtype) ? (nf_dtype)dtype : NF_F32;
}

nf_status nf_place_result(nf_cutter *cutter, const nf_section *section, const nf_excerpt *excerpt,
                          nf_pieces *pieces, nf_tensor *result, bool *runs)
{
    const nf_chain *chain = cutter->chain;
    *runs = excerpt->count > 0 || excerpt->last_keep >= 0;
    if (!*runs) {
        *result = *excerpt->x;
        return NF_OK;
    }

    const nf_step *next = &chain->steps[section->end];
    const bool lasts = excerpt->last_keep >= 0 || next->kind == NF_STEP_KEEP;
    const bool is_matrix = next->kind == NF_STEP_LINEAR ||
                           (excerpt->count > 0 && excerpt->steps[0].kind == NF_STEP_LINEAR);
    const int last = 63 - __builtin_clzll(nf_live_steps(cutter, section->first, section->end));
    NF_TRY(nf_scratch_tensor(cutter->plan, lasts ? cutter->pieces : pieces,
                             cutter->is_backward && nf_kind_of(next)->category != NF_CATEGORY_POOL
                                 ? NF_F32
                                 : nf_exact_dtype_after(excerpt->x, excerpt->steps, excerpt->count),
                             &chain->shapes[last + 1], is_matrix ? NULL : excerpt->x, result));
    if (excerpt->last_keep >= 0)
        cutter->tensors[excerpt->last_keep] = *result;
    return NF_OK;
}

static nf_status emit_excerpt(nf_plan *plan, const nf_section *section, const nf_excerpt *excerpt,
                              const nf_tensor *y)
{
    NF_TRY(nf_check_own_chain(excerpt->x, excerpt->steps, excerpt->count, &plan->chain));
    plan->chain.y = y;
    plan->chain.late_stores = 0;
    nf_lowering state;
    NF_TRY(nf_lower_chain(plan, section->is_fused, section->is_fused && section->spreads, &state));
    return nf_finish_draft(&state);
}

static nf_status emit_sections(nf_cutter *cutter, nf_excerpt *excerpt)
{
    const nf_chain *chain = cutter->chain;
    nf_tensor value = *chain->x;
    for (int first = 0, passes = 0;;) {
        const nf_section section = nf_cut_section(cutter, first);
        NF_TRY(nf_take_excerpt(cutter, &section, &value, excerpt));
        if (section.end == chain->count)
            return emit_excerpt(cutter->plan, &section, excerpt, chain->y);

        nf_tensor result;
        bool runs;
        NF_TRY(nf_place_result(cutter, &section, excerpt,
                               &(nf_pieces){NF_BUFFER_SECTION + passes % 2, 0}, &result, &runs));
        if (runs)
            NF_TRY(emit_excerpt(cutter->plan, &section, excerpt, &result));
        passes += runs;
        value = result;
        first = section.end;
    }
}

typedef struct program_walk {
    nf_chain whole; /* whose place in the plan each excerpt takes in turn */
    nf_cutter cutter;
    nf_excerpt excerpt;
    nf_pieces kept;
} program_walk;

_Static_assert(sizeof(program_walk) <= sizeof(((nf_stream *)0)->program_walk),
               "a stream has room for a program's walk");

nf_status nf_walk_program(nf_plan *plan)
{
    program_walk *walk = (program_walk *)plan->stream->program_walk;
    const nf_chain *whole = &walk->whole;
    nf_cutter *cutter = &walk->cutter;
    walk->whole = plan->chain;
    walk->kept = (nf_pieces){NF_BUFFER_KEPT, 0};
    cutter->plan = plan;
    cutter->chain = whole;
    cutter->live = nf_step_range(0, whole->count);
    cutter->is_backward = false;
    cutter->pieces = &walk->kept;
    for (uint64_t rest = whole->keeps; rest; rest &= rest - 1) {
        if (!whole->users[__builtin_ctzll(rest)])
            cutter->live &= ~(rest & -rest);
    }
    const nf_status status = emit_sections(cutter, &walk->excerpt);
    plan->chain = *whole;
    return status;
}
