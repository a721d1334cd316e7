#include "gpu/relayout.h"
#include "gpu/forward/plan.h"

#include <string.h>

enum {
    /* In a smaller pass, a launch more costs as much as it saves. */
    FEWEST_VALUES = 1 << 18,
    /* A block has so many shorter rows that the cache gathers their values. Writes fill sectors
     * only where adjacent rows share them. */
    SHORTEST_ROW = 32,
    /* A copy reads odd runs a value at a time too. Up to these lengths a warp has several rows,
     * whose values share lines, and the cache does better. */
    LONGEST_GATHERED_ROW = 512,
    LONGEST_GATHERED_BACKWARD_ROW = 128,
    /* A broadcast tensor is gathered again for each use. From this many on, once is faster. */
    FEWEST_USES = 4,
    ALIGNMENT = 16
};

/* The axes of a pass from the innermost on. */
static const int *axes_outwards(const nf_pass *pass)
{
    static const int rows[] = {NF_R1, NF_R0, NF_K2, NF_K1, NF_K0};
    static const int columns[] = {NF_R1, NF_K2, NF_R0, NF_K1, NF_K0};
    return pass->geometry == NF_GEOMETRY_COLUMNS ? columns : rows;
}

static bool is_worth_moving(const nf_relayout *r, const nf_view *view, bool is_written)
{
    const nf_pass *pass = r->pass;
    const int64_t *size = pass->size;
    const bool in_columns = pass->geometry == NF_GEOMETRY_COLUMNS;
    const int inner = in_columns && size[NF_R1] == 1 ? NF_K2 : NF_R1;
    const int64_t run = size[NF_R1] * (in_columns ? size[NF_K2] : 1);
    if (!view->data)
        return false;
    int64_t uses = 1;
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        uses *= view->stride[axis] == 0 ? size[axis] : 1;
    /* A vector of values that lie closer still takes a load for each. */
    const bool is_gathered_often = uses >= FEWEST_USES && view->stride[inner] > 1 &&
                                   nf_is_floating(view->dtype) && nf_vector_length(pass, run) > 1;
    if (!nf_is_scattered(view, inner, run) && !is_gathered_often)
        return false;
    /* Another kernel would take the pass if this were mended, and sum in another order. */
    if (in_columns && !nf_is_one_run(pass, view))
        return false;
    const int next = size[NF_R0] > 1 ? NF_R0 : NF_K2;
    if (!in_columns && run < SHORTEST_ROW && (view->stride[next] == 1 || !is_written))
        return false;
    const bool has_odd_runs =
        view->stride[next] == 1 && size[next] * nf_element_bytes(view->dtype) % ALIGNMENT != 0;
    if (!in_columns && !is_written && has_odd_runs &&
        run <= (r->is_forward ? LONGEST_GATHERED_ROW : LONGEST_GATHERED_BACKWARD_ROW))
        return false;
    if (uses > 1 && is_written)
        return false;
    return uses >= FEWEST_USES || nf_axis_of_runs(pass, view) != NF_PASS_AXES;
}

static bool are_same(const nf_view *a, const nf_view *b)
{
    return a->data == b->data && a->offset == b->offset && a->dtype == b->dtype &&
           memcmp(a->stride, b->stride, sizeof a->stride) == 0;
}

static void consider(nf_relayout *r, nf_view *view, bool is_written)
{
    const nf_pass *pass = r->pass;
    if (r->rooms == NF_MAX_MOVES || !is_worth_moving(r, view, is_written))
        return;
    nf_view dense = {r->rest.data, r->rest.offset, view->dtype, {0}};
    int64_t values = 1;
    for (int i = 0; i < NF_PASS_AXES; i++) {
        const int axis = axes_outwards(pass)[i];
        dense.stride[axis] = view->stride[axis] ? values : 0;
        values *= view->stride[axis] ? pass->size[axis] : 1;
    }
    const int64_t bytes = nf_round_up(values * nf_element_bytes(view->dtype), ALIGNMENT);
    /* Even a copy that is there already gets room: the size must not depend on an address. */
    r->rooms++;
    r->bytes += bytes;
    r->rest.offset += bytes;
    for (const nf_move *move = r->moves; !is_written && move < r->moves + r->count; move++) {
        if (!move->is_written && are_same(&move->given, view)) {
            *view = *move->dense;
            return;
        }
    }
    r->moves[r->count++] = (nf_move){*view, view, is_written};
    *view = dense;
}

/* Tables are not read at the values' own positions. */
static void consider_pass(nf_relayout *r, bool is_forward)
{
    nf_pass *pass = r->pass;
    r->is_forward = is_forward;
    consider(r, &pass->x, false);
    consider(r, &pass->y, is_forward);
    for (const nf_pass_step *step = pass->steps; step < pass->steps + pass->step_count; step++) {
        if (step->operand != NF_NO_OPERAND && step->op != NF_OP_ARGUMENT &&
            step->op != NF_OP_LOOKUP)
            consider(r, &pass->operands[step->operand], is_forward && step->op == NF_OP_STORE);
    }
}

