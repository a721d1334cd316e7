/* A call's launches, kept so that the same call on other tensors needs no checks and no plan.
 *
 * In a model that waits for the host, that code is never in the processor's caches, and takes
 * longer than the launches. It is the caller who answers for what the checks would find out from
 * the driver: that each tensor lies in memory of its device. */
#ifndef NF_CORE_REPLAY_H
#define NF_CORE_REPLAY_H

#include "core/backend.h"

enum { NF_MAX_REPLAYED_TENSORS = 32 };

/* All of a call's tensors, its scratch among them, in an order of the caller's choice. */
typedef struct nf_tensor_list {
    size_t count;
    const nf_tensor *tensors[NF_MAX_REPLAYED_TENSORS];
} nf_tensor_list;

/* These stand around one call of nf_run_with or nf_backward_with. The second gives NULL if the
 * call has failed, or can't be replayed, or not yet. Neither fails otherwise. */
void nf_start_recording(nf_stream *stream, const nf_tensor_list *list);
nf_replay *nf_end_recording(nf_stream *stream, nf_status status);

/* Whether the recorded steps would make the same launches on these tensors: they differ only in
 * their addresses, and are aligned alike and overlap alike. */
bool nf_replay_fits(const nf_replay *replay, const nf_stream *stream, const nf_tensor_list *list);

/* For tensors that fit. It changes the replay, which so serves one thread at a time. */
nf_status nf_run_replay(nf_replay *replay, nf_stream *stream, const nf_tensor_list *list);

void nf_free_replay(nf_replay *replay); /* which may be NULL */

/* For back ends -------------------------------------------------------------------------------- */

/* A word of a launch that is `data` plus some offset. */
typedef struct nf_launch_address {
    const int64_t *word;
    const void *data;
} nf_launch_address;

/* Keeps a copy of the launch for the table's `relaunch`. The queue must have a `recording`. */
void nf_record_launch(nf_queue *queue, const void *launch, size_t bytes,
                      const nf_launch_address *addresses, int count);

/* For work that is no such launch, or that a later call would do in another way. */
void nf_abandon_recording(nf_queue *queue);

#endif
