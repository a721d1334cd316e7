/* What the benchmark needs beyond the public interface. Not exported: link the static library. */
#ifndef NF_CORE_RUNTIME_TIMING_H
#define NF_CORE_RUNTIME_TIMING_H

#include <normfuse/normfuse.h>

/* Queues the device's fastest plain copy of `bytes` from the start of one tensor to another's. */
nf_status nf_timing_copy(nf_stream *stream, const nf_tensor *to, const nf_tensor *from,
                         size_t bytes);

/* On a clock that never steps. */
double nf_host_seconds(void);

/* Times the work queued between the two calls, by device events on a GPU. Stopping waits. */
nf_status nf_timing_start(nf_stream *stream);
nf_status nf_timing_stop(nf_stream *stream, double *seconds);

#endif
