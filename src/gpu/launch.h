/* The argument that every GPU kernel takes. Host code, CUDA and OpenCL C all include it.
 *
 * A thread works on a *tile*: a few vectors of adjacent values, held in registers. It starts at one
 * position on the pass's five axes and takes equal steps along one of them, so in every tensor its
 * vectors lie at `base + j * delta`. Kernels differ only in which position they give a thread.
 */
#ifndef NF_GPU_LAUNCH_H
#define NF_GPU_LAUNCH_H

#ifdef __OPENCL_VERSION__
typedef uint nf_u32;
typedef long nf_i64;
typedef ulong nf_u64;
#else
#include "core/ops.h"
#include "core/philox.h"
#include "core/sine.h"
#include "core/windows.h"
#include "gpu/traits.h"

#include <stdint.h>
typedef uint32_t nf_u32;
typedef int64_t nf_i64;
typedef uint64_t nf_u64;
#endif

/* OpenCL kernels for a device that takes only small passes (core/pass.h) are built with this set.
 * Their arguments have shorter arrays, which come last. */
#ifndef NF_SMALL
#define NF_SMALL 0
#endif

/* A vector is 16 bytes of x (4 or 8 values), or one value where the length doesn't divide. */
#define NF_VECTORS_PER_TILE(vector) ((vector) == 1 ? 32 : 4)

/* The pass's axes and the dtypes, again, for kernels, which can't include the host's headers. */
enum { NF_AT_K0, NF_AT_K1, NF_AT_K2, NF_AT_R0, NF_AT_R1, NF_AT_COUNT };
enum {
    NF_TYPE_ANY,
    NF_TYPE_F32,
    NF_TYPE_F16,
    NF_TYPE_BF16,
    /* The *rare* ones (device/rare.h), and of those the generated ones. */
    NF_TYPE_I32,
    NF_TYPE_I64,
    NF_TYPE_BOOL,
    NF_TYPE_I8,
    NF_TYPE_F8_E4M3,
    NF_TYPE_F8_E5M2,
    NF_TYPE_POSITION,
    NF_TYPE_RANDOM
};

/* How a tile's values lie in a tensor. */
enum nf_access {
    NF_ACCESS_NONE,     /* the step has no tensor */
    NF_ACCESS_VECTOR,   /* each vector is contiguous and aligned */
    NF_ACCESS_REPEATED, /* and they are all the same vector */
    NF_ACCESS_SCALAR,   /* each vector is one value, broadcast */
    NF_ACCESS_UNIFORM,  /* and they are all the same value */
    NF_ACCESS_STRIDED,  /* any other tensor: value by value */
    NF_ACCESS_SLOT,     /* no tensor, but the slot that the code numbers */
    NF_ACCESS_PACKETS,  /* single values that are adjacent, in aligned pieces of 16 bytes */
    /* As SCALAR, but a vector may run on into the next row and take its value too. */
    NF_ACCESS_STRADDLED = NF_ACCESS_PACKETS
};

/* On the GPU, reading x is a LOAD, and writing y is a step too. */
enum { NF_OP_WRITE = NF_OP_COUNT };

/* A step's *code* holds its operation and its tensor's access and type, and is never 0. */
enum { NF_CODE_BITS = 13 };
#define NF_CODE(op, access, type) (((op) + 1) << 7 | (access) << 4 | (type))
#define NF_CODE_OP(code) ((int)((code) >> 7 & 63) - 1)
#define NF_CODE_ACCESS(code) ((code) >> 4 & 7)
#define NF_CODE_TYPE(code) ((code)&15)
#define NF_WITH(op, access, type) NF_CODE(NF_OP_##op, NF_ACCESS_##access, NF_TYPE_##type)
#define NF_PLAIN(op) NF_WITH(op, NONE, ANY)

/* In a key (key.h) a code may have this bit too: its operand comes from memory and not from a
 * cache, so the kernel prefetches it. */
enum { NF_CODE_STREAMS = 1 << NF_CODE_BITS };

/* Or forward one of these. */
enum {
    NF_CODE_REPEATS =
        2 * NF_CODE_STREAMS, /* all vectors of its strided or straddled tile are alike */
    NF_CODE_STAGED = 4 * NF_CODE_STREAMS /* it is a store, and goes through the stage as y does */
};

/* In the type's place a step with a slot has the slot's index, and an inner statistic its kind. */
#define NF_CODE_NUMBER(code) ((int)NF_CODE_TYPE(code))
#define NF_HAS_TENSOR(code)                                                                        \
    (NF_CODE_ACCESS(code) != NF_ACCESS_NONE && NF_CODE_ACCESS(code) != NF_ACCESS_SLOT)
#define NF_IS_RARE(code) (NF_HAS_TENSOR(code) && NF_CODE_TYPE(code) > NF_TYPE_BF16)
#define NF_IS_GENERATED(code) (NF_HAS_TENSOR(code) && NF_CODE_TYPE(code) >= NF_TYPE_POSITION)

