/* Stands in for libFuzzer under any compiler: gives a target the same random inputs every time. */
#include "fuzz.h"

#include "reference/reference.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    INPUT_BYTES = 1024,
    LEAST_SHARE = 10 /* a target that refuses or accepts nearly all inputs tests little */
};

static char seed_line[64];

static void name_the_seed(int signal_number)
{
    (void)signal_number;
    _exit(write(STDERR_FILENO, seed_line, strlen(seed_line)) < 0 ? 2 : EXIT_FAILURE);
}

int main(int argc, char **argv)
{
    if (argc < 2 || argc > 3) {
        fprintf(stderr, "usage: %s COUNT [FIRST-SEED]\n", argv[0]);
        return EXIT_FAILURE;
    }
    const int64_t count = strtoll(argv[1], NULL, 10);
    const uint64_t first = argc == 3 ? strtoull(argv[2], NULL, 10) : 0;
    signal(SIGABRT, name_the_seed);
    for (int64_t i = 0; i < count; i++) {
        uint8_t data[INPUT_BYTES];
        uint64_t state = first + (uint64_t)i;
        snprintf(seed_line, sizeof seed_line, "the seed was %" PRIu64 "\n", state);
        for (size_t at = 0; at < sizeof data; at++)
            data[at] = (uint8_t)ref_random(&state);
        LLVMFuzzerTestOneInput(data, sizeof data);
    }
    const int64_t least = count / LEAST_SHARE;
    return times_seen(RIGHT) >= least && times_seen(REFUSED) >= least ? EXIT_SUCCESS : EXIT_FAILURE;
}
