/* Version and errors. Include <normfuse/normfuse.h>. */
#ifndef NORMFUSE_STATUS_H
#define NORMFUSE_STATUS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NF_VERSION_MAJOR 0
#define NF_VERSION_MINOR 2
#define NF_VERSION_PATCH 0

#if defined(_WIN32) && defined(NF_BUILDING_LIBRARY)
#define NF_API __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32)
#define NF_API __attribute__((visibility("default")))
#else
#define NF_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum nf_status {
    NF_OK = 0,
    NF_ERROR_INVALID = 1,       /* an argument breaks a rule */
    NF_ERROR_UNSUPPORTED = 2,   /* a valid request beyond the library's or the device's limits */
    NF_ERROR_UNAVAILABLE = 3,   /* the back end or device is not there */
    NF_ERROR_OUT_OF_MEMORY = 4, /* on the host or the device */
    NF_ERROR_DEVICE = 5         /* the driver reported a failure */
} nf_status;

/* The version of the library in use, such as "0.2.0". */
NF_API const char *nf_version(void);

/* The enumerator's name, such as "NF_ERROR_INVALID". Never NULL. */
NF_API const char *nf_status_name(nf_status status);

/* The message of this thread's latest failure, or "". It is valid until the thread's next call
 * that returns a status, and means nothing after a call that succeeded. */
NF_API const char *nf_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
