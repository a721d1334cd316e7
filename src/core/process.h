/* What the whole process shares: the count of forks, and the lock on contexts' lists. */
#ifndef NF_CORE_PROCESS_H
#define NF_CORE_PROCESS_H

/* The forks between the process that loaded the library and this one. */
unsigned nf_process_generation(void);

/* One lock serves all contexts, so that fork() can hold it and a child never inherits it locked.
 * It covers list updates only, never a call to a back end. */
void nf_process_lock(void);
void nf_process_unlock(void);

#endif
