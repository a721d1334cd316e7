#include "backend_cuda/nvrtc.h"

#include "core/runtime/platform.h"
#include "gpu/library.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* From embed_headers.py. */
extern const int nf_cuda_header_count;
extern const char *const nf_cuda_header_names[], *const nf_cuda_header_texts[];
extern const char nf_cuda_header_digest[];

enum {
    NEWEST_MAJOR = 13,
    OLDEST_MAJOR = 12,
    OLDEST_VERSION = 1201, /* 100 * major + minor; the same as the build asks of nvcc */
    FIRST_WITH_OWN_CACHE = 1209,
    MAX_ARCHITECTURES = 256,
    FILE_BYTES = NF_NVRTC_PATH_BYTES + 64,
};

#ifdef _WIN32
#define PATH_SEPARATOR ";"
#define LIBRARY_NAME "nvrtc64_%d0_0.dll"
#define BUILTINS_NAME "nvrtc-builtins64_%d%d.dll"
#else
#define PATH_SEPARATOR ":"
#define LIBRARY_NAME "libnvrtc.so.%d"
#define BUILTINS_NAME "libnvrtc-builtins.so.%d.%d"
#endif

/* The arithmetic is that of nvcc in meson.build, or the bits would differ. */
#define COMMON_OPTIONS "-std=c++17", "-fmad=false", "-default-device", "-D__asm__=asm"

typedef struct nvrtc_functions {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declarator */
#define NF_POINTER(result, name, parameters) result(*name) parameters;
    NF_NVRTC_FUNCTIONS(NF_POINTER)
#undef NF_POINTER
} nvrtc_functions;

typedef struct nvrtc {
    nvrtc_functions call;
    int major, minor;
    char file[FILE_BYTES];
} nvrtc;

/* Finding it ----------------------------------------------------------------------------------- */

static bool knows_architecture(const nvrtc *rtc, int architecture)
{
    int count = 0, known[MAX_ARCHITECTURES] = {0};
    if (rtc->call.nvrtcGetNumSupportedArchs(&count) != 0 || count > MAX_ARCHITECTURES ||
        rtc->call.nvrtcGetSupportedArchs(known) != 0)
        return false;
    for (int i = 0; i < count; i++) {
        if (known[i] == architecture)
            return true;
    }
    return false;
}

/* NVRTC opens its builtins by name, and not every release looks in its own folder for them. It does
 * find a library that is loaded already. */
static void open_builtins(const nvrtc *rtc, const char *folder, int length)
{
    char file[FILE_BYTES];
    (void)snprintf(file, sizeof file, "%.*s/" BUILTINS_NAME, length, folder, rtc->major,
                   rtc->minor);
    (void)nf_library_open(file);
}

/* A folder of no length stands for the system's search. Fails with NF_ERROR_UNAVAILABLE if the file
 * doesn't load, and with NF_ERROR_UNSUPPORTED if it can't compile for the target. */
static nf_status open_file(const nf_nvrtc_target *target, const char *folder, int length, int major,
                           nvrtc *rtc)
{
#define NF_SYMBOL(result, name, parameters) {#name, offsetof(nvrtc_functions, name)},
    static const nf_symbol symbols[] = {NF_NVRTC_FUNCTIONS(NF_SYMBOL)};
    (void)snprintf(rtc->file, sizeof rtc->file, "%.*s%s" LIBRARY_NAME, length, folder,
                   length > 0 ? "/" : "", major);
    if (nf_library_open(rtc->file) == NULL)
        return nf_fail(NF_ERROR_UNAVAILABLE, "%s", nf_library_error());
    if (nf_open_library(rtc->file, symbols, sizeof symbols / sizeof *symbols, &rtc->call) != NF_OK)
        return NF_ERROR_UNSUPPORTED;
    rtc->major = rtc->minor = 0;
    (void)rtc->call.nvrtcVersion(&rtc->major, &rtc->minor);
    if (100 * rtc->major + rtc->minor < OLDEST_VERSION)
        return nf_fail(NF_ERROR_UNSUPPORTED, "NVRTC %d.%d is too old: the kernels need %d.%d",
                       rtc->major, rtc->minor, OLDEST_VERSION / 100, OLDEST_VERSION % 100);
    if (!knows_architecture(rtc, target->architecture))
        return nf_fail(NF_ERROR_UNSUPPORTED, "NVRTC %d.%d can't compile for sm_%d", rtc->major,
                       rtc->minor, target->architecture);
    if (length > 0)
        open_builtins(rtc, folder, length);
    return NF_OK;
}

/* Takes the first that suits. Libraries stay loaded, so doing this for each kernel costs little. An
 * NVRTC that was found and doesn't suit is a better reason than those that were not found. */
