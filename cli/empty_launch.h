/* The yardstick for a small CUDA call: the host's time to launch a kernel that does nothing. */
#ifndef NF_CLI_EMPTY_LAUNCH_H
#define NF_CLI_EMPTY_LAUNCH_H

#include <normfuse/normfuse.h>

/* Leaves the device's primary context current, as a CUDA program has it, and keeps what it loads
 * until the process ends. */
nf_status empty_launch_load(int device);
nf_status empty_launch(nf_stream *stream);

#endif
