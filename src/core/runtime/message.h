/* Error messages, the log, and text built piece by piece. */
#ifndef NF_CORE_RUNTIME_MESSAGE_H
#define NF_CORE_RUNTIME_MESSAGE_H

#include <normfuse/normfuse.h>

/* To MinGW `printf` means Microsoft's old formats, though its own functions follow C11. */
#ifdef __MINGW32__
#define NF_PRINTF(format_at) __attribute__((format(gnu_printf, format_at, (format_at) + 1)))
#else
#define NF_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#endif

/* Returns from the caller with the status of a call that failed. */
#define NF_TRY(call)                                                                               \
    do {                                                                                           \
        const nf_status try_status = (call);                                                       \
        if (try_status != NF_OK)                                                                   \
            return try_status;                                                                     \
    } while (0)

/* Sets this thread's message. An argument may be nf_last_error() itself. It is cold, which moves
 * the failing branch of every check out of the way of the calls that pass. */
void nf_set_error(const char *format, ...) NF_PRINTF(1) __attribute__((cold));

/* Sets the message and gives `status`; a macro, so that compilers and analyzers see the value. */
#define nf_fail(status, ...) (nf_set_error(__VA_ARGS__), (status))

/* Prints a line to standard error if NORMFUSE_LOG asks for it. */
void nf_log_line(const char *format, ...) NF_PRINTF(1);

/* `length` counts all that was appended, even what `data` had no room for. */
typedef struct nf_text {
    char *data;
    size_t capacity, length;
} nf_text;

void nf_text_append(nf_text *text, const char *format, ...) NF_PRINTF(2);

#endif
