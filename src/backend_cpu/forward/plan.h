/* How a pass is cut up. What decides the order of additions (method family, piece length, fold)
 * follows from the shape of one sample alone. The rest may depend on the batch and the threads. */
#ifndef NF_BACKEND_CPU_FORWARD_PLAN_H
#define NF_BACKEND_CPU_FORWARD_PLAN_H

#include "backend_cpu/slabs.h"
#include "core/runtime/message.h"

/* Floats that a thread can hold between a statistic and its use: one full panel of columns. */
enum { NF_CPU_HELD_VALUES = NF_CPU_COLUMN_LENGTH * NF_CPU_PANEL_GROUPS };

/* Up to a large L2, prefetching costs more than it saves. */
enum { NF_CPU_CORE_CACHE_BYTES = 2 << 20 };

/* A smaller pass is in L1, and has no time to look for transposed tensors. */
enum { NF_CPU_FEWEST_IN_SLABS = 6144 };

enum { NF_CPU_WIDEST_VECTOR = 16 }; /* floats, in any instruction set */

/* A row of this many columns pays for a call of its own, which adds it to their sums. */
enum { NF_CPU_WIDE_ROW = 256 };

/* Running sums add this many rows in sequence, and then the sums of such runs. */
enum { NF_CPU_RUNNING_ROWS = 32 };

enum nf_cpu_method {
    NF_CPU_POINTWISE,
    NF_CPU_BANDS,        /* short rows, a few at a time, held in cache with their steps applied */
    NF_CPU_RESIDENT,     /* a thread takes whole units, and reads each again while it is in cache */
    NF_CPU_SPLIT,        /* threads share the pieces of units, and summaries meet in scratch */
    NF_CPU_RUNNING_SUMS, /* a thread takes strips of short columns, and adds up their rows */
    NF_CPU_MERGE,
    NF_CPU_WINDOWS /* a pooling: see windows/plan.h */
};

typedef struct nf_cpu_plan {
    enum nf_cpu_method method;
    enum nf_geometry geometry; /* the order of the loops, which need not be the pass's */
    int threads;
    int64_t values;  /* that its work amounts to */
    bool rotates;    /* some of its steps are rotations: see rotation.h */
    bool turns_back; /* it is a lone rotation's backward pass, with dy as its x and dx as its y */
    bool across;     /* split rows share an operand, so each piece is taken of every row in turn */
    bool prefetches; /* the pass is too large for the caches of its cores */
    bool streams;    /* and for the shared cache too */

    int64_t band;      /* BANDS: groups at a time */
    bool side_by_side; /* and their rows are swept where they lie, across a transposed x */
    /* Masks of slots, which otherwise hold a span: these hold a band, from one statistic past the
     * next, and these one value for each group. The latter are kept by the *uniform* steps, the
     * first few after a reduction that spreads. */
    uint8_t held_slots, uniform_slots, uniform_steps;

    /* A *unit* is one long row, or a strip of neighbouring groups in columns. It is cut along its
     * length, the row's or R0, into *pieces*, the last of which takes the remainder. */
    int64_t units, strip, strips; /* groups in a unit, and units along K2 */
    int64_t length, piece_length, pieces;
    int64_t fold; /* narrow columns: rows that are laid side by side to fill the vectors */

    /* Those of long rows are some of the rows by a piece, whose longest is their extent along R1.
     */
    nf_cpu_slabs slabs;
    bool is_in_slab; /* this is the plan of one slab, on one thread */

    size_t scratch_bytes;
} nf_cpu_plan;

/* Steps along a unit's length. */
typedef struct nf_cpu_range {
    int64_t begin, end;
} nf_cpu_range;

static inline nf_cpu_range nf_cpu_piece_at(const nf_cpu_plan *plan, int64_t piece)
{
    const int64_t begin = piece * plan->piece_length;
    return (nf_cpu_range){begin,
                          piece + 1 == plan->pieces ? plan->length : begin + plan->piece_length};
}

static inline void nf_cpu_count_units(const nf_pass *pass, nf_cpu_plan *plan)
{
    plan->strips = divide_up(pass->size[NF_K2], plan->strip);
    plan->units = pass->size[NF_K0] * pass->size[NF_K1] * plan->strips;
}

static inline nf_cpu_team nf_cpu_team_of(const nf_cpu_plan *plan)
{
    return (nf_cpu_team){plan->threads, plan->values};
}

void nf_cpu_plan_pass(const nf_pass *pass, int threads, int64_t cache_bytes, nf_cpu_plan *plan);
void nf_cpu_place_slots(const nf_pass *pass, nf_cpu_plan *plan);
void nf_cpu_describe_plan(const nf_pass *pass, const nf_cpu_plan *plan, nf_text *text);

/* Whether the statistic can be added up row by row, with no values held. A mean that overflows goes
 * over its rows again, so nothing may have been stored over them. */
bool nf_cpu_may_add_rows(const nf_pass *pass);

/* The plan's scratch_bytes, without planning a pass whose method can't need any. */
size_t nf_cpu_pass_scratch(const nf_pass *pass, int threads, int64_t cache_bytes);

/* How many of `threads` a job of this many values keeps busy for longer than they take to start. */
int nf_cpu_useful_threads(int threads, int64_t values);

static inline nf_cpu_team nf_cpu_useful_team(int threads, int64_t values)
{
    return (nf_cpu_team){nf_cpu_useful_threads(threads, values), values};
}

#endif
