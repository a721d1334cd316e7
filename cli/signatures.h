/* The arguments that each of the library's steps takes in --chain. */
#ifndef NF_CLI_SIGNATURES_H
#define NF_CLI_SIGNATURES_H

#include "reference/reference.h"

/* What an argument is, and where in the step it goes. */
typedef enum argument_type {
    ARGUMENT_A = 1,
    ARGUMENT_B,
    ARGUMENT_AXIS,
    ARGUMENT_AXES, /* takes all the arguments that are left */
    ARGUMENT_OPERAND,
    ARGUMENT_GROUPS,
    ARGUMENT_OUTPUTS,
    ARGUMENT_SIZE, /* of a window, a kernel or a group, or of an adaptive pooling's result */
    ARGUMENT_KEPT,
    ARGUMENT_FLOATING_DTYPE,
    ARGUMENT_QUANTIZED_DTYPE,
    ARGUMENT_ACTIVATION
} argument_type;

typedef struct parameter {
    argument_type type;
    const char *name;
    const char *usual; /* the default, as it would be typed; NULL if it follows from the value */
} parameter;

enum { MAX_PARAMETERS = 2 };

/* The step's parameters. One without a name ends them. */
const parameter *parameters_of(int kind);

/* The step before it has any arguments. Its op is REF_END if --chain can't take it. */
ref_step recipe_of(int kind);

/* As "group_norm(groups=32)". */
void describe_signature(int kind, char *words, size_t capacity);

#endif
