/* Steps that take a statistic over groups of values: norms, softmax, reductions and records. */
#include "reference/internal.h"

#define NORM_ALLOWANCE 1e-5

/* The high and low f32 parts of a mean hold about 46 bits. */
#define MEAN_PRECISION 0x1p-44

typedef struct moments {
    double count, mean, m2;
    double mean_bound, m2_bound; /* carried from the values, without any allowance */
} moments;

static bool is_reduced(const ref_step *step, int axis, int rank)
{
    switch (step->op) {
    case REF_GROUP_NORM:
    case REF_INSTANCE_NORM:
        return axis >= 2;
    case REF_BATCH_NORM:
    case REF_BATCH_NORM_TRAINING:
        return axis != 1;
    default:
        return step->axes & (REF_AXIS(axis) | REF_AXIS(axis - rank));
    }
}

ref_partition ref_partition_of(const ref_step *step, ref_shape shape)
{
    if (step->op == REF_GROUP_NORM) {
        int64_t samples = shape.size[0];
        shape.size[0] = 1;
        shape = (ref_shape){3, {samples, step->groups, ref_count(&shape) / step->groups}};
    }
    ref_cursor all = ref_broadcast_cursor(&shape, &shape);
    ref_partition parts = {0};
    for (int axis = 0; axis < shape.rank; axis++) {
        ref_cursor *part = is_reduced(step, axis, shape.rank) ? &parts.members : &parts.groups;
        part->stride[part->shape.rank] = all.stride[axis];
        part->shape.size[part->shape.rank++] = shape.size[axis];
    }
    return parts;
}

ref_shape ref_norm_shape(const ref_step *norm, enum ref_slot slot, const ref_shape *value)
{
    ref_partition parts = ref_partition_of(norm, *value);
    if (slot == REF_RECORDS) {
        parts.groups.shape.size[parts.groups.shape.rank++] = 4;
        return parts.groups.shape;
    }
    return norm->op <= REF_RMS_NORM ? parts.members.shape : (ref_shape){1, {value->size[1]}};
}

ref_shape ref_result_shape(const ref_step *step, const ref_shape *value)
{
    if (REF_IS_PRODUCT(step->op))
        return ref_product_result_shape(step, value);
    if (REF_IS_SPECIAL(step->op))
        return ref_special_result_shape(step, value);
    if (step->stats == REF_COMPUTE_STATS)
        return ref_norm_shape(step, REF_RECORDS, value);
    ref_shape shape = {0};
    for (int axis = step->op == REF_MERGE_STATS; axis < value->rank; axis++) {
        bool halved = step->gate && (step->gate_axis + value->rank) % value->rank == axis;
        if (!REF_IS_REDUCTION(step->op) || !is_reduced(step, axis, value->rank))
            shape.size[shape.rank++] = value->size[axis] / (halved ? 2 : 1);
        else if (step->keep_axes)
            shape.size[shape.rank++] = 1;
    }
    return shape;
}

/* Moments and records -------------------------------------------------------------------------- */

static moments measure(const ref_array *group, bool centred)
{
    int64_t n = group->shape.size[0];
    moments m = {.count = (double)n};
    if (centred && n > 0) {
        for (int64_t j = 0; j < n; j++) {
            m.mean += group->value[j] - group->value[0];
            m.mean_bound += group->bound[j];
        }
        m.mean = group->value[0] + m.mean / m.count;
        m.mean_bound /= m.count;
    }
    for (int64_t j = 0; j < n; j++) {
        double deviation = group->value[j] - m.mean, bound = group->bound[j];
        m.m2 += deviation * deviation;
        if (isfinite(deviation))
            m.m2_bound += (2 * fabs(deviation) + bound) * bound;
    }
    return m;
}

static moments read_record(const ref_array *records, int64_t k)
{
    const double *record = records->value + 4 * k;
    return (moments){.count = record[0], .mean = record[1] + record[2], .m2 = record[3]};
}

