/* The linker's --wrap sends the library's calls of dlopen, malloc and the like through here. */
#include "machines/machine.h"

#include <errno.h>
#include <ftw.h>
#include <glob.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

struct machine machine;

const char *const fake_cuda = FAKE_CUDA, *const fake_cublaslt = FAKE_CUBLASLT;
const char *const fake_nvrtc = FAKE_NVRTC, *const fake_opencl = FAKE_OPENCL;

#define WRAP(result, name, parameters)                                                             \
    result __real_##name parameters;                                                               \
    result __wrap_##name parameters;                                                               \
    result __wrap_##name parameters

/* Faults --------------------------------------------------------------------------------------- */

static bool is_next_to_fail(const char *function)
{
    if (machine.calls_until_fault == 0 || --machine.calls_until_fault > 0)
        return false;
    machine.failed = function;
    return true;
}

bool is_to_fail(const char *function)
{
    if (machine.fault == DEVICE_IS_LOST && machine.failed)
        return true;
    return machine.fault != ALLOCATION_FAILS && is_next_to_fail(function);
}

static atomic_long host_blocks;

static bool is_refused(const char *function)
{
    return machine.fault == ALLOCATION_FAILS && is_next_to_fail(function);
}

static void *counted(void *block)
{
    host_blocks += block != NULL;
    return block;
}

long live_host_blocks(void)
{
    return host_blocks;
}

WRAP(void *, malloc, (size_t bytes))
{
    return is_refused("malloc") ? NULL : counted(__real_malloc(bytes));
}

WRAP(void *, calloc, (size_t count, size_t bytes))
{
    return is_refused("calloc") ? NULL : counted(__real_calloc(count, bytes));
}

WRAP(void *, realloc, (void *old, size_t bytes))
{
    void *block = is_refused("realloc") ? NULL : __real_realloc(old, bytes);
    return old ? block : counted(block);
}

WRAP(int, posix_memalign, (void **block, size_t alignment, size_t bytes))
{
    const int error =
        is_refused("posix_memalign") ? ENOMEM : __real_posix_memalign(block, alignment, bytes);
    host_blocks += error == 0;
    return error;
}

WRAP(void, free, (void *block))
{
    host_blocks -= block != NULL;
    __real_free(block);
}

/* Libraries and files -------------------------------------------------------------------------- */

/* The machine has only the names that a driver's package installs: no libOpenCL.so. */
WRAP(void *, dlopen, (const char *file, int flags))
{
    const char *path = NULL;
    if (strcmp(file, "libcuda.so.1") == 0)
        path = machine.cuda_library;
    else if (strcmp(file, "libcublasLt.so.12") == 0 && machine.has_cublaslt)
        path = fake_cublaslt;
    else if ((strcmp(file, "libOpenCL.so.1") == 0 && machine.has_opencl) ||
             (strcmp(file, "libclblast.so.1") == 0 && machine.has_clblast))
        path = fake_opencl;
    else if (strcmp(file, "libnvrtc.so.12") == 0 && machine.nvrtc.installed == FAKE_NVRTC_12)
        path = fake_nvrtc;
    else if (strstr(file, "omp.so") || file[0] == '/' ||
             (strstr(file, "libnvrtc") && machine.nvrtc.installed == REAL_NVRTC))
        path = file;

    char absent[256];
    snprintf(absent, sizeof absent, "/nonexistent/%s", file);
    return __real_dlopen(path ? path : absent, flags);
}

WRAP(void *, dlsym, (void *library, const char *name))
{
    const bool is_missing = machine.missing_symbol && strcmp(name, machine.missing_symbol) == 0;
    return is_missing ? NULL : __real_dlsym(library, name);
}

/* This is fopen's name where off_t is asked to have 64 bits, as Meson does. */
WRAP(FILE *, fopen64, (const char *path, const char *mode))
{
    char moved[4096];
    snprintf(moved, sizeof moved, "%s%s", machine.file_root ? machine.file_root : "", path);
    return __real_fopen64(path[0] == '/' ? moved : path, mode);
}