/* The most codes in a key, and X(i) for the index of each. */
enum { NF_KEY_CODES = 43 };
/* clang-format off */
#define NF_EACH_CODE(X) \
    X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15) X(16) X(17) \
    X(18) X(19) X(20) X(21) X(22) X(23) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31) X(32) X(33) \
    X(34) X(35) X(36) X(37) X(38) X(39) X(40) X(41) X(42)
/* clang-format on */

/* The common steps, as X(op, access, type). The interpreter has a handler for each, written out for
 * a whole tile; all other steps share a slower one, number 0. */
/* clang-format off */
#define NF_EACH_TYPE(X, op) X(op, VECTOR, F32) X(op, VECTOR, F16) X(op, VECTOR, BF16)
#define NF_HANDLERS(X) \
    NF_EACH_TYPE(X, LOAD) NF_EACH_TYPE(X, WRITE) NF_EACH_TYPE(X, STORE) \
    NF_EACH_TYPE(X, ADD) NF_EACH_TYPE(X, MUL) NF_EACH_TYPE(X, MUL_OFFSET) \
    X(ADD, REPEATED, ANY) X(SUB, REPEATED, ANY) X(MUL, REPEATED, ANY) X(DIV_STD, REPEATED, ANY) \
    X(ADD, UNIFORM, ANY) X(SUB, UNIFORM, ANY) X(MUL, UNIFORM, ANY) X(DIV_STD, UNIFORM, ANY) \
    X(ADD, SCALAR, ANY) X(MUL, SCALAR, ANY) \
    X(ADD, NONE, ANY) X(SUB, NONE, ANY) X(MUL, NONE, ANY) X(RELU, NONE, ANY) X(SILU, NONE, ANY) \
    X(GELU, NONE, ANY) X(GELU_TANH, NONE, ANY) X(ROUND_F16, NONE, ANY) X(ROUND_BF16, NONE, ANY)
/* clang-format on */

#define NF_HANDLER(op, access, type) NF_HANDLER_##op##_##access##_##type
#define NF_HANDLER_ENUMERATOR(op, access, type) NF_HANDLER(op, access, type),
enum { NF_HANDLER_OF_ANY_STEP, NF_HANDLERS(NF_HANDLER_ENUMERATOR) };

/* Where a kernel gets its statistics. */
enum nf_mode {
    NF_MODE_POINTWISE, /* there are none */
    NF_MODE_RESIDENT,  /* from the whole group, which one block holds */
    NF_MODE_CLUSTER,   /* from the whole group, which a cluster of blocks holds */
    NF_MODE_PARTIAL,   /* from one part of the group; it writes the part's record and stops */
    NF_MODE_GIVEN      /* from the records */
};

/* In a key's mode: its codes go on with the steps after a reduction. */
enum { NF_MODE_WITH_TAIL = 8 };

enum {
    NF_FLAG_APPLIES = 1,  /* the pass has a y of x's shape, written by this launch or a later one */
    NF_FLAG_SAVES = 2,    /* write each group's record */
    NF_FLAG_RUNNING = 4,  /* move the running statistics */
    NF_FLAG_REVERSE = 8,  /* take blocks last to first: the launch before left those in L2 */
    NF_FLAG_ACROSS = 16,  /* take the same part of every group in turn: they share big operands */
    NF_FLAG_CHUNKS = 32,  /* R1 is cut into chunks of `step` tiles; only the last is not full */
    NF_FLAG_TURNED = 64,  /* tiles of single values trade places, so that warps fill y's sectors */
    NF_FLAG_STAGED = 128, /* a block gathers its rows in shared memory, and writes y from there */
    NF_FLAG_DENSE = 256,  /* and y's rows lie end to end */
    NF_FLAG_PLANES = 512, /* in windows, adjacent threads lie along W and not along C */
    NF_FLAG_RUNS =
        1024, /* tiles are adjacent single values along R0; in rows the last has `full` */
    NF_FLAG_BRIEF = 2048, /* all blocks run at once, and the next launch may start beside them */
    NF_FLAG_INTERLEAVED = 4096, /* its teams are (device/memory.h) */
    NF_FLAG_COUNTS_TIES = 8192, /* of an extreme, for its gradient */
    /* R1 has rows of `row_length` values end to end. After each, a tensor jumps by its K0's stride.
     */
    NF_FLAG_JOINED = 16384
};

enum {
    NF_LAUNCH_STEPS = NF_SMALL ? 18 : 42, /* the pass's, with the load and the store */
    NF_LAUNCH_TENSORS =
        NF_SMALL ? 9 : 14, /* one for each step that has a tensor, in the steps' order */
    NF_BUFFER_RECORDS = NF_LAUNCH_TENSORS,
    NF_BUFFER_RUNNING, /* the mean, then the variance */
    NF_BUFFER_COUNT = NF_BUFFER_RUNNING + 2
};

