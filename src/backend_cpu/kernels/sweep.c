/* An instance of each kind of sweep. */
#include "backend_cpu/kernels/sweep.h"

#define SWEEPS(X) X(SUM) X(MAGNITUDES) X(SQUARES) X(DEVIATIONS) X(MAX) X(MIN) X(PEAK)

#define INSTANCE(KIND)                                                                             \
    static void sweep_##KIND(const nf_cpu_panel *panel, sweep_arrays *arrays)                      \
    {                                                                                              \
        sweep_as(SWEEP_##KIND, panel, arrays);                                                     \
    }
SWEEPS(INSTANCE)

static void sweep_added_squares(const nf_cpu_panel *panel, sweep_arrays *arrays)
{
    const uintptr_t to_addend = (uintptr_t)panel->addend - (uintptr_t)panel->data;
    if (panel->dtype == NF_F32)
        sweep_rows((sweeper){SWEEP_ADDED_SQUARES, NF_F32, .to_addend = to_addend}, *panel, false,
                   arrays);
    else
        sweep_rows((sweeper){SWEEP_ADDED_SQUARES, NF_BF16, .to_addend = to_addend}, *panel, false,
                   arrays);
}

#define ENTRY(KIND) [SWEEP_##KIND] = sweep_##KIND,

void KERNEL(sweep)(sweep_kind kind, const nf_cpu_panel *panel, sweep_arrays *arrays)
{
    static void (*const instances[])(const nf_cpu_panel *, sweep_arrays *) = {
        SWEEPS(ENTRY)[SWEEP_EXP] = KERNEL(sweep_exponentials), [SWEEP_ADDED_SQUARES] =
                                                                   sweep_added_squares};
    if (panel->step)
        KERNEL(sweep_across)(kind, panel, arrays);
    else
        instances[kind](panel, arrays);
}
