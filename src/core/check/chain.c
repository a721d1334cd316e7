/* Checks each step's arguments, and follows the value's shape through the chain. */
#include "core/check/step_check.h"

#include "core/tensor/axes.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static bool may_be_kept(const nf_step_kind *kind, int role)
{
    return role <= NF_BIAS && !kind->roles[role].is_constant &&
           kind->category != NF_CATEGORY_STORE && kind->category != NF_CATEGORY_PRODUCT;
}

/* Only such records can be merged. */
static bool has_moments(const nf_step_kind *kind)
{
    return kind->lowers_to == NF_STAT_MOMENTS || kind->lowers_to == NF_STAT_RMS;
}

static nf_status check_struct(const nf_step *step, bool is_own)
{
    const nf_step_kind *kind = nf_kind_of(step);
    if (step->flags & NF_STATS_FLAGS && !kind->roles[NF_RECORDS].name)
        return nf_fail(NF_ERROR_INVALID,
                       "it has no statistics records; only layer_norm, rms_norm, group_norm, "
                       "instance_norm, batch_norm_training, softmax, log_softmax, cross_entropy, "
                       "max poolings and reductions other than sum and mean do");
    if (step->flags & (NF_USE_STATS | NF_ONLY_STATS) && !is_own && !has_moments(kind))
        return nf_fail(NF_ERROR_INVALID,
                       "it takes nf_save_stats, but not nf_use_stats or nf_compute_stats");
    if (step->flags & NF_STATS_TWICE)
        return nf_fail(NF_ERROR_INVALID,
                       "a norm takes only one of nf_save_stats, nf_use_stats and nf_compute_stats");
    if (step->flags & NF_ALLOW_TF32 && kind->category != NF_CATEGORY_PRODUCT)
        return nf_fail(NF_ERROR_INVALID, "nf_allow_tf32 takes only linear and conv_transpose2d");
    if (step->reserved[0] | step->reserved[1] | step->reserved[2])
        return nf_fail(NF_ERROR_INVALID, "its reserved fields are set; they must be zero");

    const uint32_t stats = step->flags & NF_STATS_FLAGS;
    const uint32_t known =
        NF_KEEP_AXES | NF_STATS_FLAGS | NF_ALLOW_TF32 | (is_own ? NF_WINNERS : 0) |
        (kind->category == NF_CATEGORY_POOL ? NF_CEIL_MODE | NF_EXCLUDE_PADDING : 0);
    bool sound = !(step->flags & ~known) && !(stats & (stats - 1)) &&
                 (!step->tensors[NF_RECORDS] || stats & (NF_SAVE_STATS | NF_USE_STATS));
    for (int role = 0; sound && role < NF_STEP_TENSORS; role++) {
        if (!step->tensors[role])
            continue;
        sound = kind->roles[role].name != NULL;
        if (sound && !(nf_is_kept(step->tensors[role]) && may_be_kept(kind, role)))
            NF_TRY(nf_named(kind->roles[role].name, nf_check_shape(step->tensors[role])));
    }
    return sound ? NF_OK : nf_fail(NF_ERROR_INVALID, "it was changed after its constructor");
}

/* Pointwise steps ------------------------------------------------------------------------------ */

static nf_status check_scalars(const nf_step_kind *kind, const nf_step *step)
{
    const int op = kind->lowers_to;
    const float a = step->scalars[NF_SCALAR_A];
    const float b = step->scalars[NF_SCALAR_B];
    if (op == NF_OP_CLAMP && (isnan(a) || isnan(b)))
        return nf_fail(NF_ERROR_INVALID, "min is %g and max is %g; neither may be NaN", a, b);
    if (kind == &nf_step_kinds[NF_STEP_HARDTANH] && a > b)
        return nf_fail(NF_ERROR_INVALID, "min is %g; it must not exceed max, %g", a, b);
    if (op == NF_OP_SOFTPLUS && (a == 0 || !isfinite(a)))
        return nf_fail(NF_ERROR_INVALID, "beta is %g; it must be finite and not 0", a);
    if (op == NF_OP_SOFTPLUS && isnan(b))
        return nf_fail(NF_ERROR_INVALID, "threshold is NaN; it must be a number");
    if (op == NF_OP_POW && !isfinite(a))
        return nf_fail(NF_ERROR_INVALID, "exponent is %g; it must be finite", a);
    return NF_OK;
}

