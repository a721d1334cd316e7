/* What is checked of a fuzzed call, forward or backward. */
#ifndef NF_FUZZ_CHECKS_H
#define NF_FUZZ_CHECKS_H

#include "call.h"

/* Just before the call: remembers all memory, and clears the last error. */
void call_get_ready(call *c);

/* Whether the values are in the range that the accuracy promise covers. */
bool is_promised(const ref_array *array, bool or_not_finite);

/* Whether nf_run writes the step's tensor. */
bool step_writes(const ref_step *step, enum ref_slot slot);

/* What a step's tensors held before the call, as the reference takes them. */
typedef struct step_arrays {
    ref_array held[REF_SLOTS], *slots[REF_SLOTS];
    bool are_promised; /* those that the step reads */
} step_arrays;

void call_load_arrays(const call *c, size_t index, step_arrays *arrays);
void call_free_arrays(step_arrays *arrays);

/* Prints the call, then ends the program as `found` does. */
_Noreturn void call_fault(const call *c, const char *fault);

/* Whether the last error is of an index out of range, which the queries don't look for. */
bool found_outlier(void);

/* Checks that the status is one that the arguments allow, and that a failure wrote nothing. */
bool call_succeeded(const call *c, nf_status status);

/* Takes an output out of the arena and, if `judged`, compares it with `want`. */
void call_check_output(const call *c, const tensor *output, const ref_array *want, bool records,
                       bool judged);

/* Once the outputs are taken out, nothing may have changed. */
void call_check_rest(const call *c);

#endif
