/* Quantization is a division, and the write of y saturates. Groups are an axis of their own. */
#include "core/expand/expansion.h"

#include <float.h>
#include <math.h>

static float limit_of(nf_dtype dtype)
{
    return dtype == NF_I8 ? 127 : dtype == NF_F8_E4M3 ? 448 : 57344;
}

static bool can_be_split(const nf_tensor *tensor, int64_t group)
{
    if (!tensor || nf_is_kept(tensor) || tensor->rank == 0)
        return true;
    const int64_t width = tensor->shape[tensor->rank - 1];
    return tensor->rank < NF_MAX_RANK && (width == 1 || width % group == 0);
}

static bool is_gate(const nf_step *step)
{
    return nf_kind_of(step)->category == NF_CATEGORY_GATE;
}

/* Whether the steps so far mean the same on split tensors. */
static bool can_split_main(const nf_expansion *e, int index, int64_t group)
{
    bool can = can_be_split(e->main.x, group);
    for (int i = 0; can && i < e->main.count; i++) {
        const nf_step *step = &e->main.steps[i];
        const nf_category category = nf_kind_of(step)->category;
        can = (category <= NF_CATEGORY_GATE || category == NF_CATEGORY_DROP) &&
              category != NF_CATEGORY_PRELU && can_be_split(step->tensors[NF_WEIGHT], group) &&
              can_be_split(step->tensors[NF_BIAS], group);
    }
    for (int i = 0; can && i < index; i++) {
        const nf_shape *shape = &e->given.shapes[i + 1];
        can = !is_gate(&e->given.steps[i]) || shape->size[shape->rank - 1] % group == 0;
    }
    return can;
}

static nf_status divide_by_own_scales(nf_expansion *e, int index, float limit)
{
    const nf_step *step = &e->given.steps[index];
    const nf_tensor *scales = step->tensors[NF_OPERAND];
    const int64_t group = step->integers[NF_QUANTIZED_GROUP];
    if (scales->shape[scales->rank - 1] == 0)
        return NF_OK;
    if (scales->shape[scales->rank - 1] > 1) {
        if (!can_split_main(e, index, group))
            NF_TRY(nf_restart_main(e, index));
        nf_split_list(e, &e->main, (nf_chunks){.size = group});
        e->y = nf_split_tensor(e, e->y, (nf_chunks){.size = group});
        scales = nf_with_axis(e, scales, scales->rank);
    }
    /* The division is by the scale as it is stored, which must not round to 0. */
    const float least =
        fmaxf(step->scalars[NF_SCALAR_A], scales->dtype == NF_F16 ? 0x1p-24F : FLT_MIN);
    const int values = nf_spare_number(e, 0), scale = nf_spare_number(e, 1);
    NF_PUT(&e->main, nf_keep(values), nf_abs(), nf_amax(nf_axis(-1), true), nf_div_scalar(limit),
           nf_maximum_scalar(least), nf_store(scales), nf_keep(scale), nf_load(nf_kept(values)),
           nf_div(nf_kept(scale)));
    return NF_OK;
}

nf_status nf_expand_quantize(nf_expansion *e, int index)
{
    const nf_step *step = &e->given.steps[index];
    const nf_dtype dtype = (nf_dtype)step->integers[NF_QUANTIZED_DTYPE];
    if (step->kind == NF_STEP_QUANTIZE)
        NF_PUT(&e->main, nf_div(step->tensors[NF_OPERAND]));
    else
        NF_TRY(divide_by_own_scales(e, index, limit_of(dtype)));
    if (dtype == NF_I8) /* which leaves -128 to NaN */
        NF_PUT(&e->main, nf_maximum_scalar(-limit_of(dtype)));
    return NF_OK;
}
