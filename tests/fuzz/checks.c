#include "checks.h"

#include "core/runtime/message.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LARGEST_PROMISED 1e12

void call_get_ready(call *c)
{
    arena_remember(&c->arena);
    nf_set_error("%s", "");
}

bool is_promised(const ref_array *array, bool or_not_finite)
{
    for (int64_t i = 0, count = ref_count(&array->shape); i < count; i++) {
        const double value = array->value[i];
        if (or_not_finite && !isfinite(value))
            continue;
        if (!(fabs(value) + array->bound[i] <= LARGEST_PROMISED))
            return false;
    }
    return true;
}

bool step_writes(const ref_step *step, enum ref_slot slot)
{
    if (slot == REF_RUNNING_MEAN || slot == REF_RUNNING_VAR)
        return step->op == REF_BATCH_NORM_TRAINING && step->stats != REF_COMPUTE_STATS;
    return ref_role_of(step, slot).is_output;
}

void call_load_arrays(const call *c, size_t index, step_arrays *arrays)
{
    const ref_step *step = &c->plain[index];
    *arrays = (step_arrays){.are_promised = true};
    for (int slot = 0; slot < REF_SLOTS; slot++) {
        if (!c->tensors[index][slot])
            continue;
        arrays->held[slot] = tensor_before(c->tensors[index][slot]);
        arrays->slots[slot] = &arrays->held[slot];
        if (!step_writes(step, slot) || slot == REF_RUNNING_MEAN || slot == REF_RUNNING_VAR)
            arrays->are_promised &= is_promised(arrays->slots[slot], false);
    }
}

void call_free_arrays(step_arrays *arrays)
{
    for (int slot = 0; slot < REF_SLOTS; slot++)
        ref_free(&arrays->held[slot]);
}

void call_fault(const call *c, const char *fault)
{
    arena_print(&c->arena);
    for (size_t i = 0; i < c->count; i++) {
        const ref_step *s = &c->plain[i];
        fprintf(stderr, "%s: axes %#x, groups %d, eps %g, a %g, b %g, stats %d, gate %d, tensors",
                ref_op_name(s->op), s->axes, s->groups, s->eps, s->a, s->b, s->stats, s->gate);
        for (int slot = 0; slot < REF_SLOTS; slot++) {
            const tensor *t = c->tensors[i][slot];
            fprintf(stderr, " %d", t ? (int)(t - c->arena.tensors) : -1);
        }
        fputc('\n', stderr);
    }
    found("%s", fault);
}

bool found_outlier(void)
{
    return strstr(nf_last_error(), "a label is") || strstr(nf_last_error(), "a position is");
}

/* These limits show only once the call is planned. */
static bool is_over_a_limit(const call *c, nf_status status)
{
    enum { ALWAYS_FITS = 8 };
    return status == NF_ERROR_UNSUPPORTED &&
           (strstr(nf_last_error(), "need a row on chip") ||
            (c->count > ALWAYS_FITS && strstr(nf_last_error(), "counts as several")));
}

bool call_succeeded(const call *c, nf_status status)
{
    if (status == NF_OK && c->must_fail)
        call_fault(c, "an invalid call succeeded");
    if (status == NF_OK)
        return true;
    if (!nf_last_error()[0])
        call_fault(c, "an error has no message");
    if (!c->must_fail && !c->arena.may_fail && !(c->arena.has_outlier && found_outlier()) &&
        !is_over_a_limit(c, status))
        call_fault(c, nf_last_error());
    if (!arena_is_unchanged(&c->arena))
        call_fault(c, "a call that failed has written");
    return false;
}

void call_check_output(const call *c, const tensor *output, const ref_array *want, bool records,
                       bool judged)
{
    const ref_shape *shape = &output->shape;
    if (shape->rank != want->shape.rank ||
        memcmp(shape->size, want->shape.size, (size_t)shape->rank * sizeof(int64_t)) != 0)
        call_fault(c, "an output of the wrong shape was accepted");
    void *got = tensor_take_result(output);
    const ref_verdict verdict = !judged   ? (ref_verdict){0}
                                : records ? ref_compare_records(want, got)
                                          : ref_compare(want, got, output->view.dtype);
    free(got);
    if (verdict.wrong) {
        char fault[256];
        snprintf(fault, sizeof fault,
                 "tensor %d has %" PRId64 " wrong; element %" PRId64
                 " is %.9g, not %.9g within %.3g",
                 (int)(output - c->arena.tensors), verdict.wrong, verdict.index, verdict.got,
                 verdict.want, verdict.bound);
        call_fault(c, fault);
    }
}

void call_check_rest(const call *c)
{
    if (!arena_is_unchanged(&c->arena))
        call_fault(c, "something other than an output was written");
}
