/* What a case leaves unsaid about the tensors of its steps. */
#ifndef NF_TESTS_DEFAULTS_H
#define NF_TESTS_DEFAULTS_H

#include "harness/case.h"

/* The tensor's spec, with the shape, dtype and data that suit its role in a step on `value`. */
tensor_spec settle_spec(const case_step *from, enum ref_slot slot, const ref_shape *value);

/* Unless the spec has a mean or a spread. */
void set_default_data(tensor_spec *spec, double mean, double spread);

#endif
