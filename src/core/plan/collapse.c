/* Sorts and merges a draft's axes into the geometry of a pass.
 *
 * A sample must give the same bits in any batch, and a batch of 1 has no batch axis at all. So the
 * geometry, the reduced axes and the column axis are all settled before that axis is looked at. */
#include "core/plan/draft.h"
#include "core/tensor/axes.h"
#include "core/tensor/tensor.h"

#include <stddef.h>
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

/* The mask of the axes longer than 1, apart from `ignored`. */
static unsigned long_axes(const nf_draft *draft, int ignored)
{
    unsigned axes = 0;
    for (int axis = 0; axis < NF_DRAFT_AXES; axis++)
        axes |= (unsigned)(draft->size[axis] > 1) << axis;
    return ignored == NF_NO_AXIS ? axes : axes & ~(1U << ignored);
}

/* Adds `axes` to the end of the order, by falling stride. */
static void sort_axes(unsigned axes, const int64_t *stride, nf_axis_order *order)
{
    const int fixed = order->count;
    for (; axes; axes &= axes - 1) {
        const int axis = __builtin_ctz(axes);
        int at = order->count++;
        for (; at > fixed && nf_magnitude(stride[order->axes[at - 1]]) < nf_magnitude(stride[axis]);
             at--)
            order->axes[at] = order->axes[at - 1];
        order->axes[at] = axis;
    }
    order->stride = stride;
}

static bool spans(const nf_draft_view *view, unsigned axes)
{
    for (; axes; axes &= axes - 1) {
        if (view->stride[__builtin_ctz(axes)] == 0)
            return false;
    }
    return true;
}

/* An x that is broadcast says little about the order, so its gradient or a full-size operand
 * speaks for it. */
static const int64_t *leading_strides(const nf_draft *draft, unsigned axes)
{
    static const int64_t logical_order[NF_DRAFT_AXES] = {0};
    if (nf_has_axis(draft->present, NF_VIEW_X) && spans(&draft->views[NF_VIEW_X], axes))
        return draft->views[NF_VIEW_X].stride;
    if (nf_has_axis(draft->present, NF_VIEW_DX) && spans(&draft->views[NF_VIEW_DX], axes))
        return draft->views[NF_VIEW_DX].stride;
    for (int view = NF_VIEW_OPERANDS; view < NF_VIEW_OPERANDS + draft->operand_count; view++) {
        if (spans(&draft->views[view], axes))
            return draft->views[view].stride;
    }
    return logical_order;
}

