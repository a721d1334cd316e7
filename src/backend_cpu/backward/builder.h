/* What the files that build a backward program share. */
#ifndef NF_CPU_BACKWARD_BUILDER_H
#define NF_CPU_BACKWARD_BUILDER_H

#include "backend_cpu/backward/job.h"

/* After those of the steps' inputs. */
enum {
    TAPES_OF_N = NF_CPU_MAX_STEPS,
    TAPES_OF_TERMS = TAPES_OF_N + NF_PASS_MAX_STATISTICS,
    TAPES_OF_SLOTS = TAPES_OF_TERMS + NF_PASS_MAX_STATISTICS, /* for their gradients */
    SPARE_TAPE = TAPES_OF_SLOTS + NF_PASS_MAX_SLOTS,
    TAPE_OF_ROTATIONS
};

/* One of the pass's statistics, and what the program does at it. */
typedef struct statistic {
    enum nf_statistic kind;
    int number;
    bool sums, crosses;
    const nf_cpu_port *n; /* its output; or each value's weight in a reduction, unless all equal */
    const nf_cpu_port *term; /* what S1 or S0 is multiplied by, if that is not n */
} statistic;

/* Masks have a bit for each step. */
typedef struct builder {
    nf_cpu_visitor *visitor;
    const nf_backward_pass *pass;
    nf_cpu_visit *visit;
    uint64_t wanted;          /* the steps whose operands' gradients this program makes */
    const nf_cpu_port *value; /* an f32 array that equals the registers, if there is one */
    const nf_cpu_port *inputs[NF_CPU_MAX_STEPS];
    statistic statistics[NF_PASS_MAX_STATISTICS];
    int held_mask; /* the step whose random bits wait in the workspace, or -1 */

    /* By slot. Its value is the input of the step that keeps it. */
    int keepers[NF_PASS_MAX_SLOTS + 1];
    const nf_cpu_port *slot_gradients[NF_PASS_MAX_SLOTS + 1]; /* NULL until one has a share */
} builder;

/* Ports and instructions ----------------------------------------------------------------------- */

const nf_cpu_port *nf_cpu_port_of(builder *b, int role, const nf_view *view, unsigned use);
const nf_cpu_port *nf_cpu_table_port(builder *b, const statistic *s, int role);
const nf_cpu_port *nf_cpu_held_port(builder *b, int role);
const nf_cpu_port *nf_cpu_operand_port(builder *b, int index);
nf_cpu_order *nf_cpu_emit(builder *b, int op, const nf_cpu_port *t, const nf_cpu_port *v);
nf_cpu_order *nf_cpu_emit_step(builder *b, int index, int direction);
void nf_cpu_emit_load(builder *b, const nf_cpu_port *port);
const nf_cpu_port *nf_cpu_write_tape(builder *b, int tape);
const nf_cpu_port *nf_cpu_keep(builder *b, int tape);
void nf_cpu_emit_constant(builder *b, int op, int constant);
void nf_cpu_emit_add(builder *b, const nf_cpu_port *port);
void nf_cpu_hold(builder *b, int role);

/* Adds the registers, times `factor` unless it is NULL, to the sums. */
void nf_cpu_sum_into(builder *b, const nf_cpu_port *sums, const nf_cpu_port *factor);

void nf_cpu_write_gradient(builder *b, int role, const nf_gradient_view *gradient);

/* Statistics ----------------------------------------------------------------------------------- */

void nf_cpu_keep_n(builder *b, statistic *s);

/* Takes the value through a statistic, and keeps what the way back reads. */
void nf_cpu_go_through(builder *b, statistic *s, bool holds_n);

void nf_cpu_sum_groups(builder *b, const statistic *s);

/* See nf_cpu_set_factors. */
void nf_cpu_cross(builder *b, const statistic *s);

/* Steps ---------------------------------------------------------------------------------------- */

/* The steps from `begin` to `end` whose input the way back reads, if it goes `back` so far. */
uint64_t nf_cpu_inputs_read(const builder *b, int begin, int end, bool back);

/* Goes out from step `begin`, at least to `end`, and keeps the inputs of the steps in `kept`. */
void nf_cpu_go_out(builder *b, int begin, int end, uint64_t kept);

/* Takes the gradient back from step `end` to the input of `begin`, or if that is not needed, only
 * to the last wanted operand. */
void nf_cpu_go_back(builder *b, int begin, int end, bool all_the_way);

#endif