/* Whether the pass is large enough to look at. */
static bool begin(const nf_pass *pass, nf_address scratch, nf_relayout *r)
{
    r->count = r->rooms = 0;
    r->bytes = 0;
    r->rest = scratch;
    return nf_pass_groups(pass) * nf_pass_group_length(pass) >= FEWEST_VALUES;
}

/* The launch that applies records to columns writes planes by itself. */
static nf_status writes_runs(nf_queue *queue, const nf_pass *pass, bool *writes)
{
    nf_gpu_device *device = nf_gpu_device_of(queue);
    nf_view anywhere = pass->y; /* the size of scratch must not depend on an address */
    anywhere.data = NULL;
    anywhere.offset = 0;
    *writes = pass->geometry == NF_GEOMETRY_COLUMNS && nf_pass_applies(pass) &&
              nf_lies_in_packets(device, pass, &anywhere, NF_R0);
    if (!*writes)
        return NF_OK;
    nf_gpu_launch launch = {0};
    NF_TRY(nf_shape_columns(device, pass, pass->records_given, &launch));
    *writes = launch.blocks > 0 && launch.argument.mode != NF_MODE_RESIDENT;
    return NF_OK;
}

nf_status nf_relayout_forward(nf_queue *queue, const nf_pass **pass, nf_address scratch,
                              nf_relayout *relayout)
{
    const enum nf_statistic statistic = (*pass)->statistic;
    if (!begin(*pass, scratch, relayout) || statistic == NF_STAT_NONE ||
        statistic == NF_STAT_MERGE || (*pass)->geometry == NF_GEOMETRY_WINDOWS)
        return NF_OK;
    bool needs_none = false;
    NF_TRY(writes_runs(queue, *pass, &needs_none));
    if (needs_none)
        return NF_OK;
    queue->forward_room = **pass;
    *pass = relayout->pass = &queue->forward_room;
    consider_pass(relayout, true);
    return NF_OK;
}

void nf_relayout_backward(nf_queue *queue, const nf_backward_pass **pass, nf_address scratch,
                          nf_relayout *relayout)
{
    if (!begin(&(*pass)->forward, scratch, relayout))
        return;
    nf_backward_pass *moved = &queue->backward_room;
    *moved = **pass;
    relayout->pass = &moved->forward;
    consider_pass(relayout, false);
    for (int i = -1; i < moved->forward.operand_count; i++) {
        nf_gradient_view *gradient = i < 0 ? &moved->dx : &moved->gradients[i];
        if (!gradient->accumulates)
            consider(relayout, &gradient->view, true);
    }
    *pass = moved;
}

/* Copies -------------------------------------------------------------------------------------- */

/* The axis of the mask along which the view's stride is least. */
static int innermost_of(unsigned axes, const nf_view *view)
{
    int best = __builtin_ctz(axes);
    for (int axis = best + 1; axis < NF_PASS_AXES; axis++)
        best = (axes >> axis & 1) && llabs(view->stride[axis]) < llabs(view->stride[best]) ? axis
                                                                                           : best;
    return best;
}

/* A pass without steps, whose axes are as few as can be, and in its y's order. */
static void plan_copy(const int64_t *size, const nf_move *move, nf_pass *copy)
{
    const nf_view *from = move->is_written ? move->dense : &move->given;
    const nf_view *to = move->is_written ? &move->given : move->dense;
    *copy = (nf_pass){.size = {1, 1, 1, 1, 1},
                      .x = {from->data, from->offset, from->dtype, {0}},
                      .y = {to->data, to->offset, to->dtype, {0}}};
    unsigned left = 0;
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        left |= (unsigned)(size[axis] > 1 && to->stride[axis] != 0) << axis;
    for (int at = NF_PASS_AXES; left;) {
        const int axis = innermost_of(left, to);
        left &= ~(1U << axis);
        if (at == NF_PASS_AXES || from->stride[axis] != copy->size[at] * copy->x.stride[at] ||
            to->stride[axis] != copy->size[at] * copy->y.stride[at]) {
            copy->x.stride[--at] = from->stride[axis];
            copy->y.stride[at] = to->stride[axis];
        }
        copy->size[at] *= size[axis];
    }
}

nf_status nf_load_moves(nf_queue *queue, const nf_relayout *relayout)
{
    for (int i = 0; i < relayout->count; i++) {
        plan_copy(relayout->pass->size, &relayout->moves[i], &queue->copy_room);
        NF_TRY(nf_gpu_load_pass(queue, &queue->copy_room));
    }
    return NF_OK;
}

nf_status nf_run_moves(nf_queue *queue, const nf_relayout *relayout, bool has_written)
{
    /* A kernel that fails to load must do so before the pass has written. */
    if (!has_written)
        NF_TRY(nf_load_moves(queue, relayout));
    for (int i = 0; i < relayout->count; i++) {
        if (relayout->moves[i].is_written != has_written)
            continue;
        plan_copy(relayout->pass->size, &relayout->moves[i], &queue->copy_room);
        NF_TRY(nf_gpu_run_pass(queue, &queue->copy_room, (nf_address){0}));
    }
    return NF_OK;
}

void nf_describe_moves(const nf_relayout *relayout, nf_text *text)
{
    if (relayout->count > 0)
        nf_text_append(text, ", with %d %s transposed through scratch", relayout->count,
                       relayout->count == 1 ? "tensor" : "tensors");
}