void nf_order_axes(const nf_draft *draft, int outermost, nf_axis_order *order)
{
    const unsigned axes = long_axes(draft, outermost);
    order->count = 0;
    if (outermost != NF_NO_AXIS && draft->size[outermost] > 1)
        order->axes[order->count++] = outermost;
    sort_axes(axes, leading_strides(draft, axes), order);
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

static inline void merge_axes(const nf_draft *draft, const nf_axis_order *order, unsigned chosen,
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
static void loop_over_smallest(const nf_draft *draft, run_list *list, int room,
                               nf_planned_launch *launch)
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

static nf_view *view_of(nf_planned_launch *launch, int index)
{
    static const size_t offsets[NF_VIEW_OPERANDS] = {
        [NF_VIEW_X] = offsetof(nf_pass, x),
        [NF_VIEW_Y] = offsetof(nf_pass, y),
        [NF_VIEW_RECORDS] = offsetof(nf_pass, records),
        [NF_VIEW_RUNNING_MEAN] = offsetof(nf_pass, running_mean),
        [NF_VIEW_RUNNING_VAR] = offsetof(nf_pass, running_var),
    };
    if (index < NF_VIEW_OPERANDS)
        return (nf_view *)((char *)&launch->pass + offsets[index]);
    if (index < NF_FORWARD_VIEWS)
        return &launch->pass.operands[index - NF_VIEW_OPERANDS];
    return index == NF_VIEW_SUMS ? &launch->backward.sums
                                 : &gradient_of(&launch->backward, index)->view;
}

/* The runs that become axes of the pass. */
typedef struct placement {
    int count;
    struct placed_run {
        run run;
        int pass_axis;
    } runs[NF_PASS_AXES];
} placement;

/* Makes the runs the pass's axes up to `last`. */
static void place_runs(const run_list *list, int last, placement *placed)
{
    for (int i = 0; i < list->count; i++)
        placed->runs[placed->count++] =
            (struct placed_run){list->runs[i], last + 1 - list->count + i};
}

static void write_views(const nf_draft *draft, const placement *placed, nf_planned_launch *launch)
{
    for (int index = 0; index < NF_VIEW_OPERANDS + draft->operand_count; index++)
        *view_of(launch, index) = (nf_view){0};
    for (unsigned rest = draft->present; rest; rest &= rest - 1) {
        const int index = __builtin_ctz(rest);
        const nf_draft_view *from = &draft->views[index];
        nf_view *view = view_of(launch, index);
        view->data = from->data;
        view->offset = from->offset;
        view->dtype = from->dtype;
        for (int i = 0; i < placed->count; i++)
            view->stride[placed->runs[i].pass_axis] = from->stride[placed->runs[i].run.axis];
    }
}

static void begin_backward(const nf_draft *draft, nf_planned_launch *launch)
{
    launch->kind = NF_LAUNCH_BACKWARD;
    launch->backward = (nf_backward_pass){.sums_source = draft->sums_source,
                                          .groups_span_samples =
                                              nf_has_axis(draft->spanning_samples, NF_VIEW_SUMS)};
    for (unsigned rest = draft->spanning_samples & ~nf_first_axes(NF_VIEW_DX); rest;
         rest &= rest - 1)
        gradient_of(&launch->backward, __builtin_ctz(rest))->spans_samples = true;
    for (unsigned rest = draft->accumulating; rest; rest &= rest - 1)
        gradient_of(&launch->backward, __builtin_ctz(rest))->accumulates = true;
}

/* Field by field, since clearing a whole pass first would show in the time of a small call. */
static void write_pass(const nf_draft *draft, enum nf_geometry geometry, const placement *placed,
                       nf_planned_launch *launch)
{
    nf_pass *pass = &launch->pass;
    launch->kind = NF_LAUNCH_PASS;
    if (draft->is_backward)
        begin_backward(draft, launch);
    pass->geometry = geometry;
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        pass->size[axis] = 1;
    for (int i = 0; i < placed->count; i++)
        pass->size[placed->runs[i].pass_axis] = placed->runs[i].run.size;
    write_views(draft, placed, launch);

    pass->operand_count = draft->operand_count;
    pass->step_count = draft->step_count;
    pass->steps_before = draft->statistic == NF_STAT_NONE ? draft->step_count : draft->steps_before;
    memcpy(pass->steps, draft->steps, (size_t)draft->step_count * sizeof *pass->steps);
    pass->slot_count = draft->slot_count;
    pass->inner_count = draft->inner_count;
    pass->statistic = draft->statistic;
    pass->spreads = draft->spreads;
    pass->reduces_batch = draft->reduces_batch;
    pass->eps = draft->eps;
    pass->records_given = draft->records_given;
    pass->momentum = draft->momentum;
}

static void collapse_pointwise(const nf_draft *draft, nf_planned_launch *launch)
{
    nf_axis_order order = {0};
    run_list all;
    placement placed;
    if (draft->is_backward)
        nf_order_axes(draft, NF_NO_AXIS, &order);
    else
        sort_axes(long_axes(draft, NF_NO_AXIS), draft->views[NF_VIEW_Y].stride, &order);
    merge_axes(draft, &order, ~0U, &all);
    loop_over_smallest(draft, &all, NF_PASS_AXES, launch);
    placed.count = 0;
    place_runs(&all, NF_R1, &placed);
    write_pass(draft, NF_GEOMETRY_ROWS, &placed, launch);
}

static void collapse_windows(const nf_draft *draft, nf_planned_launch *launch)
{
    placement placed = {0};
    for (int i = 0; i < draft->pooled_dimensions + 2; i++) {
        const int axis = NF_LAST_AXIS - i, leading = i - draft->pooled_dimensions;
        placed.runs[placed.count++] = (struct placed_run){
            {draft->size[axis], axis}, leading < 0 ? NF_R1 - i : NF_K1 - leading};
    }
    write_pass(draft, NF_GEOMETRY_WINDOWS, &placed, launch);
    launch->pass.pool = draft->pool;
}

static bool runs_along(const nf_draft *draft, int view, int axis)
{
    return nf_has_axis(draft->present, view) && draft->views[view].stride[axis] == 1;
}

/* How many views have a value for each position of a sample, and runs along the axis. */
static int count_along(const nf_draft *draft, int axis)
{
    const unsigned axes = long_axes(draft, draft->batch_axis);
    int count = 0;
    for (unsigned rest = draft->present; rest; rest &= rest - 1) {
        const int view = __builtin_ctz(rest);
        count += runs_along(draft, view, axis) && spans(&draft->views[view], axes) &&
                 nf_is_floating(draft->views[view].dtype);
    }
    return count;
}

/* Where x lies in columns and the result in short rows, the pass follows the result, unless most
 * tensors lie as x does: the cache gathers scattered reads, but not scattered writes. */
static void follow_result(const nf_draft *draft, nf_axis_order *order)
{
    enum { LONGEST_GATHERED_ROW = 4096 };
    const unsigned reduced = draft->reduced & long_axes(draft, NF_NO_AXIS);
    const int axis = reduced ? __builtin_ctz(reduced) : NF_NO_AXIS;
    if (axis == NF_NO_AXIS || reduced != 1U << axis || axis == draft->batch_axis ||
        order->axes[order->count - 1] == axis || draft->size[axis] > LONGEST_GATHERED_ROW ||
        !runs_along(draft, NF_VIEW_Y, axis) ||
        (nf_has_axis(draft->present, NF_VIEW_DX) && !runs_along(draft, NF_VIEW_DX, axis)) ||
        count_along(draft, order->axes[order->count - 1]) > count_along(draft, axis) + 1)
        return;
    order->count = draft->batch_axis != NF_NO_AXIS && draft->size[draft->batch_axis] > 1;
    sort_axes(long_axes(draft, draft->batch_axis), draft->views[NF_VIEW_Y].stride, order);
}

bool nf_collapse(const nf_draft *draft, nf_planned_launch *launch)
{
    launch->loop_count = 0;
    if (draft->statistic == NF_STAT_NONE) {
        collapse_pointwise(draft, launch);
        return true;
    }
    if (draft->statistic == NF_STAT_POOL) {
        collapse_windows(draft, launch);
        return true;
    }

    nf_axis_order order;
    run_list kept;
    run_list reduced;
    const unsigned batch = draft->batch_axis == NF_NO_AXIS ? 0 : 1U << draft->batch_axis;
    nf_order_axes(draft, draft->batch_axis, &order);
    follow_result(draft, &order);
    merge_axes(draft, &order, ~(draft->reduced | batch), &kept);
    merge_axes(draft, &order, draft->reduced, &reduced);
    if (reduced.count > REDUCED_AXES)
        return false;

    const bool columns = lies_in_columns(&order, &kept, &reduced) &&
                         !nf_has_rotation(draft->statistic, draft->steps, draft->steps_before);
    const enum nf_geometry geometry = columns ? NF_GEOMETRY_COLUMNS : NF_GEOMETRY_ROWS;
    add_batch_axis(draft, geometry, &kept);
    loop_over_smallest(draft, &kept, KEPT_AXES, launch);

    const bool along_r0 = reduced.count == 1 && (columns || draft->statistic == NF_STAT_MERGE);
    placement placed;
    placed.count = 0;
    place_runs(&kept, NF_K2, &placed);
    place_runs(&reduced, along_r0 ? NF_R0 : NF_R1, &placed);
    write_pass(draft, geometry, &placed, launch);
    return true;
}

unsigned nf_stacked_axes(const nf_draft *draft)
{
    /* Each run has records of its own, which shorter ones would not be worth. */
    enum { SHORTEST_RUN = 16 };
    const unsigned axes = long_axes(draft, NF_NO_AXIS);
    if (draft->statistic != NF_STAT_MOMENTS || draft->inner_count > 0 ||
        __builtin_popcount(draft->reduced & axes) < 2 || nf_has_axis(axes, NF_SPLIT_AXIS) ||
        !spans(&draft->views[NF_VIEW_X], axes))
        return 0;
    nf_axis_order order;
    run_list reduced;
    nf_order_axes(draft, draft->batch_axis, &order);
    merge_axes(draft, &order, draft->reduced, &reduced);
    if (nf_has_axis(draft->reduced, order.axes[order.count - 1]) || reduced.count < 2 ||
        reduced.runs[reduced.count - 1].size < SHORTEST_RUN)
        return 0;
    unsigned outer = 0;
    for (int i = 0; i < order.count && !nf_has_axis(outer, reduced.runs[reduced.count - 2].axis);
         i++)
        outer |= 1U << order.axes[i];
    return outer & draft->reduced;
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

void nf_collapse_product(const nf_draft *draft, const nf_product *product,
                         nf_planned_launch *launch)
{
    run_list axes = {0};
    int first = NF_LAST_AXIS - 3;
    if (product->kind == NF_PRODUCT_LINEAR) {
        merge_rows(draft, &axes.runs[axes.count++]);
        first = NF_LAST_AXIS;
    }
    for (int axis = first; axis <= NF_LAST_AXIS; axis++)
        axes.runs[axes.count++] = (run){draft->size[axis], axis};
    placement placed = {0};
    place_runs(&axes, NF_R1, &placed);
    launch->loop_count = 0;
    write_pass(draft, NF_GEOMETRY_ROWS, &placed, launch);

    const nf_pass epilogue = launch->pass;
    launch->kind = NF_LAUNCH_PRODUCT;
    launch->product = *product;
    launch->product.epilogue = epilogue;
}

bool nf_launch_advance(nf_planned_launch *launch, int64_t *position)
{
    const int views = launch->kind == NF_LAUNCH_BACKWARD
                          ? NF_MAX_VIEWS
                          : NF_VIEW_OPERANDS + launch->pass.operand_count;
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
