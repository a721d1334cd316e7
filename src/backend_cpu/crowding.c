#include "backend_cpu/crowding.h"

#include "backend_cpu/scalar.h"

enum {
    SMALLEST_JOB_BITS = 15,
    UNTIMED_TEAMS = 15, /* between two timed ones: the clock would show in the smallest jobs */
    WATCHED_TEAMS = 256,
    /* Fewer may only have started the threads, or woken them for a run of calls. */
    LOSSES_BEFORE_PAUSE = 3,
    PAUSE_PER_LOSS = 32 /* so trying again costs about 3% */
};

static const double longest_pause = 1;

/* A team has lost only if it was slower by more than a short time's noise. */
static const double tolerated_factor = 1.25, tolerated_seconds = 1e-6;

int nf_cpu_job_size(int64_t values)
{
    const int bits = 63 - __builtin_clzll((uint64_t)values | 1U << SMALLEST_JOB_BITS);
    return (int)min_i64(bits - SMALLEST_JOB_BITS, NF_CPU_JOB_SIZES - 1);
}

bool nf_cpu_is_paused(nf_cpu_crowding *crowding, double now)
{
    if (now >= crowding->resumes)
        crowding->resumes = 0;
    return crowding->resumes != 0;
}

void nf_cpu_judge_team(nf_cpu_crowding *crowding, double seconds, double alone, double now)
{
    const bool loses = seconds > tolerated_factor * alone + tolerated_seconds;
    /* A caller that was itself interrupted makes one thread look slow, so a gain has a limit. */
    crowding->lost += loses ? seconds - alone : -fmin(fmax(alone - seconds, 0), seconds);
    crowding->losses += loses;
    crowding->watched = loses ? WATCHED_TEAMS : (int)max_i64(crowding->watched - 1, 0);
    crowding->untimed = crowding->watched ? 0 : UNTIMED_TEAMS;
    const bool pauses = crowding->losses >= LOSSES_BEFORE_PAUSE;
    if (pauses)
        crowding->resumes = now + fmin(PAUSE_PER_LOSS * crowding->lost, longest_pause);
    if (pauses || crowding->lost <= 0)
        crowding->lost = crowding->losses = 0;
}
