/* Bad input ends the program with a message. An engine would return the error instead. */
#ifndef LLAMA_FAIL_H
#define LLAMA_FAIL_H

#include "../example.h"

#include <stdarg.h>

__attribute__((format(printf, 1, 2))) static inline _Noreturn void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    exit(EXIT_FAILURE);
}

static inline void *allocate(int64_t count, size_t size)
{
    void *memory = calloc((size_t)count, size);
    if (!memory)
        fail("out of memory");
    return memory;
}

#endif
