/* Sorts and merges a draft's axes into the geometry of a pass.
 *
 * A sample must give the same bits in any batch, and a batch of 1 has no batch axis at all. So the
 * geometry, the reduced axes and the column axis are all settled before that axis is looked at. */
#include "core/axes.h"
#include "core/draft.h"
#include "core/tensor.h"

#include <string.h>

enum { KEPT_AXES = NF_R0, REDUCED_AXES = NF_PASS_AXES - NF_R0 };

/* Axes that every view walks as one. */
typedef struct run {
    int64_t size;
    int axis; /* the innermost of them, which has the run's strides */
} run;

typedef struct run_list {
    int count;
    run runs[NF_DRAFT_AXES]; /* outermost first */
} run_list;

static void sort_axes(const nf_draft *draft, const int64_t *stride, int outermost,
                      nf_axis_order *order)
{
    int count = 0;
    if (outermost != NF_NO_AXIS && draft->size[outermost] > 1)
        order->axes[count++] = outermost;

    const int fixed = count;
    for (int axis = 0; axis < NF_DRAFT_AXES; axis++) {
        if (draft->size[axis] <= 1 || axis == outermost)
            continue;
        int at = count++;
        for (; at > fixed && nf_magnitude(stride[order->axes[at - 1]]) < nf_magnitude(stride[axis]);
             at--)
            order->axes[at] = order->axes[at - 1];
        order->axes[at] = axis;
    }
    order->count = count;
    order->stride = stride;
}

static bool spans_all_axes(const nf_draft *draft, int view, int ignored)
{
    for (int axis = 0; axis < NF_DRAFT_AXES; axis++) {
        if (draft->size[axis] > 1 && draft->views[view].stride[axis] == 0 && axis != ignored)
            return false;
    }
    return true;
}

/* An x that is broadcast says little about the order, so a full-size operand speaks for it. */
static const int64_t *leading_strides(const nf_draft *draft, int ignored)
{
    static const int64_t logical_order[NF_DRAFT_AXES] = {0};
    if (nf_has_axis(draft->present, NF_VIEW_X) && spans_all_axes(draft, NF_VIEW_X, ignored))
        return draft->views[NF_VIEW_X].stride;
    for (int view = NF_VIEW_OPERANDS; view < NF_VIEW_OPERANDS + draft->operand_count; view++) {
        if (spans_all_axes(draft, view, ignored))
            return draft->views[view].stride;
    }
    return logical_order;
}

void nf_order_axes(const nf_draft *draft, int outermost, nf_axis_order *order)
{
    sort_axes(draft, leading_strides(draft, outermost), outermost, order);
}

static bool continues(const nf_draft *draft, int outer_axis, run inner)
{
    for (unsigned rest = draft->present; rest; rest &= rest - 1) {
        const int64_t *stride = draft->views[__builtin_ctz(rest)].stride;
        if (stride[outer_axis] != inner.size * stride[inner.axis])
            return false;
    }
    return true;
}

static void merge_axes(const nf_draft *draft, const nf_axis_order *order, unsigned chosen,
                       run_list *list)
{
    list->count = 0;
    for (int i = 0; i < order->count; i++) {
        run next = {draft->size[order->axes[i]], order->axes[i]};
        if (!nf_has_axis(chosen, next.axis))
            continue;
        if (list->count > 0 && continues(draft, list->runs[list->count - 1].axis, next))
            next.size *= list->runs[--list->count].size;
        list->runs[list->count++] = next;
    }
}

static bool lies_in_columns(const nf_axis_order *order, const run_list *kept,
                            const run_list *reduced)
{
    if (kept->count == 0)
        return false;
    const run *column = &kept->runs[kept->count - 1];
    if (column->axis == order->axes[order->count - 1])
        return reduced->count <= 1;
    if (reduced->count != 2 || reduced->runs[1].size > NF_MAX_GROUP_WIDTH)
        return false;

    const run *group = &reduced->runs[1];
    const int64_t column_stride = order->stride[column->axis];
    return column_stride == group->size * order->stride[group->axis] &&
           nf_magnitude(order->stride[reduced->runs[0].axis]) > nf_magnitude(column_stride);
}