WRAP(int, sched_getaffinity, (pid_t process, size_t bytes, cpu_set_t *mask))
{
    if (machine.cpus == 0)
        return __real_sched_getaffinity(process, bytes, mask);
    CPU_ZERO_S(bytes, mask);
    for (int cpu = 0; cpu < machine.cpus; cpu++)
        CPU_SET_S(2 * cpu, bytes, mask);
    return 0;
}

static char folder[sizeof "/tmp/normfuse-XXXXXX"];

const char *scratch_folder(void)
{
    if (!folder[0]) {
        snprintf(folder, sizeof folder, "/tmp/normfuse-XXXXXX");
        require(mkdtemp(folder));
    }
    return folder;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

void remove_scratch_folder(void)
{
    enum { OPEN_FOLDERS = 8 };
    if (folder[0])
        nftw(folder, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
    folder[0] = '\0';
}

size_t find_files(const char *pattern, char first[PATH_BYTES])
{
    glob_t found = {0};
    snprintf(first, PATH_BYTES, "%s/%s", scratch_folder(), pattern);
    const size_t count = glob(first, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    if (count > 0)
        snprintf(first, PATH_BYTES, "%s", found.gl_pathv[0]);
    globfree(&found);
    return count;
}

/* Objects -------------------------------------------------------------------------------------- */

/* Room for a program and a kernel for each key that a context can hold. */
enum { MAX_OBJECTS = 8192 };

static struct object {
    const char *kind;
    void *handle;
} objects[MAX_OBJECTS];
static int object_count;

static struct object *find_object(const char *kind, const void *handle)
{
    for (int i = object_count - 1; i >= 0; i--) {
        if (objects[i].handle == handle && strcmp(objects[i].kind, kind) == 0)
            return &objects[i];
    }
    return NULL;
}

void *make_object(const char *kind, size_t bytes)
{
    require(object_count < MAX_OBJECTS);
    objects[object_count] = (struct object){kind, __real_calloc(1, bytes)};
    return objects[object_count++].handle;
}

bool is_object(const char *kind, const void *handle)
{
    return find_object(kind, handle) != NULL;
}

bool expect_object(const char *kind, const void *handle)
{
    return RULE(is_object(kind, handle), "%p is no live %s", handle, kind);
}

void drop_object(const char *kind, void *handle)
{
    if (!expect_object(kind, handle))
        return;
    struct object *slot = find_object(kind, handle);
    *slot = objects[--object_count];
    __real_free(handle);
}

const char *any_live_object(void)
{
    return object_count ? objects[0].kind : NULL;
}

void forget_objects(void)
{
    while (object_count)
        __real_free(objects[--object_count].handle);
}

/* Processes ------------------------------------------------------------------------------------ */

void *share_with_children(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED);
    return memory;
}

enum { REASON_BYTES = 256 };
static char *skip_reason;

void in_new_process(void (*run)(const void *row), const void *row)
{
    if (!skip_reason)
        skip_reason = share_with_children(REASON_BYTES);
    fflush(NULL);
    const pid_t child = fork();
    require(child >= 0);
    if (child == 0) {
        /* Or cmocka would go on to the next test in the child. */
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        static const int crashes[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
        for (size_t i = 0; i < COUNT(crashes); i++)
            signal(crashes[i], SIG_DFL);
        run(row);
        remove_scratch_folder();
        if (any_live_object())
            report_failure("a %s was never released", any_live_object());
        fflush(NULL);
        _exit(test_has_failed() ? EXIT_FAILURE : EXIT_SUCCESS);
    }
    int status;
    require(waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status))
        report_failure("the process ended with: %s", strsignal(WTERMSIG(status)));
    else if (WEXITSTATUS(status) == EXIT_SKIPPED)
        end_skipped(skip_reason);
    assert_int_equal(status, 0);
}

void skip_in_child(const char *reason)
{
    snprintf(skip_reason, REASON_BYTES, "%s", reason);
    _exit(EXIT_SKIPPED);
}
