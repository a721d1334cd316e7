/* A chain without a built-in kernel, for the tests of compiling at run time. */
#ifndef NF_TESTS_MACHINES_UNUSUAL_H
#define NF_TESTS_MACHINES_UNUSUAL_H

#include "machines/calls.h"
#include "machines/gpus.h"

#include <sys/types.h>

extern const test_case forward_chain, backward_chain;

/* A usual CUDA GPU and the fake NVRTC, with NORMFUSE_COMPILE set to `compile`. */
void add_gpu_with_nvrtc(const char *compile);

/* A site in a context of its own. */
call_site open_chain(const test_case *c);
void close_chain(call_site *site);

/* Runs the chain, and gives whether a kernel from NVRTC was launched. */
bool runs_compiled(const call_site *site);

void expect_explanation(const call_site *site, const char *words);

/* fork, without a second copy of buffered output. */
pid_t fork_quietly(void);
void expect_success_of(pid_t child);

#endif
