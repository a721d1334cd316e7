/* Every kernel, as X(name, body, vector, mode, statistic, before, after).
 *
 * The general kernels interpret any chain. The others are the same source with the chain compiled
 * in, for chains whose speed the interpreter limits; they give the same bits. `before` and `after`
 * are the steps on each side of the statistic. The last store is implied, with x's dtype.
 */
#ifndef NF_GPU_COMMON_INSTANCES_H
#define NF_GPU_COMMON_INSTANCES_H

#include "gpu_common/launch.h"

#define NF_PACK_CODES(a, b, c, d, e, ...)                                                          \
    ((nf_u64)(a) | (nf_u64)(b) << NF_CODE_BITS | (nf_u64)(c) << 2 * NF_CODE_BITS |                 \
     (nf_u64)(d) << 3 * NF_CODE_BITS | (nf_u64)(e) << 4 * NF_CODE_BITS)
#define NF_CHAIN(...) NF_PACK_CODES(__VA_ARGS__, 0, 0, 0, 0, 0)
#define NF_WITH(op, access, type) NF_CODE(NF_OP_##op, NF_ACCESS_##access, NF_TYPE_##type)
#define NF_PLAIN(op) NF_CODE(NF_OP_##op, NF_ACCESS_NONE, 0)
#define NF_READ(type) NF_WITH(LOAD, VECTOR, type)
#define NF_WEIGHT_BIAS(access, type) NF_WITH(MUL, access, type), NF_WITH(ADD, access, type)

/* A weight and a bias for each channel, in any dtype, and then ReLU, SiLU or neither. A tile has
 * one channel, or the same vector of them throughout. With 8 of those no registers are left for a
 * choice of activation. */
#define NF_CHANNEL NF_CHAIN(NF_WEIGHT_BIAS(UNIFORM, ANY), NF_PLAIN(RELU_OR_SILU))
#define NF_CHANNELS(activation) NF_CHAIN(NF_WEIGHT_BIAS(REPEATED, ANY), NF_PLAIN(activation))

/* clang-format off */
#define NF_KERNELS_OF_1(X) \
    X(merge, merge, 1, POINTWISE, NONE, 0, 0) \
    X(rows_1, long_rows, 1, POINTWISE, NONE, 0, 0) \
    X(row_parts_1, row_parts, 1, POINTWISE, NONE, 0, 0) \
    X(columns_1, columns, 1, POINTWISE, NONE, 0, 0) \
    NF_ODD_KERNELS(X, bf16, BF16) \
    NF_ODD_KERNELS(X, f16, F16)