static nf_status check_prelu(nf_step_check *check)
{
    NF_TRY(nf_require_tensor(check, NF_WEIGHT));
    const nf_tensor *weight = check->step->tensors[NF_WEIGHT];
    if (weight->rank != 1) {
        check->weight_axes = nf_first_axes(check->value->rank);
        return nf_check_broadcast(check, NF_WEIGHT, false);
    }
    if (weight->shape[0] == 1)
        return NF_OK;

    check->weight_axes = 1U << NF_CHANNEL_AXIS;
    const int64_t channels = check->value->rank > 1 ? check->value->size[NF_CHANNEL_AXIS] : 1;
    return nf_require_shape(check, NF_WEIGHT, &(nf_shape){1, {channels}}, "the channels, or (1)");
}

static nf_status check_round(const nf_step_check *check)
{
    const int dtype = check->step->integers[NF_ROUND_DTYPE];
    if (!nf_is_floating(dtype))
        return nf_fail(NF_ERROR_INVALID, "dtype is %d; it must be %s", dtype,
                       nf_dtypes_text(NF_FLOATING_DTYPES).text);
    return NF_OK;
}

static nf_status check_gate(nf_step_check *check)
{
    const int32_t *integers = check->step->integers;
    const int32_t activation = integers[NF_GATE_ACTIVATION];
    if (!nf_is_step_kind(activation) ||
        nf_step_kinds[activation].category != NF_CATEGORY_ACTIVATION)
        return nf_fail(NF_ERROR_INVALID,
                       "activation is %s; it must be an activation other than prelu",
                       nf_is_step_kind(activation) ? nf_step_kinds[activation].name : "no step");
    NF_TRY(check_scalars(&nf_step_kinds[activation], check->step));

    const int32_t half = integers[NF_GATE_HALF];
    if (half != NF_FIRST_HALF && half != NF_SECOND_HALF)
        return nf_fail(NF_ERROR_INVALID,
                       "activated is %d; it must be NF_FIRST_HALF or NF_SECOND_HALF", half);

    int axis;
    NF_TRY(nf_resolve_axis(integers[NF_GATE_AXIS], check->value->rank, &axis));
    if (check->value->size[axis] % 2 != 0)
        return nf_fail(NF_ERROR_INVALID, "axis %d has size %" PRId64 "; it must be even",
                       integers[NF_GATE_AXIS], check->value->size[axis]);
    check->axes = 1U << axis;
    check->value->size[axis] /= 2;
    return NF_OK;
}

/* Kept values ---------------------------------------------------------------------------------- */

static nf_status check_keep(const nf_step_check *check)
{
    const int number = check->step->integers[NF_KEPT_NUMBER];
    if (number < 0 || number >= NF_MAX_KEPT)
        return nf_fail(NF_ERROR_INVALID, "number is %d; it must be 0 to %d", number,
                       NF_MAX_KEPT - 1);
    return NF_OK;
}

static nf_status check_load(const nf_step_check *check)
{
    NF_TRY(nf_require_tensor(check, NF_OPERAND));
    const nf_tensor *source = check->step->tensors[NF_OPERAND];
    check->value->rank = source->rank;
    memcpy(check->value->size, source->shape, sizeof source->shape);
    return NF_OK;
}

/* Links step `index` to the step that kept its tensor in `role`, and gives the value's shape. */
static nf_status find_keeper(nf_chain *chain, int index, int role, nf_tensor *value)
{
    const uint64_t number = chain->steps[index].tensors[role]->offset;
    if (number >= NF_MAX_KEPT)
        return nf_fail(NF_ERROR_INVALID, "is a kept value whose number is not 0 to %d",
                       NF_MAX_KEPT - 1);
    for (int i = index - 1; i >= 0; i--) {
        if (chain->keeps >> i & 1 && chain->steps[i].integers[NF_KEPT_NUMBER] == (int)number) {
            chain->takers |= nf_step_bit(index);
            chain->users[i] |= nf_step_bit(index);
            chain->keepers[index][role] = (int8_t)i;
            value->rank = chain->shapes[i].rank;
            memcpy(value->shape, chain->shapes[i].size, sizeof value->shape);
            return NF_OK;
        }
    }
    return nf_fail(NF_ERROR_INVALID, "is kept value %d, which no earlier step keeps", (int)number);
}

/* The chain ------------------------------------------------------------------------------------ */

