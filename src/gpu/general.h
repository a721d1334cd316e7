/* The kernels that are compiled for no key: the interpreters, which run any chain, the merges and
 * the products. Each row is X(name, body, vector, mode). */
#ifndef NF_GPU_GENERAL_H
#define NF_GPU_GENERAL_H

#include "gpu/backward/launch.h"

/* clang-format off */
#define NF_INTERPRETERS(X, V) \
    X(rows_##V, long_rows, V, 0) \
    X(row_parts_##V, row_parts, V, 0) \
    X(columns_##V, columns, V, 0) \
    X(windows_##V, windows, V, 0)

#define NF_GENERAL_OF_1(X) X(merge, merge, 1, 0) NF_INTERPRETERS(X, 1)
#define NF_GENERAL_OF_4(X) NF_INTERPRETERS(X, 4) X(short_rows_4, short_rows, 4, 0)
#define NF_GENERAL_OF_8(X) NF_INTERPRETERS(X, 8) X(short_rows_8, short_rows, 8, 0)

/* These take an nf_product_launch, and are built from products/. */
#define NF_PRODUCT_KERNELS(X) \
    X(product_big_tiles, big_tiles, 4, 0) \
    X(product_small_tiles, small_tiles, 4, 0) \
    X(product_one_row, one_row, 4, 0) \
    X(product_few_rows, few_rows, 4, 0) \
    X(product_direct, direct_product, 4, 0)

#define NF_BACK_INTERPRETERS(X, V) \
    X(back_rows_##V, backward, V, NF_MODE_ROWS) \
    X(back_walk_##V, backward, V, NF_MODE_WALK) \
    X(back_long_rows_##V, backward, V, NF_MODE_ROWS | NF_MODE_LONG) \
    X(back_long_walk_##V, backward, V, NF_MODE_WALK | NF_MODE_LONG)

#define NF_GENERAL_KERNELS(X) \
    NF_GENERAL_OF_1(X) NF_GENERAL_OF_4(X) NF_GENERAL_OF_8(X) NF_PRODUCT_KERNELS(X) \
    X(clear_records, clear_records, 4, 0) \
    X(back_merge, merge_sums, 1, 0) \
    NF_BACK_INTERPRETERS(X, 1) NF_BACK_INTERPRETERS(X, 4) NF_BACK_INTERPRETERS(X, 8)
/* clang-format on */

#endif
