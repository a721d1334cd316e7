#include "backend_cuda/compile_queue.h"

#include "core/runtime/platform.h"
#include "core/runtime/process.h"

#include <pthread.h>
#include <stdlib.h>

#ifdef __linux__
#include <dlfcn.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

enum {
    STACK_BYTES = 16 << 20, /* NVRTC recurses deeply, and a thread's default may be small */
    MAX_WORKERS = 4,
    CPUS_PER_WORKER = 4, /* most of the machine stays the application's */
};

enum { NEW, QUEUED, RUNNING, DONE }; /* a job's stages */

static struct {
    pthread_mutex_t lock;
    pthread_cond_t job_ended;
    nf_compile_job *first;
    int queued, running, workers;
    bool is_exiting;
} queue = {.lock = PTHREAD_MUTEX_INITIALIZER, .job_ended = PTHREAD_COND_INITIALIZER};

/* Exit, fork and dlclose ----------------------------------------------------------------------- */

/* One more than the generation of the process that first started a thread; 0 before that. A forked
 * child has none of the threads and may find the lock held. It can't use CUDA either, so only its
 * exit ever comes here. */
static atomic_uint owner;

static _Thread_local bool is_compiler_thread;

/* exit() destroys NVRTC's static objects, which would crash a compilation that is under way. */
static void drain(void)
{
    if (atomic_load(&owner) != nf_process_generation() + 1 || is_compiler_thread)
        return;
    pthread_mutex_lock(&queue.lock);
    queue.is_exiting = true;
    while (queue.running > 0)
        pthread_cond_wait(&queue.job_ended, &queue.lock);
    pthread_mutex_unlock(&queue.lock);
}

#ifdef __GLIBC__
/* What C++ uses to destroy thread_local objects. exit() runs these before any atexit handler. */
int __cxa_thread_atexit_impl(void (*function)(void *), void *argument, void *address_in_library);

static void drain_at_thread_exit(void *unused)
{
    (void)unused;
    drain();
}

/* atexit alone is too late during the first compilation: handlers run newest first, and NVRTC keeps
 * adding its own. Other threads are left alone, since their end is not the process's. This is also
 * a constructor, because the main thread may load the library and never call it. */
__attribute__((constructor)) void nf_compile_queue_watch_exit(void)
{
    static _Thread_local bool has_been_here;
    if (!has_been_here && syscall(SYS_gettid) == getpid())
        (void)__cxa_thread_atexit_impl(drain_at_thread_exit, NULL, &queue);
    has_been_here = true;
}
#else
void nf_compile_queue_watch_exit(void)
{
}
#endif

/* Keeps this code mapped after dlclose. Waiting there instead could deadlock: dlclose holds the
 * loader's lock, and NVRTC opens a library of its own. */
static void pin_library(void)
{
#ifdef __linux__
    Dl_info self;
    if (dladdr(&queue, &self) != 0)
        (void)dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
#endif
}

/* Windows ends the other threads before a DLL's handlers run, so there is nothing to wait for. */
static void drain_at_exit(void)
{
#ifndef _WIN32
    (void)atexit(drain);
#else
    (void)drain;
#endif
}

static void prepare_process(void)
{
    pin_library();
    drain_at_exit();
    atomic_store(&owner, nf_process_generation() + 1);
}

static void lock_for_new_work(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare_process);
    nf_compile_queue_watch_exit();
    pthread_mutex_lock(&queue.lock);
}

/* Threads. The lock is held in all but the two entry points. ------------------------------------
 */

static void unlink_job(nf_compile_job *job)
{
    nf_compile_job **link = &queue.first;
    while (*link != job)
        link = &(*link)->next;
    *link = job->next;
    queue.queued--;
}

static void begin_job(nf_compile_job *job)
{
    if (job->stage == QUEUED)
        unlink_job(job);
    job->stage = RUNNING;
    queue.running++;
}

static void end_job(nf_compile_job *job)
{
    if (job->is_released)
        job->destroy(job);
    else
        job->stage = DONE;
    queue.running--;
    pthread_cond_broadcast(&queue.job_ended);
}

/* After the first job NVRTC has added its exit handlers, so a newer one of ours precedes them. */
static void run_job(nf_compile_job *job)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    is_compiler_thread = true;
    pthread_mutex_unlock(&queue.lock);
    job->run(job);
    pthread_once(&once, drain_at_exit);
    pthread_mutex_lock(&queue.lock);
    end_job(job);
}

static void *run_queued_jobs(void *unused)
{
    pthread_mutex_lock(&queue.lock);
    for (nf_compile_job *job; !queue.is_exiting && (job = queue.first) != NULL;) {
        begin_job(job);
        run_job(job);
    }
    queue.workers--;
    pthread_mutex_unlock(&queue.lock);
    return unused;
}

static void *run_one_job(void *job)
{
    pthread_mutex_lock(&queue.lock);
    run_job(job);
    pthread_mutex_unlock(&queue.lock);
    return NULL;
}

/* The thread blocks all signals, so that the application's handlers never run on it. */
static bool start_thread(void *(*entry)(void *), void *argument)
{
    pthread_attr_t attributes;
    pthread_t thread;
    if (queue.is_exiting || pthread_attr_init(&attributes) != 0)
        return false;
    (void)pthread_attr_setstacksize(&attributes, STACK_BYTES);
    (void)pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
#ifdef __linux__
    sigset_t all, callers;
    (void)sigfillset(&all);
    (void)pthread_sigmask(SIG_SETMASK, &all, &callers);
#endif
    const bool started = pthread_create(&thread, &attributes, entry, argument) == 0;
#ifdef __linux__
    (void)pthread_sigmask(SIG_SETMASK, &callers, NULL);
#endif
    (void)pthread_attr_destroy(&attributes);
    return started;
}

static bool has_room_for_worker(void)
{
    return queue.workers == 0 ||
           (queue.workers < MAX_WORKERS && queue.workers < nf_online_cpus() / CPUS_PER_WORKER);
}

/* Jobs ----------------------------------------------------------------------------------------- */

bool nf_compile_job_submit(nf_compile_job *job)
{
    lock_for_new_work();
    const bool fits = queue.queued < NF_MAX_QUEUED_JOBS && !queue.is_exiting;
    if (fits && has_room_for_worker())
        queue.workers += start_thread(run_queued_jobs, NULL);
    const bool is_taken = fits && queue.workers > 0;
    if (is_taken) {
        nf_compile_job **link = &queue.first;
        while (*link != NULL)
            link = &(*link)->next;
        *link = job;
        job->stage = QUEUED;
        queue.queued++;
    }
    pthread_mutex_unlock(&queue.lock);
    return is_taken;
}

bool nf_compile_job_is_done(const nf_compile_job *job)
{
    return job->stage == DONE;
}

void nf_compile_job_finish(nf_compile_job *job)
{
    lock_for_new_work();
    if (job->stage < RUNNING) {
        begin_job(job);
        if (!start_thread(run_one_job, job))
            end_job(job);
    }
    while (job->stage != DONE)
        pthread_cond_wait(&queue.job_ended, &queue.lock);
    pthread_mutex_unlock(&queue.lock);
}

void nf_compile_job_release(nf_compile_job *job)
{
    pthread_mutex_lock(&queue.lock);
    if (job->stage == QUEUED)
        unlink_job(job);
    if (job->stage == RUNNING)
        job->is_released = true;
    else
        job->destroy(job);
    pthread_mutex_unlock(&queue.lock);
}
