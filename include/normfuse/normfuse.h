/* normfuse: fused normalization and activation operators on CUDA, OpenCL and the CPU.
 *
 * This is the one header to include. Rules that hold for every function in it:
 *
 * Errors    A function that returns nf_status checks its arguments before it writes anything.
 *           After a failure nf_last_error() names the cause. The library never aborts or exits,
 *           and prints only when NORMFUSE_LOG=1.
 * Threads   A context may be shared by any number of threads. A stream belongs to one thread at
 *           a time. Functions that take neither are safe everywhere. Calls plan on the stack:
 *           leave 48 KiB for nf_run and 64 KiB for nf_backward, besides what a GPU's driver takes.
 * Structs   Option and info structs begin with `size`: zero the struct and set that field to its
 *           sizeof. A zero field means the default, and a NULL options pointer means all defaults.
 */
#ifndef NORMFUSE_NORMFUSE_H
#define NORMFUSE_NORMFUSE_H

#include <normfuse/backward.h>
#include <normfuse/context.h>
#include <normfuse/run.h>
#include <normfuse/status.h>
#include <normfuse/steps.h>
#include <normfuse/tensor.h>

#endif
