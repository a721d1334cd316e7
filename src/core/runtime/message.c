/* The version, error messages, the log, and text built piece by piece. */
#include "core/runtime/message.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TEXT_OF(token) #token
#define VALUE_OF(macro) TEXT_OF(macro)

/* Room for the reasons of three back ends, or the start of a kernel compiler's log. */
enum { MESSAGE_BYTES = 1024 };

static _Thread_local char last_error[MESSAGE_BYTES];

const char *nf_version(void)
{
    return VALUE_OF(NF_VERSION_MAJOR) "." VALUE_OF(NF_VERSION_MINOR) "." VALUE_OF(NF_VERSION_PATCH);
}

const char *nf_status_name(nf_status status)
{
    switch (status) {
    case NF_OK:
        return "NF_OK";
    case NF_ERROR_INVALID:
        return "NF_ERROR_INVALID";
    case NF_ERROR_UNSUPPORTED:
        return "NF_ERROR_UNSUPPORTED";
    case NF_ERROR_UNAVAILABLE:
        return "NF_ERROR_UNAVAILABLE";
    case NF_ERROR_OUT_OF_MEMORY:
        return "NF_ERROR_OUT_OF_MEMORY";
    case NF_ERROR_DEVICE:
        return "NF_ERROR_DEVICE";
    }
    return "unknown";
}

const char *nf_last_error(void)
{
    return last_error;
}

void nf_set_error(const char *format, ...)
{
    char message[MESSAGE_BYTES] = ""; /* an argument may be last_error */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, sizeof message);
}

void nf_log_line(const char *format, ...)
{
    const char *setting = getenv("NORMFUSE_LOG");
    if (!setting || strcmp(setting, "1") != 0)
        return;

    char line[MESSAGE_BYTES] = ""; /* one write, so that threads don't mix their lines */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "normfuse: %s\n", line);
}

void nf_text_append(nf_text *text, const char *format, ...)
{
    const size_t room = text->length < text->capacity ? text->capacity - text->length : 0;
    va_list arguments;
    va_start(arguments, format);
    const int added = vsnprintf(room ? text->data + text->length : NULL, room, format, arguments);
    va_end(arguments);
    if (added > 0)
        text->length += (size_t)added;
}
