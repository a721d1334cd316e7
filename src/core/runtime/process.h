/* What the whole process shares: the count of forks, and the lock on contexts' lists. */
#ifndef NF_CORE_RUNTIME_PROCESS_H
#define NF_CORE_RUNTIME_PROCESS_H

#include <stdbool.h>
#include <stdint.h>

/* The forks between the process that loaded the library and this one. */
unsigned nf_process_generation(void);

/* Whether the shared library that holds `code` may have come with a fork() that preceded the
 * loading of this one, and that nf_process_generation therefore has not counted. */
bool nf_process_may_have_inherited(uintptr_t code);

/* One lock serves all contexts, so that fork() can hold it and a child never inherits it locked.
 * It covers list updates only, never a call to a back end. */
void nf_process_lock(void);
void nf_process_unlock(void);

#endif
