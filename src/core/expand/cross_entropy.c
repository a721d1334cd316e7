/* Cross entropy. With w as the label's weight, s as the smoothing and C classes, a row's loss is
 *
 *     (1 - s) * w * (lse - v[label]) + s / C * sum(weight * (lse - v))
 *
 * One pass over the logits gives each row's record, and so its lse. The rest is a chain over the
 * rows, which computes the label's logit again from x. Backward is pointwise. */
#include "core/expand/loss.h"
#include "core/plan/lowering.h"

/* The numbers that a chain over the rows keeps values under, as arguments of nf_spare_number. */
enum { LABEL, COUNTS, WEIGHT, TOTAL, TERM, OTHER };

static nf_step keep(const nf_loss *l, int what)
{
    return nf_keep(nf_spare_number(l->e, what));
}

static const nf_tensor *kept(const nf_loss *l, int what)
{
    return nf_kept(nf_spare_number(l->e, what));
}

/* Views ---------------------------------------------------------------------------------------- */

/* A tensor that broadcasts to the logits, at class 0, and its stride along the classes. */
static const nf_tensor *at_first_class(const nf_loss *l, const nf_tensor *tensor, int64_t *pitch)
{
    const int axis = l->axis - (l->logits->rank - tensor->rank);
    *pitch = axis >= 0 && tensor->shape[axis] > 1 ? tensor->strides[axis] : 0;
    if (axis < 0)
        return tensor;
    nf_tensor *view = nf_copy_view(l->e, tensor);
    view->rank--;
    for (int at = axis; at < view->rank; at++) {
        view->shape[at] = tensor->shape[at + 1];
        view->strides[at] = tensor->strides[at + 1];
    }
    return view;
}

static nf_step lookup(const nf_loss *l, const nf_tensor *first, int64_t pitch)
{
    nf_step step = nf_own_step(NF_STEP_LOOKUP, first, l->classes);
    step.integers[NF_PITCH] = (int32_t)pitch;
    return step;
}

static nf_step look_up_class(const nf_loss *l, const nf_tensor *tensor)
{
    int64_t pitch;
    const nf_tensor *first = at_first_class(l, tensor, &pitch);
    return lookup(l, first, pitch);
}

/* Both directions ------------------------------------------------------------------------------ */

/* From the labels: keeps LABEL; COUNTS, which is 0 in an ignored row; WEIGHT; and for a mean the
 * TOTAL of those weights. */
static void weigh_rows(const nf_loss *l, nf_step_list *list)
{
    NF_PUT(list, keep(l, LABEL), nf_sub_scalar(l->ignored), keep(l, COUNTS));
    if (l->weight)
        NF_PUT(list, nf_load(kept(l, LABEL)), look_up_class(l, l->weight));
    else
        NF_PUT(list, nf_pow(0));
    NF_PUT(list, nf_where_scalar(kept(l, COUNTS), 0), keep(l, WEIGHT));
    if (l->reduction == NF_MEAN)
        NF_PUT(list, nf_sum(nf_all_axes(), true), keep(l, TOTAL));
}

/* Forward -------------------------------------------------------------------------------------- */

static bool is_in_reach(const nf_loss *l, const nf_tensor *tensor)
{
    const int axis = l->axis - (l->logits->rank - tensor->rank);
    return nf_is_kept(tensor) || (!nf_is_generated((nf_dtype)tensor->dtype) &&
                                  (axis < 0 || tensor->shape[axis] <= 1 ||
                                   nf_magnitude(tensor->strides[axis]) <= INT32_MAX));
}

/* Whether the main chain so far can run on one logit of each row. */
static bool can_repeat_at_labels(const nf_loss *l)
{
    enum { MOST_STEPS = 24 }; /* to leave room for those of the loss */
    const nf_step_list *list = &l->e->main;
    bool can = nf_has_shape(l->logits, list->x->rank, list->x->shape) && is_in_reach(l, list->x);
    int steps = 0;
    for (const nf_step *step = list->steps; can && step < list->steps + list->count; step++) {
        const nf_category category = nf_kind_of(step)->category;
        const nf_tensor *operand = step->tensors[NF_OPERAND];
        if (category == NF_CATEGORY_OPERAND || category == NF_CATEGORY_LOAD)
            can = is_in_reach(l, operand);
        else
            can = category <= NF_CATEGORY_SCALAR || category == NF_CATEGORY_ROUND ||
                  category == NF_CATEGORY_KEEP;
        steps += operand && !nf_is_kept(operand) ? 6 : 1;
    }
    return can && steps <= MOST_STEPS;
}

static void repeat_at_labels(const nf_loss *l, nf_step_list *list)
{
    const nf_step_list *before = &l->e->main;
    NF_PUT(list, nf_load(kept(l, LABEL)), look_up_class(l, before->x));
    for (int i = 0; i < before->count; i++) {
        nf_step step = before->steps[i];
        const nf_tensor *operand = step.tensors[NF_OPERAND];
        if (operand && !nf_is_kept(operand)) {
            NF_PUT(list, keep(l, TERM), nf_load(kept(l, LABEL)), look_up_class(l, operand),
                   keep(l, OTHER), nf_load(kept(l, TERM)));
            step.tensors[NF_OPERAND] = kept(l, OTHER);
        }
        NF_PUT(list, step);
    }
}

