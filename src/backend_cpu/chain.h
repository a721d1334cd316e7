/* A chain binds a program to views. It numbers the values of a box in the order they are visited,
 * and runs any range of them in *spans*, over which every operand is a dense array or a scalar. */
#ifndef NF_CPU_CHAIN_H
#define NF_CPU_CHAIN_H

#include "backend_cpu/kernels.h"

enum {
    /* The longest span while an operand goes through a stage: several stages must fit in L1. */
    NF_CPU_STAGED_SPAN = 1024,
    NF_CPU_WHOLE_BLOCKS = 128,               /* values that leave no tail in any instruction set */
    NF_CPU_MAX_PERIOD = NF_CPU_PANEL_GROUPS, /* of a pattern that is staged once and reused */
    NF_CPU_MAX_UNIFORM_TAKERS = 4, /* steps that take a slot with one value for each group */
    /* Those, the operands, x, y and three coefficients for each statistic. */
    NF_CPU_MAX_STAGES =
        NF_CPU_MAX_UNIFORM_TAKERS + NF_PASS_MAX_OPERANDS + 2 + 3 * NF_PASS_MAX_STATISTICS,
    /* Each instruction may have one, and each tensor may be prefetched. */
    NF_CPU_MAX_CURSORS = NF_PASS_MAX_STEPS + 3 * NF_PASS_MAX_STATISTICS + NF_PASS_MAX_OPERANDS + 5,
    NF_CPU_MAX_BREAKS = NF_PASS_MAX_OPERANDS + NF_PASS_MAX_STATISTICS
};

/* A part of a pass, visited in the order of its geometry. */
typedef struct nf_cpu_box {
    enum nf_geometry geometry;
    int64_t start[NF_PASS_AXES], size[NF_PASS_AXES];
} nf_cpu_box;

/* Columns whose rows span K1 as well as K2: [K0][R0][K1][K2]. Only running sums go that way. */
#define NF_CPU_JOINED_COLUMNS ((enum nf_geometry)(NF_GEOMETRY_WINDOWS + 1))

/* That order, by geometry. In windows the channels are innermost; planes are visited as rows. */
extern const enum nf_pass_axis nf_cpu_innermost_first[][NF_PASS_AXES];

/* The axes along which a box has more than one value, in that order. */
typedef struct nf_cpu_axes {
    int count;
    enum nf_pass_axis axis[NF_PASS_AXES];
} nf_cpu_axes;

/* Starts a walk at the box's first value, with every axis merged that can be. */
void nf_cpu_walk_open(nf_cpu_walk *walk, const nf_view *view, const nf_cpu_box *box);

/* Reads one element in memory whose dtype is not floating. */
float nf_cpu_read_code(const nf_cpu_kernels *kernels, char *element, nf_dtype dtype);

/* Reads one element in memory, of any dtype. */
static inline float nf_cpu_read_scalar(const nf_cpu_kernels *kernels, char *element, nf_dtype dtype)
{
    return nf_is_floating(dtype) ? read_element(element, dtype)
                                 : nf_cpu_read_code(kernels, element, dtype);
}

/* A step's tensor as a walk takes it: random bits come with their seed as their `data`. */
static inline const nf_view *nf_cpu_operand(const nf_pass *pass, const nf_pass_step *step,
                                            nf_view *seeded)
{
    const nf_view *view = &pass->operands[step->operand];
    if (view->dtype != NF_RANDOM)
        return view;
    const nf_view *seed = &pass->operands[step[-1].operand];
    *seeded = *view;
    seeded->data = (char *)seed->data + seed->offset;
    return seeded;
}

/* How a view gets to or from its instruction. */
enum nf_cpu_access {
    NF_CPU_DIRECT,    /* long dense runs, used where they lie */
    NF_CPU_BROADCAST, /* long runs of one value, which becomes the instruction's scalar */
    NF_CPU_PERIODIC,  /* a short pattern that repeats: a run is all its repetitions */
    NF_CPU_BY_VECTOR, /* short runs of one value that fill whole vectors: NF_CPU_SPREAD */
    NF_CPU_GATHERED,  /* anything else that is read, copied to a stage for each span */
    NF_CPU_SCATTERED  /* anything else that is written */
};

typedef struct nf_cpu_cursor {
    enum nf_cpu_access access;
    bool local; /* a workspace array, which starts afresh at each nf_cpu_chain_run */
    nf_cpu_instruction *instruction;
    float *stage;
    nf_cpu_walk walk;

    int64_t taken;       /* BY_VECTOR: floats of the stage that earlier spans have used */
    nf_cpu_walk pattern; /* PERIODIC: one period, from the walk's offset */
    int64_t period, staged_offset;
    const nf_pass_step *map; /* PERIODIC, BROADCAST: a step to apply to the operand, or NULL */
} nf_cpu_cursor;

