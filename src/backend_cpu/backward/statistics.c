/* The instructions of each statistic, on the way out and on the way back. */
#include "backend_cpu/backward/builder.h"
#include "backend_cpu/simplify.h"

static void scale(builder *b, const statistic *s)
{
    const bool divides = (s->kind == NF_STAT_L1 || s->kind == NF_STAT_L2) &&
                         !nf_cpu_has_bare_norm(&b->pass->forward);
    nf_cpu_emit(b, divides ? NF_OP_DIV : NF_OP_MUL, nf_cpu_table_port(b, s, NF_CPU_SCALE), NULL);
}

static void normalize(builder *b, const statistic *s)
{
    switch (s->kind) {
    case NF_STAT_MOMENTS:
        nf_cpu_emit(b, NF_CPU_OP_NORMALIZE, nf_cpu_table_port(b, s, NF_CPU_SHIFT), NULL);
        nf_cpu_table_port(b, s, NF_CPU_SCALE);
        nf_cpu_table_port(b, s, NF_CPU_OFFSET);
        break;
    case NF_STAT_LOG_SOFTMAX:
        nf_cpu_emit(b, NF_OP_SUB, nf_cpu_table_port(b, s, NF_CPU_SHIFT), NULL);
        nf_cpu_emit(b, NF_OP_SUB, nf_cpu_table_port(b, s, NF_CPU_OFFSET), NULL);
        break;
    case NF_STAT_SOFTMAX:
        nf_cpu_emit(b, NF_OP_SUB, nf_cpu_table_port(b, s, NF_CPU_SHIFT), NULL);
        nf_cpu_emit(b, NF_CPU_OP_LOW_EXP, NULL, NULL);
        scale(b, s);
        break;
    default:
        if (nf_cpu_has_bare_norm(&b->pass->forward))
            nf_cpu_emit(b, NF_OP_MUL, nf_cpu_table_port(b, s, NF_CPU_SHIFT), NULL);
        else
            scale(b, s);
    }
}

/* Keeps a function of the registers as the statistic's term, and leaves them as they were. */
static void keep_term(builder *b, statistic *s, int op, int tape)
{
    const nf_cpu_port *value = nf_cpu_keep(b, tape);
    nf_cpu_emit(b, op, NULL, NULL);
    s->term = nf_cpu_keep(b, TAPES_OF_TERMS + s->number);
    nf_cpu_emit_load(b, value);
}

void nf_cpu_keep_n(builder *b, statistic *s)
{
    s->n = nf_cpu_keep(b, TAPES_OF_N + s->number);
    if (s->crosses && s->kind == NF_STAT_LOG_SOFTMAX)
        keep_term(b, s, NF_CPU_OP_LOW_EXP, TAPES_OF_N + s->number);
}

/* An extreme's S1 counts the values that equal it. */
static void weigh_values(builder *b, statistic *s)
{
    const bool is_extreme = s->kind == NF_STAT_MAX || s->kind == NF_STAT_MIN;
    if (is_extreme && (s->sums || s->crosses)) {
        nf_cpu_emit(b, NF_OP_SUB, nf_cpu_table_port(b, s, NF_CPU_SCALE), NULL);
        nf_cpu_emit(b, NF_CPU_OP_SIGN, NULL, NULL);
        nf_cpu_emit(b, NF_OP_ABS, NULL, NULL);
        nf_cpu_emit_constant(b, NF_OP_MUL, -1);
        nf_cpu_emit_constant(b, NF_OP_ADD, 1);
        if (s->sums)
            nf_cpu_sum_into(b, nf_cpu_table_port(b, s, NF_CPU_S1), NULL);
    } else if (s->crosses && s->kind == NF_STAT_VARIANCE) {
        nf_cpu_emit(b, NF_OP_SUB, nf_cpu_table_port(b, s, NF_CPU_SHIFT), NULL);
        nf_cpu_emit(b, NF_OP_SUB, nf_cpu_table_port(b, s, NF_CPU_OFFSET), NULL);
    } else if (s->crosses && s->kind == NF_STAT_LOGSUMEXP) {
        nf_cpu_emit(b, NF_OP_SUB, nf_cpu_table_port(b, s, NF_CPU_SHIFT), NULL);
        nf_cpu_emit(b, NF_CPU_OP_LOW_EXP, NULL, NULL);
    } else {
        return;
    }
    nf_cpu_keep_n(b, s);
}

void nf_cpu_go_through(builder *b, statistic *s, bool holds_n)
{
    if (NF_STAT_REDUCES(s->kind)) {
        weigh_values(b, s);
        nf_cpu_emit_load(b, nf_cpu_table_port(b, s, NF_CPU_SCALE));
        return;
    }
    if (s->crosses && s->kind == NF_STAT_L1)
        keep_term(b, s, NF_CPU_OP_SIGN, SPARE_TAPE);
    normalize(b, s);
    if (holds_n)
        nf_cpu_hold(b, NF_CPU_HELD_N);
    nf_cpu_keep_n(b, s);
}

void nf_cpu_sum_groups(builder *b, const statistic *s)
{
    const bool both = s->kind == NF_STAT_MOMENTS || b->pass->sums_source == NF_SUMS_ZERO;
    const bool only_s0 = s->kind == NF_STAT_LOG_SOFTMAX || NF_STAT_REDUCES(s->kind);
    if (both || only_s0)
        nf_cpu_sum_into(b, nf_cpu_table_port(b, s, NF_CPU_S0), NULL);
    if (both || !only_s0)
        nf_cpu_sum_into(b, nf_cpu_table_port(b, s, NF_CPU_S1), s->n);
}

void nf_cpu_cross(builder *b, const statistic *s)
{
    if (s->kind == NF_STAT_SOFTMAX || NF_STAT_REDUCES(s->kind)) {
        nf_cpu_emit(b, s->kind == NF_STAT_SOFTMAX ? NF_OP_ADD : NF_OP_LOAD,
                    nf_cpu_table_port(b, s, NF_CPU_FACTOR_0), NULL);
        if (s->n)
            nf_cpu_emit(b, NF_OP_MUL, s->n, NULL);
        return;
    }
    if (b->pass->sums_source != NF_SUMS_ZERO) {
        if (s->kind == NF_STAT_MOMENTS)
            nf_cpu_emit(b, NF_OP_ADD, nf_cpu_table_port(b, s, NF_CPU_FACTOR_0), NULL);
        nf_cpu_emit(b, NF_CPU_OP_SUB_PRODUCT, nf_cpu_table_port(b, s, NF_CPU_FACTOR_1),
                    s->term ? s->term : s->n);
    }
    if (s->kind != NF_STAT_LOG_SOFTMAX)
        scale(b, s);
}
