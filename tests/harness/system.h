/* What the suite needs that POSIX and Windows do differently. */
#ifndef NF_TESTS_SYSTEM_H
#define NF_TESTS_SYSTEM_H

#include "core/runtime/platform.h"

/* NULL removes the variable. On Windows so does "". */
void set_variable(const char *name, const char *value);

size_t page_size(void);

/* Maps `bytes`, in whole pages, between two pages that can't be written, and gives the start of the
 * first of those. NULL if there is no memory. */
char *map_fenced(size_t bytes, bool fences_are_readable);
void unmap_fenced(char *mapping, size_t bytes);

/* Whether `check` holds in a forked child, without a deadlock. Windows skips the test. */
bool holds_in_child(bool (*check)(void *), void *argument);

#endif
