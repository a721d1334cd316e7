/* A backward pass as the kernels see it: its vectors, and the columns that make them longer. */
#include "gpu/backward/plan.h"

enum {
    MAX_VIEWS = 3 + 2 * NF_PASS_MAX_OPERANDS,
    /* A vector has values of at most two rows from this length on. */
    SHORTEST_ROW = 7,
    /* Odd rows that are laid end to end, where there is no statistic to say how many. */
    JOINED_ROWS = 32,
    /* Such rows leave a partial sum for each value, which pays only if it has this many terms. */
    FEWEST_TERMS = 32
};

bool nf_is_any_order_allowed(const nf_backward_pass *pass, unsigned operands)
{
    bool is_allowed = !(operands & NF_GROUP_SUMS);
    for (int i = 0; i < pass->forward.operand_count; i++) {
        const nf_gradient_view *gradient = &pass->gradients[i];
        if ((operands >> i & 1) && gradient->view.data &&
            nf_summed_axes(&pass->forward, &gradient->view))
            is_allowed = is_allowed && gradient->spans_samples;
    }
    return is_allowed || pass->groups_span_samples;
}

/* Columns -------------------------------------------------------------------------------------- */

/* The views that tiles touch. */
static int list_views(nf_backward_pass *pass, nf_view **views)
{
    int count = 0;
    views[count++] = &pass->forward.x;
    views[count++] = &pass->forward.y;
    if (pass->dx.view.data)
        views[count++] = &pass->dx.view;
    for (int i = 0; i < pass->forward.operand_count; i++) {
        views[count++] = &pass->forward.operands[i];
        if (pass->gradients[i].view.data)
            views[count++] = &pass->gradients[i].view;
    }
    return count;
}

static bool has_flat_columns(nf_backward_pass *pass)
{
    nf_view *views[MAX_VIEWS];
    const int count = list_views(pass, views);
    bool flat = true;
    for (int i = 0; i < count; i++)
        flat = flat && nf_is_one_run(&pass->forward, views[i]);
    return flat;
}

/* Makes K2 and R1 one run along R1. */
static void flatten_columns(nf_back_pass *back)
{
    nf_backward_pass *pass = &back->pass;
    int64_t *size = pass->forward.size;
    nf_view *views[MAX_VIEWS];
    const int count = list_views(pass, views);
    for (int i = 0; i < count; i++) {
        int64_t *stride = views[i]->stride;
        stride[NF_R1] = size[NF_R1] == 1 ? stride[NF_K2] : stride[NF_R1];
        stride[NF_K2] = size[NF_K2] == 1 ? 0 : stride[NF_K2] - size[NF_R1] * stride[NF_R1];
    }
    for (int i = 0; i < pass->forward.operand_count; i++) {
        int64_t *stride = pass->gradients[i].view.stride;
        if (pass->gradients[i].view.data == NULL || stride[NF_K2] == 0)
            continue;
        *(stride[NF_R1] == 0 ? &back->by_row : &back->by_position) |= 1U << i;
        stride[NF_R1] = stride[NF_R1] == 0 ? stride[NF_K2] : stride[NF_R1];
    }
    back->width = size[NF_R1];
    size[NF_R1] *= size[NF_K2];
    size[NF_K2] = 1;
}

/* Teams could not sum the gradient of such an operand. */
static bool has_operand_for_each_column(const nf_pass *pass)
{
    bool has = false;
    for (int i = 0; i < pass->operand_count; i++)
        has |= pass->operands[i].stride[NF_R0] == 0 && pass->operands[i].stride[NF_K2] != 0;
    return has;
}

/* Columns that a few threads hold are read once, which makes up for their single values. Teams that
 * are not interleaved must leave a warp whole sectors. */
static bool has_short_columns(const nf_pass *pass)
{
    enum { WARP = 32, TILE = NF_BACK_VECTORS(1) };
    const int64_t team = nf_can_interleave(pass) && !NF_STAT_REDUCES(pass->statistic)
                             ? NF_ROWS_THREADS / WARP
                             : WARP * nf_element_bytes(pass->x.dtype) / NF_SECTOR_BYTES;
    return pass->size[NF_R1] == 1 && pass->size[NF_R0] <= team * TILE &&
           !has_operand_for_each_column(pass);
}

static void view_columns(nf_back_pass *back)
{
    const nf_pass *pass = &back->pass.forward;
    const int64_t run = pass->size[NF_K2] * pass->size[NF_R1];
    const bool can_flatten =
        !has_short_columns(pass) && has_flat_columns(&back->pass) && run < NF_GPU_INDEX_LIMIT;
    back->interleaves = nf_can_interleave(pass) && !has_operand_for_each_column(pass) &&
                        (!can_flatten || nf_vector_length(pass, run) == 1);
    if (can_flatten && !back->interleaves)
        flatten_columns(back);
}

/* Odd rows ------------------------------------------------------------------------------------- */

static bool can_read_across_rows(const nf_pass *pass, const nf_view *view)
{
    const bool can_repeat = nf_is_floating(view->dtype) || view->dtype == NF_POSITION;
    return nf_is_one_run(pass, view) ||
           (view->stride[NF_R1] == 0 ? view->dtype != NF_RANDOM
                                     : can_repeat && view->stride[NF_K2] == 0);
}

