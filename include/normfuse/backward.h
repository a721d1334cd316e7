/* Gradients through a chain. Include <normfuse/normfuse.h>. */
#ifndef NORMFUSE_BACKWARD_H
#define NORMFUSE_BACKWARD_H

#include <normfuse/run.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One gradient of a call. Copy it freely, but make it only with the functions below: the fields'
 * meaning is private.
 *
 * `of` is the very pointer that the call has as x or that a step was given. If several steps have
 * it, its gradient is the sum over them. The gradient has the shape of `of`, and any floating
 * dtype and strides. If `gradient` is NULL, the entry asks for nothing. */
typedef struct nf_gradient {
    int32_t mode;
    uint32_t flags;
    const nf_tensor *tensors[2];
    uint64_t reserved[2];
} nf_gradient;

/* Writes the gradient of x, an operand, a weight or a bias. Running statistics have none. */
NF_API nf_gradient nf_grad(const nf_tensor *of, const nf_tensor *gradient);

/* Adds it to what `gradient` holds. New memory is not zeroed: begin a sum with nf_grad. */
NF_API nf_gradient nf_grad_accumulate(const nf_tensor *of, const nf_tensor *gradient);

/* Reads `gradient` as that of a store's target, which joins the value's at the store. */
NF_API nf_gradient nf_grad_given(const nf_tensor *of, const nf_tensor *gradient);

/* Backward treats the records of nf_use_stats as constants. Where they stand for a whole that this
 * call holds a part of, as across processes, name them as `of`, and take two calls:
 *
 *     nf_grad(&records, &sums)         writes this part's sums; add up those of all parts
 *     nf_grad_given(&records, &sums)   then gives this part's share of the whole's gradients
 *
 * The sums are f32 and contiguous, shaped like the records but with a last axis of 2. */
typedef struct nf_gradient_sums {
    float g;   /* the sum of g, the gradient of the normalized value n, over the group */
    float g_n; /* the sum of g * n */
} nf_gradient_sums;

/* Computes gradients from dy, the gradient of the y that nf_run makes of the same x and steps.
 *
 * It needs no y: it recomputes from x and the steps' inputs, which must hold what they held before
 * nf_run. So after an in-place store, pass the stored tensor as x, with the steps after it. The
 * records of nf_save_stats are read, so nf_run must have written them; without any the statistic
 * is computed again, as every nf_linear but a last one is. Targets of stores and running statistics
 * in training are neither read nor written.
 *
 * Tensors and streams are as in nf_run. x's gradient may be the identical view of dy or of a
 * store's gradient, unless a step between them changes the shape, and under nf_cross_entropy of x.
 * Any other overlap with a written gradient is NF_ERROR_INVALID. A gradient of or through
 * nf_conv_transpose2d, nf_argmax, nf_argmin, a quantization, nf_compute_stats or nf_merge_stats is
 * NF_ERROR_UNSUPPORTED. */
NF_API nf_status nf_backward(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                             size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                             size_t gradient_count);

/* These are to nf_backward what nf_run_with, nf_scratch_size, nf_prepare and nf_explain are to
 * nf_run. */
NF_API nf_status nf_backward_with(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                                  size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                                  size_t gradient_count, const nf_run_options *options);
NF_API nf_status nf_backward_scratch_size(nf_stream *stream, const nf_tensor *x,
                                          const nf_step *steps, size_t count, const nf_tensor *dy,
                                          const nf_gradient *gradients, size_t gradient_count,
                                          size_t *bytes);
NF_API nf_status nf_backward_prepare(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                                     size_t count, const nf_tensor *dy,
                                     const nf_gradient *gradients, size_t gradient_count);
NF_API nf_status nf_backward_explain(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                                     size_t count, const nf_tensor *dy,
                                     const nf_gradient *gradients, size_t gradient_count,
                                     char *text, size_t capacity, size_t *length);

#ifdef __cplusplus
}
#endif

#endif
