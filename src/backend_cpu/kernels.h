/* The kernels: all the code that is compiled once per instruction set. They know nothing of
 * passes, geometries or threads. */
#ifndef NF_CPU_KERNELS_H
#define NF_CPU_KERNELS_H

#include "backend_cpu/walk.h"

enum {
    NF_CPU_LINE = 64, /* bytes in a cache line */
    /* How far ahead of a sequential read to prefetch: what one core reads in a trip to memory. */
    NF_CPU_PREFETCH_BYTES = 8192,
    NF_CPU_SLACK = 32, /* floats that a kernel may touch past the end of a workspace array */
    /* A column of a panel is summed in sequence, which is accurate up to this many values. */
    NF_CPU_COLUMN_LENGTH = 64,
    NF_CPU_LONG_ROW = 256,     /* a row that is longer is long in every instruction set */
    NF_CPU_PANEL_GROUPS = 1024 /* the most in one panel; bounds arrays on the stack */
};

/* Programs -------------------------------------------------------------------------------------
 * A program runs on a block of values in registers. */

/* Beyond core/ops.h. NORMALIZE is (v - t0) * t1 + t2: it comes three in a row, one for each
 * operand, all of one kind. STORE leaves the value as it is, and STREAM is a STORE that bypasses
 * the cache. LOW_EXP is a faster EXP for values that are not positive, as in softmax. */
enum { NF_CPU_OP_NORMALIZE = NF_OP_COUNT, NF_CPU_OP_LOW_EXP, NF_CPU_OP_STREAM };

/* Forward, masks and dropout have no use for an operand of 16-bit elements, which saves code. */
#define NF_CPU_TAKES_ONLY_F32(op) ((int)(op) >= NF_OP_FILL_WHERE && (int)(op) <= NF_OP_MISS)

/* An instruction's operand is NF_CPU_SCALAR, which is `b`, or an array of a floating dtype. Or it
 * is NF_CPU_SPREAD: an array of f32 with one element for each vector of values, as the coefficients
 * of short rows are. Then a range must begin with a vector. */
enum { NF_CPU_SCALAR = 0, NF_CPU_SPREAD = 4, NF_CPU_KINDS };
_Static_assert((int)NF_F32 < NF_CPU_SPREAD && (int)NF_F16 < NF_CPU_SPREAD &&
                   (int)NF_BF16 < NF_CPU_SPREAD,
               "kinds differ");

#define NF_CPU_TAKES_SPREAD(op)                                                                    \
    ((int)(op) == NF_OP_ADD || (int)(op) == NF_OP_SUB || (int)(op) == NF_OP_MUL ||                 \
     (int)(op) == NF_OP_DIV || (int)(op) == NF_OP_LOAD || (int)(op) == NF_CPU_OP_NORMALIZE)

typedef struct nf_cpu_instruction {
    int op, kind;
    float a, b;
    char *data;
} nf_cpu_instruction;

/* An array that is not used, but whose lines `ahead` bytes further on are asked for. */
typedef struct nf_cpu_prefetch {
    nf_cpu_instruction array;
    int64_t ahead;
} nf_cpu_prefetch;

/* Besides the steps: a rounding for each store, three for each statistic, a load and a store. */
enum {
    NF_CPU_MAX_INSTRUCTIONS =
        NF_PASS_MAX_STEPS + NF_PASS_MAX_OPERANDS + 3 * NF_PASS_MAX_STATISTICS + 2
};

/* The first instruction is a LOAD, and the last a STORE or STREAM. */
typedef struct nf_cpu_program {
    int length, prefetch_count;
    nf_cpu_instruction instructions[NF_CPU_MAX_INSTRUCTIONS];
    nf_cpu_prefetch prefetches[NF_PASS_MAX_OPERANDS + 2];
} nf_cpu_program;

/* Runs a program on elements `begin` to `end` of its operands. With `stream`, the range must be
 * whole cache lines of each STREAM's operand; without, STREAM is STORE. */
typedef void nf_cpu_executor(const nf_cpu_program *program, int64_t begin, int64_t end,
                             bool stream);

/* Statistics ----------------------------------------------------------------------------------- */

