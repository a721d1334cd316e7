/* Cross entropy: a weighted sum of the log-softmax, with the allowances of those two steps. */
#include "reference/internal.h"

typedef struct loss {
    const ref_step *step;
    const ref_array *labels, *weight;
    ref_partition parts;
    int64_t rows, classes;
} loss;

static loss begin(const ref_step *step, ref_array *const arrays[REF_SLOTS], const ref_array *v)
{
    const ref_partition parts = ref_partition_of(step, v->shape);
    return (loss){step,
                  arrays[REF_INDICES],
                  arrays[REF_OPERAND],
                  parts,
                  ref_count(&parts.groups.shape),
                  ref_count(&parts.members.shape)};
}

static bool is_ignored(const loss *l, int64_t row)
{
    return l->labels->value[row] == (double)l->step->ignore_index;
}

static bool is_class(const loss *l, double label)
{
    return label >= 0 && label < (double)l->classes;
}

static double weight_of(const loss *l, double label)
{
    return !l->weight ? 1 : is_class(l, label) ? l->weight->value[(int64_t)label] : NAN;
}

/* The factor of a class's log-probability in the loss of a row that is not ignored. */
static double factor_of(const loss *l, int64_t row, int64_t class)
{
    const double label = l->labels->value[row], smoothing = l->step->a;
    const double share =
        (label == (double)class) * (1 - smoothing) + smoothing / (double)l->classes;
    return is_class(l, label) ? -share * weight_of(l, (double)class) : NAN;
}

static bool has_term(const loss *l, int64_t row, int64_t class)
{
    const double label = l->labels->value[row];
    return !is_ignored(l, row) && (l->step->a > 0 || label == (double)class || !is_class(l, label));
}

/* What the reduction multiplies each row's loss by. */
static ref_number scale_of(const loss *l)
{
    if (l->step->reduction != NF_MEAN)
        return (ref_number){1, 0};
    ref_number total = {0, 0};
    for (int64_t row = 0; row < l->rows; row++) {
        if (!is_ignored(l, row))
            total = ref_plus(total, ref_term((ref_number){weight_of(l, l->labels->value[row]), 0}));
    }
    return ref_inverse(ref_total(total));
}

void ref_apply_loss(const ref_step *step, ref_array *const arrays[REF_SLOTS], const ref_array *v,
                    ref_array *out)
{
    loss l = begin(step, arrays, v);
    ref_array logits = ref_zeros((ref_shape){1, {l.classes}});
    ref_number total = {0, 0};
    for (int64_t row = 0; row < l.rows; row++, ref_advance(&l.parts.groups)) {
        ref_gather(v, &l.parts, &logits);
        if (step->stats == REF_SAVE_STATS)
            ref_record_logits(arrays[REF_RECORDS], row, &logits);
        ref_normalize(&(ref_step){.op = REF_LOG_SOFTMAX}, arrays, row, &logits);
        ref_number sum = {l.classes == 0 && !is_ignored(&l, row) ? NAN : 0, 0};
        for (int64_t j = 0; j < l.classes; j++) {
            if (has_term(&l, row, j))
                sum =
                    ref_plus(sum, ref_term(ref_scaled(ref_at(&logits, j), factor_of(&l, row, j))));
        }
        if (step->reduction == NF_NO_REDUCTION)
            ref_put(out, row, step->a > 0 ? ref_total(sum) : sum);
        total = ref_plus(total, ref_term(sum));
    }
    if (step->reduction != NF_NO_REDUCTION)
        ref_put(out, 0, ref_weighted(ref_total(total), scale_of(&l)));
    ref_free(&logits);
}

void ref_pull_loss(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                   ref_array *const gradients[REF_SLOTS], const ref_array *v, const ref_array *g,
                   ref_array *dv)
{
    (void)gradients;
    loss l = begin(step, arrays, v);
    const ref_number scale = scale_of(&l);
    ref_array terms = ref_zeros(v->shape), *none[REF_SLOTS] = {0};
    for (int64_t row = 0; row < l.rows; row++, ref_advance(&l.parts.groups)) {
        const ref_number dy =
            ref_weighted(ref_at(g, step->reduction == NF_NO_REDUCTION ? row : 0), scale);
        for (int64_t j = 0; j < l.classes; j++, ref_advance(&l.parts.members)) {
            if (has_term(&l, row, j))
                ref_put(&terms, l.parts.groups.offset + l.parts.members.offset,
                        ref_scaled(dy, factor_of(&l, row, j)));
        }
    }
    ref_pull_groups(&(ref_step){REF_LOG_SOFTMAX, .axes = step->axes}, none, none, v, &terms, dv);
    ref_free(&terms);
}
