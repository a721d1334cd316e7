/* What the decoders of steps share. Each choice is usually a valid one. */
#ifndef NF_FUZZ_CHOICES_H
#define NF_FUZZ_CHOICES_H

#include "call.h"

float choose_scalar(call *c, float usual);
int choose_integer(input *in, int usual);
int choose_divisor(input *in, int64_t size);
ref_shape choose_operand_shape(input *in, const ref_shape *value);
bool takes_kept(const call *c);
int choose_kept(const call *c);

/* Gives the next step a tensor, unless that would be too large. */
void add_tensor_of(call *c, enum ref_slot slot, ref_shape shape, content use, numbers kind);

/* special.c: completes a step that has only its op. */
void decode_special(call *c, ref_step *step);

#endif
