/* The only file that knows OpenMP. */
#include "backend_cpu/threads.h"

#include "backend_cpu/forward/job.h"
#include "backend_cpu/scalar.h"
#include "core/runtime/process.h"
#include "core/runtime/timing.h"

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

#ifdef _OPENMP
/* Gives the share of the tasks that this thread ran. */
static double run_slices(const nf_cpu_job *job, int64_t tasks, nf_cpu_share *share)
{
    const int thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const int64_t slices = min_i64(SLICES, tasks / threads);
    int taken = 0;
    for (int i = 0; i < threads && i <= HELPED_THREADS; i++) {
        const int owner = (thread + i) % threads;
        atomic_int *next = &job->workspaces[owner].next_slice;
        for (int slice; (slice = atomic_fetch_add(next, 1)) < slices; taken++)
            run_part(job, thread, owner * slices + slice, threads * slices, tasks, share);
    }
    return taken / (double)(threads * slices);
}

/* The same. The team may be smaller than asked for, as it is inside the caller's own region. */
static double run_own_part(const nf_cpu_job *job, int64_t tasks, nf_cpu_share *share)
{
    const int thread = omp_get_thread_num(), threads = omp_get_num_threads();
    run_part(job, thread, thread, threads, tasks, share);
    return (double)divide_up(tasks - thread, threads) / (double)tasks;
}

/* Says whether it ran the tasks. */
static bool run_in_team(const nf_cpu_job *job, nf_cpu_team team, int64_t tasks, nf_cpu_share *share,
                        bool balances)
{
    nf_cpu_crowding *crowding = &job->workspaces->crowding[nf_cpu_job_size(team.values)];
    if (nf_cpu_may_be_paused(crowding) && nf_cpu_is_paused(crowding, nf_host_seconds()))
        return false;
    for (int thread = 0; balances && thread < team.threads; thread++)
        atomic_init(&job->workspaces[thread].next_slice, 0);

    const bool is_timed = nf_cpu_times_team(crowding);
    const double start = is_timed ? nf_host_seconds() : 0;
    double alone = 0;
#pragma omp parallel num_threads((int)min_i64(team.threads, tasks))
    {
        const bool measures = is_timed && omp_get_thread_num() == 0;
        const double own_start = measures ? nf_host_seconds() : 0;
        const double done = (balances ? run_slices : run_own_part)(job, tasks, share);
        if (measures && done > 0)
            alone = (nf_host_seconds() - own_start) / done;
    }
    if (alone > 0) {
        const double now = nf_host_seconds();
        nf_cpu_judge_team(crowding, now - start, alone, now);
    }
    return true;
}
#endif

static void run_tasks(const nf_cpu_job *job, nf_cpu_team team, int64_t tasks, nf_cpu_share *share,
                      bool balances)
{
#ifdef _OPENMP
    if (team.threads > 1 && tasks > 1 && run_in_team(job, team, tasks, share, balances))
        return;
#else
    (void)team, (void)balances;
#endif
    run_part(job, 0, 0, 1, tasks, share);
}

void nf_cpu_parallel(const nf_cpu_job *job, nf_cpu_team team, int64_t tasks, nf_cpu_share *share)
{
    run_tasks(job, team, tasks, share, false);
}

void nf_cpu_parallel_balanced(const nf_cpu_job *job, nf_cpu_team team, int64_t tasks,
                              nf_cpu_share *share)
{
    run_tasks(job, team, tasks, share, tasks >= 2 * team.threads);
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
