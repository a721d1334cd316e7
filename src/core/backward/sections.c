/* The walk of a backward call: forwards to each section's input, and back through the sections. */
#include "core/backward/call.h"
#include "core/expand/expansion.h"
#include "core/plan/lowering.h"

#include <string.h>

/* A chain of no steps has one section too. */
static void cut(nf_backward_call *call)
{
    nf_cutter *cutter = &call->cutter;
    cutter->plan = &call->plan;
    cutter->chain = &call->chain;
    cutter->is_backward = true;
    cutter->pieces = &call->lasting;
    memset(cutter->gradients, 0, sizeof cutter->gradients);
    for (const nf_link *link = call->links; link < &call->links[call->link_count]; link++) {
        if (link->role != NF_ROLE_X && link->role != NF_RECORDS)
            cutter->gradients[link->step]++;
    }
    nf_find_needs(call);

    int first = 0;
    call->section_count = 0;
    do {
        call->sections[call->section_count] = nf_cut_section(cutter, first);
        first = call->sections[call->section_count++].end;
    } while (first < call->chain.count);
}

/* Whether a gradient depends on the section's result, or on a value that it keeps for later. */
static bool is_read_later(const nf_backward_call *call, const nf_section *section)
{
    const uint64_t live = nf_live_steps(&call->cutter, section->first, section->end);
    const uint64_t last = live ? nf_step_bit(63 - __builtin_clzll(live)) : 0;
    uint64_t crossing = 0;
    for (uint64_t rest = live & call->chain.keeps; rest; rest &= rest - 1) {
        if (nf_is_taken(&call->cutter, __builtin_ctzll(rest), section->end, call->chain.count))
            crossing |= rest & -rest;
    }
    return (call->read & (last | crossing)) != 0;
}

/* Whether the result of section `index` is needed only for the winners of a last max pooling, and
 * its own x has the layout to stand in for it. */
static bool only_finds_winners(const nf_backward_call *call, int index, const nf_tensor *x)
{
    const nf_chain *chain = &call->chain;
    const nf_step *last = &chain->steps[chain->count - 1];
    const nf_shape *shapes = &chain->shapes[chain->count - 1];
    return index + 2 == call->section_count && !call->sections[index + 1].is_fused &&
           (call->cutter.live >> (chain->count - 1) & 1) &&
           nf_kind_of(last)->category == NF_CATEGORY_POOL &&
           nf_pool_of(last, &shapes[0]).pooling == NF_POOL_MAX && !nf_winners_of(last) &&
           !nf_is_empty(&shapes[0]) && !nf_is_empty(&shapes[1]) &&
           nf_has_shape(&shapes[0], x->rank, x->shape) && nf_is_floating(x->dtype) &&
           is_read_later(call, &call->sections[index]);
}

/* Runs section `index` forward, for the input of the next one and the values that cross. */
static nf_status compute_result(nf_backward_call *call, int index)
{
    const nf_section *section = &call->sections[index];
    nf_excerpt *excerpt = &call->excerpt;
    nf_tensor *result = &call->inputs[index + 1];
    bool runs;
    NF_TRY(nf_take_excerpt(&call->cutter, section, &call->inputs[index], excerpt));
    if (only_finds_winners(call, index, excerpt->x)) {
        *result = *excerpt->x;
        return nf_find_winners(call, section + 1, excerpt, &call->lasting);
    }
    NF_TRY(nf_place_result(&call->cutter, section, excerpt, &call->lasting, result, &runs));
    return runs && is_read_later(call, section)
               ? nf_emit_chain(call, excerpt->x, excerpt->steps, excerpt->count, result)
               : NF_OK;
}

/* What a section starts from, once those before it have run. */
static const nf_tensor *input_of(const nf_backward_call *call, int index)
{
    const nf_section *section = &call->sections[index];
    const int load = nf_leading_load(&call->cutter, section->first, section->end);
    return load >= 0 ? nf_tensor_in(&call->cutter, section->first, load, NF_OPERAND)
                     : &call->inputs[index];
}

/* Whether the last section, not being the first, can do without its input. Another tensor then
 * stands in for that: dy, or before a pooling, which takes only a layout from it, the input before.
 */