static nf_status open_nvrtc(const nf_nvrtc_target *target, nvrtc *rtc)
{
    const int newest = target->driver_major < NEWEST_MAJOR ? target->driver_major : NEWEST_MAJOR;
    char reason[256] = "the driver is too old";
    bool was_found = false;
    for (const char *folder = target->search_path;;) {
        folder += strspn(folder, PATH_SEPARATOR);
        const int length = (int)strcspn(folder, PATH_SEPARATOR);
        for (int major = newest; major >= OLDEST_MAJOR; major--) {
            const nf_status status = open_file(target, folder, length, major, rtc);
            if (status == NF_OK)
                return NF_OK;
            if (!was_found && (status == NF_ERROR_UNSUPPORTED || major == newest))
                (void)snprintf(reason, sizeof reason, "%s", nf_last_error());
            was_found = was_found || status == NF_ERROR_UNSUPPORTED;
        }
        if (length == 0)
            return nf_fail(NF_ERROR_UNAVAILABLE, "%s%s",
                           was_found ? "" : "NVRTC is missing: ", reason);
        folder += length;
    }
}

nf_status nf_nvrtc_find(const nf_nvrtc_target *target)
{
    nvrtc rtc;
    return open_nvrtc(target, &rtc);
}

void nf_nvrtc_describe(const nf_nvrtc_target *target, nf_text *text)
{
    nvrtc rtc;
    if (open_nvrtc(target, &rtc) == NF_OK)
        nf_text_append(text, "NVRTC %d.%d (%s)", rtc.major, rtc.minor, rtc.file);
    else
        nf_text_append(text, "none (%s)", nf_last_error());
}

/* Compiling ------------------------------------------------------------------------------------ */

nf_cache_key nf_nvrtc_cache_key(const nf_nvrtc_target *target, const char *name, const char *text)
{
    char device[64];
    (void)snprintf(device, sizeof device, "sm_%d, CUDA %d", target->architecture,
                   target->driver_major);
    const char *const parts[] = {nf_cuda_header_digest, COMMON_OPTIONS, device, name, text};
    return nf_cache_key_of(parts, sizeof parts / sizeof *parts);
}

/* The log may begin with warnings, so the message starts at the line of its first error. */
static nf_status fail_with_log(const nvrtc *rtc, nf_nvrtc_program program, int result)
{
    size_t bytes = 0;
    char *log =
        rtc->call.nvrtcGetProgramLogSize(program, &bytes) == 0 ? calloc(bytes + 1, 1) : NULL;
    const char *line = "";
    if (log != NULL && rtc->call.nvrtcGetProgramLog(program, log) == 0) {
        const char *error = strstr(log, "error");
        for (line = error ? error : log; line > log && line[-1] != '\n';)
            line--;
    }
    nf_set_error("NVRTC %d.%d failed with %s%s%s", rtc->major, rtc->minor,
                 rtc->call.nvrtcGetErrorString(result), line[0] ? ": " : "", line);
    nf_log_line("%s", nf_last_error());
    free(log);
    return NF_ERROR_DEVICE;
}

static nf_status build(const nvrtc *rtc, nf_nvrtc_program program, int architecture, void **cubin,
                       size_t *bytes)
{
    char target[32];
    (void)snprintf(target, sizeof target, "-arch=sm_%d", architecture);
    /* NVRTC's own cache would repeat ours, and goes through the driver. */
    const char *const options[] = {COMMON_OPTIONS, target, "-no-cache"};
    const bool has_own_cache = 100 * rtc->major + rtc->minor >= FIRST_WITH_OWN_CACHE;
    const int count = (int)(sizeof options / sizeof *options) - !has_own_cache;

    int result = rtc->call.nvrtcCompileProgram(program, count, options);
    if (result == 0)
        result = rtc->call.nvrtcGetCUBINSize(program, bytes);
    if (result != 0)
        return fail_with_log(rtc, program, result);
    char *code = malloc(*bytes);
    if (code == NULL)
        return nf_fail(NF_ERROR_OUT_OF_MEMORY, "no host memory for a compiled kernel");
    result = rtc->call.nvrtcGetCUBIN(program, code);
    if (result != 0) {
        free(code);
        return fail_with_log(rtc, program, result);
    }
    *cubin = code;
    return NF_OK;
}

nf_status nf_nvrtc_compile(const nf_nvrtc_target *target, const char *name, const char *text,
                           void **cubin, size_t *bytes)
{
    nvrtc rtc;
    nf_nvrtc_program program = NULL;
    NF_TRY(open_nvrtc(target, &rtc));
    nf_log_line("compiling %s for sm_%d with NVRTC %d.%d", name, target->architecture, rtc.major,
                rtc.minor);
    const int result = rtc.call.nvrtcCreateProgram(&program, text, name, nf_cuda_header_count,
                                                   nf_cuda_header_texts, nf_cuda_header_names);
    if (result != 0)
        return nf_fail(NF_ERROR_DEVICE, "NVRTC %d.%d failed with %s", rtc.major, rtc.minor,
                       rtc.call.nvrtcGetErrorString(result));
    const nf_status status = build(&rtc, program, target->architecture, cubin, bytes);
    (void)rtc.call.nvrtcDestroyProgram(&program);
    return status;
}
