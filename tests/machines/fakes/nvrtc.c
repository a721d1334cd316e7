/* The fake NVRTC. Its "cubin" only names a kernel and an architecture. Like the real one it takes
 * much stack, and adds an exit handler during its first compilation. */
#include "backend_cuda/nvrtc.h"
#include "machines/fakes/fatbin.h"
#include "machines/machine.h"

#include <pthread.h>
#include <unistd.h>

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `parameters` brings its own */
#define DECLARE(result, name, parameters) result name parameters;
NF_NVRTC_FUNCTIONS(DECLARE)

enum { COMPILATION_FAILED = 6, STACK_BYTES = 1 << 20, PAGE_BYTES = 4096 };

struct _nvrtcProgram {
    fake_cubin code;
};

static const int architectures[] = {75, 80, 87, 89, 90, 100, 110, 120};
static const char log_text[] = "k(1): warning: harmless\nk(2): error: the fake's reason\nmore\n";

int nvrtcVersion(int *major, int *minor)
{
    machine.nvrtc.was_opened = true;
    *major = 12, *minor = 8;
    return 0;
}

const char *nvrtcGetErrorString(int result)
{
    return result == COMPILATION_FAILED ? "NVRTC_ERROR_COMPILATION" : "NVRTC_ERROR_UNKNOWN";
}

int nvrtcGetNumSupportedArchs(int *count)
{
    *count = machine.nvrtc.is_old ? 2 : COUNT(architectures);
    return 0;
}

int nvrtcGetSupportedArchs(int *known)
{
    int count = 0;
    nvrtcGetNumSupportedArchs(&count);
    memcpy(known, architectures, count * sizeof *known);
    return 0;
}

int nvrtcCreateProgram(nf_nvrtc_program *program, const char *text, const char *name,
                       int header_count, const char *const *headers,
                       const char *const *header_names)
{
    require(text[0] && header_count > 0 && headers && header_names);
    *program = calloc(1, sizeof **program);
    require(*program && strlen(name) < sizeof(*program)->code.name);
    (*program)->code = (fake_cubin){.magic = FAKE_CUBIN_MAGIC};
    memcpy((*program)->code.name, name, strlen(name));
    return 0;
}

int nvrtcDestroyProgram(nf_nvrtc_program *program)
{
    free(*program);
    return 0;
}

static pid_t compiling_process;

static void destroy_statics(void)
{
    if (getpid() == compiling_process && machine.nvrtc.begun != machine.nvrtc.ended)
        abort();
}

static void create_statics(void)
{
    compiling_process = getpid();
    require(atexit(destroy_statics) == 0);
}

int nvrtcCompileProgram(nf_nvrtc_program program, int count, const char *const *options)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    volatile char stack[STACK_BYTES];
    for (int at = STACK_BYTES - 1; at >= 0; at -= PAGE_BYTES)
        stack[at] = 1;
    pthread_once(&once, create_statics);

    bool contracts = true;
    for (int i = 0; i < count; i++) {
        contracts = contracts && strcmp(options[i], "-fmad=false") != 0;
        if (strncmp(options[i], "-arch=sm_", 9) == 0)
            program->code.architecture = (int)strtol(options[i] + 9, NULL, 10);
        (void)RULE(strcmp(options[i], "-no-cache") != 0, "NVRTC 12.8 has no option -no-cache");
    }
    (void)RULE(!contracts, "contracted arithmetic would change the bits");

    machine.nvrtc.begun++;
    while (machine.nvrtc.is_held)
        usleep(1000);
    usleep(1000 * machine.nvrtc.takes_ms);
    machine.nvrtc.ended++;
    return machine.nvrtc.fails && stack[STACK_BYTES - 1] ? COMPILATION_FAILED : 0;
}

int nvrtcGetProgramLogSize(nf_nvrtc_program program, size_t *bytes)
{
    *bytes = sizeof log_text;
    return program == NULL;
}

int nvrtcGetProgramLog(nf_nvrtc_program program, char *log)
{
    memcpy(log, log_text, sizeof log_text);
    return program == NULL;
}

int nvrtcGetCUBINSize(nf_nvrtc_program program, size_t *bytes)
{
    *bytes = sizeof program->code;
    return 0;
}

int nvrtcGetCUBIN(nf_nvrtc_program program, char *code)
{
    memcpy(code, &program->code, sizeof program->code);
    return 0;
}
