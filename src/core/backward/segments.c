/* The walk of a backward call: forwards to each segment's input, and back through the segments. */
#include "core/backward/call.h"

static bool begins_unfused(const nf_chain *chain, int first)
{
    return first < chain->count && nf_is_unfused(&chain->steps[first]);
}

/* A chain of no steps has one segment too. */
static void cut(const nf_backward_call *call, nf_segment_list *list)
{
    int first = 0;
    list->count = 0;
    do {
        list->first[list->count++] = first;
        first = begins_unfused(&call->chain, first) ? first + 1 : nf_fused_end(call, first);
    } while (first < call->chain.count);
    list->first[list->count] = first;
}

/* Computes the input of segment `index` by the one before it. */
static nf_status compute_input(nf_backward_call *call, nf_segment_list *list, int index)
{
    const nf_chain *chain = &call->chain;
    const int first = list->first[index - 1];
    const int end = list->first[index];
    nf_step steps[NF_BACKWARD_MAX_STEPS];
    for (int i = first; i < end; i++)
        steps[i - first] = nf_step_to_repeat(&chain->steps[i]);

    const nf_tensor *before = &list->inputs[index - 1];
    const bool is_matrix =
        chain->steps[first].kind == NF_STEP_LINEAR || chain->steps[end].kind == NF_STEP_LINEAR;
    NF_TRY(nf_scratch_tensor(&call->plan, &call->kept, NF_F32, &chain->shapes[end],
                             is_matrix ? NULL : before, &list->inputs[index]));
    return nf_emit_chain(call, before, steps, end - first, &list->inputs[index]);
}

static nf_status choose_dx(nf_backward_call *call, const nf_segment_list *list, int index,
                           nf_target *dx)
{
    const int first = list->first[index];
    if (index == 0 || call->first_wanted >= first) {
        nf_link_target(nf_find_link(call, -1, NF_SLOT_X), dx);
        return NF_OK;
    }
    dx->wanted = true;
    dx->accumulates = false;
    return nf_scratch_tensor(&call->plan, &(nf_pieces){NF_BUFFER_GRADIENT + index % 2, 0}, NF_F32,
                             &call->chain.shapes[first], &list->inputs[index], &dx->tensor);
}

static nf_status go_back(nf_backward_call *call, const nf_segment_list *list)
{
    nf_target sides[2];
    const nf_tensor *dy = call->chain.y;
    for (int i = list->count - 1; i >= 0; i--) {
        nf_target *dx = &sides[i % 2];
        NF_TRY(choose_dx(call, list, i, dx));

        const nf_segment segment = {list->first[i], list->first[i + 1], &list->inputs[i], dy, dx};
        call->temporary = (nf_pieces){NF_BUFFER_TEMPORARY, 0};
        NF_TRY(begins_unfused(&call->chain, segment.first) ? nf_emit_unfused(call, &segment)
                                                           : nf_emit_fused(call, &segment));
        if (!dx->wanted)
            break;
        dy = &dx->tensor;
    }
    return NF_OK;
}

/* Staged gradients ----------------------------------------------------------------------------- */

static nf_status make_room_for_shares(nf_backward_call *call)
{
    for (nf_link *link = call->links; link < &call->links[call->link_count]; link++) {
        const int64_t elements = nf_elements(link->gradient->tensors[NF_GRADIENT_TENSOR]);
        if (link->is_staged)
            NF_TRY(nf_take_piece(&call->plan, &call->kept, elements * nf_element_bytes(NF_F32),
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

    call->kept = (nf_pieces){NF_BUFFER_KEPT, 0};
    NF_TRY(make_room_for_shares(call));

    nf_segment_list *list = &call->segments;
    cut(call, list);
    list->inputs[0] = *call->chain.x;
    for (int i = 1; i < list->count; i++)
        NF_TRY(compute_input(call, list, i));
    NF_TRY(go_back(call, list));
    return add_shares(call);
}
