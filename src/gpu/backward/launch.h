/* The arguments of the backward kernels. Host code, CUDA and OpenCL C all include it.
 *
 * A thread stays at one position on four of the pass's axes and *walks* along the fifth, a tile at
 * each trip. What is summed along the walk stays in its registers. When the walk ends, the block
 * folds those sums and writes them to scratch, and a merge adds up the blocks'.
 */
#ifndef NF_GPU_BACKWARD_LAUNCH_H
#define NF_GPU_BACKWARD_LAUNCH_H

#ifndef __OPENCL_VERSION__
#include "gpu/launch.h"
#endif

/* Half of a forward tile in 16 bits: a thread also holds the gradient, operands and their sums. */
#define NF_BACK_VECTORS(vector) (16 / (vector))
#define NF_TILE_VALUES(traits) ((traits)&NF_TRAIT_HALF_TILES ? 8 : 16)

/* The largest blocks, and the threads that share a multiprocessor: 128 registers for each. */
enum { NF_ROWS_THREADS = 512, NF_WALK_THREADS = 256, NF_BACK_OCCUPANCY = 512 };

/* What a launch does. The first two are constants of every kernel. */
enum nf_work {
    NF_WORK_ACROSS = 1,      /* a tile lies in one group, and the walk goes from group to group */
    NF_WORK_COLUMNS = 2,     /* each value of a vector has its own group */
    NF_WORK_SUMS = 4,        /* it adds up S0 and S1 */
    NF_WORK_PASSES = 8,      /* it takes the gradient through the statistic and the steps before */
    NF_WORK_MEASURES = 16,   /* it computes the statistic, and reads no records */
    NF_WORK_CONSTANT = 32,   /* the records are; in a reduction, g is within each group */
    NF_WORK_GIVEN_SUMS = 64, /* S0 and S1 are of as many values as the record counts */
    NF_WORK_REVERSE = 128    /* it goes from the end, which the launch before left in L2 */
};

/* The work that the two interpreters are compiled for, and that which a key leaves to its launch.
 */
enum {
    NF_MODE_ROWS = NF_WORK_ACROSS,
    NF_MODE_WALK = NF_WORK_COLUMNS,
    NF_WORK_OF_LAUNCH = NF_WORK_GIVEN_SUMS | NF_WORK_REVERSE
};

/* An interpreter keeps its tiles on the stack, which a GPU reserves for every thread that it can
 * run. So each comes twice: with room for this much, and with NF_MODE_LONG for any pass. */
enum { NF_SHORT_INPUTS = 10, NF_SHORT_GRADIENTS = 4, NF_SHORT_SLOTS = 3, NF_SHORT_STATISTICS = 2 };
enum { NF_MODE_LONG = NF_WORK_REVERSE };

/* A launch's tensors. A walk that adds up S0 and S1 has no dx, and leaves them in two tensors. */
enum {
    NF_BACK_X,
    NF_BACK_DY,
    NF_BACK_DX,
    NF_BACK_RECORDS,
    NF_BACK_SUMS,
    NF_BACK_OPERANDS, /* and their gradients */
    NF_BACK_TENSORS = NF_BACK_OPERANDS + (NF_SMALL ? 8 : 24),
    NF_BACK_S0 = NF_BACK_SUMS,
    NF_BACK_S1 = NF_BACK_DX
};

/* A tensor's *format* is its access and type, as in a step's code, and these; 0 if it is absent.
 * Where a gradient's access is SCALAR, it takes the sum of each vector. */
enum {
    NF_FORMAT_ACCUMULATES = 128,
    NF_FORMAT_KEPT = 256, /* partial sums, which stay in registers until the walk ends */
    /* The block folds those along R1, and not along the walk. Without NF_FORMAT_KEPT, each of a
     * team's squads sums its tiles at once, and the squads' sums lie side by side. */
    NF_FORMAT_ALONG_RUN = 512,
    /* R1 has rows of `width` values end to end. After each, the tensor jumps by its K2's stride. */
    NF_FORMAT_JUMPS = 1024,
    /* It is broadcast, so many threads read it. Past L1 they would queue for the same lines. */
    NF_FORMAT_SHARED = 2048,
    NF_FORMAT_CACHED = 4096 /* and so small that even their prefetches would */
};
#define NF_FORMAT(access, type) ((access) << 4 | (type))

enum { NF_BACK_FORMATS = (NF_BACK_TENSORS + 3) / 4 * 4 }; /* so that no padding follows them */

enum { NF_BACK_STEPS = NF_SMALL ? 8 : 40 };

/* The numbers of the sums that may be kept. The gradients' follow in their order. */
enum { NF_KEPT_S0, NF_KEPT_S1, NF_KEPT_GRADIENTS };

enum { NF_OP_STRICT_CLAMP = NF_OP_WRITE + 1 }; /* passes no gradient at its limits */

/* A backward key's codes are those of x, dy and dx, and then one for each step. A step's access
 * says how the kernel gets its operand:
 *
 * - NONE: it has none, or no result depends on it. With NF_CODE_STREAMS, it is the same as the
 *   latest that streams.
 * - REPEATED, UNIFORM: it is *held*, read once for the whole walk, in any floating dtype or the
 *   rare one named.
 * - SLOT: it is the slot that the code numbers.
 * - Any other: on each trip; with NF_CODE_STREAMS, which a rare one needs, at its start.
 *
 * The code also has the format of the operand's gradient. */