/* Whether threads can walk along an axis that sums all the gradients which are not one run. */
static bool can_sum_across_rows(const nf_backward_pass *pass)
{
    const nf_pass *forward = &pass->forward;
    const unsigned outer = nf_summed_axes(forward, &(nf_view){0}) & ~(1U << NF_R1);
    unsigned walks = outer & ~(1U << NF_K2);
    bool needs_walk = false;
    for (int i = 0; i < forward->operand_count; i++) {
        const nf_view *view = &pass->gradients[i].view;
        if (view->data == NULL || nf_is_one_run(forward, view))
            continue;
        const unsigned summed = nf_summed_axes(forward, view);
        walks &= view->stride[NF_R1] == 0 || summed == outer ? summed : 0;
        needs_walk = true;
    }
    for (; walks; walks &= walks - 1)
        needs_walk = needs_walk && forward->size[__builtin_ctz(walks)] < FEWEST_TERMS;
    return !needs_walk;
}

/* Whether the odd rows along R1 can move in vectors that run on from each into the next along K2.
 */
static bool can_join_rows(const nf_backward_pass *pass)
{
    const nf_pass *forward = &pass->forward;
    const int64_t run = forward->size[NF_K2] * forward->size[NF_R1];
    bool can = run < NF_GPU_INDEX_LIMIT && nf_vector_length(forward, run) > 1 &&
               nf_is_one_run(forward, &forward->x) && nf_is_one_run(forward, &pass->dx.view) &&
               can_read_across_rows(forward, &forward->y) && can_sum_across_rows(pass);
    for (int i = 0; i < forward->operand_count; i++)
        can = can && can_read_across_rows(forward, &forward->operands[i]);
    return can;
}

/* Takes K2 from R0, in a pass without a statistic whose K0 is unused. */
static void make_columns(nf_backward_pass *pass)
{
    int64_t *size = pass->forward.size;
    const int64_t rows = nf_smaller(size[NF_R0] & -size[NF_R0], JOINED_ROWS);
    nf_view *views[MAX_VIEWS];
    const int count = list_views(pass, views);
    memmove(size, size + 1, NF_R0 * sizeof *size);
    size[NF_K2] = rows;
    size[NF_R0] /= rows;
    for (int i = 0; i < count; i++) {
        memmove(views[i]->stride, views[i]->stride + 1, NF_R0 * sizeof *size);
        views[i]->stride[NF_R0] *= rows;
    }
}

/* A walk along such rows reads their own operands once, and joined ones would for each vector. */
static bool has_many_operands_for_long_rows(const nf_pass *pass)
{
    enum { LONG_ROW = 512, MANY = 3 };
    int count = 0;
    for (const nf_view *view = pass->operands; view < pass->operands + pass->operand_count; view++)
        count += view->stride[NF_R1] == 0 && view->stride[NF_R0] != 0;
    return pass->size[NF_R1] >= LONG_ROW && count >= MANY;
}

/* Single values move at a third of the speed of vectors. That makes up for a second walk only where
 * a team could not hold the group anyway. */
static void join_odd_rows(const nf_backward_pass *pass, nf_back_pass *back)
{
    const nf_pass *forward = &pass->forward;
    const int64_t *size = forward->size;
    const bool is_pointwise = forward->statistic == NF_STAT_NONE;
    /* An x that no gradient depends on may be one value, broadcast. */
    const nf_view *leading = forward->x.stride[NF_R1] == 0 ? &pass->dx.view : &forward->x;
    if (nf_vector_length(forward, size[NF_R1]) > 1 || size[NF_R1] < SHORTEST_ROW ||
        leading->stride[NF_R1] != 1 || (is_pointwise && has_many_operands_for_long_rows(forward)) ||
        !nf_is_any_order_allowed(pass, is_pointwise ? NF_GROUP_SUMS - 1 : NF_GROUP_SUMS))
        return;
    if (is_pointwise ? size[NF_K0] > 1
                     : size[NF_R0] < FEWEST_TERMS ||
                           nf_pass_group_length(forward) <= NF_ROWS_THREADS * NF_BACK_VECTORS(1))
        return;
    if (is_pointwise)
        make_columns(&back->pass);
    if (can_join_rows(&back->pass))
        flatten_columns(back);
    else
        back->pass = *pass;
}

/* Vectors -------------------------------------------------------------------------------------- */

/* As nf_writes_words() tells of a forward pass. A gradient that is summed in a batch is written
 * whole for one sample, so operands count only where no sum's order depends on the answer. */
static bool writes_words(const nf_backward_pass *pass)
{
    bool writes = false, sums = pass->forward.statistic != NF_STAT_NONE;
    for (int i = 0; i < pass->forward.operand_count; i++) {
        const nf_view *view = &pass->gradients[i].view;
        writes |= view->data && view->dtype == NF_F32;
        sums |= view->data && nf_summed_axes(&pass->forward, view);
    }
    return (pass->dx.view.data && pass->dx.view.dtype == NF_F32) || (writes && !sums);
}

void nf_view_backward(nf_gpu_device *device, const nf_backward_pass *pass, nf_back_pass *back)
{
    const nf_pass *forward = &pass->forward;
    back->pass = *pass;
    back->device = device;
    back->width = back->by_row = back->by_position = 0;
    back->interleaves = false;
    back->max_cluster = 0;
    if (forward->geometry == NF_GEOMETRY_COLUMNS && forward->statistic != NF_STAT_NONE)
        view_columns(back);
    if (back->width == 0)
        join_odd_rows(pass, back);
    back->vector = nf_vector_length(forward, back->pass.forward.size[NF_R1]);
    if (back->vector == 8 && writes_words(pass))
        back->vector = 4;
}