/* A record may err by as much as keeps a norm that uses it within the norms' allowance. */
static moments with_allowance(moments m)
{
    if (m.count > 0)
        m.mean_bound += NORM_ALLOWANCE * sqrt(m.m2 / m.count) + MEAN_PRECISION * fabs(m.mean);
    m.m2_bound += 2 * NORM_ALLOWANCE * m.m2;
    return m;
}

static void write_record(ref_array *records, int64_t k, moments m)
{
    m = with_allowance(m);
    ref_set(records, 4 * k, m.count, m.count > 0x1p24 ? NORM_ALLOWANCE * m.count : 0);
    ref_set(records, 4 * k + 1, m.mean, m.mean_bound);
    ref_set(records, 4 * k + 2, 0, 0);
    ref_set(records, 4 * k + 3, m.m2, m.m2_bound);
}

static void move_towards(ref_array *running, int64_t k, double momentum, double value, double bound)
{
    double old = (1 - momentum) * running->value[k], fresh = momentum * value;
    ref_set(running, k, old + fresh, fabs(momentum) * bound + 1e-6 * (fabs(old) + fabs(fresh)));
}

static void merge_records(const ref_step *step, ref_array *v)
{
    ref_shape shape = ref_result_shape(step, &v->shape);
    ref_array merged = ref_zeros(shape);
    for (int64_t k = 0, groups = ref_count(&shape) / 4; k < groups; k++) {
        moments all = {0};
        for (int64_t p = 0; p < v->shape.size[0]; p++) {
            moments part = read_record(v, p * groups + k);
            if (part.count == 0)
                continue;
            double delta = part.mean - all.mean, share = part.count / (all.count + part.count);
            all.m2 += part.m2 + delta * delta * all.count * share;
            all.mean += delta * share;
            all.count += part.count;
        }
        write_record(&merged, k, all);
    }
    ref_free(v);
    *v = merged;
}

/* Norms ---------------------------------------------------------------------------------------- */

/* (v - m->mean) / scale, where the scale lies in [low, high] for values within their bounds. */
static ref_scale rescale(ref_array *group, const moments *m, double scale, double low, double high)
{
    double drift = isinf(scale) ? 0 : ref_max(scale - low, high - scale);
    for (int64_t j = 0; j < group->shape.size[0]; j++) {
        double n = (group->value[j] - m->mean) / scale;
        double carried = (group->bound[j] + m->mean_bound + fabs(n) * drift) / low;
        ref_set(group, j, n, carried + NORM_ALLOWANCE * (fabs(n) + 1));
    }
    return (ref_scale){.inverse = {1 / scale, drift / (scale * low)}, .count = m->count};
}

static moments moments_for(const ref_step *step, ref_array *const arrays[REF_SLOTS], int64_t k,
                           const ref_array *group)
{
    if (step->op == REF_BATCH_NORM)
        return (moments){.count = 1,
                         .mean = arrays[REF_RUNNING_MEAN]->value[k],
                         .m2 = arrays[REF_RUNNING_VAR]->value[k]};
    if (step->stats != REF_USE_STATS)
        return measure(group, step->op != REF_RMS_NORM);
    moments m = read_record(arrays[REF_RECORDS], k);
    if (step->op == REF_RMS_NORM)
        return (moments){.count = m.count, .m2 = m.m2 + m.count * m.mean * m.mean};
    return m;
}

static ref_scale standardize(const ref_step *step, ref_array *const arrays[REF_SLOTS], int64_t k,
                             ref_array *group)
{
    moments m = moments_for(step, arrays, k, group);
    if (step->stats == REF_SAVE_STATS)
        write_record(arrays[REF_RECORDS], k, m);
    if (step->op == REF_BATCH_NORM_TRAINING && arrays[REF_RUNNING_MEAN] && m.count >= 2) {
        moments loose = with_allowance(m);
        move_towards(arrays[REF_RUNNING_MEAN], k, step->momentum, m.mean, loose.mean_bound);
        move_towards(arrays[REF_RUNNING_VAR], k, step->momentum, m.m2 / (m.count - 1),
                     loose.m2_bound / (m.count - 1));
    }
    return rescale(group, &m, sqrt(m.m2 / m.count + step->eps),
                   sqrt(ref_max(m.m2 - m.m2_bound, 0) / m.count + step->eps),
                   sqrt((m.m2 + m.m2_bound) / m.count + step->eps));
}