static nf_status check_by_category(nf_step_check *check)
{
    switch (check->kind->category) {
    case NF_CATEGORY_ACTIVATION:
    case NF_CATEGORY_SCALAR:
        return check_scalars(check->kind, check->step);
    case NF_CATEGORY_OPERAND:
        NF_TRY(nf_require_tensor(check, NF_OPERAND));
        return nf_check_broadcast(check, NF_OPERAND, true);
    case NF_CATEGORY_WHERE:
        NF_TRY(nf_require_tensor(check, NF_OPERAND));
        NF_TRY(nf_require_tensor(check, NF_OTHER));
        /* fall through */
    case NF_CATEGORY_DROP:
    case NF_CATEGORY_MODULATE:
        NF_TRY(nf_check_broadcast(check, NF_WEIGHT, true));
        return nf_check_broadcast(check, NF_BIAS, true);
    case NF_CATEGORY_PRELU:
        return check_prelu(check);
    case NF_CATEGORY_ROUND:
        return check_round(check);
    case NF_CATEGORY_STORE:
        NF_TRY(nf_require_tensor(check, NF_OPERAND));
        return nf_require_shape(check, NF_OPERAND, check->value, "the value's");
    case NF_CATEGORY_KEEP:
        return check_keep(check);
    case NF_CATEGORY_LOAD:
        return check_load(check);
    case NF_CATEGORY_GATE:
        return check_gate(check);
    case NF_CATEGORY_REDUCTION:
        return nf_check_reduction(check);
    case NF_CATEGORY_EXTREME:
        return nf_check_extreme(check);
    case NF_CATEGORY_ROTATION:
        return nf_check_rotation(check);
    case NF_CATEGORY_POOL:
        return nf_check_pool(check);
    case NF_CATEGORY_CAUSAL_MASK:
        return nf_check_causal_mask(check);
    case NF_CATEGORY_DROPOUT:
        return nf_check_dropout(check);
    case NF_CATEGORY_CROSS_ENTROPY:
        return nf_check_cross_entropy(check);
    case NF_CATEGORY_QUANTIZE:
        return nf_check_quantize(check);
    case NF_CATEGORY_MERGE:
        return nf_check_merge(check);
    case NF_CATEGORY_PRODUCT:
        NF_TRY(nf_require_tensor(check, NF_WEIGHT));
        return nf_check_product(check->step, check->value, &check->weight_axes);
    default:
        return nf_check_norm(check);
    }
}

/* Checks the step with tensors of the kept values' shapes in their places. */
static nf_status check_taker(nf_chain *chain, int index, nf_step_check *check)
{
    nf_step step = chain->steps[index];
    nf_tensor values[NF_BIAS + 1];
    for (int role = 0; role <= NF_BIAS; role++) {
        if (!nf_is_kept(step.tensors[role]))
            continue;
        NF_TRY(nf_named(check->kind->roles[role].name,
                        find_keeper(chain, index, role, &values[role])));
        step.tensors[role] = &values[role];
    }
    check->step = &step;
    const nf_status status = check_by_category(check);
    check->step = &chain->steps[index];
    return status;
}

/* Notes what a checked step means for the chain. *statistic is the latest step with one, or -1. */
static void note_step(nf_chain *chain, int index, int *statistic)
{
    const nf_step *step = &chain->steps[index];
    const nf_shape *after = &chain->shapes[index + 1];
    if (step->kind == NF_STEP_KEEP) {
        chain->keeps |= nf_step_bit(index);
        chain->users[index] = 0;
    }
    const nf_category category = nf_kind_of(step)->category;
    if (category >= NF_CATEGORY_WHERE || (category == NF_CATEGORY_POOL && !nf_winners_of(step) &&
                                          nf_pools_all(step, &chain->shapes[index])))
        chain->composites |= nf_step_bit(index);
    if (step->tensors[NF_INDICES] &&
        (category == NF_CATEGORY_ROTATION || category == NF_CATEGORY_CROSS_ENTROPY))
        chain->indexed |= nf_step_bit(index);
    chain->is_program |= category == NF_CATEGORY_KEEP || category == NF_CATEGORY_LOAD ||
                         category == NF_CATEGORY_WHERE || category >= NF_CATEGORY_EXTREME;
    if (nf_has_statistic(step)) {
        chain->is_program |= *statistic >= 0 && nf_can_share_pass(chain, *statistic, index);
        *statistic = index;
    } else if (*statistic >= 0 && chain->steps[*statistic].flags & NF_KEEP_AXES) {
        chain->is_program |= nf_has_shape(&chain->shapes[*statistic], after->rank, after->size);
    }
}

