/* The gradients of norms, softmax and reductions. */
#include "reference/internal.h"

#include <string.h>

/* One group on its way back. */
typedef struct group {
    int64_t index, length;
    ref_array v; /* the step's input */
    ref_array n; /* the normalized value */
    ref_array g; /* the gradient of n, and then of v */
} group;

typedef struct sums {
    ref_number g, g_n;
} sums;

static void copy_input(group *one)
{
    memcpy(one->n.value, one->v.value, (size_t)one->length * sizeof(double));
    memcpy(one->n.bound, one->v.bound, (size_t)one->length * sizeof(double));
}

/* Norms and softmax ---------------------------------------------------------------------------- */

/* Takes g back through the weight and the bias. */
static sums pull_affine(ref_op op, const ref_array *weight, ref_array *const gradients[REF_SLOTS],
                        const ref_array *g, ref_partition *parts, group *one)
{
    sums total = {0};
    for (int64_t j = 0; j < one->length; j++, ref_advance(&parts->members)) {
        int64_t i = parts->groups.offset + parts->members.offset;
        int64_t at = ref_weight_index(op, &g->shape, i, j);
        ref_number n = ref_at(&one->n, j), incoming = ref_at(g, i);
        ref_add_to(gradients[REF_BIAS], at, incoming);
        ref_add_to(gradients[REF_OPERAND], at, ref_times(incoming, n));
        incoming = ref_weighted(incoming, ref_at_or(weight, at, 1));
        ref_put(&one->g, j, incoming);
        total.g = ref_plus(total.g, incoming);
        total.g_n = ref_plus(total.g_n, ref_times(incoming, n));
    }
    return total;
}

/* The sums that reach the input: none where the statistics are constants. */
static sums exchange_sums(const ref_step *step, ref_array *records_gradient, int64_t k, sums own)
{
    if (step->stats != REF_USE_STATS && step->op != REF_BATCH_NORM)
        return own;
    if (step->sums_given)
        return (sums){ref_at(records_gradient, 2 * k), ref_at(records_gradient, 2 * k + 1)};
    ref_add_to(records_gradient, 2 * k, own.g);
    ref_add_to(records_gradient, 2 * k + 1, own.g_n);
    return (sums){0};
}

static ref_number sign_of(ref_number v)
{
    return (ref_number){(v.value > 0) - (v.value < 0), fabs(v.value) < v.bound ? 2 : 0};
}

/* What the statistic takes from g. */
static ref_number correction(ref_op op, ref_number v, ref_number n, sums s, const ref_scale *scale)
{
    switch (op) {
    case REF_SOFTMAX:
        return s.g_n;
    case REF_LOG_SOFTMAX:
        return ref_times((ref_number){exp(n.value), exp(n.value) * expm1(n.bound) + REF_FLOOR},
                         s.g);
    case REF_L1_NORMALIZE:
    case REF_L2_NORMALIZE:
        if (scale->above_eps.value == 0 && scale->above_eps.bound == 0)
            return (ref_number){0, 0};
        return ref_times(ref_times(op == REF_L1_NORMALIZE ? sign_of(v) : n, s.g_n),
                         scale->above_eps);
    case REF_RMS_NORM:
        return ref_scaled(ref_times(n, s.g_n), 1 / scale->count);
    default:
        return ref_scaled(ref_plus(s.g, ref_times(n, s.g_n)), 1 / scale->count);
    }
}

/* Leaves out what the forward step would write. */
static ref_scale normalize(ref_step step, ref_array *const arrays[REF_SLOTS], group *one)
{
    ref_array *inputs[REF_SLOTS] = {[REF_RECORDS] = arrays[REF_RECORDS]};
    if (step.op == REF_BATCH_NORM)
        memcpy(inputs, arrays, sizeof inputs);
    if (step.stats == REF_SAVE_STATS)
        step.stats = REF_OWN_STATS;
    copy_input(one);
    return ref_normalize(&step, inputs, one->index, &one->n);
}

