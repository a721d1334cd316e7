/* Checks a pooling, and finds its windows. */
#include "core/check/step_check.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>

/* With lengths, strides and the reach of windows up to this, core/windows.h stays within int. */
enum { MAX_LENGTH = 1 << 29 };

static bool is_adaptive(const nf_step *step)
{
    return step->kind == NF_STEP_ADAPTIVE_MAX_POOL || step->kind == NF_STEP_ADAPTIVE_AVG_POOL;
}

/* PyTorch's rule: the last window starts inside the value or its leading padding. */
static int64_t count_windows(const nf_step *step, int i, int64_t length)
{
    const int32_t *given = &step->integers[i];
    if (is_adaptive(step))
        return given[NF_POOL_KERNEL];
    const int64_t stride = given[NF_POOL_STRIDE], padding = given[NF_POOL_PADDING];
    const int64_t reach = (int64_t)given[NF_POOL_DILATION] * (given[NF_POOL_KERNEL] - 1) + 1;
    const int64_t room =
        length + 2 * padding - reach + (step->flags & NF_CEIL_MODE ? stride - 1 : 0);
    const int64_t count = room < 0 ? 0 : room / stride + 1;
    return count - (step->flags & NF_CEIL_MODE && (count - 1) * stride >= length + padding);
}

static nf_status check_adaptive_axis(const nf_step *step, int i, int64_t length)
{
    const int count = step->integers[NF_POOL_KERNEL + i];
    if (count < 0)
        return nf_fail(NF_ERROR_INVALID, "sizes[%d] is %d; it must not be negative", i, count);
    if ((length + 1) * (count + INT64_C(1)) > INT_MAX)
        return nf_fail(NF_ERROR_UNSUPPORTED,
                       "it pools %" PRId64 " values to %d; the limit of their product is 2^31",
                       length, count);
    return NF_OK;
}

static nf_status check_sliding_axis(const nf_step *step, int i, int64_t length)
{
    const int32_t *given = &step->integers[i];
    const int kernel = given[NF_POOL_KERNEL], stride = given[NF_POOL_STRIDE];
    const int padding = given[NF_POOL_PADDING], dilation = given[NF_POOL_DILATION];
    if (kernel < 1 || stride < 1 || dilation < 1)
        return nf_fail(
            NF_ERROR_INVALID,
            "pooled axis %d has kernel %d, stride %d and dilation %d; each must be positive", i,
            kernel, stride, dilation);
    if (padding < 0 || padding > kernel / 2)
        return nf_fail(NF_ERROR_INVALID,
                       "padding[%d] is %d; it must be 0 to %d, half of the kernel", i, padding,
                       kernel / 2);
    if (dilation > 1 && step->kind == NF_STEP_AVG_POOL)
        return nf_fail(NF_ERROR_INVALID, "dilation[%d] is %d; an average takes none", i, dilation);
    if (padding > USHRT_MAX || dilation > USHRT_MAX || stride > MAX_LENGTH ||
        (int64_t)kernel * dilation > MAX_LENGTH)
        return nf_fail(NF_ERROR_UNSUPPORTED,
                       "pooled axis %d is over a limit: 65535 for padding and dilation, and 2^29 "
                       "for the stride and the dilated kernel",
                       i);
    if (count_windows(step, i, length) < 1)
        return nf_fail(NF_ERROR_INVALID,
                       "pooled axis %d has size %" PRId64
                       "; with its padding it must hold the dilated kernel",
                       i, length);
    return NF_OK;
}

/* bf16 holds the numbers up to 256, and f32 those up to 2^24. */
nf_status nf_dtype_of_winners(const nf_pool *pool, nf_dtype *dtype)
{
    double taps = 1;
    for (const nf_windows *axis = pool->axes; axis < pool->axes + NF_POOLED_AXES; axis++)
        taps *= axis->size ? axis->size : axis->length / (axis->count + !axis->count) + 2;
    *dtype = taps <= 256 ? NF_BF16 : NF_F32;
    return taps <= 0x1p24 ? NF_OK
                          : nf_fail(NF_ERROR_UNSUPPORTED,
                                    "a max pooling has windows of %.0f values; its records and its "
                                    "backward take up to 2^24",
                                    taps);
}

static nf_status check_winners(const nf_step_check *check, const nf_shape *input)
{
    const nf_pool pool = nf_pool_of(check->step, input);
    nf_dtype narrowest;
    NF_TRY(nf_require_tensor(check, NF_RECORDS));
    NF_TRY(nf_dtype_of_winners(&pool, &narrowest));
    if (narrowest == NF_F32 && nf_winners_of(check->step)->dtype == NF_BF16)
        return nf_fail(NF_ERROR_INVALID,
                       "records has dtype bf16; for windows of over 256 values it must be f32");
    return nf_require_shape(check, NF_RECORDS, check->value, "the result's");
}