enum { NF_BACK_FIRST_STEP = NF_BACK_DX + 1 };
enum {
    NF_CODE_SHARED = 2 * NF_CODE_STREAMS,    /* its tensor is, and lies in the ring */
    NF_CODE_EVEN = 4 * NF_CODE_STREAMS,      /* it has one value for the whole tile */
    NF_CODE_IDLE_STATISTIC = NF_CODE_STREAMS /* in x's: nothing needs the main one's result */
};
#define NF_WITH_GRADIENT(format) ((format) << 16)
#define NF_CODE_GRADIENT(code) ((code) >> 16)

/* The bytes that a tile of the key's tensor number `index` takes in a ring, or 0 if it can't be
 * there. Those that fit are taken in this order, and a record may follow. */
#define NF_BYTES_IN_RING(index, code, traits)                                                      \
    (NF_CODE_ACCESS(code) != NF_ACCESS_VECTOR || NF_IS_RARE(code) ||                               \
             ((index) > NF_BACK_DY && !((code)&NF_CODE_STREAMS))                                   \
         ? 0                                                                                       \
         : NF_TILE_VALUES(traits) * (NF_CODE_TYPE(code) == NF_TYPE_F32 ? 4 : 2))
#define NF_RECORD_BYTES_IN_RING(mode, traits)                                                      \
    (((mode) & (NF_WORK_ACROSS | NF_WORK_MEASURES)) == NF_WORK_ACROSS &&                           \
             ((traits)&NF_TRAIT_ALIGNED_RECORDS)                                                   \
         ? 16                                                                                      \
         : 0)

/* A warp's stage holds its tiles of single values, wherever in a sector they start. */
enum { NF_STAGE_BYTES = 32 * NF_BACK_VECTORS(1) * 4 + NF_SECTOR_BYTES };

/* A block's rings or stages start after the teams' bins, or in a rotation after its tiles. */
enum { NF_RING_PLACES = 2 };
#define NF_RINGS_START(threads, rotates) ((rotates) ? 64 * (threads) + 1024 : 1024)

enum {
    NF_STEP_COMPUTES = 1, /* something later needs its result */
    NF_STEP_KEEPS = 2,    /* its derivative needs its input */
    NF_STEP_STREAMS = 4,  /* its operand changes along the walk */
    NF_STEP_SLOT = 8      /* its `operand` is the index of a slot */
};

typedef struct nf_back_step {
    unsigned char op, flags;
    unsigned char operand,
        gradient; /* tensors; 0 for none. An inner statistic has its kind as operand */
    float a, b;
} nf_back_step;

/* In bytes, as in nf_launch_tensor. */
typedef struct nf_back_tensor {
    nf_i64 offset;
    nf_i64 stride[NF_AT_COUNT];
} nf_back_tensor;

typedef struct nf_back_launch {
    unsigned char work, statistic, steps_before, step_count;
    unsigned char walk_axis, tile_axis;
    unsigned short kept;                        /* a bit for each sum that is kept */
    unsigned char ends[NF_PASS_MAX_STATISTICS]; /* of the steps before each statistic */
    float length, eps;

    /* A block is [layers][height][lanes] threads. Those above each other share a position, and
     * take turns along the walk. Its `span` positions are one of `strips` in all `positions`. */
    nf_divisor lanes, height, strips;
    nf_u32 span, positions;

    /* Positions run over [K0][K1][K2][team]. The first `items` of a team lie at [R0][inner]. */
    nf_divisor k1, k2, team, inner;
    nf_u32 items;
    nf_u32 reducers;  /* a block's share of a team that holds a whole group; else 1 */
    nf_divisor width; /* of the rows or groups that lie end to end along R1, if any do */

    /* A thread starts at its seat on the walk's axis, and stops at every `seats`-th place from
     * there: `full` times, and once more if its seat is below `rest`. */
    nf_u32 seats, full, rest;
    /* The same for the vectors of a tile that lies across the walk. */
    nf_u32 tile_step, tile_full, tile_rest;

    unsigned char inner_count, first_gradient; /* the latter is a tensor */
    unsigned char depth;                       /* the most vectors in a tile */
    unsigned char spacing;                     /* of interleaved teams (device/memory.h); else 0 */
    nf_back_tensor tensors[NF_BACK_TENSORS];
    nf_back_step steps[NF_BACK_STEPS];
    unsigned short formats[NF_BACK_FORMATS]; /* by tensor */
} nf_back_launch;

/* The merge ------------------------------------------------------------------------------------ */

enum {
    NF_MERGE_JOBS = NF_KEPT_GRADIENTS + (NF_SMALL ? 4 : 12),
    NF_MERGE_AXES = 4, /* a sum leaves no more */
    NF_TERMS_AT_ONCE = 8
};

/* Sums floats that lie in scratch, buffer 0, as [terms / run][outputs][run]. Job i writes buffer
 * i + 1. Its blocks are [height][lanes] threads, with a lane for each output. */
typedef struct nf_merge_job {
    nf_i64 from, to, stride[NF_MERGE_AXES];
    nf_divisor size[NF_MERGE_AXES - 1]; /* of the outputs' axes but the first */
    nf_divisor run;
    nf_u32 outputs, terms;
    nf_u32 first_block, lanes_log2, format;
    nf_u32 padding; /* Mesa 22 leaves a struct's implicit padding out of its size */
} nf_merge_job;

typedef struct nf_merge_launch {
    nf_u32 job_count, padding;
    nf_merge_job jobs[NF_MERGE_JOBS];
} nf_merge_launch;

#endif