/* How a team of threads combines a value from each. FIRST takes the first thread's. */
enum { NF_REDUCE_FIRST, NF_REDUCE_SUM, NF_REDUCE_MAX };

enum { NF_CHUNK_TILES = 256 }; /* where a group is measured in parts */

/* The largest block of a pass with slots, whose threads need more registers. */
enum { NF_THREADS_WITH_SLOTS = 512 };

enum { NF_PORTABLE_CLUSTER = 8 }; /* blocks; a whole GPU with clusters can run this many */

/* A sector is what a GPU's cache writes as one. Its values are counted in 16 bits. */
enum { NF_SECTOR_BYTES = 32, NF_SECTOR_VALUES = NF_SECTOR_BYTES / 2 };

/* Floats of shared memory that the rows kernels use for each thread and row it works on. */
enum { NF_SHARED_PER_ROW = 4 };

/* Divides numbers below 2^31 with a multiplication. */
typedef struct nf_divisor {
    nf_u32 value, magic, shift;
} nf_divisor;

/* All in bytes. Positions along R1 count vectors. On CUDA `offset` includes the pointer. */
typedef struct nf_launch_tensor {
    nf_i64 offset;
    nf_i64 stride[NF_AT_COUNT];
    nf_i64 delta; /* from one vector of a tile to the next */
} nf_launch_tensor;

typedef struct nf_launch_step {
    unsigned short code;
    unsigned char handler, tensor;
    float a, b; /* b has the bits of the step's pitch, if there is one */
} nf_launch_step;

/* The shape of the rows kernels, and of the merge, whose items are records. */
typedef struct nf_rows_shape {
    nf_divisor groups; /* it divides only with NF_FLAG_ACROSS */
    nf_divisor lanes;  /* threads of a group, idle ones included */
    nf_divisor inner;  /* positions along R1 at which tiles start */
    nf_u32 team;       /* threads that reduce together */
    nf_u32 items;      /* tiles in a group */
    /* A tile has `full` vectors, or one more if it starts before `rest`. With chunks, these
     * describe the last chunk. */
    nf_u32 full, rest;
    unsigned short own_tiles;    /* that a thread takes of a split group */
    unsigned short groups_ahead; /* how far it prefetches; in long rows, along K2 */
} nf_rows_shape;

/* A block is `lanes` threads wide, and as high as the launch's `step`. The launch's `k2` is the
 * vectors in a row. Strips cut up a row, or if that is narrow, the rows at all positions along K0
 * and K1, laid end to end. */
typedef struct nf_columns_shape {
    nf_divisor lanes;
    nf_divisor strips;
    nf_u32 all_vectors, all_groups; /* that the strips have together */
    nf_u32 groups;                  /* the size of K2 */
    nf_u32 strip_groups;            /* how many of them a strip has */
    nf_u32 group_width;             /* the size of R1 */
    nf_u32 rows, block_rows;        /* the size of R0, and how much of it a block takes */
    nf_u32 blocks_ahead;            /* how far it prefetches */
} nf_columns_shape;

/* To the windows kernel the five axes are (N, D, H, W, C). Its tiles step along N or C. */
typedef struct nf_windows_shape {
    nf_divisor width, channels; /* positions along W and C */
    nf_u32 threads;
    nf_u32 full, rest; /* as in rows */
} nf_windows_shape;

/* A windows launch has its pooling in its statistic, and so in its key. */
enum { NF_TRANSPOSED = 8 };
#define NF_POOL_STATISTIC(pooling, is_transposed)                                                  \
    (NF_STAT_POOL + (pooling) + (is_transposed)*NF_TRANSPOSED)

/* The most single values in a tile of windows, whose threads also hold results and winners. */
enum { NF_POOLED_SINGLES = 16 };

/* What a pass reads or writes once for each group. */
typedef struct nf_group_tensors {
    nf_i64 records_offset, records_stride[3];
    nf_i64 running_offset[2], running_stride[2];
} nf_group_tensors;

typedef struct nf_launch {
    nf_u32 mode, statistic, flags;
    unsigned char steps_before, step_count, inner_count;
    unsigned char running_types;                /* the mean's, plus four times the variance's */
    unsigned char ends[NF_PASS_MAX_STATISTICS]; /* of the steps before each statistic */
    float length;                               /* values in a group */
    float eps, momentum;

    nf_divisor k1, k2; /* positions along K1 and K2 */
    nf_divisor parts;  /* blocks that share a group */
    /* A tile's vectors lie `step` apart, along the axis whose bit is in `step_axes`. */
    nf_u32 step_axes, step;
    union {
        nf_rows_shape rows;
        nf_columns_shape columns;
        nf_windows_shape windows;
    } shape;

    union {
        nf_group_tensors groups;
        nf_windows windows[NF_POOLED_AXES];
        nf_divisor row_length;
    } of;
    nf_launch_tensor tensors[NF_LAUNCH_TENSORS];
    nf_launch_step steps[NF_LAUNCH_STEPS];
} nf_launch;

#endif
