/* The keys whose CUDA kernels ship in the library: the commonest layers of real models, in no
 * order. They are what a machine without NVRTC has, besides the interpreter.
 *
 * Each row is X(name, body, vector, mode, statistic, steps_before, codes...), the fields of nf_key.
 * A row serves only the launches that have exactly its key; NORMFUSE_LOG=1 shows the keys that
 * are compiled.
 */
#ifndef NF_GPU_BUILT_IN_H
#define NF_GPU_BUILT_IN_H

#include "gpu/backward/launch.h"

#define NF_WHOLE(op, T) NF_WITH(op, VECTOR, T)
#define NF_WEIGHT_BIAS(access, T) NF_WITH(MUL, access, T), NF_WITH(ADD, access, T)

/* Models don't run in bf16 before compute capability 8.0, so such a GPU has none of its layers. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define NF_IF_BF16(...)
#else
#define NF_IF_BF16(...) __VA_ARGS__
#endif

/* clang-format off */

/* Forward ---------------------------------------------------------------------------------------
 * The steps follow the statistic, and y has x's dtype, T. */
#define NF_LAYER(X, name, body, V, T, mode, statistic, ...) \
    X(name, body, V, NF_MODE_##mode, NF_STAT_##statistic, 1, NF_WHOLE(LOAD, T), __VA_ARGS__, NF_WHOLE(WRITE, T))
#define NF_SOFTMAX(X, name, body, V, T, mode) \
    X(name, body, V, NF_MODE_##mode, NF_STAT_SOFTMAX, 1, NF_WHOLE(LOAD, T), NF_WHOLE(WRITE, T))
/* The first launch of a split pass. */
#define NF_PARTS(X, name, body, V, T, statistic) \
    X(name, body, V, NF_MODE_PARTIAL, NF_STAT_##statistic, 1, NF_WHOLE(LOAD, T))
/* A norm of a residual stream, to which x is added and which is stored. */
#define NF_RESIDUAL(X, name, T, statistic, ...) \
    X(name, long_rows, 8, NF_MODE_RESIDENT, NF_STAT_##statistic, 3, NF_WHOLE(LOAD, T), \
      NF_WHOLE(ADD, T), NF_WHOLE(STORE, T), __VA_ARGS__, NF_WHOLE(WRITE, T))

#define NF_TRANSFORMER_LAYERS(X, t, T) \
    NF_LAYER(X, layer_norm_##t, long_rows, 8, T, RESIDENT, MOMENTS, NF_WEIGHT_BIAS(VECTOR, T)) \
    NF_LAYER(X, cluster_layer_norm_##t, long_rows, 8, T, CLUSTER, MOMENTS, NF_WEIGHT_BIAS(VECTOR, T)) \
    NF_LAYER(X, adaln_##t, long_rows, 8, T, RESIDENT, MOMENTS, NF_WHOLE(MUL_OFFSET, T), NF_WHOLE(ADD, T)) \
    NF_LAYER(X, rms_norm_##t, long_rows, 8, T, RESIDENT, RMS, NF_WHOLE(MUL, T)) \
    NF_LAYER(X, llama_rms_norm_##t, long_rows, 8, T, RESIDENT, RMS, NF_PLAIN(ROUND_##T), NF_WHOLE(MUL, T)) \
    NF_RESIDUAL(X, residual_layer_norm_##t, T, MOMENTS, NF_WEIGHT_BIAS(VECTOR, T)) \
    NF_RESIDUAL(X, residual_rms_norm_##t, T, RMS, NF_WHOLE(MUL, T)) \
    NF_RESIDUAL(X, residual_llama_rms_norm_##t, T, RMS, NF_PLAIN(ROUND_##T), NF_WHOLE(MUL, T)) \
    X(add_layer_norm_##t, long_rows, 8, NF_MODE_RESIDENT, NF_STAT_MOMENTS, 2, NF_WHOLE(LOAD, T), \
      NF_WHOLE(ADD, T), NF_WEIGHT_BIAS(VECTOR, T), NF_WHOLE(WRITE, T)) \
    X(swiglu_##t, long_rows, 8, NF_MODE_POINTWISE, NF_STAT_NONE, 3, NF_WHOLE(LOAD, T), \
      NF_PLAIN(SILU), NF_WHOLE(MUL, T), NF_WHOLE(WRITE, T)) \
    NF_SOFTMAX(X, softmax_##t, long_rows, 8, T, RESIDENT) \
    NF_SOFTMAX(X, cluster_softmax_##t, long_rows, 8, T, CLUSTER) \
    NF_SOFTMAX(X, apply_softmax_##t, long_rows, 8, T, GIVEN) \
    NF_PARTS(X, exponentials_##t, row_parts, 8, T, SOFTMAX)

/* A weight and a bias for each channel, in any dtype. */
#define NF_PLANES NF_WEIGHT_BIAS(UNIFORM, ANY)
#define NF_CHANNELS_LAST NF_WEIGHT_BIAS(REPEATED, ANY)

#define NF_IMAGE_LAYERS(X, t, T) \
    NF_PARTS(X, moments_##t, row_parts, 8, T, MOMENTS) \
    NF_LAYER(X, apply_norm_##t, long_rows, 8, T, GIVEN, MOMENTS, NF_PLANES) \
    NF_LAYER(X, apply_norm_relu_##t, long_rows, 8, T, GIVEN, MOMENTS, NF_PLANES, NF_PLAIN(RELU)) \
    NF_LAYER(X, apply_norm_silu_##t, long_rows, 8, T, GIVEN, MOMENTS, NF_PLANES, NF_PLAIN(SILU)) \
    NF_LAYER(X, cluster_norm_silu_##t, long_rows, 8, T, CLUSTER, MOMENTS, NF_PLANES, NF_PLAIN(SILU)) \
    NF_PARTS(X, column_moments_##t, columns, 8, T, MOMENTS) \
    NF_LAYER(X, apply_columns_##t, columns, 8, T, GIVEN, MOMENTS, NF_CHANNELS_LAST) \
    NF_LAYER(X, apply_columns_relu_##t, columns, 8, T, GIVEN, MOMENTS, NF_CHANNELS_LAST, NF_PLAIN(RELU)) \
    NF_LAYER(X, apply_columns_silu_##t, columns, 8, T, GIVEN, MOMENTS, NF_CHANNELS_LAST, NF_PLAIN(SILU)) \
    NF_LAYER(X, column_layer_norm_##t, columns, 8, T, RESIDENT, MOMENTS, NF_WEIGHT_BIAS(SCALAR, T))

/* Rows whose length doesn't divide, such as 197 tokens. */
#define NF_ODD_LAYERS(X, t, T) \
    NF_LAYER(X, odd_layer_norm_##t, long_rows, 1, T, RESIDENT, MOMENTS, NF_WEIGHT_BIAS(VECTOR, T)) \
    NF_SOFTMAX(X, odd_softmax_##t, long_rows, 1, T, RESIDENT)

#define NF_BUILT_IN_OF_1(X) NF_ODD_LAYERS(X, bf16, BF16) NF_ODD_LAYERS(X, f16, F16)

#define NF_BUILT_IN_OF_4(X) \
    NF_PARTS(X, moments_f32, row_parts, 4, F32, MOMENTS) \
    NF_PARTS(X, means_f32, row_parts, 4, F32, MEAN) \
    NF_PARTS(X, sums_f32, row_parts, 4, F32, SUM) \
    NF_LAYER(X, apply_layer_norm_f32, long_rows, 4, F32, GIVEN, MOMENTS, NF_WEIGHT_BIAS(VECTOR, F32)) \
    NF_LAYER(X, apply_norm_f32, long_rows, 4, F32, GIVEN, MOMENTS, NF_PLANES) \
    NF_LAYER(X, apply_norm_relu_f32, long_rows, 4, F32, GIVEN, MOMENTS, NF_PLANES, NF_PLAIN(RELU)) \
    NF_LAYER(X, apply_norm_silu_f32, long_rows, 4, F32, GIVEN, MOMENTS, NF_PLANES, NF_PLAIN(SILU))

#define NF_BUILT_IN_OF_8(X) \
    NF_IF_BF16(NF_TRANSFORMER_LAYERS(X, bf16, BF16) NF_IMAGE_LAYERS(X, bf16, BF16)) \
    NF_TRANSFORMER_LAYERS(X, f16, F16) NF_IMAGE_LAYERS(X, f16, F16)

/* Pipes (pipe.h) have the key of the launch that applies, with a body of their own. */
#define NF_PIPES_OF_16_BITS(X, t, T) \
    NF_LAYER(X, pipe_norm_relu_##t, pipe_rows, 8, T, GIVEN, MOMENTS, NF_PLANES, NF_PLAIN(RELU)) \
    NF_LAYER(X, pipe_norm_silu_##t, pipe_rows, 8, T, GIVEN, MOMENTS, NF_PLANES, NF_PLAIN(SILU)) \
    NF_LAYER(X, pipe_columns_silu_##t, pipe_columns, 8, T, GIVEN, MOMENTS, NF_CHANNELS_LAST, NF_PLAIN(SILU)) \
    NF_SOFTMAX(X, pipe_softmax_##t, pipe_rows, 8, T, GIVEN)

#define NF_BUILT_IN_PIPES(X) \
    NF_LAYER(X, pipe_norm_f32, pipe_rows, 4, F32, GIVEN, MOMENTS, NF_PLANES) \
    NF_PIPES_OF_16_BITS(X, bf16, BF16) NF_PIPES_OF_16_BITS(X, f16, F16)

/* The grid kernel is written for this one key. */
#define NF_GRID_KEY(X) \
    NF_LAYER(X, grid_layer_norm_f32, grid, 4, F32, GIVEN, MOMENTS, NF_WEIGHT_BIAS(VECTOR, F32))

/* Backward --------------------------------------------------------------------------------------
 * dy and dx have x's dtype, every operand's gradient is wanted, and a norm's records were saved. */
#define NF_BACK(X, name, V, T, work, statistic, before, ...) \
    X(back_##name, backward, V, work, NF_STAT_##statistic, before, NF_WHOLE(LOAD, T), NF_WHOLE(LOAD, T), \
      ((work) & NF_WORK_PASSES ? NF_WHOLE(WRITE, T) : NF_PLAIN(WRITE)), __VA_ARGS__)
#define NF_RESIDENT_WORK (NF_WORK_ACROSS | NF_WORK_SUMS | NF_WORK_PASSES)

#define NF_SUMMED(code, access) ((code) | NF_WITH_GRADIENT(NF_FORMAT_KEPT | NF_FORMAT(NF_ACCESS_##access, 0)))
#define NF_STREAMED(op, T) (NF_WHOLE(op, T) | NF_CODE_STREAMS)
#define NF_STREAMED_BOTH_WAYS(op, T) (NF_STREAMED(op, T) | NF_WITH_GRADIENT(NF_FORMAT(NF_ACCESS_VECTOR, NF_TYPE_##T)))
#define NF_BACK_WEIGHT NF_SUMMED(NF_WITH(MUL, REPEATED, ANY), VECTOR)
#define NF_BACK_BIAS NF_SUMMED(NF_PLAIN(ADD), VECTOR)

/* The two walks of a norm with a weight and a bias for each channel, and an activation. */
#define NF_BACK_SPLIT(X, name, V, T, columns, held, summed, activation) \
    NF_BACK(X, sums_##name, V, T, (columns) | NF_WORK_SUMS, MOMENTS, 0, NF_SUMMED(NF_WITH(MUL, held, ANY), summed), \
            NF_SUMMED(NF_WITH(ADD, held, ANY), summed), NF_PLAIN(activation)) \
    NF_BACK(X, apply_##name, V, T, (columns) | NF_WORK_PASSES, MOMENTS, 0, NF_WEIGHT_BIAS(held, ANY), NF_PLAIN(activation))

#define NF_BACK_LAYERS(X, t, V, T) \
    NF_BACK(X, layer_norm_##t, V, T, NF_RESIDENT_WORK, MOMENTS, 0, NF_BACK_WEIGHT, NF_BACK_BIAS) \
    NF_BACK(X, rms_norm_##t, V, T, NF_RESIDENT_WORK, RMS, 0, NF_BACK_WEIGHT) \
    NF_BACK(X, swiglu_##t, V, T, NF_WORK_PASSES, NONE, 2, NF_PLAIN(SILU), NF_STREAMED_BOTH_WAYS(MUL, T)) \
    X(back_softmax_##t, backward, V, NF_RESIDENT_WORK | NF_WORK_MEASURES, NF_STAT_SOFTMAX, 0, \
      NF_WHOLE(LOAD, T), NF_WHOLE(LOAD, T), NF_WHOLE(WRITE, T))

#define NF_BACK_IMAGE_LAYERS(X, t, V, T) \
    NF_BACK_SPLIT(X, norm_relu_##t, V, T, 0, UNIFORM, SCALAR, RELU) \
    NF_BACK_SPLIT(X, norm_silu_##t, V, T, 0, UNIFORM, SCALAR, SILU) \
    NF_BACK_SPLIT(X, columns_relu_##t, V, T, NF_WORK_COLUMNS, REPEATED, VECTOR, RELU) \
    NF_BACK_SPLIT(X, columns_silu_##t, V, T, NF_WORK_COLUMNS, REPEATED, VECTOR, SILU)

#define NF_BACK_RESIDUAL_LAYERS(X, t, T) \
    NF_BACK(X, add_layer_norm_##t, 8, T, NF_RESIDENT_WORK, MOMENTS, 1, NF_STREAMED_BOTH_WAYS(ADD, T), \
            NF_BACK_WEIGHT, NF_BACK_BIAS) \
    NF_BACK(X, llama_rms_norm_##t, 8, T, NF_RESIDENT_WORK, RMS, 0, NF_PLAIN(ROUND_##T), NF_BACK_WEIGHT) \
    NF_BACK(X, residual_rms_norm_##t, 8, T, NF_RESIDENT_WORK, RMS, 3, NF_STREAMED_BOTH_WAYS(ADD, T), \
            NF_PLAIN(ROUND_##T), NF_STREAMED(STORE, T), NF_BACK_WEIGHT)

#define NF_BACK_BUILT_IN_OF_4(X) NF_BACK_LAYERS(X, f32, 4, F32)
#define NF_BACK_BUILT_IN_OF_8(X) \
    NF_BACK_LAYERS(X, f16, 8, F16) \
    NF_IF_BF16(NF_BACK_LAYERS(X, bf16, 8, BF16) NF_BACK_RESIDUAL_LAYERS(X, bf16, BF16) \
               NF_BACK_IMAGE_LAYERS(X, bf16, 8, BF16))

#define NF_BUILT_IN_KEYS(X) \
    NF_BUILT_IN_OF_1(X) NF_BUILT_IN_OF_4(X) NF_BUILT_IN_OF_8(X) NF_BUILT_IN_PIPES(X) NF_GRID_KEY(X) \
    NF_BACK_BUILT_IN_OF_4(X) NF_BACK_BUILT_IN_OF_8(X)
/* clang-format on */

#endif
