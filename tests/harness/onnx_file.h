/* Reads ONNX conformance cases in the text form that docs/internals/testing.md describes. */
#ifndef NF_TESTS_ONNX_FILE_H
#define NF_TESTS_ONNX_FILE_H

#include "harness/suite.h"

enum { ONNX_TOKEN = 96, ONNX_MAX_ATTRIBUTES = 8, ONNX_MAX_SLOTS = 5 };

typedef struct onnx_case {
    char name[ONNX_TOKEN];
    int attribute_count;
    struct {
        char name[ONNX_TOKEN], value[ONNX_TOKEN]; /* all values, as one text */
    } attributes[ONNX_MAX_ATTRIBUTES];
    ref_array in[ONNX_MAX_SLOTS], out[ONNX_MAX_SLOTS]; /* `value` is NULL in an absent slot */
} onnx_case;

/* Returns false at the end of the file. A malformed file fails the test. */
bool onnx_read(FILE *file, onnx_case *c);
void onnx_free(onnx_case *c);

const char *onnx_text(const onnx_case *c, const char *attribute, const char *otherwise);
double onnx_number(const onnx_case *c, const char *attribute, double otherwise);

/* Leaves `integers` as they are if the case lacks the attribute. */
void onnx_integers(const onnx_case *c, const char *attribute, int count, int *integers);

#endif