static ref_scale normalize_length(const ref_step *step, ref_array *group)
{
    double length = 0, bound = 0;
    if (step->op == REF_L1_NORMALIZE) {
        for (int64_t j = 0; j < group->shape.size[0]; j++) {
            length += fabs(group->value[j]);
            bound += group->bound[j];
        }
    } else {
        moments m = measure(group, false);
        length = sqrt(m.m2);
        if (isfinite(length))
            bound = ref_max(length - sqrt(ref_max(m.m2 - m.m2_bound, 0)),
                            sqrt(m.m2 + m.m2_bound) - length);
    }
    ref_scale scale =
        rescale(group, &(moments){0}, ref_max(length, step->eps),
                ref_max(length - bound, step->eps), ref_max(length + bound, step->eps));
    bool is_close = fabs(length - step->eps) < bound + NORM_ALLOWANCE * length;
    scale.above_eps = (ref_number){!(length < step->eps), is_close};
    return scale;
}

/* Softmax and reductions ----------------------------------------------------------------------- */

ref_number ref_extreme(const ref_array *group, double sign)
{
    double max = -INFINITY, low = -INFINITY, high = -INFINITY;
    for (int64_t j = 0; j < group->shape.size[0]; j++) {
        double x = sign * group->value[j];
        max = ref_max(max, x);
        low = ref_max(low, x - group->bound[j]);
        high = ref_max(high, x + group->bound[j]);
    }
    return (ref_number){sign * max, ref_max(max - low, high - max)};
}

void ref_record_logits(ref_array *records, int64_t row, const ref_array *logits)
{
    const ref_number largest = ref_extreme(logits, 1);
    ref_number sum = {0, 0};
    for (int64_t j = 0; j < logits->shape.size[0] && largest.value != -INFINITY; j++) {
        const double term = exp(logits->value[j] - largest.value);
        sum = ref_plus(sum, (ref_number){term, term * expm1(logits->bound[j] + largest.bound)});
    }
    ref_set(records, 4 * row, (double)logits->shape.size[0], 0);
    ref_put(records, 4 * row + 1, logits->shape.size[0] > 0 ? largest : (ref_number){0, 0});
    ref_set(records, 4 * row + 2, 0, 0);
    ref_set(records, 4 * row + 3, sum.value, sum.bound + 2e-5 * sum.value);
}

/* log(sum(exp(v - max))), which is NaN unless max is finite. */
static double log_sum(const ref_array *group, double max, double *bound)
{
    double sum = 0, growth = 0;
    for (int64_t j = 0; j < group->shape.size[0]; j++) {
        double term = exp(group->value[j] - max);
        sum += term;
        if (term > 0 && group->bound[j] > 0)
            growth += term * expm1(group->bound[j]);
    }
    *bound = log1p(growth / sum);
    return log(sum);
}

static void softmax(const ref_step *step, ref_array *group)
{
    double shared;
    double max = ref_extreme(group, 1).value;
    double log_total = log_sum(group, max, &shared);
    for (int64_t j = 0; j < group->shape.size[0]; j++) {
        double r = group->value[j] - max - log_total, carried = group->bound[j] + shared;
        if (step->is_safe && max == -INFINITY) {
            ref_set(group, j, 0, 0);
        } else if (step->op == REF_LOG_SOFTMAX) {
            ref_set(group, j, r, carried + 1e-5 * (fabs(r) + 1));
        } else {
            r = exp(r);
            ref_set(group, j, r, r > 0 ? r * (expm1(carried) + 2e-5) : 0);
        }
    }
}

double ref_degrees_of_freedom(const ref_step *step, const ref_array *group)
{
    const double count = (double)group->shape.size[0];
    return count > 0 ? ref_max(count - step->a, 0) : 0;
}

void ref_centre(ref_array *group)
{
    const moments m = with_allowance(measure(group, true));
    for (int64_t j = 0; j < group->shape.size[0]; j++)
        ref_set(group, j, group->value[j] - m.mean, group->bound[j] + m.mean_bound);
}