/* 16-bit rows, planes and channel counts that don't divide, such as 197 tokens or 7 by 7. */
#define NF_ODD_KERNELS(X, name, T) \
    X(odd_layer_norm_##name, long_rows, 1, RESIDENT, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHAIN(NF_WEIGHT_BIAS(VECTOR, T))) \
    X(odd_cluster_norm_##name, long_rows, 1, CLUSTER, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHANNELS(RELU_OR_SILU)) \
    X(odd_cluster_layer_norm_##name, long_rows, 1, CLUSTER, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHAIN(NF_WEIGHT_BIAS(VECTOR, T))) \
    X(odd_moments_##name, row_parts, 1, PARTIAL, MOMENTS, NF_CHAIN(NF_READ(T)), 0) \
    X(odd_apply_norm_##name, long_rows, 1, GIVEN, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHANNELS(RELU_OR_SILU)) \
    X(odd_apply_layer_norm_##name, long_rows, 1, GIVEN, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHAIN(NF_WEIGHT_BIAS(VECTOR, T), NF_PLAIN(RELU_OR_SILU))) \
    X(odd_softmax_##name, long_rows, 1, RESIDENT, SOFTMAX, NF_CHAIN(NF_READ(T)), 0) \
    X(odd_exponentials_##name, row_parts, 1, PARTIAL, SOFTMAX, NF_CHAIN(NF_READ(T)), 0) \
    X(odd_apply_softmax_##name, long_rows, 1, GIVEN, SOFTMAX, NF_CHAIN(NF_READ(T)), 0) \
    X(odd_column_layer_norm_##name, columns, 1, RESIDENT, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHAIN(NF_WEIGHT_BIAS(VECTOR, T))) \
    X(odd_column_moments_##name, columns, 1, PARTIAL, MOMENTS, NF_CHAIN(NF_READ(T)), 0) \
    X(odd_apply_columns_##name, columns, 1, GIVEN, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHANNELS(RELU_OR_SILU))

#define NF_KERNELS_OF_4(X) \
    X(rows_4, long_rows, 4, POINTWISE, NONE, 0, 0) \
    X(short_rows_4, short_rows, 4, POINTWISE, NONE, 0, 0) \
    X(row_parts_4, row_parts, 4, POINTWISE, NONE, 0, 0) \
    X(columns_4, columns, 4, POINTWISE, NONE, 0, 0) \
    X(moments_f32, row_parts, 4, PARTIAL, MOMENTS, NF_CHAIN(NF_READ(F32)), 0) \
    X(sums_f32, row_parts, 4, PARTIAL, MEAN, NF_CHAIN(NF_READ(F32)), 0) \
    X(apply_norm_f32, long_rows, 4, GIVEN, MOMENTS, NF_CHAIN(NF_READ(F32)), NF_CHANNEL) \
    X(apply_layer_norm_f32, long_rows, 4, GIVEN, MOMENTS, NF_CHAIN(NF_READ(F32)), \
      NF_CHAIN(NF_WEIGHT_BIAS(VECTOR, F32))) \
    X(short_norm_silu_mul_silu_f32, short_rows, 4, RESIDENT, MOMENTS, NF_CHAIN(NF_READ(F32)), \
      NF_CHAIN(NF_WEIGHT_BIAS(REPEATED, F32), NF_PLAIN(SILU), NF_WITH(MUL, REPEATED, F32), NF_PLAIN(SILU))) \
    NF_NARROW_KERNELS(X, bf16, BF16) \
    NF_NARROW_KERNELS(X, f16, F16)

/* 16-bit planes and channel counts that are a multiple of only 4, such as 14 by 14. */
#define NF_NARROW_KERNELS(X, name, T) \
    X(narrow_moments_##name, row_parts, 4, PARTIAL, MOMENTS, NF_CHAIN(NF_READ(T)), 0) \
    X(narrow_apply_norm_##name, long_rows, 4, GIVEN, MOMENTS, NF_CHAIN(NF_READ(T)), NF_CHANNEL) \
    X(narrow_column_layer_norm_##name, columns, 4, RESIDENT, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHAIN(NF_WEIGHT_BIAS(SCALAR, T))) \
    X(narrow_column_moments_##name, columns, 4, PARTIAL, MOMENTS, NF_CHAIN(NF_READ(T)), 0) \
    X(narrow_apply_columns_##name, columns, 4, GIVEN, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHANNELS(RELU_OR_SILU))

#define NF_KERNELS_OF_8(X) \
    X(rows_8, long_rows, 8, POINTWISE, NONE, 0, 0) \
    X(short_rows_8, short_rows, 8, POINTWISE, NONE, 0, 0) \
    X(row_parts_8, row_parts, 8, POINTWISE, NONE, 0, 0) \
    X(columns_8, columns, 8, POINTWISE, NONE, 0, 0) \
    NF_KERNELS_OF_16_BITS(X, bf16, BF16) \
    NF_KERNELS_OF_16_BITS(X, f16, F16)

#define NF_KERNELS_OF_16_BITS(X, name, T) \
    X(layer_norm_##name, long_rows, 8, RESIDENT, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHAIN(NF_WEIGHT_BIAS(VECTOR, T))) \
    X(cluster_layer_norm_##name, long_rows, 8, CLUSTER, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHAIN(NF_WEIGHT_BIAS(VECTOR, T))) \
    X(apply_layer_norm_##name, long_rows, 8, GIVEN, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHAIN(NF_WEIGHT_BIAS(VECTOR, T))) \
    X(adaln_##name, long_rows, 8, RESIDENT, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHAIN(NF_WITH(MUL_OFFSET, VECTOR, T), NF_WITH(ADD, VECTOR, T))) \
    X(rms_norm_##name, long_rows, 8, RESIDENT, RMS, NF_CHAIN(NF_READ(T)), \
      NF_CHAIN(NF_WITH(MUL, VECTOR, T))) \
    X(add_rms_norm_##name, long_rows, 8, RESIDENT, RMS, \
      NF_CHAIN(NF_READ(T), NF_WITH(ADD, VECTOR, T), NF_WITH(STORE, VECTOR, T)), \
      NF_CHAIN(NF_WITH(MUL, VECTOR, T))) \
    X(swiglu_##name, long_rows, 8, POINTWISE, NONE, \
      NF_CHAIN(NF_READ(T), NF_PLAIN(SILU), NF_WITH(MUL, VECTOR, T)), 0) \
    X(cluster_softmax_##name, long_rows, 8, CLUSTER, SOFTMAX, NF_CHAIN(NF_READ(T)), 0) \
    X(exponentials_##name, row_parts, 8, PARTIAL, SOFTMAX, NF_CHAIN(NF_READ(T)), 0) \
    X(apply_softmax_##name, long_rows, 8, GIVEN, SOFTMAX, NF_CHAIN(NF_READ(T)), 0) \
    X(moments_##name, row_parts, 8, PARTIAL, MOMENTS, NF_CHAIN(NF_READ(T)), 0) \
    X(apply_norm_##name, long_rows, 8, GIVEN, MOMENTS, NF_CHAIN(NF_READ(T)), NF_CHANNEL) \
    X(cluster_norm_##name, long_rows, 8, CLUSTER, MOMENTS, NF_CHAIN(NF_READ(T)), NF_CHANNEL) \
    X(column_layer_norm_##name, columns, 8, RESIDENT, MOMENTS, NF_CHAIN(NF_READ(T)), \
      NF_CHAIN(NF_WEIGHT_BIAS(SCALAR, T))) \
    X(column_moments_##name, columns, 8, PARTIAL, MOMENTS, NF_CHAIN(NF_READ(T)), 0) \
    X(apply_columns_silu_##name, columns, 8, GIVEN, MOMENTS, NF_CHAIN(NF_READ(T)), NF_CHANNELS(SILU)) \
    X(apply_columns_relu_##name, columns, 8, GIVEN, MOMENTS, NF_CHAIN(NF_READ(T)), NF_CHANNELS(RELU))

/* Pipes (pipe.h). Each repeats the row of the instance that applies. */
#define NF_PIPES_OF_16_BITS(X, name, T) \
    X(pipe_norm_##name, long_rows, 8, GIVEN, MOMENTS, NF_CHAIN(NF_READ(T)), NF_CHANNEL) \
    X(pipe_softmax_##name, long_rows, 8, GIVEN, SOFTMAX, NF_CHAIN(NF_READ(T)), 0) \
    X(pipe_columns_silu_##name, columns, 8, GIVEN, MOMENTS, NF_CHAIN(NF_READ(T)), NF_CHANNELS(SILU))

#define NF_PIPES(X) \
    X(pipe_norm_f32, long_rows, 4, GIVEN, MOMENTS, NF_CHAIN(NF_READ(F32)), NF_CHANNEL) \
    NF_PIPES_OF_16_BITS(X, bf16, BF16) \
    NF_PIPES_OF_16_BITS(X, f16, F16)

#define NF_PIPE_KERNELS(X) \
    X(clear_records, merge, 4, POINTWISE, NONE, 0, 0) \
    X(grid_layer_norm_f32, long_rows, 4, GIVEN, MOMENTS, NF_CHAIN(NF_READ(F32)), \
      NF_CHAIN(NF_WEIGHT_BIAS(VECTOR, F32))) \
    NF_PIPES(X)

/* These take an nf_product_launch, and are built from products/. */
#define NF_PRODUCT_KERNELS(X) \
    X(product_big_tiles, big_tiles, 4, POINTWISE, NONE, 0, 0) \
    X(product_small_tiles, small_tiles, 4, POINTWISE, NONE, 0, 0) \
    X(product_one_row, one_row, 4, POINTWISE, NONE, 0, 0) \
    X(product_few_rows, few_rows, 4, POINTWISE, NONE, 0, 0) \
    X(product_direct, direct_product, 4, POINTWISE, NONE, 0, 0)
/* clang-format on */

#define NF_KERNELS(X) NF_KERNELS_OF_1(X) NF_KERNELS_OF_4(X) NF_KERNELS_OF_8(X) NF_PRODUCT_KERNELS(X)

#endif