static void add_batch_axis(const nf_draft *draft, enum nf_geometry geometry, run_list *kept)
{
    const int axis = draft->batch_axis;
    if (axis == NF_NO_AXIS || draft->size[axis] == 1)
        return;

    const int column_runs = geometry == NF_GEOMETRY_COLUMNS;
    if (kept->count > column_runs && continues(draft, axis, kept->runs[0])) {
        kept->runs[0].size *= draft->size[axis];
        return;
    }
    for (int i = kept->count++; i > 0; i--)
        kept->runs[i] = kept->runs[i - 1];
    kept->runs[0] = (run){draft->size[axis], axis};
}

/* The innermost run always stays. */
static void loop_over_smallest(const nf_draft *draft, run_list *list, int room, nf_launch *launch)
{
    while (list->count > room) {
        int smallest = 0;
        for (int i = 1; i < list->count - 1; i++) {
            if (list->runs[i].size < list->runs[smallest].size)
                smallest = i;
        }

        const run taken = list->runs[smallest];
        struct nf_loop *loop = &launch->loops[launch->loop_count++];
        *loop = (struct nf_loop){.size = taken.size};
        for (unsigned rest = draft->present; rest; rest &= rest - 1) {
            const int index = __builtin_ctz(rest);
            const nf_draft_view *view = &draft->views[index];
            loop->bytes[index] = view->stride[taken.axis] * nf_element_bytes(view->dtype);
        }

        list->count--;
        for (int i = smallest; i < list->count; i++)
            list->runs[i] = list->runs[i + 1];
    }
}

static nf_gradient_view *gradient_of(nf_backward_pass *pass, int index)
{
    return index == NF_VIEW_DX ? &pass->dx : &pass->gradients[index - NF_VIEW_GRADIENTS];
}

static nf_view *view_of(nf_launch *launch, int index)
{
    nf_pass *pass = &launch->pass;
    switch (index) {
    case NF_VIEW_X:
        return &pass->x;
    case NF_VIEW_Y:
        return &pass->y;
    case NF_VIEW_RECORDS:
        return &pass->records;
    case NF_VIEW_RUNNING_MEAN:
        return &pass->running_mean;
    case NF_VIEW_RUNNING_VAR:
        return &pass->running_var;
    case NF_VIEW_SUMS:
        return &launch->backward.sums;
    default:
        return index < NF_FORWARD_VIEWS ? &pass->operands[index - NF_VIEW_OPERANDS]
                                        : &gradient_of(&launch->backward, index)->view;
    }
}

/* Makes the runs the pass's axes up to `last`. */
static void place_runs(const nf_draft *draft, const run_list *list, int last, nf_launch *launch)
{
    const int first = last + 1 - list->count;
    for (int i = 0; i < list->count; i++)
        launch->pass.size[first + i] = list->runs[i].size;
    for (unsigned rest = draft->present; rest; rest &= rest - 1) {
        const int index = __builtin_ctz(rest);
        nf_view *view = view_of(launch, index);
        for (int i = 0; i < list->count; i++)
            view->stride[first + i] = draft->views[index].stride[list->runs[i].axis];
    }
}

static void begin_backward(const nf_draft *draft, nf_launch *launch)
{
    launch->kind = NF_LAUNCH_BACKWARD;
    launch->backward = (nf_backward_pass){.sums_source = draft->sums_source};
    for (unsigned rest = draft->accumulating; rest; rest &= rest - 1)
        gradient_of(&launch->backward, __builtin_ctz(rest))->accumulates = true;
}

static void begin_pass(const nf_draft *draft, nf_launch *launch)
{
    nf_pass *pass = &launch->pass;
    launch->kind = NF_LAUNCH_PASS;
    if (draft->is_backward)
        begin_backward(draft, launch);
    launch->loop_count = 0;
    *pass = (nf_pass){
        .geometry = NF_GEOMETRY_ROWS,
        .size = {1, 1, 1, 1, 1},
        .operand_count = draft->operand_count,
        .step_count = draft->step_count,
        .steps_before = draft->statistic == NF_STAT_NONE ? draft->step_count : draft->steps_before,
        .statistic = draft->statistic,
        .eps = draft->eps,
        .records_given = draft->records_given,
        .momentum = draft->momentum,
    };
    memcpy(pass->steps, draft->steps, (size_t)draft->step_count * sizeof *pass->steps);
    for (unsigned rest = draft->present; rest; rest &= rest - 1) {
        const int index = __builtin_ctz(rest);
        nf_view *view = view_of(launch, index);
        view->data = draft->views[index].data;
        view->offset = draft->views[index].offset;
        view->dtype = draft->views[index].dtype;
    }
}

