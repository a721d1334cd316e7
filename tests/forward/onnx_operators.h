/* ONNX's operators as chains. */
#ifndef NF_TESTS_ONNX_OPERATORS_H
#define NF_TESTS_ONNX_OPERATORS_H

#include "harness/case.h"
#include "harness/onnx_file.h"

typedef struct onnx_operator {
    const char *name;
    int case_count;
    ref_op op;
    /* Completes the chain, which has its first step's op and is otherwise zero. */
    void (*translate)(const onnx_case *from, case_step *step);
} onnx_operator;

extern const onnx_operator onnx_operators[];
extern const size_t onnx_operator_count;

tensor_spec onnx_x(const onnx_case *from);

/* The shape of the case's first input or output, with its heads as an axis. */
ref_shape onnx_shape(const onnx_case *from, const ref_array *array);

#endif