static void reduce(const ref_step *step, const ref_array *group, ref_array *out, int64_t k)
{
    const ref_op op = step->op;
    if (op == REF_VAR) {
        const moments m = with_allowance(measure(group, true));
        const double divisor = ref_degrees_of_freedom(step, group);
        ref_set(out, k, m.m2 / divisor, (m.m2_bound + m.count * REF_FLOOR) / divisor);
        return;
    }
    ref_number r = {0, 0};
    if (op == REF_SUM || op == REF_MEAN) {
        for (int64_t j = 0; j < group->shape.size[0]; j++)
            r = ref_plus(r, ref_term(ref_at(group, j)));
        double divisor = op == REF_MEAN ? (double)group->shape.size[0] : 1;
        ref_set(out, k, r.value / divisor, ref_total(r).bound / divisor);
        return;
    }
    r = ref_extreme(group, op == REF_AMIN ? -1 : 1);
    if (op == REF_LOGSUMEXP && isfinite(r.value)) {
        r.value += log_sum(group, r.value, &r.bound);
        r.bound += 1e-5 * (fabs(r.value) + 1);
    }
    ref_put(out, k, r);
}

/* Going over the groups ------------------------------------------------------------------------ */

void ref_gather(const ref_array *v, ref_partition *parts, ref_array *group)
{
    for (int64_t j = 0; j < group->shape.size[0]; j++, ref_advance(&parts->members)) {
        int64_t i = parts->groups.offset + parts->members.offset;
        group->value[j] = v->value[i];
        group->bound[j] = v->bound[i];
    }
}

/* Puts the group back, with a norm's weight and bias. */
static void scatter(ref_op op, ref_array *const arrays[REF_SLOTS], const ref_array *group,
                    ref_partition *parts, ref_array *v)
{
    for (int64_t j = 0; j < group->shape.size[0]; j++, ref_advance(&parts->members)) {
        int64_t i = parts->groups.offset + parts->members.offset;
        int64_t at = ref_weight_index(op, &v->shape, i, j);
        const ref_number bias = ref_at_or(arrays[REF_BIAS], at, 0);
        const ref_number r =
            ref_plus(ref_weighted(ref_at(group, j), ref_at_or(arrays[REF_OPERAND], at, 1)), bias);
        ref_set(v, i, r.value, r.bound + NORM_ALLOWANCE * fabs(bias.value));
    }
}

ref_scale ref_normalize(const ref_step *step, ref_array *const arrays[REF_SLOTS], int64_t k,
                        ref_array *group)
{
    if (REF_IS_NORM(step->op))
        return standardize(step, arrays, k, group);
    if (step->op <= REF_L2_NORMALIZE)
        return normalize_length(step, group);
    if (step->stats == REF_SAVE_STATS)
        ref_record_logits(arrays[REF_RECORDS], k, group);
    softmax(step, group);
    return (ref_scale){0};
}

void ref_apply_to_groups(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v)
{
    if (step->op == REF_MERGE_STATS) {
        merge_records(step, v);
        return;
    }
    bool reduces = REF_IS_REDUCTION(step->op) || step->stats == REF_COMPUTE_STATS;
    ref_partition parts = ref_partition_of(step, v->shape);
    ref_array group = ref_zeros((ref_shape){1, {ref_count(&parts.members.shape)}});
    ref_array out = reduces ? ref_zeros(ref_result_shape(step, &v->shape)) : *v;
    int64_t groups = ref_count(&parts.groups.shape);
    for (int64_t k = 0; k < groups; k++, ref_advance(&parts.groups)) {
        ref_gather(v, &parts, &group);
        if (step->stats == REF_COMPUTE_STATS)
            write_record(&out, k, measure(&group, step->op != REF_RMS_NORM));
        else if (reduces)
            reduce(step, &group, &out, k);
        else
            ref_normalize(step, arrays, k, &group);
        if (!reduces)
            scatter(step->op, arrays, &group, &parts, &out);
    }
    ref_free(&group);
    if (reduces) {
        ref_free(v);
        *v = out;
    }
}
