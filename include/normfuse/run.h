/* Running a chain. Include <normfuse/normfuse.h>. */
#ifndef NORMFUSE_RUN_H
#define NORMFUSE_RUN_H

#include <normfuse/steps.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Computes y from x by the `count` steps, at most NF_MAX_STEPS. No steps make a converting copy.
 *
 * y has the shape that nf_output_shape gives. Every tensor has a dtype of its own (see nf_dtype)
 * and any strides, and must be in the memory of the stream's device. The nf_tensor structs are
 * borrowed until the call returns; their memory must stay valid until the work is done. The call is
 * asynchronous on CUDA and OpenCL and synchronous on the CPU.
 *
 * Every read sees memory as it was before the call. An output (y, or the tensor of a store) may
 * be the identical view of x or of an operand of the same shape, unless a step between the two
 * changes the shape. Any other overlap with an output is NF_ERROR_INVALID. */
NF_API nf_status nf_run(nf_stream *stream, const nf_tensor *x, const nf_step *steps, size_t count,
                        const nf_tensor *y);

typedef struct nf_run_options {
    size_t size;
    /* Scratch to use instead of the stream's: a contiguous tensor of any dtype on the stream's
     * device, aligned to 16 bytes, of at least nf_scratch_size bytes, that overlaps no other
     * tensor of the call. It needs no initialization. */
    const nf_tensor *scratch;
} nf_run_options;

/* nf_run with options. */
NF_API nf_status nf_run_with(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                             size_t count, const nf_tensor *y, const nf_run_options *options);

/* The bytes of scratch that the same nf_run needs; often 0. */
NF_API nf_status nf_scratch_size(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                                 size_t count, const nf_tensor *y, size_t *bytes);

/* Grows the stream's scratch and loads the kernels for the same nf_run, waiting for any that must
 * be compiled. It writes none of the tensors. After it that nf_run neither allocates nor
 * synchronizes, so a CUDA graph can capture it. Scratch that a capture used lives as long as the
 * stream; growth during a capture is NF_ERROR_INVALID.
 *
 * Graphs captured from one stream share its scratch. To replay them at the same time as each other,
 * or as the stream's own work, give each its own through nf_run_with. Work that shares scratch at
 * once still ends, but with wrong values or NaN. */
NF_API nf_status nf_prepare(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                            size_t count, const nf_tensor *y);

/* Describes the passes and kernels that the same nf_run would use, and runs nothing.
 *
 * Like snprintf it writes at most `capacity` bytes, terminated; `length`, unless NULL, receives
 * the length of the whole text. The text begins with the number of passes ("1 pass", "2 passes").
 * The rest is for people and may change between releases. */
NF_API nf_status nf_explain(nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                            size_t count, const nf_tensor *y, char *text, size_t capacity,
                            size_t *length);

/* The shape that the steps make of x. Only shapes are read: no tensor needs memory. */
NF_API nf_status nf_output_shape(const nf_tensor *x, const nf_step *steps, size_t count, int *rank,
                                 int64_t shape[NF_MAX_RANK]);

#ifdef __cplusplus
}
#endif

#endif