static void collapse_pointwise(const nf_draft *draft, nf_launch *launch)
{
    nf_axis_order order;
    run_list all;
    if (draft->is_backward)
        nf_order_axes(draft, NF_NO_AXIS, &order);
    else
        sort_axes(draft, draft->views[NF_VIEW_Y].stride, NF_NO_AXIS, &order);
    merge_axes(draft, &order, ~0U, &all);
    loop_over_smallest(draft, &all, NF_PASS_AXES, launch);
    place_runs(draft, &all, NF_R1, launch);
}

bool nf_collapse(const nf_draft *draft, nf_launch *launch)
{
    begin_pass(draft, launch);
    if (draft->statistic == NF_STAT_NONE) {
        collapse_pointwise(draft, launch);
        return true;
    }

    nf_axis_order order;
    run_list kept;
    run_list reduced;
    const unsigned batch = draft->batch_axis == NF_NO_AXIS ? 0 : 1U << draft->batch_axis;
    nf_order_axes(draft, draft->batch_axis, &order);
    merge_axes(draft, &order, ~(draft->reduced | batch), &kept);
    merge_axes(draft, &order, draft->reduced, &reduced);
    if (reduced.count > REDUCED_AXES)
        return false;

    nf_pass *pass = &launch->pass;
    const bool columns = lies_in_columns(&order, &kept, &reduced);
    pass->geometry = columns ? NF_GEOMETRY_COLUMNS : NF_GEOMETRY_ROWS;
    add_batch_axis(draft, pass->geometry, &kept);
    loop_over_smallest(draft, &kept, KEPT_AXES, launch);
    place_runs(draft, &kept, NF_K2, launch);

    const bool along_r0 = reduced.count == 1 && (columns || draft->statistic == NF_STAT_MERGE);
    place_runs(draft, &reduced, along_r0 ? NF_R0 : NF_R1, launch);
    return true;
}

/* The draft's axes before the last as one run, if every view walks them so. */
static bool merge_rows(const nf_draft *draft, run *rows)
{
    nf_axis_order order = {0};
    for (int axis = 0; axis < NF_LAST_AXIS; axis++) {
        if (draft->size[axis] > 1)
            order.axes[order.count++] = axis;
    }
    run_list list;
    merge_axes(draft, &order, ~0U, &list);
    *rows = list.count ? list.runs[0] : (run){1, NF_SPLIT_AXIS};
    return list.count <= 1;
}

int nf_row_axis(const nf_draft *draft)
{
    run rows;
    return merge_rows(draft, &rows) ? rows.axis : NF_NO_AXIS;
}

void nf_collapse_product(const nf_draft *draft, const nf_product *product, nf_launch *launch)
{
    run_list axes = {0};
    int first = NF_LAST_AXIS - 3;
    if (product->kind == NF_PRODUCT_LINEAR) {
        merge_rows(draft, &axes.runs[axes.count++]);
        first = NF_LAST_AXIS;
    }
    for (int axis = first; axis <= NF_LAST_AXIS; axis++)
        axes.runs[axes.count++] = (run){draft->size[axis], axis};
    begin_pass(draft, launch);
    place_runs(draft, &axes, NF_R1, launch);

    const nf_pass epilogue = launch->pass;
    launch->kind = NF_LAUNCH_PRODUCT;
    launch->product = *product;
    launch->product.epilogue = epilogue;
}

bool nf_launch_advance(nf_launch *launch, int64_t *position)
{
    const int views = launch->kind == NF_LAUNCH_BACKWARD ? NF_MAX_VIEWS : NF_FORWARD_VIEWS;
    for (int i = 0; i < launch->loop_count; i++) {
        const struct nf_loop *loop = &launch->loops[i];
        const bool wraps = ++position[i] == loop->size;
        for (int view = 0; view < views; view++)
            view_of(launch, view)->offset += (wraps ? 1 - loop->size : 1) * loop->bytes[view];
        if (!wraps)
            return true;
        position[i] = 0;
    }
    return false;
}
