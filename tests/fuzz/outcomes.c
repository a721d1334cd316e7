#include "fuzz.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static int64_t totals[OUTCOMES];

void record_outcome(outcome what)
{
    totals[what]++;
}

int64_t times_seen(outcome what)
{
    return totals[what];
}

__attribute__((destructor)) static void print_totals(void)
{
    printf("%" PRId64 " right, %" PRId64 " refused, %" PRId64 " beyond the accuracy promise\n",
           totals[RIGHT], totals[REFUSED], totals[UNJUDGED]);
}

void found(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    abort();
}
