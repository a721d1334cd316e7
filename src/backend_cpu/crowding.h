/* Whether threads pay. Where they outnumber the free cores, a team waits for the system to run each
 * of its members, which can take far longer than a small job. So some teams are timed, and after
 * repeated losses jobs of that size stay on the calling thread for a while. That changes no bits.
 */
#ifndef NF_CPU_CROWDING_H
#define NF_CPU_CROWDING_H

#include <stdbool.h>
#include <stdint.h>

enum { NF_CPU_JOB_SIZES = 16 };

/* What is known of jobs within a factor of two in size. Zeroes know nothing. */
typedef struct nf_cpu_crowding {
    double lost;    /* seconds that teams have lost to one thread, less what they have won back */
    double resumes; /* when the pause ends, or 0 */
    int losses;     /* teams that have lost, since `lost` was 0 */
    int untimed;    /* teams to start before the next is timed */
    int watched;    /* teams that are all timed, after a loss */
} nf_cpu_crowding;

/* The record among NF_CPU_JOB_SIZES for a job of this many values. */
int nf_cpu_job_size(int64_t values);

static inline bool nf_cpu_may_be_paused(const nf_cpu_crowding *crowding)
{
    return crowding->resumes != 0;
}

bool nf_cpu_is_paused(nf_cpu_crowding *crowding, double now);

/* Call once for each team that starts. */
static inline bool nf_cpu_times_team(nf_cpu_crowding *crowding)
{
    const bool times = crowding->untimed == 0;
    crowding->untimed -= !times;
    return times;
}

/* Notes that a team took `seconds` until `now`, over what one thread would have done in `alone`. */
void nf_cpu_judge_team(nf_cpu_crowding *crowding, double seconds, double alone, double now);

#endif