static bool stand_in_for_last_input(nf_backward_call *call)
{
    const nf_chain *chain = &call->chain;
    const int last = call->section_count - 1, first = call->sections[last].first;
    for (uint64_t rest = nf_live_steps(&call->cutter, first, chain->count); rest;
         rest &= rest - 1) {
        const int index = __builtin_ctzll(rest);
        if (!nf_ignores_input(call, index) || ((chain->keeps | chain->takers) >> index & 1) ||
            chain->steps[index].kind == NF_STEP_LOAD)
            return false;
    }
    const nf_tensor *stand_in = call->sections[last].is_fused ? chain->y : input_of(call, last - 1);
    if (!nf_has_shape(&chain->shapes[first], stand_in->rank, stand_in->shape) ||
        !nf_is_floating(stand_in->dtype))
        return false;
    call->inputs[last] = *stand_in;
    return true;
}

/* Whether every window has the same number of taps, and that is a power of two. */
static bool has_even_shares(const nf_windows *axis)
{
    return !(axis->size & (axis->size - 1)) && axis->padding == 0 &&
           (int64_t)(axis->count - 1) * axis->stride + axis->size <= axis->length;
}

/* Where the windows of a last pooling lie apart, its gradient holds only zeros and dy's values, or
 * for a mean their shares. bf16 has the range of f32, so it holds those of a power of two. */
static nf_dtype dtype_of_gradient(const nf_backward_call *call, const nf_passage *passage)
{
    const nf_chain *chain = &call->chain;
    const int index = passage->end - 1;
    if (index != chain->count - 1 || nf_kind_of(&chain->steps[index])->category != NF_CATEGORY_POOL)
        return NF_F32;
    const nf_pool pool = nf_pool_of(&chain->steps[index], &chain->shapes[index]);
    const bool is_max = pool.pooling == NF_POOL_MAX;
    bool is_exact = is_max || (pool.pooling != NF_POOL_SUM && chain->y->dtype == NF_BF16);
    for (const nf_windows *axis = pool.axes; axis < pool.axes + NF_POOLED_AXES; axis++)
        is_exact = is_exact && axis->size > 0 && (axis->size - 1) * axis->dilation < axis->stride &&
                   (is_max || has_even_shares(axis));
    return is_exact ? (nf_dtype)chain->y->dtype : NF_F32;
}

/* Finds the x of section `index`, and where its gradient goes. */
static nf_status find_input(nf_backward_call *call, int index, nf_passage *passage, nf_target *dx)
{
    const nf_section *section = &call->sections[index];
    const int first = section->first, load = nf_leading_load(&call->cutter, first, section->end);
    const uint64_t live = nf_live_steps(&call->cutter, first, section->end);
    *passage = (nf_passage){first,        live ? __builtin_ctzll(live) : section->end,
                            section->end, &call->inputs[index],
                            .dx = dx,     .source_of_dy = -1};
    if (load >= 0) {
        passage->start++;
        passage->x = nf_tensor_in(&call->cutter, first, load, NF_OPERAND);
        return nf_find_target(call, first, load, NF_OPERAND, dx);
    }
    if (index == 0 || call->first_wanted >= first) {
        nf_link_target(nf_find_link(call, -1, NF_ROLE_X), dx);
        return NF_OK;
    }
    dx->wanted = true;
    dx->accumulates = false;
    return nf_scratch_tensor(&call->plan, &(nf_pieces){NF_BUFFER_GRADIENT + index % 2, 0},
                             dtype_of_gradient(call, passage), &call->chain.shapes[first],
                             passage->x, &dx->tensor);
}

static nf_status make_x_floating(nf_backward_call *call, nf_passage *passage)
{
    const nf_tensor *x = passage->x;
    if (nf_is_floating(x->dtype))
        return NF_OK;
    const nf_shape shape = nf_shape_of(x);
    passage->x = &call->converted;
    NF_TRY(nf_scratch_tensor(&call->plan, &call->temporary, NF_F32, &shape, x, &call->converted));
    return nf_emit_chain(call, x, NULL, 0, &call->converted);
}

