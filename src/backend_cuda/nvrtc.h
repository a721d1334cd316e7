/* NVRTC, opened at run time: from source to a cubin. Nothing here needs a GPU or its driver. */
#ifndef NF_BACKEND_CUDA_NVRTC_H
#define NF_BACKEND_CUDA_NVRTC_H

#include "core/backend.h"
#include "gpu/disk_cache.h"

typedef struct nf_nvrtc_target {
    int architecture; /* such as 90 */
    int driver_major; /* such as 13; a driver can't load the cubins of a later CUDA */
    /* Folders to try before the system's own search, with the separator of PATH between them. */
    char search_path[NF_NVRTC_PATH_BYTES];
} nf_nvrtc_target;

/* The caller frees the cubin. This takes megabytes of stack. */
nf_status nf_nvrtc_compile(const nf_nvrtc_target *target, const char *name, const char *text,
                           void **cubin, size_t *bytes);

/* Covers the text, the embedded headers, the options and the target. It leaves out NVRTC's version,
 * so that a kernel can be found without opening NVRTC. */
nf_cache_key nf_nvrtc_cache_key(const nf_nvrtc_target *target, const char *name, const char *text);

/* Fails with the reason if there is no NVRTC for the target. */
nf_status nf_nvrtc_find(const nf_nvrtc_target *target);

/* Appends the version and file of the NVRTC that would be used, or why there is none. */
void nf_nvrtc_describe(const nf_nvrtc_target *target, nf_text *text);

/* The part of NVRTC's interface that is used, as X(result, name, parameters). Its header is not
 * needed to build. Results are 0 for success. */
typedef struct _nvrtcProgram *nf_nvrtc_program;

/* clang-format off */
#define NF_NVRTC_FUNCTIONS(X) \
    X(int, nvrtcVersion, (int *major, int *minor)) \
    X(const char *, nvrtcGetErrorString, (int result)) \
    X(int, nvrtcGetNumSupportedArchs, (int *count)) \
    X(int, nvrtcGetSupportedArchs, (int *architectures)) \
    X(int, nvrtcCreateProgram, (nf_nvrtc_program *program, const char *text, const char *name, \
                                int header_count, const char *const *headers, \
                                const char *const *header_names)) \
    X(int, nvrtcDestroyProgram, (nf_nvrtc_program *program)) \
    X(int, nvrtcCompileProgram, (nf_nvrtc_program program, int count, const char *const *options)) \
    X(int, nvrtcGetProgramLogSize, (nf_nvrtc_program program, size_t *bytes)) \
    X(int, nvrtcGetProgramLog, (nf_nvrtc_program program, char *log)) \
    X(int, nvrtcGetCUBINSize, (nf_nvrtc_program program, size_t *bytes)) \
    X(int, nvrtcGetCUBIN, (nf_nvrtc_program program, char *cubin))
/* clang-format on */

#endif
