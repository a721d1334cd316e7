/* The only file that knows OpenMP. */
#include "backend_cpu/threads.h"

#include "backend_cpu/forward/job.h"
#include "backend_cpu/scalar.h"
#include "core/runtime/process.h"

#include <stdlib.h>

#ifdef _OPENMP
#include <omp.h>
#endif

/* Each thread has a workspace, and OpenMP ends the process if it can't start one. */
enum { MAX_THREADS = 1024 };

/* Balancing cuts each thread's part into slices, and lets it take those of a few other threads. */
enum { SLICES = 16, HELPED_THREADS = 3 };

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

/* Runs one of `parts` nearly equal parts of the tasks. */
static void run_part(const nf_cpu_job *job, int thread, int64_t part, int64_t parts, int64_t tasks,
                     nf_cpu_share *share)
{
    const int64_t each = tasks / parts, extra = tasks % parts;
    const int64_t begin = part * each + min_i64(part, extra);
    const uint64_t mode = get_float_mode();
    if (mode != DEFAULT_MODE)
        set_float_mode(DEFAULT_MODE);
    share(job, &job->workspaces[thread], begin, begin + each + (part < extra));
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
        run_part(job, omp_get_thread_num(), omp_get_thread_num(), omp_get_num_threads(), tasks,
                 share);
        return;
    }
#else
    (void)threads;
#endif
    run_part(job, 0, 0, 1, tasks, share);
}

#ifdef _OPENMP
static void run_slices(const nf_cpu_job *job, int64_t tasks, nf_cpu_share *share)
{
    const int thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const int64_t slices = min_i64(SLICES, tasks / threads);
    for (int i = 0; i < threads && i <= HELPED_THREADS; i++) {
        const int owner = (thread + i) % threads;
        atomic_int *next = &job->workspaces[owner].next_slice;
        for (int slice; (slice = atomic_fetch_add(next, 1)) < slices;)
            run_part(job, thread, owner * slices + slice, threads * slices, tasks, share);
    }
}
#endif

void nf_cpu_parallel_balanced(const nf_cpu_job *job, int threads, int64_t tasks,
                              nf_cpu_share *share)
{
#ifdef _OPENMP
    if (threads > 1 && tasks >= 2 * threads) {
        for (int thread = 0; thread < threads; thread++)
            atomic_init(&job->workspaces[thread].next_slice, 0);
#pragma omp parallel num_threads(threads)
        run_slices(job, tasks, share);
        return;
    }
#endif
    nf_cpu_parallel(job, threads, tasks, share);
}

int nf_cpu_max_threads(void)
{
#ifdef _OPENMP
    return MAX_THREADS;
#else
    return 1;
#endif
}

bool nf_cpu_may_have_inherited_threads(void)
{
#ifdef _OPENMP
    return nf_process_may_have_inherited((uintptr_t)omp_get_num_threads);
#else
    return false;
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