static void pull_norm(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                      ref_array *const gradients[REF_SLOTS], const ref_array *g,
                      ref_partition *parts, group *one)
{
    ref_scale scale = normalize(*step, arrays, one);
    sums s = pull_affine(step->op, arrays[REF_OPERAND], gradients, g, parts, one);
    s = exchange_sums(step, gradients[REF_RECORDS], one->index, s);
    for (int64_t j = 0; j < one->length; j++) {
        ref_number n = ref_at(&one->n, j);
        ref_number rest =
            ref_minus(ref_at(&one->g, j), correction(step->op, ref_at(&one->v, j), n, s, &scale));
        if (step->op != REF_LOG_SOFTMAX)
            rest = ref_times(rest, step->op == REF_SOFTMAX ? n : scale.inverse);
        ref_put(&one->g, j, rest);
    }
}

/* Reductions ----------------------------------------------------------------------------------- */

/* Sets n to each value's share of the extreme's gradient. Where the bounds leave the winners in
 * doubt, each value that could be one may have any share. */
static void share_extreme(double sign, group *one)
{
    const double *value = one->v.value, *bound = one->v.bound;
    double max = -INFINITY, surely = -INFINITY;
    for (int64_t j = 0; j < one->length; j++) {
        max = ref_max(max, sign * value[j]);
        surely = ref_max(surely, sign * value[j] - bound[j]);
    }
    int64_t ties = 0, contenders = 0;
    bool exact = true;
    for (int64_t j = 0; j < one->length; j++) {
        double high = sign * value[j] + bound[j];
        ties += sign * value[j] == max;
        contenders += high >= surely;
        exact = exact && (high < surely || high == sign * value[j]);
    }
    for (int64_t j = 0; j < one->length; j++) {
        double share = isnan(max) ? NAN : sign * value[j] == max ? 1 / (double)ties : 0;
        bool in_doubt = contenders > 1 && !exact && sign * value[j] + bound[j] >= surely;
        ref_set(&one->n, j, share, in_doubt ? ref_max(share, 1 - share) : 0);
    }
}

static void pull_reduction(const ref_step *step, ref_number g, group *one)
{
    const ref_op op = step->op;
    if (op == REF_LOGSUMEXP) {
        normalize((ref_step){.op = REF_SOFTMAX}, (ref_array *[REF_SLOTS]){0}, one);
    } else if (op == REF_AMAX || op == REF_AMIN) {
        share_extreme(op == REF_AMAX ? 1 : -1, one);
    } else if (op == REF_VAR) {
        copy_input(one);
        ref_centre(&one->n);
        g = ref_scaled(g, 2 / ref_degrees_of_freedom(step, &one->v));
    }
    ref_number even = ref_scaled(g, op == REF_MEAN ? 1 / (double)one->length : 1);
    for (int64_t j = 0; j < one->length; j++)
        ref_put(&one->g, j, op <= REF_MEAN ? even : ref_times(g, ref_at(&one->n, j)));
}

/* Going over the groups ------------------------------------------------------------------------ */

void ref_pull_groups(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                     ref_array *const gradients[REF_SLOTS], const ref_array *v, const ref_array *g,
                     ref_array *dv)
{
    ref_partition parts = ref_partition_of(step, v->shape);
    ref_shape shape = {1, {ref_count(&parts.members.shape)}};
    group one = {0, shape.size[0], ref_zeros(shape), ref_zeros(shape), ref_zeros(shape)};
    for (int64_t groups = ref_count(&parts.groups.shape); one.index < groups; one.index++) {
        ref_gather(v, &parts, &one.v);
        if (REF_IS_REDUCTION(step->op))
            pull_reduction(step, ref_at(g, one.index), &one);
        else
            pull_norm(step, arrays, gradients, g, &parts, &one);
        for (int64_t j = 0; j < one.length; j++, ref_advance(&parts.members))
            ref_put(dv, parts.groups.offset + parts.members.offset, ref_at(&one.g, j));
        ref_advance(&parts.groups);
    }
    ref_free(&one.v);
    ref_free(&one.n);
    ref_free(&one.g);
}