/* Rows of contiguous values. Each row is a group, or with `by_column` each column. */
typedef struct nf_cpu_panel {
    const char *data;
    nf_dtype dtype;
    int rows, width;
    int64_t pitch; /* bytes from row to row */
    bool by_column;
    int64_t ahead; /* bytes from each value to one worth prefetching, */
    bool halves;   /* or from half its address, where those are half as large */
    /* RMS of long rows, not in f16: unless NULL, the values are `data` plus this, which lies alike.
     */
    const char *addend;
    float *kept; /* unless NULL, those sums or softmax's exp(v - max) are written here, densely */
    /* Unless 0, the rows lie side by side: `pitch` is one element, and this is the bytes from each
     * value of a row to the next. `kept` is then only room for NF_CPU_ROOM_ACROSS floats. */
    int64_t step;
} nf_cpu_panel;

enum { NF_CPU_ROOM_ACROSS = 18 * (NF_CPU_PANEL_GROUPS + NF_CPU_SLACK) };

/* What is known of some values of each of several groups:
 *
 *     statistic              center     total
 *     moments, variance      mean       sum of squared deviations
 *     softmax, logsumexp     maximum    sum of exp(v - maximum)
 *     the others             0          the sum of v, abs(v) or v^2, or the extreme value
 */
typedef struct nf_cpu_summaries {
    double *count, *center, *total;
} nf_cpu_summaries;

static inline nf_cpu_summaries nf_cpu_summaries_from(nf_cpu_summaries all, int64_t first)
{
    return (nf_cpu_summaries){all.count + first, all.center + first, all.total + first};
}

/* What is left to do for each group. Moments give (v - shift) * scale + offset, RMS v * scale, L1
 * and L2 v / scale, softmax exp(v - shift) * scale, log_softmax v - shift - offset, and a
 * reduction's result is `scale`. A variance's mean is shift + offset. */
typedef struct nf_cpu_coefficients {
    float *shift, *scale, *offset;
} nf_cpu_coefficients;

/* Rotations ------------------------------------------------------------------------------------ */

/* Dense rows, whose pairs are turned by dense tables of a floating dtype. Only the pairs are
 * written.
 */
typedef struct nf_cpu_turn {
    char *from, *to;                     /* the same rows, or rows that don't overlap */
    nf_dtype row_dtype;                  /* f32, or bf16 unless the tables are f16 */
    int64_t from_pitch, to_pitch, ahead; /* bytes to the next row, and to one worth prefetching */
    int rows, pairs;
    bool interleaved, backwards;
    nf_dtype dtype;
    const char *tables[2]; /* cos and sin, or NULL for a quarter turn */
    int64_t pitches[2];    /* bytes from one row's to the next's */
} nf_cpu_turn;

typedef struct nf_cpu_product_kernels nf_cpu_product_kernels;   /* in products/kernels.h */
typedef struct nf_cpu_backward_kernels nf_cpu_backward_kernels; /* in backward/kernels.h */
typedef struct nf_cpu_window_kernels nf_cpu_window_kernels;     /* in windows/kernels.h */

typedef struct nf_cpu_kernels {
    int lanes;
    nf_cpu_executor *execute; /* the interpreter */
    /* The fastest executor for programs with these operations and kinds. All give the same bits. */
    nf_cpu_executor *(*choose)(const nf_cpu_program *program);
    /* Call before another thread reads what this one streamed. */
    void (*fence)(void);

    /* Move the walk's next `count` elements, of any dtype, to or from a workspace array. */
    void (*gather)(nf_cpu_walk *walk, float *to, int64_t count);
    void (*scatter)(nf_cpu_walk *walk, const float *from, int64_t count);
    void (*copy)(char *to, const char *from, int64_t bytes); /* streams */

    /* A group's result depends only on its own values and their order. */
    void (*summarize)(enum nf_statistic statistic, const nf_cpu_panel *panel,
                      const nf_cpu_summaries *summaries);
    /* Merges summary i * stride of `from` into summary i of `into`. */
    void (*merge)(enum nf_statistic statistic, const nf_cpu_summaries *into,
                  const nf_cpu_summaries *from, int64_t stride, int64_t groups);
    void (*finish)(enum nf_statistic statistic, float eps, const nf_cpu_summaries *summaries,
                   int64_t groups, const nf_cpu_coefficients *coefficients);

    void (*turn)(const nf_cpu_turn *turn);

    const nf_cpu_product_kernels *products;
    const nf_cpu_backward_kernels *backward;
    const nf_cpu_window_kernels *windows;
} nf_cpu_kernels;

/* Each exists only in builds for its architecture. */
extern const nf_cpu_kernels nf_cpu_kernels_portable, nf_cpu_kernels_avx2, nf_cpu_kernels_avx512,
    nf_cpu_kernels_neon;

#endif
