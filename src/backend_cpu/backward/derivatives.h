/* The derivative of each binary operation in core/ops.h, for every instruction set. */
#ifndef NF_CPU_BACKWARD_DERIVATIVES_H
#define NF_CPU_BACKWARD_DERIVATIVES_H

#include "backend_cpu/kernels/formulas.h"

/* Defines an operation's two derivatives: towards its input, and towards its operand. */
#define BACK_TO_BOTH(name, to_input, to_operand)                                                   \
    NF_INLINE vec back_##name(UNUSED vec g, UNUSED vec v, UNUSED vec t, UNUSED scalars s)          \
    {                                                                                              \
        return to_input;                                                                           \
    }                                                                                              \
    NF_INLINE vec back_to_operand_##name(UNUSED vec g, UNUSED vec v, UNUSED vec t)                 \
    {                                                                                              \
        return to_operand;                                                                         \
    }

/* a's share of the gradient of min(a, b). */
NF_INLINE vec share_of_lesser(vec g, vec a, vec b)
{
    return UNLESS(a > b, g * (1.0F - WHERE(a == b, vec_splat(0.5F))));
}

/* As in PyTorch it is 0 once the sigmoid rounds to 1, so that no huge factors overflow there. */
NF_INLINE vec glu_slope(vec sigmoid)
{
    return (1.0F - sigmoid) * sigmoid;
}

BACK_TO_BOTH(add, g, g)
BACK_TO_BOTH(sub, g, -g)
BACK_TO_BOTH(mul, (g * t), (g * v))
BACK_TO_BOTH(mul_offset, op_mul_offset(g, t, s), (g * v))
BACK_TO_BOTH(div, g / t, (-g * (v / t / t)))
BACK_TO_BOTH(div_std, op_div_std(g, t, s), vec_splat(0))
BACK_TO_BOTH(minimum, share_of_lesser(g, v, t), share_of_lesser(g, t, v))
BACK_TO_BOTH(maximum, share_of_lesser(g, t, v), share_of_lesser(g, v, t))
BACK_TO_BOTH(prelu, vec_if_less(vec_splat(0), v, g, (g * t)), UNLESS(v > 0.0F, (g * v)))
BACK_TO_BOTH(glu, (g * glu_slope(vec_sigmoid(v))) * t, (g * vec_sigmoid(v)))
BACK_TO_BOTH(load, vec_splat(0), g)
BACK_TO_BOTH(fill_where, WHERE(t == 0.0F, g), vec_splat(0))
BACK_TO_BOTH(fill_unless, UNLESS(t == 0.0F, g), vec_splat(0))
BACK_TO_BOTH(fill_negative, UNLESS(t < 0.0F, g), vec_splat(0))
BACK_TO_BOTH(drop, op_drop(g, t, s), vec_splat(0))
BACK_TO_BOTH(miss, vec_splat(0), vec_splat(0))

#endif
