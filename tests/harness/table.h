/* Makes tests of a table of cases. */
#ifndef NF_TESTS_TABLE_H
#define NF_TESTS_TABLE_H

#include "harness/trial.h"

/* Runs the case in its dtype, or if it has none in each floating one. */
void check_in_each_dtype(test_case c);

/* Also checks that one pass alone reads x, which must be the only bf16 tensor, and that the
 * scratch has no room for a copy of it. */
void check_single_read(const test_case *c);

bool has_backward(const test_case *c);

/* Adds a test for each row, and another for its backward if its steps have one. */
void add_table(const test_case *rows, size_t count);

#endif
