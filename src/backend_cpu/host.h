/* What the operating system says about the machine. Each has a default where it says nothing. */
#ifndef NF_CPU_HOST_H
#define NF_CPU_HOST_H

#include <stddef.h>
#include <stdint.h>

/* OMP_NUM_THREADS if it is set; else the affinity mask's CPUs, capped by the cgroup's quota. */
int nf_cpu_default_threads(void);

int64_t nf_cpu_cache_bytes(void); /* of the last level that one core can use */
void nf_cpu_model_name(char *name, size_t capacity);

#endif
