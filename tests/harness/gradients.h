/* The parts of a trial that only a backward case has. Only trial.c calls them. */
#ifndef NF_TESTS_GRADIENTS_H
#define NF_TESTS_GRADIENTS_H

#include "harness/trial.h"

/* Adds the gradients to a trial that has its other tensors. */
void plan_gradients(trial *t);

/* Takes dy back from the value that each step was given, and sets what each gradient must be. */
void predict_gradients(trial *t, ref_program *program, const ref_array *inputs);

/* Puts the records that the reference has saved where backward reads them. */
void supply_records(buffer *records);

#endif
