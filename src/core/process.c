#include "core/process.h"

#include "core/backend.h"

#include <pthread.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned generation; /* written only while a new child has one thread */

unsigned nf_process_generation(void)
{
    return generation;
}

bool nf_process_is_forked(void)
{
    return generation != 0;
}

void nf_process_lock(void)
{
    pthread_mutex_lock(&lock);
}

void nf_process_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

#ifndef _WIN32
static void enter_child(void)
{
    generation++;
    nf_process_unlock();
}

/* At load time, because the parent may start OpenMP's threads without ever calling us. */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(nf_process_lock, nf_process_unlock, enter_child);
}
#endif
