/* The backward kernels, in the form of gpu_common/instances.h.
 *
 * In an instance dy and dx have x's dtype. An operand is either *streamed*, in whole vectors of one
 * dtype, as is its gradient, or *held*: it is the same all along the walk, so it is read once, in
 * any dtype and with any strides, and its gradient is summed. Every gradient is optional.
 *
 * Instances are slow to compile, so each serves several chains: a held MUL is also MUL_OFFSET, as
 * in adaLN and Gemma's norm, and a chain may end anywhere after its statistic.
 */
#ifndef NF_GPU_COMMON_BACKWARD_INSTANCES_H
#define NF_GPU_COMMON_BACKWARD_INSTANCES_H

#include "gpu_common/backward/launch.h"
#include "gpu_common/instances.h"

#define NF_STREAMED(op, type) NF_WITH(op, VECTOR, type)
#define NF_HELD(op) NF_WITH(op, REPEATED, ANY)
#define NF_HELD_SCALAR(op) NF_WITH(op, UNIFORM, ANY) /* one value for each vector */

/* clang-format off */
#define NF_GENERAL_BACK_KERNELS(X, V) \
    X(back_rows_##V, backward, V, ROWS, NONE, 0, 0) \
    X(back_walk_##V, backward, V, WALK, NONE, 0, 0)

#define NF_BACK_ROWS(X, name, V, T, statistic, ...) \
    X(back_##name, backward, V, ROWS, statistic, NF_CHAIN(NF_READ(T)), NF_CHAIN(__VA_ARGS__))

/* A norm with a weight and a bias for each channel, which it holds by HELD, and an activation. */
#define NF_BACK_CHANNELS(X, name, V, T, mode, HELD) \
    X(back_##name, backward, V, mode, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHAIN(HELD(MUL), HELD(ADD), NF_PLAIN(RELU_OR_SILU)))

/* The last arguments are what a store to the residual stream becomes. */
#define NF_BACK_INSTANCES(X, name, V, T, ...) \
    NF_BACK_CHANNELS(X, norm_##name, V, T, ROWS, NF_HELD_SCALAR) \
    NF_BACK_CHANNELS(X, sums_norm_##name, V, T, ROW_SUMS, NF_HELD_SCALAR) \
    NF_BACK_CHANNELS(X, apply_norm_##name, V, T, ROW_GRADIENTS, NF_HELD_SCALAR) \
    NF_BACK_CHANNELS(X, sums_column_norm_##name, V, T, COLUMN_SUMS, NF_HELD) \
    NF_BACK_CHANNELS(X, apply_column_norm_##name, V, T, COLUMN_GRADIENTS, NF_HELD) \
    NF_BACK_ROWS(X, layer_norm_##name, V, T, MOMENTS, NF_HELD(MUL), NF_HELD(ADD)) \
    NF_BACK_ROWS(X, rms_norm_##name, V, T, RMS, NF_HELD(MUL)) \
    X(back_add_rms_norm_##name, backward, V, ROWS, RMS, \
      NF_CHAIN(NF_READ(T), NF_STREAMED(ADD, T), __VA_ARGS__), NF_CHAIN(NF_HELD(MUL))) \
    NF_BACK_ROWS(X, softmax_##name, V, T, SOFTMAX, 0) \
    X(back_swiglu_##name, backward, V, ROW_GRADIENTS, NONE, \
      NF_CHAIN(NF_READ(T), NF_PLAIN(SILU), NF_STREAMED(MUL, T)), 0)

#define NF_BACK_KERNELS_OF_1(X) \
    X(back_merge, merge_sums, 1, POINTWISE, NONE, 0, 0) \
    NF_GENERAL_BACK_KERNELS(X, 1)

#define NF_BACK_KERNELS_OF_4(X) \
    NF_GENERAL_BACK_KERNELS(X, 4) \
    NF_BACK_INSTANCES(X, f32, 4, F32, NF_STREAMED(STORE, F32))

#define NF_BACK_KERNELS_OF_8(X) \
    NF_GENERAL_BACK_KERNELS(X, 8) \
    NF_BACK_INSTANCES(X, bf16, 8, BF16, NF_PLAIN(ROUND_BF16), NF_STREAMED(STORE, BF16)) \
    NF_BACK_INSTANCES(X, f16, 8, F16, NF_PLAIN(ROUND_F16), NF_STREAMED(STORE, F16))
/* clang-format on */

#define NF_BACK_KERNELS(X) NF_BACK_KERNELS_OF_1(X) NF_BACK_KERNELS_OF_4(X) NF_BACK_KERNELS_OF_8(X)

#endif
