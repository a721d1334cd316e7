/* What the fuzz targets share: reading choices from the input, and reporting outcomes. */
#ifndef NF_FUZZ_H
#define NF_FUZZ_H

#include <normfuse/normfuse.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Each target defines this. libFuzzer or seeded.c calls it. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Past its end it gives zeros, and zero is always the plainest choice. */
typedef struct input {
    const uint8_t *data;
    size_t size;
} input;

/* `limit` is at most 256. */
static inline int below(input *in, int limit)
{
    if (in->size == 0)
        return 0;
    in->size--;
    return *in->data++ % limit;
}

static inline bool one_in(input *in, int odds)
{
    return below(in, odds) == odds - 1;
}

#define PICK(in, array) (array)[below(in, COUNT(array))]

typedef enum outcome {
    REFUSED,  /* an error, and nothing written */
    RIGHT,    /* a result that the oracle confirms */
    UNJUDGED, /* no stray write, but values outside the accuracy promise */
    OUTCOMES
} outcome;

/* The totals are printed at exit. */
void record_outcome(outcome what);
int64_t times_seen(outcome what);

/* Prints the fault and aborts, so that libFuzzer keeps the input. */
__attribute__((format(printf, 1, 2))) _Noreturn void found(const char *format, ...);

#endif
