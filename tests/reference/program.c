/* Follows a chain's kept values, forward and back. */
#include "reference/internal.h"

#include <string.h>

static bool takes_kept(const ref_step *step, int slot)
{
    return step->op != REF_KEEP && slot <= REF_BIAS && step->kept[slot];
}

void ref_program_apply(ref_program *program, const ref_step *step,
                       ref_array *const arrays[REF_SLOTS], ref_array *v)
{
    const int index = program->position++;
    ref_array *inputs[REF_SLOTS];
    memcpy(inputs, arrays, sizeof inputs);
    for (int slot = 0; slot <= REF_BIAS; slot++) {
        if (takes_kept(step, slot)) {
            program->sources[index][slot] = program->keepers[step->kept[slot] - 1];
            inputs[slot] = &program->values[program->sources[index][slot]];
        }
    }
    if (step->op == REF_KEEP) {
        program->keepers[step->kept[REF_OPERAND] - 1] = index;
        program->values[index] = ref_copy(v);
    } else if (step->op == REF_LOAD) {
        ref_free(v);
        *v = ref_copy(inputs[REF_OPERAND]);
    } else {
        ref_apply(step, inputs, v);
    }
}

static ref_array *gradient_of_kept(ref_program *program, int keeper)
{
    if (!program->gradients[keeper].value)
        program->gradients[keeper] = ref_zeros(program->values[keeper].shape);
    return &program->gradients[keeper];
}

void ref_program_pull_back(ref_program *program, const ref_step *step,
                           ref_array *const arrays[REF_SLOTS],
                           ref_array *const gradients[REF_SLOTS], const ref_array *v, ref_array *g)
{
    const int index = --program->position;
    if (step->op == REF_KEEP) {
        if (program->gradients[index].value) {
            ref_accumulate(g, &program->gradients[index]);
            program->is_dropped = false;
        }
        return;
    }
    if (step->op == REF_STORE && gradients[REF_OPERAND])
        program->is_dropped = false;

    if (!program->is_dropped) {
        ref_array *inputs[REF_SLOTS], *outputs[REF_SLOTS];
        memcpy(inputs, arrays, sizeof inputs);
        memcpy(outputs, gradients, sizeof outputs);
        for (int slot = 0; slot <= REF_BIAS; slot++) {
            if (takes_kept(step, slot)) {
                inputs[slot] = &program->values[program->sources[index][slot]];
                outputs[slot] = gradient_of_kept(program, program->sources[index][slot]);
            }
        }
        if (step->op != REF_LOAD) {
            ref_pull_back(step, inputs, outputs, v, g);
            return;
        }
        if (outputs[REF_OPERAND])
            ref_accumulate(outputs[REF_OPERAND], g);
    }
    program->is_dropped = true;
    ref_free(g);
    *g = ref_zeros(v->shape);
}

void ref_program_free(ref_program *program)
{
    for (int i = 0; i <= NF_MAX_STEPS; i++) {
        ref_free(&program->values[i]);
        ref_free(&program->gradients[i]);
    }
}
