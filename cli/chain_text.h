/* Reads --shape and --chain. */
#ifndef NF_CLI_CHAIN_TEXT_H
#define NF_CLI_CHAIN_TEXT_H

#include "reference/reference.h"

/* More than any memory holds, and few enough that no count of bytes overflows. */
#define MAX_ELEMENTS 0x1p48

typedef enum operand_form {
    OPERAND_USUAL,
    OPERAND_NUMBER,
    OPERAND_KEPT,
    OPERAND_SHAPE
} operand_form;

/* What was typed. The rest follows from the value that the step meets. */
typedef struct own_step {
    int kind;
    ref_step recipe;
    int size; /* see ARGUMENT_SIZE */
    operand_form operand;
    ref_shape operand_shape;
} own_step;

typedef struct own_chain {
    int count;
    own_step steps[NF_MAX_STEPS];
} own_chain;

const char *step_name(const own_step *step);

/* "16384x4096", or with commas, spaces or brackets. */
nf_status parse_shape(const char *text, ref_shape *shape);

/* "add, group_norm(8), mul(1x4096)" */
nf_status parse_chain(const char *text, own_chain *chain);

#endif
