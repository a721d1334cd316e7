/* A stream, x and a chain of steps, decoded from a fuzzer's input. */
#ifndef NF_FUZZ_CALL_H
#define NF_FUZZ_CALL_H

#include "arena.h"

typedef struct call {
    arena arena;
    nf_stream *stream;
    tensor *x;
    size_t count;
    nf_step steps[NF_MAX_STEPS + 1];
    ref_step plain[NF_MAX_STEPS + 1]; /* the same, for the reference */
    tensor *tensors[NF_MAX_STEPS + 1][REF_SLOTS];

    ref_shape result; /* as far as the chain is valid */
    bool must_fail;
    bool has_extreme_scalar; /* outside the range that accuracy is promised for */
} call;

/* It leaves half of the arena's tensors to the caller. There is one call at a time. */
call *call_decode(input *in);

bool call_gives_records(const call *c);

#endif