nf_status nf_check_pool(const nf_step_check *check)
{
    const nf_step *step = check->step;
    const float given = step->scalars[NF_POOL_DIMENSIONS];
    nf_shape *value = check->value;
    if (isnan(given))
        return nf_fail(NF_ERROR_INVALID, is_adaptive(step)
                                             ? "sizes is NULL"
                                             : "options is NULL, or has a wrong `size`, or sets a "
                                               "field that this version lacks");
    if (given != 1 && given != 2 && given != 3)
        return nf_fail(NF_ERROR_INVALID, "dimensions is %g; it must be 1, 2 or 3", given);
    const int dimensions = (int)given, first = value->rank - dimensions;
    if (first < 0 || first > 2)
        return nf_fail(NF_ERROR_INVALID, "the value has shape %s; its rank must be %d to %d",
                       nf_shape_text(value).text, dimensions, dimensions + 2);
    if (step->kind != NF_STEP_AVG_POOL &&
        (step->scalars[NF_POOL_DIVISOR] != 0 || step->flags & NF_EXCLUDE_PADDING))
        return nf_fail(NF_ERROR_INVALID,
                       "divisor or exclude_padding is set; only avg_pool takes them");

    const nf_shape input = *value;
    for (int i = 0; i < dimensions; i++) {
        const int64_t length = value->size[first + i];
        if (length < 1 || length > MAX_LENGTH)
            return nf_fail(length < 1 ? NF_ERROR_INVALID : NF_ERROR_UNSUPPORTED,
                           "pooled axis %d has size %" PRId64 "; it must be 1 to 2^29", i, length);
        NF_TRY(is_adaptive(step) ? check_adaptive_axis(step, i, length)
                                 : check_sliding_axis(step, i, length));
        value->size[first + i] = count_windows(step, i, length);
    }
    NF_TRY(nf_named("the result", nf_check_sizes(value->rank, value->size)));
    return step->flags & NF_STATS_FLAGS ? check_winners(check, &input) : NF_OK;
}

static enum nf_pooling pooling_of(const nf_step *step)
{
    if (step->flags & NF_WINNERS)
        return NF_POOL_WINNER;
    if (nf_kind_of(step)->lowers_to == NF_STAT_MAX)
        return NF_POOL_MAX;
    if (step->scalars[NF_POOL_DIVISOR] != 0)
        return NF_POOL_SUM;
    return step->flags & NF_EXCLUDE_PADDING ? NF_POOL_MEAN : NF_POOL_PADDED_MEAN;
}

nf_pool nf_pool_of(const nf_step *step, const nf_shape *value)
{
    const int dimensions = nf_pooled_dimensions(step), unused = NF_POOLED_AXES - dimensions;
    nf_pool pool = {.pooling = (unsigned short)pooling_of(step)};
    for (int i = 0; i < unused; i++)
        pool.axes[i] = (nf_windows){1, 1, 1, 1, 0, 1};
    for (int i = 0; i < dimensions; i++) {
        const int32_t *given = &step->integers[i];
        const int64_t length = value->size[value->rank - dimensions + i];
        nf_windows *axis = &pool.axes[unused + i];
        *axis = (nf_windows){(int)length, (int)count_windows(step, i, length), .dilation = 1};
        if (is_adaptive(step) && (axis->count == 0 || length % axis->count != 0))
            continue;
        axis->size = is_adaptive(step) ? axis->length / axis->count : given[NF_POOL_KERNEL];
        axis->stride = is_adaptive(step) ? axis->size : given[NF_POOL_STRIDE];
        axis->padding = is_adaptive(step) ? 0 : (unsigned short)given[NF_POOL_PADDING];
        axis->dilation = is_adaptive(step) ? 1 : (unsigned short)given[NF_POOL_DILATION];
    }
    return pool;
}

bool nf_pools_all(const nf_step *step, const nf_shape *value)
{
    const nf_pool pool = nf_pool_of(step, value);
    bool all = pool.pooling != NF_POOL_SUM;
    for (const nf_windows *axis = pool.axes; axis < pool.axes + NF_POOLED_AXES; axis++)
        all = all && axis->count == 1 && axis->size == axis->length && axis->padding == 0 &&
              axis->dilation == 1;
    return all;
}
