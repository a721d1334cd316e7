/* The process's compiler threads, and the bounded queue of their jobs. A thread exists only while
 * there is work. Jobs never call the CUDA driver, so none depends on a context. */
#ifndef NF_BACKEND_CUDA_COMPILE_QUEUE_H
#define NF_BACKEND_CUDA_COMPILE_QUEUE_H

#include <stdatomic.h>
#include <stdbool.h>

enum { NF_MAX_QUEUED_JOBS = 64 };

/* The start of a larger struct. Its owner sets the two functions, and leaves the rest zero. */
typedef struct nf_compile_job {
    void (*run)(struct nf_compile_job *job);
    void (*destroy)(struct nf_compile_job *job);

    atomic_int stage;
    bool is_released;
    struct nf_compile_job *next;
} nf_compile_job;

/* Queues the job. False if the queue is full, no thread starts, or the process is exiting. */
bool nf_compile_job_submit(nf_compile_job *job);

bool nf_compile_job_is_done(const nf_compile_job *job);

/* Waits for the job. One that has not begun, submitted or not, gets a thread of its own at once,
 * since the caller's stack may be too small. If no thread starts, it is done without having run. */
void nf_compile_job_finish(nf_compile_job *job);

/* Destroys the job now, or at its end if it is running. */
void nf_compile_job_release(nf_compile_job *job);

/* On the main thread, has exit() wait for running jobs before it calls any atexit handler. */
void nf_compile_queue_watch_exit(void);

#endif
