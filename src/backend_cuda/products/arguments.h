/* What the tensor-core kernels take. Host code and CUDA both include it.
 * docs/internals/cuda-products.md has the method. */
#ifndef NF_BACKEND_CUDA_PRODUCTS_ARGUMENTS_H
#define NF_BACKEND_CUDA_PRODUCTS_ARGUMENTS_H

#include <cuda.h>
#include <stdint.h>

/* The kernels that multiply, as X(name, factors, rows of a tile). */
#define NF_MULTIPLY_KERNELS(X)                                                                     \
    X(multiply_parts_128, NF_FACTORS_PARTS, 128)                                                   \
    X(multiply_parts_256, NF_FACTORS_PARTS, 256)                                                   \
    X(multiply_f32_128, NF_FACTORS_F32, 128)                                                       \
    X(multiply_f32_256, NF_FACTORS_F32, 256)                                                       \
    X(multiply_f16_128, NF_FACTORS_F16, 128)                                                       \
    X(multiply_f16_256, NF_FACTORS_F16, 256)                                                       \
    X(multiply_bf16_128, NF_FACTORS_BF16, 128)                                                     \
    X(multiply_bf16_256, NF_FACTORS_BF16, 256)

/* The steps that the kernels apply themselves. Each costs code in every kernel. */
/* clang-format off */
#define NF_FUSED_OPS(X) \
    X(ADD, add) X(SUB, sub) X(MUL, mul) X(RELU, relu) X(SILU, silu) X(GELU, gelu) \
    X(GELU_TANH, gelu_tanh) X(ROUND_F16, round_f16) X(ROUND_BF16, round_bf16)
/* clang-format on */

/* The kernel splits f32 factors into their parts itself. */
enum nf_factors { NF_FACTORS_PARTS, NF_FACTORS_F32, NF_FACTORS_F16, NF_FACTORS_BF16 };

enum {
    /* A step along k takes one *line* of each row: 64 values of a 16-bit factor, 32 of an f32
     * one, or the high parts of 32 split values and then their low parts. Its length is that of the
     * widest swizzle. */
    NF_TILE_LINE_BYTES = 128,
    NF_LINE_HALVES = NF_TILE_LINE_BYTES / 2,
    NF_LINE_SPLIT = NF_LINE_HALVES / 2,

    NF_TILE_COLUMNS = 128,
    NF_MULTIPLY_THREADS = 384,    /* a warpgroup that loads and two that multiply */
    NF_STAGED_BYTES = 192 * 1024, /* of shared memory for lines: four steps of the tall tile */
    NF_BARRIER_BYTES = 256,       /* for the barriers of all steps */
    NF_SWIZZLE_BYTES = 1024,      /* the pattern's period, to which the lines are aligned */
    NF_SPLIT_HELD = 32,           /* values of a row that a splitting thread keeps */
    NF_SPLIT_THREADS = 512,       /* at most */
    NF_SPLIT_ACROSS = 8,          /* rows of a transposed factor that fill a 32-byte sector */

    /* A warp writes its sums a *strip* at a time, 8 rows of a tile, with a word of doubts that has
     * a bit for each four columns. A *patch* is the 8 by 8 sums that are redone together. */
    NF_STRIP_ROWS = 8,
    NF_STRIP_BYTES = NF_STRIP_ROWS * NF_TILE_COLUMNS * 4,
    NF_MULTIPLY_WARPS = 8,
    NF_PATCH = NF_STRIP_ROWS,
    NF_REPAIR_THREADS = 1024,
    NF_REPAIR_STRIPS = 32, /* that a block can look at, one for each lane */

    NF_FUSED_STEPS = 8,
};

/* Strides are in bytes. */
typedef struct nf_matrix {
    uint64_t address;
    int64_t row_stride, stride;
    int32_t type;
    int32_t vectors; /* whether every fourth column starts four adjacent, aligned values */
} nf_matrix;

/* What splitting a row leaves beside its parts. split.cuh says how the last three are used. */
typedef struct nf_row_note {
    float unit;    /* the value of a scaled 1; 0 in a row of zeros */
    float need;    /* grows with the values too small for their parts; NaN if there are no parts */
    float solid;   /* a scaled magnitude that most values reach */
    float surplus; /* how many do, less half of k */
} nf_row_note;

typedef struct nf_split_arguments {
    nf_matrix from;
    uint64_t parts; /* 0 for only the notes */
    uint64_t notes;
    int32_t rows, k, lines;
    int32_t across; /* rows of a block: 1 or NF_SPLIT_ACROSS */
} nf_split_arguments;

typedef struct nf_fused_step {
    nf_matrix operand; /* its address is 0 in a step without one */
    int32_t op;
    float a, b;
} nf_fused_step;

typedef struct nf_fused_epilogue {
    nf_matrix y;
    int32_t step_count;
    nf_fused_step steps[NF_FUSED_STEPS];
} nf_fused_epilogue;

/* Dense rows of a factor, or of its parts. */
typedef struct nf_rows {
    uint64_t address;
    int64_t row_bytes;
    uint64_t notes; /* unless they are 16-bit factors */
    int32_t count;
    int32_t is_mapped; /* or else they are unaligned f32, and are gathered a value at a time */
} nf_rows;

typedef struct nf_multiply_arguments {
    CUtensorMap x_map, weight_map;
    nf_rows x, weight;
    int32_t k, first_line, end_line;
    nf_matrix earlier; /* the f32 sums of the lines before the first, if there are any */
    uint64_t doubts;   /* with notes, in the last launch; otherwise 0 */
    nf_fused_epilogue epilogue;
} nf_multiply_arguments;

typedef struct nf_repair_arguments {
    nf_matrix x, weight;
    int32_t m, n, k, strips;
    uint64_t doubts;
    nf_fused_epilogue epilogue;
} nf_repair_arguments;

#endif
