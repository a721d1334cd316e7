/* The backward kernels, which are compiled once per instruction set. */
#ifndef NF_CPU_BACKWARD_KERNELS_H
#define NF_CPU_BACKWARD_KERNELS_H

#include "backend_cpu/kernels.h"
#include "core/backward_pass.h"

enum {
    NF_CPU_TAPE_LENGTH = 128,                 /* the longest block of any instruction set */
    NF_CPU_MAX_STEPS = NF_PASS_MAX_STEPS + 1, /* with a main rotation */
    NF_CPU_MAX_SUMS = NF_PASS_MAX_OPERANDS + 2,
    /* A step takes up to two instructions on the way out and six on the way back. */
    NF_CPU_MAX_ORDERS = 8 * NF_CPU_MAX_STEPS + 16 * NF_PASS_MAX_STATISTICS
};

/* Where an instruction finds a tile's values. */
typedef struct nf_cpu_port {
    char *data;
    int64_t advance; /* bytes from value to value; 0 in a tape, which holds only one block */
    int kind;        /* an nf_dtype, NF_CPU_SCALAR for one float, or NF_CPU_SPREAD */
    bool is_fresh;   /* terms that are summed into it are its first, so they are just stored */
    int total;       /* a scalar that is summed into: its place in the program's `totals` */
    bool streams;    /* stores may bypass the cache, where `data` starts a line */
} nf_cpu_port;

/* Instructions work on r, a block of values in registers: first the value on its way out, and then
 * the gradient on its way back. Those of core/ops.h and kernels.h keep their meaning, and KEEP
 * writes a tape. Only STORE and those of nf_cpu_takes_halves take a `t` of 16-bit elements, and `v`
 * is always an f32 array. */
enum {
    NF_CPU_OP_SUM = NF_CPU_OP_STREAM + 1, /* t += r */
    NF_CPU_OP_SUM_PRODUCT,                /* t += r * v */
    NF_CPU_OP_SUB_PRODUCT,                /* r -= t * v */
    NF_CPU_OP_SIGN,
    /* Added to an operation whose input was v, these make r its input's or operand's gradient. */
    NF_CPU_OP_BACK,
    NF_CPU_OP_BACK_TO_OPERAND = NF_CPU_OP_BACK + NF_OP_COUNT,
    NF_CPU_OP_END = NF_CPU_OP_BACK_TO_OPERAND + NF_OP_COUNT
};

/* What programs have of the binary operations. */

static inline bool nf_cpu_widens(enum nf_op op)
{
    return op == NF_OP_LOAD || op == NF_OP_ADD || op == NF_OP_MUL || op == NF_OP_SUB ||
           op == NF_OP_MUL_OFFSET;
}

/* The way back through such a step is the same step, with 0 to fill with. */
static inline bool nf_cpu_fills(enum nf_op op)
{
    return op == NF_OP_FILL_WHERE || op == NF_OP_FILL_UNLESS || op == NF_OP_FILL_NEGATIVE;
}

/* Whether the operand may have 16-bit elements. A ReLU's result often serves as its mask. */
static inline bool nf_cpu_takes_halves(enum nf_op op)
{
    return nf_cpu_widens(op) || op == NF_OP_FILL_UNLESS;
}

/* Such a step is its own derivative. */
static inline bool nf_cpu_scales(enum nf_op op)
{
    return op == NF_OP_MUL || op == NF_OP_MUL_OFFSET || op == NF_OP_DIV || op == NF_OP_DIV_STD ||
           op == NF_OP_DROP;
}

static inline bool nf_cpu_has_derivative(enum nf_op op)
{
    return !nf_cpu_widens(op) && !nf_cpu_fills(op) && !nf_cpu_scales(op);
}

static inline bool nf_cpu_has_operand_derivative(enum nf_op op)
{
    return !nf_cpu_widens(op) && !nf_cpu_fills(op);
}

#define NF_CPU_CODE(op, kind) ((int)(op)*NF_CPU_KINDS + (int)(kind))

typedef struct nf_cpu_order {
    int op;
    int code; /* NF_CPU_CODE of the operation and the kind of `t`, if there is one */
    float a, b;
    const nf_cpu_port *t, *v; /* NORMALIZE has three ports from `t` on */
} nf_cpu_order;

/* The commonest programs once more, in the terms of their compiled loops: a norm by moments or RMS,
 * its weight and bias, a residual, and ReLU, SiLU, a mask or no activation. Ports that a program
 * lacks are NULL. */
typedef struct nf_cpu_layer {
    bool sums, crosses;         /* the loops to run, if any */
    bool has_g;                 /* `dy` is the gradient of n, in f32 */
    int activation;             /* or NF_OP_COUNT, which alone allows the next two */
    bool rounds;                /* n is rounded to x's dtype before the weight */
    const float *weight_offset; /* added to the weight, unless NULL */
    const nf_cpu_port *x, *dy, *dx, *held_g;
    const nf_cpu_port *shift, *scale, *offset, *f0, *f1, *s0,
        *s1;                                              /* of one kind, or spread with f32 sums */
    const nf_cpu_port *weight, *bias, *d_weight, *d_bias; /* likewise */
    const nf_cpu_port *residual, *d_residual;             /* like x */
    const nf_cpu_port *dx_addend; /* likewise: the gradient of an x that is returned too */
    const nf_cpu_port *mask; /* like x, or f32; it stands for ReLU's input, and 0 passes nothing */
    bool scalar_weights;     /* only with scalar tables */
} nf_cpu_layer;

/* Asks for the lines `ahead` bytes beyond a port's. */
typedef struct nf_cpu_lookout {
    const nf_cpu_port *port;
    int64_t ahead;
    bool is_output;
} nf_cpu_lookout;

typedef struct nf_cpu_backward_program {
    int length, total_count, lookout_count;
    nf_cpu_order orders[NF_CPU_MAX_ORDERS]; /* each part ends with END */
    const nf_cpu_port *totals[NF_CPU_MAX_SUMS];
    nf_cpu_lookout lookouts[2 * NF_PASS_MAX_OPERANDS + 3];
    nf_cpu_layer layer;
} nf_cpu_backward_program;

struct nf_cpu_backward_kernels {
    /* Runs the part of a program that starts at order `first` on a tile. The order of additions
     * depends on `count` alone. */
    void (*execute)(const nf_cpu_backward_program *program, int first, int count);

    /* Adds a tile of terms to the dense sums that the walk visits, and may zero the terms. */
    void (*fold)(const nf_cpu_walk *sums, float *terms, bool zeroes);

    /* Adds `parts` arrays of `count` floats, `pitch` floats apart, to `totals` in order. */
    void (*add_up)(double *totals, const float *first, int64_t parts, int64_t pitch, int64_t count);
};

#endif