static nf_status go_back(nf_backward_call *call)
{
    const nf_cutter *cutter = &call->cutter;
    nf_target sides[2];
    const nf_tensor *dy = call->chain.y;
    for (int i = call->section_count - 1; i >= 0; i--) {
        const nf_section *section = &call->sections[i];
        if (call->first_wanted >= section->end)
            break;
        nf_passage passage;
        call->temporary = (nf_pieces){NF_BUFFER_TEMPORARY, 0};
        NF_TRY(find_input(call, i, &passage, &sides[i % 2]));
        passage.dy = dy;
        if (nf_leading_load(cutter, section->end, call->chain.count) >= 0) {
            passage.source_of_dy = 63 - __builtin_clzll(nf_live_steps(cutter, 0, section->end));
            passage.dy = nf_joining_gradient(call, passage.source_of_dy);
            if (!passage.dy)
                break; /* nothing before it is wanted */
        }
        NF_TRY(make_x_floating(call, &passage));
        NF_TRY(section->is_fused ? nf_emit_fused(call, &passage) : nf_emit_unfused(call, &passage));
        NF_TRY(nf_add_crossing_shares(call));
        dy = &passage.dx->tensor;
    }
    return NF_OK;
}

/* Nothing depends on the tensors of steps that are skipped, or on an x that a load drops. */
static nf_status zero_unused(nf_backward_call *call)
{
    const bool drops_x = nf_leading_load(&call->cutter, 0, call->chain.count) >= 0;
    for (const nf_link *link = call->links; link < &call->links[call->link_count]; link++) {
        if (link->role == NF_ROLE_X ? drops_x : !(call->cutter.live >> link->step & 1)) {
            nf_target target;
            nf_link_target(link, &target);
            NF_TRY(nf_emit_zeros(call, &target));
        }
    }
    return NF_OK;
}

/* Staged gradients ----------------------------------------------------------------------------- */

static nf_status make_room_for_shares(nf_backward_call *call)
{
    for (nf_link *link = call->links; link < &call->links[call->link_count]; link++) {
        const int64_t elements = nf_elements(link->gradient->tensors[NF_GRADIENT_TENSOR]);
        if (link->is_staged)
            NF_TRY(nf_take_piece(&call->plan, &call->lasting, elements * nf_element_bytes(NF_F32),
                                 &link->staged));
    }
    return NF_OK;
}

/* Each share is added to the next of its gradient, and the last goes to the caller's tensor. */
static nf_status add_shares(nf_backward_call *call)
{
    for (int i = 0; i < call->link_count; i++) {
        const nf_link *link = &call->links[i];
        if (!link->is_staged)
            continue;

        nf_target share;
        nf_target sum;
        nf_link_target(link, &share);
        if (i + 1 < call->link_count && link[1].gradient == link->gradient) {
            nf_link_target(&link[1], &sum);
            sum.accumulates = true;
        } else {
            nf_link_target(&(nf_link){.gradient = link->gradient}, &sum);
        }
        nf_step room;
        NF_TRY(nf_emit_into(call, &share.tensor, &room, 0, &sum));
    }
    return NF_OK;
}

nf_status nf_walk_backward(nf_plan *plan, nf_visitor *visit)
{
    nf_backward_call *call = (nf_backward_call *)plan;
    plan->visit = visit;
    if (call->chain.writes_nothing)
        return NF_OK;

    if (call->is_expanded) {
        NF_TRY(nf_expand_backward(plan, &call->given, &call->chain));
        NF_TRY(nf_link_gradients(call));
    }
    call->lasting = (nf_pieces){NF_BUFFER_LASTING, 0};
    call->crossing.begun = call->crossing.busy = 0;
    call->crossing.share_count = 0;
    call->winners_of = -1;
    NF_TRY(make_room_for_shares(call));

    cut(call);
    call->inputs[0] = *call->chain.x;
    for (int i = 0; i + 1 < call->section_count; i++) {
        if (i + 2 < call->section_count || !stand_in_for_last_input(call))
            NF_TRY(compute_result(call, i));
    }
    NF_TRY(go_back(call));
    NF_TRY(zero_unused(call));
    return add_shares(call);
}
