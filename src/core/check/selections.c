/* Checks causal masks, dropout and quantization. */
#include "core/check/step_check.h"

#include <inttypes.h>
#include <math.h>

nf_status nf_check_causal_mask(const nf_step_check *check)
{
    const int64_t window = nf_long_integer(check->step, NF_CAUSAL_WINDOW);
    const int64_t offset = nf_long_integer(check->step, NF_CAUSAL_OFFSET);
    if (check->value->rank < 2)
        return nf_fail(NF_ERROR_INVALID, "the value has shape %s; it must be (..., queries, keys)",
                       nf_shape_text(check->value).text);
    if (window < 0 || window > NF_MAX_EXTENT)
        return nf_fail(NF_ERROR_INVALID, "window is %" PRId64 "; it must be 0, for none, to 2^60",
                       window);
    if (offset < -NF_MAX_EXTENT || offset > NF_MAX_EXTENT)
        return nf_fail(NF_ERROR_INVALID, "offset is %" PRId64 "; it must be -2^60 to 2^60", offset);
    return NF_OK;
}

nf_status nf_check_dropout(const nf_step_check *check)
{
    const float p = check->step->scalars[NF_SCALAR_A];
    if (!(p >= 0 && p <= 1))
        return nf_fail(NF_ERROR_INVALID, "p is %g; it must be 0 to 1", p);
    NF_TRY(nf_require_tensor(check, NF_OPERAND));
    const nf_tensor *seed = check->step->tensors[NF_OPERAND];
    if (nf_elements(seed) != 1)
        return nf_fail(NF_ERROR_INVALID, "seed has shape %s; it must have one element",
                       nf_sizes_text(seed->rank, seed->shape).text);
    return NF_OK;
}

static nf_status check_groups(const nf_step_check *check)
{
    const int group = check->step->integers[NF_QUANTIZED_GROUP];
    const float least = check->step->scalars[NF_SCALAR_A];
    nf_shape scales = *check->value;
    if (!isfinite(least) || least <= 0)
        return nf_fail(NF_ERROR_INVALID, "floor is %g; it must be positive and finite", least);
    if (scales.rank == 0)
        return nf_fail(NF_ERROR_INVALID, "the value has no axes; it needs one to make groups of");

    int64_t *width = &scales.size[scales.rank - 1];
    if (group < 0 || (group > 0 && *width % group != 0))
        return nf_fail(NF_ERROR_INVALID,
                       "group is %d; it must be 0, or divide the last axis, of %" PRId64, group,
                       *width);
    *width = group ? *width / group : 1;
    if (*width > 1 && scales.rank == NF_MAX_RANK)
        return nf_fail(NF_ERROR_UNSUPPORTED, "its groups would have rank %d; the limit is %d",
                       NF_MAX_RANK + 1, NF_MAX_RANK);
    return nf_require_shape(check, NF_OPERAND, &scales, "one for each group");
}

nf_status nf_check_quantize(const nf_step_check *check)
{
    const int dtype = check->step->integers[NF_QUANTIZED_DTYPE];
    if (!nf_is_among(dtype, NF_QUANTIZED_DTYPES))
        return nf_fail(NF_ERROR_INVALID, "dtype is %d; it must be %s", dtype,
                       nf_dtypes_text(NF_QUANTIZED_DTYPES).text);
    NF_TRY(nf_require_tensor(check, NF_OPERAND));
    return check->step->kind == NF_STEP_QUANTIZE ? nf_check_broadcast(check, NF_OPERAND, false)
                                                 : check_groups(check);
}
