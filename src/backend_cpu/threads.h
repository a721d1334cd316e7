/* Running a job on several threads. */
#ifndef NF_CPU_THREADS_H
#define NF_CPU_THREADS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct nf_cpu_job nf_cpu_job;
typedef struct nf_cpu_workspace nf_cpu_workspace;

typedef void nf_cpu_share(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                          int64_t end);

/* The threads that a job may have, and how many values its work amounts to. */
typedef struct nf_cpu_team {
    int threads;
    int64_t values;
} nf_cpu_team;

/* Gives each of the team's threads one range of `tasks`, and waits for them. With one thread or one
 * task it never enters OpenMP, nor while cores are short (crowding.h). */
void nf_cpu_parallel(const nf_cpu_job *job, nf_cpu_team team, int64_t tasks, nf_cpu_share *share);

/* The same, but `share` may get several short ranges on each thread. A thread works through its own
 * part and then helps its neighbours, so a slow or interrupted core holds up little. That moves
 * data between the cores' caches, which only a long job can afford. */
void nf_cpu_parallel_balanced(const nf_cpu_job *job, nf_cpu_team team, int64_t tasks,
                              nf_cpu_share *share);

/* 1 in a build without OpenMP. */
int nf_cpu_max_threads(void);

/* Whether OpenMP may have started its threads in a parent that forked before this library was
 * loaded. */
bool nf_cpu_may_have_inherited_threads(void);

/* Told to bind threads, OpenMP narrows the first one's affinity mask to a single place. This is
 * how many CPUs the mask had before, or 0 if there is no binding. */
int nf_cpu_bound_cpus(void);

#endif