/* A *series* is equal spans between which every operand moves by a fixed step, as it does from
 * row to row. Operands that stay where they are, as weights do, are not listed. */
typedef struct nf_cpu_series {
    int array_count, scalar_count;
    struct nf_cpu_mover {
        nf_cpu_instruction *instruction;
        int64_t step; /* bytes */
        nf_dtype dtype;
        const nf_pass_step *map;
    } movers[NF_CPU_MAX_CURSORS]; /* arrays at the front, and scalars at the back */
} nf_cpu_series;

/* A step that reads other places than the value's own, as a rotation or a lookup does, *breaks* the
 * program in two. The first part leaves a span in memory, and the second takes it up. */
typedef struct nf_cpu_break {
    const nf_pass *pass;
    const nf_pass_step *step;
    nf_cpu_executor *execute; /* of the program before it */
} nf_cpu_break;

typedef struct nf_cpu_chain {
    const nf_cpu_kernels *kernels;
    nf_cpu_box box;
    nf_cpu_axes axes;
    int64_t position; /* where the cursors stand */
    int cursor_count, stage_count, stream_count, break_count;
    int64_t longest_span;
    int64_t grain;        /* each run and span is a multiple of this: 1, or with rotations a row */
    bool spreads;         /* a cursor goes by vectors, so spans are cut only between those */
    bool may_repeat;      /* some values of a span; found at the first run */
    bool moves;           /* something is gathered or scattered, or there is a break */
    bool prefers_scalars; /* it would gather so many broadcast operands that a tail costs less */
    /* If all views are used where they lie and the whole box is one series, the length of its
     * spans, or 1 if each view is a single run. Otherwise 0. */
    int64_t row;
    nf_cpu_cursor *streams[NF_PASS_MAX_OPERANDS + 1];
    nf_cpu_executor *execute; /* chosen at the first run */
    nf_cpu_program *program;  /* the last */
    nf_cpu_series rows;       /* found at the first run, if `row` is over 1 */
    nf_cpu_cursor cursors[NF_CPU_MAX_CURSORS];
    nf_cpu_break breaks[NF_CPU_MAX_BREAKS];
    nf_cpu_program programs[NF_CPU_MAX_BREAKS + 1];
    _Alignas(NF_CPU_LINE) float stages[NF_CPU_MAX_STAGES]
                                      [NF_CPU_STAGED_SPAN + NF_CPU_MAX_PERIOD + 5 * NF_CPU_SLACK];
    _Alignas(NF_CPU_LINE) float slots[NF_PASS_MAX_SLOTS][NF_CPU_STAGED_SPAN + NF_CPU_SLACK];
    _Alignas(NF_CPU_LINE) float carried[NF_CPU_STAGED_SPAN + NF_CPU_SLACK]; /* over a break */
} nf_cpu_chain;

/* Building: open, set the grain if it is not 1, then add a LOAD and whatever follows it. */
void nf_cpu_chain_open(nf_cpu_chain *chain, const nf_cpu_kernels *kernels, const nf_cpu_box *box);

/* Adds an instruction. `view` is NULL where there is no operand, or it is the scalar b. A STREAM
 * that the view does not suit becomes a STORE. */
void nf_cpu_chain_add(nf_cpu_chain *chain, int op, const nf_view *view, float a, float b);

/* Adds an instruction whose operand is a unary step's result on the view, if the view is a short
 * pattern or has long runs of one value: that step then runs once, on the stage or for each run.
 * Otherwise adds nothing, and says so. A binary step stands for its result on 1 and the view. */
bool nf_cpu_chain_add_mapped(nf_cpu_chain *chain, int op, const nf_view *view,
                             const nf_pass_step *map);

/* Runs such a step on a stage, in place. */
void nf_cpu_map_stage(const nf_cpu_kernels *kernels, const nf_pass_step *map, float *stage,
                      int64_t count);

/* Adds an instruction on a workspace array, with an element for each group or for each value. */
enum nf_cpu_array { NF_CPU_PER_GROUP, NF_CPU_PER_VALUE };
nf_cpu_instruction *nf_cpu_chain_add_array(nf_cpu_chain *chain, int op, float *array,
                                           enum nf_cpu_array kind);

/* Adds a step that keeps the value in a slot, or takes one. A slot holds a span. */
void nf_cpu_chain_add_slot(nf_cpu_chain *chain, const nf_pass_step *step);

void nf_cpu_chain_add_break(nf_cpu_chain *chain, const nf_pass *pass, const nf_pass_step *step);

/* Adds a prefetch of the view `ahead` bytes on, if it has long dense runs. */
void nf_cpu_chain_add_prefetch(nf_cpu_chain *chain, const nf_view *view, int64_t ahead);

void nf_cpu_chain_run(nf_cpu_chain *chain, int64_t position, int64_t count);

#endif