static nf_status check_step(nf_chain *chain, int index, bool is_own)
{
    const nf_step *step = &chain->steps[index];
    nf_step_check check = {step, nf_kind_of(step), &chain->shapes[index + 1], 0, 0};
    NF_TRY(check_struct(step, is_own));
    if (step->flags & NF_ONLY_STATS && index != chain->count - 1)
        return nf_fail(NF_ERROR_INVALID, "nf_compute_stats must be the chain's last step");
    if (check.kind->category >= NF_CATEGORY_CROSS_ENTROPY && index != chain->count - 1)
        return nf_fail(NF_ERROR_INVALID, "it must be the chain's last step");
    if (check.kind->category == NF_CATEGORY_MERGE && chain->count != 1)
        return nf_fail(NF_ERROR_INVALID, "it must be the chain's only step");

    *check.value = chain->shapes[index];
    const bool takes = nf_is_kept(step->tensors[NF_WEIGHT]) || nf_is_kept(step->tensors[NF_BIAS]);
    NF_TRY(takes ? check_taker(chain, index, &check) : check_by_category(&check));
    chain->axes[index] = (uint8_t)check.axes;
    chain->weight_axes[index] = (uint8_t)check.weight_axes;
    return NF_OK;
}

static nf_status check_chain(const nf_tensor *x, const nf_step *steps, size_t count, bool is_own,
                             nf_chain *chain)
{
    NF_TRY(nf_named("x", nf_check_shape(x)));
    if (count > NF_MAX_STEPS)
        return nf_fail(NF_ERROR_UNSUPPORTED, "the chain has %zu steps; the limit is %d", count,
                       NF_MAX_STEPS);
    if (count > 0 && !steps)
        return nf_fail(NF_ERROR_INVALID, "steps is NULL, but count is %zu", count);

    chain->x = x;
    chain->steps = steps;
    chain->count = (int)count;
    chain->shapes[0].rank = x->rank;
    memcpy(chain->shapes[0].size, x->shape, sizeof x->shape);
    chain->keeps = chain->takers = chain->composites = chain->indexed = 0;
    chain->is_program = false;

    for (int i = 0, statistic = -1; i < chain->count; i++) {
        if (!is_own && !nf_is_step_kind(steps[i].kind))
            return nf_fail(NF_ERROR_INVALID,
                           "step %d has the unknown kind %d; steps must come from constructors", i,
                           steps[i].kind);
        const nf_status status = check_step(chain, i, is_own);
        if (status != NF_OK)
            return nf_fail(status, "step %d (%s): %s", i, nf_kind_of(&steps[i])->name,
                           nf_last_error());
        note_step(chain, i, &statistic);
    }
    return NF_OK;
}

nf_status nf_check_chain(const nf_tensor *x, const nf_step *steps, size_t count, nf_chain *chain)
{
    return check_chain(x, steps, count, false, chain);
}

nf_status nf_check_own_chain(const nf_tensor *x, const nf_step *steps, int count, nf_chain *chain)
{
    return check_chain(x, steps, (size_t)count, true, chain);
}

nf_status nf_check_output(nf_chain *chain, const char *name, const nf_tensor *y)
{
    const nf_shape *result = &chain->shapes[chain->count];
    NF_TRY(nf_named(name, nf_check_shape(y)));
    if (!nf_has_shape(result, y->rank, y->shape))
        return nf_fail(NF_ERROR_INVALID, "%s has shape %s; it must be %s, which the steps give",
                       name, nf_sizes_text(y->rank, y->shape).text, nf_shape_text(result).text);
    chain->y = y;
    return NF_OK;
}

nf_status nf_output_shape(const nf_tensor *x, const nf_step *steps, size_t count, int *rank,
                          int64_t shape[NF_MAX_RANK])
{
    if (!rank || !shape)
        return nf_fail(NF_ERROR_INVALID, "%s is NULL", rank ? "shape" : "rank");
    nf_chain chain;
    NF_TRY(nf_check_chain(x, steps, count, &chain));

    const nf_shape *result = &chain.shapes[chain.count];
    *rank = result->rank;
    memcpy(shape, result->size, (size_t)result->rank * sizeof *shape);
    return NF_OK;
}
