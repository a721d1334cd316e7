/* Masks and dropout. */
#include "core/expand/expansion.h"
#include "core/philox.h"

#include <math.h>

/* Adding -0 changes no value, not even a zero. */
void nf_expand_where(nf_expansion *e, int index)
{
    const nf_step *step = &e->given.steps[index];
    const nf_tensor *condition = step->tensors[NF_OPERAND];
    const int chosen = nf_spare_number(e, 0);
    NF_PUT(&e->main, nf_where_scalar(condition, -0.0F), nf_keep(chosen),
           nf_load(step->tensors[NF_OTHER]), nf_masked_fill(condition, -0.0F),
           nf_add(nf_kept(chosen)));
}

/* Masks where sign * (query - key) + origin is negative. */
static void mask_one_side(nf_expansion *e, int index, int sign, int64_t origin)
{
    const nf_shape *shape = &e->given.shapes[index];
    nf_tensor *distance =
        nf_generated(e, NF_POSITION,
                     &(nf_shape){2, {shape->size[shape->rank - 2], shape->size[shape->rank - 1]}});
    distance->offset = (uint64_t)origin;
    distance->strides[0] = sign;
    distance->strides[1] = -sign;
    NF_PUT(&e->main, nf_own_step(NF_STEP_FILL_NEGATIVE, distance,
                                 e->given.steps[index].scalars[NF_SCALAR_A]));
}

void nf_expand_causal_mask(nf_expansion *e, int index)
{
    const int64_t offset = nf_long_integer(&e->given.steps[index], NF_CAUSAL_OFFSET);
    const int64_t window = nf_long_integer(&e->given.steps[index], NF_CAUSAL_WINDOW);
    mask_one_side(e, index, 1, offset);
    if (window > 0)
        mask_one_side(e, index, -1, window - 1 - offset);
}

void nf_expand_dropout(nf_expansion *e, int index)
{
    const nf_step *step = &e->given.steps[index];
    const double p = step->scalars[NF_SCALAR_A];
    if (p == 0)
        return;
    nf_tensor *seed = nf_copy_view(e, step->tensors[NF_OPERAND]);
    seed->rank = 0;
    nf_step drop = nf_own_step(NF_STEP_DROP, seed, (float)(0x1p23 + rint(p * NF_RANDOM_LEVELS)));
    drop.tensors[NF_DRAWN] = nf_generated(e, NF_RANDOM, &e->given.shapes[index]);
    NF_PUT(&e->main, drop, nf_mul_scalar(p < 1 ? (float)(1 / (1 - p)) : 0));
}