static nf_status expand_forward(nf_loss *l)
{
    nf_expansion *e = l->e;
    if (!can_repeat_at_labels(l))
        NF_TRY(nf_restart_main(e, l->index));
    NF_TRY(nf_measure_logits(l));
    const nf_tensor *sums = l->shifted_sum;

    nf_step_list *list = nf_begin_side(e, l->labels);
    nf_reserve_numbers(e, e->main.steps, e->main.count); /* an expanded where has one */
    weigh_rows(l, list);
    repeat_at_labels(l, list);
    NF_PUT(list, nf_sub(l->maximum), keep(l, TERM), nf_load(l->sum), nf_log());
    if (sums)
        NF_PUT(list, keep(l, OTHER));
    NF_PUT(list, nf_sub(kept(l, TERM)), nf_mul(kept(l, WEIGHT)));
    if (sums)
        NF_PUT(list, nf_mul_scalar(1 - l->smoothing), keep(l, TERM), nf_load(kept(l, OTHER)),
               l->weight ? nf_mul(l->total_weight) : nf_mul_scalar(l->classes), nf_sub(sums),
               nf_mul_scalar(l->smoothing / l->classes), nf_add(kept(l, TERM)));
    NF_PUT(list, nf_where_scalar(kept(l, COUNTS), 0));
    if (l->reduction == NF_MEAN)
        NF_PUT(list, nf_div(kept(l, TOTAL)));
    if (l->reduction != NF_NO_REDUCTION) /* the mean of no rows is NaN */
        NF_PUT(list, (l->reduction == NF_MEAN && nf_is_empty(&l->rows) ? nf_mean : nf_sum)(
                         nf_all_axes(), false));
    e->main = *list;
    return NF_OK;
}

/* Backward ------------------------------------------------------------------------------------- */

/* Each row's dy, its label's weight, and the factor of exp(v - maximum) in its gradient. That is
 * NaN for a label out of range, and as in PyTorch for a NaN logit, even in an ignored row. */
static nf_status find_factors(const nf_loss *l, const nf_tensor *dy, const nf_tensor *weights,
                              const nf_tensor *factors)
{
    nf_step_list *list = nf_begin_side(l->e, l->labels);
    weigh_rows(l, list);
    NF_PUT(list, nf_load(l->e->y));
    if (l->reduction == NF_MEAN)
        NF_PUT(list, nf_div(kept(l, TOTAL)));
    NF_PUT(list, nf_where_scalar(kept(l, COUNTS), 0), nf_store(dy), nf_load(kept(l, LABEL)),
           nf_where_scalar(kept(l, COUNTS), 0), lookup(l, l->sum, 0), keep(l, TERM),
           nf_load(kept(l, WEIGHT)));
    if (l->weight)
        NF_PUT(list, nf_store(weights));
    if (l->weight && l->smoothing > 0)
        NF_PUT(list, nf_mul_scalar(1 - l->smoothing), keep(l, OTHER), nf_load(l->total_weight),
               nf_mul_scalar(l->smoothing / l->classes), nf_add(kept(l, OTHER)));
    NF_PUT(list, nf_div(kept(l, TERM)));
    return nf_emit_list(l->e, list, factors);
}

/* The main chain goes on with a pointwise function that has the loss's derivative:
 *
 *     factor * exp(v - maximum) - (1 - s) * w * v, at the label only, - s / C * weight * v */
static nf_status expand_backward(nf_loss *l)
{
    enum { LOGIT, SO_FAR, DISTANCE };
    nf_expansion *e = l->e;
    const nf_tensor *dy, *weights, *factors;
    NF_TRY(nf_measure_logits(l));
    NF_TRY(nf_side_tensor(e, &l->rows, &dy));
    NF_TRY(nf_side_tensor(e, &l->rows, &weights));
    NF_TRY(nf_side_tensor(e, &l->rows, &factors));
    NF_TRY(find_factors(l, dy, weights, factors));

    nf_step_list *list = &e->main;
    NF_PUT(list, keep(l, LOGIT), nf_sub(nf_for_each_class(l, l->maximum)), nf_exp(),
           nf_mul(nf_for_each_class(l, factors)), keep(l, SO_FAR),
           nf_load(nf_positions_along(e, l->logits, l->axis)),
           nf_sub(nf_for_each_class(l, l->labels)), keep(l, DISTANCE), nf_load(kept(l, LOGIT)),
           nf_mul_scalar(l->smoothing - 1));
    if (l->weight)
        NF_PUT(list, nf_mul(nf_for_each_class(l, weights)));
    NF_PUT(list, nf_masked_fill(kept(l, DISTANCE), 0), nf_add(kept(l, SO_FAR)));
    if (l->smoothing > 0) {
        NF_PUT(list, keep(l, SO_FAR), nf_load(kept(l, LOGIT)),
               nf_mul_scalar(-l->smoothing / l->classes));
        if (l->weight)
            NF_PUT(list, nf_mul(l->weight));
        NF_PUT(list, nf_add(kept(l, SO_FAR)));
    }
    nf_tensor *spread = nf_with_axis(e, dy, l->axis);
    spread->shape[l->axis] = l->logits->size[l->axis];
    e->y = spread;
    return NF_OK;
}

nf_status nf_expand_cross_entropy(nf_expansion *e, int index)
{
    const nf_step *step = &e->given.steps[index];
    const int64_t ignored = nf_long_integer(step, NF_IGNORE_INDEX);
    nf_loss l = {e,
                 index,
                 __builtin_ctz(e->given.axes[index]),
                 &e->given.shapes[index],
                 nf_shape_of(step->tensors[NF_INDICES]),
                 step->tensors[NF_INDICES],
                 step->tensors[NF_WEIGHT],
                 (nf_reduction)step->integers[NF_LOSS_REDUCTION],
                 .ignored = (float)ignored,
                 .smoothing = step->scalars[NF_SCALAR_A]};
    l.classes = (float)l.logits->size[l.axis];
    for (int axis = l.axis + 1; l.weight && axis < l.logits->rank; axis++)
        l.weight = nf_with_axis(e, l.weight, 1);
    return e->is_backward ? expand_backward(&l) : expand_forward(&l);
}
