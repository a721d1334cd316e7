/* The constructors of gradients. They check nothing: check.c does, where it can report. */
#include "core/backward/gradients.h"

static nf_gradient make(int mode, const nf_tensor *of, const nf_tensor *gradient)
{
    return (nf_gradient){.mode = mode,
                         .tensors = {[NF_GRADIENT_OF] = of, [NF_GRADIENT_TENSOR] = gradient}};
}

nf_gradient nf_grad(const nf_tensor *of, const nf_tensor *gradient)
{
    return make(NF_GRADIENT_WRITTEN, of, gradient);
}

nf_gradient nf_grad_accumulate(const nf_tensor *of, const nf_tensor *gradient)
{
    return make(NF_GRADIENT_ACCUMULATED, of, gradient);
}

nf_gradient nf_grad_given(const nf_tensor *of, const nf_tensor *gradient)
{
    return make(NF_GRADIENT_GIVEN, of, gradient);
}
