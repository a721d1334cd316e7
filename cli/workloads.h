/* The benchmark's rows, as data: the command runs them and bench/ rebuilds them in PyTorch. */
#ifndef NF_CLI_WORKLOADS_H
#define NF_CLI_WORKLOADS_H

#include "names.h"

#include "reference/reference.h"

enum { MAX_CHAIN = 9, SHAPE_TEXT_BYTES = 64 };

#define HW (REF_AXIS(2) | REF_AXIS(3))
#define NHW (REF_AXIS(0) | HW)
#define CHW (REF_AXIS(1) | HW)
#define ROW REF_AXIS(1)
#define MATRIX (REF_AXIS(0) | ROW)

typedef enum layout {
    LAYOUT_ROW_MAJOR,
    LAYOUT_CHANNELS_LAST,
    LAYOUT_QKV_SLICE /* x is the first third of each entry of axis 0 */
} layout;

enum { TABLE_GPU = 1, TABLE_CPU = 2 };

typedef struct workload {
    const char *name, *title;
    unsigned tables; /* the default tables that hold it */
    nf_dtype dtype;
    layout layout;
    int rank;
    int64_t shape[NF_MAX_RANK];
    /* REF_END ends a shorter chain. A step's `axes` are those of its statistic (GroupNorm's leave
     * out the channels) or, in a pointwise step, those along which its operands vary; with
     * none, the operand is the scalar `a`. A product may only be the first step, and a convolution
     * has the default options. */
    ref_step steps[MAX_CHAIN];
    /* Times nf_backward of all gradients. The chain has one norm, and keeps x's shape. */
    bool backward;
    /* Unless NULL, the user's chain stands for `steps`, without any of their limits. */
    const struct own_chain *own;
} workload;

extern const workload workloads[];
extern const int workload_count;

const workload *workload_find(const char *name);                        /* NULL if there is none */
nf_status workload_parse(const char *text, const workload **row);       /* as people type it */
void describe_shape(const workload *row, char *words, size_t capacity); /* "16 x 4096" */

static inline bool has_product(const workload *row)
{
    return REF_IS_PRODUCT(row->steps[0].op);
}

/* Whether a mean over H and W makes the row's convolution redundant. */
static inline bool is_pooled(const workload *row)
{
    return row->steps[0].op == REF_CONV_TRANSPOSE2D && row->steps[1].op == REF_MEAN;
}

#endif
