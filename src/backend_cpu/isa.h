/* The instruction sets, and the choice among them. */
#ifndef NF_CPU_ISA_H
#define NF_CPU_ISA_H

#include "backend_cpu/kernels.h"

typedef struct nf_cpu_isa {
    const char *name;
    const nf_cpu_kernels *kernels; /* NULL if the build leaves it out */
    bool (*is_usable)(void);       /* NULL if it always is */
} nf_cpu_isa;

/* The best level that the CPU and the OS support, no wider than the one named by `cap`. NULL reads
 * NORMFUSE_CPU_ISA, and an empty name is no cap. */
nf_status nf_cpu_choose_isa(const char *cap, const nf_cpu_isa **isa);

/* Whether the CPU multiplies pairs of bf16 faster than single floats. It is slow to ask. */
bool nf_cpu_has_fast_pairs(void);

#endif
