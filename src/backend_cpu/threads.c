/* The only file that knows OpenMP. */
#include "backend_cpu/threads.h"

#include "backend_cpu/job.h"
#include "backend_cpu/scalar.h"

#include <stdlib.h>

#ifdef _OPENMP
#include <omp.h>
#endif

/* Each thread has a workspace, and OpenMP ends the process if it can't start one. */
enum { MAX_THREADS = 1024 };

/* Threads may differ in rounding and in flushing denormals, and results must not depend on which
 * one ran. So work runs in the default mode, and the thread gets its own back afterwards. */
#if defined(__x86_64__)
#include <xmmintrin.h>

enum { DEFAULT_MODE = 0x1f80, STATUS_FLAGS = 0x3f };

static uint64_t get_float_mode(void)
{
    return _mm_getcsr() & ~(unsigned)STATUS_FLAGS;
}

static void set_float_mode(uint64_t mode)
{
    _mm_setcsr((unsigned)mode | (_mm_getcsr() & STATUS_FLAGS));
}
#elif defined(__aarch64__)
enum { DEFAULT_MODE = 0 };

static uint64_t get_float_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
#include <fenv.h>

enum { DEFAULT_MODE = FE_TONEAREST };

static uint64_t get_float_mode(void)
{
    return (uint64_t)fegetround();
}

static void set_float_mode(uint64_t mode)
{
    fesetround((int)mode);
}
#endif

static void run_share(const nf_cpu_job *job, int thread, int threads, int64_t tasks,
                      nf_cpu_share *share)
{
    const int64_t each = tasks / threads, extra = tasks % threads;
    const int64_t begin = thread * each + min_i64(thread, extra);
    const uint64_t mode = get_float_mode();
    if (mode != DEFAULT_MODE)
        set_float_mode(DEFAULT_MODE);
    share(job, &job->workspaces[thread], begin, begin + each + (thread < extra));
    if (job->plan.streams)
        job->kernels->fence();
    if (mode != DEFAULT_MODE)
        set_float_mode(mode);
}

void nf_cpu_parallel(const nf_cpu_job *job, int threads, int64_t tasks, nf_cpu_share *share)
{
#ifdef _OPENMP
    if (threads > 1 && tasks > 1) {
        /* The team may be smaller than asked for, as it is inside the caller's own region. */
#pragma omp parallel num_threads((int)min_i64(threads, tasks))
        run_share(job, omp_get_thread_num(), omp_get_num_threads(), tasks, share);
        return;
    }
#else
    (void)threads;
#endif
    run_share(job, 0, 1, tasks, share);
}

int nf_cpu_max_threads(void)
{
#ifdef _OPENMP
    return MAX_THREADS;
#else
    return 1;
#endif
}

int nf_cpu_bound_cpus(void)
{
#ifdef _OPENMP
    if (getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY"))
        return omp_get_num_procs();
#endif
    return 0;
}
