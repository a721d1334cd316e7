/* The one sweep with a polynomial in it, which is compiled with its vectors interleaved. */
#include "backend_cpu/kernels/sweep.h"

void KERNEL(sweep_exponentials)(const nf_cpu_panel *panel, sweep_arrays *arrays)
{
    sweep_as(SWEEP_EXP, panel, arrays);
}
